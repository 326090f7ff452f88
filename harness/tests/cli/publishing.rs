//! `--markdown`, `--json` and `--github`, and what all report files share.

use serde_json::json;

use crate::support::{Output, Project, failed, passed, report, shell_suite, torch_rename};

const MIB: usize = 1 << 20;

/// 300 long failures of as many signatures, 3,000 stale keys, an orphan and a lost report.
fn flood() -> Project {
    let word =
        |n: usize| n.to_string().bytes().map(|digit| (digit + 55) as char).collect::<String>();
    let case = |n| failed("c", &format!("t{n}"), &format!("{} {}", word(n), "ü ".repeat(200)));
    let stale = (0..3000).map(|n| (format!("a_key_that_matches_nothing_{n}"), json!("c")));
    let list =
        json!({"tests": serde_json::Map::from_iter(stale), "categories": {"c": "", "unused": ""}});
    let project = Project::new();
    project.write("known_failures.json", list.to_string()).write("lost.xml", "");
    project.write("run.xml", report(&(0..300).map(case).collect::<String>()));
    project
}

fn on_github(project: &Project, arguments: &[&str]) -> Output {
    let mut command = project.command(&[arguments, &["--github"]].concat());
    command.env("GITHUB_STEP_SUMMARY", "summary.md");
    Output::of(command)
}

/// The lines that GitHub's runner takes for commands.
fn commands(output: &Output) -> Vec<&str> {
    let lines =
        [&output.stdout, &output.stderr].into_iter().flat_map(|text| text.split(['\n', '\r']));
    lines.filter(|line| line.trim_start().starts_with("::") || line.contains("##[")).collect()
}

#[test]
fn files_hold_what_the_formats_print() {
    let (project, [run, list, _]) = (Project::new(), torch_rename());
    let replay =
        |rest: &[&str]| project.harness(&[&["replay", &run, "--known", &list], rest].concat());
    let output = replay(&["--markdown", "new/v.md", "--json", "v.json"]);
    assert_eq!((output.code, output.stdout), (1, replay(&[]).stdout));
    assert_eq!(project.read("new/v.md"), replay(&["--format", "markdown"]).stdout);
    assert_eq!(project.read("v.json"), replay(&["--format", "json"]).stdout);
}

#[test]
fn run_and_merge_write_files_into_their_new_folders() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), ""));
    project
        .harness(&["run", "--shard", "1/1", "--out", "a", "--markdown", "a/v.md"])
        .is(0, "PASSED");
    project.harness(&["merge", "a", "--out", "b", "--markdown", "b/v.md"]).is(0, "PASSED");
    assert_eq!([project.read("a/v.md"), project.read("b/v.md")], ["## 1 passed -> PASSED\n"; 2]);
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_tests() {
    let project = Project::new();
    project.write("harness.toml", shell_suite("s", &passed("c", "t"), "touch ran"));
    let run = |rest: &[&str]| project.harness(&[&["run"], rest].concat());
    run(&["--json", "."]).is(2, "--json .: this is a directory");
    run(&["--junit", "new/"]).is(2, "--junit new/: this is a directory");
    run(&["--markdown", "harness.toml/v.md"]).is(2, "harness.toml is not a directory");
    run(&["--markdown", "v", "--json", "./v"]).is(2, "--json ./v: --markdown names this file too");
    assert!(!project.path("ran").exists());
    run(&["--json", "/dev/full"]).is(2, "/dev/full: No space left");
}

#[test]
fn an_earlier_verdict_does_not_outlive_a_command_that_has_none() {
    let project = Project::new();
    let replay = ["replay", "run.xml", "--markdown", "md", "--json", "json", "--junit", "xml"];
    let left = || ["md", "json", "xml"].map(|name| project.path(name).exists());
    project.write("run.xml", report(&passed("c", "t"))).harness(&replay).is(0, "PASSED");
    assert_eq!(left(), [true; 3]);
    project.write("known_failures.json", "{").harness(&replay).is(2, "known_failures.json");
    assert_eq!(left(), [false; 3]);
}

