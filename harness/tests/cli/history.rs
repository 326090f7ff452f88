//! `harness history`.

use serde_json::json;

use crate::support::{Output, Project, entry, failed, fixture, passed, run_on, shell_suite};
use crate::upkeep::commit;

const DATABASE: &str = ".harness/history.sqlite";

#[test]
fn a_failure_is_traced_through_a_rename_to_a_change_of_fact() {
    let project = Project::new();
    // Out of order, as old reports come.
    for day in (1..=16).rev() {
        let (test, torch) = match day {
            ..=6 => ("test_split_group", format!("torch=2.15.0.dev{day}")),
            7..=13 => ("test_split_group_eager", format!("torch=2.15.0.dev{day}")),
            _ => ("test_split_group_eager=rank 1 is late", "torch=2.16.0a0".into()),
        };
        project.import(
            day,
            &[test, "test_split_groups"],
            &[&torch, "gpu=H100", &format!("commit={day}ab")],
        );
    }
    let output = project.harness(&["history", "test_split_group_eager"]);
    insta::assert_snapshot!(
        output.is(0, "passed in all 13 runs on torch 2.15, fails on 2.16").stdout
    );
    assert_eq!(project.harness(&["history", "A::test_split_group"]).stdout, output.stdout);
    project
        .harness(&["history", "test_split_group_eager", "--fact", "torch=2.16"])
        .is(0, "\n3 failed\n");
    project.harness(&["history", "test_split_groups"]).is(0, "\n16 passed\n");
    project
        .harness(&["history", "test_spilt_groups"])
        .is(2, "did you mean \"A::test_split_groups\"?");
    let output = project.json(&["history", "test_split_group"]).value();
    jsonschema::validate(&project.harness(&["schema", "history"]).value(), &output).unwrap();
}

#[test]
fn only_a_fact_that_goes_with_the_failures_is_blamed() {
    for (outcomes, facts, turn) in [
        (
            "pfpfp",
            ["gpu=H100", "gpu=A100", "gpu=H100", "gpu=A100", "gpu=H100"],
            Some("passed in all 3 runs on gpu H100, fails on A100"),
        ),
        (
            "pfpff",
            ["torch=2.15", "torch=2.15", "torch=2.15", "torch=2.16", "torch=2.17"],
            Some("passed in 2 of 3 runs on torch 2.15, fails on 2.16, 2.17"),
        ),
        (
            "pppff",
            ["commit=a", "commit=b", "commit=c", "commit=d", "commit=e"],
            Some("passed in the one run on commit c, fails on d, e"),
        ),
        ("pffff", ["torch=2.15", "torch=2.15", "torch=2.15", "torch=2.16", "torch=2.16"], None),
        ("ffppp", ["torch=2.15", "torch=2.15", "torch=2.16", "torch=2.16", "torch=2.16"], None),
        ("pfppp", ["commit=a", "commit=b", "commit=c", "commit=d", "commit=e"], None),
        ("pppff", ["torch=2.15", "torch=2.15", "torch=2.16", "torch=2.16", "torch=2.16"], None),
    ] {
        let project = Project::new();
        for ((day, outcome), fact) in (1..).zip(outcomes.chars()).zip(facts) {
            project.import(day, &[if outcome == 'p' { "t" } else { "t=no" }], &[fact]);
        }
        let text = project.harness(&["history", "t"]).stdout;
        assert_eq!(
            text.split_once("began to fail (1):\n  - ").and_then(|(_, rest)| rest.lines().next()),
            turn
        );
    }
}

#[test]
fn a_sibling_that_comes_as_another_goes_is_no_rename() {
    let project = Project::new();
    project.import(1, &["test_sum[1024]", "test_max"], &[]).import(
        2,
        &["test_sum[2048]", "test_max"],
        &[],
    );
    project.harness(&["history", "test_sum[2048]"]).is(0, "\n1 passed\n");
}

