//! pytest's long-lived workers, and launchers.

use serde_json::json;

use crate::support::Project;

#[test]
fn a_worker_imports_once_and_a_poisoned_one_is_replaced() {
    let module = "import pytest
open('imports', 'a').write('x ')
@pytest.mark.parametrize('n', range(40))
def test_many(n): pass
class TestRing:
    is_poisoned = False
    def setup_method(self):
        if TestRing.is_poisoned: pytest.skip('Previous test failed, skipping')
    def test_a(self):
        TestRing.is_poisoned = True
        assert False
    def test_b(self): pass
    def test_c(self): pass";
    let project = Project::new();
    project.with_pytest(module, "").list(json!({"test_a": "c"}));
    project.run(&["--jobs", "2", "-k", "many"]).is(0, "\"passed\":40");
    assert!(project.take_words("imports").len() <= 2);
    let output = project.run(&["--jobs", "1", "-k", "Ring"]);
    assert_eq!(
        output.is(0, "passed").statuses(),
        ["test_a known failure", "test_b passed", "test_c passed"]
    );
    assert_eq!(project.take_words("imports").len(), 2);
}

#[test]
fn shared_fixtures_are_kept_and_their_teardown_is_never_lost() {
    let module = "import os, pytest, time
@pytest.fixture(scope='class')
def ranks(request):
    open('ups', 'a').write(request.cls.__name__ + ' ')
    yield
    assert request.cls.__name__ != 'TestA', 'not drained'
class TestA:
    def test_1(self, ranks):
        while os.path.exists('two workers') and open('ups').read().count('TestA') < 2: time.sleep(0.05)
    def test_2(self, ranks): pass
class TestB:
    def test_3(self, ranks): pass
    def test_4(self, ranks): pass";
    let project = Project::new();
    let output = project.with_pytest(module, "").run(&["--jobs", "1"]);
    assert_eq!(
        output.statuses(),
        ["test_1 passed", "test_2 unexpected error", "test_3 passed", "test_4 passed"]
    );
    assert_eq!(project.take_words("ups"), ["TestA", "TestB"]);
    // The first worker is told that test_2 comes next, and the second takes it.
    let output = project.write("two workers", "").run(&["--jobs", "2", "--no-history"]);
    assert_eq!(
        output.is(1, "not drained").statuses(),
        ["test_1 unexpected error", "test_2 unexpected error", "test_3 passed", "test_4 passed"]
    );
}

#[test]
fn a_worker_that_cannot_do_its_part_is_no_proof() {
    let project = Project::new();
    let changing = "import os, pytest\n@pytest.mark.parametrize('n', [os.getpid(), -os.getpid()])\ndef test_a(n): os._exit(1)";
    project
        .with_pytest(changing, "jobs = 1")
        .list(json!({"test_a*": {"category": "c", "match": "glob"}}));
    project.run(&[]).is(3, "tests need the same ids in each collection");
    project.with_pytest(
        "import time\ndef stuck(): time.sleep(600)\nstuck()",
        "startup_timeout = '4s'",
    );
    project.run(&[]).is(3, "ran out of time before it had collected").is(3, "in stuck");
}

#[test]
fn a_verdict_on_the_session_is_kept() {
    let project = Project::new();
    for verdict in ["testsfailed += 1", "shouldfail = 'a leak'"] {
        let module = format!("def test_a(request): request.session.{verdict}");
        project
            .with_pytest(&module, "")
            .run(&[])
            .is(3, "exited with code 1, which its results do not explain");
    }
}

#[test]
fn a_test_is_not_skipped_because_its_dependency_ran_elsewhere() {
    let module = "import pytest, time
@pytest.mark.dependency()
def test_a(): time.sleep(1)
@pytest.mark.dependency(depends=['test_a'])
def test_b(): assert False
@pytest.mark.dependency(name='gpu')
def test_c(): pytest.skip('no GPU')
@pytest.mark.dependency(depends=['gpu'])
def test_d(): assert False";
    let project = Project::new();
    let output = project.with_pytest(module, "").run(&["--jobs", "4"]);
    assert_eq!(
        output.statuses(),
        ["test_a passed", "test_b unexpected failure", "test_c skipped", "test_d skipped"]
    );
    project.run(&["--test", "test_b"]).is(3, "\"not_run\":1");
}

