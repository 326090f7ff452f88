use serde_json::json;

use crate::mocks::add_nccl;
use crate::support::{Project, entry, failed, passed, shell_suite};

/// Opens the library as its argument names it, starts a communicator and notes which release served.
const START: &str = r#"
import ctypes, sys
class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]
comm, id = ctypes.c_long(), Id()
id.bytes[127] = 5
assert ctypes.CDLL(sys.argv[1]).ncclCommInitRank(ctypes.byref(comm), 8, id, 5) == 0
print(comm.value, file=open("served", "a"))
"#;
const BY_NAME: &str = "LD_LIBRARY_PATH=wheel python3 start.py libnccl.so.2";
const BY_PATH: &str = "python3 start.py wheel/libnccl.so.2";

fn with_releases() -> Project {
    let project = Project::new();
    add_nccl(&project, "wheel/libnccl.so.2", 22809);
    add_nccl(&project, "new build/libnccl.so", 23203);
    project.write("start.py", START);
    project
}

#[test]
fn the_chosen_library_replaces_the_bundled_one_and_is_recorded() {
    let project = with_releases();
    project.with_ctest(
        &[("a", BY_NAME, "")],
        "library = 'new build/libnccl.so'\nfacts = {library = 'stale'}",
    );
    project.run(&[]).is(0, "\"passed\":1");
    assert_eq!(project.take_words("served"), ["23203"]);
    let record = project.read("out/record.jsonl");
    for fact in [
        r#""library":"nccl""#,
        r#""library_version":"2.32.3""#,
        "new build/libnccl.so\",\"library_sha256",
    ] {
        assert!(record.contains(fact), "{record}");
    }

    project.run(&["--library", "wheel/libnccl.so.2"]).is(0, "\"passed\":1");
    assert_eq!(project.take_words("served"), ["22809"]);
}

#[test]
fn a_run_that_may_have_tested_another_library_is_no_proof() {
    let project = with_releases();
    let run = |tests: &[(&str, &str, &str)]| {
        project.with_ctest(tests, "").run(&["--library", "new build/libnccl.so"])
    };
    run(&[("a", BY_NAME, ""), ("b", BY_PATH, "")]).is(3, "wheel/libnccl.so.2 in place of");
    let swapped = format!("LD_PRELOAD=${{LD_PRELOAD%%:*}} {BY_NAME}");
    run(&[("a", BY_NAME, ""), ("b", &swapped, "")]).is(3, "wheel/libnccl.so.2 in place of");
    run(&[("a", &format!("LD_PRELOAD= {BY_NAME}"), "")])
        .is(3, "no test started a communicator with");
    run(&[("a", &format!("{BY_NAME}; touch -t 200101010000 new*/*.so"), "")])
        .is(3, "changed during the run");
}

#[test]
fn several_libraries_are_a_matrix_for_the_suites_that_name_one() {
    let project = with_releases();
    let plain = shell_suite("plain", &failed("A", "b", "no"), "exit 1");
    project.with_ctest(
        &[("a", &format!("{BY_NAME}; false"), "")],
        &format!("library = 'absent.so'\n{plain}"),
    );
    project.list(json!({"a": entry(json!({"when": {"library_version": "<2.30"}}))}));
    let output = project.harness(&[
        "run",
        "--library",
        "wheel/libnccl.so.2",
        "--library",
        "new build/libnccl.so",
    ]);
    output
        .is(1, "2 unexpected failures, 1 known failures")
        .is(1, "--scope smoke --suite plain --test");
    output
        .is(1, "--library wheel/libnccl.so.2 --library 'new build/libnccl.so' --suite c --variant");
    let mut served = project.take_words("served");
    served.sort();
    assert_eq!(served, ["22809", "23203"]);
    project.harness(&["run", "--suite", "c"]).is(3, "absent.so: No such file");
}

#[test]
fn a_file_that_is_no_such_library_is_named() {
    let project = with_releases();
    crate::mocks::compile(&project, "cuda.c", "driver.so", &["-shared"]);
    project.with_ctest(&[("a", BY_NAME, "")], "");
    for (file, code, why) in [
        ("absent.so", 2, "absent.so: No such file"),
        ("wheel", 2, "wheel: Is a directory"),
        ("start.py", 2, "start.py: this is not a shared library"),
        ("driver.so", 3, "driver.so: this is no usable NCCL or RCCL: it has no ncclGetVersion"),
    ] {
        project.harness(&["run", "--library", file]).is(code, why);
    }
}

#[test]
fn a_rerun_is_on_the_libraries_that_failed() {
    let project = with_releases();
    let fails_on_old = format!("{BY_NAME}; ! grep 22809 served");
    project.with_ctest(&[("a", &fails_on_old, "")], "library = 'new build/libnccl.so'\njobs = 1");
    let old = ["--library", "wheel/libnccl.so.2"];
    let both = [&["--library", "new build/libnccl.so"], &old[..]].concat();
    for (folder, libraries) in [("one", &old[..]), ("two", &both)] {
        project.harness(&[&["run", "--out", folder], libraries].concat()).is(1, "1 unexpected");
        project.take_words("served");
        project.harness(&["run", "--rerun-failed", folder]).is(1, "1 unexpected");
        assert_eq!(project.take_words("served"), ["22809"]);
    }
    project
        .harness(&["run", "--rerun-failed", "one", "--library", "new build/libnccl.so"])
        .is(0, "1 passed");
    project.harness(&["run", "--rerun-failed", "two", old[0], old[1]]).is(2, "has no such variant");
}

#[test]
fn a_suite_that_is_given_a_library_is_not_left_out() {
    let project = with_releases();
    let plain = shell_suite("plain", &passed("A", "b"), "");
    project.with_ctest(
        &[("a", BY_NAME, "")],
        &format!("library = 'x'\ngpus = 99\noptional = true\n{plain}"),
    );
    project.run(&[]).is(0, "left_out");
    project.run(&["--library", "wheel/libnccl.so.2"]).is(3, "it needs 99 GPUs");
}

#[test]
fn an_added_entry_is_for_the_library_that_failed() {
    let project = with_releases();
    project
        .with_ctest(&[("a", &format!("{BY_NAME}; test $(tail -1 served) = 23203"), "")], "jobs = 1")
        .list(json!({}));
    let both = ["--library", "wheel/../wheel/libnccl.so.2", "--library", "new build/libnccl.so"];
    project.run(&both).is(1, "\"unexpected\":1");
    project.harness(&["update", "out", "--add", "--write"]).is(0, "");
    let list: serde_json::Value =
        serde_json::from_str(&project.read("known_failures.json")).unwrap();
    assert_eq!(
        list["tests"]["a"]["when"],
        json!({"library": "nccl", "library_version": ">=2.28,<2.29"})
    );
    project.run(&both[..2]).is(0, "\"known\":1");
}

#[test]
fn a_configs_matrix_of_libraries_is_not_overridden() {
    let project = with_releases();
    let matrix =
        "matrix = {file = ['wheel/libnccl.so.2', 'new build/libnccl.so']}\nlibrary = '{file}'";
    project
        .with_ctest(&[("a", BY_NAME, "")], &format!("{matrix}\njobs = 1"))
        .run(&[])
        .is(0, "\"passed\":2");
    assert_eq!(project.take_words("served"), ["22809", "23203"]);
    project.harness(&["run", "--library", "wheel/libnccl.so.2"]).is(2, "choose with --variant");
}
