//! Gives each test its status under a list, and finds the gaps that the results themselves show.

use std::cmp::Reverse;

use chrono::NaiveDate;
use foldhash::HashSet;
use rayon::prelude::*;

use super::blocking::Blocking;
use super::keys::KeyUsage;
use super::status::classify_test;
use super::{Counts, Findings, NearLimit, Policy, Status, TriagedTest, Verdict};
use crate::history::suite_tests::is_raw;
use crate::known::{Index, List};
use crate::model::{Gap, GapKind, Outcome, Run, SHUFFLE, SuiteRun, TestResult};
use crate::repeats::{self, PARALLEL_BATCH};
use crate::text::counted;

/// A pass that used more of its timeout than this draws a warning.
const NEAR_LIMIT: f64 = 0.6;

/// Classifies tests for questions such as what another list would change. Only
/// [`evaluate`](super::evaluate) gives a final verdict. `today` decides expiry in undated suites.
pub fn classify<'a>(runs: &'a [Run], list: &'a List, today: NaiveDate) -> Findings<'a> {
    classify_with(runs, list, &Policy { today, ..Policy::default() }, &[])
}

/// `outside` are the gaps that the history and the gate have found.
pub(super) fn classify_with<'a>(
    runs: &'a [Run],
    list: &'a List,
    &Policy { today, base, allow, .. }: &Policy,
    outside: &[Gap],
) -> Findings<'a> {
    let index = Index::new(&list.rules);
    let mut keys = KeyUsage::new(list);
    let suites = || runs.iter().flat_map(|run| &run.suites);
    let mut gaps: Vec<_> =
        runs.iter().flat_map(|run| &run.problems).chain(outside).cloned().collect();
    let are_runs_whole = gaps.is_empty();
    let mut warnings = Vec::new();
    for suite in suites() {
        let name = suite.display_name();
        gaps.extend(suite.problems.iter().map(|gap| gap.clone().of_suite(&name)));
        warnings.extend(suite.warnings.iter().map(|text| format!("{name}: {text}")));
    }
    let complete = gaps.is_empty();

    let mut tests = Vec::with_capacity(suites().map(|suite| suite.results.len()).sum());
    for (run, suite) in runs.iter().flat_map(|run| run.suites.iter().map(move |suite| (run, suite)))
    {
        let (start, day) = (tests.len(), suite.date.unwrap_or(today));
        let results = suite.results.par_iter().with_min_len(PARALLEL_BATCH);
        tests.par_extend(results.map(|(id, result)| classify_test(suite, id, result, &index, day)));
        base.inspect(|base| base.mark(suite, &mut tests[start..]));
        let mut blocking = Blocking::default();
        for test in
            tests[start..].iter_mut().filter(|test| test.is_listed || test.status > Status::Passed)
        {
            if test.is_listed {
                keys.record(&index.rules_for_pass(test.id), suite, test.id);
            }
            if let Some(cause) = blocking.record(test) {
                test.extra.get_or_insert_default().cause = Some(cause);
            }
        }
        for id in &suite.unselected {
            keys.record(&index.rules_for_pass(id), suite, id);
        }
        // A minimum is for all shards together.
        let shortfall = shortfall(suite).filter(|_| run.shard.is_none_or(|shard| shard.count == 1));
        let suite_gaps = blocking.gaps().chain(shortfall);
        gaps.extend(suite_gaps.map(|gap| gap.of_suite(&suite.display_name())));
    }
    if gaps.is_empty() && !tests.iter().any(|test| test.result.outcome.ran()) {
        let why = left_out_by_list(suites());
        gaps.push(GapKind::TooFewTests.gap(format!("no test ran{why}")));
    }
    let known = tests.iter().filter(|test| test.status == Status::Known);
    let known_seconds = known.fold(0.0, |sum, test| sum + test.result.seconds);
    let mut names = HashSet::default();
    if !suites().all(|suite| names.insert((&suite.name, suite.variant()))) {
        keep_worst(&mut tests);
    }

    let counts = Counts::of(&tests);
    let mut findings = Findings {
        version: 1,
        verdict: Verdict::Failed,
        complete,
        counts,
        tests,
        groups: Vec::new(),
        known_seconds,
        skipped_by_list: Vec::new(),
        import_errors: Vec::new(),
        stale: keys.stale(runs, are_runs_whole),
        renames: Vec::new(),
        orphan_categories: list.orphan_categories.iter().map(String::as_str).collect(),
        ambiguous: keys.ambiguous(),
        list_faults: list.faults.iter().map(|fault| fault.problem.as_str()).collect(),
        denied: Vec::new(),
        gaps: gaps.into(),
        left_out: runs.iter().flat_map(|run| &run.left_out).collect(),
        near_limit: suites().flat_map(near_limit).collect(),
        warnings,
        first_slow: crate::perf::first_slow(suites()),
        base: base.map(|base| base.summary(suites())),
        allow: allow.to_vec(),
        shuffle: suites().find_map(|suite| suite.facts.get(SHUFFLE)?.parse().ok()),
        against: None,
        gate: None,
    };
    findings.verdict = Verdict::of(findings.has_forbidden_failure(), &findings.gaps);
    findings
}

fn near_limit(suite: &SuiteRun) -> impl Iterator<Item = NearLimit<'_>> {
    let timed = if suite.details.is_empty() { &[][..] } else { &suite.results };
    timed.iter().filter_map(|(id, TestResult { outcome, seconds, .. })| {
        let limit = suite.details.get(id)?.limit?;
        let has_passed = matches!(outcome, Outcome::Passed | Outcome::Flaky(_));
        let (suite, variant, seconds) = (suite.name.as_deref(), suite.variant(), *seconds);
        let is_near = has_passed && seconds > NEAR_LIMIT * limit;
        is_near.then_some(NearLimit { suite, variant, id, seconds, limit })
    })
}

fn shortfall(suite: &SuiteRun) -> Option<Gap> {
    let ran = || suite.outcomes().filter(|outcome| outcome.ran());
    // By default, pytest runs no test at all after an import error.
    if is_raw(suite) && ran().next().is_none() && suite.has_import_error() {
        let advice = "give pytest --continue-on-collection-errors";
        return Some(
            GapKind::TooFewTests.gap(format!("no test ran after an import error; {advice}")),
        );
    }
    let ran = ran().take(suite.minimum).count();
    (ran < suite.minimum && suite.problems.is_empty()).then(|| {
        let (minimum, why) = (suite.minimum, left_out_by_list([suite].into_iter()));
        GapKind::TooFewTests.gap(match ran {
            0 => format!("no test ran{why}"),
            _ => format!(
                "only {} ran, but the suite's `minimum` is {minimum}{why}",
                counted(ran, "test")
            ),
        })
    })
}

/// A suffix for a message about too few tests.
fn left_out_by_list<'a>(suites: impl Iterator<Item = &'a SuiteRun>) -> String {
    match suites.flat_map(SuiteRun::outcomes).filter(|outcome| outcome.is_skipped_by_list()).count()
    {
        0 => String::new(),
        count => format!("; the list skips {count}, which --include-skipped would start"),
    }
}

/// Keeps each test's worst result. A pass in another run is no retry, so any failure counts.
fn keep_worst(tests: &mut Vec<TriagedTest>) {
    let repeats = repeats::find(tests, |test| (&test.suite.name, test.suite.variant(), test.id));
    for &(later, first) in &repeats {
        let rank = |test: &TriagedTest| (test.status, Reverse(test.origin));
        if rank(&tests[later]) > rank(&tests[first]) {
            tests.swap(later, first);
        }
    }
    repeats::remove(tests, 0, &repeats);
}
