//! What `run` selects, records and leaves behind.

use serde_json::json;

use crate::support::{Output, Project, failed, fixture, passed, shell_suite};

#[test]
fn a_scope_selects_suites_and_makes_no_key_stale() {
    let project = Project::new();
    let slow = shell_suite("slow", &failed("a", "big", "no"), "exit 1")
        + "scopes = ['all']\nfacts = {torch = ['echo', '2.11.0']}\n";
    project.write("ci/harness.toml", shell_suite("quick", &passed("a", "small"), "") + &slow);
    project.list(json!({"big": {"category": "c", "when": {"torch": ">=2.11"}}, "gone": "c", "left": {"category": "c", "suite": "quick"}}));

    let smoke = project.json(&["run"]);
    assert_eq!(
        (smoke.statuses(), &smoke.value()["stale"]),
        (vec!["small passed".to_owned()], &json!(["left"]))
    );
    let all = project.json(&["run", "--scope", "all", "--out", "out"]);
    assert_eq!(all.is(0, "\"known\":1").value()["stale"], json!(["gone", "left"]));
    assert_eq!(
        project.json(&["replay", "out/junit.xml"]).value()["stale"],
        json!(["gone", "left"])
    );
    project
        .harness(&["replay", "out", "--fact", "torch=2.10"])
        .is(1, "the entry requires torch >=2.11");
    project.harness(&["run", "--out", "out"]).is(2, "out is not empty");
}

#[test]
fn only_tests_that_ran_count_towards_a_minimum() {
    let skipped = "<testcase name='s'><skipped/></testcase>";
    let project = Project::new();
    project
        .write("harness.toml", shell_suite("s", &(passed("a", "t") + skipped), "") + "minimum = 2");
    project.harness(&["run"]).is(3, "s: only 1 test ran, but the suite's `minimum` is 2");
    project.write(
        "harness.toml",
        shell_suite("s", &passed("a", "t"), "") + &shell_suite("idle", skipped, ""),
    );
    project.harness(&["run"]).is(3, "idle: no test ran");
}

#[test]
fn a_gap_keeps_its_kind_when_stored_and_a_record_without_kinds_opens() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &passed("a", "t"), "exit 7"));
    let ran = project.json(&["run", "--out", "out"]).is(3, "").value();
    let gap = |kind| json!([{"kind": kind, "suite": "s", "message": ran["gaps"][0]}]);
    let replay = |path| project.json(&["replay", path]).is(3, "").value()["gap_details"].clone();
    assert_eq!(ran["gap_details"], gap("runner"));
    assert_eq!(replay("out"), gap("runner"));
    assert_eq!(replay("out/junit.xml"), gap("runner"));

    let record = project.read("out/record.jsonl");
    for kind in ["", r#""kind":"of_a_later_release","#] {
        project.write("other/record.jsonl", record.replace(r#""kind":"runner","#, kind));
        assert_eq!(replay("other"), gap("unknown"));
    }
}

#[test]
fn a_suite_without_its_gpu_is_no_proof_unless_it_is_optional() {
    let project = Project::new();
    let config = shell_suite("cpu", &passed("a", "t"), "")
        + &shell_suite("gpu", &passed("a", "t"), "")
        + "requires = 'gpu'\n";
    let without_gpu = |arguments| {
        let mut command = project.command(arguments);
        command.env("CUDA_VISIBLE_DEVICES", "");
        Output::of(command)
    };
    project.write("harness.toml", &config);
    without_gpu(&["run"]).is(3, "gpu: it needs a GPU");
    project.write("harness.toml", config + "optional = true");
    without_gpu(&["run"])
        .is(0, "Suites left out (1):\n  - gpu: it needs a GPU")
        .is(0, "\n1 passed -> PASSED");
    without_gpu(&["run", "--require", "gpu"]).is(3, "gpu: it needs a GPU");

    project.write("sick.c", "int cuInit(unsigned flags) { return 999; }");
    let mut compiler = std::process::Command::new("cc");
    compiler.args(["-shared", "-fPIC", "sick.c", "-o", "libcuda.so"]).current_dir(project.path(""));
    assert!(compiler.status().unwrap().success());
    let mut with_broken_driver = project.command(&["run"]);
    with_broken_driver.env("LD_LIBRARY_PATH", project.path(""));
    Output::of(with_broken_driver).is(3, "the CUDA driver says CUDA_ERROR_UNKNOWN");
}

#[test]
fn stored_runs_still_open_and_newer_ones_are_refused() {
    let project = Project::new();
    for path in ["runs/version-1", "runs/version-1/junit.xml"] {
        project
            .harness(&["replay", &fixture(path)])
            .is(0, "1 passed, 1 flaky, 1 skipped -> PASSED");
    }
    for path in ["runs/version-2", "runs/version-2/junit.xml"] {
        let shard = project.json(&["replay", &fixture(path), "--shard", "1/2"]);
        assert_eq!(
            shard.is(0, "\"variant\":\"backend=host\"").statuses(),
            ["once flaky failure", "waits passed"]
        );
    }
    let record = std::fs::read_to_string(fixture("runs/version-1/record.jsonl")).unwrap();
    project.write("newer/record.jsonl", record.replacen("\"version\":1", "\"version\":99", 1));
    project.harness(&["replay", "newer"]).is(2, "record.jsonl:1: this record is of version 99");
    project.write("damaged/record.jsonl", record.replacen("\n{", "\n?", 1));
    project.harness(&["replay", "damaged"]).is(2, "record.jsonl:2: ");
}

#[test]
fn progress_is_a_bar_on_a_terminal_and_lines_elsewhere() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &passed("a", "t"), ""));
    let plain = project.harness(&["run"]);
    assert!(plain.stderr.contains("s: running") && !plain.stderr.contains('\u{1b}'), "{plain:?}");

    let mut on_terminal = std::process::Command::new("python3");
    on_terminal.args([
        "-c",
        "import pty, sys; pty.spawn(sys.argv[1:])",
        env!("CARGO_BIN_EXE_harness"),
        "run",
    ]);
    on_terminal.current_dir(project.path("")).env_remove("CI").env("TERM", "xterm");
    let screen = Output::of(on_terminal);
    assert!(screen.stdout.contains("] 0/1 ") && !screen.stdout.contains("pass a::t"), "{screen:?}");
}
