//! Judges runs against a list. This is a pure function, so a replay cannot disagree with its run.

mod baseline;
mod blocking;
mod expectations;
mod gate;
mod groups;
mod keys;
mod renames;
mod report;
mod rerun;
mod status;

use chrono::NaiveDate;
use foldhash::HashSet;
use rayon::prelude::*;

pub use baseline::Against;
pub use expectations::Expectations;
pub use gate::{Action, FewerTests, Gate, Skip, StageVerdict, added_entries};
pub use groups::Group;
pub use renames::Suspects;
pub use report::{Counts, JudgedTest, Judgement, NearLimit, Rename, Rot, Status, Verdict};

use crate::known::{Index, List};
use crate::model::{Outcome, Run, SuiteRun, TestResult};
use crate::repeats::{self, PARALLEL_BATCH};
use blocking::Blocking;
use keys::KeyUse;

/// A pass that used more of its timeout than this draws a warning.
const NEAR_LIMIT: f64 = 0.6;

/// `today` decides expiry for suites that have no date of their own.
pub fn judge<'a>(runs: &'a [Run], list: &'a List, today: NaiveDate) -> Judgement<'a> {
    let index = Index::new(&list.rules);
    let mut keys = KeyUse::new(list);
    let suites = || runs.iter().flat_map(|run| &run.suites);
    let mut gaps: Vec<_> = runs.iter().flat_map(|run| run.problems.clone()).collect();
    gaps.extend(
        suites().flat_map(|suite| suite.problems.iter().map(|problem| about(suite, problem))),
    );
    let complete = gaps.is_empty();

    let mut tests = Vec::with_capacity(suites().map(|suite| suite.results.len()).sum());
    for (run, suite) in runs.iter().flat_map(|run| run.suites.iter().map(move |suite| (run, suite)))
    {
        let (start, day) = (tests.len(), suite.date.unwrap_or(today));
        tests.par_extend(
            suite
                .results
                .par_iter()
                .with_min_len(PARALLEL_BATCH)
                .map(|(id, result)| status::judge(suite, (id, result), (list, &index), day)),
        );
        let mut blocking = Blocking::default();
        for test in
            tests[start..].iter_mut().filter(|test| test.is_listed || test.status > Status::Passed)
        {
            if test.is_listed {
                keys.note(&index.rules_for_pass(test.id), suite, test.id);
            }
            if let Some(cause) = blocking.note(test) {
                test.rarely.get_or_insert_default().cause = Some(cause);
            }
        }
        for id in &suite.unselected {
            keys.note(&index.rules_for_pass(id), suite, id);
        }
        // A minimum is for all shards together.
        let shortfall = shortfall(suite).filter(|_| run.shard.is_none_or(|shard| shard.count == 1));
        gaps.extend(blocking.gaps().chain(shortfall).map(|gap| about(suite, &gap)));
    }
    if gaps.is_empty() && !tests.iter().any(|test| test.result.outcome.ran()) {
        gaps.push("no test ran".to_owned());
    }
    let known = tests.iter().filter(|test| test.status == Status::Known);
    let known_seconds = known.fold(0.0, |sum, test| sum + test.result.seconds);
    let mut names = HashSet::default();
    if !suites().all(|suite| names.insert((&suite.name, suite.variant()))) {
        keep_worst(&mut tests);
    }

    let counts = Counts::of(&tests);
    Judgement {
        version: 1,
        verdict: Verdict::of(counts.unexpected > 0, &gaps),
        complete,
        counts,
        tests,
        groups: Vec::new(),
        known_seconds,
        stale: keys.stale(runs),
        renames: Vec::new(),
        orphan_categories: list.orphan_categories.iter().map(String::as_str).collect(),
        ambiguous: keys.ambiguous(),
        list_faults: list.faults.iter().map(|fault| fault.problem.as_str()).collect(),
        denied: Vec::new(),
        gaps,
        left_out: runs.iter().flat_map(|run| &run.left_out).collect(),
        near_limit: suites().flat_map(near_limit).collect(),
        warnings: suites()
            .flat_map(|suite| suite.warnings.iter().map(|text| about(suite, text)))
            .collect(),
        first_slow: crate::perf::first_slow(suites()),
        against: None,
        gate: None,
    }
}

fn about(suite: &SuiteRun, text: &str) -> String {
    format!("{}: {text}", suite.label().as_ref().unwrap_or(&suite.source))
}

fn near_limit(suite: &SuiteRun) -> impl Iterator<Item = NearLimit<'_>> {
    let timed = if suite.details.is_empty() { &[][..] } else { &suite.results };
    timed.iter().filter_map(|(id, TestResult { outcome, seconds, .. })| {
        let limit = suite.details.get(id)?.limit?;
        let has_passed = matches!(outcome, Outcome::Passed | Outcome::Flaky(_));
        let (seconds, variant) = (*seconds, suite.variant());
        (has_passed && seconds > NEAR_LIMIT * limit).then_some(NearLimit {
            suite: suite.name.as_deref(),
            variant,
            id,
            seconds,
            limit,
        })
    })
}

fn shortfall(suite: &SuiteRun) -> Option<String> {
    let ran = suite.outcomes().filter(|outcome| outcome.ran()).take(suite.minimum).count();
    (ran < suite.minimum && suite.problems.is_empty()).then(|| match ran {
        0 => "no test ran".to_owned(),
        _ => format!("{ran} ran, and the minimum is {}", suite.minimum),
    })
}

/// Leaves each distinct test once. Across runs there are no retries, so any failure stands.
fn keep_worst(tests: &mut Vec<JudgedTest>) {
    let repeats = repeats::find(tests, |test| (&test.suite.name, test.suite.variant(), test.id));
    for &(later, first) in &repeats {
        if tests[later].status > tests[first].status {
            tests.swap(later, first);
        }
    }
    repeats::remove(tests, 0, &repeats);
}
