"""A small repository on the mock, and what people do to it."""

import json
from pathlib import Path
from typing import Any

from mock_github import REPOSITORY, MockGitHub, git
from runner import ROOT, Run

WORKFLOWS = ROOT / ".github/workflows"
# A test is a line of the suite's file: `name`, or `name message` for a failure.
SUITE = r"""
env | grep -v ^PWD= >"$MOCK_ROOT/environment"
[ ! -e "$1.sh" ] || . "./$1.sh"
awk -v suite="$1" '
  BEGIN { print "<testsuite>" }
  { printf "<testcase classname=\"%s\" name=\"%s\">", suite, $1 }
  NF > 1 { $1 = ""; printf "<failure message=\"%s\"/>", substr($0, 2); failed = 1 }
  { print "</testcase>" }
  END { print "</testsuite>"; exit failed }' "$1.txt" >"$HARNESS_REPORT"
"""
SUITES = """
[[suite]]
name = "host"
kind = "command"
command = ["sh", "suite.sh", "host"]
[[suite]]
name = "device"
kind = "command"
command = ["sh", "suite.sh", "device"]
[gate]
ignore = ["*.md"]
"""
CPU = '[[stage]]\nname = "cpu"\nsuites = ["host"]\n'
DGX = '[[stage]]\nname = "dgx"\nsuites = ["device"]\nruns_on = ["self-hosted", "dgx"]\n'
LATE = '[[stage]]\nname = "late"\nscope = "all"\nwhen = "post-merge"\n'
CONFIG = SUITES + CPU + DGX + LATE
BROKEN = {"device.txt": "test_reduce\ntest_split the split is wrong\n"}


def known(*tests: str) -> dict[str, str]:
    categories = {"split": "Splits go wrong."} if tests else {}
    text = json.dumps({"categories": categories, "tests": dict.fromkeys(tests, "split")}, indent=2)
    return {"known_failures.json": text + "\n"}


class Project(MockGitHub):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.workflow = WORKFLOWS / "pull-request.yml"
        self.clone = root / "clone"
        git(root, "init", "--quiet", "--template=", "--bare", "origin")
        git(self.origin, "config", "uploadpack.allowFilter", "true")
        git(root, "init", "--quiet", "--template=", "clone")
        tests = {"host.txt": "test_init\n", "device.txt": "test_reduce\ntest_split\n"}
        self.commit("main", {"harness.toml": CONFIG, "suite.sh": SUITE, **tests, **known()}, None)

    def commit(self, branch: str, files: dict[str, str], parent: str | None = "main") -> str:
        if parent:
            git(self.clone, "fetch", "--quiet", "--no-auto-gc", str(self.origin), parent)
            git(self.clone, "checkout", "--quiet", "FETCH_HEAD")
        for name, text in files.items():
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / name).write_text(text)
        git(self.clone, "add", "--all")
        git(self.clone, "commit", "--quiet", "--allow-empty", "--message", f"Change {branch}")
        git(self.clone, "push", "--quiet", str(self.origin), f"+HEAD:refs/heads/{branch}")
        commit, now = git(self.clone, "rev-parse", "HEAD"), self.stamp()
        self.pushes.append({"ref": f"refs/heads/{branch}", "after": commit, "timestamp": now})
        for repository in self.repositories.values():
            repository["pushed_at"] = now
        return commit

    def pull(self, files: dict[str, str] | None = None, fork: bool = False) -> "Pull":
        branch = f"change-{len(self.pulls)}"
        self.commit(branch, files or {})
        source = "eve/lib" if fork else REPOSITORY
        return Pull(self, self.add_pull({"head": branch, "base": "main"}, source))

    def nightly(self) -> Run:
        return Run(self, WORKFLOWS / "nightly.yml", "schedule", {})

    def later_status(self, run: Run) -> Any:
        """A status of the check from the run after this one."""
        url = f"https://github.example/{REPOSITORY}/actions/runs/{run.id + 1}"
        return {"context": "harness/gate", "state": "error", "description": "No", "target_url": url}

    def status(self, commit: str, context: str = "harness/gate") -> Any:
        """What GitHub shows: the last one written."""
        written = [it for it in self.statuses if (it["commit"], it["context"]) == (commit, context)]
        return written[-1] if written else {"state": None}


class Pull:
    """A pull request. Each action returns the workflow run that it triggers, not yet started."""

    def __init__(self, project: Project, data: Any) -> None:
        self.project, self.data = project, data

    @property
    def head(self) -> str:
        return str(self.data["head"]["sha"])

    @property
    def check(self) -> str | None:
        state: str | None = self.project.status(self.head)["state"]
        return state

    @property
    def last_comment(self) -> str:
        own = [it for it in self.project.comments if it["issue"] == self.data["number"]]
        return str(own[-1]["body"])

    def event(self, action: str, by: str = "eve", **more: Any) -> Run:
        payload = {"action": action, "pull_request": self.data, "sender": {"login": by}, **more}
        return Run(self.project, self.project.workflow, "pull_request_target", payload)

    def open(self) -> Run:
        return self.event("opened")

    def close(self) -> Run:
        self.data["state"] = "closed"
        return self.event("closed")

    def push(self, files: dict[str, str]) -> Run:
        self.data["head"]["sha"] = self.project.commit(self.data["head"]["ref"], files, self.head)
        return self.event("synchronize")

    def enqueue(self, behind: str | None = None) -> Run:
        """Puts it in the merge queue, after that commit of the queue or else first."""
        project, base = self.project, behind or git(self.project.origin, "rev-parse", "main")
        tree = git(project.origin, "merge-tree", "--write-tree", base, self.head)
        head = git(project.origin, "commit-tree", "-p", base, "-p", self.head, "-m", "Queue", tree)
        ref = f"refs/heads/gh-readonly-queue/main/pr-{self.data['number']}-{base}"
        git(project.origin, "update-ref", ref, head)
        group = {"head_sha": head, "head_ref": ref, "base_sha": base, "base_ref": "refs/heads/main"}
        payload = {"action": "checks_requested", "merge_group": group}
        return Run(project, project.workflow, "merge_group", payload)

    def label(self, by: str = "ada", name: str = "ci-approved") -> Run:
        assert {"name": name} not in self.data["labels"], "GitHub would send no event"
        self.data["labels"].append({"name": name})
        return self.event("labeled", by, label={"name": name})

    def say(self, body: str, by: str = "ada") -> Run:
        issue, user = {"number": self.data["number"], "pull_request": {}}, {"login": by}
        self.project.add_comment({"body": body, "user": user}, self.data["number"])
        comment = {"body": body, "created_at": self.project.stamp()}
        payload = {"action": "created", "issue": issue, "comment": comment, "sender": user}
        return Run(self.project, self.project.workflow, "issue_comment", payload)
