//! Which runs `update` believes, and what it makes of tests and entries that come and go.

mod coverage;

use serde_json::{Value, json};

use crate::support::{Output, Project, entry, run_on};

/// Its test `t` fails while the file `state` holds `broken`.
const SUITE: &str = r#"[[suite]]
name = 's'
kind = 'command'
command = ['sh', '-c', '''
failure=; grep -q broken state && failure='<failure message="no split"/>'
name=t; grep -q gone state && name=other
echo "<testsuite><testcase name='u'/><testcase name='$name'>$failure</testcase></testsuite>" > "$HARNESS_REPORT"
test -z "$failure"
''']
"#;

/// A repository whose `main` has the listed failure.
fn repository() -> Project {
    let project = Project::new();
    project.write("harness.toml", SUITE).write(".gitignore", ".harness\nruns\nclone\n");
    project.list(json!({"t": "c"})).git(&["init", "-q", "-b", "main"]);
    commit(&project, "broken");
    project
}

pub fn commit(project: &Project, state: &str) -> String {
    project.write("state", state).git(&["add", "-A"]);
    project.git(&["commit", "-q", "--allow-empty", "-m", state]);
    project.git(&["rev-parse", "HEAD"])
}

fn run(project: &Project, names: &[&str]) {
    for name in names {
        project.harness(&["run", "--out", &format!("runs/{name}")]).is(0, "PASSED");
    }
}

/// Updates the list of a new clone, with the project's history.
fn update_in_clone(project: &Project, options: &[&str], run: &str) -> Output {
    let _ = std::fs::remove_dir_all(project.path("clone"));
    let url = format!("file://{}", project.path("").display());
    project
        .git(&[&["clone", "-q", "--single-branch", "-b", "main", &url, "clone"], options].concat());
    let history = ".harness/history.sqlite";
    project.harness(&[
        "update",
        run,
        "--config",
        "clone/harness.toml",
        "--known",
        "clone/known_failures.json",
        "--history",
        history,
    ])
}

#[test]
fn passes_on_a_branch_count_only_once_it_is_merged() {
    for merge in ["--no-ff", "--squash"] {
        let project = repository();
        run(&project, &["nightly"]);
        project.git(&["checkout", "-q", "-b", "fix"]);
        commit(&project, "fixed");
        run(&project, &["fix-1", "fix-2"]);
        project.harness(&["update", "runs/fix-2"]).is(0, "Retire t");

        project.git(&["checkout", "-q", "main"]);
        for given in ["runs/nightly", "runs/fix-2"] {
            project.harness(&["update", given]).is(0, "No edits").is(0, "on other branches");
            update_in_clone(&project, &[], given).is(0, "No edits");
            update_in_clone(&project, &["--depth=1"], given).is(0, "No edits");
        }
        project.harness(&["update", "runs/fix-1", "runs/fix-2", "--no-history"]).is(0, "No edits");
        project.git(&["merge", "-q", merge, "-m", "Merge", "fix"]);
        commit(&project, "fixed");
        project.harness(&["update", "runs/nightly"]).is(0, "Retire t");
    }
}

#[test]
fn a_shallow_clone_retires_by_the_given_run_and_those_before_it() {
    let project = repository();
    run(&project, &["1"]);
    project.git(&["checkout", "-q", "-b", "fix"]);
    for night in ["2", "3"] {
        commit(&project, &format!("fixed {night}"));
        run(&project, &[night]);
    }
    project.git(&["checkout", "-q", "main"]);
    commit(&project, "still broken");
    update_in_clone(&project, &["--depth=1"], "runs/1").is(0, "No edits");
    project.git(&["reset", "-q", "--hard", "fix"]);
    update_in_clone(&project, &["--depth=1"], "runs/3").is(0, "Retire t");
    commit(&project, "fixed, and not yet tested");
    update_in_clone(&project, &["--depth=1"], "runs/3").is(0, "Retire t");
}

#[test]
fn passes_with_uncommitted_edits_or_on_older_commits_do_not_count() {
    let project = repository();
    run(&project, &["nightly"]);
    run(project.write("state", "fixed"), &["edit-1", "edit-2"]);
    project.git(&["checkout", "-q", "state"]);
    for given in ["runs/nightly", "runs/edit-2", "runs/edit-2/junit.xml"] {
        project.harness(&["update", given]).is(0, "No edits");
    }

    let project = repository();
    let good = commit(&project, "fine");
    commit(&project, "broken again");
    run(&project, &["nightly"]);
    project.git(&["checkout", "-q", "-b", "old", &good]);
    run(&project, &["bisect-1", "bisect-2"]);
    project.write("notes", "unrelated");
    commit(&project, "fine");
    run(&project, &["old-1", "old-2"]);
    project.git(&["checkout", "-q", "main"]);
    project.git(&["merge", "-q", "-m", "Merge", "old"]);
    project.harness(&["update", "runs/nightly"]).is(0, "No edits");
}

