"""Real projects, the faults that are planted in each, and their runners' reports of them."""

from __future__ import annotations

import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import xml.etree.ElementTree as xml
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
GTEST_SAMPLES = Path("/usr/src/googletest/googletest/samples")
MPI_FAULTS = re.findall(r'is_planted\("(\w+)"\)', (HERE / "faulty_mpi.c").read_text())
LOOPBACK = "ip link set lo up &&"
MEMORY_LIMIT = f"--data={3 << 30}"
# Pairs of a source text and its faulty replacement.
MUTATIONS = [
    (" == ", " != "),
    (" != ", " == "),
    (" < ", " <= "),
    (" > ", " < "),
    (" <= ", " < "),
    (" + 1", " + 2"),
    (" - 1", " - 2"),
    (" + ", " - "),
    (" += ", " -= "),
    (" *= ", " += "),
    (" = 0;", " = 1;"),
    (" = 1;", " = 0;"),
    ("_++", "_--"),
    ("_--", "_++"),
    (" is not None", " is None"),
    ("if not ", "if "),
    (" and ", " or "),
    (" && ", " || "),
    ("return true", "return false"),
    ("return false", "return true"),
]

# Each fault's test cases. The key "" is the run without a fault.
Reports = dict[str, list[xml.Element]]


@dataclass
class Sandbox:
    """Where a project runs: a directory, and the hostname that its commands see."""

    root: Path
    host: str
    downloads: Path
    harness: Path

    def run(
        self, *arguments: str | Path, limit: int = 120, downloads: bool = False, **variables: str
    ) -> int:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        spaces, loopback = (["--uts"], "") if downloads else (["--uts", "--net"], LOOPBACK)
        script = f'hostname "$0" && {loopback} exec "$@"'
        named = ["unshare", *as_root, *spaces, "sh", "-c", script, self.host]
        # A planted fault may loop, and allocate as it does.
        bounded = ["timeout", "--kill-after=2", str(limit), "prlimit", "--core=0", MEMORY_LIMIT]
        settings = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", **variables}
        # pytest prints more when $CI is set.
        settings["CI"] = "true" if "builds" in self.root.parts else ""
        settings["RUST_BACKTRACE"] = "0"
        with (self.root / "bench.log").open("a") as log:
            return subprocess.run(
                [*named, *bounded, *map(str, arguments)],
                cwd=self.root,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            ).returncode

    def check_run(self, *arguments: str | Path) -> None:
        if self.run(*arguments, limit=900, downloads=True):
            sys.exit(f"{arguments} failed; see {self.root / 'bench.log'}")

    def take_report(self, name: str = "report.xml") -> list[xml.Element]:
        report = self.root / name
        cases = list(xml.parse(report).iter("testcase")) if report.exists() else []
        report.unlink(missing_ok=True)
        return cases

    def unpack(self, archive: Path, wanted: str = "") -> None:
        with tarfile.open(archive) as packed:
            for member in packed:
                member.name = member.name.partition("/")[2]
                if member.name and member.name.startswith(wanted):
                    packed.extract(member, self.root, filter="data")

    def mutate(self, files: Sequence[str], count: int, end: str = "\0") -> Iterator[str]:
        """Applies a seeded sample of mutations, one at a time, to the files' text before `end`."""
        found = []
        for file in files:
            text = (self.root / file).read_text().split(end)[0]
            for right, wrong in MUTATIONS:
                for match in re.finditer(re.escape(right), text):
                    line = text[text.rfind("\n", 0, match.start()) + 1 : match.end()].strip()
                    if not line.startswith(("#", "//", ">>>", '"')) and "while" not in line:
                        found.append((file, match.start(), right, wrong))
        for file, at, right, wrong in random.Random(1).sample(found, min(count, len(found))):
            path = self.root / file
            text = path.read_text()
            path.write_text(text[:at] + wrong + text[at + len(right) :])
            yield f"{path.name}:{text.count(chr(10), 0, at) + 1}: {wrong.strip()} at {at}"
            path.write_text(text)


def python(release: str, files: list[str], tests: list[str], sandbox: Sandbox) -> Reports:
    name = release.partition("==")[0]
    if not any(sandbox.downloads.glob(f"{name}-*")):
        sandbox.check_run(
            "pip", "download", "--no-deps", "--no-binary", name, "-d", sandbox.downloads, release
        )
    sandbox.unpack(next(sandbox.downloads.glob(f"{name}-*")))
    pytest = ["pytest", "-q", "-Wignore::pytest.PytestRemovedIn10Warning", "--junitxml=report.xml"]
    if name == "boltons":
        pytest.append("--noconftest")  # Its hooks are for an older pytest.
    sandbox.run(*pytest, *tests, PYTHONPATH="src:.")
    reports = {"": sandbox.take_report()}
    for fault in sandbox.mutate(files, 30):
        sandbox.run(*pytest, *tests, limit=30, PYTHONPATH="src:.")
        reports[fault] = sandbox.take_report()
    return reports


