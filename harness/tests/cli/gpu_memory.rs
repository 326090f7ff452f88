//! Tests that share a mock GPU of 100 GiB.

use serde_json::json;

use crate::mocks::{compile, on_gpus, with_gpus};
use crate::support::{Output, Project, fixture};

/// Holds as many GiB as its argument says, for a while. It notes how many tests held some.
const HOLD: &str = r#"
echo $1 > memory/$$; trap 'rm memory/$$' EXIT
sleep 0.7
ls memory | wc -l >> together
[ $(cat memory/* | paste -sd+ | xargs -I{} sh -c 'echo $(({}))') -le 100 ] || { sleep 0.3; echo "${2:-CUDA error: out of memory}"; exit 1; }
"#;

fn holding(tests: &[(&str, &str)]) -> Project {
    let project = with_gpus();
    compile(&project, "nvml.c", "libnvidia-ml.so.1", &["-shared"]);
    std::fs::create_dir(project.path("memory")).unwrap();
    let programs = tests
        .iter()
        .map(|(name, script)| format!("programs.{name} = ['sh', '-c', {}]\n", json!(script)));
    let suite = "history = 'history.sqlite'\n[[suite]]\nname = 's'\nkind = 'programs'\ngpus = 2\njobs = 8\n";
    project
        .write("hold", HOLD)
        .write("harness.toml", suite.to_owned() + &String::from_iter(programs));
    project
}

/// Also returns the most tests that held memory at once.
fn run(project: &Project) -> (Output, usize) {
    let output = on_gpus(project, None, &["run", "--virtual-gpus", "2", "--jobs", "8"]);
    (
        output,
        project.take_words("together").iter().map(|count| count.parse().unwrap()).max().unwrap(),
    )
}

#[test]
fn a_test_that_runs_out_beside_others_runs_again_alone_and_next_time_waits_for_room() {
    let project = holding(&["a", "b", "c", "d"].map(|name| (name, "sh hold 35")));
    let (first, together) = run(&project);
    first
        .is(0, "\"passed\":4")
        .is(0, "ran out of GPU memory beside other tests, and ran again alone");
    assert!(together > 2);
    let (second, together) = run(&project);
    assert!(
        together == 2 && !second.is(0, "\"passed\":4").stdout.contains("ran again"),
        "{second:?}"
    );
}

#[test]
fn only_a_few_tests_start_before_any_is_measured() {
    let project =
        holding(&["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, "sh hold 18")));
    let (output, together) = run(&project);
    assert!(
        together == 4 && !output.is(0, "\"passed\":8").stdout.contains("ran again"),
        "{output:?}"
    );
}

#[test]
fn what_fails_alone_too_or_for_another_reason_counts() {
    let other = "echo once >> ran; sh hold 1 oops; echo wrong sum; false";
    let project = holding(&[
        ("huge", "sh hold 150"),
        ("other", other),
        ("silent", "sh hold 1 oops || kill -SEGV $$"),
    ]);
    let statuses = run(&project).0.statuses();
    assert_eq!(
        statuses,
        ["huge unexpected failure", "other unexpected failure", "silent flaky crash"]
    );
    assert_eq!(project.take_words("ran"), ["once"]);
}

#[test]
fn a_stored_history_with_peaks_opens_whole() {
    let project = holding(&["a", "b", "c", "d"].map(|name| (name, "sh hold 35")));
    let stored = std::fs::read(fixture("histories/version-1-gpu-memory.sqlite")).unwrap();
    assert_eq!(run(project.write("history.sqlite", stored)).1, 2);
}

#[test]
fn a_mention_of_memory_or_a_test_without_a_gpu_gets_no_second_attempt() {
    let once = |name, line| {
        format!(
            "sh hold 1; [ -e {name} ] && exit; touch {name}; echo '{line}'; echo Error: wrong sum; false"
        )
    };
    let tests = [
        ("name", once("a", "[ RUN      ] GpuAllocator.HandlesOutOfMemory")),
        ("quote", once("b", "raises(CUDA out of memory)")),
    ];
    let project = holding(&tests.each_ref().map(|(name, script)| (*name, &**script)));
    assert_eq!(run(&project).0.statuses(), ["name unexpected failure", "quote unexpected failure"]);

    let project = holding(&[
        ("huge", "sh hold 150"),
        ("cpu", "sleep 1.5; [ -e a ] || { touch a; kill -SEGV $$; }"),
    ]);
    let no_gpu = "[[suite.override]]\ntests = ['cpu']\ngpus = 0";
    project.write("harness.toml", project.read("harness.toml") + no_gpu);
    assert_eq!(run(&project).0.statuses(), ["cpu unexpected crash", "huge unexpected failure"]);
}
