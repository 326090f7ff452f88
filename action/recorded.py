"""Finds the latest post-merge run of the default branch."""

import os

import job

# The gate job uploads its report under this name when it has added runs to the history.
ARTIFACT = "harness-post-merge"


def main() -> None:
    artifacts = job.api_list(f"actions/artifacts?name={ARTIFACT}", "artifacts")
    numbers = {artifact["workflow_run"]["id"] for artifact in artifacts if not artifact["expired"]}
    for number in sorted(numbers, reverse=True):
        # Any job can give an artifact that name, and a fork's branch can have the same name too.
        run = job.api(f"actions/runs/{number}")
        if run["event"] in job.POST_MERGE_EVENTS and run["head_branch"] == os.environ["BRANCH"]:
            job.notice(f"The recorded run is {job.run_url(number)}")
            job.output("run", number)
            return
    job.notice("No post-merge run is recorded.")


if __name__ == "__main__":
    main()
