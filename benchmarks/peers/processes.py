"""Child processes: starting them, weighing them and ending them."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import psutil

from model_store.runtime import cpu_cores

INSIDE = Path(__file__).with_name("inside")
"""Scripts that run in a peer's own environment."""
LOOPBACK = "127.0.0.1"
CORES = cpu_cores()

# Multi Model Server refuses the high ports that the system would pick.
_ports = count(20000 + os.getpid() % 100 * 100)


def free_port() -> int:
    while True:
        port = next(_ports)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port


@contextlib.contextmanager
def started(command: list, variables: dict[str, object], **options) -> Iterator[psutil.Popen]:
    variables = {"ORT_DISABLE_TELEMETRY": 1, "OPENBLAS_NUM_THREADS": 1, **variables}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = psutil.Popen(list(map(str, command)), env=environment, **options)
    try:
        yield process
    finally:
        family = tree(process)
        # Triton must end its own children, or it leaves files in /dev/shm.
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
            process.terminate()
            process.wait(15)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


def tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def megabytes(process: psutil.Process, measure: str) -> float:
    """`pss` or `rss`, over the process and its descendants."""
    return sum(getattr(member.memory_full_info(), measure) for member in tree(process)) / 2**20


def cpu_seconds(process: psutil.Process) -> float:
    total = 0.0
    for member in tree(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:2])
    return total
