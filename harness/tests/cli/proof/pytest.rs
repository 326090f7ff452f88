use serde_json::json;

use super::run_with;
use crate::support::{Output, Project};

/// Runs two shards, and merges them.
fn in_two_shards(project: &Project) -> Output {
    let _ = std::fs::remove_dir_all(project.path("shards"));
    for index in ["1", "2"] {
        let (shard, out) = (format!("{index}/2"), format!("shards/{index}"));
        project.harness(&["run", "--jobs", "2", "--shard", &shard, "--out", &out]);
    }
    project.json(&["merge", "shards/1", "shards/2"])
}

#[test]
fn inherited_options_hold_unless_they_leave_tests_out() {
    let project = Project::new();
    let module = "import warnings\ndef test_a(): assert 0\ndef test_b(): warnings.warn('old')";
    let plugin = "def pytest_addoption(parser): parser.addoption('--last', action='store_true')
def pytest_collection_modifyitems(config, items):
    if config.option.last: del items[:-1]";
    project.with_pytest(module, "").write("conftest.py", plugin);
    let with = |options| run_with(&project, &[("PYTEST_ADDOPTS", options)]);
    for options in ["-k test_b", "-x --deselect test_it.py::test_a"] {
        let output = with(options);
        let expected = ["test_a unexpected failure", "test_b passed"];
        assert_eq!(output.is(1, "PYTEST_ADDOPTS").statuses(), expected);
    }
    with("-W error -k test_b").is(1, "\"unexpected\":2");
    with("--last").is(3, "leaves 1 of 2 tests");
    project.with_pytest(module, "env = {PYTEST_ADDOPTS = '-k test_b'}");
    assert_eq!(with("-k test_a").is(0, "").statuses(), ["test_b passed"]);
}

#[test]
fn a_test_whose_subtests_all_skip_is_skipped() {
    let module = "import pytest, unittest
def test_none(subtests):
    for n in range(2):
        with subtests.test(n=n): pytest.skip('no GPU')
@pytest.mark.parametrize('checked', [0, 1])
def test_one(subtests, checked):
    for n in range(2):
        with subtests.test(n=n):
            if n != checked: pytest.skip('no GPU')
class Ring(unittest.TestCase):
    def skip_from(self, first):
        for n in range(2):
            with self.subTest(n=n):
                if n >= first: self.skipTest('no GPU')
    def test_unit_none(self): self.skip_from(0)
    def test_unit_one(self): self.skip_from(1)
def test_plain(): pass";
    let expected = [
        "test_none skipped",
        "test_one[0] passed",
        "test_one[1] passed",
        "test_plain passed",
        "test_unit_none skipped",
        "test_unit_one passed",
    ];
    let project = Project::new();
    assert_eq!(project.with_pytest(module, "jobs = 1").run(&[]).statuses(), expected);
}

#[test]
fn a_skip_on_a_rerun_does_not_hide_the_failure() {
    let module = "import pytest
tries = []
def test_sum():
    tries.append(1)
    if len(tries) > 1: pytest.skip('no GPU')
    assert False, 'wrong sum'";
    let project = Project::new();
    let output = project.with_pytest(module, "args = ['--reruns=1']").run(&[]);
    assert_eq!(output.is(1, "wrong sum").statuses(), ["test_sum unexpected failure"]);
}

#[test]
fn max_warnings_is_for_the_whole_suite() {
    // Each waits for the other, so they are in two workers.
    let module = "import glob, pytest, time, warnings
@pytest.mark.parametrize('n', range(2))
def test_warns(n):
    open(f'{n}.here', 'w').close()
    while len(glob.glob('*.here')) < 2: time.sleep(0.05)
    warnings.warn(f'old {n}')";
    let project = Project::new();
    project.with_pytest(module, "timeout = '1m'").write("pytest.ini", "[pytest]\nmax_warnings = 1");
    project.run(&["--jobs", "2"]).is(3, "max_warnings of 1");
    in_two_shards(&project).is(3, "max_warnings of 1");
    project.write("pytest.ini", "[pytest]\nmax_warnings = 2");
    in_two_shards(&project).is(0, "\"passed\":2");
    project.run(&["--jobs", "1", "--repeat", "2"]).is(0, "\"passed\":2");
}

