//! Which tests run, how often, and from where.

use serde_json::json;

use crate::support::{Output, Project, failed, passed, shell_suite};

fn names(output: &Output) -> Vec<String> {
    let tests = output.value()["tests"].as_array().unwrap().clone();
    tests.iter().map(|test| test["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn scopes_and_filters_choose_tests() {
    let module = "import pytest
def test_sum(): pass
@pytest.mark.slow
def test_sum_large(): pass
class TestRing:
    def test_send(self): pass
    def test_sum(self): pass";
    let project = Project::new();
    let scopes = "minimum = 4\nscope.smoke = {include = ['test_sum*'], exclude = ['label:slow'], minimum = 2}\nscope.ring = {include = ['TestRing::*'], minimum = 3}";
    project.with_pytest(module, scopes).list(json!({"test_send": "c", "test_gone": "c"}));
    let list = |arguments: &[&str]| {
        names(project.json(&[&["list"], arguments].concat()).is(0, "\"gaps\":[]"))
    };
    assert_eq!(list(&[]), ["test_sum", "test_sum"]);
    assert_eq!(
        list(&["--scope", "all", "-k", "Ring::test_se", "-k", "*large"]),
        ["test_sum_large", "test_send"]
    );
    assert_eq!(list(&["--scope", "all", "--test", "TestRing.test_sum"]), ["test_sum"]);
    project.harness(&["list", "-k", "nothing"]).is(3, "matches no test");
    assert_eq!(project.run(&[]).is(0, "\"passed\":2").value()["stale"], json!(["test_gone"]));
    project.run(&["--scope", "ring"]).is(3, "only 2 tests ran, but the suite's `minimum` is 3");
    project
        .write("test_broken.py", "import no_such_module")
        .harness(&["list"])
        .is(3, "No module named");
}

/// `once` fails the first time, and `later` the second.
const COUNTED: [(&str, &str, &str); 5] = [
    ("known", "echo known >> ran; false", ""),
    ("passes", "echo passes >> ran", ""),
    ("once", "echo once >> ran; test $(grep -c once ran) != 1", ""),
    ("later", "echo later >> ran; test $(grep -c later ran) != 2", ""),
    (
        "then_skips",
        "echo skips >> ran; test $(grep -c skips ran) = 1 || exit 77; false",
        "SKIP_RETURN_CODE 77",
    ),
];

#[test]
fn only_failing_and_then_passing_is_flaky() {
    let project = Project::new();
    project.with_ctest(&COUNTED, "jobs = 1").list(json!({"known": "c"}));
    let statuses = project.run(&["--retries", "2"]).statuses();
    assert_eq!(
        statuses,
        [
            "known known failure",
            "later passed",
            "once flaky failure",
            "passes passed",
            "then_skips unexpected failure"
        ]
    );
    assert_eq!(
        project.take_words("ran").join(" "),
        "known passes once once later skips skips skips"
    );

    let statuses = project.run(&["--repeat", "3"]).statuses();
    assert_eq!(
        statuses,
        [
            "known known failure",
            "later unexpected failure",
            "once unexpected failure",
            "passes passed",
            "then_skips unexpected failure"
        ]
    );
    assert_eq!(project.take_words("ran").len(), 15);
    project.harness(&["run", "--repeat", "2", "--retries", "1"]).is(2, "cannot be used with");

    project.run(&["--fail-fast"]).is(1, "\"not_run\":2");
    assert_eq!(project.read("ran"), "known\npasses\nonce\n");
    let rerun = project.json(&["run", "--rerun-failed", "out", "--out", "again"]);
    assert_eq!(rerun.statuses(), ["later passed", "once passed", "then_skips unexpected failure"]);
}

#[test]
fn pytest_repeats_in_one_worker_and_retries_in_a_new_one() {
    let module = "import os, pytest, unittest
@pytest.fixture
def counted(): open('ran', 'a').write(f'{os.getpid()} ')
def test_a(counted): assert len(open('ran').read().split()) != 1
class TestOld(unittest.TestCase):
    def test_b(self): self.assertFalse(hasattr(self, 'seen')); self.seen = True";
    let project = Project::new();
    let workers = || std::collections::HashSet::<_>::from_iter(project.take_words("ran")).len();
    project.with_pytest(module, "jobs = 1");
    assert_eq!(
        project.run(&["--repeat", "3"]).statuses(),
        ["test_a unexpected failure", "test_b passed"]
    );
    assert_eq!((project.read("ran").split_whitespace().count(), workers()), (3, 1));
    assert_eq!(
        project.run(&["--retries", "1"]).statuses(),
        ["test_a flaky failure", "test_b passed"]
    );
    assert_eq!(workers(), 2);
}

#[test]
fn rerun_failed_takes_the_latest_run_and_its_scope() {
    let project = Project::new();
    let suite =
        |name, cases: &str, script| shell_suite(name, cases, script) + "scopes = ['nightly']\n";
    project.write(
        "harness.toml",
        suite("good", &passed("a", "t"), "") + &suite("bad", &failed("a", "u", "no"), "exit 1"),
    );
    project.harness(&["run", "--rerun-failed"]).is(2, "there is no earlier run");
    project.harness(&["run", "--scope", "nightly"]).is(1, "1 passed, 1 unexpected");
    project.harness(&["run", "--rerun-failed"]).is(1, "\n1 unexpected failures -> FAILED");
    project
        .list(json!({"u": "c"}))
        .harness(&["run", "--rerun-failed"])
        .is(2, "leaves nothing to rerun");
}

#[test]
fn a_commands_listing_shows_what_its_report_drops() {
    let project = Project::new();
    project.write(
        "harness.toml",
        shell_suite("s", &passed("a", "t"), "") + r"list = ['printf', 'a\tt\na\tdropped\n']",
    );
    assert_eq!(project.run(&[]).is(3, "1 not run").statuses(), ["dropped not_run", "t passed"]);
}

#[test]
fn variants_are_tests_of_their_own() {
    let project = Project::new();
    let settings = "matrix = {backend = ['host', 'hip'], nccl = ['2.30', '2.32']}\nenv = {BACKEND = '{backend}', LIBRARY = '{install}'}\n\
        [[setup]]\nname = 'install'\nrun = [['sh', '-c', 'echo $0 >> installed; echo $0 > $1/version', '{nccl}', '{install}']]";
    let tests = [
        ("sum", "test $BACKEND-$(cat $LIBRARY/version) != hip-2.32", ""),
        ("send", "test $BACKEND = host", ""),
    ];
    project.with_ctest(&tests, settings).write(
        "harness.toml",
        project.read("harness.toml").replace("['tools']", "['tools', 'install']"),
    );
    project.list(json!({"send": {"category": "c", "suite": "c", "when": {"backend": "hip"}}}));
    let output = project.run(&[]);
    assert_eq!(
        output.value()["counts"],
        json!({"passed": 5, "unexpected": 1, "known": 2, "now_passing": 0, "flaky": 0, "skipped": 0, "not_run": 0})
    );
    assert_eq!(project.take_words("installed"), ["2.30", "2.32"]);
    project
        .harness(&["replay", "out"])
        .is(1, "c[backend=hip,nccl=2.32]: sum")
        .is(1, "--variant 'backend=hip,nccl=2.32' --test sum");

    project
        .harness(&["update", "out", "--add", "--write"])
        .is(0, r#""variant": "backend=hip,nccl=2.32""#);
    project.harness(&["replay", "out", "--deny", "now-passing"]).is(0, "5 passed, 3 known");
    project
        .harness(&["run", "--variant", "backend=host", "--out", "host"])
        .is(0, "4 passed -> PASSED");
    project
        .harness(&["run", "--variant", "backend=hop"])
        .is(2, "there is no variant \"backend=hop\"");
    project.harness(&["diff", "out", "host"]).is(0, "4 removed");
}

#[test]
fn no_variant_tests_what_was_built_for_another() {
    let project = Project::new();
    let steps = "[[setup]]\nname = 'tool'\nrun = [['sh', '-c', 'echo echo {v} > {tool}/mycc; chmod +x {tool}/mycc']]\npath = '{tool}'\n\
        [[setup]]\nname = 'lib'\nrun = [['sh', '-c', 'mycc > lib.so']]\nartifact = 'lib.so'\n";
    let suite = shell_suite("s", &passed("a", "t"), "test $(cat {lib}) = {v}")
        + "matrix = {v = ['1', '2']}\n";
    project
        .write("harness.toml", format!("{steps}{suite}setup = ['tool', 'lib']"))
        .run(&[])
        .is(0, "\"passed\":2");
    let in_place = "[[setup]]\nname = 'lib'\nrun = [['make', 'V={v}']]\n";
    project.write("harness.toml", format!("{in_place}{suite}setup = ['lib']"));
    project.harness(&["run"]).is(2, "harness.toml:2:8: this step differs between variants");
}

#[test]
fn an_entry_is_not_retired_on_the_passes_of_other_variants_or_lists() {
    let project = Project::new();
    let passing = |name| shell_suite(name, &passed("a", "t"), "");
    project
        .write("own.json", json!({"tests": {}, "categories": {}}).to_string())
        .list(json!({"t": "c"}));
    project.write(
        "harness.toml",
        passing("m") + "matrix = {v = ['1', '2']}\n" + &passing("own") + "known = 'own.json'",
    );
    let after_two_runs = |name: &str, options: &[&str]| {
        for out in [format!("{name}-1"), format!("{name}-2")] {
            project.harness(&[&["run", "--out", &out], options].concat()).is(0, "1 passed");
        }
        project.harness(&["update", &format!("{name}-2")]).stdout
    };
    assert!(!after_two_runs("own", &["--suite", "own"]).contains("Retire"));
    assert!(
        after_two_runs("first", &["--suite", "m", "--variant", "v=1"])
            .contains("not been seen to pass on m[v=2]")
    );
    assert!(after_two_runs("second", &["--suite", "m", "--variant", "v=2"]).contains("Retire"));
}

#[test]
fn a_test_that_is_asked_for_and_gone_is_no_proof() {
    let project = Project::new();
    project
        .with_ctest(&[("a", "false", ""), ("b", "false", "")], "")
        .run(&[])
        .is(1, "\"unexpected\":2");
    project.with_ctest(&[("a", "true", ""), ("renamed", "false", "")], "");
    project
        .harness(&["run", "--rerun-failed", "out"])
        .is(3, "b is to be rerun, and is no longer listed");
    project.run(&["--test", "a", "--test", "typo"]).is(3, "--test typo names no test");
}

#[test]
fn a_suites_own_list_speaks_for_it_alone() {
    let project = Project::new();
    let failing = |name| shell_suite(name, &failed("a", "t", "no"), "exit 1");
    project.write("harness.toml", failing("main") + &failing("own") + "known = 'own.json'");
    project.harness(&["run"]).is(2, "own.json: No such file");
    let list = |tests| json!({"tests": tests, "categories": {"c": "a cause"}}).to_string();
    project.write("own.json", list(json!({"t": "c", "gone": "c"})));
    let output = project.run(&[]);
    assert_eq!(
        (&output.value()["tests"][0]["status"], &output.value()["tests"][1]["status"]),
        (&json!("unexpected"), &json!("known"))
    );
    assert_eq!(
        project.json(&["run", "--suite", "own"]).is(0, "\"known\":1").value()["stale"],
        json!(["gone"])
    );

    project.write("own.json", list(json!({"other": "c"}))).list(json!({"t": "c"}));
    project.harness(&["replay", "out"]).is(1, "it is in a list that is for other suites");
    project.harness(&["replay", "out", "--known", "known_failures.json"]).is(0, "2 known failures");
    project.harness(&["lint"]).is(0, "known_failures.json: valid").is(0, "own.json: valid");
    project
        .harness(&["update", "out", "--add", "--write"])
        .is(0, "other suites are judged by own.json");
    project
        .harness(&["update", "out", "--add", "--write", "--known", "own.json"])
        .is(0, "\"suite\": \"own\"");
    assert!(
        !project.read("known_failures.json").contains("own")
            && !project.read("own.json").contains("main")
    );
    project.harness(&["replay", "out"]).is(0, "2 known failures");
}

#[test]
fn a_suite_comes_from_a_git_ref_and_no_secret_is_recorded() {
    let (upstream, project) = (Project::new(), Project::new());
    let git = |words: &[&str]| upstream.git(words);
    let commit = |test: &str| {
        upstream.write(
            "tests/run.sh",
            format!(
                "echo \"{}\" > $HARNESS_REPORT; test ! -e ../large",
                crate::support::report(&passed("a", test))
            ),
        );
        git(&["add", "."]);
        git(&["commit", "-qm", test]);
        git(&["rev-parse", "HEAD"])
    };
    upstream.write("large", "");
    git(&["init", "-qb", "main"]);
    let first = commit("old");
    let run = |url: &str, revision: &str| {
        let source = format!("source = {{git = '{url}', ref = '{revision}', paths = ['tests']}}");
        let suite = "[[suite]]\nname = 's'\nkind = 'command'\ndir = 'tests'\ncommand = ['sh', '{source}/tests/run.sh']";
        project.write("harness.toml", format!("{suite}\n{source}")).run(&[])
    };
    let url = format!("file://{}", upstream.path("").display());
    assert_eq!(run(&url, "main").is(0, "passed").statuses(), ["old passed"]);
    let second = commit("new");
    assert_eq!(run(&url, "main").statuses(), ["new passed"]);
    assert!(project.read("out/record.jsonl").contains(&format!("\"source_commit\":\"{second}\"")));
    // Neither an edit of the cached checkout nor a lost file passes for the commit.
    let cached = |commit: &str| {
        let files = walkdir::WalkDir::new(project.path(".harness/sources")).into_iter().flatten();
        files
            .map(walkdir::DirEntry::into_path)
            .find(|file| file.ends_with("run.sh") && file.to_string_lossy().contains(commit))
            .unwrap()
    };
    std::fs::write(cached(&second), "exit 9").unwrap();
    std::fs::remove_file(cached(&first)).unwrap();
    assert_eq!(run(&url, "main").statuses(), ["new passed"]);
    assert_eq!(run(&url, &first).statuses(), ["old passed"]);
    run(&url, "no-such-branch").is(3, "fetching the source failed");
    let named = |origin: &str| project.run(&["--source", origin]);
    assert_eq!(named("main").statuses(), ["new passed"]);
    assert_eq!(named(&format!("{url}#{first}")).statuses(), ["old passed"]);
    named(".").is(3, "--source must be laid out like the repository, and this has no tests");
    project.write("copy/tests/run.sh", upstream.read("tests/run.sh").replace("new", "edited"));
    assert_eq!(named("copy").is(0, "passed").statuses(), ["edited passed"]);
    project.write("copy/tests/data", "changed");
    project.harness(&["run", "--resume", "out"]).is(2, "have changed");
    named("cpy").is(3, "there is no folder cpy, and fetching it as a branch");
    project.harness(&["run", "--source", "./absent"]).is(2, "expected an existing directory");
    named("nothing://bot:hunter2@localhost/tests.git#main").is(3, "fetching the source failed");
    assert!(!project.read("out/record.jsonl").contains("hunter2"));
    drop(upstream);
    assert_eq!(run(&url, &first).statuses(), ["old passed"]);

    let output = run("nothing://bot:hunter2@localhost/tests.git", "main");
    assert!(
        !(output.stdout + &output.stderr + &project.read("out/record.jsonl")).contains("hunter2")
    );
    project.write(
        "harness.toml",
        shell_suite("s", &passed("a", "t"), "") + "facts = {login = ['printenv', 'CI_TOKEN']}",
    );
    project.harness(&["run", "--source", "main"]).is(2, "none of these suites has a `source`");
    let mut with_token =
        project.command(&["run", "--out", "token", "--fact", "given=ghp_0123456789"]);
    with_token.env("CI_TOKEN", "ghp_0123456789");
    Output::of(with_token).is(0, "1 passed");
    assert!(
        project.read("token/record.jsonl").contains("\"login\":\"***\"")
            && !project.read("token/record.jsonl").contains("ghp_")
    );
}

#[test]
fn an_include_that_matches_no_test_is_no_proof() {
    let module = "import os
def test_barrier(): pass
if os.environ['BACKEND'] == 'hip':
    def test_on_hip(): pass";
    let skipped = "import pytest\npytest.importorskip('no_such_module')\ndef test_kernels(): pass";
    let project = Project::new();
    project.write("gpu/test_gpu.py", skipped);
    let with = |scope: &str| {
        let matrix = "matrix = {backend = ['host', 'hip']}\nenv = {BACKEND = '{backend}'}";
        project.with_pytest(module, &format!("{matrix}\n[suite.scope.smoke]\n{scope}"))
    };
    with("include = ['test_barrier', 'test_allreduce*']");
    for command in ["list", "run"] {
        project.harness(&[command]).is(3, "includes \"test_allreduce*\", which matches no test");
    }
    with("include = ['test_barrier', 'test_on_hip', 'test_kern*']\nexclude = ['gone']");
    project.harness(&["list"]).is(0, "3 tests");
    project.harness(&["run"]).is(0, "3 passed");
    project.harness(&["list", "--variant", "backend=host"]).is(0, "1 test");
    with("include = ['test_barrier']\ninclude_if_present = ['test_on_hip', 'test_on_cuda']");
    project.harness(&["list"]).is(0, "3 tests");
}
