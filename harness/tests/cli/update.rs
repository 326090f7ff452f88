//! Which edits `harness update` makes.

use serde_json::{Value, json};

use crate::support::{
    Output, Project, entry, failed, fixture, passed, recorded_reports, run_on, shell_suite,
    torch_rename,
};

/// Gives `runs` as arguments, and writes.
fn update(project: &Project, runs: &[&[&str]], options: &[&str]) -> Output {
    let names: Vec<_> = (0..runs.len()).map(|place| format!("{place}.xml")).collect();
    for ((day, name), tests) in (11..).zip(&names).zip(runs) {
        project.write(name, run_on(day, tests));
    }
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    project.harness(&[&["update", "--write"], &names[..], options].concat())
}

fn listed(project: &Project) -> Value {
    serde_json::from_str::<Value>(&project.read("known_failures.json")).unwrap()["tests"].take()
}

#[test]
fn the_work_of_a_pull_request_is_one_command() {
    let [run, before, after] = torch_rename();
    let [before, after] = [before, after].map(|path| std::fs::read_to_string(path).unwrap());
    let project = Project::new();
    project.write("known_failures.json", &before);
    assert_eq!(project.json(&["replay", &run]).value()["renames"].as_array().unwrap().len(), 1);
    let command = [
        "update",
        &run,
        "--retire",
        "test_nccl_backend_4gpu_module",
        "--retire",
        "test_comm_recursive_split_group",
    ];
    let shown = project.harness(&command);
    insta::assert_snapshot!(shown.is(0, "").stdout);
    jsonschema::validate(
        &project.harness(&["schema", "update"]).value(),
        &project.json(&command).value(),
    )
    .unwrap();
    assert_eq!(project.read("known_failures.json"), before);
    project.harness(&[&command[..], &["--write"]].concat()).is(0, "5 edits written");
    assert_eq!(project.read("known_failures.json"), after);

    project.write("known_failures.json", &before).write("change.patch", &shown.stdout);
    let applied = std::process::Command::new("git")
        .args(["apply", "-p0", "change.patch"])
        .current_dir(project.path(""))
        .status();
    assert!(applied.unwrap().success() && project.read("known_failures.json") == after);
    project
        .harness(&["update", &run, "--retire", "test_dump_pip"])
        .is(2, "did you mean \"test_dump_pipe\"?");
}

#[test]
fn an_entry_retires_after_two_passes_of_all_its_tests() {
    let cases: [(&[&[&str]], bool); 9] = [
        (&[&["t"]], false),
        (&[&["t"], &["t"]], true),
        (&[&["t=no"], &["t"], &["t=skip", "u"], &["t"]], true),
        (&[&["t"], &["t=skip", "u"]], false),
        (&[&["t"], &["t"], &["t=no"], &["t"]], false),
        (&[&["t", "B.t=no"], &["t", "B.t=no"]], false),
        (&[&["t", "B.t=skip"], &["t", "B.t=skip"]], false),
        // The class that failed is missing: deleted, filtered out or in another shard.
        (&[&["t", "B.t=no", "u"], &["t", "u"]], false),
        (&[&["B.t=no", "v"], &["t", "u"], &["t", "u"]], false),
    ];
    for (runs, retires) in cases {
        let project = Project::new();
        update(project.list(json!({"t": "c"})), runs, &[])
            .is(0, if retires { "Drop the category c" } else { "No edits" });
        assert_eq!(listed(&project) == json!({}), retires, "{runs:?}");
    }
}

#[test]
fn one_run_is_one_pass_however_often_it_comes() {
    let project = Project::new();
    project.list(json!({"t": "c"})).import(1, &["t"], &[]).write("copy.xml", run_on(1, &["t"]));
    project.harness(&["update", "run.xml", "copy.xml"]).is(
        0,
        "t stays: it passed in the last run that exercised it, and retiring requires 2 in a row",
    );
    project
        .write("torn.xml", run_on(2, &["t"]).replace("</testsuite>", ""))
        .harness(&["update", "torn.xml"])
        .is(0, "No edits");
    project.write("both/1.xml", run_on(3, &["t"])).write("both/2.xml", run_on(4, &["t"]));
    project.harness(&["update", "both", "--no-history"]).is(0, "No edits");
    project.harness(&["update", "both"]).is(0, "Retire t: it passed in the last 2 runs");
    project.import(9, &["t=no"], &[]).harness(&["update", "both"]).is(0, "No edits");
}