#[test]
fn run_records_itself_and_importing_again_changes_nothing() {
    let project = Project::new();
    project.write(
        "harness.toml",
        shell_suite("s", &(passed("a", "t") + &failed("a", "u", "no")), "exit 1"),
    );
    project.harness(&["history", "t"]).is(2, "there is no history at .harness/history.sqlite");
    for out in ["runs/1", "runs/2"] {
        project.harness(&["run", "--out", out]).is(1, "FAILED");
    }
    project.harness(&["run", "--no-history"]).is(1, "FAILED");
    project.write("old/1.xml", run_on(1, &["a.t"])).write("old/copy.xml", run_on(1, &["a.t"]));
    project
        .harness(&["history", "import", "old"])
        .is(0, "1 run added to .harness/history.sqlite, 0 updated, 1 already imported");
    project.harness(&["history", "import", "old/1.xml", "--fact", "gpu=H100"]).is(0, "1 updated");

    let stored = std::fs::read(project.path(DATABASE)).unwrap();
    project
        .harness(&["history", "import", "old", "runs", "runs/1/junit.xml"])
        .is(0, "0 updated, 5 already imported");
    project.harness(&["history", "import", "old/1.xml", "--fact", "gpu=H100"]).is(0, "0 updated");
    project
        .write("new.xml", run_on(2, &["a.t"]))
        .harness(&["history", "import", "new.xml", "gone.xml"])
        .is(2, "gone.xml");
    project
        .write("empty.xml", "")
        .harness(&["history", "import", "empty.xml"])
        .is(3, "not imported: empty.xml: it is empty");
    assert!(std::fs::read(project.path(DATABASE)).unwrap() == stored);
    project.harness(&["history", "t"]).is(0, "gpu H100").is(0, "\n3 passed\n");
}

#[test]
fn the_whole_of_a_run_replaces_its_start() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &(passed("a", "t") + &passed("a", "u")), ""));
    project.harness(&["run", "--out", "out", "--no-history"]).is(0, "PASSED");
    let record = project.read("out/record.jsonl");
    project.write("early/record.jsonl", &record[..record.rfind("{\"event\":\"result").unwrap()]);
    project
        .harness(&["history", "import", "early", "out", "early"])
        .is(0, "1 run added to .harness/history.sqlite, 1 updated, 1 already imported");
    project.harness(&["history", "u"]).is(0, "\n1 passed\n");
}

#[test]
fn runs_that_end_together_are_all_recorded() {
    let project = Project::new();
    project.write(
        "harness.toml",
        format!("history = 'shared/h.db'\n{}", shell_suite("s", &passed("a", "t"), "")),
    );
    std::thread::scope(|scope| {
        (0..6).for_each(|_| drop(scope.spawn(|| project.harness(&["run"]))))
    });
    project.harness(&["history", "t", "--history", "shared/h.db"]).is(0, "\n6 passed\n");
}

#[test]
fn a_damaged_history_is_left_alone_and_changes_no_verdict() {
    let project = Project::new();
    let notes = "somebody's notes\n".repeat(50);
    project
        .write(DATABASE, &notes)
        .write("harness.toml", shell_suite("s", &failed("a", "test_sums", "no"), "exit 1"));
    project
        .list(json!({"test_sum": "c"}))
        .harness(&["run", "--out", "out"])
        .is(1, "warning: the run is not in the history")
        .is(1, "test_sum -> test_sums");
    project.harness(&["update", "out"]).is(2, "history.sqlite: file is not a database");
    project.harness(&["replay", "out", "--history", "gone.db"]).is(2, "gone.db: No such file");
    assert_eq!(project.read(DATABASE), notes);

    for (pragmas, complaint) in [
        ("", "not a history of the harness"),
        ("PRAGMA application_id = 0x48524e53; PRAGMA user_version = 2", "needs a newer harness"),
    ] {
        std::fs::remove_file(project.path(DATABASE)).unwrap();
        rusqlite::Connection::open(project.path(DATABASE))
            .unwrap()
            .execute_batch(&format!("CREATE TABLE t (a); {pragmas}"))
            .unwrap();
        project.harness(&["history", "import", "out"]).is(2, complaint);
    }
}

#[test]
fn a_stored_history_opens_whole() {
    let project = Project::new();
    project.write(DATABASE, std::fs::read(fixture("histories/version-1.sqlite")).unwrap());
    project
        .harness(&["history", "ring_slow"])
        .is(0, "gpu H100")
        .is(0, "| 2026-12-25 | 2026-12-25 | 1    | failed  |")
        .is(0, "timeout: Timeout");
    let again = ["reports/ctest-statuses", "runs/version-1"].map(fixture);
    project
        .harness(&["history", "import", &again[0], &again[1]])
        .is(0, "0 updated, 2 already imported");
}

