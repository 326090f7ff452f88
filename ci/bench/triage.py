"""Times `harness replay` beside junitparser, and `harness history`. ci/bench/triage runs it."""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

CASES = 1_000_000
CASES_PER_ENTRY = 100
REPEATS = 3
QUERIES = 11
HISTORY_RUNS = 1000
HISTORY_TESTS = 10_000

PEER = """
import sys
from junitparser import JUnitXml
print(sum(not case.is_passed for suite in JUnitXml.fromfile(sys.argv[1]) for case in suite))
"""


@dataclass
class Measured:
    seconds: float
    mebibytes: float
    last_line: str


def measure(command: Sequence[str | Path], exit_code: int) -> Measured:
    arguments = [str(word) for word in command]
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        pid = os.posix_spawn(
            arguments[0],
            arguments,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, output.fileno(), 1)],
        )
        _, status, usage = os.wait4(pid, 0)
        seconds = time.perf_counter() - started
        if os.waitstatus_to_exitcode(status) != exit_code:
            sys.exit(f"{command} ended with status {status}")
        output.seek(max(0, output.tell() - 200))
        last_line = output.read().decode(errors="replace").splitlines()[-1]
    return Measured(seconds, usage.ru_maxrss / 1024, last_line)


def median(runs: Sequence[Measured]) -> Measured:
    seconds = statistics.median(run.seconds for run in runs)
    return Measured(seconds, max(run.mebibytes for run in runs), runs[-1].last_line)


def classname(number: int) -> str:
    return f"test.distributed.test_c10d_{number // 10_000}.ProcessGroupTest{number // 100}"


def name(number: int) -> str:
    return f"test_all_reduce_coalesced_{number}_backend_nccl"


def case(number: int, error: str | None, test: str | None = None, line: int = 0) -> str:
    start = f'<testcase classname="{classname(number)}" name="{test or name(number)}" time="0.013"'
    if error is None:
        return start + "/>\n"
    text = f"test_c10d.py:{line or number % 5000}: in check\n    work.wait()\nE   {error}"
    return f'{start}><failure message="{error}">{text}</failure></testcase>\n'


def write_report(path: Path, cases: Iterable[str], day: int = 0) -> None:
    stamp = (datetime(2024, 1, 1) + timedelta(days=day)).isoformat()
    with path.open("w") as file:
        file.write(f'<testsuites><testsuite name="pytest" timestamp="{stamp}">\n')
        file.writelines(cases)
        file.write("</testsuite></testsuites>\n")


def error_of(number: int, cause: int) -> str:
    address = 0x7F0000000000 + number
    return f"RuntimeError: rank {number % 8} read {cause} bytes too few at {address:#x}"


def entry(number: int) -> tuple[str, object]:
    """Of ten entries, five are names, four have a class and a message, and one is a glob."""
    kind = number // CASES_PER_ENTRY % 10
    if kind < 5:
        return name(number), "cause"
    if kind == 9:
        return f"test_all_reduce_coalesced_{number}_*", {"category": "cause", "match": "glob"}
    message = rf"(?m)^RuntimeError: rank \d+ read {number} bytes too few at \S+$"
    key = f"{classname(number).rsplit('.', 1)[1]}.{name(number)}"
    return key, {"category": "cause", "kind": "failure", "message": message}


def listed_fail(number: int) -> str:
    return case(number, error_of(number, number) if number % CASES_PER_ENTRY == 0 else None)


def renamed(number: int) -> str:
    return name(number).replace("all_reduce", "allreduce")


def all_fail_alike(number: int) -> str:
    return case(number, "OSError: no GPU", renamed(number), line=1)


def all_fail_renamed(number: int) -> str:
    return case(number, error_of(number, number % 40), renamed(number))


def all_fail_apart(number: int) -> str:
    return case(number, error_of(number, number), renamed(number))


SCENARIOS: list[tuple[str, Callable[[int], str], int]] = [
    ("The listed tests fail", listed_fail, 0),
    ("All fail with one text; all keys stale", all_fail_alike, 1),
    ("All fail, of 40 causes; all keys stale", all_fail_renamed, 1),
    ("All fail, each of its own cause; all keys stale", all_fail_apart, 1),
]


