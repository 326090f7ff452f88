use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::{
    Project, failed, fixture, passed, property_cases, recorded_reports, report, torch_rename,
};

#[test]
fn real_reports_are_read_as_labelled() {
    let project = Project::new();
    let cases = recorded_reports();
    assert!(cases.len() >= 41);
    for case in cases {
        let want: Value =
            serde_json::from_slice(&std::fs::read(case.join("expected.json")).unwrap()).unwrap();
        let output = project.json(&["replay", case.join("run.xml").to_str().unwrap()]);
        let got = output.value();
        let tests = got["tests"].as_array().unwrap();
        let mut names: Vec<_> = tests
            .iter()
            .filter(|test| test["status"] == "unexpected")
            .map(|test| &test["name"])
            .collect();
        names.sort_by_key(|name| name.as_str());
        let counts = &got["counts"];
        assert_eq!(
            json!([
                counts["passed"],
                counts["flaky"],
                counts["skipped"],
                counts["not_run"],
                names,
                got["complete"]
            ]),
            json!([
                want["passed"],
                want["flaky"],
                want["skipped"],
                want["not_run"].as_u64().unwrap_or(0),
                want["failed_names"],
                want["complete"]
            ]),
            "{case:?}"
        );
        for (name, kind) in want["kinds"].as_object().into_iter().flatten() {
            let test = tests.iter().find(|test| test["name"] == **name).unwrap();
            assert_eq!(&test["kind"], kind, "{case:?} {name}");
        }
        let proven = want["complete"] == true && want["passed"] != 0;
        assert_eq!(
            output.code,
            if want["failed"] != 0 {
                1
            } else if proven {
                0
            } else {
                3
            },
            "{case:?}"
        );
    }
}

#[test]
fn each_runners_way_of_failing_has_its_kind() {
    for (case, expected) in [
        ("ctest-statuses", "ring_slow unexpected timeout"),
        ("ctest-statuses", "ring_killed unexpected crash"),
        ("ctest-not-started", "uses_cluster unexpected not_started"),
        ("nextest-basic", "basic::hangs unexpected timeout"),
        ("nextest-basic", "basic::aborts unexpected crash"),
        ("pytest-timeout-signal", "test_waits_forever unexpected timeout"),
        ("pytest-xdist-crash", "test_takes_worker_down unexpected crash"),
        ("pytest-call-and-teardown", "test_cleanup_only unexpected error"),
        ("pytest-rerun-element", "test_broken unexpected failure"),
    ] {
        let statuses =
            Project::new().json(&["replay", &fixture(&format!("reports/{case}"))]).statuses();
        assert!(statuses.contains(&expected.to_owned()), "{statuses:?}");
    }
}

#[test]
fn a_rank_that_a_signal_killed_is_a_crash() {
    let message = "AssertionError: Scalars are not equal!&#10;&#10;Expected exit code 0 but got -6 for pid: 41";
    let project = Project::new();
    project.write("r.xml", report(&failed("a", "t", message)));
    project.harness(&["replay", "r.xml"]).is(1, "- crash: Expected exit code 0 but got -6\n");
}

#[test]
fn a_renamed_test_is_red_until_the_list_follows() {
    let [run, before, after] = torch_rename();
    let project = Project::new();
    let red = project.harness(&["replay", &run, "--known", &before]);
    red.is(1, "Now passing (3):");
    assert!(
        red.stdout.ends_with("\n264 passed, 1 unexpected failures, 28 known failures -> FAILED\n")
    );
    insta::assert_snapshot!("text", red.stdout);
    insta::assert_snapshot!(
        "markdown",
        project.harness(&["replay", &run, "--known", &before, "--format", "markdown"]).stdout
    );

    let green = project.json(&["replay", &run, "--known", &after]);
    let (value, counts) = (
        green.value(),
        json!({"passed": 264, "unexpected": 0, "known": 29, "now_passing": 1, "flaky": 0, "skipped": 0, "not_run": 0}),
    );
    assert_eq!(
        (green.code, &value["verdict"], &value["counts"], &value["stale"]),
        (0, &json!("passed"), &counts, &json!([]))
    );
    let schema = project.harness(&["schema", "verdict"]).value();
    jsonschema::validate(&schema, &value).unwrap();
}

#[test]
fn unusable_input_is_exit_2() {
    let project = Project::new();
    project
        .write("ok.xml", report(&passed("a", "t")))
        .write("log.xml", "Traceback <module>")
        .write("page.xml", "<html/>");
    project.harness(&["replay", "ok.xml", "gone.xml"]).is(2, "gone.xml: No such file");
    project.harness(&["replay", "log.xml"]).is(2, "log.xml: this is not XML");
    project.harness(&["replay", "page.xml"]).is(2, "its root is <html>");
    project.harness(&["replay", "ok.xml", "--known", "gone.json"]).is(2, "gone.json: No such file");
    project.harness(&["replay", "ok.xml", "--fact", "gpu"]).is(2, "KEY=VALUE");
    project
        .list(json!({"t": "typo"}))
        .harness(&["replay", "ok.xml"])
        .is(2, "known_failures.json:1:15: error: the category");
}

