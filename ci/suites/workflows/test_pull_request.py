"""The gate's workflow, from a pull request's events to its check."""

from mock_github import HttpError, git
from project import BROKEN, CPU, DGX, SUITES, Pull, known

GREEN = dict.fromkeys(["plan", "cpu", "dgx", "gate"], "success")
ONLY_PLANNED = {"plan": "success"}


def test_a_fork_goes_from_waiting_to_red_to_a_reused_run(project):
    main = git(project.origin, "rev-parse", "main")
    pull = project.pull(BROKEN, fork=True)
    run = pull.open().finish()
    assert (run.results, run.jobs["plan"].checkouts) == (ONLY_PLANNED, [main])
    assert pull.check == "pending"
    assert "ci-approved" in pull.last_comment

    assert pull.label(by="tom").finish().results == ONLY_PLANNED
    assert "only people with write access" in pull.last_comment
    assert pull.say("/bot run").finish().results == ONLY_PLANNED

    run = pull.label().finish()
    assert run.results == GREEN | {"dgx": "failure", "gate": "failure"}
    assert run.jobs["dgx"].runs_on == ["self-hosted", "dgx"]
    assert run.jobs["dgx"].checkouts == [pull.head]
    assert "GH_TOKEN" not in (project.root / "environment").read_text()
    assert pull.check == "failure"
    assert "the split is wrong" in pull.last_comment
    assert "the split is wrong" in run.jobs["gate"].summary

    # The approval was for the commit before.
    assert pull.push(known("test_split") | {"a.md": "Prose."}).finish().results == ONLY_PLANNED
    assert (pull.check, pull.data["labels"]) == ("pending", [])
    assert pull.say("/bot reuse-pipeline").finish().results == ONLY_PLANNED
    assert pull.check == "pending"

    needless = pull.label().until("plan")
    run = pull.say("/bot reuse-pipeline").finish()
    assert (list(run.results), pull.check) == (["plan", "gate"], "success")
    assert needless.cancelled is True
    assert "test_split (split): new" in pull.last_comment


def test_a_reuse_takes_the_latest_full_run_of_the_same_content(project):
    pull = project.pull(BROKEN)
    pull.say("/bot reuse-pipeline").finish()
    assert pull.check is None
    assert pull.last_comment.endswith("\nNo full run has ended, so there is none to reuse.")

    red = pull.open().finish()
    pull.say("/bot run --stage-list cpu").finish()
    killed = pull.push(known("test_split")).until("cpu")
    pull.say("/bot kill").finish()
    killed.finish()
    pull.say("/bot reuse-pipeline").finish()
    assert pull.check == "success"
    assert f"earlier, of {red.jobs['dgx'].checkouts[0][:12]}" in pull.last_comment

    # This push's run starts late, and leaves the check to the reuse.
    late = pull.push({"lib.c": "new code"})
    pull.say("/bot reuse-pipeline").finish()
    assert "tested files that differ" in pull.last_comment
    assert (late.finish().results, pull.check) == (ONLY_PLANNED, "error")


def test_a_reuse_does_not_go_past_a_red_run_to_a_green_one(project):
    pull = project.pull({"host.sh": '[ ! -e "$MOCK_ROOT/unlucky" ] || exit 1'})
    pull.open().finish()
    assert pull.check == "success"
    (project.root / "unlucky").touch()
    red = pull.say("/bot run").finish()
    pull.say("/bot reuse-pipeline").finish()
    assert red.conclusion == "failure"
    assert pull.check in ("failure", "error")


def test_only_this_workflow_s_own_run_is_reused(project):
    pull = project.pull()
    green = pull.open().finish()
    mark = pull.last_comment
    for field, value in [("event", "pull_request"), ("path", ".github/workflows/other.yml")]:
        true = getattr(green, field)
        setattr(green, field, value)
        assert pull.say("/bot reuse-pipeline").finish().results == ONLY_PLANNED
        assert "none to reuse" in pull.last_comment
        setattr(green, field, true)

    other = project.pull()
    other.say(mark, by="eve")
    assert other.say("/bot reuse-pipeline").finish().results == ONLY_PLANNED
    assert other.check is None


