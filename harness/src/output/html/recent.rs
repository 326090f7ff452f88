//! Each test's results in earlier runs of the same suite and platform.

use chrono::{DateTime, Utc};
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use serde::Serialize;

use crate::store::history::{History, fingerprint};
use harness_triage::error::Result;
use harness_triage::evaluate::TriagedTest;
use harness_triage::history::StoredOutcome;
use harness_triage::model::{Facts, PLATFORM_FACTS, Run};

/// The runs kept for each test. It is lowered if the total would exceed `MAX_RESULTS`.
const MAX_RUNS: usize = 20;
const MAX_RESULTS: usize = 500_000;
/// More than `MAX_RUNS`, since runs of a few selected tests lie between runs of the whole suite.
const RECORDS_SEARCHED: usize = 200;
const SPARE_ROWS: usize = 1_000_000;

#[derive(Serialize)]
pub struct RecentResults {
    /// The most runs that any test has in `results`.
    depth: usize,
    marks: [StoredOutcome; StoredOutcome::ALL.len()],
    records: Vec<EarlierRun>,
    /// For each test, flat triples, newest first: index in `records`, index in `marks`,
    /// milliseconds.
    results: Vec<Vec<i64>>,
}

#[derive(Serialize)]
struct EarlierRun {
    time: DateTime<Utc>,
    facts: Facts,
}

impl RecentResults {
    /// None if no test has an earlier result.
    pub fn of(tests: &[TriagedTest], runs: &[Run], history: &History) -> Result<Option<Self>> {
        let own: HashSet<_> = runs.iter().map(fingerprint).collect();
        let end = runs.iter().filter_map(|run| run.time.or(run.modified)).max();
        let mut records = history.suite_records()?;
        records.retain(|record| {
            !own.contains(&record.fingerprint) && end.is_none_or(|end| record.order.time <= end)
        });
        if records.is_empty() {
            return Ok(None);
        }
        let platforms = by_platform(tests, history)?;
        let depth = (MAX_RESULTS / tests.len().max(1)).clamp(1, MAX_RUNS);
        let results = vec![Vec::new(); tests.len()];
        let mut recent = Self { depth, marks: StoredOutcome::ALL, records: Vec::new(), results };
        let spare_rows = SPARE_ROWS / platforms.len().max(1);
        for (platform, mut wanted) in platforms {
            let mut rows_left = depth * wanted.len() + spare_rows;
            let matching = records.iter().rev().filter(|record| record.platform() == platform);
            for record in matching.take(RECORDS_SEARCHED) {
                if wanted.is_empty() || rows_left == 0 {
                    break;
                }
                let rows = history.results_in(record)?;
                rows_left = rows_left.saturating_sub(rows.len());
                if recent.add_rows(&rows, &mut wanted) {
                    let (time, facts) = (record.order.time, record.facts.clone());
                    recent.records.push(EarlierRun { time, facts });
                }
            }
        }
        Ok((!recent.records.is_empty()).then_some(recent))
    }

    /// Adds the next suite record's results. Returns whether any belongs to a wanted test.
    fn add_rows(&mut self, rows: &[(i64, StoredOutcome, i64)], wanted: &mut TestIndices) -> bool {
        let mut is_used = false;
        for (row, outcome, milliseconds) in rows {
            let Some(&index) = wanted.get(row) else { continue };
            let result = [self.records.len() as i64, *outcome as i64, *milliseconds];
            self.results[index].extend(result);
            if self.results[index].len() == self.depth * result.len() {
                wanted.remove(row);
            }
            is_used = true;
        }
        is_used
    }
}

/// The return type of `SuiteRecord::platform`.
type Platform<'a> = (Option<&'a str>, [Option<&'a String>; PLATFORM_FACTS.len()]);
/// Maps a test's row id in the history to its index in the report.
type TestIndices = HashMap<i64, usize>;

fn by_platform<'a>(
    tests: &[TriagedTest<'a>],
    history: &History,
) -> Result<IndexMap<Platform<'a>, TestIndices>> {
    let rows: HashMap<_, _> = history.tests()?.into_iter().map(|(row, id)| (id, row)).collect();
    let (mut platforms, mut indices) = (IndexMap::<_, TestIndices>::new(), 0..);
    for matching in tests.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
        let suite = matching[0].suite;
        let platform = (suite.name.as_deref(), PLATFORM_FACTS.map(|fact| suite.facts.get(fact)));
        let row = |(test, index): (&TriagedTest, usize)| Some((*rows.get(test.id)?, index));
        let found = matching.iter().zip(&mut indices).filter_map(row);
        platforms.entry(platform).or_default().extend(found);
    }
    Ok(platforms)
}
