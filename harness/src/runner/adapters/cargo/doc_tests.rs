//! Doc tests. rustdoc recompiles a crate's examples at each start, so one joint run covers them
//! all, and each test takes its result from that run.

use std::process::Command;
use std::sync::{LazyLock, Mutex};

use foldhash::{HashMap, HashSet};
use regex::Regex;

use super::{Builder, Capture, arguments, cargo_test, failure, printed};
use crate::config::Suite;
use crate::runner::attempt::Attempt;
use crate::runner::environment::Environment;
use crate::supervisor::{CommandOutput, ExitOutcome, Process, Watcher};
use crate::sync::Locked;
use harness_triage::error::Result;
use harness_triage::model::{Outcome, TestId, TestResult};

pub const CLASS: &str = "doctest";

pub struct DocTest {
    /// It has no line number, so it stays the same when lines move.
    pub id: TestId,
    /// rustdoc's name, like `src/lib.rs - Ring::new (line 12)`.
    name: String,
    /// Whether it passes the suite's filters.
    pub is_selected: bool,
}

/// Whether the suite has only doc tests.
pub fn are_all(suite: &Suite) -> bool {
    suite.runner_command().iter().chain(arguments(suite).0).any(|word| word == "--doc")
}

fn command(suite: &Suite, environment: &Environment, given: &[String]) -> Result<Command> {
    let mut cargo = cargo_test(suite, environment)?;
    let missing = ["--doc", "--no-fail-fast"].into_iter();
    let missing: Vec<_> =
        missing.filter(|option| cargo.get_args().all(|word| word != *option)).collect();
    cargo.args(missing).arg("--").args(given);
    Ok(cargo)
}

/// Skips the crates in `left_out`, which `--doc` runs although they have `doctest = false`.
pub fn list(builder: &Builder, left_out: &[String]) -> Result<Vec<DocTest>> {
    let Builder { suite, environment, .. } = *builder;
    let lacks_library = |CommandOutput(text): &_| text.contains("no library targets found");
    let names = |filters: &[String]| -> Result<Vec<String>> {
        let printed = match builder.output(command(suite, environment, filters)?.arg("--list")) {
            // The library was only a dependency.
            Err(error) if error.source_as().is_some_and(lacks_library) && !are_all(suite) => {
                String::new()
            }
            printed => printed?,
        };
        let (mut names, mut is_wanted) = (Vec::new(), true);
        for line in printed.lines() {
            if let Some(library) = line.trim().strip_prefix("Doc-tests ") {
                is_wanted = !left_out.contains(&library.replace('-', "_"));
            }
            names.extend(line.strip_suffix(": test").filter(|_| is_wanted).map(str::to_owned));
        }
        Ok(names)
    };
    // Numbers come from the unfiltered list, so that no filter changes a name.
    let (mut tests, filters) = (named(names(&[])?), arguments(suite).1);
    if !filters.is_empty() && !tests.is_empty() {
        let chosen: HashSet<_> = names(filters)?.into_iter().collect();
        tests.iter_mut().for_each(|test| test.is_selected = chosen.contains(&test.name));
    }
    Ok(tests)
}

/// An item's later examples are numbered, in the order of their lines.
fn named(mut names: Vec<String>) -> Vec<DocTest> {
    fn split(name: &str) -> (&str, Option<u32>) {
        let (item, line) = name.rsplit_once(" (line ").unwrap_or((name, ""));
        (item.trim_end_matches(" -"), line.split(')').next().and_then(|line| line.parse().ok()))
    }
    names.sort_by(|a, b| (split(a), a).cmp(&(split(b), b)));
    names.dedup();
    let items = names.chunk_by(|a, b| split(a).0 == split(b).0);
    let numbered = items.flat_map(|examples| examples.iter().zip(1..));
    let test = |(name, number): (&String, u32)| {
        let suffix = if number > 1 { format!(" ({number})") } else { String::new() };
        let id = TestId::new(CLASS, &format!("{}{suffix}", split(name).0));
        DocTest { id, name: name.clone(), is_selected: true }
    };
    numbered.map(test).collect()
}

/// An outcome, and what the example printed if it failed.
type Verdict = (Outcome, String);
/// By rustdoc's test name.
type Verdicts = HashMap<String, Verdict>;

pub struct DocTests {
    /// The selected tests come first.
    tests: Vec<DocTest>,
    /// The verdicts that no test has taken yet, with each one's share of the time.
    joint_run: Mutex<Option<(Verdicts, f64)>>,
}

impl DocTests {
    pub fn new(mut tests: Vec<DocTest>) -> Self {
        tests.sort_by_key(|test| !test.is_selected);
        Self { tests, joint_run: Mutex::default() }
    }

