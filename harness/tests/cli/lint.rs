use serde_json::json;

use crate::support::{Project, entry, fixture, repository};

#[test]
fn every_fault_has_its_place_and_a_fix() {
    let project = Project::new();
    project.write(
        "shape.json",
        r#"{
  "tests": {
    "a": {"category": "slow", "knid": "crash"},
    "b": [{"category": "slow", "kind": "timout", "expires": "31/03/2027"}],
    "c": {"flaky": "yes"},
    "d/é": 7,
    "e": [],
    "f": {"category": "slow", "when": {"torch": 2.16}, "match": "globe", "blocks": -1}
  },
  "categories": {"slow": {"description": "x", "ower": "y"}},
  "comment": ""
}"#,
    );
    project.write(
        "meaning.json",
        r#"{
  "tests": {
    "a": "slow_init",
    "a": "slow_int",
    "b": {"category": "unheard_of", "message": "(open", "when": {"torch": ">=new"}},
    "c": {"category": "slow_init", "expires": "2026-01-31"}
  },
  "categories": {"slow_init": "x", "unused": "y"}
}"#,
    );
    project
        .write("comma.json", "{\"tests\": {\"a\": \"b\",\n}}")
        .write("comment.json", "{\n  // why\n}");
    project.write("merge.json", "{\n<<<<<<< HEAD\n}").write("empty.json", "");
    let files =
        ["shape.json", "meaning.json", "comma.json", "comment.json", "merge.json", "empty.json"];
    let output = project.harness(&[&["lint", "--as-of", "2026-02-01"], &files[..]].concat());
    assert_eq!(output.code, 1);
    insta::assert_snapshot!(output.stdout);
}

#[test]
fn exit_codes() {
    let project = Project::new();
    project
        .harness(&[
            "lint",
            &fixture("torch-rename/before.json"),
            &fixture("torch-rename/after.json"),
        ])
        .is(0, "after.json: valid");
    project.harness(&["lint"]).is(2, "known_failures.json: No such file");
    project
        .list(json!({"t": {"category": "c", "expires": "2020-01-01"}}))
        .harness(&["lint"])
        .is(0, "warning");
    project.list(json!({})).harness(&["lint"]).is(1, "no entry uses the category \"c\"");
}

#[test]
fn patterns_that_match_anything_are_faults() {
    for (key, fields, code, text) in [
        ("*", json!({"match": "glob"}), 1, "error: the key \"*\" matches any test"),
        ("test_*", json!({"match": "glob", "kind": "timeout"}), 1, "matches any test"),
        ("*::*", json!({"match": "glob"}), 1, "matches any test"),
        (r"\w+|x", json!({"match": "regex"}), 1, "matches any test"),
        ("*", json!({"match": "glob", "message": "no GPU"}), 0, "warning: the key"),
        ("*", json!({"match": "glob", "suite": "fp8"}), 0, "warning: the key"),
        ("t", json!({"message": ""}), 1, "matches any failure"),
        ("t", json!({"message": "late|"}), 1, "matches any failure"),
        ("t", json!({"message": "(?s)^.+$"}), 1, "matches any failure"),
        ("t", json!({"message": "(a{1000}){1000}"}), 1, "repeats too much"),
        ("*", json!({}), 0, ": valid"),
        ("test_fp8_*", json!({"match": "glob", "message": ".*Error"}), 0, ": valid"),
    ] {
        Project::new().list(json!({key: entry(fields)})).harness(&["lint"]).is(code, text);
    }
}

