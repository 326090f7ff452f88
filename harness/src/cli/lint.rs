//! `lint`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;

use super::inputs::{AsOfArgs, ConfigArgs};
use super::output::Exit;
use crate::files;
use crate::output::console::print;
use crate::store::lists::Lists;
use harness_triage::error::Result;
use harness_triage::known::{self, Severity};
use harness_triage::text;

#[derive(Args)]
pub struct Lint {
    /// [default: the config's lists, then known_failures.json]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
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
