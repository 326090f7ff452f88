//! Any command that writes JUnit XML. It writes to a new file in the run folder, so a report
//! from an earlier run cannot be taken for this one's.

use crate::config;
use crate::error::Result;
use crate::run::process::Process;
use crate::run::session::Session;

pub fn run(session: &mut Session) -> Result<()> {
    // There is no way to tell it which tests to run, so all count.
    session.only = None;
    let report = session.logs.join("report.xml");
    session.environment.placeholders.insert(config::REPORT.into(), report.clone());
    session.environment.variables.insert("HARNESS_REPORT".into(), report.clone().into());
    session.progress.busy(&format!("{}: running", session.suite.name()));
    let mut process = Process::start(session.runner()?, &session.log("command"), None)?;
    let ending = process.wait(session.timeout())?;

    let (results, whole) = super::read_report(&report, &process, ending)?;
    let any_failed = super::any_failed(&results);
    session.list(results.iter().map(|(id, _)| id.clone()).collect(), Vec::new(), whole.is_ok());
    results.into_iter().for_each(|(id, result)| session.finish(id, result));
    whole.and(super::check_exit(&process, ending, any_failed, &session.suite.failure_codes))
}
