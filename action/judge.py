"""The gate job's step that reads the change and its runs. It has no token."""

import os
from pathlib import Path

import job

REPORT = job.TEMP / "harness-report"
FILES = {
    "markdown": "verdict.md",
    "json": "verdict.json",
    "junit": "tests.xml",
    "html": "report.html",
}


def main() -> None:
    plan = job.TEMP / "plan.json"
    plan.write_text(os.environ["PLAN"], encoding="utf-8")
    job.RUNS.mkdir(exist_ok=True)
    words: list[str | Path] = ["--plan", plan, "--github", *job.history_flags()]
    for flag, name in FILES.items():
        words += [f"--{flag}", REPORT / name]
    if job.BASE_RUNS.exists():
        words += ["--base-runs", job.BASE_RUNS]
    is_merged = job.EVENT_NAME in job.POST_MERGE_EVENTS
    if is_merged and os.environ["CHAT"] and os.environ["HARNESS_WEBHOOK"]:
        words += ["--webhook", os.environ["CHAT"]]
    job.output("code", job.harness("gate", job.RUNS, *words))
    # Only merged code gets into the history. A trial tells if these runs have anything for it.
    trial = job.TEMP / "trial.sqlite"
    if is_merged and job.harness("history", "import", job.RUNS, "--history", trial) == 0:
        job.output("recorded", True)


if __name__ == "__main__":
    main()
