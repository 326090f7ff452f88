//! Suites of plain programs.

use proptest::prelude::*;
use serde_json::json;

use crate::mocks::{add_nccl, on_gpus, with_gpus};
use crate::support::{Project, property_cases};

/// `programs` starts on line 5 if `settings` is empty.
fn config(settings: &str, programs: &str) -> String {
    format!("[[suite]]\nname = 'p'\nkind = 'programs'\n{settings}[suite.programs]\n{programs}\n")
}

fn with_programs(settings: &str, programs: &str) -> Project {
    let project = Project::new();
    project.write("harness.toml", config(settings, programs));
    project
}

#[test]
fn a_program_is_judged_by_how_it_ends_and_by_its_log() {
    let programs = r#"
        passes = ["echo", "done"]
        fails = "sh -c 'echo done; exit 3'"
        code_139 = "sh -c 'exit 139'"
        segfaults = "sh -c 'echo done; kill -SEGV $$'"
        hangs = { command = "sleep 600", timeout = "200ms" }
        silent = "true"
        quiet = { command = "true", log.require = [] }
        warns = "echo done, WARN"
        no_tests = ["printf", '[==========] Running 0 tests from 0 test suites.\n[==========] 0 tests from 0 test suites ran. (0 ms total)\n[  PASSED  ] 0 tests.\n']
        absent = "./absent"
        not_on_path = "no-such-program"
        not_executable = "./harness.toml"
        no_dir = { command = "true", dir = "absent" }"#;
    let project = with_programs("log = { require = ['done'], forbid = ['WARN'] }\n", programs);
    let wanted = [
        "absent unexpected not_started",
        "code_139 unexpected failure",
        "fails unexpected failure",
        "hangs unexpected timeout",
        "no_dir unexpected not_started",
        "no_tests skipped",
        "not_executable unexpected not_started",
        "not_on_path unexpected not_started",
        "passes passed",
        "quiet passed",
        "segfaults unexpected crash",
        "silent unexpected failure",
        "warns unexpected failure",
    ];
    assert_eq!(project.run(&[]).is(1, "\"complete\":true").statuses(), wanted);
    with_programs("dir = 'absent'\n", "a = 'true'").run(&[]).is(3, "absent is not a folder");
}

#[test]
fn programs_run_in_the_order_written_with_their_own_arguments_and_surroundings() {
    let programs = r#"
        zeta = 'sh note.sh "two words" {size}'
        alpha = { command = ["sh", "../note.sh", "$HOME"], dir = "sub", env = { WHO = "own-{size}" } }
        "mid.sh" = """
          sh note.sh a\\ b \\
          '&&' a#b
        """"#;
    let settings = "args = ['-n']\nenv = { WHO = 'suite', NOTES = '{root}/notes' }\n\
        matrix = { size = ['8'] }\n";
    let project = with_programs(settings, programs);
    let note = r#"echo "$WHO $(ls here 2>/dev/null) $(printf '<%s>' "$@")" >> "$NOTES""#;
    project.write("note.sh", note).write("sub/here", "");
    project.run(&["--jobs", "4"]).is(0, "\"passed\":3");
    let wanted = "suite  <two words><8><-n>\nown-8 here <$HOME><-n>\nsuite  <a b><&&><a#b><-n>\n";
    assert_eq!(project.read("notes"), wanted);
}

#[test]
fn jobs_lets_programs_run_together() {
    let meet = |own, other| {
        format!("{own} = \"sh -c 'touch {own}; until test -e {other}; do sleep 0.05; done'\"\n")
    };
    let project = with_programs("jobs = 2\ntimeout = '60s'\n", &(meet("a", "b") + &meet("b", "a")));
    project.run(&["--jobs", "2"]).is(0, "\"passed\":2");
}

