//! How often a test fails, and whether it does so alone.

use serde_json::json;

use crate::support::{Project, fixture};

const COUNT: &str = "
import os, time
def count():
    print('run', file=open('runs', 'a'), flush=True)
    return len(open('runs').readlines())
";

#[test]
fn repeats_give_a_rate_that_the_history_keeps() {
    let project = Project::new();
    project.write("history.sqlite", std::fs::read(fixture("histories/version-1.sqlite")).unwrap());
    project.with_pytest(
        &format!("{COUNT}def test_half(): {{1: 0}}[count() % 2]\ndef test_ok(): pass"),
        "",
    );
    let verdict = project.run(&["--repeat", "40"]).is(1, "").fitting("verdict");
    let rate = json!({"failures": 20, "tries": 40, "low": 0.352, "high": 0.648});
    assert_eq!(verdict["tests"][0]["repeats"], rate);
    let half = "test_half: 20 of 40 tries failed (35% to 65%)";
    project
        .harness(&["replay", "out"])
        .is(1, half)
        .is(1, "test_ok: 0 of 40 tries failed (0% to 8.8%)");
    project.harness(&["history", "import", "out/junit.xml", "--history", "xml.sqlite"]).is(0, "");
    for file in ["history.sqlite", "xml.sqlite"] {
        let history = project.json(&["history", "test_half", "--history", file]).fitting("history");
        assert_eq!(history["tests"][0]["runs"][0]["repeats"], rate);
    }
    project.harness(&["history", "ring_slow"]).is(0, "timeout: Timeout");
    project.json(&["status"]).is(0, r#""name":"test_half","failures":20,"runs":40"#);
    project.harness(&["update", "out", "--add"]).is(0, "\"flaky\": true");
    project.harness(&["run", "--repeat", "2", "--base", "out"]).is(1, "[flaky] ");
}

#[test]
fn a_stored_history_with_repeats_opens_whole() {
    let project = Project::new();
    project.write("h.sqlite", std::fs::read(fixture("histories/version-1-tries.sqlite")).unwrap());
    project.harness(&["history", "half", "--history", "h.sqlite"]).is(0, "5 of 10 tries failed");
}

#[test]
fn a_pass_that_needs_a_fresh_worker_is_told_from_a_flake() {
    let project = Project::new();
    let tests = "def test_polluter(): os.environ['DIRTY'] = '1'\n\
        def test_victim(): assert 'DIRTY' not in os.environ\n\
        def test_between(): pass\ndef test_flake(): assert count() > 1";
    project.with_pytest(&format!("{COUNT}{tests}"), "");
    let verdict = project.run(&["-j1", "--retries", "1"]).is(0, "").fitting("verdict");
    let fresh = [1, 3].map(|test| verdict["tests"][test]["fresh_worker"].as_bool());
    assert_eq!(fresh, [Some(true), None]);
    for run in ["out", "out/junit.xml"] {
        let output = project.harness(&["replay", run, "--deny", "flaky"]);
        output.is(1, "2 passed, 1 flaky, 1 passed only in a fresh worker");
        output
            .is(1, "Flaky (1):\n  - py: test_it::test_flake\n")
            .is(1, "blame test_it::test_victim --order");
    }
}

#[test]
fn a_worker_that_holds_a_lock_ends_before_the_retry() {
    let project = Project::new();
    let module = "import fcntl\nHELD = []\n\
        def test_polluter():\n HELD.append(open('port', 'w'))\n fcntl.flock(HELD[0], fcntl.LOCK_EX)\n\
        def test_victim():\n with open('port', 'w') as port: fcntl.flock(port, fcntl.LOCK_EX | fcntl.LOCK_NB)";
    project
        .with_pytest(module, "")
        .harness(&["run", "-j1", "--retries", "1"])
        .is(0, "only in a fresh worker");
}

#[test]
fn the_check_in_the_old_worker_gives_no_further_retry() {
    let project = Project::new();
    let tests = "def test_first(): pass\ndef test_late():\n run = count()\n assert run > 1\n if run == 2: os.abort()";
    project
        .with_pytest(&format!("{COUNT}{tests}"), "")
        .harness(&["run", "-j1", "--retries", "1"])
        .is(1, "FAILED");
    assert_eq!(project.take_words("runs").len(), 2);
}

#[test]
fn update_says_whether_a_failure_of_a_parallel_run_was_seen_alone() {
    let project = Project::new();
    let collides = "sleep 1; test ! -e broken.busy || { echo error: in use; exit 1; }";
    let broken = "touch broken.busy; sleep 2; rm broken.busy; echo error: wrong sum; exit 1";
    project.with_ctest(&[("collides", collides, ""), ("broken", broken, "")], "");
    project.harness(&["run", "-j2", "--out", "parallel"]).is(1, "2 unexpected");
    let alone = |run: &str| {
        let update = project.json(&["update", run, "--add"]).is(0, "").fitting("update");
        json!(Vec::from_iter(
            update["failures"].as_array().unwrap().iter().map(|own| &own["alone"])
        ))
    };
    assert_eq!(
        [alone("parallel"), alone("parallel/junit.xml")],
        [(); 2].map(|()| json!(["not_seen", "not_seen"]))
    );
    project
        .harness(&["update", "--add"])
        .is(0, "not seen alone")
        .is(0, "$ harness blame collides --order");
    project.harness(&["run", "-j1", "--out", "serial"]).is(1, "1 unexpected");
    assert_eq!((alone("parallel"), alone("serial")), (json!(["passed", "failed"]), json!([null])));
}
