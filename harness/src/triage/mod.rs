//! Judges runs against a list. This is a pure function, so a replay cannot disagree with its run.

mod judgement;
mod keys;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use chrono::NaiveDate;

pub use judgement::{Counts, JudgedTest, Judgement, Status, Verdict};

use crate::known::{Index, List, Rule};
use crate::model::{Failure, Outcome, Run, SuiteRun, TestId, TestResult};
use keys::KeyUse;

/// `today` decides expiry for suites that have no date of their own.
pub fn judge<'a>(runs: &'a [Run], list: &'a List, today: NaiveDate) -> Judgement<'a> {
    let index = Index::new(list);
    let mut keys = KeyUse::new(list);
    let suites = || runs.iter().flat_map(|run| &run.suites);
    let mut gaps: Vec<_> = runs.iter().flat_map(|run| run.problems.clone()).collect();
    gaps.extend(
        suites().flat_map(|suite| suite.problems.iter().map(|problem| about(suite, problem))),
    );
    let complete = gaps.is_empty();

    let mut tests = Vec::with_capacity(suites().map(|suite| suite.results.len()).sum());
    for suite in suites() {
        let mut blocking = Blocking::default();
        for (id, result) in &suite.results {
            let numbers = index.rules_for(id);
            keys.note(&numbers, suite, id);
            let rules: Vec<_> = numbers.into_iter().map(|number| &list.rules[number]).collect();
            let (test, rule) = judge_test(suite, id, result, &rules, suite.date.unwrap_or(today));
            blocking.note(id, &result.outcome, rule);
            tests.push(test);
        }
        for id in &suite.unselected {
            keys.note(&index.rules_for(id), suite, id);
        }
        gaps.extend(blocking.gaps().chain(shortfall(suite)).map(|gap| about(suite, &gap)));
    }
    if gaps.is_empty()
        && !suites().flat_map(|suite| suite.results.values()).any(|result| result.outcome.ran())
    {
        gaps.push("no test ran".to_owned());
    }
    if suites().count() > 1 {
        tests = keep_worst(tests);
    }

    let counts = Counts::of(&tests);
    let verdict = match (counts.unexpected, gaps.len()) {
        (0, 0) => Verdict::Passed,
        (0, _) => Verdict::Incomplete,
        _ => Verdict::Failed,
    };
    Judgement {
        version: 1,
        verdict,
        complete,
        counts,
        tests,
        stale: keys.stale(runs),
        renames: Vec::new(),
        orphan_categories: list.orphan_categories.iter().map(String::as_str).collect(),
        ambiguous: keys.ambiguous(),
        gaps,
        left_out: runs.iter().flat_map(|run| &run.left_out).collect(),
    }
}

fn about(suite: &SuiteRun, text: &str) -> String {
    format!("{}: {text}", suite.name.as_ref().unwrap_or(&suite.source))
}

