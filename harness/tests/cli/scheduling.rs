//! Slots, order, GPUs and timeouts.

use serde_json::{Value, json};

use crate::mocks::{on_gpus, with_gpus};
use crate::support::{Project, report};

/// Passes only if another test runs it at the same time.
const MEET: &str = "touch here.$$; while [ $(ls here.* | wc -l) -lt 2 ]; do sleep 0.02; done";

#[test]
fn tests_and_variants_run_side_by_side_within_their_slots() {
    let project = Project::new();
    project
        .with_ctest(&[("a", MEET, ""), ("b", MEET, "")], "timeout = '30s'")
        .run(&["--jobs", "2"])
        .is(0, "\"passed\":2");
    let project = Project::new();
    project
        .with_ctest(&[("a", MEET, "")], "timeout = '30s'\nmatrix = {n = ['1', '2']}")
        .run(&["--jobs", "2"])
        .is(0, "\"passed\":2");

    let alone = "mkdir busy && sleep 0.1 && rmdir busy";
    for (property, settings) in [
        ("", "jobs = 1"),
        ("", "cpus = 3"),
        ("PROCESSORS 99", ""),
        ("", "[[suite.override]]\nserial = true"),
        ("", "[[suite.override]]\ntests = ['?']\nlocks = ['port']"),
    ] {
        let tests = ["a", "b", "c"].map(|name| (name, alone, property));
        project.with_ctest(&tests, settings).run(&["--jobs", "4"]).is(0, "\"passed\":3");
    }
}

#[test]
fn the_longest_tests_start_first() {
    let project = Project::new();
    let tests =
        [("a", "echo a >> ran", ""), ("b", "echo b >> ran", ""), ("c", "echo c >> ran", "")];
    project.with_ctest(&tests, "[[suite.override]]\nlocks = ['order']");
    let timed =
        |name, seconds| format!("<testcase classname='{name}' name='{name}' time='{seconds}'/>");
    project.write("old.xml", report(&[timed("a", 2), timed("b", 5), timed("c", 9)].concat()));
    project.harness(&["history", "import", "old.xml", "--suite", "c"]).is(0, "1 run added");
    project.run(&["--jobs", "2"]).is(0, "\"passed\":3");
    assert_eq!(project.take_words("ran"), ["c", "b", "a"]);
}

