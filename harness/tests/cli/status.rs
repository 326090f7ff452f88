//! `harness status`.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::{Project, entry, report, shell_suite};

const TODAY: [&str; 2] = ["--as-of", "2026-07-01"];

fn status(project: &Project, options: &[&str]) -> Value {
    project.json(&[&["status"], &TODAY[..], options].concat()).value()
}

/// Each item's `fields`, joined by spaces.
fn rows(items: &Value, fields: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let row =
        |item: &Value| Vec::from_iter(fields.iter().map(|field| text(&item[field]))).join(" ");
    items.as_array().unwrap().iter().map(row).collect()
}

fn commit_on(project: &Project, day: &str) -> String {
    project.git(&["add", "--all"]);
    let mut git = std::process::Command::new("git");
    git.args([
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "--quiet",
        "--allow-empty",
        "-m",
        day,
    ]);
    assert!(
        git.current_dir(project.path(""))
            .env("GIT_COMMITTER_DATE", format!("{day}T12:00:00Z"))
            .status()
            .unwrap()
            .success()
    );
    project.git(&["rev-parse", "HEAD"])
}

fn list_of(keys: &[&str]) -> Value {
    Value::Object(keys.iter().map(|key| (key.to_string(), json!("c"))).collect())
}

#[test]
fn entries_are_counted_by_owner_and_category_and_named_for_what_they_lack() {
    let list = json!({
        "tests": {
            "a": {"category": "net", "message": "refused", "expires": "2026-07-20"},
            "b": [{"category": "net", "owner": "ada", "expires": "2026-06-30", "suite": "x"}, {"category": "new", "suite": "y"}],
            "c": {"category": "net", "skip": true, "expires": "2026-12-01"},
        },
        "categories": {
            "net": {"description": "The switch drops packets", "owner": "team-net", "issue": "NET-1"},
            "new": "The cause is not yet stated. Added for a crash",
        },
    });
    let project = Project::new();
    project.harness(&["status"]).is(2, "there is no known_failures.json and no history");
    project.write("known_failures.json", list.to_string());
    let found = status(&project, &[]);
    assert_eq!(rows(&found["by_owner"], &["name", "entries"]), ["team-net 2", "ada 1", "null 1"]);
    assert_eq!(rows(&found["by_category"], &["name", "entries"]), ["net 3", "new 1"]);
    for (field, keys) in [
        ("expired", json!(["b"])),
        ("expiring", json!(["a"])),
        ("without_cause", json!(["b"])),
        ("without_owner", json!(["b"])),
        ("without_ticket", json!(["b"])),
        ("without_message", json!(["b"])),
    ] {
        assert_eq!(found[field], keys, "{field}");
    }
    assert_eq!(status(&project, &["--expiring", "200"])["expiring"], json!(["a", "c"]));
    let text = project.harness(&[&["status"], &TODAY[..]].concat());
    insta::assert_snapshot!(text.is(0, "4 entries, 1 with skip, 1 expired").stdout);
}

#[test]
fn an_age_comes_from_git_through_renames_rewrites_and_bad_merges() {
    let project = Project::new();
    project.git(&["init", "--quiet"]);
    let filler: Vec<_> = (0..30).map(|number| format!("test_{number}")).collect();
    let write = |name: &str, keys: &[&str]| {
        let keys = [keys, &Vec::from_iter(filler.iter().map(String::as_str))].concat();
        let list = json!({"tests": list_of(&keys), "categories": {"c": "a cause"}});
        project.write(name, format!("{list:#}"));
    };
    write("old name.json", &["old", "back"]);
    commit_on(&project, "2025-01-10");
    project.git(&["mv", "old name.json", "known_failures.json"]);
    commit_on(&project, "2025-09-01");
    write("known_failures.json", &["spring", "old"]);
    commit_on(&project, "2026-03-01");
    project.write("known_failures.json", "<<<<<<< HEAD");
    commit_on(&project, "2026-06-01");
    project
        .list(json!({"old": entry(json!({"message": "tightened"})), "spring": "c", "back": "c"}));
    commit_on(&project, "2026-06-28");
    project.list(list_of(&["old", "spring", "back", "fresh"]));

    let found = status(&project, &[]);
    let ages =
        ["old 2025-01-10 537", "spring 2026-03-01 122", "back 2026-06-28 3", "fresh null null"];
    assert_eq!(rows(&found["entries"], &["key", "added", "age_days"]), ages);
    let groups = rows(&found["by_age"], &["name", "entries"]);
    let filled: Vec<_> = groups.iter().filter(|group| !group.ends_with(" 0")).collect();
    assert_eq!(filled, ["not committed 1", "under a week 1", "3 to 6 months 1", "over a year 1"]);
    assert_eq!(
        rows(&found["list_sizes"], &["day", "keys"]),
        ["2025-01-10 32", "2026-03-01 32", "2026-06-28 3"]
    );

    let shallow = Project::new();
    shallow.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        &format!("file://{}", project.path("").display()),
        ".",
    ]);
    shallow.harness(&["status"]).is(0, "the clone is shallow, so entries may be older");
}