#[test]
fn a_flaky_entry_needs_a_streak_that_its_rate_makes_unlikely() {
    for (before, streak, retires) in
        [("pfpfpfpfpf", 9, false), ("pfpfpfpfpf", 10, true), ("pppf", 15, false), ("", 19, false)]
    {
        let runs: Vec<&[&str]> = (before.to_owned() + &"p".repeat(streak))
            .chars()
            .map(|run| if run == 'p' { &["t"] } else { &["t=no"] }.as_slice())
            .collect();
        let project = Project::new();
        update(project.list(json!({"t": entry(json!({"flaky": true}))})), &runs, &[])
            .is(0, if retires { "after 5 failures in 10 runs" } else { "t stays" });
        assert_eq!(listed(&project) == json!({}), retires);
    }
}

#[test]
fn passes_on_one_platform_narrow_an_entry_and_do_not_retire_it() {
    for (failing, passing, when) in [
        ("gpu=AMD Instinct MI300X", "gpu=NVIDIA H100", json!({"gpu": "AMD Instinct MI300X"})),
        ("torch=2.16.0a0", "torch=2.15.1", json!({"torch": ">=2.16"})),
    ] {
        let project = Project::new();
        project
            .list(json!({"t": "c"}))
            .import(1, &["t=no"], &[failing])
            .import(2, &["t=no"], &[failing])
            .import(3, &["t"], &[passing]);
        update(&project, &[&["t"]], &["--fact", passing])
            .is(0, "Edits that need --prune or --narrow (1):\n  - Narrow t to")
            .is(0, "No edits");
        update(&project, &[&["t"]], &["--fact", passing, "--narrow"])
            .is(0, "and passed in all 2 on others");
        assert_eq!(listed(&project), json!({"t": {"category": "c", "when": when}}));
    }
    let project = Project::new();
    project.list(json!({"t": "c"})).import(1, &["t=no"], &["torch=2.15"]);
    update(&project, &[&["t"], &["t"]], &["--fact", "torch=2.16"]).is(0, "Retire t");
    // Now the old version goes on failing beside the new.
    project.list(json!({"t": "c"})).import(2, &["t"], &["torch=2.16"]).import(
        3,
        &["t=no"],
        &["torch=2.15"],
    );
    update(&project, &[&["t"], &["t"]], &["--fact", "torch=2.16"])
        .is(0, "Narrow t to torch <2.16")
        .is(0, "No edits");

    let [hip, cuda] = ["hip", "cuda"].map(|backend| entry(json!({"when": {"backend": backend}})));
    let project = Project::new();
    update(project.list(json!({"t": [cuda, hip]})), &[&["t"], &["t"]], &["--fact", "backend=cuda"])
        .is(0, "Retire entry 1 of t");
    assert_eq!(listed(&project), json!({"t": [hip]}));
}

#[test]
fn one_platform_does_not_speak_for_another() {
    let both = json!({"t": entry(json!({"when": {"gpu": ["H100", "MI300X"]}}))});
    let project = Project::new();
    update(project.list(both), &[&["t"], &["t"]], &["--fact", "gpu=H100"])
        .is(0, "not been seen to pass on gpu MI300X")
        .is(0, "No edits");
    update(&project, &[&["u"]], &["--prune", "--fact", "gpu=H100"])
        .is(0, "no complete run is on gpu MI300X")
        .is(0, "No edits");

    project.list(json!({"t": "c"})).import(1, &["t=no"], &["gpu=MI300X"]);
    update(&project, &[&["t"], &["t"]], &[])
        .is(0, "it has not passed on gpu MI300X since it last failed")
        .is(0, "No edits");
    // The history knows the facts of a report that it has.
    project.import(2, &["t"], &["gpu=MI300X"]).harness(&[
        "history",
        "import",
        "1.xml",
        "--fact",
        "gpu=MI300X",
    ]);
    project.list(json!({"t": entry(json!({"when": {"gpu": "MI300X"}}))}));
    project
        .harness(&["update", "1.xml", "run.xml"])
        .is(0, "| before | 0          | 0     | 1 ")
        .is(0, "Retire t")
        .is(0, "timestamps are in another order");
}

