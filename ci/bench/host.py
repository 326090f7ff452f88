"""Times comm-lib's host back end beside Open MPI and Gloo. ci/bench/host runs it."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIZES = [8, 4 << 10, 1 << 20, 64 << 20]
PROTOCOL_SIZES = [8 << step for step in range(14)]
PROTOCOLS = ["LL", "LL128", "Simple"]
SECTIONS = ["mpi", "oversubscribed", "torch", "tcp", "protocols"]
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


class Failure(Exception):
    pass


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


def read_times(lines: Iterable[str]) -> Times:
    points = [json.loads(line) for line in lines if line.startswith('{"name"')]
    return {(point["name"], point["bytes"]): point["microseconds"] for point in points}


class Bench:
    def __init__(self, library: Path, scratch: Path) -> None:
        self.library = library
        self.scratch = scratch
        (scratch / "libnccl.so.2").symlink_to(library)

    def program(self) -> str:
        program = self.scratch / "timings"
        if not program.exists():
            source = ROOT / "comm-lib/bench/host/timings.c"
            build = ["mpicc", "-O2", "-Wall", "-Wextra", f"-I{ROOT}/comm-lib/nccl/include"]
            # An old-style RPATH wins over another NCCL on LD_LIBRARY_PATH.
            link = [str(self.library), "-lm", f"-Wl,--disable-new-dtags,-rpath,{self.scratch}"]
            run_together([([*build, str(source), "-o", str(program), *link], {})])
        return str(program)

    def mpi(self, ranks: int, names: str, sizes: Sequence[int], **variables: str) -> Times:
        """Two ranks get a core each. More share two cores."""
        command = ["mpirun", "--allow-run-as-root", "-n", str(ranks)]
        command += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
        if ranks == 2:
            command += ["--bind-to", "core"]
        else:
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
            command += ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
            command += ["taskset", "--cpu-list", cores]
        command += [self.program(), names, *map(str, sizes)]
        return read_times(run_together([(command, variables)]))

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
            logs = [path.read_text() for path in self.scratch.glob("rank-*.log")]
            inits = re.findall(r".*Init COMPLETE.*", "\n".join([*lines, *logs]))
            if not inits or not all(re.search(r"\bnodes 2\b", line) for line in inits):
                raise Failure("the library did not log that it saw two nodes")
        return read_times(lines)


def size_name(size: int) -> str:
    units = [(1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")]
    return next(f"{size // unit} {name}" for unit, name in units if size % unit == 0)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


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


def run_section(bench: Bench, section: str) -> None:
    if section == "protocols":
        compare_protocols(bench)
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
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    library = options.library
    if library is None:
        build = ["cargo", "build", "--release", "--locked", "--package", "comm-lib-nccl"]
        subprocess.run(build, cwd=ROOT, check=True)
        library = ROOT / "target/release/libnccl.so"
    if not library.is_file():
        parser.error(f"{library} is not a file")

    print("Float32, microseconds a call. A ratio is the peer's all-reduce time over comm-lib's.")
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(library.resolve(), Path(scratch))
        for section in options.sections or SECTIONS[:-1]:
            try:
                run_section(bench, section)
            except (Failure, OSError) as failure:
                print(f"\nThe section `{section}` failed: {failure}.", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