def replays(harness: str, directory: Path) -> None:
    report, known = directory / "report.xml", directory / "known.json"
    print("| Report | Cases | MB | Text, s | JSON, s | MiB | Peer, s | MiB | Text, x | JSON, x |")
    print("|---" + "|--:" * 9 + "|")
    for title, make_case, exit_code in SCENARIOS:
        for count in (CASES // 4, CASES):
            write_report(report, map(make_case, range(count)))
            tests = dict(map(entry, range(0, count, CASES_PER_ENTRY)))
            known.write_text(json.dumps({"tests": tests, "categories": {"cause": "a"}}, indent=2))
            replay: list[str | Path] = [harness, "replay", report, "--known", known, "--no-history"]
            rounds = [
                (
                    measure(replay, exit_code),
                    measure([*replay, "--format", "json"], exit_code),
                    measure([sys.executable, "-c", PEER, report], 0),
                )
                for _ in range(REPEATS)
            ]
            text, as_json, peer = map(median, zip(*rounds, strict=True))
            if f"{peer.last_line} {'unexpected' if exit_code else 'known'}" not in text.last_line:
                sys.exit(f"the counts differ: {peer.last_line} and {text.last_line}")
            print(
                f"| {title} | {count:,} | {report.stat().st_size / 1e6:.0f} | {text.seconds:.2f} "
                f"| {as_json.seconds:.2f} | {max(text.mebibytes, as_json.mebibytes):.0f} "
                f"| {peer.seconds:.1f} | {peer.mebibytes:.0f} "
                f"| {peer.seconds / text.seconds:.1f} | {peer.seconds / as_json.seconds:.1f} |",
                flush=True,
            )


def pattern_entries(kind: str, count: int) -> dict[str, object]:
    """Each excuses the failures of one cause."""
    if kind == "Globs":
        return {f"test_*_cause{n}_*": {"category": "cause", "match": "glob"} for n in range(count)}
    elif kind == "Regular expressions":
        fields = {"category": "cause", "match": "regex"}
        return {rf"(?i)test_\w+_cause{n}_\w*": fields for n in range(count)}
    fields = {"category": "cause", "match": "glob"}
    return {"test_*": [fields | {"message": rf"rank \d+ read {n} bytes"} for n in range(count)]}


def patterns(harness: str, directory: Path) -> None:
    """The larger size has four times the entries and failures, and 16 times their product."""
    report, known = directory / "report.xml", directory / "known.json"
    print("\n| Entries | Count | Failures | s | MiB |\n|---|--:|--:|--:|--:|")
    for kind in ("Globs", "Regular expressions", "Messages under one glob"):
        for count in (1000, 4000):
            causes = ((number, number % count) for number in range(10 * count))
            write_report(
                report, (case(n, error_of(n, c), f"test_{n}_cause{c}_a") for n, c in causes)
            )
            tests = pattern_entries(kind, count)
            known.write_text(json.dumps({"tests": tests, "categories": {"cause": "a"}}, indent=2))
            replay: list[str | Path] = [harness, "replay", report, "--known", known, "--no-history"]
            result = median([measure(replay, 0) for _ in range(REPEATS)])
            print(
                f"| {kind} | {count:,} | {10 * count:,} | {result.seconds:.2f} "
                f"| {result.mebibytes:.0f} |",
                flush=True,
            )


def history(harness: str, directory: Path) -> None:
    """One test is renamed half way, and fails from the last of five versions on."""
    database, report = directory / "history.sqlite", directory / "run.xml"
    others = [case(number, None) for number in range(1, HISTORY_TESTS)]
    imports = []
    for run in range(HISTORY_RUNS):
        minor = 12 + 5 * run // HISTORY_RUNS
        test = "test_split_group" + ("_eager" if run >= HISTORY_RUNS // 2 else "")
        own = case(0, error_of(run, 1) if minor == 16 else None, test)
        write_report(report, [*others, own], run)
        facts = ["--fact", f"torch=2.{minor}.0", "--fact", f"commit={run:040x}"]
        command: list[str | Path] = [harness, "history", "import", report, *facts]
        imports.append(measure([*command, "--history", database], 0))
    megabytes = database.stat().st_size / 1e6
    print(f"\n{HISTORY_RUNS:,} runs of {HISTORY_TESTS:,} tests: {megabytes:.0f} MB")
    print("\n| Command | ms | Result |\n|---|--:|---|")
    print(f"| `history import` of one run | {median(imports).seconds * 1e3:.0f} | |")
    for title, key in [("a test", name(5000)), ("the renamed test", "test_split_group_eager")]:
        query: list[str | Path] = [harness, "history", key, "--history", database]
        result = median([measure(query, 0) for _ in range(QUERIES)])
        print(f"| `history` of {title} | {result.seconds * 1e3:.0f} | {result.last_line} |")


def main() -> None:
    harness, *parts = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        for part in (replays, patterns, history):
            if not parts or part.__name__ in parts:
                part(harness, Path(directory))


if __name__ == "__main__":
    main()
