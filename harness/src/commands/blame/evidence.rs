//! What trials say of one failure. Only a failure with the followed signature counts.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::{Target, why_uncollected};
use Matching::{Exact, FirstWord, WithoutNumbers};
use harness_triage::blame::Sample;
use harness_triage::history::Cause;
use harness_triage::model::{Failure, Gap, GapKind, Kind, Outcome, Run, TestId};
use harness_triage::signature::Signature;
use harness_triage::text::{last_lines, shortened};

/// After this many other failures, and nothing else, a revision counts as untestable.
const OTHER_FAILURES: usize = 2;
/// The same, if other failures are known to come and go.
const OTHER_FAILURES_IF_FLAKY: usize = 10;
/// This many different texts of one type of error, on one revision, show that the text varies.
const VARIED_TEXTS: usize = 3;
const REASON_LINES: usize = 8;
const SUMMARY_CHARACTERS: usize = 120;

/// A failure's errors, with what varies between runs masked.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ErrorSet {
    pub signature: String,
    all: BTreeSet<(Kind, String)>,
}

impl ErrorSet {
    pub fn of(id: &TestId, failure: &Failure) -> Self {
        let all =
            Cause::of(id, failure).errors().map(|(kind, cause)| (kind, cause.into())).collect();
        Self { signature: Signature::of(id, failure).to_string(), all }
    }

    /// Whether this has every error of `other`.
    pub fn includes(&self, other: &Self, matching: Matching) -> bool {
        self.compared(matching).is_superset(&other.compared(matching))
    }

    fn compared(&self, matching: Matching) -> BTreeSet<(Kind, String)> {
        let part = |cause: &String| match matching {
            Matching::Exact => cause.clone(),
            Matching::WithoutNumbers => cause.replace(|c: char| c.is_ascii_digit() || c == '-', ""),
            Matching::FirstWord => cause.split([' ', ';']).next().unwrap_or_default().into(),
        };
        self.all.iter().map(|(kind, cause)| (*kind, part(cause))).collect()
    }
}

/// How much of two signatures must agree. A test with random data fails differently in each run.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Matching {
    #[default]
    Exact,
    WithoutNumbers,
    /// That is usually the type of the error.
    FirstWord,
}

/// What a trial's run says of the test.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observation {
    Passed,
    Failed(ErrorSet),
    /// The test does not exist, or is skipped. With the reason.
    Absent(String),
    /// With the reason.
    Untestable(String),
}

impl Observation {
    pub fn of(target: &Target, run: &Run) -> Self {
        let suite = target.suite_in(run);
        let gaps = || suite.iter().flat_map(|suite| &suite.problems).chain(&run.problems);
        let first_gap = |is_meant: fn(&Gap) -> bool| {
            gaps().find(|gap| is_meant(gap)).map(|gap| Self::untestable(&gap.message))
        };
        // A test that the listing lacks is a gap of the kind `config`.
        let broken = || first_gap(|gap| gap.kind != GapKind::Config);
        let results = suite.iter().flat_map(|suite| &suite.results);
        let mut hiding = results.filter(|(id, _)| id.name.is_empty() || target.id.is_in_module(id));
        let hidden = hiding.find_map(why_uncollected).map(Self::Untestable);
        match target.result_in(run).map(|result| &result.outcome) {
            Some(Outcome::Failed(failure) | Outcome::Flaky(failure)) => {
                Self::Failed(ErrorSet::of(&target.id, failure))
            }
            // A pass on another library than the chosen one says nothing.
            Some(Outcome::Passed) => {
                first_gap(|gap| gap.kind == GapKind::Library).unwrap_or(Self::Passed)
            }
            Some(Outcome::Skipped(reason)) => {
                Self::Absent(format!("the test is skipped: {reason}"))
            }
            Some(Outcome::Blocked | Outcome::NotRun) => {
                broken().unwrap_or(Self::untestable("the test was not reached"))
            }
            None => hidden.or_else(broken).unwrap_or(Self::Absent("there is no such test".into())),
        }
    }

    /// Keeps the first line of `why`, and the end of the log that follows it.
    pub fn untestable(why: &str) -> Self {
        let (first, rest) = why.split_once('\n').unwrap_or((why, ""));
        Self::Untestable([vec![first], last_lines(rest, REASON_LINES)].concat().join("\n"))
    }

    pub fn errors(&self) -> Option<&ErrorSet> {
        if let Self::Failed(errors) = self { Some(errors) } else { None }
    }

    /// One line for the progress.
    pub fn summary(&self) -> String {
        let detail = self.detail().unwrap_or("passed".into());
        shortened(detail.lines().next().unwrap_or_default(), SUMMARY_CHARACTERS)
    }

    /// The signature, or why there is no result.
    pub fn detail(&self) -> Option<String> {
        match self {
            Self::Passed => None,
            Self::Failed(errors) => Some(errors.signature.clone()),
            Self::Absent(why) | Self::Untestable(why) => Some(why.clone()),
        }
    }
}

