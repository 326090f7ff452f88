"""Writes run directories and their pages, for the browser's tests and its benchmark."""

import json
import subprocess
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

Event = dict[str, Any]
FIXTURES = Path(__file__).parents[3] / "fixtures"


def failed(message: str, text: str = "", kind: str = "failure", how: str = "failed") -> Event:
    return {how: {"kind": kind, "message": message, "text": text, "excusable": True}}


def result(name: str, outcome: Event | str = "passed", **fields: Any) -> Event:
    usual = {"event": "result", "suite": "unit", "classname": "Ring", "seconds": 1.0}
    return {**usual, "name": name, "outcome": outcome, **fields}


def point(series: str, size: int, ratio: float, finding: str, mode: str = "eager") -> list[Event]:
    """A benchmark's result and its figures."""
    baseline, spread = 8 + size / 1e5, 1.2 if finding == "noisy" else 1.02
    comparison = {"series": series, "mode": mode, "bytes": size, "rounds": 9, "finding": finding}
    comparison |= {"baseline": baseline, "candidate": baseline * ratio, "limit": 1.1}
    comparison |= {"ratio": ratio, "low": ratio / spread, "high": ratio * spread}
    outcome = failed("slower than the baseline") if finding == "slower" else "passed"
    test = result(f"{mode}.{size}", outcome, suite="perf", classname=series)
    return [test, {**test, "event": "comparison", "comparison": comparison}]


def write_run(
    directory: Path, events: Iterable[Event], day: float = 20, minimum: int = 0, **facts: str
) -> Path:
    """Day 1 is the first of June 2026. A run without a `minimum` counts as narrowed."""
    events = list(events)
    began = datetime(2026, 5, 31, 10, tzinfo=timezone.utc) + timedelta(day)
    time, origin = began.isoformat(), int(began.timestamp() * 1000)
    names = dict.fromkeys(event["suite"] for event in events if "suite" in event)
    start = {"event": "start", "version": 2, "time": time, "scope": "all", "facts": facts}
    start |= {"suites": [{"name": name, "minimum": minimum} for name in names]}
    start |= {"left_out": [], "every_suite": True}
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "record.jsonl").open("w") as record:
        for event in [start, *events, {"event": "end", "time": time}]:
            moved = {"started": origin + event["started"]} if "started" in event else {}
            print(json.dumps(event | moved, separators=(",", ":")), file=record)
    return directory


def harness(binary: Path, directory: Path, *arguments: str | Path) -> None:
    done = subprocess.run([binary, *arguments], cwd=directory, capture_output=True, text=True)
    if done.returncode not in (0, 1, 3):
        raise RuntimeError(done.stderr)


def report(binary: Path, directory: Path, *arguments: str | Path) -> Path:
    harness(binary, directory, "report", *arguments)
    return directory / "report.html"