    pub fn run(&self, attempt: &Attempt, index: usize) -> Result<TestResult> {
        let name = &self.tests[index].name;
        let ((outcome, output), seconds) = match self.take_from_joint_run(attempt, name)? {
            Some(taken) => taken,
            None => self.run_alone(attempt, name)?,
        };
        let mut checks = attempt.log_checks();
        if !output.is_empty() {
            checks.see(output.as_bytes());
        }
        Ok(checks.apply(TestResult { outcome, seconds, output_bytes: output.len() as u64 }))
    }

    /// `None` if the test is repeated or selected by itself, or if the joint run was cut off.
    fn take_from_joint_run(&self, attempt: &Attempt, name: &str) -> Result<Option<(Verdict, f64)>> {
        let (session, mut joint_run) = (attempt.session, self.joint_run.locked());
        if joint_run.is_none() && !session.context.request.selection.is_narrowed() {
            let log = session.log("doc-tests");
            let (verdicts, process, _) =
                run(&Attempt { log: &log, ..*attempt }, arguments(session.suite).1)?;
            let share = process.seconds() / verdicts.len().max(1) as f64;
            *joint_run = Some((verdicts, share));
        }
        let taken = joint_run.as_mut().and_then(|(all, share)| Some((all.remove(name)?, *share)));
        if let Some(((_, output), _)) = &taken {
            attempt.new_log().add(output.as_bytes());
        }
        Ok(taken)
    }

    fn run_alone(&self, attempt: &Attempt, name: &str) -> Result<(Verdict, f64)> {
        let given = arguments(attempt.session.suite).1.iter();
        let ignored_flags = given.filter(|word| super::is_ignored_flag(word)).cloned();
        let filters: Vec<_> = self.filters(name).into_iter().chain(ignored_flags).collect();
        let (mut verdicts, process, exit) = run(attempt, &filters)?;
        let outcome_without_result =
            || (attempt.outcome_without_result(&exit, &process), process.log.tail());
        Ok((verdicts.remove(name).unwrap_or_else(outcome_without_result), process.seconds()))
    }

    /// rustdoc splits a filter at spaces. So this filters by the name's last word, and skips every
    /// other matching test by a word that only the other name has.
    fn filters(&self, name: &str) -> Vec<String> {
        let last = name.rsplit(' ').next().unwrap_or(name);
        let others = self.tests.iter().filter(|other| other.name.contains(last));
        let words =
            others.filter_map(|other| other.name.split(' ').find(|word| !name.contains(word)));
        std::iter::once(last.to_owned()).chain(words.map(|word| format!("--skip={word}"))).collect()
    }
}

/// If cargo fails and no test does, as when a sanitizer objects at exit, there are no verdicts.
fn run(attempt: &Attempt, filters: &[String]) -> Result<(Verdicts, Process<Capture>, ExitOutcome)> {
    let cargo = command(attempt.session.suite, &attempt.session.environment, filters)?;
    let mut process = attempt.start(cargo, Capture::default())?;
    let exit = process.wait(attempt.settings.limit)?;
    let mut verdicts = verdicts(&printed(&process));
    if exit.code() != Some(0) && !verdicts.values().any(|(outcome, _)| outcome.is_failure()) {
        verdicts.clear();
    }
    Ok((verdicts, process, exit))
}

/// Only tests before a summary count, since the failures' output is printed just before it.
fn verdicts(printed: &str) -> Verdicts {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        let line = r"(?m)^test (.+ \(line \d+\))(?: - [a-z ]+)? \.\.\. (?:(ok)|(ignored)|FAILED)\b";
        Regex::new(line).expect("valid")
    });
    static HEADING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^---- (.+ \(line \d+\))(?: - [a-z ]+)? stdout ----\n").expect("valid")
    });
    let mut outputs = HashMap::default();
    for (heading, rest) in HEADING.captures_iter(printed).zip(HEADING.split(printed).skip(1)) {
        let output = rest.rsplit_once("\nfailures:\n    ").map_or(rest, |(output, _)| output);
        outputs.insert(heading[1].to_owned(), output.trim());
    }
    let mut results: HashMap<String, (TestResult, String)> = HashMap::default();
    let summed_up = printed.rsplit_once("\ntest result: ").map_or("", |(before, _)| before);
    for line in LINE.captures_iter(summed_up) {
        let output = outputs.get(&line[1]).copied().unwrap_or_default();
        let first_line = output.lines().next().unwrap_or("the test failed");
        let outcome = match (line.get(2), line.get(3)) {
            (Some(_), _) => Outcome::Passed,
            (_, Some(_)) => Outcome::Skipped("ignored".into()),
            _ => Outcome::Failed(failure(output, first_line)),
        };
        let unknown = || (TestResult::new(Outcome::NotRun, 0.0), output.to_owned());
        let (result, _) = results.entry(line[1].to_owned()).or_insert_with(unknown);
        result.merge_from(TestResult::new(outcome, 0.0));
    }
    results.into_iter().map(|(name, (result, output))| (name, (result.outcome, output))).collect()
}