#[test]
fn a_commit_is_blamed_and_not_the_driver_that_changed_beside_it() {
    let project = Project::new();
    let import = |day, commit: &str, driver: &str, tests: &[&str]| {
        project.import(day, tests, &[&format!("commit={commit}"), &format!("driver={driver}")]);
    };
    import(1, "a", "550.54", &["sum", "p2p"]);
    import(2, "b", "550.54", &["sum", "p2p"]);
    import(3, "c", "570.86", &["sum=wrong", "p2p=no access"]);
    import(4, "c", "550.54", &["sum=wrong", "p2p"]);
    import(5, "d", "570.86", &["sum=wrong", "p2p=no access"]);
    let story = |test| project.json(&["history", test]).value()["tests"][0].take();
    assert_eq!(story("sum")["turns"].as_array().unwrap().len(), 1);
    assert_eq!(story("sum")["turns"][0]["fact"], "commit");
    import(6, "e", "550.54", &["sum", "p2p"]);
    project.harness(&["history", "sum"]).is(
        0,
        "began to fail on commit c, after passing on b\n  - passed again on commit e, after failing on d",
    );
    assert!(!story("sum")["turns"].to_string().contains("driver"));
    assert_eq!(
        (&story("p2p")["turns"][0]["fact"], &story("p2p")["commits"]),
        (&json!("driver"), &json!([]))
    );
}

#[test]
fn commits_are_taken_in_the_order_of_the_checkout() {
    let project = Project::new();
    project.write(".gitignore", "*\n!state\n").git(&["init", "-q", "-b", "main"]);
    let [first, good, bad, last] = ["1", "2", "3", "4"].map(|state| commit(&project, state));
    project.git(&["checkout", "-q", "-b", "fix"]);
    let branch = commit(&project, "5");
    project.git(&["checkout", "-q", "main"]);
    let runs = [(&first, "t"), (&last, "t=no"), (&branch, "t"), (&good, "t"), (&bad, "t=no")];
    for (day, (commit, test)) in (1..).zip(runs) {
        project.import(day, &[test], &[&format!("commit={commit}")]);
    }
    assert_eq!(
        project.json(&["history", "t"]).value()["tests"][0]["commits"],
        json!([{"commit": bad, "outcome": "failed", "after": good}])
    );
}

/// With the history that an earlier harness made of `1.xml` and `2.xml`. Gives a later report too.
fn with_outdated_signatures() -> (Project, String) {
    let (project, folder) = (Project::new(), fixture("histories/outdated-signatures"));
    project.write(DATABASE, std::fs::read(format!("{folder}/history.sqlite")).unwrap());
    let report = std::fs::read_to_string(format!("{folder}/2.xml")).unwrap();
    // Whatever is taken for the cause, this report has another signature than the stored banner.
    let later =
        report.replace("06-02", "06-03").replace("\"Failed\"", "\"error: the sum is wrong\"");
    (project, later)
}

