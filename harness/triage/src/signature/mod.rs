//! Splits a failure into errors, and gives it a signature: their causes, with the parts that vary
//! between runs masked. `table` classifies each line, `scan` and `python` group lines into blocks,
//! `errors` picks the failure's own errors, and `masks` hides what varies.
//!
//! **To add a mask**, for a value that gives one cause several signatures, add a line to `MASKS` in
//! `masks.rs`: a pattern, its placeholder, and the regular expression that an entry gets for it.
//! Then add a case to `what_changes_between_runs_goes` in `tests.rs`.
//!
//! **To add a framework or launcher**, add rows to `ROWS` in `table.rs`, above "Any test": a
//! `Role`, a pattern, and a line that it really printed. `.and(extent)` takes in further lines. The
//! first matching row wins, and a test checks each sample. A line prefix goes in `lines.rs`.

mod errors;
mod lines;
mod masks;
mod parse;
mod python;
mod scan;
mod shorten;
mod table;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

pub use errors::{Error, Errors, HANG_HEADING};
pub use parse::first_statement;
pub use shorten::{TOO_MUCH, append, shorten};

use crate::model::{Failure, Kind, TestId};
use crate::text::last_lines;
use errors::Context;
use masks::Numbers;

/// The prefix of an expression that must match an error's whole cause, as generated ones do.
pub const WHOLE_CAUSE: &str = r"\A";
/// The most errors in one signature.
const ERRORS_SHOWN: usize = 10;
const EXIT: &str = "Failed with exit code ";
const CAPTURED: &str = "----- Captured output -----";
const LINES_BEFORE: usize = 5;
const LINES_FROM_CAUSE: usize = 5;

regexes! {
    TIMEOUT = r"^(?:timed out after (?:[0-9]+[a-z]+ ?)+|Timeout)$";
    CHILD_PROCESS_FAILED = r"Expected (?:zero )?exit code .*but got|ProcessExitedException: |CalledProcessError: ";
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
pub struct Signature {
    pub kind: Kind,
    /// The causes of its errors, with ` | ` between them. Empty if the runner gave no reason.
    #[serde(rename = "signature")]
    pub text: String,
}

impl Signature {
    pub fn of(id: &TestId, failure: &Failure) -> Self {
        Self::of_errors(id, failure.kind, &Errors::of(failure).all)
    }

    pub fn of_errors<'e, 'a: 'e>(
        id: &TestId,
        kind: Kind,
        errors: impl IntoIterator<Item = &'e Error<'a>>,
    ) -> Self {
        let cause = |error: &Error| (error.is_termination, in_one_line(id, error));
        let mut causes: Vec<_> = errors.into_iter().map(cause).collect();
        // Ranks print in any order.
        causes.sort();
        causes.dedup();
        let mut causes = causes.into_iter().take(ERRORS_SHOWN).map(|(_, cause)| cause);
        let first = causes.next().unwrap_or_default();
        Self { kind, text: causes.fold(first, |text, cause| text + " | " + &cause) }
    }

    /// Whether `error` is one of the errors that the signature names.
    pub fn includes(&self, id: &TestId, error: &Error) -> bool {
        format!(" | {} | ", self.text).contains(&format!(" | {} | ", in_one_line(id, error)))
    }
}

/// What a signature says of `errors`, with nothing masked, and an empty line between errors.
pub fn unmasked(errors: &[Error]) -> String {
    let causes = errors.iter().take(ERRORS_SHOWN).map(cause_with_code);
    causes.filter(|cause| !cause.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn cause_with_code(error: &Error) -> String {
    let mut cause = error.cause();
    cause.extend(error.distinguishing_code().into_iter().flat_map(|code| ["\n", code]));
    cause
}

fn in_one_line(id: &TestId, error: &Error) -> String {
    match masks::masked(&cause_with_code(error), &id.name, Numbers::Kept) {
        masked if masked.contains('\n') => masked.replace(":\n", ": ").replace('\n', "; "),
        masked => masked,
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

/// Generates an entry's `message`, which matches the errors that have this error's cause.
pub fn expression(id: &TestId, error: &Error) -> String {
    let written = |text: &str, numbers| masks::expression(text, &id.name, numbers);
    let cause = written(&error.cause(), Numbers::Kept);
    // An entry fits both the harness's run of a CTest test and CTest's own XML.
    let cause = match cause.split_once(r"\n") {
        Some((exit, tail)) if exit.starts_with(EXIT) => format!(r"(?:{exit}\n)?{tail}"),
        None if error.is_termination && TIMEOUT.is_match(&error.cause()) => {
            r"(?:timed out after (?:\d+\w+ ?)+|Timeout)".into()
        }
        _ if error.lacks_exit_code => format!(r"(?:{EXIT}\d+\n)?{cause}"),
        _ => cause,
    };
    match error.context {
        None => format!("{WHOLE_CAUSE}{cause}$"),
        Some(Context::Line(line)) => {
            format!(r"{WHOLE_CAUSE}{cause}\n{}$", written(line, Numbers::Kept))
        }
        Some(Context::LogTail(line, numbers)) => {
            format!(r"{WHOLE_CAUSE}{cause}\n\n(?:.*\n)*{}(?m:$)", written(line, numbers))
        }
        Some(Context::EmptyLogTail) => format!(r"{WHOLE_CAUSE}{cause}\n\n$"),
    }
}

/// Appends the test's output if a child or peer made a Python test fail: the cause is there.
pub fn add_output(failure: &mut Arc<Failure>, output: impl FnOnce() -> String) {
    if python::has_error_lines(&failure.text)
        && !failure.text.contains(CAPTURED)
        && (CHILD_PROCESS_FAILED.is_match(&failure.message) || Errors::of(failure).is_follow_on)
    {
        let output = output();
        if !output.trim().is_empty() {
            let text = format!("{}\n{CAPTURED}\n{output}", failure.text.trim_end());
            Arc::make_mut(failure).text = Failure::new(failure.kind, "", text).text.clone();
        }
    }
}

/// The lines of the failure's text that lead up to `error`, and a few after.
pub fn excerpt<'a>(failure: &'a Failure, error: &Error) -> Vec<&'a str> {
    let text = if failure.text.trim().is_empty() { &failure.message } else { &failure.text };
    let start = scan::addresses(text).start;
    let in_text =
        |line: &&str| scan::addresses(line).start.checked_sub(start).filter(|at| *at < text.len());
    let place = error.lines.iter().find_map(in_text).or_else(|| text.rfind(error.lines.first()?));
    let Some(start) = place.map(|at| text[..at].rfind('\n').map_or(0, |end| end + 1)) else {
        let text = errors::around_hang_detail(text).1.unwrap_or(text);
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
