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
        // Ours say more of a timeout, and of a program that could not start.
        let is_alike =
            |test: &&Value| test["kind"] != "timeout" && test["name"] != "lacks_a_folder";
        let mut messages: Vec<_> = tests
            .iter()
            .filter(is_alike)
            .map(|test| format!("{} {}", test["name"], test["message"]))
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
