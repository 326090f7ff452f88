//! Rust tests. cargo builds the binaries, and each test then runs in a process of its own, so that
//! a crash or a hang is that test's alone.

pub mod build;
mod doc_tests;
mod variables;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

pub use build::{TestBinary, build};

use super::{Adapter, Capture, Listed, Listing, starts_with_any};
use crate::config::Suite;
use crate::runner::attempt::Attempt;
use crate::runner::environment::Environment;
use crate::runner::session::Session;
use crate::supervisor::{self, Process};
use build::{Builder, Built};
use doc_tests::DocTests;
use harness_triage::error::Result;
use harness_triage::model::{Failure, Kind, Outcome, Results, TestId};

/// The prefixes of the options that select a package's targets.
const TARGET_OPTIONS: &str = "--lib --bin --test --example --bench --all-targets";

/// The suite's arguments for cargo, and those for the test binaries.
fn arguments(suite: &Suite) -> (&[String], &[String]) {
    let dashes = suite.args.iter().position(|word| word == "--");
    dashes.map_or((&suite.args, &[]), |at| (&suite.args[..at], &suite.args[at + 1..]))
}

fn has_all_targets(suite: &Suite) -> bool {
    let is_choice = |word: &String| starts_with_any(TARGET_OPTIONS, word);
    !suite.runner_command().iter().chain(arguments(suite).0).any(is_choice)
}

fn is_ignored_flag(word: &str) -> bool {
    matches!(word, "--ignored" | "--include-ignored")
}

/// Neither quiet nor verbose, since the harness parses cargo's lines about targets and tests.
fn cargo_test(suite: &Suite, environment: &Environment) -> Result<Command> {
    let mut words = [&suite.runner_command(), arguments(suite).0].concat();
    words.retain(|word| !matches!(&**word, "-q" | "--quiet" | "-v" | "-vv" | "--verbose"));
    let mut cargo = environment.command(&words)?;
    cargo.env("CARGO_TERM_QUIET", "false");
    Ok(cargo)
}

/// Both streams of a command in their order, without colour codes.
fn printed(process: &Process<Capture>) -> String {
    harness_triage::text::plain(&String::from_utf8_lossy(&process.watcher.0)).into_owned()
}

/// How a test is selected in its binary, and how it reports its outcome.
#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Libtest,
    /// A custom `main` that lists and selects cases as libtest does, and exits with 0 for a pass.
    Cases,
    /// A custom `main` that is one test.
    SingleTest,
}

struct Cargo {
    binaries: Vec<TestBinary>,
    /// For each test, its index in `binaries` and its protocol. Doc tests are listed after these.
    binary_of: Vec<(usize, Protocol)>,
    doc_tests: DocTests,
}

fn built(session: &Session) -> Result<Built> {
    let Session { suite, context, environment, .. } = session;
    let builder = Builder { suite, environment, log: &session.log("build") };
    let Some(pack) = &context.pack else { return builder.build(&context.sink.progress) };
    let binaries = pack.test_binaries(&session.variant.label, &environment.dir)?;
    let has_doc_tests = binaries.iter().any(|binary| binary.with_doc_tests == Some(true));
    if !has_doc_tests && !doc_tests::are_all(suite) {
        return Ok(Built { binaries, doc_tests: Vec::new() });
    }
    environment.find("cargo").map_err(|why| {
        error!(Runner, "doc tests cannot be packed, and {why}; `--tests` in `args` leaves them out")
            .caused_by(why)
    })?;
    Ok(Built { binaries, ..builder.build(&context.sink.progress)? })
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let (suite, Built { binaries, doc_tests }) = (session.suite, built(session)?);
    let (mut tests, mut binary_of, mut unselected) = (Vec::new(), Vec::new(), Vec::new());
    let filters = arguments(suite).1;
    for (index, binary) in binaries.iter().enumerate() {
        let (protocol, all) = match binary.is_one_test {
            false => (Protocol::Libtest, names(session, binary, &[])?),
            true => match cases(session, binary) {
                Some(cases) => (Protocol::Cases, cases),
                None => (Protocol::SingleTest, vec![TestId::new(&binary.classname, "main")]),
            },
        };
        let is_all = filters.is_empty() || protocol == Protocol::SingleTest;
        let selected = if is_all { all.clone() } else { names(session, binary, filters)? };
        unselected.extend(super::unselected(all, &selected));
        tests.extend(selected.into_iter().map(Listed::from));
        binary_of.resize(tests.len(), (index, protocol));
    }
    let (selected, others): (Vec<_>, _) = doc_tests.iter().partition(|test| test.is_selected);
    unselected.extend(others.iter().map(|test| test.id.clone()));
    for test in selected {
        let mut listed = Listed { group: Some(doc_tests::CLASS.into()), ..test.id.clone().into() };
        // Doc tests are compiled as they run, which may start a compiler server.
        listed.own.may_leave_processes = true;
        listed.own.timeout = Some(session.settings(None).limit.max(suite.startup_timeout.0));
        tests.push(listed);
    }
    let is_complete = has_all_targets(suite)
        && !doc_tests::are_all(suite)
        && (session.context.pack.is_none()
            || binaries.iter().all(|binary| binary.with_doc_tests.is_some()));
    let adapter = Box::new(Cargo { binaries, binary_of, doc_tests: DocTests::new(doc_tests) });
    Ok(Listing { tests, unselected, is_complete, adapter })
}

