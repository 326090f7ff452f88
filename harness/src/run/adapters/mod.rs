//! One module for each runner. Each lists its tests, runs them, and gives the session their
//! results. An error means that the results are no proof.

pub mod cargo;
mod command;
mod ctest;
mod gtest;
mod pytest;

use std::path::Path;

use super::process::{Ending, Process};
use super::session::Session;
use crate::config::Runner;
use crate::error::{Error, Result};
use crate::model::{Results, TestId};

pub fn run(session: &mut Session) -> Result<()> {
    match session.suite.kind {
        Runner::Cargo => cargo::run(session),
        Runner::Pytest => pytest::run(session),
        Runner::Ctest => ctest::run(session),
        Runner::Gtest => gtest::run(session),
        Runner::Command => command::run(session),
    }
}

/// A runner must exit with 0 if no test failed, and with one of `failure_codes` otherwise.
fn check_exit(
    process: &Process,
    ending: Ending,
    any_failed: bool,
    failure_codes: &[i32],
) -> Result<()> {
    match ending.code() {
        Some(code) if any_failed && failure_codes.contains(&code) || !any_failed && code == 0 => {
            Ok(())
        }
        _ => Err(process
            .log
            .explain(&format!("the runner {ending}, which its results do not explain"))),
    }
}

/// The results in a runner's report, and whether the report was whole.
fn read_report(report: &Path, process: &Process, ending: Ending) -> Result<(Results, Result<()>)> {
    if !report.exists() {
        return Err(process.log.explain(&format!("the runner {ending} and wrote no report")));
    }
    let run = crate::report::read_junit(report)?;
    let mut problems = run.problems;
    let mut results = Vec::new();
    for suite in run.suites {
        problems.extend(suite.problems);
        results.extend(suite.results);
    }
    Ok((results, if problems.is_empty() { Ok(()) } else { Err(Error(problems.join("\n"))) }))
}

fn any_failed(results: &Results) -> bool {
    results.iter().any(|(_, result)| result.outcome.is_failure())
}

/// Those of `all` that are not `selected`.
fn unselected(all: Vec<TestId>, selected: &[TestId]) -> Vec<TestId> {
    let selected: std::collections::HashSet<_> = selected.iter().collect();
    all.into_iter().filter(|id| !selected.contains(id)).collect()
}
