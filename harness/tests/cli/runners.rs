//! Each adapter, on its real runner and a suite that misbehaves.

use serde_json::json;

use crate::support::{Output, Project, assert_ends, failed, passed, shell_suite};

fn pytest(project: &Project, arguments: &[&str]) -> Output {
    let suite = "[[suite]]\nname = 'py'\nkind = 'pytest'\nsetup = ['tools']\ntimeout = '3s'\njobs = 1\nenv = {GREETING = 'hello'}";
    project.with_tools(&format!("{suite}\nargs = {}", json!(arguments)));
    project.run(&[])
}

/// Runs the command that the last run gave for the group of the test `name`.
fn rerun(project: &Project, name: &str) -> Output {
    let verdict = project.json(&["replay", "out/junit.xml"]).value();
    let is_first = |group: &&serde_json::Value| {
        verdict["tests"][group["tests"][0].as_u64().unwrap() as usize]["name"] == name
    };
    let command = &verdict["groups"].as_array().unwrap().iter().find(is_first).unwrap()["rerun"];
    let words = shlex::split(command.as_str().unwrap()).unwrap();
    project.json(&words[1..].iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn pytest_goes_on_after_crashes_and_hangs() {
    let project = Project::copy_of("pytest");
    let output = pytest(&project, &[]);
    assert_eq!(
        output.is(1, "\"complete\":true").statuses(),
        [
            "test_aborts unexpected crash",
            "test_exits_with_zero unexpected crash",
            "test_expected_to_fail skipped",
            "test_fails unexpected failure",
            "test_first unexpected failure",
            "test_hangs unexpected timeout",
            "test_odd_name[a::b.c/d] passed",
            "test_passes passed",
            "test_second not_run",
            "test_skipped skipped",
            "test_subtest_fails unexpected failure",
            "test_teardown_fails unexpected error",
        ]
    );
    output.is(1, "\"classname\":\"test_outcomes.TestRing\"").is(1, "AssertionError: wrong sum");
    assert_ends(&project.read("child.pid"));
    let again = rerun(project.list(json!({"test_hangs": "c"})), "test_aborts");
    assert_eq!(
        (again.statuses(), &again.value()["stale"]),
        (vec!["test_aborts unexpected crash".into()], &json!([]))
    );
    project.harness(&["run", "--test", "test_typo"]).is(3, "names no test");
    project.harness(&["run", "--suite", "pi"]).is(2, "has no suite \"pi\"");
}

#[test]
fn pytest_is_green_only_with_proof() {
    let project = Project::copy_of("pytest");
    project.list(json!({"test_fails": "c", "test_hangs": "c", "test_gone": "c"}));
    let filtered = pytest(&project, &["-k", "passes or (test_fails and not sub)"]);
    assert_eq!(filtered.is(0, "\"known\":1").value()["stale"], json!(["test_gone"]));

    pytest(&project, &["-x", "-k", "(test_fails and not sub) or odd_name"]).is(3, "\"not_run\":1");
    pytest(&project, &["-k", "nothing_at_all"]).is(3, "exited with code 5");
    pytest(&project, &["--no-such-option"]).is(3, "exited with code 4");
    pytest(&project, &["--setup-only", "-k", "passes"]).is(3, "\"not_run\":1");
    project
        .write("conftest.py", "def pytest_sessionfinish(session):\n    session.exitstatus = 1\n");
    pytest(&project, &["-k", "passes"])
        .is(3, "exited with code 1, which its results do not explain");
    project.write("test_broken.py", "import missing_module").list(json!({"test_broken": "c"}));
    pytest(&project, &["-k", "passes"]).is(1, "the file's own name and a `message`");
}

#[test]
fn diff_sees_a_flood_of_output_under_pytest_and_ctest() {
    let project = Project::new();
    project.write("test_log.py", "import os\ndef test_log(): os.system('sh log.sh')");
    project.write("c/CTestTestfile.cmake", "add_test(c_log sh ../log.sh)");
    let suite = |kind, dir| {
        format!("[[suite]]\nname = '{kind}'\nkind = '{kind}'\nsetup = ['tools']\ndir = '{dir}'\n")
    };
    project.with_tools(&(suite("pytest", ".") + &suite("ctest", "c")));
    for (out, lines) in [("a", 1000), ("b", 9000)] {
        project
            .write("log.sh", format!("seq {lines}"))
            .harness(&["run", "--out", out])
            .is(0, "2 passed");
    }
    let diff = project.harness(&["diff", "a", "b/junit.xml", "--deny", "much-more-output"]);
    diff.is(1, "test_log: 3.8").is(1, "c_log: 3.80 KiB -> 42.86 KiB");
}

#[test]
fn pytest_loses_no_failure_behind_a_known_one() {
    let project = Project::copy_of("pytest-masks");
    let old = json!({"category": "c", "kind": "failure", "message": "red old bug"});
    let hang = json!({"category": "c", "kind": "timeout"});
    let crash = json!({"category": "c", "kind": "crash"});
    project.list(json!({"test_old": old, "test_old_and_leaks": old, "test_hangs": hang, "test_fails_then_hangs": hang, "test_dies": crash}));
    let only = |names: &[&str], options: &[&str]| {
        let nodes: Vec<_> =
            names.iter().map(|name| format!("test_masks.py::test_{name}")).collect();
        pytest(&project, &[nodes.iter().map(String::as_str).collect(), options.to_vec()].concat())
    };
    assert_eq!(only(&["old"], &[]).is(0, "\"known\":1").value()["stale"], json!([]));
    only(&["old_and_leaks"], &[]).is(1, "new leak");
    only(&["fails_then_hangs"], &[]).is(1, "wrong sum");
    only(&["old"], &["-n2", "--dist=each"]).is(3, "so --dist=each cannot be");
    only(&["dies", "old"], &["-n2"]).is(0, "\"known\":2");
    only(&["fails_once", "old"], &["--reruns=1"]).is(0, "\"flaky\":1");
    std::fs::remove_file(project.path("failed-once")).unwrap();
    only(&["hangs", "fails_once_and_lingers"], &["--reruns=1"]).is(1, "first try");
    project.write(
        "conftest.py",
        "def pytest_sessionfinish():\n    raise RuntimeError('leak check')\n",
    );
    only(&["old"], &[]).is(3, "RuntimeError: leak check");
}

#[test]
fn ctest_keeps_its_properties() {
    let project = Project::copy_of("ctest");
    let configure = "[[setup]]\nname = 'build'\nrun = [['cmake', '-S', '.', '-B', 'build']]";
    project.with_tools(&format!(
            "{configure}\n[[suite]]\nname = 'c'\nkind = 'ctest'\nsetup = ['tools', 'build']\ndir = 'build'\ntimeout = '2s'"
        ),
    );
    assert_eq!(
        project.run(&[]).is(1, "/7] timeout hangs").is(1, "\"complete\":true").statuses(),
        [
            "crashes unexpected crash",
            "fails unexpected failure",
            "hangs unexpected timeout",
            "must_fail passed",
            "never_built unexpected not_started",
            "passes passed",
            "skipped skipped",
        ]
    );
    project.harness(&["replay", "out"]).is(1, "- failure: wrong sum");
    assert_eq!(rerun(&project, "fails").statuses(), ["fails unexpected failure"]);
    let with_retries =
        project.read("harness.toml") + "\nargs = ['-R', 'once', '--repeat', 'until-pass:2']";
    let once = "add_test(NAME once COMMAND sh -c \"test -e seen || ! touch seen\")";
    project
        .write("harness.toml", with_retries)
        .write("CMakeLists.txt", project.read("CMakeLists.txt") + once);
    assert_eq!(project.run(&[]).statuses(), ["once flaky failure"]);
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.21)\nproject(none NONE)\nenable_testing()",
    );
    project.run(&[]).is(3, "no test ran");
}

