"""Lists planted failures with `update --add`, and measures what the entries excuse.

Usage: measure.py WORK_DIR HARNESS... ci/bench/signatures/run runs it.
"""

from __future__ import annotations

import copy
import json
import os
import random
import re
import shutil
import subprocess
import sys
import textwrap
import xml.etree.ElementTree as xml
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from projects import PROJECTS, Project, Sandbox

LOCATIONS = [("first/ring", "node07"), ("second/builds/team/checkout", "gpu-b12.cluster.example")]
TESTS_OF_A_FAULT = 5
OTHER_FAULTS = 6

# Frames, times, how a test is run again, which ranks failed, and the id of a Rust thread.
NO_CAUSE = re.compile(
    r'(?m)^  File ".*(\n    .*)*|\(\d+ ms.*|in [\d.]+s$|^.* python test_.*'
    r"|^.*Process \d exited with error code 10.*|^\[\+\d+ more lines.*|^I\d{4} .*"
    r"|\(\d+\) (?=panicked at )"
)

# The failed <testcase> for each fault and test.
Failures = dict[tuple[str, str], xml.Element]


def failed_children(case: xml.Element) -> list[xml.Element]:
    return [child for child in case if child.tag in ("failure", "error")]


def collect(project: Project, work: Path, location: tuple[str, str], harness: Path) -> Failures:
    """The runners' reports are kept, so that each build of the harness gets the same."""
    directory, host = work / project.name / location[0], location[1]
    kept = work / f"{project.name}-{host}.xml"
    if not kept.exists():
        shutil.rmtree(directory, ignore_errors=True)
        for made in (directory, work / "downloads"):
            made.mkdir(parents=True, exist_ok=True)
        root = xml.Element("faults")
        for fault, cases in project.collect(
            Sandbox(directory, host, work / "downloads", harness)
        ).items():
            xml.SubElement(root, "fault", name=fault).extend(filter(failed_children, cases))
        xml.ElementTree(root).write(kept)
    found = {
        (fault.attrib["name"], f"{case.get('classname', '')}::{case.get('name')}"): case
        for fault in xml.parse(kept).getroot()
        for case in fault
        if failed_children(case)[0].get("message") != "collection failure"
    }
    return {(fault, test): case for (fault, test), case in found.items() if ("", test) not in found}


def output_lines(case: xml.Element) -> set[str]:
    """A failure's lines, without tracebacks, paths, hostnames and times. It tells whether two
    faults gave the same output, independently of the harness's signatures."""
    children = failed_children(case)
    parts = [child.get("message", "") for child in children]
    if not any("\nE   " in (child.text or "") for child in children):
        parts += [child.text or "" for child in children] + [case.findtext("system-out", "")]
    else:
        # The message may be cut short. What a rank says as it aborts is in the output alone.
        marked = re.findall(r"(?m)^E( .*)", children[0].text or "")
        parts.append(textwrap.dedent("\n".join(marked)))
        parts += re.findall(r"(?m)^.*(?=\nSIGABRT)", case.findtext("system-err", ""))[:1]
    text = "\n".join(parts)
    for name in (name for path, host in LOCATIONS for name in (path, host, host.partition(".")[0])):
        text = text.replace(name, "")
    text = NO_CAUSE.sub("", text)
    return {line.strip() for line in text.splitlines()}


@dataclass
class Sample:
    project: Project
    fault: str
    test: str
    first: xml.Element
    again: xml.Element
    # Other faults whose output, in both runs, has a line that this one's has in neither.
    others: list[tuple[str, xml.Element]] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.project.name} {self.test}: {self.fault}"


def samples(project: Project, first: Failures, again: Failures) -> list[Sample]:
    both = [key for key in first if key in again]
    lines = {key: (output_lines(first[key]), output_lines(again[key])) for key in both}
    random.Random(1).shuffle(both)
    found, taken = [], Counter[str]()
    for fault, test in both:
        taken[fault] += 1
        if taken[fault] <= TESTS_OF_A_FAULT:
            own = set.union(*lines[fault, test])
            others = [key for key in both if key[1] == test and set.intersection(*lines[key]) - own]
            cases = [(key[0], again[key]) for key in others[:OTHER_FAULTS]]
            found.append(
                Sample(project, fault, test, first[fault, test], again[fault, test], cases)
            )
    return found


