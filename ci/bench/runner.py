"""Times `harness run` beside the runners' own parallel modes. ci/bench/runner runs it."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TESTS = 2000
PASSED = f"{TESTS} passed"
MODULES = 20
REPEATS = 7
JOBS = sorted({len(os.sched_getaffinity(0)), 8})


@dataclass
class Case:
    files: dict[str, str]
    suite: str
    # `{jobs}` stands for the parallelism.
    peer: Sequence[str]
    # What the peer prints if it ran all tests.
    summary: str


def ctest() -> Case:
    tests = "".join(f'add_test(test_{number} "/bin/true")\n' for number in range(TESTS))
    peer = ["ctest", "-j", "{jobs}"]
    return Case({"CTestTestfile.cmake": tests}, "kind = 'ctest'", peer, f"out of {TESTS}")


def cargo() -> Case:
    package = "[package]\nname = 'trivial'\nedition = '2021'\n[workspace]\n"
    tests = "".join(f"#[test] fn test_{number}() {{}}\n" for number in range(TESTS))
    peer = ["cargo", "nextest", "run", "-j", "{jobs}"]
    files = {"Cargo.toml": package, "src/lib.rs": tests}
    return Case(files, "kind = 'cargo'", peer, PASSED)


def pytest() -> Case:
    module = "".join(f"def test_{number}(): pass\n" for number in range(TESTS // MODULES))
    files = {f"test_{number}.py": module for number in range(MODULES)}
    peer = ["python3", "-m", "pytest", "-n", "{jobs}"]
    return Case(files, "kind = 'pytest'", peer, PASSED)


def seconds_of(command: Sequence[str], directory: Path, summary: str) -> float:
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        subprocess.run(command, cwd=directory, stdout=output, stderr=output, check=True)
        seconds = time.perf_counter() - started
        output.seek(0)
        if summary not in output.read():
            sys.exit(f"{command} did not print {summary!r}")
    return seconds


def kibibytes(pid: int, file: str, field: str) -> int:
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(field))


def memory_of(command: Sequence[str], directory: Path) -> str:
    """Peak memory of the harness, and of its supervisors. Polling is slow, so it is not timed."""
    quiet = subprocess.DEVNULL
    harness = subprocess.Popen(command, cwd=directory, stdout=quiet, stderr=quiet)
    own = supervisors = 0
    while harness.poll() is None:
        own = max(own, kibibytes(harness.pid, "status", "VmHWM"))
        found = subprocess.run(["pgrep", "-P", str(harness.pid)], capture_output=True, check=False)
        pids = map(int, found.stdout.split())
        supervisors = max(supervisors, sum(kibibytes(pid, "status", "RssAnon") for pid in pids))
    return f"{own / 1024:.0f} + {supervisors / 1024:.0f} MiB"


def write(directory: Path, files: dict[str, str], suite: str) -> None:
    for name, text in {**files, "harness.toml": f"[[suite]]\nname = 's'\n{suite}\n"}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def compare(harness: str, name: str, case: Case, directory: Path) -> None:
    write(directory, case.files, case.suite)
    for jobs in map(str, JOBS):
        ours = [harness, "run", "--jobs", jobs]
        peer = [word.format(jobs=jobs) for word in case.peer]
        pairs = [
            (seconds_of(ours, directory, PASSED), seconds_of(peer, directory, case.summary))
            for _ in range(1 + REPEATS)
        ]
        # The first pair builds, and warms the caches.
        times = list(zip(*pairs[1:], strict=True))
        own, theirs = map(statistics.median, times)
        cells = [f"{statistics.median(t):.2f} s ({min(t):.2f} to {max(t):.2f})" for t in times]
        row = [name, jobs, *cells, f"{own / theirs:.2f}", memory_of(ours, directory)]
        print("|", " | ".join(row), "|", flush=True)


def flood(harness: str, directory: Path) -> None:
    script = "yes NCCL INFO AllReduce opCount 0 count 1024 | head -c 1000000000"
    tests = "".join(f'add_test(flood_{number} sh -c "{script}")\n' for number in range(8))
    checks = "log = { forbid = ['NCCL WARN'], max_bytes = '2 GB' }"
    write(directory, {"CTestTestfile.cmake": tests}, f"kind = 'ctest'\n{checks}")
    command = [harness, "run", "--jobs", "8"]
    seconds = seconds_of(command, directory, "8 passed")
    on_disk = sum(log.stat().st_size for log in directory.rglob("*flood*.log")) / 2**20
    memory = memory_of(command, directory)
    print(f"8 tests of 1 GB at once: {seconds:.1f} s, {memory}, {on_disk:.0f} MiB of logs")


def main(harness: str, *chosen: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("CARGO_TARGET_DIR", None)
    print("| Tests | Jobs | Harness | Peer | Ratio | Memory |")
    for make in (ctest, cargo, pytest):
        if not chosen or make.__name__ in chosen:
            with tempfile.TemporaryDirectory() as directory:
                compare(harness, make.__name__, make(), Path(directory))
    if not chosen or "flood" in chosen:
        with tempfile.TemporaryDirectory() as directory:
            flood(harness, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
