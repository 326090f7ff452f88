//! What the given runs and the history together show of the listed tests.

use std::cell::RefCell;
use std::rc::Rc;

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};

use crate::error::Result;
use crate::history::{History, fingerprint};
use crate::known::Reach;
use crate::model::{Facts, Run, SuiteRun, TestId};
use crate::past::{Mark, Moment, Past, Sighting, Visit};
use crate::signature::Signature;

/// Orders the given runs after those of the history that have the same time.
const FIRST_GIVEN_SERIAL: i64 = 1 << 62;

pub struct Evidence<'a> {
    pub past: Past,
    /// The suites of the given runs. The one at place `n` has the id `-1 - n`.
    given: Vec<(Rc<Visit>, &'a SuiteRun)>,
    history: Option<&'a History>,
    is_listed: &'a dyn Fn(&TestId) -> bool,
    successors: RefCell<HashMap<(i64, Platforms), bool>>,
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
        reach: &Reach,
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
        if let Some(history) = history {
            let mut visits = history.visits()?;
            visits.retain(|visit| visit.suite.is_none() || reach.has(visit.suite.as_deref()));
            for visit in &mut visits {
                if let Some(moment) = moments.get(&visit.fingerprint) {
                    Rc::make_mut(visit).moment = *moment;
                }
            }
            past = history.past(&visits, wanted)?;
        }
        let mut visits = Vec::new();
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
                });
                let results = suite.results.iter().map(|(id, result)| (id, Some(result)));
                for (id, result) in results
                    .chain(suite.unselected.iter().map(|id| (id, None)))
                    .filter(|(id, _)| wanted(id))
                {
                    let failure = result.and_then(|result| result.outcome.failure());
                    past.entry(id.clone()).or_default().push(Sighting {
                        visit: visit.clone(),
                        mark: result.map_or(Mark::NotRun, |result| Mark::of(&result.outcome)),
                        signature: failure.map(|failure| Rc::new(Signature::of(id, failure))),
                        seconds: result.map_or(0.0, |result| result.seconds),
                    });
                }
                visits.push((visit, suite));
            }
        }
        past.values_mut()
            .for_each(|sightings| sightings.sort_by_key(|sighting| sighting.visit.moment));
        Ok(Self { past, given: visits, history, is_listed, successors: RefCell::default() })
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
                    Platforms::Proven => later.is_on_platform_of(visit),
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
            let is_listing = suites()
                .all(|suite| matches!(suite.producer, crate::model::Producer::Harness { .. }));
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
        self.given.iter().filter(|(visit, _)| visit.lists_all).map(|(visit, _)| &visit.facts)
    }

    /// Whether the last given run may be of the platform of `visit`.
    pub fn is_current_platform(&self, visit: &Visit) -> bool {
        let last = self.given.iter().map(|(given, _)| given.moment).max();
        self.given
            .iter()
            .any(|(given, _)| Some(given.moment) == last && given.may_share_platform(visit))
    }
}
