"""Brings the history up to date with the post-merge runs' artifacts.

A cache entry cannot be changed, so of two jobs that save at once only one's is used again. The
history therefore notes which runs it has, and each job that writes or relies on it adds the rest.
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
FIRST_RUNS = 20


def latest_backup(branch: str) -> Any:
    return next(artifacts.of_merged_code(artifacts.named(BACKUP, branch)), None)


def restore(branch: str) -> None:
    """Takes the backup, if the cache had no history."""
    if not job.HISTORY.exists() and (backup := latest_backup(branch)):
        artifacts.unpack(backup, job.HISTORY.parent)


def catch_up(branch: str, reports: list[Any]) -> None:
    """`reports` stand for the branch's runs, latest first. A run's new attempt has a new one."""
    restore(branch)
    missing = reports[:FIRST_RUNS]
    if IMPORTED.exists():
        imported = set(json.loads(IMPORTED.read_bytes()))
        missing = [report for report in reports if report["id"] not in imported]
    folder, noted = job.TEMP / "harness-import", {report["id"] for report in reports}
    for report in artifacts.of_merged_code(reversed(missing)):
        folder.mkdir()
        artifacts.unpack_runs(artifacts.run_of(report), folder)
        if job.harness("history", "import", folder, "--history", job.HISTORY):
            # The next job tries again.
            noted.remove(report["id"])
            print(f"::warning::The history lacks {job.run_url(artifacts.run_of(report))}")
        shutil.rmtree(folder)
    job.HISTORY.parent.mkdir(exist_ok=True)
    IMPORTED.write_text(json.dumps(sorted(noted)))


def main() -> None:
    branch = os.environ["GITHUB_REF_NAME"]
    catch_up(branch, artifacts.named(artifacts.POST_MERGE, branch))
    backup = latest_backup(branch)
    due = datetime.now(timezone.utc) - BACKUP_INTERVAL
    if not backup or backup["created_at"] < f"{due:%Y-%m-%dT%H:%M:%SZ}":
        job.output("back-up", True)


if __name__ == "__main__":
    main()
