//! What can be read without JavaScript: the verdict, the notes and the failures' names.

use std::io::{Result, Write};

use super::escape::Text;
use crate::output::page::{Block, Item, Page, short_line, test_name, verdict_word};
use crate::output::pages::verdict;
use harness_triage::evaluate::{Findings, Group, TriageReport};
use harness_triage::text::{counted, shortened};

/// Further blocks and items are folded away, so that the failures stay near the top.
const BLOCKS_OPEN: usize = 2;
const ITEMS_OPEN: usize = 4;
const MOST_ITEMS: usize = 500;
const LONGEST_LINE: usize = 2000;
const PLAIN_GROUPS: usize = 20;
const PLAIN_MEMBERS: usize = 5;

pub fn headline(out: &mut impl Write, report: &TriageReport) -> Result<()> {
    let (word, counts) = (verdict_word(report.verdict()), verdict::headline(report));
    write!(out, r#"<h1>{word}</h1><p id="summary">{}</p>"#, Text(&counts))
}

pub fn notes(out: &mut impl Write, page: &Page, has_failures: bool) -> Result<()> {
    let mut blocks: Vec<_> = page.blocks.iter().collect();
    if !page.is_in_order {
        blocks.reverse();
    }
    // Folding a single block would save little.
    let folds = has_failures && blocks.len() > BLOCKS_OPEN + 1;
    let (open, folded) = blocks.split_at(if folds { BLOCKS_OPEN } else { blocks.len() });
    open.iter().try_for_each(|each| block(out, each))?;
    if folds {
        let titles: Vec<_> = folded.iter().map(|each| title(each)).collect();
        write!(out, "<details><summary>{}</summary>", Text(&titles.join(" \u{b7} ")))?;
        folded.iter().try_for_each(|each| block(out, each))?;
        write!(out, "</details>")?;
    }
    Ok(())
}

fn title(block: &Block) -> &str {
    match block {
        Block::List { title, .. } => title,
        Block::Table { .. } => "A table",
        Block::Diff(_) => "A diff",
    }
}

/// The script puts its own section in this one's place.
pub fn failures(out: &mut impl Write, Findings { groups, tests, .. }: &Findings) -> Result<()> {
    if groups.is_empty() {
        return Ok(());
    }
    let name = |place: &usize| {
        let test = &tests[*place];
        test_name(test.suite.name.as_deref(), test.suite.variant(), test.id)
    };
    let item = |group: &Group| Item {
        subject: format!(
            "{}, {}",
            counted(group.tests.len(), "test"),
            short_line(&group.signature.to_string())
        ),
        members: (group.tests.iter().take(PLAIN_MEMBERS).map(name))
            .chain(more(group.tests.len(), PLAIN_MEMBERS))
            .collect(),
        ..Item::default()
    };
    let rest = more(groups.len(), PLAIN_GROUPS).map(Item::from);
    let items = groups.iter().take(PLAIN_GROUPS).map(item).chain(rest).collect();
    block(out, &Block::List { title: "Unexpected failures".into(), items })
}

fn more(all: usize, shown: usize) -> Option<String> {
    (all > shown).then(|| format!("and {} more, which --format json has", all - shown))
}

fn block(out: &mut impl Write, block: &Block) -> Result<()> {
    write!(out, r#"<section class="note">"#)?;
    match block {
        Block::List { title, items } => {
            write!(out, "<h2>{}</h2><div>", Text(title))?;
            let (open, folded) = items.split_at(items.len().min(ITEMS_OPEN));
            list(out, open)?;
            if !folded.is_empty() {
                write!(out, "<details><summary>{} more</summary>", folded.len())?;
                list(out, folded)?;
                write!(out, "</details>")?;
            }
            write!(out, "</div>")?;
        }
        Block::Table { header, rows } => table(out, header, rows)?,
        Block::Diff(diff) => write!(out, r#"<pre class="wide">{}</pre>"#, Text(diff))?,
    }
    write!(out, "</section>")
}

fn list(out: &mut impl Write, items: &[Item]) -> Result<()> {
    write!(out, "<ul>")?;
    for item in items.iter().take(MOST_ITEMS) {
        write!(out, "<li>{}", Text(&shortened(&item.subject, LONGEST_LINE)))?;
        if !item.members.is_empty() {
            list(out, &item.members.iter().map(Item::from).collect::<Vec<_>>())?;
        }
        for lines in [&item.details[..], item.command.as_slice()] {
            if !lines.is_empty() {
                write!(out, "<pre>{}</pre>", Text(&lines.join("\n")))?;
            }
        }
        write!(out, "</li>")?;
    }
    if let Some(more) = more(items.len(), MOST_ITEMS) {
        write!(out, "<li>{more}</li>")?;
    }
    write!(out, "</ul>")
}

fn table(out: &mut impl Write, header: &[&str], rows: &[Vec<String>]) -> Result<()> {
    write!(out, r#"<div class="wide scrolls"><table><thead><tr>"#)?;
    header.iter().try_for_each(|name| write!(out, "<th>{}</th>", Text(name)))?;
    write!(out, "</tr></thead><tbody>")?;
    for row in rows.iter().take(MOST_ITEMS) {
        write!(out, "<tr>")?;
        row.iter().try_for_each(|cell| write!(out, "<td>{}</td>", Text(cell)))?;
        write!(out, "</tr>")?;
    }
    if let Some(more) = more(rows.len(), MOST_ITEMS) {
        write!(out, r#"<tr><td colspan="{}">{more}</td></tr>"#, header.len())?;
    }
    write!(out, "</tbody></table></div>")
}
