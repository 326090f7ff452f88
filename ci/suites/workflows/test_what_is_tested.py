"""Which content a verdict is for, and what the check says of the change."""

import json

import pytest
from mock_github import HttpError, git
from project import BROKEN, CPU, DGX, SUITES, Pull, known

# On its own, this passes. So does a change that adds `new.c`.
CLASH = {"host.sh": "[ ! -e new.c ] || echo test_init clash >host.txt"}


@pytest.fixture(autouse=True)
def one_stage(project):
    project.commit("main", {"harness.toml": SUITES + CPU})


def text_of(pull):
    return pull.project.status(pull.head)["description"]


@pytest.mark.parametrize("command", ["skip --comment docs", "run", "reuse-pipeline"])
def test_a_command_does_not_reach_a_later_push(project, command):
    pull = project.pull()
    said = pull.say(f"/bot {command}")
    pull.push(BROKEN)
    assert (said.finish().results, pull.check) == ({"plan": "success"}, None)
    assert f"--commit {pull.head[:12]}" in pull.last_comment


def test_a_skip_holds_for_its_own_commit_alone(project):
    pull = project.pull()
    first, said = pull.head, pull.say("/bot skip --comment docs")
    project.commit("unrelated", {})
    assert (said.finish().conclusion, pull.check) == ("success", "success")

    pull.push(BROKEN)
    assert (said.again().finish().conclusion, pull.check) == ("success", None)
    pull.say(f"/bot skip --comment docs --commit {first[:7]}").finish()
    assert pull.check is None
    pull.say(f"/bot skip --comment docs --commit {pull.head[:7]}").finish()
    assert (pull.check, text_of(pull)) == ("success", "Skipped by ada: docs")


@pytest.mark.parametrize("activity", ["late", "hidden"])
def test_a_push_is_noticed_without_github_s_list_of_pushes(project, activity):
    def hide(method, path):
        if path == "activity" and activity == "hidden":
            raise HttpError(404)

    project.before = hide
    pull = project.pull()
    said = pull.say("/bot skip --comment docs")
    pull.push(BROKEN)
    project.pushes.pop()
    assert (said.finish().conclusion, pull.check) == ("success", None)


def test_a_kill_spares_the_run_of_a_later_push(project):
    pull = project.pull()
    first = pull.open().until("plan")
    kill = pull.say("/bot kill")
    second = pull.push({"new.c": ""})
    kill.finish()
    assert (first.cancelled, second.finish().conclusion, pull.check) == (True, "success", "success")


def test_a_change_is_tested_as_merged_with_today_s_target(project):
    project.commit("main", {"harness.toml": SUITES + CPU + "shards = 2\n"})
    pull = project.pull({"new.c": ""})
    base = project.commit("main", {"other.c": ""})
    run = pull.open().until("cpu+1")
    assert f"as merged with {base[:12]}" in pull.last_comment
    # All jobs of a run test one merge.
    project.commit("main", CLASH)
    assert (run.finish().conclusion, pull.check) == ("success", "success")
    pull.say("/bot run").finish()
    assert pull.check == "failure"
    assert "clash" in pull.last_comment


def test_a_merge_has_the_target_s_stages_entries_and_lines(project):
    lines = [f"line {number}\n" for number in range(9)]
    project.commit("main", {"lib.c": "".join(lines)})
    pull = project.pull({"lib.c": "".join(lines[1:])})
    moved = {"harness.toml": SUITES + CPU + DGX, "lib.c": "".join(lines[:-1])}
    project.commit("main", moved | BROKEN | known("test_split"))
    source = pull.open().finish().jobs["dgx"].workspace / "source"
    assert (source / "lib.c").read_text() == "".join(lines[1:-1])
    assert text_of(pull) == (
        "Passed; passed: 2, known failures: 1; tests not compared with the target's"
    )


