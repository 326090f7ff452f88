//! Rust tests. cargo builds the binaries, and each test then runs in a process of its own, so that
//! a crash or a hang is that test's alone. Doc tests have no binary, so they count as one test.

mod build;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

pub use build::{TestBinary, build};

use super::{Adapter, Listed, Listing};
use crate::config::Suite;
use crate::error::{Error, Result};
use crate::model::{Failure, Kind, Outcome, Results, TestId};
use crate::run::attempt::Attempt;
use crate::run::environment::Environment;
use crate::run::session::Session;

/// The starts of the options that choose among a package's targets.
const TARGET_OPTIONS: [&str; 6] =
    ["--lib", "--bin", "--test", "--example", "--bench", "--all-targets"];

/// The suite's arguments for cargo, and those for the test binaries.
fn arguments(suite: &Suite) -> (&[String], &[String]) {
    let dashes = suite.args.iter().position(|word| word == "--");
    dashes.map_or((&suite.args, &[]), |at| (&suite.args[..at], &suite.args[at + 1..]))
}

fn cargo_test(suite: &Suite, environment: &Environment) -> Result<Command> {
    environment.command(&[&suite.runner_command(), arguments(suite).0].concat())
}

struct Cargo {
    binaries: Vec<TestBinary>,
    /// Each test's binary. The doc tests come after them.
    homes: Vec<usize>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let (suite, context) = (session.suite, session.context);
    let binaries = match &context.pack {
        Some(pack) => pack.test_binaries(&session.variant.label, &session.environment.folder)?,
        None => {
            let binaries = build(
                suite,
                &session.environment,
                &session.log("build"),
                &context.ledger.progress,
            )?;
            add_library_folders(session, &binaries);
            binaries
        }
    };
    let (for_cargo, filters) = arguments(suite);
    let (mut tests, mut homes, mut unselected) = (Vec::new(), Vec::new(), Vec::new());
    for (place, binary) in binaries.iter().enumerate() {
        let selected = names(session, binary, filters)?;
        if !filters.is_empty() {
            unselected.extend(super::unselected(names(session, binary, &[])?, &selected));
        }
        tests.extend(selected.into_iter().map(Listed::from));
        homes.resize(tests.len(), place);
    }
    let all_targets =
        !for_cargo.iter().any(|word| TARGET_OPTIONS.iter().any(|option| word.starts_with(option)));
    let may_have_doc_tests = all_targets && binaries.iter().any(|binary| binary.has_doc_tests);
    if may_have_doc_tests && context.pack.is_none() && lists_doc_tests(session)? {
        let mut doc_tests = Listed::from(TestId::new("", "doc tests"));
        // They are compiled as they run, perhaps by a compiler's server.
        doc_tests.own.may_leave_processes = true;
        doc_tests.own.timeout = Some(session.settings(None).limit.max(suite.startup_timeout.0));
        tests.push(doc_tests);
    }
    let is_complete = all_targets && !(may_have_doc_tests && context.pack.is_some());
    Ok(Listing { tests, unselected, is_complete, adapter: Box::new(Cargo { binaries, homes }) })
}

impl Adapter for Cargo {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let binary = self.homes.get(attempt.test).map(|home| &self.binaries[*home]);
        let (mut process, ending) = attempt.run(match binary {
            Some(binary) => test_command(attempt, binary),
            None => doc_test_command(attempt.session)?,
        })?;
        let output = process.log.tail();
        let outcome = match (binary.filter(|binary| !binary.is_one_test), ending.code()) {
            (Some(_), Some(code)) => {
                outcome(code, &output, !attempt.session.suite.launcher.is_empty())
            }
            (None, Some(0)) => Some(Outcome::Passed),
            (None, Some(_)) => Some(Outcome::Failed(failure(&output))),
            (_, None) => None,
        };
        let outcome = outcome.unwrap_or_else(|| attempt.cut_off(&ending, &process));
        Ok(vec![(attempt.id.clone(), attempt.conclude(&mut process, outcome))])
    }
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

/// As cargo would start it.
fn command(session: &Session, binary: &TestBinary) -> Command {
    let mut words = binary.runner.iter().map(Path::new).chain([&*binary.file]);
    let mut command = session.environment.program(words.next().expect("at least the file"));
    command.args(words);
    command
        .current_dir(&binary.package)
        .env("CARGO_MANIFEST_DIR", &binary.package)
        .envs(&binary.variables);
    command
}

fn names(session: &Session, binary: &TestBinary, filters: &[String]) -> Result<Vec<TestId>> {
    if binary.is_one_test {
        return Ok(vec![TestId::new(&binary.classname, "main")]);
    }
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

fn test_command(attempt: &Attempt, binary: &TestBinary) -> Command {
    let mut command = command(attempt.session, binary);
    let given = arguments(attempt.session.suite).1.iter();
    if binary.is_one_test {
        command.args(given);
        return command;
    }
    let about_ignored =
        given.filter(|word| matches!(word.as_str(), "--ignored" | "--include-ignored"));
    command
        .args(["--exact", &attempt.id.name, "--nocapture", "--color", "never"])
        .args(about_ignored);
    command
}

/// An exit code is not enough: a test may have called `exit`.
fn outcome(code: i32, output: &str, has_ranks: bool) -> Option<Outcome> {
    // Each rank prints a summary. Otherwise only the last is the test's own.
    let summaries: Vec<_> = output.split("test result: ").skip(1).collect();
    let own =
        if has_ranks { &summaries[..] } else { &summaries[summaries.len().saturating_sub(1)..] };
    let has_summary = |start: &str| own.iter().any(|summary| summary.starts_with(start));
    match code {
        0 if has_summary("FAILED")
            || has_ranks && own.len() < output.matches("running 1 test").count() =>
        {
            None
        }
        0 if has_summary("ok. 1 passed; 0 failed") => Some(Outcome::Passed),
        0 if has_summary("ok. 0 passed; 0 failed; 1 ignored") => {
            let reason = output.lines().find_map(|line| line.split_once(" ... ignored, "));
            Some(Outcome::Skipped(reason.map_or("ignored", |(_, reason)| reason).into()))
        }
        _ => has_summary("FAILED").then(|| Outcome::Failed(failure(output))),
    }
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
