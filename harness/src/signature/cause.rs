//! Finds the lines that say what went wrong, among tracebacks, wrappers and logs.

use std::sync::LazyLock;

use regex::Regex;

use crate::model::{Failure, Kind};
use crate::text::last_lines;

const LINE_CHARACTERS: usize = 240;
/// Of a log in which nothing complains.
const LAST_LINES: usize = 3;
const TRACEBACK: &str = "Traceback (most recent call last):";

/// A part of the failure's message or text. All the lines of a cause are in the same one.
pub struct Line<'a> {
    pub text: &'a str,
    /// Regular expressions that hold the text to its place in the line.
    pub start: &'static str,
    pub end: &'static str,
}

macro_rules! expressions {
    ($($(#[$about:meta])* $name:ident = $text:expr;)*) => {$(
        $(#[$about])*
        static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($text).expect("valid"));
    )*};
}

expressions! {
    /// A message that says only that the test failed.
    EMPTY_WORDS = r"^(?:(?:the test |test )?(?i:failed|failure|error)\.?|the process exited with code \d+|collection failure|internal error|)$";
    /// An error that only passes another on, or that follows from another rank's.
    SECOND_HAND = r"(?:Process|Thread) \d+ (?:exited|terminated) with|ProcessRaisedException|ChildFailedError|Connection (?:reset|closed) by peer|Broken pipe|remote process exited|ncclRemoteError|communicator was aborted";
    /// An error that could be any assertion's.
    BARE = r"^(?:AssertionError:?|(?:AssertionError: )?assert (?:False|0|None)|AssertionError: (?:False is not true|True is not false))$";
    LAST_WORDS = r"what\(\): |Assertion .* failed|Fatal Python error: |ERROR: \w+Sanitizer: |has overflowed its stack|SIG[A-Z]+ - |A jest worker process|terminate called without|^free\(\): |double free|stack smashing|Expected exit code";
    COMPLAINT = r"(?i-u)error|fail|fatal|assert|exception|abort|mismatch|wrong";
    /// A heading, a count of zero or a test's name, which has a complaint's words and is none.
    ALL_CLEAR = r"(?i-u)^#|\bINFO\b|\b(?:0|no) (?:error|fail|mismatch)|(?:error|fail)[a-z]*[:=] ?0\b|^\[ +(?:RUN|OK) +\]|\b(?:ok|passed)\.?$";
    /// A panic that is the same wherever it happens.
    BARE_PANIC = r"Option::unwrap\(\)|^explicit panic$|^not (?:yet )?implemented$|unreachable code$|^assertion failed: [a-z_]+$";
    GTEST_PLACE = r"^(?:unknown file|[^ :]+\.[a-z]+:[0-9]+)(?:: Failure)?$";
}

pub fn of<'a>(failure: &'a Failure) -> Vec<Line<'a>> {
    let (source, lines) = find(failure);
    // pytest's XML puts the message of a set-up error in quotes, and its plug-in does not.
    let may_be_quoted = std::ptr::eq(source, &*failure.message) && failure.kind == Kind::Error;
    let place = |line: &'a str| {
        let length = line.char_indices().nth(LINE_CHARACTERS).map_or(line.len(), |(end, _)| end);
        let (before, rest) = source.split_at(offset(source, line));
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = rest[length..].split('\n').next().unwrap_or_default();
        let start = match before {
            "" if may_be_quoted => r#"(?:^|")"#,
            "" => "^",
            _ if before.ends_with('"') => r#"(?:^|")"#,
            _ if before.trim().is_empty() => r"^\s*",
            _ if before.trim_end_matches(' ') == "E" => "^E *",
            _ => "",
        };
        let end = match after {
            "" if !may_be_quoted => "$",
            "" | "\"" => "\"?$",
            _ if after.trim().is_empty() => r"\s*$",
            _ => "",
        };
        Line { text: &line[..length], start, end }
    };
    lines.into_iter().map(str::trim).filter(|line| !line.is_empty()).map(place).collect()
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |end| end + 1)
}

pub fn says_nothing(message: &str) -> bool {
    EMPTY_WORDS.is_match(message)
}

