"""Runs a workflow's own YAML. `run` steps and our actions are real, and GitHub's are imitated."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from expressions import expand, holds, text
from mock_github import GIT_ENVIRONMENT, REPOSITORY, MockGitHub, git

ROOT = Path(__file__).resolve().parents[3]
MAY_SAVE_CACHES = ("push", "schedule", "workflow_dispatch")


@cache
def load(path: Path) -> Any:
    """YAML reads the key `on` as True."""
    return yaml.safe_load(path.read_text())


def own_file(uses: str) -> Path | None:
    """What a `uses` names in this repository."""
    for prefix in ("$/", "./", "OWNER/REPO/"):
        if uses.startswith(prefix):
            path = ROOT / uses.removeprefix(prefix).partition("@")[0]
            return path if path.suffix else path / "action.yml"
    return None


def inputs_of(declared: Any, given: Any) -> Any:
    assert given.keys() <= declared.keys()
    return {name: about["default"] for name, about in declared.items()} | given


class Run:
    """Advances only when asked, a job at a time, so that a test can interleave runs."""

    def __init__(self, mock: MockGitHub, workflow: Path, event: str, payload: Any) -> None:
        triggers = load(workflow)[True]
        types = (triggers[event] or {}).get("types", []) if event != "schedule" else []
        assert not types or payload["action"] in types
        self.mock, self.workflow, self.event = mock, workflow, event
        self.payload = json.loads(json.dumps(payload)) | {"repository": {"default_branch": "main"}}
        self.id = 1000 + len(mock.runs)
        mock.runs[self.id] = self
        self.path, self.head_branch = f".github/workflows/{workflow.name}", "main"
        self.sha = payload.get("merge_group", {}).get("head_sha") or git(
            mock.origin, "rev-parse", "main"
        )
        self.artifacts: dict[str, Path] = {}
        self.jobs: dict[str, Job] = {}
        self.secrets: dict[str, str] = {}
        self.needs: dict[str, Any] = {}
        self.attempt = 0
        self.again()

    def again(self, keep: tuple[str, ...] = ()) -> "Run":
        """Starts an attempt, without the jobs in `keep`."""
        self.needs = {name: self.needs[name] for name in keep}
        self.attempt += 1
        self.status, self.cancelled = "in_progress", False
        self._rest = self._workflow(load(self.workflow), {"secrets": self.secrets})
        return self

    def until(self, job: str) -> "Run":
        """Stops after that job."""
        assert job in self._rest
        return self

    def finish(self) -> "Run":
        for _ in self._rest:
            pass
        self.status = "completed"
        return self

    @property
    def conclusion(self) -> str | None:
        if self.status != "completed":
            return None
        failed = "failure" in self.results.values()
        return "cancelled" if self.cancelled else "failure" if failed else "success"

    @property
    def results(self) -> dict[str, str]:
        return {name: job.result for name, job in self.jobs.items()}

    def _workflow(self, workflow: Any, contexts: Any, granted: Any = None) -> Iterator[str]:
        github = {"event_name": self.event, "event": self.payload}
        github |= {"run_id": self.id, "run_attempt": self.attempt}
        for name, spec in workflow["jobs"].items():
            needed = spec.get("needs", [])
            needs = {it: self.needs[it] for it in ([needed] if isinstance(needed, str) else needed)}
            here = contexts | {"github": github, "needs": needs}
            succeeded = all(need["result"] == "success" for need in needs.values())
            for scope, level in spec["permissions"].items():
                assert granted is None or granted[scope] in (level, "write")
            if name in self.needs:
                continue
            if not holds(spec.get("if"), here, succeeded, self.cancelled):
                self.needs[name] = {"result": "skipped"}
            elif "uses" in spec:
                called = load(own_file(spec["uses"]))
                inputs = inputs_of(called[True]["workflow_call"]["inputs"], spec.get("with", {}))
                passed = {"inputs": inputs, "secrets": expand(spec.get("secrets", {}), here)}
                yield from self._workflow(called, passed, spec["permissions"])
            else:
                yield from self._matrix(name, spec, here, expand(workflow.get("env", {}), here))

    def _matrix(self, name: str, spec: Any, contexts: Any, env: Any) -> Iterator[str]:
        strategy = expand(spec.get("strategy", {"matrix": {"include": [{}]}}), contexts)
        results, outputs = [], {}
        for matrix in strategy["matrix"]["include"]:
            here = contexts | {"matrix": matrix}
            label = expand(spec.get("name", name), here)
            fails_fast = strategy.get("fail-fast", True) and "failure" in results
            if fails_fast or (results and self.cancelled):
                results.append("cancelled")
                continue
            print(f"--- run {self.id}, job {label}")
            job = self.jobs[label] = Job(self, spec, here, env)
            outputs = job.steps(spec["steps"], job.contexts, spec.get("outputs", {}))
            results.append(job.result)
            yield label
        result = min(results, key=["failure", "cancelled", "success"].index)
        self.needs[name] = {"result": result, "outputs": outputs}


class Job:
    def __init__(self, run: Run, spec: Any, contexts: Any, env: Any) -> None:
        self.run, self.mock, self.result, self.log = run, run.mock, "success", ""
        self.runs_on = expand(spec["runs-on"], contexts)
        self.permissions = spec["permissions"]
        default_mode = "write" if run.event in MAY_SAVE_CACHES else "read"
        self.cache_mode = spec.get("cache-mode", default_mode)
        self.environments: list[Any] = []
        self.checkouts: list[str] = []
        self.home = Path(tempfile.mkdtemp(dir=self.mock.root, prefix="job "))
        # As on runners that are installed in different directories.
        self.workspace, self.temp = self.home / "work", self.home / "temp"
        self.workspace.mkdir()
        self.temp.mkdir()
        (self.home / "event.json").write_text(json.dumps(run.payload))
        github = contexts["github"] | {"token": json.dumps(self.permissions)}
        self.contexts = contexts | {"github": github, "runner": {"temp": str(self.temp)}}
        self.env = {
            **env,
            **GIT_ENVIRONMENT,
            "PATH": f"{Path(__file__).parent / 'bin'}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "HARNESS": os.environ["HARNESS"],
            "PYTHONPATH": str(Path(__file__).parent / "site"),
            "MOCK_BUILDS": str(self.mock.root / "builds"),
            "MOCK_ROOT": str(self.mock.root),
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_WORKSPACE": str(self.workspace),
            "GITHUB_EVENT_NAME": run.event,
            "GITHUB_EVENT_PATH": str(self.home / "event.json"),
            "GITHUB_API_URL": self.mock.url,
            "GITHUB_REF_NAME": run.head_branch,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ID": run.id,
            "GITHUB_SERVER_URL": "https://github.example",
            "GITHUB_STEP_SUMMARY": str(self.home / "summary.md"),
            "GITHUB_WORKFLOW_REF": f"{REPOSITORY}/{run.path}@refs/heads/main",
        }

    @property
    def summary(self) -> str:
        return (self.home / "summary.md").read_text()

    def steps(self, steps: list[Any], contexts: Any, outputs: Any, action: str = "") -> Any:
        done: dict[str, Any] = {}
        contexts = contexts | {"steps": done}
        for step in steps:
            if not holds(step.get("if"), contexts, self.result == "success", self.run.cancelled):
                continue
            given = expand(step.get("with", {}), contexts)
            if "run" in step:
                made = self.shell(expand(step | {"if": None}, contexts), action)
            elif step["uses"] == "$/action" and self.mock.installed:
                self.env["PATH"] = f"{self.mock.installed}:{self.env['PATH']}"
                self.env["HARNESS_ACTION"], made = str(ROOT / "action"), None
            elif file := own_file(step["uses"]):
                spec = load(file)
                inner = self.contexts | {"inputs": inputs_of(spec.get("inputs", {}), given)}
                values = {name: it["value"] for name, it in spec.get("outputs", {}).items()}
                made = self.steps(spec["runs"]["steps"], inner, values, str(file.parent))
            else:
                name = step["uses"].partition("@")[0].rpartition("/")[2].replace("-", "_")
                made = getattr(self, name)(given)
            done[step.get("id", "")] = {"outputs": made or {}}
        return {name: text(value) for name, value in expand(outputs, contexts).items()}

    def shell(self, step: Any, action: str) -> Any:
        files = {f"GITHUB_{name}": self.home / name for name in ("OUTPUT", "ENV", "PATH")}
        for file in files.values():
            file.write_text("")
        env = self.env | step.get("env", {}) | {"GITHUB_ACTION_PATH": action}
        self.environments.append(env)
        done = subprocess.run(
            ["bash", "-e", "-c", step["run"]],
            cwd=self.workspace / step.get("working-directory", ""),
            env={name: text(value) for name, value in env.items()} | files,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        print(done.stdout, end="")
        self.log += done.stdout
        if done.returncode:
            self.result = "failure"
        outputs, variables, directories = (file.read_text().splitlines() for file in files.values())
        self.env |= dict(line.split("=", 1) for line in variables)
        self.env["PATH"] = ":".join([*directories, self.env["PATH"]])
        return dict(line.split("=", 1) for line in outputs)

    def checkout(self, given: Any) -> None:
        commit = git(self.mock.origin, "rev-parse", given["ref"] or self.run.sha)
        head = self.run.payload.get("pull_request", {}).get("head", {})
        if given["ref"] == head.get("sha") and head["repo"]["full_name"] != REPOSITORY:
            assert given["allow-unsafe-pr-checkout"]
        self.checkouts.append(commit)
        directory = self.workspace / given["path"]
        if not directory.exists():
            git(self.workspace, "init", "--quiet", "--template=", given["path"])
            with open(directory / ".git/config", "a") as config:
                config.write(f'[remote "origin"]\nurl = {self.mock.origin}\n')
        extent = ["--depth=1"]
        if given.get("fetch-depth") == 0:
            extent = ["refs/heads/*:refs/remotes/origin/*"]
            extent += ["--unshallow"] if (directory / ".git/shallow").exists() else []
        options = ["--quiet", "--no-auto-gc", "--no-recurse-submodules"]
        git(directory, "fetch", *options, "origin", commit, *extent)
        git(directory, "checkout", "--quiet", commit)
        if given.get("submodules", "false") != "false":
            git(directory, "submodule", "--quiet", "update", "--init", "--depth=1")

    def _store(self, path: str) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self.mock.root, prefix="stored"))
        return shutil.copytree(self.workspace / path, copy, dirs_exist_ok=True)

    def restore(self, given: Any) -> Any:
        prefixes = [given["key"], *given.get("restore-keys", "").split()]
        saved = [key for key, path in reversed(self.mock.caches) if path == given["path"]]
        keys = [key for prefix in prefixes for key in saved if key.startswith(prefix)]
        if keys:
            entry = self.mock.caches[keys[0], given["path"]]
            shutil.copytree(entry, self.workspace / given["path"])
        return {"cache-hit": text(keys[0] == given["key"]) if keys else ""}

    def save(self, given: Any) -> None:
        """GitHub passes over a save that the mode forbids, and keeps the entry that it has."""
        self.mock.before_save(self)
        if self.cache_mode == "write":
            self.mock.caches.setdefault((given["key"], given["path"]), self._store(given["path"]))

    def upload_artifact(self, given: Any) -> None:
        if (self.workspace / given["path"]).exists():
            assert given["overwrite"] or given["name"] not in self.run.artifacts
            self.mock.add_artifact(self.run, given["name"], self._store(given["path"]))
