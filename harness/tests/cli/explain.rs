//! What is said of a red run: groups, renames, causes, and the effect of a change of list.

use serde_json::{Value, json};

use crate::support::{
    Project, entry, failed, fixture, recorded_reports, report, run_on, torch_rename,
};

#[test]
fn real_failures_have_these_signatures_and_rerun_commands() {
    let cases = recorded_reports();
    let mut lines = Vec::new();
    for case in cases {
        lines.push(case.file_name().unwrap().display().to_string());
        for group in Project::new().json(&["replay", case.to_str().unwrap()]).value()["groups"]
            .as_array()
            .unwrap()
        {
            let [kind, signature, rerun] =
                ["kind", "signature", "rerun"].map(|field| group[field].as_str().unwrap_or("-"));
            lines.push(format!(
                "  {} {kind}: {signature}\n    $ {rerun}",
                group["tests"].as_array().unwrap().len()
            ));
        }
    }
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn forty_tests_with_one_cause_are_one_item() {
    let case = |number| {
        failed(
            "test_ring.Ring",
            &format!("test_{number}"),
            &format!("OSError: rank {number} lost /tmp/s{number}"),
        )
    };
    let cases = failed("test_ring.Ring", "test_other", "OSError: full")
        + &(0..40).map(case).collect::<String>();
    let project = Project::new();
    let output = project
        .write("r.xml", report(&cases).replace("name='s'", "name='pytest'"))
        .harness(&["replay", "r.xml"]);
    output.is(1, "Unexpected failures (41, in 2 groups):\n  - 40 tests, failure: OSError: rank <n> lost <tmp>\n");
    output.is(1, "$ python -m pytest test_ring.py::Ring::test_0\n");
}

#[test]
fn a_rerun_command_passes_a_name_as_one_word() {
    let name = "test_a[$(touch x); `y` \"z\"]";
    let project = Project::new();
    project.write("r.xml", report(&failed("m", name, "no")).replace("name='s'", "name='pytest'"));
    let output = project.json(&["replay", "r.xml"]).value();
    let script = format!(
        "python() {{ printf %s \"$3\"; }}; {}",
        output["groups"][0]["rerun"].as_str().unwrap()
    );
    let shell = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(project.path(""))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(shell.stdout).unwrap(), format!("m.py::{name}"));
}

/// The proposals for the last of `runs`, with the others in the history.
fn renames(tests: Value, runs: &[&[&str]]) -> Vec<String> {
    let project = Project::new();
    for (day, run) in (1..).zip(runs) {
        project.write("r.xml", run_on(day, run));
        if runs.len() > 1 {
            project.harness(&["history", "import", "r.xml"]).is(0, "1 run added");
        }
    }
    let output = project.list(tests).json(&["replay", "r.xml"]);
    let renames = output.is(1, "\"verdict\":\"failed\"").value()["renames"].take();
    let show = |rename: &Value| {
        format!("{} {}", rename["from"].as_str().unwrap(), rename["to"].as_str().unwrap())
    };
    renames.as_array().unwrap().iter().map(show).collect()
}

#[test]
fn a_close_name_is_proposed_in_the_keys_own_form() {
    for (key, now, to) in [
        (
            "test_split_group",
            &["test_split_group_eager=no", "test_split_groups"][..],
            "test_split_group_eager",
        ),
        (
            "A::test_all_reduce",
            &["A.test_allreduce=no", "B.test_allreduce=no"],
            "A::test_allreduce",
        ),
        (
            "RingTest.test_sum",
            &["RingTestCase.test_sum=no", "Mesh.test_sum"],
            "RingTestCase.test_sum",
        ),
        ("test_sum", &["A.test_sum[f32]=no", "B.test_sum[f32]=no"], "test_sum[f32]"),
        ("test_get_future_result", &["test_fetch_future_result=no"], "test_fetch_future_result"),
    ] {
        assert_eq!(renames(json!({key: "c"}), &[now]), [format!("{key} {to}")]);
    }
    let both = json!({"test_ring_size_1": "c", "test_ring_size_2": "c"});
    assert_eq!(
        renames(both, &[&["test_ring_size_2_cuda=no", "test_ring_size_1_cuda=no"]]),
        ["test_ring_size_1 test_ring_size_1_cuda", "test_ring_size_2 test_ring_size_2_cuda"]
    );
}

#[test]
fn siblings_ties_and_other_failures_are_no_renames() {
    let old = "test_timeout_backend_ring";
    let wanting = |fields| json!({old: entry(fields)});
    for (tests, now) in [
        (json!({old: "c"}), &["test_something_else=no"][..]),
        (
            json!({old: "c"}),
            &["test_timeout_backend_ring-legacy=no", "test_timeout_backend_ring-lazy=no"],
        ),
        (json!({old: "c", "test_timeout_backend_rings": "c"}), &["test_timeout_backend_ring_a=no"]),
        (json!({old: "c"}), &["test_timeout_backend_tree=no", "test_timeout_backend_mesh"]),
        (json!({"test_all_reduce": "c"}), &["A.test_allreduce=late", "B.test_allreduce=wrong"]),
        (json!({"test_sum[1024]": "c"}), &["test_sum[2048]=no"]),
        (json!({"RingCpuTest.test_sum": "c"}), &["RingCudaTest.test_sum=no"]),
        (wanting(json!({"message": "late"})), &["test_timeout_backend_ring-old=no"]),
        (wanting(json!({"kind": "timeout"})), &["test_timeout_backend_ring-old=no"]),
        (
            json!({old: "c", "test_timeout_backend_ring-old": entry(json!({"kind": "crash"}))}),
            &["test_timeout_backend_ring-old=no"],
        ),
    ] {
        assert_eq!(renames(tests, &[now]), [""; 0], "{now:?}");
    }
}

