"""The gate job's last step: writes the verdict to the check and to the run's comment."""

import json
import os
import sys
from typing import Any

import comments
import job
import statuses
from judge import FILES, REPORT


def describe_weakening(gate: Any) -> str:
    """How the change weakens its own gate. It is short, as a status has 140 characters."""
    entries = sum(entry["widens"] for entry in gate["added_entries"] or [])
    tests = sum(stage["ran_on_base"] - stage["ran"] for stage in gate["fewer_tests"])
    remarks = [
        (entries, f"adds or widens {entries} known failure{'s' * (entries > 1)}"),
        (tests, f"runs {tests} test{'s' * (tests > 1)} fewer"),
        (gate["edits_config"], "edits the config"),
    ]
    return ", ".join(text for holds, text in remarks if holds)


def of_full_run(plan: Any, verdict: Any, jobs: str) -> tuple[str, str]:
    if verdict["verdict"] == "failed":
        return "failure", f"Failed; unexpected failures: {verdict['counts']['unexpected']}"
    if verdict["verdict"] != "passed" or os.environ["CODE"] != "0":
        return "error", "Incomplete: the runs are no proof"
    remark = describe_weakening(verdict["gate"])
    if plan["action"] == "skip":
        return "success", statuses.describe_skip(plan["actor"], plan["message"], remark)
    # A job that is run again and dies leaves its earlier attempt's directory.
    if plan["action"] == "run" and jobs != "success":
        return "error", "A stage's job did not succeed"
    how = "Passed on a reused run" if plan["action"] == "reuse" else "Passed"
    how += f", but the change {remark}" if remark else ""
    counts = verdict["counts"]
    how += f"; passed: {counts['passed']}, known failures: {counts['known']}"
    if verdict["gate"]["uncompared_stages"]:
        how += "; tests not compared with the target's"
    return "success", how


def of_partial_run(plan: Any, verdict: Any, jobs: str) -> tuple[str, str]:
    """`harness gate` never passes a partial run, so the stages' own verdicts decide."""
    if verdict["verdict"] == "failed" or jobs == "failure":
        return "failure", f"Failed in a run with {plan['narrowed_by']}"
    passed = all(stage["verdict"] == "passed" for stage in verdict["gate"]["stages"])
    if jobs == "success" and (passed or only_lists(plan)):
        return "success", f"Passed, but a run with {plan['narrowed_by']} does not satisfy the check"
    return "error", "Incomplete: the runs are no proof"


def only_lists(plan: Any) -> bool:
    return any(part["command"] == "list" for part in plan["matrix"]["include"])


def main() -> None:
    plan = json.loads(os.environ["PLAN"])
    state, headline, page = "error", "The gate gave no verdict; see its log", ""
    if os.environ["CODE"] in ("0", "1", "3"):
        verdict = json.loads((REPORT / FILES["json"]).read_bytes())
        conclude = of_full_run if plan["satisfies_check"] else of_partial_run
        state, headline = conclude(plan, verdict, os.environ["STAGE_JOBS"])
        if not only_lists(plan):
            page = (REPORT / FILES["markdown"]).read_text(encoding="utf-8")
    held = None
    if plan["satisfies_check"] and state == "success":
        held = statuses.pass_check(plan["commit"], headline)
    elif plan["satisfies_check"] or state == "failure":
        statuses.set_check(plan["commit"], state, headline)
    # A skip's reason is free text, which only the harness's Markdown escapes.
    is_skipped = (plan["action"], state) == ("skip", "success")
    comments.report(plan, f"{held or ('Skipped' if is_skipped else headline)}.", page)
    sys.exit(None if state == "success" else f"::error::{headline} ({job.run_url()})")


if __name__ == "__main__":
    main()
