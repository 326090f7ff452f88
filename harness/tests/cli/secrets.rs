//! No command writes or prints a secret. All secrets here are made up.

use std::path::Path;

use serde_json::json;

use crate::mocks::{add_nccl, compile};
use crate::support::{Output, Project, failed, fixture, passed, report, shell_suite};

const IN_ENVIRONMENT: &str = "r8Jw2Nq5/Vx7Ld+3Tb9Kf6Hz1Mc4Gy0Ps&Ue2Wa";
const IN_CONFIG: &str = "Zk3Fv8Rn1Xq6Bt4Yh9Dm2Lw7";
const IN_ARGUMENT: &str = "p5Ce0Sg7Uj2Oa9Ix4Eb6Nr1T";
const IN_FACT: &str = "w4Hd9Ql1Ay6Km3Zs8Jo5Vf0C";
/// Known only by its shape, after `hf_`.
const SHAPED: &str = "Qm7xKd2PvR9sLw4TzY8bNc3HfJ6gVa5EuX";
const ALL: [&str; 5] = [IN_ENVIRONMENT, IN_CONFIG, IN_ARGUMENT, IN_FACT, SHAPED];

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    for secret in ALL {
        let pieces = (6..=secret.len()).map(|end| &secret[end - 6..end]);
        if let Some(at) = pieces.filter_map(|piece| text.find(piece)).min() {
            let around = &text.as_bytes()[at.saturating_sub(100)..text.len().min(at + 60)];
            panic!("{place} has a secret: {}", String::from_utf8_lossy(around));
        }
    }
}

/// The names and the contents of all files below `folder`.
#[track_caller]
fn assert_files_clean(folder: &Path) {
    for file in walkdir::WalkDir::new(folder).into_iter().flatten() {
        let place = file.path().display().to_string();
        assert_clean("a file's name", &place);
        if file.file_name() != "harness" {
            let content = std::fs::read(file.path()).unwrap_or_default();
            assert_clean(&place, &String::from_utf8_lossy(&content));
        }
    }
}

/// Runs a command, checks both streams, and gives its exit code.
#[track_caller]
fn harness(project: &Project, variables: &[(&str, &str)], words: &str) -> Output {
    let mut command = project.command(&Vec::from_iter(words.split(' ')));
    command.envs(variables.iter().copied()).env("PYTHONDONTWRITEBYTECODE", "1");
    command.env("GITHUB_STEP_SUMMARY", project.path("made/summary.md"));
    let output = Output::of(command);
    assert_clean(words, &format!("{}{}", output.stdout, output.stderr));
    output
}

/// The flags for every further report.
fn reports(name: &str) -> String {
    let flags =
        ["html", "markdown", "json", "junit"].map(|kind| format!("--{kind} made/{name}.{kind}"));
    flags.join(" ") + " --github"
}

const TESTS: &str = r#"
import base64, json, os, subprocess, textwrap, time, urllib.parse, warnings, pytest

SECRET, SHAPED = os.environ["DEPLOY_TOKEN_CI"], "hf_" + open("shaped").read()

def test_command():
    subprocess.run(["false", "--header", SECRET, os.environ["SERVICE_PASSWORD"]], check=True)

def test_shortened():
    assert SECRET == SECRET[:-1] + "?"

def test_shape():
    assert SHAPED + " and more" == SHAPED + " and less"

def test_environment():
    os.environ.clear()
    os.environ.update(FIRST=SECRET, FILLER="x" * 300, LAST=SECRET)
    try:
        os.environ["MISSING"]
    finally:
        os.environ.update(SAVED)

def test_encoded():
    print(urllib.parse.quote(SECRET, safe=""), json.dumps(SECRET), textwrap.fill(SECRET, 17))
    os.write(1, SECRET[:20].encode()), time.sleep(0.05), os.write(1, SECRET[20:].encode())
    raise ValueError(base64.b64encode(SECRET.encode()).decode() + " is not the commit 9d3c699e1b7a")

def test_skip(record_property):
    record_property("login", SECRET)
    warnings.warn(SECRET)
    pytest.skip(SHAPED)

@pytest.mark.parametrize("token", [SECRET, SHAPED, SHAPED + "2"])
def test_named(token):
    assert token == SECRET, "refused"

SAVED = dict(os.environ)
"#;

