"""Makes Python import from `blame`'s worktree what it would import from the user's checkout. With
an editable install, every commit would otherwise test the checkout's code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType


class Finder:
    """For editable installs that have a finder of their own, and no entry in sys.path."""

    def __init__(self, move: Callable[[str], str]) -> None:
        self.move = move

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (own.find_spec(name, path, target) for own in later if hasattr(own, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.has_location and spec.origin):
            return spec
        moved = self.move(spec.origin)
        if moved == spec.origin:
            return spec
        if not os.path.exists(moved):
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        return spec_from_file_location(name, moved)


def redirect_imports(checkout: str, worktree: str, *caches: str) -> None:
    def move(path: str) -> str:
        real = os.path.realpath(path) + os.sep
        is_kept = real.startswith(tuple(os.path.join(own, "") for own in (worktree, *caches)))
        is_installed = "site-packages" in real or real.startswith(prefixes)
        if not path or is_kept or is_installed or not real.startswith(os.path.join(checkout, "")):
            return path
        return os.path.normpath(worktree + real[len(checkout) :])

    # Python itself may be installed below the checkout.
    installations = (os.path.realpath(own) + os.sep for own in (sys.prefix, sys.base_prefix))
    prefixes = tuple(own for own in installations if not (checkout + os.sep).startswith(own))
    sys.path[:] = map(move, sys.path)
    sys.meta_path.insert(0, Finder(move))
