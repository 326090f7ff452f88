//! The exceptions in Python's tracebacks and in pytest's `E` lines.

use super::lines::Line;
use super::scan::{self, Block};
use super::table::{self, Role};

const TRACEBACK: &str = "Traceback (most recent call last):";
/// The lines and bytes of an `assert`'s explanation that pytest never truncates.
const ALWAYS_EXPLAINED: (usize, usize) = (6, 560);
const TRUNCATED: &str = "...Full output truncated";
const CHANGES_KEPT: usize = 6;

regexes! {
    EXCEPTION = r"^[A-Za-z_][A-Za-z0-9_.<>]*(?::|$)";
    /// Exceptions that code catches in order to raise a better one.
    LOOK_UP = r"^[A-Za-z_.]*(?:KeyError|IndexError|AttributeError|ImportError|ModuleNotFoundError|StopIteration|Empty|FileNotFoundError)(?::|$)";
    /// A frame of an assertion helper, and not of the test that called it.
    CHECKER = r", in (?:_?assert[A-Z_][A-Za-z_]*|_?fail[A-Za-z]*|_raiseFailure|_baseAssertEqual|__exit__|inner|wrapper)$";
    /// The last line of pytest's report of a doctest's example.
    DOCTEST_END = r"^[^ ].*:(?:[0-9]+|None): (?:DocTestFailure|UnexpectedException)$";
    DOCTEST_SOURCE = r"^(?:[0-9]{3,}|\?\?\?)(?: |$)";
    /// pytest's comparison of two strings that are too long for it to show.
    ELIDED_STRINGS = r#"^assert ['"].*(?:\.\.\..* == | == .*\.\.\.)"#;
    /// An exception that only wraps the tracebacks inside it.
    WRAPPER = r"ExceptionGroup: |^[A-Za-z_.]*_?RemoteTraceback";
}

/// How an exception is chained to the previous one.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    Separate,
    Cause,
    Context,
}

fn link(line: &str) -> Option<Link> {
    match line {
        _ if line.starts_with("The above exception was the direct cause") => Some(Link::Cause),
        _ if line.starts_with("During handling of the above exception") => Some(Link::Context),
        _ => None,
    }
}

/// A line's indentation and text, without an exception group's box or a logger's header.
fn inner<'a>(line: &Line<'a>) -> (usize, &'a str) {
    let boxed = line.text.strip_prefix('|').filter(|rest| rest.starts_with(' '));
    let boxed = boxed.or(line.text.strip_prefix('+').filter(|_| starts_traceback(line)));
    let logged = || {
        let is_logged =
            line.text.starts_with(['E', 'W']) && line.text.as_bytes().get(5) == Some(&b' ');
        is_logged.then(|| line.text.split_once(']')).flatten().map(|(_, rest)| rest)
    };
    match boxed.or_else(logged) {
        Some(rest) => (line.indentation + rest.len() - rest.trim_start().len(), rest.trim_start()),
        None => (line.indentation, line.text),
    }
}

/// Whether `text` has lines that pytest marks with `E`.
pub fn has_error_lines(text: &str) -> bool {
    text.starts_with("E   ") || text.contains("\nE   ")
}

fn starts_traceback(line: &Line) -> bool {
    line.text.ends_with(TRACEBACK)
}

/// PyTorch puts this before each rank's traceback.
fn introduces_traceback(line: &Line) -> bool {
    line.text.ends_with(" and exception:") || line.text.ends_with("with the following error:")
}

