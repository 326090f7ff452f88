//! Rust tests. cargo builds the binaries, and each test then runs in a process of its own, so that
//! a crash or a hang is that test's alone. Doc tests have no binary, so they count as one test.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Suite;
use crate::error::{At, Error, Result};
use crate::model::{Failure, Kind, Outcome, TestId, TestResult};
use crate::run::environment::Environment;
use crate::run::process::Process;
use crate::run::progress::Progress;
use crate::run::session::{Session, standard_output};

const BUILD_LIMIT: Duration = Duration::from_secs(3600);

/// The starts of the options that choose among a package's targets.
const TARGET_OPTIONS: [&str; 6] =
    ["--lib", "--bin", "--test", "--example", "--bench", "--all-targets"];

#[derive(Clone, Serialize, Deserialize)]
pub struct TestBinary {
    /// The package, and the target unless it is the library. nextest names them alike.
    pub classname: String,
    pub file: PathBuf,
    pub package: PathBuf,
    /// Those of the variables that cargo sets which can be known from outside.
    pub variables: BTreeMap<String, String>,
    pub has_doc_tests: bool,
}

/// The suite's arguments for cargo, and those for the test binaries.
fn arguments(suite: &Suite) -> (&[String], &[String]) {
    let dashes = suite.args.iter().position(|word| word == "--");
    dashes.map_or((&suite.args, &[]), |at| (&suite.args[..at], &suite.args[at + 1..]))
}

fn cargo_test(suite: &Suite, environment: &Environment) -> Result<Command> {
    environment.command(&[&suite.runner_command(), arguments(suite).0].concat())
}

pub fn build(
    suite: &Suite,
    environment: &Environment,
    log: &Path,
    progress: &Progress,
) -> Result<Vec<TestBinary>> {
    progress.busy(&format!("{}: building", suite.name()));
    let mut cargo = cargo_test(suite, environment)?;
    cargo.args(["--no-run", "--message-format=json-render-diagnostics"]);
    let mut binaries = Vec::new();
    for line in standard_output(cargo, log, BUILD_LIMIT)?.lines() {
        let message: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
        let (Some(file), Some(manifest), Some(target), true) = (
            message["executable"].as_str(),
            message["manifest_path"].as_str().map(Path::new),
            message["target"]["name"].as_str(),
            message["profile"]["test"] == true,
        ) else {
            continue;
        };
        let table: toml::Table = crate::text::read(manifest)?.parse().at(manifest)?;
        let package = table
            .get("package")
            .and_then(|package| package.get("name")?.as_str())
            .unwrap_or(target);
        let classname = match message["target"]["kind"][0].as_str() {
            Some("test") => format!("{package}::{target}"),
            Some(kind @ ("bin" | "bench" | "example")) => format!("{package}::{kind}/{target}"),
            _ => package.to_owned(),
        };
        let version = message["package_id"].as_str().and_then(|id| id.rsplit(['@', '#']).next());
        let variables =
            [("CARGO_PKG_NAME", package), ("CARGO_PKG_VERSION", version.unwrap_or_default())];
        binaries.push(TestBinary {
            classname,
            file: file.into(),
            variables: variables.map(|(name, value)| (name.into(), value.into())).into(),
            has_doc_tests: message["target"]["doctest"] == true,
            package: manifest.parent().unwrap_or(manifest).to_owned(),
        });
    }
    binaries.sort_by(|a, b| a.classname.cmp(&b.classname));
    Ok(binaries)
}

pub fn run(session: &mut Session) -> Result<()> {
    let (suite, environment) = (session.suite, &session.environment);
    let binaries = match session.pack {
        Some(pack) => pack.test_binaries(suite.name(), &environment.folder)?,
        None => {
            let binaries = build(suite, environment, &session.log("build"), session.progress)?;
            add_library_folders(session, &binaries);
            binaries
        }
    };
    let (for_cargo, filters) = arguments(suite);
    let (mut tests, mut unselected) = (Vec::new(), Vec::new());
    for binary in &binaries {
        let selected = list(session, binary, filters)?;
        if !filters.is_empty() {
            unselected.extend(super::unselected(list(session, binary, &[])?, &selected));
        }
        tests.extend(selected.into_iter().map(|id| (binary, id)));
    }
    let all_targets =
        !for_cargo.iter().any(|word| TARGET_OPTIONS.iter().any(|option| word.starts_with(option)));
    let may_have_doc_tests = all_targets && binaries.iter().any(|binary| binary.has_doc_tests);
    let doc_tests = (may_have_doc_tests && session.pack.is_none() && lists_doc_tests(session)?)
        .then(|| TestId::new("", "doc tests"));
    let selected = tests.iter().map(|(_, id)| id.clone()).chain(doc_tests.clone()).collect();
    session.list(
        selected,
        unselected,
        all_targets && !(may_have_doc_tests && session.pack.is_some()),
    );
    tests.retain(|(_, id)| session.wants(id));
    for (number, (binary, id)) in tests.into_iter().enumerate() {
        session.progress.running(&id);
        let result = run_test(session, binary, &id, &session.test_log(number, &id))?;
        session.finish(id, result);
    }
    if let Some(id) = doc_tests.filter(|id| session.wants(id)) {
        session.progress.running(&id);
        let result = run_doc_tests(session)?;
        session.finish(id, result);
    }
    Ok(())
}

