//! Patterns and budgets for what tests print.

use serde_json::json;

use crate::support::{Project, passed, shell_suite};

const RULES: &str = "log = {require = ['^Init COMPLETE$'], forbid = ['NCCL WARN'], max_lines = 100, keep = '2 KiB'}\n\
    [[suite.override]]\ntests = ['*loud']\nlog = {max_lines = 1000000}\n\
    [[suite.override]]\ntests = ['*exempt']\nlog = {forbid = [], require = []}";
const SCRIPTS: [(&str, &str); 6] = [
    ("test_clean", "echo Init COMPLETE; seq 99"),
    ("test_exempt", "echo NCCL WARN"),
    ("test_over", "echo Init COMPLETE; seq 100"),
    ("test_quiet", "echo no Init COMPLETE"),
    ("test_loud", "seq 50000; echo Init COMPLETE; seq 50000"),
    ("test_warns_loud", "echo Init COMPLETE; seq 50000; echo NCCL WARN ring >&2; seq 50000"),
];

#[test]
fn a_breach_is_a_failure_even_where_the_log_is_cut() {
    let project = Project::new();
    let module: String = SCRIPTS
        .iter()
        .map(|(name, script)| format!("def {name}(): __import__('os').system('{script}')\n"))
        .collect();
    let ctest = SCRIPTS.map(|(name, script)| (name, script, ""));
    for is_pytest in [true, false] {
        let project = if is_pytest {
            project.with_pytest(&module, RULES)
        } else {
            project.with_ctest(&ctest, RULES)
        };
        let output = project
            .list(
                json!({"test_over": {"category": "c", "message": "over its budget of 100 lines"}}),
            )
            .run(&[]);
        let expected = [
            "test_clean passed",
            "test_exempt passed",
            "test_loud passed",
            "test_over known failure",
            "test_quiet unexpected failure",
            "test_warns_loud unexpected failure",
        ];
        assert_eq!(output.statuses(), expected);
        project
            .harness(&["replay", "out"])
            .is(1, "| NCCL WARN ring")
            .is(1, "no line matches the required /^Init COMPLETE$/");
        let log =
            project.read(&format!("out/{}", output.value()["tests"][5]["log"].as_str().unwrap()));
        assert!((2048..2200).contains(&log.len()) && !log.contains("WARN"), "{log}");
    }
}

#[test]
fn a_known_failure_hides_no_breach_and_no_output_escapes() {
    let project = Project::new();
    let forbid = "log = {forbid = ['WARN']}";
    project.list(json!({"test_a": {"category": "c", "message": "wrong sum"}}));
    project.with_pytest("import logging\ndef test_a():\n    logging.getLogger().warning('slow')\n    assert False, 'wrong sum'", forbid);
    project.run(&[]).is(1, "forbidden /WARN/");
    project.with_pytest("print('WARN at import')\ndef test_b(): pass", forbid);
    assert_eq!(project.run(&[]).statuses(), ["outside tests unexpected failure", "test_b passed"]);
    project.write("harness.toml", shell_suite("s", &passed("a", "t"), "echo WARN") + forbid);
    assert_eq!(project.run(&[]).statuses(), ["outside tests unexpected failure", "t passed"]);
}
