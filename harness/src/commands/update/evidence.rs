//! What the given runs and the history together show of the listed tests.

use std::cell::RefCell;
use std::rc::Rc;

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};

use super::UpdateInput;
use crate::git::ancestry::{Ancestry, CommitRelation};
use crate::store::history::{History, fingerprint};
use harness_triage::error::{Error, Result};
use harness_triage::history::{
    Cause, RunOrder, StoredOutcome, SuiteRecord, TestRecord, TestRecords, flakiness,
};
use harness_triage::model::{COMMIT, Facts, Failure, Outcome, Producer, Run, SuiteRun, TestId};

/// Orders the given runs after the history's runs with the same time.
const FIRST_GIVEN_SERIAL: i64 = 1 << 62;

pub struct Evidence<'a> {
    pub past: TestRecords,
    /// Why git could not list the checkout's commits. No run with a commit then counts.
    pub git_error: Option<Error>,
    ancestry: Ancestry,
    failures: HashMap<&'a TestId, Vec<GivenFailure<'a>>>,
    /// The suites of the given runs. The suite at index `n` has the id `-1 - n`.
    given: Vec<(Rc<SuiteRecord>, &'a SuiteRun)>,
    /// The history's suites.
    stored: Vec<Rc<SuiteRecord>>,
    history: Option<&'a History>,
    is_listed: &'a dyn Fn(&TestId) -> bool,
    successors: RefCell<HashMap<(i64, Platforms), bool>>,
}

/// A failure in a given run. Unlike one in the history, it has its full text.
pub struct GivenFailure<'a> {
    pub record: Rc<SuiteRecord>,
    pub suite: &'a SuiteRun,
    pub failure: &'a Failure,
    pub cause: Rc<Cause>,
}

/// Which runs may show that a test is gone.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Platforms {
    /// Runs that have all the platform facts with which the test was seen.
    Proven,
    /// Runs with no fact that contradicts the test's platform.
    Possible,
}

