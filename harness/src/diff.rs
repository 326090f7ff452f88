//! What changed between two runs. Serialised, it is the output of `--format json`.

use std::collections::BTreeMap;

use foldhash::HashSet;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::known::List;
use crate::model::{Outcome, Run, TestId};
use crate::past::Mark;
use crate::signature::Signature;
use crate::triage::{self, JudgedTest, Judgement, Verdict};

/// Smaller rises are noise, whatever their factor.
const LEAST_SECONDS: f64 = 1.0;
const LEAST_BYTES: f64 = 1024.0;

// The most urgent first.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    NewlyFailing,
    FailingDifferently,
    NewlyFlaky,
    NewlySkipped,
    Removed,
    #[value(alias = "slower")]
    MuchSlower,
    #[value(alias = "more-output")]
    MuchMoreOutput,
    Fixed,
    Added,
}

#[derive(clap::Args)]
pub struct Options {
    /// Exit with 1 if there is such a change
    #[arg(long, value_name = "CHANGE", value_delimiter = ',')]
    deny: Vec<Class>,
    /// How many times as long is much slower
    #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
    slower: f64,
    /// How many times as much is much more output
    #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
    more_output: f64,
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|factor: &f64| factor.is_finite() && *factor >= 1.0)
        .ok_or("expected a number of at least 1")
}

#[derive(Serialize, JsonSchema)]
pub struct Diff {
    pub version: u32,
    pub verdict: Verdict,
    pub counts: BTreeMap<Class, usize>,
    /// A test can be in several classes.
    pub changes: Vec<Change>,
    /// The tests that fail in the same way in both.
    pub failing_alike: Vec<Subject>,
    /// What `--deny` names and there is.
    pub denied: Vec<Class>,
    /// Why a run may not be all there is to know.
    pub gaps: Vec<String>,
    #[serde(skip)]
    pub is_gate: bool,
}

/// A test, or without a name a whole suite.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Subject {
    pub suite: Option<String>,
    #[serde(flatten)]
    pub id: Option<TestId>,
}

#[derive(Serialize, JsonSchema)]
pub struct Change {
    pub change: Class,
    #[serde(flatten)]
    pub subject: Subject,
    /// Null for a test that is not in that run.
    pub before: Option<State>,
    pub after: Option<State>,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct State {
    /// Null for a whole suite.
    pub outcome: Option<Mark>,
    /// Of each of its failures.
    pub signatures: Vec<Signature>,
    pub seconds: f64,
    pub output_bytes: u64,
}

impl State {
    fn of(test: &JudgedTest) -> Self {
        let result = test.result;
        let parts = result.outcome.failure().into_iter().flat_map(|failure| failure.parts());
        let signatures: indexmap::IndexSet<_> =
            parts.map(|part| Signature::of(test.id, part)).collect();
        Self {
            outcome: Some(Mark::of(&result.outcome)),
            signatures: signatures.into_iter().collect(),
            seconds: result.seconds,
            output_bytes: result.output_bytes,
        }
    }

    fn add(&mut self, other: &Self) {
        self.seconds += other.seconds;
        self.output_bytes = self.output_bytes.saturating_add(other.output_bytes);
    }
}

fn outcome_class(before: Option<&State>, after: Option<&State>) -> Option<Class> {
    use Mark::{Failed, Flaky, NotRun, Passed, Skipped};
    let set = |state: Option<&State>| {
        state.map(|state| state.signatures.iter().cloned().collect::<HashSet<_>>())
    };
    match (before.and_then(|state| state.outcome), after.and_then(|state| state.outcome)) {
        (_, None) => Some(Class::Removed),
        (Some(Failed), Some(Failed)) => {
            (set(before) != set(after)).then_some(Class::FailingDifferently)
        }
        (_, Some(Failed)) => Some(Class::NewlyFailing),
        (Some(Failed), Some(Passed)) => Some(Class::Fixed),
        (Some(Flaky), Some(Flaky)) | (_, Some(Passed)) => None,
        (_, Some(Flaky)) => Some(Class::NewlyFlaky),
        (Some(Passed | Flaky | Failed), Some(Skipped | NotRun)) => Some(Class::NewlySkipped),
        (None | Some(Skipped | NotRun), Some(Skipped | NotRun)) => None,
    }
}

impl Options {
    fn growth(
        &self,
        before: &State,
        after: &State,
        has_output: bool,
    ) -> impl Iterator<Item = Class> + use<> {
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
        [is_slower.then_some(Class::MuchSlower), is_louder.then_some(Class::MuchMoreOutput)]
            .into_iter()
            .flatten()
    }
}

pub fn compare(before: &[Run], after: &[Run], options: &Options) -> Diff {
    let list = List::default();
    let [old, new] = [before, after].map(|runs| triage::judge(runs, &list, chrono::NaiveDate::MIN));
    let suites = |runs: &'_ [Run]| {
        runs.iter()
            .flat_map(|run| run.suites.iter().map(|suite| suite.name.clone()))
            .collect::<HashSet<_>>()
    };
    // A raw report has no suite's name, and is taken for the other run's only suite.
    let (old_suites, new_suites) = (suites(before), suites(after));
    let by_suite = old_suites.len() != 1
        || new_suites.len() != 1
        || !old_suites.union(&new_suites).any(Option::is_none);
    let identity = |test| identity(test, by_suite);
    // Runners differ in what output they report, so none in one report is no silence.
    let producers = |runs: &[Run]| {
        runs.iter()
            .flat_map(|run| &run.suites)
            .next()
            .map(|suite| std::mem::discriminant(&suite.producer))
    };
    let has_output = producers(before) == producers(after)
        || old.tests.iter().any(|test| test.result.output_bytes > 0);

