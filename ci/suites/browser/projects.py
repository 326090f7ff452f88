"""Writes checkouts with a list and a history, and their status pages."""

import json
import os
import random
import subprocess
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from records import Event, failed, harness, result, write_run

# Day 1 is the first of June 2026, as in `write_run`.
TODAY = 400


def day_of(day: int) -> str:
    return str(date(2026, 5, 31) + timedelta(day))


def write_list(directory: Path, tests: dict[str, Any], categories: dict[str, Any]) -> None:
    used = {entry if isinstance(entry, str) else entry["category"] for entry in tests.values()}
    known = {"tests": tests, "categories": {name: categories[name] for name in sorted(used)}}
    (directory / "known_failures.json").write_text(json.dumps(known, indent=2))


def commit_list(directory: Path, day: int) -> None:
    person = {"NAME": "A", "EMAIL": "a@example.invalid", "DATE": f"{day_of(day)}T09:00:00Z"}
    roles = ["AUTHOR", "COMMITTER"]
    env = {f"GIT_{role}_{field}": value for role in roles for field, value in person.items()}
    env |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in ["init -q", "add known_failures.json", "commit -qm list"]:
        subprocess.run(["git", *arguments.split()], cwd=directory, env=env, check=True)


def status(binary: Path, directory: Path, *arguments: str) -> Path:
    today = day_of(TODAY)
    harness(binary, directory, "status", "--as-of", today, "--html", "status.html", *arguments)
    return directory / "status.html"


def write_large(binary: Path, directory: Path) -> None:
    """A list that grew over a year, with 300 categories and 40 owners, and its runs."""
    entries, runs, chance = 10_000, 1000, random.Random(0)
    categories = {
        f"cause_{at}": {"description": f"Cause {at}. " * 10, "owner": f"team-{at % 40}"}
        for at in range(300)
    }
    tests = {f"test_{at}": f"cause_{int(chance.random() ** 3 * 300)}" for at in range(entries)}
    for step in range(1, 6):
        write_list(directory, dict(list(tests.items())[: entries * step // 5]), categories)
        commit_list(directory, step * 78 - 70)
    for run in range(runs):
        events: list[Event] = []
        for at in range(20):
            is_broken = at < 4 + 14 * run / runs
            events.append(result(f"test_{at}", failed("no") if is_broken else "passed", seconds=90))
            how = chance.choice(["failed", "flaky"])
            outcome = failed("late", how=how) if chance.random() < at / 100 else "passed"
            events.append(result(f"test_unsteady_{at}", outcome))
        day = 1 + run * (TODAY - 1) / runs
        write_run(directory / f"runs/{run}", events, day, minimum=1, gpu="H100")
    harness(binary, directory, "history", "import", "runs")
