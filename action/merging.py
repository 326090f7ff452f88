"""Merges a pull request with its target for the plan job, which checks out none of its files.

GitHub's own test merge lags behind a push, and is not redone when the target moves.
"""

import base64
import os
import subprocess
from pathlib import Path
from typing import Any

import job

SHOWN_CONFLICTS = 20


def plan_flags(pull: Any) -> list[str]:
    """Flags for `harness plan`: the target's tip, and the merge commit or the conflicting files."""
    origin = job.git("remote", "get-url", "origin")
    login = base64.b64encode(f"x-access-token:{os.environ['GH_TOKEN']}".encode()).decode()
    environment = os.environ | {
        "GIT_DIR": str(job.TEMP / "merge.git"),
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"http.{os.environ['GITHUB_SERVER_URL']}/.extraheader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {login}",
    }

    def git(*arguments: str) -> str:
        return job.git(*arguments, environment=environment)

    git("init", "--quiet", "--bare", "--template=")
    git("remote", "add", "origin", origin)
    head, target = pull["head"]["sha"], f"+refs/heads/{pull['base']['ref']}:refs/target"
    # The merge fetches the few files that it needs.
    fetch = ["fetch", "--quiet", "--no-tags", "--no-auto-gc", "--filter=blob:none", "origin"]
    job.with_retries(lambda: git(*fetch, target, head))
    base = git("rev-parse", "refs/target")
    if git("rev-list", "--count", f"{head}..{base}") == "0":
        return ["--base", base]

    def merge_trees() -> tuple[str, list[str]]:
        """The merged tree, and the files that conflict."""
        try:
            return git("merge-tree", "--write-tree", "--name-only", "--no-messages", head, base), []
        except subprocess.CalledProcessError as error:
            if error.returncode != 1 or not error.output:
                raise
            tree, *names = error.output.splitlines()
            return tree, names or ["a directory that was renamed"]

    tree, conflicts = job.with_retries(merge_trees)
    if conflicts:
        return ["--base", base, *(f"--conflict={name}" for name in conflicts[:SHOWN_CONFLICTS])]
    arguments = [str(Path(__file__).with_name("merge")), "commit", tree, base, head]
    merge = subprocess.check_output(arguments, env=environment, text=True).strip()
    return ["--base", base, "--merge", merge]
