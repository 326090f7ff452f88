"""The nightly run, and what uses its results: the history, `replay` and `update`."""

import json
import os
import re
import subprocess

from mock_github import git
from project import BROKEN, CPU, DGX, LATE, SUITES, WORKFLOWS, known
from runner import Run


def replay(project, files):
    pull = project.pull(files, fork=True)
    event = {"action": "opened", "pull_request": pull.data}
    run = Run(project, WORKFLOWS / "replay.yml", "pull_request_target", event)
    return run.finish().jobs["replay"]


def update(project):
    job = Run(project, WORKFLOWS / "update.yml", "schedule", {}).finish().jobs["update"]
    assert job.result == "success"
    return job.log


def test_the_history_and_the_binary_reach_later_jobs(project):
    project.installed = None
    stages = CPU + "shards = 2\n" + DGX + LATE + "shards = 2\n"
    project.commit("main", {"harness.toml": SUITES + stages})
    assert set(project.nightly().finish().results.values()) == {"success"}
    merged = project.commit("main", {"host.txt": "test_init broken\n"})
    push = Run(project, WORKFLOWS / "nightly.yml", "push", {"after": merged}).finish()
    assert push.results["dgx"] == "success"
    assert project.status(merged, "harness/post-merge")["state"] == "failure"
    assert project.status(merged)["state"] is None

    job = project.pull().open().until("cpu+1").jobs["cpu+1"]
    arguments = ["history", "test_init", "--history", "history/history.sqlite"]
    history = subprocess.check_output(
        [os.environ["HARNESS"], *arguments], cwd=job.workspace, text=True
    )
    assert "passed" in history and "failed" in history
    assert (project.root / "builds").read_text().splitlines() == [str(WORKFLOWS.parents[1])]


def test_a_changed_list_is_tried_on_the_recorded_run(project):
    stored = '<testsuite><testcase classname="host" name="test_init"/></testsuite>'
    project.commit("main", BROKEN | known("test_split") | {"fixtures/h100/run.xml": stored})
    assert replay(project, {}).result == "success"
    nightly = project.nightly().finish()

    # A pull request's job can name an artifact as it likes.
    impostor = project.pull().open()
    project.add_artifact(impostor, "harness-post-merge", nightly.artifacts["harness-post-merge"])

    (project.root / "environment").unlink()
    job = replay(project, known())
    assert job.result == "failure"
    assert "test_split: known -> unexpected" in job.log
    assert replay(project, {"a.md": "Prose."}).result == "success"
    assert not (project.root / "environment").exists()


def test_an_update_is_proposed_once_there_is_proof(project):
    project.commit("main", known("test_split") | {"harness.toml": SUITES + CPU + DGX})
    assert "No post-merge run is recorded" in update(project)
    project.nightly().finish()
    assert "needs no edit" in update(project)
    assert not project.pulls

    # The second pass is proof only together with the history.
    project.nightly().finish()
    update(project)
    (pull,) = project.pulls.values()
    assert "Retire test_split" in pull["body"]
    proposed = git(project.origin, "show", "harness/update:known_failures.json")
    assert json.loads(proposed)["tests"] == {}
    assert "test_split" in git(project.origin, "show", "main:known_failures.json")

    assert "has these edits" in update(project)
    project.commit("main", known("test_split", "test_reduce", "test_other"))
    update(project)
    assert (len(project.pulls), "Retire test_reduce" in pull["body"]) == (1, True)

    amended = project.commit("harness/update", known("test_split"), parent="harness/update")
    assert "stays as it is" in update(project)
    assert git(project.origin, "rev-parse", "harness/update") == amended


def test_a_nightly_verdict_goes_to_the_webhook_and_no_test_sees_its_url(project, webhook):
    project.commit("main", BROKEN | {"harness.toml": SUITES + DGX})
    run = project.nightly()
    run.secrets["HARNESS_WEBHOOK"], posts = webhook
    run.finish()
    assert len(posts) == 1 and "the split is wrong" in posts[0]
    assert "/hidden" not in (project.root / "environment").read_text()
    # Nor could a test find it, or a token, in a process that an earlier step has left.
    stage = run.jobs["dgx"]
    assert stage.permissions == {"contents": "read"}
    assert not re.search("/hidden|TOKEN", repr(stage.environments))


