//! Doc tests. rustdoc compiles a crate's examples anew at each start, so one start runs them all,
//! and each test then takes its own result from that.

use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use regex::Regex;

use super::{Printed, arguments, cargo_test, failure, printed_by};
use crate::config::Suite;
use crate::error::Result;
use crate::model::{Outcome, TestId, TestResult};
use crate::process::{Log, Watcher};
use crate::run::attempt::Attempt;
use crate::run::environment::Environment;
use crate::sync::Locked;

pub const CLASS: &str = "doctest";

pub struct DocTest {
    /// Without the line, so that it stays when lines move.
    pub id: TestId,
    /// rustdoc's, like `src/lib.rs - Ring::new (line 12)`.
    name: String,
}

/// Whether the suite has nothing else.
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

/// Those that the suite's filters take, but for the crates `left_out`, which `--doc` would run
/// although they have `doctest = false`.
pub fn list(
    suite: &Suite,
    environment: &Environment,
    log: Log,
    limit: Duration,
    left_out: &[String],
) -> Result<Vec<DocTest>> {
    let mut cargo = command(suite, environment, arguments(suite).1)?;
    let printed = match printed_by(cargo.arg("--list"), log, limit) {
        // The library was only a dependency.
        Err(error) if error.0.contains("no library targets found") && !are_all(suite) => {
            String::new()
        }
        printed => printed?,
    };
    let (mut names, mut is_wanted) = (Vec::new(), true);
    for line in printed.lines() {
        if let Some(library) = line.trim().strip_prefix("Doc-tests ") {
            is_wanted = !left_out.contains(&library.replace('-', "_"));
        }
        names.extend(line.strip_suffix(": test").filter(|_| is_wanted));
    }
    Ok(named(names))
}

/// An item's later examples are numbered, in the order of their lines.
fn named(mut names: Vec<&str>) -> Vec<DocTest> {
    fn split(name: &str) -> (&str, Option<u32>) {
        let (item, line) = name.rsplit_once(" (line ").unwrap_or((name, ""));
        (item.trim_end_matches(" -"), line.split(')').next().and_then(|line| line.parse().ok()))
    }
    names.sort_by_key(|name| (split(name), *name));
    names.dedup();
    let items = names.chunk_by(|a, b| split(a).0 == split(b).0);
    let numbered = items.flat_map(|examples| examples.iter().zip(1..));
    let test = |(name, number): (&&str, u32)| {
        let suffix = if number > 1 { format!(" ({number})") } else { String::new() };
        DocTest {
            id: TestId::new(CLASS, &format!("{}{suffix}", split(name).0)),
            name: name.to_string(),
        }
    };
    numbered.map(test).collect()
}

/// An outcome, and what the example printed if it failed.
type Verdict = (Outcome, String);

pub struct DocTests {
    pub tests: Vec<DocTest>,
    /// The verdicts that no test has taken yet, with each one's share of the time.
    together: Mutex<Option<(HashMap<String, Verdict>, f64)>>,
}

impl DocTests {
    pub fn new(tests: Vec<DocTest>) -> Self {
        Self { tests, together: Mutex::default() }
    }

    /// A test runs alone if it is repeated or chosen by itself, or if the others' run was cut off.
    pub fn run(&self, attempt: &Attempt, place: usize) -> Result<TestResult> {
        let (session, name) = (attempt.session, &self.tests[place].name);
        let given = arguments(session.suite).1;
        let mut together = self.together.locked();
        if together.is_none() && !session.context.request.selection.is_narrowed() {
            let log = session.log("doc-tests");
            let cargo = command(session.suite, &session.environment, given)?;
            let mut process = Attempt { log: &log, ..*attempt }.start(cargo, Printed::default())?;
            process.wait(attempt.settings.limit)?;
            let share = process.seconds() / self.tests.len() as f64;
            *together = Some((verdicts(&process.watcher.text()), share));
        }
        if let Some(((outcome, output), seconds)) =
            together.as_mut().and_then(|(all, share)| Some((all.remove(name)?, *share)))
        {
            let mut checks = attempt.log_checks();
            attempt.new_log().add(output.as_bytes());
            (!output.is_empty()).then(|| checks.see(output.as_bytes()));
            return Ok(checks.apply(TestResult {
                outcome,
                seconds,
                output_bytes: output.len() as u64,
            }));
        }
        drop(together);
        let about_ignored = given.iter().filter(|word| super::is_about_ignored(word)).cloned();
        let filters: Vec<_> = self.filters(name).into_iter().chain(about_ignored).collect();
        let cargo = command(session.suite, &session.environment, &filters)?;
        let mut process = attempt.start(cargo, Printed::default())?;
        let ending = process.wait(attempt.settings.limit)?;
        let (outcome, output) = verdicts(&process.watcher.text())
            .remove(name)
            .unwrap_or_else(|| (attempt.cut_off(&ending, &process), process.log.tail()));
        let mut checks = attempt.log_checks();
        (!output.is_empty()).then(|| checks.see(output.as_bytes()));
        Ok(checks.apply(TestResult {
            outcome,
            seconds: process.seconds(),
            output_bytes: output.len() as u64,
        }))
    }

    /// rustdoc splits a filter at spaces, so this takes the name's last word, and skips each other
    /// test that has it by a word of that one's own.
    fn filters(&self, name: &str) -> Vec<String> {
        let last = name.rsplit(' ').next().unwrap_or(name);
        let others = self.tests.iter().filter(|other| other.name.contains(last));
        let words =
            others.filter_map(|other| other.name.split(' ').find(|word| !name.contains(word)));
        std::iter::once(last.to_owned()).chain(words.map(|word| format!("--skip={word}"))).collect()
    }
}

/// By rustdoc's names. Only a run that came to its summary counts, since the failures' output is
/// printed just before that.
fn verdicts(printed: &str) -> HashMap<String, Verdict> {
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        let line = r"(?m)^test (.+ \(line \d+\))(?: - [a-z ]+)? \.\.\. (?:(ok)|(ignored)|FAILED)\b";
        Regex::new(line).expect("valid")
    });
    static HEADING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^---- (.+ \(line \d+\))(?: - [a-z ]+)? stdout ----\n").expect("valid")
    });
    let outputs: HashMap<_, _> = (HEADING
        .captures_iter(printed)
        .zip(HEADING.split(printed).skip(1)))
    .map(|(heading, rest)| {
        (heading[1].to_owned(), rest.rsplit_once("\nfailures:\n    ").map_or(rest, |(own, _)| own))
    })
    .collect();
    let mut results: HashMap<String, (TestResult, String)> = HashMap::default();
    let summed_up = printed.rsplit_once("\ntest result: ").map_or("", |(before, _)| before);
    for line in LINE.captures_iter(summed_up) {
        let output = outputs.get(&line[1]).map_or("", |output| output.trim());
        let outcome = match (line.get(2), line.get(3)) {
            (Some(_), _) => Outcome::Passed,
            (_, Some(_)) => Outcome::Skipped("ignored".into()),
            _ => {
                Outcome::Failed(failure(output, output.lines().next().unwrap_or("the test failed")))
            }
        };
        let unknown = || (TestResult::new(Outcome::NotRun, 0.0), output.to_owned());
        results
            .entry(line[1].to_owned())
            .or_insert_with(unknown)
            .0
            .absorb(TestResult::new(outcome, 0.0));
    }
    results.into_iter().map(|(name, (result, output))| (name, (result.outcome, output))).collect()
}
