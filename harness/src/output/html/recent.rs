//! What each test did in the runs before this one, on the same suite and platform.

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde::Serialize;

use crate::store::history::{History, fingerprint};
use harness_triage::error::Result;
use harness_triage::evaluate::TriagedTest;
use harness_triage::history::StoredOutcome;
use harness_triage::model::{Facts, PLATFORM_FACTS, Run};

/// For each test, unless there are so many that they would exceed `MOST_RESULTS`.
const MOST_RUNS: usize = 20;
const MOST_RESULTS: usize = 500_000;
/// Runs of a few chosen tests lie between those of the whole suite, so the search goes further.
const VISITS_SEARCHED: usize = 200;
const SPARE_ROWS: usize = 1_000_000;

#[derive(Serialize)]
pub struct Recent {
    /// The most runs that a test has here.
    depth: usize,
    marks: [StoredOutcome; StoredOutcome::ALL.len()],
    visits: Vec<Earlier>,
    /// For each test, newest first and flat: a place in `visits`, one in `marks`, and milliseconds.
    results: Vec<Vec<i64>>,
}

#[derive(Serialize)]
struct Earlier {
    time: DateTime<Utc>,
    facts: Facts,
}

impl Recent {
    /// None if no test has an earlier result.
    pub fn of(tests: &[TriagedTest], runs: &[Run], history: &History) -> Result<Option<Self>> {
        let own: HashSet<_> = runs.iter().map(fingerprint).collect();
        let end = runs.iter().filter_map(|run| run.time.or(run.modified)).max();
        let mut visits = history.suite_records()?;
        visits.retain(|visit| {
            !own.contains(&visit.fingerprint) && end.is_none_or(|end| visit.order.time <= end)
        });
        if visits.is_empty() {
            return Ok(None);
        }
        let platforms = by_platform(tests, history)?;
        let depth = (MOST_RESULTS / tests.len().max(1)).clamp(1, MOST_RUNS);
        let results = vec![Vec::new(); tests.len()];
        let mut recent = Self { depth, marks: StoredOutcome::ALL, visits: Vec::new(), results };
        let spare_rows = SPARE_ROWS / platforms.len().max(1);
        for (platform, mut wanted) in platforms {
            let mut rows_left = depth * wanted.len() + spare_rows;
            let alike = visits.iter().rev().filter(|visit| visit.platform() == platform);
            for visit in alike.take(VISITS_SEARCHED) {
                if wanted.is_empty() || rows_left == 0 {
                    break;
                }
                let rows = history.results_in(visit)?;
                rows_left = rows_left.saturating_sub(rows.len());
                if recent.take(&rows, &mut wanted) {
                    recent
                        .visits
                        .push(Earlier { time: visit.order.time, facts: visit.facts.clone() });
                }
            }
        }
        Ok((!recent.visits.is_empty()).then_some(recent))
    }

    /// Takes the next visit's results, and says whether any was wanted.
    fn take(&mut self, rows: &[(i64, StoredOutcome, i64)], wanted: &mut Places) -> bool {
        let mut is_used = false;
        for (row, mark, milliseconds) in rows {
            let Some(&place) = wanted.get(row) else { continue };
            let result = [self.visits.len() as i64, *mark as i64, *milliseconds];
            self.results[place].extend(result);
            if self.results[place].len() == self.depth * result.len() {
                wanted.remove(row);
            }
            is_used = true;
        }
        is_used
    }
}

/// As `Visit::platform` has it.
type Platform<'a> = (Option<&'a str>, [Option<&'a String>; PLATFORM_FACTS.len()]);
/// Tests' places in the verdict, by their rows in the history.
type Places = HashMap<i64, usize>;

fn by_platform<'a>(
    tests: &[TriagedTest<'a>],
    history: &History,
) -> Result<IndexMap<Platform<'a>, Places>> {
    let rows: HashMap<_, _> = history.tests()?.into_iter().map(|(row, id)| (id, row)).collect();
    let (mut platforms, mut places) = (IndexMap::<_, Places>::new(), 0..);
    for alike in tests.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
        let suite = alike[0].suite;
        let platform = (suite.name.as_deref(), PLATFORM_FACTS.map(|fact| suite.facts.get(fact)));
        let row = |(test, place): (&TriagedTest, usize)| Some((*rows.get(test.id)?, place));
        platforms
            .entry(platform)
            .or_default()
            .extend(alike.iter().zip(&mut places).filter_map(row));
    }
    Ok(platforms)
}
