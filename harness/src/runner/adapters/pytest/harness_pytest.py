"""The harness's pytest plug-in. It makes pytest a worker, which collects once and runs each test
that it is told to. Events are sent as they happen, so results survive a crash or a hang."""

from __future__ import annotations

import faulthandler
import io
import os
import re
import socket
import sys
from collections.abc import Generator, Sequence

# Imported by name, so that a test's patches do not reach them.
from json import dumps, loads
from os import getpid, listdir
from typing import Any

import pytest
from harness_capture import Capture
from harness_channel import Files, Socket, identity
from harness_listing import listing_of, parameter_orders

MAX_TEXT = 64 << 10
MAX_FAILURE = 16 << 20
# How pytest-dependency skips a test.
UNMET_DEPENDENCY = re.compile(r"\S.* depends on (?:.*::)?(.+)")


class Worker:
    def __init__(self, address: str, lists: bool, fork_server: list[str], capture: Capture) -> None:
        self.transport = Socket(address[1:]) if address.startswith("@") else Files(address)
        self.lists = lists
        self.capture = capture
        self.pid = getpid()
        self.request = 0
        self.last_run = ""
        self.terminal: Any = None
        # How many of the failures in pytest's count have been sent to the harness.
        self.reported = 0
        self.skipped: set[str] = set()
        # For each test that has run, its initial globals if it is a doctest.
        self.doctest_globals: dict[str, dict[str, Any]] = {}
        # For each test that has run, its properties at collection.
        self.properties: dict[str, list[tuple[str, object]]] = {}
        # A subtest report of the running test.
        self.subtests: list[pytest.TestReport] = []
        # The value of xdist's --dist.
        self.dist = "no"
        self.forks = None
        if fork_server:
            from harness_forks import Client

            self.forks = Client(fork_server)

    def emit(self, event: str, **fields: Any) -> None:
        if getpid() == self.pid:
            line = dumps({"event": event, **fields}, ensure_ascii=False) + "\n"
            self.transport.send(line.encode(errors="replace"))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        if self.lists:
            self.emit("deselected", node_ids=[item.nodeid for item in items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.reported += report.failed
        if report.failed or (report.skipped and self.lists):
            details = describe(report)
            self.emit("not_collected", node_id=report.nodeid, failed=report.failed, **details)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if self.forks and (why := self.forks.wait_until_ready()):
            raise pytest.UsageError(why)
        items = {item.nodeid: item for item in session.items}
        listed = [listing_of(item, self.dist) for item in session.items] if self.lists else []
        self.terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        self.session, option = session, vars(session.config.option)
        self.capture.start(session.config)
        if self.terminal:
            # Colour codes would count towards the length at which pytest cuts an explanation.
            session.config.get_terminal_writer().code_highlight = False
        # Older releases have no such limit.
        max_warnings = getattr(self.terminal, "_get_max_warnings", lambda: None)()
        self.emit(
            "collected",
            tests=listed,
            facts=facts(),
            rank=IDENTITY,
            reports_on_session=bool(option.get("cov_source") or option.get("xmlpath")),
            max_warnings=max_warnings,
            warnings=self.warnings(),
            parameter_orders=parameter_orders(session.items),
        )
        prepared_for, files = None, open_files()
        for line in self.transport.lines():
            self.request += 1
            request = loads(line)
            item = items.get(request["node_id"])
            if item is not prepared_for:
                self.tear_down_for(item, session)
            if request["node_id"] is None:
                break
            if item is None:
                self.emit("missing", node_id=request["node_id"])
                break
            prepared_for = items.get(request["next"])
            self.reset(item)
            warnings, failures = self.warnings(), self.reported
            self.run(item, prepared_for, request["stacks_after"])
            stops = bool(session.shouldfail or session.shouldstop)
            self.emit(
                "finished",
                request=self.request,
                stops=stops,
                warnings=self.warnings() - warnings,
                holds_files=self.reported > failures and open_files() > files,
            )
        # A non-zero exit then means an unreported problem, such as a plug-in's verdict.
        session.testsfailed = max(session.testsfailed - self.reported, 0)
        if not self.reported and (session.shouldfail or session.shouldstop):
            session.testsfailed += 1
        return True

    def warnings(self) -> int:
        return len(getattr(self.terminal, "stats", {}).get("warnings", ()))

    def run(self, item: pytest.Item, then: pytest.Item | None, stacks_after: float | None) -> None:
        streams = sys.stdin, sys.stdout, sys.stderr
        # No signal reaches a rank on another node, so it dumps its stacks on a timer.
        if stacks_after:
            faulthandler.dump_traceback_later(stacks_after, file=2)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=then)
        if stacks_after:
            faulthandler.cancel_dump_traceback_later()
        # pytest's capture would have restored the streams.
        sys.stdin, sys.stdout, sys.stderr = streams
        if getpid() != self.pid:
            os._exit(0)

    def reset(self, item: Any) -> None:
        """Clears the state that a repeated test has kept from its last round."""
        names = getattr(getattr(item, "dtest", None), "globs", {})
        if item.nodeid in self.doctest_globals:
            names.update(self.doctest_globals[item.nodeid])
            item._report_sections.clear()
            warnings = getattr(self.terminal, "stats", {}).get("warnings", [])
            warnings[:] = [warning for warning in warnings if warning.nodeid != item.nodeid]
            if getattr(item, "cls", None):
                vars(item).pop("_instance", None)
                item._obj = None
        self.doctest_globals[item.nodeid] = dict(names)
        item.user_properties[:] = self.properties.setdefault(item.nodeid, item.user_properties[:])

    def tear_down_for(self, item: pytest.Item | None, session: pytest.Session) -> None:
        """pytest keeps the fixtures that the next test shares, and the harness's guess at that test
        can be wrong."""
        call = pytest.CallInfo.from_call(
            lambda: session._setupstate.teardown_exact(item), "teardown"
        )
        if call.excinfo:
            text = str(call.excinfo.getrepr(style="short"))[-MAX_TEXT:]
            message = call.excinfo.exconly()[:MAX_TEXT]
            fields = {"node_id": self.last_run, "phase": "teardown", "outcome": "failed"}
            self.emit("phase", request=0, message=message, text=text, **fields)

    def mute_terminal(self) -> Generator[None, Any, None]:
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
        self.emit("started", request=self.request)
        yield from self.mute_terminal()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None, Any, None]:
        yield from self.mute_terminal()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, None]:
        is_subtest = hasattr(report, "context")
        if is_subtest:
            self.capture.show_subtest(report)
            # One report is enough, and a subtest that ran takes precedence.
            if not self.subtests or not report.skipped:
                self.subtests = [report]
        elif report.when == "setup":
            self.subtests = []
        elif report.user_properties:
            pairs = [[str(name), str(value)[:MAX_TEXT]] for name, value in report.user_properties]
            self.emit("properties", request=self.request, pairs=pairs)
        if report.failed or (not is_subtest and (report.when == "call" or not report.passed)):
            fields = {"node_id": report.nodeid, "phase": report.when, "outcome": report.outcome}
            details = describe(report)
            # pytest passes a test whose subtests all skip, though it has checked nothing.
            if report.passed and self.subtests and self.subtests[0].skipped:
                fields["outcome"], details = "skipped", describe(self.subtests[0])
            if is_subtest and report.failed:
                details["text"] = f"___ {report.head_line} ___\n{details['text']}"
            if report.skipped:
                details["message"] = self.reason_of_skip(report, details["message"])
            self.emit("phase", request=self.request, **fields, **details)
            if not (report.skipped and self.last_run):
                self.last_run = report.nodeid
        if report.when == "teardown" and report.caplog:
            print(report.caplog, file=sys.__stderr__)
        counted = self.session.testsfailed
        yield from self.mute_terminal()
        self.reported += self.session.testsfailed - counted

    def reason_of_skip(self, report: pytest.TestReport, reason: str) -> str:
        """A test whose dependency failed, or ran in another process, is not merely skipped."""
        if "dependency" not in report.keywords:
            return reason
        unmet = UNMET_DEPENDENCY.fullmatch(reason)
        if unmet and unmet[1] not in self.skipped:
            return f"Previous test failed: {reason}"
        item = next(item for item in self.session.items if item.nodeid == report.nodeid)
        names = (mark.kwargs.get("name", item.name) for mark in item.iter_markers("dependency"))
        self.skipped.update(names)
        return reason

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        """Plug-ins that retry log a failure only after the teardown, which may never end."""
        made = yield
        if made.excinfo is None and (report := made.get_result()).failed:
            fields = {"node_id": report.nodeid, "phase": report.when, "outcome": "held"}
            self.emit("phase", request=self.request, **fields, **describe(report))

    def pytest_internalerror(self, excrepr: object) -> None:
        self.emit("internal_error", text=str(excrepr)[-MAX_TEXT:])


