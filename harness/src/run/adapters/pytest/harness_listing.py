"""What a pytest worker tells the harness of the tests that it has collected."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import pytest

ADDRESS = re.compile(r"0x[0-9a-f]+")


def listing_of(item: pytest.Item) -> dict[str, Any]:
    marks = list(item.iter_markers())
    groups = {
        str(mark.args[0] if mark.args else mark.kwargs.get("name"))
        for mark in marks
        if mark.name == "xdist_group"
    }
    labels = sorted({mark.name for mark in marks})
    return {"node": item.nodeid, "labels": labels, "groups": sorted(groups)}


def parameter_orders(items: Sequence[pytest.Item]) -> dict[str, tuple[int, int]]:
    """For each function with ids like `case0`, a hash of their values and one of their order."""
    values: dict[str, dict[tuple[str, int], str]] = {}
    for item in items:
        call = getattr(item, "callspec", None)
        for name, value in call.params.items() if call else ():
            numbered = call and re.search(rf"(?:^|-){re.escape(name)}(\d+)(?:-|$)", call.id)
            if numbered:
                own = values.setdefault(item.nodeid.partition("[")[0], {})
                if (key := (name, int(numbered[1]))) not in own:
                    own[key] = shown(value)
    return {
        function: (digest(sorted(own.values())), digest([own[key] for key in sorted(own)]))
        for function, own in values.items()
    }


def shown(value: object) -> str:
    """Only of plain values, since the `repr` of another may do anything, such as start CUDA."""
    if isinstance(value, (tuple, list)):
        return f"({','.join(shown(part) for part in value[:20])})"
    is_plain = type(value).__module__ in ("builtins", "abc") or type(value).__name__ == "dtype"
    return ADDRESS.sub("", reprlib.repr(value)) if is_plain else type(value).__name__


def digest(texts: list[str]) -> int:
    return crc32("\n".join(texts).encode(errors="replace"))
