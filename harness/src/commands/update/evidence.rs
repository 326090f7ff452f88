//! What the given runs and the history together show of the listed tests.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};

use crate::git::ancestry::{Ancestry, CommitRelation};
use crate::store::history::{History, fingerprint};
use harness_triage::error::{Error, Result};
use harness_triage::history::{
    Cause, RunOrder, StoredOutcome, SuiteRecord, TestRecord, TestRecords, flakiness,
};
use harness_triage::known::SuiteScope;
use harness_triage::model::{COMMIT, Facts, Failure, Run, SuiteRun, TestId};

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
    history: Option<&'a History>,
    is_listed: &'a dyn Fn(&TestId) -> bool,
    successors: RefCell<HashMap<(i64, Platforms), bool>>,
}

/// A failure in a given run. Unlike one in the history, it has its full text.
pub struct GivenFailure<'a> {
    pub suite_record: Rc<SuiteRecord>,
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
        given: &[&'a [Run]],
        history: Option<&'a History>,
        (reach, checkout): (&SuiteScope, &Path),
        is_listed: &'a dyn Fn(&TestId) -> bool,
        also_wanted: impl Fn(&TestId) -> bool,
    ) -> Result<Self> {
        let wanted = |id: &TestId| is_listed(id) || also_wanted(id);
        let (mut time, mut moments, mut placed) =
            (DateTime::<Utc>::MIN_UTC, HashMap::default(), Vec::new());
        for (serial, runs) in (FIRST_GIVEN_SERIAL..).zip(given) {
            // The order of the arguments overrides their timestamps.
            time = time.max(
                runs.iter()
                    .filter_map(|run| run.time.or(run.modified))
                    .max()
                    .unwrap_or_else(Utc::now),
            );
            for run in *runs {
                // A run that is given twice is one run.
                let fingerprint = fingerprint(run);
                moments.insert(fingerprint.clone(), RunOrder { time, serial });
                placed.push((fingerprint, run));
            }
        }
        let mut past = TestRecords::new();
        // A run's XML and an older history do not record uncommitted edits, so combine both
        // sources.
        let mut edits: HashMap<_, _> = placed
            .iter()
            .filter_map(|(own, run)| Some((own.clone(), run.edits.clone()?)))
            .collect();
        if let Some(history) = history {
            let mut suite_records = history.suite_records()?;
            suite_records.retain(|suite_record| {
                suite_record.name.is_none() || reach.has(suite_record.name.as_deref())
            });
            for suite_record in &mut suite_records {
                if let Some(order) = moments.get(&suite_record.fingerprint) {
                    let suite_record = Rc::make_mut(suite_record);
                    edits.extend(
                        suite_record
                            .edits
                            .take()
                            .map(|own| (suite_record.fingerprint.clone(), own)),
                    );
                    (suite_record.order, suite_record.edits) =
                        (*order, edits.get(&suite_record.fingerprint).cloned());
                }
            }
            past = history.past(&suite_records, wanted)?;
        }
        let (mut suite_records, mut failures) = (Vec::new(), HashMap::<_, Vec<_>>::default());
        for (fingerprint, run) in placed {
            for suite in &run.suites {
                let suite_record = Rc::new(SuiteRecord {
                    id: -1 - suite_records.len() as i64,
                    order: moments[&fingerprint],
                    fingerprint: fingerprint.clone(),
                    source: run.source.clone(),
                    name: suite.name.clone(),
                    facts: suite.facts.clone(),
                    is_whole: run.problems.is_empty(),
                    lists_all: run.problems.is_empty() && suite.shows_every_test(),
                    edits: edits.get(&fingerprint).cloned(),
                    stage: None,
                    is_reference: false,
                });
                let results = suite.results.iter().map(|(id, result)| (id, Some(result)));
                for (id, result) in results
                    .chain(suite.unselected.iter().map(|id| (id, None)))
                    .filter(|(id, _)| wanted(id))
                {
                    let failure = result.and_then(|result| result.outcome.failure());
                    let cause = failure.map(|failure| Rc::new(Cause::of(id, failure)));
                    if let Some((failure, cause)) = failure.zip(cause.clone()) {
                        let suite_record = suite_record.clone();
                        failures.entry(id).or_default().push(GivenFailure {
                            suite_record,
                            suite,
                            failure,
                            cause,
                        });
                    }
                    past.entry(id.clone()).or_default().push(TestRecord {
                        suite: suite_record.clone(),
                        outcome: result.map_or(StoredOutcome::NotRun, |result| {
                            StoredOutcome::of(&result.outcome)
                        }),
                        cause,
                        seconds: result.map_or(0.0, |result| result.seconds),
                    });
                }
                suite_records.push((suite_record, suite));
            }
        }
        past.values_mut().for_each(|records| records.sort_by_key(|record| record.suite.order));
        let sighted = past.values().flatten().map(|record| &*record.suite);
        let (ancestry, git_error) = match Ancestry::of(
            checkout,
            suite_records.iter().map(|(suite_record, _)| &**suite_record).chain(sighted),
        ) {
            Ok(ancestry) => (ancestry, None),
            Err(error) => (Ancestry::without_commits(CommitRelation::OtherBranch), Some(error)),
        };
        let successors = RefCell::default();
        Ok(Self {
            past,
            git_error,
            ancestry,
            failures,
            given: suite_records,
            history,
            is_listed,
            successors,
        })
    }

    pub fn given_failures(&self, id: &TestId) -> &[GivenFailure<'a>] {
        self.failures.get(id).map_or(&[], Vec::as_slice)
    }

    fn is_foreign(&self, suite_record: &SuiteRecord) -> bool {
        self.ancestry.standing(suite_record).is_foreign()
    }

    /// Whether none of these given runs tested code that the checkout lacks.
    pub fn are_of_checkout(&self, runs: &[Run]) -> bool {
        let foreign = self.given.iter().filter(|(suite_record, _)| self.is_foreign(suite_record));
        let foreign: HashSet<_> = foreign.map(|(_, suite)| std::ptr::from_ref(*suite)).collect();
        runs.iter()
            .flat_map(|run| &run.suites)
            .all(|suite| !foreign.contains(&std::ptr::from_ref(suite)))
    }

    /// Drops the passes that say nothing about the checkout: those on code that the checkout lacks,
    /// and those on code from before a commit on which the test failed.
    pub fn counted<'s>(
        &self,
        records: impl Iterator<Item = &'s TestRecord>,
    ) -> Vec<&'s TestRecord> {
        let (mut newest_failure, end) = (None, self.last_moment());
        let counts = |record: &&TestRecord| match self.ancestry.standing(&record.suite) {
            CommitRelation::Ancestor(place) if record.saw_failure() => {
                newest_failure = Some(place.min(newest_failure.unwrap_or(place)));
                true
            }
            _ if record.outcome != StoredOutcome::Passed => true,
            // A shallow clone cannot order this commit, so its pass counts only before a given run.
            CommitRelation::BeyondClone if Some(record.suite.order) > end => false,
            own => {
                let answers =
                    |place| self.ancestry.may_contain(own, CommitRelation::Ancestor(place));
                !own.is_foreign() && newest_failure.is_none_or(answers)
            }
        };
        records.filter(counts).collect()
    }

    /// Only the code of the given runs and of the checkout counts, as other branches may have other
    /// bugs.
    pub fn is_flaky<'s>(&self, records: impl Iterator<Item = &'s TestRecord>) -> bool {
        let is_given_code = |suite_record: &SuiteRecord| {
            let mut given = self.given.iter().map(|(given, _)| given);
            given.any(|given| {
                given.edits == suite_record.edits
                    && given.facts.get(COMMIT) == suite_record.facts.get(COMMIT)
            })
        };
        flakiness::is_flaky(
            records.filter(|own| !self.is_foreign(&own.suite) || is_given_code(&own.suite)),
        )
    }

    /// Whether a test of a given run has failed intermittently on that run's platform.
    pub fn is_flaky_in(&self, suite: &SuiteRun, id: &TestId) -> bool {
        let given = self.given_failures(id).iter().find(|given| std::ptr::eq(given.suite, suite));
        given.zip(self.past.get(id)).is_some_and(|(GivenFailure { suite_record, .. }, records)| {
            self.is_flaky(records.iter().filter(|own| own.suite.may_share_platform(suite_record)))
        })
    }

    fn last_moment(&self) -> Option<RunOrder> {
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
    fn has_successor(&self, suite_record: &SuiteRecord, platforms: Platforms) -> Result<bool> {
        if let Some(known) = self.successors.borrow().get(&(suite_record.id, platforms)) {
            return Ok(*known);
        }
        let is_comparable = |later: &SuiteRecord| {
            later.order > suite_record.order
                && match platforms {
                    Platforms::Proven => {
                        let [own, earlier] = [later, suite_record]
                            .map(|suite_record| self.ancestry.standing(suite_record));
                        later.is_on_platform_of(suite_record)
                            && !own.is_foreign()
                            && self.ancestry.may_contain(own, earlier)
                    }
                    Platforms::Possible => later.may_share_platform(suite_record),
                }
        };
        let later: Vec<_> = self.given.iter().filter(|(later, _)| is_comparable(later)).collect();
        let tests: Vec<_> = match (usize::try_from(-1 - suite_record.id), self.history) {
            _ if later.is_empty() => return Ok(false),
            (Ok(place), _) => self.given[place].1.tests().cloned().collect(),
            (Err(_), history) => history
                .map(|history| history.tests_in(suite_record))
                .transpose()?
                .unwrap_or_default(),
        };
        let unlisted: Vec<_> = tests.iter().filter(|id| !(self.is_listed)(id)).collect();
        let found = later.chunk_by(|a, b| a.0.order == b.0.order).any(|run| {
            let suites = || run.iter().map(|(_, suite)| suite);
            let is_listing = suites().all(|suite| {
                matches!(suite.producer, harness_triage::model::Producer::Harness { .. })
            });
            let there: HashSet<_> = suites().flat_map(|suite| suite.tests()).collect();
            let missing = unlisted.iter().filter(|id| !there.contains(**id)).count();
            // A raw report does not say whether it is a shard, but a shard lacks many earlier
            // tests.
            let has_most = match unlisted.len() {
                0 => platforms == Platforms::Possible || tests.iter().any(|id| there.contains(id)),
                all => missing <= (all / 10).max(2) && missing * 2 < all,
            };
            run.iter().all(|(suite_record, _)| suite_record.lists_all) && (is_listing || has_most)
        });
        self.successors.borrow_mut().insert((suite_record.id, platforms), found);
        Ok(found)
    }

    /// The facts of the given runs that have all their suite's tests.
    pub fn complete_runs(&self) -> impl Iterator<Item = &Facts> + Clone {
        let suite_records = self.given.iter().map(|(suite_record, _)| suite_record);
        suite_records
            .filter(|suite_record| suite_record.lists_all && !self.is_foreign(suite_record))
            .map(|suite_record| &suite_record.facts)
    }

    /// Whether the last given run may be on the platform of `suite`.
    pub fn is_current_platform(&self, suite_record: &SuiteRecord) -> bool {
        let last = self.last_moment();
        self.given
            .iter()
            .any(|(given, _)| Some(given.order) == last && given.may_share_platform(suite_record))
    }
}