fn offset(source: &str, part: &str) -> usize {
    part.as_ptr().addr() - source.as_ptr().addr()
}

fn filled_lines(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.lines().map(|line| unframed(line).trim()).filter(|line| !line.is_empty())
}

/// The lines after the one that `part` is in.
fn lines_after<'a>(source: &'a str, part: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    filled_lines(source[offset(source, part)..].split_once('\n').map_or("", |(_, rest)| rest))
}

/// Without pytest's `E` and the rank that PyTorch puts first. The indentation stays.
fn unframed(line: &str) -> &str {
    let line = line
        .strip_prefix('E')
        .filter(|rest| rest.starts_with("   ") || rest.is_empty())
        .unwrap_or(line);
    let after_rank = line.trim_start().strip_prefix("[rank").and_then(|rest| rest.split_once("]:"));
    after_rank.map_or(line, |(_, rest)| rest)
}

fn find(failure: &Failure) -> (&str, Vec<&str>) {
    let (message, text) = (&*failure.message, &*failure.text);
    let headline = filled_lines(message).next().map_or(&message[..0], without_phase);
    let in_text = |lines| (text, lines);
    let found = match failure.kind {
        // What a test printed before it hung differs from run to run.
        Kind::Timeout | Kind::NotStarted if !headline.is_empty() => None,
        Kind::Timeout => Some(in_text(Vec::from_iter(
            filled_lines(text).next().filter(|line| line.contains("imeout")),
        ))),
        Kind::Crash => panic(text).map(in_text).or_else(|| {
            let last_words = |source| {
                Some((source, vec![filled_lines(source).find(|line| LAST_WORDS.is_match(line))?]))
            };
            last_words(message).or_else(|| last_words(text))
        }),
        _ => python(message, text)
            .or_else(|| panic(text).or_else(|| java(text, headline)).map(in_text))
            .or_else(|| {
                EMPTY_WORDS.is_match(headline).then(|| output(text, headline))?.map(in_text)
            }),
    };
    found.unwrap_or_else(|| (message, with_detail(message, headline)))
}

/// pytest's XML says `failed on setup with "..."`.
fn without_phase(headline: &str) -> &str {
    let inner = headline.strip_prefix("failed on ").and_then(|rest| rest.split_once(" with \""));
    inner.map_or(headline, |(_, error)| error.strip_suffix('"').unwrap_or(error))
}

/// Adds the following lines where the first does not tell one cause from another.
fn with_detail<'a>(source: &'a str, first: &'a str) -> Vec<&'a str> {
    let rest = || lines_after(source, first);
    if GTEST_PLACE.is_match(first) {
        return rest().take_while(|line| *line != "Google Test trace:").take(5).collect();
    }
    if first.contains("NCCL error") {
        let mut near = rest().take(4).skip_while(|line| *line != "Last error:");
        let is_reason =
            |line: &&str| !line.starts_with("Exception raised") && !line.starts_with("To execute");
        let reason = near
            .nth(1)
            .filter(is_reason)
            .or_else(|| rest().next().filter(|line| line.starts_with("nccl")));
        return vec![reason.unwrap_or(first)];
    }
    let is_lead_in =
        first.ends_with(':') && !BARE.is_match(first) || first.starts_with("Error: expect(");
    // PyTorch compares a rank's exit code like any other number.
    let is_detail = |line: &&str| {
        is_lead_in && line.contains(char::is_alphanumeric) || line.starts_with("Expected exit code")
    };
    std::iter::once(first).chain(rest().take(5).find(is_detail)).collect()
}

fn python<'a>(message: &'a str, text: &'a str) -> Option<(&'a str, Vec<&'a str>)> {
    let (source, error) = [message, text]
        .into_iter()
        .find_map(|source| Some((source, innermost_exception(source)?)))?;
    if BARE.is_match(error) {
        let error = innermost_exception(text).filter(|error| BARE.is_match(error));
        let code = |error: &str| {
            let before = text[..offset(text, error)].rsplit_once('\n')?.0;
            let code = filled_lines(before).rfind(|line| line.contains(char::is_alphanumeric))?;
            Some(code).filter(|code| !code.starts_with("File "))
        };
        if let Some((code, error)) = error.and_then(|error| Some((code(error)?, error))) {
            return Some((text, vec![code, error]));
        }
    }
    let in_message = filled_lines(message).map(without_phase).find(|line| *line == error);
    Some(match in_message {
        Some(error) => (message, with_detail(message, error)),
        None => (source, with_detail(source, error)),
    })
}

