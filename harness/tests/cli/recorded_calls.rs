//! Hangs and crashes on a library that writes no status files, and whose calls return at once.

use serde_json::{Value, json};

use crate::mocks::{TIMED_OUT, compile, playing};
use crate::support::{Output, Project, entry, fixture};

/// Runs each scene, and compares the messages of the timeouts.
fn assert_causes(causes: &[(&str, &str)]) -> (Project, Output) {
    let project = playing(&Vec::from_iter(causes.iter().map(|(scene, _)| *scene)), "");
    let output = project.run(&[]);
    for (scene, cause) in causes {
        let expected =
            if cause.is_empty() { TIMED_OUT.into() } else { format!("{TIMED_OUT}: {cause}") };
        assert_eq!(
            output.test(scene)["message"],
            expected,
            "{scene}: {}",
            project.log_of(&output, scene)
        );
    }
    (project, output)
}

fn the_six_causes() -> Vec<(String, String)> {
    let causes = std::fs::read(fixture("suites/hangs/causes.json")).unwrap();
    Vec::from_iter(serde_json::from_slice::<indexmap::IndexMap<_, _>>(&causes).unwrap())
}

#[test]
fn each_of_the_six_causes_is_named_and_can_be_listed() {
    let causes = the_six_causes();
    let (project, output) =
        assert_causes(&Vec::from_iter(causes.iter().map(|(scene, cause)| (&**scene, &**cause))));
    output.fitting("verdict");
    let column = |at: usize| output.test("absent")["ranks"]["columns"][at].clone();
    assert_eq!([&column(0)["ranks"], &column(1)["ranks"]], ["ranks 0, 1, 3", "rank 2"]);
    let call = "all_reduce #41 (512 x float32, sum)";
    assert_eq!(
        column(0)["calls"][3],
        json!({"call": call, "state": "waits here", "is_marked": true})
    );
    assert_eq!(
        (&column(1)["calls"][2]["state"], &column(1)["calls"][3]),
        (&json!("finished"), &Value::Null)
    );

    project.harness(&["update", "out", "--add", "--write"]).is(0, "");
    project.run(&[]).is(0, "\"known\":6");
    // An entry for one cause excuses no other.
    let list: Value = serde_json::from_str(&project.read("known_failures.json")).unwrap();
    let for_count = entry(json!({"message": list["tests"]["count"]["message"]}));
    project.list(causes.iter().map(|(scene, _)| (scene.clone(), for_count.clone())).collect());
    project.json(&["replay", "out"]).is(1, "\"known\":1");
    // Nor does a word that the calls or the stacks of all hangs have.
    let for_any = entry(json!({"message": "float32|cuStreamSynchronize"}));
    project.list(causes.iter().map(|(scene, _)| (scene.clone(), for_any.clone())).collect());
    project.json(&["replay", "out"]).is(1, "\"known\":0");
}

#[test]
fn ranks_may_be_threads_and_communicators_may_not_block() {
    let causes = the_six_causes();
    let cause = |scene: &str| &*causes.iter().find(|(name, _)| name == scene).unwrap().1;
    let init = "rank 2 never entered init; ranks 0, 1, 3 wait in it";
    assert_causes(&[
        ("absent threads", cause("absent")),
        ("order threads", cause("order")),
        ("unpaired threads", cause("unpaired")),
        ("count nonblocking", cause("count")),
        ("own_subgroup threads", "rank 3 never entered all_reduce #3; rank 2 waits in it"),
        ("init", init),
        ("unpaired_aside", &cause("unpaired").replace("#2", "#1")),
        ("init nonblocking", init),
    ]);
}

#[test]
fn every_argument_can_be_the_one_that_differs() {
    assert_causes(&[
        ("type", "rank 3 called all_reduce #7 with int32, the others with float32"),
        ("reduction", "rank 3 called all_reduce #7 with max, the others with sum"),
        ("operation", "rank 3 called broadcast #7, the others all_reduce #7"),
        (
            "unequal",
            "rank 1 called send #2 to rank 2 with 333 x float32, and rank 2 its recv with 512 x float32",
        ),
    ]);
}