def gtest(files: list[str], samples: list[int], is_under_ctest: bool, sandbox: Sandbox) -> Reports:
    shutil.copytree(GTEST_SAMPLES, sandbox.root, dirs_exist_ok=True)
    sources = [f"sample{number}_unittest.cc" for number in samples]
    sources += ["sample1.cc", "sample2.cc", "sample4.cc"]
    (sandbox.root / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(samples CXX)\nenable_testing()\n"
        f"find_package(GTest REQUIRED)\nadd_executable(samples {' '.join(sources)})\n"
        "target_link_libraries(samples GTest::gtest_main)\ngtest_discover_tests(samples)\n"
    )
    sandbox.check_run("cmake", "-B", "build")
    reports = {}
    for fault in sandbox.mutate(files, 16):
        if sandbox.run("cmake", "--build", "build") != 0:
            continue
        if is_under_ctest:
            sandbox.run(
                "ctest", "--test-dir", "build", "--timeout", "3", "--output-junit", "../report.xml"
            )
        else:
            sandbox.run("build/samples", "--gtest_output=xml:report.xml", limit=3)
        reports[fault] = sandbox.take_report()
    return reports


def cargo(crate: str, files: list[str], sandbox: Sandbox, end: str = "#[cfg(test)]") -> Reports:
    """The crates are among the harness's own dependencies."""
    home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    shutil.copytree(next(home.glob(f"registry/src/*/{crate}")), sandbox.root, dirs_exist_ok=True)
    with (sandbox.root / "Cargo.toml").open("a") as manifest:
        manifest.write("\n[workspace]\n")
    (sandbox.root / "harness.toml").write_text(
        '[[suite]]\nname = "unit"\nkind = "cargo"\nargs = ["--lib"]\ntimeout = "5s"\n'
    )
    sandbox.check_run("cargo", "fetch")
    reports = {}
    for fault in sandbox.mutate(files, 24, end):
        shutil.rmtree(sandbox.root / "out", ignore_errors=True)
        sandbox.run(sandbox.harness, "run", "--no-history", "--jobs=1", "--out=out", limit=600)
        reports[fault] = sandbox.take_report("out/junit.xml")
    return reports


