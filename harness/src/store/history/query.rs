//! Reads the history.

use std::rc::Rc;

use chrono::DateTime;
use foldhash::{HashMap, HashSet};
use rusqlite::{OptionalExtension, Row};

use super::import::{EDITS, NO_REFERENCE, OVERRIDES, SERIAL, STAGE};
use super::{History, ResultRow};
use harness_triage::error::{At, Result};
use harness_triage::history::suite_tests::StoredOutcomes;
use harness_triage::history::{
    Cause, RunOrder, StoredOutcome, SuiteRecord, TestRecord, TestRecords,
};
use harness_triage::known::key;
use harness_triage::model::{Facts, Run, TestId, Tries};

/// A look-up costs about as much as reading this many rows in order.
const ROWS_PER_LOOK_UP: usize = 6;

/// A test with its row id.
pub type TestRow = (i64, TestId);

/// How long a test that ran took.
pub struct TestDuration {
    pub id: TestId,
    pub outcome: StoredOutcome,
    pub is_timeout: bool,
    pub seconds: f64,
}

pub(super) fn damaged(what: &str) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(format!("the history has a damaged {what}").into())
}

fn test_row(row: &Row) -> rusqlite::Result<TestRow> {
    Ok((row.get(0)?, TestId::new(row.get_ref(1)?.as_str()?, row.get_ref(2)?.as_str()?)))
}

fn outcome(row: &Row, column: usize) -> rusqlite::Result<StoredOutcome> {
    let outcome = StoredOutcome::ALL.get(usize::from(row.get::<_, u8>(column)?));
    outcome.copied().ok_or_else(|| damaged("outcome"))
}