/// Tests of procedural macros link Rust's standard library dynamically.
fn add_library_folders(session: &mut Session, binaries: &[TestBinary]) {
    let mut rustc = session.environment.program(Path::new("rustc"));
    rustc.args(["--print", "target-libdir"]);
    // Without rustc on PATH, only those tests fail, and they say why.
    let standard =
        session.output_of(rustc, "rustc").ok().map(|folder| PathBuf::from(folder.trim()));
    let built = binaries.first().and_then(|binary| binary.file.parent());
    for folder in standard.as_deref().into_iter().chain(built) {
        session.environment.prepend("LD_LIBRARY_PATH", folder);
    }
}

fn doc_test_command(session: &Session) -> Result<Command> {
    let mut cargo = cargo_test(session.suite, &session.environment)?;
    cargo.args(["--doc", "--"]).args(arguments(session.suite).1);
    Ok(cargo)
}

fn lists_doc_tests(session: &Session) -> Result<bool> {
    let mut cargo = doc_test_command(session)?;
    cargo.arg("--list");
    Ok(session.output_of(cargo, "list")?.lines().any(|line| line.ends_with(": test")))
}

fn run_doc_tests(session: &Session) -> Result<TestResult> {
    let mut process = Process::start(doc_test_command(session)?, &session.log("doc-tests"), None)?;
    // They are compiled as they run.
    let ending = process.wait(session.overhead())?;
    let outcome = match ending.code() {
        Some(0) => Outcome::Passed,
        Some(_) => Outcome::Failed(failure(&process.log.tail())),
        None => session.cut_off(ending, &process.log),
    };
    Ok(process.result(outcome))
}

/// As cargo would start it.
fn command(session: &Session, binary: &TestBinary) -> Command {
    let mut command = session.environment.program(&binary.file);
    command
        .current_dir(&binary.package)
        .env("CARGO_MANIFEST_DIR", &binary.package)
        .envs(&binary.variables);
    command
}

fn list(session: &Session, binary: &TestBinary, filters: &[String]) -> Result<Vec<TestId>> {
    let mut command = command(session, binary);
    command.args(["--list", "--format", "terse"]).args(filters);
    let read = |line: &str| match line.rsplit_once(": ") {
        Some((name, "test" | "benchmark")) => Ok(TestId::new(&binary.classname, name)),
        _ => Err(Error(format!(
            "{} does not list its tests as libtest does: {line:?}",
            binary.classname
        ))),
    };
    session.output_of(command, "list")?.lines().map(read).collect()
}

fn run_test(session: &Session, binary: &TestBinary, id: &TestId, log: &Path) -> Result<TestResult> {
    let mut command = command(session, binary);
    let about_ignored = arguments(session.suite)
        .1
        .iter()
        .filter(|word| matches!(word.as_str(), "--ignored" | "--include-ignored"));
    command.args(["--exact", &id.name, "--nocapture", "--color", "never"]).args(about_ignored);
    let mut process = Process::start(command, log, None)?;
    let ending = process.wait(session.timeout())?;

    let output = process.log.tail();
    // Exit code 0 is not enough: a test may have called `exit`.
    let summary = output.rsplit_once("\ntest result: ").map_or("", |(_, summary)| summary);
    let outcome = match ending.code() {
        Some(0) if summary.starts_with("ok. 1 passed; 0 failed") => Outcome::Passed,
        Some(0) if summary.starts_with("ok. 0 passed; 0 failed; 1 ignored") => {
            let reason = output.lines().find_map(|line| line.split_once(" ... ignored, "));
            Outcome::Skipped(reason.map_or("ignored", |(_, reason)| reason).into())
        }
        Some(101) if summary.starts_with("FAILED") => Outcome::Failed(failure(&output)),
        _ => session.cut_off(ending, &process.log),
    };
    Ok(process.result(outcome))
}

fn failure(output: &str) -> Arc<Failure> {
    let mut from_panic = output.lines().skip_while(|line| !line.contains(" panicked at "));
    let other_cause = || {
        output
            .lines()
            .find(|line| line.starts_with("Error: ") || line.starts_with("note: test did not"))
    };
    let message = from_panic.nth(1).or_else(other_cause).unwrap_or("the test failed");
    let before_summary =
        output.rsplit_once("\nfailures:\n    ").map_or(output, |(before, _)| before);
    Failure::new(Kind::Failure, message, before_summary.trim_end().trim_end_matches("failures:"))
}