#[test]
fn a_rank_has_its_number_in_the_world_and_calls_that_never_began_have_none() {
    assert_causes(&[
        ("subgroup", "rank 3 never entered all_reduce #3; rank 2 waits in it"),
        ("shrunk", "rank 2 never entered all_reduce #3; ranks 1, 3 wait in it"),
        ("leaves", "rank 2 never entered all_reduce #41; ranks 0, 1, 3 wait in it"),
        ("open_group", "rank 1 never entered all_reduce #7; ranks 0, 2, 3 wait in it"),
        ("refused", "rank 2 never entered all_reduce #7; ranks 0, 1, 3 wait in it"),
    ]);
}

#[test]
fn the_rank_that_holds_the_others_up_is_the_one_that_is_named() {
    let in_pair = "rank 1 of a subgroup of 2 never entered all_reduce #1; rank 0 of a subgroup of 2 waits in it";
    assert_causes(&[
        ("chain", "rank 2 never entered all_reduce #7; ranks 0, 1 wait in it"),
        ("pipeline", "rank 1 waits in send #11 for rank 2, which has no matching recv"),
        ("stops", "rank 2 is stopped by a signal"),
        ("dies_waiting", "rank 2 died first, after all_reduce #7"),
        ("pairs", in_pair),
        ("slow_steps", ""),
    ]);
}

#[test]
fn what_the_notes_cannot_tell_is_not_claimed() {
    let (project, output) = assert_causes(&[
        ("slow", ""),
        ("elsewhere", ""),
        ("far_ahead", "rank 2 never entered collective #301; ranks 0, 1, 3 wait in it"),
        (
            "late_stall",
            "ranks 0-3 wait in one of the calls from #258 to all_reduce #302, which all have entered",
        ),
    ]);
    assert!(project.log_of(&output, "slow").contains("the ranks were still making progress"));
}

#[test]
fn a_crash_names_the_rank_that_died_before_the_launcher_killed_the_others() {
    let crashes = [
        ("dies launcher", "rank 2 died first, after all_reduce #40"),
        ("dies_late launcher", "rank 2 died first, after all_reduce #6"),
        ("exits launcher", "rank 2 left the communicator before all_reduce #7"),
    ];
    let project =
        playing(&[&crashes.map(|(scene, _)| scene)[..], &["captures", "exchanges"]].concat(), "");
    let output = project.run(&["--repeat", "2"]);
    output.is(1, "\"passed\":2");
    for (scene, cause) in crashes {
        let message = format!("the process was killed by SIGSEGV: {cause}");
        assert_eq!(output.test(scene)["message"], message);
        assert_eq!(project.json(&["replay", "out/junit.xml"]).test(scene)["ranks"]["cause"], cause);
    }
    project.list(json!({"dies launcher": entry(json!({"message": crashes[0].1}))}));
    project.json(&["replay", "out"]).is(1, "\"known\":1");

    // An entry from a run without recording still fits.
    project.list(json!({})).harness(&["run", "--record-calls=false", "--out", "plain"]);
    project.harness(&["update", "plain", "--add", "--write", "--no-history"]).is(0, "");
    project.json(&["replay", "out"]).is(0, "\"known\":3");
}

#[test]
fn ranks_that_outlive_a_test_do_not_bring_its_disagreement_to_the_next() {
    let module = r#"
import ctypes, time
nccl, comms = ctypes.CDLL("./libnccl.so.2"), (ctypes.c_void_p * 2)()
def test_disagrees():
    nccl.ncclCommInitAll(comms, 2, None)
    for rank in 0, 1:
        nccl.ncclAllReduce(None, None, ctypes.c_size_t(8), 7, rank, ctypes.c_void_p(comms[rank]), None)
    time.sleep(0.1)
    assert False
def test_fails(): assert False
"#;
    let project = Project::new();
    project.write("null.c", NULL_LIBRARY);
    compile(&project, &project.path("null.c").to_string_lossy(), "libnccl.so.2", &["-shared"]);
    let output = project.with_pytest(module, "record_calls = true").run(&["--jobs", "1"]);
    let causes =
        ["test_disagrees", "test_fails"].map(|name| output.test(name)["ranks"]["cause"].clone());
    assert_eq!(
        causes,
        [json!("rank 0 called all_reduce #1 with sum, rank 1 with prod"), Value::Null]
    );
}

