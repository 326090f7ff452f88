//! Entries that keep a test from starting.

use serde_json::{Value, json};

use crate::support::{Project, entry, failed, passed, shell_suite};

const NOTING: &str = "def note(name): open('ran', 'a').write(name + ' ')
def test_fine(): note('fine')
def test_wedge(): note('wedge'); assert open('state').read() == 'fixed', 'the GPU is wedged'
";

fn project(fields: Value, settings: &str) -> Project {
    let project = Project::new();
    let category =
        json!({"description": "It wedges the GPU", "owner": "team-gpu", "issue": "GPU-7"});
    let list = json!({"tests": {"test_wedge": entry(fields)}, "categories": {"c": category}});
    project.with_pytest(NOTING, settings).write("known_failures.json", list.to_string());
    project.write("state", "broken");
    project
}

#[test]
fn a_skipped_test_never_starts_and_each_verdict_says_why() {
    let project = project(json!({"skip": true, "owner": "ada", "expires": "2999-01-01"}), "");
    let run = project.run(&[]);
    assert_eq!((run.code, project.take_words("ran")), (0, vec!["fine".into()]));
    assert_eq!(run.statuses(), ["test_fine passed", "test_wedge skipped"]);
    let skipped = &run.value()["skipped_by_list"][0];
    assert_eq!(
        [&skipped["name"], &skipped["cause"], &skipped["owner"]],
        ["test_wedge", "It wedges the GPU", "ada"]
    );
    let reason = "c: It wedges the GPU (owner ada, issue GPU-7, until 2999-01-01)";
    for format in ["text", "markdown"] {
        let verdict = project.harness(&["replay", "out", "--format", format]);
        verdict.is(0, reason).is(0, "test_it::test_wedge");
    }
    project.harness(&["replay", "out", "--junit", "viewer.xml", "--html", "page.html"]);
    for file in ["viewer.xml", "page.html"] {
        assert!(project.read(file).contains(reason), "{file}");
    }
    project.harness(&["list"]).is(0, reason).is(0, "\n1 test\n");
}

#[test]
fn a_skip_holds_only_where_it_fits_and_until_it_expires() {
    for (fields, starts) in [
        (json!({"suite": "py", "when": {"rack": "a"}, "kind": "crash"}), false),
        (json!({"suite": "other"}), true),
        (json!({"when": {"rack": "b"}}), true),
        (json!({"expires": "2020-01-01"}), true),
    ] {
        let mut fields = fields;
        fields["skip"] = json!(true);
        let project = project(fields.clone(), "");
        let code = project.run(&["--fact", "rack=a"]).code;
        let has_started = project.take_words("ran").contains(&"wedge".into());
        assert_eq!((code, has_started), (i32::from(starts), starts), "{fields}");
    }
}

#[test]
fn a_skip_that_the_list_no_longer_has_is_no_proof() {
    let project = project(json!({"skip": true, "expires": "2999-01-01"}), "");
    project.run(&[]);
    let gap = "1 not run, because the run's list had `skip`";
    project.harness(&["replay", "out", "--as-of", "2999-01-02"]).is(3, gap);
    project.list(json!({"test_wedge": "c"}));
    for source in ["out", "out/junit.xml"] {
        project.harness(&["replay", source]).is(3, gap);
    }
    project.take_words("ran");
    project.harness(&["run", "--rerun-failed"]).is(0, "1 known failures");
    project.harness(&["run", "--resume", "out"]).is(0, "1 passed, 1 known failures");
    assert_eq!(project.take_words("ran"), ["wedge", "wedge"]);
}

#[test]
fn skipped_tests_count_towards_no_minimum() {
    let project = project(json!({"skip": true}), "minimum = 2");
    project
        .harness(&["run"])
        .is(3, "only 1 test ran, but the suite's `minimum` is 2; the list skips 1");
    project.harness(&["run", "--test", "test_wedge"]).is(3, "which --include-skipped would start");
}