#[test]
fn stale_keys_go_only_on_request_and_with_proof() {
    let fresh = || {
        let project = Project::new();
        project.list(json!({"gone": "c", "on_amd": entry(json!({"when": {"backend": "hip"}}))}));
        project
    };
    update(&fresh(), &[&["t"]], &[]).is(0, "Prune gone: it matches no test").is(0, "No edits");
    let project = fresh();
    update(&project, &[&["t", "gone=no"], &["t"]], &["--prune"]).is(0, "1 edit written");
    assert_eq!(listed(&project).as_object().unwrap().keys().collect::<Vec<_>>(), ["on_amd"]);

    update(&fresh(), &[&["t", "B.gone=no", "gone"], &["t", "gone"]], &["--prune"])
        .is(0, "Retire gone");
    update(&fresh(), &[&["gone=no"], &["t"]], &["--prune"]).is(0, "No edits");
    update(&fresh(), &[&["t"], &["t", "gone=no"]], &["--prune"]).is(0, "No edits");
    update(&fresh(), &[&["t", "gone=no"], &["u"]], &["--prune"])
        .is(0, "gone stays: 0.xml has it")
        .is(0, "No edits");
    update(fresh().import(1, &["t", "u", "v", "w", "gone=no"], &[]), &[&["t", "u"]], &["--prune"])
        .is(0, "No edits");
    for (fact, result) in
        [("gpu=H100", "No edits"), ("torch=2.16", "No edits"), ("gpu=A100", "1 edit written")]
    {
        update(
            fresh().import(1, &["t", "gone=no"], &["gpu=A100"]),
            &[&["t"]],
            &["--prune", "--fact", fact],
        )
        .is(0, result);
    }
    let torn = run_on(1, &["t"]).replace("</testsuite>", "");
    fresh().write("torn.xml", torn).harness(&["update", "torn.xml", "--prune"]).is(0, "No edits");

    let project = fresh();
    project.write(
        "harness.toml",
        shell_suite("a", &passed("A", "t"), "")
            + &shell_suite("b", &failed("A", "gone", "no"), "exit 1"),
    );
    project.harness(&["run", "--suite", "a", "--out", "part"]).is(0, "1 passed -> PASSED");
    project.harness(&["update", "part", "--prune"]).is(0, "No edits");
}

#[test]
fn added_entries_excuse_those_failures_and_no_others() {
    for case in recorded_reports() {
        let (project, run) = (Project::new(), case.join("run.xml"));
        let run = run.to_str().unwrap();
        let added = project.harness(&["update", run, "--add", "--write"]);
        let left = added.is(0, "").stdout.matches("is not added: internal and nameless").count();
        let verdict = project.json(&["replay", run]).value();
        assert_eq!(verdict["counts"]["unexpected"], left, "{run}");
        assert!(
            !verdict["gaps"].to_string().contains("may block")
                && verdict["list_faults"] == json!([]),
            "{run}"
        );
        project.harness(&["update", run, "--add"]).is(0, "No edits");
    }

    let original = std::fs::read_to_string(fixture("reports/pytest-c10d-shape/run.xml")).unwrap();
    let project = Project::new();
    project
        .write("r.xml", &original)
        .harness(&["update", "r.xml", "--add", "--write", "--suite", "c10d", "--category", "old"])
        .is(0, "5 edits");
    // Values alone could be any assertion's, so the entry has its code too.
    let message = r"\AAssertionError: 3 != 4\ndef \S+\(self\): self\.assertEqual\(3, 4\)$";
    let wanted = json!({"category": "old", "suite": "c10d", "kind": "failure", "message": message});
    assert_eq!(listed(&project)["GroupTest.test_barrier"], wanted);
    project
        .write("r.xml", original.replace("rank 1 left", "rank 0 left"))
        .harness(&["replay", "r.xml", "--suite", "c10d"])
        .is(0, "5 known");
    project.write("r.xml", original.replace("3 != 4", "3 != 45"));
    project
        .harness(&["replay", "r.xml", "--suite", "c10d"])
        .is(1, &format!("matches /{message}/, and the error is \"AssertionError: 3 != 45\""));
}

#[test]
fn an_added_entry_goes_beside_the_others_and_shadows_none() {
    let same = |mut fields: Value| {
        (fields["kind"], fields["message"]) = (json!("failure"), json!(r"\Ano$"));
        entry(fields)
    };
    let project = Project::new();
    let on = |backend| same(json!({"when": {"backend": backend}}));
    update(
        project.list(json!({"t": on("hip")})),
        &[&["t=no"]],
        &["--add", "--fact", "backend=cuda"],
    )
    .is(0, "1 edit written");
    assert_eq!(listed(&project), json!({"t": [on("hip"), on("cuda")]}));
    project.list(json!({"t": on("hip")}));
    update(&project, &[&["t=no"]], &["--add"])
        .is(0, "Not applied, because it would cause a problem: this entry for \"t\" is shadowed")
        .is(0, "No edits");
    project.list(json!({"t": entry(json!({"expires": "2026-01-01"}))}));
    update(&project, &[&["t=no"]], &["--add"])
        .is(0, "has expired; renew or remove it")
        .is(0, "No edits");
    update(
        project.list(json!({"t": "c"})),
        &[&["t=no"]],
        &["--retire", "t", "--add", "--category", "c"],
    )
    .is(0, "2 edits");
    assert_eq!(listed(&project), json!({"t": same(json!({}))}));
}
