//! A line of another tool's list, and the entries that it becomes.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::{Map, Value, json};

use super::reason::Reason;
use harness_triage::model::Kind;

/// A line that is neither blank nor a comment, before it is interpreted.
pub struct RawLine<'a> {
    pub number: usize,
    pub text: &'a str,
    /// The comment above it, which reaches to the next blank line or comment.
    pub comment: Rc<str>,
}

pub struct Line {
    pub number: usize,
    pub text: String,
    pub reason: Rc<Reason>,
    pub meaning: Meaning,
}

pub enum Meaning {
    Entries(Vec<NewEntry>),
    /// Having no entry says the same as the line does.
    NoFailure(String),
    Refused(String),
}

/// An entry that has no category yet.
#[derive(Clone, Default)]
pub struct NewEntry {
    pub key: String,
    /// The entry's `match`, unless the key is literal.
    pub pattern: Option<&'static str>,
    /// The key is the name of a test that has no class, whatever dots it has.
    pub is_whole_name: bool,
    pub suite: Option<String>,
    pub kind: Option<Kind>,
    pub when: BTreeMap<String, String>,
    pub flaky: bool,
    pub skip: bool,
}

impl Line {
    pub fn entries(&self) -> &[NewEntry] {
        match &self.meaning {
            Meaning::Entries(entries) => entries,
            Meaning::NoFailure(_) | Meaning::Refused(_) => &[],
        }
    }
}

impl NewEntry {
    pub fn fields(&self, category: &str, ticket: Option<&str>) -> Map<String, Value> {
        let fields = [
            ("category", Some(json!(category))),
            ("match", self.pattern.map(Value::from)),
            ("suite", self.suite.as_deref().map(Value::from)),
            ("kind", self.kind.map(|kind| kind.name().into())),
            ("when", (!self.when.is_empty()).then(|| json!(self.when))),
            ("flaky", self.flaky.then_some(json!(true))),
            ("skip", self.skip.then_some(json!(true))),
            ("issue", ticket.map(Value::from)),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }
}

/// Splits `text` into lines without their outer spaces. `is_disabled` recognises a line that was
/// commented out, which is no reason for the lines below it.
pub fn split(text: &str, is_disabled: impl Fn(&str) -> bool) -> Vec<RawLine<'_>> {
    let (mut lines, mut pending, mut comment) = (Vec::new(), Vec::new(), Rc::<str>::from(""));
    for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        // Joined files have byte order marks in the middle.
        let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if line.is_empty() {
            (pending, comment) = (Vec::new(), "".into());
        } else if line.starts_with('#') {
            let words = without_comment_marks(line);
            pending.extend(Some(words).filter(|words| !words.is_empty() && !is_disabled(words)));
        } else {
            if !pending.is_empty() {
                comment = std::mem::take(&mut pending).join(" ").into();
            }
            lines.push(RawLine { number: index + 1, text: line, comment: comment.clone() });
        }
    }
    lines
}

/// Keeps the `#` of a ticket, as in `# #123` and `#123`.
pub fn without_comment_marks(comment: &str) -> &str {
    let words = comment.trim_start_matches('#');
    let is_ticket = !words.is_empty() && words.bytes().all(|byte| byte.is_ascii_digit());
    if is_ticket { &comment[comment.len() - words.len() - 1..] } else { words.trim() }
}
