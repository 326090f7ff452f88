//! Finds entries that excuse nothing any more, while their tests go on failing under other entries.

use std::rc::Rc;

use chrono::NaiveDate;
use foldhash::{HashMap, HashSet};

use super::evidence::GivenFailure;
use super::retire::Threshold;
use harness_triage::history::flakiness::{STEADY_RUNS, by_platform, streaks};
use harness_triage::history::{Cause, StoredOutcome, SuiteRecord, TestRecord};
use harness_triage::known::{Excuse, Rule};
use harness_triage::model::Kind;
use harness_triage::signature::WHOLE_CAUSE;
use harness_triage::text::words;

/// More than `PASSES_TO_RETIRE`, since a failing test's second error is often intermittent.
const RUNS_WITHOUT_USE: usize = 10;

/// Whether `others` excuse a failure without `rule`. Expiry is ignored.
pub fn is_spared(rule: &Rule, others: &[&Rule], given: &GivenFailure) -> bool {
    let excuse = |rules, part| Excuse::of(rules, given.suite, part, NaiveDate::MIN);
    let (own, mut parts) = ([rule], given.failure.parts());
    parts.all(|part| excuse(&own, part).rules.is_empty() && excuse(others, part).is_whole())
}

/// Rewrites a test's records: failed where `rule` may have been needed, and passed elsewhere.
pub fn uses(
    rule: &Rule,
    others: &[&Rule],
    records: &[&TestRecord],
    given: &[GivenFailure],
) -> Vec<TestRecord> {
    let (mut spared_runs, mut spared_causes) = (HashMap::default(), HashMap::default());
    for failure in given {
        let (is_spared, suite) = (is_spared(rule, others, failure), &failure.record);
        *spared_runs.entry((&suite.fingerprint, suite.platform())).or_insert(true) &= is_spared;
        *spared_causes.entry(&*failure.cause).or_insert(true) &= is_spared;
    }
    // The history has only signatures, so any doubt counts as a use.
    let was_spared = |suite: &SuiteRecord, cause: &Cause| {
        let applies = |rule: &Rule| rule.mismatch(suite.name.as_deref(), &suite.facts).is_none();
        let is_excused = |error| others.iter().any(|other| applies(other) && may_fit(other, error));
        !cause.is_outdated
            && !cause.errors().any(|error| may_fit(rule, error))
            && spared_causes.get(cause).copied().unwrap_or_else(|| cause.errors().all(is_excused))
    };
    let translate = |record: &&TestRecord| {
        let TestRecord { suite, cause, .. } = record;
        let known = spared_runs.get(&(&suite.fingerprint, suite.platform())).copied();
        let outcome = match cause {
            Some(cause) if known.unwrap_or_else(|| was_spared(suite, cause)) => {
                StoredOutcome::Passed
            }
            Some(_) => StoredOutcome::Failed,
            None => record.outcome,
        };
        TestRecord { suite: Rc::clone(suite), outcome, cause: None, seconds: 0.0, tries: None }
    };
    // A flaky test's passes do not show which of its errors are left.
    let is_telling = |record: &&&TestRecord| record.saw_failure() || given.is_empty();
    records.iter().filter(is_telling).map(translate).collect()
}

/// A signature has placeholders where a `message` has numbers or patterns, so their words decide.
fn may_fit(rule: &Rule, (kind, cause): (Kind, &str)) -> bool {
    let has_words = |pattern: &str| {
        // An added entry may end in a line of context, which no signature has.
        let without_context =
            pattern.rsplit_once(r"\n").filter(|_| pattern.starts_with(WHOLE_CAUSE));
        let pattern = without_context.map_or(pattern, |(cause, _)| cause);
        let own: HashSet<_> = words(cause).collect();
        let is_plain = |word: &&str| word.len() > 2 && word.chars().all(char::is_alphabetic);
        let pieces = pattern.split('\\').enumerate();
        let after_escapes = pieces.filter_map(|(index, piece)| piece.get(usize::from(index > 0)..));
        after_escapes.flat_map(words).filter(is_plain).all(|word| own.contains(word))
    };
    let message = rule.message.as_ref();
    rule.entry.kind.is_none_or(|wanted| wanted == kind)
        && message.is_none_or(|message| message.is_found_in(cause) || has_words(message.text()))
}

/// An entry that was needed only intermittently must stay unused for longer.
pub fn threshold(rule: &Rule, tests: &[Vec<&TestRecord>]) -> Threshold {
    let is_needed_at_times = |runs: Vec<&TestRecord>| {
        let streaks = streaks(&runs);
        let uses = || streaks.iter().enumerate().filter(|(_, stretch)| stretch[0].saw_failure());
        uses().count() > 1
            || uses().any(|(index, stretch)| index > 0 && stretch.len() < STEADY_RUNS)
    };
    let mut platforms = tests.iter().flat_map(|records| by_platform(records.iter().copied()));
    let is_flaky = rule.entry.flaky || platforms.any(is_needed_at_times);
    Threshold { least: RUNS_WITHOUT_USE, is_flaky }
}