#[test]
fn each_test_has_gpus_of_its_own_among_the_callers() {
    let project = with_gpus();
    let hold = "own=$(echo $CUDA_VISIBLE_DEVICES | tr , ' '); echo $CUDA_VISIBLE_DEVICES >> seen; mkdir $own && sleep 0.2 && rmdir $own";
    let tests = ["a", "b", "c", "d", "wide"].map(|name| (name, hold, ""));
    project.with_ctest(&tests, "gpus = 1\n[[suite.override]]\ntests = ['wide']\ngpus = 2");
    on_gpus(&project, Some("3,1"), &["run", "--jobs", "8", "--out", "out"]).is(0, "\"passed\":5");
    let mut seen = project.take_words("seen");
    seen.sort();
    seen.dedup();
    assert_eq!(seen, ["1", "3", "3,1"]);
    let record = project.read("out/record.jsonl");
    assert!(
        record.contains(r#""arch":"sm_90","cuda":"13.0","gpu":"NVIDIA Mock H100","gpus":"2""#),
        "{record}"
    );

    on_gpus(&project, Some("2"), &["run"])
        .is(3, "wide cannot run: it needs 2 GPUs, and the machine has 1")
        .is(3, "\"not_run\":1");
    project.write(
        "harness.toml",
        project.read("harness.toml").replace("gpus = 1", "gpus = 1\noptional = true"),
    );
    on_gpus(&project, Some("2"), &["run"]).is(0, "wide is left out: it needs 2 GPUs");
    on_gpus(&project, Some("2"), &["run", "--require", "gpu"]).is(3, "wide cannot run");

    let module = "import os, pytest, time\n@pytest.mark.parametrize('n', range(6))\ndef test_a(n):
    own = os.environ['CUDA_VISIBLE_DEVICES']
    assert own in ('0,1', '2,3')
    os.mkdir(own); time.sleep(0.2); os.rmdir(own)";
    on_gpus(project.with_pytest(module, "gpus = 2"), None, &["run", "--jobs", "8"])
        .is(0, "\"passed\":6");
}

#[test]
fn an_unhealthy_gpu_is_no_regression() {
    let project = with_gpus();
    let sicken = "echo $CUDA_VISIBLE_DEVICES >> sick";
    let crash = format!("{sicken}; kill -ABRT $$");
    let tests = [
        ("a_wrong_sum", "false", ""),
        ("b_crash", &*crash, ""),
        ("c", "echo $CUDA_VISIBLE_DEVICES >> seen", ""),
    ];
    let output = on_gpus(
        project.with_ctest(&tests, "gpus = 1"),
        None,
        &["run", "--jobs", "1", "--out", "out"],
    );
    output.is(3, "GPU 0 is unhealthy: the CUDA driver says CUDA_ERROR_ECC_UNCORRECTABLE");
    assert_eq!(output.statuses(), ["a_wrong_sum not_run", "b_crash not_run", "c passed"]);
    assert_eq!(output.value()["gap_details"][0]["kind"], "unhealthy_gpu");
    assert_eq!(project.take_words("seen"), ["1"]);
    assert_eq!(project.json(&["replay", "out"]).stdout, output.stdout);

    on_gpus(&project, None, &["run", "--test", "c"])
        .is(3, "GPU 0 is unhealthy")
        .is(3, "\"passed\":1");
    on_gpus(&project, None, &["doctor"]).is(3, "GPU 0 is unhealthy");
    project.take_words("sick");
    let quiet = format!("{sicken}; false");
    on_gpus(project.with_ctest(&[("t", &quiet, "")], "gpus = 1"), None, &["run"])
        .is(3, "\"not_run\":1");
    project.take_words("sick");
    on_gpus(project.with_ctest(&[("t", "kill -ABRT $$", "")], "gpus = 1"), None, &["run"])
        .is(1, "\"complete\":true");
}

fn limits(project: &Project, facts: &[&str]) -> Vec<f64> {
    let facts = facts.iter().flat_map(|fact| ["--fact", fact]);
    let listed = project.json(&["list"].into_iter().chain(facts).collect::<Vec<_>>()).value();
    listed["tests"]
        .as_array()
        .unwrap()
        .iter()
        .map(|test| test["timeout"].as_f64().unwrap())
        .collect()
}

#[test]
fn timeouts_scale_with_gpus_and_yield_to_overrides() {
    let project = Project::new();
    let tests = [
        ("plain", "true", ""),
        ("own", "true", "TIMEOUT 60"),
        ("big", "true", "TIMEOUT 60 LABELS slow"),
        ("hangs", "sleep 600", ""),
    ];
    let settings = "timeout = {base = '40s', per_gpu = '2.5s'}\n\
        [[suite.override]]\ntests = ['label:slow']\nwhen = {gpus = '>=64'}\ntimeout = '10m'\n\
        [[suite.override]]\ntests = ['renamed']\nserial = true";
    let hang = |fields: Value| json!({"hangs": crate::support::entry(fields)});
    project
        .with_ctest(&tests, settings)
        .list(hang(json!({"kind": "timeout", "timeout": "1s", "when": {"gpus": 8}})));
    assert_eq!(limits(&project, &["gpus=8"]), [60.0, 80.0, 80.0, 1.0]);
    assert_eq!(limits(&project, &["gpus=64"]), [200.0, 220.0, 600.0, 200.0]);
    project
        .run(&["--fact", "gpus=8"])
        .is(0, "timed out after 1s")
        .is(0, r#"pattern \"renamed\" matches no test"#);

    project.list(hang(json!({"kind": "timeout", "timeout": "1s", "expires": "2020-01-01"})));
    assert_eq!(limits(&project, &["gpus=8"])[3], 60.0);
    project
        .list(hang(json!({"timeout": "1s"})))
        .harness(&["lint"])
        .is(1, "only a known hang can have");
    project
        .list(hang(json!({"kind": "timeout", "timeout": "soon"})))
        .harness(&["run"])
        .is(2, "\"soon\" is not a length of time");
}

#[test]
fn a_pass_near_its_limit_draws_a_warning() {
    let project = Project::new();
    project.with_ctest(&[("slow", "sleep 3.7", ""), ("quick", "true", "")], "timeout = '6s'");
    let near = project.run(&[]).is(0, "\"passed\":2").value()["near_limit"].clone();
    assert_eq!(
        (near.as_array().unwrap().len(), &near[0]["name"], &near[0]["limit"]),
        (1, &json!("slow"), &json!(6.0))
    );
    project
        .harness(&["replay", "out"])
        .is(0, "Passes that used over 60% of their timeout (1):\n  - c: slow: ");
}

#[test]
fn recommended_timeouts_cover_each_number_of_gpus() {
    let project = Project::new();
    project.harness(&["timeouts"]).is(2, "there is no history");
    for (gpus, usual, ring) in [(8, 25, 400), (64, 100, 900)] {
        let timed = |name: &str, seconds| {
            format!("<testcase classname='{name}' name='{name}' time='{seconds}'/>")
        };
        let mut cases: String =
            (0..10).map(|number| timed(&format!("t{number}"), usual - number)).collect();
        cases += &timed("ring", ring);
        cases += "<testcase classname='stuck' name='stuck' time='60'><failure message='Timeout'/></testcase>";
        project.write("run.xml", report(&cases));
        project
            .harness(&[
                "history",
                "import",
                "run.xml",
                "--suite",
                "c",
                "--fact",
                &format!("gpus={gpus}"),
            ])
            .is(0, "1 run added");
    }
    let advice = project.harness(&["timeouts"]);
    insta::assert_snapshot!(advice.stdout);
    let settings: Vec<_> =
        advice.stdout.lines().filter_map(|line| line.strip_prefix("    | ")).collect();
    project.with_ctest(&[("t0", "true", ""), ("ring", "true", "")], &settings.join("\n"));
    for (gpus, needed) in [("gpus=8", [50.0, 800.0]), ("gpus=64", [200.0, 1800.0])] {
        let limits = limits(&project, &[gpus]);
        assert!(
            limits
                .iter()
                .zip(needed)
                .all(|(limit, needed)| (needed..needed * 1.05).contains(limit)),
            "{limits:?}"
        );
    }
}