#[test]
fn cargo_tests_run_alone_and_from_a_pack() {
    let expected = [
        "aborts unexpected crash",
        "exits_with_zero unexpected crash",
        "fails unexpected failure",
        "hangs unexpected timeout",
        "passes passed",
        "skipped skipped",
    ];
    let config = "[[setup]]\nname = 'lib'\nrun = [['sh', '-c', 'echo built > lib.txt']]\nartifact = 'lib.txt'\n\
        [[suite]]\nname = 'rs'\nkind = 'cargo'\ntimeout = '2s'\nsetup = ['lib']\nfacts = {lib = ['/bin/cat', '{lib}']}";
    let project = Project::copy_of("cargo");
    project.write("harness.toml", config);
    assert_eq!(
        project.run(&[]).is(1, "failed: wrong sum").is(1, "needs a GPU").statuses(),
        expected
    );

    assert_eq!(rerun(&project, "fails").statuses(), ["fails unexpected failure"]);

    let elsewhere = Project::copy_of("cargo");
    project.harness(&["pack", elsewhere.path("dist").to_str().unwrap()]).is(0, "Packed");
    project.write("src/lib.rs", "not Rust");
    project.run(&[]).is(3, "could not compile");
    drop(project);

    let mut without_cargo =
        std::process::Command::new(elsewhere.write("harness.toml", config).path("dist/harness"));
    without_cargo.args(["run", "--prebuilt", "dist", "--out", "out", "--format", "json"]);
    without_cargo.env("PATH", "/nowhere").current_dir(elsewhere.path(""));
    assert_eq!(Output::of(without_cargo).statuses(), expected);
    assert!(elsewhere.read("out/record.jsonl").contains("\"lib\":\"built\""));
}

