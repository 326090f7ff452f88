//! `blame` on real git histories.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::mocks::add_nccl;
use crate::support::{Output, Project, wait_until};

/// `lib.total` is the code under test. Its flakiness is seeded by the number of runs so far.
const TEST: &str = "
import os, lib
def test_sum():
    with open(os.environ['RUNS'], 'a') as runs:
        print(lib.COMMIT, file=runs, flush=True)
    total = lib.total(len(open(os.environ['RUNS']).readlines()))
    assert total == 6
def test_other(): pass
";
const GOOD: &str = "6";
const BAD: &str = "5";
const OTHER: &str = "{}['key']";
const BROKEN: &str = "(";

fn flaky(rate: f64) -> String {
    format!("5 if random.Random(run).random() < {rate} else 6")
}

fn library(commit: usize, total: &str) -> String {
    format!("import random\nCOMMIT = {commit:2}\ndef total(run): return {total}\n")
}

/// The virtualenv with pytest and CMake, for configs that have a cache of their own.
fn tools() -> PathBuf {
    Project::new().with_pytest("def test_a(): pass", "").harness(&["list"]).is(0, "1 test");
    concat!(env!("CARGO_TARGET_TMPDIR"), "/tools/setup/tools").into()
}

struct Repository {
    project: Project,
    /// Holds the files that tests and set-up steps write to.
    outside: Project,
    commits: Vec<String>,
}

impl Repository {
    fn empty() -> Self {
        let project = Project::new();
        project.with_git();
        Self { project, outside: Project::new(), commits: Vec::new() }
    }

    fn env(&self) -> String {
        format!("env = {{ RUNS = {} }}", json!(self.outside.path("runs")))
    }

    /// Each stretch is a number of commits, and what `total` returns in them.
    fn with_pytest(stretches: &[(usize, &str)]) -> Self {
        let mut this = Self::empty();
        this.project.with_pytest(TEST, &this.env());
        this.extend("lib.py", stretches);
        this
    }

    fn extend(&mut self, file: &str, stretches: &[(usize, &str)]) {
        for total in stretches.iter().flat_map(|(count, total)| std::iter::repeat_n(total, *count))
        {
            self.commits
                .push(self.project.write(file, library(self.commits.len(), total)).commit());
        }
    }

    fn blame(&self, more: &[&str]) -> Output {
        self.project.json(&[&["blame", "test_sum", "--good", &self.commits[0]], more].concat())
    }

    #[track_caller]
    fn assert_culprit(&self, output: &Output, commit: usize) -> Value {
        let blame = output.is(0, "").fitting("blame");
        assert_eq!(blame["culprit"], self.commits[commit], "{}", output.stderr);
        assert!(blame["confidence"].as_f64().unwrap() >= 0.95);
        blame
    }

    /// The commits on which the test ran since the last call.
    fn runs(&self) -> Vec<String> {
        self.outside.take_words("runs")
    }
}

fn outcomes(blame: &Value) -> Vec<&str> {
    blame["trials"]
        .as_array()
        .unwrap()
        .iter()
        .map(|trial| trial["outcome"].as_str().unwrap())
        .collect()
}

#[test]
fn a_plain_break_is_found_from_the_history_and_nothing_is_left_behind() {
    let mut repository = Repository::with_pytest(&[(1, GOOD)]);
    repository.project.harness(&["run"]).is(0, "PASSED");
    repository.extend("lib.py", &[(10, GOOD), (6, BAD)]);
    let project = &repository.project;
    project.harness(&["run", "--out", "out"]).is(1, "FAILED");
    project.write("lib.py", "an edit").write("notes.txt", "untracked");
    let state = || {
        let files = walkdir::WalkDir::new(project.path("")).sort_by_file_name().into_iter();
        Vec::from_iter(
            files.flatten().map(|file| (std::fs::read(file.path()).ok(), file.into_path())),
        )
    };
    let (before, _) = (state(), repository.runs());
    let (mut command, temporary) =
        (project.command(&["blame", "test_sum", "--format=json"]), Project::new());
    command.env("TMPDIR", temporary.path(""));
    let blame = repository.assert_culprit(&Output::of(command), 11);
    let runs = repository.runs().len();
    assert!(runs <= 4 + 8 && runs == outcomes(&blame).len(), "{runs}");
    assert!(state() == before);
    assert_eq!(temporary.path("").read_dir().unwrap().count(), 0);
    project.harness(&["replay"]).is(1, "Using the latest run, out");

    let wanted = format!("The culprit is {}, with", repository.commits[11]);
    project.harness(&["blame", "test_sum", "--resume"]).is(0, &wanted).is(0, "A change (test, 20");
    assert_eq!(repository.runs().len(), 0);
}

