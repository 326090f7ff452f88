"""Finds and downloads the artifacts of workflow runs."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import github
import job

# The name of the gate job's report for a post-merge run in which tests ran.
POST_MERGE = "harness-post-merge"


def named(name: str, branch: str) -> list[Any]:
    """The branch's unexpired artifacts with this name, latest run first."""
    found = [
        artifact
        for artifact in github.get_all(f"actions/artifacts?name={name}", "artifacts")
        if not artifact["expired"] and artifact["workflow_run"]["head_branch"] == branch
    ]
    return sorted(found, key=run_of, reverse=True)


def run_of(artifact: Any) -> int:
    return int(artifact["workflow_run"]["id"])


def of_merged_code(artifacts: Iterable[Any]) -> Iterator[Any]:
    """Keeps those from post-merge runs. Artifact and branch names prove nothing: forks set them."""
    for artifact in artifacts:
        run = github.get_if_found(f"actions/runs/{run_of(artifact)}")
        if run and run["event"] in job.POST_MERGE_EVENTS:
            yield artifact


def unpack(artifact: Any, directory: Path) -> None:
    packed = github.download(f"actions/artifacts/{artifact['id']}/zip")
    with ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(directory)


def unpack_runs(run: int, directory: Path) -> None:
    """Downloads the run directories that a workflow run's stage jobs uploaded."""
    found = github.get_all(f"actions/runs/{run}/artifacts", "artifacts")
    # Of a job that was run again, only the last attempt counts.
    latest = {artifact["name"]: artifact for artifact in sorted(found, key=lambda it: it["id"])}
    for name, artifact in latest.items():
        if re.fullmatch(r"harness-run-[^/]+", name) and not artifact["expired"]:
            unpack(artifact, directory / name)