def test_an_update_sees_every_stage_and_shard_of_the_run(project):
    stages = CPU + DGX + "shards = 2\n" + LATE + "shards = 2\n"
    renamed = {"device.txt": "test_reduce\ntest_split_group_v2 the split is wrong\n"}
    project.commit("main", renamed | known("test_split_group") | {"harness.toml": SUITES + stages})
    project.nightly().finish()
    update(project)
    assert "Rename test_split_group to test_split_group_v2" in project.pulls[1]["body"]


def outcomes(project):
    """Of `test_split`, in the history that the next job gets from the cache."""
    directory = [at for (_, path), at in project.caches.items() if path == "history"][-1]
    arguments = [
        "history",
        "test_split",
        "--history",
        directory / "history.sqlite",
        "--format",
        "json",
    ]
    shown = subprocess.check_output([os.environ["HARNESS"], *arguments], text=True)
    (test,) = json.loads(shown)["tests"]
    return [run["outcome"] for run in test["runs"]]


def with_one_stage(project, files):
    project.commit("main", files | {"harness.toml": SUITES + DGX})


def test_jobs_that_overlap_lose_no_run(project):
    with_one_stage(project, known("test_split"))
    project.nightly().finish()
    project.commit("main", BROKEN)
    red = project.nightly().until("dgx")
    project.commit("main", {"device.txt": "test_reduce\ntest_split\n"})
    green = project.nightly().until("dgx")

    # The red run ends while the green one is about to save what it has.
    def overtake(job):
        project.before_save = lambda job: None
        red.finish()

    project.before_save = overtake
    green.finish()
    assert (red.conclusion, outcomes(project)) == ("success", ["passed", "passed"])
    # Two passes in a row would retire the entry.
    assert "needs no edit" in update(project)
    project.nightly().finish()
    assert outcomes(project) == ["passed", "failed", "passed", "passed"]


def test_the_history_outlives_the_cache_and_the_runs_artifacts(project):
    with_one_stage(project, BROKEN)
    first = project.nightly().finish()
    # A pull request's job can name an artifact as it likes.
    project.add_artifact(
        project.pull().open(), "harness-history", first.artifacts["harness-run-dgx"]
    )
    project.commit("main", {"device.txt": "test_split\n"})
    assert "harness-history" not in project.nightly().finish().artifacts

    project.caches.clear()
    for artifact in project.artifacts:
        artifact["created_at"] = "2020-01-01T00:00:00Z"
        if artifact["workflow_run"]["id"] == first.id:
            artifact["expired"] = artifact["name"] != "harness-history"
    run = project.nightly().finish()
    assert "harness-history" in run.artifacts
    assert (run.jobs["gate"].workspace / "history/history.sqlite").exists()
    assert outcomes(project) == ["failed", "passed", "passed"]


def test_a_run_that_could_not_be_imported_is_tried_again(project):
    with_one_stage(project, BROKEN)
    run = project.nightly().until("gate")
    record = run.artifacts["harness-run-dgx"] / "record.jsonl"
    whole = record.read_bytes()
    record.write_text("No record.\n")
    assert "The history lacks" in run.finish().jobs["history"].log
    record.write_bytes(whole)
    project.nightly().finish()
    assert outcomes(project) == ["failed", "failed"]


def test_a_cached_history_that_notes_no_runs_is_carried_on(project):
    with_one_stage(project, BROKEN)
    project.nightly().finish().artifacts.clear()
    (directory,) = project.caches.values()
    (directory / "imported.json").unlink()
    project.nightly().finish()
    assert outcomes(project) == ["failed", "failed"]


def test_a_job_that_runs_tests_cannot_save_a_cache(project):
    """Yet a runner with another glibc gets a binary of its own cached."""
    project.installed = None
    with_one_stage(project, {})
    run = project.nightly().until("plan")
    project.caches.clear()
    install = run.until("install").jobs["install"]
    assert (install.runs_on, install.checkouts) == (["self-hosted", "dgx"], [])
    assert [path for _, path in project.caches] == [".harness-bin"]
    assert list(install.workspace.iterdir()) == []
    project.caches.clear()
    assert (run.until("dgx").results["dgx"], project.caches) == ("success", {})
