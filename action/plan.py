"""The plan job: passes the event's details to `harness plan`, and acts on the plan."""

import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import comments
import github
import job
import merging
import statuses

# Looking up a run takes a request, of which a repository has 1,000 in an hour.
RECENT_RUNS = 20


def permission_of(login: str) -> str:
    """`role_name` can be a custom role, while `permission` is always one of four."""
    answer = github.get_if_found(f"collaborators/{quote(login)}/permission")
    return str(answer["permission"]) if answer else "none"


def pushed_at(pull: Any, comment: Any) -> str | None:
    """When the head was pushed, if GitHub knows. A commit's own dates can be forged."""
    head = pull["head"]
    if not head["repo"]:
        return None
    ref = quote(f"refs/heads/{head['ref']}", safe="")
    try:
        pushes = github.get(f"/repos/{head['repo']['full_name']}/activity?ref={ref}&per_page=1")
    except github.ApiError as error:
        # The token cannot read a private fork.
        if error.status not in (403, 404):
            raise
        return None
    if not pushes:
        return None
    # If the two disagree, a push is in progress.
    return str(
        pushes[0]["timestamp"] if pushes[0]["after"] == head["sha"] else comment["created_at"]
    )


def flags_for_pull(event: Any, pull: Any) -> list[str]:
    arguments = []
    if "comment" in event:
        file = job.TEMP / "pull.json"
        file.write_text(json.dumps(pull))
        arguments += ["--pull-request", str(file)]
        if pushed := pushed_at(pull, event["comment"]):
            arguments += ["--pushed", pushed]
    if event["action"] in ("created", "labeled"):
        arguments += ["--permission", permission_of(event["sender"]["login"])]
    if statuses.is_approved(pull["head"]["sha"]):
        arguments += ["--approved", pull["head"]["sha"]]
    return arguments


def flags_for_queue(group: Any) -> list[str]:
    """A pull request's skip holds in the merge queue too. Only the queue's branch names it."""
    named = re.search(r"/pr-(\d+)-[0-9a-f]+$", group["head_ref"])
    pull = named and github.get(f"pulls/{named[1]}")
    skip = pull and statuses.skip_of(pull["head"]["sha"], pull["number"])
    if not skip:
        return []
    # A pass can merge the changes ahead in the queue too, and nobody skipped those.
    tip = github.get(f"git/ref/{quote(group['base_ref'].removeprefix('refs/'))}")["object"]["sha"]
    if group["base_sha"] != tip and not statuses.has_passed(group["base_sha"]):
        job.notice("This change was skipped, but it is tested: those ahead of it have not passed.")
        return []
    return [f"--skipped-by={skip[0]}", f"--skipped={skip[1]}"]


def make_plan(flags: list[str]) -> tuple[Any, str]:
    """The plan, and its Markdown."""
    plan, page = job.TEMP / "plan.json", job.TEMP / "plan.md"
    plan.unlink(missing_ok=True)
    arguments = ["--event", os.environ["GITHUB_EVENT_PATH"], "--event-name", job.EVENT_NAME, *flags]
    code = job.harness("plan", *arguments, "--out", plan, "--format", "markdown", stdout=page)
    # A refused command also exits with 2, but still writes a plan.
    if code not in (0, 2) or not plan.exists():
        sys.exit(code or 2)
    return json.loads(plan.read_bytes()), page.read_text(encoding="utf-8")


def trusted_run(entry: comments.Entry) -> Any:
    """The entry's run, if it exists and ran this workflow's file from the default branch."""
    run = github.get_if_found(f"actions/runs/{entry.run}")
    if not run or run["event"] not in job.PULL_REQUEST_EVENTS:
        return None
    workflow = f"{job.REPOSITORY}/{run['path'].partition('@')[0]}@"
    return run if os.environ["GITHUB_WORKFLOW_REF"].startswith(workflow) else None


def earlier_runs(plan: Any) -> list[comments.Entry]:
    number = plan["pull_request"]
    return [entry for entry in comments.entries(number) if entry.run < job.RUN] if number else []


