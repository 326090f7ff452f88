//! A GoogleTest binary. Each test runs in a process of its own, since an abort leaves no report.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use serde::Deserialize;
use wildmatch::WildMatch;

use super::googletest_output::GoogleTestOutput;
use super::{Adapter, Listing, Report};
use crate::runner::attempt::Attempt;
use crate::runner::environment;
use crate::runner::session::Session;
use crate::supervisor::because;
use harness_triage::error::{At, Result};
use harness_triage::model::{Failure, Kind, Outcome, Results, TestId, TestResult, merge_repeats};

/// Gives each rank its own report in the directory `$0`, and a file that GoogleTest removes after
/// its tests. The file reveals a rank that exits early, even one that writes no report.
const REPORT_FOR_RANK: &str = r#"own=$0/$(uname -n)-$$; : > "$own.xml" && : > "$own.running" &&
TEST_PREMATURE_EXIT_FILE=$own.running exec "$@" "--gtest_output=xml:$own.xml""#;

struct GoogleTest {
    /// All tests in the binary, whatever the suite selects.
    all: Vec<TestId>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    // With other values, the binary would skip most of the tests that it is asked to run.
    session.environment.variables.insert("GTEST_TOTAL_SHARDS".into(), "1".into());
    session.environment.variables.insert("GTEST_SHARD_INDEX".into(), "0".into());
    let selected = names(session, session.runner()?)?;
    let mut unfiltered = session.runner()?;
    unfiltered.arg("--gtest_filter=*");
    let all = names(session, unfiltered)?;
    Ok(Listing {
        unselected: super::unselected(all.clone(), &selected),
        tests: selected.into_iter().map(Into::into).collect(),
        is_complete: true,
        adapter: Box::new(GoogleTest { all }),
    })
}

#[derive(Deserialize)]
struct ListEntry {
    name: String,
    #[serde(default, alias = "testsuites")]
    testsuite: Vec<ListEntry>,
}

/// Reads the listing from a file, since the binary's own output can garble it on standard output.
fn names(session: &Session, mut runner: Command) -> Result<Vec<TestId>> {
    let dir = session.raw_dir()?;
    let file = dir.path().join("tests.json");
    runner.arg("--gtest_list_tests").arg(format!("--gtest_output=json:{}", file.display()));
    session.output_of(runner, "list")?;
    let unlisted = "the command does not list its tests as GoogleTest 1.8.1 and later do";
    let json = std::fs::read(&file).map_err(because(unlisted))?;
    let root: ListEntry =
        serde_json::from_str(&String::from_utf8_lossy(&json)).map_err(because(unlisted))?;
    let tests = root
        .testsuite
        .iter()
        .flat_map(|suite| suite.testsuite.iter().map(|test| TestId::new(&suite.name, &test.name)));
    Ok(tests.collect())
}

fn full_name(id: &TestId) -> String {
    format!("{}.{}", id.classname, id.name)
}

/// A filter is split at `:` and `-`, and has no escapes, so `?` must stand for those.
fn pattern(id: &TestId) -> String {
    full_name(id).replace([':', '-'], "?")
}

impl GoogleTest {
    /// A filter for exactly this test. It excludes the other tests that a `?` would match.
    fn filter(&self, id: &TestId) -> String {
        let fits = |pattern: &str, id: &TestId| WildMatch::new(pattern).matches(&full_name(id));
        let own = pattern(id);
        if !own.contains(['?', '*']) {
            return own;
        }
        let others = self.all.iter().filter(|other| fits(&own, other)).map(pattern);
        let others: Vec<_> = others.filter(|other| !fits(other, id)).collect();
        if others.is_empty() { own } else { format!("{own}-{}", others.join(":")) }
    }

    fn command(&self, attempt: &Attempt, reports: &Path) -> Result<Command> {
        let mut runner = attempt.session.runner()?;
        runner.arg(format!("--gtest_filter={}", self.filter(attempt.id)));
        if attempt.session.suite.launcher.is_empty() {
            runner.arg(format!("--gtest_output=xml:{}/report.xml", reports.display()));
            return Ok(runner);
        }
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", REPORT_FOR_RANK]).arg(reports);
        Ok(environment::with_launcher(shell, &runner))
    }
}

impl Adapter for GoogleTest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let reports = attempt.session.ranks_dir()?;
        let watchers = (attempt.log_checks(), GoogleTestOutput::default());
        let mut process = attempt.start(self.command(attempt, reports.path())?, watchers)?;
        let exit = process.wait(attempt.settings.limit)?;
        let (mut results, mut complete, mut truncated, mut empty) = (Results::new(), 0, 0, 0);
        let files = reports.path().read_dir().at(reports.path())?.flatten().map(|file| file.path());
        for file in files.filter(|file| file.extension().is_some_and(|suffix| suffix == "xml")) {
            let has_ended = !file.with_extension("running").exists();
            match super::read_report(attempt, &file, &process, &exit) {
                Ok(Report { results: read, completeness: Ok(()), .. }) => {
                    complete += 1;
                    results.extend(read);
                }
                // With MPI, it is usual that only the first rank writes a report.
                _ if has_ended && file.metadata().is_ok_and(|file| file.len() == 0) => empty += 1,
                _ => truncated += 1,
            }
        }
        let failed = |kind, message: &str| {
            Outcome::Failed(Failure::new(kind, message, process.failure_text()))
        };
        let verdict = format!("[  FAILED  ] {}", full_name(attempt.id));
        let printed_failure =
            || harness_triage::text::plain(&process.failure_text()).contains(&verdict);
        let at_exit = match exit.code() {
            _ if complete == 0 => attempt.outcome_without_result(&exit, &process),
            // A launcher ends the other ranks when one has failed.
            Some(1) if super::any_failed(&results) => Outcome::NotRun,
            Some(0 | 1) if empty > 0 && !super::any_failed(&results) && printed_failure() => {
                failed(Kind::Failure, "it failed on a rank that writes no report")
            }
            Some(0) if truncated == 0 => Outcome::NotRun,
            // Old releases omit a failed suite set-up from the report. A sanitizer fails at exit.
            Some(1..) => failed(Kind::Error, &format!("the process {exit}")),
            _ => attempt.outcome_without_result(&exit, &process),
        };
        for (_, result) in &mut results {
            match (&mut result.outcome, process.watcher.1.global_skip()) {
                // Only the output has the errors of the ranks without a report.
                (Outcome::Failed(failure), _) if empty > 0 => {
                    let text = Failure::new(failure.kind, "", process.failure_text());
                    Arc::make_mut(failure).text = format!("{}\n{}", failure.text, text.text).into();
                }
                (Outcome::Passed | Outcome::NotRun, Some(why)) => {
                    result.outcome = Outcome::Skipped(why.into())
                }
                _ => {}
            }
        }
        results.push((attempt.id.clone(), TestResult::new(at_exit, 0.0)));
        merge_repeats(&mut results, 0, TestResult::merge_from);
        for (_, result) in results.iter_mut().filter(|(id, _)| id == attempt.id) {
            *result = attempt.conclude(&mut process, result.outcome.clone());
        }
        Ok(results)
    }
}
