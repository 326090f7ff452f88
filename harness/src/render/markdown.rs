//! Markdown, verdict first. Users' text only ever stands inside code, where nothing is markup.

use std::io::{Result, Write};

use super::{outline, summary};
use crate::text::printable;
use crate::triage::Judgement;

pub fn print(out: &mut impl Write, judgement: &Judgement) -> Result<()> {
    writeln!(out, "## {}", summary(judgement))?;
    for section in outline::of(judgement).iter().rev() {
        writeln!(out, "\n### {} ({})\n", section.title, section.items.len())?;
        for item in &section.items {
            let subject = printable(&item.subject);
            writeln!(out, "- {0} {subject} {0}", fence(&subject, 1))?;
            if !item.details.is_empty() {
                let lines: Vec<_> = item.details.iter().map(|line| printable(line)).collect();
                let block = lines.join("\n  ");
                writeln!(out, "  {0}\n  {block}\n  {0}", fence(&block, 3))?;
            }
        }
    }
    Ok(())
}

/// More backticks than `text` has in a row.
fn fence(text: &str, shortest: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(shortest.max(longest + 1))
}