#[test]
fn a_flaky_break_is_found_although_the_test_failed_at_times_before() {
    let repository = Repository::with_pytest(&[(7, &flaky(0.04)), (6, &flaky(0.5))]);
    let blame = repository.assert_culprit(&repository.blame(&[]), 7);
    assert!(blame["after"]["failures"].as_u64() < blame["after"]["tries"].as_u64());
}

#[test]
fn a_test_that_was_always_flaky_has_no_culprit() {
    let repository = Repository::with_pytest(&[(9, &flaky(0.6))]);
    let blame = repository.blame(&[]).is(0, "as flaky on the good").fitting("blame");
    assert_eq!((&blame["answer"], &blame["culprit"]), (&json!("no_commit"), &Value::Null));
}

#[test]
fn broken_commits_and_other_failures_are_no_evidence() {
    let stretches =
        [(2, GOOD), (3, OTHER), (2, BROKEN), (2, "7"), (2, GOOD), (1, BAD), (2, OTHER), (1, BAD)];
    let repository = Repository::with_pytest(&stretches);
    let blame = repository.assert_culprit(&repository.blame(&[]), 11);
    assert!(outcomes(&blame).contains(&"other_failure"), "{blame}");
}

#[test]
fn commits_that_hide_the_culprit_are_all_named() {
    let repository = Repository::with_pytest(&[(3, GOOD), (1, BROKEN), (1, OTHER), (3, BAD)]);
    let blame = repository.blame(&[]).is(3, "cannot be collected").fitting("blame");
    let suspects = blame["suspects"].as_array().unwrap().iter().map(|own| &own["revision"]);
    assert_eq!(json!(Vec::from_iter(suspects)), json!(repository.commits[3..6]));
    assert_eq!((&blame["answer"], &blame["culprit"]), (&json!("untestable"), &Value::Null));
}

#[test]
fn a_failure_whose_text_varies_is_still_followed() {
    for varying in ["100 + run", "'x' * run"] {
        let repository = Repository::with_pytest(&[(3, GOOD), (5, varying)]);
        repository.assert_culprit(repository.blame(&[]).is(0, "text varies"), 3);
    }
}

#[test]
fn a_merge_is_blamed_and_its_commits_can_be_searched_next() {
    let mut repository = Repository::with_pytest(&[(3, GOOD)]);
    repository.project.git(&["checkout", "--quiet", "-b", "side"]);
    repository.extend("lib.py", &[(1, GOOD), (2, BAD)]);
    repository.project.git(&["checkout", "--quiet", "main"]);
    repository.extend("unused.py", &[(2, GOOD)]);
    repository.project.git(&["merge", "--quiet", "--no-edit", "side"]);
    repository.commits.push(repository.project.git(&["rev-parse", "HEAD"]));
    repository.extend("unused.py", &[(2, GOOD)]);
    let blame = repository.assert_culprit(&repository.blame(&[]), 8);
    assert!(repository.runs().iter().all(|commit| !["3", "4"].contains(&&**commit)));
    let advice =
        blame["notes"][0].as_str().unwrap().split(' ').skip_while(|word| *word != "--good");
    let words: Vec<_> = ["blame", "test_sum"].into_iter().chain(advice.take(4)).collect();
    repository.assert_culprit(repository.project.json(&words).is(0, "is not a first parent"), 4);
}