impl<'a> Evidence<'a> {
    /// `given` has the runs of each argument. Records are kept for listed and `also_wanted` tests.
    pub fn gather(
        UpdateInput { scope, checkout, .. }: &UpdateInput,
        given: &[&'a [Run]],
        history: Option<&'a History>,
        is_listed: &'a dyn Fn(&TestId) -> bool,
        also_wanted: impl Fn(&TestId) -> bool,
    ) -> Result<Self> {
        let wanted = |id: &TestId| is_listed(id) || also_wanted(id);
        let (mut time, mut orders) = (DateTime::<Utc>::MIN_UTC, HashMap::default());
        // A run's XML and an older history do not record uncommitted edits, so combine both.
        let (mut edits, mut all_runs) = (HashMap::default(), Vec::new());
        for (serial, runs) in (FIRST_GIVEN_SERIAL..).zip(given) {
            let latest = runs.iter().filter_map(|run| run.time.or(run.modified)).max();
            // The order of the arguments overrides their timestamps.
            time = time.max(latest.unwrap_or_else(Utc::now));
            for run in *runs {
                // A run that is given twice is one run.
                let fingerprint = fingerprint(run);
                orders.insert(fingerprint.clone(), RunOrder { time, serial });
                edits.extend(run.edits.clone().map(|hash| (fingerprint.clone(), hash)));
                all_runs.push((fingerprint, run));
            }
        }
        let (mut past, mut stored) = (TestRecords::new(), Vec::new());
        if let Some(history) = history {
            stored = history.suite_records()?;
            stored.retain(|suite| suite.name.is_none() || scope.has(suite.name.as_deref()));
            for suite in &mut stored {
                let Some(order) = orders.get(&suite.fingerprint) else { continue };
                let suite = Rc::make_mut(suite);
                edits.extend(suite.edits.take().map(|hash| (suite.fingerprint.clone(), hash)));
                (suite.order, suite.edits) = (*order, edits.get(&suite.fingerprint).cloned());
            }
            past = history.past(&stored, wanted)?;
        }
        let (mut given, mut failures) = (Vec::new(), HashMap::<_, Vec<_>>::default());
        for (fingerprint, run) in all_runs {
            for suite in &run.suites {
                let record = Rc::new(SuiteRecord {
                    id: -1 - given.len() as i64,
                    order: orders[&fingerprint],
                    fingerprint: fingerprint.clone(),
                    source: run.source.clone(),
                    is_whole: run.problems.is_empty(),
                    lists_all: run.problems.is_empty() && suite.shows_every_test(),
                    edits: edits.get(&fingerprint).cloned(),
                    ..SuiteRecord::unstored(suite)
                });
                let results =
                    suite.results.iter().map(|(id, test)| (id, &test.outcome, test.seconds));
                let unselected = suite.unselected.iter().map(|id| (id, &Outcome::NotRun, 0.0));
                for (id, outcome, seconds) in
                    results.chain(unselected).filter(|(id, ..)| wanted(id))
                {
                    let test = TestRecord::unstored((&record, suite), id, outcome, seconds);
                    if let Some((failure, cause)) = outcome.failure().zip(test.cause.clone()) {
                        let failure =
                            GivenFailure { record: record.clone(), suite, failure, cause };
                        failures.entry(id).or_default().push(failure);
                    }
                    past.entry(id.clone()).or_default().push(test);
                }
                given.push((record, suite));
            }
        }
        past.values_mut().for_each(|records| records.sort_by_key(|record| record.suite.order));
        let recorded = past.values().flatten().map(|record| &*record.suite);
        let suites = given.iter().map(|(record, _)| &**record).chain(recorded);
        let (ancestry, git_error) = match Ancestry::of(checkout, suites) {
            Ok(ancestry) => (ancestry, None),
            Err(error) => (Ancestry::without_commits(CommitRelation::OtherBranch), Some(error)),
        };
        let successors = RefCell::default();
        Ok(Self {
            past,
            git_error,
            ancestry,
            failures,
            given,
            stored,
            history,
            is_listed,
            successors,
        })
    }

    fn given_suites(&self) -> impl Iterator<Item = &SuiteRecord> + Clone {
        self.given.iter().map(|(record, _)| &**record)
    }

    /// The suites of the history and of the given runs, in no order.
    pub fn suites(&self) -> impl Iterator<Item = &SuiteRecord> {
        self.stored.iter().map(|suite| &**suite).chain(self.given_suites())
    }

    pub fn last_run(&self) -> impl Iterator<Item = &SuiteRecord> {
        self.given_suites().filter(|given| Some(given.order) == self.last_order())
    }

    pub fn record_of(&self, given: &SuiteRun) -> Option<&SuiteRecord> {
        self.given
            .iter()
            .rfind(|(_, suite)| std::ptr::eq(*suite, given))
            .map(|(record, _)| &**record)
    }

    pub fn given_failures(&self, id: &TestId) -> &[GivenFailure<'a>] {
        self.failures.get(id).map_or(&[], Vec::as_slice)
    }

    fn is_foreign(&self, suite: &SuiteRecord) -> bool {
        self.ancestry.relation(suite).is_foreign()
    }

    /// Whether none of these given runs tested code that the checkout lacks.
    pub fn are_of_checkout(&self, runs: &[Run]) -> bool {
        let foreign = self.given.iter().filter(|(record, _)| self.is_foreign(record));
        let foreign: HashSet<_> = foreign.map(|(_, suite)| std::ptr::from_ref(*suite)).collect();
        let mut suites = runs.iter().flat_map(|run| &run.suites);
        suites.all(|suite| !foreign.contains(&std::ptr::from_ref(suite)))
    }

    /// Drops the passes that say nothing about the checkout: those on code that the checkout lacks,
    /// and those on code from before a commit on which the test failed.
    pub fn counted<'s>(
        &self,
        records: impl Iterator<Item = &'s TestRecord>,
    ) -> Vec<&'s TestRecord> {
        let (mut newest_failure, end) = (None, self.last_order());
        let counts = |record: &&TestRecord| match self.ancestry.relation(&record.suite) {
            CommitRelation::Ancestor(index) if record.saw_failure() => {
                newest_failure = Some(index.min(newest_failure.unwrap_or(index)));
                true
            }
            _ if record.outcome != StoredOutcome::Passed => true,
            // A shallow clone cannot order this commit, so its pass counts only before a given run.
            CommitRelation::BeyondClone if Some(record.suite.order) > end => false,
            own => {
                let answers =
                    |index| self.ancestry.may_contain(own, CommitRelation::Ancestor(index));
                !own.is_foreign() && newest_failure.is_none_or(answers)
            }
        };
        records.filter(counts).collect()
    }

    /// Only the code of the given runs and of the checkout counts, as other branches may have other
    /// bugs.
    pub fn is_flaky<'s>(&self, records: impl Iterator<Item = &'s TestRecord>) -> bool {
        let counts = |suite: &SuiteRecord| {
            let is_same_code = |given: &SuiteRecord| {
                given.edits == suite.edits && given.facts.get(COMMIT) == suite.facts.get(COMMIT)
            };
            !self.is_foreign(suite) || self.given_suites().any(is_same_code)
        };
        flakiness::is_flaky(records.filter(|record| counts(&record.suite)))
    }

    /// Whether a test of a given run has failed intermittently on that run's platform.
    pub fn is_flaky_in(&self, suite: &SuiteRun, id: &TestId) -> bool {
        let given = self.given_failures(id).iter().find(|given| std::ptr::eq(given.suite, suite));
        given.zip(self.past.get(id)).is_some_and(|(given, records)| {
            self.is_flaky(records.iter().filter(|own| own.suite.may_share_platform(&given.record)))
        })
    }

    fn last_order(&self) -> Option<RunOrder> {
        self.given.last().map(|(given, _)| given.order)
    }

    /// Finds a platform's last record of a test that no later complete run supersedes.
    pub fn may_still_exist<'s>(
        &self,
        records: &[&'s TestRecord],
        platforms: Platforms,
    ) -> Result<Option<&'s SuiteRecord>> {
        let mut seen = HashSet::default();
        for record in records.iter().rev().filter(|record| seen.insert(record.suite.platform())) {
            if !self.has_successor(&record.suite, platforms)? {
                return Ok(Some(&record.suite));
            }
        }
        Ok(None)
    }

    /// Whether a later given run has the complete suite on the same platform.
    fn has_successor(&self, earlier: &SuiteRecord, platforms: Platforms) -> Result<bool> {
        if let Some(cached) = self.successors.borrow().get(&(earlier.id, platforms)) {
            return Ok(*cached);
        }
        let is_comparable = |later: &SuiteRecord| match platforms {
            _ if later.order <= earlier.order => false,
            Platforms::Proven => {
                let [new, old] = [later, earlier].map(|suite| self.ancestry.relation(suite));
                let has_old_code = !new.is_foreign() && self.ancestry.may_contain(new, old);
                later.is_on_platform_of(earlier) && has_old_code
            }
            Platforms::Possible => later.may_share_platform(earlier),
        };
        let later: Vec<_> = self.given.iter().filter(|(later, _)| is_comparable(later)).collect();
        let tests: Vec<_> = match (usize::try_from(-1 - earlier.id), self.history) {
            _ if later.is_empty() => return Ok(false),
            (Ok(index), _) => self.given[index].1.tests().cloned().collect(),
            (Err(_), Some(history)) => history.tests_in(earlier)?,
            (Err(_), None) => Vec::new(),
        };
        let unlisted: Vec<_> = tests.iter().filter(|id| !(self.is_listed)(id)).collect();
        let found = later.chunk_by(|a, b| a.0.order == b.0.order).any(|run| {
            let suites = || run.iter().map(|(_, suite)| suite);
            let is_ours = suites().all(|suite| matches!(suite.producer, Producer::Harness { .. }));
            let present: HashSet<_> = suites().flat_map(|suite| suite.tests()).collect();
            let missing = unlisted.iter().filter(|id| !present.contains(**id)).count();
            // A raw report does not say whether it is a shard, but a shard lacks many tests.
            let has_most = match unlisted.len() {
                0 if platforms == Platforms::Possible => true,
                0 => tests.iter().any(|id| present.contains(id)),
                all => missing <= (all / 10).max(2) && missing * 2 < all,
            };
            run.iter().all(|(record, _)| record.lists_all) && (is_ours || has_most)
        });
        self.successors.borrow_mut().insert((earlier.id, platforms), found);
        Ok(found)
    }

    /// The facts of the given runs that have all their suite's tests.
    pub fn complete_runs(&self) -> impl Iterator<Item = &Facts> + Clone {
        let suites = self.given_suites().filter(|suite| suite.lists_all && !self.is_foreign(suite));
        suites.map(|suite| &suite.facts)
    }

    /// Whether the last given run may be on the platform of `suite`.
    pub fn is_current_platform(&self, suite: &SuiteRecord) -> bool {
        self.last_run().any(|given| given.may_share_platform(suite))
    }
}
