"""The harness's pytest plug-in. It makes pytest a worker, which collects once and runs each test
that it is told to. Events are sent as they happen, so results survive a crash or a hang."""

from __future__ import annotations

import faulthandler
import io
import json
import os
import re
import socket
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

LONGEST_TEXT = 64 << 10


class Socket:
    """The channel of a worker on the harness's machine."""

    def __init__(self, name: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect("\0" + name)
        # Its descriptor is used bare, since tests patch and ban sockets.
        self.file = open(self.socket.fileno(), "rb", closefd=False)  # noqa: SIM115

    def send(self, line: bytes) -> None:
        while line:
            line = line[write(self.socket.fileno(), line) :]

    def lines(self) -> Iterator[bytes]:
        return iter(self.file)


class Files:
    """The channel of a launcher's rank, which may be on another machine. Each access opens the
    file anew, as NFS needs."""

    def __init__(self, folder: str) -> None:
        self.orders = os.path.join(folder, "orders")
        self.events = os.path.join(folder, f"rank-{socket.gethostname()}-{os.getpid()}")
        self.send(b"")

    def send(self, line: bytes) -> None:
        with open_file(self.events, "ab") as events:
            events.write(line)

    def lines(self) -> Iterator[bytes]:
        position = 0
        while True:
            with open_file(self.orders, "rb") as orders:
                orders.seek(position)
                line = orders.readline()
            if line.endswith(b"\n"):
                position += len(line)
                yield line
            else:
                sleep(0.005)


# Taken now, before a test can patch them.
dumps, loads, getpid, open_file, sleep, write = (
    json.dumps,
    json.loads,
    os.getpid,
    open,
    time.sleep,
    os.write,
)


class Worker:
    def __init__(self, address: str, lists: bool) -> None:
        self.channel = Socket(address[1:]) if address.startswith("@") else Files(address)
        self.lists = lists
        self.owner = getpid()
        self.order = 0
        self.last_run = ""
        self.terminal: Any = None

    def emit(self, event: str, **fields: Any) -> None:
        if getpid() == self.owner:
            line = dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
            self.channel.send(line.encode(errors="replace"))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        if self.lists:
            self.emit("deselected", nodes=[item.nodeid for item in items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed or (report.skipped and self.lists):
            self.emit("not_collected", node=report.nodeid, failed=report.failed, **describe(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        listed = [listing_of(item) for item in session.items] if self.lists else []
        self.terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        self.emit("collected", tests=listed, facts=facts())
        prepared_for = None
        for line in self.channel.lines():
            self.order += 1
            order = loads(line)
            item = items.get(order["node"])
            if item is not prepared_for:
                self.tear_down_for(item, session)
            if order["node"] is None:
                break
            if item is None:
                self.emit("missing", node=order["node"])
                break
            prepared_for = items.get(order["then"])
            self.run(item, prepared_for, order["stacks_after"])
            stops = bool(session.shouldfail or session.shouldstop)
            self.emit("finished", order=self.order, stops=stops)
        # The harness has the failures, so any exit code but 0 is news to it.
        session.testsfailed = 0
        return True

    def run(self, item: pytest.Item, then: pytest.Item | None, stacks_after: float | None) -> None:
        # No signal reaches a rank on another machine, so it gives its stacks unasked.
        if stacks_after:
            faulthandler.dump_traceback_later(stacks_after, file=2)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=then)
        if stacks_after:
            faulthandler.cancel_dump_traceback_later()
        # A repeated test would print the last round's log again.
        getattr(item, "_report_sections", []).clear()
        if getpid() != self.owner:
            os._exit(0)

    def tear_down_for(self, item: pytest.Item | None, session: pytest.Session) -> None:
        """pytest keeps the fixtures that the next test shares, and the harness's guess at that test
        can be wrong."""
        call = pytest.CallInfo.from_call(
            lambda: session._setupstate.teardown_exact(item), "teardown"
        )
        if call.excinfo:
            text = str(call.excinfo.getrepr(style="short"))[-LONGEST_TEXT:]
            message = call.excinfo.exconly()[:LONGEST_TEXT]
            fields = {"node": self.last_run, "phase": "teardown", "outcome": "failed"}
            self.emit("phase", order=0, message=message, text=text, **fields)

    def quietly(self) -> Generator[None, Any, None]:
        """pytest's own progress is no part of a test's output."""
        writer = getattr(self.terminal, "_tw", None)
        if writer is None or not hasattr(writer, "_file"):
            yield
            return
        file, writer._file = writer._file, io.StringIO()
        yield
        writer._file = file

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None, Any, None]:
        self.emit("started", order=self.order)
        yield from self.quietly()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None, Any, None]:
        yield from self.quietly()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, None]:
        # Of a subtest, only a failure says anything about the whole test.
        is_subtest = hasattr(report, "context")
        if report.failed or (not is_subtest and (report.when == "call" or not report.passed)):
            fields = {"node": report.nodeid, "phase": report.when, "outcome": report.outcome}
            self.emit("phase", order=self.order, **fields, **describe(report))
            if not (report.skipped and self.last_run):
                self.last_run = report.nodeid
        if report.when == "teardown" and report.caplog:
            print(report.caplog, file=sys.__stderr__)
        yield from self.quietly()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        """Plug-ins that retry log a failure only after the teardown, which may never end."""
        made = yield
        if made.excinfo is None and (report := made.get_result()).failed:
            fields = {"node": report.nodeid, "phase": report.when, "outcome": "held"}
            self.emit("phase", order=self.order, **fields, **describe(report))

    def pytest_internalerror(self, excrepr: object) -> None:
        self.emit("internal_error", text=str(excrepr)[-LONGEST_TEXT:])


def describe(report: pytest.TestReport | pytest.CollectReport) -> dict[str, str]:
    cause = report.longrepr
    if report.skipped and hasattr(report, "wasxfail"):
        return {"message": f"expected to fail: {report.wasxfail}", "text": ""}
    if isinstance(cause, tuple):
        return {"message": cause[2].replace("Skipped: ", "", 1), "text": ""}
    text = "" if cause is None else report.longreprtext
    crash = getattr(cause, "reprcrash", None)
    message = crash.message if crash else text
    return {"message": message[:LONGEST_TEXT], "text": text[-LONGEST_TEXT:]}


def listing_of(item: pytest.Item) -> dict[str, Any]:
    marks = list(item.iter_markers())
    groups = [
        mark.args[0] if mark.args else mark.kwargs.get("name")
        for mark in marks
        if mark.name == "xdist_group"
    ]
    labels = sorted({mark.name for mark in marks})
    return {"node": item.nodeid, "labels": labels, "groups": [str(group) for group in groups]}


def facts() -> dict[str, str]:
    """Of the torch that the tests have imported, if they have."""
    torch = sys.modules.get("torch")
    version = str(getattr(torch, "__version__", ""))
    date = re.search(r"(?:dev|a)(20\d{6})", version)
    found = {"torch": version, "torch_date": date[1] if date else ""}
    nccl = getattr(getattr(torch, "_C", None), "_nccl_version", None)
    if nccl:
        number = nccl()
        found["torch_nccl"] = f"{number >> 32}.{number >> 16 & 0xFFFF}.{number & 0xFFFF}"
    return {name: value for name, value in found.items() if value}


def connect() -> Worker | None:
    # Taken out of the environment, so that a nested pytest stays silent.
    address = os.environ.pop("HARNESS_PYTEST_CHANNEL", None)
    lists = os.environ.pop("HARNESS_PYTEST_LISTS", None)
    return Worker(address, bool(lists)) if address else None


WORKER = connect()


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    if WORKER is None:
        yield
        return
    option = config.option
    if getattr(option, "dist", None) == "each":
        raise pytest.UsageError(
            "the harness's workers take xdist's place, so --dist=each cannot be"
        )
    option.numprocesses, option.dist, option.tx = 0, "no", []
    option.no_header = option.no_summary = True
    # Each pytest empties this folder.
    if option.basetemp:
        os.makedirs(option.basetemp, exist_ok=True)
        option.basetemp = os.path.join(option.basetemp, f"{socket.gethostname()}-{getpid()}")
    config.pluginmanager.register(WORKER, "harness_worker")
    outcome = yield
    # A late hook may have raised, or a test may have left through os._exit(0).
    if outcome.excinfo is None:
        WORKER.emit("ended")
