//! A test has the outcome that its own runner gives it, and a pass needs proof that it ran.

mod cargo;
mod command;
mod ctest;
mod gtest;
mod pytest;

use crate::mocks::{on_gpus, with_gpus};
use crate::support::{Output, Project};

/// Runs into `out`, with `variables` in the caller's environment.
fn run_with(project: &Project, variables: &[(&str, &str)]) -> Output {
    let _ = std::fs::remove_dir_all(project.path("out"));
    let mut command = project.command(&["run", "--out", "out", "--format", "json"]);
    command.envs(variables.iter().copied());
    Output::of(command)
}

fn write_program(project: &Project, name: &str, text: &str) {
    use std::os::unix::fs::PermissionsExt;
    let executable = std::fs::Permissions::from_mode(0o755);
    std::fs::set_permissions(project.write(name, text).path(name), executable).unwrap();
}

#[test]
fn srun_does_not_undo_the_choice_of_gpus() {
    let project = with_gpus();
    // As Slurm does, it gives each step its GPUs anew, by the step's own numbers.
    let srun = "#!/bin/sh\nwhile case $1 in -*) ;; *) false;; esac; do shift 2; done\n\
        CUDA_VISIBLE_DEVICES=$(cat step) exec \"$@\"";
    write_program(&project, "srun", srun);
    write_program(&project, "launch", "#!/bin/sh\nexec ./srun -n 1 \"$@\"");
    // Each waits for the other, so the two hold all four GPUs.
    let script =
        "echo $CUDA_VISIBLE_DEVICES >> seen; until [ $(wc -l < seen) = 2 ]; do sleep 0.05; done";
    for (launcher, step, expected) in [
        ("'./srun', '-J', 'test'", "0,1,2,3", ["0,1", "2,3"]),
        ("'./srun', '-n', '1', 'env', 'A=1'", "4,5,6,7", ["4,5", "6,7"]),
        ("'./launch'", "0,1,2,3", ["0,1", "2,3"]),
        // With --gpus-per-task, a rank has no others.
        ("'./srun'", "5", ["5", "5"]),
    ] {
        let settings = format!("gpus = 2\njobs = 2\ntimeout = '1m'\nlauncher = [{launcher}]");
        project.write("step", step).with_ctest(&[("a", script, ""), ("b", script, "")], &settings);
        on_gpus(&project, None, &["run", "--jobs", "2"]).is(0, "\"passed\":2");
        let mut seen = project.take_words("seen");
        seen.sort();
        assert_eq!(seen, expected, "{launcher}");
    }
}
