//! Splits a failure into its errors, and finds the error to which a matched text belongs.

use std::collections::btree_map::{BTreeMap, Entry};

use indexmap::IndexMap;

use super::masks::{self, Numbers};
use super::parse::{ParsedFailure, first_statement, is_generic_message};
use super::python::shows_no_difference;
use super::scan::{Block, Scanned, Span, addresses};
use super::shorten::TOO_MUCH;
use super::table::{self, Role};
use crate::model::{Failure, Kind};

/// How many final lines are used as the cause of a log that has no error.
const LOG_TAIL_LINES: usize = 6;
/// More lines than this that differ only in their numbers are one error.
const MAX_SIMILAR: usize = 8;
const MAX_ERRORS: usize = 500;
/// Begins what the harness has found out about a hang. None of that is an error.
pub const HANG_HEADING: &str = "[harness] The test's state before it was killed:";

regexes! {
    /// An assertion that says nothing without its source code.
    BARE = r"^(?:AssertionError:?|(?:AssertionError: )?assert (?:False|0|None)|AssertionError: (?:False is not true|True is not false|(?:Scalars|Tensor-likes) are not .*!))$";
}

/// What a generated entry matches besides an error's own lines.
#[derive(Clone, Copy)]
pub enum Context<'a> {
    /// The assertion's code, the test that it is in, or the error before a crash.
    Line(&'a str),
    /// The log's last plain line. It may be the real cause, and the error only a banner.
    LogTail(&'a str, Numbers),
    /// The test continued to another error. A plain line at the end instead would be a new cause.
    EmptyLogTail,
}

/// One thing that went wrong.
pub struct Error<'a> {
    /// Empty if the failure says nothing.
    pub lines: Vec<&'a str>,
    pub context: Option<Context<'a>>,
    /// Whether it is the crash or the timeout itself.
    pub is_termination: bool,
    /// Whether the error has only text that every failure of its framework has.
    pub is_generic: bool,
    /// Whether the error is the tail of a log from CTest's XML, which has no exit codes.
    pub lacks_exit_code: bool,
    evidence: Vec<&'a str>,
    spans: Vec<Span>,
}

impl<'a> From<Block<'a>> for Error<'a> {
    fn from(Block { lines, code, evidence, spans, .. }: Block<'a>) -> Self {
        let is_generic = code.is_none() && matches!(lines[..], [only] if BARE.is_match(only))
            || shows_no_difference(&lines);
        let (context, is_termination, lacks_exit_code) = (code.map(Context::Line), false, false);
        Self { lines, context, is_termination, is_generic, lacks_exit_code, evidence, spans }
    }
}

impl Error<'_> {
    pub fn cause(&self) -> String {
        self.lines.join("\n")
    }

    /// The source code, if the error says nothing without it.
    pub fn distinguishing_code(&self) -> Option<&str> {
        match (self.context, &self.lines[..]) {
            (Some(Context::Line(code)), [only]) if code != *only && BARE.is_match(only) => {
                Some(code)
            }
            _ => None,
        }
    }

    fn end(&self) -> usize {
        self.spans.iter().map(|span| span.end).max().unwrap_or(0)
    }

    fn is_stated_in(&self, found: &Span) -> bool {
        self.lines.iter().chain(&self.evidence).any(|line| overlap(&addresses(line), found))
    }

    fn has(&self, found: &Span) -> bool {
        self.spans.iter().any(|span| overlap(span, found))
    }
}

fn overlap(a: &Span, b: &Span) -> bool {
    a.start < b.end && b.start < a.end
}

/// A failure's own errors. There is at least one.
pub struct Errors<'a> {
    pub all: Vec<Error<'a>>,
    /// Whether every error is a consequence of another process's failure.
    pub(super) is_follow_on: bool,
    failure: &'a Failure,
    /// The errors that are consequences of another rank's failure.
    follow_ons: Vec<Error<'a>>,
    /// The log's lines that match no row of the table.
    plain_lines: Vec<&'a str>,
    /// Whether the test printed a new plain line after its last error.
    has_log_tail: bool,
    /// The index of the error to which the rest of the failure's text belongs.
    main: Option<usize>,
}

