//! Prints results. Each command's result builds a `Page`, which each format then renders.

mod chat;
pub mod console;
pub mod github;
pub mod html;
mod json;
pub mod junit;
mod markdown;
mod page;
mod pages;
mod plain;
pub mod report_file;
#[cfg(test)]
mod samples;
pub mod webhook;

use std::io::{Result, Write};

pub use chat::Chat;

use page::Page;

#[derive(Clone, Copy, Default)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
}

pub trait Render: serde::Serialize {
    /// The size limit of the Markdown output.
    const MARKDOWN_BYTES: usize = usize::MAX;

    fn page(&self) -> Page;

    fn write_json(&self, out: &mut impl Write) -> Result<()> {
        Ok(serde_json::to_writer(out, self)?)
    }
}

pub fn print<T: Render>(out: &mut impl Write, result: &T, format: Format) -> Result<()> {
    match format {
        Format::Text => plain::print(out, &result.page()),
        Format::Markdown => {
            out.write_all(markdown::within(&result.page(), T::MARKDOWN_BYTES).as_bytes())
        }
        Format::Json => {
            result.write_json(&mut json::CiSafeWriter::new(&mut *out))?;
            writeln!(out)
        }
    }
}
