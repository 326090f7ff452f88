use serde_json::json;

use crate::mocks::{TIMED_OUT, playing};
use crate::support::entry;

#[test]
fn each_kind_of_fault_fires_at_its_call_and_tests_are_judged_as_usual() {
    let project = playing(&["exchanges launcher"], "");
    let run = |fault| project.run(&["--inject", fault]).test("exchanges launcher");
    let crash = "the process was killed by SIGSEGV: rank";
    assert_eq!(
        run("kill:rank=1,call=3")["message"],
        format!("{crash} 1 died first, in all_reduce #3")
    );
    assert_eq!(
        run("error:rank=3,call=2,op=recv")["message"],
        format!("{crash} 3 died first, after recv #2")
    );
    assert!(project.read("out/junit.xml").contains("stream) gave 2"));
    let cause = "rank 0 never entered all_reduce #7; ranks 1, 2, 3 wait in it";
    assert_eq!(run("hang:rank=0,call=7")["message"], format!("{TIMED_OUT}: {cause}"));
    let delayed = run("Delay: rank=2, call=1, time=1s");
    assert!(delayed["status"] == "passed" && delayed["seconds"].as_f64() >= Some(1.0), "{delayed}");
    assert!(project.read("out/record.jsonl").contains(r#""inject":"delay:rank=2,call=1,time=1s""#));
}

#[test]
fn a_fault_fires_once_in_each_test_of_a_worker() {
    let test = "assert [subprocess.run(['./ranks', 'exchanges', 'launcher']).returncode for _ in 'ab'] == [-11, 0]";
    let project = playing(&[], "");
    project.with_pytest(
        &format!("import subprocess\ndef test_a(): {test}\ndef test_b(): {test}\n"),
        "",
    );
    project.run(&["--jobs", "1", "--inject", "kill:rank=0,call=2"]).is(0, "\"passed\":2");
}

#[test]
fn a_fault_that_never_fires_makes_the_run_incomplete() {
    let project = playing(&["exchanges"], "");
    for fault in ["kill:rank=4,call=1", "kill:rank=0,call=8"] {
        let output = project.run(&["--inject", "delay:rank=0,call=1,time=1ms", "--inject", fault]);
        assert_eq!(
            output.is(3, &format!("--inject {fault} never fired")).value()["gaps"]
                .as_array()
                .unwrap()
                .len(),
            1
        );
    }
}

#[test]
fn the_run_is_no_evidence_and_its_rerun_has_the_fault() {
    let project = playing(&["exchanges launcher"], "");
    project.list(json!({})).harness(&["run", "--out", "plain"]).is(0, "1 passed");
    let history = std::fs::read(project.path("history.sqlite")).unwrap();
    let output = project.run(&["--inject", "kill:rank=1,call=3"]);
    project.printed(&output.value()["groups"][0]["rerun"]).is(1, "rank 1 died first");
    project.harness(&["run", "--rerun-failed", "out"]).is(1, "rank 1 died first");
    assert!(history == std::fs::read(project.path("history.sqlite")).unwrap());
    project.harness(&["history", "import", "out/junit.xml"]).is(3, "ran with --inject");
    project.harness(&["update", "out", "--add"]).is(2, "ran with --inject, and is no evidence");
    let update = project.json(&["update", "plain", "out", "--add"]);
    assert_eq!(update.is(0, "record.jsonl ran with --inject").value()["edits"], json!([]));

    let when = json!({"inject": "kill:rank=1,call=3"});
    project.list(json!({"exchanges launcher": entry(json!({"when": when}))}));
    project.json(&["replay", "out"]).is(0, "\"known\":1");
}

#[test]
fn a_mistyped_fault_is_refused() {
    let project = playing(&["exchanges"], "");
    for (fault, why) in [
        ("crash:rank=1,call=1", "KIND is error, kill, hang or delay"),
        ("kill", "needs a rank and a call"),
        ("kill:rank=-1,call=1", "`rank` is \"-1\", and must be a number from 0"),
        ("kill:rank=1,call=0", "must be a number from 1"),
        ("kill:rank=1,call=1,rank=2", "`rank` is given twice"),
        ("kill:rank=1,call=1,time=1s", "only for a delay"),
        ("kill:rank=1,calls=1", "there is no setting `calls`"),
    ] {
        project.harness(&["run", "--inject", fault]).is(2, why);
    }
    let unrecorded = ["run", "--inject", "kill:rank=1,call=1", "--record-calls=false"];
    project.harness(&unrecorded).is(2, "counts the recorded calls");
}
