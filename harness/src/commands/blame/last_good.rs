//! Finds in the history where a search can start, and what else has changed since then.

use foldhash::HashMap;

use crate::git;
use harness_triage::history::flakiness::STEADY_RUNS;
use harness_triage::history::{SuiteRecord, TestRecord};
use harness_triage::model::{COMMIT, PLATFORM_FACTS, SHUFFLE, SOURCE_COMMIT};

/// How many tested commits further back a search goes if the test was flaky on the last good one.
const WIDER: usize = 20;

/// A test's runs on one platform, oldest first.
pub struct Past<'a>(Vec<&'a TestRecord>);

impl<'a> Past<'a> {
    /// Without a `platform`, it is that of the latest failure.
    pub fn of(records: &'a [TestRecord], platform: Option<&SuiteRecord>) -> Self {
        let last_failure = records.iter().rfind(|record| record.saw_failure());
        let platform = platform.or(last_failure.map(|record| &*record.suite));
        let is_here =
            |record: &&TestRecord| platform.is_none_or(|own| record.suite.may_share_platform(own));
        Self(records.iter().filter(|record| record.ran()).filter(is_here).collect())
    }

    fn latest(&self, has_failed: bool) -> Option<&'a SuiteRecord> {
        self.0
            .iter()
            .rfind(|record| record.saw_failure() == has_failed)
            .map(|record| &*record.suite)
    }

    /// The suite's source in the latest run in which the test failed.
    pub fn failing_source(&self) -> Option<&'a String> {
        self.latest(true)?.facts.get(SOURCE_COMMIT)
    }

    /// Whether the last pass and the last failure are on one commit, with different sources.
    pub fn only_source_changed(&self) -> bool {
        self.latest(false).zip(self.latest(true)).is_some_and(|(pass, failure)| {
            let is_same = |fact| pass.facts.get(fact) == failure.facts.get(fact);
            is_same(COMMIT) && !is_same(SOURCE_COMMIT)
        })
    }

    /// Like `torch from 2.15 to 2.16`, for each fact in which those two runs differ.
    pub fn changed_facts(&self) -> Vec<String> {
        let Some((pass, failure)) = self.latest(false).zip(self.latest(true)) else {
            return Vec::new();
        };
        let is_telling =
            |fact: &str| ![COMMIT, SHUFFLE].contains(&fact) && !PLATFORM_FACTS.contains(&fact);
        let change = |(fact, now): (&String, &String)| {
            let before =
                pass.facts.get(fact).filter(|before| *before != now && is_telling(fact))?;
            Some(format!("{fact} from {before} to {now}"))
        };
        failure.facts.iter().filter_map(change).collect()
    }

    /// The last good commit of `chain`, which ends with the bad one, and then an older one, since a
    /// flaky test passes after its culprit too. `fact` has a run's commit.
    pub fn good_commits(&self, fact: &str, chain: &[String]) -> Vec<String> {
        // A pass with uncommitted edits is only a hint, which the search's own runs will check.
        let clean =
            Self(self.0.iter().copied().filter(|record| record.suite.edits.is_none()).collect());
        let found = [&clean, self].map(|past| past.good_commits_in_any_run(fact, chain));
        found.into_iter().find(|commits| !commits.is_empty()).unwrap_or_default()
    }

    fn good_commits_in_any_run(&self, fact: &str, chain: &[String]) -> Vec<String> {
        let (mut failed_on, mut positions) =
            (std::collections::BTreeMap::new(), HashMap::default());
        for record in &self.0 {
            let Some(hash) = record.suite.facts.get(fact) else { continue };
            let find = || chain.iter().rposition(|commit| git::is_same_commit(commit, hash));
            if let Some(position) = *positions.entry(hash).or_insert_with(find) {
                *failed_on.entry(position).or_default() |= record.saw_failure();
            }
        }
        failed_on.remove(&(chain.len() - 1));
        let tested: Vec<(usize, bool)> = failed_on.into_iter().rev().collect();
        let mut streaks = tested.chunk_by(|a, b| a.1 == b.1).filter(|streak| !streak[0].1);
        let steady = streaks.clone().find(|streak| streak.len() >= STEADY_RUNS);
        let Some(&[(good, _), ..]) = steady.or(streaks.next_back()) else { return Vec::new() };
        let older = tested
            .iter()
            .filter(|(position, failed)| *position < good && !failed)
            .take(WIDER)
            .last();
        [good]
            .into_iter()
            .chain(older.map(|(position, _)| *position))
            .map(|at| chain[at].clone())
            .collect()
    }
}
