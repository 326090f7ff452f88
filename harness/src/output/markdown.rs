//! Markdown, with the verdict first. User text appears only in code spans and code blocks.

use super::page::{Block, Item, Page};
use super::plain;
use harness_triage::text::{printable, printable_line, shortened};

/// GitHub allows 65,536 characters in a comment. This limit is in bytes, which are never fewer, and
/// leaves some space for whoever posts the comment.
pub const COMMENT_BYTES: usize = 64_500;

/// The limits for an item in a section that is too long.
const BRIEF_CHARACTERS: usize = 300;
const BRIEF_MEMBERS: usize = 5;
const BRIEF_DETAILS: usize = 12;

/// Reserved in each section for the note on what was omitted.
const OMISSION_BYTES: usize = 64;
const FOOTER: &str =
    "\n_This is shortened to fit. `--json` and `--format json` leave nothing out._\n";

/// Renders at most `limit` bytes, provided that the heading and the footer fit. Sections share the
/// budget evenly, so that many failures cannot push out a note.
pub fn within(page: &Page, limit: usize) -> String {
    let heading = format!("## {}\n", page.summary);
    let blocks = page.urgent_first();
    let mut sections: Vec<_> = blocks.iter().map(|block| Section::whole(block).text()).collect();
    let size = |sections: &[String]| sections.iter().map(String::len).sum::<usize>();
    if heading.len() + size(&sections) <= limit {
        return heading + &sections.concat();
    }
    let mut budget = limit.saturating_sub(heading.len() + FOOTER.len());
    // Short sections go first, and leave their unused share to the others.
    let mut order: Vec<_> = (0..sections.len()).collect();
    order.sort_by_key(|index| sections[*index].len());
    for (done, &index) in order.iter().enumerate() {
        let share = budget / (order.len() - done);
        if sections[index].len() > share {
            sections[index] = Section::brief(blocks[index], share).cut_to(share);
        }
        budget -= sections[index].len();
    }
    heading + &sections.concat() + FOOTER
}

/// A rendered block, which can be truncated between entries.
struct Section {
    head: String,
    entries: Vec<String>,
}

impl Section {
    fn whole(block: &Block) -> Self {
        match block {
            Block::List { title, items, .. } => Self::list(title, items.iter().map(entry)),
            Block::Table { header, rows } => Self::table(header, rows, usize::MAX),
            Block::Diff(diff) => {
                let diff = format!("{0}diff\n{1}{0}\n", fence(diff, 3), plain::diff_lines(diff));
                Self { head: "\n".into(), entries: vec![diff] }
            }
        }
    }

    fn brief(block: &Block, budget: usize) -> Self {
        match block {
            Block::List { title, items, .. } => {
                Self::list(title, items.iter().map(|item| brief_entry(item, budget)))
            }
            Block::Table { header, rows } => Self::table(header, rows, BRIEF_CHARACTERS),
            Block::Diff(_) => {
                Self { head: "\n".into(), entries: vec!["_The diff is left out._\n".into()] }
            }
        }
    }

    fn list(title: &str, entries: impl Iterator<Item = String>) -> Self {
        Self { head: format!("\n### {title}\n\n"), entries: entries.collect() }
    }

    fn table(header: &[&str], rows: &[Vec<String>], characters: usize) -> Self {
        let cells =
            |row: &Vec<String>| row.iter().map(|text| cell(&shortened(text, characters))).collect();
        let mut table = Vec::new();
        plain::table(&mut table, header, rows.iter().map(cells).collect()).expect("in memory");
        let table = String::from_utf8_lossy(&table);
        let mut lines = table.split_inclusive('\n');
        let head = format!("\n{}", lines.by_ref().take(2).collect::<String>());
        Self { head, entries: lines.map(str::to_owned).collect() }
    }

    fn text(self) -> String {
        self.head + &self.entries.concat()
    }

    fn cut_to(mut self, budget: usize) -> String {
        let mut used = self.head.len() + OMISSION_BYTES;
        if used > budget {
            return String::new();
        }
        let fits = |entry: &&String| {
            used += entry.len();
            used <= budget
        };
        let kept = self.entries.iter().take_while(fits).count();
        if kept < self.entries.len() {
            self.entries.truncate(kept);
            self.entries.push(match kept {
                0 => "\n_All are left out._\n".into(),
                _ => format!("\n_All but the first {kept} are left out._\n"),
            });
        }
        self.text()
    }
}

fn entry(item: &Item) -> String {
    let mut text = format!("- {}\n", code(&item.subject));
    text.extend(item.members.iter().map(|member| format!("  - {}\n", code(member))));
    for (language, lines) in [("", &item.details[..]), ("sh", item.command.as_slice())] {
        if !lines.is_empty() {
            let lines: Vec<_> = lines.iter().map(|line| printable_line(line)).collect();
            let block = lines.join("\n  ");
            text += &format!("  {0}{language}\n  {block}\n  {0}\n", fence(&block, 3));
        }
    }
    text
}

/// Shortens an item. Keeps only the subject if the item would take over half of `budget`.
fn brief_entry(item: &Item, budget: usize) -> String {
    let short = |line: &String| shortened(line, BRIEF_CHARACTERS);
    let first = |lines: &[String], count: usize| {
        let omission = (lines.len() > count).then(|| "(the rest is left out)".to_owned());
        lines.iter().take(count).map(short).chain(omission).collect()
    };
    let brief = entry(&Item {
        subject: short(&item.subject),
        members: first(&item.members, BRIEF_MEMBERS),
        details: first(&item.details, BRIEF_DETAILS),
        // Never shortened: a partial command would run something else.
        command: item.command.clone(),
    });
    let has_more = !item.members.is_empty() || !item.details.is_empty() || item.command.is_some();
    match has_more && brief.len() > budget / 2 {
        true => format!("- {} (the rest is left out)\n", code(&short(&item.subject))),
        false => brief,
    }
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

/// A fence that is longer than any run of backticks in `text`.
fn fence(text: &str, shortest: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(shortest.max(longest + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::output::samples::{is_workflow_command, pages};

    /// Whether each fence that opens a block is matched by one at least as long.
    fn closes_its_fences(markdown: &str) -> bool {
        let mut open = None;
        for line in markdown.lines().map(str::trim) {
            let ticks = line.len() - line.trim_start_matches('`').len();
            open = match open {
                None => (ticks >= 3).then_some(ticks),
                Some(length) => (ticks < length || ticks < line.len()).then_some(length),
            };
        }
        open.is_none()
    }

    proptest! {
        #![proptest_config(crate::seeded(40))]

        #[test]
        fn any_limit_holds_and_a_cut_is_told(page in pages(), limit in 200..20_000usize) {
            let (whole, cut) = (within(&page, usize::MAX), within(&page, limit));
            prop_assert!(cut.len() <= limit);
            prop_assert_eq!(cut.lines().next(), whole.lines().next());
            prop_assert_eq!(cut == whole, whole.len() <= limit);
            prop_assert_eq!(cut != whole, cut.ends_with(FOOTER));
            prop_assert!(closes_its_fences(&cut));
            prop_assert!(!whole.lines().chain(cut.lines()).any(is_workflow_command));
        }

        #[test]
        fn a_comment_has_the_start_of_every_list(page in pages()) {
            let comment = within(&page, COMMENT_BYTES);
            for block in &page.blocks {
                let Block::List { title, .. } = block else { unreachable!() };
                let start = format!("\n### {title}\n\n- `");
                prop_assert!(comment.contains(&start), "{}", title);
            }
        }
    }
}
