//! Reads all results of many runs, on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use rusqlite::functions::{Aggregate, Context, FunctionFlags};

use super::History;
use super::query::damaged;
use crate::sync::map_on_threads;
use harness_triage::error::{At, Result};
use harness_triage::history::{StoredOutcome, SuiteRecord};

/// A test's row id, its outcome and its milliseconds.
pub type ResultRow = (i64, StoredOutcome, i64);

/// An SQL aggregate that sends its rows on. It takes half the time of stepping through them.
struct Collect(Sender<Vec<ResultRow>>);

impl Aggregate<Vec<ResultRow>, bool> for Collect {
    fn init(&self, _: &mut Context) -> rusqlite::Result<Vec<ResultRow>> {
        Ok(Vec::new())
    }

    fn step(&self, row: &mut Context, rows: &mut Vec<ResultRow>) -> rusqlite::Result<()> {
        let column = |index| row.get_raw(index).as_i64();
        let outcome =
            StoredOutcome::ALL.get(column(1)? as usize).ok_or_else(|| damaged("outcome"))?;
        rows.push((column(0)?, *outcome, column(2)?));
        Ok(())
    }

    fn finalize(&self, _: &mut Context, rows: Option<Vec<ResultRow>>) -> rusqlite::Result<bool> {
        Ok(self.0.send(rows.unwrap_or_default()).is_ok())
    }
}

impl History {
    /// Gives `fold` the index of each of `suites`, in any order, and its results by row id. Each
    /// thread has its own state from `new`, and all states are returned.
    pub fn scan<State: Send>(
        &self,
        suites: &[&SuiteRecord],
        new: impl Fn() -> State + Sync,
        fold: impl Fn(&mut State, usize, &[ResultRow]) + Sync,
    ) -> Result<Vec<State>> {
        const RESULTS: &str =
            "SELECT collect(test, mark, milliseconds) FROM results WHERE visit = ?";
        let threads = rayon::current_num_threads();
        // Opening takes the exclusive lock, so it comes before any reading.
        let readers = (0..threads).map(|_| Self::open(&self.path)).collect::<Result<_>>()?;
        let next = AtomicUsize::new(0);
        let read = |reader: &Self| -> rusqlite::Result<State> {
            let (mut state, (sender, collected)) = (new(), channel());
            let reading = reader.connection.unchecked_transaction()?;
            reading.create_aggregate_function(
                "collect",
                3,
                FunctionFlags::default(),
                Collect(sender),
            )?;
            let mut statement = reading.prepare(RESULTS)?;
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(suite) = suites.get(index) else { return Ok(state) };
                statement.query_row([suite.id], |_| Ok(()))?;
                for mut results in collected.try_iter() {
                    results.sort_unstable_by_key(|(test, ..)| *test);
                    fold(&mut state, index, &results);
                }
            }
        };
        let work = |reader: Self| {
            let _lock = reader.lock_to_read()?;
            read(&reader).at(&reader.path)
        };
        map_on_threads(readers, threads, work).into_iter().collect()
    }
}
