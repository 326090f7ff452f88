//! A CTest project. CTest lists the tests, and the harness starts each itself, so that it can give
//! a test its own GPUs and override its TIMEOUT. What only CTest can do is left to CTest.

mod arguments;
mod listing;
mod outcome;
mod search;
mod variables;
mod verbose;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::Signal;

use super::{Adapter, Listing, Report, check_exit, read_report};
use crate::runner::attempt::Attempt;
use crate::runner::session::Session;
use crate::supervisor::{Background, ExitOutcome, Process};
use crate::sync::Locked;
use arguments::Arguments;
use harness_triage::error::Result;
use harness_triage::model::{Failure, Kind, Outcome, Results, TestId, TestResult};
use harness_triage::text::regex_escaped;
use listing::Test;
use outcome::OutcomeRules;

const SOME_TESTS_FAILED: i32 = 8;

struct CTest {
    tests: Vec<Test>,
    arguments: Arguments,
    /// The build directory, in which CTest starts.
    dir: PathBuf,
    /// The processes that set-up fixtures have left running for later tests.
    background: Mutex<Vec<(TestId, Background<OutcomeRules>)>>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let tests = list_tests(session, session.runner()?)?;
    let generates_resources =
        |test: &&Test| !test.property("GENERATED_RESOURCE_SPEC_FILE").is_null();
    if let Some(test) = tests.iter().find(generates_resources) {
        let advice = "which needs one CTest for all tests; use a `command` suite";
        bail!(Runner, "{} has GENERATED_RESOURCE_SPEC_FILE, {advice}", test.name);
    }
    let mut arguments = Arguments::new(session.suite.runner_with_arguments());
    let is_complete = !arguments.is_filtered;
    let test_dir = session.environment.expand(arguments.test_dir.as_deref().unwrap_or_default());
    let dir = session.environment.dir.join(test_dir);
    arguments.need_ctest |= has_hooks(&dir);
    // Nearly every project has CMake's default of 25 minutes, which must not raise the suite's
    // limit.
    let of_project = project_timeout(&dir).filter(|own| *own < session.settings(None).limit);
    let mut listed = listing::describe(&tests);
    for (listed, test) in listed.iter_mut().zip(&tests) {
        if test.property("TIMEOUT").is_null() {
            listed.own.timeout = arguments.timeout.or(of_project);
        }
        if arguments.leave_to_ctest(test) {
            // Two CTest processes would hand out the same resources.
            listed.own.locks.push(format!("CTest of {}", session.suite.name()));
        }
    }
    let properties = ["PASS", "FAIL", "SKIP"].map(|kind| format!("{kind}_REGULAR_EXPRESSION"));
    let patterns = tests.iter().flat_map(|test| properties.iter().flat_map(|name| test.list(name)));
    for pattern in patterns.collect::<indexmap::IndexSet<_>>() {
        if search::translate(pattern).is_none() {
            let problem = format!("CTest cannot compile the expression {pattern:?}");
            session.warn(format!("{problem}, so it never matches"));
        }
    }
    let adapter = Box::new(CTest { tests, arguments, dir, background: Mutex::default() });
    Ok(Listing { tests: listed, unselected: Vec::new(), is_complete, adapter })
}

/// Whether CTest would run commands of the project's before or after the tests.
fn has_hooks(dir: &Path) -> bool {
    let read = |name| std::fs::read_to_string(dir.join(name));
    let files = ["CTestCustom.cmake", "CTestCustom.ctest"].into_iter();
    let text: String = files.flat_map(read).collect();
    text.contains("CTEST_CUSTOM_PRE_TEST") || text.contains("CTEST_CUSTOM_POST_TEST")
}

/// The limit for the tests that have no TIMEOUT, which DART_TESTING_TIMEOUT sets.
fn project_timeout(dir: &Path) -> Option<Duration> {
    let read = |name| std::fs::read_to_string(dir.join(name)).ok();
    let settings = read("CTestConfiguration.ini").or_else(|| read("DartConfiguration.tcl"))?;
    let seconds = settings.lines().rev().find_map(|line| line.strip_prefix("TimeOut:"))?;
    listing::parse_time(seconds.trim())
}

/// Like CTest, runs an executable that is neither ELF nor has a `#!` line through the shell.
fn command_for(program: &str, dir: &Path) -> Command {
    let mut start = [0; 4];
    let read = std::fs::File::open(dir.join(program)).and_then(|mut file| file.read(&mut start));
    let is_native = start.starts_with(b"#!") || start == *b"\x7fELF";
    if read.is_err() || is_native || which::which(dir.join(program)).is_err() {
        return Command::new(program);
    }
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"exec "$0" "$@""#]).arg(dir.join(program));
    shell
}

fn list_tests(session: &Session, mut ctest: Command) -> Result<Vec<Test>> {
    ctest.arg("--show-only=json-v1");
    listing::parse(&session.output_of(ctest, "list")?)
}

impl Adapter for CTest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let test = &self.tests[attempt.test];
        let result = match self.arguments.leave_to_ctest(test) {
            _ if test.is("DISABLED") => TestResult::new(Outcome::Skipped("disabled".into()), 0.0),
            true => self.run_through_ctest(attempt)?,
            false => self.run_directly(attempt, test)?,
        };
        Ok(vec![(attempt.id.clone(), result)])
    }

    fn release(&self, session: &Session, thread: Option<usize>) {
        if thread.is_some() {
            return;
        }
        let fixtures = std::mem::take(&mut *self.background.locked());
        for (id, background) in fixtures {
            let Some(mut process) = background.end() else { continue };
            let output_bytes = process.log.bytes;
            let result = TestResult { outcome: Outcome::NotRun, seconds: 0.0, output_bytes };
            let checked = process.watcher.as_mut().apply(result);
            if checked.outcome.is_failure() {
                session.record(&id, &checked);
            }
        }
    }
}

