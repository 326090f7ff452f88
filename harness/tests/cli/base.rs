//! `--base` and `--allow`: whose failure it is.

use serde_json::json;

use crate::support::{Output, Project, failed, report, run_on};

/// Each unexpected failure as `name origin`, in the order of the groups.
fn origins(output: &Output) -> Vec<String> {
    let verdict = output.fitting("verdict");
    let groups = verdict["groups"].as_array().unwrap().iter();
    let tests = groups.flat_map(|group| group["tests"].as_array().unwrap());
    let tests = tests.map(|index| &verdict["tests"][index.as_u64().unwrap() as usize]);
    tests.map(|test| format!("{} {}", test["name"], test["origin"]).replace('"', "")).collect()
}

/// Commits, and imports a run of that commit.
fn tested(project: &Project, day: u32, tests: &[&str]) -> String {
    let commit = project.commit();
    project.import(day, tests, &[&format!("commit={commit}"), "gpu=H100"]);
    commit
}

/// `main` has four tested commits, and `change.xml` is a run of a branch.
fn with_main() -> Project {
    let project = Project::new();
    project.with_git();
    tested(&project, 1, &["old", "flake", "fixed=late", "other=early", "mine", "gone=lost"]);
    tested(&project, 2, &["old", "flake=reset", "fixed", "other=early", "mine", "gone=lost"]);
    tested(&project, 3, &["old=wrong", "flake", "fixed", "other=early", "mine", "gone=lost"]);
    tested(&project, 4, &["old=wrong", "flake", "fixed", "other=early", "mine", "gone=skip"]);
    project.commit();
    project.git(&["checkout", "--quiet", "-b", "change"]);
    // Another branch and another platform say nothing of the base.
    tested(&project, 5, &["mine=wrong"]);
    let main = format!("commit={}", project.git(&["rev-parse", "main"]));
    project.import(6, &["mine=wrong"], &[&main, "gpu=MI300"]);
    let tests = "old=wrong flake=reset fixed=late other=late mine=wrong gone=lost added=oops";
    project.write("change.xml", run_on(7, &Vec::from_iter(tests.split(' '))));
    project
}

const REPLAY: [&str; 6] = ["replay", "change.xml", "--fact", "gpu=H100", "--base", "main"];

