//! What the given runs and the history together show of the listed tests.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};

use crate::git::ancestry::{Ancestry, Standing};
use crate::store::history::{History, fingerprint};
use harness_triage::error::{Error, Result};
use harness_triage::history::{Cause, Mark, Moment, Past, Sighting, Visit, flakiness};
use harness_triage::known::Reach;
use harness_triage::model::{COMMIT, Facts, Failure, Run, SuiteRun, TestId};

/// Orders the given runs after those of the history that have the same time.
const FIRST_GIVEN_SERIAL: i64 = 1 << 62;

pub struct Evidence<'a> {
    pub past: Past,
    /// Why it is unknown which commits the checkout has. No run with a commit then counts.
    pub git_error: Option<Error>,
    ancestry: Ancestry,
    failures: HashMap<&'a TestId, Vec<GivenFailure<'a>>>,
    /// The suites of the given runs. The one at place `n` has the id `-1 - n`.
    given: Vec<(Rc<Visit>, &'a SuiteRun)>,
    history: Option<&'a History>,
    is_listed: &'a dyn Fn(&TestId) -> bool,
    successors: RefCell<HashMap<(i64, Platforms), bool>>,
}

/// A failure in a given run, whose whole text is known.
pub struct GivenFailure<'a> {
    pub visit: Rc<Visit>,
    pub suite: &'a SuiteRun,
    pub failure: &'a Failure,
    pub cause: Rc<Cause>,
}

/// Which runs may show that a test is gone.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Platforms {
    /// Those with all the platform's facts that the test was seen with.
    Proven,
    /// Those whose facts do not say that the platform is another.
    Possible,
}

