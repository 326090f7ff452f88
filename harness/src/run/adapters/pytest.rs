//! pytest, through the plug-in beside this file. When a test hangs or takes the process down, it
//! is blamed and a new process goes on with the rest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use serde::Deserialize;

use crate::error::{At, Error, Result};
use crate::model::{Failure, Kind, Outcome, SKIPPED_MODULE, TestId, TestResult};
use crate::report::{failure_kind, skip_outcome};
use crate::run::process::{Ending, Follower, Log, Process};
use crate::run::session::Session;

const PLUGIN: &str = include_str!("harness_pytest.py");
const SOME_TESTS_FAILED: i32 = 1;

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    Deselected {
        nodes: Vec<String>,
    },
    Collected {
        nodes: Vec<String>,
    },
    /// Under xdist, whose workers do not say what they deselect.
    CollectedByWorker {
        nodes: Vec<String>,
    },
    NotCollected {
        node: String,
        failed: bool,
        message: String,
        text: String,
    },
    Started {
        node: String,
    },
    Phase {
        node: String,
        phase: String,
        outcome: String,
        message: String,
        text: String,
        /// In this phase and those before it.
        output_bytes: u64,
    },
    Finished {
        node: String,
    },
    /// pytest is about to return its own exit code, and not that of an exception.
    Ended,
    InternalError {
        text: String,
    },
}

/// The names that pytest's own XML gives to `dir/file.py::Class::test[a::b]`.
fn test_id(node: &str) -> TestId {
    let (address, parameters) = node.split_at(node.find('[').unwrap_or(node.len()));
    let mut parts: Vec<String> = address.split("::").map(str::to_owned).collect();
    parts[0] = parts[0].strip_suffix(".py").unwrap_or(&parts[0]).replace('/', ".");
    let name = parts.pop().unwrap_or_default() + parameters;
    TestId::new(&parts.join("."), &name)
}

struct Running {
    started: Instant,
    log: Log,
    output_bytes: u64,
    /// `NotRun` until its phases say otherwise.
    outcome: Outcome,
    failed_attempt: Option<Arc<Failure>>,
    will_retry: bool,
}

impl Running {
    fn new(log: &Log) -> Self {
        Self {
            started: Instant::now(),
            log: log.rest(),
            output_bytes: 0,
            outcome: Outcome::NotRun,
            failed_attempt: None,
            will_retry: false,
        }
    }

    fn note(&mut self, phase: &str, outcome: &str, message: String, text: String) {
        let plain = match phase {
            "call" => Kind::Failure,
            "setup" | "teardown" => Kind::Error,
            // xdist reports a worker's death outside the phases.
            _ => Kind::Crash,
        };
        let failure =
            |message: String| Failure::new(failure_kind(plain, "", &message), message, text);
        match (outcome, &mut self.outcome) {
            ("rerun", _) => {
                (self.failed_attempt, self.will_retry) = (Some(failure(message)), true);
                self.outcome = Outcome::NotRun;
            }
            ("failed", Outcome::Failed(first)) => Arc::make_mut(first).absorb(failure(message)),
            ("failed", own) => *own = Outcome::Failed(failure(message)),
            (_, Outcome::Failed(_)) => {}
            ("skipped", own) => {
                *own = self
                    .failed_attempt
                    .take()
                    .map_or_else(|| skip_outcome(&message), Outcome::Failed)
            }
            ("passed", own) if phase == "call" => {
                *own = self.failed_attempt.take().map_or(Outcome::Passed, Outcome::Flaky)
            }
            _ => {}
        }
    }
}

#[derive(Default)]
struct Tracker {
    listed: Option<Vec<String>>,
    deselected: Vec<TestId>,
    done: HashSet<String>,
    running: HashMap<String, Running>,
    /// These two are about the current process.
    any_failed: bool,
    ended: bool,
}

impl Tracker {
    fn apply(&mut self, line: &str, log: &Log, session: &mut Session) -> Result<()> {
        let event = serde_json::from_str(line).map_err(|error| {
            Error(format!("the pytest plug-in wrote an unreadable line: {error}"))
        })?;
        let inexcusable = |message: &str, text| {
            let mut failure = Failure::new(Kind::Error, message, text);
            Arc::make_mut(&mut failure).excusable = false;
            Outcome::Failed(failure)
        };
        match event {
            Event::Deselected { nodes } => {
                self.deselected.extend(nodes.iter().map(|node| test_id(node)))
            }
            Event::Collected { nodes } => {
                let names_tests = session.suite.args.iter().any(|word| word.contains("::"));
                self.list(nodes, !names_tests, session)
            }
            Event::CollectedByWorker { nodes } => self.list(nodes, false, session),
            Event::NotCollected { node, failed, message, text } => {
                self.any_failed |= failed;
                let outcome = match failed {
                    true => inexcusable("collection failure", text),
                    false => Outcome::Skipped(format!("{SKIPPED_MODULE}: {message}").into()),
                };
                session.finish_quietly(test_id(&node), TestResult::new(outcome, 0.0));
            }
            Event::InternalError { text } => {
                let outcome = inexcusable("internal error", text);
                session.finish_quietly(
                    TestId::new("pytest", "internal"),
                    TestResult::new(outcome, 0.0),
                );
            }
            Event::Started { node } => {
                session.progress.running(&test_id(&node));
                // A retry starts again, and so does a test that xdist gives to several workers.
                let test = self.running.entry(node).or_insert_with(|| Running::new(log));
                (test.started, test.will_retry) = (Instant::now(), false);
            }
            Event::Phase { node, phase, outcome, message, text, output_bytes } => {
                let test = self.running.entry(node).or_insert_with(|| Running::new(log));
                test.output_bytes = output_bytes;
                test.note(&phase, &outcome, message, text);
            }
            Event::Ended => self.ended = true,
            Event::Finished { node }
                if self
                    .running
                    .get(&node)
                    .is_some_and(|test| test.will_retry && test.outcome == Outcome::NotRun) => {}
            Event::Finished { node } => {
                if let Some(test) = self.running.remove(&node) {
                    self.finish(node, test, session);
                }
            }
        }
        Ok(())
    }

