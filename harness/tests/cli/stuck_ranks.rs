//! A timeout says which rank is missing, from the files of comm-lib or of a mock library.

use serde_json::json;

use crate::support::{Output, Project, entry};

const TIMED_OUT: &str = "timed out after 2s";
const ONE_MISSING: &str = "rank 2 never entered all_reduce #41; ranks 0, 1, 3 wait in it";

/// A CTest suite with a test for each of the mock's scenes.
fn playing(scenes: &[&str]) -> Project {
    let scripts = Vec::from_iter(scenes.iter().map(|it| format!("python3 mock_library.py {it}")));
    let tests = scenes
        .iter()
        .zip(&scripts)
        .map(|(scene, script)| (scene.split(' ').next().unwrap(), script.as_str(), "LABELS scene"));
    let project = Project::copy_of("stuck-ranks");
    project.with_ctest(&Vec::from_iter(tests), "timeout = '2s'");
    project
}

fn message(output: &Output, name: &str) -> String {
    output.test(name)["message"].as_str().unwrap().to_owned()
}

#[test]
fn the_missing_rank_is_in_every_report_and_can_be_listed() {
    let project = playing(&["one_missing"]);
    let (output, expected) = (project.run(&[]), format!("{TIMED_OUT}: {ONE_MISSING}"));
    assert_eq!(output.statuses(), ["one_missing unexpected timeout"]);
    assert_eq!(message(&output, "one_missing"), expected);
    let xml = project.read("out/junit.xml");
    assert!(xml.contains(&format!("message=\"{expected}\"")), "{xml}");
    assert!(xml.contains(&format!("\n{ONE_MISSING}: all_reduce(100 x float32)")), "{xml}");
    project.harness(&["replay", "out"]).is(1, &expected);

    project.list(json!({"one_missing": entry(json!({"message": "rank 2 never entered"}))}));
    project.harness(&["replay", "out"]).is(0, "1 known failures");
}

#[test]
fn what_the_ranks_say_is_merged_and_the_cause_comes_first() {
    let scenes = [
        ("joining", "ranks 2, 3, 5, 7-63 never entered init; ranks 0, 1, 4 wait in it"),
        ("chain", "rank 0 waits in recv #3 for rank 1"),
        ("all_entered", "ranks 0-3 wait in all_gather #2, which all have entered"),
        ("failed", "ranks 0, 1 had an error"),
    ];
    let project = playing(&scenes.map(|(scene, _)| scene));
    let output = project.run(&["--jobs", "4"]);
    for (scene, line) in scenes {
        assert_eq!(message(&output, scene), format!("{TIMED_OUT}: {line}"));
    }
    project.harness(&["replay", "out"]).is(1, "ranks <n> never entered init; ranks <n> wait in it");
    let xml = project.read("out/junit.xml");
    for lines in [
        "communicator aa01: rank 0 waits in recv #3 for rank 1: recv(100 x float32)\n\
         communicator 9f2c41d0: rank 0 waits in send #1 for rank 2: send(100 x float32)\n\
         communicator 9f2c41d0: rank 0 never entered broadcast #7; ranks 1, 2 wait in it: \
         broadcast(100 x float32)",
        "\nranks 0, 1 had an error: rank 2 (pid ",
    ] {
        assert!(xml.contains(lines), "{xml}");
    }
}

#[test]
fn unusable_files_are_passed_over_and_odd_text_stays_text() {
    let project = playing(&["unusable", "odd_text"]);
    let output = project.run(&["--jobs", "2"]);
    assert_eq!(message(&output, "unusable"), TIMED_OUT);
    let line = r"rank 1 never entered <b>&\u{1b}[2J\n #1; rank 0 waits in it";
    assert_eq!(message(&output, "odd_text"), format!("{TIMED_OUT}: {line}"));
    assert!(project.read("out/junit.xml").len() < 20_000);
}

#[test]
fn an_earlier_test_on_the_lane_is_not_blamed_on_a_later_one() {
    let output = playing(&["one_missing exit", "silent"]).run(&["--jobs", "1"]);
    assert_eq!(output.statuses(), ["one_missing passed", "silent unexpected timeout"]);
    assert_eq!(message(&output, "silent"), TIMED_OUT);
}

#[test]
fn each_test_of_a_pytest_worker_answers_only_for_its_own_files() {
    let module = "import shutil, mock_library as mock\n\
        def test_leaves_files(): mock.one_missing()\n\
        def test_hangs_alone(): mock.hang()\n\
        def test_removes_the_folder(): shutil.rmtree(mock.folder())\n\
        def test_hangs_in_a_call(): mock.one_missing(); mock.hang()\n";
    let project = Project::copy_of("stuck-ranks");
    let output = project.with_pytest(module, "timeout = '2s'").run(&["--jobs", "1"]);
    assert_eq!(output.value()["counts"]["passed"], 2);
    assert_eq!(message(&output, "test_hangs_alone"), TIMED_OUT);
    assert_eq!(message(&output, "test_hangs_in_a_call"), format!("{TIMED_OUT}: {ONE_MISSING}"));
}

#[test]
fn a_command_suite_that_hangs_names_the_rank_too() {
    let project = Project::copy_of("stuck-ranks");
    project.write(
        "harness.toml",
        "[[suite]]\nname = 's'\nkind = 'command'\ntimeout = '2s'\n\
         command = ['python3', 'mock_library.py', 'one_missing']",
    );
    project.harness(&["run"]).is(3, &format!("and wrote no report: {ONE_MISSING}"));
}

/// The suite's test is this very test again, as three ranks of which the last stays away.
#[test]
fn comm_lib_writes_what_the_harness_reads() {
    use comm_lib::{Backend, Collectives, Communicator, Config, ReduceOp};
    if std::env::var_os("PLAY_THE_RANKS").is_some() {
        let config = Config::from_env_on(Backend::Host).unwrap();
        let ranks = Communicator::join_all(&vec![config; 3]).unwrap();
        return std::thread::scope(|scope| {
            for (comm, calls) in ranks.iter().zip([41, 41, 40]) {
                let sum = move |_| comm.all_reduce_in_place(&mut [1f32], ReduceOp::Sum).unwrap();
                scope.spawn(move || (0..calls).for_each(sum));
            }
        });
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let script = format!("PLAY_THE_RANKS=1 {program:?} --exact {}", thread.name().unwrap());
    let project = Project::copy_of("stuck-ranks");
    project.with_ctest(&[("stalls", &script, "LABELS scene")], "timeout = '4s'");
    let expected = "timed out after 4s: rank 2 never entered all_reduce #41; ranks 0, 1 wait in it";
    assert_eq!(message(&project.run(&[]), "stalls"), expected);
}