#[test]
fn markdown_fits_a_comment_and_keeps_the_notes() {
    let project = flood();
    let replay = ["replay", "run.xml", "lost.xml", "--deny", "orphan", "--format", "markdown"];
    let output = project.harness(&[&replay[..], &["--markdown", "v.md"]].concat());
    assert_eq!(project.read("v.md"), output.stdout);
    assert!((50_000..=64_536).contains(&output.stdout.len()), "{}", output.stdout.len());
    assert!(output.stdout.starts_with("## 300 unexpected failures -> FAILED\n"));
    output
        .is(1, "### Forbidden by --deny (1)\n\n- ` orphan `")
        .is(1, "lost.xml: it is empty")
        .is(1, "` unused `");
    output.is(1, "(300, in 300 groups)").is(1, "`--json` and `--format json` leave nothing out");

    let output = project.harness(&["replay", "run.xml", "--format", "markdown"]);
    let shown = output.stdout.matches("- ` a_key_that").count();
    output.is(1, "match no test (3000)").is(1, &format!("All but the first {shown} are left out"));
}

#[test]
fn github_gets_a_summary_and_annotations() {
    let (project, [run, list, mended]) = (Project::new(), torch_rename());
    project.write("summary.md", "earlier");
    let output = on_github(&project, &["replay", &run, "--known", &list, "--markdown", "v.md"]);
    assert_eq!(project.read("summary.md"), format!("earlier\n\n{}", project.read("v.md")));
    insta::assert_snapshot!(output.is(1, "-> FAILED").stderr);
    let output = on_github(&project, &["replay", &run, "--known", &mended]);
    assert!(!output.is(0, "::notice title=Verdict::").stderr.contains("::error"));
}

#[test]
fn the_reasons_of_a_verdict_come_within_githubs_ten_errors() {
    let output = on_github(&flood(), &["replay", "run.xml", "lost.xml", "--deny", "orphan"]);
    assert_eq!(commands(&output).iter().filter(|line| line.starts_with("::error")).count(), 10);
    output
        .is(1, "FAILED%0AGitHub shows 10 annotations")
        .is(1, "::error title=Forbidden by --deny (1)::orphan");
    output.is(1, "::error title=No proof (2)::lost.xml: it is empty");
}

#[test]
fn the_summary_takes_only_the_room_that_is_left() {
    let (project, replay) = (flood(), ["replay", "run.xml"]);
    on_github(project.write("summary.md", "x".repeat(MIB - 5000)), &replay).is(1, "FAILED");
    let summary = project.read("summary.md");
    assert!(summary.len() <= MIB && summary.contains("x\n\n## 300 unexpected failures"));

    on_github(project.write("summary.md", "x".repeat(MIB - 9)), &replay)
        .is(1, "warning: the step summary lacks the verdict: summary.md: it is at GitHub's limit");
    assert_eq!(project.read("summary.md").len(), MIB - 9);

    let mut elsewhere = project.command(&["replay", "run.xml", "--github"]);
    elsewhere.env_remove("GITHUB_STEP_SUMMARY");
    Output::of(elsewhere).is(1, "GITHUB_STEP_SUMMARY is not set").is(1, "::error title=Verdict");
}

#[test]
fn names_and_messages_are_never_workflow_commands() {
    let project = Project::new();
    let name = "t ##[warning]a&#13;::warning::b&#10;::warning::c %0A";
    let text = "::warning::d&#10;  ::warning::e&#10;##[warning]f";
    let case = format!("<testcase name='{name}'><failure>{text}</failure></testcase>");
    project.write("harness.toml", shell_suite("s", &case, "exit 1") + "minimum = 1");
    for format in ["text", "markdown", "json"] {
        let output = on_github(&project, &["run", "--format", format]);
        let starts: Vec<_> = commands(&output).iter().map(|line| line.split("::").nth(1)).collect();
        let ours = ["error title=Verdict", "error title=Unexpected failure"].map(Some);
        assert_eq!(starts, ours, "{output:#?}");
        output.is(1, r"t ##\[warning]a\r::warning::b\n::warning::c %250A");
    }
    let name = &project.json(&["run"]).value()["tests"][0]["name"];
    assert_eq!(name, "t ##[warning]a\r::warning::b\n::warning::c %0A");
}
