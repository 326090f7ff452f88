//! `plan`: what comments and events ask for.

use serde_json::{Value, json};

use crate::support::{Output, Project, shell_suite};

const STAGES: &str = "stage = [
    { name = 'cpu' },
    { name = 'h100', gpu = 'H100', shards = 2 },
    { name = 'h100-multi', gpu = 'H100', multi_gpu = true, runs_on = ['dgx'] },
    { name = 'mi300', gpu = 'MI300X', when = 'post-merge' },
    { name = 'mi300-multi', gpu = 'MI300X', multi_gpu = true, when = 'post-merge' },
]\n";
const PRE_MERGE: &str = "cpu h100+1 h100+2 h100-multi";
const HEAD: &str = "1111111111111111111111111111111111111111";
const OLDER: &str = "2222222222222222222222222222222222222222";

fn project_with(stages: &str) -> Project {
    let project = Project::new();
    project.write("harness.toml", stages.to_owned() + &shell_suite("s", "", ""));
    project
}

fn jobs(plan: &Value) -> String {
    let jobs = plan["matrix"]["include"].as_array().unwrap();
    jobs.iter().map(|job| job["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn pull_from(repository: Option<&str>) -> Value {
    json!({
        "number": 7,
        "state": "open",
        "head": {"sha": HEAD, "repo": repository.map(|name| json!({"full_name": name}))},
        "base": {"sha": OLDER, "repo": {"full_name": "team/lib"}},
    })
}

fn on_event(name: &str, event: Value, pull: &Value, flags: &[&str]) -> Output {
    let project = project_with(STAGES);
    project.write("event.json", event.to_string()).write("pull.json", pull.to_string());
    let words = ["plan", "--event", "event.json", "--pull-request", "pull.json", "--event-name"];
    project.json(&[&words[..], &[name], flags].concat())
}

fn comment(body: &str) -> Value {
    json!({"action": "created", "issue": {"number": 7, "pull_request": {}}, "comment": {"body": body}})
}

#[track_caller]
fn assert_does(output: &Output, action: &str) {
    let plan = output.is(if action == "refuse" { 2 } else { 0 }, "").value();
    assert_eq!(plan["action"], action);
    assert_eq!(jobs(&plan).is_empty(), action != "run");
    assert!(plan["satisfies_check"] == false || ["run", "skip", "reuse"].contains(&action));
}

#[test]
fn each_flag_chooses_its_stages() {
    let project = project_with(STAGES);
    let schema = project.harness(&["schema", "plan"]).value();
    for (flags, wanted, satisfies) in [
        ("", PRE_MERGE, true),
        ("\r\nand --post-merge later", PRE_MERGE, true),
        ("--disable-fail-fast", PRE_MERGE, true),
        ("--post-merge", "cpu h100+1 h100+2 h100-multi mi300 mi300-multi", true),
        ("--extra-stage mi300", "cpu h100+1 h100+2 h100-multi mi300", true),
        ("--add-multi-gpu-test", "cpu h100+1 h100+2 h100-multi mi300-multi", true),
        ("--stage-list \"mi300, cpu\"", "cpu mi300", false),
        ("--stage-list “mi300, cpu”", "cpu mi300", false),
        ("--stage-list mi300, cpu --extra-stage h100-multi", "cpu h100-multi mi300", false),
        ("--gpu-type h100", "h100+1 h100+2 h100-multi", false),
        ("--gpu-type MI300X --post-merge", "mi300 mi300-multi", false),
        ("--only-multi-gpu-test", "h100-multi mi300-multi", false),
        ("--disable-multi-gpu-test", "cpu h100+1 h100+2", false),
        ("--skip-test", "cpu h100 h100-multi", false),
    ] {
        let plan = project.json(&["plan", "--comment", &format!("/bot run {flags}")]).value();
        assert_eq!(
            (&*jobs(&plan), &plan["satisfies_check"]),
            (wanted, &json!(satisfies)),
            "{flags}"
        );
        assert_eq!(plan["fail_fast"], flags != "--disable-fail-fast");
        let command = &plan["matrix"]["include"][0]["command"];
        assert_eq!(command, if flags == "--skip-test" { "list" } else { "run" });
        jsonschema::validate(&schema, &plan).unwrap();
    }
    let plan = project.json(&["plan"]).value();
    let labels = [0, 1, 3].map(|job| &plan["matrix"]["include"][job]["runs_on"]);
    assert_eq!(json!(labels), json!([["ubuntu-latest"], ["self-hosted", "H100"], ["dgx"]]));
}

#[test]
fn a_wrong_command_is_refused_with_its_cause() {
    let project = project_with(STAGES);
    for (command, cause) in [
        ("rnu", "run"),
        ("run --post-merg", "--post-merge"),
        ("run --stage-list h10", "there is no stage"),
        ("run --stage-list ,", "--stage-list names nothing"),
        ("run --stage-list 'cpu", "not closed"),
        ("run --extra-stage $(reboot)", "there is no stage"),
        ("run --gpu-type B200", "no stage is on the GPU type"),
        ("run --gpu-type MI300X", "--gpu-type leaves no stage to run; --post-merge adds some"),
        ("run --only-multi-gpu-test --disable-multi-gpu-test", "cannot be used with"),
        ("skip", "--comment <REASON>"),
        ("skip --comment \"  \"", "a skip needs a reason"),
        ("kill now", "unexpected argument"),
    ] {
        assert_does(
            project.json(&["plan", "--comment", &format!("/bot {command}")]).is(2, cause),
            "refuse",
        );
    }
}

#[test]
fn only_a_new_command_by_a_writer_counts() {
    let pull = pull_from(Some("team/lib"));
    let by = |role, event| on_event("issue_comment", event, &pull, &["--permission", role]);
    for (body, action) in [
        ("/bot run", "run"),
        ("/bot kill", "kill"),
        ("/bot skip --comment docs", "skip"),
        ("/bot reuse-pipeline", "reuse"),
        ("/bot --help", "help"),
        ("/bot", "help"),
    ] {
        ["write", "maintain", "admin"]
            .into_iter()
            .for_each(|role| assert_does(&by(role, comment(body)), action));
        ["none", "read", "triage"]
            .into_iter()
            .for_each(|role| assert_does(&by(role, comment(body)), "refuse"));
    }
    by("write", comment("/bot help")).is(0, "--add-multi-gpu-test").is(0, "reuse-pipeline");
    for body in ["> /bot run", "try /bot run", "/botany", "    /bot run", ""] {
        assert_does(&by("admin", comment(body)), "ignore");
    }
    let (mut edited, mut on_issue) = (comment("/bot run"), comment("/bot run"));
    edited["action"] = json!("edited");
    on_issue["issue"] = json!({"number": 7});
    [edited, on_issue].into_iter().for_each(|event| assert_does(&by("admin", event), "ignore"));
    on_event("issue_comment", comment("/bot run"), &pull, &[]).is(2, "needs --permission");
}

#[test]
fn a_fork_runs_only_at_the_commit_that_was_approved() {
    for pull in [pull_from(Some("stranger/lib")), pull_from(None)] {
        let event = |action: &str, label: &str, flags: &[&str]| {
            let mut pull = pull.clone();
            pull["labels"] = json!([{"name": "ci-approved"}]);
            let event = json!({"action": action, "pull_request": pull, "label": {"name": label}});
            on_event("pull_request_target", event, &pull, flags)
        };
        for action in ["opened", "synchronize", "reopened"] {
            assert_does(event(action, "", &[]).is(0, "ci-approved"), "wait");
            assert_does(
                &event(action, "", &["--approved", OLDER, "--permission", "admin"]),
                "wait",
            );
        }
        assert_does(&event("labeled", "bug", &["--permission", "admin"]), "ignore");
        assert_does(&event("labeled", "ci-approved", &["--permission", "triage"]), "refuse");
        let approval = event("labeled", "ci-approved", &["--permission", "write"]).value();
        assert_eq!((&*jobs(&approval), &approval["approves"]), (PRE_MERGE, &json!(true)));
        assert_eq!(approval["commit"], HEAD);
        for (body, action) in [
            ("/bot run", "run"),
            ("/bot skip --comment a", "skip"),
            ("/bot reuse-pipeline", "reuse"),
        ] {
            let after = |approved| {
                let flags = ["--permission", "admin", "--approved", approved];
                on_event("issue_comment", comment(body), &pull, &flags)
            };
            assert_does(&after(OLDER), "wait");
            assert_does(&after(HEAD), action);
        }
    }
}

#[test]
fn events_choose_the_moment() {
    let pull = pull_from(Some("team/lib"));
    let on = |name, event| on_event(name, event, &pull, &[]);
    let all = format!("{PRE_MERGE} mi300 mi300-multi");
    assert_eq!(
        jobs(&on("pull_request", json!({"action": "opened", "pull_request": pull})).value()),
        PRE_MERGE
    );
    let group = json!({"merge_group": {"head_sha": HEAD, "base_sha": OLDER}});
    assert_eq!(jobs(&on("merge_group", group).value()), PRE_MERGE);
    assert_eq!(jobs(&on("push", json!({"after": HEAD})).value()), all);
    assert_eq!(jobs(&on("schedule", json!({})).value()), all);
    assert_does(&on("pull_request", json!({"action": "closed", "pull_request": pull})), "kill");
    assert_does(&on("push", json!({"deleted": true})), "ignore");
    on("push", json!({"after": "--upload-pack=x"})).is(2, "not a commit's full hash");
    on("pull_request", json!({"action": "opened"})).is(2, "event.json: a pull_request event has");
    on("release", json!({})).is(2, "no plan for a \"release\" event");
}

#[test]
fn stages_are_checked_and_have_defaults() {
    assert_eq!(jobs(&project_with("").json(&["plan"]).value()), "smoke");
    assert_eq!(
        jobs(&project_with("").json(&["plan", "--when", "post-merge"]).value()),
        "smoke all"
    );
    for (stages, fault) in [
        ("{ name = 'a', suites = ['t'] }", "harness.toml:1:19: the scope \"smoke\" has no suite"),
        ("{ name = 'a', scope = 'al' }", "no suite is in the scope"),
        ("{ name = 'a' }, { name = 'a' }", "is taken"),
        ("{ name = '$(a)' }", "must start with a letter or digit"),
        ("{ name = 'a', gpu = ' ' }", "must name a GPU type"),
        ("{ name = 'a', shards = 0 }", "nonzero"),
        ("{ name = 'a', when = 'post-merge' }", "no pre-merge [[stage]]"),
        ("{ name = 'a', shards = 200 }, { name = 'b', shards = 200 }", "a matrix holds 256"),
    ] {
        project_with(&format!("stage = [{stages}]\n")).harness(&["plan"]).is(2, fault);
    }
}

#[test]
fn a_command_is_for_the_commit_that_its_author_saw() {
    let mut pull = pull_from(Some("team/lib"));
    pull["head"]["repo"]["pushed_at"] = json!("2026-06-01T12:00:05Z");
    let say = |body: &str, second: u8, flags: &[&str]| {
        let mut event = comment(body);
        event["comment"]["created_at"] = json!(format!("2026-06-01T12:00:0{second}Z"));
        on_event("issue_comment", event, &pull, &[&["--permission", "write"], flags].concat())
    };
    for (body, action) in
        [("/bot skip --comment a", "skip"), ("/bot run", "run"), ("/bot reuse-pipeline", "reuse")]
    {
        assert_does(say(body, 4, &[]).is(2, "again with --commit 111111111111"), "refuse");
        assert_does(&say(body, 5, &[]), "refuse");
        assert_does(&say(body, 6, &[]), action);
        // The repository's latest push was to another branch.
        assert_does(&say(body, 4, &["--pushed", "2026-06-01T12:00:03Z"]), action);
        assert_does(&say(&format!("{body} --commit 1111111"), 4, &[]), action);
        let other = say(&format!("{body} --commit={OLDER}"), 6, &[]);
        assert_does(other.is(2, "but the head is 111111111111"), "refuse");
    }
    say("/bot skip --commit 111 --comment a", 6, &[]).is(2, "at least 7 digits");
    let skip = say("/bot skip --commit `1111111` --comment drops --commit here", 4, &[]);
    assert_eq!(skip.is(0, "").value()["message"], "drops --commit here");
}

#[test]
fn a_new_target_is_a_new_run_and_a_conflict_is_refused() {
    let pull = pull_from(Some("team/lib"));
    let edited = |changes: Value, flags: &[&str]| {
        let event = json!({"action": "edited", "pull_request": pull, "changes": changes});
        on_event("pull_request_target", event, &pull, flags)
    };
    assert_does(&edited(json!({"title": {}}), &[]), "ignore");
    assert_does(&edited(json!({"base": {}}), &[]), "run");
    assert_does(edited(json!({"base": {}}), &["--conflict", "lib.c"]).is(2, "lib.c"), "refuse");
    edited(json!({}), &["--base", "main"]).is(2, "not a commit's full hash");
    edited(json!({}), &["--skipped", "a", "--skipped-by", "b"]).is(2, "only for a merge_group");
}