#[test]
fn the_history_confirms_or_refutes_a_rename() {
    let list = || json!({"test_sum_size_1024": "c"});
    for (before, now, count) in [
        (&["test_sum_size_1024=rank 0 late"][..], &["test_sum_size_1024_cuda=rank 3 late"][..], 1),
        (&["test_sum_size_1024=late"], &["test_sum_size_1024_cuda=wrong"], 0),
        (
            &["test_sum_size_1024=late", "test_sum_size_1024_cuda"],
            &["test_sum_size_1024_cuda=late"],
            0,
        ),
        (&["test_sum_size_1024"], &["test_sum_size_1024_cuda=late"], 0),
        (&["test_sum_size_1024_cuda"], &["test_sum_size_1024_cuda=late"], 0),
        (&["test_sum_size_1024=late"], &["test_sum_size_1000=late"], 1),
        (
            &["test_sum_size_1024=late"],
            &["test_sum_size_1024_a=late", "test_sum_size_1024_b=wrong"],
            1,
        ),
    ] {
        assert_eq!(renames(list(), &[before, now]).len(), count, "{before:?} {now:?}");
    }
}

#[test]
fn a_rename_takes_in_no_other_classes_failure_and_leaves_other_suites_alone() {
    let runs: [&[&str]; 2] = [
        &["A.test_all_reduce=late", "B.test_allreduce"],
        &["A.test_allreduce=late", "B.test_allreduce=late"],
    ];
    assert_eq!(
        renames(json!({"test_all_reduce": "c"}), &runs),
        ["test_all_reduce A.test_allreduce"]
    );

    let project = Project::new();
    project
        .write("r.xml", run_on(1, &["test_all_reduce=late"]))
        .harness(&["history", "import", "r.xml", "--suite", "c10d"]);
    project
        .list(json!({"test_all_reduce": "c"}))
        .write("r.xml", run_on(2, &["test_allreduce=wrong"]));
    project.json(&["replay", "r.xml", "--suite", "gloo"]).is(1, "\"renames\":[]");
}

#[test]
fn blocked_tests_stand_under_their_cause() {
    let (project, run) = (Project::new(), fixture("reports/pytest-class-poisoned"));
    project.harness(&["replay", &run]).is(1, "Not run (2):\n  - because test_mesh.MeshTest::test_b_flush failed\n    * test_mesh.MeshTest::test_c");
    assert_eq!(
        project.json(&["replay", &run]).value()["tests"][2]["cause"]["name"],
        "test_b_flush"
    );
}

#[test]
fn deny_makes_rot_fail_the_gate() {
    let flaky = "<testcase name='f'><flakyFailure message='once'/></testcase></testsuite>";
    let all = ["now-passing", "stale", "flaky", "orphan"];
    for (rot, tests, end) in [
        ("now-passing", json!({"t": "c"}), "</testsuite>"),
        ("stale", json!({"gone": "c"}), "</testsuite>"),
        ("flaky", json!({"t": entry(json!({"flaky": true}))}), flaky),
        ("orphan", json!({}), "</testsuite>"),
    ] {
        let project = Project::new();
        project.list(tests).write("r.xml", run_on(1, &["t"]).replace("</testsuite>", end));
        let others: Vec<_> = all.into_iter().filter(|other| *other != rot).collect();
        project.harness(&["replay", "r.xml", "--deny", &others.join(",")]).is(0, "PASSED");
        project
            .harness(&["replay", "r.xml", "--deny", &all.join(",")])
            .is(1, &format!("Forbidden by --deny (1):\n  - {rot}\n"))
            .is(1, "-> FAILED");
    }
}

#[test]
fn against_takes_a_file_or_a_revision() {
    let [run, before, after] = torch_rename();
    let project = Project::new();
    let git = |arguments: &[&str]| project.git(arguments);
    git(&["init"]);
    git(&["commit", "--allow-empty", "-m", "no list"]);
    project.write("ci/known.json", std::fs::read(&before).unwrap());
    git(&["add", "ci"]);
    git(&["commit", "-m", "a list"]);
    project.write("ci/known.json", std::fs::read(&after).unwrap());
    let replay = |old: &str, format| {
        project.harness(&[
            "replay",
            &run,
            "--known",
            "ci/known.json",
            "--against",
            old,
            "--format",
            format,
        ])
    };
    for (old, unexpected) in [(&*before, 1), ("HEAD", 1), ("HEAD:ci/known.json", 1), ("HEAD~", 29)]
    {
        let output = replay(old, "json");
        assert_eq!(
            (output.code, &output.value()["against"]["before"]["counts"]["unexpected"]),
            (0, &json!(unexpected))
        );
    }
    let text = replay("HEAD", "text").stdout;
    insta::assert_snapshot!(&text[text.find("Tests whose status").unwrap()..]);
    replay("HEAD", "markdown").is(0, "-> PASSED\n\n| List ");
    replay("befor.json", "text").is(2, "--against befor.json: there is no such file");
    project.harness(&["replay", &run, "--known", &before, "--against", &after]).is(1, "-> FAILED");
}