def download_mpich(sandbox: Sandbox) -> Path:
    """From Debian's sources, with package lists of its own."""
    if not any(sandbox.downloads.glob("mpich_*.orig.tar.*")):
        (sandbox.downloads / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        sources = sandbox.downloads / "sources.list"
        key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg"
        sources.write_text(f"deb-src [{key}] http://deb.debian.org/debian bookworm main\n")
        options = {
            "Etc::sourcelist": sources,
            "Etc::sourceparts": "-",
            "State::lists": sandbox.downloads / "lists",
            "Cache": sandbox.downloads,
        }
        apt = ["apt-get", *(f"-oDir::{name}={value}" for name, value in options.items())]
        for arguments in (["update"], ["source", "--download-only", "mpich"]):
            subprocess.run([*apt, "-qq", *arguments], cwd=sandbox.downloads, check=True)
    return next(sandbox.downloads.glob("mpich_*.orig.tar.*"))


def mpi(tests: list[str], sandbox: Sandbox) -> Reports:
    """MPICH's tests of collectives, on Open MPI."""
    sandbox.unpack(download_mpich(sandbox), "test/mpi/")
    suite = sandbox.root / "test" / "mpi"
    (suite / "include" / "mpitestconf.h").write_text(
        "#define HAVE_STDARG_H 1\n#define USE_STRICT_MPI 1\n"
        "#define THREAD_PACKAGE_NAME THREAD_PACKAGE_NONE\n"
    )
    shutil.copy(HERE / "faulty_mpi.c", sandbox.root)
    compiler: list[str | Path] = ["mpicc", "-w", "-I", suite / "include"]
    # The suite's own count of errors must stay right.
    shared = [suite / "util" / name for name in ("mtest.c", "mtest_common.c", "mtest_single.c")]
    sandbox.check_run(*compiler, "-DMPI_Reduce=PMPI_Reduce", "-c", *shared)
    sandbox.check_run(*compiler, "-c", sandbox.root / "faulty_mpi.c")
    launcher = (
        "mpirun --allow-run-as-root --oversubscribe -n 3 --mca orte_base_help_aggregate 0 "
        "--mca btl self,vader --mca pml ob1"
    )
    with (sandbox.root / "CTestTestfile.cmake").open("w") as listing:
        for test in tests:
            inputs = [suite / "coll" / f"{test}.c", *sandbox.root.glob("*.o")]
            sandbox.check_run(*compiler, *inputs, "-lm", "-o", test)
            listing.write(f"add_test({test} {launcher} ./{test})\n")
    reports = {}
    for fault in ["", *MPI_FAULTS]:
        cases: dict[str, xml.Element] = {}
        remaining = tests
        for _ in range(5):
            ctest = ["ctest", "-j4", "--timeout", "30", "--output-junit", "report.xml"]
            sandbox.run(*ctest, "-R", f"^({'|'.join(remaining)})$", FAULT=fault)
            cases |= {case.attrib["name"]: case for case in sandbox.take_report()}
            if not (remaining := [test for test in tests if has_mpirun_failed(cases[test])]):
                break
        reports[fault] = list(cases.values())
    return reports


def has_mpirun_failed(case: xml.Element) -> bool:
    """Open MPI 4.1.4 at times loses a rank's message, or crashes or hangs as it shuts down. That is
    another failure than the planted one."""
    ending = [failure.get("message") for failure in case.iter("failure")]
    output = case.findtext("system-out", "")
    return "Timeout" in ending or "orte_finalize" in output or "show_help.c" in output


def c10d(tests: list[str], sandbox: Sandbox) -> Reports:
    module = shutil.copy(HERE / "test_faulty_c10d.py", sandbox.root)
    (sandbox.root / "pytest.ini").write_text("[pytest]\njunit_logging = system-err\n")
    faults = re.findall(r'^    "(\w+)": lambda', Path(module).read_text(), re.MULTILINE)
    nodes = [f"test_faulty_c10d.py::{fault}::{test}" for fault in faults for test in tests]
    sandbox.run("pytest", "-q", "--junitxml=report.xml", *nodes, limit=1800)
    reports: Reports = {}
    for case in sandbox.take_report():
        reports.setdefault(case.attrib.pop("classname").rpartition(".")[2], []).append(case)
    return reports


@dataclass
class Project:
    name: str
    runner: str
    collect: Callable[[Sandbox], Reports]
    # Whether the harness was written without a look at its output.
    is_held_out: bool = False


MPI, C10D = "CTest under mpirun", "PyTorch's c10d"
click = partial(
    python,
    "click==8.1.8",
    [f"src/click/{name}.py" for name in ("parser", "types", "formatting")],
    [f"tests/test_{name}.py" for name in ("basic", "arguments", "formatting")],
)
toolz = partial(
    python,
    "toolz==1.0.0",
    ["toolz/itertoolz.py", "toolz/dicttoolz.py"],
    [f"toolz/tests/test_{name}.py" for name in ("itertoolz", "dicttoolz", "recipes")],
)
boltons = partial(
    python,
    "boltons==24.1.0",
    [f"boltons/{name}.py" for name in ("setutils", "urlutils", "timeutils")],
    [f"tests/test_{name}.py" for name in ("setutils", "urlutils", "timeutils")],
)

PROJECTS = [
    Project("click", "pytest", click),
    Project("toolz", "pytest", toolz),
    Project("gtest-1", "GoogleTest", partial(gtest, ["sample1.cc"], [1], False)),
    Project("gtest-2-4", "GoogleTest", partial(gtest, ["sample2.cc", "sample4.cc"], [2, 4], True)),
    Project(
        "gtest-3-6", "GoogleTest", partial(gtest, ["sample3-inl.h", "prime_tables.h"], [3, 6], True)
    ),
    Project("mpich-1", MPI, partial(mpi, ["allred6", "opsum", "scantst", "redscat"])),
    Project("mpich-2", MPI, partial(mpi, ["allred5", "opmax", "coll7", "coll13"])),
    Project("strsim", "cargo", partial(cargo, "strsim-0.11.*", ["src/lib.rs"])),
    Project(
        "humantime", "cargo", partial(cargo, "humantime-2.*", ["src/date.rs", "src/duration.rs"])
    ),
    Project(
        "c10d-1", C10D, partial(c10d, ["test_all_reduce_sum", "test_broadcast", "test_all_gather"])
    ),
    Project(
        "c10d-2", C10D, partial(c10d, ["test_all_reduce_max", "test_reduce_sum", "test_scatter"])
    ),
    Project("boltons", "pytest", boltons, True),
    Project("gtest-7-8", "GoogleTest", partial(gtest, ["prime_tables.h"], [7, 8], False), True),
    Project("mpich-3", MPI, partial(mpi, ["opprod", "opminloc", "redscat2", "coll8"]), True),
    Project(
        "shlex",
        "cargo",
        partial(cargo, "shlex-2.*", ["src/bytes.rs"], end="const INVALID_UTF8"),
        True,
    ),
    Project(
        "c10d-3",
        C10D,
        partial(c10d, ["test_all_reduce_product", "test_reduce_min", "test_all_gather_group"]),
        True,
    ),
]
