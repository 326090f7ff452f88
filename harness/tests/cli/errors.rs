//! An entry excuses the errors that it names, and no others.

use serde_json::{Value, json};

use crate::support::{Output, Project, entry, report};

const EPILOGUE: &str = "\
--------------------------------------------------------------------------
Primary job  terminated normally, but 1 process returned
a non-zero exit code. Per user-direction, the job has been aborted.
--------------------------------------------------------------------------";

/// A test `t` that fails with this message and text.
fn failing((message, text): (&str, &str)) -> String {
    report(&format!(
        "<testcase name='t'><failure message=\"{message}\"><![CDATA[{text}]]></failure></testcase>"
    ))
}

/// A test `t` of CTest's that fails after this output.
fn printing(output: &str) -> String {
    report(&format!(
        "<testcase name='t'><failure message='Failed'/><system-out><![CDATA[{output}]]></system-out></testcase>"
    ))
}

/// Lists the failure of the first report, and replays the second.
fn listed_then(first: &str, second: &str) -> Output {
    let project = Project::new();
    project.write("first.xml", first);
    project.harness(&["update", "first.xml", "--add", "--write"]).is(0, "written");
    project.write("next.xml", second).harness(&["replay", "next.xml"])
}

fn judged(entries: Value, report: &str) -> Output {
    Project::new().list(json!({"t": entries})).write("r.xml", report).harness(&["replay", "r.xml"])
}

fn naming(message: &str) -> Value {
    entry(json!({"message": message}))
}

#[test]
fn an_added_entry_holds_in_another_checkout() {
    let places = ["/home/me/lib/t.c:4", "/builds/team/lib/t.c:9", "/tmp/lib/t.c:12"];
    let [own, other, temporary] =
        places.map(|place| printing(&format!("t: {place}: Assertion `a' failed.")));
    for (first, second) in [(&own, &other), (&own, &temporary), (&temporary, &own)] {
        listed_then(first, second).is(0, "1 known");
    }
    listed_then(&own, &other.replace("t.c", "u.c")).is(1, "1 unexpected");
}

#[test]
fn a_second_error_is_red_before_and_after_the_listed_one() {
    let listed = printing("error: rank 1 is late");
    for output in [
        "error: heap corrupted\nerror: rank 1 is late",
        "error: rank 1 is late\nerror: heap corrupted",
    ] {
        let open = "no entry names \"error: heap corrupted\"";
        listed_then(&listed, &printing(output)).is(1, open);
        judged(naming("is late"), &printing(output)).is(1, open);
        judged(json!([naming("is late"), naming("heap")]), &printing(output)).is(0, "1 known");
        judged(json!("c"), &printing(output)).is(0, "1 known");
        listed_then(&printing(output), &listed).is(0, "1 known");
    }
    let chain = "E   KeyError: 1\n\nThe above exception was the direct cause of the following\nE   OSError: disk";
    listed_then(&failing(("KeyError: 1", "E   KeyError: 1")), &failing(("OSError: disk", chain)))
        .is(1, "the error is \"KeyError: 1; OSError: disk\"");
}

#[test]
fn what_follows_from_an_error_needs_no_entry() {
    let output = format!(
        "starting\nerror: rank 2 is late\nrank 0: connection reset by peer\nerror: giving up\n{EPILOGUE}"
    );
    listed_then(&printing("error: rank 1 is late"), &printing(&output)).is(0, "1 known");
    judged(naming("is late"), &printing(&output)).is(0, "1 known");
    judged(naming("reset by peer"), &printing(&output)).is(1, "names no error");
}

#[test]
fn a_banner_and_an_epilogue_excuse_nothing() {
    let output = |error| printing(&format!("ring 2.4.1: ABORT_ON_ERROR=1\n{error}\n{EPILOGUE}"));
    let (known, new) = (output("error: no fp8"), output("error: wrong sum"));
    listed_then(&known, &known).is(0, "1 known");
    listed_then(&known, &new).is(1, "the error is \"error: wrong sum\"");
    for message in ["(?m)^ring 2\\.4\\.1: ABORT_ON_ERROR=1$", "Per user-direction"] {
        judged(naming(message), &new).is(1, "which is in the output but names no error");
    }
}

#[test]
fn generic_words_get_no_entry() {
    let project = Project::new();
    project.write("r.xml", failing(("AssertionError: Scalars are not equal!", "")));
    project.harness(&["update", "r.xml", "--add", "--write"]).is(0, "it has no specific cause");
    project.list(json!({"t": naming("Scalars are not equal!")}));
    project.harness(&["lint"]).is(1, "has only generic test framework text");
}

