//! `harness diff`.

use crate::support::{Project, fixture, passed, report, run_on, shell_suite};

fn timed(name: &str, seconds: f64, lines: usize) -> String {
    format!(
        "<testcase classname='A' name='{name}' time='{seconds}'><system-out>{}</system-out></testcase>",
        "a log line\n".repeat(lines)
    )
}

fn project(before: String, after: String) -> Project {
    let project = Project::new();
    project.write("a.xml", before).write("b.xml", after);
    project
}

#[test]
fn each_change_has_its_class_and_can_gate() {
    let with = |run: String, cases: [String; 4]| {
        run.replace("</testsuite>", &(cases.concat() + "</testsuite>"))
    };
    let project = project(
        with(
            run_on(
                1,
                &[
                    "breaks",
                    "mends=no",
                    "changes=late",
                    "same=rank 0 lost",
                    "goes",
                    "hides=no",
                    "wobbles",
                    "idle=skip",
                ],
            ),
            [
                timed("slows", 2.0, 0),
                timed("quick", 0.01, 0),
                timed("floods", 1.0, 100),
                timed("quiet", 1.0, 1),
            ],
        ),
        with(
            run_on(
                2,
                &[
                    "breaks=no",
                    "mends",
                    "changes=wrong",
                    "same=rank 5 lost",
                    "comes",
                    "comes_broken=no",
                    "hides=skip",
                    "idle=skip",
                ],
            ),
            [
                timed("slows", 9.0, 0)
                    + "<testcase classname='A' name='wobbles'><flakyFailure message='once'/></testcase>",
                timed("quick", 0.5, 0),
                timed("floods", 1.0, 1290),
                timed("quiet", 1.0, 9),
            ],
        ),
    );
    insta::assert_snapshot!(project.harness(&["diff", "a.xml", "b.xml"]).is(0, "").stdout);
    for class in [
        "newly-failing",
        "fixed",
        "failing-differently",
        "added",
        "removed",
        "newly-skipped",
        "newly-flaky",
        "much-slower",
        "much-more-output",
    ] {
        project.harness(&["diff", "a.xml", "b.xml", "--deny", class]).is(1, "-> FAILED");
        project
            .harness(&["diff", "b.xml", "b.xml", "--deny", class])
            .is(0, "no changes; 4 failing the same way in both runs -> PASSED");
    }
    let lenient = [
        "diff",
        "a.xml",
        "b.xml",
        "--deny",
        "much-slower,much-more-output",
        "--slower",
        "5",
        "--more-output",
        "13",
    ];
    let output = project.json(&lenient);
    jsonschema::validate(&project.harness(&["schema", "diff"]).value(), &output.is(0, "").value())
        .unwrap();
}

#[test]
fn a_rise_that_is_spread_over_all_tests_shows() {
    let run = |lines| {
        report(&(0..50).map(|number| timed(&format!("t{number}"), 0.0, lines)).collect::<String>())
    };
    project(run(1), run(13))
        .harness(&["diff", "a.xml", "b.xml", "--deny", "much-more-output"])
        .is(1, "all of the tests together: 550 B -> 6.98 KiB");
}

#[test]
fn a_run_that_is_cut_short_is_no_proof() {
    let whole = run_on(1, &["t", "u"]);
    let project = project(whole.clone(), whole.replace("</testsuite>", ""));
    project
        .harness(&["diff", "a.xml", "b.xml", "--deny", "newly-failing"])
        .is(3, "the second run: b.xml: it is cut short");
    project.harness(&["diff", "a.xml", "c.xml"]).is(2, "c.xml: No such file");
    project
        .harness(&["diff", &fixture("runs/version-1"), &fixture("runs/version-1/junit.xml")])
        .is(0, "no changes");
}

#[test]
fn a_change_in_one_of_several_reports_shows() {
    let project = project(run_on(1, &["t=late"]), String::new());
    project.write("b/1.xml", run_on(2, &["t=late"])).write("b/2.xml", run_on(2, &["t=wrong"]));
    project
        .harness(&["diff", "a.xml", "b", "--deny", "failing-differently"])
        .is(1, "now failure: wrong");
}

#[test]
fn failures_on_two_libraries_are_ours_theirs_or_both() {
    let theirs =
        run_on(1, &["ours", "theirs=hang", "alike=old", "unlike=one", "lone=skip", "fine"]);
    let ours = run_on(2, &["ours=wrong", "theirs", "alike=old", "unlike=other", "lone=no", "fine"]);
    let project = project(theirs, ours);
    project.harness(&["diff", "a.xml", "b.xml"]).is(0, "2 newly failing");
    let sorted = project.harness(&["diff", "a.xml", "b.xml", "--whose"]);
    insta::assert_snapshot!(sorted.is(0, "").stdout);

    // The raw report is found to be of one suite of a run that names its library.
    let suite = "[[suite]]\nname = 'c10d'\nkind = 'command'\nfacts = {library = 'comm-lib'}\n\
        command = ['sh', '-c', 'cp b.xml $HARNESS_REPORT; exit 1']\n";
    project.write("harness.toml", shell_suite("other", &passed("B", "b"), "") + suite).run(&[]);
    let diff = project.json(&["diff", "a.xml", "out", "--deny", "newly-failing"]).is(1, "").value();
    let names = |whose: &str| -> Vec<_> {
        diff["failures"][whose]
            .as_array()
            .unwrap()
            .iter()
            .map(|test| test["name"].as_str().unwrap())
            .collect()
    };
    assert_eq!(
        ["ours", "theirs", "both", "undecided"].map(names),
        [&["ours"][..], &["theirs"], &["alike", "unlike"], &["lone"]]
    );
    assert_eq!(diff["counts"]["added"], 0);
}

#[test]
fn an_exit_code_that_only_one_run_has_is_no_change() {
    let project = Project::new();
    let run = |code: u8, words: &str, out: &str| {
        let scripts = ["", &format!("echo {words};"), "echo 'Running main() from main.cc';"]
            .map(|say| format!("{say} exit {code}"));
        let tests = [("silent", 0), ("talks", 1), ("usual", 2)];
        project.with_ctest(&tests.map(|(name, at)| (name, &*scripts[at], "LABELS a")), "");
        project.harness(&["run", "--out", out]).is(1, "3 unexpected");
    };
    run(3, "opening the ring", "three");
    run(4, "opening the ring", "four");
    run(3, "closing the tree", "other");
    // As an earlier harness recorded it.
    let record = project.read("three/record.jsonl");
    project.write("old/record.jsonl", record.replace("Failed with exit code 3", "Failed"));
    for (a, b, changed) in
        [("old", "three", 0), ("four", "old", 0), ("three", "four", 3), ("old", "other", 1)]
    {
        let diff = project.json(&["diff", a, b]).value();
        assert_eq!(diff["counts"]["failing_differently"], changed, "{a} {b}: {diff}");
    }
}
