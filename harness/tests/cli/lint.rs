use crate::support::{Project, fixture, repository};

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
        .is(0, "after.json: sound");
    project.harness(&["lint"]).is(2, "known_failures.json: No such file");
    project
        .list(serde_json::json!({"t": {"category": "c", "expires": "2020-01-01"}}))
        .harness(&["lint"])
        .is(0, "warning");
    project
        .list(serde_json::json!({}))
        .harness(&["lint"])
        .is(1, "no entry uses the category \"c\"");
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
    for name in ["known-failures", "config", "record", "verdict"] {
        let file = format!("schemas/{name}.schema.json");
        let stored = std::fs::read_to_string(repository().join(&file)).unwrap();
        assert!(
            Project::new().harness(&["schema", name]).stdout == stored,
            "run: cargo run -- schema {name} > {file}"
        );
    }
}
