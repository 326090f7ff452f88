"""pytest's capture of output has no cap, and hides a test's output until it ends. So a worker
captures only where an outcome can depend on that, and passes all that it captures on."""

from __future__ import annotations

import io
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

import pytest
from _pytest.capture import DontReadFromInput

READS_CAPTURE = re.compile(rb"\.capstd(out|err)\b|Captured std|\.(get_)?sections\b")


class Capture:
    def __init__(self, directory: str) -> None:
        # The harness reads the files in this directory if the worker dies.
        self.directory = directory
        self.method = "no"
        self.is_asked_for = False

    def defer(self, config: pytest.Config, args: list[str]) -> None:
        """Stops pytest from starting its capture, and remembers the method."""
        options = config.known_args_namespace
        self.method, options.capture = getattr(options, "capture", "no"), "no"
        self.is_asked_for = any(word.startswith("--capture") for word in args)
        # As under capture, input cannot be read and any text can be printed.
        if self.method in ("fd", "sys"):
            sys.stdin = DontReadFromInput()
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", errors="replace")

    def start(self, config: pytest.Config) -> None:
        """Starts capturing if needed. Call it after collection, when every conftest.py is known."""
        manager: Any = config.pluginmanager.get_plugin("capturemanager")
        if self.method == "no" or not (self.is_asked_for or is_read_by_hook(config)):
            return
        manager.stop_global_capturing()
        config.option.capture = manager._method = "fd" if self.method == "fd" else "tee-sys"
        manager.start_global_capturing()
        manager.suspend_global_capture()
        if self.method != "fd":
            return
        for name in ("out", "err"):
            path = os.path.join(self.directory, f"{socket.gethostname()}-{os.getpid()}.{name}")
            with open(path, "w+b") as file:
                os.dup2(file.fileno(), getattr(manager._global_capturing, name).tmpfile.fileno())
        read = manager.read_global_capture

        def read_and_show() -> Any:
            captured = read()
            show(captured.out + captured.err)
            return captured

        manager.read_global_capture = read_and_show

    def show_subtest(self, report: pytest.TestReport) -> None:
        """A subtest has a capture of its own, whose sections come last in its report."""
        titles = ("Captured stdout call", "Captured stderr call")
        if self.method == "fd":
            show("".join(text for title, text in report.sections if title in titles))


def show(text: str) -> None:
    if text:
        with open(1, "w", encoding="utf-8", errors="replace", closefd=False) as output:
            output.write(text)


def is_read_by_hook(config: pytest.Config) -> bool:
    """Whether a plug-in or a conftest.py that can change a report looks at captured output."""
    hooks = config.hook.pytest_runtest_makereport, config.hook.pytest_runtest_logreport
    for implementation in (own for hook in hooks for own in hook.get_hookimpls()):
        function: Any = implementation.function
        if not str(function.__module__).startswith(("_pytest.", "harness_", "xdist.")):
            source = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
            if source.is_file() and READS_CAPTURE.search(source.read_bytes()):
                return True
    return False
