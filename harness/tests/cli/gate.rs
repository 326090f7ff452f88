//! `gate`, on runs of stages in a real repository.

use serde_json::{Value, json};

use crate::mocks::{on_gpus, with_gpus};
use crate::support::{Output, Project, entry, failed, passed, shell_suite};

fn start_repository(project: &Project) -> String {
    project.git(&["init", "--quiet"]);
    project.write(
        ".gitignore",
        "runs\nTesting\nout\n*.sqlite*\n.harness\nplan.json\nevent.json\npull.json\n",
    );
    project.commit()
}

/// The suites `a`, which passes, and `b`, of which `test_b` fails.
fn repository_with(project: Project, stages: &str) -> Project {
    let b = failed("B", "test_b", "wrong sum") + &passed("B", "test_fine");
    let suites = shell_suite("a", &passed("A", "test_a"), "") + &shell_suite("b", &b, "exit 1");
    project.write("harness.toml", suites + stages).list(json!({"test_b": "c"})).write("src.c", "1");
    start_repository(&project);
    project
}

fn two_stages() -> Project {
    let stages = "[[stage]]\nname = 'one'\nsuites = ['a']\n[[stage]]\nname = 'two'\nsuites = ['b']";
    repository_with(Project::new(), stages)
}

fn run_stage(project: &Project, stage: &str) {
    project.harness(&["run", "--stage", stage, "--out", &format!("runs/{stage}")]).is(0, "PASSED");
}

fn plan_comment(project: &Project, comment: &str) {
    project.harness(&["plan", "--comment", comment, "--out", "plan.json"]).is(0, "");
}

fn gate(project: &Project) -> Output {
    project.harness(&["gate", "--plan", "plan.json", "runs"])
}

/// Plans as a workflow does, for a push to the pull request or for a comment on it.
fn plan_event(project: &Project, base: &str, comment: Option<&str>) -> Value {
    let branch = |sha: &str| json!({"sha": sha, "repo": {"full_name": "team/lib"}});
    let head = branch(&project.git(&["rev-parse", "HEAD"]));
    let pull = json!({"number": 7, "head": head, "base": branch(base)});
    let (name, event) = match comment {
        None => ("pull_request_target", json!({"action": "synchronize", "pull_request": pull})),
        Some(body) => (
            "issue_comment",
            json!({"action": "created", "issue": {"number": 7, "pull_request": {}},
                "comment": {"body": body}, "sender": {"login": "ada"}}),
        ),
    };
    project.write("event.json", event.to_string()).write("pull.json", pull.to_string());
    let words =
        "plan --event event.json --pull-request pull.json --permission write --out plan.json";
    let words: Vec<_> = words.split(' ').chain(["--event-name", name]).collect();
    project.json(&words).is(0, "").value()
}

fn run_matrix(project: &Project, plan: &Value) {
    let _ = std::fs::remove_dir_all(project.path("runs"));
    for job in plan["matrix"]["include"].as_array().unwrap() {
        let [command, stage, shard, name] =
            ["command", "stage", "shard", "name"].map(|field| job[field].as_str().unwrap());
        let out = format!("runs/{name}");
        let ran = project.harness(&[command, "--stage", stage, "--shard", shard, "--out", &out]);
        assert!(ran.code < 2, "{ran:?}");
    }
}

