"""Runs edgetrust and its peers in alternation, and prints the ratios of their costs.

Usage: compare.py AGENT [replay] [live] [idle]
"""

import os
import pathlib
import time

from harness import (
    AGENT,
    IN_NAMESPACE,
    MIX,
    WORKLOAD,
    Process,
    count_packets,
    create_link,
    format_spread,
    get_cpu_seconds,
    get_memory_megabytes,
    get_metric,
    run_command,
    run_parts,
    simulate_capture,
    start_agent,
    start_process,
    time_command,
)

SURICATA = (
    "suricata -S /dev/null -l . -k none --set app-layer.protocols.mqtt.enabled=yes --set outputs.1.eve-log.enabled=no"
)
FASTNETMON = """
disable_usage_report = on
mirror_afpacket = on
interfaces = watched
enable_connection_tracking = on
process_incoming_traffic = on
process_outgoing_traffic = on
enable_ban = off
networks_list_path = {0}/networks
pid_path = {0}/pid
cli_stats_file_path = {0}/stats
cli_stats_ipv6_file_path = {0}/stats6
"""
ROUND_COUNT = 3
LIVE_PACKETS = 8_000_000


def measure_replay() -> None:
    for arguments in [WORKLOAD, MIX]:
        packet_count = count_packets(simulate_capture("load", arguments))
        lines = {"edgetrust": f"{AGENT} replay load --format json"}
        lines |= {f"Suricata {mode}": f"{SURICATA} --runmode {mode} -r load" for mode in ["single", "autofp"]}
        rounds = [[time_command(line) for line in lines.values()] for _ in range(ROUND_COUNT)]
        print(f"{arguments}: {packet_count} packets")
        for name, costs in zip(lines, zip(*rounds, strict=True), strict=True):
            print(
                f"  {name:16} {format_spread(packet_count / cost.wall_seconds / 1e6 for cost in costs)} M packets/s,"
                f" {format_spread((cost.cpu_seconds / packet_count * 1e9 for cost in costs), 0)} ns,"
                f" {format_spread((cost.peak_megabytes for cost in costs), 0)} MB"
            )
        pairs = [(ours, min(theirs)) for ours, *theirs in rounds]
        print(
            f"  against the faster mode: {format_spread(theirs.wall_seconds / ours.wall_seconds for ours, theirs in pairs)} times as fast,"
            f" in {format_spread(ours.peak_megabytes / theirs.peak_megabytes for ours, theirs in pairs)} of its memory"
        )


def measure_live_cost(name: str, process: Process, rate_flags: str = "--pps 300000 --pps-multi 100") -> float:
    """Prints the cost of the workload for `process`, and returns its CPU nanoseconds for a packet."""
    before = get_cpu_seconds(process)
    cost = time_command(f"{IN_NAMESPACE} tcpreplay -q -i sender {rate_flags} --limit {LIVE_PACKETS} load")
    time.sleep(1)
    nanoseconds = (get_cpu_seconds(process) - before) / LIVE_PACKETS * 1e9
    rate = LIVE_PACKETS / cost.wall_seconds
    print(f"  {name:16} {nanoseconds:4.0f} ns at {rate:.0f} packets/s, {get_memory_megabytes(process):.0f} MB")
    return nanoseconds


def measure_live() -> None:
    simulate_capture("load", WORKLOAD)
    # The server is left out: FastNetMon keeps no counts for traffic between two of its own hosts.
    pathlib.Path("networks").write_text("".join(f"10.0.{1 << bit}.0/{24 - bit}\n" for bit in range(7)))
    pathlib.Path("fastnetmon.conf").write_text(FASTNETMON.format(os.getcwd()))
    ratios = []
    dropped_count = 0.0
    with create_link():
        for _ in range(ROUND_COUNT):
            with start_process("fastnetmon --configuration_file fastnetmon.conf --log_file log", 5) as process:
                theirs = measure_live_cost("FastNetMon", process)
            with start_agent() as process:
                ratios.append(measure_live_cost("edgetrust", process) / theirs)
                dropped_count += get_metric("capture_dropped_total")
        with start_agent() as process:
            measure_live_cost("at top speed", process, "--topspeed")
            dropped_count += get_metric("capture_dropped_total")
    print(f"  {format_spread(ratios)} of FastNetMon's CPU; {dropped_count:.0f} packets dropped")


def measure_idle() -> None:
    simulate_capture("load", "healthy --devices 100 --duration 400s")
    with create_link(), start_agent() as process:
        run_command(f"{IN_NAMESPACE} tcpreplay -q -i sender --pps 5000 load")
        before = get_cpu_seconds(process)
        idle_seconds = 20
        time.sleep(idle_seconds)
        share = (get_cpu_seconds(process) - before) / idle_seconds
        print(f"  100 devices: {get_memory_megabytes(process):.1f} MB; idle: {share:.3%} of a core")


run_parts(measure_replay, measure_live, measure_idle)