/// What a trial counts as.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrialOutcome {
    Passed,
    /// With the followed signature.
    Failed,
    /// With another signature, which is no evidence.
    OtherFailure,
    /// The test does not exist, or is skipped.
    Absent,
    /// A build failed, for example, which is no evidence.
    Untestable,
}

/// The failure that a search is about.
#[derive(Clone, Copy, Default)]
pub struct Followed<'a> {
    /// Without them, any failure counts.
    pub errors: Option<&'a ErrorSet>,
    pub matching: Matching,
}

impl<'a> Followed<'a> {
    /// Follows the failure of the revision `bad` that is most like the `recorded` one. If none has
    /// its type of error, that is its first failure, unless the search `insists` on the recorded one.
    /// The matching is only as loose as the failures of a single revision show that it must be.
    pub fn among(
        trials: &[(usize, &'a Observation)],
        bad: usize,
        recorded: Option<&'a ErrorSet>,
        insists: bool,
    ) -> Self {
        let failures = || trials.iter().filter_map(|(at, seen)| Some((*at, seen.errors()?)));
        let on_bad = || failures().filter(|(at, _)| *at == bad).map(|(_, errors)| errors);
        let like_recorded = |matching| {
            on_bad().find(|own| recorded.is_some_and(|errors| own.includes(errors, matching)))
        };
        let like_recorded = [Exact, WithoutNumbers, FirstWord].into_iter().find_map(like_recorded);
        let other = recorded.filter(|_| insists).or(on_bad().next());
        let Some(errors) = like_recorded.or(other) else { return Self::default() };
        // Whether a revision has `count` failures that only `loose` takes for the followed one.
        let varies = |strict, loose, count| {
            let (mut seen, followed) =
                (HashMap::<_, HashSet<_>>::default(), errors.compared(loose));
            failures().filter(|(_, own)| own.compared(loose) == followed).any(|(at, own)| {
                let texts = seen.entry(at).or_default();
                texts.insert(own.compared(strict));
                texts.len() >= count
            })
        };
        let matching = match (
            varies(WithoutNumbers, FirstWord, VARIED_TEXTS),
            varies(Exact, WithoutNumbers, 2),
        ) {
            (true, _) => FirstWord,
            (false, true) => WithoutNumbers,
            (false, false) => Exact,
        };
        Self { errors: Some(errors), matching }
    }

    /// Whether `bad` must fail more often, to show if similar failures are really other ones.
    pub fn is_in_doubt(self, trials: &[(usize, &Observation)], bad: usize) -> bool {
        let loose = Self { matching: FirstWord, ..self };
        let on_bad = trials.iter().filter(|(at, seen)| *at == bad && seen.errors().is_some());
        on_bad.count() < VARIED_TEXTS
            && trials.iter().any(|(_, seen)| self.judge(seen) != loose.judge(seen))
    }

    pub fn judge(self, seen: &Observation) -> TrialOutcome {
        match (seen, self.errors) {
            (Observation::Passed, _) => TrialOutcome::Passed,
            (Observation::Absent(_), _) => TrialOutcome::Absent,
            (Observation::Untestable(_), _) => TrialOutcome::Untestable,
            (Observation::Failed(_), None) => TrialOutcome::Failed,
            (Observation::Failed(own), Some(followed)) => {
                match own.includes(followed, self.matching) {
                    true => TrialOutcome::Failed,
                    false => TrialOutcome::OtherFailure,
                }
            }
        }
    }

    /// The sample of each of `count` revisions.
    pub fn samples(self, trials: &[(usize, &Observation)], count: usize) -> Vec<Sample> {
        let (mut samples, mut others) =
            (vec![Sample::Untried; count], HashMap::<_, usize>::default());
        let (mut absent, mut untestable) = (HashSet::default(), HashSet::default());
        for (at, seen) in trials {
            match self.judge(seen) {
                TrialOutcome::Passed => samples[*at].add(false),
                TrialOutcome::Failed => samples[*at].add(true),
                TrialOutcome::OtherFailure => *others.entry(*at).or_default() += 1,
                TrialOutcome::Absent => drop(absent.insert(*at)),
                TrialOutcome::Untestable => drop(untestable.insert(*at)),
            }
        }
        let come_and_go = others.keys().any(|at| samples[*at] != Sample::Untried);
        let limit = if come_and_go { OTHER_FAILURES_IF_FLAKY } else { OTHER_FAILURES };
        // A test that is gone for a while may have been broken before.
        let mut has_existed = false;
        for (at, sample) in samples.iter_mut().enumerate() {
            has_existed |= *sample != Sample::Untried || others.contains_key(&at);
            let is_given_up = untestable.contains(&at) || others.get(&at) >= Some(&limit);
            match *sample {
                Sample::Untried if absent.contains(&at) && !has_existed => *sample = Sample::Absent,
                Sample::Untried if absent.contains(&at) || is_given_up => {
                    *sample = Sample::Untestable
                }
                _ => {}
            }
        }
        samples
    }
}
