//! CTest's properties, against CTest itself.

use serde_json::Value;

use crate::support::{Output, Project};

pub fn properties_project() -> Project {
    let project = Project::copy_of("ctest-properties");
    project.with_tools(
        "[[setup]]\nname = 'build'\nrun = [['cmake', '-E', 'rm', '-rf', 'build'], ['cmake', '-S', '.', '-B', 'build']]\n\
         [[suite]]\nname = 'c'\nkind = 'ctest'\nsetup = ['tools', 'build']\ndir = 'build'\n",
    );
    project
}

#[test]
fn properties_mean_what_they_mean_to_ctest() {
    let project = properties_project();
    let ours = project.run(&["--jobs", "6"]);
    let through_ctest = "command = ['ctest', '-j6', '--output-junit', '{report}']\nfailure_codes = [8]\nmay_leave_processes = true";
    project.write(
        "harness.toml",
        project.read("harness.toml").replace("kind = 'ctest'", "kind = 'command'") + through_ctest,
    );
    let theirs = project.run(&[]);
    assert_eq!(ours.statuses(), theirs.statuses());
    assert_eq!(ours.value()["counts"]["passed"], 29);
    let messages = |output: &Output| {
        let tests = output.value()["tests"].as_array().unwrap().clone();
        // Ours say more of a timeout, of a program that could not start, and of an exit code.
        let is_alike =
            |test: &&Value| test["kind"] != "timeout" && test["name"] != "lacks_a_folder";
        let mut messages: Vec<_> = tests
            .iter()
            .filter(is_alike)
            .map(|test| format!("{} {}", test["name"], test["message"].as_str().unwrap_or("")))
            .map(|line| line.split(" with exit code ").next().unwrap().to_owned())
            .collect();
        messages.sort();
        messages
    };
    assert_eq!(messages(&ours), messages(&theirs));
}

#[test]
fn a_chosen_test_brings_its_fixtures() {
    let project = properties_project();
    let expected = ["starts_server passed", "stops_server passed", "uses_server passed"];
    assert_eq!(project.run(&["-k", "label:quick", "--repeat", "2"]).statuses(), expected);
    project.write(
        "harness.toml",
        project.read("harness.toml") + "args = ['-L', 'quick', '--stop-on-failure']",
    );
    assert_eq!(project.run(&[]).statuses(), expected);
}

#[test]
fn a_timeout_sends_the_signal_that_the_test_names() {
    let project = Project::new();
    let test = (
        "t",
        "trap 'touch told; exit' USR1; while :; do sleep 0.1; done",
        "TIMEOUT 1 TIMEOUT_SIGNAL_NAME SIGUSR1",
    );
    project.with_ctest(&[test], "").run(&[]).is(1, "timed out after 1s");
    assert!(project.path("told").exists());
}

#[test]
fn resource_groups_are_left_to_ctest() {
    let project = Project::new();
    project.write(
        "spec.json",
        r#"{"version": {"major": 1, "minor": 0}, "local": [{"nics": [{"id": "7"}]}]}"#,
    );
    let test = ("t", "test $CTEST_RESOURCE_GROUP_0_NICS = id:7,slots:1", "RESOURCE_GROUPS nics:1");
    project.with_ctest(&[test], "args = ['--resource-spec-file', '{root}/spec.json']");
    project.run(&[]).is(0, "\"passed\":1");
}

#[test]
fn nothing_that_ctest_would_fail_passes() {
    let project = Project::new();
    project
        .with_ctest(&[("t", "sleep 30", "")], "args = ['--timeout', '1']")
        .run(&[])
        .is(1, "timed out after 1s");
    project.write("CTestCustom.cmake", "set(CTEST_CUSTOM_POST_TEST false)");
    project.with_ctest(&[("t", "true", "")], "").run(&[]).is(3, "exited with code 8");
}

#[test]
fn log_checks_see_what_ctest_passes_on_and_what_a_server_prints_later() {
    let project = Project::new();
    let tests = [
        ("warns", "echo WARN; echo ready", ""),
        ("quiet", "true ready", ""),
        ("fine", "echo ready", ""),
    ];
    project.with_ctest(&tests, "args = ['--stop-on-failure']\nlog = {forbid = ['^WARN'], require = ['ready'], max_lines = 2}");
    assert_eq!(
        project.run(&[]).statuses(),
        ["fine passed", "quiet unexpected failure", "warns unexpected failure"]
    );
    let server = "(until test -e used; do sleep 0.05; done; echo WARN; touch warned; sleep 600) &";
    let user = "touch used; until test -e warned; do sleep 0.05; done";
    project.with_ctest(
        &[("up", server, "FIXTURES_SETUP f"), ("use", user, "FIXTURES_REQUIRED f")],
        "log = {forbid = ['WARN']}",
    );
    assert_eq!(project.run(&[]).statuses(), ["up unexpected failure", "use passed"]);
}

#[test]
fn failing_fast_still_cleans_up_and_a_shard_keeps_a_fixtures_dependencies() {
    let project = Project::new();
    let tests = [
        ("makes", "touch made", ""),
        ("up", "rm made", "FIXTURES_SETUP f DEPENDS makes"),
        ("uses", "false", "FIXTURES_REQUIRED f"),
        ("other", "true", ""),
        ("down", "true", "FIXTURES_CLEANUP f"),
    ];
    let statuses = project.with_ctest(&tests, "jobs = 1").run(&["--fail-fast"]).statuses();
    assert_eq!(
        statuses,
        ["down passed", "makes passed", "other not_run", "up passed", "uses unexpected failure"]
    );
    assert_eq!(
        project.json(&["list", "--shard", "1/2"]).statuses(),
        ["down", "makes", "up", "uses"]
    );
}
