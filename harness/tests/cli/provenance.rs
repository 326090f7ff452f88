//! Shards, resumes, packs and set-up results are tied to the content that they are of.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use crate::support::{Output, Project, failed, passed, shell_suite, wait_until};

fn commit(project: &Project) {
    project.git(&["init", "--quiet"]);
    project.git(&["add", "--all"]);
    project.git(&["commit", "--quiet", "--allow-empty", "--message", "A change"]);
}

/// The suites `a` and `b`, of one test each, which then run `script`.
fn two_suites(script: &str) -> Project {
    let project = Project::new();
    let suite = |name| shell_suite(name, &passed("A", name), script);
    project.write("harness.toml", suite("a") + &suite("b") + "[gate]\nignore = ['*.md']");
    project.write("lib.c", "1").write("notes.md", "1").list(serde_json::json!({}));
    project
}

fn add_submodule(project: &Project) {
    let inner = Project::new();
    commit(inner.write("part.bin", [0, 1]));
    let url = inner.path("").display().to_string();
    project.git(&["-c", "protocol.file.allow=always", "submodule", "--quiet", "add", &url, "sub"]);
    commit(project);
}

fn shard(project: &Project, index: u8) -> Output {
    let out = format!("parts/{index}");
    let _ = std::fs::remove_dir_all(project.path(&out));
    project.harness(&["run", "--shard", &format!("{index}/2"), "--out", &out])
}

/// As in a container whose user does not own the checkout.
fn with_refusing_git(project: &Project, arguments: &[&str]) -> Output {
    let mut command = project.command(arguments);
    command.env("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1").env("GIT_CONFIG_NOSYSTEM", "1");
    command.env("GIT_CONFIG_GLOBAL", "/dev/null");
    Output::of(command)
}

#[test]
fn shards_resumes_and_stages_hold_only_for_the_files_that_they_tested() {
    let project = two_suites("");
    project.write("hidden.c", "1").write("sparse.c", "1").write("linked.md", "1");
    std::os::unix::fs::symlink("linked.md", project.path("input")).unwrap();
    commit(&project);
    add_submodule(&project);
    project.git(&["update-index", "--assume-unchanged", "hidden.c"]);
    project.git(&["update-index", "--skip-worktree", "sparse.c"]);
    for file in
        ["lib.c", "sub/part.bin", "test_new.py", "sub/new.h", "hidden.c", "sparse.c", "linked.md"]
    {
        let _ = std::fs::remove_dir_all(project.path("out"));
        shard(project.write(file, [0, 2]), 1).is(0, "");
        project.harness(&["run", "--stage", "smoke", "--out", "out"]).is(0, "");
        shard(project.write(file, [0, 3]), 2).is(0, "");
        for parts in [["parts/1", "parts/2"], ["parts/1/junit.xml", "parts/2/junit.xml"]] {
            project.harness(&[&["merge"], &parts[..]].concat()).is(2, "other uncommitted edits");
            project.harness(&[&["replay"], &parts[..]].concat()).is(3, "do not match it");
        }
        project.harness(&["run", "--resume", "parts/1"]).is(2, "have been edited since");
        project.harness(&["gate", "out"]).is(3, "tested files that differ");
        shard(project.write(file, [0, 2]), 2).is(0, "");
        project.harness(&["merge", "parts"]).is(0, "2 passed -> PASSED");
        project.harness(&["gate", "out"]).is(0, "2 passed -> PASSED");
    }
}

#[test]
fn what_runs_leave_behind_and_what_changes_no_result_is_no_edit() {
    let project = two_suites("echo $$ > result-$$.txt; mkdir -p build; echo $$ > build/made.c");
    let step =
        "[[setup]]\nname = 'patch'\nrun = [['sh', '-c', 'echo 2 > lib.c; echo 1 > version.py']]\n";
    let config = project.read("harness.toml").replace("kind =", "setup = ['patch']\nkind =");
    commit(project.write("harness.toml", format!("{step}{config}")));
    shard(&project, 1).is(0, "");
    project.write("notes.md", "2").list(serde_json::json!({"gone": "c"}));
    project.write("env/pyvenv.cfg", "").write("env/lib/module.py", "");
    shard(&project, 2).is(0, "");
    project.harness(&["run", "--resume", "parts/1"]).is(0, "1 passed");
    project.harness(&["merge", "parts"]).is(0, "2 passed -> PASSED");
}

#[test]
fn a_fact_cannot_make_two_commits_one() {
    let project = two_suites("");
    for index in ["1", "2"] {
        commit(project.write("lib.c", index));
        let (shard, out) = (format!("{index}/2"), format!("parts/{index}"));
        project.harness(&["run", "--shard", &shard, "--out", &out, "--fact", "commit=x"]).is(0, "");
    }
    project.harness(&["merge", "parts"]).is(2, "do not match");
}

