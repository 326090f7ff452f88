//! One adapter for each test runner. An adapter lists a suite's tests, and then runs them one by
//! one. Selection, scheduling, retries, records and triage are the same for all runners.
//!
//! # Adding a runner
//!
//! A tool that writes JUnit XML needs no code: a suite of `kind = "command"` runs it.
//!
//! 1. In `config/suite.rs`, add a variant to [`Runner`] and its default command to
//!    `Suite::runner_command`. If tests cannot run one by one, add it to `Runner::runs_whole`.
//! 2. Add a module here with `pub fn list(session: &mut Session) -> Result<Listing>`, and an arm
//!    for it in [`list`]. [`Session::runner`] builds the suite's command, and
//!    [`Session::output_of`] runs a listing command. `gtest.rs` is a short example.
//! 3. Implement [`Adapter::run`]. Start the test with [`Attempt::run`], which supervises it, and
//!    pass its outcome through [`Attempt::conclude`], which checks its log and leftover processes.
//!    Report a pass only on proof: without a result, the outcome is [`Attempt::outcome_without_result`]. For JUnit
//!    XML, use [`read_report`] and [`check_exit`].
//! 4. Add variables that filter the runner's tests to [`env_filters`], and its oldest version to
//!    [`oldest_supported`].
//! 5. Add a fixture, and a variant and a `for_runner!` line to `tests/cli/supervision.rs`. Describe
//!    the runner in `docs/harness/reference/runners.md`, and regenerate `schemas/`. To have
//!    `harness init` detect it, see `commands/init.rs`.

pub mod cargo;
mod command;
mod ctest;
pub mod env_filters;
mod googletest_output;
mod gtest;
pub mod launcher;
mod perf;
mod programs;
pub mod pytest;

use std::path::Path;
use std::time::Duration;

use super::attempt::Attempt;
use super::log_checks::LogChecks;
use super::session::Session;
use crate::config::Runner;
use crate::store::record::Event;
use crate::supervisor::{self, ExitOutcome, Process, Watcher};
use harness_triage::error::{Error, Result};
use harness_triage::model::{Producer, Results, TestId};

const HASH_SEED: &str = "PYTHONHASHSEED";
const MAX_OUTPUT: usize = 64 << 20;

pub trait Adapter: Send + Sync {
    /// A test that gets no result counts as not run. After an error, no more of the suite starts.
    fn run(&self, attempt: &Attempt) -> Result<Results>;

    /// Whether the tests must run one at a time, unless the config says otherwise.
    fn is_sequential(&self) -> bool {
        false
    }

    /// Whether the suite has a verdict on all its tests together, which no shard could give.
    fn needs_one_shard(&self) -> bool {
        false
    }

    /// The seconds that a worker takes to start, if tests run in workers.
    fn worker_cost(&self) -> Option<f64> {
        None
    }

    /// Ends the worker of `thread`. With `None`, ends what belongs to no thread, such as fixtures.
    fn release(&self, _session: &Session, _thread: Option<usize>) {}
}

pub struct Listing {
    pub tests: Vec<Listed>,
    /// Tests that the suite's own arguments leave out.
    pub unselected: Vec<TestId>,
    /// Whether `tests` and `unselected` together are all of the suite's tests.
    pub is_complete: bool,
    pub adapter: Box<dyn Adapter>,
}

/// A listed test. It refers to other tests by their indices in [`Listing::tests`].
pub struct Listed {
    pub id: TestId,
    /// If this item stands for a whole suite: the suite's tests, as far as they are known.
    pub covers: Option<Vec<TestId>>,
    pub labels: Vec<String>,
    pub own: RunnerSettings,
    /// The tests of a group run in one shard, and in one worker.
    pub group: Option<String>,
    /// The tests that must end first, if they run at all.
    pub after: Vec<usize>,
    /// The tests that run whenever this one does. The set-ups must not fail.
    pub setups: Vec<usize>,
    pub cleanups: Vec<usize>,
    pub is_fixture: bool,
    /// For a clean-up: the set-ups of its fixtures.
    pub cleans_up_after: Vec<usize>,
}

/// What the runner says that a test needs.
#[derive(Clone, Default)]
pub struct RunnerSettings {
    pub timeout: Option<Duration>,
    pub cpus: Option<usize>,
    pub is_serial: bool,
    pub locks: Vec<String>,
    pub may_leave_processes: bool,
    /// The scheduler's estimate if no earlier time is known.
    pub cost: Option<f64>,
}

impl From<TestId> for Listed {
    fn from(id: TestId) -> Self {
        Self {
            id,
            covers: None,
            labels: Vec::new(),
            own: RunnerSettings::default(),
            group: None,
            after: Vec::new(),
            setups: Vec::new(),
            cleanups: Vec::new(),
            is_fixture: false,
            cleans_up_after: Vec::new(),
        }
    }
}

impl Listed {
    /// The one item of a suite whose tests cannot run one by one.
    fn whole_suite(session: &Session, known_tests: Vec<TestId>) -> Self {
        Self { covers: Some(known_tests), ..TestId::new("", session.suite.name()).into() }
    }

    pub fn ids(&self) -> &[TestId] {
        self.covers.as_deref().unwrap_or(std::slice::from_ref(&self.id))
    }
}

pub fn list(session: &mut Session) -> Result<Listing> {
    if let Some(launcher) = session.suite.launcher.first() {
        let found = session.environment.find(launcher);
        found.map_err(|why| error!(Runner, "the launcher {why}").caused_by(why))?;
    }
    for (name, rest) in env_filters::narrowing() {
        if !session.environment.variables.contains_key(*name) {
            let what = if rest.is_some() { "the options that narrow a run in " } else { "" };
            let advice = "to choose tests, use --filter or the suite's `env`";
            session.warn(format!("the harness ignores {what}the inherited {name}; {advice}"));
        }
    }
    fix_hash_seed(session);
    match session.suite.kind {
        Runner::Cargo => cargo::list(session),
        Runner::Pytest => pytest::list(session),
        Runner::Ctest => ctest::list(session),
        Runner::Gtest => gtest::list(session),
        Runner::Programs => programs::list(session),
        Runner::Command => command::list(session),
        Runner::Perf => perf::list(session),
    }
}