#[test]
fn no_command_writes_a_planted_secret() {
    let project = Project::new();
    let script = "echo $1 $DEPLOY_TOKEN_CI; sed \"s/WORD/$1/\" raw.xml > $HARNESS_REPORT; exit 1";
    let rest = format!(
        "env = {{SERVICE_PASSWORD = '{IN_CONFIG}'}}\nfacts = {{api_key = ['cat', 'fact']}}\n\
         [[setup]]\nname = 'fetch'\nrun = [['sh', '-c', 'echo $DEPLOY_TOKEN_CI hf_$(cat shaped)']]\n\
         [[suite]]\nname = 'raw'\nkind = 'command'\nsetup = ['fetch']\n\
         command = ['sh', '-c', {}, '--token', '{IN_ARGUMENT}']\n\
         [[stage]]\nname = 'all'\nsuites = ['py', 'raw']",
        json!(script)
    );
    project.with_pytest(TESTS, &rest).write("shaped", SHAPED).write("fact", IN_FACT);
    project.write("raw.xml", report(&failed("c", "upload", "WORD was refused")));
    project.write("made/known.json", r#"{"tests": {}, "categories": {}}"#);
    project.write(".gitignore", "made\n.pytest_cache\nhistory.sqlite*\n");
    project.git(&["init", "--quiet"]);
    project.git(&["add", "."]);
    project.git(&["commit", "--quiet", "--message", "Start"]);
    let run = |words: &str| harness(&project, &[("DEPLOY_TOKEN_CI", IN_ENVIRONMENT)], words);
    let (known, history) = ("--known made/known.json", "--history made/history.sqlite");

    let fact = format!("--fact login={IN_ENVIRONMENT}");
    run(&format!("run --stage all --out made/run {known} {history} {fact} {}", reports("run")))
        .is(1, "1 passed, 8 unexpected failures")
        .is(1, "is not the commit 9d3c699e1b7a");
    assert_eq!(project.read("made/run/setup/fetch.log"), "*** ***\n");
    let encoded = "cjhKdzJOcTUvVng3TGQrM1RiOUtmNkh6";
    assert!(!project.read("made/run/record.jsonl").contains(&encoded[4..16]));

    run("list --format json").is(0, "test_named[***-");
    run(&format!("run --rerun-failed made/run --out made/again {known} {history}"))
        .is(1, "8 unexpected failures");
    run(&format!("run --shard 1/1 --suite raw --out made/shard {known} {history}")).is(1, "");
    run(&format!("merge made/shard --out made/merged {known} {history} {}", reports("merge")))
        .is(1, "");
    run(&format!("gate made/run {known} {}", reports("gate"))).is(1, "");
    run(&format!("replay made/run {known} {history} {fact} {}", reports("replay"))).is(1, "");
    run("diff made/run made/again").is(0, "");
    run(&format!("history test_command {history}")).is(0, "");
    run(&format!("update made/run --add --write {known} {history}"));
    assert!(project.read("made/known.json").contains("test_named[***-"));
    run("doctor");
    run(&format!("run --token={IN_ARGUMENT} {IN_ENVIRONMENT}")).is(2, "unexpected argument");
    assert_files_clean(&project.path("made"));
}

#[test]
fn a_pack_and_a_benchmark_keep_no_secret() {
    let project = Project::new();
    let step = "[[setup]]\nname = 'build'\nartifact = 'built'\n\
        run = [['sh', '-c', 'echo $DEPLOY_TOKEN_CI; touch built']]\n";
    let suite = shell_suite("s", &passed("c", "t"), "") + "setup = ['build']";
    project.write("harness.toml", format!("cache = 'made/cache'\n{step}{suite}"));
    harness(&project, &[("DEPLOY_TOKEN_CI", IN_ENVIRONMENT)], "pack made/pack").is(0, "Packed");

    add_nccl(&project, "old.so", 22900);
    add_nccl(&project, "new.so", 23000);
    compile(&project, "bench.c", "bench", &["-ldl"]);
    project.write("noise", std::fs::read(fixture("perf/noise-nccl.txt")).unwrap());
    project.write("start", "echo $2; echo $2 > seen; exec ./bench $3 noise row");
    let benchmark = format!("sh start --api-key {IN_ARGUMENT} {{library_file}}");
    harness(&project, &[], &format!("perf --baseline old.so --candidate new.so -- {benchmark}"))
        .is(0, "PASSED");
    assert_eq!(project.read("seen").trim(), IN_ARGUMENT);
    assert_files_clean(&project.path("made"));
}

#[test]
fn raw_reports_and_earlier_run_folders_are_masked_as_they_are_read() {
    let project = Project::new();
    let (token, login) = (format!("hf_{SHAPED}"), format!("https://bot:{IN_CONFIG}@host/a"));
    let rest = format!(
        "<testcase name='skips'><properties><property name='api_token' value='{IN_FACT}'/>\
         </properties><skipped message='no {login}'/></testcase>"
    );
    let cases = failed(&token, &format!("t[{token}]"), &format!("401 for {token} at {login}"));
    project.write("raw.xml", report(&(cases + &rest)));

    // As a harness wrote it that masked nothing.
    project.write(
        "harness.toml",
        shell_suite("s", &failed("c", "t", "401 WORD"), "echo WORD; exit 1"),
    );
    project.harness(&["run", "--shard", "1/1", "--out", "old", "--no-history"]).is(1, "");
    for file in walkdir::WalkDir::new(project.path("old")).into_iter().flatten() {
        if let Ok(text) = std::fs::read_to_string(file.path()) {
            project.write(file.path(), text.replace("WORD", &token));
        }
    }
    project.write("made/known.json", r#"{"tests": {}, "categories": {}}"#);
    let places = "--known made/known.json --history made/history.sqlite";
    let run = |words: &str| harness(&project, &[], words);
    run("history import raw.xml old --history made/history.sqlite").is(0, "2 runs added");
    run(&format!("replay raw.xml old {places} {}", reports("replay"))).is(1, "401 for ***");
    run(&format!("merge old --out made/merged {places} {}", reports("merge"))).is(1, "401 ***");
    run("diff raw.xml old/junit.xml");
    for input in ["raw.xml", "old"] {
        run(&format!("update {input} --add --write {places}")).is(0, "written");
    }
    run(&format!("replay raw.xml old {places}")).is(0, "2 known failures");
    assert_files_clean(&project.path("made"));
}

#[test]
fn a_secret_in_a_ctest_or_in_a_missing_program_is_masked() {
    let project = Project::new();
    let script =
        "printf '%.20s\\033[0m\\n  %s\\n' $LOGIN_TOKEN $(echo $LOGIN_TOKEN | cut -c21-); exit 1";
    let properties = format!("ENVIRONMENT LOGIN_TOKEN={IN_CONFIG}");
    let step = format!("[[setup]]\nname = 'fetch'\nrun = [['fetch --token {IN_ARGUMENT}']]");
    let rest = format!("{step}\n{}setup = ['fetch']", shell_suite("s", "", "true"));
    project.with_ctest(&[("login", script, &properties)], &rest);
    let words = format!("run --out made/run --history made/history.sqlite {}", reports("run"));
    harness(&project, &[], &words).is(1, "1 unexpected failures").is(1, "fetch --token ***");
    harness(&project, &[], "doctor").is(3, "fetch --token ***");
    assert_files_clean(&project.path("made"));
}

#[test]
fn masking_leaves_ordinary_errors_and_names_apart() {
    let project = Project::new();
    let run = |message: &str, words: &str| {
        project.write("raw.xml", report(&failed("c", "test_password_reset", message)));
        harness(&project, &[("DB_PASSWORD", "test_password")], words)
    };
    run("TypeError: tokens: torch.int64", "update raw.xml --add --write").is(0, "written");
    assert!(project.read("known_failures.json").contains("\"test_password_reset\""));
    run("TypeError: tokens: torch.int64", "replay raw.xml").is(0, "1 known failures");
    run("TypeError: tokens: torch.float16", "replay raw.xml").is(1, "torch.float16");
}

#[test]
fn a_key_with_a_made_up_token_still_names_its_test() {
    let project = Project::new();
    let name = |end: &str| format!("test_parse[ghp_{SHAPED}{end}]");
    project.list(json!({name("a"): "c"}));
    for (end, code) in [("a", 0), ("b", 1)] {
        project.write("raw.xml", report(&failed("c", &name(end), "no")));
        project.harness(&["replay", "raw.xml"]).is(code, "");
    }
}