/// Its calls do nothing.
const NULL_LIBRARY: &str = "int ncclAllReduce() { return 0; }\n\
    int ncclCommInitAll(long *comms, int size, int *gpus) { while (size) comms[size - 1] = 8 * size, size--; return 0; }";

#[test]
#[ignore = "needs AddressSanitizer"]
fn recording_leaves_unusual_programs_as_they_are() {
    let calls = "int ncclCommInitAll(long *, int, int *);\nint use(void) { long comm; return ncclCommInitAll(&comm, 1, 0); }";
    let opens = |file: &str, how: &str, name: &str| {
        let call = format!("((int (*)(long *, int, int *))dlsym(library, {name:?}))(&comm, 1, 0)");
        let round = format!(
            "void *library = dlopen({file:?}, RTLD_NOW | {how}); long comm; if ({call}) return 1; dlclose(library);"
        );
        // The second copy of the library must not get the first one's place.
        format!(
            "#include <dlfcn.h>\nint main() {{ for (int at = 0; at < 2; at++) {{ {round} for (int n = 0; n < 64; n++) dlopen(\"libm.so.6\", RTLD_NOW); }} }}"
        )
    };
    let project = Project::new();
    let build = |output: &str, source: &str, flags: &[&str]| {
        let file = project.write(format!("{output}.c"), source).path(format!("{output}.c"));
        compile(&project, &file.to_string_lossy(), output, flags);
    };
    let linked = ["./libnccl.so.2", "-pthread"];
    build("libnccl.so.2", NULL_LIBRARY, &["-shared"]);
    build("plug.so", &format!("{NULL_LIBRARY}\n{calls}"), &["-shared"]);
    build(
        "sanitized",
        &format!("{calls}\nint main() {{ return use(); }}"),
        &[linked[0], "-fsanitize=address"],
    );
    build(
        "main_exits",
        &format!("#include <pthread.h>\n{calls}\nint main() {{ use(); pthread_exit(0); }}"),
        &linked,
    );
    build("linked_in", &opens("./plug.so", "RTLD_LOCAL", "use"), &["-ldl"]);
    build("reopens", &opens("./libnccl.so.2", "RTLD_GLOBAL", "ncclCommInitAll"), &["-ldl"]);
    let programs = ["sanitized", "main_exits", "linked_in", "reopens"]
        .map(|name| format!("programs.{name} = ['./{name}']\n"));
    let suite = "[[suite]]\nname = 's'\nkind = 'programs'\ntimeout = '20s'\nenv.ASAN_OPTIONS = 'detect_leaks=0'\n";
    project.write("harness.toml", suite.to_owned() + &programs.concat());
    project.run(&["--record-calls"]).is(0, "\"passed\":4");
}

#[test]
fn a_failure_in_a_worker_gets_the_cause_beside_its_message_and_only_from_its_own_ranks() {
    let module = "import subprocess, time\n\
        def test_dies(): subprocess.run(['./ranks', 'dies', 'launcher'], check=True)\n\
        def test_fails(): assert 1 == 2\n\
        def test_passes(): subprocess.run(['./ranks', 'exchanges'], check=True)\n\
        def test_sleeps(): time.sleep(60)\n\
        def test_hangs(): subprocess.run(['./ranks', 'absent'])\n";
    let project = playing(&[], "");
    project.with_pytest(module, "timeout = '3s'\nrecord_calls = true");
    let output = project.run(&["--jobs", "1"]);
    let causes = ["dies", "fails", "sleeps", "hangs"]
        .map(|name| output.test(&format!("test_{name}"))["ranks"]["cause"].clone());
    let death = "rank 2 died first, after all_reduce #40";
    assert_eq!(causes, [json!(death), Value::Null, Value::Null, json!(the_six_causes()[0].1)]);
    project.harness(&["replay", "out"]).is(1, &format!("the ranks' calls show: {death}"));
    // The calls are no part of what an entry's message can match.
    project.list(json!({"test_dies": entry(json!({"message": "all_reduce"}))}));
    project.json(&["replay", "out"]).is(1, "\"known\":0");
}

