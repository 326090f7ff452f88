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

# A launcher's sign, and its variables for the rank and their number. The innermost comes first.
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
        with open_file(self.descriptor, "rb", closefd=False) as orders:
            yield from orders


class Files:
    """The channel of a launcher's rank, which may be on another machine. Each access opens the
    file anew, as NFS needs."""

    def __init__(self, folder: str) -> None:
        self.orders = os.path.join(folder, "orders")
        self.events = os.path.join(folder, f"rank-{socket.gethostname()}-{getpid()}")
        self.send(b"")

    def send(self, line: bytes) -> None:
        with open_file(self.events, "ab") as events:
            events.write(line)

    def lines(self) -> Iterator[bytes]:
        position = 0
        while True:
            with open_file(self.orders, "rb") as orders:
                orders.seek(position)
                line = orders.readline()
            if line.endswith(b"\n"):
                position += len(line)
                yield line
            else:
                sleep(0.005)


def identity() -> dict[str, Any]:
    """Which rank this is. A pid means the same to the harness if `pid_space` is its own."""
    found = [(rank, size) for sign, rank, size in LAUNCHERS if sign in os.environ]
    rank, size = found[0] if found else ("RANK", "WORLD_SIZE")
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            pid_space = boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        pid_space = ""
    number = f"rank {os.environ[rank]}" if rank in os.environ else f"process {getpid()}"
    return {
        "name": f"{number} on {socket.gethostname()}",
        "world": [size, os.environ.get(size, "") if rank in os.environ else ""],
        "pid": getpid(),
        "pid_space": pid_space,
    }
