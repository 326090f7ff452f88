//! One run in parts, and the parts as one run.

use serde_json::{Value, json};

use crate::support::{Output, Project, failed, passed, report, shell_suite};

fn run_shard(project: &Project, shard: &str, out: &str, options: &[&str]) -> Output {
    project.json(&[&["run", "--jobs", "4", "--shard", shard, "--out", out], options].concat())
}

/// All of a verdict but times, logs and order.
fn classification(output: &Output) -> Value {
    let verdict = output.value();
    let describe = |test: &Value| {
        ["suite", "variant", "classname", "name", "status", "kind", "key", "message"]
            .map(|field| &test[field])
            .map(Value::to_string)
            .join(" ")
    };
    let mut tests: Vec<_> = verdict["tests"].as_array().unwrap().iter().map(describe).collect();
    tests.sort();
    let rest = ["verdict", "complete", "counts", "stale", "renames", "gaps", "warnings"];
    json!([output.code, tests, rest.map(|field| &verdict[field])])
}

#[test]
fn four_shards_merged_are_classified_as_one_run() {
    let project = crate::ctest::properties_project();
    let module = "import os, pytest
@pytest.mark.parametrize('n', range(9))
def test_sum(n): assert n != int(os.environ['WRONG'])
def test_aborts(): os.abort()
@pytest.mark.skip
def test_skipped(): pass";
    let pytest = "[[suite]]\nname = 'py'\nkind = 'pytest'\nsetup = ['tools']\nminimum = 10\nmatrix = {wrong = ['3', '4']}\nenv = {WRONG = '{wrong}'}\n";
    let command = shell_suite("whole", &(passed("a", "t") + &failed("a", "u", "no")), "exit 1");
    project
        .write("test_it.py", module)
        .write("harness.toml", project.read("harness.toml") + pytest + &command);
    project.list(json!({"test_sum[3]": "c", "u": "c", "will_fail": "c", "gone": "c"}));
    let whole = project.run(&["--jobs", "4"]);
    assert_eq!(whole.value()["stale"], json!(["gone"]));
    for index in 1..=4 {
        let shard = run_shard(
            &project,
            &format!("{index}/4"),
            &format!("parts/{index}"),
            &["--timings", "out/junit.xml"],
        );
        assert!(
            shard.statuses().len() < whole.statuses().len() && shard.value()["gaps"] == json!([]),
            "{shard:?}"
        );
    }
    let merged = project.json(&["merge", "parts", "--out", "merged"]);
    assert_eq!(classification(&merged), classification(&whole));
    assert_eq!(project.json(&["replay", "merged"]).stdout, merged.stdout);
    for other in ["parts", "merged/junit.xml"] {
        assert_eq!(project.json(&["replay", other]).statuses(), whole.statuses());
    }
    let logs = merged.value()["tests"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|test| Some(test["log"].as_str()?.to_owned()))
        .collect::<Vec<_>>();
    assert!(!logs.is_empty() && logs.iter().all(|log| project.path("merged").join(log).exists()));
}