#[test]
fn a_pull_request_lives_from_its_plan_to_a_refused_reuse() {
    let project = Project::new();
    let tests = [
        ("reduces", "true", "LABELS fast"),
        ("gathers", "true", "LABELS fast"),
        ("scatters", "true", "LABELS fast"),
        ("splits", "grep -q sound lib.c || { echo the split is wrong; exit 1; }", "LABELS fast"),
    ];
    let rest = shell_suite("lint", &passed("Lint", "style"), "")
        + "[[stage]]\nname = 'unit'\nsuites = ['c']\nshards = 2\n\
           [[stage]]\nname = 'style'\nsuites = ['lint']\n\
           [[stage]]\nname = 'long'\nscope = 'all'\nwhen = 'post-merge'\n\
           [gate]\nignore = ['*.md']";
    project.with_ctest(&tests, &rest).write("lib.c", "sound").list(json!({}));
    let base = start_repository(&project);

    // The change breaks a test.
    project.write("lib.c", "broken");
    let first = project.commit();
    let plan = plan_event(&project, &base, None);
    let jobs = plan["matrix"]["include"].as_array().unwrap();
    assert_eq!(
        jobs.iter().map(|job| &job["name"]).collect::<Vec<_>>(),
        ["unit+1", "unit+2", "style"]
    );
    run_matrix(&project, &plan);
    gate(&project).is(1, "the split is wrong").is(1, "4 passed, 1 unexpected failures -> FAILED");

    // An entry for another failure does not help, and replay says so before anything runs again.
    let vet = |message| {
        project.list(json!({"splits": entry(json!({"message": message}))}));
        project.harness(&["replay", "runs", "--against", "HEAD"])
    };
    vet("out of memory").is(1, "the entry requires a message");
    vet("split is wrong").is(0, "splits: unexpected -> known");
    project.write("README.md", "Splits are broken.");
    project.commit();

    // The old plan is not this commit's, but the old run is of this content.
    gate(&project).is(3, "the plan is for commit");
    assert_eq!(plan_event(&project, &base, Some("/bot reuse-pipeline"))["action"], "reuse");
    gate(&project)
        .is(0, &format!("earlier, of {}", &first[..12]))
        .is(0, "Entries that this change itself adds to the list (1)")
        .is(0, "splits (c): new, and excuses 1 failure here")
        .is(0, "4 passed, 1 known failures -> PASSED");

    project.write("lib.c", "broken otherwise");
    project.commit();
    plan_event(&project, &base, Some("/bot reuse-pipeline"));
    gate(&project)
        .is(3, "tested files that differ")
        .is(3, "outdated: the files differ")
        .is(3, "-> INCOMPLETE");

    run_matrix(&project, &plan_event(&project, &base, Some("/bot run")));
    gate(&project).is(0, "of this commit");
    std::fs::remove_dir_all(project.path("runs/unit+2")).unwrap();
    gate(&project).is(3, "stage unit: shard 2 of 2 is missing");
}

#[test]
fn a_missing_stage_is_not_green() {
    let project = two_stages();
    project.harness(&["gate"]).is(3, "stage one: it has no run");
    std::fs::create_dir(project.path("runs")).unwrap();
    project.harness(&["gate", "runs"]).is(3, "stage two: it has no run");
    run_stage(&project, "one");
    // The same suite, but nothing says that it ran whole.
    project.harness(&["run", "--suite", "b", "--out", "runs/loose"]).is(0, "");
    let gated = project.json(&["gate", "runs"]);
    assert_eq!(gated.is(3, "").value()["gaps"], json!(["stage two: it has no run"]));
    assert_eq!(gated.value()["gap_details"][0]["kind"], "missing_stage");
    run_stage(&project, "two");
    let gated = project.json(&["gate", "runs"]).is(0, "").value();
    assert_eq!(gated["gate"]["stages"][1]["counts"]["known"], 1);
    assert_eq!(gated["gate"]["added_entries"], Value::Null);
}

#[test]
fn a_stage_s_verdict_follows_the_gate_s_policy() {
    let project = two_stages();
    ["one", "two"].into_iter().for_each(|stage| run_stage(&project, stage));
    let verdicts = |options: &[&str], code| {
        let gated = project.json(&[&["gate", "runs"], options].concat()).is(code, "").value();
        [0, 1].map(|stage| gated["gate"]["stages"][stage]["verdict"].clone())
    };
    project.list(json!({"test_a": "c", "test_b": entry(json!({"expires": "2999-01-01"}))}));
    assert_eq!(verdicts(&[], 0), ["passed", "passed"]);
    assert_eq!(verdicts(&["--deny", "now-passing"], 1), ["failed", "passed"]);
    assert_eq!(verdicts(&["--deny", "stale,orphan"], 0), ["passed", "passed"]);
    assert_eq!(verdicts(&["--as-of", "2999-01-02"], 1), ["passed", "failed"]);
}

#[test]
fn one_stage_s_shards_do_not_stand_in_for_another_s() {
    let stages = "[[stage]]\nname = 'one'\nshards = 2\n[[stage]]\nname = 'two'\nshards = 2";
    let project = repository_with(Project::new(), stages);
    let run = |stage: &str, shard: &str| {
        let out = format!("runs/{stage}-{}", &shard[..1]);
        project.harness(&["run", "--stage", stage, "--shard", shard, "--out", &out]).is(0, "");
    };
    run("one", "1/2");
    run("two", "2/2");
    project.harness(&["gate", "runs"]).is(3, "stage one: shard 2").is(3, "stage two: shard 1");
    run("one", "2/2");
    run("two", "1/2");
    project.harness(&["merge", "runs/two-1", "runs/two-2", "--out", "out"]).is(0, "");
    project.harness(&["gate", "runs/one-1", "runs/one-2", "out"]).is(0, "PASSED");
}

