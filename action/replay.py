"""Lints a changed list, and judges recorded runs by it and by the list before the change."""

import os
import sys
from pathlib import Path

import job


def main() -> None:
    base = job.event()["pull_request"]["base"]["sha"]
    fork_point = job.git("merge-base", base, "HEAD")
    sources = [Path(line) for line in os.environ["RECORDED"].splitlines() if line.strip()]
    if job.RUNS.exists():
        sources.append(job.RUNS)
    codes = [job.harness("lint")]
    codes += [
        job.harness("replay", source, "--against", fork_point, "--github", *job.history_flags())
        for source in sources
    ]
    if not sources:
        print("::warning::There is no run to replay, so the list is only linted.")
    sys.exit(next(filter(None, codes), 0))


if __name__ == "__main__":
    main()
