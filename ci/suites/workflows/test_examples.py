"""The examples for Slurm and GitLab, with stand-ins for both."""

import json
import os
import subprocess

import pytest
from mock_github import GIT_ENVIRONMENT, git
from project import BROKEN, CPU, DGX, SUITES, known
from runner import ROOT, load


def environment_of(project):
    path = f"{project.installed}:{ROOT / 'ci/suites/workflows/bin'}:{os.environ['PATH']}"
    return {"PATH": path, "MOCK_ROOT": str(project.root), **GIT_ENVIRONMENT}


def submit(project, out, options, **variables):
    arguments = [ROOT / "examples/slurm/submit", project.root / out, "2", *options.split()]
    return subprocess.call(arguments, cwd=project.clone, env=environment_of(project) | variables)


@pytest.mark.parametrize("broken", ["host", "device"])
def test_slurm_publishes_the_whole_run_once(project, webhook, broken):
    url, posts = webhook
    tests = {"host.txt": "test_a\n", "device.txt": "test_a\n"}
    project.commit("main", tests | {f"{broken}.txt": "test_a it is wrong\n"})
    summary = project.root / "summary.md"
    summary.touch()
    options = "--markdown v.md --junit=v.xml --jobs 1 --json v.json --html v.html --github"
    variables = {"HARNESS_WEBHOOK": url, "GITHUB_TOKEN": "hidden"}
    variables["GITHUB_STEP_SUMMARY"] = str(summary)
    assert submit(project, "out", f"{options} --webhook slack", **variables) == 1
    counts = json.loads((project.clone / "v.json").read_text())["counts"]
    assert (counts["passed"], counts["unexpected"]) == (1, 1)
    for name in ("v.md", "v.xml", "v.html"):
        assert "it is wrong" in (project.clone / name).read_text()
    assert len(posts) == 1 and "it is wrong" in posts[0]
    assert "FAILED" in summary.read_text() and "PASSED" not in summary.read_text()
    assert "hidden" not in (project.root / "environment").read_text()


def test_slurm_s_merge_judges_as_asked_and_leaves_no_earlier_verdict(project):
    listed = json.loads(known("test_split")["known_failures.json"])
    listed["tests"]["test_split"] = {"category": "split", "expires": "2020-06-01"}
    project.commit("main", BROKEN | {"known_failures.json": json.dumps(listed)})
    options = "--as-of 2020-01-01 --history own.sqlite --markdown v.md"
    assert submit(project, "first", options) == 0
    assert (project.clone / "own.sqlite").exists()
    assert submit(project, "second", options, MOCK_CANCELLED="1") != 0
    assert "INCOMPLETE" in (project.clone / "v.md").read_text()

    for wrong in ("--deny nothing", "--webhook slack", "--junit"):
        assert submit(project, "third", wrong) != 0
        assert not (project.root / "third/shards").exists()


class Pipeline:
    """Plays the jobs of a merge request's pipeline, each on a fresh checkout of its head."""

    def __init__(self, project, head):
        self.project, self.head, self.jobs = project, head, 0
        self.spec = load(ROOT / "examples/gitlab/gitlab-ci.yml")
        (project.root / "lib.git").symlink_to(project.origin)
        self.env = environment_of(project) | {
            "CI_REPOSITORY_URL": f"{project.root}/eve/fork.git",
            "CI_PROJECT_PATH": "eve/fork",
            "CI_MERGE_REQUEST_PROJECT_PATH": "lib",
            "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main",
            "CI_COMMIT_TIMESTAMP": "2026-06-01T12:00:00+02:00",
            **dict.fromkeys(["CI_JOB_TOKEN", "CI_REGISTRY_PASSWORD", "HARNESS_WEBHOOK"], "hidden"),
        }

    def job(self, name):
        own = self.spec[name]
        return (self.job(own["extends"]) if "extends" in own else {}) | own

    def play(self, name, shard=None):
        job, clone = self.job(name), self.project.clone
        self.jobs += 1
        git(clone, "checkout", "--quiet", "--force", self.head)
        env = self.env | job.get("variables", {}) | {"CI_JOB_ID": str(self.jobs)}
        env |= {"CI_NODE_INDEX": str(shard), "CI_NODE_TOTAL": "2"} if shard else {}
        script = "\n".join(job.get("before_script", []) + job["script"])
        code = subprocess.call(["sh", "-ec", script], cwd=clone, env=env)
        if dotenv := job["artifacts"].get("reports", {}).get("dotenv"):
            self.env |= dict(line.split("=") for line in (clone / dotenv).read_text().split())
        return 0 if code == job.get("allow_failure", {}).get("exit_codes") else code


def merge_request(project, change, target):
    config = SUITES + CPU + DGX.replace("dgx", "h100")
    project.commit("main", {"harness.toml": config, ".gitignore": "runs\ntarget.*\n.harness\n"})
    head = project.commit("change", change)
    project.commit("main", target)
    pipeline = Pipeline(project, head)
    assert pipeline.play("target") == 0
    return pipeline


def test_gitlab_passes_only_with_every_job(project):
    pipeline = merge_request(project, {"a.c": "1"}, {"b.c": "2"})
    assert pipeline.play("gate") == 3
    assert pipeline.play("cpu") == 0
    assert "hidden" not in (project.root / "environment").read_text()
    assert pipeline.play("h100", 1) == 0
    assert pipeline.play("gate") == 3
    project.commit("main", {"b.c": "3"})
    assert pipeline.play("h100", 2) == 0
    assert pipeline.play("gate") == 0


def test_gitlab_tests_the_merge(project):
    check = {"host.sh": "[ ! -e a.c ] || echo test_init broken >host.txt"}
    assert merge_request(project, {"a.c": "1"}, check).play("cpu") == 1


def test_gitlab_fails_on_a_conflict(project, capfd):
    assert merge_request(project, {"a.c": "1"}, {"a.c": "2"}).play("cpu") == 1
    assert "Merge conflict in a.c" in capfd.readouterr().out
