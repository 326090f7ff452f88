//! A GoogleTest binary. Each test runs in a process of its own, since an abort leaves no report.

use std::process::Command;

use crate::error::Result;
use crate::model::{Failure, Kind, Outcome, TestId, TestResult};
use crate::run::process::Process;
use crate::run::session::Session;

pub fn run(session: &mut Session) -> Result<()> {
    let mut selected = list(session, session.runner()?)?;
    let mut unfiltered = session.runner()?;
    unfiltered.arg("--gtest_filter=*");
    let unselected = super::unselected(list(session, unfiltered)?, &selected);
    session.list(selected.clone(), unselected, true);
    selected.retain(|id| session.wants(id));
    for (number, id) in selected.into_iter().enumerate() {
        session.progress.running(&id);
        let log = session.test_log(number, &id);
        let report = log.with_extension("xml");
        let mut runner = session.runner()?;
        runner
            .arg(format!("--gtest_filter={}.{}", id.classname, id.name))
            .arg(format!("--gtest_output=xml:{}", report.display()));
        let mut process = Process::start(runner, &log, None)?;
        let ending = process.wait(session.timeout())?;

        let Ok((results, Ok(()))) = super::read_report(&report, &process, ending) else {
            session.finish(id, process.result(session.cut_off(ending, &process.log)));
            continue;
        };
        let any_failed = super::any_failed(&results);
        let at_exit = match ending.code() {
            Some(0) => None,
            Some(1) if any_failed => None,
            // Old releases leave a failed suite set-up out of the report. A sanitizer fails at exit.
            Some(_) => Some(Outcome::Failed(Failure::new(
                Kind::Error,
                format!("the process {ending}"),
                process.log.tail(),
            ))),
            None => Some(session.cut_off(ending, &process.log)),
        };
        for (reported, mut result) in results {
            result.output_bytes = process.log.bytes();
            match at_exit.clone().filter(|_| reported == id) {
                None => session.finish(reported, result),
                // Both go in the record, where any failure stands.
                Some(outcome) => {
                    session.finish_quietly(reported.clone(), result);
                    session.finish(reported, TestResult::new(outcome, 0.0));
                }
            }
        }
    }
    Ok(())
}

/// The listing has each suite as `Name.`, its tests indented, and parameters as `  # comments`.
fn list(session: &Session, mut runner: Command) -> Result<Vec<TestId>> {
    runner.arg("--gtest_list_tests");
    let output = session.output_of(runner, "list")?;
    let (mut suite, mut tests) = (None, Vec::new());
    for line in output.lines().filter_map(|line| line.split("  # ").next()) {
        match line.strip_prefix("  ") {
            Some(name) => tests.extend(suite.map(|suite| TestId::new(suite, name))),
            None => suite = line.strip_suffix('.').filter(|name| !name.contains(' ')),
        }
    }
    Ok(tests)
}
