//! `blame --order`, `--shuffle` and `--in-order`.

use serde_json::{Value, json};

use crate::support::Project;

/// `test_victim` fails once all of `polluters` have run, among `count` other tests.
fn with_polluters(count: usize, polluters: &[usize], settings: &str) -> Project {
    let project = Project::new();
    let module = format!(
        "import pytest\nSEEN = set()\n@pytest.mark.parametrize('n', range({count}))\n\
         def test_n(n): SEEN.add(n)\ndef test_victim():\n if SEEN >= set({polluters:?}): raise OSError('dirty')"
    );
    project
        .write("conftest.py", "print('run', file=open('runs', 'a'))")
        .with_pytest(&module, settings);
    project
}

fn blame(project: &Project, test: &str, code: i32) -> Value {
    project.json(&["blame", test, "--order"]).is(code, "").fitting("blame-order")
}

#[test]
fn one_polluter_among_a_thousand_takes_25_runs_and_a_pair_50() {
    for (polluters, limit) in [(&[637][..], 25), (&[12, 804], 50)] {
        let project = with_polluters(1000, polluters, "");
        let found = blame(&project, "test_victim", 0);
        let names = Vec::from_iter(polluters.iter().map(|n| format!("test_it::test_n[{n}]")));
        assert_eq!(found["polluters"], json!(names));
        let runs = project.take_words("runs").len();
        println!("{polluters:?}: {runs} runs");
        assert!(runs <= limit, "{runs}");
        project.printed(&found["command"]).is(1, &format!("{} passed, 1 unexpected", names.len()));
    }
}

#[test]
fn a_shuffle_finds_a_polluter_that_comes_later_and_blame_follows_its_order() {
    let project = Project::new();
    let others: String = (0..6).map(|n| format!("def test_{n}(): note('{n}')\n")).collect();
    let module = format!(
        "import os\ndef note(name): print(name, file=open('order', 'a'))\n\
         def test_victim():\n note('victim')\n assert not os.getenv('DIRTY')\n{others}\
         def test_polluter():\n note('polluter')\n os.environ['DIRTY'] = '1'"
    );
    project.with_pytest(&module, "").harness(&["run", "-j1"]).is(0, "PASSED");
    let usual = project.take_words("order");
    let shuffled =
        |seed: &str| (project.run(&["-j1", "--shuffle", seed]).code, project.take_words("order"));
    let (seed, (_, order)) = (1..20)
        .map(|seed| seed.to_string())
        .map(|seed| (seed.clone(), shuffled(&seed)))
        .find(|(_, (code, _))| *code == 1)
        .unwrap();
    assert!(order != usual && order.len() == usual.len());
    assert_eq!(shuffled(&seed).1, order);
    project
        .harness(&["replay", "out"])
        .is(1, &format!("--shuffle {seed} gives"))
        .is(1, "blame test_it::test_victim --order");

    // The printed command passes, and is then the latest run.
    project.harness(&["run", "--test", "test_victim"]).is(0, "PASSED");
    let output = project.json(&["blame", "test_victim", "--order"]);
    let earlier = order.iter().position(|name| name == "victim").unwrap();
    output.is(0, &format!("before it in its worker ({earlier})"));
    assert_eq!(output.value()["polluters"], json!(["test_it::test_polluter"]));
    project.printed(&output.value()["command"]).is(1, "1 passed, 1 unexpected");
    assert!(project.json(&["run", "--shuffle"]).value()["shuffle"].is_u64());
}

#[test]
fn a_shuffle_keeps_fixtures_and_dependencies_in_their_order() {
    let project = Project::new();
    let tests = [
        ("up", "touch up", "FIXTURES_SETUP f"),
        ("first", "test -e up && touch first", "FIXTURES_REQUIRED f"),
        ("second", "test -e up && rm first", "FIXTURES_REQUIRED f DEPENDS first"),
        ("down", "rm up", "FIXTURES_CLEANUP f"),
    ];
    project.with_ctest(&tests, "");
    for seed in ["1", "2", "3", "4"] {
        project.harness(&["run", "--shuffle", seed]).is(0, "4 passed");
    }
    project
        .harness(&["run", "--in-order", "--test", "second", "--test", "first"])
        .is(0, "4 passed");
}

