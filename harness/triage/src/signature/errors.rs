//! Takes a failure apart into its own errors, and says which of them an expression names.

use std::collections::btree_map::{BTreeMap, Entry};

use indexmap::IndexMap;

use super::masks::{self, Numbers};
use super::reading::{Reading, first_statement, says_nothing};
use super::scan::{Finding, Scanned, Span, addresses};
use super::shorten::TOO_MUCH;
use super::table::{self, Role};
use crate::model::{Failure, Kind};

/// Of a log in which nothing complains.
const LAST_WORDS: usize = 6;
/// More lines than this that differ only in their numbers are one error.
const MOST_ALIKE: usize = 8;
const MOST_ERRORS: usize = 500;

regexes! {
    /// It says nothing without the code that it is about.
    BARE = r"^(?:AssertionError:?|(?:AssertionError: )?assert (?:False|0|None)|AssertionError: (?:False is not true|True is not false|(?:Scalars|Tensor-likes) are not .*!))$";
}

/// What an added entry holds beside an error's own lines.
#[derive(Clone, Copy)]
pub enum Context<'a> {
    /// The assertion's code, the test that it is in, or the error before a crash.
    Line(&'a str),
    /// The last of the log's other words. They may be the real cause, and the error a banner.
    LastWords(&'a str, Numbers),
    /// The test went on to another error. Were other words to take its place, they would be the cause.
    NoLastWords,
}

/// One thing that went wrong.
pub struct Error<'a> {
    /// Empty if the failure says nothing.
    pub lines: Vec<&'a str>,
    pub context: Option<Context<'a>>,
    /// Whether it is the crash or the timeout itself.
    pub is_ending: bool,
    /// Whether it has only words that every failure of its framework has.
    pub is_generic: bool,
    /// Whether it is a test's last words, from CTest's XML, which has no exit codes.
    pub lacks_exit_code: bool,
    evidence: Vec<&'a str>,
    spans: Vec<Span>,
}

impl<'a> From<Finding<'a>> for Error<'a> {
    fn from(Finding { lines, code, evidence, spans, .. }: Finding<'a>) -> Self {
        let is_generic = code.is_none() && matches!(lines[..], [only] if BARE.is_match(only));
        let (context, is_ending, lacks_exit_code) = (code.map(Context::Line), false, false);
        Self { lines, context, is_ending, is_generic, lacks_exit_code, evidence, spans }
    }
}

impl Error<'_> {
    pub fn cause(&self) -> String {
        self.lines.join("\n")
    }

    /// The code, if the error says nothing without it.
    pub fn telling_code(&self) -> Option<&str> {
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
    /// Whether all that it reports follows from some other process's failure.
    pub(super) is_follow_on: bool,
    failure: &'a Failure,
    /// Those that follow from another rank's.
    follow_ons: Vec<Error<'a>>,
    /// The log's lines that are no errors and that no row knows.
    words: Vec<&'a str>,
    /// Whether the test said something new after its last error.
    has_last_words: bool,
    /// The error that all else in the failure is about.
    main: Option<usize>,
}