impl<'a> Errors<'a> {
    pub fn of(failure: &'a Failure) -> Self {
        let ParsedFailure { mut scanned, reported, headline, is_log } = ParsedFailure::of(failure);
        if scanned.blocks.len() > 1 || is_log || !scanned.plain_lines.is_empty() {
            scanned.blocks.iter_mut().for_each(reclassify);
        }
        let mut termination = None;
        if failure.kind.is_cut_off() {
            let is_exit = table::role(headline) == Some(Role::Exit);
            termination = reported.filter(|_| !is_exit).map(|at| scanned.blocks.remove(at));
            let is_signal = |block: &mut Block| block.role == Role::Signal;
            for signal in scanned.blocks.extract_if(.., is_signal) {
                match &mut termination {
                    Some(termination) => termination.merge_from(signal),
                    None => termination = Some(signal),
                }
            }
        }
        let Scanned { mut blocks, plain_lines, opening, last_progress, before_abort } = scanned;
        let is_sure = blocks.iter().any(|block| {
            matches!(block.role, Role::Error | Role::Signal)
                && (!is_log || block.lines.len() > 1 || block.lines.first().copied() != opening)
        });
        let mut take = |roles: &[Role]| -> Vec<_> {
            blocks.extract_if(.., |block| roles.contains(&block.role)).collect()
        };
        let own = take(&[Role::Error, Role::Complaint, Role::Signal]);
        let (mut follow_ons, exits) = (take(&[Role::FollowOn]), take(&[Role::Exit, Role::Count]));
        let is_follow_on = own.is_empty() && !follow_ons.is_empty();
        let own = match before_abort {
            _ if !is_follow_on || termination.is_some() => own,
            Some(line) => vec![Block::new(Role::Error, vec![line])],
            None => std::mem::take(&mut follow_ons),
        };
        let mut all = distinct(own);
        if all.len() > MAX_ERRORS {
            all.truncate(MAX_ERRORS);
            all.push(Block::new(Role::Error, vec![TOO_MUCH]).into());
        }
        let is_open = is_log && termination.is_none();
        let after_errors =
            is_open.then(|| plain_line_after(&all, &plain_lines, &failure.text)).flatten();
        let last = before_abort.filter(|_| !is_follow_on);
        let last = last.or(plain_lines.last().copied().filter(|_| is_open && !is_sure));
        let context = (last.map(|line| Context::LogTail(line, Numbers::Masked)))
            .or(after_errors.map(|line| Context::LogTail(line, Numbers::MaskedWithWord)));
        let latest = all.iter().map(Error::end).max();
        for error in &mut all {
            let went_on = is_open && Some(error.end()) < latest;
            error.context = error.context.or(context).or(went_on.then_some(Context::EmptyLogTail));
        }
        let mut main = (all.len() == 1 && !is_log).then_some(0);
        if failure.kind == Kind::Timeout && all.is_empty() {
            termination.get_or_insert(Block::new(Role::Error, Vec::new()));
        }
        if let Some(termination) = termination {
            let mut termination = Error { is_termination: true, ..termination.into() };
            // A crash after an error is another bug than a crash alone.
            if let Some(first) = all.first().filter(|_| failure.kind == Kind::Crash) {
                termination.context = first.lines.first().copied().map(Context::Line);
            }
            main = Some(all.len());
            all.push(termination);
        } else if all.is_empty() {
            all.push(log_tail(failure, &plain_lines, last_progress, exits));
            main = (!is_log || all[0].is_generic).then_some(0);
        }
        let follow_ons = follow_ons.into_iter().map(Error::from).collect();
        let has_log_tail = after_errors.is_some();
        Self { all, is_follow_on, failure, follow_ons, plain_lines, has_log_tail, main }
    }

    /// The texts that a generated entry for error `at` may match: the cause, alone and in context.
    pub fn statements(&self, at: usize) -> impl Iterator<Item = String> {
        let error = &self.all[at];
        let in_context = move || match error.context {
            Some(Context::Line(line)) => Some(format!("{}\n{line}", error.cause())),
            _ if self.plain_lines.is_empty() => None,
            _ => Some(format!("{}\n\n{}", error.cause(), self.plain_lines.join("\n"))),
        };
        let at_the_end = move || (!self.has_log_tail).then(|| error.cause() + "\n\n");
        let others = std::iter::once_with(in_context).chain(std::iter::once_with(at_the_end));
        std::iter::once(error.cause()).chain(others.flatten())
    }

    /// The texts that a hand-written entry searches. An empty one counts only in a silent failure.
    pub fn sources(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let Failure { message, text, .. } = self.failure;
        let is_silent = text.trim().is_empty() && is_generic_message(message);
        let counts = move |source: &&str| is_silent || !source.trim().is_empty();
        let (text, after_detail) = around_hang_detail(text);
        [&**message, text].into_iter().chain(after_detail).filter(counts)
    }

    /// The index of the error to which `found`, a substring of one of the sources, belongs.
    pub fn about(&self, found: &str) -> Option<usize> {
        let found = addresses(found);
        let only = |fits: &dyn Fn(&Error) -> bool| {
            let mut fitting = (0..self.all.len()).filter(|at| fits(&self.all[*at]));
            match (fitting.next(), fitting.next()) {
                (Some(at), None) => Some(Some(at)),
                (None, _) if !self.follow_ons.iter().any(fits) => None,
                _ => Some(None),
            }
        };
        let stated = only(&|error| error.is_stated_in(&found));
        let is_silent = || self.failure.text.trim().is_empty() && self.all.len() == 1;
        stated
            .or_else(|| only(&|error| error.has(&found)))
            .unwrap_or_else(|| self.main.or(is_silent().then_some(0)))
    }
}

