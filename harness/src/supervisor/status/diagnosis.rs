//! Merges the ranks' statuses into a few lines, with the likeliest cause of a hang first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};

use super::{Communicator, RankStatus, Wait};
use harness_triage::text::{printable, shortened};

const MAX_COMMUNICATORS: usize = 256;
const MAX_LINES: usize = 12;
const MAX_RANK_RANGES: usize = 16;
const INIT: &str = "init";

#[derive(Default)]
pub struct HangDiagnosis {
    lines: Vec<Line>,
    names_communicators: bool,
}

/// Lines sort by their fields, so the first is the same in each run of the same hang.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    /// No rank that reports it is a live process of the test, so a killed process may have left it.
    may_be_stale: bool,
    topic: Topic,
    summary: String,
    /// A call or an error. It may hold addresses and pids.
    detail: Option<String>,
    communicator: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    /// Missing ranks that are blocked in another call are less likely to be the cause.
    Absence {
        are_blocked: bool,
        is_message: bool,
        number: u64,
    },
    Stall,
    Error,
}

impl HangDiagnosis {
    /// `live` holds the pids of the test's processes.
    pub(super) fn of(communicators: &BTreeMap<String, Communicator>, live: &BTreeSet<i32>) -> Self {
        let has_news = |status: &RankStatus| !status.waiting.is_empty() || status.error.is_some();
        let with_news = communicators.iter().filter(|(_, each)| each.statuses.iter().any(has_news));
        let mut lines = Vec::new();
        for (id, communicator) in with_news.take(MAX_COMMUNICATORS) {
            let merger = Merger::new(id, communicator, live);
            lines.extend(merger.waits().chain(merger.errors()));
        }
        lines.sort();
        let known = communicators.values().filter(|each| !each.statuses.is_empty());
        Self { lines, names_communicators: known.count() > 1 }
    }

    /// `message`, followed by the first line's summary, which is the same in every run.
    pub fn added_to(&self, message: &str) -> String {
        match self.lines.first() {
            Some(first) => format!("{message}: {}", first.summary),
            None => message.to_owned(),
        }
    }
}

impl Display for HangDiagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.lines.is_empty() {
            writeln!(f, "What the ranks say:")?;
        }
        for line in self.lines.iter().take(MAX_LINES) {
            if self.names_communicators {
                write!(f, "communicator {}: ", line.communicator)?;
            }
            match &line.detail {
                Some(detail) => writeln!(f, "{}: {detail}", line.summary)?,
                None => writeln!(f, "{}", line.summary)?,
            }
        }
        match self.lines.len().saturating_sub(MAX_LINES) {
            0 => Ok(()),
            more => writeln!(f, "and {more} more"),
        }
    }
}

/// Makes the lines of one communicator.
struct Merger<'a> {
    id: &'a str,
    communicator: &'a Communicator,
    live: &'a BTreeSet<i32>,
    /// The ranks that are in some call.
    busy: BTreeSet<u32>,
}

impl<'a> Merger<'a> {
    fn new(id: &'a str, communicator: &'a Communicator, live: &'a BTreeSet<i32>) -> Self {
        let busy = communicator.statuses.iter().filter(|status| !status.waiting.is_empty());
        Self { id, communicator, live, busy: busy.map(|status| status.rank).collect() }
    }

    fn waits(&self) -> impl Iterator<Item = Line> {
        let mut calls = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for status in &self.communicator.statuses {
            for wait in &status.waiting {
                // A communicator has only one init call, whatever number the library gives it.
                let number = if wait.operation == INIT { 0 } else { wait.number };
                let (reporters, waits) =
                    calls.entry((&wait.operation, number, wait.peer)).or_default();
                reporters.push(status);
                waits.push(wait);
            }
        }
        calls.into_values().map(|(reporters, waits)| self.call(&reporters, &waits))
    }

    /// The line for ranks that wait in the same call.
    fn call(&self, reporters: &[&RankStatus], waits: &[&Wait]) -> Line {
        let (wait, waiters) = (waits[0], Ranks::of(reporters));
        let (missing, name) = match &*wait.operation {
            INIT => {
                let size = reporters.iter().map(|status| status.ranks).min().unwrap_or(0);
                let absent = (0..size).filter(|rank| !self.communicator.present.contains(rank));
                (Ranks(absent.collect()), INIT.to_owned())
            }
            operation => {
                // Status files lag, so a rank has entered as soon as one file says so.
                let is_missing = |rank: &u32| {
                    !waiters.0.contains(rank) && waits.iter().all(|it| it.missing.contains(rank))
                };
                let missing = match wait.peer {
                    Some(peer) => BTreeSet::from([peer]),
                    None => wait.missing.iter().copied().filter(is_missing).collect(),
                };
                (Ranks(missing), format!("{} #{}", plain(operation, 40), wait.number))
            }
        };
        let waiting = format!("{waiters} {}", if waiters.0.len() == 1 { "waits" } else { "wait" });
        let absence = Topic::Absence {
            are_blocked: missing.0.is_subset(&self.busy),
            is_message: wait.peer.is_some(),
            number: wait.number,
        };
        let (topic, summary) = match (wait.peer, missing.0.is_empty()) {
            (Some(_), _) => (absence, format!("{waiting} in {name} for {missing}")),
            (None, false) => (absence, format!("{missing} never entered {name}; {waiting} in it")),
            (None, true) => (Topic::Stall, format!("{waiting} in {name}, which all have entered")),
        };
        // Ranks that disagree about the arguments report different calls.
        let calls: BTreeSet<_> = waits.iter().filter_map(|wait| wait.call.as_deref()).collect();
        let calls = Vec::from_iter(calls).join(" or ");
        self.line(reporters, topic, summary, if calls == name { "" } else { &calls })
    }

    fn errors(&self) -> impl Iterator<Item = Line> {
        let mut errors = BTreeMap::<_, Vec<_>>::new();
        for status in &self.communicator.statuses {
            if let Some(error) = &status.error {
                errors.entry(error).or_default().push(status);
            }
        }
        errors.into_iter().map(|(error, reporters)| {
            let summary = format!("{} had an error", Ranks::of(&reporters));
            self.line(&reporters, Topic::Error, summary, error)
        })
    }

    fn line(&self, ranks: &[&RankStatus], topic: Topic, summary: String, detail: &str) -> Line {
        let is_live = |status: &&RankStatus| status.pid.is_some_and(|pid| self.live.contains(&pid));
        Line {
            may_be_stale: !ranks.iter().any(is_live),
            topic,
            summary,
            detail: (!detail.is_empty()).then(|| plain(detail, 300)),
            communicator: plain(self.id, 40),
        }
    }
}

fn plain(text: &str, characters: usize) -> String {
    printable(&shortened(text, characters))
}

/// Shown as `rank 2`, `ranks 0, 1, 3` or `ranks 0-62`.
struct Ranks(BTreeSet<u32>);

impl Ranks {
    fn of(statuses: &[&RankStatus]) -> Self {
        Self(statuses.iter().map(|status| status.rank).collect())
    }
}

impl Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, mut list, mut listed) = (Vec::from_iter(&self.0), String::new(), 0);
        for run in ranks.chunk_by(|a, b| **b - **a == 1).take(MAX_RANK_RANGES) {
            match run {
                [first, _, _, .., last] => write!(list, ", {first}-{last}")?,
                _ => run.iter().try_for_each(|rank| write!(list, ", {rank}"))?,
            }
            listed += run.len();
        }
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", list.trim_start_matches(", "))?;
        match ranks.len() - listed {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
