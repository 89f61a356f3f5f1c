"""Times every command, page and API call of a live agent under load, on a small and a large site.

Usage: commands.py AGENT [small] [large] [offline]
"""

import json
import os
import pathlib
import time

from harness import (
    AGENT,
    IN_NAMESPACE,
    RUN_AGENT,
    count_packets,
    create_link,
    format_spread,
    get_metric,
    run_command,
    run_parts,
    simulate_capture,
    start_process,
    time_command,
)

DEVICE = "10.0.1.1"
PATHS = [
    "/metrics",
    "/",
    "/devices",
    "/devices?find=10.0.1",
    "/devices?sort=address&page=2",
    f"/devices/{DEVICE}",
    "/devices.csv",
    "/map",
    "/events",
    "/api/v1/devices",
    "/api/v1/devices?limit=50",
    f"/api/v1/devices/{DEVICE}",
    "/api/v1/events",
]
COMMANDS = [
    "status",
    "status --limit 20",
    f"explain {DEVICE}",
    "events",
    "console",
    f"restrict {DEVICE}",
    f"approve {DEVICE}",
    f"quarantine {DEVICE}",
    f"release {DEVICE}",
]
CLIENT = f"{AGENT} --socket socket"
ROUND_COUNT = 5


def print_timing(name: str, seconds: list[float]) -> None:
    print(f"  {name:32} {format_spread((1000 * value for value in seconds), 0)} ms")


def poll_agent() -> None:
    token = json.loads(run_command(f"{CLIENT} console --format json"))["token"]
    fetch = f"{IN_NAMESPACE} curl -sf --noproxy '*' -o /dev/null -w '%{{time_total}}' --oauth2-bearer {token}"
    timings: dict[str, list[float]] = {name: [] for name in PATHS + COMMANDS}
    for _ in range(ROUND_COUNT):
        for path in PATHS:
            timings[path].append(float(run_command(f"{fetch} 'http://127.0.0.1:9477{path}'")))
            time.sleep(0.1)
        for command in COMMANDS:
            timings[command].append(time_command(f"{CLIENT} {command}").wall_seconds)
    for name, seconds in timings.items():
        print_timing(name, seconds)


def time_site(device_count: int) -> None:
    capture_seconds = 120
    simulate_capture("load", f"healthy --devices {device_count} --duration {capture_seconds}s")
    run_command(f"rm -rf state && {AGENT} replay load --save-state state")
    print(f"  {device_count} devices, in {os.path.getsize('state/baselines.state') / 1e6:.1f} MB of state")
    rate = count_packets("load") // capture_seconds
    send = f"tcpreplay -q -i sender --timer nano --pps {rate} --pps-multi {rate // 200 + 1} load"
    pathlib.Path("macs").write_text(" ".join(f"0200.0100.{number:04x}" for number in range(device_count * 2 // 5)))
    with create_link():
        started = time.monotonic()
        with start_process(f"{RUN_AGENT} -i watched --enforce", startup_seconds=0):
            run_command(f"timeout 30 sh -c 'until {CLIENT} status --limit 1; do sleep 0.01; done'")
            print_timing("start", [time.monotonic() - started])
            with start_process(send, startup_seconds=10) as sender:
                poll_agent()
                assert sender.poll() is None
            print(f"  {get_metric('packets_total'):.0f} packets, {get_metric('capture_dropped_total'):.0f} dropped")
            print_timing("quarantine of 40% as many", [time_command(f"{CLIENT} quarantine $(cat macs)").wall_seconds])
            started = time.monotonic()
        print_timing("save and stop", [time.monotonic() - started])


def measure_small() -> None:
    time_site(100)


def measure_large() -> None:
    time_site(25_000)


def measure_offline() -> None:
    for command in ["demo", "evaluate --quick"]:
        print_timing(command, [time_command(f"{AGENT} {command}").wall_seconds])


run_parts(measure_small, measure_large, measure_offline)
