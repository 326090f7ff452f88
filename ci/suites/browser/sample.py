"""A run with every status, whose page has every section."""

import json
from pathlib import Path

from records import Event, failed, harness, point, report, result, write_run

LATE = failed("RuntimeError: rank 3 is late", "in wait\nRuntimeError: rank 3 is late")
WRAPPED = failed(
    "RuntimeError: Process 0 exited with error code 10 and exception:",
    'Traceback (most recent call last):\n  File "ring.py", line 1\nTypeError: no such type',
)


def tests() -> list[Event]:
    """One starts every 0.6 s, and all have 10 s."""
    results = [
        result("test_late", LATE, log="logs/unit/late.log", seconds=4.0),
        *(result(f"test_late_{letter}", LATE) for letter in "abcde"),
        result("test_hang", failed("no end", kind="timeout"), seconds=10.0),
        result("test_listed", WRAPPED),
        result("test_mended"),
        result("test_unsteady", failed("port in use", how="flaky")),
        result("test_eight_gpus", {"skipped": "needs eight"}),
        result("test_unreached", "not_run"),
        result("test_slow", seconds=8.0),
        *(result(f"test_fine_{number}", suite="more") for number in range(40)),
    ]
    return [test | {"limit": 10.0, "started": at * 600} for at, test in enumerate(results)]


def benchmarks() -> list[Event]:
    """Eight sizes in two modes. In the eager one, 16 KiB is noisy and 1 MiB is slower."""
    facts = {"library": "comm-lib", "library_version": "0.2"}
    facts |= {"baseline": "nccl", "baseline_version": "2.28"}
    events: list[Event] = [{"event": "facts", "suite": "perf", "facts": facts}]
    for step in range(8):
        size = 1024 * 4**step
        ratio, finding = {5: (1.4, "slower"), 2: (1.05, "noisy")}.get(step, (0.9, "within"))
        points = point("all_reduce.float32", size, 0.7 + step / 30, "within", "graph")
        points += point("all_reduce.float32", size, ratio, finding)
        events += [event | {"started": 33_000} for event in points]
    return events


def write_page(binary: Path, directory: Path) -> Path:
    run = write_run(directory / "run", tests() + benchmarks(), gpu="H100", torch="2.16")
    (run / "logs/unit").mkdir(parents=True)
    (run / "logs/unit/late.log").write_text("rank 0 is here\n" * 200 + "rank 3 waits\n")
    for day in range(1, 7):
        earlier = [result("test_late", LATE if day > 4 else "passed", seconds=day)]
        write_run(directory / f"old/{day}", earlier, day, gpu="H100", torch=f"2.{15 + (day > 4)}")
    harness(binary, directory, "history", "import", "old", "run")
    known = dict.fromkeys(["test_listed", "test_mended"], "float8")
    (directory / "known_failures.json").write_text(
        json.dumps({"tests": known, "categories": {"float8": "not supported"}})
    )
    return report(binary, directory, "run")
