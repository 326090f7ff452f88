"""What the benchmarks of comm-lib's host back end share."""

from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Failure(Exception):
    pass


def chosen_library(parser: argparse.ArgumentParser, library: Path | None) -> Path:
    """The library that the user named, or else a new build."""
    if library is None:
        build = ["cargo", "build", "--release", "--locked", "--package", "comm-lib-nccl"]
        subprocess.run(build, cwd=ROOT, check=True)
        library = ROOT / "target/release/libnccl.so"
    if not library.is_file():
        parser.error(f"{library} is not a file")
    return library.resolve()


def compile_program(compiler: str, name: str, library: Path, scratch: Path) -> str:
    """Builds a program of comm-lib/bench/host in `scratch`, unless it is there already."""
    program, link = scratch / name, scratch / "libnccl.so.2"
    if not link.exists():
        link.symlink_to(library)
    if not program.exists():
        command = [compiler, "-O2", "-Wall", "-Wextra", f"-I{ROOT}/comm-lib/nccl/include"]
        command += [f"{ROOT}/comm-lib/bench/host/{name}.c", "-o", str(program)]
        # An old-style RPATH wins over another NCCL on LD_LIBRARY_PATH.
        command += [str(library), "-lm", "-pthread", f"-Wl,--disable-new-dtags,-rpath,{scratch}"]
        if subprocess.run(command).returncode:
            raise Failure(f"{name}.c did not compile")
    return str(program)


def check_nodes(logs: Iterable[Path], nodes: int) -> None:
    """Fails unless every rank logged that many nodes. Older releases call them machines."""
    text = "\n".join(path.read_text(errors="replace") for path in logs)
    seen = re.findall(r"\b(?:nodes|machines) (\d+)\b.*Init COMPLETE", text)
    if set(seen) != {str(nodes)}:
        raise Failure(f"the library did not log that it saw {nodes} nodes")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
