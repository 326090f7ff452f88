//! One line of a diagnosis.

use crate::hang::job::{Communicator, Job};
use harness_triage::text::{printable, shortened};

pub struct Line {
    /// The ranks that report it have ended or gone on, so it may be of an earlier part of the test.
    pub is_stale: bool,
    pub topic: Topic,
    /// The same in each run of the same hang.
    pub summary: String,
    /// A call or an error. It may hold addresses and pids.
    pub detail: Option<String>,
    /// If the job has several.
    pub communicator: Option<String>,
}

/// From the likeliest cause to the least likely.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Disagreement,
    Death,
    /// A missing rank waits in no call, so nothing else explains it.
    Absence {
        is_message: bool,
        number: u64,
    },
    /// Calls that wait for each other.
    Deadlock {
        number: u64,
    },
    Stall {
        is_message: bool,
        number: u64,
    },
    /// The missing ranks wait in other calls.
    Consequence {
        is_message: bool,
        number: u64,
    },
    Error,
    LastCall(std::cmp::Reverse<Option<u64>>),
    /// No cause: the test may only be slow.
    Progress,
}

impl Line {
    pub fn new(topic: Topic, summary: String) -> Self {
        Self { is_stale: false, topic, summary, detail: None, communicator: None }
    }

    /// The line as `reporters`, ranks of `communicator`, give it.
    pub fn of(
        self,
        job: &Job,
        communicator: &Communicator,
        mut reporters: impl Iterator<Item = u32>,
    ) -> Self {
        let is_stale = reporters.all(|rank| communicator.ranks[&rank].is_stale);
        let communicator = (job.communicators.len() > 1).then(|| plain(&communicator.name, 40));
        Self { is_stale, communicator, ..self }
    }

    pub fn with_detail(self, detail: &str) -> Self {
        Self { detail: (!detail.is_empty()).then(|| plain(detail, 300)), ..self }
    }
}

/// Each key with its ranks. Fewer ranks come first, and among equals the lowest rank does.
pub fn group_ranks<K: Ord>(pairs: impl Iterator<Item = (K, u32)>) -> Vec<(K, Vec<u32>)> {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    pairs.for_each(|(key, rank)| groups.entry(key).or_default().push(rank));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    groups
}

pub fn plain(text: &str, characters: usize) -> String {
    printable(&shortened(text, characters))
}
