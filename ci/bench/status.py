"""Times `harness status` beside the git and SQL that it replaces. ci/bench/status runs it."""

from __future__ import annotations

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from triage import Measured, case, measure, median, name, write_report

ENTRIES = TESTS = 10_000
RUNS = 1000
COMMITS = 100_000
DAYS = 1000
FLAKY_TESTS = 300
REPEATS = 5
START = 1_700_000_000
LIST = "known_failures.json"
FAILED, PASSED = 4, 2

SQL = """
import sqlite3, sys
query = "SELECT test, count(*), sum(milliseconds) FROM results WHERE mark = 4 GROUP BY test"
print(len(sqlite3.connect(sys.argv[1]).execute(query).fetchall()))
"""


def entry_line(number: int) -> str:
    fields = {
        "category": f"cause_{number % 200}",
        "kind": "failure",
        "message": rf"\ARuntimeError: rank \d+ read {number} bytes too few$",
        "owner": f"team-{number % 30}",
        "when": {"torch": f">=2.{number % 12}"},
    }
    return f"    {json.dumps(name(number))}: {json.dumps(fields)}"


def commits() -> Iterator[str]:
    """For git fast-import. Each commit edits a source file, and each day's first adds entries."""
    lines = [entry_line(number) for number in range(ENTRIES)]
    categories = json.dumps({f"cause_{number}": "a cause" for number in range(200)})
    for number in range(COMMITS):
        seconds = START + number * DAYS * 86_400 // COMMITS
        files = {f"src/{number % 50}/{number % 2000}.c": str(number)}
        if number % (COMMITS // DAYS) == 0:
            tests = ",\n".join(lines[: (number * DAYS // COMMITS + 1) * ENTRIES // DAYS])
            files[LIST] = f'{{\n  "tests": {{\n{tests}\n  }},\n  "categories": {categories}\n}}\n'
        yield f"commit refs/heads/main\ncommitter a <a@example.invalid> {seconds} +0000\ndata 0\n"
        for path, text in files.items():
            yield f"M 644 inline {path}\ndata {len(text)}\n{text}\n"


def make_repository() -> list[str]:
    """Returns a commit for each run."""
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main"], check=True)
    importing = ["git", "fast-import", "--quiet"]
    with subprocess.Popen(importing, stdin=subprocess.PIPE, text=True) as git:
        assert git.stdin
        git.stdin.writelines(commits())
    # As a clone has it: repacked, and without a commit graph, which would make walks quicker.
    subprocess.run(["git", "repack", "-adfq"], check=True)
    subprocess.run(["git", "checkout", "--quiet", "main", "--", LIST], check=True)
    log = subprocess.check_output(["git", "rev-list", "--reverse", "main"], text=True)
    return log.split()[:: COMMITS // RUNS]


def make_history(harness: str, database: Path, hashes: list[str], failing: int) -> None:
    """The harness imports one run, and SQL copies it, which takes seconds and not minutes."""
    report, chance = Path("run.xml"), random.Random(1)
    write_report(report, (case(number, "RuntimeError: no") for number in range(TESTS)))
    measure([harness, "history", "import", report, "--history", database], 0)
    with sqlite3.connect(database) as connection:
        connection.executescript("DELETE FROM results; DELETE FROM visits; DELETE FROM runs")
        for run, commit in enumerate(hashes, 1):
            facts = json.dumps({"commit": commit, "gpu": "H100", "torch": "2.16.0"})
            when = (START + run * DAYS * 86_400 // RUNS) * 10**6
            connection.execute("INSERT INTO runs VALUES (?1, ?1, ?2, 'r', 1, 0)", (run, when))
            connection.execute("INSERT INTO visits VALUES (?1, ?1, 'c10d', ?2, 1)", (run, facts))
            flakes = {TESTS - test for test in range(FLAKY_TESTS) if chance.random() < 0.1}
            fails = [test <= failing or test in flakes for test in range(TESTS + 1)]
            rows = (
                (run, test, FAILED if fails[test] else PASSED, 1 if fails[test] else None)
                for test in range(1, TESTS + 1)
            )
            connection.executemany("INSERT INTO results VALUES (?, ?, ?, ?, 1300)", rows)


def row(title: str, runs: list[Measured]) -> None:
    result = median(runs)
    print(f"| {title} | {result.seconds:.2f} | {result.mebibytes:.0f} |", flush=True)


def main() -> None:
    harness, git = sys.argv[1], shutil.which("git") or "git"
    today = time.strftime("%Y-%m-%d", time.gmtime(START + DAYS * 86_400))
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        hashes = make_repository()
        print("| Command | s | MiB |\n|---|--:|--:|")
        for failing in (TESTS // 10, TESTS - FLAKY_TESTS):
            database = Path(f"{failing}.sqlite")
            make_history(harness, database, hashes, failing)
            status: list[str | Path] = [harness, "status", "--history", database, "--as-of", today]
            found = json.loads(subprocess.check_output([*status, "--format", "json"]))
            dated = sum(entry["added"] is not None for entry in found["entries"])
            if (dated, found["history"]["tests"]) != (ENTRIES, RUNS * TESTS):
                sys.exit(f"status dated {dated} entries, and saw {found['history']}")
            title = f"{failing:,} tests fail in each run"
            row(f"`status`, {title}", [measure(status, 0) for _ in range(REPEATS)])
            with_page = [*status, "--format", "json", "--html", "status.html"]
            row(
                "The same as JSON, and with the page",
                [measure(with_page, 0) for _ in range(REPEATS)],
            )
            row(
                "SQL for the time by test alone",
                [measure([sys.executable, "-c", SQL, database], 0)],
            )
        search = [git, "log", "--format=%cs", "-S", name(0), "--", LIST]
        row("`git log -S` for the age of one entry", [measure(search, 0)])


if __name__ == "__main__":
    main()