#[test]
fn cargo_runs_doc_tests_and_procedural_macros() {
    let project = Project::new();
    project.write("Cargo.toml", "[package]\nname = 'm'\nversion = '1.2.3'\nedition = '2021'\n[lib]\nproc-macro = true\n[workspace]");
    let test = "#[test] fn has_version() { assert_eq!(std::env::var(\"CARGO_PKG_VERSION\").unwrap(), \"1.2.3\") }";
    project.write("src/lib.rs", format!("//! ```\n//! assert!(false);\n//! ```\n{test}"));
    project.write("harness.toml", "[[suite]]\nname = 'rs'\nkind = 'cargo'");
    assert_eq!(
        project.run(&[]).statuses(),
        ["has_version passed", "src/lib.rs unexpected failure"]
    );
}

#[test]
fn cargos_config_and_own_mains_keep_their_meaning() {
    let project = Project::new();
    let own_main = "[[test]]\nname = 'plain'\nharness = false";
    project.write(
        "Cargo.toml",
        format!("[package]\nname = 'm'\nedition = '2021'\n{own_main}\n[workspace]"),
    );
    project.write(
        ".cargo/config.toml",
        "[env]\nSET = '1'\n[target.'cfg(all())']\nrunner = ['env', 'WRAPPED=1']",
    );
    let test = |name| {
        format!(
            "#[test] fn {0}() {{ std::env::var(\"{name}\").unwrap_err(); }}\n",
            str::to_lowercase(name)
        )
    };
    project.write("src/lib.rs", test("SET") + &test("WRAPPED") + &test("UNSET"));
    project.write("tests/plain.rs", "fn main() { println!(\"checking\"); std::process::exit(1) }");
    project.write("harness.toml", "[[suite]]\nname = 'rs'\nkind = 'cargo'");
    assert_eq!(
        project.run(&[]).statuses(),
        [
            "main unexpected failure",
            "set unexpected failure",
            "unset passed",
            "wrapped unexpected failure"
        ]
    );
}

pub const GTEST_CONFIG: &str = "[[setup]]\nname = 'build'\nrun = [['c++', 'outcomes.cc', '-lgtest', '-lgtest_main', '-pthread']]\n\
         [[suite]]\nname = 'g'\nkind = 'gtest'\nsetup = ['build']\ncommand = ['./a.out']\ntimeout = '2s'";

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn gtest_tests_run_alone() {
    let project = Project::copy_of("gtest");
    project.write("harness.toml", GTEST_CONFIG);
    let mut statuses = project.run(&[]).is(1, "wrong sum").statuses();
    // How a failed suite set-up is reported depends on the release.
    statuses.retain(|status| !status.starts_with("Joins ") && !status.starts_with(' '));
    let expected = [
        "DISABLED_Wide skipped",
        "ExitsWithZero unexpected crash",
        "Fails unexpected failure",
        "Hangs unexpected timeout",
        "IsEven/0 passed",
        "Passes passed",
        "Skipped skipped",
    ];
    assert_eq!(statuses, expected);
    assert_eq!(rerun(&project, "Fails").statuses(), ["Fails unexpected failure"]);
    project.write(
        "harness.toml",
        project.read("harness.toml") + "\nargs = ['--gtest_filter=Cluster.*']",
    );
    project.run(&[]).is(1, "\"unexpected\":1");
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn gtest_keeps_a_failure_that_a_known_crash_follows() {
    let project = Project::new();
    let test = "TEST(Ring, Sum) { atexit(abort); FAIL() << \"wrong sum\"; }";
    project.write("outcomes.cc", format!("#include <gtest/gtest.h>\n{test}"));
    project.write("harness.toml", GTEST_CONFIG);
    project.list(json!({"Sum": {"category": "c", "kind": "crash"}}));
    assert_eq!(project.run(&[]).statuses(), ["Sum unexpected failure"]);
}

#[test]
fn a_commands_exit_code_must_agree_with_its_report() {
    let (good, bad) = (passed("a", "t"), failed("a", "t", "no"));
    for (cases, script, code, text) in [
        (&good, "exit 0", 0, "\"passed\":1"),
        (&bad, "exit 1", 0, "\"known\":1"),
        (&good, "exit 1", 3, "exited with code 1, which its results do not explain"),
        (&bad, "exit 2", 3, "exited with code 2"),
        (&bad, "kill -KILL $$", 3, "was killed by SIGKILL"),
        (&good, "rm $HARNESS_REPORT", 3, "wrote no report"),
        (&good, "truncate -s -3 $HARNESS_REPORT", 3, "breaks off"),
    ] {
        let project = Project::new();
        project.list(json!({"t": "c"})).write("harness.toml", shell_suite("s", cases, script));
        project.run(&[]).is(code, text);
    }
}
