//! What debuggers and a suite's own command add to a timeout.

use crate::mocks::playing;
use crate::support::{Output, Project};

/// Runs the harness with only this debugger on PATH.
fn with_debugger(project: &Project, debugger: Option<&str>, arguments: &[&str]) -> Output {
    std::fs::create_dir_all(project.path("bin")).unwrap();
    for name in debugger.into_iter().chain(["sh", "sleep"]) {
        let _ =
            std::os::unix::fs::symlink(which::which(name).unwrap(), project.path("bin").join(name));
    }
    let mut command = project.command(arguments);
    command.env("PATH", project.path("bin"));
    Output::of(command)
}

const RUN: [&str; 5] = ["run", "--out", "out", "--format", "json"];

fn equal_stacks_are_folded(debugger: &str) {
    let project = playing(&["absent"], "");
    let log = project.log_of(&with_debugger(&project, Some(debugger), &RUN), "absent");
    let stack_of = |ranks: &str| {
        let heading = format!("Native stack of the main thread of {ranks}:\n");
        log.split_once(&heading).unwrap_or_else(|| panic!("{log}")).1.split("\n\n").next().unwrap()
    };
    assert!(stack_of("rank 2").contains("stay_away in ranks.c:"), "{log}");
    assert!(stack_of("ranks 0, 1, 3").contains("cuStreamSynchronize in "), "{log}");
    assert!(log.contains("\nrank 3, process ") && !log.contains("harness_preload::"), "{log}");
    with_debugger(&project, None, &["doctor"]).is(0, &format!("bin/{debugger}"));
}

#[test]
#[ignore = "needs eu-stack, and leave to trace"]
fn eu_stack_gives_stacks() {
    equal_stacks_are_folded("eu-stack");
}

#[test]
#[ignore = "needs gdb, and leave to trace"]
fn gdb_gives_stacks() {
    equal_stacks_are_folded("gdb");
}

#[test]
fn a_suites_command_runs_for_each_rank_within_its_limit() {
    let script = "test -d /proc/{pid} && echo half $(({rank} / 2)); test {rank} != 3 || sleep 60";
    let project = playing(
        &["absent"],
        &format!("on_timeout = ['sh', '-c', '{script}']\non_timeout_limit = '1s'"),
    );
    let output = with_debugger(&project, None, &RUN);
    let log = project.log_of(&output, "absent");
    for part in [
        "Output of on_timeout for ranks 0, 1:\nhalf 0\n",
        "Output of on_timeout for rank 2:\nhalf 1\n",
        "Output of on_timeout for rank 3:\nhalf 1\n[harness] the command ran out of time\n",
    ] {
        assert!(log.contains(part), "{log}");
    }
    assert!(output.value()["groups"][0]["signature"].as_str().unwrap().ends_with("wait in it"));
    with_debugger(&project, None, &["doctor"]).is(0, "neither eu-stack nor gdb is on PATH");
}
