#!/usr/bin/env python3
"""Checks each relative link and #anchor in the Markdown files that git tracks.

Run it in the repository's root. It prints the broken links, and exits 1 if there are any.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

FENCED_CODE = re.compile(r"^[ \t]*(`{3,}|~{3,})[^`\n]*$.*?^[ \t]*\1[ \t]*$", re.M | re.S)
INLINE_CODE = re.compile(r"(`+)[^`].*?\1")
HEADING = re.compile(r"^#{1,6} +(.*?)[ #]*$", re.M)
# [text](target), `[label]: target`, and HTML attributes.
LINK = re.compile(r"""(?:\]\(<?|^\[[^^\]]+\]: +<?|\b(?:href|src)=")([^\s)>"]+)""")


def prose(file: Path) -> str:
    """The file's text, with empty lines in place of code blocks."""
    return FENCED_CODE.sub(lambda block: "\n" * block[0].count("\n"), file.read_text("utf-8"))


def anchors(file: Path) -> set[str]:
    """The anchors that GitHub gives the file. A repeated heading gets -1, -2 and so on."""
    text = prose(file)
    titles = [re.sub(r"\]\([^)]*\)", "", title).lower() for title in HEADING.findall(text)]
    slugs = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
    repeats = [f"{slug}-{n}" for slug, count in slugs.items() for n in range(1, count)]
    return {*slugs, *repeats, *re.findall(r'<a (?:id|name)="([^"]+)"', text)}


def broken_links() -> Iterator[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z"], encoding="utf-8")
    files = [Path(name) for name in listing.split("\0") if os.path.lexists(name)]
    tracked = {path for file in files for path in (file, *file.parents)}
    for file in (file for file in files if file.suffix == ".md"):
        for number, line in enumerate(prose(file).splitlines(), 1):
            for link in LINK.findall(INLINE_CODE.sub("", line)):
                url = urlsplit(link)
                if url.scheme or url.netloc:
                    continue
                path, anchor = unquote(url.path), unquote(url.fragment)
                target = Path(os.path.normpath(file.parent / path).lstrip("/")) if path else file
                if target not in tracked:
                    yield f"{file}:{number}: {link}: git tracks no such file"
                elif anchor and target.suffix == ".md" and anchor not in anchors(target):
                    yield f"{file}:{number}: {link}: no such heading"


if __name__ == "__main__":
    sys.exit("\n".join(broken_links()) or 0)
