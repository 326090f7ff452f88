"""The gate job's step that downloads the stages' runs, the history and the target's runs."""

import os
import shutil
from zipfile import BadZipFile

import artifacts
import github
import history
import job


def main() -> None:
    artifacts.unpack_runs(int(os.environ["SOURCE_RUN"]), job.RUNS)
    history.restore(job.event()["repository"]["default_branch"])
    if base_run := os.environ["BASE_RUN"]:
        try:
            artifacts.unpack_runs(int(base_run), job.BASE_RUNS)
        except (github.ApiError, BadZipFile) as error:
            # The target's runs do not affect the verdict.
            shutil.rmtree(job.BASE_RUNS, ignore_errors=True)
            print(f"::warning::The tests are not compared with the target's: {error}")


if __name__ == "__main__":
    main()
