"""Prints the licence notices of the crates that the named packages link."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
RULE = "=" * 80


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], encoding="utf-8")


def linked_crates(packages: list[str]) -> set[tuple[str, str]]:
    # Unlike `cargo metadata`, this leaves out what only tests, macros and other platforms need.
    selection = [f"--package={package}" for package in packages]
    tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", *selection)
    return set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))


def notice_texts(crate: Path) -> list[str]:
    entries = [entry for entry in crate.iterdir() if NOTICE.match(entry.name)]
    files = sorted(file for entry in entries for file in [entry, *entry.rglob("*")])
    return [file.read_text("utf-8", "replace").strip() for file in files if file.is_file()]


def main(target: str, packages: list[str]) -> None:
    linked = linked_crates(packages)
    metadata = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={target}"))
    crates = {(crate["name"], crate["version"]): crate for crate in metadata["packages"]}

    print("These binaries hold Rust's standard library (MIT OR Apache-2.0) and the crates below.\n")
    users: defaultdict[str, list[str]] = defaultdict(list)
    for name, version in sorted(linked):
        crate = crates[name, version]
        if crate["id"] in metadata["workspace_members"]:
            continue
        texts = notice_texts(Path(crate["manifest_path"]).parent)
        if not texts and not crate["license"]:
            sys.exit(f"{name} {version} has no licence")
        print(f"{name} {version}: {crate['license'] or 'see its text'}")
        if not texts:
            print(f"    It comes without a licence text. See {crate['repository'] or 'its source'}")
        for text in dict.fromkeys(texts):
            users[text].append(f"{name} {version}")
    for text, names in users.items():
        print("", RULE, *names, RULE, "", text, sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit("usage: notices.py TARGET_TRIPLE PACKAGE...")
    main(sys.argv[1], sys.argv[2:])