impl<'a> Errors<'a> {
    pub fn of(failure: &'a Failure) -> Self {
        let Reading { mut scanned, reported, headline, is_log } = Reading::of(failure);
        if scanned.findings.len() > 1 || is_log || !scanned.words.is_empty() {
            scanned.findings.iter_mut().for_each(recognise);
        }
        let mut ending = None;
        if failure.kind.is_cut_off() {
            let is_exit = table::role(headline) == Some(Role::Exit);
            ending = reported.filter(|_| !is_exit).map(|at| scanned.findings.remove(at));
            let is_signal = |finding: &mut Finding| finding.role == Role::Signal;
            for signal in scanned.findings.extract_if(.., is_signal) {
                match &mut ending {
                    Some(ending) => ending.absorb(signal),
                    None => ending = Some(signal),
                }
            }
        }
        let Scanned { mut findings, words, opening, last_progress, before_abort } = scanned;
        let is_sure = findings.iter().any(|finding| {
            matches!(finding.role, Role::Error | Role::Signal)
                && (!is_log || finding.lines.len() > 1 || finding.lines.first().copied() != opening)
        });
        let mut take = |roles: &[Role]| -> Vec<_> {
            findings.extract_if(.., |finding| roles.contains(&finding.role)).collect()
        };
        let own = take(&[Role::Error, Role::Complaint, Role::Signal]);
        let (mut follow_ons, exits) = (take(&[Role::FollowOn]), take(&[Role::Exit, Role::Count]));
        let is_follow_on = own.is_empty() && !follow_ons.is_empty();
        let own = match before_abort {
            _ if !is_follow_on || ending.is_some() => own,
            Some(line) => vec![Finding::new(Role::Error, vec![line])],
            None => std::mem::take(&mut follow_ons),
        };
        let mut all = distinct(own);
        if all.len() > MOST_ERRORS {
            all.truncate(MOST_ERRORS);
            all.push(Finding::new(Role::Error, vec![TOO_MUCH]).into());
        }
        let is_open = is_log && ending.is_none();
        let after_errors = is_open.then(|| words_after(&all, &words, &failure.text)).flatten();
        let last = before_abort.filter(|_| !is_follow_on);
        let last = last.or(words.last().copied().filter(|_| is_open && !is_sure));
        let context = (last.map(|line| Context::LastWords(line, Numbers::Masked)))
            .or(after_errors.map(|line| Context::LastWords(line, Numbers::MaskedWithWord)));
        let latest = all.iter().map(Error::end).max();
        for error in &mut all {
            let went_on = is_open && Some(error.end()) < latest;
            error.context = error.context.or(context).or(went_on.then_some(Context::NoLastWords));
        }
        let mut main = (all.len() == 1 && !is_log).then_some(0);
        if failure.kind == Kind::Timeout && all.is_empty() {
            ending.get_or_insert(Finding::new(Role::Error, Vec::new()));
        }
        if let Some(ending) = ending {
            let mut ending = Error { is_ending: true, ..ending.into() };
            // A crash after an error is another bug than a crash alone.
            if let Some(first) = all.first().filter(|_| failure.kind == Kind::Crash) {
                ending.context = first.lines.first().copied().map(Context::Line);
            }
            main = Some(all.len());
            all.push(ending);
        } else if all.is_empty() {
            all.push(last_words(failure, &words, last_progress, exits));
            main = (!is_log || all[0].is_generic).then_some(0);
        }
        let follow_ons = follow_ons.into_iter().map(Error::from).collect();
        let has_last_words = after_errors.is_some();
        Self { all, is_follow_on, failure, follow_ons, words, has_last_words, main }
    }

    /// The texts that an added entry of error `at` is held against: its cause, alone and in context.
    pub fn statements(&self, at: usize) -> impl Iterator<Item = String> {
        let error = &self.all[at];
        let in_context = move || match error.context {
            Some(Context::Line(line)) => Some(format!("{}\n{line}", error.cause())),
            _ if self.words.is_empty() => None,
            _ => Some(format!("{}\n\n{}", error.cause(), self.words.join("\n"))),
        };
        let at_the_end = move || (!self.has_last_words).then(|| error.cause() + "\n\n");
        let others = std::iter::once_with(in_context).chain(std::iter::once_with(at_the_end));
        std::iter::once(error.cause()).chain(others.flatten())
    }

    /// Where an entry that a person wrote is searched. An empty part counts only in a silent failure.
    pub fn sources(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let Failure { message, text, .. } = self.failure;
        let is_silent = text.trim().is_empty() && says_nothing(message);
        [&**message, &**text]
            .into_iter()
            .filter(move |source| is_silent || !source.trim().is_empty())
    }

