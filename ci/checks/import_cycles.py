#!/usr/bin/env python3
"""Checks the layers of the Cargo workspace in the current directory, and exits 1 if

- a crate's top-level modules import each other in a cycle (unit tests count),
- the harness names clap outside harness/src/cli, or
- harness/triage depends on clap or rusqlite.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

TOKEN = re.compile(
    r"""(?P<ignored> //[^\n]* | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)
                   | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])' )
        | /\* | :: | (?:r\#)?\w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER = re.compile(r"/\*|\*/")
ITEM_KEYWORDS = {"const", "enum", "fn", "mod", "static", "struct", "trait", "type", "union"}

# graph[a][b] is the first file:line where module a names module b.
Graph = dict[str, dict[str, str]]


class Token(NamedTuple):
    text: str
    line: int


class Reference(NamedTuple):
    module: list[str]  # where the path is written
    path: list[str]
    name: str  # the name that it has in a `use`
    in_use: bool
    location: str


def tokenize(file: Path) -> deque[Token]:
    """The file's Rust tokens, without comments, strings and character literals."""
    source, tokens, position, line = file.read_text("utf-8"), deque[Token](), 0, 1
    while match := TOKEN.search(source, position):
        end, depth = match.end(), int(match[0] == "/*")
        if not depth and not match["ignored"]:
            text = match[0].removeprefix("r#")
            tokens.append(Token(text, line + source.count("\n", position, end)))
        # Block comments nest.
        while depth and (delimiter := COMMENT_DELIMITER.search(source, end)):
            end, depth = delimiter.end(), depth + (1 if delimiter[0] == "/*" else -1)
        line, position = line + source.count("\n", position, end), end
    return tokens


def accept(tokens: deque[Token], text: str) -> bool:
    return bool(tokens and tokens[0].text == text and tokens.popleft())


def use_tree(tokens: deque[Token], prefix: list[str]) -> Iterator[tuple[list[str], Token]]:
    """Consumes a path such as `a::{b, c::d as e}`. Yields each full path with its last token."""
    accept(tokens, "::")
    if accept(tokens, "{"):
        while not accept(tokens, "}"):
            yield from use_tree(tokens, prefix)
            accept(tokens, ",")
        return
    last = tokens.popleft()
    path = [*prefix, last.text]
    if accept(tokens, "::"):
        yield from use_tree(tokens, path)
    else:
        yield path, tokens.popleft() if accept(tokens, "as") else last


def references(file: Path, module: list[str]) -> Iterator[Reference]:
    """Every path in a `use`, and every other path that starts with `crate` or `super`."""
    tokens, scopes = tokenize(file), [module]
    while tokens:
        in_use = accept(tokens, "use")
        if in_use or tokens[0].text in ("crate", "super"):
            for path, last in use_tree(tokens, []):
                name = path[-2] if last.text == "self" and len(path) > 1 else last.text
                yield Reference(scopes[-1], path, name, in_use, f"{file}:{last.line}")
        elif accept(tokens, "mod"):
            name = tokens.popleft().text
            if accept(tokens, "{"):
                scopes.append([*scopes[-1], name])
        elif accept(tokens, "{"):
            scopes.append(scopes[-1])
        elif tokens.popleft().text == "}":
            scopes.pop()


def name_in_crate_root(reference: Reference) -> str | None:
    """The name that the path looks up in the crate root, if the path goes through the root."""
    depth = len(reference.module)
    for segment in reference.path:
        if segment == "crate":
            depth = 0
        elif segment == "super":
            depth -= 1
        elif segment != "self":
            return None if depth else segment
    return None


def names_after(keywords: set[str], file: Path) -> list[str]:
    """The names that the file declares with these keywords, outside all braces."""
    names, depth = [], 0
    for token, following in pairwise(tokenize(file)):
        depth += (token.text == "{") - (token.text == "}")
        if not depth and token.text in keywords:
            names.append(following.text)
    return names


def module_graph(root: Path) -> Graph:
    """The imports between the top-level modules of the crate whose lib.rs or main.rs is `root`."""
    source, modules = root.parent, names_after({"mod"}, root)
    files = {
        module: [*source.glob(f"{module}.rs"), *sorted(source.glob(f"{module}/**/*.rs"))]
        for module in modules
    }
    found = list(references(root, []))
    owners: dict[str, str] = {}
    for reference in found:
        if reference.in_use and not reference.module:
            if (owner := name_in_crate_root(reference)) not in files:
                continue
            names = [reference.name]
            if reference.name == "*":
                names = [name for file in files[owner] for name in names_after(ITEM_KEYWORDS, file)]
            owners |= dict.fromkeys(names, owner)
    owners |= {module: module for module in modules}

    for file in (file for module in modules for file in files[module]):
        parts = file.relative_to(source).with_suffix("").parts
        for reference in references(file, [part for part in parts if part != "mod"]):
            found.append(reference)
            # After `use crate::*`, any identifier in the file may be a name from the crate root.
            if name_in_crate_root(reference) == "*":
                for name, line in tokenize(file):
                    path = ["crate", name]
                    found.append(Reference(reference.module, path, name, False, f"{file}:{line}"))

    graph: Graph = defaultdict(dict)
    for reference in found:
        target = owners.get(name_in_crate_root(reference) or "")
        if reference.module and target and target != reference.module[0]:
            graph[reference.module[0]].setdefault(target, reference.location)
    return dict(graph)


def shortest_path(graph: Graph, start: str, goal: str) -> list[str]:
    paths, queue = {start: [start]}, [start]
    for module in queue:
        for target in sorted(graph.get(module, {}).keys() - paths.keys()):
            paths[target] = [*paths[module], target]
            queue.append(target)
    return paths.get(goal, [])


def cycles(graph: Graph) -> Iterator[list[str]]:
    """Enough cycles to show every edge that is on one, shortest first. There can be far more."""
    candidates = [[a, *shortest_path(graph, b, a)] for a in sorted(graph) for b in sorted(graph[a])]
    shown: set[tuple[str, str]] = set()
    for cycle in sorted(candidates, key=len):
        if not shown.issuperset(pairwise(cycle)):
            shown.update(pairwise(cycle))
            yield cycle


def problems() -> Iterator[str]:
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    for package in json.loads(subprocess.check_output(command))["packages"]:
        for target in package["targets"]:
            if target["kind"][0] in ("test", "bench", "example", "custom-build"):
                continue
            graph = module_graph(Path(target["src_path"]).relative_to(Path.cwd()))
            for cycle in cycles(graph):
                edges = "".join(f"\n  {graph[a][b]}: {a} -> {b}" for a, b in pairwise(cycle))
                yield f"{package['name']}: import cycle {' -> '.join(cycle)}{edges}"
        if Path(package["manifest_path"]) == Path.cwd() / "harness/triage/Cargo.toml":
            for dependency in package["dependencies"]:
                if re.match(r"clap|rusqlite", dependency["name"]):
                    yield f"harness/triage must not depend on {dependency['name']}"

    for file in sorted(
        [*Path().glob("harness/src/**/*.rs"), *Path().glob("harness/*/src/**/*.rs")]
    ):
        lines = [line for text, line in tokenize(file) if re.match(r"clap(_|$)", text)]
        if lines and not file.is_relative_to("harness/src/cli"):
            yield f"{file}:{lines[0]}: only harness/src/cli may use clap"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