#[test]
fn chosen_stages_do_not_satisfy_the_check() {
    let project = two_stages();
    ["one", "two"].into_iter().for_each(|stage| run_stage(&project, stage));
    for flags in ["--stage-list one,two", "--skip-test", "--disable-multi-gpu-test"] {
        plan_comment(&project, &format!("/bot run {flags}"));
        gate(&project).is(3, "does not satisfy the check");
    }
    project.list(json!({}));
    gate(&project).is(1, "test_b");
    for comment in ["/bot kill", "/bot --help", "looks good"] {
        plan_comment(project.list(json!({"test_b": "c"})), comment);
        gate(&project).is(3, "INCOMPLETE");
    }
}

#[test]
fn a_stage_cannot_be_narrowed() {
    let project = two_stages();
    let flags = "--suite --scope --test --filter --variant --rerun-failed --library --baseline";
    for flag in flags.split(' ') {
        project.harness(&["run", "--stage", "two", flag, "a"]).is(2, "cannot be used with");
    }
    project.harness(&["run", "--stage", "tow"]).is(2, "two");
    std::fs::remove_dir_all(project.path(".git")).unwrap();
    project.harness(&["run", "--stage", "two"]).is(2, "git finds no commit");
}

#[test]
fn a_skip_shows_its_reason_and_holds_for_one_commit() {
    let project = two_stages();
    let base = project.git(&["rev-parse", "HEAD"]);
    project.list(json!({"test_b": entry(json!({"flaky": true})), "test_a": "c"}));
    project.write("harness.toml", project.read("harness.toml") + "\nshards = 2");
    project.commit();
    plan_event(&project, &base, Some("/bot skip --comment It's only `docs` <b>@all</b>"));
    gate(&project)
        .is(0, "ada: It's only `docs` <b>@all</b>")
        .is(0, "test_b (c): altered")
        .is(0, "test_a (c): new")
        .is(0, "This change edits the config")
        .is(0, "skipped on request, no tests -> PASSED");
    let markdown = project.harness(&["gate", "--plan", "plan.json", "--format", "markdown"]);
    markdown.is(0, "`` ada: It's only `docs` <b>@all</b> ``");
    let plan = project.read("plan.json");
    project.write("plan.json", plan.replace("It's only `docs` <b>@all</b>", " "));
    gate(&project).is(3, "a skip needs a reason");
    project.write("plan.json", plan).commit();
    gate(&project).is(3, "the plan is for commit");
}

#[test]
fn every_edit_that_can_change_a_result_bars_a_reuse() {
    let stages = "[[stage]]\nname = 'one'\n[gate]\nignore = ['docs/*', '*.toml']";
    let project = repository_with(Project::new(), stages);
    let tested = project.git(&["rev-parse", "HEAD"]);
    run_stage(&project, "one");
    let config = project.read("harness.toml") + "\n# edited";
    let edits: [(&dyn Fn(), i32); 7] = [
        (&|| _ = project.write("docs/a/b.txt", "prose"), 0),
        (&|| _ = project.list(json!({"test_b": "c", "gone": "c"})), 0),
        (&|| _ = project.write("src.c", "2"), 3),
        (&|| _ = project.write("harness.toml", &config), 3),
        (&|| _ = project.write("data/known_failures.json", "a test's input"), 3),
        (&|| _ = project.git(&["mv", "src.c", "src.toml"]), 3),
        (
            &|| {
                _ = std::process::Command::new("chmod")
                    .arg("+x")
                    .arg(project.path("src.c"))
                    .status()
            },
            3,
        ),
    ];
    for (edit, code) in edits {
        edit();
        project.git(&["add", "--all"]);
        project.harness(&["gate", "runs"]).is(code, "");
        project.commit();
        project.harness(&["gate", "runs"]).is(code, "");
        project.git(&["reset", "--quiet", "--hard", &tested]);
    }
}

#[test]
fn a_change_cannot_bring_its_own_earlier_list() {
    let project = two_stages();
    let base = project.git(&["rev-parse", "HEAD"]);
    project.list(json!({"test_b": "c", "test_a": "c"}));
    let list = project.read("known_failures.json");
    project.write(&base, &list).commit();
    plan_event(&project, &base, Some("/bot skip --comment docs"));
    gate(&project).is(2, "is both a git revision and a file");
    std::fs::remove_file(project.path(&base)).unwrap();
    project.write(format!("{base}/known_failures.json"), &list);
    gate(&project).is(0, "test_a (c): new");
}