#[test]
fn a_run_during_which_files_change_is_no_shard_stage_or_part_of_a_resume() {
    let project = two_suites("test -e calm || echo 2 > lib.c");
    commit(&project);
    let restored = || project.write("lib.c", "1");
    project.run(&[]).is(0, "tracked files changed during this run: lib.c");
    shard(restored(), 1).is(3, "so its parts tested different content: lib.c");
    restored()
        .harness(&["run", "--stage", "smoke", "--out", "stage"])
        .is(0, "`gate` will not take it");
    restored().write("calm", "").harness(&["gate", "stage"]).is(3, "tested files that differ");
    shard(&project, 2).is(0, "");
    project.harness(&["merge", "parts/1/junit.xml", "parts/2"]).is(3, "lib.c");
    project.harness(&["run", "--resume", "out"]).is(3, "lib.c");

    let project = two_suites("echo 2 > lib.c; touch edited; test -e go || exec sleep 600");
    commit(&project);
    let mut run = project.spawn(&["run", "--out", "out"]);
    wait_until(|| project.path("edited").exists());
    let pid = rustix::process::Pid::from_child(&run);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    run.wait().unwrap();
    project.harness(&["replay", "out"]).is(3, "tracked files changed during this run: lib.c");
}

#[test]
fn a_shard_during_which_its_source_folder_changes_is_no_proof() {
    let project = Project::new();
    let suite = shell_suite("s", &passed("a", "t"), "echo 2 > lib.c");
    project.write("harness.toml", suite + "source = {git = 'unused', ref = 'main'}");
    let run = || project.harness(&["run", "--shard", "1/1", "--source", "copy"]);
    project.write("copy/lib.c", "1");
    run().is(3, "tested different content: copy/");
    run().is(0, "1 passed");
}

/// Its suite passes if the artifact, a copy of `lib.sh`, does.
fn with_artifact(step: &str) -> String {
    let suite = shell_suite("s", &passed("a", "t"), ". {lib}");
    format!(
        "[[setup]]\nname = 'lib'\nrun = [['cp', 'lib.sh', 'lib.out']]\nartifact = 'lib.out'\n{step}\n{suite}setup = ['lib']\n"
    )
}

