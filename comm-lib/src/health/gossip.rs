//! What a rank of a communicator with several nodes knows of the others, and the news in which it
//! passes that on.
//!
//! Every value only grows, so news may arrive twice and in any order. A rank passes on only what is
//! new to it, and nothing is sent while nothing happens. Progress is published only after a rank
//! that has waited for long has asked for it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytemuck::{Pod, Zeroable};

use super::status::{Domain, FirstFailing, RankState, RankStatus, Record};
use crate::Error;
use crate::bootstrap::RankTable;

/// The start of a piece of news. `records` [`Record`]s follow, and then any error.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub(super) struct Summary {
    first_failing: [u64; Domain::ALL.len()],
    asked: [u64; Domain::ALL.len()],
    has_failure: u32,
    records: u32,
}

/// Only the holder of the [`Links`](super::links::Links)' lock changes what is published.
pub(super) struct Gossip {
    pub table: Arc<RankTable>,
    /// By rank, as published.
    pub statuses: Vec<RankStatus>,
    pub failure: OnceLock<Error>,
    pub first_failing: FirstFailing,
    /// Ranks publish their `entered` until it has reached this.
    pub asked: [AtomicU64; Domain::ALL.len()],
    /// This rank's `entered`, which is ahead of the published one.
    pub entered: [AtomicU64; Domain::ALL.len()],
    /// Whether a failed init may be tried again under the same hash.
    pub may_be_retried: AtomicBool,
}

impl Gossip {
    pub fn new(table: Arc<RankTable>, may_be_retried: bool) -> Self {
        Self {
            statuses: bytemuck::zeroed_vec(table.size()),
            table,
            failure: OnceLock::new(),
            first_failing: FirstFailing::zeroed(),
            asked: Default::default(),
            entered: Domain::ALL.map(|_| AtomicU64::new(1)),
            may_be_retried: may_be_retried.into(),
        }
    }

    pub fn is_failed_attempt(&self) -> bool {
        self.may_be_retried.load(Ordering::Relaxed) && self.failure.get().is_some()
    }

    pub fn has_ended(&self, rank: usize) -> bool {
        self.statuses[rank].has_ended.load(Ordering::Acquire)
    }

    /// Returns whether the record was news.
    pub fn merge(&self, record: &Record) -> bool {
        let (rank, own) = (usize::from(record.rank), self.table.rank);
        let is_news = self.statuses.get(rank).is_some_and(|status| status.merge(record));
        if is_news && rank != own && record.state().is_gone() {
            // No rank finishes a collective before all have entered it. So the one that is gone has
            // not done its part of this rank's next.
            for domain in Domain::ALL {
                let next = self.entered[domain as usize].load(Ordering::Acquire);
                self.first_failing.lower(domain, next, rank, record.state());
            }
        }
        is_news
    }

    /// This rank's progress, if another has asked for more than was published. Once that has been
    /// merged, it says whether the question is still open.
    pub fn asked_progress(&self) -> Option<Record> {
        let load = |number: &AtomicU64| number.load(Ordering::Acquire);
        let published = self.statuses[self.table.rank].record(self.table.rank);
        let is_asked =
            self.asked.iter().zip(published.entered).any(|(asked, told)| told < load(asked));
        is_asked.then(|| Record { entered: self.entered.each_ref().map(load), ..published })
    }

    pub fn summary(&self) -> Summary {
        Summary {
            first_failing: self.first_failing.codes(),
            asked: self.asked.each_ref().map(|asked| asked.load(Ordering::Acquire)),
            has_failure: self.failure.get().is_some().into(),
            records: 0,
        }
    }

    /// News with the records of `ranks`.
    pub fn write(&self, ranks: impl Iterator<Item = usize>) -> Vec<u8> {
        let records = ranks.map(|rank| self.statuses[rank].record(rank));
        let records = Vec::from_iter(records.filter(|record| !record.is_blank()));
        let summary = Summary { records: records.len() as u32, ..self.summary() };
        let failure = self.failure.get().map(Error::to_bytes).unwrap_or_default();
        [bytemuck::bytes_of(&summary), bytemuck::cast_slice(&records), &failure].concat()
    }

    /// Merges what [`write`](Self::write) made on another rank. Returns the ranks that changed.
    pub fn read(&self, news: &[u8]) -> Option<Vec<usize>> {
        let (summary, rest) = news.split_at_checked(size_of::<Summary>())?;
        let summary: Summary = bytemuck::pod_read_unaligned(summary);
        let (records, failure) =
            rest.split_at_checked(summary.records as usize * size_of::<Record>())?;
        // Causes come before their effects, since waits read all this without the lock.
        Error::from_bytes(failure).inspect(|error| _ = self.failure.set(error.clone()));
        let mut records: Vec<Record> = bytemuck::pod_collect_to_vec(records);
        records.retain(|record| usize::from(record.rank) != self.table.rank);
        records.sort_by_key(|record| record.state() == RankState::Left);
        records.retain(|record| self.merge(record));
        self.first_failing.merge(summary.first_failing);
        for (known, asked) in self.asked.iter().zip(summary.asked) {
            known.fetch_max(asked, Ordering::AcqRel);
        }
        Some(records.iter().map(|record| record.rank.into()).collect())
    }
}
