//! What `update` gives for a pull request, and `--tighten`.

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{Output, Project, entry, property_cases, report, run_on};

fn list_in(project: &Project) -> Value {
    serde_json::from_str(&project.read("known_failures.json")).unwrap()
}

fn update(project: &Project, tests: &[&str], options: &[&str]) -> Output {
    project.write("last.xml", run_on(20, tests));
    project.harness(&[&["update", "last.xml"], options].concat())
}

#[test]
fn regressions_come_first_apart_from_new_tests() {
    let project = Project::new();
    project.list(
        json!({"test_allreduce_sum": entry(json!({"message": "no such op"})), "test_fixed": "c"}),
    );
    let before = [
        "test_broke",
        "test_never=skip",
        "test_allreduce_sum=no such op",
        "test_fixed",
        "test_fine",
    ];
    project.import(1, &before, &["torch=2.11.0", "python=3.12.1", "commit=abcdef0123456789"]);
    let after = [
        "test_new=the mesh is too small",
        "test_never=no such device",
        "test_all_reduce_sum=no such op",
        "test_broke=the sum is wrong",
        "test_fixed",
        "test_fine",
    ];
    // The upgraded run is seen twice, and the test is a regression all the same.
    let facts = ["torch=2.16.0", "python=3.12.1"];
    project.import(2, &after, &facts);
    let options = ["--fact", facts[0], "--fact", facts[1], "--add"];
    insta::assert_snapshot!(
        update(&project, &after, &[&options[..], &["--format", "markdown"]].concat()).stdout
    );
    let found = update(&project, &after, &[&options[..], &["--format", "json"]].concat()).value();
    let failures = found["failures"].as_array().unwrap().iter();
    let failures: Vec<_> =
        failures.map(|failure| json!([failure["name"], failure["before"]])).collect();
    assert_eq!(
        json!(failures),
        json!([["test_broke", "passed"], ["test_new", "absent"], ["test_never", "never_passed"]])
    );
    assert_eq!(found["totals"], json!({"rename": 1, "retire": 1, "add": 3}));
    assert_eq!(found["versions"], json!([{"fact": "torch", "from": "2.11.0", "to": "2.16.0"}]));

    update(&project, &after, &[])
        .is(0, "A::test_broke (not added)")
        .is(0, "1 regression; 2 edits proposed");
    update(&project, &after, &["--no-history"])
        .is(0, "Failures with no earlier run to compare with (3)");
}

#[test]
fn the_text_of_a_large_update_fits_github_and_keeps_its_regressions() {
    let word = |number: usize| {
        String::from_iter(number.to_string().bytes().map(|digit| char::from(digit + 49)))
    };
    let failing: Vec<_> =
        (0..1500).map(|at| format!("test_{at}=the {} ring is broken", word(at))).collect();
    let project = Project::new();
    project.import(1, &["test_1400", "test_1499"], &[]);
    let failing = Vec::from_iter(failing.iter().map(String::as_str));
    let text = update(&project, &failing, &["--add", "--format", "markdown"]).stdout;
    assert!(text.len() < 65_000 && text.contains("shortened to fit"));
    let at = |part: &str| text.find(part).unwrap_or_else(|| panic!("no {part} in {text}"));
    assert!(
        at("A::test_1499") < at("New tests that fail (1498)")
            && at("New tests") < at("| add  | 1500")
    );
}

#[test]
fn categories_are_named_for_the_error_or_else_for_the_test() {
    let project = Project::new();
    let tests = [
        "test_ring_size[2]=assert 2 == 3",
        "test_ring_size[4]=AssertionError: assert 4 == 5",
        "TestPager.test_less=assert 0 > 1",
        "TestPager.test_more=assert 0 > 1",
        "test_a=RuntimeError: NCCL error in the bootstrap of rank 3",
        "test_b=KeyError: 7",
        "test_c=ModuleNotFoundError: triton",
        "test_d=one two three four five six seven",
        "test_e=one two three four five six eight",
    ];
    update(&project, &tests, &["--add", "--write"]).is(0, "9 edits written");
    let names: Vec<_> =
        list_in(&project)["categories"].as_object().unwrap().keys().cloned().collect();
    let wanted = [
        "ring_size_assertion",
        "pager_assertion",
        "nccl_bootstrap_rank",
        "b_key_error",
        "module_not_found_triton",
        "one_two_three_four_five_six",
        "one_two_three_four_five_six_eight",
    ];
    assert_eq!(names, wanted);
}

