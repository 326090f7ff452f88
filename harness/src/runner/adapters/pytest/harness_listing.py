"""What a pytest worker tells the harness of the tests that it has collected."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any, cast
from zlib import crc32

import pytest

PLAIN = (str, bytes, int, float, complex, bool, range)


def listing_of(item: pytest.Item, dist: str) -> dict[str, Any]:
    marks = list(item.iter_markers())
    groups = {
        str(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
        for mark in marks
        if mark.name == "xdist_group"
    }
    labels = sorted({mark.name for mark in marks})
    address = item.nodeid.partition("[")[0]
    scopes = {"loadfile": address.partition("::")[0], "loadscope": address.rpartition("::")[0]}
    return {
        "node_id": item.nodeid,
        "labels": labels,
        "groups": sorted(groups),
        "scope": scopes.get(dist),
    }


def parameter_orders(items: Sequence[pytest.Item]) -> dict[str, tuple[int, int]]:
    """For each function with ids like `case0`, a hash of their values and one of their order."""
    values: dict[str, dict[tuple[str, int], str]] = {}
    for item in items:
        call = getattr(item, "callspec", None)
        for name, value in call.params.items() if call else ():
            numbered = call and re.search(rf"(?:^|-){re.escape(name)}(\d+)(?:-|$)", call.id)
            if numbered:
                by_id = values.setdefault(item.nodeid.partition("[")[0], {})
                if (key := (name, int(numbered[1]))) not in by_id:
                    by_id[key] = safe_repr(value)
    return {
        function: (digest(sorted(by_id.values())), digest([by_id[key] for key in sorted(by_id)]))
        for function, by_id in values.items()
    }


def safe_repr(value: object, depth: int = 3) -> str:
    """Calls `repr` only on plain values, since a custom one may do anything, even start CUDA."""
    kind = type(value)
    if issubclass(kind, (type, FunctionType)):
        return str(getattr(value, "__qualname__", ""))
    if kind in PLAIN or kind.__name__ == "dtype":
        return reprlib.repr(value)
    parts: Iterable[object] = ()
    if issubclass(kind, (tuple, list, set, frozenset)):
        parts = cast("Iterable[object]", value)
    elif issubclass(kind, dict):
        parts = cast("dict[object, object]", value).values()
    else:
        with suppress(AttributeError):
            parts = object.__getattribute__(value, "__dict__").values()
    inner = [safe_repr(part, depth - 1) for part in islice(parts, 10 if depth else 0)]
    return f"{kind.__name__}({','.join(inner)})"


def digest(texts: list[str]) -> int:
    return crc32("\n".join(texts).encode(errors="replace"))