#[test]
fn an_outdated_signature_is_no_change_and_blocks_no_rename() {
    let (project, later) = with_outdated_signatures();
    let renamed = later.replace("ring_sum", "ring_sums").replace("tree_max", "tree_maxs");
    project.list(json!({"test_ring_sum": "c", "test_tree_max": "c"}));
    let renames = |report: &str| {
        let verdict = project.write("run.xml", report).json(&["replay", "run.xml"]).value();
        let renames = verdict["renames"].as_array().unwrap();
        renames.iter().map(|rename| rename["to"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(
        renames(&renamed.replace("ValueError: the size is odd", "KeyError: 7")),
        ["test_ring_sums"]
    );
    assert!(renames(&renamed.replace("failure", "error")).is_empty());
    assert_eq!(renames(&renamed), ["test_ring_sums", "test_tree_maxs"]);
    project.harness(&["update", "run.xml"]).is(0, "Rename test_ring_sum to test_ring_sums");

    project.harness(&["history", "import", "run.xml"]).is(0, "1 run added");
    project
        .harness(&["history", "test_ring_sums"])
        .is(0, "probably renamed from A::test_ring_sum (");
    let runs = project.json(&["history", "test_ring_sums"]).value()["tests"][0]["runs"].take();
    assert_eq!(runs[0]["signature"], runs[2]["signature"]);
    assert_eq!(runs[0]["outdated_signature"], "ring 1.4, error injection is off");
}

#[test]
fn a_real_change_after_an_outdated_signature_is_shown() {
    let (project, later) = with_outdated_signatures();
    project.write("run.xml", later.replace("ValueError: the size is odd", "KeyError: 7"));
    project.harness(&["history", "import", "run.xml"]).is(0, "1 run added");
    project.harness(&["history", "test_ring_sum"]).is(0, "| 2026-06-01 | 2026-06-03 | 3 ");
    project.harness(&["history", "test_tree_max"]).is(0, "the size is odd").is(0, "KeyError");
}

#[test]
fn outdated_signatures_prune_nothing_until_their_runs_are_imported_again() {
    let (project, later) = with_outdated_signatures();
    for day in 11..19 {
        project.write(format!("runs/{day}.xml"), later.replace("06-03", &format!("06-{day}")));
    }
    let entries = ["size is odd", "misaligned"].map(|message| entry(json!({"message": message})));
    project
        .list(json!({"test_tree_max": entries}))
        .harness(&["history", "import", "runs"])
        .is(0, "8 runs");
    let prune = ["update", "runs/18.xml", "--prune"];
    project.harness(&prune).is(0, "No edits");
    let import = ["history", "import", &fixture("histories/outdated-signatures")];
    project.harness(&import).is(0, "2 already imported\n4 outdated signatures replaced");
    assert!(!project.harness(&import).stdout.contains("replaced"));
    project.harness(&prune).is(0, "Retire entry 2 of test_tree_max");
}

#[test]
fn an_exit_code_that_earlier_runs_lack_is_no_change_and_blocks_no_rename() {
    let report = |day, name: &str, message: &str| {
        run_on(day, &[&format!("{name}={message}"), "test_version"])
            .replace("in the text", "opening")
    };
    let project = Project::new();
    project
        .write("1.xml", report(1, "test_ring_sum", "Failed"))
        .list(json!({"test_ring_sum": "c"}));
    project.write("2.xml", report(2, "test_ring_sums", "Failed with exit code 3"));
    project.write("3.xml", report(3, "test_ring_sums", "Failed with exit code 4"));
    project.harness(&["history", "import", "1.xml"]).is(0, "1 run added");
    project
        .harness(&["update", "2.xml"])
        .is(0, "it fails with the same error as the old test last did");
    project.harness(&["history", "import", "2.xml", "3.xml"]).is(0, "2 runs added");
    let runs = project.json(&["history", "test_ring_sums"]).value()["tests"][0]["runs"].take();
    assert_eq!(runs[0]["signature"], runs[1]["signature"]);
    assert_ne!(runs[1]["signature"], runs[2]["signature"]);
}

#[test]
fn an_outdated_signature_gives_way_to_a_better_one_and_not_to_another_error() {
    for (old, new, is_same) in [
        ("AssertionError: Scalars are not equal!", "ValueError: the size is odd", true),
        ("RuntimeError: Connection closed by peer", "ValueError: the size is odd", true),
        ("ValueError: the size is o", "ValueError: the size is odd", true),
        ("OSError: alpha has gone, says beta", "OSError: gone", true),
        ("", "Failed with exit code 3", true),
        ("AssertionError: wrong sum", "AssertionError: the rank is late", false),
        ("AssertionError", "KeyError: 7", false),
    ] {
        let project = Project::new();
        project.import(1, &["t=no"], &[]);
        let database = rusqlite::Connection::open(project.path(DATABASE)).unwrap();
        database.execute("UPDATE signatures SET text = ?", [old]).unwrap();
        project.import(2, &[&format!("t={new}")], &[]);
        let runs = project.json(&["history", "t"]).value()["tests"][0]["runs"].take();
        assert_eq!(runs[0]["signature"] == runs[1]["signature"], is_same, "{old}: {runs}");
    }
}

#[test]
fn a_secret_in_an_outdated_signature_is_not_shown() {
    let (project, token) = (Project::new(), "k3Jq8Zp1Lm5Xw9Tb7Rv2");
    project.import(1, &["t=no"], &[]);
    let database = rusqlite::Connection::open(project.path(DATABASE)).unwrap();
    database.execute("UPDATE signatures SET text = ?", [format!("refused {token}")]).unwrap();
    let mut command = project.command(&["history", "t"]);
    command.env("HF_TOKEN", token);
    assert!(!Output::of(command).is(0, "refused").stdout.contains(token));
}