#[test]
fn each_failure_gets_its_origin_from_the_ancestors_on_this_platform() {
    let project = with_main();
    let output = project.json(&REPLAY);
    let wanted = "fixed new,other new,mine new,gone unknown,added unknown,flake flaky,old base";
    assert_eq!(origins(output.is(1, "")).join(","), wanted);
    assert_eq!(
        output.value()["base"],
        json!({"name": "main", "runs": 4, "edited_runs": 0, "lacks": []})
    );

    let files = ["--markdown", "out.md", "--junit", "out.xml", "--html", "out.html", "--github"];
    let text = project.harness(&[&REPLAY[..], &files].concat());
    text.is(1, "7 unexpected failures (3 new, 2 unknown, 1 flaky, 1 base) -> FAILED");
    let reports = ["out.md", "out.html"].map(|name| project.read(name));
    for report in [&text.stdout, &text.stderr].into_iter().chain(&reports) {
        let places =
            ["[new] ", "[unknown] ", "[flaky] ", "[base] "].map(|tag| report.find(tag).unwrap());
        assert!(places.is_sorted(), "{report}");
    }
    assert!(project.read("out.xml").contains(r#"message="[base] wrong""#));
}

#[test]
fn only_allow_changes_the_verdict_and_only_for_its_origins() {
    let project = with_main();
    let replay = |tests: &[&str], allow: &[&str]| {
        let others = ["--allow-missing", "*", "--junit", "out.xml"];
        project
            .write("change.xml", run_on(7, tests))
            .harness(&[&REPLAY[..], &others, allow].concat())
    };
    replay(&["old=wrong"], &[]).is(1, "(1 base) -> FAILED");
    replay(&["old=wrong"], &["--allow", "base"]).is(0, "(1 base; 1 allowed) -> PASSED");
    assert!(project.read("out.xml").contains("<skipped message=\"allowed failure: [base] wrong"));
    for other in ["mine=wrong", "added=wrong", "gone=lost", "flake=reset"] {
        replay(&["old=wrong", other], &["--allow", "base"]).is(1, "1 allowed) -> FAILED");
    }
    replay(&["old=wrong", "flake=reset"], &["--allow", "base,flaky"]).is(0, "2 allowed");
    replay(&["old=wrong"], &["--allow", "new"]).is(2, "invalid value 'new'");
    project.harness(&["replay", "change.xml", "--allow", "base"]).is(2, "--base");
}

#[test]
fn a_failure_of_the_base_hides_no_other_error_of_the_same_test() {
    let project = Project::new();
    let [old, new] = ["wrong", "crashed"].map(|message| failed("A", "t", message));
    project.write("base.xml", report(&old)).write("new.xml", report(&new));
    project.write("same.xml", report(&old)).write("both.xml", report(&(old + &new)));
    let replay = |reports: &[&str]| {
        project.json(&[&["replay", "--base", "base.xml", "--allow", "base"], reports].concat())
    };
    assert_eq!(origins(replay(&["same.xml"]).is(0, "")), ["t base"]);
    for reports in [&["both.xml"][..], &["same.xml", "new.xml"], &["new.xml", "same.xml"]] {
        assert_eq!(origins(replay(reports).is(1, "")), ["t new"]);
    }
    assert_eq!(origins(replay(&["base.xml"]).is(1, "")), ["t unknown"]);
}

#[test]
fn a_run_is_not_its_own_base_and_neither_is_one_with_edits() {
    let project = Project::new();
    project.with_git().with_pytest("def test_a(): pass", "").commit();
    let run = || project.json(&["run", "--base", "HEAD", "--allow", "base"]);
    project.write("test_it.py", "def test_a(): assert 1 == 2");
    assert_eq!(origins(run().is(1, "")), ["test_a unknown"]);
    assert_eq!(origins(run().is(1, "")), ["test_a unknown"]);
    project.harness(&["replay", "--base", "HEAD"]).is(1, "left out: 1 run with uncommitted edits");
    project.commit();
    assert_eq!(origins(run().is(1, "")), ["test_a unknown"]);
    assert_eq!(origins(run().is(0, "")), ["test_a base"]);

    // An import error hides tests, so it is never allowed.
    project.write("test_more.py", "import missing").commit();
    assert_eq!(origins(run().is(1, "")), ["test_more new", "test_a base"]);
    assert_eq!(origins(run().is(1, "")).len(), 2);
}

#[test]
fn a_base_that_is_missing_or_ambiguous_is_refused_before_any_test_runs() {
    let project = Project::new();
    project.with_git().with_ctest(&[("a", "echo a >> ran", "")], "").commit();
    project.harness(&["run", "--base", "mian"]).is(2, "no such run, and git has no commit mian");
    project.write("main/run.xml", run_on(1, &["a"]));
    project.harness(&["run", "--base", "main"]).is(2, "both a git revision and a path");
    assert_eq!(project.read("ran"), "");
}

#[test]
fn a_commit_that_only_the_history_knows_is_a_base() {
    let project = Project::new();
    project.import(1, &["t=wrong"], &["commit=1234567890abcdef"]);
    project.write("change.xml", run_on(2, &["t=wrong"]));
    assert_eq!(origins(&project.json(&["replay", "change.xml", "--base", "1234567"])), ["t base"]);
    project.harness(&["replay", "change.xml", "--base", "1234567890abcdef^"]).is(2, "no such run");
}

#[test]
fn an_experiment_on_the_base_is_no_run_of_the_base() {
    let (project, upstream) = (Project::new(), Project::new());
    let good = upstream.with_git().write("test_it.py", "def test_a(): pass").commit();
    let bad = upstream.write("test_it.py", "def test_a(): assert 1 == 2").commit();
    let pin = |commit: &str| {
        let source = format!("source = {{ git = {}, ref = '{commit}' }}", json!(upstream.path("")));
        project.with_pytest("", &source).commit()
    };
    project.with_git();
    let base = pin(&good);
    project.harness(&["run", "--source", &bad, "--out", "out"]).is(1, "FAILED");
    pin(&bad);
    let run = |base: &str| project.json(&["run", "--base", base, "--allow", "base"]);
    assert_eq!(origins(run(&base).is(1, "")), ["test_a unknown"]);
    assert_eq!(origins(run("out").is(0, "")), ["test_a base"]);
}
