//! Options that several commands share: what to read, and how to print the result.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use chrono::NaiveDate;
use clap::Args;

use crate::config::Config;
use crate::input;
use crate::output::console::{eprint_line, print};
use crate::output::{self, Format, Render};
use crate::store::history::History;
use crate::store::lists::Lists;
use crate::store::recent::Recent;
use harness_triage::error::{Error, Result};
use harness_triage::model::{Run, parse_fact};
use harness_triage::secrets;

#[derive(Args)]
pub struct ConfigArgs {
    /// The config file [default: harness.toml, then ci/harness.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[arg(skip)]
    loaded: OnceLock<Result<Config>>,
}

impl ConfigArgs {
    pub fn of(config: Config) -> Self {
        Self { config: Some(config.file.clone()), loaded: Ok(config).into() }
    }

    pub fn default_to(&mut self, path: &Path) {
        self.config.get_or_insert_with(|| path.to_owned());
    }

    pub fn load(&self) -> Result<&Config> {
        let learn_secrets = |config: &Config| secrets::learn_config(&config.text);
        let load = || Config::load(self.config.as_deref()).inspect(learn_secrets);
        self.loaded.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Loads the config if there is one, for commands that take only defaults from it.
    pub fn load_if_any(&self) -> Result<Option<&Config>> {
        let exists = self.config.is_some() || Config::default_path().is_some();
        exists.then(|| self.load()).transpose()
    }

    /// The directory of the config's latest run, which is named on standard error.
    pub fn latest_run(&self) -> Result<PathBuf> {
        self.earlier_run(Recent::Latest)
    }

    pub fn earlier_run(&self, which: Recent) -> Result<PathBuf> {
        let dir = which.find(self.load_if_any()?)?;
        eprint_line(&format!("Using {which}, {}", crate::files::display_path(&dir)));
        Ok(dir)
    }

    /// `paths`, or the latest run if there are none.
    pub fn or_latest_run(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        if paths.is_empty() { Ok(vec![self.latest_run()?]) } else { Ok(paths) }
    }

    pub fn lists(&self, list: &ListArgs) -> Result<Lists> {
        let config = if list.known.is_some() { None } else { self.load_if_any()? };
        Ok(Lists::new(list.known.as_deref(), config))
    }
}

#[derive(Args)]
pub struct HistoryPathArgs {
    /// The history of runs [default: the config's, then .harness/history.sqlite]
    #[arg(long, value_name = "FILE", global = true)]
    pub history: Option<PathBuf>,
}

impl HistoryPathArgs {
    pub fn path(&self, config: &ConfigArgs) -> Result<PathBuf> {
        match &self.history {
            Some(path) => Ok(path.clone()),
            None => Ok(Config::history(config.load_if_any()?)),
        }
    }

    /// Opens the history, for commands that cannot work without one.
    pub fn open(&self, config: &ConfigArgs) -> Result<History> {
        let path = self.path(config)?;
        if !path.exists() {
            let path = crate::files::display_path(&path);
            bail!(Usage, "there is no history at {path}; `run` and `history import` make one");
        }
        History::open(&path)
    }
}

#[derive(Args)]
pub struct HistoryArgs {
    #[command(flatten)]
    pub location: HistoryPathArgs,
    /// Neither read nor write a history
    #[arg(long, conflicts_with = "history")]
    pub no_history: bool,
}

impl HistoryArgs {
    pub fn is_named(&self) -> bool {
        self.location.history.is_some()
    }

    /// Opens the history, if there is one. Only a history that `--history` names must exist.
    pub fn open(&self, config: &ConfigArgs) -> Result<Option<History>> {
        if self.no_history {
            return Ok(None);
        }
        let path = self.location.path(config)?;
        (self.is_named() || path.exists()).then(|| History::open(&path)).transpose()
    }
}

#[derive(Args, Default)]
pub struct FactArgs {
    /// Add or replace a fact of the run
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    pub facts: Vec<(String, String)>,
}

/// What a report does not say of itself.
#[derive(Args)]
pub struct LabelArgs {
    /// The suite that raw reports came from
    #[arg(long, value_name = "NAME")]
    pub suite: Option<String>,
    #[command(flatten)]
    pub added: FactArgs,
}

impl LabelArgs {
    pub fn apply_to(&self, run: &mut Run) {
        for suite in &mut run.suites {
            suite.name =
                suite.name.take().or_else(|| Some(secrets::mask_name(self.suite.as_ref()?).into()));
            let facts = self.added.facts.iter();
            suite.facts.extend(facts.map(|(name, value)| (name.clone(), secrets::mask(value))));
        }
    }

    /// Loads and labels the runs of each path.
    pub fn load(&self, paths: &[PathBuf]) -> Result<Vec<Vec<Run>>> {
        if paths.iter().filter(|path| *path == Path::new(input::STANDARD_INPUT)).count() > 1 {
            bail!(Usage, "standard input can be read only once");
        }
        let mut loaded: Vec<_> =
            paths.iter().map(|path| input::load(path)).collect::<Result<_>>()?;
        loaded.iter_mut().flatten().for_each(|run| self.apply_to(run));
        Ok(loaded)
    }
}

#[derive(Args)]
pub struct AsOfArgs {
    /// Check entries' expiry against this date [default: the run's, then today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    pub as_of: Option<NaiveDate>,
}

impl AsOfArgs {
    pub fn day(&self) -> NaiveDate {
        self.as_of.unwrap_or_else(|| chrono::Utc::now().date_naive())
    }

    pub fn apply_to(&self, runs: &mut [Run]) {
        let suites = runs.iter_mut().flat_map(|run| &mut run.suites);
        suites.for_each(|suite| suite.date = self.as_of.or(suite.date));
    }
}

#[derive(Args)]
pub struct ListArgs {
    /// The list of known failures, for all suites [default: the config's, then known_failures.json]
    #[arg(long, value_name = "FILE")]
    pub known: Option<PathBuf>,
}

#[derive(Args)]
pub struct CoverageArgs {
    /// Allow raw reports to omit or skip matching test classes that the history has
    #[arg(long, value_name = "CLASS_PATTERN", allow_hyphen_values = true)]
    pub allow_missing: Vec<String>,
}

value_enum!(Format: Text "text", Json "json", Markdown "markdown");

#[derive(Args)]
pub struct Output {
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Output {
    pub fn show(&self, result: &impl Render) -> Result<()> {
        print(|out| output::print(out, result, self.format))
    }
}
