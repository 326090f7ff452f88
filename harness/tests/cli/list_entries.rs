//! Which failures an entry excuses.

use serde_json::{Value, json};

use crate::support::{Output, Project, entry, failed, fixture, passed, report};

fn replay(cases: &str, tests: Value, options: &[&str]) -> Output {
    Project::new()
        .write("r.xml", report(cases))
        .list(tests)
        .json(&[&["replay", "r.xml"], options].concat())
}

#[test]
fn a_key_is_a_name_with_any_trailing_part_of_its_class() {
    let case = failed("pkg.test_mod.Class", "test_x[a.b::*]", "no");
    for (key, matching, code) in [
        ("test_x[a.b::*]", "literal", 0),
        ("Class.test_x[a.b::*]", "literal", 0),
        ("pkg.test_mod.Class::test_x[a.b::*]", "literal", 0),
        ("lass.test_x[a.b::*]", "literal", 1),
        ("test_mod.test_x[a.b::*]", "literal", 1),
        (".test_x[a.b::*]", "literal", 1),
        ("test_x", "literal", 1),
        ("test_*", "literal", 1),
        ("test_?[*]", "glob", 0),
        ("Class.test_*", "glob", 0),
        ("test_mod*", "glob", 1),
        (r"test_[xy]\[.*", "regex", 0),
        ("test_x", "regex", 1),
    ] {
        assert_eq!(
            replay(&case, json!({key: entry(json!({"match": matching}))}), &[]).code,
            code,
            "{key}"
        );
    }
}

#[test]
fn an_entry_must_fit_in_every_field() {
    let case = failed("a", "t", "wrong sum");
    let options = ["--suite", "c10d", "--fact", "gpu=NVIDIA H100", "--fact", "torch=2.9.1"];
    for (fields, objection) in [
        (
            json!({"suite": "c10d", "kind": "failure", "message": "wrong (sum|mean)", "when": {"gpu": ["H200", "H100"]}}),
            None,
        ),
        (json!({"message": "in the text", "expires": "2026-06-15"}), None),
        (json!({"suite": "rust"}), Some("it is for suite")),
        (json!({"kind": "timeout"}), Some("the entry requires kind timeout, and this is failure")),
        (json!({"message": "^sum"}), Some("the entry requires a message that matches /^sum/")),
        (
            json!({"when": {"gpu": "H100", "torch": ">=2.16"}}),
            Some("the entry requires torch >=2.16"),
        ),
        (json!({"when": {"gpus": 8}}), Some("the run has no such fact")),
        (json!({"expires": "2026-06-14"}), Some("it expired after 2026-06-14")),
    ] {
        replay(&case, json!({"t": entry(fields)}), &options)
            .is(objection.is_some().into(), objection.unwrap_or("\"known\":1"));
    }
    replay(
        &case,
        json!({"t": [entry(json!({"kind": "crash"})), entry(json!({"kind": "failure"}))]}),
        &[],
    )
    .is(0, "\"known\":1");
    replay(
        &case,
        json!({"t": entry(json!({"expires": "2026-06-15"}))}),
        &["--as-of", "2026-06-16"],
    )
    .is(1, "expired");
}

#[test]
fn no_pattern_excuses_an_error_that_hides_tests() {
    for (case, why) in [
        ("pytest-collection-continue", "needs an entry with the file's own name"),
        ("pytest-internal-error", "cannot be excused"),
        ("gtest-env-teardown", "cannot be excused"),
    ] {
        let project = Project::new();
        project.list(json!({"*": entry(json!({"match": "glob"})), "gone": "c"}));
        let output = project.json(&["replay", &fixture(&format!("reports/{case}"))]);
        assert_eq!(output.is(1, why).value()["stale"], json!([]));
    }
}

#[test]
fn blocks_accepts_that_many_tests_after_a_known_failure() {
    for (blocks, code) in [(0, 3), (1, 3), (2, 0)] {
        let project = Project::new();
        project.list(json!({"test_b_flush": entry(json!({"blocks": blocks}))}));
        project
            .harness(&["replay", &fixture("reports/pytest-class-poisoned")])
            .is(code, "1 known failures, 2 not run");
    }
}

#[test]
fn a_pass_is_news_only_under_an_entry_that_expects_a_failure_here() {
    for (fields, status) in [
        (json!({"kind": "crash"}), "t now_passing"),
        (json!({"flaky": true}), "t passed"),
        (json!({"when": {"backend": "hip"}}), "t passed"),
        (json!({"suite": "other"}), "t passed"),
    ] {
        assert_eq!(
            replay(&passed("a", "t"), json!({"t": entry(fields)}), &[]).statuses(),
            [status]
        );
    }
}

#[test]
fn stale_keys_and_orphans_warn_without_failing() {
    let cases = passed("a", "t") + &passed("b", "t");
    let tests = json!({"t": "c", "gone": "c", "elsewhere": entry(json!({"suite": "other"})), "on_amd": entry(json!({"when": {"backend": "hip"}}))});
    let output = replay(&cases, tests, &["--suite", "own"]);
    assert_eq!(
        (output.code, &output.value()["stale"], &output.value()["ambiguous"]),
        (0, &json!(["gone"]), &json!(["t"]))
    );
    let output = replay(&cases, json!({}), &[]);
    assert_eq!((output.code, &output.value()["orphan_categories"]), (0, &json!(["c"])));
}

#[test]
fn a_known_failure_does_not_excuse_another_in_the_same_test() {
    let cases = failed("a", "t", "old bug") + &failed("a", "t", "new leak");
    let [old, new] = ["old", "new"].map(|message| entry(json!({"message": message})));
    replay(&cases, json!({"t": old}), &[]).is(1, "\"message\":\"new leak\"");
    replay(&cases, json!({"t": [old, new]}), &[]).is(0, "\"known\":1");

    let project = Project::new();
    project.list(
        json!({"test_one_bad": "c", "test_two_bad": entry(json!({"message": "assert . < 2"}))}),
    );
    project.harness(&["replay", &fixture("reports/pytest-subtests")]).is(0, "2 known failures");
}

#[test]
fn a_class_that_could_not_be_set_up_makes_no_key_stale() {
    let project = Project::new();
    project.list(json!({"shop.SetupTest": "c", "hidden": "c"}));
    let output = project.json(&["replay", &fixture("reports/surefire-class-setup")]);
    assert_eq!(output.is(0, "\"known\":1").value()["stale"], json!([]));
}

#[test]
fn each_of_many_patterns_finds_its_own_tests() {
    let (mut cases, mut tests) = (String::new(), serde_json::Map::new());
    for number in 0..300 {
        let (key, matching) = match number % 3 {
            0 => (format!("test_*_{number}_?"), "glob"),
            1 => (format!("Ring{number}::*"), "glob"),
            _ => (format!(r"(?i)test_\w+_{number}_(x|y)"), "regex"),
        };
        tests.insert(key, entry(json!({"match": matching, "message": r"^\w+ \d$"})));
        cases += &failed(
            &format!("m.Ring{number}"),
            &format!("test_é_{number}_x"),
            ["größe 1", "size 1"][number % 2],
        );
    }
    replay(&cases, tests.into(), &[])
        .is(0, "\"known\":300")
        .is(0, "\"stale\":[]")
        .is(0, "\"key\":\"Ring298::*\"");
}
