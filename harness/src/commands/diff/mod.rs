//! What changed between two runs. Serialised, it is the output of `--format json`.

mod blame;
mod side;

use std::collections::BTreeMap;

use foldhash::HashSet;
use schemars::JsonSchema;
use serde::Serialize;

pub use blame::{Blame, Blamed};
pub use side::State;

use harness_triage::evaluate::Verdict;
use harness_triage::history::StoredOutcome;
use harness_triage::model::{Gaps, Producer, Run, SuiteRun, TestId};
use side::{Naming, Side, SuiteKey, suites};

/// A smaller increase is noise, whatever its factor.
const LEAST_SECONDS: f64 = 1.0;
const LEAST_BYTES: f64 = 1024.0;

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
    const ALL: [Self; 9] = {
        use ChangeKind::*;
        [
            NewlyFailing,
            FailingDifferently,
            NewlyFlaky,
            NewlySkipped,
            Removed,
            MuchSlower,
            MuchMoreOutput,
            Fixed,
            Added,
        ]
    };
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
    pub failures: Option<Blame>,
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
        Self {
            suite: suite.map(str::to_owned),
            variant: variant.map(str::to_owned),
            id: id.cloned(),
        }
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

fn outcome_class(before: Option<&State>, after: Option<&State>) -> Option<ChangeKind> {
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
    fn growth(
        &self,
        before: &State,
        after: &State,
        has_output: bool,
    ) -> impl Iterator<Item = ChangeKind> + use<> {
        let grew = |before: f64, after: f64, factor: f64, least| {
            after >= before * factor && after - before >= least
        };
        let is_slower = grew(before.seconds, after.seconds, self.slower, LEAST_SECONDS);
        let is_louder = has_output
            && grew(
                before.output_bytes as f64,
                after.output_bytes as f64,
                self.more_output,
                LEAST_BYTES,
            );
        [
            is_slower.then_some(ChangeKind::MuchSlower),
            is_louder.then_some(ChangeKind::MuchMoreOutput),
        ]
        .into_iter()
        .flatten()
    }
}

/// If `report` is one raw suite, keeps only the suite of `runs` that shares most tests with it.
pub fn narrow_to_suite_of(report: &[Run], runs: &mut [Run]) {
    let names: HashSet<_> = suites(report).map(|suite| suite.name.as_ref()).collect();
    if names.len() != 1
        || suites(report).any(|suite| matches!(suite.producer, Producer::Harness { .. }))
    {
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

pub fn compare(before: &[Run], after: &[Run], options: &Options) -> Diff {
    let naming = Naming::of(before, after);
    let [mut old, mut new] = [before, after].map(|runs| Side::of(runs, &naming));
    new.add_unselected(after, &naming, &old);
    // Runners differ in what output they report, so a report without output may not have been
    // silent.
    let producer = |runs| {
        suites(runs).next().map(|suite| match &suite.producer {
            Producer::Harness { .. } => None,
            other => Some(other),
        })
    };
    let has_output = producer(before) == producer(after)
        || old.tests.values().any(|state| state.output_bytes > 0);

    let (mut changes, mut failing_alike, mut seen) = (Vec::new(), Vec::new(), HashSet::default());
    let mut report =
        |change, suite: SuiteKey, id: Option<&TestId>, was: Option<&State>, is: Option<&State>| {
            changes.push(Change {
                change,
                subject: Subject::new(suite, id),
                before: was.cloned(),
                after: is.cloned(),
            })
        };
    let removed = old.tests.keys().filter(|test| !new.tests.contains_key(*test));
    for test @ &(suite, id) in new.tests.keys().chain(removed) {
        let (was, is) = (old.tests.get(test), new.tests.get(test));
        let mut classes = Vec::from_iter(outcome_class(was, is));
        match (was, is) {
            (None, _) => classes.push(ChangeKind::Added),
            (Some(was), Some(is)) if classes.is_empty() && was.outcome == is.outcome => {
                failing_alike.extend(
                    (is.outcome == Some(StoredOutcome::Failed))
                        .then(|| Subject::new(suite, Some(id))),
                );
                classes.extend(options.growth(was, is, has_output));
                old.suites[&suite].add(was);
                new.suites[&suite].add(is);
            }
            _ => {}
        }
        for class in classes {
            seen.insert((suite, class));
            report(class, suite, Some(id), was, is);
        }
    }
    // An increase can be spread over so many tests that only the suite's total shows it.
    for (suite, was, is) in
        old.suites.iter().filter_map(|(suite, was)| Some((*suite, was, new.suites.get(suite)?)))
    {
        for class in
            options.growth(was, is, has_output).filter(|class| !seen.contains(&(suite, *class)))
        {
            report(class, suite, None, Some(was), Some(is));
        }
    }
    changes.sort_by_key(|change| change.change);

    let mut counts: BTreeMap<_, _> = ChangeKind::ALL.map(|class| (class, 0)).into();
    changes.iter().for_each(|change| *counts.entry(change.change).or_default() += 1);
    let denied: Vec<_> = counts
        .keys()
        .copied()
        .filter(|class| counts[class] > 0 && options.deny.contains(class))
        .collect();
    let gaps = [side::gaps("first", before), side::gaps("second", after)].concat();
    let verdict = Verdict::of(!denied.is_empty(), &gaps);
    Diff {
        version: 1,
        verdict,
        counts,
        changes,
        failing_alike,
        failures: (options.whose || blame::are_on_different_libraries(before, after))
            .then(|| Blame::of(&old, &new)),
        denied,
        gaps: gaps.into(),
        is_gate: !options.deny.is_empty(),
    }
}
