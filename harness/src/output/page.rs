//! A command's result, independent of the output format. Titles and `&'static str`s are trusted.
//! Any other string may be user text, which each format must escape.

use harness_triage::evaluate::Verdict;
use harness_triage::model::{Gap, LeftOut, TestId, label};

#[derive(Default)]
pub struct Page {
    /// The most urgent block is last, since a terminal is read from the end.
    pub blocks: Vec<Block>,
    /// Trusted text: the last line in a terminal, and the heading elsewhere.
    pub summary: String,
    /// Whether every format must keep the order of `blocks`.
    pub is_in_order: bool,
}

pub enum Block {
    List { kind: ListKind, title: String, items: Vec<Item> },
    Table { header: Vec<&'static str>, rows: Vec<Vec<String>> },
    Diff(String),
}

/// What a list means for the verdict. It decides the level of a CI annotation.
#[derive(Clone, Copy)]
pub enum ListKind {
    Note,
    /// Nothing to act on, such as known failures.
    Background,
    UnexpectedFailures,
    /// Reasons for a red verdict other than a test's failure.
    Errors,
}

#[derive(Default)]
pub struct Item {
    pub subject: String,
    pub members: Vec<String>,
    pub details: Vec<String>,
    pub command: Option<String>,
}

impl<T: Into<String>> From<T> for Item {
    fn from(subject: T) -> Self {
        Self { subject: subject.into(), ..Self::default() }
    }
}

impl Item {
    pub fn new(subject: impl Into<String>, details: impl IntoIterator<Item = String>) -> Self {
        Self { details: details.into_iter().collect(), ..subject.into().into() }
    }
}

impl Page {
    pub fn new(summary: String) -> Self {
        Self { summary, ..Self::default() }
    }

    pub fn in_order(summary: String) -> Self {
        Self { is_in_order: true, ..Self::new(summary) }
    }

    /// Adds a list of notes with their count after the title, unless it is empty.
    pub fn list(&mut self, title: &'static str, items: impl IntoIterator<Item = impl Into<Item>>) {
        self.list_of(ListKind::Note, title, items.into_iter().map(Into::into).collect());
    }

    pub fn list_of(&mut self, kind: ListKind, title: &'static str, items: Vec<Item>) {
        self.add(kind, &format!("{title} ({})", items.len()), items);
    }

    /// Adds a list under exactly this title, unless it is empty.
    pub fn add(&mut self, kind: ListKind, title: &str, items: Vec<Item>) {
        if !items.is_empty() {
            self.blocks.push(Block::List { kind, title: title.to_owned(), items });
        }
    }

    pub fn table(&mut self, header: &[&'static str], rows: impl IntoIterator<Item = Vec<String>>) {
        self.blocks.push(Block::Table { header: header.into(), rows: rows.into_iter().collect() });
    }

    /// For formats that are read from the top.
    pub fn urgent_first(&self) -> Vec<&Block> {
        let blocks = self.blocks.iter();
        if self.is_in_order { blocks.collect() } else { blocks.rev().collect() }
    }

    pub fn left_out<'a>(&mut self, suites: impl Iterator<Item = &'a LeftOut>) {
        self.list("Suites left out", suites.map(|left| format!("{}: {}", left.suite, left.reason)));
    }

    /// A gap's first line says what is wrong. Any further lines are the tail of a log.
    pub fn gaps(&mut self, gaps: &[Gap]) {
        let item = |gap: &Gap| {
            let mut lines = gap.message.lines();
            Item::new(lines.next().unwrap_or_default(), lines.map(short_line))
        };
        self.list_of(ListKind::Errors, "No proof", gaps.iter().map(item).collect());
    }
}

pub fn short_line(line: &str) -> String {
    harness_triage::text::shortened(line, 240)
}

/// The line that ends a list of which only `shown` items are shown.
pub fn more(all: usize, shown: usize) -> Option<String> {
    (all > shown).then(|| format!("and {} more, which --format json has", all - shown))
}

pub fn test_name(suite: Option<&str>, variant: Option<&str>, id: &TestId) -> String {
    match (suite, variant) {
        (None, None) => id.to_string(),
        _ => format!("{}: {id}", label(suite.unwrap_or_default(), variant)),
    }
}

/// An enum variant's JSON name, with spaces for underscores.
pub fn words(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().replace('_', " ")
}

pub fn verdict_word(verdict: Verdict) -> String {
    words(verdict).to_uppercase()
}

/// Joins the non-zero counts, as in `2 passed, 1 failed`. Returns `nothing` if all are zero.
pub fn tally<T: std::fmt::Display>(
    parts: impl IntoIterator<Item = (usize, T)>,
    nothing: &str,
) -> String {
    let parts = parts.into_iter().filter(|(count, _)| *count > 0);
    let parts: Vec<_> = parts.map(|(count, what)| format!("{count} {what}")).collect();
    if parts.is_empty() { nothing.to_owned() } else { parts.join(", ") }
}

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        0..60 => format!("{seconds:.1} s"),
        whole @ 60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
    }
}
