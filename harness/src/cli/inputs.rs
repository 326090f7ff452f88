//! The options that say what to read, and their defaults.

use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use clap::Args;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::history::History;
use crate::known::List;
use crate::model::Run;
use crate::report;

const DEFAULT_LIST: &str = "known_failures.json";

#[derive(Args)]
pub struct ConfigPlace {
    /// [default: harness.toml, then ci/harness.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl ConfigPlace {
    pub fn load(&self) -> Result<Config> {
        Config::load(self.config.as_deref())
    }

    /// For the commands that take only defaults from it.
    pub fn load_if_any(&self) -> Result<Option<Config>> {
        let is_there = self.config.is_some() || Config::default_place().is_some();
        is_there.then(|| self.load()).transpose()
    }
}

#[derive(Args)]
pub struct ListPlace {
    /// The list of known failures [default: the config's, then known_failures.json]
    #[arg(long, value_name = "FILE")]
    pub known: Option<PathBuf>,
}

impl ListPlace {
    pub fn path(&self, config: &ConfigPlace) -> Result<PathBuf> {
        Ok(self.named(config)?.unwrap_or(DEFAULT_LIST.into()))
    }

    fn named(&self, config: &ConfigPlace) -> Result<Option<PathBuf>> {
        match &self.known {
            Some(path) => Ok(Some(path.clone())),
            None => Ok(config.load_if_any()?.and_then(|config| config.known)),
        }
    }

    /// Without any list, no failure is known.
    pub fn load(&self, config: &ConfigPlace) -> Result<List> {
        let path = self
            .named(config)?
            .or_else(|| Path::new(DEFAULT_LIST).exists().then(|| DEFAULT_LIST.into()));
        path.map_or_else(|| Ok(List::default()), |path| List::load(&path))
    }
}

#[derive(Args)]
pub struct HistoryPlace {
    /// The history of runs [default: the config's, then .harness/history.sqlite]
    #[arg(long, value_name = "FILE", global = true)]
    history: Option<PathBuf>,
}

impl HistoryPlace {
    pub fn path(&self, config: &ConfigPlace) -> Result<PathBuf> {
        match &self.history {
            Some(path) => Ok(path.clone()),
            None => Ok(Config::history(config.load_if_any()?.as_ref())),
        }
    }
}

#[derive(Args)]
pub struct HistoryUse {
    #[command(flatten)]
    pub place: HistoryPlace,
    /// Neither read nor write a history
    #[arg(long, conflicts_with = "history")]
    pub no_history: bool,
}

impl HistoryUse {
    pub fn is_named(&self) -> bool {
        self.place.history.is_some()
    }

    /// One that was not named need not exist.
    pub fn open(&self, config: &ConfigPlace) -> Result<Option<History>> {
        if self.no_history {
            return Ok(None);
        }
        let path = self.place.path(config)?;
        (self.is_named() || path.exists()).then(|| History::open(&path)).transpose()
    }
}

#[derive(Args, Default)]
pub struct GivenFacts {
    /// Add or replace a fact of the run
    #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
    pub facts: Vec<(String, String)>,
}

pub fn parse_fact(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// What a report does not say of itself.
#[derive(Args)]
pub struct Labels {
    /// The suite that raw reports came from
    #[arg(long, value_name = "NAME")]
    pub suite: Option<String>,
    #[command(flatten)]
    pub given: GivenFacts,
}

impl Labels {
    pub fn put_on(&self, run: &mut Run) {
        for suite in &mut run.suites {
            suite.name = suite.name.take().or_else(|| self.suite.clone());
            suite.facts.extend(self.given.facts.iter().cloned());
        }
    }

    /// The runs of each path.
    pub fn load(&self, paths: &[PathBuf]) -> Result<Vec<Vec<Run>>> {
        if paths.iter().filter(|path| *path == Path::new(report::STANDARD_INPUT)).count() > 1 {
            return Err(Error("standard input can be read only once".into()));
        }
        let mut loaded: Vec<_> =
            paths.iter().map(|path| report::load(path)).collect::<Result<_>>()?;
        loaded.iter_mut().flatten().for_each(|run| self.put_on(run));
        Ok(loaded)
    }
}

#[derive(Args)]
pub struct AsOf {
    /// Judge expiry as on this day [default: the run's, then today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    as_of: Option<NaiveDate>,
}

impl AsOf {
    pub fn day(&self) -> NaiveDate {
        self.as_of.unwrap_or_else(|| chrono::Utc::now().date_naive())
    }

    pub fn put_on(&self, runs: &mut [Run]) {
        runs.iter_mut()
            .flat_map(|run| &mut run.suites)
            .for_each(|suite| suite.date = self.as_of.or(suite.date));
    }
}
