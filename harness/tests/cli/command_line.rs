//! Help, defaults, hints and progress.

use crate::support::Project;

const MODULE: &str = "import pytest
@pytest.mark.parametrize('size', [1, 2])
def test_all_reduce_sum(size): pass
def test_all_reduce_summary(): pass
class TestRing:
    @pytest.mark.slow
    def test_broadcast(self): assert open('state').read() == 'fixed', 'a wrong root'
";

fn project(settings: &str) -> Project {
    let project = Project::new();
    project.with_pytest(MODULE, settings).write("state", "fixed");
    project
}

#[test]
fn commands_that_take_a_run_default_to_the_latest() {
    let project = project("");
    let commands: [&[&str]; 5] =
        [&["replay"], &["report"], &["update"], &["diff"], &["run", "--resume"]];
    for command in commands {
        project.harness(command).is(2, "there is no earlier run");
    }
    project.harness(&["run", "--out", "first"]).is(0, "PASSED");
    project.harness(&["diff"]).is(2, "the run before the latest");
    project.write("state", "").harness(&["run", "--out", "second"]).is(1, "FAILED");
    project
        .harness(&["run", "--test", "test_it.py"])
        .is(3, "for all tests of a file, use --filter");
    project.harness(&["replay"]).is(1, "Using the latest run, second");
    project.harness(&["report"]).is(1, "Wrote report.html");
    project.harness(&["update", "--add"]).is(0, "Add test_broadcast");
    project.harness(&["run", "--resume"]).is(1, "1 unexpected");
    for earlier in [&[][..], &["first"]] {
        project
            .harness(&[&["diff", "--deny", "newly-failing"], earlier].concat())
            .is(1, "test_broadcast");
    }
    std::fs::remove_dir_all(project.path("second")).unwrap();
    project.harness(&["replay"]).is(2, "the latest run, second, is gone");
}

#[test]
fn a_parametrised_test_goes_by_its_bare_name() {
    let project = project("");
    for name in ["test_all_reduce_sum", "test_it.py::test_all_reduce_sum"] {
        let both = ["test_all_reduce_sum[1] passed", "test_all_reduce_sum[2] passed"];
        assert_eq!(project.run(&["--test", name]).statuses(), both);
        assert_eq!(project.json(&["history", name]).value()["tests"].as_array().unwrap().len(), 2);
    }
    project
        .harness(&["history", "test_all_reduce_smu"])
        .is(2, "did you mean \"test_it::test_all_reduce_sum[1]\"?");
}

#[test]
fn a_selection_that_matches_nothing_says_what_is_near() {
    let project = project("[suite.scope.smoke]\nexclude = ['test_all_reduce_summary']");
    let broadcast = "did you mean \"test_it.TestRing::test_broadcast\"?";
    for (options, advice) in [
        (["--test", "test_braodcast"], broadcast),
        (["--test", "test_it.py::TestRnig::test_broadcast"], broadcast),
        (["-k", "Brodcast"], broadcast),
        (["-k", "label:slwo"], "did you mean \"slow\"?"),
        (["-k", "not broadcast"], "not pytest's expressions"),
        (["-k", "summary"], "the scope smoke or another option leaves them out"),
        (["-k", "zzz"], "--filter \"zzz\" matches no test\n"),
    ] {
        for command in ["run", "list"] {
            project.harness(&[&[command], &options[..]].concat()).is(3, advice);
        }
    }
}

#[test]
fn progress_in_a_log_names_failures_and_the_test_that_takes_long() {
    let project = project("jobs = 1");
    // It ends once the harness has written its line, so the test does not race the clock.
    let waiting = "import time\ndef test_waits():\n    while 'has run for' not in open('log').read(): time.sleep(0.05)";
    project.write("state", "").write("test_z.py", waiting);
    let log = std::fs::File::create(project.path("log")).unwrap();
    project.command(&["run"]).stderr(log).output().unwrap();
    let log = project.read("log");
    assert!(log.contains("py [4/5] failure test_it.TestRing::test_broadcast ("), "{log}");
    assert!(log.contains(", 1 unexpected failure; test_z::test_waits has run for "), "{log}");
    assert!(!log.contains("] pass"), "{log}");
    let quiet = project.harness(&["run", "--quiet", "-k", "broadcast"]);
    assert_eq!(quiet.is(1, "FAILED").stderr, "");
}

#[test]
fn history_shows_commits_and_counts_gpus_in_words() {
    let project = Project::new();
    for (day, test, commit, gpus) in
        [(1, "t", "a", 0), (2, "t", "b", 0), (3, "t=wrong sum", "c", 8)]
    {
        project.import(
            day,
            &[test],
            &[&format!("commit={}", commit.repeat(40)), &format!("gpus={gpus}")],
        );
    }
    let history = project.harness(&["history", "t"]);
    history.is(0, "aaaaaaaaaaaa to bbbbbbbbbbbb | no GPU").is(0, "| 8 GPUs");
    assert!(!history.stdout.contains("gpus 0"), "{}", history.stdout);
}

#[test]
fn help_groups_the_commands_starts_with_init_and_has_examples() {
    let project = Project::new();
    insta::assert_snapshot!(project.harness(&["--help"]).is(0, "Start here:\n  init ").stdout);
    project.harness(&[]).is(2, "Start here:");
    project.harness(&["update", "--help"]).is(0, "Examples:\n  harness update --add --write");
}
