"""What must hold of the YAML itself, and of the manual's workflow."""

import json
import os
import re
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import yaml
from project import BROKEN, CPU, SUITES, WORKFLOWS
from runner import ROOT, Run, inputs_of, load, own_file

FILES = [*WORKFLOWS.glob("*.yml"), *(ROOT / "action").rglob("action.yml")]


def steps_of(file):
    spec = load(file)
    jobs = spec["jobs"].values() if "jobs" in spec else [spec["runs"]]
    return [step for job in jobs for step in job.get("steps", [])]


def test_no_expression_stands_in_a_script():
    scripts = [step["run"] for file in FILES for step in steps_of(file) if "run" in step]
    assert scripts
    assert [script for script in scripts if "${{" in script] == []


def test_only_the_update_keeps_credentials_in_a_checkout():
    keeping = [
        file.parent.name
        for file in FILES
        for step in steps_of(file)
        if step.get("uses", "").startswith("actions/checkout@")
        and step["with"].get("persist-credentials", True)
    ]
    assert keeping == ["update"]


def test_the_change_meets_no_token_or_secret():
    jobs = load(WORKFLOWS / "gate.yml")["jobs"]
    assert jobs["stage"]["permissions"] == {"contents": "read"}
    assert not re.search(r"secrets\b|\.token", json.dumps(jobs["stage"]))
    (judge,) = (step for step in jobs["gate"]["steps"] if step.get("id") == "judge")
    assert ".token" not in json.dumps([judge, jobs["gate"].get("env")])
    for file in ("gate.yml", "pull-request.yml"):
        assert not re.search(r"^\s*concurrency:", (WORKFLOWS / file).read_text(), re.MULTILINE)


def test_our_actions_exist_and_take_their_inputs():
    uses = [it for file in FILES for it in steps_of(file) if it.get("uses", "").startswith("$/")]
    assert uses
    for step in uses:
        inputs_of(load(own_file(step["uses"])).get("inputs", {}), step.get("with", {}))


def lint(workflow):
    done = subprocess.run(
        ["actionlint", "-ignore", r'action "\$/', "-"],
        input=workflow,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout


def test_the_actions_steps_are_clean_under_actionlint():
    """actionlint reads only workflows, so each action is wrapped in one."""
    actions = [load(file) for file in FILES if file.name == "action.yml"]
    assert actions
    for action in actions:
        inputs = {name: {"type": "string"} for name in action.get("inputs", {})}
        job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
        workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
        assert lint(yaml.safe_dump(workflow)) == (0, "")
        assert all("shell" in step for step in job["steps"] if "run" in step)


def test_the_manual_s_workflow_gates_a_pull_request(project):
    guide = (ROOT / "docs/harness/guides/gate-pull-requests.md").read_text()
    text = textwrap.dedent(re.search(r"```yaml\n(.*?) *```", guide, re.DOTALL)[1])
    assert lint(text) == (0, "")
    project.workflow = project.root / "harness.yml"
    project.workflow.write_text(text + "    with: {config: other.toml}\n")
    project.commit("main", {"other.toml": SUITES + CPU})
    pull = project.pull(BROKEN)
    assert (list(pull.open().finish().results), pull.check) == (["plan", "cpu", "gate"], "success")

    project.workflow = project.root / "unsafe.yml"
    project.workflow.write_text(text.replace("pull_request_target", "pull_request"))
    event = {"action": "opened", "pull_request": pull.data}
    run = Run(project, project.workflow, "pull_request", event).finish()
    assert run.results == {"plan": "failure"}
    assert "takes pull_request_target" in run.jobs["plan"].log


def test_this_repository_s_stages_ask_for_its_runners():
    arguments = ["plan", "--when", "post-merge", "--format", "json"]
    plan = json.loads(subprocess.check_output([os.environ["HARNESS"], *arguments], cwd=ROOT))
    assert {tuple(job["runs_on"]) for job in plan["matrix"]["include"]} == {
        ("ubuntu-latest",),
        ("self-hosted", "H100"),
    }


def test_a_cancelled_stage_job_stops_its_tests(project, tmp_path):
    hang = 'echo $$ >"$MOCK_ROOT/pid.new"; mv "$MOCK_ROOT/pid.new" "$MOCK_ROOT/pid"; exec sleep 60'
    project.commit("main", {"host.sh": hang})
    directories = dict.fromkeys(["MOCK_ROOT", "RUNNER_TEMP", "GITHUB_WORKSPACE"], str(tmp_path))
    # Tests that a shell started in the background would hand down an ignored SIGINT.
    command = ["env", "--default-signal=INT", ROOT / "action/stage", "run", "cpu", "1/1"]
    job = subprocess.Popen(command, cwd=project.clone, env=with_harness(project) | directories)
    while not (tmp_path / "pid").exists():
        assert job.poll() is None
        time.sleep(0.01)
    job.send_signal(signal.SIGINT)
    assert job.wait(timeout=30) == 1
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def with_harness(project):
    return {"PATH": f"{project.installed}:{os.environ['PATH']}"}