#[test]
fn edits_in_a_submodule_count_whatever_its_settings_say() {
    let (project, inner) = (repository_with(Project::new(), ""), Project::new());
    start_repository(inner.write("part.c", "1"));
    let url = inner.path("").display().to_string();
    project.git(&["-c", "protocol.file.allow=always", "submodule", "--quiet", "add", &url, "sub"]);
    project.git(&["config", "--file", ".gitmodules", "submodule.sub.ignore", "all"]);
    project.commit();
    run_stage(project.write("sub/part.c", "2"), "smoke");
    project.write("sub/part.o", "built");
    for (content, code) in [("1", 3), ("3", 3), ("2", 0)] {
        project.write("sub/part.c", content).harness(&["gate", "runs"]).is(code, "");
    }
}

#[test]
fn uncommitted_edits_and_edits_during_a_stage_are_told() {
    let project = repository_with(Project::new(), "");
    run_stage(project.write("src.c", "2"), "smoke");
    project
        .harness(&["gate", "runs"])
        .is(0, "This verdict is for uncommitted edits, not for the commit (1)");
    let quiet = project.json(&["gate", "runs"]).value();
    assert_eq!(
        (&quiet["gate"]["uncommitted"], &quiet["warnings"]),
        (&json!(["src.c"]), &json!([]))
    );
    project.write("harness.toml", shell_suite("a", &passed("A", "a"), "echo 3 > src.c"));
    project.harness(&["run", "--stage", "smoke"]).is(0, "tracked files changed during this stage");
}

#[test]
fn a_suite_that_no_stage_runs_is_named() {
    let by_hand = shell_suite("manual", &passed("M", "m"), "") + "scopes = ['by-hand']\n";
    let project =
        repository_with(Project::new(), &(by_hand + "[[stage]]\nname = 'one'\nsuites = ['a']"));
    run_stage(&project, "one");
    for command in [&["plan"][..], &["gate", "runs"]] {
        project.harness(command).is(0, "Suites that no stage runs (1):\n  - b\n");
    }
    assert_eq!(two_stages().json(&["plan"]).value()["suites_in_no_stage"], json!([]));
}

#[test]
fn an_entry_that_has_expired_since_the_run_excuses_nothing() {
    let project = two_stages();
    ["one", "two"].into_iter().for_each(|stage| run_stage(&project, stage));
    let record = project.read("runs/two/record.jsonl");
    let year = &record[record.find("\"time\":\"").unwrap()..][..12];
    project.write("runs/two/record.jsonl", record.replace(year, "\"time\":\"2020"));
    project.list(json!({"test_b": entry(json!({"expires": "2021-06-01"}))}));
    project.harness(&["replay", "runs"]).is(0, "PASSED");
    project.harness(&["gate", "runs"]).is(1, "it expired");
}

#[test]
fn a_stage_must_run_on_its_hardware() {
    let stages = "[[stage]]\nname = 'gpu'\ngpu = 'A10'\nmulti_gpu = true";
    let project = repository_with(with_gpus(), stages);
    let gate_after = |gpu: &str, visible| {
        let _ = std::fs::remove_dir_all(project.path("out"));
        let fact = format!("gpu={gpu}");
        let run = ["run", "--stage", "gpu", "--out", "out", "--fact", &fact];
        on_gpus(&project, Some(visible), &run).is(0, "");
        project.harness(&["gate", "out"])
    };
    gate_after("NVIDIA A10", "0,1").is(0, "PASSED");
    gate_after("NVIDIA A100", "0,1").is(3, "it is for A10, and ran on NVIDIA A100");
    gate_after("NVIDIA A10", "0").is(3, "it is for several GPUs, and ran on 1");
}