#[test]
fn a_test_leaves_nothing_in_the_worker_for_its_next_round_or_the_next_test() {
    let module = "'>>> SIZE\\n4'
import io, sys
SIZE = 4
class TestRing:
    def test_state(self): assert not vars(self); self.seen = True
def test_closes(): sys.stdout = io.StringIO(); sys.stdout.close()
def test_prints(): print('hello')";
    let project = Project::new();
    project
        .with_pytest(module, "jobs = 1\nargs = ['--doctest-modules']")
        .run(&["--repeat", "2"])
        .is(0, "\"passed\":4");
}

#[test]
fn many_failed_subtests_are_cut_short_and_still_judged() {
    let module = "def test_a(subtests):
    for size in range(150):
        with subtests.test(): raise ValueError(f'{size == 149} {size} ' + 'x' * 50_000)";
    let project = Project::new();
    project
        .with_pytest(module, "")
        .list(json!({"test_a": {"category": "c", "message": "ValueError: False"}}));
    project.run(&[]).is(1, "ValueError: True 149");
    assert!(project.read("out/record.jsonl").len() < 3 << 20);
}

/// Starts two ranks, and like mpirun ends when one fails.
pub const LAUNCHER: &str = "import os, subprocess, sys
ranks = [subprocess.Popen(sys.argv[1:], env={**os.environ, 'RANK': str(rank), 'WORLD_SIZE': '2'}) for rank in range(2)]
for _ in ranks:
    if os.wait()[1]:
        for rank in ranks: rank.kill()
        sys.exit(1)";
pub const LAUNCHED: &str = "launcher = ['python3', '{root}/launch.py']";

#[test]
fn under_a_launcher_any_ranks_failure_is_the_tests() {
    let module = "import os, time
IS_SECOND = os.environ['RANK'] == '1'
def test_both(): open('ranks', 'a').write(os.environ['RANK'] + ' ')
def test_fails():
    time.sleep(0.3 * IS_SECOND)
    assert not IS_SECOND
def test_dies(): IS_SECOND and os._exit(3)
def test_exits_with_zero(): IS_SECOND and os._exit(0)
def test_hangs(): time.sleep(600 * IS_SECOND)
def test_last(): pass";
    let project = Project::new();
    project
        .write("launch.py", LAUNCHER)
        .with_pytest(module, &format!("{LAUNCHED}\ntimeout = '3s'"));
    assert_eq!(
        project.run(&[]).statuses(),
        [
            "test_both passed",
            "test_dies unexpected crash",
            "test_exits_with_zero unexpected crash",
            "test_fails unexpected failure",
            "test_hangs unexpected timeout",
            "test_last passed"
        ]
    );
    assert_eq!(project.take_words("ranks").len(), 2);
    project.harness(&["replay", "out"]).is(1, "| This was rank 1 on");
    let late = "RANK=0 \"$@\" & until test -e ranks; do sleep 0.1; done; RANK=1 \"$@\"; wait";
    project.with_pytest(module, &format!("launcher = ['sh', '-c', '{late}', 'sh']"));
    project.run(&["--test", "test_both"]).is(3, "tests began without rank 1");
    project.with_pytest(module, "command = ['python3', 'launch.py', 'python3', '-m', 'pytest']");
    project.run(&[]).is(3, "name what starts them as `launcher`");
    project.take_words("ranks");

    project
        .with_ctest(&[("both", "echo $RANK >> ranks", ""), ("fails", "exit $RANK", "")], LAUNCHED);
    assert_eq!(project.run(&[]).statuses(), ["both passed", "fails unexpected failure"]);
    assert_eq!(project.take_words("ranks").len(), 2);
}

#[test]
#[ignore = "needs a C++ compiler and GoogleTest"]
fn under_a_launcher_each_rank_of_googletest_reports() {
    let project = Project::new();
    let tests = "TEST(Ring, Both) { SUCCEED(); }\nTEST(Ring, Second) { EXPECT_STREQ(getenv(\"RANK\"), \"0\"); }\n\
        TEST(Ring, Leaves) { if (*getenv(\"RANK\") == '1') exit(0); }\nint banner = printf(\"Starting... \");";
    project
        .write("launch.py", LAUNCHER)
        .write("outcomes.cc", format!("#include <gtest/gtest.h>\n{tests}"));
    project.write("harness.toml", format!("{}\n{LAUNCHED}", crate::runners::GTEST_CONFIG));
    assert_eq!(
        project.run(&[]).statuses(),
        ["Both passed", "Leaves unexpected crash", "Second unexpected failure"]
    );
}
