//! Prints a judgement.

mod markdown;
mod outline;

use std::io::{Result, Write};

use crate::text::printable;
use crate::triage::{Judgement, Verdict};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Markdown,
}

pub fn print(out: &mut impl Write, judgement: &Judgement, format: Format) -> Result<()> {
    match format {
        Format::Text => text(out, judgement),
        Format::Markdown => markdown::print(out, judgement),
        Format::Json => {
            serde_json::to_writer(&mut *out, judgement)?;
            writeln!(out)
        }
    }
}

/// No line starts with a test's own text, which a CI service could take for a command.
fn text(out: &mut impl Write, judgement: &Judgement) -> Result<()> {
    for section in outline::of(judgement) {
        writeln!(out, "{} ({}):", section.title, section.items.len())?;
        for item in &section.items {
            writeln!(out, "  - {}", printable(&item.subject))?;
            for line in &item.details {
                writeln!(out, "    | {}", printable(line))?;
            }
        }
        writeln!(out)?;
    }
    writeln!(out, "{}", summary(judgement))
}

fn summary(judgement: &Judgement) -> String {
    let counts = &judgement.counts;
    let parts = [
        (counts.passed, "passed"),
        (counts.unexpected, "unexpected failures"),
        (counts.known, "known failures"),
        (counts.flaky, "flaky"),
        (counts.not_run, "not run"),
        (counts.skipped, "skipped"),
    ];
    let parts: Vec<_> = parts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{count} {what}"))
        .collect();
    let verdict = match judgement.verdict {
        Verdict::Passed => "PASSED",
        Verdict::Failed => "FAILED",
        Verdict::Incomplete => "INCOMPLETE",
    };
    format!(
        "{} -> {verdict}",
        if parts.is_empty() { "no tests".to_owned() } else { parts.join(", ") }
    )
}