    let mut pairs: IndexMap<_, _> =
        new.tests.iter().map(|test| (identity(test), (test, None, Some(test)))).collect();
    for test in &old.tests {
        pairs.entry(identity(test)).or_insert((test, None, None)).1 = Some(test);
    }
    let unselected: HashSet<_> = after
        .iter()
        .flat_map(|run| &run.suites)
        .flat_map(|suite| {
            suite.unselected.iter().map(|id| (suite.name.as_deref().filter(|_| by_suite), id))
        })
        .collect();
    let (mut changes, mut failing_alike) = (Vec::new(), Vec::new());
    let mut totals: IndexMap<_, (Option<String>, [State; 2], HashSet<Class>)> = IndexMap::new();
    for (key, (test, was, is)) in pairs {
        let left_out = || {
            unselected
                .contains(&key)
                .then(|| State { outcome: Some(Mark::NotRun), ..State::default() })
        };
        let (was, is) = (was.map(State::of), is.map(State::of).or_else(left_out));
        let subject = || Subject { suite: test.suite.name.clone(), id: Some(test.id.clone()) };
        let mut classes = Vec::from_iter(outcome_class(was.as_ref(), is.as_ref()));
        match (&was, &is) {
            (None, _) => classes.push(Class::Added),
            (Some(was), Some(is)) if classes.is_empty() && was.outcome == is.outcome => {
                failing_alike.extend((is.outcome == Some(Mark::Failed)).then(subject));
                classes.extend(options.growth(was, is, has_output));
                let (_, [old, new], reported) = totals
                    .entry(key.0)
                    .or_insert_with(|| (subject().suite, Default::default(), HashSet::default()));
                old.add(was);
                new.add(is);
                reported.extend(&classes);
            }
            _ => {}
        }
        changes.extend(classes.into_iter().map(|change| Change {
            change,
            subject: subject(),
            before: was.clone(),
            after: is.clone(),
        }));
    }
    // A rise can be spread so thinly that no test shows it.
    for (key, (suite, mut states, reported)) in totals {
        for (runs, state) in [before, after].into_iter().zip(&mut states) {
            let own = runs
                .iter()
                .flat_map(|run| &run.suites)
                .filter(|suite| !by_suite || suite.name.as_deref() == key);
            own.for_each(|suite| {
                state.add(&State { output_bytes: suite.output_bytes, ..State::default() })
            });
        }
        let [was, is] = states;
        for change in
            options.growth(&was, &is, has_output).filter(|class| !reported.contains(class))
        {
            let subject = Subject { suite: suite.clone(), id: None };
            changes.push(Change {
                change,
                subject,
                before: Some(was.clone()),
                after: Some(is.clone()),
            });
        }
    }
    changes.sort_by_key(|change| change.change);

    let mut counts: BTreeMap<_, _> =
        clap::ValueEnum::value_variants().iter().map(|class| (*class, 0)).collect();
    changes.iter().for_each(|change| *counts.entry(change.change).or_default() += 1);
    let denied: Vec<_> = counts
        .keys()
        .copied()
        .filter(|class| counts[class] > 0 && options.deny.contains(class))
        .collect();
    let gaps: Vec<_> = gaps("first", &old).chain(gaps("second", &new)).collect();
    let verdict = Verdict::of(!denied.is_empty(), &gaps);
    Diff {
        version: 1,
        verdict,
        counts,
        changes,
        failing_alike,
        denied,
        gaps,
        is_gate: !options.deny.is_empty(),
    }
}

fn identity<'a>(test: &JudgedTest<'a>, by_suite: bool) -> (Option<&'a str>, &'a TestId) {
    (test.suite.name.as_deref().filter(|_| by_suite), test.id)
}

/// Tests that a failure blocked are none: with no list here, nothing could accept them.
fn gaps<'a>(which: &'a str, judged: &'a Judgement) -> impl Iterator<Item = String> {
    let outcomes = || judged.tests.iter().map(|test| &test.result.outcome);
    let is_whole = judged.complete
        && outcomes().any(Outcome::ran)
        && outcomes().all(|outcome| *outcome != Outcome::NotRun);
    judged.gaps.iter().filter(move |_| !is_whole).map(move |gap| format!("the {which} run: {gap}"))
}