#[test]
fn a_plan_that_is_none_is_refused() {
    let project = two_stages();
    project.write("plan.json", "{}");
    gate(&project).is(2, "plan.json: not a plan");
    project.write("plan.json", r#"{"version": 2}"#);
    gate(&project).is(2, "needs a newer harness");
    plan_event(&project, &"a".repeat(40), None);
    gate(&project).is(2, "fetch it, or give --against");
}

#[test]
fn a_plan_for_a_merge_does_not_pass_on_the_head() {
    let project = repository_with(Project::new(), "");
    let base = project.git(&["rev-parse", "HEAD"]);
    let head = project.commit();
    let merge = project.git(&["commit-tree", "-p", &base, "-p", &head, "-m", "M", "HEAD^{tree}"]);
    let words = ["plan", "--base", &base, "--merge", &merge, "--out", "plan.json"];
    project.harness(&words).is(0, &format!("as merged with {}", &base[..12]));
    run_stage(&project, "smoke");
    gate(&project).is(3, &format!("the plan is for commit {}", &merge[..12]));
    project.git(&["checkout", "--quiet", &merge]);
    gate(&project).is(0, "PASSED");
}

#[test]
fn only_an_entry_that_may_excuse_more_widens_the_list() {
    let project = two_stages();
    let old = json!({"message": "sum", "when": {"os": "linux"}, "expires": "2999-01-02"});
    let base = project.list(json!({"test_b": entry(old.clone())})).commit();
    plan_event(&project, &base, Some("/bot skip --comment docs"));
    for (field, value, widens) in [
        ("issue", json!("https://example.com/1"), false),
        ("kind", json!("failure"), false),
        ("suite", json!("b"), false),
        ("expires", json!("2999-01-01"), false),
        ("when", json!({"os": "linux", "gpu": "A10"}), false),
        ("expires", json!("2999-01-03"), true),
        ("when", json!({}), true),
        ("message", json!("sum|product"), true),
        ("message", Value::Null, true),
        ("flaky", json!(true), true),
        ("blocks", json!(1), true),
    ] {
        let mut new = old.clone();
        new[field] = value;
        project.list(json!({"test_b": entry(new.clone())}));
        let gated = project.json(&["gate", "--plan", "plan.json"]).is(0, "").value();
        assert_eq!(gated["gate"]["added_entries"][0]["widens"], widens, "{new}");
    }
}

#[test]
fn a_stage_that_runs_fewer_tests_than_on_the_target_is_named() {
    let project = Project::new();
    let with_tests = |names: &[&str]| {
        let cases: String = names.iter().map(|name| passed("A", name)).collect();
        project.write("harness.toml", shell_suite("a", &cases, "")).list(json!({}))
    };
    let base = start_repository(with_tests(&["kept", "dropped"]));
    project.harness(&["run", "--stage", "smoke", "--out", "out"]).is(0, "");
    let words = ["gate", "--plan", "plan.json", "runs", "--base-runs", "out"];
    let compared = |names: &[&str], base: &str| {
        with_tests(names).commit();
        run_matrix(&project, &plan_event(&project, base, None));
        project.json(&words).is(0, "").value()["gate"]["fewer_tests"].clone()
    };
    assert_eq!(compared(&["kept", "renamed"], &base), json!([]));
    assert_eq!(compared(&["kept"], &base)[0]["dropped"], json!(["a: A::dropped"]));
    project.harness(&words).is(0, "smoke: 1 now, 2 on the target").is(0, "a: A::dropped");
    let uncompared = |words| project.json(words).value()["gate"]["uncompared_stages"].clone();
    assert_eq!((uncompared(&words), uncompared(&words[..4])), (json!([]), json!(["smoke"])));
    // The target itself has dropped the test since those runs.
    assert_eq!(compared(&["kept"], &project.git(&["rev-parse", "HEAD"])), json!([]));
    project.harness(&words).is(0, "no run on the target to compare their tests with");
}

#[test]
fn a_change_that_skips_a_listed_test_widens_its_entry() {
    let project = Project::new();
    let suite =
        "[[suite]]\nname = 'p'\nkind = 'programs'\nprograms = { fine = 'true', wedge = 'false' }";
    project.write("harness.toml", suite).list(json!({"wedge": "c"}));
    let base = start_repository(&project);
    project.list(json!({"wedge": entry(json!({"skip": true}))}));
    project.commit();
    run_stage(&project, "smoke");
    let gate = ["gate", "runs", "--against", &base];
    project.harness(&gate).is(0, "wedge (c): altered, and keeps 1 test from starting here");
    assert_eq!(project.json(&gate).value()["gate"]["added_entries"][0]["widens"], true);
}

#[test]
fn the_gate_and_its_stages_know_the_failures_of_the_base() {
    let project = two_stages();
    let base = project.list(json!({})).commit();
    project.harness(&["run", "--stage", "two", "--no-history", "--out", "out"]).is(1, "FAILED");
    project.write("src.c", "2").commit();
    plan_event(&project, &base, None);
    run_stage(&project, "one");
    project.harness(&["run", "--stage", "two", "--out", "runs/two"]).is(1, "FAILED");
    let gate = |more: &[&str]| {
        project.json(&[&["gate", "runs", "--plan", "plan.json", "--base", &base], more].concat())
    };
    gate(&["--allow", "base"]).is(1, r#""origin":"unknown""#);
    gate(&["--base-runs", "out"]).is(1, r#""origin":"base""#);
    let verdict = gate(&["--base-runs", "out", "--allow", "base"]).is(0, "").value();
    assert_eq!(verdict["gate"]["stages"][1]["verdict"], "passed");
}
