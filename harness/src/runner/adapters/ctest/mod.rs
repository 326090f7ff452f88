//! A CTest project. CTest lists the tests, and the harness starts each itself, so that it can give
//! a test its own GPUs and outrank its TIMEOUT. What only CTest can do is left to CTest.

mod arguments;
mod listing;
mod outcome;
mod search;
mod variables;
mod verbose;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::Signal;

use super::{Adapter, Listing, Report};
use crate::runner::attempt::Attempt;
use crate::runner::session::Session;
use crate::supervisor::{ExitOutcome, Lingering, Process};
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
    /// The build folder, in which CTest starts.
    dir: PathBuf,
    /// What fixtures have started for later tests.
    lingering: Mutex<Vec<(TestId, Lingering<OutcomeRules>)>>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let tests = ask(session, session.runner()?)?;
    if let Some(test) =
        tests.iter().find(|test| !test.property("GENERATED_RESOURCE_SPEC_FILE").is_null())
    {
        let advice = "which needs one CTest for all tests; use a `command` suite";
        bail!(Runner, "{} has GENERATED_RESOURCE_SPEC_FILE, {advice}", test.name);
    }
    let mut arguments = Arguments::new(session.suite.runner_with_arguments());
    let is_complete = !arguments.is_filtered;
    let test_dir = session.environment.expand(arguments.test_dir.as_deref().unwrap_or_default());
    let dir = session.environment.dir.join(test_dir);
    arguments.need_ctest |= has_hooks(&dir);
    // Nearly every project has CMake's 25 minutes here, which must not lengthen the suite's limit.
    let of_project = project_timeout(&dir).filter(|own| *own < session.settings(None).limit);
    let mut listed = listing::describe(&tests);
    for (listed, test) in listed.iter_mut().zip(&tests) {
        if test.property("TIMEOUT").is_null() {
            listed.own.timeout = arguments.timeout.or(of_project);
        }
    }
    let patterns = ["PASS", "FAIL", "SKIP"].map(|kind| format!("{kind}_REGULAR_EXPRESSION"));
    let patterns = tests.iter().flat_map(|test| patterns.iter().flat_map(|name| test.list(name)));
    for pattern in patterns.filter(|own| !search::compiles(own)).collect::<indexmap::IndexSet<_>>()
    {
        session
            .warn(format!("CTest cannot compile the expression {pattern:?}, so it never matches"));
    }
    let adapter = CTest { tests, arguments, dir, lingering: Mutex::default() };
    for (listed, _) in
        listed.iter_mut().zip(&adapter.tests).filter(|(_, test)| adapter.is_left_to_ctest(test))
    {
        // Two CTests would hand out the same resources.
        listed.own.locks.push(format!("CTest of {}", session.suite.name()));
    }
    Ok(Listing { tests: listed, unselected: Vec::new(), is_complete, adapter: Box::new(adapter) })
}

/// Whether CTest would run commands of the project's before or after the tests.
fn has_hooks(dir: &Path) -> bool {
    let read = |name| std::fs::read_to_string(dir.join(name));
    let mut customs = ["CTestCustom.cmake", "CTestCustom.ctest"].into_iter().flat_map(read);
    customs.any(|text| {
        text.contains("CTEST_CUSTOM_PRE_TEST") || text.contains("CTEST_CUSTOM_POST_TEST")
    })
}

/// The limit for the tests that have no TIMEOUT, which DART_TESTING_TIMEOUT sets.
fn project_timeout(dir: &Path) -> Option<Duration> {
    let read = |name| std::fs::read_to_string(dir.join(name)).ok();
    let settings = read("CTestConfiguration.ini").or_else(|| read("DartConfiguration.tcl"))?;
    let seconds = settings.lines().rev().find_map(|line| line.strip_prefix("TimeOut:"))?;
    listing::time(&seconds.trim().parse::<f64>().ok().into())
}

/// CTest gives a program that the kernel cannot start to the shell, as the shell itself does.
fn starter(program: &str, dir: &Path) -> Command {
    let mut start = [0; 4];
    let read = std::fs::File::open(dir.join(program)).and_then(|mut file| file.read(&mut start));
    if read.is_err()
        || start.starts_with(b"#!")
        || start == *b"\x7fELF"
        || which::which(dir.join(program)).is_err()
    {
        return Command::new(program);
    }
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"exec "$0" "$@""#]).arg(dir.join(program));
    shell
}

fn ask(session: &Session, mut ctest: Command) -> Result<Vec<Test>> {
    ctest.arg("--show-only=json-v1");
    listing::parse(&session.output_of(ctest, "list")?)
}

impl Adapter for CTest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let test = &self.tests[attempt.test];
        let result = match self.is_left_to_ctest(test) {
            _ if test.is("DISABLED") => TestResult::new(Outcome::Skipped("disabled".into()), 0.0),
            true => self.run_through_ctest(attempt, test)?,
            false => self.run_directly(attempt, test)?,
        };
        Ok(vec![(attempt.id.clone(), result)])
    }

    fn release(&self, session: &Session, thread: Option<usize>) {
        let lingering = if thread.is_none() {
            std::mem::take(&mut *self.lingering.locked())
        } else {
            Vec::new()
        };
        for (id, mut process) in
            lingering.into_iter().filter_map(|(id, left)| Some((id, left.end()?)))
        {
            let result = TestResult {
                output_bytes: process.log.bytes,
                ..TestResult::new(Outcome::NotRun, 0.0)
            };
            let checked = process.watcher.as_mut().apply(result);
            if checked.outcome.is_failure() {
                session.record(&id, &checked);
            }
        }
    }
}

