//! What changed between two runs. Serialised, it is the output of `--format json`.

mod side;
mod whose;

use std::collections::BTreeMap;

use foldhash::HashSet;
use schemars::JsonSchema;
use serde::Serialize;

pub use side::State;
pub use whose::{AttributedTest, Attribution};

use harness_triage::evaluate::Verdict;
use harness_triage::history::StoredOutcome;
use harness_triage::model::{Gaps, Producer, Run, SuiteRun, TestId};
use harness_triage::shard;
use side::{Side, SuiteKey, SuitePairing, suites};

/// A smaller increase is noise, whatever its factor.
const MIN_SECONDS: f64 = 1.0;
const MIN_BYTES: f64 = 1024.0;

// The most urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    NewlyFailing,
    FailingDifferently,
    NewlyFlaky,
    NewlySkipped,
    Removed,
    MuchSlower,
    MuchMoreOutput,
    Fixed,
    Added,
}

impl ChangeKind {
    const ALL: [Self; 9] = [
        Self::NewlyFailing,
        Self::FailingDifferently,
        Self::NewlyFlaky,
        Self::NewlySkipped,
        Self::Removed,
        Self::MuchSlower,
        Self::MuchMoreOutput,
        Self::Fixed,
        Self::Added,
    ];
}

pub struct Options {
    pub deny: Vec<ChangeKind>,
    pub slower: f64,
    pub more_output: f64,
    pub whose: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Diff {
    pub version: u32,
    pub verdict: Verdict,
    pub counts: BTreeMap<ChangeKind, usize>,
    /// A test can have several kinds of change.
    pub changes: Vec<Change>,
    /// The tests that fail in the same way in both.
    pub failing_alike: Vec<Subject>,
    /// With `--whose`, or if the runs are on different libraries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failures: Option<Attribution>,
    /// The kinds of change that `--deny` names and that occurred.
    pub denied: Vec<ChangeKind>,
    #[serde(flatten)]
    pub gaps: Gaps,
    #[serde(skip)]
    pub is_gate: bool,
}

/// A test, or a whole suite if there is no test name.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Subject {
    pub suite: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    #[serde(flatten)]
    pub id: Option<TestId>,
}

