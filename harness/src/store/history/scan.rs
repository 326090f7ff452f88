//! Reads all results of many runs, on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::History;
use crate::sync::map_on_threads;
use harness_triage::error::{At, Result};
use harness_triage::history::{StoredOutcome, SuiteRecord};

/// A test's row id, its outcome and its milliseconds.
pub type ResultRow = (i64, StoredOutcome, i64);

impl History {
    /// Gives `fold` the index and the results of each of `suites`, in any order. Each thread has
    /// its own state from `new`, and all states are returned.
    pub fn scan<State: Send>(
        &self,
        suites: &[&SuiteRecord],
        new: impl Fn() -> State + Sync,
        fold: impl Fn(&mut State, usize, &[ResultRow]) + Sync,
    ) -> Result<Vec<State>> {
        let threads = rayon::current_num_threads();
        // Opening takes the exclusive lock, so it comes before any reading.
        let readers = (0..threads).map(|_| Self::open(&self.path)).collect::<Result<_>>()?;
        let next = AtomicUsize::new(0);
        let work = |reader: Self| {
            let (mut state, _lock) = (new(), reader.lock_to_read()?);
            let _reading = reader.connection.unchecked_transaction().at(&reader.path)?;
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(suite) = suites.get(index) else { return Ok(state) };
                fold(&mut state, index, &reader.results_in(suite)?);
            }
        };
        map_on_threads(readers, threads, work).into_iter().collect()
    }
}
