//! `init` and `doctor`.

use crate::support::{Output, Project, passed, shell_suite};

/// As on a machine that has pytest and CMake.
fn with_tools_on_path(project: &Project, arguments: &[&str]) -> Output {
    Project::new().with_ctest(&[("t", "true", "")], "").harness(&["list"]).is(0, "1 test");
    let path = format!(
        "{}/tools/setup/tools/bin:{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::env::var("PATH").unwrap()
    );
    let mut command = project.command(arguments);
    command.env("PATH", path);
    Output::of(command)
}

#[test]
fn init_writes_a_config_that_works() {
    Project::new().harness(&["init"]).is(2, "name the kind with --kind");
    let cmake = "cmake_minimum_required(VERSION 3.21)\nproject(a NONE)\nenable_testing()\nadd_test(NAME t COMMAND true)";
    let package = "[package]\nname = 'a'\nedition = '2021'\n[workspace]";
    for files in [
        &[("tests/test_a.py", "def test_a(): pass")][..],
        &[("CMakeLists.txt", cmake)],
        &[
            ("Cargo.toml", package),
            ("src/lib.rs", "#[test] fn t() { assert!(std::path::Path::new(\"src\").exists()) }"),
        ],
    ] {
        let project = Project::new();
        for (name, text) in files {
            project.write(name, text);
        }
        project.harness(&["init"]).is(0, "Wrote harness.toml and known_failures.json");
        with_tools_on_path(&project, &["doctor"]).is(0, "Nothing is missing");
        with_tools_on_path(&project, &["run"]).is(0, "1 passed -> PASSED");
        project.harness(&["init"]).is(2, "harness.toml already exists");
    }
}

#[test]
fn a_cmake_project_is_judged_as_its_clean_build_would_be() {
    let top =
        "cmake_minimum_required(VERSION 3.21)\nproject(a C)\nenable_testing()\nadd_subdirectory(t)";
    let (program, test) = ("add_executable(t t.c)\n", "add_test(NAME t COMMAND ./t)\n");
    let project = Project::new();
    project.write("CMakeLists.txt", top).write("t/CMakeLists.txt", [program, test].concat());
    project.write("t/t.c", "int main(void) { return 1; }").harness(&["init"]).is(0, "Wrote");
    let run = || with_tools_on_path(&project, &["run"]);
    run().is(1, "1 unexpected");
    project.write("t/t.c", "int main(void) { return 0; }");
    run().is(0, "set-up build: cached");
    project.write("CMakeLists.txt", top.replace("enable_testing()", ""));
    run().is(3, "no test ran");
    project.write("CMakeLists.txt", top);
    run().is(0, "1 passed");
    project.write("t/CMakeLists.txt", test);
    run().is(1, "not_started");
}

#[test]
fn a_step_that_configures_and_builds_starts_anew_when_cmakes_files_change() {
    let top = "cmake_minimum_required(VERSION 3.21)\nproject(a NONE)\nenable_testing()\nadd_test(NAME t COMMAND ./t)\n";
    let config = "[[setup]]\nname = 'build'\nrun = [['cmake', '-S', '.', '-B', '{build}'], ['cmake', '--build', '{build}']]\n\
        [[suite]]\nname = 'c'\nkind = 'ctest'\nsetup = ['build']\ndir = '{build}'";
    let project = Project::new();
    let program = "add_custom_target(program ALL cp /bin/true t)";
    project.write("harness.toml", config).write("CMakeLists.txt", [top, program].concat());
    let run = || with_tools_on_path(&project, &["run"]);
    run().is(0, "1 passed");
    project.write(".harness/setup/build/object", "kept");
    run().is(0, "1 passed");
    assert_eq!(project.read(".harness/setup/build/object"), "kept");
    project.write("CMakeLists.txt", top);
    run().is(1, "not_started");
}

#[test]
fn init_on_a_full_disk_leaves_no_config() {
    let project = Project::new();
    let mut full = std::process::Command::new("sh");
    full.args([
        "-c",
        "trap '' XFSZ; ulimit -f 0; exec \"$0\" init --kind cargo",
        env!("CARGO_BIN_EXE_harness"),
    ]);
    full.current_dir(project.path(""));
    Output::of(full).is(2, "File too large");
    assert_eq!(project.path("").read_dir().unwrap().count(), 0);
    project.harness(&["init", "--kind", "cargo"]).is(0, "Wrote harness.toml");
}

#[test]
fn doctor_says_what_is_missing() {
    let project = Project::new();
    project.harness(&["doctor"]).is(2, "write one with `harness init`");
    let suites = [
        "known = 'gone.json'\n[[setup]]\nname = 'venv'\nrun = [['no-such-installer']]\npath = '{venv}/bin'\n",
        "[[suite]]\nname = 'py'\nkind = 'pytest'\ncommand = ['python3', '-m', 'no_pytest']\nlauncher = ['no-such-srun']\n",
        "[[suite]]\nname = 'old'\nkind = 'ctest'\ncommand = ['sh', '-c', 'echo ctest version 3.16.3']\ndir = 'build'\ngpus = 2\n",
        "[[suite]]\nname = 'later'\nkind = 'gtest'\ncommand = ['built-later']\nsetup = ['venv']\nrequires = 'gpu'\noptional = true\n",
        &shell_suite("fine", &passed("a", "t"), ""),
    ];
    let mut doctor =
        project.write("harness.toml", suites.concat()).command(&["doctor", "--format", "json"]);
    doctor.env("CUDA_VISIBLE_DEVICES", "");
    let output = Output::of(doctor);
    let missing = output
        .is(3, "built-later is not on PATH; a set-up step may provide it")
        .is(3, "later would be left out")
        .value()["missing"]
        .clone();
    let expected = [
        "gone.json",
        "py: no-such-srun is not on PATH",
        "No module named no_pytest",
        "old cannot run: it needs 2 GPUs",
        "CTest is 3.16",
        "there is no directory build",
        "no-such-installer",
    ];
    assert_eq!(missing.as_array().unwrap().len(), expected.len(), "{missing}");
    for (found, expected) in missing.as_array().unwrap().iter().zip(expected) {
        assert!(found.as_str().unwrap().contains(expected), "{found} lacks {expected}");
    }
}
