//! `lint` and `update`, which look after the list.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOf, ConfigPlace, HistoryUse, Labels};
use super::lists::{ListPlace, Lists};
use super::output::{Exit, Output, print};
use crate::error::{Error, Result};
use crate::known::{self, Severity, StoredList};
use crate::model::Run;
use crate::update::{self, Given};
use crate::{shard, text};

#[derive(Args)]
pub struct Lint {
    /// [default: the config's lists, then known_failures.json]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    as_of: AsOf,
    #[command(flatten)]
    config: ConfigPlace,
}

impl Lint {
    pub fn execute(mut self) -> Result<Exit> {
        if self.files.is_empty() {
            let lists = Lists::new(None, self.config.load_if_any()?);
            self.files =
                Some(lists.paths()).filter(|paths| !paths.is_empty()).unwrap_or(vec![lists.main]);
        }
        let texts = self.files.iter().map(|file| text::read(file)).collect::<Result<Vec<_>>>()?;
        let mut exit = Exit::Passed;
        for (file, source) in self.files.iter().zip(&texts) {
            let (file, (_, findings)) =
                (file.display().to_string(), known::lint(source, Some(self.as_of.day())));
            let mut lines: Vec<_> = findings.iter().map(|finding| finding.show(&file)).collect();
            match findings.iter().all(|finding| finding.severity == Severity::Warning) {
                true => lines.push(text::printable(&format!("{file}: sound"))),
                false => exit = Exit::Failed,
            }
            print(|out| writeln!(out, "{}", lines.join("\n")))?;
        }
        Ok(exit)
    }
}

#[derive(Args)]
pub struct Update {
    /// Each is one run, oldest first
    #[arg(required = true, value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    list: ListPlace,
    /// Apply the edits, and do not only print them
    #[arg(long)]
    write: bool,
    #[command(flatten)]
    options: update::Options,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    as_of: AsOf,
    #[command(flatten)]
    config: ConfigPlace,
    #[command(flatten)]
    history: HistoryUse,
    #[command(flatten)]
    output: Output,
}

impl Update {
    pub fn execute(&self) -> Result<Exit> {
        // With a list named, the config only adds to what is known.
        let config = self
            .config
            .load_if_any()
            .or_else(|error| self.list.known.as_ref().map(|_| None).ok_or(error))?;
        let lists = Lists::new(None, config);
        let path =
            self.list.known.as_deref().unwrap_or(lists.of_suite(self.labels.suite.as_deref()));
        let (reach, path) = (lists.reach_of(path), PathBuf::from(text::shown(path)));
        let lock = if self.write { StoredList::lock(&path)? } else { None };
        let is_first = self.options.add && !path.exists() && !path.is_symlink();
        let stored = if is_first { StoredList::empty(&path) } else { StoredList::read(&path)? };
        let history = self.history.open(&self.config)?;
        let variants =
            config.iter().flat_map(|config| &config.suites).flat_map(|suite| suite.variants());
        let variants = variants.filter(|variant| variant.name.is_some()).collect();
        let checkout = config.map_or_else(|| path.with_file_name(""), |config| config.root.clone());
        let mut given =
            Given { runs: Vec::new(), ends: Vec::new(), reach: reach.clone(), variants, checkout };
        for runs in with_shards_joined(self.labels.load(&self.paths)?)? {
            given.runs.extend(runs);
            given.ends.push(given.runs.len());
        }
        if let Some(history) = &history {
            history.label(&mut given.runs)?;
        }
        let mut others = indexmap::IndexSet::new();
        for run in &mut given.runs {
            for suite in run
                .suites
                .extract_if(.., |suite| suite.name.is_some() && !reach.has(suite.name.as_deref()))
            {
                others.insert(text::shown(lists.of_suite(suite.name.as_deref())));
            }
        }
        self.as_of.put_on(&mut given.runs);
        let mut update =
            update::plan(&stored, &given, history.as_ref(), &self.options, self.as_of.day())?;
        update.notes.extend(
            others
                .iter()
                .map(|other| format!("other suites are judged by {other}; update it with --known")),
        );
        if self.write && !update.edits.is_empty() {
            stored.replace(&update.text, lock)?;
            update.written = true;
        }
        self.output.show(&update).map(|()| Exit::Passed)
    }
}

/// The shards of a run are one run, however they are spread over the arguments.
fn with_shards_joined(mut arguments: Vec<Vec<Run>>) -> Result<Vec<Vec<Run>>> {
    let mut shards = Vec::new();
    for (place, runs) in arguments.iter_mut().enumerate() {
        shards.extend(runs.extract_if(.., |run| run.shard.is_some()).map(|run| (place, run)));
    }
    let (joined, lacks) = shard::into_runs(shards);
    if let Some(lack) = lacks.into_iter().next() {
        return Err(Error(lack));
    }
    joined.into_iter().for_each(|(place, run)| arguments[place].push(run));
    arguments.retain(|runs| !runs.is_empty());
    Ok(arguments)
}
