//! Runs that test far less than the history says that their suite does.

use super::commit;
use crate::support::{Output, Project, fixture, run_on};

const TESTS: &str = "import pytest
DEVICES = int(open('state').read())
def test_version(): pass
@pytest.mark.skipif(DEVICES < 2, reason='needs 2 GPUs')
@pytest.mark.parametrize('size', range(4))
def test_sum(size): pass
@pytest.mark.skipif(DEVICES < 8, reason='needs 8 GPUs')
def test_tree(): pass
";

/// Of its four tests, three skip unless `state` holds 8.
const SUITE: &str = r#"[[suite]]
name = 's'
kind = 'command'
command = ['sh', '-c', '''
skip='<skipped message="no GPU"/>'; grep -q 8 state && skip=
echo "<testsuite><testcase name='t'/>$(printf "<testcase name='%s'>$skip</testcase>" a b c)</testsuite>" > "$HARNESS_REPORT"
''']
"#;

fn with_gpus(project: &Project, count: u8, options: &[&str]) -> Output {
    let fact = format!("gpus={count}");
    project.write("state", count.to_string()).run(&[&["--fact", &fact], options].concat())
}

#[test]
fn most_of_a_suite_turning_to_skips_is_no_proof_until_a_minimum_accepts_it() {
    let project = Project::new();
    project.with_pytest(TESTS, "jobs = 1");
    with_gpus(&project, 8, &[]).is(0, "");
    with_gpus(&project, 4, &[]).is(0, "");
    // A selection is not compared, and is not the norm for later runs.
    with_gpus(&project, 0, &["-k", "test_"]).is(0, "");
    for _ in 0..2 {
        with_gpus(&project, 0, &[])
            .is(3, "py: 4 of the 5 tests that ran before are skipped, and 1 ran");
    }
    for stored in ["out", "out/junit.xml"] {
        let replayed = project.harness(&["replay", stored, "--no-history"]);
        replayed.is(3, "needs 2 GPUs").is(3, "set `minimum = 1`");
    }
    project.harness(&["run", "--resume", "out"]).is(3, "No proof (1)");
    with_gpus(project.with_pytest(TESTS, "jobs = 1\nminimum = 1"), 0, &[]).is(0, "");
    with_gpus(project.with_pytest(TESTS, "jobs = 1"), 0, &[]).is(0, "");
}

#[test]
fn a_module_that_skips_itself_counts_for_all_its_tests() {
    let project = Project::new();
    let skip = "if DEVICES < 2: pytest.skip('no CUDA', allow_module_level=True)\ndef test_version";
    project.with_pytest(&TESTS.replace("def test_version", skip), "jobs = 1");
    project.write("test_cpu.py", "def test_a(): pass\ndef test_b(): pass");
    with_gpus(&project, 8, &[]).is(0, "");
    with_gpus(&project, 0, &[])
        .is(3, "6 of the 8 tests that ran before are skipped")
        .is(3, "no CUDA");
}

#[test]
fn machines_keep_their_usual_skips() {
    let project = Project::new();
    project.write("harness.toml", SUITE);
    for count in [0, 0, 8, 0, 8] {
        with_gpus(&project, count, &[]).is(0, "");
    }
    project.write("state", "0").run(&["--fact", "gpus=8"]).is(3, "no GPU");

    let project = Project::new();
    project.write("harness.toml", SUITE);
    with_gpus(&project, 8, &["--fact", "platform=dgx"]).is(0, "");
    with_gpus(&project, 0, &["--fact", "platform=laptop"]).is(0, "");
    with_gpus(&project, 0, &["--fact", "platform=dgx"]).is(3, "no GPU");
}

#[test]
fn shards_are_compared_together() {
    let project = Project::new();
    project.with_pytest(TESTS, "jobs = 1\n[[stage]]\nname = 'cpu'\nscope = 'smoke'");
    project.write(".gitignore", "*\n!state\n").git(&["init", "-q"]);
    with_gpus(&project, 8, &[]).is(0, "");
    commit(&project, "0");
    for shard in ["1", "2"] {
        let (part, out) = (format!("{shard}/2"), format!("shards/{shard}"));
        let output = project.harness(&["run", "--stage", "cpu", "--shard", &part, "--out", &out]);
        assert!(!output.stdout.contains("ran before"), "{output:?}");
    }
    let lost = "5 of the 6 tests that ran before are skipped";
    project.harness(&["history", "import", "shards"]).is(0, lost);
    project.harness(&["replay", "shards"]).is(3, lost);
    project.harness(&["gate", "shards"]).is(3, lost);
    project.harness(&["merge", "shards", "--out", "whole"]).is(3, lost);
    project.harness(&["replay", "whole", "--no-history"]).is(3, lost);
}

const WHOLE: [&str; 6] =
    ["A.test_open", "A.test_close", "B.test_send", "B.test_wait", "C.test_split", "C.test_free"];

