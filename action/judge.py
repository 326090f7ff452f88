"""The gate job's step that reads the change and its runs. It has no token."""

import json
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
    arguments: list[str | Path] = ["--plan", plan, "--github", *job.history_flags()]
    for flag, name in FILES.items():
        arguments += [f"--{flag}", REPORT / name]
    if base := json.loads(os.environ["PLAN"])["base"]:
        arguments += ["--base", base]
    if job.BASE_RUNS.exists():
        arguments += ["--base-runs", job.BASE_RUNS]
    is_merged = job.EVENT_NAME in job.POST_MERGE_EVENTS
    if is_merged and os.environ["CHAT"] and os.environ["HARNESS_WEBHOOK"]:
        arguments += ["--webhook", os.environ["CHAT"]]
    job.output("code", job.harness("gate", job.RUNS, *arguments))
    # Only merged code gets into the history. A trial import shows if these runs add to it.
    trial = job.TEMP / "trial.sqlite"
    if is_merged and job.harness("history", "import", job.RUNS, "--history", trial) == 0:
        job.output("recorded", True)


if __name__ == "__main__":
    main()