def test_an_approval_counts_only_from_a_workflow_and_on_any_page(project):
    pull = project.pull(fork=True)
    approval = {"context": "harness/approval", "state": "success", "description": "Fine"}
    project.add_status(approval | {"creator": {"login": "some-app[bot]"}}, pull.head)
    assert pull.say("/bot skip --comment docs").finish().results == ONLY_PLANNED

    pull.label().until("plan")
    for _ in range(100):
        project.add_status(approval | {"context": "other", "creator": None}, pull.head)
    assert pull.say("/bot run").until("cpu").results["cpu"] == "success"


def test_the_change_cannot_drop_a_stage(project):
    pull = project.pull(BROKEN | {"harness.toml": SUITES + CPU})
    assert pull.open().finish().results["dgx"] == "failure"
    assert pull.check == "error"
    assert "stage dgx: it has no run" in pull.last_comment


def test_a_failure_stops_other_jobs_and_an_empty_shard_does_not(project):
    project.commit("main", {"harness.toml": SUITES + CPU + "shards = 2\n" + DGX})
    pull = project.pull()
    assert list(pull.open().finish().results) == ["plan", "cpu+1", "cpu+2", "dgx", "gate"]
    assert pull.check == "success"

    assert "dgx" not in pull.push({"host.txt": "test_init broken\n"}).finish().results
    assert pull.check == "failure"
    assert pull.say("/bot run --disable-fail-fast").until("dgx").results["dgx"] == "success"


def test_a_partial_run_can_fail_the_check_but_not_pass_it(project):
    pull = project.pull(BROKEN)
    for flags in ("--stage-list cpu", "--skip-test"):
        run = pull.say(f"/bot run {flags}").finish()
        assert (set(run.results.values()), pull.check) == ({"success"}, None)
        assert "does not satisfy the check" in pull.last_comment
    assert not any(name.startswith("harness-run-") for name in run.artifacts)

    pull.say("/bot skip --comment It is harmless").finish()
    assert pull.check == "success"
    pull.say("/bot run --stage-list dgx").finish()
    assert pull.check == "failure"


def test_a_kill_stops_runs_and_leaves_no_green(project):
    pull, other = project.pull(), project.pull()
    pull.say("/bot skip --comment docs").finish()
    full, partial = (pull.say(it).until("plan") for it in ("/bot run", "/bot run --skip-test"))
    unrelated = other.open().until("plan")
    assert (pull.check, full.cancelled) == ("pending", False)

    pull.say("/bot kill").finish()
    assert (full.cancelled, partial.cancelled, unrelated.cancelled) == (True, True, False)
    assert (full.finish().results, pull.check) == (ONLY_PLANNED, "error")

    # Running its jobs again does not undo the kill.
    assert full.again(keep=("plan",)).finish().results == GREEN
    assert pull.check == "error"

    # Somebody presses Cancel, after every test has passed.
    unrelated.until("dgx").cancelled = True
    assert ("gate" in unrelated.finish().results, other.check) == (False, "pending")


def test_a_push_or_a_close_stops_the_run_before(project):
    pull = project.pull()
    first = pull.open().until("plan")
    second = pull.push({"lib.c": "new code"}).until("plan")
    assert (first.cancelled, second.cancelled) == (True, False)
    pull.close().finish()
    assert (second.cancelled, pull.check) == (True, "error")


def test_a_verdict_outlasts_older_runs_and_other_pull_requests(project):
    pull = project.pull(BROKEN)
    old = pull.say("/bot skip --comment docs").until("plan")
    pull.say("/bot run").finish()
    # The cancellation comes too late.
    old.cancelled = False
    assert (old.finish().results["gate"], pull.check) == ("success", "failure")
    assert [it["state"] for it in project.statuses] == ["pending", "pending", "failure"]

    twin = Pull(project, project.add_pull({"head": pull.head, "base": "main"}, "eve/lib"))
    twin.open().finish()
    twin.close().finish()
    pull.close().finish()
    assert pull.check == "failure"


