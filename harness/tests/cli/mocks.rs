//! The stand-ins of `fixtures/drivers`.

use std::path::Path;
use std::process::Command;

use crate::support::{Output, Project, fixture};

/// A relative `source` is in `fixtures/drivers`.
pub fn compile(project: &Project, source: &str, output: &str, flags: &[&str]) {
    std::fs::create_dir_all(project.path(output).parent().unwrap()).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .current_dir(project.path(""))
        .arg("-fPIC")
        .arg(Path::new(&fixture("drivers")).join(source));
    assert!(compiler.args(["-o", output]).args(flags).status().unwrap().success());
}

pub fn add_nccl(project: &Project, output: &str, version: u32) {
    let flags = ["-shared", "-Wl,-soname,libnccl.so.2", &format!("-DVERSION={version}")];
    compile(project, "nccl.c", output, &flags);
}

/// A project on a machine with four GPUs.
pub fn with_gpus() -> Project {
    let project = Project::new();
    compile(&project, "cuda.c", "libcuda.so", &["-shared"]);
    project
}

pub fn on_gpus(project: &Project, visible: Option<&str>, arguments: &[&str]) -> Output {
    let mut command = project.command(&[arguments, &["--format", "json"]].concat());
    command.env("LD_LIBRARY_PATH", project.path("")).env("SICK_GPUS", project.path("sick"));
    command
        .env_remove("CUDA_VISIBLE_DEVICES")
        .envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
    Output::of(command)
}

pub const TIMED_OUT: &str = "timed out after 3s";

/// A suite with a test for each of these arguments to `fixtures/suites/hangs/ranks.c`.
pub fn playing(scenes: &[&str], settings: &str) -> Project {
    let (project, linked) = (Project::new(), ["-Lmocks", "-l:libcuda.so.1", "-pthread"]);
    let directory = format!("-Wl,-rpath,{}", project.path("mocks").display());
    let linked = [&linked[..], &[&directory]].concat();
    compile(&project, "streams.c", "mocks/libcuda.so.1", &["-shared", "-pthread"]);
    compile(
        &project,
        "async_nccl.c",
        "mocks/libnccl.so.2",
        &[&linked[..], &["-shared", "-Wl,-soname,libnccl.so.2"]].concat(),
    );
    compile(
        &project,
        "../suites/hangs/ranks.c",
        "ranks",
        &[&linked[..], &["-g", "-l:libnccl.so.2"]].concat(),
    );
    let program = |scene: &&str| {
        let words = Vec::from_iter(["./ranks"].into_iter().chain(scene.split(' ')));
        format!("programs.{scene:?} = {words:?}\n")
    };
    let suite = "jobs = 6\nhistory = 'history.sqlite'\n[[suite]]\nname = 's'\nkind = 'programs'\njobs = 6\ntimeout = '3s'";
    let programs = String::from_iter(scenes.iter().map(program));
    project.write(
        "harness.toml",
        format!("{suite}\nlibrary = 'mocks/libnccl.so.2'\n{settings}\n{programs}"),
    );
    project
}