/// The runner's name and its oldest release that works, for `doctor` to check.
pub fn oldest_supported(runner: Runner) -> Option<(&'static str, &'static str)> {
    match runner {
        Runner::Pytest => Some(("pytest", "7.0")),
        Runner::Ctest => Some(("CTest", "3.21")),
        _ => None,
    }
}

/// The hash seed orders Python's sets, and so the tests that are generated from a set. All workers,
/// shards and resumes must therefore have the same seed.
fn fix_hash_seed(session: &mut Session) {
    let is_pytest = session.suite.kind == Runner::Pytest;
    let given = session.environment.variable(HASH_SEED).filter(|seed| !seed.is_empty());
    match given.as_ref().and_then(|seed| seed.to_str()?.parse::<u32>().ok()) {
        // Shards and resumes must agree on their facts.
        Some(seed) if is_pytest => {
            session.add_facts([("hash_seed".into(), seed.to_string())].into())
        }
        _ if given.is_some() && !is_pytest => {}
        _ => drop(session.environment.variables.insert(HASH_SEED.into(), "1".into())),
    }
}

/// Extends `marked` to the set-ups and clean-ups of the marked tests, transitively.
pub fn add_fixtures(tests: &[Listed], marked: &mut [bool]) {
    let mut pending: Vec<_> = (0..tests.len()).filter(|test| marked[*test]).collect();
    while let Some(test) = pending.pop() {
        let fixtures = tests[test].setups.iter().chain(&tests[test].cleanups);
        pending.extend(fixtures.filter(|fixture| !std::mem::replace(&mut marked[**fixture], true)));
    }
}

/// The values of a long option in `words`, as `--option value` or `--option=value`.
fn values_of<'a>(option: &'a str, words: &'a [String]) -> impl Iterator<Item = &'a str> {
    let after = words.windows(2).filter(move |pair| pair[0] == option).map(|pair| &*pair[1]);
    after.chain(words.iter().filter_map(move |word| word.strip_prefix(option)?.strip_prefix('=')))
}

/// Whether `word` is in a space-separated `list`.
fn is_one_of(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

/// Whether `word` starts with an item of a space-separated list.
fn starts_with_any(prefixes: &str, word: &str) -> bool {
    prefixes.split(' ').any(|prefix| word.starts_with(prefix))
}

/// One byte past the limit shows that a command printed too much.
type Capture = supervisor::Capture<{ MAX_OUTPUT + 1 }>;

impl<W> AsMut<LogChecks> for (LogChecks, W) {
    fn as_mut(&mut self) -> &mut LogChecks {
        &mut self.0
    }
}

/// Records the tests of a suite that runs whole, which are known only once it has run.
fn record_listing(session: &Session, selected: Vec<TestId>, is_complete: bool) {
    let complete = is_complete && session.context.has_all_variants(session.suite);
    let (suite, unselected) = (session.variant.label.clone(), Vec::new());
    let listing = Event::Listing { suite, selected, unselected, complete, fingerprint: None };
    session.context.sink.write(listing);
}

fn unexplained(process: &Process<impl Watcher>, exit: &ExitOutcome) -> Error {
    process.explain(&format!("the runner {exit}, which its results do not explain"))
}

/// A runner must exit with 0 if no test failed, and with one of `failure_codes` otherwise.
fn check_exit(
    process: &Process<impl Watcher>,
    exit: &ExitOutcome,
    results: &Results,
    failure_codes: &[i32],
) -> Result<()> {
    match (exit.code(), any_failed(results)) {
        (Some(0), false) => Ok(()),
        (Some(code), true) if failure_codes.contains(&code) => Ok(()),
        _ => Err(unexplained(process, exit)),
    }
}

/// A runner's JUnit report.
struct Report {
    results: Results,
    producer: Producer,
    /// An error if part of the report is missing.
    completeness: Result<()>,
}

/// Reads a JUnit report, and adds the tests' properties to `attempt`.
fn read_report(
    attempt: &Attempt,
    file: &Path,
    process: &Process<impl Watcher>,
    exit: &ExitOutcome,
) -> Result<Report> {
    if !file.exists() {
        return Err(process.explain(&format!("the runner {exit} and wrote no report")));
    }
    let run = crate::input::read_junit(file)?;
    let (mut problems, mut results, mut producer) = (run.problems, Vec::new(), Producer::Unknown);
    for suite in run.suites {
        problems.extend(suite.problems);
        results.extend(suite.results);
        producer = suite.producer;
        let properties = suite.details.into_iter().map(|(id, detail)| (id, detail.properties));
        attempt.properties.borrow_mut().extend(properties);
    }
    let messages = Vec::from_iter(problems.iter().map(|gap| &*gap.message)).join("\n");
    let completeness =
        if problems.is_empty() { Ok(()) } else { Err(error!(InvalidData, "{messages}")) };
    Ok(Report { results, producer, completeness })
}

fn any_failed(results: &Results) -> bool {
    results.iter().any(|(_, result)| result.outcome.is_failure())
}

/// Those of `all` that are not `selected`.
fn unselected(all: Vec<TestId>, selected: &[TestId]) -> Vec<TestId> {
    let selected: std::collections::HashSet<_> = selected.iter().collect();
    all.into_iter().filter(|id| !selected.contains(id)).collect()
}
