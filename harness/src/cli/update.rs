//! `update`.

use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOfArgs, ConfigArgs, HistoryArgs, LabelArgs, ListArgs};
use super::output::{Exit, Output};
use crate::commands::update::{self, UpdateInput};
use crate::files;
use crate::store::list_file::StoredList;
use crate::store::lists::Lists;
use harness_triage::error::Result;
use harness_triage::model::Run;
use harness_triage::shard;

args_for! {
    EditArgs => update::Options {
        /// Remove this key's entries at once, for a failure that is known to be fixed
        #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
        retire: Vec<String>,
        /// Remove stale keys, entries that excuse nothing any more, and unused categories
        #[arg(long)]
        prune: bool,
        /// Add the last run's unexpected failures, each with its kind and signature
        #[arg(long)]
        add: bool,
        /// The category of the added entries [default: one for each signature]
        #[arg(long, value_name = "NAME", requires = "add", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        category: Option<String>,
        /// Make the proposed changes to `when`
        #[arg(long)]
        narrow: bool,
    }
}

#[derive(Args)]
pub struct Update {
    /// Each is one run, oldest first
    #[arg(required = true, value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    list: ListArgs,
    /// Apply the edits, and do not only print them
    #[arg(long)]
    write: bool,
    #[command(flatten)]
    options: EditArgs,
    #[command(flatten)]
    labels: LabelArgs,
    #[command(flatten)]
    as_of: AsOfArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    history: HistoryArgs,
    #[command(flatten)]
    output: Output,
}

impl Update {
    pub fn execute(self) -> Result<Exit> {
        // With `--known`, the config is optional, so an error in it is ignored.
        let config = self
            .config
            .load_if_any()
            .or_else(|error| self.list.known.as_ref().map(|_| None).ok_or(error))?;
        let lists = Lists::new(None, config);
        let path =
            self.list.known.as_deref().unwrap_or(lists.of_suite(self.labels.suite.as_deref()));
        let (reach, path) = (lists.reach_of(path), PathBuf::from(files::display_path(path)));
        let lock = if self.write { StoredList::lock(&path)? } else { None };
        let is_first = self.options.add && !path.exists() && !path.is_symlink();
        let stored = if is_first { StoredList::empty(&path) } else { StoredList::read(&path)? };
        let history = self.history.open(&self.config)?;
        let variants =
            config.iter().flat_map(|config| &config.suites).flat_map(|suite| suite.variants());
        let variants = variants.filter(|variant| variant.name.is_some()).collect();
        let checkout = config.map_or_else(|| path.with_file_name(""), |config| config.root.clone());
        let mut given = UpdateInput {
            runs: Vec::new(),
            ends: Vec::new(),
            reach: reach.clone(),
            variants,
            checkout,
        };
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
                others.insert(files::display_path(lists.of_suite(suite.name.as_deref())));
            }
        }
        self.as_of.put_on(&mut given.runs);
        let mut update = update::plan(
            &stored,
            &given,
            history.as_ref(),
            &self.options.into(),
            self.as_of.day(),
        )?;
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

/// Joins the shards of a run into one run, even if they are spread over several arguments.
fn with_shards_joined(mut arguments: Vec<Vec<Run>>) -> Result<Vec<Vec<Run>>> {
    let mut shards = Vec::new();
    for (place, runs) in arguments.iter_mut().enumerate() {
        shards.extend(runs.extract_if(.., |run| run.shard.is_some()).map(|run| (place, run)));
    }
    let (joined, lacks) = shard::into_runs(shards);
    if let Some(lack) = lacks.into_iter().next() {
        bail!(Usage, "{lack}");
    }
    joined.into_iter().for_each(|(place, run)| arguments[place].push(run));
    arguments.retain(|runs| !runs.is_empty());
    Ok(arguments)
}
