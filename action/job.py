"""What a job's steps share: the event, outputs, the harness and GitHub's API."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

BOT = "github-actions[bot]"
COMMENT_BYTES = 65_536
PULL_REQUEST_EVENTS = ("pull_request_target", "issue_comment")
POST_MERGE_EVENTS = ("push", "schedule", "workflow_dispatch")

EVENT_NAME = os.environ["GITHUB_EVENT_NAME"]
REPOSITORY = os.environ["GITHUB_REPOSITORY"]
RUN = int(os.environ["GITHUB_RUN_ID"])
TEMP = Path(os.environ["RUNNER_TEMP"])
RUNS = TEMP / "harness-runs"
HISTORY = Path(os.environ["GITHUB_WORKSPACE"], "history", "history.sqlite")


class ApiError(Exception):
    def __init__(self, request: str, complaint: str) -> None:
        super().__init__(f"{request}: {complaint.strip()}")
        status = re.search(r"HTTP (\d{3})", complaint)
        self.status = int(status[1]) if status else None


def api(path: str, method: str = "GET", **fields: str) -> Any:
    """Asks about this repository. Fields go as JSON on standard input, and may hold anything."""
    words = ["gh", "api", "--method", method, f"repos/{REPOSITORY}/{path}"]
    done = subprocess.run(
        [*words, "--input", "-"] if fields else words,
        input=json.dumps(fields) if fields else "",
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        raise ApiError(f"{method} {path}", done.stderr)
    return json.loads(done.stdout or "null")


def api_if_found(path: str, method: str = "GET") -> Any:
    try:
        return api(path, method)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def api_list(path: str, field: str | None = None) -> list[Any]:
    size = 100
    items: list[Any] = []
    while True:
        page = api(
            f"{path}{'&' if '?' in path else '?'}per_page={size}&page={len(items) // size + 1}"
        )
        page = page[field] if field else page
        items += page
        if len(page) < size:
            return items


def is_bot(user: Any) -> bool:
    """A deleted account is null."""
    return bool(user) and user["login"] == BOT


def fitted(body: str) -> str:
    return body.encode()[:COMMENT_BYTES].decode(errors="ignore")


def event() -> Any:
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def run_url(run: int = RUN) -> str:
    return f"{os.environ['GITHUB_SERVER_URL']}/{REPOSITORY}/actions/runs/{run}"


def output(name: str, value: object) -> None:
    """Anything but a string goes as JSON, which has no line break with which to set another."""
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        print(f"{name}={value if isinstance(value, str) else json.dumps(value)}", file=outputs)


def notice(text: str) -> None:
    print(f"::notice::{text}", flush=True)


def harness(*words: str | Path, stdout: Path | None = None) -> int:
    """Runs it without the token, and gives its exit code."""
    config = os.environ.get("GATE_CONFIG")
    environment = {name: value for name, value in os.environ.items() if name != "GH_TOKEN"}
    # Files of a change can pose as a bare repository, whose settings would have git run a program.
    environment.update(
        GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="safe.bareRepository", GIT_CONFIG_VALUE_0="explicit"
    )
    done = subprocess.run(
        ["harness", *words, *(["--config", config] if config else [])],
        env=environment,
        stdout=subprocess.PIPE if stdout else sys.stdout,
    )
    if stdout:
        stdout.write_bytes(done.stdout)
    return done.returncode


def history_flags() -> list[str | Path]:
    return ["--history", HISTORY] if HISTORY.exists() else ["--no-history"]
