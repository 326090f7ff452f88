//! A failure's signature: its innermost real error, without what changes from run to run.

mod cause;
mod masks;

use schemars::JsonSchema;
use serde::Serialize;

pub use cause::first_statement;

use crate::model::{Failure, Kind, TestId};
use crate::text::{last_lines, regex_escaped};
use masks::Piece;

/// How the expressions that are written from a cause start.
const WRITTEN: &str = "(?m)";
const LINES_BEFORE: usize = 5;
const LINES_FROM_CAUSE: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
pub struct Signature {
    pub kind: Kind,
    /// Empty if the runner gave no reason.
    #[serde(rename = "signature")]
    pub text: String,
}

impl Signature {
    pub fn of(id: &TestId, failure: &Failure) -> Self {
        let mut text = String::new();
        for line in cause::of(failure) {
            // pytest marks the line of code that failed.
            let said = line.text.strip_prefix("> ").map_or(line.text, str::trim_start);
            if text == said {
                continue;
            }
            if !text.is_empty() {
                text.push_str(if text.ends_with(':') { " " } else { "; " });
            }
            masks::split(said, &id.name, |piece| match piece {
                Piece::Steady(steady) => text.push_str(steady),
                Piece::Changing(mask) => text.push_str(mask.placeholder),
            });
        }
        Self { kind: failure.kind, text }
    }
}

impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.text.as_str() {
            "" => f.write_str(self.kind.name()),
            text => write!(f, "{}: {text}", self.kind.name()),
        }
    }
}

/// An entry's `message` for the failures that have this one's signature.
pub fn expression(id: &TestId, failure: &Failure) -> Option<String> {
    let lines = cause::of(failure);
    let (mut written, mut says_something) = (String::from(WRITTEN), false);
    for (number, line) in lines.iter().enumerate() {
        written.push_str(if number > 0 { "(?s:.*)" } else { "" });
        written.push_str(line.start);
        masks::split(line.text, &id.name, |piece| match piece {
            Piece::Steady(steady) => {
                says_something |= !steady.trim().is_empty();
                written.push_str(&regex_escaped(steady));
            }
            Piece::Changing(mask) => written.push_str(mask.expression),
        });
        written.push_str(line.end);
    }
    // A failure that says nothing must not excuse one that says something.
    let is_silent = match failure.text.trim().is_empty() {
        true => cause::says_nothing(&failure.message),
        false => !says_something && failure.message.is_empty(),
    };
    if is_silent { Some(r"^\s*$".into()) } else { says_something.then_some(written) }
}

/// The lines of the failure's text that lead up to its cause, and a few after.
pub fn excerpt(failure: &Failure) -> Vec<&str> {
    let text = if failure.text.trim().is_empty() { &failure.message } else { &failure.text };
    let cause = cause::of(failure).last().and_then(|line| text.rfind(line.text));
    let Some(start) = cause.map(|at| cause::line_start(text, at)) else {
        return last_lines(text, LINES_BEFORE + LINES_FROM_CAUSE);
    };
    let is_filled = |line: &&str| !matches!(line.trim(), "" | "E");
    let from_cause =
        text[start..].lines().take_while(|line| !line.contains("To execute this test"));
    let mut lines = last_lines(&text[..start], LINES_BEFORE);
    lines.extend(from_cause.filter(is_filled).take(LINES_FROM_CAUSE));
    lines
}

#[cfg(test)]
mod tests;