impl CTest {
    fn is_left_to_ctest(&self, test: &Test) -> bool {
        self.arguments.need_ctest || !test.property("RESOURCE_GROUPS").is_null()
    }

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
            return not_started(
                "Required Files Missing",
                &format!("Unable to find required file: {file}"),
            );
        }
        let mut words = test.command.clone();
        if words.is_empty() {
            // An earlier test may have built the program since.
            let is_same = |again: &Test| {
                again.name == test.name
                    && again.property("WORKING_DIRECTORY") == test.property("WORKING_DIRECTORY")
            };
            words.extend(
                ask(attempt.session, self.ctest_for(attempt)?)?
                    .into_iter()
                    .find(is_same)
                    .into_iter()
                    .flat_map(|again| again.command),
            );
        }
        let Some((program, arguments)) = words.split_first() else {
            return not_started("Unable to find executable", "");
        };
        let mut command = starter(program, &dir);
        attempt.session.environment.give_to(command.args(arguments).current_dir(&dir));
        let judge = match variables::apply(test, &mut command)
            .and_then(|()| OutcomeRules::new(test, attempt.log_checks()))
        {
            Ok(judge) => judge,
            Err(why) => return not_started("Invalid Test Properties", &why.to_string()),
        };
        self.supervise(attempt, test, (command, judge), |process, status| {
            let output = process.log.tail();
            Ok(process.watcher.outcome(test, status, &output))
        })
    }

    fn run_through_ctest(&self, attempt: &Attempt, test: &Test) -> Result<TestResult> {
        let dir = attempt.session.ranks_dir()?;
        let (report, mut command) = (dir.path().join("report.xml"), self.ctest_for(attempt)?);
        command.args(["--verbose", "--output-junit"]).arg(&report);
        if self.arguments.timeout.is_none() && !self.arguments.has_preset {
            // The harness's own limit comes first, and gathers evidence.
            command.args(["--timeout", &(attempt.settings.limit.as_secs() + 60).to_string()]);
        }
        self.supervise(
            attempt,
            test,
            (command, OutcomeRules::behind_ctest(attempt.log_checks())),
            |process, status| {
                let ending = ExitOutcome::Exited(status);
                let Report { mut results, whole, .. } =
                    super::read_report(attempt, &report, process, &ending)?;
                attempt.session.check_proof(whole.and(super::check_exit(
                    process,
                    &ending,
                    &results,
                    &[SOME_TESTS_FAILED],
                )));
                results.retain(|(id, _)| id == attempt.id);
                // With --repeat the report has only the last attempt, so the output alone shows a flake.
                let has_failed_once = process.log.tail().lines().any(|line| {
                    line.contains(" Test ") && line.contains("***") && line.ends_with(" sec")
                });
                Ok(match results.pop().map_or(Outcome::NotRun, |(_, result)| result.outcome) {
                    Outcome::Passed if has_failed_once => Outcome::after_unreported_failure(),
                    outcome => outcome,
                })
            },
        )
    }

    /// `decide` gives the outcome if the command exits.
    fn supervise(
        &self,
        attempt: &Attempt,
        test: &Test,
        (command, judge): (Command, OutcomeRules),
        decide: impl FnOnce(&mut Process<OutcomeRules>, std::process::ExitStatus) -> Result<Outcome>,
    ) -> Result<TestResult> {
        let mut process = attempt.start(command, judge)?;
        if let Some(signal) = test.property("TIMEOUT_SIGNAL_NAME").as_str().and_then(signal_named) {
            let grace = listing::time(test.property("TIMEOUT_SIGNAL_GRACE_PERIOD"));
            process.farewell = (signal, grace.unwrap_or(process.farewell.1));
        }
        let ending = process.wait_for_exit(attempt.settings.limit)?;
        let is_setup = test.list("FIXTURES_SETUP").next().is_some();
        if is_setup {
            process.drain()
        } else {
            process.end()
        }
        let outcome = match ending {
            ExitOutcome::Exited(status) => {
                match (decide(&mut process, status)?, process.watcher.googletest.lack_of_proof()) {
                    // These properties ask for another proof.
                    (Outcome::Passed, Some(why))
                        if !test.is("WILL_FAIL")
                            && test.list("PASS_REGULAR_EXPRESSION").next().is_none() =>
                    {
                        Outcome::Skipped(why.into())
                    }
                    (outcome, _) => outcome,
                }
            }
            _ => attempt.cut_off(&ending, &process),
        };
        let result = attempt.conclude(&mut process, outcome);
        if is_setup && !result.outcome.is_failure() {
            self.lingering.locked().push((attempt.id.clone(), process.linger()));
        }
        Ok(result)
    }
}

fn signal_named(name: &str) -> Option<Signal> {
    Signal::from_named_raw(
        (1..32).find(|number| signal_hook::low_level::signal_name(*number) == Some(name))?,
    )
}