/// Finds the exceptions in `lines`, and marks their lines in `taken`. `is_delimited` means that
/// only an exception's message follows it, which is true of a report and not of a log.
pub fn exceptions<'a>(
    lines: &[Line<'a>],
    is_delimited: bool,
    taken: &mut [bool],
) -> Vec<Block<'a>> {
    let (mut found, mut next_link, mut at) = (Vec::<Block>::new(), Link::Separate, 0);
    // Where the frames or the source of the next exception may start.
    let mut free = 0;
    while at < lines.len() {
        let line = &lines[at];
        let starts_marked = line.is_marked && (at == 0 || !lines[at - 1].is_marked);
        let (first, code) = if starts_traceback(line) {
            after_frames(lines, at)
        } else if starts_marked {
            (after_location(lines, at), source_line(&lines[free..at]))
        } else {
            if let Some(link) = link(inner(line).1) {
                (next_link, taken[at]) = (link, true);
            }
            (None, None)
        };
        let Some(first) = first else {
            at += 1;
            continue;
        };
        let goes_on = |later: &&Line| {
            later.is_marked == line.is_marked
                && !starts_traceback(later)
                && !introduces_traceback(later)
                && link(inner(later).1).is_none()
                && !later.text.starts_with("+-")
        };
        let rest = &lines[first + 1..];
        let mut rest = &rest[..rest.iter().take_while(goes_on).count()];
        let headline = inner(&lines[first]).1;
        if !is_delimited && !line.is_marked {
            rest = &rest[..scan::explanation(headline, rest)];
        }
        let end = first + 1 + rest.len();
        let quotes_traceback = (is_delimited && !starts_traceback(line) || line.is_marked)
            && lines.get(end).is_some_and(|next| {
                next.is_marked == line.is_marked
                    && (starts_traceback(next) || introduces_traceback(next))
            })
            && starts_marked;
        let is_wrapper =
            quotes_traceback || introduces_traceback(&lines[first]) || WRAPPER.is_match(headline);
        let start = if starts_marked && is_delimited { free } else { at };
        taken[start..end].fill(true);
        let mut block = exception(headline, rest.iter().map(|line| inner(line).1), code);
        block.spans.push(scan::span(&lines[start..end]));
        if is_wrapper {
            block.role = Role::Generic;
        }
        match (std::mem::replace(&mut next_link, Link::Separate), found.last_mut()) {
            (link, Some(last)) if is_one_error(link, last, &block) => last.absorb_outer(block),
            _ => found.push(block),
        }
        (at, free) = (end, end);
    }
    found
}

/// An exception in a clean-up must not hide the one that came before it.
fn is_one_error(link: Link, earlier: &Block, later: &Block) -> bool {
    let first = earlier.lines.first().copied().unwrap_or_default();
    let words = first.split_once(": ").map_or(first, |(_, words)| words);
    let is_quoted = || later.lines.iter().any(|line| line.contains(words));
    earlier.role != Role::Generic
        && (link == Link::Cause
            || link == Link::Context && (LOOK_UP.is_match(first) || is_quoted()))
}

pub fn exception<'a>(
    headline: &'a str,
    rest: impl Iterator<Item = &'a str> + Clone,
    code: Option<&'a str>,
) -> Block<'a> {
    // Whether pytest names the class before an `assert` depends on the quotes in its explanation.
    let assertion = Some(headline.trim_start_matches("AssertionError: "))
        .filter(|assertion| assertion.starts_with("assert "));
    let (whole, headline) = (headline, assertion.unwrap_or(headline));
    // Outside CI, pytest cuts its explanation of an `assert` short. What it always shows is kept.
    let is_explained = assertion.is_some();
    let (lines, mut room) = if is_explained { ALWAYS_EXPLAINED } else { (usize::MAX, usize::MAX) };
    room = room.saturating_sub(headline.len());
    let explanation = rest.clone();
    let rest = rest.take(lines).take_while(|line| {
        room = room.saturating_sub(line.len());
        room > 0
    });
    let mut block = Block::new(Role::Error, scan::statement(headline, rest));
    if shows_no_difference(&block.lines)
        && !explanation.clone().any(|line| line.contains(TRUNCATED))
    {
        let changes = explanation.filter(|line| is_change(line)).take(CHANGES_KEPT);
        let changes = Vec::from_iter(changes);
        if !changes.is_empty() {
            block.lines.splice(1.., changes);
        }
    }
    // PyTorch compares a rank's exit code like any other number.
    let is_exit = |line: &&str| line.starts_with("Expected") && line.contains("exit code");
    if let Some(line) = block.lines.iter().copied().find(is_exit)
        && let Some(found) = table::find(line)
    {
        let exit = Block::new(found.row.role, vec![found.cause(line)]);
        return Block { evidence: block.lines, ..exit };
    }
    if headline.contains("ChildFailedError") {
        block.role = Role::Generic;
    }
    // Sets are shown in any order, and the lines after say how they differ.
    let has_sets = block.lines.get(1).is_some_and(|line| line.starts_with("Extra items in the "));
    block.lines.drain(..usize::from(has_sets));
    block.evidence.extend((has_sets || whole != headline).then_some(whole));
    block.code = code.filter(|_| has_sets || scan::has_only_values(headline));
    block
}