#[test]
fn a_stopped_search_goes_on_without_repeating_a_run() {
    let repository = Repository::with_pytest(&[(5, GOOD), (8, BAD)]);
    let blame = repository.blame(&["--budget", "2"]).is(3, "budget of 2 runs").fitting("blame");
    assert_eq!((outcomes(&blame), &blame["culprit"]), (vec!["failed", "passed"], &Value::Null));
    let mut command =
        repository.project.command(&["blame", "test_sum", "--good", &repository.commits[0]]);
    let mut child = command.arg("-q").env("TMPDIR", repository.outside.path("")).spawn().unwrap();
    wait_until(|| repository.outside.read("runs").lines().count() >= 5);
    child.kill().and_then(|()| child.wait()).unwrap();
    let blame = repository.assert_culprit(repository.blame(&[]).is(0, "going on after"), 5);
    assert!(repository.runs().len() <= outcomes(&blame).len() + 1);
    let mut left = walkdir::WalkDir::new(repository.outside.path("")).into_iter().flatten();
    assert!(left.all(|file| file.file_name() != "lib.py"));
    assert_eq!(repository.project.git(&["worktree", "list"]).lines().count(), 1);
}

/// A CMake project whose set-up steps note in `steps` that they ran.
fn with_cmake() -> Repository {
    let repository = Repository::empty();
    let (project, log) = (&repository.project, repository.outside.path("steps"));
    let step = |name: &str| json!(["sh", "-c", format!("echo {name} >> {}", log.display())]);
    let (data, build) = (step("data"), step("build"));
    let [cmake, ctest] = ["cmake", "ctest"].map(|name| json!(tools().join("bin").join(name)));
    let config = format!(
        "[[setup]]\nname = 'data'\ncache_on = []\nrun = [{data}, ['touch', '{{data}}/file']]\n\
         [[setup]]\nname = 'build'\nrun = [{build}, [{cmake}, '-S', '.', '-B', '{{build}}'], [{cmake}, '--build', '{{build}}']]\n\
         [[suite]]\nname = 'c'\nkind = 'ctest'\ncommand = [{ctest}]\nsetup = ['data', 'build']\ndir = '{{build}}'"
    );
    project.write("harness.toml", config);
    project.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.21)\nproject(p C)\nenable_testing()\n\
        add_executable(sum sum.c)\nadd_test(test_sum sum)",
    );
    repository
}

const C_GOOD: &str = "return 0;";
const C_BAD: &str = r#"puts("error: the sum is wrong"); return 1;"#;

/// Commits a program with each of these bodies. `rand` is seeded by the number of runs so far.
fn commit_programs(repository: &mut Repository, bodies: &[&str]) {
    let runs = json!(repository.outside.path("runs"));
    let seed = format!("FILE *runs = fopen({runs}, \"a\"); fputc('.', runs); srand(ftell(runs));");
    for body in bodies {
        let number = repository.commits.len();
        let source = format!(
            "#include <stdio.h>\n#include <stdlib.h>\n// {number}\nint main(void) {{ {seed} {body} }}"
        );
        repository.commits.push(repository.project.write("sum.c", source).commit());
    }
}