impl Adapter for Cargo {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let Some(&(index, protocol)) = self.binary_of.get(attempt.test) else {
            let result = self.doc_tests.run(attempt, attempt.test - self.binary_of.len())?;
            return Ok(vec![(attempt.id.clone(), result)]);
        };
        let (mut process, exit) =
            attempt.run(test_command(attempt, &self.binaries[index], protocol))?;
        let (output, has_ranks) = (process.log.tail(), !attempt.session.suite.launcher.is_empty());
        let has_summary = protocol == Protocol::Libtest
            || protocol == Protocol::Cases && output.contains("test result: ok. ");
        let outcome = match exit.code() {
            Some(code) if has_summary => {
                outcome(code, &harness_triage::text::plain(&output), has_ranks)
            }
            Some(0) => Some(Outcome::Passed),
            Some(_) => Some(Outcome::Failed(failure(&output, &format!("the process {exit}")))),
            None => None,
        };
        let outcome = outcome.unwrap_or_else(|| attempt.outcome_without_result(&exit, &process));
        Ok(vec![(attempt.id.clone(), attempt.conclude(&mut process, outcome))])
    }
}

/// The command with which cargo would start `binary`.
fn command(session: &Session, binary: &TestBinary) -> Command {
    let mut words = binary.runner.iter().map(Path::new).chain([&*binary.file]);
    let mut command = session.environment.program(words.next().expect("at least the file"));
    command.args(words).current_dir(&binary.package).envs(&binary.variables);
    command.env("CARGO_MANIFEST_DIR", &binary.package);
    command.env("CARGO_MANIFEST_PATH", binary.package.join("Cargo.toml"));
    for dir in binary.library_dirs.iter().rev() {
        let rest = supervisor::variable(&command, "LD_LIBRARY_PATH");
        command.env("LD_LIBRARY_PATH", supervisor::prepend_path(dir, rest));
    }
    command
}

fn names(session: &Session, binary: &TestBinary, filters: &[String]) -> Result<Vec<TestId>> {
    let mut command = command(session, binary);
    command.args(["--list", "--format", "terse"]).args(filters);
    let classname = &binary.classname;
    let read = |line: &str| match line.rsplit_once(": ") {
        Some((name, "test" | "benchmark" | "bench")) => Ok(TestId::new(classname, name)),
        _ => Err(error!(Runner, "{classname} does not list its tests as libtest does: {line:?}")),
    };
    let listed = session.output_of(command, "list")?;
    listed.lines().filter(|line| !line.is_empty()).map(read).collect()
}

/// The cases of a custom `main`, if it lists any. A binary that does not know `--list` would run
/// its test instead, so it is asked only if it contains the options' names.
fn cases(session: &Session, binary: &TestBinary) -> Option<Vec<TestId>> {
    let program = std::fs::read(&binary.file).ok()?;
    let has = |word: &str| memchr::memmem::find(&program, word.as_bytes()).is_some();
    // clap keeps an option's name without its dashes.
    (has("--list") || has("terse") && has("nocapture")).then_some(())?;
    names(session, binary, &[]).ok().filter(|cases| !cases.is_empty())
}

fn test_command(attempt: &Attempt, binary: &TestBinary, protocol: Protocol) -> Command {
    let (mut command, name) = (command(attempt.session, binary), &*attempt.id.name);
    let given = arguments(attempt.session.suite).1.iter();
    match protocol {
        Protocol::Libtest => command.args(["--exact", name, "--nocapture", "--color", "never"]),
        Protocol::Cases => command.args(["--exact", name, "--nocapture"]),
        Protocol::SingleTest => &mut command,
    }
    .args(given.filter(|word| protocol == Protocol::SingleTest || is_ignored_flag(word)));
    command
}

/// An exit code is not enough: a test may have called `exit`.
fn outcome(code: i32, output: &str, has_ranks: bool) -> Option<Outcome> {
    // With a launcher, each rank prints a summary. Otherwise only the last is the test's own.
    let summaries: Vec<_> = output.split("test result: ").skip(1).collect();
    let own =
        if has_ranks { &summaries[..] } else { &summaries[summaries.len().saturating_sub(1)..] };
    let has_summary = |start: &str| own.iter().any(|summary| summary.starts_with(start));
    let lacks_rank = has_ranks && own.len() < output.matches("running 1 test").count();
    match code {
        0 if has_summary("FAILED") || lacks_rank => None,
        0 if has_summary("ok. 1 passed; 0 failed") => Some(Outcome::Passed),
        0 if has_summary("ok. 0 passed; 0 failed; 1 ignored") => {
            let reason = output.lines().find_map(|line| line.split_once(" ... ignored, "));
            Some(Outcome::Skipped(reason.map_or("ignored", |(_, reason)| reason).into()))
        }
        _ => has_summary("FAILED").then(|| {
            let own = output.rsplit_once("\nfailures:\n    ").map_or(output, |(before, _)| before);
            let own = own.trim_end().trim_end_matches("failures:");
            Outcome::Failed(failure(own, &format!("the process exited with code {code}")))
        }),
    }
}

/// The message is the first cause in `output`, or else `exit`.
fn failure(output: &str, exit: &str) -> Arc<Failure> {
    let mut from_panic = output.lines().skip_while(|line| !line.contains(" panicked at "));
    let prefixes = ["Error: ", "note: test did not", "error[E", "error: "];
    let other_cause =
        || output.lines().find(|line| prefixes.iter().any(|start| line.starts_with(start)));
    Failure::new(Kind::Failure, from_panic.nth(1).or_else(other_cause).unwrap_or(exit), output)
}