#[test]
fn a_raw_report_must_have_the_classes_that_the_history_knows() {
    let project = Project::new();
    project
        .write("1.xml", run_on(2, &WHOLE))
        .harness(&["history", "import", "1.xml", "--suite", "s"])
        .is(0, "added");
    let replay = |day, tests: &[&str], options: &[&str]| {
        project
            .write("2.xml", run_on(day, tests))
            .harness(&[&["replay", "2.xml"], options].concat())
    };
    let with = |more: &[&'static str]| [&WHOLE[..4], more].concat();
    let missing = "C, with 2 tests that ran before, is missing";
    replay(3, &with(&[]), &[]).is(3, missing);
    replay(3, &with(&["D.test_unrelated"]), &[]).is(3, missing);
    replay(3, &with(&["C.test_split=skip", "C.test_free=skip"]), &[])
        .is(3, "C, with 2 tests that ran before, is skipped");
    replay(3, &WHOLE[..2], &["--suite", "s"]).is(3, "s: B, C, with 4 tests");
    for (day, tests, options) in [
        (3, with(&["C.test_split"]), &[][..]),
        (3, with(&["C.test_split", "C.test_free=skip"]), &[]),
        (3, with(&["Moved.test_split", "Moved.test_free"]), &[]),
        (3, with(&["Moved.test_splits", "Moved.test_frees"]), &[]),
        (3, vec!["A.test_open", "B.test_wait"], &["--suite", "s"]),
        (3, vec!["X.test_other"], &[]),
        (3, with(&[]), &["--suite", "other"]),
        (3, with(&[]), &["--allow-missing", "C*"]),
        (3, with(&[]), &["--no-history"]),
        (1, with(&[]), &[]),
    ] {
        replay(day, &tests, options).is(0, "PASSED");
    }

    // To import the short report does not make it the norm, unless that is asked for.
    replay(3, &with(&[]), &[]);
    project.harness(&["history", "import", "2.xml"]).is(0, missing);
    project.harness(&["replay", "2.xml"]).is(3, missing);
    project
        .harness(&["history", "import", "2.xml", "--allow-missing", "C"])
        .is(0, "1 already imported");
    replay(4, &with(&[]), &[]).is(0, "PASSED");
}

#[test]
fn a_class_whose_jvm_died_is_missed_and_another_shard_is_not() {
    for (prefix, code) in [("TEST-", 3), ("shard-", 0)] {
        let project = Project::new();
        for (name, tests) in ["A", "B"].iter().zip([&WHOLE[..4], &WHOLE[4..]]) {
            project.write(format!("reports/{prefix}{name}.xml"), run_on(1, tests));
        }
        project.harness(&["history", "import", "reports", "--suite", "s"]).is(0, "2 runs added");
        project.harness(&["replay", "reports", "--suite", "s"]).is(0, "6 passed");
        std::fs::remove_file(project.path(format!("reports/{prefix}B.xml"))).unwrap();
        project.write(format!("reports/{prefix}A.xml"), run_on(2, &WHOLE[..4]));
        project.harness(&["replay", "reports", "--suite", "s"]).is(code, "4 passed");
    }
}

#[test]
fn a_jest_file_that_did_not_load_is_missed() {
    let report = std::fs::read_to_string(fixture("reports/jest-mixed/run.xml")).unwrap();
    let with = |titles: &[&str]| {
        let case = |title: &&str| format!("<testcase classname='{title}' name='{title}'/>");
        let cases: String = titles.iter().map(case).collect();
        report.replacen("</testsuite>", &format!("{cases}</testsuite>"), 1)
    };
    let project = Project::new();
    project.write("run.xml", with(&["login takes a password", "login refuses a typo"]));
    project.harness(&["history", "import", "run.xml"]).is(0, "added");
    let gaps = |titles| {
        project.write("run.xml", with(titles)).json(&["replay", "run.xml"]).value()["gaps"]
            .to_string()
    };
    assert!(gaps(&[]).contains("login, with 2 tests that ran before, is missing"));
    assert_eq!(gaps(&["login takes a password"]), "[]");
    assert_eq!(gaps(&["session takes a password", "session refuses a typo"]), "[]");
}

#[test]
fn a_command_whose_listed_failure_takes_other_tests_with_it_is_no_proof() {
    let project = Project::new();
    let suite = "[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['sh', '-c', 'cp r.xml $HARNESS_REPORT; ! grep -q failure r.xml']";
    project.write("harness.toml", suite).list(serde_json::json!({"b": "c"}));
    let run = |tests: &[&str]| project.write("r.xml", run_on(1, tests)).harness(&["run"]);
    run(&["a", "b", "c", "B.x", "B.y"]).is(0, "5 passed");
    run(&["a", "b=no", "c"]).is(3, "B, with 2 tests that ran before, is missing");
    run(&["B.x", "B.y", "a", "b=no"]).is(3, "after 4 of the 5 tests that it had before");
    run(&["a", "b=no", "B.x", "B.y"]).is(0, "1 known");
}

#[test]
fn a_report_that_has_lost_most_of_its_classes_is_no_proof() {
    let project = Project::new();
    project.import(1, &["A.a", "A.b", "B.a", "B.b", "C.a", "C.b", "D.a", "D.b"], &[]);
    project.write("run.xml", run_on(2, &["A.a", "A.b"]));
    project.harness(&["replay", "run.xml"]).is(3, "B, C, D, with 6 tests that ran before");
}
