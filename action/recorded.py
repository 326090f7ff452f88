"""Fetches the latest post-merge run of the default branch, and completes the history."""

import os

import artifacts
import history
import job


def main() -> None:
    branch = os.environ["BRANCH"]
    reports = artifacts.named(artifacts.POST_MERGE, branch)
    history.catch_up(branch, reports)
    if latest := next(artifacts.of_merged_code(reports), None):
        job.notice(f"The recorded run is {job.run_url(artifacts.run_of(latest))}")
        artifacts.unpack_runs(artifacts.run_of(latest), job.RUNS)
        job.output("run", artifacts.run_of(latest))
    else:
        job.notice("No post-merge run is recorded.")


if __name__ == "__main__":
    main()
