//! Any command that writes JUnit XML. It writes to a new file in the run folder, so a report
//! from an earlier run cannot be taken for this one's.

use super::{Adapter, Listed, Listing};
use crate::config;
use crate::error::{At, Result};
use crate::model::{Outcome, Results, TestId, TestResult};
use crate::record::Event;
use crate::run::attempt::Attempt;
use crate::run::session::Session;

struct Whole {
    listed: Vec<TestId>,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let report = session.log("report").with_extension("xml");
    session.environment.placeholders.insert(config::REPORT.into(), report.clone());
    session.environment.variables.insert("HARNESS_REPORT".into(), report.into());
    let lister =
        session.suite.list.as_ref().map(|words| session.environment.command(words)).transpose()?;
    let lines =
        lister.map(|lister| session.output_of(lister, "list")).transpose()?.unwrap_or_default();
    let read = |line: &str| {
        let (classname, name) = line.split_once('\t').unwrap_or(("", line));
        TestId::new(classname, name)
    };
    let listed: Vec<_> = lines.lines().filter(|line| !line.trim().is_empty()).map(read).collect();
    Ok(Listing {
        tests: vec![Listed {
            covers: Some(listed.clone()),
            ..TestId::new("", session.suite.name()).into()
        }],
        unselected: Vec::new(),
        is_complete: !listed.is_empty(),
        adapter: Box::new(Whole { listed }),
    })
}

impl Adapter for Whole {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        let session = attempt.session;
        let report = &session.environment.placeholders[config::REPORT];
        std::fs::create_dir_all(report.parent().unwrap_or(report)).at(report)?;
        // A retry or a resumed run finds the last attempt's.
        if report.symlink_metadata().is_ok() {
            std::fs::remove_file(report).at(report)?;
        }
        session.context.ledger.progress.line(&format!("{}: running", session.variant.label));
        let (mut process, ending) = attempt.run(session.runner()?)?;
        crate::process::halt::check()?;

        let (mut results, whole) = super::read_report(report, &process, &ending)?;
        crate::secrets::hide_in_file(report)?;
        let complete = whole.is_ok() && session.context.has_all_variants(session.suite);
        session.doubt(whole.and(super::check_exit(
            &process,
            &ending,
            &results,
            &session.suite.failure_codes,
        )));
        if self.listed.is_empty() {
            session.context.ledger.write(Event::Listing {
                suite: session.variant.label.clone(),
                selected: results.iter().map(|(id, _)| id.clone()).collect(),
                unselected: Vec::new(),
                complete,
                fingerprint: None,
            });
        }
        let checked = attempt.conclude(&mut process, Outcome::Passed);
        if checked.outcome.is_failure() {
            results.push((TestId::outside_tests(), TestResult::new(checked.outcome, 0.0)));
        }
        Ok(results)
    }
}