/// Of the exceptions that end tracebacks or stand in pytest's `E` lines, the one behind the others.
fn innermost_exception(source: &str) -> Option<&str> {
    if !source.contains("Traceback (") && !source.contains("\nE   ") && !source.starts_with("E   ")
    {
        return None;
    }
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let (mut chosen, mut keep_chosen) = (None, false);
    // While an exception is awaited, the most that its line can be indented.
    let (mut awaited, mut in_pytest_block) = (None, false);
    for framed in source.lines() {
        let (line, is_pytest) = (unframed(framed), framed == "E" || framed.starts_with("E   "));
        // An exception group draws its members in a box.
        let line = line
            .trim_start()
            .strip_prefix(['|', '+'])
            .filter(|rest| rest.starts_with(' '))
            .unwrap_or(line);
        let (depth, line) = (indentation(line), line.trim());
        if is_pytest && !std::mem::replace(&mut in_pytest_block, true) {
            // A syntax error starts with its place, further in.
            awaited =
                Some(if line.starts_with("File \"") { depth.saturating_sub(1) } else { depth });
        }
        in_pytest_block = is_pytest;
        if line.ends_with(TRACEBACK) {
            awaited = Some(depth);
        } else if !line.is_empty() && awaited.take_if(|most| depth <= *most).is_some() {
            let is_first_hand = |error: &str| !SECOND_HAND.is_match(error);
            if !chosen.is_some_and(|chosen| {
                is_first_hand(chosen) && (keep_chosen || !is_first_hand(line))
            }) {
                chosen = Some(line);
            }
            keep_chosen = false;
        } else if line.starts_with("The above exception was the direct cause")
            || line.starts_with("Process ") && line.ends_with("exception:")
        {
            keep_chosen = true;
        }
    }
    chosen
}

fn panic(text: &str) -> Option<Vec<&str>> {
    let place = &text[memchr::memmem::find(text.as_bytes(), b" panicked at ")?..];
    let said = lines_after(text, place).next()?;
    let mut lines = with_detail(text, said);
    if BARE_PANIC.is_match(said) {
        lines.insert(0, place.lines().next()?);
    }
    // Every `assert_eq!` says the same, so its sides tell them apart.
    if said.starts_with("assertion `left") && said.ends_with("failed") {
        lines.extend(lines_after(text, said).take(2));
    }
    Some(lines)
}

/// The message lacks the exception's class, which the text has.
fn java<'a>(text: &'a str, headline: &str) -> Option<Vec<&'a str>> {
    if !text.contains("\n at ") {
        return None;
    }
    let innermost = text.lines().rev().find_map(|line| line.strip_prefix("Caused by: "));
    let outermost = || filled_lines(text).next().filter(|line| line.ends_with(headline));
    Some(with_detail(text, innermost.or_else(outermost)?))
}

/// The first line of an error's text after Catch2's and Jest's headings.
pub fn first_statement(text: &str) -> &str {
    let is_heading = |line: &&str| {
        matches!(
            *line,
            "FAILED:" | "due to a fatal error condition:" | "● Test suite failed to run"
        )
    };
    filled_lines(text).find(|line| !is_heading(line)).unwrap_or(&text[..0])
}

/// With no message, the text is an error that starts at its top. With `Failed`, it is a log.
fn output<'a>(text: &'a str, headline: &str) -> Option<Vec<&'a str>> {
    let complaint =
        || filled_lines(text).find(|line| COMPLAINT.is_match(line) && !ALL_CLEAR.is_match(line));
    let warning = || filled_lines(text).rfind(|line| line.contains("NCCL WARN"));
    match if headline.is_empty() {
        Some(first_statement(text))
    } else {
        complaint().or_else(warning)
    } {
        Some(line) => Some(with_detail(text, line)),
        None => Some(last_lines(text, LAST_LINES)).filter(|lines| !lines.is_empty()),
    }
}
