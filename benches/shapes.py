"""Replays traffic of other shapes and sizes, and prints its cost relative to a reference.

Usage: shapes.py AGENT [shapes] [scale]
"""

from harness import (
    AGENT,
    WORKLOAD,
    count_packets,
    format_spread,
    run_command,
    run_parts,
    simulate_capture,
    time_command,
)

SHAPES = ["healthy", "mixed-traffic", "subscribers", "elephant", "tls", "large-json", "modbus", "random-flood"]
SIZES = ["--devices 100 --duration 800s", "--devices 5000 --duration 400s"]
ROUND_COUNT = 3


def compare_captures(reference: str, captures: dict[str, str], flags: str) -> None:
    """Replays `reference` and then each of `captures`, whose keys are their descriptions, in each round."""
    paths = [reference, *captures.values()]
    packet_counts = [count_packets(path, flags) for path in paths]
    rounds = [[time_command(f"{AGENT} replay {path} {flags}") for path in paths] for _ in range(ROUND_COUNT)]
    for index, name in enumerate(["reference", *captures]):
        pairs = [(costs[index], costs[0]) for costs in rounds]
        scale = packet_counts[0] / packet_counts[index]
        print(
            f"  {name:46} {packet_counts[index]:8} packets,"
            f" {format_spread((own.cpu_seconds / packet_counts[index] * 1e9 for own, _ in pairs), 0)} ns,"
            f" {pairs[0][0].peak_megabytes:.0f} MB;"
            f" CPU {format_spread((scale * own.cpu_seconds / other.cpu_seconds for own, other in pairs), 1)},"
            f" memory {format_spread((own.peak_megabytes / other.peak_megabytes for own, other in pairs), 1)} times"
        )
    run_command(f"rm {' '.join(paths)}")


def measure_shapes() -> None:
    descriptions = [f"{shape} {size}" for shape in SHAPES for size in SIZES]
    descriptions.append("healthy --devices 20 --interval 5m --duration 7d")
    captures = {text: simulate_capture(f"shape{index}", f"{text} --seed 9") for index, text in enumerate(descriptions)}
    source = captures[f"healthy {SIZES[1]}"]
    run_command(f"gzip -1 -c {source} > zipped && editcap -F pcapng {source} converted")
    captures |= {"gzip": "zipped", "pcapng": "converted"}
    compare_captures(simulate_capture("workload", WORKLOAD), captures, "--tunnel-peer 10.0.0.0/24")


def measure_scale() -> None:
    for smaller, larger in [
        ("healthy --devices 25000 --duration 60s", "healthy --devices 250000 --duration 60s"),
        ("mixed-traffic --devices 2000 --duration 800s", "many-endpoints --devices 2000 --duration 800s"),
    ]:
        captures = {larger: simulate_capture("larger", larger)}
        compare_captures(simulate_capture("smaller", smaller), captures, "--max-devices 262144")


run_parts(measure_shapes, measure_scale)
