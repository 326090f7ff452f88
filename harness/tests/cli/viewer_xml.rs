//! `--junit`.

use std::process::Command;

use serde_json::json;

use crate::support::{
    Output, Project, failed, passed, recorded_reports, report, run_on, shell_suite,
};

/// Each case as `name [element message]`. Python's parser is strict, and ours is not.
fn cases(project: &Project, file: &str) -> Vec<String> {
    let script = "import sys, xml.etree.ElementTree as tree
for case in tree.parse(sys.argv[1]).iter('testcase'):
    print(case.get('name'), *(f'{part.tag} {part.get(\"message\", part.text)}' for part in case))";
    let mut python = Command::new("python3");
    python.args(["-I", "-X", "utf8", "-c", script, file]).current_dir(project.path(""));
    Output::of(python).is(0, "").stdout.lines().map(str::to_owned).collect()
}

#[test]
fn known_failures_are_not_red_and_every_reason_of_the_verdict_is() {
    let project = Project::new();
    let others = "<testcase classname='A' name='late'><skipped message='Previous test failed'/></testcase>\
        <testcase name='shaky'><flakyFailure message='once'/></testcase></testsuite>";
    let run = run_on(1, &["good", "mended", "off=skip", "new=wrong", "old=slow"]);
    project.write("run.xml", run.replace("</testsuite>", others));
    project.list(json!({"old": "c", "mended": "c"}));
    project.harness(&["replay", "run.xml", "--deny", "flaky", "--junit", "v.xml"]).is(1, "FAILED");
    assert_eq!(
        cases(&project, "v.xml"),
        [
            "no proof 1 error run.xml: A::old left 1 not run, and may block 0",
            "denied: flaky error --deny flaky fails this run",
            "good",
            "mended",
            "off skipped ",
            "new failure wrong",
            "old skipped known failure (c): slow",
            "late error not run, because A::old failed",
            "shaky system-out passed on a retry, after: once",
        ]
    );
}

#[test]
fn a_recorded_report_is_red_unless_it_passes() {
    let project = Project::new();
    for case in recorded_reports() {
        let run = case.join("run.xml").display().to_string();
        let code = project.harness(&["replay", &run, "--junit", "v.xml"]).code;
        let xml = project.read("v.xml");
        assert_eq!(xml.contains("<failure") || xml.contains("<error"), code != 0, "{run}");
    }
}

#[test]
fn a_gate_shows_a_missing_stage_and_a_skip() {
    let project = Project::new();
    let stage = "[[stage]]\nname = 'one'\nsuites = ['s']";
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), "") + stage);
    project.git(&["init", "--quiet"]);
    project.git(&["commit", "--quiet", "--allow-empty", "--message", "Start"]);
    project.harness(&["gate", "--junit", "."]).is(2, "--junit .: this is a directory");
    project.harness(&["gate", "--junit", "v.xml"]).is(3, "INCOMPLETE");
    assert_eq!(cases(&project, "v.xml"), ["no proof 1 error stage one: it has no run"]);

    project
        .harness(&["plan", "--comment", "/bot skip --comment docs", "--out", "plan"])
        .is(0, "Skip");
    project.harness(&["gate", "--plan", "plan", "--junit", "v.xml"]).is(0, "PASSED");
    assert_eq!(cases(&project, "v.xml"), ["skipped on request skipped docs"]);
}

#[test]
fn any_name_makes_valid_xml() {
    let project = Project::new();
    let odd = "&lt;&amp;&quot;]]&gt;&#1;&#27;[2J&#10;\u{fffe}\u{ffff}🦀";
    let long = format!("<testcase name='long'><error>{}</error></testcase>", "é".repeat(99_999));
    project.write("run.xml", report(&(failed(odd, odd, odd) + &long)));
    project
        .harness(&["replay", "run.xml", "--suite", "<\u{1}", "--junit", "v.xml"])
        .is(1, "FAILED");
    let name = r#"<&"]]>\u{1}\u{1b}[2J\n\u{fffe}\u{ffff}🦀 failure "#;
    let cases = cases(&project, "v.xml");
    assert!(cases[0].starts_with(name), "{cases:?}");
    let xml = project.read("v.xml");
    assert!(xml.len() < 25_000 && xml.contains(" bytes are left out]"));
}

#[test]
fn it_is_never_read_as_a_run() {
    let project = Project::new();
    project.list(json!({"old": "c"})).write("all/run.xml", run_on(1, &["good", "old=slow"]));
    for file in ["all/v.xml", "all/v.xml", "alone/v.xml"] {
        project.harness(&["replay", "all", "--junit", file]).is(0, "1 passed, 1 known failures ->");
    }
    project.list(json!({}));
    for command in [&["replay"][..], &["update"], &["merge"], &["history", "import"]] {
        let arguments = [command, &["all/v.xml"]].concat();
        project.harness(&arguments).is(2, "all/v.xml: --junit wrote this for CI viewers");
    }
    project.harness(&["replay", "all"]).is(1, "1 passed, 1 unexpected failures ->");
    project.harness(&["replay", "alone"]).is(3, "alone holds no report");

    let suite = shell_suite("s", "", "cp alone/v.xml \"$HARNESS_REPORT\"");
    project.write("harness.toml", suite).harness(&["run"]).is(3, "--junit wrote this");

    let raw = run_on(1, &["new=wrong"]) + "</testsuites>";
    project.write("alone/v.xml", project.read("alone/v.xml").replace("</testsuites>", &raw));
    project.harness(&["replay", "alone"]).is(2, "this mixes raw results");
}

#[test]
fn it_never_replaces_raw_results() {
    let (project, raw) = (Project::new(), run_on(1, &["new=wrong"]));
    let refusal = "this would replace a report of raw results";
    project
        .write("all/run.xml", &raw)
        .harness(&["replay", "all", "--junit", "all/run.xml"])
        .is(2, refusal);
    assert_eq!(project.read("all/run.xml"), raw);

    project.write("harness.toml", shell_suite("s", &passed("c", "t"), ""));
    project.harness(&["run", "--out", "out", "--junit", "out/junit.xml"]).is(2, refusal);
    project.harness(&["replay", "out/junit.xml"]).is(0, "1 passed");
}

#[test]
fn many_long_failures_fit_gitlabs_limit() {
    let project = Project::new();
    // A quotation mark takes six bytes in the file.
    let text = "\"".repeat(2800);
    let case = |number| {
        format!("<testcase name='t{number}'><failure message='no'>{text}</failure></testcase>")
    };
    project.write("run.xml", report(&(0..2000).map(case).collect::<String>()));
    project.harness(&["replay", "run.xml", "--junit", "v.xml"]).is(1, "2000 unexpected");
    let xml = project.read("v.xml");
    assert!((20_000_000..30_000_000).contains(&xml.len()), "{}", xml.len());
    assert_eq!(xml.matches("<failure").count(), 2000);
}
