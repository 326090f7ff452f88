//! Reads a failure's message and text together, in the form that its runner gives them.

use super::lines::{self, Line};
use super::python;
use super::scan::{self, Finding, Scanned, Span, addresses};
use super::table::{self, Role};
use crate::model::{Failure, Kind};

regexes! {
    /// Catch2's and Jest's words before an error.
    HEADING = r"^(?:FAILED:|due to (?:a fatal error condition|unexpected exception with messages?):|● Test suite failed to run)$";
    GTEST_PLACE = r"^(?:unknown file|[^ :]+\.[a-z]+:[0-9]+)(?:: Failure)?$";
}

/// A failure's message and text together.
pub struct Reading<'a> {
    pub scanned: Scanned<'a>,
    /// The finding that the message reports.
    pub reported: Option<usize>,
    pub headline: &'a str,
    /// Whether the runner does not say what the error is, and the text is what the test printed.
    pub is_log: bool,
}

impl<'a> Reading<'a> {
    pub fn of(failure: &'a Failure) -> Self {
        let (message, text) = (&*failure.message, &*failure.text);
        let said = lines::of(message);
        let mut filled = said.iter().map(|line| line.text).filter(|line| !line.is_empty());
        let headline = without_phase(filled.next().unwrap_or(&message[..0]));
        let is_marked = python::has_error_lines(text);
        let is_silent = || filled.clone().next().is_none() && says_nothing(headline);
        let is_pytests =
            is_marked && !headline.is_empty() && text.contains(headline) && headline != "Failed";
        let is_silent = !is_pytests && is_silent();

        let end = text.trim_end();
        if end.ends_with(": DocTestFailure") || end.ends_with(": UnexpectedException") {
            let scanned = Scanned { findings: python::doctests(text), ..Scanned::default() };
            return Self { scanned, reported: None, headline, is_log: false };
        }
        if let Some(error) = one_error(message, text, headline, &said).filter(|_| !is_marked) {
            let scanned = Scanned { findings: vec![error], ..Scanned::default() };
            return Self { scanned, reported: Some(0), headline, is_log: false };
        }
        let is_log = is_silent || failure.kind.is_cut_off() && !is_pytests;
        let mut scanned = scan::scan(text, is_log);
        let mut reported = None;
        if is_silent {
            let role = table::role(headline).filter(|role| *role != Role::Generic);
            let spans = vec![addresses(message)];
            scanned
                .findings
                .extend(role.map(|role| Finding { spans, ..Finding::new(role, vec![headline]) }));
        } else {
            let mut own = match message.contains("Traceback (") {
                true => scan::scan(message, false).findings,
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
                reported.get_or_insert(join(&mut scanned.findings, error, failure));
            }
        }
        Self { scanned, reported, headline, is_log }
    }
}

/// Adds an error of the message to those of the text, which may have it already. Gives its place.
fn join<'a>(findings: &mut Vec<Finding<'a>>, error: Finding<'a>, failure: &Failure) -> usize {
    let first = error.evidence.first().or(error.lines.first()).copied().unwrap_or_default();
    let (text, start) = (&*failure.text, addresses(&failure.text).start);
    let states = |finding: &Finding| {
        finding.lines.iter().chain(&finding.evidence).any(|line| *line == first)
    };
    let has = |finding: &Finding| {
        let part =
            |span: &Span| text.get(span.start.checked_sub(start)?..span.end.checked_sub(start)?);
        finding.spans.iter().filter_map(part).any(|part| part.contains(first))
    };
    // unittest's reporters put a message's lines into one, and pytest adds a word to its own.
    let is_flattened = |finding: &Finding| {
        let words = finding.lines.first().and_then(|line| line.split_once(": "));
        words.is_some_and(|(_, words)| first.starts_with(words))
            || finding.lines.first().copied() == first.strip_prefix("Failed: ")
    };
    let last = |fits: &dyn Fn(&Finding) -> bool| findings.iter().rposition(fits);
    let place =
        findings.iter().position(states).or_else(|| last(&has).or_else(|| last(&is_flattened)));
    match place {
        Some(place) => findings[place].absorb(error),
        None => findings.push(error),
    }
    place.unwrap_or(findings.len() - 1)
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

/// The error of a framework that reports each by itself: GoogleTest, Catch2, Jest or JUnit.
fn one_error<'a>(
    message: &'a str,
    text: &'a str,
    headline: &str,
    said: &[Line<'a>],
) -> Option<Finding<'a>> {
    let from = |lines: &mut dyn Iterator<Item = &'a str>| {
        let mut lines = lines.filter(|line| !line.is_empty() && !HEADING.is_match(line));
        let mut error = Finding::new(Role::Error, scan::statement(lines.next()?, lines));
        error.spans = vec![addresses(message), addresses(text)];
        Some(error)
    };
    let lines = || text.lines().map(str::trim);
    let first = text.trim_start().lines().next().unwrap_or_default();
    let is_class = |word: &str| word.contains('.') || word.ends_with("Error");
    if said.len() > 1 && GTEST_PLACE.is_match(headline) {
        from(&mut said.iter().skip(1).map(|line| line.text))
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

pub fn says_nothing(message: &str) -> bool {
    matches!(table::role(message.trim()), Some(Role::Generic | Role::Exit | Role::Count))
}