def test_a_merge_has_the_target_s_submodules(project):
    workflow = project.workflow.read_text() + "    with: {submodules: recursive}\n"
    project.workflow = project.root / "harness.yml"
    project.workflow.write_text(workflow)
    part = project.root / "part"
    git(project.root, "init", "--quiet", "--template=", "part")

    def move_submodule(text):
        (part / "part.c").write_text(text)
        git(part, "add", "--all")
        git(part, "commit", "--quiet", "--message", text)
        git(project.clone, "checkout", "--quiet", git(project.origin, "rev-parse", "main"))
        link = f"160000,{git(part, 'rev-parse', 'HEAD')},part"
        git(project.clone, "update-index", "--add", "--cacheinfo", link)
        (project.clone / "part").mkdir(exist_ok=True)
        modules = f'[submodule "part"]\npath = part\nurl = file://{part}\n'
        project.commit("main", {".gitmodules": modules}, parent=None)

    move_submodule("old")
    pull = project.pull({"new.c": ""})
    move_submodule("new")
    source = pull.open().finish().jobs["cpu"].workspace / "source"
    assert ((source / "part/part.c").read_text(), pull.check) == ("new", "success")


def test_a_conflict_is_refused_before_any_stage(project):
    pull = project.pull({"@all `lib`.c": "ours"}, fork=True)
    project.commit("main", {"@all `lib`.c": "theirs"})
    assert (pull.label().finish().results, pull.check) == ({"plan": "success"}, "failure")
    assert text_of(pull).startswith("Conflicts with its target")
    assert "```" in pull.last_comment and "@all `lib`.c" in pull.last_comment

    # The approval stands, for when the target gives way.
    project.commit("main", {"@all `lib`.c": "ours"})
    assert (pull.say("/bot run").finish().conclusion, pull.check) == ("success", "success")


def test_a_reuse_needs_the_same_merged_content(project):
    pull = project.pull({"new.c": ""})
    pull.open().finish()
    project.commit("main", {"a.md": "Prose."})
    pull.say("/bot reuse-pipeline").finish()
    assert text_of(pull).startswith("Passed on a reused run")
    project.commit("main", CLASH)
    pull.say("/bot reuse-pipeline").finish()
    assert pull.check == "error"
    assert "tested files that differ" in pull.last_comment


def test_another_target_is_tested_anew(project):
    pull = project.pull({"new.c": ""})
    pull.open().finish()
    assert pull.event("edited", changes={"title": {}}).finish().results == {}
    pull.data["base"]["ref"] = "release"
    # Git cannot fetch it.
    run = pull.event("edited", changes={"base": {}}).finish()
    assert (run.results, project.waits, pull.check) == ({"plan": "failure"}, [5, 15, 60], "pending")
    project.commit("release", CLASH)
    run.again().finish()
    assert pull.check == "failure"


def test_a_pass_for_one_target_does_not_pass_the_commit_for_another(project):
    project.commit("release", {})
    first = project.pull({"new.c": ""})
    second = Pull(project, project.add_pull({"head": first.head, "base": "release"}))
    project.commit("main", CLASH)
    slow = first.open().until("plan")
    second.open().finish()
    assert (second.check, "waits for pull request #1" in second.last_comment) == ("pending", True)
    slow.finish()
    assert "success" not in [status["state"] for status in project.statuses]
    assert first.check == "failure"

    first.say("/bot skip --comment main is at fault").finish()
    assert first.check == "success"
    first.say("/bot kill").finish()
    first.data["state"] = "closed"
    second.say("/bot reuse-pipeline").finish()
    assert second.check == "success"


def test_a_fork_that_waits_holds_a_pass_only_if_its_target_is_another(project):
    project.commit("release", {})
    fork = project.pull({"new.c": ""}, fork=True)
    fork.open().finish()
    own = Pull(project, project.add_pull({"head": fork.head, "base": "main"}))
    own.say("/bot skip --comment docs").finish()
    fork.event("reopened").finish()
    assert own.check == "success"
    fork.data["base"]["ref"] = "release"
    fork.event("edited", changes={"base": {}}).finish()
    assert fork.check == "pending"
    own.say("/bot skip --comment docs").finish()
    assert text_of(own).startswith("Passed, but waits for pull request #1")


