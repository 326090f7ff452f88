"""A mock of what GitHub keeps for one repository, and of the API that `bin/gh` asks."""

import json
import os
import re
import socketserver
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

REPOSITORY = "team/lib"
BOT = {"login": "github-actions[bot]"}
ROLES = {
    "ada": {"permission": "write", "role_name": "release-engineer"},
    "tom": {"permission": "read", "role_name": "triage"},
    "eve": {"permission": "read", "role_name": "read"},
}
GIT_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder: Path, *words: str) -> str:
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    environment = {"PATH": os.environ["PATH"], **GIT_ENVIRONMENT}
    command = ["git", "-C", str(folder), *identity, *words]
    return subprocess.check_output(command, env=environment, text=True).strip()


class Refusal(Exception):
    """With the HTTP status and the message."""


class Hub:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.origin = root / "origin"
        self.pulls: dict[int, Any] = {}
        self.statuses: list[Any] = []
        self.comments: list[Any] = []
        self.runs: dict[int, Any] = {}
        self.caches: dict[str, Path] = {}
        # Jobs take the harness from here, which saves time. With None, each runs the installer.
        self.installed: Path | None = root / "bin"
        (root / "bin").mkdir()
        (root / "bin/harness").symlink_to(os.environ["HARNESS"])
        # Sees each request first, to let something happen meanwhile or to raise a Refusal.
        self.before: Callable[[str, str], None] = lambda method, path: None
        hub = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                request = [self.rfile.readline().decode().strip() for _ in range(4)]
                try:
                    answer = f"200\n{json.dumps(hub.answer(*request))}"
                except Refusal as refusal:
                    answer = "\n".join(map(str, refusal.args))
                self.wfile.write(answer.encode())

        self.server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()

    def answer(self, token: str, method: str, url: str, body: str) -> Any:
        """The token is the job's permissions, as JSON."""
        path, _, query = url.removeprefix(f"repos/{REPOSITORY}/").partition("?")
        self.before(method, path)
        fields = dict(parse_qsl(query)) | json.loads(body or "{}")
        routes: list[tuple[str, str, Callable[..., Any]]] = [
            (r"GET collaborators/(.+)/permission", "contents", self.get_role),
            (r"GET commits/(\w+)/statuses", "statuses", self.list_statuses),
            (r"POST statuses/(\w+)", "statuses", self.add_status),
            (r"GET pulls/(\d+)", "pull-requests", lambda _, number: self.pulls[int(number)]),
            (r"GET pulls", "pull-requests", self.list_pulls),
            (r"POST pulls", "pull-requests", self.add_pull),
            (r"PATCH pulls/(\d+)", "pull-requests", lambda new, n: self.pulls[int(n)].update(new)),
            (r"GET issues/(\d+)/comments", "pull-requests", self.list_comments),
            (r"POST issues/(\d+)/comments", "pull-requests", self.add_comment),
            (r"PATCH issues/comments/(\d+)", "pull-requests", self.edit_comment),
            (r"DELETE issues/(\d+)/labels/([^/]+)", "pull-requests", self.remove_label),
            (r"GET actions/runs/(\d+)", "actions", self.get_run),
            (r"POST actions/runs/(\d+)/cancel", "actions", self.cancel),
            (r"GET actions/artifacts", "actions", self.list_artifacts),
        ]
        for pattern, scope, serve in routes:
            if match := re.fullmatch(pattern, f"{method} {path}"):
                enough = ["read", "write"] if method == "GET" else ["write"]
                if json.loads(token).get(scope) not in enough:
                    raise Refusal(403, "Resource not accessible by integration")
                if len(fields.get("body", "")) > 65_536:
                    raise Refusal(422, "Body is too long")
                return serve(fields, *map(unquote, match.groups()))
        raise Refusal(501, f"The mock lacks {method} {path}")

    @staticmethod
    def page(items: list[Any], fields: Any) -> list[Any]:
        size = min(int(fields.get("per_page", 30)), 100)
        return items[(int(fields.get("page", 1)) - 1) * size :][:size]

    def get_role(self, _: Any, login: str) -> Any:
        if login not in ROLES:
            raise Refusal(404, f"{login} is not a user")
        return ROLES[login]

    def list_statuses(self, fields: Any, commit: str) -> Any:
        return self.page([it for it in self.statuses[::-1] if it["commit"] == commit], fields)

    def add_status(self, fields: Any, commit: str) -> None:
        if len(fields["description"]) > 140 or max(map(ord, fields["description"])) > 0xFFFF:
            raise Refusal(422, "Validation Failed")
        self.statuses.append({"commit": commit, "creator": BOT, **fields})

    def list_pulls(self, fields: Any) -> Any:
        wanted = (fields["state"], fields["head"])
        pulls = self.pulls.values()
        return [it for it in pulls if (it["state"], f"team:{it['head']['ref']}") == wanted]

    def add_pull(self, fields: Any, repository: str = REPOSITORY) -> Any:
        def end(branch: str, owner: str) -> Any:
            commit = git(self.origin, "rev-parse", branch)
            return {"ref": branch, "sha": commit, "repo": {"full_name": owner}}

        number = len(self.pulls) + 1
        ends = {"head": end(fields["head"], repository), "base": end(fields["base"], REPOSITORY)}
        self.pulls[number] = {**fields, **ends, "number": number, "state": "open", "labels": []}
        return self.pulls[number]

    def list_comments(self, fields: Any, number: str) -> Any:
        return self.page([it for it in self.comments if it["issue"] == int(number)], fields)

    def add_comment(self, fields: Any, number: int | str) -> None:
        self.comments.append(
            {"id": len(self.comments), "issue": int(number), "user": BOT, **fields}
        )

    def edit_comment(self, fields: Any, comment: str) -> None:
        self.comments[int(comment)].update(fields)

    def remove_label(self, _: Any, number: str, name: str) -> None:
        labels = self.pulls[int(number)]["labels"]
        if {"name": name} not in labels:
            raise Refusal(404, "Label does not exist")
        labels.remove({"name": name})

    def get_run(self, _: Any, number: str) -> Any:
        if int(number) not in self.runs:
            raise Refusal(404, "Not Found")
        run = self.runs[int(number)]
        names = ("event", "path", "status", "conclusion", "head_branch")
        return {name: getattr(run, name) for name in names}

    def cancel(self, _: Any, number: str) -> None:
        run = self.runs[int(number)]
        if run.status == "completed":
            raise Refusal(409, "Cannot cancel a workflow run that is completed.")
        run.cancelled = True

    def list_artifacts(self, fields: Any) -> Any:
        found = [
            {"expired": False, "workflow_run": {"id": number}}
            for number, run in self.runs.items()
            if fields["name"] in run.artifacts
        ]
        return {"artifacts": self.page(found, fields)}
