"""Keeps the agent under load for 15 minutes, with reloads, link flaps and idle HTTP clients."""

import os
import signal
import sys
import time

from harness import (
    AGENT,
    IN_NAMESPACE,
    create_link,
    get_memory_megabytes,
    get_metric,
    run_command,
    simulate_capture,
    start_agent,
    start_process,
)

IDLE_CLIENTS = (
    "import socket, time; sockets = [socket.create_connection(('127.0.0.1', 9477)) for _ in range(200)]; time.sleep(20)"
)

capture = simulate_capture("load", "healthy --devices 25000 --duration 1000s")
send = f"tcpreplay -q -i sender --timer nano --pps 21000 --pps-multi 100 {capture}"
with create_link(), start_agent("-i watched --enforce") as agent, start_process(send) as sender:
    for minute in range(1, 16):
        with start_process(f'{sys.executable} -c "{IDLE_CLIENTS}"'):
            agent.send_signal(signal.SIGHUP)
            run_command(f"{AGENT} --socket socket quarantine 02:00:00:ff:00:01 --for 5s")
            time.sleep(19)
        run_command(f"{IN_NAMESPACE} sh -c 'ip link set watched down; sleep 1; ip link set watched up'")
        time.sleep(39)
        files, threads = (len(os.listdir(f"/proc/{agent.pid}/{part}")) for part in ["fd", "task"])
        quarantined_count = get_metric('devices{state="quarantined"}')
        print(
            f"minute {minute:2}: {get_memory_megabytes(agent, 'VmRSS'):.1f} MB, {files} files, {threads} threads,"
            f" {get_metric('packets_total'):.0f} packets, {get_metric('capture_dropped_total'):.0f} dropped, {quarantined_count:.0f} quarantined",
            flush=True,
        )
        assert quarantined_count == 0 and sender.poll() is None