def describe(report: pytest.TestReport | pytest.CollectReport) -> dict[str, str]:
    cause = report.longrepr
    if report.skipped and hasattr(report, "wasxfail"):
        return {"message": f"expected to fail: {report.wasxfail}", "text": ""}
    if isinstance(cause, tuple):
        return {"message": cause[2].replace("Skipped: ", "", 1), "text": ""}
    text = "" if cause is None else report.longreprtext
    crash = getattr(cause, "reprcrash", None)
    message = crash.message if crash else text
    return {"message": bounded(message), "text": bounded(text)}


def bounded(text: str) -> str:
    """The harness shortens a failure itself, so that it loses none of its errors."""
    if len(text) <= MAX_FAILURE:
        return text
    gap = "[harness] too much output: not all of its errors are kept"
    return f"{text[:MAX_TEXT]}\n{gap}\n{text[-MAX_TEXT:]}"


def open_files() -> int:
    """Sockets and locks count too. A test may have used up all descriptors."""
    try:
        return len(listdir("/proc/self/fd"))
    except OSError:
        return sys.maxsize


def facts() -> dict[str, str]:
    """The versions of torch and its NCCL, if the tests have imported torch."""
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
    fork_server = os.environ.pop("HARNESS_PYTEST_FORKS", "").split()
    capture = Capture(os.environ.pop("HARNESS_PYTEST_OUTPUT", ""))
    return Worker(address, bool(lists), fork_server, capture) if address else None


WORKER = connect()
IDENTITY = identity()


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, Any, None]:
    if WORKER is not None:
        WORKER.capture.defer(early_config, args)
    yield


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, None]:
    if WORKER is None:
        yield
        return
    option = config.option
    WORKER.dist = getattr(option, "dist", "no")
    if WORKER.dist == "each":
        raise pytest.UsageError(
            "the harness's workers take xdist's place, so --dist=each cannot be"
        )
    option.numprocesses, option.dist, option.tx = 0, "no", []
    option.capture = "no"
    option.no_header = option.no_summary = True
    # Each pytest empties this directory, so each worker needs its own.
    if option.basetemp:
        os.makedirs(option.basetemp, exist_ok=True)
        option.basetemp = os.path.join(option.basetemp, f"{socket.gethostname()}-{getpid()}")
    config.pluginmanager.register(WORKER, "harness_worker")
    outcome = yield
    # A late hook may have raised, or a test may have left through os._exit(0).
    if outcome.excinfo is None:
        WORKER.emit("ended")
