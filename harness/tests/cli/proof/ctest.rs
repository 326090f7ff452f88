use serde_json::json;

use super::write_program;
use crate::support::Project;

#[test]
fn the_projects_time_limit_holds_for_tests_without_one() {
    let project = Project::new();
    project.write("DartConfiguration.tcl", "TimeOut: 1\n");
    let tests = [("hangs", "sleep 600", ""), ("slow", "sleep 1.5", "TIMEOUT 300")];
    for settings in ["", "args = ['--stop-on-failure']"] {
        let output = project.with_ctest(&tests, settings).run(&[]);
        assert_eq!(
            output.is(1, "after 1s").statuses(),
            ["hangs unexpected timeout", "slow passed"]
        );
    }
    // CMake's own default does not lengthen the suite's limit.
    project.write("DartConfiguration.tcl", "TimeOut: 1500\n");
    project.with_ctest(&tests[..1], "timeout = '2s'").run(&[]).is(1, "after 2s");
}

#[test]
fn what_ctest_passes_is_green() {
    let project = Project::new();
    write_program(&project, "build/bare", "test \"$1\" = 'a b'");
    let tests = r#"add_test(relative sh -c "test -e here")
        set_tests_properties(relative PROPERTIES WORKING_DIRECTORY data)
        add_test(bare ./bare "a b")
        add_test(odd echo ***Failed)
        set_tests_properties(odd PROPERTIES FAIL_REGULAR_EXPRESSION ***Failed)"#;
    project.write("build/CTestTestfile.cmake", tests).write("build/data/here", "");
    for settings in [
        "kind = 'ctest'\ndir = 'build'",
        "kind = 'ctest'\nargs = ['--test-dir', 'build']",
        "kind = 'command'\ncommand = ['ctest', '--test-dir', 'build', '--output-junit', '{report}']",
    ] {
        project.with_tools(&format!("[[suite]]\nname = 'c'\nsetup = ['tools']\n{settings}"));
        project.run(&[]).is(0, "\"passed\":3");
    }
}

#[test]
fn a_silent_test_is_known_by_its_exit_code() {
    let project = Project::new();
    project.with_ctest(&[("t", "exit $(cat code)", "")], "").write("code", "3");
    assert_eq!(project.run(&[]).value()["tests"][0]["message"], "Failed with exit code 3");
    project.list(json!({"t": {"category": "c", "message": "exit code 3"}}));
    project.run(&[]).is(0, "\"known\":1");
    project.write("code", "1").run(&[]).is(1, "Failed with exit code 1");
}

#[test]
fn log_checks_read_a_line_as_a_terminal_shows_it() {
    let project = Project::new();
    let tests = [
        ("colour", r"printf '[\033[33m\033[1mwarning\033[m] degraded\nready\n'", ""),
        ("fine", r"printf '\033[32mready\033[0m\r\n'", ""),
        ("progress", r"printf '10%%\r\033[KERROR\nready\n'", ""),
    ];
    project
        .with_ctest(&tests, r"log = {forbid = ['\[warning\]', '^ERROR'], require = ['^ready$']}");
    let expected = ["colour unexpected failure", "fine passed", "progress unexpected failure"];
    assert_eq!(project.run(&[]).statuses(), expected);
}