impl Subject {
    fn new((suite, variant): SuiteKey, id: Option<&TestId>) -> Self {
        Self { suite: suite.map(Into::into), variant: variant.map(Into::into), id: id.cloned() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Change {
    pub change: ChangeKind,
    #[serde(flatten)]
    pub subject: Subject,
    /// Null for a test that is not in that run.
    pub before: Option<State>,
    pub after: Option<State>,
}

fn outcome_change(before: Option<&State>, after: Option<&State>) -> Option<ChangeKind> {
    use StoredOutcome::{Failed, Flaky, NotRun, Passed, Skipped};
    let is_alike = before.zip(after).is_some_and(|(a, b)| a.fails_within(b) && b.fails_within(a));
    match (before.and_then(|state| state.outcome), after.and_then(|state| state.outcome)) {
        (_, None) => Some(ChangeKind::Removed),
        (Some(Failed), Some(Failed)) => (!is_alike).then_some(ChangeKind::FailingDifferently),
        (_, Some(Failed)) => Some(ChangeKind::NewlyFailing),
        (Some(Failed), Some(Passed)) => Some(ChangeKind::Fixed),
        (Some(Flaky), Some(Flaky)) | (_, Some(Passed)) => None,
        (_, Some(Flaky)) => Some(ChangeKind::NewlyFlaky),
        (Some(Passed | Flaky | Failed), Some(Skipped | NotRun)) => Some(ChangeKind::NewlySkipped),
        (None | Some(Skipped | NotRun), Some(Skipped | NotRun)) => None,
    }
}

impl Options {
    fn growth(&self, before: &State, after: &State, has_output: bool) -> Vec<ChangeKind> {
        let grew = |[old, new]: [f64; 2], factor: f64, min| new >= old * factor && new - old >= min;
        let mut kinds = Vec::new();
        if grew([before.seconds, after.seconds], self.slower, MIN_SECONDS) {
            kinds.push(ChangeKind::MuchSlower);
        }
        let bytes = [before, after].map(|state| state.output_bytes as f64);
        if has_output && grew(bytes, self.more_output, MIN_BYTES) {
            kinds.push(ChangeKind::MuchMoreOutput);
        }
        kinds
    }
}

/// If `report` is one raw suite, keeps only the suite of `runs` that shares most tests with it.
fn narrow_to_suite_of(report: &[Run], runs: &mut [Run]) {
    let names: HashSet<_> = suites(report).map(|suite| suite.name.as_ref()).collect();
    let is_ours = |suite: &SuiteRun| matches!(suite.producer, Producer::Harness { .. });
    if names.len() != 1 || suites(report).any(is_ours) {
        return;
    }
    let tests: HashSet<_> = suites(report).flat_map(SuiteRun::tests).collect();
    let shared = |suite: &SuiteRun| suite.tests().filter(|id| tests.contains(id)).count();
    let fitting =
        suites(runs).filter(|suite| names.contains(&None) || names.contains(&suite.name.as_ref()));
    let best = fitting.filter(|suite| shared(suite) > 0).max_by_key(|suite| shared(suite));
    if let Some(name) = best.and_then(|suite| suite.name.clone()) {
        runs.iter_mut()
            .for_each(|run| run.suites.retain(|suite| suite.name.as_ref() == Some(&name)));
    }
}

pub fn compare(before: &mut [Run], after: &mut [Run], options: &Options) -> Diff {
    shard::require_whole_sets(before);
    shard::require_whole_sets(after);
    narrow_to_suite_of(before, after);
    narrow_to_suite_of(after, before);
    let (before, after) = (&*before, &*after);
    let pairing = SuitePairing::of(before, after);
    let [mut old, mut new] = [before, after].map(|runs| Side::of(runs, &pairing));
    new.add_unselected(after, &pairing, &old);
    // Runners differ in what output they report, so a report without output may not have been
    // silent.
    let producer = |runs| {
        let producer = &suites(runs).next()?.producer;
        Some((!matches!(producer, Producer::Harness { .. })).then_some(producer))
    };
    let has_output = producer(before) == producer(after)
        || old.tests.values().any(|state| state.output_bytes > 0);

    let (mut changes, mut failing_alike, mut seen) = (Vec::new(), Vec::new(), HashSet::default());
    let mut report = |change, subject, was: Option<&State>, is: Option<&State>| {
        changes.push(Change { change, subject, before: was.cloned(), after: is.cloned() })
    };
    let removed = old.tests.keys().filter(|test| !new.tests.contains_key(*test));
    for test @ &(suite, id) in new.tests.keys().chain(removed) {
        let (was, is) = (old.tests.get(test), new.tests.get(test));
        let mut kinds = Vec::from_iter(outcome_change(was, is));
        match (was, is) {
            (None, _) => kinds.push(ChangeKind::Added),
            (Some(was), Some(is)) if kinds.is_empty() && was.outcome == is.outcome => {
                if is.outcome == Some(StoredOutcome::Failed) {
                    failing_alike.push(Subject::new(suite, Some(id)));
                }
                kinds.extend(options.growth(was, is, has_output));
                old.suites[&suite].add(was);
                new.suites[&suite].add(is);
            }
            _ => {}
        }
        for kind in kinds {
            seen.insert((suite, kind));
            report(kind, Subject::new(suite, Some(id)), was, is);
        }
    }
    // An increase can be spread over so many tests that only the suite's total shows it.
    for (&suite, was) in &old.suites {
        let Some(is) = new.suites.get(&suite) else { continue };
        for kind in options.growth(was, is, has_output) {
            if !seen.contains(&(suite, kind)) {
                report(kind, Subject::new(suite, None), Some(was), Some(is));
            }
        }
    }
    changes.sort_by_key(|change| change.change);

    let mut counts: BTreeMap<_, _> = ChangeKind::ALL.map(|kind| (kind, 0)).into();
    changes.iter().for_each(|change| *counts.entry(change.change).or_default() += 1);
    let is_denied = |kind: &ChangeKind| counts[kind] > 0 && options.deny.contains(kind);
    let denied: Vec<_> = ChangeKind::ALL.into_iter().filter(is_denied).collect();
    let gaps = [side::gaps("first", before), side::gaps("second", after)].concat();
    let verdict = Verdict::of(!denied.is_empty(), &gaps);
    let is_attributed = options.whose || whose::are_on_different_libraries(before, after);
    let failures = is_attributed.then(|| Attribution::of(&old, &new));
    let (gaps, is_gate) = (gaps.into(), !options.deny.is_empty());
    Diff { version: 1, verdict, counts, changes, failing_alike, failures, denied, gaps, is_gate }
}
