//! Listing a file that cannot be imported.

use serde_json::json;

use crate::support::{Project, entry, passed, report};

const TESTS: &str =
    "def test_a(): pass\nclass TestB:\n    def test_b(self): pass\n    def test_c(self): pass\n";

/// A project whose `sub/test_new.py` had three tests, and can no longer be imported.
fn broken(settings: &str) -> Project {
    let project = Project::new();
    project.with_pytest("def test_fine(): pass", settings).write("sub/test_new.py", TESTS);
    project.write("sub/test_new_more.py", "def test_d(): pass");
    project.harness(&["run"]).is(0, "5 passed");
    project.write("sub/test_new.py", format!("import torch_nightly\n{TESTS}"));
    project
}

#[test]
fn an_entry_with_the_file_and_its_error_excuses_it_and_the_hidden_tests_are_counted() {
    let project = broken("[suite.scope.smoke]\ninclude = ['test_a', 'test_*']");
    project.harness(&["run"]).is(1, "py: sub.test_new hides 3 tests").is(1, "it is not listed");
    for key in ["sub/test_new.py", "sub.test_new"] {
        project.list(json!({key: entry(json!({"message": "No module named 'torch_nightly'"}))}));
        let run = project.run(&[]);
        let file = &run.value()["import_errors"][0];
        assert_eq!(
            (run.code, &file["hidden_tests"], &file["entry"]["key"]),
            (0, &json!(3), &json!(key))
        );
    }
    project
        .harness(&["replay", "--no-history"])
        .is(0, "hides tests that the history does not know");
    project.harness(&["list"]).is(0, "sub.test_new cannot be imported, which is a known failure");
    project.harness(&["history", "sub/test_new.py"]).is(0, "torch_nightly");
    project.write("sub/test_new.py", "import numpy_nightly");
    project.harness(&["run"]).is(1, "the entry requires a message that matches");
}

#[test]
fn no_pattern_bare_entry_or_generic_message_excuses_it() {
    let project = broken("");
    project.harness(&["run"]);
    for tests in [
        json!({"sub/test_new.py": "c"}),
        json!({"sub.test_new": entry(json!({"kind": "error"}))}),
        json!({"sub*": entry(json!({"match": "glob", "message": "torch_nightly"}))}),
    ] {
        project
            .list(tests)
            .harness(&["replay"])
            .is(1, "needs an entry with the file's own name and a `message`");
    }
    project.list(json!({"sub.test_new": entry(json!({"message": "collection failure"}))}));
    project.harness(&["lint"]).is(1, "generic");
}

#[test]
fn update_adds_it_and_prunes_it_once_the_file_imports() {
    let project = broken("");
    project.harness(&["run"]);
    project.harness(&["update", "--add", "--write"]).is(0, "Add sub.test_new");
    project.harness(&["run"]).is(0, "2 passed, 1 known failures");
    project.write("sub/test_new.py", TESTS);
    project.harness(&["run"]).is(0, "Stale keys");
    project.harness(&["update", "--prune", "--write"]).is(0, "Prune sub.test_new");
}

#[test]
fn hidden_tests_count_towards_no_minimum() {
    let project = broken("minimum = 5");
    project.list(json!({"sub/test_new.py": entry(json!({"message": "torch_nightly"}))}));
    project.harness(&["run"]).is(3, "only 2 tests ran");
}

#[test]
fn a_raw_report_is_no_proof_if_the_error_stopped_pytest() {
    let error = "<testcase classname='' name='test_new'><error message='collection failure'>E   ImportError: no such symbol</error></testcase>";
    let project = Project::new();
    project.list(json!({"test_new.py": entry(json!({"message": "no such symbol"}))}));
    project.write("stopped.xml", report(error)).write("other.xml", report(&passed("x", "test_x")));
    project
        .harness(&["replay", "stopped.xml", "other.xml"])
        .is(3, "no test ran after an import error");

    project.import(1, &["test_new.test_a", "test_new.test_b", "x.test_x", "x.test_y"], &[]);
    project.write(
        "continued.xml",
        report(&[error, &passed("x", "test_x"), &passed("x", "test_y")].concat()),
    );
    project.harness(&["replay", "continued.xml"]).is(0, "test_new hides 2 tests");
}

#[test]
fn keys_outside_the_file_are_still_renamed_and_pruned_if_the_history_knows_its_tests() {
    let project = Project::new();
    let module = |name: &str| {
        format!("def test_fine(): pass\ndef {name}(): raise OSError('no such device')")
    };
    project
        .with_pytest(&module("test_allreduce"), "")
        .write("test_new.py", "def test_a(): raise OSError('full')");
    project.list(json!({"test_allreduce": "c", "test_a": "c", "test_deleted": "c"}));
    project.harness(&["run"]).is(0, "2 known");
    project
        .write("test_it.py", module("test_all_reduce"))
        .write("test_new.py", "import torch_nightly");
    assert_eq!(project.run(&[]).value()["stale"], json!(["test_allreduce", "test_deleted"]));
    let update = project.json(&["update", "--add", "--prune"]).value();
    assert_eq!(update["totals"], json!({"rename": 1, "prune": 1, "add": 1}));
    project.harness(&["update"]).is(0, "Import errors hide 1 test; ");
    let blind = project.harness(&["update", "--prune", "--no-history"]);
    blind
        .is(0, "No key of its suite is renamed or pruned: test_new cannot be imported")
        .is(0, "No edits");
}
