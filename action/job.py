"""What a job's steps share: the event, outputs, git and the harness."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

BOT = "github-actions[bot]"
COMMENT_BYTES = 65_536
PULL_REQUEST_EVENTS = ("pull_request_target", "issue_comment")
POST_MERGE_EVENTS = ("push", "schedule", "workflow_dispatch")

EVENT_NAME = os.environ["GITHUB_EVENT_NAME"]
REPOSITORY = os.environ["GITHUB_REPOSITORY"]
RUN = int(os.environ["GITHUB_RUN_ID"])
TEMP = Path(os.environ["RUNNER_TEMP"])
RUNS = TEMP / "harness-runs"
BASE_RUNS = TEMP / "harness-base-runs"
HISTORY = Path(os.environ["GITHUB_WORKSPACE"], "history", "history.sqlite")


def is_bot(user: Any) -> bool:
    """A deleted account is null."""
    return bool(user) and user["login"] == BOT


def truncate_comment(body: str) -> str:
    return body.encode()[:COMMENT_BYTES].decode(errors="ignore")


def event() -> Any:
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def pull_request() -> int | None:
    """The number of the pull request that the event is about."""
    payload = event()
    about = payload.get("pull_request") or payload.get("issue")
    return int(about["number"]) if about else None


def run_url(run: int = RUN) -> str:
    return f"{os.environ['GITHUB_SERVER_URL']}/{REPOSITORY}/actions/runs/{run}"


def output(name: str, value: object) -> None:
    """Sets a step output. Non-strings go as one line of JSON, so they cannot inject another."""
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as outputs:
        print(f"{name}={value if isinstance(value, str) else json.dumps(value)}", file=outputs)


def notice(text: str) -> None:
    print(f"::notice::{text}", flush=True)


def git(*arguments: str, environment: dict[str, str] | None = None) -> str:
    return subprocess.check_output(["git", *arguments], env=environment, text=True).strip()


def with_retries(command: Callable[[], T]) -> T:
    """For git's requests to GitHub. Retries any failure: git's exit code hides the cause."""
    for seconds in (5, 15, 60):
        try:
            return command()
        except subprocess.CalledProcessError:
            time.sleep(seconds)
    return command()


def harness(*arguments: str | Path, stdout: Path | None = None) -> int:
    """Runs the harness without the token, and returns its exit code."""
    config = os.environ.get("GATE_CONFIG")
    environment = {name: value for name, value in os.environ.items() if name != "GH_TOKEN"}
    # Files of a change can pose as a bare repository, whose settings would have git run a program.
    environment.update(
        GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="safe.bareRepository", GIT_CONFIG_VALUE_0="explicit"
    )
    done = subprocess.run(
        ["harness", *arguments, *(["--config", config] if config else [])],
        env=environment,
        stdout=subprocess.PIPE if stdout else sys.stdout,
    )
    if stdout:
        stdout.write_bytes(done.stdout)
    return done.returncode


def history_flags() -> list[str | Path]:
    return ["--history", HISTORY] if HISTORY.exists() else ["--no-history"]
