//! Classifies one test by the entries that match it.

use std::time::Duration;

use chrono::NaiveDate;

use super::report::{Extra, Status, TriagedTest};
use crate::known::{Excuse, Index, List, Rule, quote_unexcused};
use crate::model::{Failure, Outcome, SuiteRun, TestId, TestResult};

/// The most entries for which a test explains why they do not excuse it.
const OBJECTIONS_SHOWN: usize = 5;

/// What the list says of a test.
enum Expectation {
    Unlisted,
    Fails,
    SometimesFails,
}

pub fn classify_test<'a>(
    suite: &'a SuiteRun,
    id: &'a TestId,
    result: &'a TestResult,
    index: &Index<'a>,
    day: NaiveDate,
) -> TriagedTest<'a> {
    use Expectation::{Fails, SometimesFails, Unlisted};
    if result.outcome.is_skipped_by_list() {
        return classify_skipped(suite, id, result, index, day);
    }
    let listed = index.rules_at(index.rules_for_pass(id));
    let (mut failure, mut fit, mut extra) = (result.outcome.failure(), Vec::new(), None);
    match failure {
        _ if listed.is_empty() => {}
        None => fit.extend(listed.iter().copied().filter(|rule| rule.applies_to(suite))),
        Some(whole) => {
            let rules = index.rules_at(index.rules_for_failure(id, whole));
            for part in whole.parts() {
                let excuse = Excuse::of(&rules, suite, part, day);
                // A known error must not hide a new one in the same test.
                if !excuse.is_whole() {
                    let near = excuse.rules.iter().chain(&rules).chain(&listed).copied();
                    extra = result.outcome.is_failure().then(|| {
                        let objections = objections(near, (suite, id, part), &excuse, day);
                        Box::new(Extra {
                            objections,
                            unexcused: excuse.unexcused.clone(),
                            cause: None,
                        })
                    });
                    (failure, fit) = (Some(part), Vec::new());
                    break;
                }
                fit.extend(excuse.rules);
            }
        }
    }
    let rule = fit.iter().copied().min_by_key(|rule| rule.entry.flaky);
    let expectation = match rule {
        None => Unlisted,
        Some(rule) if rule.entry.flaky => SometimesFails,
        Some(_) => Fails,
    };
    let status = match (&result.outcome, expectation) {
        (Outcome::Failed(_), Unlisted) => Status::Unexpected,
        (Outcome::Failed(_), Fails | SometimesFails) => Status::Known,
        (Outcome::Passed, Fails) => Status::NowPassing,
        (Outcome::Passed, Unlisted | SometimesFails) => Status::Passed,
        (Outcome::Flaky(_), _) => Status::Flaky,
        (Outcome::Skipped(_), _) => Status::Skipped,
        (Outcome::Blocked | Outcome::NotRun, _) => Status::NotRun,
    };
    let may_block = fit.iter().map(|rule| rule.entry.blocks).max().unwrap_or(0);
    let (origin, is_listed) = (None, !listed.is_empty());
    TriagedTest { suite, id, result, status, origin, rule, failure, is_listed, may_block, extra }
}

/// A test that its run did not start is a skip only while this list says so too.
fn classify_skipped<'a>(
    suite: &'a SuiteRun,
    id: &'a TestId,
    result: &'a TestResult,
    index: &Index<'a>,
    day: NaiveDate,
) -> TriagedTest<'a> {
    let listed = index.rules_at(index.rules_for(id));
    let rule = listed.iter().copied().find(|rule| rule.skips_in(suite, day));
    let status = if rule.is_some() { Status::Skipped } else { Status::NotRun };
    let is_listed = !listed.is_empty();
    TriagedTest {
        suite,
        id,
        result,
        status,
        origin: None,
        rule,
        failure: None,
        is_listed,
        may_block: 0,
        extra: None,
    }
}

/// Explains why the first few `rules` do not apply, with each one's owner and issue.
fn objections<'a>(
    rules: impl Iterator<Item = &'a Rule>,
    (suite, id, failure): (&SuiteRun, &TestId, &Failure),
    excuse: &Excuse,
    day: NaiveDate,
) -> Vec<String> {
    let (mut seen, cause) = (foldhash::HashSet::default(), quote_unexcused(id, failure, excuse));
    let object = |rule: &Rule| {
        let why = match rule.failure_mismatch(suite, failure, day) {
            Some(failure_mismatch) => failure_mismatch.explain(suite, failure, &cause),
            None => format!("it excuses only one error, and no entry names {cause}"),
        };
        format!("{:?} is listed{}, but {why}", rule.key, rule.contacts())
    };
    let distinct = rules.filter(|rule| seen.insert(std::ptr::from_ref(*rule)));
    distinct.take(OBJECTIONS_SHOWN).map(object).collect()
}

/// Answers the runner's questions about the list while a run is in progress.
pub struct Expectations<'a> {
    index: Index<'a>,
    day: NaiveDate,
}

impl<'a> Expectations<'a> {
    pub fn new(list: &'a List, day: NaiveDate) -> Self {
        Self { index: Index::new(&list.rules), day }
    }

    pub fn is_unexpected(&self, suite: &SuiteRun, id: &TestId, result: &TestResult) -> bool {
        result.outcome.is_failure() && self.status(suite, id, result) == Status::Unexpected
    }

    pub fn status(&self, suite: &SuiteRun, id: &TestId, result: &TestResult) -> Status {
        classify_test(suite, id, result, &self.index, self.day).status
    }

    /// The entry that keeps the test from starting.
    pub fn skip(&self, suite: &SuiteRun, id: &TestId) -> Option<&'a Rule> {
        let mut rules = self.index.rules_at(self.index.rules_for(id)).into_iter();
        rules.find(|rule| rule.skips_in(suite, self.day))
    }

    /// The shorter timeout that an entry gives a known hang.
    pub fn short_limit(&self, suite: &SuiteRun, id: &TestId) -> Option<Duration> {
        let rules = self.index.rules_at(self.index.rules_for(id)).into_iter();
        let valid = rules.filter(|rule| !rule.has_expired(self.day));
        valid.filter(|rule| rule.applies_to(suite)).filter_map(|rule| rule.short_limit).min()
    }
}