def stop(plan: Any, is_obsolete: Callable[[comments.Entry], bool]) -> list[int]:
    """Cancels earlier runs. `concurrency` would do so before anybody's permission is known."""
    stopped = []
    for entry in list(filter(is_obsolete, earlier_runs(plan)))[-RECENT_RUNS:]:
        run = trusted_run(entry)
        if not run or run["status"] == "completed":
            continue
        try:
            github.write("POST", f"actions/runs/{entry.run}/cancel")
        except github.ApiError as error:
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
    """The latest full run that finished, whether it passed or failed.

    The push that fixes the list also starts a run. That one is unfinished, and a reuse replaces it.
    """
    full = [entry for entry in earlier_runs(plan) if entry.kind == "full"]
    for entry in reversed(full[-RECENT_RUNS:]):
        run = trusted_run(entry)
        if run and run["conclusion"] in ("success", "failure"):
            return entry.run
    comments.reply(plan["pull_request"], "No full run has ended, so there is none to reuse.")
    return None


def start(plan: Any, page: str) -> None:
    commit = plan["commit"]
    source = run_to_reuse(plan) if plan["action"] == "reuse" else job.RUN
    if source is None:
        return
    # The comment comes first: a concurrent kill either finds it, or already owns the check.
    comments.report(plan, "Started.", page)
    if plan["satisfies_check"]:
        owns_check = statuses.set_check(commit, "pending", "Running")
        if not owns_check and job.EVENT_NAME in job.PULL_REQUEST_EVENTS:
            comments.report({**plan, "action": "ignore"}, "Left to a later run.")
            return
        stop(plan, lambda entry: entry.commit != commit or entry.kind != "partial")
    job.output("plan", plan)
    job.output("commit", commit)
    job.output("action", plan["action"])
    job.output("source-run", source)
    if plan["merge"]:
        job.output("base", plan["base"])
        job.output("merge", plan["merge"])
    if plan["base"] and plan["stages"] and (run := statuses.post_merge_run(plan["base"])):
        job.output("base-run", run)
    if job.EVENT_NAME in job.POST_MERGE_EVENTS:
        # The plan job has cached the binary for its own kind of runner.
        runners = {tuple(part["runs_on"]) for part in plan["matrix"]["include"]}
        if others := sorted(runners - {("ubuntu-latest",)}):
            job.output("runners", {"include": [{"runs_on": labels} for labels in others]})


def remove_label(pull_request: int, label: str) -> None:
    try:
        github.write("DELETE", f"issues/{pull_request}/labels/{quote(label, safe='')}")
    except github.ApiError as error:
        if error.status != 404:
            raise


def main() -> None:
    # With `pull_request`, the change itself would supply the workflow and the stages.
    if job.EVENT_NAME == "pull_request":
        sys.exit("::error::The gate takes pull_request_target, and not pull_request.")
    event = job.event()
    pull = event.get("pull_request")
    if "pull_request" in event.get("issue", {}):
        pull = github.get(f"pulls/{event['issue']['number']}")
    flags = flags_for_pull(event, pull) if pull else []
    flags += flags_for_queue(event["merge_group"]) if "merge_group" in event else []
    plan, page = make_plan(flags)
    # Only now is it known that the change may be fetched. A refusal from here on is a conflict.
    decides_check = plan["satisfies_check"]
    if pull and plan["action"] in ("run", "reuse"):
        if event["action"] == "edited":
            # The verdict for the old target must not stand if the merge cannot be made.
            statuses.set_check(plan["commit"], "pending", "The target has changed")
        plan, page = make_plan(flags + merging.plan_flags(pull))
    action, commit, number = plan["action"], plan["commit"], plan["pull_request"]
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(page)

    # Only adding the label approves a commit. Removing it lets it be added for the next commit.
    happened, label = event.get("action"), plan["approval_label"]
    if happened == "synchronize" or (happened, action) == ("labeled", "refuse"):
        remove_label(number, label)
    if plan["approves"]:
        statuses.approve(commit, plan["actor"])

    is_command = job.EVENT_NAME == "issue_comment"
    if action in ("run", "reuse", "skip"):
        start(plan, page)
    elif action == "kill":
        kill(plan, is_command)
    elif action == "wait":
        statuses.await_approval(commit, label)
        stop(plan, lambda entry: entry.commit != commit)
        if happened != "synchronize":
            comments.reply(number, page)
    elif action in ("help", "refuse"):
        if decides_check:
            statuses.set_check(commit, "failure", "Conflicts with its target; merge or rebase")
            stop(plan, lambda entry: entry.commit != commit or entry.kind != "partial")
        comments.reply(number, page)


if __name__ == "__main__":
    main()