#[test]
fn no_proof_is_exit_3() {
    let project = Project::new();
    project
        .write("skipped.xml", report("<testcase name='t'><skipped/></testcase>"))
        .write("none/notes.txt", "");
    project.harness(&["replay", "skipped.xml"]).is(3, "1 skipped -> INCOMPLETE");
    project.harness(&["replay", "none"]).is(3, "none holds no report");
    project
        .write("shards/1.xml", report(&passed("a", "t")))
        .write("shards/coverage.xml", "<coverage/>");
    project.harness(&["replay", "shards"]).is(0, "1 passed -> PASSED");
    project
        .write("shards/2.xml", "<html>502</html>")
        .harness(&["replay", "shards"])
        .is(3, "2.xml is a web page");
    project.write("shards/2.xml", report("")).harness(&["replay", "shards"]).is(3, "2.xml");
}

#[test]
fn a_failure_stands_against_a_pass_that_is_no_retry() {
    let project = Project::new();
    let (bad, good) = (failed("a", "t", "no"), passed("a", "t"));
    project
        .write("bad.xml", report(&bad))
        .write("good.xml", report(&good))
        .write("both.xml", report(&format!("{bad}{good}")));
    for reports in [&["bad.xml", "good.xml"][..], &["good.xml", "bad.xml"], &["both.xml"]] {
        assert_eq!(
            project.json(&[&["replay"], reports].concat()).statuses(),
            ["t unexpected failure"]
        );
    }
    project.write("suite.xml", report(&format!("{good}<error message='set-up failed'/>")));
    project.harness(&["replay", "suite.xml"]).is(1, "set-up failed");
}

#[test]
fn users_text_stays_text() {
    let project = Project::new();
    project.write(
        "odd.xml",
        report(&failed("a", "`x` &lt;b>&#10;::error::&#27;[2J", "```&#10;# title")),
    );
    let text = project.harness(&["replay", "odd.xml"]);
    text.is(1, r"    * a::`x` <b>\n::error::\u{1b}[2J");
    let markdown = project.harness(&["replay", "odd.xml", "--format", "markdown"]);
    markdown
        .is(1, "- ```` failure: ```; # title ````\n  - `` a::`x` <b>\\n::error::\\u{1b}[2J ``\n");
    project.write("piped.xml", report(&failed("a", "t", "a|b \\| `c`"))).harness(&[
        "history",
        "import",
        "piped.xml",
    ]);
    project
        .harness(&["history", "t", "--format", "markdown"])
        .is(0, r"| `` failure: a\|b \ \| `c` `` |");
}

proptest! {
    #![proptest_config(property_cases(60))]

    #[test]
    fn no_truncation_of_a_green_run_is_green(is_record: bool, cut: prop::sample::Index) {
        let name = if is_record { "record.jsonl" } else { "junit.xml" };
        let whole = std::fs::read(fixture(&format!("runs/version-1/{name}"))).unwrap();
        let project = Project::new();
        prop_assert_eq!(project.write(name, &whole).harness(&["replay", name]).code, 0);
        let part = &whole[..cut.index(whole.trim_ascii_end().len())];
        prop_assert_eq!(project.write(name, part).harness(&["replay", name]).code, 3);
    }

    #[test]
    fn a_run_is_green_exactly_when_every_failure_is_listed(tests in prop::collection::vec(any::<(bool, bool)>(), 1..6)) {
        let (mut cases, mut entries) = (String::new(), serde_json::Map::new());
        for (index, (fails, listed)) in tests.iter().enumerate() {
            // Each name is the start of the next.
            let name = "t".repeat(index + 1);
            cases += &if *fails { failed("a", &name, "no") } else { passed("a", &name) };
            entries.extend(listed.then(|| (name, json!("c"))));
        }
        let project = Project::new();
        let output = project.write("r.xml", report(&cases)).list(entries.into()).json(&["replay", "r.xml"]);
        let count = |case| tests.iter().filter(|test| **test == case).count();
        let counts = &output.value()["counts"];
        prop_assert_eq!(output.code, i32::from(count((true, false)) > 0));
        prop_assert_eq!(json!([counts["known"], counts["now_passing"]]), json!([count((true, true)), count((false, true))]));
    }
}

#[test]
fn the_gpu_run_vets_an_edit_of_this_repositorys_list() {
    let project = Project::new();
    let list =
        std::fs::read_to_string(crate::support::repository().join("known_failures.json")).unwrap();
    let replay = |list: &str| {
        project.write("known_failures.json", list).harness(&["replay", &fixture("h100")])
    };
    replay(&list).is(0, "-> PASSED");
    replay(&list.replace("\"virtual_gpus\"", "\"real_gpus\"")).is(1, "test_extra_cuda_context");
}
