//! Reads a failure's message and text together, in the form that its runner gives them.

use super::lines::{self, Line};
use super::python;
use super::scan::{self, Block, Scanned, Span, addresses};
use super::table::{self, Role};
use crate::model::{Failure, Kind};

regexes! {
    /// Catch2's and Jest's headings before an error.
    HEADING = r"^(?:FAILED:|due to (?:a fatal error condition|unexpected exception with messages?):|● Test suite failed to run)$";
    /// The cause that the harness adds to a crash's message.
    RANKS_CAUSE = r": (?:ranks? [0-9, -]+(?:and [0-9]+ more )?(?:of a subgroup of [0-9]+ )?(?:died|never entered|called|waits? in|had an error|left the|is stopped|are stopped)|ranks disagree on a collective|communicators are used in ).*$";
    GTEST_LOCATION = r"^(?:unknown file|[^ :]+\.[a-z]+:[0-9]+)(?:: Failure)?$";
}

pub struct ParsedFailure<'a> {
    pub scanned: Scanned<'a>,
    /// The index of the block that the message reports.
    pub reported: Option<usize>,
    pub headline: &'a str,
    /// Whether the text is only the test's output, because the runner did not identify the error.
    pub is_log: bool,
}

impl<'a> ParsedFailure<'a> {
    pub fn of(failure: &'a Failure) -> Self {
        let (message, text) = (&*failure.message, &*failure.text);
        // Which rank crashes first may differ between runs, so it is no part of the error.
        let cause = (failure.kind == Kind::Crash).then(|| RANKS_CAUSE.find(message)).flatten();
        let message = cause.map_or(message, |cause| &message[..cause.start()]);
        let message_lines = lines::of(message);
        let mut filled = message_lines.iter().map(|line| line.text).filter(|line| !line.is_empty());
        let headline = without_phase(filled.next().unwrap_or(&message[..0]));
        let is_marked = python::has_error_lines(text);
        let is_silent = || filled.clone().next().is_none() && is_generic_message(headline);
        let is_pytests =
            is_marked && !headline.is_empty() && text.contains(headline) && headline != "Failed";
        let is_silent = !is_pytests && is_silent();

        let end = text.trim_end();
        if end.ends_with(": DocTestFailure") || end.ends_with(": UnexpectedException") {
            let scanned = Scanned { blocks: python::doctests(text), ..Scanned::default() };
            return Self { scanned, reported: None, headline, is_log: false };
        }
        if let Some(error) =
            one_error(message, text, headline, &message_lines).filter(|_| !is_marked)
        {
            let scanned = Scanned { blocks: vec![error], ..Scanned::default() };
            return Self { scanned, reported: Some(0), headline, is_log: false };
        }
        let is_log = is_silent || failure.kind.is_cut_off() && !is_pytests;
        let mut scanned = scan::scan(text, is_log);
        let mut reported = None;
        if is_silent {
            let role = table::role(headline).filter(|role| *role != Role::Generic);
            let spans = vec![addresses(message)];
            let block = role.map(|role| Block { spans, ..Block::new(role, vec![headline]) });
            scanned.blocks.extend(block);
        } else {
            let mut own = match message.contains("Traceback (") {
                true => scan::scan(message, false).blocks,
                false => Vec::new(),
            };
            if own.is_empty() {
                let unquoted = filled.map(|line| match failure.kind {
                    Kind::Error => line.strip_suffix('"').unwrap_or(line),
                    _ => line,
                });
                // What the harness adds to a timeout's first line differs from run to run.
                let rest =
                    unquoted.take(if failure.kind == Kind::Timeout { 0 } else { usize::MAX });
                own.push(python::exception(headline, rest, None));
                own[0].spans.push(addresses(message));
            }
            for error in own {
                reported.get_or_insert(join(&mut scanned.blocks, error, failure));
            }
        }
        Self { scanned, reported, headline, is_log }
    }
}

/// Merges an error from the message into the text's blocks, or appends it. Returns its index.
fn join<'a>(blocks: &mut Vec<Block<'a>>, error: Block<'a>, failure: &Failure) -> usize {
    let first = error.evidence.first().or(error.lines.first()).copied().unwrap_or_default();
    let (text, start) = (&*failure.text, addresses(&failure.text).start);
    let states =
        |block: &Block| block.lines.iter().chain(&block.evidence).any(|line| *line == first);
    let has = |block: &Block| {
        let part =
            |span: &Span| text.get(span.start.checked_sub(start)?..span.end.checked_sub(start)?);
        block.spans.iter().filter_map(part).any(|part| part.contains(first))
    };
    // unittest's reporters put a message's lines into one, and pytest adds a word to its own.
    let is_flattened = |block: &Block| {
        let words = block.lines.first().and_then(|line| line.split_once(": "));
        words.is_some_and(|(_, words)| first.starts_with(words))
            || block.lines.first().copied() == first.strip_prefix("Failed: ")
    };
    let last = |fits: &dyn Fn(&Block) -> bool| blocks.iter().rposition(fits);
    let index =
        blocks.iter().position(states).or_else(|| last(&has).or_else(|| last(&is_flattened)));
    match index {
        Some(index) => blocks[index].merge_from(error),
        None => blocks.push(error),
    }
    index.unwrap_or(blocks.len() - 1)
}

/// pytest's XML says `failed on setup with "..."`.
fn without_phase(headline: &str) -> &str {
    let inner = headline.strip_prefix("failed on ").and_then(|rest| rest.split_once(" with \""));
    inner.map_or(headline, |(_, error)| error.strip_suffix('"').unwrap_or(error))
}

/// The first line of an error's text after Catch2's and Jest's headings.
pub fn first_statement(text: &str) -> &str {
    let mut lines = text.lines().map(|line| Line::new(line).text);
    lines.find(|line| !line.is_empty() && !HEADING.is_match(line)).unwrap_or(&text[..0])
}

/// Parses the failure of a framework that reports errors singly: GoogleTest, Catch2, Jest or JUnit.
fn one_error<'a>(
    message: &'a str,
    text: &'a str,
    headline: &str,
    message_lines: &[Line<'a>],
) -> Option<Block<'a>> {
    let from = |lines: &mut dyn Iterator<Item = &'a str>| {
        let mut lines = lines.filter(|line| !line.is_empty() && !HEADING.is_match(line));
        let mut error = Block::new(Role::Error, scan::statement(lines.next()?, lines));
        error.spans = vec![addresses(message), addresses(text)];
        Some(error)
    };
    let lines = || text.lines().map(str::trim);
    let first = text.trim_start().lines().next().unwrap_or_default();
    let is_class = |word: &str| word.contains('.') || word.ends_with("Error");
    if message_lines.len() > 1 && GTEST_LOCATION.is_match(headline) {
        from(&mut message_lines.iter().skip(1).map(|line| line.text))
    } else if HEADING.is_match(first) && (first != "FAILED:" || text.contains("\nat ")) {
        from(&mut lines())
    } else if memchr::memmem::find(text.as_bytes(), b" at ").is_some()
        && first.contains(headline)
        && first.split([':', ' ']).next().is_some_and(is_class)
        && text.lines().any(|line| line.starts_with(' ') && line.trim_start().starts_with("at "))
    {
        let mut error = from(&mut lines())?;
        error.lines.splice(..0, lines().rev().find_map(|line| line.strip_prefix("Caused by: ")));
        Some(error)
    } else {
        None
    }
}

pub fn is_generic_message(message: &str) -> bool {
    matches!(table::role(message.trim()), Some(Role::Generic | Role::Exit | Role::Count))
}