#[test]
fn a_file_that_an_earlier_test_leaves_is_traced_in_a_clean_worktree() {
    let ctest = Project::new();
    let tests = [
        ("a", "true", ""),
        ("writer", "touch left", ""),
        ("b", "true", ""),
        ("reader", "test ! -e left", ""),
    ];
    ctest.with_git().with_ctest(&tests, "").commit();
    let pytest = Project::new();
    let module = "import os\ndef test_a(): pass\ndef test_writer(): open('left', 'w')\n\
        def test_b(): pass\ndef test_reader(): assert not os.path.exists('left')";
    pytest.with_git().with_pytest("", "").commit();
    pytest.write("test_it.py", module);
    for (project, reader, writer) in
        [(ctest, "reader", "writer"), (pytest, "test_reader", "test_it::test_writer")]
    {
        project.harness(&["run", "-j1"]).is(1, "3 passed, 1 unexpected");
        assert_eq!(blame(&project, reader, 0)["polluters"], json!([writer]));
    }
}

#[test]
fn two_tests_that_collide_get_a_lock_that_works() {
    let project = Project::new();
    let module = "import os, time, pytest\n\
        @pytest.mark.parametrize('n', [1])\n\
        def test_holder(n):\n open('busy', 'w')\n time.sleep(0.6)\n os.remove('busy')\n\
        def test_a(): pass\n\
        def test_victim():\n for _ in range(20):\n  time.sleep(0.01)\n  assert not os.path.exists('busy')\n\
        def test_b(): pass";
    project.with_pytest(module, "");
    let found = blame(&project, "test_victim", 0);
    assert_eq!(
        (&found["answer"], &found["beside"]["name"]),
        (&json!("concurrent"), &json!("test_holder[1]"))
    );
    project.printed(&found["command"]).is(1, "1 passed, 1 unexpected");
    project.json(&["blame", "test_victim", "--order"]).is(0, "the tests that ran beside it (1)");
    project.with_pytest(module, found["lock"].as_str().unwrap());
    project.printed(&found["command"]).is(0, "2 passed");
}

#[test]
fn a_neighbour_is_not_blamed_for_a_test_that_fails_at_times_by_itself() {
    let project = Project::new();
    let module = "import time\nRUNS = []\ndef test_rare():\n RUNS.append(1)\n if len(RUNS) % 7 == 0: raise OSError('race')\n\
        def test_neighbour(): time.sleep(0.1)";
    assert_eq!(blame(project.with_pytest(module, ""), "test_rare", 0)["answer"], "flaky");
}

#[test]
fn no_test_is_blamed_for_a_failure_alone_or_for_a_flake() {
    let project = Project::new();
    let module = "def test_a(): pass\ndef test_b(): pass\ndef test_broken(): assert 1 == 2\n\
        def test_flake():\n print('run', file=open('runs', 'a'), flush=True)\n assert len(open('runs').readlines()) != 4";
    project.with_pytest(module, "");
    for (test, code, answer) in
        [("test_broken", 0, "fails_alone"), ("test_flake", 3, "not_reproduced")]
    {
        let found = blame(&project, test, code);
        assert_eq!((&found["answer"], &found["polluters"]), (&json!(answer), &json!([])));
    }
    project.harness(&["blame", "test_a", "--order", "--budget", "2"]).is(3, "budget of 2 runs");
}

#[test]
fn what_a_trial_overwrites_or_a_worktree_lacks_is_no_failure_alone() {
    let project = Project::new();
    let module = "def test_writer(): open('settings', 'w').write('new')\n\
        def test_reader(): assert open('settings').read() == 'old'";
    project.with_git().write("settings", "old").with_pytest(module, "").commit();
    assert_eq!(blame(&project, "test_reader", 0)["polluters"], json!(["test_it::test_writer"]));

    let project = Project::new();
    let reader = "cat out.txt && if rm left; then echo error: it was left; exit 1; fi";
    project
        .with_git()
        .with_ctest(&[("writer", "touch left", ""), ("reader", reader, "")], "")
        .commit();
    project.write("out.txt", "ignored").harness(&["run", "-j1"]).is(1, "it was left");
    assert_eq!(blame(&project, "reader", 0)["polluters"], json!(["writer"]));
}