    /// The error that `found`, a part of one of the sources, is about.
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

/// The last sentence after all `errors`, unless it is a detail of one or was also said before.
fn words_after<'a>(errors: &[Error], words: &[&'a str], text: &str) -> Option<&'a str> {
    let (first, end) = (addresses(text).start, errors.iter().map(Error::end).max()?);
    let (after, before): (Vec<&str>, Vec<&str>) =
        words.iter().partition(|line| addresses(line).start >= end);
    let letters = |line: &'a str| line.bytes().filter(u8::is_ascii_alphabetic);
    after.into_iter().rev().take(LAST_WORDS).find(|line| {
        let is_indented = text[..addresses(line).start - first].ends_with("  ");
        let is_word = |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphabetic());
        !is_indented
            && line.split_whitespace().filter(is_word).count() > 1
            && !before.iter().any(|earlier| letters(earlier).eq(letters(line)))
    })
}

/// The table knows the errors that follow from others, in whatever they stand.
fn recognise(finding: &mut Finding) {
    let first = finding.lines.first().copied().unwrap_or_default();
    let is_assertion = first.starts_with("AssertionError") || first.starts_with("assert ");
    if finding.role != Role::Error || is_assertion {
        return;
    }
    let reason = finding.lines.get(1).filter(|_| first.starts_with("terminate called"));
    if let Some(role @ (Role::FollowOn | Role::Exit)) = table::role(reason.unwrap_or(&first)) {
        finding.role = role;
    }
}

/// Each error once, however many ranks have it.
fn distinct(findings: Vec<Finding>) -> Vec<Error> {
    if findings.len() < 2 {
        return findings.into_iter().map(Error::from).collect();
    }
    let mut alike = IndexMap::<_, BTreeMap<_, Finding>>::new();
    for finding in findings {
        let cause =
            finding.lines.iter().chain(&finding.code).copied().collect::<Vec<_>>().join("\n");
        let [shape, masked] =
            [Numbers::Masked, Numbers::Kept].map(|numbers| masks::masked(&cause, "", numbers));
        match alike.entry(shape).or_default().entry((masked.len(), masked)) {
            Entry::Vacant(place) => _ = place.insert(finding),
            Entry::Occupied(mut place) => place.get_mut().absorb(finding),
        }
    }
    let mut errors = Vec::new();
    for findings in alike.into_values() {
        let mut findings: Vec<_> = findings.into_values().collect();
        if findings.len() > MOST_ALIKE {
            let (last, rest) = (findings.pop().expect("several"), findings.split_off(1));
            findings[0].absorb_outer(last);
            rest.into_iter().for_each(|other| findings[0].absorb(other));
        }
        errors.extend(findings.into_iter().map(Error::from));
    }
    errors
}

/// Of a test that names no error: how it ended, and what it said last.
fn last_words<'a>(
    failure: &'a Failure,
    words: &[&'a str],
    progress: Option<&'a str>,
    exits: Vec<Finding<'a>>,
) -> Error<'a> {
    // Ranks print in any order.
    let mut last = BTreeMap::new();
    for line in words.iter().rev().take(16 * LAST_WORDS) {
        if last.len() < LAST_WORDS {
            last.insert(masks::masked(line, "", Numbers::Kept), *line);
        }
    }
    // A launcher kills the other ranks, and may name one of them first.
    let is_kill = |exit: &&Finding| exit.lines.iter().any(|line| line.contains("Killed"));
    let with = |role| exits.iter().filter(move |exit| exit.role == role);
    let exit =
        with(Role::Exit).min_by_key(is_kill).into_iter().chain(with(Role::Count).next_back());
    let exit: Vec<_> = exit.flat_map(|exit| &exit.lines).copied().collect();
    let said = last.into_values().chain(progress.filter(|_| words.is_empty()));
    let mut error = Error::from(Finding::new(Role::Error, exit.into_iter().chain(said).collect()));
    error.evidence = words.to_vec();
    error.lacks_exit_code = &*failure.message == "Failed" && !error.lines.is_empty();
    // An entry for a failure's exit code is for a failure that says no more.
    if words.is_empty() {
        error.spans = exits.into_iter().flat_map(|exit| exit.spans).collect();
    }
    if error.lines.is_empty() {
        let said = [&failure.text, &failure.message].map(|source| first_statement(source));
        error.is_generic = true;
        error.lines.extend(said.into_iter().find(|line| !line.is_empty() && *line != "Failed"));
    }
    error
}
