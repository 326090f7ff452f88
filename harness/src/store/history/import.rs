//! Adds runs to the history.

use chrono::Utc;
use foldhash::HashMap;
use rusqlite::{OptionalExtension, Transaction, TransactionBehavior, params};
use sha2::{Digest, Sha256};

use super::{History, coverage};
use crate::store::lock::{Access, Lock};
use harness_triage::error::{At, Result};
use harness_triage::history::{Cause, StoredOutcome, SuiteRecord};
use harness_triage::model::{Failure, Outcome, Run, SuiteRun, TestId, Tries};

/// Notes on a suite's run, which are stored among its facts.
pub(super) const EDITS: &str = "harness.edits";
pub(super) const STAGE: &str = "harness.stage";
pub(super) const OVERRIDES: &str = "harness.overrides";
pub(super) const SERIAL: &str = "harness.serial";
pub(super) const NO_REFERENCE: &str = "harness.no_reference";

#[derive(Clone, Copy, PartialEq)]
pub enum Imported {
    Added,
    /// The run was there already, and gained facts, a suite's name or results.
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
        hash.update([StoredOutcome::of(&result.outcome) as u8]);
        hash.update(result.seconds.to_le_bytes());
    }
    format!("{:x}", hash.finalize())
}

/// A transaction that adds runs. Nothing is kept unless it is committed.
pub struct Import<'a> {
    transaction: Transaction<'a>,
    /// Declared after the transaction, so that a rollback happens under the lock.
    lock: Option<Lock>,
    path: &'a std::path::Path,
    tests: HashMap<TestId, i64>,
    /// How many results had an outdated signature, and now have a current one.
    pub refreshed: usize,
}

impl History {
    pub fn import(&self) -> Result<Import<'_>> {
        let lock = super::lock(&self.path, Access::Exclusive)?;
        let (behavior, path) = (TransactionBehavior::Immediate, &*self.path);
        let transaction = Transaction::new_unchecked(&self.connection, behavior).at(path)?;
        for (name, statement) in super::OPTIONAL_TABLES {
            transaction
                .execute_batch(&format!("DROP TABLE IF EXISTS temp.{name}; {statement}"))
                .at(path)?;
        }
        Ok(Import { transaction, lock, path, tests: HashMap::default(), refreshed: 0 })
    }
}

