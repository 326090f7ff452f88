//! `lint` and `update`, which look after the list.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOf, ConfigPlace, HistoryUse, Labels, ListPlace};
use super::output::{Exit, Output, print};
use crate::error::Result;
use crate::known::{self, Severity, StoredList};
use crate::text;
use crate::update::{self, Given};

#[derive(Args)]
pub struct Lint {
    /// [default: the config's list, then known_failures.json]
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
            self.files.push(ListPlace { known: None }.path(&self.config)?);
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
        let path = PathBuf::from(crate::text::shown(&self.list.path(&self.config)?));
        let is_first = self.options.add && !path.exists() && !path.is_symlink();
        let stored = if is_first { StoredList::empty(&path) } else { StoredList::read(&path)? };
        let history = self.history.open(&self.config)?;
        let mut given = Given { runs: Vec::new(), ends: Vec::new() };
        for runs in self.labels.load(&self.paths)? {
            given.runs.extend(runs);
            given.ends.push(given.runs.len());
        }
        if let Some(history) = &history {
            history.label(&mut given.runs)?;
        }
        self.as_of.put_on(&mut given.runs);
        let mut update =
            update::plan(&stored, &given, history.as_ref(), &self.options, self.as_of.day())?;
        if self.write && !update.edits.is_empty() {
            stored.replace(&update.text)?;
            update.written = true;
        }
        self.output.show(&update).map(|()| Exit::Passed)
    }
}