#[test]
fn retire_takes_patterns() {
    let project = Project::new();
    project.list(json!({"test_ring[1]": "c", "B.test_ring_big": "c", "test_*": entry(json!({"match": "glob", "message": "wrong sum"})), "test_tree": "c"}));
    let left = |pattern: &str| {
        let edits =
            update(&project, &["other"], &["--retire", pattern, "--format", "json"]).value();
        Vec::from_iter(edits["edits"].as_array().unwrap().iter().map(|edit| edit["key"].clone()))
    };
    assert_eq!(left("test_ring*"), ["test_ring[1]", "B.test_ring_big"]);
    assert_eq!(left("test_rin?"), ["test_ring[1]"]);
    assert_eq!(left("test_*"), ["test_*"]);
    update(&project, &["other"], &["--retire", "mesh*"]).is(2, "has no key \"mesh*\"");
}

#[test]
fn tighten_gives_bare_entries_their_errors_and_keeps_the_rest() {
    let project = Project::new();
    project.list(json!({
        "test_one": "c",
        "test_two": entry(json!({"owner": "ada", "flaky": true})),
        "test_allreduce_sum": "c",
        "test_vague": "c",
        "test_skipped": "c",
        "test_done": entry(json!({"message": "no such op"})),
    }));
    let tests = [
        "test_one=the sum is wrong",
        "A.test_two=no such device",
        "B.test_two=out of memory",
        "test_all_reduce_sum=no such op",
        "test_vague=assert None",
        "test_skipped=skip",
        "test_done=no such op",
    ];
    let output = update(&project, &tests, &["--tighten", "--write"]);
    output.is(0, "Tighten test_one: it fails with failure: the sum is wrong");
    output.is(0, "test_vague is not tightened: A::test_vague: it has no specific cause");
    output.is(0, "no given run has a failure that needs them: test_skipped");
    let listed = &list_in(&project)["tests"];
    let tight = |cause: &str| entry(json!({"kind": "failure", "message": format!("\\A{cause}$")}));
    assert_eq!(
        [&listed["test_one"], &listed["test_all_reduce_sum"]],
        [&tight("the sum is wrong"), &tight("no such op")]
    );
    let copies = listed["test_two"].as_array().unwrap();
    assert!(
        copies.len() == 2
            && copies.iter().all(|copy| copy["owner"] == "ada" && copy["flaky"] == true)
    );

    project.harness(&["replay", "last.xml"]).is(0, "6 known failures");
    project.harness(&["lint"]).is(0, "valid");
    update(&project, &tests, &["--tighten"]).is(0, "No edits");
    project
        .write("new.xml", run_on(21, &["test_one=the ring hangs"]))
        .harness(&["replay", "new.xml"])
        .is(1, "1 unexpected");
}

#[test]
fn tighten_waits_for_the_errors_that_the_history_has_elsewhere() {
    let project = Project::new();
    project.list(json!({"t": "c"}));
    project.import(1, &["t=an old bug"], &["gpu=H100"]).import(
        2,
        &["t=the sum is wrong"],
        &["gpu=H100"],
    );
    let tighten = |first: &[&str]| {
        project.write("last.xml", run_on(20, &["t=the sum is wrong"]));
        project.harness(&[&["update"], first, &["last.xml", "--tighten"]].concat())
    };
    tighten(&[]).is(0, "1 edit proposed");
    project.import(3, &["t=no such device"], &["gpu=A100"]);
    tighten(&[])
        .is(0, "A::t fails with failure: no such device in run.xml on gpu A100; give that run too");
    tighten(&["run.xml"]).is(0, "no such device, and with failure: the sum is wrong");
}