#[test]
fn an_entry_that_another_makes_pointless_is_a_fault() {
    let glob = entry(json!({"match": "glob"}));
    let pair = |broad, narrow| json!({"t": [entry(narrow), entry(broad)]});
    let when = |fact: &str, wanted: serde_json::Value| json!({"when": {fact: wanted}});
    for (tests, shadower) in [
        (json!({"Class.t": entry(json!({"kind": "crash"})), "t": "c"}), Some("\"t\"")),
        (json!({"A.t": "c", "A::t": "c"}), Some("\"A.t\"")),
        (json!({"t_fp8_sum": "c", "t_fp8_*": glob}), Some("\"t_fp8_*\"")),
        (json!({"t_fp8_*": glob, "t_*": glob}), Some("\"t_*\"")),
        (pair(json!({}), json!({})), Some("its entry 1")),
        (pair(json!({"message": "late"}), json!({"message": "too late$"})), Some("its entry 2")),
        (
            pair(when("torch", json!(">=2.16")), when("torch", json!(">=2.17,<3"))),
            Some("its entry 2"),
        ),
        (
            pair(when("gpu", json!(["H100", "A100"])), when("gpu", json!("NVIDIA H100"))),
            Some("its entry 2"),
        ),
        (json!({"A.t": "c", "B.t": "c"}), None),
        (json!({"t_?": glob, "t_*x": glob}), None),
        (json!({"ring.copy": "c", "copy": "c"}), None),
        (json!({"t_a*": glob, "t_a_module.Class.u": "c"}), None),
        (json!({"t": entry(json!({"kind": "timeout"})), "Class.t": "c"}), None),
        (json!({"t": "c", "Class.t": entry(json!({"blocks": 3}))}), None),
        (pair(when("torch", json!(">=2.16,<2.18")), when("torch", json!(">=2.17"))), None),
        (pair(json!({"expires": "2999-01-01"}), json!({"kind": "crash"})), None),
    ] {
        let output = Project::new().list(tests).harness(&["lint"]);
        match shadower {
            Some(shadower) => assert_eq!(
                output.is(1, &format!("is shadowed by {shadower},")).stdout.lines().count(),
                2
            ),
            None => drop(output.is(0, ": valid")),
        }
    }
}

#[test]
fn lists_saved_on_windows_read_as_clean_ones_do() {
    let text = "\u{feff}{\r\n\"tests\": {\"größe\": \"x\"},\r\n\"categories\": {}}";
    for bytes in
        [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        Project::new()
            .write("l.json", bytes)
            .harness(&["lint", "l.json"])
            .is(1, "l.json:2:20: error: the category \"x\"");
    }
}

#[test]
fn schemas_are_in_step_with_the_types() {
    for entry in repository().join("schemas").read_dir().unwrap() {
        let file = format!("schemas/{}", entry.unwrap().file_name().display());
        let name = &file["schemas/".len()..file.len() - ".schema.json".len()];
        let stored = std::fs::read_to_string(repository().join(&file)).unwrap();
        assert!(
            Project::new().harness(&["schema", name]).stdout == stored,
            "run: cargo run -- schema {name} > {file}"
        );
    }
}

#[test]
fn deny_requires_a_cause_an_owner_a_ticket_or_a_message() {
    let project = Project::new();
    let list = |entry: &str, category: &str| {
        let text = format!(
            "{{\"tests\": {{\"t\": {{\"category\": \"c\"{entry}}}}},\n\"categories\": {{\"c\": {category}}}}}"
        );
        project.write("known_failures.json", text)
    };
    list(r#", "owner": " ""#, r#""The cause is not yet stated. Added for a crash""#);
    project
        .harness(&["lint"])
        .is(0, "2:16: warning: the category \"c\" has no stated cause, for \"t\"");
    for (what, fault) in [
        ("no-cause", "error: the category \"c\" has no stated cause"),
        ("no-owner", "error: the category \"c\" has no owner"),
        ("ticket", "error: the category \"c\" has no ticket"),
        ("no-message", "1:12: error: the entry for \"t\" has no message"),
    ] {
        project.harness(&["lint", "--deny", what]).is(1, fault);
    }
    list(
        r#", "owner": "ada", "message": "wrong sum""#,
        r#"{"description": "It overflows", "issue": "X-1"}"#,
    );
    let all = project.harness(&["lint", "--deny", "no-cause,no-owner,no-ticket,no-message"]);
    assert_eq!((all.code, &*all.stdout), (0, "known_failures.json: valid\n"));
}
