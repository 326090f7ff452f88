//! Adds reports and run directories to the history.

use std::path::PathBuf;

use crate::config::Config;
use crate::files::display_path;
use crate::input;
use crate::store::history::{History, Imported, coverage::Coverage, fingerprint};
use harness_triage::error::Result;
use harness_triage::history::SuiteTests;
use harness_triage::model::{Gap, Run};
use harness_triage::shard;
use harness_triage::text::{counted, printable};

pub struct Summary {
    history: String,
    pub runs: Vec<Imported>,
    refreshed: usize,
}

impl std::fmt::Display for Summary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [added, amended, unchanged] = [Imported::Added, Imported::Amended, Imported::Unchanged]
            .map(|wanted| self.runs.iter().filter(|run| **run == wanted).count());
        let (added, history) = (counted(added, "run"), printable(&self.history));
        writeln!(f, "{added} added to {history}, {amended} updated, {unchanged} already imported")?;
        match self.refreshed {
            0 => Ok(()),
            count => writeln!(f, "{} replaced", counted(count, "outdated signature")),
        }
    }
}

/// Imports all of `paths` in one transaction. `warn` gets an effect and its cause.
pub fn import(
    history: &History,
    config: Option<&Config>,
    paths: &[PathBuf],
    allow_missing: &[String],
    label: impl Fn(&mut Run),
    warn: fn(&str, String),
) -> Result<Summary> {
    let (mut import, mut runs) = (history.import()?, Vec::new());
    let coverage = Coverage::new(history, config, allow_missing)?;
    let (mut reports, mut compared) = (SuiteTests::default(), Vec::new());
    let fell_short = |loss: Gap| warn("later runs are not compared with this one", loss.message);
    let mut add = |mut run: Run| {
        let problem = run.problems.first().map(|gap| gap.message.clone());
        if run.suites.iter().all(|suite| suite.results.is_empty()) {
            warn("not imported", problem.unwrap_or(format!("{} has no test", run.source)));
            return Ok(());
        }
        if run.has_injected_faults() {
            warn("not imported", format!("{} ran with --inject", run.source));
            return Ok(());
        }
        problem.into_iter().for_each(|problem| warn("imported in part", problem));
        for (suite, loss) in coverage.mark_skips([&mut run])? {
            fell_short(loss.of_suite(&suite));
        }
        let imported = import.add(&run)?;
        let may_change_reference = imported == Imported::Added || !allow_missing.is_empty();
        if coverage.gather(&run, &mut reports) && may_change_reference {
            compared.push(fingerprint(&run));
        }
        runs.push(imported);
        Ok(())
    };
    let mut shards = Vec::new();
    for path in paths {
        input::visit(path, &mut |mut run| {
            label(&mut run);
            if run.shard.is_none() {
                return add(run);
            }
            shards.push((0, run));
            Ok(())
        })?;
    }
    let (joined, missing) = shard::into_runs(shards);
    missing.into_iter().for_each(|missing| warn("not imported", missing));
    joined.into_iter().try_for_each(|(_, run)| add(run))?;
    let shortfall = coverage.shortfall(&reports)?;
    if shortfall.is_some() || !allow_missing.is_empty() {
        compared.iter().try_for_each(|run| import.set_reference(run, shortfall.is_none()))?;
    }
    shortfall.into_iter().for_each(fell_short);
    let summary =
        Summary { history: display_path(&history.path), runs, refreshed: import.refreshed };
    import.commit().map(|()| summary)
}
