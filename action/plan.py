"""The plan job: gives `harness plan` what it must know of the event, and acts on the plan."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import comments
import job
import statuses

# Looking up a run takes a request, of which a repository has 1,000 in an hour.
RECENT_RUNS = 20


def permission_of(login: str) -> str:
    """`role_name` can be a custom role, while `permission` is always one of four."""
    answer = job.api_if_found(f"collaborators/{quote(login)}/permission")
    return str(answer["permission"]) if answer else "none"


def make_plan(event: Any) -> tuple[Any, str]:
    """The plan, and its Markdown."""
    plan, page, pull_file = (job.TEMP / name for name in ("plan.json", "plan.md", "pull.json"))
    words: list[str | Path] = ["--event", os.environ["GITHUB_EVENT_PATH"]]
    pull = event.get("pull_request")
    if "pull_request" in event.get("issue", {}):
        pull = job.api(f"pulls/{event['issue']['number']}")
        pull_file.write_text(json.dumps(pull))
        words += ["--pull-request", pull_file]
    if pull and event["action"] in ("created", "labeled"):
        words += ["--permission", permission_of(event["sender"]["login"])]
    if pull and statuses.is_approved(pull["head"]["sha"]):
        words += ["--approved", pull["head"]["sha"]]
    words += ["--event-name", job.EVENT_NAME, "--out", plan, "--format", "markdown"]
    code = job.harness("plan", *words, stdout=page)
    # A refusal exits with 2 too, but is a plan.
    if code not in (0, 2) or not plan.exists():
        sys.exit(code or 2)
    return json.loads(plan.read_bytes()), page.read_text(encoding="utf-8")


def own_run(entry: comments.Entry) -> Any:
    """The entry's run, if it is there, of this workflow, and from the default branch's file."""
    run = job.api_if_found(f"actions/runs/{entry.run}")
    if not run or run["event"] not in job.PULL_REQUEST_EVENTS:
        return None
    workflow = f"{job.REPOSITORY}/{run['path'].partition('@')[0]}@"
    return run if os.environ["GITHUB_WORKFLOW_REF"].startswith(workflow) else None


def earlier(plan: Any) -> list[comments.Entry]:
    number = plan["pull_request"]
    return [entry for entry in comments.entries(number) if entry.run < job.RUN] if number else []


def stop(plan: Any, is_obsolete: Callable[[comments.Entry], bool]) -> list[int]:
    """Cancels earlier runs. `concurrency` would do so before anybody's permission is known."""
    stopped = []
    for entry in list(filter(is_obsolete, earlier(plan)))[-RECENT_RUNS:]:
        run = own_run(entry)
        if not run or run["status"] == "completed":
            continue
        try:
            job.api(f"actions/runs/{entry.run}/cancel", "POST")
        except job.ApiError as error:
            # It has ended meanwhile.
            if error.status == 409:
                continue
            raise
        comments.rewrite(entry, f"Stopped by [run {job.RUN}]({job.run_url()}).")
        stopped.append(entry.run)
    return stopped


def kill(plan: Any, is_command: bool) -> None:
    commit = plan["commit"]
    if is_command:
        statuses.set_check(commit, "error", f"Stopped by {plan['actor']}; /bot run starts again")
    stopped = stop(plan, lambda _: True)
    if is_command:
        comments.report(plan, f"Runs stopped: {len(stopped)}. `/bot run` starts again.")
    elif statuses.awaited_run(commit) in stopped:
        statuses.set_check(commit, "error", "Stopped, since the pull request is closed")


def run_to_reuse(plan: Any) -> int | None:
    """The latest full run that came to its end, red or green.

    The push that mends the list starts a run too, which is the one that a reuse is to save.
    """
    full = [entry for entry in earlier(plan) if entry.kind == "full"]
    for entry in reversed(full[-RECENT_RUNS:]):
        run = own_run(entry)
        if run and run["conclusion"] in ("success", "failure"):
            return entry.run
    comments.reply(plan["pull_request"], "No full run has ended, so there is none to reuse.")
    return None


def start(plan: Any, page: str) -> None:
    commit = plan["commit"]
    source = run_to_reuse(plan) if plan["action"] == "reuse" else job.RUN
    if source is None:
        return
    # The comment comes first: a kill either finds it, or has taken the check by then.
    comments.report(plan, "Started.", page)
    if plan["satisfies_check"]:
        is_due = statuses.set_check(commit, "pending", "Running")
        if not is_due and job.EVENT_NAME in job.PULL_REQUEST_EVENTS:
            comments.report({**plan, "action": "ignore"}, "Left to a later run.")
            return
        stop(plan, lambda entry: entry.commit != commit or entry.kind != "partial")
    job.output("plan", plan)
    job.output("commit", commit)
    job.output("action", plan["action"])
    job.output("source-run", source)


def main() -> None:
    # With `pull_request`, the change itself would supply the workflow and the stages.
    if job.EVENT_NAME == "pull_request":
        sys.exit("::error::The gate takes pull_request_target, and not pull_request.")
    event = job.event()
    plan, page = make_plan(event)
    action, commit, number = plan["action"], plan["commit"], plan["pull_request"]
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(page)

    # The label is only a button. Taking it off lets it be pressed for the next commit.
    happened, label = event.get("action"), plan["approval_label"]
    if happened == "synchronize" or (happened, action) == ("labeled", "refuse"):
        job.api_if_found(f"issues/{number}/labels/{quote(label, safe='')}", "DELETE")
    if plan["approves"]:
        statuses.approve(commit, plan["actor"])

    is_command = job.EVENT_NAME == "issue_comment"
    if action in ("run", "reuse", "skip"):
        start(plan, page)
    elif action == "kill":
        kill(plan, is_command)
    elif action == "wait":
        # Anybody can open a pull request on any commit, so this must displace no run's status.
        url = f"{os.environ['GITHUB_SERVER_URL']}/{job.REPOSITORY}/pull/{number}"
        statuses.set_check(commit, "pending", f"From a fork: waits for the label {label}", url)
        stop(plan, lambda entry: entry.commit != commit)
        if happened != "synchronize":
            comments.reply(number, page)
    elif action in ("help", "refuse"):
        comments.reply(number, page)


if __name__ == "__main__":
    main()
