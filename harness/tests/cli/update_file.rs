//! How `harness update` writes.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{Project, property_cases, run_on};

fn edited(before: &[u8], options: &[&str]) -> Vec<u8> {
    let project = Project::new();
    project.write("l.json", before).write("r.xml", run_on(1, &["a=no", "b=no", "c=no"]));
    project
        .harness(&[&["update", "r.xml", "--known", "l.json", "--write"], options].concat())
        .is(0, " written");
    std::fs::read(project.path("l.json")).unwrap()
}

#[test]
fn untouched_bytes_stay() {
    let list = |tests: &str| {
        format!(
            "\n{{ \"_comment\" : \"caf\\u00e9\",\n\t\"tests\":{tests},\n\t\"categories\":{{\"x\":\"y\"}} }} "
        )
    };
    for (before, key, after) in [
        (r#"{"a":"x", "\u0062" : "x","c":"x"}"#, "a", r#"{"\u0062" : "x","c":"x"}"#),
        (r#"{ "a": "x", "b": "x" }"#, "b", r#"{ "a": "x" }"#),
        (
            "{\n\t\t\"a\": \"x\",\n\n\t\t\"b\": \"x\",\n\t\t\"c\": \"x\"\n\t}",
            "b",
            "{\n\t\t\"a\": \"x\",\n\n\t\t\"c\": \"x\"\n\t}",
        ),
        (
            "{\n\t\t\"a\": \"x\",\n\t\t\"b\": \"x\",\n\n\t\t\"c\": \"x\"\n\t}",
            "b",
            "{\n\t\t\"a\": \"x\",\n\n\t\t\"c\": \"x\"\n\t}",
        ),
        ("{ \"a\": \"x\"\n\t, \"b\": \"x\"\n\t}", "a", "{ \"b\": \"x\"\n\t}"),
    ] {
        assert_eq!(
            String::from_utf8(edited(list(before).as_bytes(), &["--retire", key])).unwrap(),
            list(after)
        );
    }
}

#[test]
fn additions_follow_the_files_layout_and_encoding() {
    let list = |tests: &str| {
        format!(
            "{{\n    \"tests\": {{\n        {tests}\n    }},\n    \"categories\": {{\"é\": \"y\"}}\n}}\n"
        )
    };
    let (short, one_line) = (
        "\"a\": \"é\",\n        \"b\": \"é\"",
        "\"a\": \"é\",\n        \"b\": {\"category\": \"é\"}",
    );
    let fields = [r#""category": "é""#, r#""kind": "failure""#, r#""message": "\\Ano$""#];
    let saves: [fn(String) -> Vec<u8>; 4] = [
        String::into_bytes,
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for (before, added) in [
        (short, format!("{{\n            {}\n        }}", fields.join(",\n            "))),
        (one_line, format!("{{{}}}", fields.join(", "))),
    ] {
        for save in saves {
            let after = edited(&save(list(before)), &["--add", "--category", "é"]);
            assert!(
                after == save(list(&format!("{before},\n        \"c\": {added}"))),
                "{}",
                String::from_utf8_lossy(&after)
            );
        }
    }
}

#[test]
fn the_file_is_replaced_whole_behind_its_link() {
    let project = Project::new();
    project.list(json!({"a": "c"})).write("r.xml", run_on(1, &["a"]));
    let (file, link) = (project.path("known_failures.json"), project.path("link.json"));
    std::os::unix::fs::symlink(&file, &link).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    let before = file.metadata().unwrap();
    project
        .harness(&["update", "r.xml", "--known", "link.json", "--retire", "a", "--write"])
        .is(0, "2 edits written");
    let after = file.metadata().unwrap();
    assert!(link.is_symlink() && after.mode() == before.mode() && after.ino() != before.ino());
    assert_eq!(project.read("link.json"), r#"{"tests":{},"categories":{}}"#);
    assert_eq!(project.path("").read_dir().unwrap().count(), 3);

    project
        .write("latin.json", b"{\"tests\": {\"a\": \"c\"},\n\"categories\": {\"c\": \"caf\xe9\"}}");
    project
        .harness(&["update", "r.xml", "--known", "latin.json", "--retire", "a", "--write"])
        .is(2, "line 2, column 25 is not UTF-8");
}

const KEYS: [&str; 7] =
    ["test_sum", "A.test_sum", "B::test_sum", "test_sums", "A.test_sums", "test_max", "test_su*"];
const TESTS: [&str; 5] = ["A.test_sum", "B.test_sum", "A.test_sums", "B.test_sums", "A.test_max"];

fn any_entry() -> impl Strategy<Value = Value> {
    let field = |values: Vec<Value>| prop::option::weighted(0.35, prop::sample::select(values));
    let fields = (
        field(vec![json!("failure"), json!("crash")]),
        field(vec![json!("late"), json!("(?m)^late$"), json!("(?m)^wrong$")]),
        field(vec![json!({"gpu": "H100"}), json!({"gpu": "A100"})]),
        field(vec![json!("2026-01-01")]),
    );
    (prop::sample::select(vec!["c", "d"]), fields).prop_map(|(category, (kind, message, when, expires))| {
        let mut entry = json!({"category": category, "kind": kind, "message": message, "when": when, "expires": expires});
        entry.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        entry
    })
}

fn any_list() -> impl Strategy<Value = Value> {
    let entries = prop::collection::vec(any_entry(), 1..3);
    prop::collection::btree_map(prop::sample::select(&KEYS[..]), entries, 0..5).prop_map(|tests| {
        let value = |(key, mut entries): (&str, Vec<Value>)| {
            entries.iter_mut().filter(|_| key.ends_with('*')).for_each(|entry| entry["match"] = json!("glob"));
            let value = match &entries[..] {
                [only] if only.as_object().unwrap().len() == 1 => only["category"].clone(),
                [only] => only.clone(),
                _ => entries.into(),
            };
            (key.to_owned(), value)
        };
        json!({"tests": tests.into_iter().map(value).collect::<serde_json::Map<_, _>>(), "categories": {"c": "", "d": ""}})
    })
}

fn any_run() -> impl Strategy<Value = Vec<String>> {
    let outcome =
        prop::option::weighted(0.7, prop::sample::select(vec!["", "", "=late", "=wrong", "=skip"]));
    prop::collection::vec(outcome, TESTS.len()).prop_map(|outcomes| {
        TESTS
            .iter()
            .zip(outcomes)
            .filter_map(|(test, outcome)| Some(format!("{test}{}", outcome?)))
            .chain(["always".into()])
            .collect()
    })
}

proptest! {
    #![proptest_config(property_cases(120))]

    #[test]
    fn update_adds_no_lint_fault_and_no_unexpected_failure(
        list in any_list(),
        is_pretty: bool,
        runs in prop::collection::vec((any_run(), prop::sample::select(vec!["gpu=H100", "gpu=A100"])), 1..5),
        options in prop::sample::subsequence(vec!["--add", "--prune", "--narrow"], 0..=3),
    ) {
        let project = Project::new();
        project.write("known_failures.json", if is_pretty { format!("{list:#}") } else { list.to_string() });
        for (day, (tests, fact)) in (1..).zip(&runs) {
            project.import(day, &tests.iter().map(String::as_str).collect::<Vec<_>>(), &[fact]);
        }
        let last = ["run.xml", "--fact", runs[runs.len() - 1].1];
        let state = || {
            let faults = project.harness(&["lint"]).stdout.matches(": error: ").count();
            (faults, project.json(&[&["replay"], &last[..]].concat()).value()["counts"]["unexpected"].as_u64().unwrap())
        };
        let before = state();
        project.harness(&[&["update", "--write"], &last[..], &options].concat()).is(0, "edit");
        let after = state();
        prop_assert!(after.0 <= before.0 && after.1 <= before.1, "{:?} became {:?}", before, after);
    }
}