impl<'a> Evidence<'a> {
    /// `given` is the runs of each argument. `past` gets the tests that are listed or `also_wanted`.
    pub fn gather(
        given: &[&'a [Run]],
        history: Option<&'a History>,
        (reach, checkout): (&Reach, &Path),
        is_listed: &'a dyn Fn(&TestId) -> bool,
        also_wanted: impl Fn(&TestId) -> bool,
    ) -> Result<Self> {
        let wanted = |id: &TestId| is_listed(id) || also_wanted(id);
        let (mut time, mut moments, mut placed) =
            (DateTime::<Utc>::MIN_UTC, HashMap::default(), Vec::new());
        for (serial, runs) in (FIRST_GIVEN_SERIAL..).zip(given) {
            // The order of the arguments counts for more than their clocks.
            time = time.max(
                runs.iter()
                    .filter_map(|run| run.time.or(run.modified))
                    .max()
                    .unwrap_or_else(Utc::now),
            );
            for run in *runs {
                // A run that is given twice is one run.
                let fingerprint = fingerprint(run);
                moments.insert(fingerprint.clone(), Moment { time, serial });
                placed.push((fingerprint, run));
            }
        }
        let mut past = Past::new();
        // A run's XML does not tell of uncommitted edits, and neither does an older history.
        let mut edits: HashMap<_, _> = placed
            .iter()
            .filter_map(|(own, run)| Some((own.clone(), run.edits.clone()?)))
            .collect();
        if let Some(history) = history {
            let mut visits = history.visits()?;
            visits.retain(|visit| visit.suite.is_none() || reach.has(visit.suite.as_deref()));
            for visit in &mut visits {
                if let Some(moment) = moments.get(&visit.fingerprint) {
                    let visit = Rc::make_mut(visit);
                    edits.extend(visit.edits.take().map(|own| (visit.fingerprint.clone(), own)));
                    (visit.moment, visit.edits) = (*moment, edits.get(&visit.fingerprint).cloned());
                }
            }
            past = history.past(&visits, wanted)?;
        }
        let (mut visits, mut failures) = (Vec::new(), HashMap::<_, Vec<_>>::default());
        for (fingerprint, run) in placed {
            for suite in &run.suites {
                let visit = Rc::new(Visit {
                    id: -1 - visits.len() as i64,
                    moment: moments[&fingerprint],
                    fingerprint: fingerprint.clone(),
                    source: run.source.clone(),
                    suite: suite.name.clone(),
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
                        let visit = visit.clone();
                        failures.entry(id).or_default().push(GivenFailure {
                            visit,
                            suite,
                            failure,
                            cause,
                        });
                    }
                    past.entry(id.clone()).or_default().push(Sighting {
                        visit: visit.clone(),
                        mark: result.map_or(Mark::NotRun, |result| Mark::of(&result.outcome)),
                        cause,
                        seconds: result.map_or(0.0, |result| result.seconds),
                    });
                }
                visits.push((visit, suite));
            }
        }
        past.values_mut()
            .for_each(|sightings| sightings.sort_by_key(|sighting| sighting.visit.moment));
        let sighted = past.values().flatten().map(|sighting| &*sighting.visit);
        let (ancestry, git_error) =
            match Ancestry::of(checkout, visits.iter().map(|(visit, _)| &**visit).chain(sighted)) {
                Ok(ancestry) => (ancestry, None),
                Err(error) => (Ancestry::without_commits(Standing::OtherBranch), Some(error)),
            };
        let successors = RefCell::default();
        Ok(Self {
            past,
            git_error,
            ancestry,
            failures,
            given: visits,
            history,
            is_listed,
            successors,
        })
    }

    pub fn given_failures(&self, id: &TestId) -> &[GivenFailure<'a>] {
        self.failures.get(id).map_or(&[], Vec::as_slice)
    }

    fn is_foreign(&self, visit: &Visit) -> bool {
        self.ancestry.standing(visit).is_foreign()
    }

    /// Whether none of these given runs tested code that the checkout lacks.
    pub fn are_of_checkout(&self, runs: &[Run]) -> bool {
        let foreign = self.given.iter().filter(|(visit, _)| self.is_foreign(visit));
        let foreign: HashSet<_> = foreign.map(|(_, suite)| std::ptr::from_ref(*suite)).collect();
        runs.iter()
            .flat_map(|run| &run.suites)
            .all(|suite| !foreign.contains(&std::ptr::from_ref(suite)))
    }

    /// Leaves out of a test's sightings the passes that say nothing of the checkout: those of code
    /// that it lacks, and those of code that lacks a commit on which the test had failed.
    pub fn counted<'s>(&self, sightings: impl Iterator<Item = &'s Sighting>) -> Vec<&'s Sighting> {
        let (mut newest_failure, end) = (None, self.last_moment());
        let counts = |sighting: &&Sighting| match self.ancestry.standing(&sighting.visit) {
            Standing::Ancestor(place) if sighting.saw_failure() => {
                newest_failure = Some(place.min(newest_failure.unwrap_or(place)));
                true
            }
            _ if sighting.mark != Mark::Passed => true,
            // A shallow clone cannot place it, so only a given run that follows it vouches for it.
            Standing::BeyondClone if Some(sighting.visit.moment) > end => false,
            own => {
                let answers = |place| self.ancestry.may_contain(own, Standing::Ancestor(place));
                !own.is_foreign() && newest_failure.is_none_or(answers)
            }
        };
        sightings.filter(counts).collect()
    }

    /// Other branches differ for reasons of their own, so only the code of the given runs and of the
    /// checkout counts.
    pub fn is_flaky<'s>(&self, sightings: impl Iterator<Item = &'s Sighting>) -> bool {
        let is_given_code = |visit: &Visit| {
            let mut given = self.given.iter().map(|(given, _)| given);
            given.any(|given| {
                given.edits == visit.edits && given.facts.get(COMMIT) == visit.facts.get(COMMIT)
            })
        };
        flakiness::is_flaky(
            sightings.filter(|own| !self.is_foreign(&own.visit) || is_given_code(&own.visit)),
        )
    }

    /// Whether a test of a given run has failed only at times, on that run's platform.
    pub fn is_flaky_in(&self, suite: &SuiteRun, id: &TestId) -> bool {
        let given = self.given_failures(id).iter().find(|given| std::ptr::eq(given.suite, suite));
        given.zip(self.past.get(id)).is_some_and(|(GivenFailure { visit, .. }, sightings)| {
            self.is_flaky(sightings.iter().filter(|own| own.visit.may_share_platform(visit)))
        })
    }

    fn last_moment(&self) -> Option<Moment> {
        self.given.last().map(|(given, _)| given.moment)
    }

    /// Of the last sightings of a test on each platform, one after which it may still exist.
    pub fn may_still_exist<'s>(
        &self,
        sightings: &[&'s Sighting],
        platforms: Platforms,
    ) -> Result<Option<&'s Visit>> {
        let mut seen = HashSet::default();
        for sighting in
            sightings.iter().rev().filter(|sighting| seen.insert(sighting.visit.platform()))
        {
            if !self.has_successor(&sighting.visit, platforms)? {
                return Ok(Some(&sighting.visit));
            }
        }
        Ok(None)
    }

    /// Whether a later given run is the same suite on the same platform, and all of it.
    fn has_successor(&self, visit: &Visit, platforms: Platforms) -> Result<bool> {
        if let Some(known) = self.successors.borrow().get(&(visit.id, platforms)) {
            return Ok(*known);
        }
        let is_comparable = |later: &Visit| {
            later.moment > visit.moment
                && match platforms {
                    Platforms::Proven => {
                        let [own, earlier] =
                            [later, visit].map(|visit| self.ancestry.standing(visit));
                        later.is_on_platform_of(visit)
                            && !own.is_foreign()
                            && self.ancestry.may_contain(own, earlier)
                    }
                    Platforms::Possible => later.may_share_platform(visit),
                }
        };
        let later: Vec<_> = self.given.iter().filter(|(later, _)| is_comparable(later)).collect();
        let tests: Vec<_> = match (usize::try_from(-1 - visit.id), self.history) {
            _ if later.is_empty() => return Ok(false),
            (Ok(place), _) => self.given[place].1.tests().cloned().collect(),
            (Err(_), history) => {
                history.map(|history| history.tests_in(visit)).transpose()?.unwrap_or_default()
            }
        };
        let unlisted: Vec<_> = tests.iter().filter(|id| !(self.is_listed)(id)).collect();
        let found = later.chunk_by(|a, b| a.0.moment == b.0.moment).any(|run| {
            let suites = || run.iter().map(|(_, suite)| suite);
            let is_listing = suites().all(|suite| {
                matches!(suite.producer, harness_triage::model::Producer::Harness { .. })
            });
            let there: HashSet<_> = suites().flat_map(|suite| suite.tests()).collect();
            let missing = unlisted.iter().filter(|id| !there.contains(**id)).count();
            // A raw report does not say that it is a shard, but it lacks much of what was there.
            let has_most = match unlisted.len() {
                0 => platforms == Platforms::Possible || tests.iter().any(|id| there.contains(id)),
                all => missing <= (all / 10).max(2) && missing * 2 < all,
            };
            run.iter().all(|(visit, _)| visit.lists_all) && (is_listing || has_most)
        });
        self.successors.borrow_mut().insert((visit.id, platforms), found);
        Ok(found)
    }

    /// The facts of the given runs that have all their suite's tests.
    pub fn complete_runs(&self) -> impl Iterator<Item = &Facts> + Clone {
        let visits = self.given.iter().map(|(visit, _)| visit);
        visits.filter(|visit| visit.lists_all && !self.is_foreign(visit)).map(|visit| &visit.facts)
    }

    /// Whether the last given run may be of the platform of `visit`.
    pub fn is_current_platform(&self, visit: &Visit) -> bool {
        let last = self.last_moment();
        self.given
            .iter()
            .any(|(given, _)| Some(given.moment) == last && given.may_share_platform(visit))
    }
}
