"""A mock of what GitHub keeps for one repository, and of its API."""

import io
import json
import os
import re
import socketserver
import subprocess
import threading
import time
from collections.abc import Callable
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote
from zipfile import ZipFile

REPOSITORY = "team/lib"
BOT = {"login": "github-actions[bot]"}
ROLES = {
    "ada": {"permission": "write", "role_name": "release-engineer"},
    "tom": {"permission": "read", "role_name": "triage"},
    "eve": {"permission": "read", "role_name": "read"},
}
GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ALLOW_PROTOCOL": "file",
}


def git(directory: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    environment = {"PATH": os.environ["PATH"], **GIT_ENVIRONMENT}
    command = ["git", "-C", str(directory), *identity, *arguments]
    return subprocess.check_output(command, env=environment, text=True).strip()


class HttpError(Exception):
    """An answer other than 200. Without a status, the connection is closed."""

    def __init__(self, status: int | None, message: str = "", headers: Any = None) -> None:
        self.status, self.message, self.headers = status, message, headers or {}


class MockGitHub:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.origin = root / "origin"
        self.pulls: dict[int, Any] = {}
        self.statuses: list[Any] = []
        self.comments: list[Any] = []
        self.runs: dict[int, Any] = {}
        # By key and by path as it is written, which GitHub hashes into an entry's version.
        self.caches: dict[tuple[str, str], Path] = {}
        # Jobs take the harness from here, which saves time. With None, each runs the installer.
        self.installed: Path | None = root / "bin"
        (root / "bin").mkdir()
        (root / "bin/harness").symlink_to(os.environ["HARNESS"])
        # Called before each request, to simulate a concurrent event or to raise an HttpError.
        self.before: Callable[[str, str], None] = lambda method, path: None
        # Called after each request has taken effect, and may still raise an HttpError.
        self.after: Callable[[str, str], None] = lambda method, path: None
        self.before_save: Callable[[Any], None] = lambda job: None
        self.pushes: list[Any] = []
        self.repositories = {name: {"full_name": name} for name in (REPOSITORY, "eve/lib")}
        self.artifacts: list[Any] = []
        # Far from the runner's clock, but not so far that a new artifact looks old.
        self.clock = int(time.time()) - 7200
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                try:
                    status, headers = 200, {}
                    answer = mock.answer(token, self.command, self.path, body)
                except HttpError as error:
                    status, headers = error.status, error.headers
                    answer = {"message": error.message}
                if status is None:
                    return
                data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
                self.send_response_only(status)
                date = formatdate(mock.now, usegmt=True)
                for name, value in {"Date": date, "Content-Length": len(data), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PATCH = do_DELETE = serve

        self.server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_address[1]}"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()

    @property
    def waits(self) -> list[float]:
        """How long the jobs have asked to sleep, by `site/sitecustomize.py`."""
        file = self.root / "waits"
        return [float(line) for line in file.read_text().split()] if file.exists() else []

    @property
    def now(self) -> int:
        return self.clock + int(sum(self.waits))

    def stamp(self) -> str:
        """A timestamp for a new event, a second after the previous one."""
        self.clock += 1
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.now))

    def answer(self, token: str, method: str, url: str, body: str) -> Any:
        """The token is the job's permissions, as JSON."""
        path, _, query = url.removeprefix(f"/repos/{REPOSITORY}/").partition("?")
        self.before(method, path)
        if path.startswith("/storage/"):
            if token:
                raise HttpError(401, "The storage has got GitHub's token")
            return self.zip_of(int(path.removeprefix("/storage/")))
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
            (r"GET actions/runs/(\d+)/artifacts", "actions", self.list_artifacts),
            (r"GET actions/artifacts/(\d+)/zip", "actions", self.redirect_to_storage),
            (r"GET (?:/repos/eve/lib/)?activity", "contents", self.list_pushes),
            (r"GET git/ref/(.+)", "contents", self.get_ref),
        ]
        for pattern, scope, serve in routes:
            if match := re.fullmatch(pattern, f"{method} {path}"):
                enough = ["read", "write"] if method == "GET" else ["write"]
                if json.loads(token).get(scope) not in enough:
                    raise HttpError(403, "Resource not accessible by integration")
                if len(fields.get("body", "")) > 65_536:
                    raise HttpError(422, "Body is too long")
                answer = serve(fields, *map(unquote, match.groups()))
                self.after(method, path)
                return answer
        raise HttpError(400, f"The mock lacks {method} {path}")

    @staticmethod
    def page(items: list[Any], fields: Any) -> list[Any]:
        size = min(int(fields.get("per_page", 30)), 100)
        return items[(int(fields.get("page", 1)) - 1) * size :][:size]

    def get_role(self, _: Any, login: str) -> Any:
        if login not in ROLES:
            raise HttpError(404, f"{login} is not a user")
        return ROLES[login]

    def get_ref(self, _: Any, ref: str) -> Any:
        return {"object": {"sha": git(self.origin, "rev-parse", f"refs/{ref}")}}

    def list_pushes(self, fields: Any) -> Any:
        return self.page([it for it in self.pushes[::-1] if it["ref"] == fields["ref"]], fields)

    def list_statuses(self, fields: Any, commit: str) -> Any:
        return self.page([it for it in self.statuses[::-1] if it["commit"] == commit], fields)

    def add_status(self, fields: Any, commit: str) -> None:
        if len(fields["description"]) > 140 or max(map(ord, fields["description"])) > 0xFFFF:
            raise HttpError(422, "Validation Failed")
        self.statuses.append({"commit": commit, "creator": BOT, **fields})

    def list_pulls(self, fields: Any) -> Any:
        wanted = (fields["state"], fields["head"])
        pulls = self.pulls.values()
        return [it for it in pulls if (it["state"], f"team:{it['head']['ref']}") == wanted]

    def add_pull(self, fields: Any, repository: str = REPOSITORY) -> Any:
        def end(branch: str, owner: str) -> Any:
            commit = git(self.origin, "rev-parse", branch)
            return {"ref": branch, "sha": commit, "repo": self.repositories[owner]}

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
            raise HttpError(404, "Label does not exist")
        labels.remove({"name": name})

    def get_run(self, _: Any, number: str) -> Any:
        if int(number) not in self.runs:
            raise HttpError(404, "Not Found")
        run = self.runs[int(number)]
        names = ("event", "path", "status", "conclusion", "head_branch")
        return {name: getattr(run, name) for name in names}

    def cancel(self, _: Any, number: str) -> None:
        run = self.runs[int(number)]
        if run.status == "completed":
            raise HttpError(409, "Cannot cancel a workflow run that is completed.")
        run.cancelled = True

    def add_artifact(self, run: Any, name: str, path: Path) -> None:
        run.artifacts[name] = path
        about = {"id": len(self.artifacts), "name": name, "created_at": self.stamp()}
        source = {"id": run.id, "head_branch": run.head_branch}
        self.artifacts.append(about | {"expired": False, "workflow_run": source, "at": str(path)})

    def list_artifacts(self, fields: Any, run: str | None = None) -> Any:
        found = [
            it
            for it in self.artifacts[::-1]
            if (it["workflow_run"]["id"] == int(run) if run else it["name"] == fields["name"])
            and str(self.runs[it["workflow_run"]["id"]].artifacts.get(it["name"])) == it["at"]
        ]
        return {"artifacts": self.page(found, fields)}

    def redirect_to_storage(self, _: Any, artifact: str) -> None:
        raise HttpError(302, "Found", {"Location": f"{self.url}/storage/{artifact}"})

    def zip_of(self, artifact: int) -> bytes:
        directory, packed = Path(self.artifacts[artifact]["at"]), io.BytesIO()
        with ZipFile(packed, "w") as archive:
            for file in directory.rglob("*"):
                archive.write(file, file.relative_to(directory))
        return packed.getvalue()