    fn list(&mut self, nodes: Vec<String>, complete: bool, session: &mut Session) {
        if self.listed.is_none() {
            session.list(
                nodes.iter().map(|node| test_id(node)).collect(),
                std::mem::take(&mut self.deselected),
                complete,
            );
            self.done.extend(nodes.iter().filter(|node| !session.wants(&test_id(node))).cloned());
            self.listed = Some(nodes);
        }
    }

    fn finish(&mut self, node: String, test: Running, session: &mut Session) {
        self.any_failed |= test.outcome.is_failure();
        session.finish(
            test_id(&node),
            TestResult {
                outcome: test.outcome,
                seconds: test.started.elapsed().as_secs_f64(),
                output_bytes: test.output_bytes,
            },
        );
        self.done.insert(node);
    }

    /// Gives a result to the tests that the process's end is due to, and says if there were any.
    fn blame(&mut self, ending: Ending, session: &mut Session) -> bool {
        let before = self.done.len();
        for (node, mut test) in std::mem::take(&mut self.running) {
            let is_bystander =
                ending == Ending::TimedOut && test.started.elapsed() <= session.timeout();
            match (&mut test.outcome, session.cut_off(ending, &test.log)) {
                (Outcome::Failed(_), _) if is_bystander => {}
                // It runs again in the next process, unless that would erase a failure.
                (own, _) if is_bystander => match test.failed_attempt.take() {
                    Some(failure) => *own = Outcome::Failed(failure),
                    None => continue,
                },
                (Outcome::Failed(first), Outcome::Failed(last)) => {
                    Arc::make_mut(first).absorb(last)
                }
                (own, cut_off) => *own = cut_off,
            }
            // pytest-timeout's thread method ends the whole process.
            if let Outcome::Failed(failure) = &mut test.outcome
                && failure.kind == Kind::Crash
                && failure.text.contains("+++ Timeout +++")
            {
                Arc::make_mut(failure).kind = Kind::Timeout;
            }
            self.finish(node, test, session);
        }
        self.done.len() > before
    }
}

pub fn run(session: &mut Session) -> Result<()> {
    let scratch = tempfile::tempdir().at(&std::env::temp_dir())?;
    let [plugin, events, done] =
        ["harness_pytest.py", "events.jsonl", "done.json"].map(|name| scratch.path().join(name));
    std::fs::write(&plugin, PLUGIN).at(&plugin)?;
    session.environment.prepend("PYTHONPATH", scratch.path());
    session.progress.busy(&format!("{}: collecting", session.suite.name()));

    let mut tracker = Tracker::default();
    loop {
        std::fs::write(&events, "").at(&events)?;
        std::fs::write(&done, serde_json::to_string(&tracker.done).at(&done)?).at(&done)?;
        let mut runner = session.runner()?;
        runner.args(["-p", "harness_pytest", "--continue-on-collection-errors"]);
        // The tests that are not wanted are found first, and then pass for done.
        let only_lists = session.only.is_some() && tracker.listed.is_none();
        runner.args(only_lists.then_some("--collect-only"));
        runner
            .env("HARNESS_PYTEST_EVENTS", &events)
            .env("HARNESS_PYTEST_DONE", &done)
            .env("PYTHONUNBUFFERED", "1");
        let mut process = Process::start(runner, &session.log("pytest"), None)?;
        let (mut lines, log) = (Follower::open(&events)?, process.log.clone());
        let mut last_event = Instant::now();
        (tracker.any_failed, tracker.ended) = (false, false);
        let mut follow = || {
            for line in lines.new_lines()? {
                last_event = Instant::now();
                tracker.apply(&line, &log, session)?;
            }
            Ok(match tracker.running.values().map(|test| test.started).min() {
                Some(oldest) => oldest.elapsed() > session.timeout(),
                None => last_event.elapsed() > session.overhead(),
            })
        };
        let ending = process.watch(&mut follow);
        follow()?;
        let ending = ending?;

        let blamed = tracker.blame(ending, session);
        let mut seen = HashSet::new();
        if let Some(node) = tracker.listed.iter().flatten().find(|node| !seen.insert(test_id(node)))
        {
            return Err(Error(format!(
                "two tests are both named {}; check pytest's rootdir",
                test_id(node)
            )));
        }
        if !blamed && (!only_lists || tracker.listed.is_none()) {
            let failure_codes: &[i32] = if tracker.ended { &[SOME_TESTS_FAILED] } else { &[] };
            return super::check_exit(&process, ending, tracker.any_failed, failure_codes);
        }
        if tracker.listed.iter().flatten().all(|node| tracker.done.contains(node)) {
            return Ok(());
        }
    }
}
