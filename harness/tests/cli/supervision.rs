//! Whatever a test does, the run ends, is not green, and leaves no process.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Output, Project, passed, report, wait_until};

#[derive(Clone, Copy, PartialEq)]
enum Runner {
    Pytest,
    Ctest,
    Gtest,
    Cargo,
    Programs,
}

fn unruly(runner: Runner, hang_limit: &str) -> Project {
    let project = Project::copy_of("unruly");
    let (kind, step, settings) = match runner {
        Runner::Pytest => ("pytest", "'true'", "dir = 'pytest'"),
        Runner::Ctest => ("ctest", "'cmake', '-S', 'ctest', '-B', 'build'", "dir = 'build'"),
        Runner::Gtest => (
            "gtest",
            "'sh', '-c', 'test -e gtest/unruly || c++ gtest/unruly.cc -o gtest/unruly -lgtest -lgtest_main -pthread'",
            "dir = 'gtest'\ncommand = ['./unruly']",
        ),
        Runner::Cargo => ("cargo", "'true'", "dir = 'cargo'"),
        Runner::Programs => ("programs", "'true'", "jobs = 3"),
    };
    let table =
        if runner == Runner::Programs { project.read("programs.toml") } else { String::new() };
    project.with_tools(&format!(
        "[[setup]]\nname = 'build'\nrun = [[{step}]]\n\
         [[suite]]\nname = 's'\nkind = '{kind}'\nsetup = ['tools', 'build']\n{settings}\nenv = {{PIDS = '{{root}}/pids'}}\n\
         [[suite.override]]\ntests = ['test_hang']\ntimeout = '{hang_limit}'\n{table}"
    ));
    project
}

