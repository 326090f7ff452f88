//! `history` and `history import`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};

use super::inputs::{ConfigArgs, CoverageArgs, HistoryPathArgs, LabelArgs};
use super::output::{Exit, Output};
use crate::commands::history::query;
use crate::config::Config;
use crate::input;
use crate::output::console::{print, warn};
use crate::store::history::coverage::Coverage;
use crate::store::history::{History, Imported, fingerprint};
use harness_triage::error::Result;
use harness_triage::history::SuiteTests;
use harness_triage::model::{Gap, Run, parse_fact};
use harness_triage::shard;
use harness_triage::text::{counted, printable};

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub struct HistoryCommand {
    #[command(subcommand)]
    import: Option<Import>,
    /// A test's name, or `Class.name`
    #[arg(required = true)]
    test: Option<String>,
    /// Show only the runs of this suite
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// Show only the runs with this fact
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    facts: Vec<(String, String)>,
    #[command(flatten)]
    place: HistoryPathArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Import {
    /// Add old reports and run folders, each as one run
    Import {
        #[arg(required = true, value_name = "REPORT_OR_DIR")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        labels: LabelArgs,
        #[command(flatten)]
        allowance: CoverageArgs,
    },
}

impl HistoryCommand {
    pub fn execute(self) -> Result<Exit> {
        let path = self.place.path(&self.config)?;
        // With `--history`, the config is optional, so an error in it is ignored.
        let config = self.config.load_if_any().unwrap_or_default();
        if let Some(Import::Import { paths, mut labels, allowance }) = self.import {
            // `--suite` and `--fact` may also come before `import`.
            labels.suite = labels.suite.or(self.suite);
            labels.given.facts.splice(..0, self.facts);
            return import(&paths, &labels, &path, config, &allowance);
        }
        let test = self.test.unwrap_or_default();
        let stories = query(
            &self.place.open(&self.config)?,
            &test,
            self.suite.as_deref(),
            &self.facts,
            config.map_or(Path::new("."), |config| &config.root),
        )?;
        self.output.show(&stories).map(|()| Exit::Passed)
    }
}

/// All of it or nothing.
fn import(
    paths: &[PathBuf],
    labels: &LabelArgs,
    path: &Path,
    config: Option<&Config>,
    allowance: &CoverageArgs,
) -> Result<Exit> {
    let history = History::open_or_create(path)?;
    let (mut import, mut outcomes) = (history.import()?, Vec::new());
    let coverage = Coverage::new(&history, config, &allowance.allow_missing)?;
    let (mut reports, mut compared) = (SuiteTests::default(), Vec::new());
    let fell_short = |loss: Gap| warn("later runs are not compared with this one", loss.message);
    let mut add = |mut run: Run| {
        let is_empty = run.suites.iter().all(|suite| suite.results.is_empty());
        match (is_empty, run.problems.first().map(|gap| gap.message.clone())) {
            (true, problem) => {
                warn("not imported", problem.unwrap_or(format!("{} has no test", run.source)))
            }
            (false, problem) => {
                problem.into_iter().for_each(|problem| warn("imported in part", problem));
                for (suite, loss) in coverage.mark_skips([&mut run])? {
                    fell_short(loss.of_suite(&suite));
                }
                let imported = import.add(&run)?;
                if coverage.gather(&run, &mut reports)
                    && (imported == Imported::Added || !allowance.allow_missing.is_empty())
                {
                    compared.push(fingerprint(&run));
                }
                outcomes.push(imported);
            }
        }
        Ok(())
    };
    let mut shards = Vec::new();
    for path in paths {
        input::visit(path, &mut |mut run| {
            labels.put_on(&mut run);
            if run.shard.is_none() {
                return add(run);
            }
            shards.push((0, run));
            Ok(())
        })?;
    }
    let (joined, lacks) = shard::into_runs(shards);
    lacks.into_iter().for_each(|shortfall| warn("not imported", shortfall));
    joined.into_iter().try_for_each(|(_, run)| add(run))?;
    let shortfall = coverage.shortfall(&reports)?;
    if shortfall.is_some() || !allowance.allow_missing.is_empty() {
        compared.iter().try_for_each(|run| import.set_reference(run, shortfall.is_none()))?;
    }
    shortfall.into_iter().for_each(fell_short);
    let refreshed = import.refreshed;
    import.commit()?;
    let [added, amended, unchanged] = [Imported::Added, Imported::Amended, Imported::Unchanged]
        .map(|wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count());
    let (added, place) = (counted(added, "run"), printable(&crate::files::display_path(path)));
    print(|out| {
        writeln!(out, "{added} added to {place}, {amended} amended, {unchanged} there already")?;
        match refreshed {
            0 => Ok(()),
            _ => writeln!(out, "{} replaced", counted(refreshed, "outdated signature")),
        }
    })?;
    Ok(if outcomes.is_empty() { Exit::Incomplete } else { Exit::Passed })
}
