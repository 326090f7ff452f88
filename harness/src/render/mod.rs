//! Prints results. Each command says what is worth telling as a page, and a format lays that out.

mod diff;
mod doctor;
mod gate;
mod history;
mod listing;
mod markdown;
pub mod page;
mod perf;
mod plain;
mod timeouts;
mod update;
mod verdict;

use std::io::{Result, Write};

use page::Page;
pub use verdict::notes;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
}

pub trait Shown: serde::Serialize {
    fn page(&self) -> Page;

    fn write_json(&self, out: &mut impl Write) -> Result<()> {
        Ok(serde_json::to_writer(out, self)?)
    }
}

pub fn print(out: &mut impl Write, result: &impl Shown, format: Format) -> Result<()> {
    match format {
        Format::Text => plain::print(out, &result.page()),
        Format::Markdown => markdown::print(out, &result.page()),
        Format::Json => {
            result.write_json(out)?;
            writeln!(out)
        }
    }
}
