"""Plants faults in small repositories, to show that the checks in this directory can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

MANIFEST = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
LIB = """mod a;
mod b;
mod c;
pub use a::{inner::{self, Error}, Thing as Renamed};
pub use self::a::globbed::*;
"""
CRATE = {
    "Cargo.toml": MANIFEST.format("planted"),
    "src/lib.rs": LIB,
    "src/a/mod.rs": "use crate::b::B;",
    "src/a/globbed.rs": "pub struct Globbed;",
    "src/b.rs": "",
    "src/c.rs": "",
}


def check(script: str, root: Path, files: dict[str, str]) -> list[str]:
    """Runs a check on these files, and returns the lines of its report."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    subprocess.run("git init --quiet && git add .", shell=True, cwd=root, check=True)
    command = [sys.executable, str(Path(__file__).with_name(script))]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr.splitlines()


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("b.rs", "\nuse crate::a::Thing;"),
        ("b.rs", "\nfn f() { crate::a::g::<u8>(); }"),
        ("b.rs", "macro_rules! m {\n() => { $crate::a::g() } }"),
        ("b.rs", "use crate::{c::{X, Y},\na::Thing};"),
        ("b.rs", "use {std::fmt,\ncrate::{a}};"),
        ("b.rs", "\nuse super::a;"),
        ("b.rs", "mod tests {\nuse super::super::a; }"),
        ("b.rs", "mod tests { fn f() {} }\nuse super::a;"),
        ("b/deep/mod.rs", "\nuse super::{super::a};"),
        ("b/deep.rs", "\nfn f() { super::super::a::g() }"),
        ("b.rs", "\nuse crate::Error;"),
        ("b.rs", "\nuse crate::Renamed;"),
        ("b.rs", "\nuse crate::inner::Other;"),
        ("b.rs", "\nuse crate::Globbed;"),
        ("b.rs", "use crate::*;\nfn f(_: Error) {}"),
        ("b.rs", """fn f<'x>(_: &'x u8) { ('"', '\\'', "//", r"\\"); /* " */\ncrate::a::g() }"""),
    ],
)
def test_a_cycle_is_reported_with_its_lines(tmp_path: Path, file: str, source: str) -> None:
    assert check("import_cycles.py", tmp_path, CRATE | {f"src/{file}": source}) == [
        "planted: import cycle a -> b -> a",
        "  src/a/mod.rs:1: a -> b",
        f"  src/{file}:2: b -> a",
    ]


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("b.rs", "// crate::a\n/// [`crate::a`]\n/* /* nested */ crate::a */"),
        ("b.rs", 'const S: [&str; 2] = ["\\" crate::a", r#"" crate::a"#];'),
        ("b.rs", "mod tests { use super::a; use super::*; }"),
        ("b/deep.rs", "use super::a;"),
        ("b.rs", "use crate::c::{a, Error}; pub(crate) fn a() {}"),
    ],
)
def test_a_lookalike_is_no_cycle(tmp_path: Path, file: str, source: str) -> None:
    assert check("import_cycles.py", tmp_path, CRATE | {f"src/{file}": source}) == []


def test_a_longer_cycle_in_a_binary_is_reported(tmp_path: Path) -> None:
    files = CRATE | {"src/lib.rs": "", "src/main.rs": LIB}
    files |= {"src/b.rs": "use crate::c;", "src/c.rs": "use crate::Error;"}
    report = check("import_cycles.py", tmp_path, files)
    assert report[0] == "planted: import cycle a -> b -> c -> a" and len(report) == 4


def test_clap_stays_in_cli_and_triage_stays_pure(tmp_path: Path) -> None:
    dependencies = '[dependencies]\nclap = "4"\nserde = "1"\nrusqlite = "0.1"'
    files = {
        "Cargo.toml": '[workspace]\nresolver = "2"\nmembers = ["harness/triage"]',
        "harness/triage/Cargo.toml": MANIFEST.format("triage") + dependencies,
        "harness/triage/src/lib.rs": "// clap",
        "harness/src/cli/mod.rs": "use clap::Parser;",
        "harness/src/config.rs": "#[derive(clap::Args)] struct Options;",
    }
    assert check("import_cycles.py", tmp_path, files) == [
        "harness/triage must not depend on clap",
        "harness/triage must not depend on rusqlite",
        "harness/src/config.rs:1: only harness/src/cli may use clap",
    ]


def test_broken_links_and_anchors_are_reported(tmp_path: Path) -> None:
    page = "# The `run` command: flags\n## Twice\n## Twice\n```sh\n# Code\n[x](gone)\n```\n"
    readme = """# Top
[ok](docs/page.md#the-run-command-flags) [ok](docs/page.md#twice-1) [ok](docs/) [ok](#top)
[ok](https://example.com/gone) `[ok](gone)`
[`bad`](docs/gone.md) [bad](docs/page.md#code)

[bad]: #bottom
"""
    files = {"README.md": readme, "docs/page.md": page + "[ok](../README.md) [bad](README.md)"}
    assert check("markdown_links.py", tmp_path, files) == [
        "README.md:4: docs/gone.md: git tracks no such file",
        "README.md:4: docs/page.md#code: no such heading",
        "README.md:6: #bottom: no such heading",
        "docs/page.md:8: README.md: git tracks no such file",
    ]
