//! What is worth telling a person, in any format. A `&'static str` or a title is our own text.
//! Any other may be a user's, and a format must keep it from becoming markup.

use harness_triage::evaluate::Verdict;
use harness_triage::model::{Gap, LeftOut, TestId, label};

#[derive(Default)]
pub struct Page {
    /// In a terminal the end is read first, so the most urgent comes last.
    pub blocks: Vec<Block>,
    /// Our own text: the last line, or the heading.
    pub summary: String,
    /// Whether the blocks tell a story, whose order holds in every format.
    pub is_in_order: bool,
}

pub enum Block {
    List { title: String, items: Vec<Item> },
    Table { header: Vec<&'static str>, rows: Vec<Vec<String>> },
    Diff(String),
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

impl Page {
    /// Adds a list with its length after its title, unless it is empty.
    pub fn list(&mut self, title: &'static str, items: impl IntoIterator<Item = impl Into<Item>>) {
        let items: Vec<_> = items.into_iter().map(Into::into).collect();
        self.titled(format!("{title} ({})", items.len()), items);
    }

    pub fn titled(&mut self, title: String, items: Vec<Item>) {
        if !items.is_empty() {
            self.blocks.push(Block::List { title, items });
        }
    }

    /// For formats that are read from the top.
    pub fn urgent_first(&self) -> Vec<&Block> {
        let blocks = self.blocks.iter();
        if self.is_in_order { blocks.collect() } else { blocks.rev().collect() }
    }

    pub fn left_out<'a>(&mut self, suites: impl Iterator<Item = &'a LeftOut>) {
        self.list("Suites left out", suites.map(|left| format!("{}: {}", left.suite, left.reason)));
    }

    /// A gap's first line says what is wrong, and the rest is a log's end.
    pub fn gaps(&mut self, gaps: &[Gap]) {
        let item = |gap: &Gap| {
            let mut lines = gap.message.lines();
            let subject = lines.next().unwrap_or_default();
            Item { details: lines.map(short_line).collect(), ..subject.into() }
        };
        self.list("No proof", gaps.iter().map(item));
    }
}

pub fn short_line(line: &str) -> String {
    harness_triage::text::shortened(line, 240)
}

pub fn test_name(suite: Option<&str>, variant: Option<&str>, id: &TestId) -> String {
    match (suite, variant) {
        (None, None) => id.to_string(),
        _ => format!("{}: {id}", label(suite.unwrap_or_default(), variant)),
    }
}

/// A variant's name as JSON has it, in words.
pub fn words(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().replace('_', " ")
}

pub fn verdict_word(verdict: Verdict) -> String {
    words(verdict).to_uppercase()
}

/// The parts that are not zero, or else `nothing`.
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
