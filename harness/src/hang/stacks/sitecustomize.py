"""Python loads this at start-up, since the harness puts its directory on PYTHONPATH. It makes
SIGURG write the stacks of all threads, even from inside a C call that holds the GIL."""

import faulthandler
import os
import signal
import sys
from importlib.machinery import PathFinder


def load_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def register_stack_dump() -> None:
    # A file of its own, because a rank's standard error may be a pipe that nobody reads.
    try:
        path = "{HARNESS_STACKS}/stacks-{HARNESS_SLOT}".format_map(os.environ)
        stacks = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except (KeyError, OSError):
        return
    faulthandler.register(signal.SIGURG, stacks)


if "HARNESS_WORKTREE" in os.environ:
    from harness_worktree import redirect_imports

    redirect_imports(*os.environ["HARNESS_WORKTREE"].split("\n"))
try:
    load_shadowed_sitecustomize()
finally:
    register_stack_dump()
