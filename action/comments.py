"""The bot's comments. Each run has one, and together they list a pull request's runs.

GitHub does not link a run that a comment triggered to its pull request. Artifacts and statuses
cannot hold the list: a stage job can replace an artifact, and a force-push loses statuses.
"""

import re
import uuid
from dataclasses import dataclass, replace
from typing import Any

import github
import job

MARKER = re.compile(r"<!-- harness run=(\d+) commit=([0-9a-f]+) kind=(\w+) -->")


@dataclass
class Entry:
    comment: int
    run: int
    commit: str
    kind: str


def kind_of(plan: Any) -> str:
    """`full`, `partial`, or the action if it runs no stage."""
    if plan["action"] == "run":
        return "full" if plan["satisfies_check"] else "partial"
    return str(plan["action"])


def _bot_comments(pull_request: int) -> list[Any]:
    found = github.get_all(f"issues/{pull_request}/comments")
    return [comment for comment in found if job.is_bot(comment["user"])]


def entries(pull_request: int) -> list[Entry]:
    """Oldest run first."""
    marked = (
        Entry(comment["id"], int(marker[1]), marker[2], marker[3])
        for comment in _bot_comments(pull_request)
        if (marker := MARKER.match(comment["body"]))
    )
    return sorted(marked, key=lambda entry: entry.run)


def _post(pull_request: int, body: str) -> None:
    """The body's first line is a marker that no other comment has."""
    marker = body.partition("\n")[0]

    def is_posted() -> bool:
        return any(comment["body"].startswith(marker) for comment in _bot_comments(pull_request))

    github.write("POST", f"issues/{pull_request}/comments", is_posted, body=body)


def reply(pull_request: int, text: str) -> None:
    _post(pull_request, job.truncate_comment(f"<!-- harness reply={uuid.uuid4()} -->\n{text}"))


def _body(run: int, commit: str, kind: str, headline: str, text: str) -> str:
    marker = f"<!-- harness run={run} commit={commit} kind={kind} -->"
    title = f"[Run {run}]({job.run_url(run)}) on {commit}: {headline}"
    return job.truncate_comment(f"{marker}\n{title}\n\n{text}")


def rewrite(entry: Entry, headline: str, text: str = "") -> None:
    body = _body(entry.run, entry.commit, entry.kind, headline, text)
    github.write("PATCH", f"issues/comments/{entry.comment}", body=body)


def report(plan: Any, headline: str, text: str = "") -> None:
    """Writes this run's comment, or rewrites it."""
    number = plan["pull_request"]
    if number is None:
        return
    this, kind = (job.RUN, plan["commit"]), kind_of(plan)
    own = next((entry for entry in entries(number) if (entry.run, entry.commit) == this), None)
    if own:
        rewrite(replace(own, kind=kind), headline, text)
    else:
        _post(number, _body(*this, kind, headline, text))