#[test]
fn a_silent_test_is_listed_with_its_exit_code() {
    let project = Project::new();
    let exit =
        |code| project.with_ctest(&[("t", &format!("exit {code}"), "LABELS a")], "").run(&[]);
    exit(3).is(1, "exit code 3");
    project.harness(&["update", "out", "--add", "--write"]).is(0, "1 edit written");
    assert_eq!(exit(3).statuses(), ["t known failure"]);
    assert_eq!(exit(4).statuses(), ["t unexpected failure"]);
}

#[test]
fn a_second_error_is_red_anywhere_in_a_long_log() {
    let project = Project::new();
    let script = "seq -f 'step %g: 0 errors' 90000; echo $SECOND; seq -f 'step %g' 150000; echo error: late; exit 1";
    let run = |second: &str| {
        project.with_ctest(&[("t", &script.replace("$SECOND", second), "LABELS a")], "").run(&[])
    };
    run("").is(1, "error: late");
    project.harness(&["update", "out", "--add", "--write"]).is(0, "1 edit written");
    assert_eq!(run("").statuses(), ["t known failure"]);
    run("error: heap corrupted").is(1, "no entry names");

    let steps = "a step of the ring\n".repeat(80_000);
    let output = format!("{steps}error: heap corrupted\n{steps}error: late");
    for report in [printing(&output), failing(("Failed", &output))] {
        judged(naming("late"), &report).is(1, "no entry names \"error: heap corrupted\"");
    }
}

#[test]
fn errors_that_do_not_all_fit_are_not_known_by_some() {
    let word = |number: u32| -> String {
        number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'g')).collect()
    };
    let output: String = (0..600).map(|at| format!("error: late in {}\n", word(at))).collect();
    judged(naming("late"), &printing(&output)).is(1, "too much output");
}

#[test]
fn the_cause_of_a_process_that_failed_is_what_it_printed() {
    let project = Project::new();
    let module =
        "import subprocess\ndef test_it():\n    subprocess.run(['sh', 'child.sh'], check=True)\n";
    project.with_pytest(module, "");
    let run = |words| project.write("child.sh", format!("echo '{words}' >&2; exit 1")).run(&[]);
    run("error: no fp8").is(1, "no fp8");
    project.harness(&["update", "out", "--add", "--write"]).is(0, "1 edit written");
    assert_eq!(run("error: no fp8").statuses(), ["test_it known failure"]);
    assert_eq!(run("error: wrong sum").statuses(), ["test_it unexpected failure"]);
}

#[test]
fn a_node_id_names_a_test_in_the_list_and_in_the_config() {
    let project = Project::new();
    let module = "class TestA:\n    def test_x(self): assert 0\n    def test_y(self): pass\ndef test_z(): pass\n";
    let scope = |pattern| format!("[suite.scope.smoke]\ninclude = ['{pattern}']");
    project.list(json!({"test_it.py::TestA::test_x": "c"}));
    for (pattern, count) in
        [("test_it.py::TestA::test_x", 1), ("test_it.py::TestA", 2), ("test_it.py", 3)]
    {
        let output = project.with_pytest(module, &scope(pattern)).run(&[]);
        let statuses = ["test_x known failure", "test_y passed", "test_z passed"];
        assert_eq!(output.statuses(), statuses[..count], "{pattern}");
    }
}

#[test]
fn an_entry_that_does_not_fit_says_whom_to_ask() {
    let project = Project::new();
    let categories = json!({"c": {"description": "a", "owner": "team-net", "issue": "NET-7"}});
    let list = json!({"tests": {"t": naming("late")}, "categories": categories});
    project.write("known_failures.json", list.to_string()).write("r.xml", printing("error: no"));
    project.harness(&["replay", "r.xml"]).is(1, "(owner team-net, issue NET-7)");
}

#[test]
fn each_of_many_patterns_excuses_its_own_failures() {
    let (project, count) = (Project::new(), 300);
    let by_key = (0..count).map(|at| {
        let fields = json!({"match": "regex", "message": format!("code {at}$")});
        (format!("(?i)TEST_{at}_\\w+"), entry(fields))
    });
    let by_message =
        (0..count).map(|at| entry(json!({"match": "glob", "message": format!("status {at}$")})));
    let mut tests = serde_json::Map::from_iter(by_key);
    tests.insert("test_*".into(), by_message.collect());
    let case = |at: usize| {
        let errors = [("code", at), ("code", at + 1), ("status", at), ("status", at + count)];
        let each = errors.into_iter().enumerate().map(|(kind, (word, number))| {
            crate::support::failed("A", &format!("test_{at}_{kind}"), &format!("{word} {number}"))
        });
        each.collect::<String>()
    };
    project.list(tests.into()).write("r.xml", report(&(0..count).map(case).collect::<String>()));
    for status in project.json(&["replay", "r.xml"]).statuses() {
        assert_eq!(status.contains("_0 ") || status.contains("_2 "), status.contains(" known"));
    }
}