#[test]
fn a_git_that_fails_retires_nothing() {
    let project = repository();
    commit(&project, "fixed");
    run(&project, &["1", "2"]);
    project.harness(&["update", "runs/2"]).is(0, "Retire t");
    project.write(".git/config", "[broken");
    project.harness(&["update", "runs/2"]).is(0, "git cannot list").is(0, "No edits");
}

#[test]
fn a_branch_neither_prunes_nor_narrows() {
    let project = repository();
    for _ in 0..2 {
        project.harness(&["run", "--fact", "backend=hip"]).is(0, "1 known");
    }
    project.git(&["checkout", "-q", "-b", "work"]);
    commit(&project, "fixed");
    for out in ["runs/1", "runs/2"] {
        project.harness(&["run", "--fact", "backend=cuda", "--out", out]).is(0, "PASSED");
    }
    commit(&project, "gone");
    run(&project, &["gone"]);
    let narrow = ["update", "runs/2", "--narrow"];
    let prune = ["update", "runs/gone", "--prune", "--no-history"];
    project.harness(&narrow).is(0, "Narrow t to backend hip");
    project.harness(&prune).is(0, "Prune t");
    project.git(&["checkout", "-q", "main"]);
    project.harness(&narrow).is(0, "No edits");
    project.harness(&prune).is(0, "only in runs of other commits").is(0, "No edits");
}

/// Imports a run for each letter, with the fact at that place. `p` passes, `r` passes on a retry,
/// and any other letter is a message. The last is in `run.xml`.
fn with_runs(outcomes: &str, facts: &[&str]) -> Project {
    let project = Project::new();
    for ((day, outcome), place) in (1..).zip(outcomes.chars()).zip(0..) {
        let xml = match outcome {
            'p' => run_on(day, &["t"]),
            'r' => run_on(day, &["t=no f"]).replace("failure", "flakyFailure"),
            letter => run_on(
                day,
                &[&format!("t=ValueError: the cause is {}", letter.to_string().repeat(4))],
            ),
        };
        let fact = facts.get(place).or(facts.last()).unwrap_or(&"gpu=H100");
        project
            .write("run.xml", xml)
            .harness(&["history", "import", "run.xml", "--fact", fact])
            .is(0, "1 run added");
    }
    project
}

fn listed(project: &Project) -> Value {
    serde_json::from_str::<Value>(&project.read("known_failures.json")).unwrap()["tests"].take()
}

#[test]
fn a_test_that_fails_only_at_times_is_added_as_flaky() {
    let cases: [(&str, &[&str], bool); 12] = [
        ("pf", &["commit=a"], true),
        ("pfpf", &[], true),
        ("fpppf", &[], true),
        ("prpf", &[], true),
        ("ff", &["commit=a"], false),
        ("pppf", &[], false),
        ("ppff", &["commit=a", "commit=a", "commit=b"], false),
        ("ppfff", &["commit=a"], false),
        ("fffpppfff", &[], false),
        // It was flaky, and now fails for another reason in every run.
        ("pfpfpggg", &[], false),
        ("pfpf", &["gpu=H100", "gpu=A100", "gpu=H100", "gpu=A100"], false),
        ("pfpf", &["driver=550.1", "driver=570.1", "driver=550.1", "driver=570.1"], false),
    ];
    for (outcomes, facts, is_flaky) in cases {
        let project = with_runs(outcomes, facts);
        project.harness(&["update", "run.xml", "--add", "--write"]).is(0, "Add t");
        assert_eq!(listed(&project)["t"]["flaky"] == true, is_flaky, "{outcomes} {facts:?}");
    }
}

#[test]
fn an_unmarked_entry_of_a_flaky_test_outlasts_lucky_passes() {
    for (outcomes, result) in [
        ("fpfpfppp", "it fails intermittently, so mark it `flaky`"),
        ("rpp", "it fails intermittently"),
        ("fpfpfpppppppppppp", "Retire t"),
        ("ppffpp", "Retire t"),
    ] {
        with_runs(outcomes, &[])
            .list(json!({"t": "c"}))
            .harness(&["update", "run.xml"])
            .is(0, result);
    }
}

