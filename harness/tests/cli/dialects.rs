//! What runners mean by their reports, where a plain reading would be a false green or a false red.

use std::process::Command;

use serde_json::json;

use crate::support::{Output, Project, entry, failed, passed, report, shell_suite};

fn replay(xml: &str) -> Output {
    Project::new().write("r.xml", xml).json(&["replay", "r.xml"])
}

#[test]
fn a_status_is_read_in_any_spelling_and_an_unknown_one_is_no_proof() {
    for attribute in ["status", "result"] {
        for (word, code, read) in [
            ("PASSED", 0, "t passed"),
            ("Not Run", 0, "t skipped"),
            ("SKIPPED", 0, "t skipped"),
            ("Failed", 1, "t unexpected failure"),
            ("TIMED_OUT", 1, "t unexpected timeout"),
            ("interrupted", 3, "t not_run"),
        ] {
            let case = format!("<testcase name='t' {attribute}='{word}'/>");
            let output = replay(&report(&(case + &passed("a", "u"))));
            assert_eq!((output.code, &*output.statuses()[0]), (code, read), "{attribute}={word}");
        }
    }
    replay(&report("<testcase name='t' status='run' result='lost'/>")).is(3, "unknown status");
}

#[test]
fn googletest_cases_that_never_started_are_not_run() {
    let case = |name: &str, time: &str| {
        format!("<testcase name='{name}' status='run' result='completed' timestamp='{time}'/>")
    };
    let cases = case("east", "1970-01-01T05:30:00.000")
        + &case("west", "1969-12-31T16:00:00")
        + &case("unset_clock", "1970-01-01T00:02:13.520");
    let output = replay(&report(&cases));
    assert_eq!(output.is(3, "").statuses(), ["east not_run", "unset_clock passed", "west not_run"]);
}

#[test]
fn a_crash_of_doctest_is_no_proof() {
    let project = Project::new();
    project.list(json!({"t": "c"}));
    for (text, code) in [
        ("SIGSEGV - Segmentation violation signal", 3),
        ("Terminate handler called", 3),
        ("fp8 is not supported", 0),
    ] {
        let case =
            format!("<testcase name='t'><error message='exception'>\n {text}\n</error></testcase>");
        project.write("r.xml", report(&(passed("a", "u") + &case)));
        project.harness(&["replay", "r.xml"]).is(code, "1 known failures");
    }
}

#[test]
fn namesakes_in_two_testsuites_are_two_tests() {
    let suite = |name: &str, case: String| format!("<testsuite name='{name}'>{case}</testsuite>");
    let xml = |second: &str| {
        let tcp = suite("tcp", failed("Link", "opens", "refused") + &passed("Link", "binds"));
        format!("<testsuites>{tcp}{}</testsuites>", suite(second, passed("Link", "opens")))
    };
    let project = Project::new();
    project.write("two.xml", xml("shm")).write("again.xml", xml("tcp"));
    project
        .harness(&["replay", "two.xml"])
        .is(1, "2 passed, 1 unexpected")
        .is(1, "tcp.Link::opens");
    project.harness(&["replay", "again.xml"]).is(1, "1 passed, 1 unexpected");
    project.list(json!({"Link.opens": "c"})).harness(&["replay", "two.xml"]).is(0, "1 known");
}

#[test]
fn the_output_stands_in_for_a_text_without_a_cause() {
    let project = Project::new();
    project.list(json!({"t": entry(json!({"message": "element 7 differs"}))}));
    let output = "<system-out>started</system-out><system-err>element 7 differs</system-err>";
    let silent = "<testcase name='t'><error message='exited with error code 1'/></testcase>";
    let aborted = "process aborted with signal 6 (SIGABRT)";
    let generic = format!("<failure message='{aborted}'>{aborted}</failure>");
    for (cases, code) in [
        (format!("{silent}{output}"), 0),
        (format!("{output}{silent}"), 0),
        (format!("<testcase name='t'>{generic}{output}</testcase>"), 0),
        // This output may be the other test's.
        (format!("{silent}{}{output}", passed("a", "u")), 1),
    ] {
        project.write("r.xml", report(&cases)).harness(&["replay", "r.xml"]).is(code, "");
    }
}

