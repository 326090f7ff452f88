//! Prints results. Each command says what is worth telling as a page, and a format lays that out.

mod annotations;
mod chat;
pub mod console;
pub mod github;
pub mod html;
mod json;
pub mod junit;
pub mod markdown;
pub mod page;
mod pages;
mod plain;
pub mod report_file;
#[cfg(test)]
mod samples;
pub mod webhook;

use std::io::{Result, Write};

pub use annotations::annotations;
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
    /// The most that its Markdown may take.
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
