//! `history`, `history import` and `timeouts`.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};

use super::Exit;
use super::options::{ConfigArgs, CoverageArgs, HistoryPathArgs, LabelArgs, Output};
use crate::commands::history::{import::import, query};
use crate::commands::timeouts::advise;
use crate::output::console::{print, warn};
use crate::store::history::History;
use harness_triage::error::Result;
use harness_triage::model::parse_fact;

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub struct HistoryCommand {
    #[command(subcommand)]
    import: Option<Import>,
    /// A test's name, `Class.name` or node id, with or without parameters
    #[arg(required = true)]
    test: Option<String>,
    /// Show only the runs of this suite
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// Show only the runs with this fact
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    facts: Vec<(String, String)>,
    #[command(flatten)]
    location: HistoryPathArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Import {
    /// Add old reports and run directories, each as one run
    Import {
        #[arg(required = true, value_name = "REPORT_OR_DIR")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        labels: LabelArgs,
        #[command(flatten)]
        coverage: CoverageArgs,
    },
}

impl HistoryCommand {
    pub fn execute(self) -> Result<Exit> {
        let path = self.location.path(&self.config)?;
        // With `--history`, the config is optional, so an error in it is ignored.
        let config = self.config.load_if_any().unwrap_or_default();
        let Some(Import::Import { paths, mut labels, coverage }) = self.import else {
            let (history, test) =
                (self.location.open(&self.config)?, self.test.unwrap_or_default());
            let checkout = config.map_or(Path::new("."), |config| &config.root);
            let tests = query(&history, &test, self.suite.as_deref(), &self.facts, checkout)?;
            return self.output.show(&tests).map(|()| Exit::Passed);
        };
        // `--suite` and `--fact` may also come before `import`.
        labels.suite = labels.suite.or(self.suite);
        labels.added.facts.splice(..0, self.facts);
        let (history, allowed) = (History::open_or_create(&path)?, &coverage.allow_missing);
        let summary = import(&history, config, &paths, allowed, |run| labels.apply_to(run), warn)?;
        print(|out| write!(out, "{summary}"))?;
        Ok(if summary.runs.is_empty() { Exit::Incomplete } else { Exit::Passed })
    }
}

#[derive(Args)]
pub struct Timeouts {
    /// Only this suite
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// Only the runs with this fact
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    facts: Vec<(String, String)>,
    /// Recommend this multiple of the slowest passing time
    #[arg(long, value_name = "FACTOR", default_value_t = 2.0, value_parser = parse_margin)]
    margin: f64,
    #[command(flatten)]
    location: HistoryPathArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

impl Timeouts {
    pub fn execute(self) -> Result<Exit> {
        let (history, config) = (self.location.open(&self.config)?, self.config.load_if_any()?);
        let advice = advise(&history, config, (self.suite.as_deref(), &self.facts), self.margin)?;
        self.output.show(&advice).map(|()| Exit::Passed)
    }
}

fn parse_margin(text: &str) -> Result<f64> {
    let margin = text.parse().ok().filter(|margin| (1.0..=1000.0).contains(margin));
    margin.ok_or_else(|| error!(Usage, "expected a number from 1 to 1000"))
}
