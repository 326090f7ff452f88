"""Brings the history up to date with the post-merge runs' artifacts.

Cache entries are immutable, so if two jobs save at once, later jobs see only one of the entries.
The history therefore records which runs it has, and each job that uses it imports the rest.
"""

import json
import os
import shutil
from datetime import datetime, timedelta, timezone
from typing import Any

import artifacts
import job

# A copy of the history. It outlasts the cache, which GitHub drops after a week without use.
BACKUP = "harness-history"
BACKUP_INTERVAL = timedelta(days=1)
IMPORTED = job.HISTORY.with_name("imported.json")
# How far back a new history goes. Each run takes several of the hour's 1,000 requests.
INITIAL_RUNS = 20


def latest_backup(branch: str) -> Any:
    return next(artifacts.of_merged_code(artifacts.named(BACKUP, branch)), None)


def restore(branch: str) -> None:
    """Restores the backup, if the cache had no history."""
    if not job.HISTORY.exists() and (backup := latest_backup(branch)):
        artifacts.unpack(backup, job.HISTORY.parent)


def catch_up(branch: str, reports: list[Any]) -> None:
    """Imports missing runs. `reports` has a report artifact for each run attempt, latest first."""
    restore(branch)
    missing = reports[:INITIAL_RUNS]
    if IMPORTED.exists():
        imported = set(json.loads(IMPORTED.read_bytes()))
        missing = [report for report in reports if report["id"] not in imported]
    directory, done = job.TEMP / "harness-import", {report["id"] for report in reports}
    for report in artifacts.of_merged_code(reversed(missing)):
        directory.mkdir()
        artifacts.unpack_runs(artifacts.run_of(report), directory)
        if job.harness("history", "import", directory, "--history", job.HISTORY):
            # The next job tries again.
            done.remove(report["id"])
            print(f"::warning::The history lacks {job.run_url(artifacts.run_of(report))}")
        shutil.rmtree(directory)
    job.HISTORY.parent.mkdir(exist_ok=True)
    IMPORTED.write_text(json.dumps(sorted(done)))


def main() -> None:
    branch = os.environ["GITHUB_REF_NAME"]
    catch_up(branch, artifacts.named(artifacts.POST_MERGE, branch))
    backup = latest_backup(branch)
    due = datetime.now(timezone.utc) - BACKUP_INTERVAL
    if not backup or backup["created_at"] < f"{due:%Y-%m-%dT%H:%M:%SZ}":
        job.output("back-up", True)


if __name__ == "__main__":
    main()