def write_report(path: Path, cases: dict[int, xml.Element]) -> None:
    """Each sample has a class of its own, so that one list serves all."""
    suite = xml.Element("testsuite")
    for number, case in cases.items():
        suite.append(copy.copy(case))
        suite[-1].attrib = case.attrib | {"classname": f"sample{number}"}
    xml.ElementTree(suite).write(path)


def measure(harness: Path, work: Path, all_samples: list[Sample]) -> list[Counter[str]]:
    """Counts for each sample. Each miss is written to misses.txt."""
    report, known = work / "report.xml", work / "known_failures.json"

    def call(command: str, cases: dict[int, xml.Element], *options: str) -> str:
        write_report(report, cases)
        arguments: list[str | Path] = [harness, command, report, "--known", known, "--no-history"]
        done = subprocess.run(
            [*arguments, "--format", "json", *options], capture_output=True, text=True
        )
        if done.returncode > 1:
            sys.exit(done.stderr)
        return done.stdout

    def statuses(cases: dict[int, xml.Element]) -> dict[int, dict[str, object]]:
        tests = json.loads(call("replay", cases))["tests"] if cases else []
        return {int(test["classname"].removeprefix("sample")): test for test in tests}

    known.unlink(missing_ok=True)
    call("update", dict(enumerate(sample.first for sample in all_samples)), "--add", "--write")
    counts, misses = [Counter(failures=1) for _ in all_samples], []
    for number, test in statuses(dict(enumerate(sample.again for sample in all_samples))).items():
        sample = all_samples[number]
        counts[number]["known"] += test["status"] == "known"
        if test["status"] != "known":
            misses.append(f"{sample.title} is red: {test['objections']}")
    for index in range(OTHER_FAULTS):
        others = {
            n: sample.others[index]
            for n, sample in enumerate(all_samples)
            if index < len(sample.others)
        }
        for number, test in statuses({n: case for n, (_, case) in others.items()}).items():
            sample = all_samples[number]
            counts[number].update(others=1, red=test["status"] == "unexpected")
            if test["status"] != "unexpected":
                new = sorted(output_lines(others[number][1]) - output_lines(sample.first))
                misses.append(f"{sample.title} excuses {others[number][0]}: {new}")
    (work / "misses.txt").write_text("".join(f"{miss}\n" for miss in sorted(misses)))
    return counts


def print_table(all_samples: list[Sample], counts: list[Counter[str]]) -> None:
    rows: dict[str, Counter[str]] = {}
    for sample, count in zip(all_samples, counts, strict=True):
        part = "~Held out" if sample.project.is_held_out else "~Tuned to"
        for title in (sample.project.runner, part, "~~All"):
            rows.setdefault(title, Counter()).update(count)
    print("| Part | Failures | Stay known | Other faults | Red |\n|---|--:|--:|--:|--:|")
    for title, row in sorted(rows.items()):
        known, red = row["known"] / row["failures"], row["red"] / max(1, row["others"])
        cells = title.lstrip("~"), row["failures"], f"{known:.1%}", row["others"], f"{red:.1%}"
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    work, *harnesses = (Path(word).resolve() for word in sys.argv[1:])
    chosen = os.environ.get("PROJECTS", "").split()
    all_samples = []
    for project in PROJECTS:
        if not chosen or project.name in chosen:
            first, again = (collect(project, work, it, harnesses[-1]) for it in LOCATIONS)
            if not (own := samples(project, first, again)):
                sys.exit(f"no fault made {project.name} fail; see the logs in {work}")
            all_samples += own
    for harness in harnesses:
        print(f"\n{harness}\n")
        print_table(all_samples, measure(harness, work, all_samples))
    print(f"\nThe misses of the last are in {work / 'misses.txt'}")


if __name__ == "__main__":
    main()