fn is_change(line: &str) -> bool {
    line.starts_with("- ") || line.starts_with("+ ")
}

/// Whether `lines` compare two long strings, and have only the start that both share.
pub fn shows_no_difference(lines: &[&str]) -> bool {
    let Some((headline, diff)) = lines.split_first() else { return false };
    !diff.is_empty()
        && !diff.iter().any(|line| is_change(line))
        && ELIDED_STRINGS.is_match(headline)
}

/// The failed examples in pytest's report of a doctest. The docstring before each says nothing.
pub fn doctests(text: &str) -> Vec<Block<'_>> {
    let (mut found, mut lines, mut start) = (Vec::new(), Vec::new(), scan::addresses(text).start);
    let mut is_source = true;
    for line in text.lines() {
        is_source &=
            DOCTEST_SOURCE.is_match(line) || line.is_empty() || line.starts_with("EXAMPLE ");
        if DOCTEST_END.is_match(line) {
            let end = scan::addresses(line).end;
            let traceback = lines.iter().position(|line| *line == TRACEBACK);
            lines.truncate(traceback.unwrap_or(lines.len()));
            let example = Block::new(Role::Error, std::mem::take(&mut lines));
            found.push(Block { spans: vec![scan::Span { start, end }], ..example });
            (start, is_source) = (end, true);
        } else if is_source {
            lines = line.find(">>> ").map_or(lines, |at| vec![&line[at..]]);
        } else if !line.trim().is_empty() {
            lines.push(line.trim());
        }
    }
    found
}

/// The index of the exception that ends the traceback at `start`, and the code that raised it.
fn after_frames<'a>(lines: &[Line<'a>], start: usize) -> (Option<usize>, Option<&'a str>) {
    let (depth, mut code, mut wants_code) = (inner(&lines[start]).0, None, false);
    for (at, line) in lines.iter().enumerate().skip(start + 1) {
        match inner(line) {
            _ if starts_traceback(line) => break,
            (_, "") => {}
            (own, text) if own <= depth && EXCEPTION.is_match(text) => return (Some(at), code),
            (_, text) if text.starts_with("File \"") => wants_code = !CHECKER.is_match(text),
            (own, text) if own > depth && std::mem::take(&mut wants_code) => code = Some(text),
            _ => {}
        }
    }
    (None, None)
}

/// The index of the exception's line. A syntax error starts with its location, indented further.
fn after_location(lines: &[Line], start: usize) -> Option<usize> {
    let depth = lines[start].indentation;
    let is_location = lines[start].text.starts_with("File \"");
    let mut marked = (start..lines.len()).take_while(|at| lines[*at].is_marked);
    marked
        .find(|at| !lines[*at].text.is_empty() && (!is_location || lines[*at].indentation < depth))
}

/// The source line that pytest marks with `>` or shows below a frame, outside assertion helpers.
fn source_line<'a>(lines: &[Line<'a>]) -> Option<&'a str> {
    let shown = (0..lines.len()).rev().filter_map(|at| {
        let is_frame = |line: &Line| line.indentation == 0 && line.text.contains(": in ");
        let marked = lines[at].text.strip_prefix("> ").map(str::trim_start);
        marked.or_else(|| lines[..at].last().is_some_and(is_frame).then_some(lines[at].text))
    });
    let is_checkers = |code: &&str| code.starts_with("raise ") && code.contains("to_error(");
    shown.into_iter().find(|code| !code.is_empty() && !is_checkers(code))
}