#[test]
fn a_cmake_project_builds_each_commit_once_and_borrows_cached_steps() {
    let (mut repository, other) = (with_cmake(), r#"puts("error: no device"); return 1;"#);
    commit_programs(&mut repository, &[C_GOOD, other, C_GOOD, "(", "(", C_GOOD, C_BAD, "(", C_BAD]);
    let project = &repository.project;
    project.harness(&["run"]).is(1, "the sum is wrong");
    assert_eq!(repository.outside.take_words("steps"), ["data", "build"]);
    let blame = repository.assert_culprit(&repository.blame(&[]), 6);
    assert!(outcomes(&blame).contains(&"untestable"));
    let trials = blame["trials"].as_array().unwrap();
    let visits = trials.chunk_by(|a, b| a["revision"] == b["revision"]).count();
    assert!(visits < trials.len());
    assert_eq!(repository.outside.take_words("steps"), vec!["build"; visits]);
}

#[test]
fn a_merge_that_makes_a_ctest_flaky_is_found_and_no_commit_after_it() {
    let (mut repository, flaky) = (with_cmake(), format!("if (rand() % 2) {{ {C_BAD} }}"));
    commit_programs(&mut repository, &[C_GOOD, C_GOOD]);
    repository.project.git(&["checkout", "--quiet", "-b", "side"]);
    commit_programs(&mut repository, &[&flaky]);
    repository.project.git(&["checkout", "--quiet", "main"]);
    repository.project.git(&["merge", "--quiet", "--no-edit", "--no-ff", "side"]);
    repository.commits.push(repository.project.git(&["rev-parse", "HEAD"]));
    commit_programs(&mut repository, &[&flaky, &flaky, &flaky]);
    repository.assert_culprit(&repository.blame(&[]), 3);
    let later = ["blame", "test_sum", "--good", &repository.commits[3]];
    repository.project.harness(&later).is(0, "There is no commit to blame");
}

#[test]
fn a_new_config_a_new_test_and_an_editable_install_work_on_old_commits() {
    let mut repository = Repository::empty();
    repository.extend("src/lib.py", &[(2, GOOD), (3, BAD)]);
    let project = &repository.project;
    let mut venv = std::process::Command::new("python3");
    assert!(
        venv.args(["-m", "venv", "--without-pip"])
            .arg(project.path(".venv"))
            .status()
            .unwrap()
            .success()
    );
    let packages = |venv: PathBuf| {
        venv.join("lib").read_dir().unwrap().next().unwrap().unwrap().path().join("site-packages")
    };
    let links = format!("{}\n{}\n", project.path("src").display(), packages(tools()).display());
    let own = packages(project.path(".venv"));
    project.write(own.join("editable.pth"), links).write("test_it.py", TEST);
    // This step must not reach the user's virtualenv.
    let install = "import site; open(site.getsitepackages()[0] + '/installed.py', 'w')";
    let step =
        format!("[[setup]]\nname = 'install'\nrun = [['.venv/bin/python', '-c', \"{install}\"]]");
    let suite = "[[suite]]\nname = 'py'\nkind = 'pytest'\nsetup = ['install']\ncommand = ['.venv/bin/python', '-m', 'pytest']";
    project.write("harness.toml", format!("{step}\n{suite}\n{}", repository.env()));
    repository.assert_culprit(repository.blame(&[]).is(0, "untracked files: test_it.py"), 2);
    assert_eq!(own.read_dir().unwrap().count(), 1);
}

/// The test imports a copy of `src/lib.py`, which `steps` put into `dir`.
fn with_installed_library(steps: &str, names: &str, dir: &str) -> Repository {
    let mut repository = Repository::empty();
    let (python, runs) =
        (json!(tools().join("bin/python")), json!(repository.outside.path("runs")));
    let config = format!(
        "{steps}\n[[suite]]\nname = 'py'\nkind = 'pytest'\ncommand = [{python}, '-B', '-m', 'pytest']\n\
         setup = [{names}]\nenv = {{ RUNS = {runs}, PYTHONPATH = '{dir}' }}"
    );
    repository.project.write("harness.toml", config).write("test_it.py", TEST);
    repository.extend("src/lib.py", &[(2, GOOD), (2, BAD)]);
    repository
}

#[test]
fn a_step_does_not_install_old_commits_into_the_users_cache() {
    let steps = "[[setup]]\nname = 'deps'\ncache_on = []\nrun = [['mkdir', '{deps}/site']]\n\
        [[setup]]\nname = 'install'\ncache_on = ['src/lib.py']\nrun = [['cp', 'src/lib.py', '{deps}/site']]";
    let repository = with_installed_library(steps, "'deps', 'install'", "{deps}/site");
    repository.project.harness(&["run"]).is(1, "FAILED");
    repository.blame(&["--budget", "2"]).is(3, "undecided");
    repository.project.harness(&["run"]).is(1, "install: cached");
    repository.assert_culprit(&repository.blame(&[]), 2);
}

#[test]
fn a_check_does_not_find_the_build_of_another_commit() {
    for dir in ["out", "{build}/out"] {
        let copy = format!("['mkdir', '-p', '{dir}'], ['cp', 'src/lib.py', '{dir}']");
        let step = format!(
            "[[setup]]\nname = 'build'\ncheck = ['test', '-f', '{dir}/lib.py']\nrun = [{copy}]"
        );
        let repository = with_installed_library(&step, "'build'", dir);
        repository.assert_culprit(&repository.blame(&[]), 2);
    }
}

#[test]
fn a_failure_for_lack_of_an_ignored_file_is_not_followed() {
    let mut repository = Repository::with_pytest(&[(1, GOOD)]);
    repository.project.write("out.txt", "5");
    repository.extend(
        "lib.py",
        &[(2, "int(open('out.txt').read()) + 1"), (2, "int(open('out.txt').read())")],
    );
    repository.project.harness(&["run"]).is(1, "assert 5 == 6");
    repository.blame(&[]).is(3, "not_reproduced").is(3, "name it with --copy");
    repository.assert_culprit(&repository.blame(&["--copy", "out.txt"]), 3);
}

#[test]
fn a_new_test_in_a_tracked_file_runs_on_old_commits_with_copy() {
    let mut repository = Repository::with_pytest(&[]);
    repository.project.write("test_it.py", "def test_other(): pass");
    repository.extend("lib.py", &[(2, GOOD), (2, BAD)]);
    repository.project.write("test_it.py", TEST);
    repository.blame(&[]).is(2, "unless --copy names them: test_it.py");
    repository.assert_culprit(&repository.blame(&["--copy", "test_it.py"]), 2);
}

#[test]
fn a_test_is_followed_into_the_file_that_it_was_moved_from() {
    let mut repository = Repository::with_pytest(&[(2, GOOD), (2, BAD)]);
    repository.project.git(&["mv", "test_it.py", "test_moved.py"]);
    repository.extend("lib.py", &[(2, BAD)]);
    repository.assert_culprit(&repository.blame(&[]), 2);
}

#[test]
fn a_resumed_search_tries_again_what_could_not_be_built() {
    let outage = Project::new();
    let build =
        format!("test ! -e {} && mkdir -p out && cp src/lib.py out", outage.path("down").display());
    let step = format!("[[setup]]\nname = 'build'\nrun = [['sh', '-c', '{build}']]");
    let repository = with_installed_library(&step, "'build'", "out");
    repository.blame(&["--budget", "2"]).is(3, "undecided");
    outage.write("down", "");
    repository.blame(&["--budget", "1"]).is(3, "untestable");
    std::fs::remove_file(outage.path("down")).unwrap();
    repository.assert_culprit(&repository.blame(&[]), 2);
}

#[test]
fn a_commit_that_breaks_the_test_through_a_submodule_or_the_config_is_found() {
    let inner = Repository::with_pytest(&[(1, GOOD), (1, BAD)]);
    let mut repository = Repository::empty();
    let (project, url) = (&repository.project, inner.project.path("").display().to_string());
    project.git(&[
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "--quiet",
        "add",
        &url,
        "inner",
    ]);
    let runs = json!(repository.outside.path("runs"));
    for (commit, path) in [
        (0, "inner"),
        (0, "inner"),
        (1, "inner"),
        (1, "inner"),
        (0, "inner"),
        (0, "old"),
        (0, "old"),
    ] {
        project.git(&["-C", "inner", "checkout", "--quiet", &inner.commits[commit]]);
        let settings = format!(
            "args = ['test_it.py']\nenv = {{ RUNS = {runs}, PYTHONPATH = '{{root}}/{path}' }}"
        );
        repository.commits.push(
            project.write("old/lib.py", library(9, BAD)).with_pytest(TEST, &settings).commit(),
        );
    }
    repository.assert_culprit(&repository.blame(&["--bad", &repository.commits[3]]), 2);
    repository
        .assert_culprit(&project.json(&["blame", "test_sum", "--good", &repository.commits[4]]), 5);
}

#[test]
fn the_commit_that_adds_a_failing_test_is_its_culprit() {
    let mut repository = Repository::with_pytest(&[]);
    repository.project.write("test_it.py", "def test_other(): pass");
    repository.extend("lib.py", &[(4, BAD)]);
    repository.project.write("test_it.py", TEST);
    repository.extend("lib.py", &[(3, BAD)]);
    repository.assert_culprit(repository.blame(&[]).is(0, "does not exist"), 4);
}

#[test]
fn a_break_upstream_is_found_in_the_suites_source() {
    let mut upstream = Repository::with_pytest(&[(1, GOOD)]);
    let project = Project::new();
    let url = format!("file://{}", upstream.project.path("").display());
    let suite = "[[suite]]\nname = 'py'\nkind = 'pytest'\nsetup = ['tools']";
    let source = format!("source = {{ git = '{url}', ref = 'main' }}");
    project.with_git().with_tools(&format!("{suite}\n{source}\n{}", upstream.env())).commit();
    project.harness(&["run"]).is(0, "PASSED");
    upstream.extend("lib.py", &[(2, GOOD), (3, BAD)]);
    project.harness(&["run"]).is(1, "FAILED");
    let blame = upstream.assert_culprit(&project.json(&["blame", "test_sum"]), 3);
    assert_eq!(blame["searched"], "source");
    let clone = upstream.project.path("").display().to_string();
    upstream.assert_culprit(
        &project.json(&["blame", "test_sum", "--source", &clone, "--good", "HEAD~4"]),
        3,
    );
}

#[test]
fn the_first_broken_library_is_found() {
    let project = Project::new();
    let script = "import ctypes\nclass Id(ctypes.Structure): _fields_ = [('bytes', ctypes.c_byte * 128)]\n\
        def test_sum():\n comm, id = ctypes.c_long(), Id()\n id.bytes[127] = 5\n \
        ctypes.CDLL('libnccl.so.2').ncclCommInitRank(ctypes.byref(comm), 8, id, 5)\n \
        if comm.value >= 23003: raise ValueError('the sum is wrong')";
    project.with_pytest(script, "");
    let files = Vec::from_iter((0..5).map(|patch| format!("{patch}/libnccl.so")));
    (23000..).zip(&files).for_each(|(version, file)| add_nccl(&project, file, version));
    let words =
        ["blame", "test_sum", "--library"].into_iter().chain(files.iter().map(String::as_str));
    let blame = project.json(&Vec::from_iter(words)).is(0, "").fitting("blame");
    assert_eq!(blame["culprit"], json!(project.path(&files[3])));
}

#[test]
fn a_search_that_cannot_start_says_why() {
    let repository = Repository::with_pytest(&[(2, GOOD), (1, BAD)]);
    let (project, head) = (&repository.project, &*repository.commits[2]);
    let blame = |words: &[&str]| project.harness(&[&["blame"], words].concat());
    blame(&["test_sum"]).is(2, "the history has no pass of test_sum");
    blame(&["test_sum", "--good", "v9"]).is(2, "git has no commit v9");
    blame(&["test_sum", "--good", head, "--bad", "HEAD~"]).is(2, "is not after the good commit");
    blame(&["test_sun", "--good", "HEAD~"]).is(2, "did you mean \"test_it::test_sum\"");
    blame(&["test_sum", "--source"]).is(2, "none of these suites has a `source`");
    blame(&["test_sum", "--confidence", "100%"]).is(2, "from 50% to 99.99%");
    let mut in_hook = project.command(&["blame", "test_sum", "--good", "HEAD~"]);
    in_hook.env("GIT_INDEX_FILE", project.path(".git/index"));
    Output::of(in_hook).is(2, "GIT_INDEX_FILE is set");
    project.write("lib.py", BROKEN).commit();
    blame(&["test_sum", "--good", "HEAD~"]).is(3, "test_it cannot be collected");
}
