//! Tells whether a change caused a failure, or its base has the failure too.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Status, TriagedTest};
use crate::history::flakiness::{STEADY_RUNS, unlikely_streak};
use crate::history::{RunOrder, StoredOutcome, SuiteRecord, TestRecord, TestRecords};
use crate::model::{Failure, SuiteRun, TestId, Tries};

// The most urgent first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The test ran on the base, and does not fail in this way there.
    New,
    /// The test did not run on the base.
    Unknown,
    /// It fails in this way on the base at times.
    Flaky,
    /// It fails in this way on the base.
    Base,
}

impl Origin {
    pub const ALL: [Self; 4] = [Self::New, Self::Unknown, Self::Flaky, Self::Base];
}

/// The runs that `--base` names.
#[derive(Default)]
pub struct Base {
    pub name: String,
    /// Oldest first, each with a number that is equal for the runs of one commit.
    pub suites: Vec<(usize, Rc<SuiteRecord>)>,
    /// The runs that are left out, since they tested uncommitted edits.
    pub edited: HashSet<RunOrder>,
    /// The records of at least the tests that failed.
    pub records: TestRecords,
}

#[derive(Serialize, JsonSchema)]
pub struct BaseSummary {
    /// The value of `--base`.
    pub name: String,
    /// How many of its runs have one of the judged suites, on the same platform.
    pub runs: usize,
    /// How many runs do not count, since they had uncommitted edits or untracked source files.
    pub edited_runs: usize,
    /// The suites for which it has no such run.
    pub lacks: Vec<String>,
}

impl Base {
    /// The base's runs of `suite`. Those that lack one of its platform facts are a second choice.
    fn runs_of(&self, suite: &SuiteRun) -> Vec<(usize, &SuiteRecord)> {
        let own = SuiteRecord::unstored(suite);
        let mut runs: Vec<_> = self.suites.iter().map(|(commit, run)| (*commit, &**run)).collect();
        runs.retain(|(_, run)| run.may_share_platform(&own));
        // A failure in an experiment on the base is not the base's.
        runs.retain(|(_, run)| {
            run.overrides.split_whitespace().all(|option| own.overrides.contains(option))
        });
        if runs.iter().any(|(_, run)| run.platform() == own.platform()) {
            runs.retain(|(_, run)| run.platform() == own.platform());
        }
        runs
    }

    pub(super) fn summary<'a>(&self, suites: impl Iterator<Item = &'a SuiteRun>) -> BaseSummary {
        let (mut runs, mut lacks) = (IndexSet::new(), IndexSet::new());
        for suite in suites {
            let own = self.runs_of(suite);
            lacks.extend(own.is_empty().then(|| suite.display_name()));
            runs.extend(own.into_iter().map(|(_, run)| run.order));
        }
        BaseSummary {
            name: self.name.clone(),
            runs: runs.len(),
            edited_runs: self.edited.len(),
            lacks: Vec::from_iter(lacks),
        }
    }

    /// Gives each unexpected failure its origin. `tests` are all of one suite.
    pub(super) fn mark(&self, suite: &SuiteRun, tests: &mut [TriagedTest]) {
        let runs = self.runs_of(suite);
        for test in tests.iter_mut().filter(|test| test.status == Status::Unexpected) {
            test.origin = Some(self.origin_of(test, &runs));
        }
    }

    fn origin_of(&self, test: &TriagedTest, runs: &[(usize, &SuiteRecord)]) -> Origin {
        let Some(failure) = test.result.outcome.failure() else { return Origin::Unknown };
        let records = self.records.get(test.id).into_iter().flatten();
        let records: HashMap<_, _> = records.map(|record| (record.suite.id, record)).collect();
        // An import error, for example, has a result only in the runs that have the error.
        let is_test = failure.excusable && *test.id != TestId::outside_tests();
        let (mut commits, mut is_dropped) = (Vec::<(usize, Tries)>::new(), false);
        for (commit, run) in runs {
            let record = records.get(&run.id);
            let tries = match record {
                Some(record) if record.ran() => tries_of(record, test.id, failure),
                None if !is_test && run.is_whole => Some(Tries::one(false)),
                _ => None,
            };
            // A change that brings back a skipped or deleted test answers for it.
            let is_skipped = |record: &&TestRecord| record.outcome == StoredOutcome::Skipped;
            is_dropped =
                tries.is_none() && (is_dropped || record.map_or(run.lists_all, is_skipped));
            match (commits.last_mut(), tries) {
                (Some((last, sum)), Some(tries)) if last == commit => *sum = *sum + tries,
                (_, tries) => commits.extend(tries.map(|tries| (*commit, tries))),
            }
        }
        let commits: Vec<_> = commits.into_iter().map(|(_, tries)| tries).collect();
        if is_dropped { Origin::Unknown } else { origin_after(&commits) }
    }
}

/// Only `failure` counts as a failure here. `None` if an outdated signature may be of it.
fn tries_of(record: &TestRecord, id: &TestId, failure: &Failure) -> Option<Tries> {
    let is_alike = record.cause.as_ref().map_or(Some(false), |cause| cause.covers(id, failure))?;
    let all = record.all_tries();
    Some(if is_alike { all } else { Tries { failures: 0, passes: all.count() } })
}

/// `commits` has the tries of each tested commit, oldest first. One change of the outcome is a
/// break or a fix. An outcome that soon changes back is flakiness.
fn origin_after(commits: &[Tries]) -> Origin {
    let kind = |tries: &Tries| (tries.failures > 0, tries.passes > 0);
    let streaks = commits.chunk_by(|a, b| kind(a) == kind(b));
    let streaks: Vec<Tries> = streaks.map(|streak| streak.iter().copied().sum()).collect();
    let Some((last, earlier)) = streaks.split_last() else { return Origin::Unknown };
    let is_brief = |streak: &Tries| (streak.count() as usize) < STEADY_RUNS;
    let was_flaky =
        earlier.iter().any(|streak| streak.is_mixed()) || earlier.iter().skip(1).any(is_brief);
    let Tries { failures, passes } = earlier.iter().copied().sum();
    let (steady, same, other) = match last.failures {
        0 => (Origin::New, passes, failures),
        _ => (Origin::Base, failures, passes),
    };
    let may_be_chance = || (last.count() as usize) < unlikely_streak(same as usize, other as usize);
    if last.is_mixed() || was_flaky && may_be_chance() { Origin::Flaky } else { steady }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_a_fix_and_a_flake_are_told_apart() {
        // A word is a commit, and a letter is a run that passed or failed.
        for (commits, origin) in [
            ("", Origin::Unknown),
            ("p p p", Origin::New),
            ("f", Origin::Base),
            ("p p p f", Origin::Base),
            ("f p", Origin::New),
            ("p f f f p", Origin::New),
            ("f f f p p p f", Origin::Base),
            ("pf", Origin::Flaky),
            ("p p f p p p p", Origin::Flaky),
            ("f p f", Origin::Flaky),
            ("ppfp p", Origin::Flaky),
            ("p f p p p p p p f f f f f f", Origin::Base),
            ("fpfpff pppppppppppppppppppp", Origin::New),
        ] {
            let tries = |runs: &str| runs.chars().map(|run| Tries::one(run == 'f')).sum();
            let tries: Vec<_> = commits.split_whitespace().map(tries).collect();
            assert_eq!(origin_after(&tries), origin, "{commits}");
        }
    }
}
