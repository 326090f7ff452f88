//! The calls in which ranks wait, and the ranks that each call lacks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashSet;

use super::line::{Line, Topic, plain};
use crate::hang::job::{Communicator, Job, Participant, Wait, numbered};
use crate::preload::layout::Operation;

pub struct BlockedCall<'a> {
    pub communicator: &'a Communicator,
    /// By rank. There is at least one.
    pub waits: BTreeMap<u32, &'a Wait>,
    pub missing: BTreeSet<u32>,
}

pub fn blocked_calls(job: &Job) -> Vec<BlockedCall<'_>> {
    let mut all = Vec::new();
    for communicator in job.communicators.iter().filter(|it| !it.is_progressing) {
        let mut calls = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (number, rank) in &communicator.ranks {
            for wait in &rank.waits {
                let key = (&wait.operation, wait.number, wait.peer, wait.is_matched, wait.is_guess);
                calls.entry(key).or_default().insert(*number, wait);
            }
        }
        all.extend(calls.into_values().map(|waits| BlockedCall::new(communicator, waits)));
    }
    all
}

/// Those that surely wait in a call now.
pub fn blocked_participants(calls: &[BlockedCall]) -> HashSet<Participant> {
    calls
        .iter()
        .filter(|call| call.blocks())
        .flat_map(BlockedCall::current_waiters)
        .map(|(it, _)| it)
        .collect()
}

impl<'a> BlockedCall<'a> {
    fn new(communicator: &'a Communicator, waits: BTreeMap<u32, &'a Wait>) -> Self {
        let mut sets = Vec::from_iter(waits.values().map(|wait| &wait.missing));
        sets.dedup_by(|a, b| Rc::ptr_eq(a, b));
        let is_message = waits.values().any(|wait| wait.peer.is_some());
        // Status files lag, so a rank has entered as soon as one file says so.
        let is_missing = |rank: &u32| {
            (is_message || !waits.contains_key(rank)) && sets.iter().all(|set| set.contains(rank))
        };
        let missing = sets[0].iter().copied().filter(is_missing).collect();
        Self { communicator, waits, missing }
    }

    pub fn first(&self) -> &'a Wait {
        self.waits.values().next().expect("at least one")
    }

    /// A rank that has skipped a call may go on to wait in its destroy, and that is no excuse.
    pub fn blocks(&self) -> bool {
        !self.first().is_guess && self.first().operation != Operation::Destroy.name()
    }

    pub fn current_waiters(&self) -> impl Iterator<Item = (Participant, &'a Wait)> {
        let ranks = self.waits.iter().map(|(rank, wait)| (&self.communicator.ranks[rank], *wait));
        ranks.filter(|(rank, _)| !rank.is_stale).map(|(rank, wait)| (rank.participant, wait))
    }

    pub fn is_current(&self) -> bool {
        self.blocks() && self.current_waiters().next().is_some()
    }

    /// `None` for a rank of which nothing is known.
    pub fn missing_participants(&self) -> impl Iterator<Item = Option<Participant>> {
        self.missing.iter().map(|rank| Some(self.communicator.ranks.get(rank)?.participant))
    }

    pub fn name(&self) -> String {
        let Wait { operation, number, .. } = self.first();
        match self
            .waits
            .values()
            .map(|wait| wait.since)
            .max()
            .flatten()
            .filter(|_| self.missing.is_empty())
        {
            Some(since) => {
                format!("one of the calls from #{since} to {}", numbered(operation, *number))
            }
            None => numbered(&plain(operation, 40), *number),
        }
    }

    pub fn line(
        &self,
        job: &Job,
        is_in_deadlock: bool,
        blocked: &HashSet<Participant>,
    ) -> Option<Line> {
        let (wait, communicator) = (self.first(), self.communicator);
        let (is_message, number) = (wait.peer.is_some(), wait.number);
        // The ranks that wait in other calls are only late.
        let is_free = |rank: &u32| {
            communicator.ranks.get(rank).is_none_or(|it| !blocked.contains(&it.participant))
        };
        let free = BTreeSet::from_iter(self.missing.iter().copied().filter(is_free));
        let topic = match self.missing.is_empty() {
            _ if wait.is_guess => Topic::LastCall(Reverse(wait.sequence)),
            _ if !self.blocks() => Topic::Consequence { is_message: true, number: u64::MAX },
            true => Topic::Stall { is_message, number },
            false if !free.is_empty() => Topic::Absence { is_message, number },
            false if is_in_deadlock && is_message => Topic::Deadlock { number },
            false => Topic::Consequence { is_message, number },
        };
        // Ranks that disagree about the arguments report different calls.
        let calls: BTreeSet<_> =
            self.waits.values().filter_map(|wait| wait.call.as_deref()).collect();
        let calls = Vec::from_iter(calls).join(" or ");
        let line = Line::new(
            topic,
            self.summary(job, if free.is_empty() { &self.missing } else { &free })?,
        )
        .of(job, communicator, self.waits.keys().copied());
        Some(line.with_detail(if calls == wait.operation { "" } else { &calls }))
    }

    fn summary(&self, job: &Job, missing: &BTreeSet<u32>) -> Option<String> {
        let (wait, name, communicator) = (self.first(), self.name(), self.communicator);
        let named = |ranks: &[u32]| job.name(communicator, ranks.iter().copied());
        let (left, stayed): (Vec<u32>, Vec<u32>) =
            self.waits.keys().partition(|rank| communicator.ranks[*rank].has_left);
        let waiters = job.name(communicator, self.waits.keys().copied());
        let waiting = waiters.waiting();
        Some(match wait.peer {
            Some(peer) => {
                let other = if wait.operation == Operation::Send.name() { "recv" } else { "send" };
                let pairing = match wait.is_matched {
                    None => String::new(),
                    Some(false) => format!(", which has no matching {other}"),
                    Some(true) if self.missing.is_empty() => {
                        format!(", which has entered its {other}")
                    }
                    Some(true) => format!(", whose matching {other} is behind another call"),
                };
                format!("{waiting} in {name} for {}{pairing}", named(&[peer]))
            }
            None if !self.missing.is_empty() => {
                let missing = job.name(communicator, missing.iter().copied());
                format!("{missing} never entered {name}; {waiting} in it")
            }
            None if wait.is_guess && wait.has_unknown_ranks => return None,
            None if wait.is_guess => {
                format!("{waiters} last called {name}, which all have entered")
            }
            None if wait.has_unknown_ranks => format!("{waiting} in {name}"),
            None if !left.is_empty() && !stayed.is_empty() => {
                let (left, waiting) = (named(&left), named(&stayed).waiting());
                format!("{left} left the communicator before it finished {name}; {waiting} in it")
            }
            None => format!("{waiting} in {name}, which all have entered"),
        })
    }
}
