"""Times comm-lib's host back end beside Open MPI and Gloo. ci/bench/host runs it."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from comm_lib_bench import ROOT, Failure, check_nodes, chosen_library, compile_program, print_table

SIZES = [8, 4 << 10, 1 << 20, 64 << 20]
TCP_SIZES = [8, 256, *(4096 << 2 * step for step in range(8))]
PROTOCOL_SIZES = [8 << step for step in range(14)]
PROTOCOLS = ["LL", "LL128", "Simple"]
UNITS = {"M": 1 << 20, "K": 1 << 10, "": 1}
SECTIONS = ["mpi", "oversubscribed", "mpi-tcp", "torch", "tcp", "protocols"]
TIMEOUT_SECONDS = 90
ENVIRONMENT = {
    "COMM_BACKEND": "host",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    # Otherwise the peers map and fault in their scratch memory again in every large call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    # As torchrun sets it.
    "OMP_NUM_THREADS": "1",
}

# Microseconds, by the measurement's name and its size in bytes.
Times = dict[tuple[str, int], float]


def run_together(commands: Sequence[tuple[Sequence[str], Mapping[str, str]]]) -> list[str]:
    """Runs each command with its extra variables, and returns all their lines of output."""
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        processes = [
            subprocess.Popen(
                command,
                env={**os.environ, **ENVIRONMENT, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
            )
            for command, variables in commands
        ]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            for process in processes:
                if status := process.wait(deadline - time.monotonic()):
                    raise Failure(f"a process ended with status {status}")
        except subprocess.TimeoutExpired:
            raise Failure(f"it did not finish in {TIMEOUT_SECONDS} s") from None
        finally:
            # Not SIGKILL, which would leave mpirun's ranks running.
            for process in processes:
                process.terminate()
                process.wait()
        output.seek(0)
        return output.read().splitlines()


def read_points(lines: Iterable[str]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines if line.startswith('{"name"')]


def read_times(lines: Iterable[str]) -> Times:
    return {(point["name"], point["bytes"]): point["microseconds"] for point in read_points(lines)}


def mpirun(ranks: int, transport: str, cores: Sequence[int]) -> list[str]:
    """Each rank gets a core if there are enough. Otherwise they share `cores`, and yield."""
    command = ["mpirun", "--allow-run-as-root", "-n", str(ranks), "--mca", "pml", "ob1"]
    command += ["--mca", "btl", f"self,{transport}"]
    command += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
    if ranks <= len(cores):
        return [*command, "--bind-to", "core"]
    command += ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    return [*command, "taskset", "--cpu-list", ",".join(map(str, cores))]


class Bench:
    def __init__(self, library: Path, scratch: Path) -> None:
        self.library = library
        self.scratch = scratch
        self.cores = sorted(os.sched_getaffinity(0))

    def program(self) -> str:
        return compile_program("mpicc", "timings", self.library, self.scratch)

    def mpi(self, ranks: int, names: str, sizes: Sequence[int], **variables: str) -> Times:
        """Two ranks get a core each. More share two cores."""
        command = [*mpirun(ranks, "vader", self.cores[:2]), self.program(), names, *map(str, sizes)]
        return read_times(run_together([(command, variables)]))

    def mpi_tcp(self, ranks: int, size: int) -> list[str]:
        """A table row for one size, with each rank as a node."""
        as_node = ["sh", "-c", 'NCCL_HOSTID=node-$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
        program = [self.program(), "all_reduce,mpi_all_reduce", str(size)]
        with tempfile.TemporaryDirectory() as logs:
            variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{logs}/%p"}
            command = [*mpirun(ranks, "tcp", self.cores), *as_node, *program]
            ours, peer = read_points(run_together([(command, variables)]))
            check_nodes(Path(logs).iterdir(), ranks)
        figures = [ours["microseconds"], peer["microseconds"], peer["ratio"]]
        return [size_name(size), *(f"{figure:.2f}" for figure in figures)]

    def torch(self, *, tcp: bool) -> Times:
        store = self.scratch / f"store-{tcp}"
        commands = []
        for rank in range(2):
            variables = {
                "PYTHONPATH": str(ROOT / "comm-lib/python"),
                "COMMLIB_LIBRARY": str(self.library),
            }
            if tcp:
                log = str(self.scratch / f"rank-{rank}.log")
                variables.update(NCCL_HOSTID=f"host-{rank}", NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log)
            worker = [sys.executable, str(ROOT / "ci/bench/host_torch.py"), str(rank), str(store)]
            commands.append(([*worker, *map(str, SIZES)], variables))
        lines = run_together(commands)
        if tcp:
            check_nodes(self.scratch.glob("rank-*.log"), 2)
        return read_times(lines)


def size_name(size: int) -> str:
    units = [(1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")]
    return next(f"{size // unit} {name}" for unit, name in units if size % unit == 0)


def numbers(text: str) -> list[int]:
    """Reads a list such as `8,4K,1M`."""
    words = [(word.rstrip("KM"), word.lstrip("0123456789")) for word in text.split(",")]
    if not all(digits.isdigit() and unit in UNITS for digits, unit in words):
        raise ValueError(text)
    return [int(digits) * UNITS[unit] for digits, unit in words]


def print_ratios(title: str, times: Times, ours: str, peer: str, peer_title: str) -> None:
    rows = []
    for size in sorted({size for _, size in times}):
        own, other = times[ours, size], times[peer, size]
        rows.append([size_name(size), f"{own:.2f}", f"{other:.2f}", f"{other / own:.2f}"])
    print_table([title, "comm-lib", peer_title, "ratio"], rows)


def compare_protocols(bench: Bench) -> None:
    names = ["ping_pong", "all_reduce"]
    times: dict[str, Times] = {}
    failures = []
    for protocol in PROTOCOLS:
        try:
            times[protocol] = bench.mpi(2, ",".join(names), PROTOCOL_SIZES, NCCL_PROTO=protocol)
        except Failure as failure:
            failures.append(f"with {protocol}, {failure}")

    def cell(protocol: str, name: str, size: int) -> str:
        return f"{times[protocol][name, size]:.3f}" if protocol in times else "none"

    for name, title in zip(names, ["Ping-pong, one way", "All-reduce"], strict=True):
        rows = (
            [size_name(size), *(cell(protocol, name, size) for protocol in PROTOCOLS)]
            for size in PROTOCOL_SIZES
        )
        print_table([title, *PROTOCOLS], rows)
    if failures:
        raise Failure("; ".join(failures))


def run_section(bench: Bench, section: str, options: argparse.Namespace) -> None:
    if section == "protocols":
        compare_protocols(bench)
    elif section == "mpi-tcp":
        for ranks in options.ranks:
            title = f"{ranks} ranks over TCP, {min(ranks, len(bench.cores))} cores"
            rows = (bench.mpi_tcp(ranks, size) for size in options.sizes)
            print_table([title, "comm-lib", "Open MPI", "ratio of pairs"], rows)
    elif section in ("torch", "tcp"):
        title = f"torch.distributed, {'TCP' if section == 'tcp' else 'shared memory'}"
        print_ratios(title, bench.torch(tcp=section == "tcp"), "commlib", "gloo", "Gloo")
    else:
        ranks, sizes = (2, SIZES) if section == "mpi" else (8, SIZES[:2])
        times = bench.mpi(ranks, "all_reduce,mpi_all_reduce", sizes)
        print_ratios(f"{ranks} ranks, 2 cores", times, "all_reduce", "mpi_all_reduce", "Open MPI")


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/bench/host", description=__doc__)
    parser.add_argument("--library", type=Path, help="a build of comm-lib [default: build one]")
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)} [default: all but protocols]",
    )
    parser.add_argument(
        "--ranks", type=numbers, default=[2, 4], help="for mpi-tcp: of 2, 4 and 8 [default: 2,4]"
    )
    parser.add_argument(
        "--sizes",
        type=numbers,
        default=TCP_SIZES,
        help="for mpi-tcp: bytes, such as 8,4K,1M [default: ten from 8 to 64M]",
    )
    parser.add_argument(
        "--samples", type=int, help="for each point of a C program [default: 15 to 301, by size]"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    if options.samples is not None:
        os.environ["TIMINGS_SAMPLES"] = str(options.samples)
    library = chosen_library(parser, options.library)

    print("Float32, microseconds a call. A ratio is the peer's all-reduce time over comm-lib's.")
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(library, Path(scratch))
        for section in options.sections or SECTIONS[:-1]:
            try:
                run_section(bench, section, options)
            except (Failure, OSError) as failure:
                print(f"\nThe section `{section}` failed: {failure}.", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
