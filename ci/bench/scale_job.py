"""Runs a process of comm-lib/bench/host/scale.c for each node, and measures them from outside."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import selectors
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from comm_lib_bench import Failure, check_nodes

ENVIRONMENT = {
    "COMM_BACKEND": "host",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT",
}
# Threads may spin for a moment after their last work.
SETTLE_SECONDS = 0.5


@dataclass(frozen=True)
class Layout:
    nodes: int
    ranks_per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def __str__(self) -> str:
        return f"{self.nodes}x{self.ranks_per_node}"


@dataclass(frozen=True)
class Usage:
    """What one process holds."""

    files: int
    threads: int
    pss_kib: int
    # Without pages of files. A process's share of those shrinks as more processes map them.
    data_kib: int


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    # For each node.
    cpu_seconds: list[float]


class Node:
    def __init__(self, command: Sequence[str], index: int, logs: Path) -> None:
        self.index = index
        self.log = logs / str(index)
        variables = {"NCCL_HOSTID": f"node-{index}", "NCCL_DEBUG_FILE": str(self.log)}
        self.process = subprocess.Popen(
            command,
            env={**os.environ, **ENVIRONMENT, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdin and self.process.stdout
        self.commands, self.replies = self.process.stdin, self.process.stdout

    def cpu_seconds(self) -> float:
        """Unlike /proc's figures, this clock counts nanoseconds, and threads that have ended."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.process.pid, ctypes.byref(clock)):
            raise Failure(f"node {self.index} has ended")
        return time.clock_gettime(clock.value)

    def usage(self) -> Usage:
        proc = Path(f"/proc/{self.process.pid}")
        files = 0
        for descriptor in (proc / "fd").iterdir():
            # The library may close a file meanwhile. Its log is open only for this benchmark.
            with contextlib.suppress(FileNotFoundError):
                files += descriptor.readlink() != self.log
        memory = dict(re.findall(r"(\w+): +(\d+) kB", (proc / "smaps_rollup").read_text()))
        data_kib = int(memory["Pss_Anon"]) + int(memory["Pss_Shmem"])
        return Usage(files, len(os.listdir(proc / "task")), int(memory["Pss"]), data_kib)


class Job:
    def __init__(self, nodes: Sequence[Node], timeout: float) -> None:
        self.nodes = nodes
        self.timeout = timeout

    def replies(self, nodes: Sequence[Node], step: str) -> list[str]:
        replies: dict[Node, str] = {}
        deadline = time.monotonic() + self.timeout
        with selectors.DefaultSelector() as selector:
            for node in nodes:
                selector.register(node.replies, selectors.EVENT_READ, node)
            while len(replies) < len(nodes):
                ready = selector.select(deadline - time.monotonic())
                if not ready:
                    raise Failure(f"`{step}` did not finish in {self.timeout:g} s")
                for key, _ in ready:
                    selector.unregister(key.fileobj)
                    if not (line := key.data.replies.readline()):
                        raise Failure(f"node {key.data.index} ended in `{step}`")
                    replies[key.data] = line.strip()
        return [replies[node] for node in nodes]

    def ask(self, nodes: Sequence[Node], command: str) -> list[str]:
        for node in nodes:
            print(command, file=node.commands, flush=True)
        return self.replies(nodes, command.split()[0])

    def cpu_seconds(self) -> list[float]:
        return [node.cpu_seconds() for node in self.nodes]

    def cost_since(self, started: float, before: Sequence[float]) -> Cost:
        wall_seconds = time.monotonic() - started
        used = [now - then for now, then in zip(self.cpu_seconds(), before, strict=True)]
        return Cost(wall_seconds, used)

    def run(self, command: str) -> Cost:
        before, started = self.cpu_seconds(), time.monotonic()
        self.ask(self.nodes, command)
        return self.cost_since(started, before)

    def init(self, id_count: int) -> Cost:
        """The ids come from nodes that are evenly spread over the job."""
        before, started = self.cpu_seconds(), time.monotonic()
        id_count = min(id_count, len(self.nodes))
        makers = [self.nodes[index * len(self.nodes) // id_count] for index in range(id_count)]
        self.ask(self.nodes, " ".join(["init", *self.ask(makers, "id")]))
        cost = self.cost_since(started, before)
        check_nodes((node.log for node in self.nodes), len(self.nodes))
        return cost

    def idle_load(self, seconds: float) -> list[float]:
        """Each node's share of a core."""
        time.sleep(SETTLE_SECONDS)
        before, started = self.cpu_seconds(), time.monotonic()
        time.sleep(seconds)
        cost = self.cost_since(started, before)
        return [used / cost.wall_seconds for used in cost.cpu_seconds]

    def usage(self) -> list[Usage]:
        return [node.usage() for node in self.nodes]

    def finish(self) -> None:
        for node in self.nodes:
            node.commands.close()
        deadline = time.monotonic() + self.timeout
        for node in self.nodes:
            try:
                if status := node.process.wait(deadline - time.monotonic()):
                    raise Failure(f"node {node.index} ended with status {status}")
            except subprocess.TimeoutExpired:
                raise Failure(f"the ranks did not end in {self.timeout:g} s") from None


@contextlib.contextmanager
def running(program: str, layout: Layout, count: int, timeout: float) -> Iterator[Job]:
    """A job whose ranks are ready, but have not called the library yet."""
    nodes: list[Node] = []
    with tempfile.TemporaryDirectory() as logs:
        try:
            for index in range(layout.nodes):
                threads = layout.ranks_per_node
                arguments = map(str, [layout.ranks, index * threads, threads, count])
                nodes.append(Node([program, *arguments], index, Path(logs).resolve()))
            job = Job(nodes, timeout)
            job.replies(nodes, "start")
            yield job
            job.finish()
        finally:
            for node in nodes:
                node.process.kill()
            for node in nodes:
                node.process.wait()
