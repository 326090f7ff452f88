use serde_json::json;

use super::{run_with, write_program};
use crate::support::{Output, Project, failed, passed, shell_suite};

fn run(project: &Project, script: &str, settings: &str) -> Output {
    let suite =
        "[[suite]]\nname = 's'\nkind = 'command'\nsetup = ['tools']\nfailure_codes = [1, 8]";
    let command = json!(["sh", "-c", script]);
    project.with_tools(&format!("{suite}\ncommand = {command}\n{settings}")).run(&["--no-history"])
}

#[test]
fn a_pytest_that_stops_at_a_listed_failure_is_no_proof() {
    let project = Project::new();
    project.write("test_it.py", "def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): pass");
    project.list(json!({"test_b": "c"}));
    let pytest = |rest: &str| run(&project, &format!("pytest --junitxml={{report}} {rest}"), "");
    for rest in ["-x", "-qq --maxfail=1", "--stepwise", "-x > log"] {
        pytest(rest).is(3, "may have stopped at a failure");
    }
    // The output of a build is no count of tests.
    run(&project, "echo '[100%] Built'; pytest -x --junitxml={report}", "minimum = 2")
        .is(3, "stopping");
    for rest in ["", "-q --maxfail=2", "-x -k 'not test_c'", "-k 'not test_c' > log"] {
        pytest(rest).is(0, "\"known\":1");
    }
    project.write("pytest.ini", "[pytest]\naddopts = -x");
    pytest("").is(3, "stopping after 1 failure");
    pytest("> log").is(3, "pytest.ini has");
}

#[test]
fn a_ctest_that_stops_at_a_listed_failure_is_no_proof() {
    let project = Project::new();
    project.with_ctest(&[("a", "true", ""), ("b", "false", ""), ("c", "true", "")], "");
    project.list(json!({"b": "c"}));
    let ctest = |rest: &str| run(&project, &format!("ctest --output-junit {{report}} {rest}"), "");
    ctest("--stop-on-failure").is(3, "2 of 3 tests");
    ctest("--stop-on-failure -Q").is(3, "--stop-on-failure");
    ctest("--stop-on-failure -E c").is(0, "\"known\":1");
    ctest("").is(0, "\"known\":1");
}

#[test]
fn fail_fast_is_found_in_a_script_unless_a_list_shows_the_end() {
    let project = Project::new();
    let report = crate::support::report(&(passed("a", "t") + &failed("a", "u", "no")));
    project.write("made.xml", report).list(json!({"u": "c"}));
    let script = |line: &str| format!("#!/bin/sh\n{line}\ncp made.xml $HARNESS_REPORT; exit 1");
    write_program(&project, "test.sh", &script(": runner --fail-fast"));
    run(&project, "./test.sh", "").is(3, "test.sh has");
    run(&project, "./test.sh", r"list = ['printf', 'a\tt\na\tu\n']").is(0, "\"known\":1");
    write_program(&project, "test.sh", &script("# runner --fail-fast"));
    run(&project, "./test.sh", "").is(0, "the report ends with a failure");
}

#[test]
fn the_run_folder_gets_a_masked_copy_of_the_report() {
    let (project, secret) = (Project::new(), "Zq8Lm3Xw9Rt2Kd7Pv");
    let suite = shell_suite(
        "s",
        &failed("a", "t", "denied $API_TOKEN"),
        "echo $HARNESS_REPORT > place; exit 1",
    );
    project.write("harness.toml", suite);
    run_with(&project, &[("API_TOKEN", secret)]).is(1, "denied");
    let (raw, copy) = (project.read("place"), project.read("out/logs/s/report.xml"));
    let raw = std::path::Path::new(raw.trim());
    assert!(!raw.starts_with(project.path("out")) && !raw.exists(), "{raw:?}");
    assert!(copy.contains("denied") && !copy.contains(secret), "{copy}");
    project.harness(&["replay", "out/logs/s/report.xml"]).is(1, "denied");
}