proptest! {
    #![proptest_config(property_cases(12))]

    #[test]
    fn a_string_gives_the_words_that_were_quoted_into_it(
        words in prop::collection::vec(r#"[a é'"\\$&;|#*\n]{0,5}"#, 1..6),
    ) {
        let quoted = shlex::try_join(words.iter().map(String::as_str)).unwrap();
        let project = with_programs("", &format!("a = {}", json!(format!("sh note.sh {quoted}"))));
        project.write("note.sh", r#"printf '<%s>' "$@" > notes"#).harness(&["run"]).is(0, "1 passed");
        let wanted: String = words.iter().map(|word| format!("<{word}>")).collect();
        prop_assert_eq!(project.read("notes"), wanted);
    }
}

#[test]
fn a_programs_settings_come_after_the_suites_and_before_the_overrides() {
    let programs = "plain = 'true'\n\
        own = { command = \"sh -c 'echo $CUDA_VISIBLE_DEVICES > seen'\", timeout = '20s', gpus = 2 }\n\
        scaled = { command = 'true', timeout = { per_gpu = '5s' }, gpus = 'all' }\n\
        slow = { command = 'true', timeout = '20s', gpus = 2, labels = ['big'] }\n\
        [[suite.override]]\ntests = ['label:big']\ntimeout = '50s'";
    let project = with_gpus();
    project.write("harness.toml", config("timeout = '10s'\ngpus = 1\n", programs));
    let listed = on_gpus(&project, None, &["list"]).is(0, "").value();
    let show = |test: &serde_json::Value| json!([test["name"], test["timeout"], test["gpus"]]);
    let listed: Vec<_> = listed["tests"].as_array().unwrap().iter().map(show).collect();
    let wanted =
        json!([["plain", 10.0, 1], ["own", 20.0, 2], ["scaled", 30.0, 4], ["slow", 50.0, 2]]);
    assert_eq!(json!(listed), wanted);
    on_gpus(&project, Some("3,1"), &["run"]).is(0, "\"passed\":4");
    assert_eq!(project.read("seen"), "3,1\n");
}

#[test]
fn a_program_without_its_gpus_is_no_pass() {
    let programs = "small = 'true'\nwide = { command = 'true', gpus = 8 }";
    let project = with_gpus();
    project.write("harness.toml", config("", programs));
    let output = on_gpus(&project, None, &["run"]);
    assert_eq!(output.is(3, "wide cannot run").statuses(), ["small passed", "wide not_run"]);
    on_gpus(&project, None, &["doctor"]).is(3, "p, in part, cannot run");
    project.write("harness.toml", config("optional = true\n", programs));
    on_gpus(&project, None, &["run"]).is(0, "wide is left out");
    let only_wide = config("optional = true\n", "wide = { command = 'true', gpus = 8 }");
    project.write("harness.toml", only_wide + &config("", "a = 'true'").replace("'p'", "'q'"));
    let output = on_gpus(&project, None, &["run"]);
    assert_eq!(output.is(0, "it needs 8 GPUs").value()["left_out"][0]["suite"], "p");
}

#[test]
fn scopes_filters_shards_and_retries_apply() {
    let programs = "ring = 'true'\ntree_small = 'true'\n\
        tree_large = { command = 'true', labels = ['slow'] }\n\
        once = \"sh -c 'test -e failed || ! touch failed'\"\n\
        [suite.scope.smoke]\nexclude = ['label:slow', 'once']";
    let project = with_programs("", programs);
    let ran = |arguments: &[&str]| project.run(arguments).is(0, "").statuses();
    assert_eq!(ran(&[]), ["ring passed", "tree_small passed"]);
    assert_eq!(ran(&["--scope", "all", "-k", "tree"]), ["tree_large passed", "tree_small passed"]);
    assert_eq!(
        ran(&["--scope", "all", "--test", "once", "--retries", "1"]),
        ["once flaky failure"]
    );

    project.write(".gitignore", "*");
    project.git(&["init", "-q"]);
    project.git(&["commit", "-qm", "first", "--allow-empty"]);
    for (shard, out) in [("1/2", "one"), ("2/2", "two")] {
        project
            .harness(&["run", "--scope", "all", "--shard", shard, "--out", out])
            .is(0, "2 passed");
    }
    project.harness(&["merge", "one", "two", "--out", "all"]).is(0, "4 passed -> PASSED");
}

#[test]
fn a_launcher_does_not_hide_a_crash_or_a_missing_program() {
    let programs = "launched = 'printenv RANK'\nabsent = './absent'\nfails = 'false'\n\
        segfaults = \"sh -c 'kill -SEGV $$'\"\nremote = 'only-there'";
    let project = with_programs("launcher = ['sh', 'launch.sh']\n", programs);
    let launch = r#"test "$1" != only-there || { echo wrong sum; exit 1; }; RANK=0 "$@"; exit $?"#;
    let wanted = [
        "absent unexpected not_started",
        "fails unexpected failure",
        "launched passed",
        "remote unexpected failure",
        "segfaults unexpected crash",
    ];
    assert_eq!(project.write("launch.sh", launch).run(&[]).statuses(), wanted);
}

#[test]
fn update_lists_a_failure_by_its_output() {
    let project = with_programs("", "sum = 'sh sum.sh'\nring = 'sh ring.sh'");
    let fail = |host: &str, error: &str| {
        format!("echo '{host}: Test NCCL failure common.cu:401 \"{error}\"'; exit 3")
    };
    project.write("sum.sh", fail("node1", "unhandled cuda error"));
    project.write("ring.sh", "echo 'error: the ring is broken'; kill -SEGV $$");
    project.run(&[]).is(1, "unhandled cuda error");
    project.harness(&["update", "out", "--add", "--write"]).is(0, "written");
    project.write("sum.sh", fail("node2", "unhandled cuda error"));
    assert_eq!(project.run(&[]).is(0, "").statuses(), ["ring known crash", "sum known failure"]);
    project.write("sum.sh", fail("node1", "invalid usage"));
    project.write("ring.sh", "echo 'error: out of memory'; kill -SEGV $$");
    assert_eq!(project.run(&[]).statuses(), ["ring unexpected crash", "sum unexpected failure"]);
    project.list(json!({"sum": {"category": "c", "skip": true}, "ring": "c"}));
    assert_eq!(project.run(&[]).is(0, "").statuses(), ["ring known crash", "sum skipped"]);
}

#[test]
fn programs_get_the_chosen_library() {
    let start = "import ctypes\n\
        class Id(ctypes.Structure): _fields_ = [('bytes', ctypes.c_byte * 128)]\n\
        comm, id = ctypes.c_long(), Id()\nid.bytes[127] = 5\n\
        assert ctypes.CDLL('libnccl.so.2').ncclCommInitRank(ctypes.byref(comm), 8, id, 5) == 0\n\
        print('served by', comm.value)";
    let programs = "init = { command = 'python3 start.py', log.require = ['served by 23203'] }\n\
        idle = 'true'";
    let project = with_programs("library = 'new/libnccl.so'\n", programs);
    add_nccl(project.write("start.py", start), "new/libnccl.so", 23203);
    project.run(&[]).is(0, "\"passed\":2");
    project.run(&["--test", "idle"]).is(3, "no test started a communicator");
}

#[test]
fn doctor_looks_for_each_program_and_a_pack_carries_a_built_one() {
    let programs = "a = 'true'\nb = './absent -x'\nc = { command = 'true', dir = 'nowhere' }";
    let doctor = with_programs("", programs).harness(&["doctor"]);
    doctor.is(3, "true is /").is(3, "p: ./absent is not a program").is(3, "no directory nowhere");

    let step =
        "[[setup]]\nname = 'tool'\nrun = [['install', 'tool.sh', 'built']]\nartifact = 'built'\n";
    let project = Project::new();
    let suite = config("setup = ['tool']\n", "a = '{tool} -x'");
    project
        .write("harness.toml", step.to_owned() + &suite)
        .write("tool.sh", "#!/bin/sh\ntest $1 = -x");
    project.harness(&["doctor"]).is(0, "a set-up step may provide it");
    project.harness(&["pack", "dist"]).is(0, "Packed");
    ["tool.sh", "built"].iter().for_each(|file| std::fs::remove_file(project.path(file)).unwrap());
    project.run(&["--prebuilt", "dist"]).is(0, "\"passed\":1");
}

#[test]
fn a_mistake_in_the_config_has_its_place() {
    for (settings, programs, place, why) in [
        ("", "", "2:8", "needs a table [suite.programs]"),
        ("command = ['x']\n", "a = 'x'", "2:8", "a common prefix is a `launcher`"),
        ("", "a = []", "5:5", "names no program"),
        ("", "a = ' '", "5:5", "names no program"),
        ("", "a = 'x'\nb = { command = '' }", "6:", "names no program"),
        ("", "[suite.programs.a]\ncommand = 'x'\nlog.forbid = ['(']", "7:", "unclosed group"),
        ("", "a = 3", "5:5", "expected a command like"),
        ("", "a = ['x', 8]", "5:", "expected a string"),
        ("", "a = { timeout = '1s' }", "5:5", "missing field `command`"),
        ("", "a = { command = 'x', timeot = '1s' }", "5:22", "unknown field `timeot`"),
        ("", "a = { command = 'x', timeout = 'soon' }", "5:", "soon"),
        ("", "a = { command = 'x', gpus = 'many' }", "5:", "is not a number of GPUs"),
        ("", "a = 'x \"y'", "5:5", "unclosed quote"),
        ("", "a = './x && ./y'", "5:5", "no shell runs this command, so '&'"),
        ("", "a = './x #1'", "5:5", "so '#'"),
        ("", "a = './x >out'", "5:5", "so '>'"),
        ("", "a = \"./x\\n./y\"", "5:5", "so '\\n'"),
        ("", "a = 'NCCL_DEBUG=INFO ./x'", "5:5", "set variables with `env`"),
        ("", "'' = 'x'", "5:1", "the program's name \"\" must"),
        ("", "a = 'x'\na = 'y'", "6:1", "duplicate key"),
    ] {
        let output = with_programs(settings, programs).harness(&["list"]);
        output.is(2, &format!("harness.toml:{place}")).is(2, why);
    }
    let other_kind = config("", "a = 'x'").replace("'programs'", "'ctest'");
    let output = Project::new().write("harness.toml", other_kind).harness(&["list"]);
    output.is(2, "harness.toml:2:8: [suite.programs] is for a suite of the kind `programs`");
}
