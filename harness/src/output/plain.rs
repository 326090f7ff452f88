//! Text for a terminal. No line starts with user text, which a CI service could run as a command.

use std::io::{Result, Write};

use super::page::{Block, Page};
use harness_triage::text::printable;

pub fn print(out: &mut impl Write, page: &Page) -> Result<()> {
    for block in &page.blocks {
        match block {
            Block::List { title, items, .. } => {
                writeln!(out, "{title}:")?;
                for item in items {
                    writeln!(out, "  - {}", printable(&item.subject))?;
                    let members = item.members.iter().map(|line| ('*', line));
                    let details = item.details.iter().map(|line| ('|', line));
                    let command = item.command.iter().map(|line| ('$', line));
                    for (mark, line) in members.chain(details).chain(command) {
                        writeln!(out, "    {mark} {}", printable(line))?;
                    }
                }
            }
            Block::Table { header, rows } => {
                let cells = |row: &Vec<String>| {
                    row.iter().map(|cell| printable(cell).replace('|', "\\|")).collect()
                };
                table(out, header, rows.iter().map(cells).collect())?;
            }
            Block::Diff(diff) => write!(out, "{}", diff_lines(diff))?,
        }
        writeln!(out)?;
    }
    writeln!(out, "{}", page.summary)
}

/// Keeps tabs and line ends, so that `patch` can use it.
pub fn diff_lines(diff: &str) -> String {
    let line = |line: &str| {
        let text = line.trim_end_matches(['\r', '\n']);
        text.split('\t').map(printable).collect::<Vec<_>>().join("\t") + &line[text.len()..]
    };
    diff.split_inclusive('\n').map(line).collect()
}

/// The table is valid Markdown too, so it can be pasted into a pull request.
pub fn table(out: &mut impl Write, header: &[&str], mut rows: Vec<Vec<String>>) -> Result<()> {
    rows.insert(0, header.iter().map(|name| name.to_string()).collect());
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max).min(100)
    };
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    rows.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());
    for row in rows {
        for (cell, width) in row.iter().zip(&widths) {
            write!(out, "| {cell:width$} ")?;
        }
        writeln!(out, "|")?;
    }
    Ok(())
}
