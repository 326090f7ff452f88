//! `lint` and `update`, which maintain the lists of known failures.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::Exit;
use super::options::{AsOfArgs, ConfigArgs, HistoryArgs, LabelArgs, ListArgs, Output};
use crate::commands::update::{self, UpdateInput};
use crate::files;
use crate::output::console::print;
use crate::store::list_file::StoredList;
use crate::store::lists::Lists;
use harness_triage::error::Result;
use harness_triage::known::{self, Omission, Severity};
use harness_triage::text;

#[derive(Args)]
pub struct Lint {
    /// The lists to check [default: the config's lists, then known_failures.json]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also fail on entries that leave these out
    #[arg(long, value_name = "WHAT", value_delimiter = ',', value_parser = omissions())]
    deny: Vec<Omission>,
    #[command(flatten)]
    as_of: AsOfArgs,
    #[command(flatten)]
    config: ConfigArgs,
}

impl Lint {
    pub fn execute(mut self) -> Result<Exit> {
        if self.files.is_empty() {
            let lists = Lists::new(None, self.config.load_if_any()?);
            self.files =
                Some(lists.paths()).filter(|paths| !paths.is_empty()).unwrap_or(vec![lists.main]);
        }
        let texts = self.files.iter().map(|file| files::read(file)).collect::<Result<Vec<_>>>()?;
        let mut exit = Exit::Passed;
        for (file, source) in self.files.iter().zip(&texts) {
            let (file, (_, findings)) = (
                file.display().to_string(),
                known::lint(source, Some(self.as_of.day()), &self.deny),
            );
            let mut lines: Vec<_> = findings.iter().map(|finding| finding.show(&file)).collect();
            match findings.iter().all(|finding| finding.severity == Severity::Warning) {
                true => lines.push(text::printable(&format!("{file}: valid"))),
                false => exit = Exit::Failed,
            }
            print(|out| writeln!(out, "{}", lines.join("\n")))?;
        }
        Ok(exit)
    }
}

/// `Omission` belongs to another crate, so it cannot implement `ValueEnum` here.
fn omissions() -> impl TypedValueParser<Value = Omission> {
    let names = ["no-cause", "no-owner", "no-ticket", "no-message"];
    let values = names.map(|name| PossibleValue::new(name).alias(&name[3..]));
    PossibleValuesParser::new(values).try_map(|name| {
        serde_json::from_value(format!("no-{}", name.trim_start_matches("no-")).into())
    })
}

args_for! {
    EditArgs => update::Options {
        /// Remove the entries of this key, or of the keys that match this pattern, as fixed
        #[arg(long, value_name = "KEY_OR_PATTERN", allow_hyphen_values = true)]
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
        /// Give entries without a `message` the kind and message of their failures in these runs
        #[arg(long)]
        tighten: bool,
    }
}

#[derive(Args)]
pub struct Update {
    /// The runs, one per path, oldest first [default: the latest run]
    #[arg(value_name = "REPORT_OR_DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    list: ListArgs,
    /// Write the edits to the list. By default they are only printed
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
        let config = match self.config.load_if_any() {
            Err(_) if self.list.known.is_some() => None,
            config => config?,
        };
        let (lists, paths) = (Lists::new(None, config), self.config.or_latest_run(self.paths)?);
        let path =
            self.list.known.as_deref().unwrap_or(lists.of_suite(self.labels.suite.as_deref()));
        let path = PathBuf::from(files::display_path(path));
        let lock = if self.write { StoredList::lock(&path)? } else { None };
        let is_new = self.options.add && !path.exists() && !path.is_symlink();
        let stored = if is_new { StoredList::empty(&path) } else { StoredList::read(&path)? };
        let (history, runs) = (self.history.open(&self.config)?, self.labels.load(&paths)?);
        let mut input = UpdateInput::new(runs, &path, config, history.as_ref())?;
        self.as_of.apply_to(&mut input.runs);
        let (options, today) = (self.options.into(), self.as_of.day());
        let mut update = update::plan(&stored, &input, history.as_ref(), &options, today)?;
        if self.write && !update.edits.is_empty() {
            stored.replace(&update.text, lock)?;
            update.written = true;
        }
        self.output.show(&update).map(|()| Exit::Passed)
    }
}
