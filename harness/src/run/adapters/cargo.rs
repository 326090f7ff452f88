//! Rust tests. cargo builds the binaries, and each test then runs in a process of its own, so that
//! a crash or a hang is that test's alone. Doc tests have no binary, and are not run.

use std::path::{Path, PathBuf};
use std::process::Command;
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

#[derive(Serialize, Deserialize)]
pub struct TestBinary {
    /// The package, and the target unless it is the library. nextest names them alike.
    pub classname: String,
    pub file: PathBuf,
    pub package: PathBuf,
}

/// The suite's arguments for cargo, and those for the test binaries.
fn arguments(suite: &Suite) -> (&[String], &[String]) {
    let dashes = suite.args.iter().position(|word| word == "--");
    dashes.map_or((&suite.args, &[]), |at| (&suite.args[..at], &suite.args[at + 1..]))
}

pub fn build(
    suite: &Suite,
    environment: &Environment,
    log: &Path,
    progress: &Progress,
) -> Result<Vec<TestBinary>> {
    progress.busy(&format!("{}: building", suite.name()));
    let mut cargo = environment.command(&[&suite.runner_command(), arguments(suite).0].concat())?;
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
        binaries.push(TestBinary {
            classname,
            file: file.into(),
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
        None => build(suite, environment, &session.log("build"), session.progress)?,
    };
    let (mut tests, mut unselected) = (Vec::new(), Vec::new());
    for binary in &binaries {
        let selected = list(session, binary, arguments(suite).1)?;
        unselected.extend(super::unselected(list(session, binary, &[])?, &selected));
        tests.extend(selected.into_iter().map(|id| (binary, id)));
    }
    session.list(tests.iter().map(|(_, id)| id.clone()).collect(), unselected, true);
    for (number, (binary, id)) in tests.into_iter().enumerate() {
        session.progress.running(&id);
        let result = run_test(session, binary, &id, &session.test_log(number, &id))?;
        session.finish(id, result);
    }
    Ok(())
}

/// As cargo would start it.
fn command(session: &Session, binary: &TestBinary) -> Command {
    let mut command = session.environment.program(&binary.file);
    command.current_dir(&binary.package).env("CARGO_MANIFEST_DIR", &binary.package);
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
    let seconds = process.started.elapsed().as_secs_f64();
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
    Ok(TestResult { outcome, seconds })
}

fn failure(output: &str) -> Box<Failure> {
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