#[test]
fn a_list_with_more_versions_than_are_read_has_exact_age_groups() {
    let (project, mut keys) = (Project::new(), Vec::new());
    project.git(&["init", "--quiet"]);
    for day in 1..=30 {
        keys.push(format!("t{day}"));
        let tests = list_of(&Vec::from_iter(keys.iter().map(String::as_str)));
        let list = json!({"tests": tests, "categories": {"c": "a cause"}}).to_string();
        project
            .write("known_failures.json", list + &" ".repeat(if day < 30 { 5 << 20 } else { 0 }));
        commit_on(&project, &format!("2026-06-{day:02}"));
    }
    let found = status(&project, &[]);
    assert_eq!(rows(&found["by_age"], &["entries"])[..3], ["6", "23", "1"]);
    assert!(found["notes"][0].as_str().unwrap().contains("of its 30 daily versions were read"));
}

#[test]
fn each_suite_s_own_list_is_included() {
    let project = Project::new();
    let own = json!({"tests": list_of(&["b"]), "categories": {"c": "a cause"}});
    project.write("harness.toml", shell_suite("s", "", "") + "known = 'own.json'");
    project.list(list_of(&["a"])).write("own.json", own.to_string());
    assert_eq!(
        rows(&status(&project, &[])["entries"], &["key", "list"]),
        ["a known_failures.json", "b own.json"]
    );
}

#[test]
fn the_history_gives_rates_time_and_the_trend() {
    let project = Project::new();
    project.list(json!({"slow": "c", "broke": entry(json!({"when": {"gpu": "A100"}}))}));
    for day in 1..=12 {
        let case = |name: &str, seconds: u32, fails: bool| {
            let failure = if fails { "<failure message='wrong sum'/>" } else { "" };
            format!("<testcase classname='A' name='{name}' time='{seconds}'>{failure}</testcase>")
        };
        let cases = [
            case("slow", 30, true),
            case("half", 1, day % 2 == 0),
            case("quarter", 1, day % 4 == 1),
            case("broke", 8, day > 8),
        ];
        project.write("run.xml", report(&cases.concat()).replace("06-15", &format!("06-{day:02}")));
        project
            .harness(&["history", "import", "run.xml", "--fact", "gpu=H100"])
            .is(0, "1 run added");
    }
    let found = status(&project, &[]);
    let flakiest = rows(&found["flakiest"], &["name", "failures", "runs", "rate", "platform"]);
    assert_eq!(flakiest, ["half 6 12 0.5 gpu H100", "quarter 3 12 0.25 gpu H100"]);
    let totals = json!({"runs": 12, "tests": 48, "known_failures": 12, "other_failures": 13, "flaky": 0, "seconds": 480.0, "known_seconds": 360.0});
    assert_eq!(found["history"], totals);
    assert_eq!(
        rows(&found["entries"], &["key", "failures", "seconds"]),
        ["slow 12 360.0", "broke 0 0.0"]
    );
    assert_eq!(rows(&found["trend"], &["other_failures"]).concat(), "110111012212");
    for format in ["text", "markdown"] {
        let page = project.harness(&["status", "--format", format]);
        page.is(0, "known failures took 6 min 0 s in 12 runs, 75% of the tests' time")
            .is(0, "6 of 12")
            .is(0, "2026-06-12");
    }
}

#[test]
fn a_bug_on_another_branch_is_no_flake() {
    let project = Project::new();
    project.list(json!({})).git(&["init", "--quiet", "--initial-branch=main"]);
    let main = commit_on(&project, "2026-06-01");
    project.git(&["switch", "--quiet", "--create", "topic"]);
    let topic = commit_on(&project, "2026-06-02");
    project.git(&["switch", "--quiet", "main"]);
    for day in 1..=8 {
        let (commit, test) = if day % 3 == 0 { (&topic, "t=wrong sum") } else { (&main, "t") };
        project.import(day, &[test], &[&format!("commit={commit}")]);
    }
    assert_eq!(status(&project, &[])["flakiest"], json!([]));
    project.import(9, &["t"], &[&format!("commit={topic}")]);
    assert_eq!(rows(&status(&project, &[])["flakiest"], &["failures", "runs"]), ["2 3"]);
}

#[test]
fn a_command_tells_which_tickets_are_closed() {
    let project = Project::new();
    let script = "#!/bin/sh\necho \"$2\" >> asked\ncase $2 in X-1) echo CLOSED;; X-2) echo 'In Progress';; X-3) echo '{\"state\": 1}';; *) echo no such ticket >&2; exit 4;; esac";
    project.write("state", script);
    std::fs::set_permissions(project.path("state"), PermissionsExt::from_mode(0o755)).unwrap();
    let with = |issue: &str| entry(json!({"issue": issue}));
    project.list(json!({"a": with("X-1"), "b": with("X-2"), "c": with("X-1"), "d": "c"}));
    for command in ["./state view {issue}", "./state view"] {
        let output = project.harness(&["status", "--ticket-command", command]);
        output.is(
            0,
            "Closed tickets that entries still name (1):\n  - X-1: CLOSED\n    * a\n    * c\n",
        );
        assert_eq!(project.take_words("asked").len(), 2);
    }

    project.list(json!({"a": with("X-3"), "b": with("$(touch made)"), "c": with("--help")}));
    let output = project.harness(&["status", "--ticket-command", "./state view"]);
    output
        .is(3, "must print only a state")
        .is(3, "no such ticket")
        .is(3, "would take for an option");
    assert!(!project.path("made").exists());
    project.harness(&["status", "--ticket-command", "./absent"]).is(3, "could not run `./absent`");
    project.harness(&["status", "--ticket-command", "./state {issue} | head"]).is(2, "no shell");
    project
        .harness(&["status", "--ticket-command", "sh -c 'echo {issue}'"])
        .is(2, "must not become code");
}
