//! Markdown, verdict first. Users' text only ever stands inside code, where nothing is markup.

use std::io::{Result, Write};

use super::page::{Block, Item, Page};
use super::plain;
use crate::text::printable;

pub fn print(out: &mut impl Write, page: &Page) -> Result<()> {
    writeln!(out, "## {}", page.summary)?;
    let mut blocks: Vec<_> = page.blocks.iter().collect();
    if !page.is_in_order {
        blocks.reverse();
    }
    for block in blocks {
        writeln!(out)?;
        match block {
            Block::List { title, items } => {
                writeln!(out, "### {title}\n")?;
                items.iter().try_for_each(|item| print_item(out, item))?;
            }
            Block::Table { header, rows } => plain::table(
                out,
                header,
                rows.iter().map(|row| row.iter().map(|text| cell(text)).collect()).collect(),
            )?,
            Block::Diff(diff) => {
                writeln!(out, "{0}diff\n{1}{0}", fence(diff, 3), plain::diff_lines(diff))?
            }
        }
    }
    Ok(())
}

fn print_item(out: &mut impl Write, item: &Item) -> Result<()> {
    writeln!(out, "- {}", code(&item.subject))?;
    for member in &item.members {
        writeln!(out, "  - {}", code(member))?;
    }
    for (language, lines) in [("", &item.details[..]), ("sh", item.command.as_slice())] {
        if !lines.is_empty() {
            let block = lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n  ");
            writeln!(out, "  {0}{language}\n  {block}\n  {0}", fence(&block, 3))?;
        }
    }
    Ok(())
}

fn code(text: &str) -> String {
    let text = printable(text);
    format!("{0} {text} {0}", fence(&text, 1))
}

fn cell(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || c == ' ') {
        true => text.to_owned(),
        // A backslash before the pipe would otherwise undo its escape.
        false => code(text).replace("\\|", "\\ |").replace('|', "\\|"),
    }
}

/// More backticks than `text` has in a row.
fn fence(text: &str, shortest: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(shortest.max(longest + 1))
}
