"""Commit statuses: the required check, and a fork's approval."""

import os
import re
from collections.abc import Callable
from typing import Any

import github
import job

POST_MERGE = "harness/post-merge"
CHECK = POST_MERGE if job.EVENT_NAME in job.POST_MERGE_EVENTS else "harness/gate"
APPROVAL = "harness/approval"
DESCRIPTION_CHARACTERS = 140
PULL = job.pull_request()
# The URL is the only field in which a status can record its run and its pull request.
OWN_URL = job.run_url() + (f"?pr={PULL}" if PULL else "")
HELD = "Passed, but waits for pull request"


def _read(commit: str, context: str) -> list[Any]:
    """Newest first, and only what a workflow of this repository wrote."""
    return [
        status
        for status in github.get_all(f"commits/{commit}/statuses")
        if status["context"] == context and job.is_bot(status["creator"])
    ]


def _write(
    commit: str,
    context: str,
    state: str,
    description: str,
    url: str,
    unless: Callable[[], object] | None = None,
) -> None:
    # GitHub refuses characters of four bytes here.
    line = "".join(c for c in " ".join(description.split()) if ord(c) <= 0xFFFF)
    github.write(
        "POST",
        f"statuses/{commit}",
        unless,
        context=context,
        state=state,
        description=line[:DESCRIPTION_CHARACTERS],
        target_url=url,
    )


def _run_of(url: str | None) -> int:
    """The run id in a status's URL. Later runs have higher ids. Without one it is 0, the oldest."""
    run = re.search(r"/actions/runs/(\d+)", url or "")
    return int(run[1]) if run else 0


def _pull_of(status: Any) -> int | None:
    pull = re.search(r"\?pr=(\d+)$", status["target_url"] or "")
    return int(pull[1]) if pull else None


def _latest(statuses: list[Any], pull: int | None) -> Any:
    """The latest run's newest status. With `pull`, other pull requests' runs do not count."""
    own = [status for status in statuses if not pull or _pull_of(status) in (pull, None)]
    return max(own, key=lambda status: _run_of(status["target_url"]), default=None)


def _current_status(commit: str, pull: int | None = PULL) -> Any:
    return _latest(_read(commit, CHECK), pull)


def set_check(commit: str, state: str, description: str, url: str = OWN_URL) -> bool:
    """Sets the check. Returns False, and keeps the status, if a later run has set it."""

    def later() -> Any:
        status = _current_status(commit, PULL if _run_of(url) else None)
        return status if status and _run_of(status["target_url"]) > _run_of(url) else None

    if not later():
        _write(commit, CHECK, state, description, url, unless=later)
        # The API has no conditional write, so a later run may have written just before this one.
        status = later()
        if not status:
            return True
        again = (status["state"], status["description"], status["target_url"])
        _write(commit, CHECK, *again, unless=lambda: later() != status)
    job.notice(f"{CHECK} is left to a later run.")
    return False


def _has_same_target(pull: int) -> bool:
    ours, theirs = (github.get(f"pulls/{number}")["base"]["ref"] for number in (PULL, pull))
    return bool(ours == theirs)


def await_approval(commit: str, label: str) -> None:
    """Sets pending, unless a run for the same target set the check: a fork can reuse any commit."""
    url = f"{os.environ['GITHUB_SERVER_URL']}/{job.REPOSITORY}/pull/{PULL}?pr={PULL}"
    description = f"From a fork: waits for the label {label}"
    status = _current_status(commit, None)
    if status and (pull := _pull_of(status)) and not _has_same_target(pull):
        _write(commit, CHECK, "pending", description, url)
    else:
        set_check(commit, "pending", description, url)


def _other_without_a_pass(commit: str) -> int | None:
    """Another open pull request with this head, whose own latest run has not passed."""
    statuses = _read(commit, CHECK)
    for number in sorted(set(filter(None, map(_pull_of, statuses))) - {PULL}):
        status = _latest(statuses, number)
        if status["state"] == "success" or status["description"].startswith(HELD):
            continue
        # One that only waits for its approval would test the same merge.
        if not _run_of(status["target_url"]) and _has_same_target(number):
            continue
        other = github.get(f"pulls/{number}")
        if (other["state"], other["head"]["sha"]) == ("open", commit):
            return number
    return None


def pass_check(commit: str, description: str) -> str | None:
    """Passes the check. If it must stay pending instead, returns its description.

    Pull requests with one head share the check, though each is merged with its own target.
    """
    other = _other_without_a_pass(commit)
    if not other and set_check(commit, "success", description):
        # Another pull request's run may have written just before this run did.
        other = _other_without_a_pass(commit)
    if not other:
        return None
    held = f"{HELD} #{other}, which has the same commit"
    set_check(commit, "pending", held)
    return held


def awaited_run(commit: str) -> int | None:
    status = _current_status(commit)
    return _run_of(status["target_url"]) if status and status["state"] == "pending" else None


def has_passed(commit: str) -> bool:
    status = _current_status(commit)
    return bool(status) and status["state"] == "success"


def describe_skip(actor: str, reason: str, remark: str) -> str:
    return f"Skipped by {actor}{f' ({remark})' if remark else ''}: {reason}"


def skip_of(commit: str, pull: int) -> tuple[str, str] | None:
    """Who skipped the commit and why, unless a later run has set the check."""
    status = _current_status(commit, pull)
    if not status or status["state"] != "success":
        return None
    skip = re.fullmatch(r"Skipped by (\S+?)(?: \(.*?\))?: (.+)", status["description"])
    return (skip[1], skip[2]) if skip else None


def post_merge_run(commit: str) -> int | None:
    """The latest post-merge run that gave a verdict on the commit, or else one in progress."""
    found = _read(commit, POST_MERGE)
    judged = [status for status in found if status["state"] in ("success", "failure")]
    return next((_run_of(status["target_url"]) for status in judged or found), None)


def approve(commit: str, actor: str) -> None:
    _write(commit, APPROVAL, "success", f"{actor} lets {commit[:12]} run", job.run_url())


def is_approved(commit: str) -> bool:
    return any(status["state"] == "success" for status in _read(commit, APPROVAL)[:1])