impl History {
    pub(super) fn rows<T, All: FromIterator<T>>(
        &self,
        statement: &str,
        values: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<All> {
        let _lock = self.lock_to_read()?;
        let mut statement = self.connection.prepare_cached(statement).at(&self.path)?;
        statement.query_map(values, read).and_then(Iterator::collect).at(&self.path)
    }

    /// Oldest first.
    pub fn suite_records(&self) -> Result<Vec<Rc<SuiteRecord>>> {
        let statement =
            "SELECT visits.id, time, run, fingerprint, source, suite, facts, is_whole, lists_all
                         FROM visits JOIN runs ON runs.id = run ORDER BY time, run, visits.id";
        self.rows(statement, [], |row| {
            let time =
                DateTime::from_timestamp_micros(row.get(1)?).ok_or_else(|| damaged("time"))?;
            let mut facts: Facts =
                serde_json::from_str(row.get_ref(6)?.as_str()?).map_err(|_| damaged("fact"))?;
            Ok(Rc::new(SuiteRecord {
                id: row.get(0)?,
                order: RunOrder { time, serial: row.get(2)? },
                fingerprint: row.get(3)?,
                source: row.get(4)?,
                name: row.get(5)?,
                edits: facts.remove(EDITS),
                stage: facts.remove(STAGE),
                is_reference: facts.remove(NO_REFERENCE).is_none(),
                overrides: facts.remove(OVERRIDES).unwrap_or_default(),
                is_serial: facts.remove(SERIAL).is_some(),
                facts,
                is_whole: row.get(7)?,
                lists_all: row.get(8)?,
            }))
        })
    }

    /// Fills in the suite names and facts with which `runs` were imported, where they lack them.
    pub fn label(&self, runs: &mut [Run]) -> Result<()> {
        let suites = self.suite_records()?;
        for run in runs {
            let fingerprint = super::fingerprint(run);
            let stored = suites.iter().filter(|suite| suite.fingerprint == fingerprint);
            for (suite, stored) in run.suites.iter_mut().zip(stored) {
                suite.name = suite.name.take().or_else(|| stored.name.clone());
                let own_facts = std::mem::replace(&mut suite.facts, stored.facts.clone());
                suite.facts.extend(own_facts);
            }
        }
        Ok(())
    }

    pub fn tests(&self) -> Result<Vec<TestRow>> {
        self.rows("SELECT id, classname, name FROM tests", [], test_row)
    }

    /// Calls `visit` with the classname and name of each test, and keeps none in memory.
    pub fn for_each_test(&self, mut visit: impl FnMut(&str, &str)) -> Result<()> {
        self.rows("SELECT classname, name FROM tests", [], |row| {
            visit(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?);
            Ok(())
        })
    }

    pub fn tests_spelled(&self, key: &str) -> Result<Vec<TestRow>> {
        // The range has the names that add parameters to this one.
        let statement =
            "SELECT id, classname, name FROM tests WHERE name BETWEEN ?1 AND ?1 || '\\'";
        let (mut found, module) = (Vec::new(), key::from_file(key));
        let names = key::splits(key).map(|(_, name)| name).chain(module.as_deref());
        for name in std::iter::once(key).chain(names) {
            let named: Vec<_> = self.rows(statement, [name], test_row)?;
            found.extend(named.into_iter().filter(|(_, id)| key::selects(key, id)));
        }
        found.sort();
        found.dedup();
        Ok(found)
    }

    pub fn rows_in(&self, suite: &SuiteRecord) -> Result<HashSet<i64>> {
        self.rows("SELECT test FROM results WHERE visit = ?", [suite.id], |row| row.get(0))
    }

    pub fn tests_at(&self, rows: impl Iterator<Item = i64>) -> Result<Vec<TestRow>> {
        let statement =
            "SELECT id, classname, name FROM tests WHERE id IN (SELECT value FROM json_each(?))";
        self.rows(statement, [serde_json::Value::from_iter(rows).to_string()], test_row)
    }

    pub fn tests_in(&self, suite: &SuiteRecord) -> Result<Vec<TestId>> {
        let tests = self.tests_at(self.rows_in(suite)?.into_iter())?;
        Ok(tests.into_iter().map(|(_, id)| id).collect())
    }

    pub fn outcomes_in(&self, suite: &SuiteRecord) -> Result<StoredOutcomes> {
        let statement = "SELECT test, classname, name, mark
             FROM results JOIN tests ON tests.id = test WHERE visit = ?";
        self.rows(statement, [suite.id], |row| Ok((test_row(row)?.1, outcome(row, 3)?)))
    }

    pub fn times_in(&self, suite: &SuiteRecord) -> Result<Vec<TestDuration>> {
        let statement = "SELECT test, classname, name, mark, kind IS 'timeout', milliseconds
             FROM results JOIN tests ON tests.id = test LEFT JOIN signatures ON signatures.id = signature
             WHERE visit = ? AND mark >= ?";
        self.rows(statement, [suite.id, StoredOutcome::Passed as i64], |row| {
            Ok(TestDuration {
                id: test_row(row)?.1,
                outcome: outcome(row, 3)?,
                is_timeout: row.get(4)?,
                seconds: row.get::<_, i64>(5)? as f64 / 1e3,
            })
        })
    }

    pub fn gpu_memory_in(&self, suite: &SuiteRecord) -> Result<Vec<(TestId, u64)>> {
        let statement = "SELECT test, classname, name, bytes FROM gpu_memory JOIN tests ON tests.id = test WHERE visit = ?";
        self.rows(statement, [suite.id], |row| {
            Ok((test_row(row)?.1, row.get::<_, i64>(3)?.unsigned_abs()))
        })
    }

    pub fn results_in(&self, suite: &SuiteRecord) -> Result<Vec<ResultRow>> {
        let statement = "SELECT test, mark, milliseconds FROM results WHERE visit = ?";
        self.rows(statement, [suite.id], |row| Ok((row.get(0)?, outcome(row, 1)?, row.get(2)?)))
    }

    /// The row ids of a suite's run and of a test, wherever only some of the test's tries failed.
    pub fn mixed_repeats(&self) -> Result<Vec<(i64, u32)>> {
        let statement = "SELECT visit, test FROM tries WHERE failures > 0 AND passes > 0";
        self.rows(statement, [], |row| row.try_into())
    }

    /// The records of the `wanted` tests.
    pub fn past(
        &self,
        suites: &[Rc<SuiteRecord>],
        wanted: impl Fn(&TestId) -> bool,
    ) -> Result<TestRecords> {
        let mut tests = self.tests()?;
        let all = tests.len();
        tests.retain(|(_, id)| wanted(id));
        let scan = tests.len() * ROWS_PER_LOOK_UP > all;
        let _lock = self.lock_to_read()?;
        let records = self.read_records(suites, &tests, scan).at(&self.path)?;
        Ok(tests.into_iter().map(|(_, id)| id).zip(records).collect())
    }

    /// For each of a few `tests`, its records among `suites`.
    pub fn records(
        &self,
        suites: &[Rc<SuiteRecord>],
        tests: &[TestRow],
    ) -> Result<Vec<Vec<TestRecord>>> {
        let _lock = self.lock_to_read()?;
        self.read_records(suites, tests, false).at(&self.path)
    }

    /// With `scan`, reads all of a suite's results, and does not look up each test.
    fn read_records(
        &self,
        suites: &[Rc<SuiteRecord>],
        tests: &[TestRow],
        scan: bool,
    ) -> rusqlite::Result<Vec<Vec<TestRecord>>> {
        const RESULTS: &str = "SELECT test, mark, signature, milliseconds, failures, passes
            FROM results LEFT JOIN tries USING (visit, test) WHERE visit = ?";
        // One transaction, since each statement would otherwise lock the file anew.
        let reading = self.connection.unchecked_transaction()?;
        let (mut all, mut one) =
            (reading.prepare(RESULTS)?, reading.prepare(&format!("{RESULTS} AND test = ?"))?);
        let indexes: HashMap<_, _> = tests.iter().map(|(row, _)| *row).zip(0..).collect();
        let mut causes = HashMap::default();
        let mut found = vec![Vec::new(); tests.len()];
        for suite in suites {
            let mut take = |row: &Row| {
                let Some(&index): Option<&usize> = indexes.get(&row.get(0)?) else { return Ok(()) };
                let cause = row.get::<_, Option<i64>>(2)?.map(|row| self.cause(row, &mut causes));
                found[index].push(TestRecord {
                    suite: suite.clone(),
                    outcome: outcome(row, 1)?,
                    cause: cause.transpose()?,
                    seconds: row.get::<_, i64>(3)? as f64 / 1e3,
                    tries: Option::zip(row.get(4)?, row.get(5)?)
                        .map(|(failures, passes)| Tries { failures, passes }),
                });
                Ok(())
            };
            if scan {
                all.query_map([suite.id], &mut take)?.try_for_each(|taken| taken)?;
            } else {
                for (test, _) in tests {
                    one.query_row([suite.id, *test], &mut take).optional()?;
                }
            }
        }
        Ok(found)
    }

    fn cause(&self, row: i64, cache: &mut HashMap<i64, Rc<Cause>>) -> rusqlite::Result<Rc<Cause>> {
        if let Some(cause) = cache.get(&row) {
            return Ok(cause.clone());
        }
        let mut statement =
            self.connection.prepare_cached("SELECT kind, text FROM signatures WHERE id = ?")?;
        let (kind, text): (String, String) = statement.query_row([row], |row| row.try_into())?;
        // An earlier harness masked no secrets.
        let text = harness_triage::secrets::mask(&text);
        let cause = Cause::from_stored(&kind, &text).ok_or_else(|| damaged("signature"))?;
        Ok(cache.entry(row).or_insert(Rc::new(cause)).clone())
    }
}