/// Those that work in the project's folder, and those that have left it and given their pid.
fn processes(project: &Project) -> Vec<String> {
    let (given, folder) = (project.read("pids"), project.path("").canonicalize().unwrap());
    let describe = |entry: std::fs::DirEntry| {
        let is_given = given.lines().any(|pid| entry.file_name() == pid);
        let is_ours = is_given || entry.path().join("cwd").read_link().ok()?.starts_with(&folder);
        std::fs::read_to_string(entry.path().join("stat"))
            .ok()
            .filter(|stat| is_ours && !stat.contains(") Z "))
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
}

#[track_caller]
fn assert_nothing_left(project: &Project) {
    assert_eq!(processes(project), Vec::<String>::new());
}

fn survives_its_tests(runner: Runner) {
    let project = unruly(runner, "2s");
    let stale =
        report(&["test_abort", "test_exit_zero"].map(|name| passed("Unruly", name)).concat());
    for folder in ["pytest", "build", "gtest", "cargo"] {
        for name in ["junit.xml", "test_detail.xml", "report.xml"] {
            project.write(format!("{folder}/{name}"), &stale);
        }
    }
    let output = project.run(&[
        "--jobs", "3", "-k", "first", "-k", "hang", "-k", "abort", "-k", "zero", "-k", "last",
    ]);
    assert_nothing_left(&project);
    assert_eq!(project.take_words("pids").len(), 2);
    let exit_zero =
        if matches!(runner, Runner::Ctest | Runner::Programs) { "failure" } else { "crash" };
    let expected = [
        "test_abort unexpected crash",
        &format!("test_exit_zero unexpected {exit_zero}"),
        "test_first passed",
        "test_hang unexpected timeout",
        "test_last passed",
    ];
    assert_eq!(output.is(1, "\"complete\":true").statuses(), expected);
    let record = project.read("out/record.jsonl");
    assert!(
        record.contains("waiting for rank 1") && record.contains("Where each process was"),
        "{record}"
    );

    let output = project.run(&["--jobs", "2", "-k", "daemon", "-k", "flood", "-k", "last"]);
    assert_nothing_left(&project);
    assert_eq!(project.read("pids").lines().count(), 1);
    output.is(1, "it left a process behind: sleep").is(1, "over its budget of 512.0 MiB");
    assert_eq!(
        output.statuses(),
        ["test_daemon unexpected error", "test_flood unexpected failure", "test_last passed"]
    );
    let tests = output.value()["tests"].as_array().unwrap().clone();
    let flood = tests.iter().find(|test| test["name"] == "test_flood").unwrap();
    let log = project.read(&format!("out/{}", flood["log"].as_str().unwrap()));
    assert!(
        log.len() < (1 << 20) + 200
            && log.contains("the first line")
            && log.contains("the last line")
    );

    let (file, text, code) = match runner {
        Runner::Pytest => ("pytest/test_broken.py", "import no_such_module", 1),
        Runner::Ctest => (
            "ctest/CMakeLists.txt",
            "project(a NONE)\nenable_testing()\nset_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES gone.cmake)",
            3,
        ),
        Runner::Gtest => ("gtest/broken", "", 3),
        Runner::Cargo => ("cargo/src/lib.rs", "not Rust", 3),
        // The config is the listing, so no file can break it.
        Runner::Programs => return,
    };
    assert_eq!(project.write(file, text).run(&["-k", "first"]).code, code);
    assert_nothing_left(&project);
}

fn survives_signals(runner: Runner) {
    let project = unruly(runner, "10m");
    for signal in [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::KILL] {
        let out = format!("out-{}", signal.as_raw());
        project.take_words("pids");
        let mut harness = project.spawn(&[
            "run", "--out", &out, "--jobs", "1", "-k", "first", "-k", "hang", "-k", "last",
        ]);
        wait_until(|| project.read("pids").lines().count() == 2);
        project
            .harness(&["run", "--resume", &out])
            .is(2, "another harness is still writing this run");
        kill_process(Pid::from_child(&harness), signal).unwrap();
        let status = harness.wait().unwrap();
        if signal == Signal::KILL {
            wait_until(|| processes(&project).is_empty());
        } else {
            assert_eq!(status.code(), Some(3));
            assert_nothing_left(&project);
            project.harness(&["replay", &format!("{out}/junit.xml")]).is(3, "the harness got SIG");
        }
        let replayed = project.json(&["replay", &out]);
        assert_eq!(
            replayed.is(3, "stopped before its end").statuses(),
            ["test_first passed", "test_hang not_run", "test_last not_run"]
        );
    }
    let resumed = project.write("misbehave", "").harness(&["run", "--resume", "out-9"]);
    resumed.is(0, "running 2 tests").is(0, "3 passed -> PASSED");
    project.harness(&["replay", "out-9/junit.xml"]).is(0, "3 passed -> PASSED");
}

/// `script` runs the harness, which is `$0`, with too little room for its logs.
fn survives_a_full_disk(runner: Runner, wrapper: &[&str], script: &str, cause: &str) {
    let project = unruly(runner, "10m");
    project.run(&["-k", "first"]).is(0, "\"passed\":1");
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).args(["-c", script, env!("CARGO_BIN_EXE_harness")]);
    command.args([
        "run",
        "--out",
        "disk/out",
        "--no-history",
        "--jobs",
        "2",
        "-k",
        "hang",
        "-k",
        "flood",
    ]);
    command
        .current_dir(project.write("disk/mount point", "").path(""))
        .env_remove("CARGO_TARGET_DIR");
    Output::of(command).is(3, cause).is(3, "2 not run -> INCOMPLETE");
    assert_nothing_left(&project);
}