def test_the_check_says_that_a_change_lists_its_failure_or_tests_less(project):
    project.commit("main", {"host.txt": "test_init\ntest_a\ntest_b\n"})
    project.nightly().finish()
    pull = project.pull({"host.txt": "test_init\ntest_a\ntest_renamed\n"})
    pull.open().finish()
    assert text_of(pull) == "Passed; passed: 3, known failures: 0"

    change = {"host.txt": "test_init broken\n", "harness.toml": SUITES + CPU + "# Edited.\n"}
    pull.push(change | known("test_init")).finish()
    assert text_of(pull) == "Incomplete: the runs are no proof"
    assert "after 1 of the 3 tests" in pull.last_comment

    pull.push({"host.txt": "test_init broken\ntest_a\n"}).finish()
    remark = "adds or widens 1 known failure, runs 1 test fewer, edits the config"
    assert text_of(pull) == f"Passed, but the change {remark}; passed: 1, known failures: 1"
    assert "host::test_b" in pull.last_comment
    pull.say(f"/bot skip --comment {'long ' * 40}").finish()
    assert text_of(pull).startswith("Skipped by ada (adds or widens 1 known failure, edits the")


def test_the_comment_tells_a_change_s_failures_from_those_of_its_target(project):
    project.commit("main", {"host.txt": "test_init\ntest_a it was broken\n"})
    project.nightly().finish()
    pull = project.pull({"host.txt": "test_init it breaks\ntest_a it was broken\n"})
    pull.open().finish()
    assert pull.check == "failure"
    new, old = "[new] failure: it breaks", "[base] failure: it was broken"
    assert pull.last_comment.index(new) < pull.last_comment.index(old)


def test_a_merge_queue_gets_the_check_on_its_own_commit(project):
    project.installed = None
    base = git(project.origin, "rev-parse", "main")
    run = project.pull({"lib.c": "new code"}).enqueue().finish()
    assert (list(run.results), run.jobs["plan"].checkouts) == (["plan", "cpu", "gate"], [base])
    assert project.status(run.sha)["state"] == "success"
    verdict = json.loads((run.artifacts["harness-report"] / "verdict.json").read_text())
    assert (verdict["gate"]["commit"], project.comments, project.caches) == (run.sha, [], {})


def test_a_skip_takes_a_stage_s_removal_through_the_merge_queue(project):
    project.commit("main", {"harness.toml": SUITES + CPU + DGX})
    pull = project.pull({"harness.toml": SUITES + CPU})
    pull.say("/bot skip --comment -dgx is gone (for good): sold").finish()
    run = pull.enqueue().finish()
    assert list(run.results) == ["plan", "gate"]
    status = project.status(run.sha)
    assert (status["state"], status["description"]) == ("success", text_of(pull))
    assert text_of(pull) == "Skipped by ada (edits the config): -dgx is gone (for good): sold"

    behind = project.pull({"new.c": ""}).enqueue(behind=run.sha).finish()
    assert (behind.conclusion, list(behind.results)) == ("success", ["plan", "cpu", "gate"])

    pull.say("/bot kill").finish()
    assert "cpu" in pull.enqueue().until("cpu").results


def test_a_skip_does_not_pass_the_changes_ahead_in_the_queue(project):
    skipped = project.pull({"a.md": "Prose."})
    skipped.say("/bot skip --comment docs").finish()
    broken = project.pull({"host.txt": "test_init broken\n"}).enqueue()
    assert project.status(skipped.enqueue(behind=broken.sha).finish().sha)["state"] == "failure"
    sound = project.pull({"new.c": ""}).enqueue().finish()
    assert list(skipped.enqueue(behind=sound.sha).finish().results) == ["plan", "gate"]