/// What the list says of a test.
enum Expectation<'a> {
    Unlisted,
    Fails(&'a Rule),
    SometimesFails(&'a Rule),
}

fn judge_test<'a>(
    suite: &'a SuiteRun,
    id: &'a TestId,
    result: &'a TestResult,
    rules: &[&'a Rule],
    day: NaiveDate,
) -> (JudgedTest<'a>, Option<&'a Rule>) {
    use Expectation::{Fails, SometimesFails, Unlisted};
    let is_excused =
        |part: &&Failure| rules.iter().any(|rule| rule.objection(suite, part, day).is_none());
    let (failure, reason) = match &result.outcome {
        Outcome::Failed(failure) | Outcome::Flaky(failure) => {
            // A known failure must not hide a new one in the same test.
            let shown = failure.parts().find(|part| !is_excused(part)).unwrap_or(failure);
            (Some(shown), Some(shown.message.as_str()))
        }
        Outcome::Skipped(reason) => (None, Some(&**reason)),
        Outcome::Blocked => (None, Some("skipped because an earlier test failed")),
        Outcome::NotRun => (None, Some("never reached")),
        Outcome::Passed => (None, None),
    };
    let objection = |rule: &Rule| match failure {
        Some(failure) => rule.objection(suite, failure, day),
        None => rule.misfit_for(suite),
    };
    let fitting = rules.iter().filter(|rule| objection(rule).is_none());
    let expectation = match fitting.min_by_key(|rule| rule.entry.flaky) {
        None => Unlisted,
        Some(rule) if rule.entry.flaky => SometimesFails(rule),
        Some(rule) => Fails(rule),
    };
    let status = match (&result.outcome, &expectation) {
        (Outcome::Failed(_), Unlisted) => Status::Unexpected,
        (Outcome::Failed(_), Fails(_) | SometimesFails(_)) => Status::Known,
        (Outcome::Passed, Fails(_)) => Status::NowPassing,
        (Outcome::Passed, Unlisted | SometimesFails(_)) => Status::Passed,
        (Outcome::Flaky(_), _) => Status::Flaky,
        (Outcome::Skipped(_), _) => Status::Skipped,
        (Outcome::Blocked | Outcome::NotRun, _) => Status::NotRun,
    };
    let rule = match expectation {
        Unlisted => None,
        Fails(rule) | SometimesFails(rule) => Some(rule),
    };
    let objectors = rules.iter().filter(|_| status == Status::Unexpected);
    let test = JudgedTest {
        suite: suite.name.as_deref(),
        id,
        status,
        kind: failure.map(|failure| failure.kind),
        key: rule.map(|rule| rule.key.as_str()),
        category: rule.map(|rule| rule.entry.category.as_str()),
        message: reason,
        seconds: result.seconds,
        objections: objectors
            .filter_map(|rule| Some(format!("{:?} is listed, but {}", rule.key, objection(rule)?)))
            .collect(),
        text: failure.map_or("", |failure| &failure.text),
    };
    (test, rule)
}

/// Counts the tests that did not run against what the failures before them may block.
#[derive(Default)]
struct Blocking<'a> {
    /// Each failure, how many tests it may block, and how many it did.
    failures: Vec<(&'a TestId, u32, u32)>,
    last_failure_in_class: HashMap<&'a str, usize>,
    without_cause: usize,
}

impl<'a> Blocking<'a> {
    fn note(&mut self, id: &'a TestId, outcome: &Outcome, rule: Option<&Rule>) {
        match outcome {
            Outcome::Failed(_) => {
                self.last_failure_in_class.insert(&id.classname, self.failures.len());
                self.failures.push((id, rule.map_or(0, |rule| rule.entry.blocks), 0));
            }
            Outcome::Blocked => match self.last_failure_in_class.get(&*id.classname) {
                Some(cause) => self.failures[*cause].2 += 1,
                None => self.without_cause += 1,
            },
            Outcome::NotRun => self.without_cause += 1,
            Outcome::Passed | Outcome::Flaky(_) | Outcome::Skipped(_) => {}
        }
    }

    fn gaps(&self) -> impl Iterator<Item = String> {
        let excessive = self.failures.iter().filter(|(_, allowed, blocked)| blocked > allowed);
        let caused = excessive.map(|(id, allowed, blocked)| {
            format!("{id} left {blocked} not run, and may block {allowed}")
        });
        caused.chain((self.without_cause > 0).then(|| format!("{} not run", self.without_cause)))
    }
}

fn shortfall(suite: &SuiteRun) -> Option<String> {
    let ran = suite.results.values().filter(|result| result.outcome.ran()).count();
    (ran < suite.minimum && suite.problems.is_empty()).then(|| match ran {
        0 => "no test ran".to_owned(),
        _ => format!("{ran} ran, and the minimum is {}", suite.minimum),
    })
}

/// Each distinct test once. Across runs there are no retries, so any failure stands.
fn keep_worst(all: Vec<JudgedTest<'_>>) -> Vec<JudgedTest<'_>> {
    let mut places = HashMap::with_capacity(all.len());
    let mut distinct: Vec<JudgedTest> = Vec::with_capacity(all.len());
    for test in all {
        match places.entry((test.suite, test.id)) {
            Entry::Vacant(place) => {
                place.insert(distinct.len());
                distinct.push(test);
            }
            Entry::Occupied(place) if test.status > distinct[*place.get()].status => {
                distinct[*place.get()] = test
            }
            Entry::Occupied(_) => {}
        }
    }
    distinct
}