#[test]
fn tighten_finds_its_entry_after_another_of_the_key_is_retired() {
    let project = Project::new();
    let on = |gpu: &str| entry(json!({"when": {"gpu": gpu}}));
    project.list(json!({"t": [on("A100"), on("H100")]}));
    project.import(1, &["t"], &["gpu=A100"]).import(2, &["t"], &["gpu=A100"]);
    update(&project, &["t=the sum is wrong"], &["--fact", "gpu=H100", "--tighten", "--write"])
        .is(0, "Retire entry 1");
    let wanted = entry(
        json!({"when": {"gpu": "H100"}, "kind": "failure", "message": "\\Athe sum is wrong$"}),
    );
    assert_eq!(list_in(&project)["tests"]["t"], json!([wanted]));
}

proptest! {
    #![proptest_config(property_cases(12))]

    #[test]
    fn tightening_changes_no_status_of_its_own_run(
        outcomes in prop::collection::vec(0..4usize, 6),
        keys in prop::sample::subsequence(vec!["test_a", "B.test_b", "test_c", "*_b"], 1..4),
    ) {
        let names = ["A.test_a", "B.test_a", "A.test_b", "B.test_b", "A.test_c", "A.test_d"];
        let errors = ["", "=the sum is wrong", "=no device at 0x7f00aa", "=OSError: it is (nearly) full"];
        let tests: Vec<_> = names.iter().zip(outcomes).map(|(name, at)| format!("{name}{}", errors[at])).collect();
        let bare = |key: &&str| (key.to_string(), entry(json!({"match": if key.contains('*') { "glob" } else { "literal" }})));
        let project = Project::new();
        project.list(Value::Object(keys.iter().map(bare).collect()));
        let tests = Vec::from_iter(tests.iter().map(String::as_str));
        project.write("last.xml", run_on(20, &tests));
        let before = project.json(&["replay", "last.xml"]).statuses();
        prop_assert_eq!(update(&project, &tests, &["--tighten", "--write"]).code, 0);
        prop_assert_eq!(project.json(&["replay", "last.xml"]).statuses(), before);
    }
}

#[test]
fn a_regression_under_an_outdated_bare_entry_is_named_and_lends_its_cause_to_no_other() {
    let project = Project::new();
    project.list(json!({"test_listed": "c", "test_always": "c"}));
    project.import(1, &["test_listed", "test_unlisted", "test_always=no such device"], &[]);
    let tests = [
        "test_listed=the sum is wrong",
        "test_unlisted=the sum is wrong",
        "test_always=no such device",
    ];
    let output = update(&project, &tests, &["--add", "--tighten", "--write"]);
    output
        .is(0, "2 regressions;")
        .is(0, "an entry for any failure hid this; check that its cause still holds: c: a cause");
    assert_eq!(list_in(&project)["tests"]["test_unlisted"]["category"], "sum_wrong");
    assert!(!update(&project, &tests, &[]).stdout.contains("regression"));
}

#[test]
fn an_entry_for_a_diff_of_long_strings_has_a_line_that_differs() {
    let module = "def test_text():
    start, end = 'a\\n' * 12, '\\nthe same end' * 3
    assert start + open('state').read() + end == start + 'right' + end";
    let project = Project::new();
    project.with_pytest(module, "").write("state", "wrong");
    project.write("conftest.py", "import os\nos.environ.pop('CI', None)");
    project.harness(&["run"]).is(1, "+ wrong");
    project.harness(&["update", "--add", "--write"]).is(0, "1 edit written");
    project.harness(&["run"]).is(0, "1 known");
    project.write("state", "worse").harness(&["run"]).is(1, "1 unexpected");

    let cut = "E   assert 'a\\nb...y\\nz' == 'a\\nb...y\\nz'\nE     \nE       a\nE       b...\nE     \nE     ...Full output truncated (8 lines hidden)";
    project.write(
        "raw.xml",
        report(&format!("<testcase classname='A' name='t'><failure>{cut}</failure></testcase>")),
    );
    project
        .harness(&["update", "raw.xml", "--add"])
        .is(0, "A::t is not added: it has no specific cause");
}