macro_rules! for_runner {
    ($(#[$needs:meta])* $name:ident, $runner:expr) => {
        mod $name {
            use super::*;

            #[test]
            $(#[$needs])*
            fn hangs_crashes_daemons_and_floods() {
                survives_its_tests($runner);
            }

            #[test]
            $(#[$needs])*
            fn signals_and_resuming() {
                survives_signals($runner);
            }

            #[test]
            $(#[$needs])*
            fn a_limit_on_file_size() {
                survives_a_full_disk($runner, &["sh"], r#"ulimit -f 400 && exec "$0" "$@""#, "File too large");
            }

            #[test]
            #[ignore = "needs user namespaces"]
            fn a_full_disk() {
                let script = r#"mount -t tmpfs -o size=256k none disk && exec "$0" "$@""#;
                survives_a_full_disk($runner, &["unshare", "--map-root-user", "--mount", "sh"], script, "No space left");
            }
        }
    };
}

for_runner!(pytest, Runner::Pytest);
for_runner!(ctest, Runner::Ctest);
for_runner!(cargo, Runner::Cargo);
for_runner!(programs, Runner::Programs);
for_runner!(
    #[ignore = "needs a C++ compiler and GoogleTest"]
    gtest,
    Runner::Gtest
);

#[test]
fn a_hang_shows_the_stack_of_every_rank() {
    let module = "import ctypes, multiprocessing, subprocess, sys, time
def wait_holding_the_lock(): ctypes.PyDLL(None).sleep(600)
def wait_for_peer(): time.sleep(600)
def test_ranks():
    multiprocessing.get_context('fork').Process(target=wait_holding_the_lock).start()
    code = 'import test_it; test_it.wait_for_peer()'
    subprocess.run([sys.executable, '-c', code], capture_output=True, start_new_session=True)";
    let project = Project::new();
    project.with_pytest(module, "timeout = '6s'\nenv = {PYTHONPATH = '{root}/site'}");
    project.write("site/sitecustomize.py", "open('customised', 'w').close()");
    let output = project.harness(&["run"]);
    output
        .is(1, "line 2 in wait_holding_the_lock")
        .is(1, "line 3 in wait_for_peer")
        .is(1, "timed out after");
    assert!(project.path("customised").exists());
    assert_nothing_left(&project);
}

#[test]
fn the_deadline_ends_a_run_that_resume_then_finishes() {
    let project = Project::new();
    let tests = [
        ("a", "echo a >> ran", ""),
        ("b", "echo b >> ran; test -e go || exec sleep 600", ""),
        ("c", "echo c >> ran; exit 1", ""),
    ];
    project.with_ctest(&tests, "").list(json!({"c": "c"})).harness(&["list"]).is(0, "3 tests");
    let output = project.run(&["--jobs", "1", "--deadline", "5s", "--fact", "torch=2.11"]);
    output.is(3, "the deadline of 5s passed").is(3, "b: it was stopped").is(3, "(sleep, sleeping)");
    assert_nothing_left(&project);

    project.harness(&["run", "--resume", "out", "--scope", "all"]).is(2, "cannot be used with");
    let (config, record) = (project.read("harness.toml"), project.read("out/record.jsonl"));
    project.write("harness.toml", config.clone() + "env = {A = '1'}");
    project
        .harness(&["run", "--resume", "out"])
        .is(2, "the config, or the facts or tests of c, have changed");
    assert_eq!(project.read("out/record.jsonl"), record);

    project
        .write("harness.toml", config)
        .write("go", "")
        .write("out/record.jsonl", record + "{\"event\":\"res");
    let mut from_elsewhere =
        project.command(&["run", "--resume", ".", "--known", "../known_failures.json"]);
    from_elsewhere.current_dir(project.path("out"));
    Output::of(from_elsewhere).is(0, "2 passed, 1 known failures -> PASSED");
    assert_eq!(project.take_words("ran"), ["a", "b", "b", "c"]);
    project.harness(&["history", "c"]).is(0, "2.11");
}

#[test]
fn resuming_forgets_neither_a_failed_attempt_nor_an_odd_exit() {
    let project = Project::new();
    let once =
        "test -e failed || ! touch failed || exit 1; touch hanging; test -e go || exec sleep 600";
    let mut harness = project.with_ctest(&[("a", once, "")], "").spawn(&[
        "run",
        "--out",
        "out",
        "--retries",
        "1",
    ]);
    wait_until(|| project.path("hanging").exists());
    harness.kill().and_then(|()| harness.wait()).unwrap();
    project.write("go", "").harness(&["run", "--resume", "out"]).is(1, "1 unexpected failures");

    project.with_pytest("def test_a(): pass", "");
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 7");
    project.run(&[]).is(3, "exited with code 7");
    project
        .write("conftest.py", "")
        .harness(&["run", "--resume", "out"])
        .is(3, "exited with code 7");
}

#[test]
fn a_resumed_run_keeps_its_terms_and_refuses_edited_files() {
    let project = Project::new();
    project
        .with_ctest(&[("t", "true", "")], "")
        .write("source.c", "old")
        .write("known_failures.json", "");
    project.git(&["init", "-q"]);
    project.git(&["add", "."]);
    project.git(&["commit", "-qm", "first"]);
    project
        .list(json!({"t": "c"}))
        .harness(&["run", "--out", "out", "--deny", "now-passing"])
        .is(1, "Forbidden by --deny");
    project
        .list(json!({"t": "c", "u": "c"}))
        .harness(&["run", "--resume", "out"])
        .is(1, "Forbidden by --deny");
    project
        .write("source.c", "new")
        .harness(&["run", "--resume", "out"])
        .is(2, "tracked files have been edited");
    project.git(&["commit", "-qam", "second"]);
    project.harness(&["run", "--resume", "out"]).is(2, "its commit was");
}

#[test]
fn a_resumed_command_cannot_pass_on_its_earlier_report() {
    let project = Project::new();
    let script = format!(
        "test -e go && exit 0; echo \"{}\" > $HARNESS_REPORT; touch go; exec sleep 600",
        report(&passed("a", "t"))
    );
    project.write(
        "harness.toml",
        format!(
            "[[suite]]\nname = 's'\nkind = 'command'\ncommand = ['sh', '-c', {}]",
            json!(script)
        ),
    );
    let mut harness = project.spawn(&["run", "--out", "out"]);
    wait_until(|| project.path("go").exists());
    harness.kill().and_then(|()| harness.wait()).unwrap();
    project.harness(&["run", "--resume", "out"]).is(3, "wrote no report");
}

#[test]
fn a_test_that_kills_its_supervisor_still_leaves_nothing() {
    let project = Project::new();
    let tests =
        [("kills", "setsid sleep 600 & kill -KILL $PPID; sleep 600", ""), ("next", "true", "")];
    let output = project.with_ctest(&tests, "").run(&["--jobs", "1"]);
    assert_eq!(output.statuses(), ["kills unexpected crash", "next passed"]);
    assert_nothing_left(&project);
}

#[test]
fn only_a_process_that_nothing_ends_is_a_leftover() {
    let module = "import os, pytest, subprocess
@pytest.fixture(scope='session')
def server():
    pid = subprocess.check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True)
    yield
    os.kill(int(pid), 15)
def test_a(server): pass
def test_allowed(): subprocess.Popen(['sleep', '600'])
def test_b(): pass
def test_leaks(): subprocess.Popen(['sleep', '600'])
def test_ends_soon(): subprocess.Popen(['sleep', '0.5'])";
    let project = Project::new();
    project.with_pytest(
        module,
        "jobs = 1\n[[suite.override]]\ntests = ['*allowed']\nmay_leave_processes = true",
    );
    assert_eq!(
        project.run(&[]).statuses(),
        [
            "test_a passed",
            "test_allowed passed",
            "test_b passed",
            "test_ends_soon passed",
            "test_leaks unexpected error"
        ]
    );
    assert_nothing_left(&project);
}

#[test]
fn nohup_and_a_stalled_reader_change_nothing() {
    let project = Project::new();
    project.with_ctest(&[("t", "touch begun; until test -e go; do sleep 0.05; done", "")], "");
    let mut nohup = Command::new("nohup");
    nohup.args([env!("CARGO_BIN_EXE_harness"), "run"]).current_dir(project.path(""));
    let mut harness = nohup.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| project.path("begun").exists());
    kill_process(Pid::from_child(&harness), Signal::HUP).unwrap();
    project.write("go", "");
    assert!(harness.wait().unwrap().success());

    let names: Vec<_> = (0..400).map(|number| format!("{number:0400}")).collect();
    project.with_ctest(&names.iter().map(|name| (&**name, "false", "")).collect::<Vec<_>>(), "");
    // Only failures get a line of progress.
    project.list(serde_json::json!({"0*": {"category": "c", "match": "glob"}}));
    let mut harness = project
        .command(&["run", "--deadline", "3s"])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    wait_until(|| harness.try_wait().unwrap().is_some());
    assert_eq!(harness.wait().unwrap().code(), Some(3));
}
