//! Any command that writes JUnit XML. It writes to a new file, so a report from an earlier run
//! cannot be taken for this one's.

mod fail_fast;

use std::path::Path;

use super::{Adapter, Listed, Listing, Report, check_exit, record_listing};
use crate::input::tools;
use crate::runner::attempt::Attempt;
use crate::runner::session::Session;
use crate::{config, files};
use fail_fast::{Evidence, Finding};
use harness_triage::error::{At, Error, Result};
use harness_triage::model::{Outcome, Producer, Results, TestId, TestResult};
use harness_triage::secrets;

const PYTEST_SETTINGS: &str = "pytest.ini pytest.toml pyproject.toml setup.cfg tox.ini";
const LONGEST_SCRIPT: u64 = 1 << 20;

struct Whole {
    listed: Vec<TestId>,
    /// It holds the report, and goes with the run.
    _folder: tempfile::TempDir,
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
        adapter: Box::new(Whole { listed, _folder: dir }),
    })
}

/// Keeps the report in the run folder, without secrets.
fn keep_copy(report: &Path, copy: &Path) -> Result<()> {
    let _ = std::fs::remove_file(copy);
    let Ok(raw) = files::read(report) else { return Ok(()) };
    // It is now UTF-8, whatever it declared.
    let declaration = raw.starts_with("<?xml").then(|| raw.find("?>")).flatten();
    let body = declaration.map_or(&*raw, |end| &raw[end + 2..]);
    std::fs::create_dir_all(copy.parent().unwrap_or(copy)).at(copy)?;
    std::fs::write(copy, secrets::hide(body)).at(copy)
}

/// The scripts that `words` name, and pytest's settings.
fn files_with_options(
    session: &Session,
    words: &[String],
    producer: &Producer,
) -> Vec<(String, String)> {
    let settings = PYTEST_SETTINGS.split(' ').filter(|_| *producer == tools::PYTEST);
    let read = |name: &str| {
        let file = session.environment.dir.join(session.environment.expand(name));
        file.metadata().ok().filter(|file| file.is_file() && file.len() <= LONGEST_SCRIPT)?;
        let text = std::fs::read_to_string(file).ok()?;
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        Some((name.to_owned(), code.collect::<Vec<_>>().join("\n")))
    };
    words.iter().flat_map(|word| word.split_whitespace()).chain(settings).filter_map(read).collect()
}

impl Whole {
    fn check_went_on(&self, session: &Session, report: &Report, output: &str) -> Result<()> {
        let (suite, results) = (session.suite, &report.results);
        let ran = results.iter().filter(|(_, result)| result.outcome.ran()).count();
        let words = suite.runner_with_arguments();
        let variables = suite.env.iter().map(|(name, value)| format!("{name}={value}"));
        let evidence = Evidence {
            results,
            producer: &report.producer,
            command: &[words.join(" ")].into_iter().chain(variables).collect::<Vec<_>>().join("\n"),
            files: &files_with_options(session, &words, &report.producer),
            output,
            is_listed: !self.listed.is_empty(),
            is_counted: suite.minimum >= ran.max(1),
        };
        let advice = "turn fail-fast off, or give the suite a `list`";
        match evidence.weigh() {
            Finding::WentOn => Ok(()),
            Finding::Stopped(why) => {
                Err(error!(Runner, "the runner may have stopped at a failure: {why}; {advice}"))
            }
            Finding::Unknown => {
                let advice = "give the suite a `list`, to show that no test was to follow";
                session.warn(format!("the report ends with a failure; {advice}"));
                Ok(())
            }
        }
    }
}

impl Adapter for Whole {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let session = attempt.session;
        let report = &session.environment.placeholders[config::REPORT];
        // A retry finds the last attempt's.
        if report.symlink_metadata().is_ok() {
            std::fs::remove_file(report).at(report)?;
        }
        session.context.sink.progress.line(&format!("{}: running", session.variant.label));
        let (mut process, ending) = attempt.run(session.runner()?)?;
        crate::supervisor::cancel::check()?;
        let copy = session.log("report").with_extension("xml");
        keep_copy(report, &copy)?;
        // The report itself will be gone when someone reads of its faults.
        let of_copy = |error: Error| {
            let [report, copy] = [report, &copy].map(|file| files::display_path(file));
            Error::new(error.kind, error.to_string().replace(&report, &copy)).caused_by(error)
        };

        let read = super::read_report(attempt, report, &process, &ending).map_err(of_copy)?;
        let went_on = self.check_went_on(session, &read, &process.log.tail());
        let (mut results, whole) = (read.results, read.whole.map_err(of_copy).and(went_on));
        let is_complete = whole.is_ok();
        let exit_check = check_exit(&process, &ending, &results, &session.suite.failure_codes);
        session.check_proof(whole.and(exit_check));
        let checked = attempt.conclude(&mut process, Outcome::Passed);
        if checked.outcome.is_failure() {
            results.push((TestId::outside_tests(), TestResult::new(checked.outcome, 0.0)));
        }
        // A resume goes by this, if the record is cut short among the results.
        record_listing(session, results.iter().map(|(id, _)| id.clone()).collect(), is_complete);
        Ok(results)
    }
}