#[test]
fn a_missing_repeated_or_mismatched_shard_is_refused() {
    let project = Project::new();
    let tests = ["a", "b", "c"].map(|name| (name, "true", ""));
    project.with_ctest(&tests, "minimum = 3");
    for (shard, out) in [("1/2", "one"), ("2/2", "two"), ("2/2", "twice"), ("2/3", "of-three")] {
        run_shard(&project, shard, out, &["--fact", &format!("node={out}")])
            .is(0, "\"verdict\":\"passed\"");
    }
    let merge =
        |shards: &[&str]| project.harness(&[&["merge", "--out", "merged"], shards].concat());
    merge(&["one"]).is(3, "shard 2 of 2 is missing");
    merge(&["one", "two", "twice"]).is(2, "are both shard 2/2");
    merge(&["one", "of-three"]).is(2, "they are shards 1/2 and 2/3");
    project.run(&[]).is(0, "\"passed\":3");
    merge(&["one", "out"]).is(2, "is not a shard");
    project.write("times.xml", report("<testcase classname='c' name='c' time='9'/><testcase classname='a' name='a' time='1'/><testcase classname='b' name='b' time='1'/>"));
    for (out, options, why) in [
        ("gpu", ["--fact", "gpu=H200"], "c has gpu none in one, and H200 in the other"),
        ("timed", ["--timings", "times.xml"], "assigned to shards differently"),
        ("filtered", ["-k", "b"], "assigned to shards differently"),
        ("all", ["--scope", "all"], "assigned to shards differently"),
    ] {
        run_shard(&project, "2/2", out, &options);
        merge(&["one", out]).is(2, why);
        project.harness(&["replay", "one", out]).is(3, "the other shards do not match it");
    }
    run_shard(project.with_ctest(&tests[..2], "minimum = 3"), "2/2", "fewer", &[]);
    merge(&["one", "fewer"]).is(2, "c has other tests");
    assert!(!project.path("merged").exists());

    project.harness(&["replay", "one/junit.xml"]).is(3, "shard 2 of 2 is missing");
    project.harness(&["replay", "one", "--shard", "1/2"]).is(0, "2 passed -> PASSED");
    project.harness(&["diff", "out", "one"]).is(3, "shard 2 of 2 is missing");
    project.harness(&["update", "one", "--add"]).is(2, "shard 2 of 2 is missing");
    project.list(json!({"a": {"category": "c", "when": {"node": "one"}}}));
    merge(&["one", "two"]).is(2, "the shards differ in node, on which the entry for \"a\" depends");
    project.list(json!({}));
    merge(&["one", "two/junit.xml"]).is(0, "3 passed -> PASSED").is(0, "shards differ: node");
    project.harness(&["run", "--shard", "0/2"]).is(2, "with I from 1");

    run_shard(&project, "1/1", "only", &[])
        .is(3, "only 2 tests ran, but the suite's `minimum` is 3");
    run_shard(&project, "1/2", "fewer-too", &[]).is(0, "\"passed\":1");
    project
        .harness(&["merge", "fewer", "fewer-too"])
        .is(3, "only 2 tests ran, but the suite's `minimum` is 3");
    project
        .harness(&["replay", "fewer", "fewer-too"])
        .is(3, "only 2 tests ran in all shards, but the suite's `minimum` is 3");
    let cut = project.read("two/record.jsonl").lines().next().unwrap().to_owned();
    project
        .write("two/record.jsonl", cut)
        .harness(&["merge", "one", "two"])
        .is(3, "shard 2: the run was stopped");
}

#[test]
fn timings_balance_shards_whatever_the_order_of_the_listing() {
    let project = Project::new();
    let mut tests = ["a", "b", "c", "d", "e"].map(|name| (name, "true", ""));
    let timed = |(name, seconds)| json!({"suite": "c", "classname": name, "name": name, "seconds": seconds});
    project.write(
        "times.json",
        json!({"tests": ([("a", 10), ("b", 20), ("c", 70), ("d", 20)].map(timed))}).to_string(),
    );
    for _ in 0..2 {
        let listed = project.with_ctest(&tests, "").json(&[
            "list",
            "--shard",
            "1/2",
            "--timings",
            "times.json",
        ]);
        assert_eq!(listed.statuses(), ["c"]);
        assert_eq!(project.json(&["list", "--shard", "1/2"]).statuses(), ["a", "c", "e"]);
        tests.reverse();
    }
    project
        .write("times.json", "{\"tests\": []}")
        .harness(&["run", "--timings", "times.json"])
        .is(2, "holds no test's time");
}

#[test]
fn the_shards_of_a_run_are_one_run_to_the_history_and_to_update() {
    let project = Project::new();
    project
        .with_ctest(
            &[("a", "false", ""), ("b", "true", ""), ("c", "true", ""), ("d", "false", "")],
            "",
        )
        .list(json!({"b": "c"}));
    for index in ["1", "2"] {
        run_shard(&project, &format!("{index}/2"), &format!("parts/{index}"), &[])
            .is(1, "\"unexpected\":1");
    }
    project.harness(&["merge", "parts", "--out", "merged"]).is(1, "2 unexpected failures");
    project.harness(&["history", "import", "parts"]).is(0, "0 runs added");
    assert!(
        !project
            .harness(&["update", "parts/1", "parts/2"])
            .is(0, "b stays")
            .stdout
            .contains("Retire")
    );
    project.harness(&["run", "--rerun-failed"]).is(1, "2 unexpected failures");
}