#[test]
fn an_entry_that_excuses_nothing_is_proposed_and_pruned() {
    let [a, b, c] = ["aaaa", "bbbb", "cccc"].map(|word| entry(json!({"message": word})));
    for (outcomes, left) in [
        ("abbbbbbbbbb", json!([b])),
        ("abcbcbcbcbc", json!([b, c])),
        ("abbbbbbbbb", json!([a, b])),
        ("bbbabbbbbbbbbb", json!([a, b])),
        // No entry fits that run's signature, so its text may have needed any.
        ("bbbbbbxbbbbb", json!([a, b])),
    ] {
        let entries = if outcomes.contains('c') { json!([a, b, c]) } else { json!([a, b]) };
        let project = with_runs(outcomes, &[]);
        let shown = project.list(json!({"t": entries})).harness(&["update", "run.xml", "--write"]);
        let is_proposed =
            shown.is(0, "No edits").stdout.contains("Retire entry 1 of t: this entry");
        assert_eq!(is_proposed, left != entries, "{outcomes}");
        project.harness(&["update", "run.xml", "--prune", "--write"]).is(0, "");
        assert_eq!(listed(&project)["t"], left, "{outcomes}");
    }
}

#[test]
fn an_entry_stays_if_a_signature_may_hide_its_use() {
    let case = |message: &str| {
        format!("<testcase classname='A' name='t'><failure message='{message}'/></testcase>")
    };
    let (usual, teardown) = (case("rank 1 is late"), case("the port is in use"));
    for (message, rare) in
        [("rank 2 is late", case("rank 2 is late")), ("port is in use", usual.clone() + &teardown)]
    {
        let project = Project::new();
        for day in 10..22 {
            let cases = if day == 18 { &rare } else { &usual };
            project.write(
                format!("runs/{day}.xml"),
                format!("<testsuite timestamp='2026-06-{day}'>{cases}</testsuite>"),
            );
        }
        project.harness(&["history", "import", "runs"]).is(0, "12 runs added");
        let entries = ["rank 1 is late", message].map(|message| entry(json!({"message": message})));
        project
            .list(json!({"t": entries}))
            .harness(&["update", "runs/21.xml", "--prune"])
            .is(0, "No edits");
    }
}

#[test]
fn a_respelt_parameter_is_a_rename_and_another_value_is_not() {
    let project = Project::new();
    project.list(json!({"test_sum[fp16]": "c"}));
    project.write(
        "run.xml",
        run_on(1, &["test_sum[float16]=no", "test_sum[bfloat16]=no", "test_sum[float32]"]),
    );
    project.harness(&["update", "run.xml"]).is(0, "Rename test_sum[fp16] to test_sum[float16]");
    project.write("run.xml", run_on(1, &["test_sum[bfloat16]=no"]));
    project.harness(&["update", "run.xml"]).is(0, "No edits");
}

#[test]
fn a_rename_needs_an_entry_for_each_error() {
    let project = Project::new();
    let log = "error: the sum is wrong\nerror: the buffer is misaligned";
    project.write("run.xml", run_on(1, &["test_ring_sums=Failed"]).replace("in the text", log));
    let [sum, buffer] =
        ["sum is wrong", "misaligned"].map(|words| entry(json!({"message": words})));
    let update =
        |entries| project.list(json!({"test_ring_sum": entries})).harness(&["update", "run.xml"]);
    update(json!([sum])).is(0, "No edits");
    update(json!([sum, buffer])).is(0, "Rename test_ring_sum to test_ring_sums");
}

#[test]
fn an_entry_stays_while_one_error_of_a_failure_needs_it() {
    let (usual, rare) = ("error: the sum is wrong", "error: 7 buffers are misaligned");
    for (day_of_use, result) in [(18, "No edits"), (21, "No edits"), (0, "Retire entry 2 of t")] {
        let project = Project::new();
        for day in 10..22 {
            let log = if day == day_of_use { &format!("{usual}\n{rare}") } else { usual };
            let report = run_on(day, &["t=Failed"]).replace("in the text", log);
            project.write(format!("runs/{day}.xml"), report);
        }
        project.harness(&["history", "import", "runs"]).is(0, "12 runs added");
        let entries = [usual, r"^error: \d (?:buffers|pages) are"]
            .map(|words| entry(json!({"message": words})));
        project.list(json!({"t": entries}));
        project.harness(&["update", "runs/21.xml", "--prune"]).is(0, result);
    }
}

#[test]
fn added_entries_that_differ_only_in_their_context_both_stay() {
    let project = Project::new();
    for day in 10..23 {
        let last_words = if day % 2 == 0 { "opening the ring" } else { "closing the tree" };
        let log = format!("error injection is off\n{last_words}");
        project.write("run.xml", run_on(day, &["t=Failed"]).replace("in the text", &log));
        project.harness(&["history", "import", "run.xml"]).is(0, "1 run added");
        if day < 12 {
            project.harness(&["update", "run.xml", "--add", "--write"]).is(0, "Add t");
        }
    }
    project.harness(&["update", "run.xml", "--prune"]).is(0, "No edits");
}