#[test]
fn attempts_of_pytest_rerunfailures_end_as_pytest_says() {
    let pytest = |tests: usize, cases: &str| {
        replay(&format!("<testsuite name='pytest' tests='{tests}'>{cases}</testsuite>")).statuses()
    };
    let case = |inside: &str| format!("<testcase name='t'>{inside}</testcase>");
    let rerun = "<rerun message='lost'/>";
    assert_eq!(pytest(1, &(case("") + &case("<skipped/>"))), ["t unexpected failure"]);
    assert_eq!(pytest(1, &case(&format!("{rerun}<skipped/>"))), ["t unexpected failure"]);
    assert_eq!(pytest(1, &case(&rerun.repeat(2))), ["t flaky failure"]);
    // The run stopped before the next attempt, so pytest did not count the test.
    assert_eq!(pytest(0, &case(rerun)), ["t unexpected failure"]);
}

#[test]
fn a_header_that_counts_failures_needs_one() {
    let good = report(&passed("a", "t"));
    let xml =
        format!("<testsuites>{good}<testsuite name='load' errors='1' tests='0'/></testsuites>");
    replay(&xml).is(3, "counts failures or errors, and holds none");
    replay(&xml.replace("errors='1'", "errors='0'")).is(0, "");
}

#[test]
fn the_date_of_an_unset_clock_revives_no_entry() {
    let project = Project::new();
    project.list(json!({"t": entry(json!({"expires": "2026-07-01"}))}));
    for (day, code) in [("2026-06-15", 0), ("2000-01-01", 1), ("2016-02-11", 1)] {
        project.write("r.xml", report(&failed("a", "t", "no")).replace("2026-06-15", day));
        project.harness(&["replay", "r.xml"]).is(code, "");
    }
}

#[test]
fn commands_to_ci_services_do_not_reach_the_terminal() {
    let project = Project::new();
    let text = "##vso[task.complete] ##teamcity[buildStatus]";
    project.write("r.xml", report(&failed("a", text, text)));
    for format in ["text", "markdown", "json"] {
        let output = project.harness(&["replay", "r.xml", "--format", format]);
        let shown = &output.is(1, "task.complete").stdout;
        assert!(!shown.contains("##vso[") && !shown.contains("##teamcity["), "{shown}");
    }
}

#[test]
fn a_runs_xml_is_well_formed_and_keeps_odd_names() {
    let project = Project::new();
    let names = ["a\x1b[31mb", "a\rb", "a\tb", "a\u{fffe}b🦀"];
    let case = |name: &str| failed("c", &name.replace('\r', "&#13;"), "bad \u{ffff}");
    project.write("given.xml", report(&names.map(case).concat()));
    project.list(names.iter().map(|name| (name.to_string(), json!("c"))).collect());
    project.write("harness.toml", shell_suite("s", "", "cp given.xml \"$HARNESS_REPORT\"; exit 1"));
    assert_eq!(project.run(&[]).is(0, "").value()["counts"]["known"], 4);
    let mut python = Command::new("python3");
    python.args(["-Ic", "import sys, xml.etree.ElementTree as tree; tree.parse(sys.argv[1])"]);
    python.arg(project.path("out/junit.xml"));
    Output::of(python).is(0, "");
}

#[test]
fn properties_are_read_and_written_for_viewers() {
    let property = "<property name=\"speed\" value=\"4 &lt;GB/s&gt;\"/>";
    let project = Project::new();
    let case = format!("<testcase name='t'><properties>{property}</properties></testcase>");
    project.write("r.xml", report(&case));
    project.json(&["replay", "r.xml", "--junit", "v.xml"]).is(0, "4 <GB/s>");
    assert!(project.read("v.xml").contains(property));
}
