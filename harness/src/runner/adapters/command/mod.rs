//! Any command that writes JUnit XML. It writes to a new file, so a report from an earlier run
//! cannot be taken for this one's.

mod fail_fast;

use std::path::Path;

use super::{Adapter, Listed, Listing, Report, check_exit, record_listing};
use crate::input::tools;
use crate::runner::attempt::Attempt;
use crate::runner::session::Session;
use crate::{config, files};
use fail_fast::{CommandRun, FailFast};
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Outcome, Producer, Results, TestId, TestResult};
use harness_triage::secrets;

const PYTEST_SETTINGS: &str = "pytest.ini pytest.toml pyproject.toml setup.cfg tox.ini";
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

struct CommandSuite {
    listed: Vec<TestId>,
    /// Dropping it at the end of the run removes the raw report.
    _report_dir: tempfile::TempDir,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let dir = session.raw_dir()?;
    let report = dir.path().join("report.xml");
    session.environment.add_late_placeholder(config::REPORT, &report);
    session.environment.variables.insert("HARNESS_REPORT".into(), report.into());
    let lines = match &session.suite.list {
        Some(words) => session.output_of(session.environment.command(words)?, "list")?,
        None => String::new(),
    };
    let read = |line: &str| {
        let (classname, name) = line.split_once('\t').unwrap_or(("", line));
        TestId::new(classname, name)
    };
    let listed: Vec<_> = lines.lines().filter(|line| !line.trim().is_empty()).map(read).collect();
    Ok(Listing {
        tests: vec![Listed::whole_suite(session, listed.clone())],
        unselected: Vec::new(),
        is_complete: !listed.is_empty(),
        adapter: Box::new(CommandSuite { listed, _report_dir: dir }),
    })
}

/// Copies the report to the run directory, with secrets masked.
fn keep_copy(report: &Path, copy: &Path) -> Result<()> {
    let _ = std::fs::remove_file(copy);
    let Ok(raw) = files::read(report) else { return Ok(()) };
    // The text is now UTF-8, whatever encoding the report declared.
    let declaration = raw.starts_with("<?xml").then(|| raw.find("?>")).flatten();
    let body = declaration.map_or(&*raw, |end| &raw[end + 2..]);
    std::fs::create_dir_all(copy.parent().unwrap_or(copy)).at(copy)?;
    std::fs::write(copy, secrets::mask(body)).at(copy)
}

/// The names and texts of the scripts that `words` name, and of pytest's settings files.
fn option_files(session: &Session, words: &[String], producer: &Producer) -> Vec<(String, String)> {
    let settings = PYTEST_SETTINGS.split(' ').filter(|_| *producer == tools::PYTEST);
    let read = |name: &str| {
        let file = session.environment.dir.join(session.environment.expand(name));
        file.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_SCRIPT_BYTES)?;
        let text = std::fs::read_to_string(file).ok()?;
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        Some((name.to_owned(), code.collect::<Vec<_>>().join("\n")))
    };
    words.iter().flat_map(|word| word.split_whitespace()).chain(settings).filter_map(read).collect()
}

impl CommandSuite {
    fn check_continued(&self, session: &Session, report: &Report, output: &str) -> Result<()> {
        let (suite, results) = (session.suite, &report.results);
        let ran = results.iter().filter(|(_, result)| result.outcome.ran()).count();
        let words = suite.runner_with_arguments();
        let variables = suite.env.iter().map(|(name, value)| format!("{name}={value}"));
        let run = CommandRun {
            results,
            producer: &report.producer,
            command: &[words.join(" ")].into_iter().chain(variables).collect::<Vec<_>>().join("\n"),
            files: &option_files(session, &words, &report.producer),
            output,
            has_list: !self.listed.is_empty(),
            has_exact_minimum: suite.minimum >= ran.max(1),
        };
        let advice = "turn fail-fast off, or give the suite a `list`";
        match run.detect() {
            FailFast::Continued => Ok(()),
            FailFast::Stopped(why) => {
                Err(error!(Runner, "the runner may have stopped at a failure: {why}; {advice}"))
            }
            FailFast::Unknown => {
                let advice = "give the suite a `list`, to show that no test was to follow";
                session.warn(format!("the report ends with a failure; {advice}"));
                Ok(())
            }
        }
    }
}

impl Adapter for CommandSuite {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let session = attempt.session;
        let report = &session.environment.placeholders[config::REPORT];
        // A retry must not read the previous attempt's report.
        if report.symlink_metadata().is_ok() {
            std::fs::remove_file(report).at(report)?;
        }
        session.context.sink.progress.line(&format!("{}: running", session.variant.label));
        let (mut process, exit) = attempt.run(session.runner()?)?;
        crate::supervisor::cancel::check()?;
        let copy = session.log("report").with_extension("xml");
        keep_copy(report, &copy)?;
        // Errors name the copy, since the raw report is gone by the time anyone reads them.
        let of_copy = |error: Error| {
            let [report, copy] = [report, &copy].map(|file| files::display_path(file));
            Error::new(error.kind, error.to_string().replace(&report, &copy)).caused_by(error)
        };

        let read = super::read_report(attempt, report, &process, &exit).map_err(of_copy)?;
        let continued = self.check_continued(session, &read, &process.log.tail());
        let (mut results, completeness) =
            (read.results, read.completeness.map_err(of_copy).and(continued));
        let is_complete = completeness.is_ok();
        let exit_check = check_exit(&process, &exit, &results, &session.suite.failure_codes);
        session.record_problem(completeness.and(exit_check));
        let checked = attempt.conclude(&mut process, Outcome::Passed);
        if checked.outcome.is_failure() {
            results.push((TestId::outside_tests(), TestResult::new(checked.outcome, 0.0)));
        }
        // A resume relies on this listing if the record is truncated among the results.
        record_listing(session, results.iter().map(|(id, _)| id.clone()).collect(), is_complete);
        Ok(results)
    }
}