#[test]
fn what_xdist_keeps_in_one_process_stays_in_one() {
    let class = "class TestRing:
    done = []
    @pytest.mark.parametrize('n', range(6))
    def test_step(self, n):
        assert self.done == list(range(n))
        self.done.append(n)
def test_other(): pass";
    let project = Project::new();
    for (mark, dist) in
        [("@pytest.mark.xdist_group('ring')", "loadgroup"), ("", "loadscope"), ("", "loadfile")]
    {
        let module = format!("import pytest\n{mark}\n{class}");
        project.with_pytest(&module, &format!("args = ['-n2', '--dist={dist}']"));
        in_two_shards(&project).is(0, "\"passed\":7");
    }
}

#[test]
fn each_value_of_a_set_is_tried_once() {
    let module = |values: &str| {
        format!(
            "import os, pytest, time, types
is_first = not os.path.exists('listed')
open('listed', 'w').close()
@pytest.mark.parametrize('case', {values})
def test_case(case):
    open('tried', 'a').write(f'{{case}} ')
    while len(open('tried').read().split()) < 2: time.sleep(0.05)"
        )
    };
    let project = Project::new();
    project.with_pytest(&module("{(str(n),) for n in range(24)}"), "timeout = '1m'");
    let mut command = project.command(&["run", "--jobs", "2"]);
    command.env("PYTHONHASHSEED", "random");
    Output::of(command).is(0, "24 passed");
    assert_eq!(
        std::collections::HashSet::<String>::from_iter(project.take_words("tried")).len(),
        24
    );

    // No seed fixes the order of objects that are hashed by address.
    let objects = "[types.SimpleNamespace(n=n) for n in range(24)][::1 if is_first else -1]";
    project.with_pytest(&module(objects), "timeout = '1m'").write("tried", "a b");
    project.take_words("listed");
    project.write("conftest.py", "def pytest_runtest_call(item):\n    if item.name.endswith('case0]'): __import__('os').abort()");
    project.run(&["--jobs", "1"]).is(1, "in different orders");
}

#[test]
fn input_and_captured_output_are_as_in_plain_pytest() {
    let module =
        "import sys\ndef test_reads(): sys.stdin.read()\ndef test_warns(): print('NCCL WARN')";
    let hook = "import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.when == 'call' and 'WARN' in report.capstdout:
        report.outcome, report.longrepr = 'failed', 'it warned'";
    let project = Project::new();
    let expected = ["test_reads unexpected failure", "test_warns passed"];
    assert_eq!(project.with_pytest(module, "").run(&[]).statuses(), expected);
    project.write("conftest.py", hook);
    for settings in ["", "args = ['--capture=fd']", "args = ['--capture=sys']"] {
        project.with_pytest(module, settings).run(&[]).is(1, "\"unexpected\":2");
        assert!(
            project.read("out/logs/py/0002-test_warns.log").contains("NCCL WARN"),
            "{settings}"
        );
    }
    project.with_pytest(module, "args = ['-s']").run(&[]).is(0, "\"passed\":2");

    let dies = "import os\ndef test_dies():\n    print('last words', flush=True)\n    os._exit(1)";
    project.with_pytest(dies, "").run(&[]).is(1, "last words");
}

#[test]
fn recorded_properties_reach_the_reports() {
    let module = "import os
def test_fast(record_property): record_property('protocol', 'LL128 <TUNED>')
def test_slow(record_property):
    record_property('token', os.environ['API_TOKEN'])
    assert False";
    let (project, secret) = (Project::new(), "Zq8Lm3Xw9Rt2Kd7Pv");
    let output = run_with(project.with_pytest(module, "jobs = 1"), &[("API_TOKEN", secret)]);
    output.is(1, "LL128 <TUNED>");
    let xml = project.read("out/junit.xml");
    let count = |name| xml.matches(&format!("<property name={}", json!(name))).count();
    assert_eq!((count("protocol"), count("token")), (1, 1), "{xml}");
    assert!(!(xml + &project.read("out/record.jsonl") + &output.stdout).contains(secret));
}