impl CTest {
    fn ctest_for(&self, attempt: &Attempt) -> Result<Command> {
        let mut ctest = attempt.session.environment.command(&self.arguments.unfiltered)?;
        ctest.args(["-R", &format!("^{}$", regex_escaped(&attempt.id.name)), "-FA", ".*"]);
        Ok(ctest)
    }

    fn run_directly(&self, attempt: &Attempt, test: &Test) -> Result<TestResult> {
        let not_started = |message: &str, text: &str| {
            Ok(TestResult::new(Outcome::Failed(Failure::new(Kind::NotStarted, message, text)), 0.0))
        };
        let dir = self.dir.join(test.property("WORKING_DIRECTORY").as_str().unwrap_or("."));
        if let Some(file) = test.list("REQUIRED_FILES").find(|file| !dir.join(file).exists()) {
            let text = format!("Unable to find required file: {file}");
            return not_started("Required Files Missing", &text);
        }
        let mut words = test.command.clone();
        if words.is_empty() {
            // An earlier test may have built the program since.
            let is_same = |again: &Test| {
                again.name == test.name
                    && again.property("WORKING_DIRECTORY") == test.property("WORKING_DIRECTORY")
            };
            let relisted = list_tests(attempt.session, self.ctest_for(attempt)?)?;
            words = relisted.into_iter().find(is_same).map_or(Vec::new(), |again| again.command);
        }
        let Some((program, arguments)) = words.split_first() else {
            return not_started("Unable to find executable", "");
        };
        let mut command = command_for(program, &dir);
        attempt.session.environment.apply_to(command.args(arguments).current_dir(&dir));
        let applied = variables::apply(test, &mut command);
        let rules = match applied.and_then(|()| OutcomeRules::new(test, attempt.log_checks())) {
            Ok(rules) => rules,
            Err(why) => return not_started("Invalid Test Properties", &why.to_string()),
        };
        self.supervise(attempt, attempt.start(command, rules)?, |process, status| {
            Ok(process.watcher.outcome(test, status, &process.log.tail()))
        })
    }

    fn run_through_ctest(&self, attempt: &Attempt) -> Result<TestResult> {
        let dir = attempt.session.ranks_dir()?;
        let (report, mut command) = (dir.path().join("report.xml"), self.ctest_for(attempt)?);
        command.args(["--verbose", "--output-junit"]).arg(&report);
        if self.arguments.timeout.is_none() && !self.arguments.has_preset {
            // The harness's limit must expire first, so that it can gather stacks.
            command.args(["--timeout", &(attempt.settings.limit.as_secs() + 60).to_string()]);
        }
        let process = attempt.start(command, OutcomeRules::behind_ctest(attempt.log_checks()))?;
        self.supervise(attempt, process, |process, status| {
            let exit = ExitOutcome::Exited(status);
            let Report { mut results, completeness, .. } =
                read_report(attempt, &report, process, &exit)?;
            let exit_check = check_exit(process, &exit, &results, &[SOME_TESTS_FAILED]);
            attempt.session.record_problem(completeness.and(exit_check));
            results.retain(|(id, _)| id == attempt.id);
            // With --repeat the report has only the last attempt, so only the output shows a flake.
            let has_failed_once = process.log.tail().lines().any(|line| {
                line.contains(" Test ") && line.contains("***") && line.ends_with(" sec")
            });
            Ok(match results.pop().map_or(Outcome::NotRun, |(_, result)| result.outcome) {
                Outcome::Passed if has_failed_once => Outcome::after_unreported_failure(),
                outcome => outcome,
            })
        })
    }

    /// Waits for a started test. `decide` returns the outcome if its command exits.
    fn supervise(
        &self,
        attempt: &Attempt,
        mut process: Process<OutcomeRules>,
        decide: impl FnOnce(&mut Process<OutcomeRules>, ExitStatus) -> Result<Outcome>,
    ) -> Result<TestResult> {
        let test = &self.tests[attempt.test];
        if let Some(signal) = test.property("TIMEOUT_SIGNAL_NAME").as_str().and_then(signal_named) {
            let grace = listing::time(test.property("TIMEOUT_SIGNAL_GRACE_PERIOD"));
            process.termination = (signal, grace.unwrap_or(process.termination.1));
        }
        let exit = process.wait_for_exit(attempt.settings.limit)?;
        let is_setup = test.has_any("FIXTURES_SETUP");
        match is_setup {
            true => process.drain(),
            false => process.end(),
        }
        let outcome = match exit {
            ExitOutcome::Exited(status) => decide(&mut process, status)?,
            _ => attempt.outcome_without_result(&exit, &process),
        };
        // With these properties, GoogleTest's summary is not what proves a pass.
        let has_other_proof = test.is("WILL_FAIL") || test.has_any("PASS_REGULAR_EXPRESSION");
        let outcome = match (outcome, process.watcher.googletest.lack_of_proof()) {
            (Outcome::Passed, Some(why)) if !has_other_proof => Outcome::Skipped(why.into()),
            (outcome, _) => outcome,
        };
        let result = attempt.conclude(&mut process, outcome);
        if is_setup && !result.outcome.is_failure() {
            self.background.locked().push((attempt.id.clone(), process.keep_in_background()));
        }
        Ok(result)
    }
}

fn signal_named(name: &str) -> Option<Signal> {
    let number = (1..32).find(|number| signal_hook::low_level::signal_name(*number) == Some(name));
    Signal::from_named_raw(number?)
}
