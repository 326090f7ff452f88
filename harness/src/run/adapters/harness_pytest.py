"""The harness's pytest plug-in. It writes a line of JSON for each event as it happens, so that
results survive a crash or a hang, which pytest's own XML does not."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import pytest

# Taken out of the environment, so that xdist's workers and nested runs stay silent.
EVENTS = os.environ.pop("HARNESS_PYTEST_EVENTS", None)
OWNER = os.getpid()
LONGEST_TEXT = 64 << 10
log_size_at_start: dict[str, int] = {}


def emit(event: str, **fields: Any) -> None:
    if EVENTS is None or os.getpid() != OWNER:
        return
    line = json.dumps({"event": event, **fields}, ensure_ascii=False)
    with open(EVENTS, "a", encoding="utf-8", errors="replace") as events:
        events.write(line + "\n")


def describe(report: pytest.TestReport | pytest.CollectReport) -> dict[str, str]:
    cause = report.longrepr
    if report.skipped and hasattr(report, "wasxfail"):
        return {"message": f"expected to fail: {report.wasxfail}", "text": ""}
    if isinstance(cause, tuple):
        return {"message": cause[2].replace("Skipped: ", "", 1), "text": ""}
    text = report.longreprtext
    crash = getattr(cause, "reprcrash", None)
    message = crash.message if crash else text
    return {"message": message[:LONGEST_TEXT], "text": text[-LONGEST_TEXT:]}


def log_size() -> int:
    """Between a test's phases nothing is captured, so standard output is the log."""
    with contextlib.suppress(OSError):
        return os.fstat(1).st_size
    return 0


def output_bytes(report: pytest.TestReport) -> int:
    """What pytest captured, and what went past it to the log."""
    uncaptured = log_size() - log_size_at_start.get(report.nodeid, log_size())
    return max(uncaptured, 0) + sum(len(content) for _, content in report.sections)


def emit_listing(event: str, nodes: Iterable[str]) -> None:
    emit(event, nodes=list(nodes))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """After a crash the harness starts pytest again, without the tests that have a result."""
    with open(os.environ["HARNESS_PYTEST_DONE"], encoding="utf-8") as file:
        done = set(json.load(file))
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    emit_listing("deselected", (item.nodeid for item in items))


def pytest_collection_finish(session: pytest.Session) -> None:
    emit_listing("collected", (item.nodeid for item in session.items))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids: Sequence[str]) -> None:
    emit_listing("collected_by_worker", ids)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        emit("not_collected", node=report.nodeid, failed=report.failed, **describe(report))


def pytest_runtest_logstart(nodeid: str) -> None:
    log_size_at_start[nodeid] = log_size()
    emit("started", node=nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # Of a subtest, only a failure says anything about the whole test.
    if hasattr(report, "context") and not report.failed:
        return
    emit(
        "phase",
        node=report.nodeid,
        phase=report.when,
        outcome=report.outcome,
        output_bytes=output_bytes(report),
        **describe(report),
    )
    # xdist's report of a crashed worker is the last word on its test.
    if report.when not in ("setup", "call", "teardown"):
        emit("finished", node=report.nodeid)


def pytest_runtest_logfinish(nodeid: str) -> None:
    emit("finished", node=nodeid)


def pytest_internalerror(excrepr: object) -> None:
    emit("internal_error", text=str(excrepr)[-LONGEST_TEXT:])


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main() -> Generator[None, Any, None]:
    """An exception in a late hook exits with 1, just as failed tests do."""
    outcome = yield
    if outcome.excinfo is None:
        emit("ended")
