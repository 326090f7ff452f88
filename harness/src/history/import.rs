//! Adds runs to the history.

use chrono::Utc;
use foldhash::HashMap;
use rusqlite::{OptionalExtension, Transaction, TransactionBehavior, params};
use sha2::{Digest, Sha256};

use super::History;
use crate::error::{At, Result};
use crate::model::{Outcome, Run, SuiteRun, TestId};
use crate::past::Mark;
use crate::signature::Signature;

#[derive(Clone, Copy, PartialEq)]
pub enum Imported {
    Added,
    /// It was there, and now has further facts, a suite's name or more results.
    Amended,
    Unchanged,
}

/// The same for every copy of a run, however it is named, packed or labelled.
pub fn fingerprint(run: &Run) -> String {
    if let Some(id) = &run.id {
        return id.clone();
    }
    let mut hash = Sha256::new();
    hash.update(run.time.map_or(0, |time| time.timestamp_micros()).to_le_bytes());
    for (id, result) in run.suites.iter().flat_map(|suite| &suite.results) {
        let (message, text) =
            result.outcome.failure().map_or(("", ""), |failure| (&failure.message, &failure.text));
        for part in [&*id.classname, &id.name, message, text] {
            hash.update(part);
            hash.update([0]);
        }
        hash.update([Mark::of(&result.outcome) as u8]);
        hash.update(result.seconds.to_le_bytes());
    }
    format!("{:x}", hash.finalize())
}

/// Nothing is kept unless it is committed.
pub struct Import<'a> {
    transaction: Transaction<'a>,
    path: &'a std::path::Path,
    tests: HashMap<TestId, i64>,
}

impl History {
    pub fn import(&mut self) -> Result<Import<'_>> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate);
        Ok(Import {
            transaction: transaction.at(&self.path)?,
            path: &self.path,
            tests: HashMap::default(),
        })
    }
}

impl Import<'_> {
    pub fn add(&mut self, run: &Run) -> Result<Imported> {
        self.add_or_amend(run).at(self.path)
    }

    pub fn commit(self) -> Result<()> {
        self.transaction.commit().at(self.path)
    }

    fn add_or_amend(&mut self, run: &Run) -> rusqlite::Result<Imported> {
        let fingerprint = fingerprint(run);
        let results = run.suites.iter().flat_map(SuiteRun::outcomes);
        let finished = results.filter(|outcome| **outcome != Outcome::NotRun).count() as i64;
        let is_whole = run.problems.is_empty();
        let stored: Option<(i64, i64, bool)> = self
            .transaction
            .prepare_cached("SELECT id, finished_tests, is_whole FROM runs WHERE fingerprint = ?")?
            .query_row([&fingerprint], |row| row.try_into())
            .optional()?;
        if let Some((row, stored_finished, was_whole)) = stored {
            if (stored_finished, was_whole) >= (finished, is_whole) {
                return self.label(row, run);
            }
            for statement in [
                "DELETE FROM results WHERE visit IN (SELECT id FROM visits WHERE run = ?)",
                "DELETE FROM visits WHERE run = ?",
                "DELETE FROM runs WHERE id = ?",
            ] {
                self.transaction.execute(statement, [row])?;
            }
        }
        let time = run.time.or(run.modified).unwrap_or_else(Utc::now).timestamp_micros();
        let row = self
            .transaction
            .prepare_cached("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)")?
            .insert(params![fingerprint, time, run.source, is_whole, finished])?;
        for suite in &run.suites {
            self.add_suite(row, suite)?;
        }
        Ok(if stored.is_some() { Imported::Amended } else { Imported::Added })
    }

    /// Adds the name and the facts that are given now, and drops none.
    fn label(&self, row: i64, run: &Run) -> rusqlite::Result<Imported> {
        let mut changed = 0;
        for (position, suite) in (0i64..).zip(&run.suites) {
            changed += self.transaction.execute(
                "UPDATE visits SET suite = coalesce(?3, suite), facts = json_patch(facts, ?4)
                 WHERE id = (SELECT id FROM visits WHERE run = ?1 ORDER BY id LIMIT 1 OFFSET ?2)
                   AND (suite IS NOT coalesce(?3, suite) OR json(facts) != json_patch(facts, ?4))",
                params![row, position, suite.name, facts(suite)],
            )?;
        }
        Ok(if changed > 0 { Imported::Amended } else { Imported::Unchanged })
    }

    fn add_suite(&mut self, run: i64, suite: &SuiteRun) -> rusqlite::Result<()> {
        let prepare = |statement| self.transaction.prepare_cached(statement);
        let lists_all = suite.shows_every_test() && suite.unselected.is_empty();
        let visit = prepare("INSERT INTO visits VALUES (NULL, ?, ?, ?, ?)")?.insert(params![
            run,
            suite.name,
            facts(suite),
            lists_all
        ])?;
        let find_or_add = |[find, add]: [&'static str; 2], values: [&str; 2]| {
            let found = prepare(find)?.query_row(values, |row| row.get(0)).optional()?;
            found.map_or_else(|| prepare(add)?.insert(values), Ok)
        };
        let mut add_result = prepare("INSERT INTO results VALUES (?, ?, ?, ?, ?)")?;
        for (id, result) in &suite.results {
            let test = match self.tests.get(id) {
                Some(row) => *row,
                None => {
                    let row = find_or_add(TESTS, [&id.name, &id.classname])?;
                    *self.tests.entry(id.clone()).or_insert(row)
                }
            };
            let signature = result.outcome.failure().map(|failure| {
                let Signature { kind, text } = Signature::of(id, failure);
                find_or_add(SIGNATURES, [kind.name(), &text])
            });
            let (mark, milliseconds) =
                (Mark::of(&result.outcome) as u8, (result.seconds * 1e3).round() as i64);
            add_result.execute(params![visit, test, mark, signature.transpose()?, milliseconds])?;
        }
        Ok(())
    }
}

const TESTS: [&str; 2] = [
    "SELECT id FROM tests WHERE name = ? AND classname = ?",
    "INSERT INTO tests VALUES (NULL, ?, ?)",
];
const SIGNATURES: [&str; 2] = [
    "SELECT id FROM signatures WHERE kind = ? AND text = ?",
    "INSERT INTO signatures VALUES (NULL, ?, ?)",
];

fn facts(suite: &SuiteRun) -> String {
    serde_json::json!(suite.facts).to_string()
}