#[test]
fn include_skipped_tries_them_again_and_passes_retire_the_entry() {
    let project = project(json!({"skip": true, "message": "is wedged"}), "");
    assert_eq!(project.run(&["--include-skipped"]).statuses()[1], "test_wedge known failure");
    project
        .write("state", "")
        .list(json!({"test_wedge": entry(json!({"skip": true, "kind": "crash"}))}));
    project.harness(&["run", "--include-skipped"]).is(1, "--include-skipped --suite py --test");
    project.write("state", "fixed");
    project.harness(&["run", "--include-skipped"]).is(0, "Now passing (1)");
    project.harness(&["run"]).is(0, "1 skipped");
    project.harness(&["update", "--prune"]).is(0, "No edits");
    project.harness(&["run", "--include-skipped"]);
    project.harness(&["run"]);
    project.harness(&["update", "--write"]).is(0, "Retire test_wedge").is(0, "No longer skipped");
}

#[test]
fn a_skipped_fixture_does_not_start_for_the_tests_that_need_it() {
    let project = Project::new();
    let tests = [
        ("serve", "echo serve >> ran", "FIXTURES_SETUP server"),
        ("query", "echo query >> ran", "FIXTURES_REQUIRED server"),
        ("alone", "echo alone >> ran", "LABELS a"),
    ];
    project.with_ctest(&tests, "").list(json!({"serve": entry(json!({"skip": true}))}));
    let run = project.run(&[]);
    assert_eq!(run.statuses(), ["alone passed", "query not_run", "serve skipped"]);
    assert_eq!((run.code, project.take_words("ran")), (3, vec!["alone".into()]));
}

#[test]
fn shards_skip_each_test_once() {
    let project = project(json!({"skip": true}), "");
    project.write("test_more.py", "def test_a(): pass\ndef test_b(): pass\n");
    for shard in ["1", "2"] {
        project.harness(&["run", "--shard", &format!("{shard}/2"), "--out", shard]).is(0, "PASSED");
    }
    project
        .harness(&["merge", "1", "2"])
        .is(0, "3 passed, 1 skipped")
        .is(0, "the list skips them (1)");
    assert_eq!(project.take_words("ran"), ["fine"]);
}

#[test]
fn a_suite_that_runs_whole_says_that_it_started_the_test() {
    let (project, cases) =
        (Project::new(), passed("A", "fine") + &failed("A", "wedge", "no") + &passed("A", "z"));
    project.write("harness.toml", shell_suite("whole", &cases, "exit 1"));
    project.list(json!({"wedge": entry(json!({"skip": true}))}));
    project
        .harness(&["run"])
        .is(0, "the list skips A::wedge, but this suite runs whole and started it");
}

#[test]
fn lint_takes_a_skip_beside_a_broader_entry_but_not_a_skip_of_everything() {
    let project = Project::new();
    project.list(
        json!({"t": [entry(json!({})), entry(json!({"skip": true, "when": {"gpu": "A100"}}))]}),
    );
    project.harness(&["lint"]).is(0, "valid");
    project.list(
        json!({"*": entry(json!({"skip": true, "match": "glob", "message": "out of memory"}))}),
    );
    project.harness(&["lint"]).is(1, "name the tests to skip");
}

#[test]
fn a_key_that_lacks_its_tests_parameters_draws_a_warning_with_the_remedy() {
    let project = project(json!({"skip": true}), "minimum = 1");
    project.write("test_it.py", "import pytest\ndef test_fine(): pass\n@pytest.mark.parametrize('n', [1, 2])\ndef test_wedge(n): pass");
    project.harness(&["run"]).is(0, "the key \"test_wedge\" has no parameters, so it skips none");
    project.list(json!({"test_wedge[*]": entry(json!({"skip": true, "match": "glob"}))}));
    project.harness(&["run"]).is(0, "1 passed, 2 skipped");
}
