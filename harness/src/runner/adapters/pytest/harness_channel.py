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

# Each launcher's variables: a marker, the rank and the world size. The innermost comes first.
LAUNCHERS = [
    ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


class Socket:
    """The transport of a worker on the harness's node."""

    def __init__(self, name: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect("\0" + name)
        # The raw descriptor is used, since tests patch and ban sockets.
        self.descriptor = self.socket.fileno()

    def send(self, line: bytes) -> None:
        while line:
            line = line[write(self.descriptor, line) :]

    def lines(self) -> Iterator[bytes]:
        with open_file(self.descriptor, "rb", closefd=False) as requests:
            yield from requests


class Files:
    """The transport of a launcher's rank, which may be on another node. Each access opens the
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
    """Which rank this is. The harness can use the pid only if it is in `pid_namespace` too."""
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