#[test]
#[ignore = "needs a PID namespace"]
fn ranks_whose_pids_are_not_ours_are_named_too() {
    let launcher =
        "launcher = ['unshare', '--user', '--map-root-user', '--pid', '--fork', '--kill-child']";
    let (causes, project) = (the_six_causes(), playing(&["absent", "dies"], launcher));
    let output = project.run(&[]);
    for (scene, cause) in causes.iter().filter(|(scene, _)| ["absent", "dies"].contains(&&**scene))
    {
        assert_eq!(output.test(scene)["message"], format!("{TIMED_OUT}: {cause}"));
    }
}

#[test]
fn recording_can_be_turned_on_without_a_library_and_off_with_one() {
    let project = playing(&["absent"], "");
    let off = project.run(&["--record-calls=false"]);
    assert_eq!(off.test("absent")["message"], TIMED_OUT);
    project.write("harness.toml", project.read("harness.toml").replace("library =", "# "));
    let on = project.run(&["--record-calls"]);
    on.is(1, "rank 2 never entered").is(1, "--record-calls --suite");
}

#[test]
fn a_program_that_opens_the_library_is_recorded_and_sees_only_its_functions() {
    let script = r#"
import ctypes, sys, time, types
class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]
nccl, comm, id = ctypes.CDLL("mocks/libnccl.so.2"), ctypes.c_void_p(), Id()
assert not hasattr(nccl, "ncclGather") and not hasattr(ctypes.CDLL(None), "ncclGather")

# As much of PyTorch as its flight recorder needs.
import pickle
frames = [{"filename": "/torch/c10d.py", "line": 1, "name": "inner"}, {"filename": "train.py", "line": 31, "name": "step"}]
call = {"state": "scheduled", "profiling_name": "nccl:all_reduce", "collective_seq_id": 9, "process_group": ("0", "default_pg"), "input_sizes": [[512]], "frames": frames}
c10d = types.SimpleNamespace(_dump_nccl_trace=lambda: pickle.dumps({"entries": [call]}))
sys.modules["torch"] = types.SimpleNamespace(__file__="/torch/__init__.py", _C=types.SimpleNamespace(_distributed_c10d=c10d))
sys.modules["torch.distributed"] = types.SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 6, get_world_size=lambda: 8)

# As much of RAS as its report needs.
import os, socket, threading
host, port = os.environ["NCCL_RAS_ADDR"].split(":")
server = socket.create_server((host, int(port)))
def serve():
    with server.accept()[0] as client:
        client.sendall(b"OK\nYou asked: " + client.recv(100).splitlines()[-1])
threading.Thread(target=serve, daemon=True).start()

nccl.ncclGetUniqueId(ctypes.byref(id))
nccl.ncclCommInitRank(ctypes.byref(comm), 2, id, 0)
"#;
    let project = playing(&[], "");
    project.write("train.py", script).write(
        "harness.toml",
        "[[suite]]\nname = 's'\nkind = 'programs'\ntimeout = '3s'\nrecord_calls = true\nprograms.train = ['python3', 'train.py']",
    );
    let output = project.run(&[]);
    let cause = "rank 1 of a subgroup of 2 never entered init; rank 6 waits in it";
    let log = project.log_of(&output, "train");
    assert_eq!(output.test("train")["message"], format!("{TIMED_OUT}: {cause}"), "{log}");
    for part in [
        "NCCL's RAS report:\nYou asked: VERBOSE STATUS\n",
        "PyTorch's flight recorder on rank 6:\n  nccl:all_reduce #9 of group 0 default_pg, sizes [[512]]: scheduled at train.py:31 in step\n",
        "Python stacks of rank 6:\n",
    ] {
        assert!(log.contains(part), "{log}");
    }
}
