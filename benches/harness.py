"""Helpers for the measurements. Live ones run in namespaces with no link to the outside."""

import contextlib
import ctypes
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Process = subprocess.Popen[bytes]

AGENT = os.path.abspath(sys.argv[1])
WORK_DIRECTORY = tempfile.TemporaryDirectory()
NAMESPACE = f"edgetrust-bench-{os.getpid()}"
IN_NAMESPACE = f"ip netns exec {NAMESPACE}"
RUN_AGENT = f"{AGENT} run --state-dir state --socket socket"
WORKLOAD = "healthy --devices 25000 --duration 800s"
MIX = "mixed-traffic --devices 5000 --duration 800s --seed 77"
os.chdir(WORK_DIRECTORY.name)
# Orphans of a command become children of this process, so their CPU time is counted.
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def run_command(line: str) -> str:
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def format_spread(values: Iterable[float], digits: int = 2) -> str:
    """The median of `values`, and their range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):.{digits}f} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"


def run_parts(*parts: Callable[[], None]) -> None:
    """Runs the `measure_NAME` functions whose names are on the command line, or else all."""
    for part in parts:
        name = part.__name__.removeprefix("measure_")
        if name in sys.argv[2:] or not sys.argv[2:]:
            print(f"\n{name}", flush=True)
            part()


def time_command(line: str) -> Cost:
    """Runs a command, which must succeed."""
    started = time.monotonic()
    process = subprocess.Popen(
        f"exec {line}", shell=True, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, line
    usages = [usage]
    with contextlib.suppress(ChildProcessError):
        while True:
            usages.append(os.wait4(-process.pid, 0)[2])
    cpu = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return Cost(time.monotonic() - started, cpu, sum(usage.ru_maxrss for usage in usages) / 1024)


def simulate_capture(name: str, arguments: str) -> str:
    run_command(f"{AGENT} simulate {arguments} -o {name}")
    return name


@contextlib.contextmanager
def create_namespace(name: str) -> Iterator[None]:
    run_command(f"ip netns add {name}")
    try:
        run_command(f"ip -n {name} link set lo up")
        yield
    finally:
        run_command(f"ip netns delete {name}")


@contextlib.contextmanager
def create_link() -> Iterator[None]:
    """Frames sent on `sender` arrive on `watched`. All the simulated addresses are this host's."""
    with create_namespace(NAMESPACE):
        for arguments in [
            "link add name sender up type veth peer name watched",
            "link set watched up",
        ]:
            run_command(f"{IN_NAMESPACE} ip {arguments}")
        run_command(f"{IN_NAMESPACE} ip route add local 10.0.0.0/8 dev lo")
        yield


@contextlib.contextmanager
def start_process(line: str, startup_seconds: float = 1, namespace: str = NAMESPACE) -> Iterator[Process]:
    process = subprocess.Popen(
        f"exec ip netns exec {namespace} {line}", shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        time.sleep(startup_seconds)
        assert process.poll() is None, line
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def start_agent(flags: str = "-i watched") -> Iterator[Process]:
    """Starts an agent without saved state."""
    run_command("rm -rf state")
    with start_process(f"{RUN_AGENT} {flags}") as process:
        yield process


def get_cpu_seconds(process: Process) -> float:
    threads = pathlib.Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def get_memory_megabytes(process: Process, field: str = "VmHWM") -> float:
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def get_metric(name: str) -> float:
    text = run_command(f"{IN_NAMESPACE} curl -s --noproxy '*' 127.0.0.1:9477/metrics")
    return float(text.split(f"\nedgetrust_{name} ")[1].split()[0])


def count_packets(capture: str, flags: str = "") -> int:
    return int(run_command(f"{AGENT} replay {capture} {flags} | head -1").split()[2])
