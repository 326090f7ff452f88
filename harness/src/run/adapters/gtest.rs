//! A GoogleTest binary. Each test runs in a process of its own, since an abort leaves no report.

use std::path::Path;
use std::process::Command;

use serde::Deserialize;

use super::{Adapter, Listing};
use crate::error::{At, Error, Result};
use crate::model::{Failure, Kind, Outcome, Results, TestId, TestResult, merge_repeats};
use crate::process::Ending;
use crate::run::attempt::Attempt;
use crate::run::environment;
use crate::run::session::Session;

/// Gives each of a launcher's ranks a report of its own, in the folder `$0`. It is there from the
/// start, so that a rank which leaves early is missed.
const REPORT_FOR_RANK: &str =
    r#"own=$0/$(uname -n)-$$.xml; : > "$own" && exec "$@" "--gtest_output=xml:$own""#;

struct GoogleTest;

pub fn list(session: &mut Session) -> Result<Listing> {
    // With these, the binary would pass over most of the tests that it is asked for.
    session.environment.variables.extend(
        [("GTEST_TOTAL_SHARDS", "1"), ("GTEST_SHARD_INDEX", "0")]
            .map(|(name, value)| (name.into(), value.into())),
    );
    let selected = names(session, session.runner()?)?;
    let mut unfiltered = session.runner()?;
    unfiltered.arg("--gtest_filter=*");
    Ok(Listing {
        unselected: super::unselected(names(session, unfiltered)?, &selected),
        tests: selected.into_iter().map(Into::into).collect(),
        is_complete: true,
        adapter: Box::new(GoogleTest),
    })
}

#[derive(Deserialize)]
struct Named {
    name: String,
    #[serde(default, alias = "testsuites")]
    testsuite: Vec<Named>,
}

/// From a file, since what the binary prints can run into the listing on its standard output.
fn names(session: &Session, mut runner: Command) -> Result<Vec<TestId>> {
    let folder = session.context.scratch.new_folder()?;
    let file = folder.path().join("tests.json");
    runner.arg("--gtest_list_tests").arg(format!("--gtest_output=json:{}", file.display()));
    session.output_of(runner, "list")?;
    let unlisted = |why: &dyn std::fmt::Display| {
        Error(format!(
            "the command does not list its tests as GoogleTest 1.8.1 and later do: {why}"
        ))
    };
    let json = std::fs::read(&file).map_err(|error| unlisted(&error))?;
    let all: Named =
        serde_json::from_str(&String::from_utf8_lossy(&json)).map_err(|error| unlisted(&error))?;
    let tests = all
        .testsuite
        .iter()
        .flat_map(|suite| suite.testsuite.iter().map(|test| TestId::new(&suite.name, &test.name)));
    Ok(tests.collect())
}

fn command(attempt: &Attempt, reports: &Path) -> Result<Command> {
    let mut runner = attempt.session.runner()?;
    runner.arg(format!("--gtest_filter={}.{}", attempt.id.classname, attempt.id.name));
    if attempt.session.suite.launcher.is_empty() {
        runner.arg(format!("--gtest_output=xml:{}/report.xml", reports.display()));
        return Ok(runner);
    }
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", REPORT_FOR_RANK]).arg(reports);
    Ok(environment::behind(shell, &runner))
}

impl Adapter for GoogleTest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let reports = attempt.session.context.scratch.new_folder()?;
        let (mut process, ending) = attempt.run(command(attempt, reports.path())?)?;
        let (mut results, mut whole, mut cut_short) = (Results::new(), 0, 0);
        for file in reports.path().read_dir().at(reports.path())?.flatten() {
            match super::read_report(&file.path(), &process, &ending) {
                Ok((read, Ok(()))) => {
                    whole += 1;
                    results.extend(read);
                }
                _ => cut_short += 1,
            }
        }
        let at_exit = match (&ending, ending.code()) {
            _ if whole == 0 => attempt.cut_off(&ending, &process),
            // A launcher ends the other ranks when one has failed.
            (Ending::Exited(_), Some(1)) if super::any_failed(&results) => Outcome::NotRun,
            (_, Some(0)) if cut_short == 0 => Outcome::NotRun,
            // Old releases leave a failed suite set-up out of the report. A sanitizer fails at exit.
            (_, Some(1..)) => Outcome::Failed(Failure::new(
                Kind::Error,
                format!("the process {ending}"),
                process.account(),
            )),
            _ => attempt.cut_off(&ending, &process),
        };
        results.push((attempt.id.clone(), TestResult::new(at_exit, 0.0)));
        merge_repeats(&mut results, 0, TestResult::absorb);
        for (_, result) in results.iter_mut().filter(|(id, _)| id == attempt.id) {
            *result = attempt.conclude(&mut process, result.outcome.clone());
        }
        Ok(results)
    }
}
