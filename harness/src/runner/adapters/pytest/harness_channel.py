"""How a pytest worker talks to the harness."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator

# Imported by name, so that a test's patches do not reach them.
from os import getpid, write
from time import sleep
from typing import Any

open_file = open

# A launcher's marker, and its variables for the rank and their number. The innermost comes first.
LAUNCHERS = [
    ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


class Socket:
    """The channel of a worker on the harness's machine."""

    def __init__(self, name: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect("\0" + name)
        # Its descriptor is used bare, since tests patch and ban sockets.
        self.descriptor = self.socket.fileno()

    def send(self, line: bytes) -> None:
        while line:
            line = line[write(self.descriptor, line) :]

    def lines(self) -> Iterator[bytes]:
        with open_file(self.descriptor, "rb", closefd=False) as requests:
            yield from requests


class Files:
    """The channel of a launcher's rank, which may be on another machine. Each access opens the
    file anew, as NFS needs."""

    def __init__(self, directory: str) -> None:
        self.requests = os.path.join(directory, "requests")
        self.events = os.path.join(directory, f"rank-{socket.gethostname()}-{getpid()}")
        self.send(b"")

    def send(self, line: bytes) -> None:
        with open_file(self.events, "ab") as events:
            events.write(line)

    def lines(self) -> Iterator[bytes]:
        position = 0
        while True:
            with open_file(self.requests, "rb") as requests:
                requests.seek(position)
                line = requests.readline()
            if line.endswith(b"\n"):
                position += len(line)
                yield line
            else:
                sleep(0.005)


def identity() -> dict[str, Any]:
    """Which rank this is. A pid means the same to the harness if `pid_namespace` is its own."""
    found = [(rank, size) for marker, rank, size in LAUNCHERS if marker in os.environ]
    rank, size = found[0] if found else ("RANK", "WORLD_SIZE")
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            pid_namespace = boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        pid_namespace = ""
    number = f"rank {os.environ[rank]}" if rank in os.environ else f"process {getpid()}"
    return {
        "name": f"{number} on {socket.gethostname()}",
        "world": [size, os.environ.get(size, "") if rank in os.environ else ""],
        "pid": getpid(),
        "pid_namespace": pid_namespace,
    }
