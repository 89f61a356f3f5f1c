"""Measures an enforcing agent on a gateway that routes between a bridge and a server.

Usage: gateway.py AGENT [scan] [forwarding] [ports]
"""

import contextlib
import json
import time
from collections.abc import Iterator

from harness import (
    IN_NAMESPACE,
    NAMESPACE,
    create_namespace,
    format_spread,
    get_memory_megabytes,
    get_metric,
    run_command,
    run_parts,
    start_agent,
    start_process,
)

SERVER, NEIGHBOR, SCANNER = (f"{NAMESPACE}-{name}" for name in ["server", "neighbor", "scanner"])
SERVER_ADDRESS = "10.77.1.2"
AGENT_FLAGS = "-i br0 --enforce"
ROUND_COUNT = 5
# Throughput varies by a third from one second to the next, so it takes many short rounds.
TRANSFER_ROUND_COUNT = 21
SCAN_TIMEOUT_SECONDS = 20
PORT_COUNT = 100


def attach_host(namespace: str, port: str, address: str) -> None:
    run_command(f"ip -n {NAMESPACE} link add name {port} up type veth peer name eth0 netns {namespace}")
    router = address.rsplit(".", 1)[0] + ".1"
    for arguments in ["link set eth0 up", f"address add {address}/24 dev eth0", f"route add default via {router}"]:
        run_command(f"ip -n {namespace} {arguments}")


@contextlib.contextmanager
def create_gateway() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for namespace in [NAMESPACE, SERVER, NEIGHBOR, SCANNER]:
            stack.enter_context(create_namespace(namespace))
        attach_host(SERVER, "wan", SERVER_ADDRESS)
        attach_host(NEIGHBOR, "p10", "10.77.0.10")
        attach_host(SCANNER, "p11", "10.77.0.11")
        for arguments in [
            "link add name br0 up type bridge",
            "link set p10 master br0",
            "link set p11 master br0",
            "address add 10.77.0.1/24 dev br0",
            "address add 10.77.1.1/24 dev wan",
        ]:
            run_command(f"ip -n {NAMESPACE} {arguments}")
        run_command(f"{IN_NAMESPACE} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'")
        stack.enter_context(start_process("iperf3 -s", namespace=SERVER))
        yield


def measure_scan() -> None:
    delays = []
    dropped_count = 0.0
    scan = f"nmap -n -Pn -sS --max-rate 500 -p 1-10000 {SERVER_ADDRESS}"
    with create_gateway():
        for _ in range(ROUND_COUNT):
            with start_agent(AGENT_FLAGS), start_process(f"iperf3 -c {SERVER_ADDRESS} -t 30", 2, NEIGHBOR):
                started = time.monotonic()
                with start_process(scan, 0, SCANNER):
                    while get_metric("blocked_devices") == 0:
                        assert time.monotonic() - started < SCAN_TIMEOUT_SECONDS, "the scanner is not blocked"
                        time.sleep(0.05)
                delays.append(time.monotonic() - started)
                dropped_count += get_metric("capture_dropped_total")
    print(
        f"  beside iperf3 at full speed: blocked after {format_spread(delays)} s; {dropped_count:.0f} packets dropped"
    )


def get_transfer_rate() -> float:
    result = json.loads(run_command(f"ip netns exec {NEIGHBOR} iperf3 -c {SERVER_ADDRESS} -t 2 --json"))
    return float(result["end"]["sum_received"]["bits_per_second"]) / 1e9


def measure_forwarding() -> None:
    pairs = []
    with create_gateway():
        for _ in range(TRANSFER_ROUND_COUNT):
            with start_process("tcpdump -Z root -i p10 -s 128 -w /dev/null"):
                theirs = get_transfer_rate()
            with start_agent(AGENT_FLAGS):
                pairs.append((get_transfer_rate(), theirs))
    print(
        f"  {format_spread((ours for ours, _ in pairs), 1)} Gbit/s,"
        f" which is {format_spread(ours / theirs for ours, theirs in pairs)} of that with tcpdump -s 128"
    )


def measure_ports() -> None:
    with create_gateway(), start_agent(AGENT_FLAGS) as agent:
        before = get_memory_megabytes(agent, "VmRSS")
        interface_count = get_metric("interfaces")
        for number in range(PORT_COUNT):
            run_command(f"ip -n {NAMESPACE} link add name idle{number} up master br0 type veth")
        time.sleep(2)
        assert get_metric("interfaces") == interface_count + PORT_COUNT
        print(f"  {(get_memory_megabytes(agent, 'VmRSS') - before) / PORT_COUNT:.3f} MB for each bridge port")


run_parts(measure_scan, measure_forwarding, measure_ports)
