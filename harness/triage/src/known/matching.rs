//! Matches entries against a failure's errors, and explains why an entry does not match.

use std::cell::LazyCell;

use chrono::NaiveDate;

use super::{Condition, Expression, Rule};
use crate::model::{Failure, Kind, SuiteRun, TestId};
use crate::signature::{Errors, Signature};
use crate::text::shortened;

/// The most characters of a cause that a mismatch message quotes.
const LONGEST_QUOTE: usize = 500;

/// The reason why an entry does not match.
#[derive(Clone, Copy)]
pub enum Mismatch<'a> {
    Inexcusable,
    /// An import error hides tests, so neither a pattern nor a bare entry excuses it.
    ImportError,
    OtherList,
    Suite(&'a str),
    Fact(&'a Condition),
    Expired(NaiveDate),
    Kind(Kind),
    Message(&'a Expression),
}

/// The result of matching entries against one of a test's failures.
pub struct Excuse<'a> {
    /// The rules that excuse at least one of the failure's errors.
    pub rules: Vec<&'a Rule>,
    /// The indices of the errors that no rule excuses. Also empty if `rules` is empty.
    pub unexcused: Vec<usize>,
}

impl<'a> Excuse<'a> {
    pub fn of(rules: &[&'a Rule], suite: &SuiteRun, failure: &Failure, day: NaiveDate) -> Self {
        let errors = LazyCell::new(|| Errors::of(failure));
        let (mut matching, mut matched, mut is_any) = (Vec::new(), Vec::new(), false);
        for rule in rules.iter().filter(|rule| rule.field_mismatch(suite, failure, day).is_none()) {
            match &rule.message {
                None => is_any = true,
                Some(wanted) if wanted.may_be_in(failure) => {
                    match rule.matched_errors(wanted, &errors) {
                        none if none.is_empty() => continue,
                        some => matched.extend(some),
                    }
                }
                Some(_) => continue,
            }
            matching.push(*rule);
        }
        let count = if is_any || matching.is_empty() { 0 } else { errors.all.len() };
        Self { rules: matching, unexcused: (0..count).filter(|at| !matched.contains(at)).collect() }
    }

    pub fn is_whole(&self) -> bool {
        !self.rules.is_empty() && self.unexcused.is_empty()
    }

    /// Whether the error with this index still needs an entry.
    pub fn lacks(&self, error: usize) -> bool {
        self.rules.is_empty() || self.unexcused.contains(&error)
    }
}

impl Rule {
    fn field_mismatch(
        &self,
        suite: &SuiteRun,
        failure: &Failure,
        day: NaiveDate,
    ) -> Option<Mismatch<'_>> {
        let is_specific = self.is_literal() && !self.key.is_empty() && self.message.is_some();
        match failure.is_import_error() {
            true if !is_specific => return Some(Mismatch::ImportError),
            false if !failure.excusable => return Some(Mismatch::Inexcusable),
            _ => {}
        }
        self.mismatch(suite.name.as_deref(), &suite.facts)
            .or(self.entry.expires.filter(|last_day| day > *last_day).map(Mismatch::Expired))
            .or(self.entry.kind.filter(|kind| *kind != failure.kind).map(Mismatch::Kind))
    }

    /// The indices of the errors that `wanted` matches.
    fn matched_errors(&self, wanted: &Expression, errors: &Errors) -> Vec<usize> {
        let indices = 0..errors.all.len();
        if wanted.is_whole_cause() {
            let matches = |at: &usize| errors.statements(*at).any(|text| wanted.is_found_in(&text));
            return indices.filter(matches).collect();
        }
        let mut matched: Vec<_> =
            indices.clone().filter(|at| wanted.is_found_in(&errors.all[*at].cause())).collect();
        if matched.len() < indices.len() {
            let found: Vec<_> =
                errors.sources().flat_map(|source| wanted.find_all(source)).collect();
            matched.extend(found.iter().filter_map(|found| errors.about(found)));
            // A matching entry that has a `kind` also excuses the crash or timeout itself.
            if self.entry.kind.is_some() && !(matched.is_empty() && found.is_empty()) {
                matched.extend(indices.filter(|at| errors.all[*at].is_termination));
            }
        }
        matched
    }

    /// Why this entry excuses no error of `failure`, if it does not.
    pub fn failure_mismatch(
        &self,
        suite: &SuiteRun,
        failure: &Failure,
        day: NaiveDate,
    ) -> Option<Mismatch<'_>> {
        self.field_mismatch(suite, failure, day).or_else(|| {
            let wanted = self.message.as_ref()?;
            let names_one = wanted.may_be_in(failure)
                && !self.matched_errors(wanted, &Errors::of(failure)).is_empty();
            (!names_one).then_some(Mismatch::Message(wanted))
        })
    }

    /// Like ` (owner team-net, issue NET-7)`, or nothing.
    pub fn contacts(&self) -> String {
        let matched = [("owner", &self.owner), ("issue", &self.issue)];
        let describe =
            |(field, value): (_, &Option<_>)| Some(format!("{field} {}", value.as_ref()?));
        let matched: Vec<_> = matched.into_iter().filter_map(describe).collect();
        if matched.is_empty() { String::new() } else { format!(" ({})", matched.join(", ")) }
    }
}

/// The causes of the errors that `excuse` does not cover, in quotes.
pub fn quote_unexcused(id: &TestId, failure: &Failure, excuse: &Excuse) -> String {
    let errors = Errors::of(failure);
    let open =
        errors.all.iter().enumerate().filter(|(at, _)| excuse.lacks(*at)).map(|(_, error)| error);
    format!("{:?}", shortened(&Signature::of_errors(id, failure.kind, open).text, LONGEST_QUOTE))
}

impl Mismatch<'_> {
    /// What the entry wanted, beside what happened. `cause` is in quotes.
    pub fn explain(self, suite: &SuiteRun, failure: &Failure, cause: &str) -> String {
        match self {
            Self::Inexcusable => "internal and nameless errors cannot be excused".into(),
            Self::ImportError => {
                "an import error needs an entry with the file's own name and a `message`".into()
            }
            Self::OtherList => "it is in a list that is for other suites".into(),
            Self::Suite(wanted) => match &suite.name {
                Some(name) => format!("it is for suite {wanted:?}, and this suite is {name:?}"),
                None => {
                    format!("it is for suite {wanted:?}, and this suite is not named (use --suite)")
                }
            },
            Self::Fact(condition) => condition.explain(&suite.facts),
            Self::Expired(day) => format!("it expired after {day}"),
            Self::Kind(kind) => {
                let (wanted, actual) = (kind.name(), failure.kind.name());
                format!("the entry requires kind {wanted}, and this is {actual}")
            }
            Self::Message(wanted) => {
                let is_in = |text: &str| !text.is_empty() && wanted.is_found_in(text);
                let is_elsewhere =
                    !wanted.is_whole_cause() && (is_in(&failure.message) || is_in(&failure.text));
                let note =
                    if is_elsewhere { ", which is in the output but names no error" } else { "" };
                let wanted = wanted.text();
                format!(
                    "the entry requires a message that matches /{wanted}/{note}, and the error is {cause}"
                )
            }
        }
    }
}