/// The text before a hang's calls and native frames, and the text after them. They have the same
/// words in most hangs, so an entry that matched them would excuse all.
pub fn around_hang_detail(text: &str) -> (&str, Option<&str>) {
    let (before, rest) = text.split_once(HANG_HEADING).unwrap_or((text, ""));
    let ends = ["\nPython stacks of ", "\nWhere each process was:"];
    (before, ends.iter().find_map(|heading| rest.find(heading)).map(|end| &rest[end..]))
}

/// The last sentence after all `errors`, unless it is indented under one or was printed before.
fn plain_line_after<'a>(errors: &[Error], plain_lines: &[&'a str], text: &str) -> Option<&'a str> {
    let (first, end) = (addresses(text).start, errors.iter().map(Error::end).max()?);
    let (after, before): (Vec<&str>, Vec<&str>) =
        plain_lines.iter().partition(|line| addresses(line).start >= end);
    let letters = |line: &'a str| line.bytes().filter(u8::is_ascii_alphabetic);
    after.into_iter().rev().take(LOG_TAIL_LINES).find(|line| {
        let is_indented = text[..addresses(line).start - first].ends_with("  ");
        let is_word = |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphabetic());
        !is_indented
            && line.split_whitespace().filter(is_word).count() > 1
            && !before.iter().any(|earlier| letters(earlier).eq(letters(line)))
    })
}

/// Demotes an error that the table lists as a follow-on or an exit, even inside a traceback.
fn reclassify(block: &mut Block) {
    let first = block.lines.first().copied().unwrap_or_default();
    let is_assertion = first.starts_with("AssertionError") || first.starts_with("assert ");
    if block.role != Role::Error || is_assertion {
        return;
    }
    let reason = block.lines.get(1).filter(|_| first.starts_with("terminate called"));
    if let Some(role @ (Role::FollowOn | Role::Exit)) = table::role(reason.unwrap_or(&first)) {
        block.role = role;
    }
}

/// Merges the errors that several ranks report.
fn distinct(blocks: Vec<Block>) -> Vec<Error> {
    if blocks.len() < 2 {
        return blocks.into_iter().map(Error::from).collect();
    }
    let mut alike = IndexMap::<_, BTreeMap<_, Block>>::new();
    for block in blocks {
        let cause = block.lines.iter().chain(&block.code).copied().collect::<Vec<_>>().join("\n");
        let [shape, masked] =
            [Numbers::Masked, Numbers::Kept].map(|numbers| masks::masked(&cause, "", numbers));
        match alike.entry(shape).or_default().entry((masked.len(), masked)) {
            Entry::Vacant(slot) => _ = slot.insert(block),
            Entry::Occupied(mut slot) => slot.get_mut().merge_from(block),
        }
    }
    let mut errors = Vec::new();
    for blocks in alike.into_values() {
        let mut blocks: Vec<_> = blocks.into_values().collect();
        if blocks.len() > MAX_SIMILAR {
            let (last, rest) = (blocks.pop().expect("several"), blocks.split_off(1));
            blocks[0].absorb_outer(last);
            rest.into_iter().for_each(|other| blocks[0].merge_from(other));
        }
        errors.extend(blocks.into_iter().map(Error::from));
    }
    errors
}

/// The error of a test that printed none: its exit status and the last lines of its log.
fn log_tail<'a>(
    failure: &'a Failure,
    plain_lines: &[&'a str],
    progress: Option<&'a str>,
    exits: Vec<Block<'a>>,
) -> Error<'a> {
    // Ranks print in any order.
    let mut last = BTreeMap::new();
    for line in plain_lines.iter().rev().take(16 * LOG_TAIL_LINES) {
        if last.len() < LOG_TAIL_LINES {
            last.insert(masks::masked(line, "", Numbers::Kept), *line);
        }
    }
    // A launcher kills the other ranks, and may name one of them first.
    let is_kill = |exit: &&Block| exit.lines.iter().any(|line| line.contains("Killed"));
    let with = |role| exits.iter().filter(move |exit| exit.role == role);
    let exit =
        with(Role::Exit).min_by_key(is_kill).into_iter().chain(with(Role::Count).next_back());
    let exit: Vec<_> = exit.flat_map(|exit| &exit.lines).copied().collect();
    let output = last.into_values().chain(progress.filter(|_| plain_lines.is_empty()));
    let mut error = Error::from(Block::new(Role::Error, exit.into_iter().chain(output).collect()));
    error.evidence = plain_lines.to_vec();
    error.lacks_exit_code = &*failure.message == "Failed" && !error.lines.is_empty();
    // An entry for an exit code must not excuse a failure that printed more.
    if plain_lines.is_empty() {
        error.spans = exits.into_iter().flat_map(|exit| exit.spans).collect();
    }
    if error.lines.is_empty() {
        let output = [&failure.text, &failure.message].map(|source| first_statement(source));
        error.is_generic = true;
        error.lines.extend(output.into_iter().find(|line| !line.is_empty() && *line != "Failed"));
    }
    error
}