impl Import<'_> {
    pub fn add(&mut self, run: &Run) -> Result<Imported> {
        self.add_or_amend(run).at(self.path)
    }

    /// Sets whether later runs must test about as much as the run with this fingerprint.
    pub fn set_reference(&self, fingerprint: &str, is_reference: bool) -> Result<()> {
        let note = serde_json::json!({NO_REFERENCE: (!is_reference).then_some("true")});
        let statement = "UPDATE visits SET facts = json_patch(facts, ?)
                         WHERE run = (SELECT id FROM runs WHERE fingerprint = ?)";
        self.transaction.execute(statement, [&note.to_string(), fingerprint]).at(self.path)?;
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        if self.refreshed > 0 {
            // An outdated signature may hold a secret.
            let statements = "PRAGMA secure_delete = ON; DELETE FROM signatures
                WHERE id NOT IN (SELECT signature FROM results WHERE signature NOT NULL)";
            self.transaction.execute_batch(statements).at(self.path)?;
        }
        self.lock.iter().try_for_each(Lock::check).at(self.path)?;
        self.transaction.commit().at(self.path)
    }

    fn add_or_amend(&mut self, run: &Run) -> rusqlite::Result<Imported> {
        let fingerprint = fingerprint(run);
        let results = run.suites.iter().flat_map(SuiteRun::outcomes);
        let finished = results.filter(|outcome| **outcome != Outcome::NotRun).count() as i64;
        let is_whole = run.problems.is_empty();
        let find = "SELECT id, finished_tests, is_whole FROM runs WHERE fingerprint = ?";
        let stored: Option<(i64, i64, bool)> =
            self.transaction.query_row(find, [&fingerprint], |row| row.try_into()).optional()?;
        if let Some((row, stored_finished, was_whole)) = stored {
            if (stored_finished, was_whole) >= (finished, is_whole) {
                self.refresh(row, run)?;
                return self.label(row, run);
            }
            for statement in [
                "DELETE FROM results WHERE visit IN (SELECT id FROM visits WHERE run = ?)",
                "DELETE FROM tries WHERE visit IN (SELECT id FROM visits WHERE run = ?)",
                "DELETE FROM gpu_memory WHERE visit IN (SELECT id FROM visits WHERE run = ?)",
                "DELETE FROM visits WHERE run = ?",
                "DELETE FROM runs WHERE id = ?",
            ] {
                self.transaction.execute(statement, [row])?;
            }
        }
        let time = run.time.or(run.modified).unwrap_or_else(Utc::now).timestamp_micros();
        let values = params![fingerprint, time, run.source, is_whole, finished];
        self.transaction.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", values)?;
        let row = self.transaction.last_insert_rowid();
        for suite in &run.suites {
            self.add_suite(row, run, suite)?;
        }
        Ok(if stored.is_some() { Imported::Amended } else { Imported::Added })
    }

    /// Adds the suite names and facts of `run` to the stored run, and removes none.
    fn label(&self, row: i64, run: &Run) -> rusqlite::Result<Imported> {
        let mut changed = 0;
        for (position, suite) in (0i64..).zip(&run.suites) {
            changed += self.transaction.execute(
                "UPDATE visits SET suite = coalesce(?3, suite), facts = json_patch(facts, ?4)
                 WHERE id = (SELECT id FROM visits WHERE run = ?1 ORDER BY id LIMIT 1 OFFSET ?2)
                   AND (suite IS NOT coalesce(?3, suite) OR json(facts) != json_patch(facts, ?4))",
                params![row, position, suite.name, facts(suite, [(EDITS, run.edits.clone())])],
            )?;
        }
        Ok(if changed > 0 { Imported::Amended } else { Imported::Unchanged })
    }

    /// Replaces the outdated signatures of the run at `row`.
    fn refresh(&mut self, row: i64, run: &Run) -> rusqlite::Result<()> {
        const STORED: &str = "SELECT visit, test, kind, text FROM results JOIN signatures ON signatures.id = signature
            WHERE visit = (SELECT id FROM visits WHERE run = ? ORDER BY id LIMIT 1 OFFSET ?)
              AND test = (SELECT id FROM tests WHERE name = ? AND classname = ?)";
        let mut find = self.transaction.prepare_cached(STORED)?;
        let replace = "UPDATE results SET signature = ? WHERE visit = ? AND test = ?";
        let mut replace = self.transaction.prepare_cached(replace)?;
        for (position, suite) in (0i64..).zip(&run.suites) {
            for (id, result) in &suite.results {
                let Some(failure) = result.outcome.failure() else { continue };
                let key = params![row, position, &*id.name, &*id.classname];
                let stored: Option<(i64, i64, String, String)> =
                    find.query_row(key, |row| row.try_into()).optional()?;
                if let Some((visit, test, kind, text)) = stored
                    && Cause::from_stored(&kind, &text).is_some_and(|cause| cause.is_outdated)
                {
                    let signature = self.signature_row(id, failure)?;
                    self.refreshed += replace.execute([signature, visit, test])?;
                }
            }
        }
        Ok(())
    }

    fn find_or_add(&self, [find, add]: [&str; 2], values: [&str; 2]) -> rusqlite::Result<i64> {
        let prepare = |statement| self.transaction.prepare_cached(statement);
        let found = prepare(find)?.query_row(values, |row| row.get(0)).optional()?;
        found.map_or_else(|| prepare(add)?.insert(values), Ok)
    }

    fn signature_row(&self, id: &TestId, failure: &Failure) -> rusqlite::Result<i64> {
        let cause = Cause::of(id, failure);
        self.find_or_add(SIGNATURES, [cause.signature.kind.name(), &cause.to_stored()])
    }

    fn add_suite(&mut self, row: i64, run: &Run, suite: &SuiteRun) -> rusqlite::Result<()> {
        let prepare = |statement| self.transaction.prepare_cached(statement);
        let lists_all = suite.shows_every_test() && suite.unselected.is_empty();
        let SuiteRecord { overrides, is_serial, .. } = SuiteRecord::unstored(suite);
        let notes = [
            (EDITS, run.edits.clone()),
            (STAGE, run.stage.as_ref().map(|stage| stage.name.clone())),
            (OVERRIDES, Some(overrides).filter(|all| !all.is_empty())),
            (SERIAL, is_serial.then(|| "true".to_owned())),
            (NO_REFERENCE, (!coverage::is_reference(suite)).then(|| "true".to_owned())),
        ];
        let visit = prepare("INSERT INTO visits VALUES (NULL, ?, ?, ?, ?)")?.insert(params![
            row,
            suite.name,
            facts(suite, notes),
            lists_all
        ])?;
        let mut add_result = prepare("INSERT INTO results VALUES (?, ?, ?, ?, ?)")?;
        for (id, result) in &suite.results {
            let test = match self.tests.get(id) {
                Some(row) => *row,
                None => {
                    let row = self.find_or_add(TESTS, [&id.name, &id.classname])?;
                    *self.tests.entry(id.clone()).or_insert(row)
                }
            };
            let signature = result.outcome.failure().map(|failure| self.signature_row(id, failure));
            let (outcome, signature) = (StoredOutcome::of(&result.outcome), signature.transpose()?);
            let milliseconds = (result.seconds * 1e3).round() as i64;
            add_result.execute(params![visit, test, outcome as u8, signature, milliseconds])?;
            if let Some(bytes) = suite.details.get(id).and_then(|detail| detail.gpu_memory) {
                let values = [visit, test, bytes.try_into().unwrap_or(i64::MAX)];
                prepare("INSERT OR REPLACE INTO gpu_memory VALUES (?, ?, ?)")?.execute(values)?;
            }
            if let Some(Tries { failures, passes }) = suite.tries_of(id) {
                let values = params![visit, test, failures, passes];
                prepare("INSERT OR REPLACE INTO tries VALUES (?, ?, ?, ?)")?.execute(values)?;
            }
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

fn facts<const N: usize>(suite: &SuiteRun, notes: [(&str, Option<String>); N]) -> String {
    let mut facts = suite.facts.clone();
    facts.extend(notes.into_iter().filter_map(|(name, note)| Some((name.to_owned(), note?))));
    serde_json::json!(facts).to_string()
}