#[test]
fn a_pack_serves_only_the_content_that_it_was_built_from() {
    let project = Project::new();
    project
        .write("harness.toml", with_artifact(""))
        .write(".gitignore", "*.out\npacked\n.harness\nout*");
    commit(project.write("lib.sh", "true"));
    project.harness(&["pack", "packed"]).is(0, "Packed");
    let stage =
        |out| project.harness(&["run", "--stage", "smoke", "--prebuilt", "packed", "--out", out]);
    commit(project.list(serde_json::json!({})));
    stage("out").is(0, "1 passed");
    project.harness(&["gate", "out"]).is(0, "PASSED");

    project
        .write("lib.sh", "false")
        .harness(&["run", "--prebuilt", "packed"])
        .is(2, "from other content");
    commit(&project);
    stage("out-broken").is(2, "was built from other content");
    with_refusing_git(&project, &["run", "--prebuilt", "packed"]).is(2, "dubious ownership");

    // As earlier harnesses wrote a pack, and a stage's run on one.
    project.git(&["reset", "--quiet", "--hard", "HEAD~"]);
    project.write("packed/pack.json", r#"{"version": 1, "test_binaries": {}}"#);
    project.run(&["--prebuilt", "packed"]).is(0, "does not say what it was built from");
    stage("out-old").is(2, "cannot prove a stage");
    project.harness(&["pack", "packed"]).is(0, "Packed");
    stage("out-new").is(0, "");
    let record = project.read("out-new/record.jsonl").replacen("\"pack\":", "\"other\":", 1);
    project
        .write("out-new/record.jsonl", record)
        .harness(&["gate", "out-new"])
        .is(3, "tested files that differ");
}

#[test]
fn the_same_files_are_the_same_content_before_and_after_a_commit() {
    let project = Project::new();
    project.write("harness.toml", with_artifact("")).write(".gitignore", "*.out\npacked\n.harness");
    commit(project.write("lib.sh", "false").write("gone", "1").write("tool", "1"));
    add_submodule(&project);

    project.write("lib.sh", "true").write("lib/new.c", "1").write("lib.c", "1");
    std::fs::remove_file(project.path("gone")).unwrap();
    std::fs::set_permissions(project.path("tool"), PermissionsExt::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("lib.c", project.path("link.c")).unwrap();
    project.git(&["-C", "sub", "commit", "--quiet", "--allow-empty", "--message", "Another"]);
    project.harness(&["pack", "packed"]).is(0, "Packed");
    commit(&project);
    project.harness(&["run", "--prebuilt", "packed"]).is(0, "1 passed");

    std::fs::remove_file(project.path("sub/part.bin")).unwrap();
    project.harness(&["run", "--prebuilt", "packed"]).is(2, "from other content");
}

#[test]
fn a_pack_serves_only_the_source_that_it_was_built_from() {
    let (upstream, project) = (Project::new(), Project::new());
    commit(upstream.write("lib.sh", "true"));
    let source =
        format!("source = {{git = 'file://{}', ref = 'HEAD'}}", upstream.path("").display());
    project.write(
        "harness.toml",
        with_artifact("").replace("'lib.sh'", "'{source}/lib.sh'") + &source,
    );
    project.harness(&["pack", "packed"]).is(0, "Packed");
    project.run(&["--prebuilt", "packed"]).is(0, "\"passed\":1");
    commit(upstream.write("lib.sh", "false"));
    assert_eq!(project.run(&["--prebuilt", "packed"]).code, 3);
}

#[test]
fn a_git_that_fails_is_not_taken_for_no_checkout() {
    let project = two_suites("");
    commit(&project);
    let uses: [&[&str]; 4] = [
        &["run", "--shard", "1/2"],
        &["run", "--stage", "smoke"],
        &["run", "--resume", "out"],
        &["gate", "out"],
    ];
    with_refusing_git(&project, &["run", "--out", "out"]).is(0, "the run's commit is unknown");
    for arguments in uses {
        with_refusing_git(&project, arguments).is(2, "dubious ownership");
    }
    with_refusing_git(&project, &["pack", "packed"]).is(3, "dubious ownership");
    with_refusing_git(&project, &["doctor"]).is(0, "dubious ownership");
    let mut without_git = project.command(uses[0]);
    without_git.env("PATH", "/nowhere");
    Output::of(without_git).is(2, "could not run git");
    for (file, text) in
        [(".git/index", "damaged"), (".git/HEAD", &"1".repeat(40)), (".git/HEAD", "")]
    {
        project.write(file, text).harness(uses[0]).is(2, "--shard must know the commit");
    }
}

#[test]
fn shards_and_resumes_need_no_checkout_commit_or_git() {
    let project = two_suites("");
    project.write("harness.toml", project.read("harness.toml").replace("'sh'", "'/bin/sh'"));
    let mut without_git = project.command(&["run", "--shard", "1/2", "--out", "parts/1"]);
    without_git.env("PATH", "/nowhere");
    assert!(!Output::of(without_git).is(0, "1 passed").stdout.contains("git"));
    project.git(&["init", "--quiet"]);
    shard(&project, 2).is(0, "1 passed");
    project.harness(&["run", "--resume", "parts/1"]).is(0, "1 passed");
    project.harness(&["merge", "parts"]).is(0, "2 passed");
}

#[test]
fn a_run_keeps_its_own_build_until_its_tests_have_ended() {
    for cache_on in ["cache_on = []", ""] {
        let project = Project::new();
        let script = "touch started; until test -e go; do sleep 0.05; done; . {build}/lib.sh";
        for (name, result) in [("broken", "false"), ("sound", "true")] {
            let step = format!(
                "name = 'build'\nrun = [['cp', '{name}.sh', '{{build}}/lib.sh']]\n{cache_on}"
            );
            let suite = shell_suite("s", &passed("a", "t"), script);
            project.write(format!("{name}.sh"), result);
            project.write(
                format!("{name}.toml"),
                format!("[[setup]]\n{step}\n{suite}setup = ['build']"),
            );
        }
        let mut broken = project.spawn(&["run", "--config", "broken.toml"]);
        wait_until(|| project.path("started").exists());
        let mut sound = project.command(&["run", "--config", "sound.toml"]);
        sound.stdout(Stdio::null()).stderr(std::fs::File::create(project.path("said")).unwrap());
        let mut sound = sound.spawn().unwrap();
        wait_until(|| {
            ["waiting for another run", "s: running"]
                .iter()
                .any(|text| project.read("said").contains(text))
        });
        project.write("go", "");
        assert_eq!(
            [broken.wait(), sound.wait()].map(|status| status.unwrap().code()),
            [Some(3), Some(0)]
        );
    }
}

#[test]
fn shards_of_one_run_share_a_build_and_do_not_wait_for_each_other() {
    let project =
        two_suites("touch here-$$; until test $(ls here-* | wc -l) = 2; do sleep 0.05; done");
    let config =
        project.read("harness.toml").replace("kind =", "timeout = '1m'\nsetup = ['build']\nkind =");
    project.write(
        "harness.toml",
        format!("[[setup]]\nname = 'build'\nrun = [['touch', '{{build}}/a']]\n{config}"),
    );
    let start = |index: &str| {
        let mut command = project.command(&["run", "--shard", &format!("{index}/2")]);
        command.env("SLURM_ARRAY_TASK_ID", index);
        std::thread::spawn(|| Output::of(command))
    };
    for shard in ["1", "2"].map(start) {
        shard.join().unwrap().is(0, "1 passed");
    }
}

#[test]
fn checkouts_with_one_cache_share_only_results_that_refer_to_neither() {
    let steps = [
        ("run = [['sh', '-c', 'echo . $PWD/lib.sh > {lib}/use']]\ncache_on = ['pins']", 3),
        ("run = [['sh', '-c', 'ln -s $PWD/lib.sh {lib}/use']]\ncache_on = ['pins']", 3),
        ("run = [['sh', '-c', 'test -e {lib}/use || cp lib.sh {lib}/use']]", 3),
        ("run = [['cp', 'lib.sh', '{lib}/use']]\ncheck = ['test', '-e', '{lib}/use']", 3),
        ("run = [['cp', 'pins', '{lib}/use']]\ncache_on = ['pins']", 0),
    ];
    for (step, code) in steps {
        let (project, suite) = (Project::new(), shell_suite("s", &passed("a", "t"), ". {lib}/use"));
        for (checkout, result) in [("one", "true"), ("two", "false")] {
            let config = format!(
                "cache = '../cache'\n[[setup]]\nname = 'lib'\n{step}\n{suite}setup = ['lib']"
            );
            project.write(format!("{checkout}/harness.toml"), config);
            project
                .write(format!("{checkout}/lib.sh"), result)
                .write(format!("{checkout}/pins"), "true");
        }
        project.harness(&["run", "--config", "one/harness.toml"]).is(0, "1 passed");
        let how = if code == 0 { "set-up lib: cached" } else { "set-up lib: running" };
        project.harness(&["run", "--config", "two/harness.toml"]).is(code, how);
    }
}

#[test]
fn a_cached_step_runs_again_when_its_artifact_or_what_it_uses_was_replaced() {
    let project = Project::new();
    project.write("harness.toml", with_artifact("cache_on = ['lib.sh']")).write("lib.sh", "false");
    project.harness(&["run"]).is(3, "set-up lib: running");
    project.harness(&["run"]).is(3, "set-up lib: cached");
    project.write("lib.out", "true").harness(&["run"]).is(3, "set-up lib: running");

    let linked = "[[setup]]\nname = 'app'\nrun = [['cp', '{lib}', '{app}/lib.sh']]\ncache_on = []";
    let config = with_artifact(linked)
        .replace(". {lib}", ". {app}/lib.sh")
        .replace("['lib']", "['lib', 'app']");
    project.write("harness.toml", config).write("lib.sh", "true").harness(&["run"]).is(0, "");
    project.harness(&["run"]).is(0, "set-up app: cached");
    project.write("lib.sh", "false").harness(&["run"]).is(3, "set-up app: running");
}

#[test]
fn a_stopped_resume_does_not_lose_the_tests_that_lack_a_result() {
    let project = Project::new();
    let cases = passed("a", "first") + &failed("a", "last", "wrong sum");
    project.write(
        "harness.toml",
        shell_suite("s", &cases, "test ! -e stop || rm $HARNESS_REPORT; exit 1"),
    );
    project.harness(&["run", "--out", "out"]).is(1, "wrong sum");
    let record = project.read("out/record.jsonl");
    project.write("out/record.jsonl", &record[..record.rfind("{\"event\":\"result\"").unwrap()]);
    project.write("stop", "").harness(&["run", "--resume", "out"]).is(3, "1 not run");
    std::fs::remove_file(project.path("stop")).unwrap();
    project.harness(&["run", "--resume", "out"]).is(1, "wrong sum");
}

#[test]
fn a_rerun_needs_the_failed_test_in_a_commands_new_report() {
    let project = Project::new();
    let with = |cases: &str, script| project.write("harness.toml", shell_suite("s", cases, script));
    with(&(passed("a", "t") + &failed("a", "u", "no")), "exit 1").run(&[]).is(1, "");
    project.write("raw.xml", crate::support::report(&failed("a", "u", "no")));
    with(&passed("a", "t"), "");
    for earlier in [&["raw.xml"][..], &["out"], &[]] {
        let rerun = [&["run", "--rerun-failed"], earlier].concat();
        project.harness(&rerun).is(3, "a::u is to be rerun, and is not in the report");
    }
    with(&(passed("a", "t") + &passed("a", "u")), "")
        .harness(&["run", "--rerun-failed"])
        .is(0, "2 passed");
}