def test_a_later_run_that_writes_in_the_same_moment_keeps_the_check(project):
    pull = project.pull()
    run = pull.say("/bot skip --comment docs").until("plan")
    later = [project.later_status(run)]

    def slip_in(method, path):
        if method == "POST" and path.startswith("statuses/") and later:
            project.add_status(later.pop(), pull.head)

    project.before = slip_in
    run.finish()
    assert [it["state"] for it in project.statuses] == ["pending", "error", "success", "error"]


def test_strangers_and_chatter_disturb_nothing(project):
    pull = project.pull()
    run = pull.open().until("plan")
    assert pull.say("Looks good").finish().results == {}
    assert pull.say("> /bot kill").finish().results == ONLY_PLANNED
    assert pull.label(by="tom", name="bug").finish().results == ONLY_PLANNED
    assert pull.last_comment == "> /bot kill"
    for who, command in [("eve", "kill"), ("tom", "skip --comment a"), ("some-app[bot]", "run")]:
        assert pull.say(f"/bot {command}", by=who).finish().results == ONLY_PLANNED
        assert "only people with write access" in pull.last_comment
    assert (run.cancelled, len(project.statuses)) == (False, 1)


def test_a_comment_s_text_is_only_text(project):
    pull = project.pull()
    proof = project.root / "ran"
    text = f"$(touch {proof}) `touch {proof}` '; touch {proof} # \"; ${{{{ github.token }}}} 🚀"
    pull.say(f"/bot run --stage-list '$(touch {proof})'").finish()
    assert "there is no stage" in pull.last_comment
    run = pull.say(f"/bot skip --comment {text}\naction=run\nEOF\n::error::no").finish()
    assert (list(run.results), pull.check) == (["plan", "gate"], "success")
    assert project.status(pull.head)["description"].startswith("Skipped by ada: $(touch ")
    assert "$(touch" in pull.last_comment
    assert not proof.exists()
    pull.say("/bot help").finish()
    assert "--add-multi-gpu-test" in pull.last_comment


def test_a_broken_gate_or_api_is_not_green(project):
    pull = project.pull({"known_failures.json": "{"})
    pull.say("/bot skip --comment docs").finish()
    assert pull.check == "error"
    assert "no verdict" in pull.last_comment

    def outage(method, path):
        if path.startswith("collaborators/"):
            raise HttpError(502, "Bad Gateway")

    project.before = outage
    assert pull.say("/bot run").finish().results == {"plan": "failure"}


def test_a_job_that_dies_cannot_pass_on_its_earlier_attempt(project):
    pull = project.pull()
    run = pull.open().finish()
    run.needs["stage"]["result"] = "failure"
    run.again(keep=("plan", "stage")).finish()
    assert pull.check == "error"


def test_the_gate_runs_nothing_of_a_change_that_poses_as_a_repository(project):
    """Git would take `ci/` for a bare repository, and obey its config."""
    proof = project.root / "ran"
    settings = f"repositoryformatversion = 0\nbare = false\nworktree = .\nfsmonitor = touch {proof}"
    files = {"ci/HEAD": "ref: refs/heads/a\n", "ci/objects/a": "", "ci/refs/a": ""}
    files |= {"ci/config": f"[core]\n{settings}\n", "ci/harness.toml": SUITES + CPU}
    git(project.clone, "rm", "--quiet", "harness.toml")
    project.commit("main", {"ci/harness.toml": SUITES + CPU}, parent=None)
    pull = project.pull(files | {"ci/refs/heads/a": "1" * 40 + "\n"})
    run = pull.say("/bot skip --comment docs").finish()
    assert "cannot use bare repository" in run.jobs["gate"].log
    assert (pull.check, proof.exists()) == ("error", False)
