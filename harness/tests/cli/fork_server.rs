use crate::mocks::{on_gpus, with_gpus};
use crate::support::Project;

const SLOW: &str = "import os\nIMPORTER, MODE = os.getpid(), os.getenv('MODE')\n";
const TESTS: &str = r#"
import atexit, multiprocessing, os, resource, signal, sys, time
import slow

SPAWN = multiprocessing.get_context("spawn")

def settings():
    return os.popen("umask; ulimit -n; nproc; echo $PUT").read()

def report(pipe, queue):
    atexit.register(lambda: open("ended", "w").close())
    pipe.send((slow.IMPORTER == os.getpid(), os.getppid(), os.environ.get("MARK"), os.getcwd(), settings()))
    queue.put(sorted(name for name in os.environ if "NVML" in name))
    print("from the fork")
    sys.exit(7)

def spawned():
    (ours, theirs), queue = SPAWN.Pipe(), SPAWN.Queue()
    process = SPAWN.Process(target=report, args=(theirs, queue))
    process.start()
    said = ours.recv()
    assert queue.get() == []
    process.join()
    assert process.exitcode == 7 and os.path.exists("ended")
    return said

def test_a_fork_is_like_a_new_process(monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    os.umask(0o027), os.putenv("PUT", "1"), os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    resource.setrlimit(resource.RLIMIT_NOFILE, (900, 900))
    for mark in "ab":
        monkeypatch.setenv("MARK", mark)
        assert spawned() == (False, os.getpid(), mark, str(tmp_path), settings())
        assert capfd.readouterr().out == "from the fork\n"

def test_a_variable_for_the_start_gets_a_new_process(monkeypatch):
    for name in ["PYTHONHASHSEED", "MODE"]:
        with monkeypatch.context() as changed:
            changed.setenv(name, "3")
            assert spawned()[0]

def sleep_in_a_rank():
    time.sleep(600)

def test_a_fork_can_be_killed():
    process = SPAWN.Process(target=sleep_in_a_rank)
    process.start()
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL

def test_a_hang():
    process = SPAWN.Process(target=sleep_in_a_rank)
    process.start()
    process.join()
"#;

#[test]
fn spawned_processes_are_forks_that_behave_the_same() {
    let project = Project::new();
    let settings =
        "fork_server = ['slow']\n[[suite.override]]\ntests = ['test_a_hang']\ntimeout = '3s'";
    let output = project.write("slow.py", SLOW).with_pytest(TESTS, settings).run(&[]);
    assert_eq!(
        output.is(1, "\"complete\":true").statuses(),
        [
            "test_a_fork_can_be_killed passed",
            "test_a_fork_is_like_a_new_process passed",
            "test_a_hang unexpected timeout",
            "test_a_variable_for_the_start_gets_a_new_process passed"
        ]
    );
    assert!(project.read("out/record.jsonl").contains("in sleep_in_a_rank"));
}

#[test]
fn a_module_that_cannot_be_forked_is_named() {
    let project = with_gpus();
    std::fs::copy(project.path("libcuda.so"), project.path("libcuda.so.1")).unwrap();
    project.write("eager.py", "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)");
    for (module, why) in
        [("absent", "No module named 'absent'"), ("eager", "names eager, which starts CUDA")]
    {
        project.with_pytest("def test_a(): pass", &format!("fork_server = ['json', '{module}']"));
        on_gpus(&project, None, &["run"]).is(3, why);
    }
}
