//! Where a verdict goes, besides standard output.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::error::{At, Result};
use crate::history::History;
use crate::html;
use crate::model::Run;
use crate::triage::Judgement;

#[derive(Args)]
#[command(next_help_heading = "Further reports")]
pub struct Reports {
    /// Write a page that needs no other file
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl Reports {
    pub fn write(
        &self,
        judgement: &Judgement,
        runs: &[Run],
        history: impl FnOnce() -> Option<History>,
    ) -> Result<()> {
        if let Some(path) = &self.html {
            save(path, |out| html::write(out, judgement, runs, history().as_ref()))?;
        }
        Ok(())
    }
}

fn save(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::new(File::create(path).at(path)?);
    write(&mut out).at(path)?;
    out.flush().at(path)
}
