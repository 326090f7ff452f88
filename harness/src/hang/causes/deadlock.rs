//! Calls that wait for each other.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::calls::BlockedCall;
use super::line::{Line, Topic};
use crate::hang::job::{Job, Participant, Wait};

const MAX_NAMED_CALLS: usize = 4;

/// For each call, whether it is on a cycle of waits, or between two cycles.
pub fn find(calls: &[BlockedCall]) -> Vec<bool> {
    // The nodes are the calls, and then the participants that wait.
    let mut waits = HashMap::<Participant, Vec<(Option<u64>, usize)>>::default();
    for (index, call) in
        calls.iter().enumerate().filter(|(_, call)| call.blocks() || call.first().is_guess)
    {
        for (participant, wait) in call.current_waiters() {
            waits.entry(participant).or_default().push((wait.sequence, index));
        }
    }
    let (mut nodes, mut edges) = (HashMap::default(), Vec::new());
    for (node, (participant, mut own)) in (calls.len()..).zip(waits) {
        nodes.insert(participant, node);
        edges.extend(
            own.iter().filter(|(_, call)| calls[*call].blocks()).map(|(_, call)| (node, *call)),
        );
        // A call that all have made may still be behind an earlier one, through what joins their streams.
        own.retain(|(sequence, _)| sequence.is_some());
        own.sort_unstable();
        let pairs = own
            .iter()
            .enumerate()
            .flat_map(|(at, later)| own[..at].iter().map(|earlier| (later.1, earlier.1)));
        edges.extend(pairs.filter(|(later, earlier)| {
            let [later, earlier] = [later, earlier].map(|call| &calls[*call]);
            let are_collectives = later.first().peer.is_none() && earlier.first().peer.is_none();
            let is_elsewhere =
                are_collectives && !std::ptr::eq(later.communicator, earlier.communicator);
            later.missing.is_empty() && (is_elsewhere || !earlier.missing.is_empty())
        }));
    }
    for (index, call) in calls.iter().enumerate() {
        let missing =
            call.missing_participants().filter_map(|participant| nodes.get(&participant?));
        edges.extend(missing.map(|node| (index, *node)));
    }
    let mut remains = vec![true; calls.len() + nodes.len()];
    trim(&mut remains, edges.iter().copied());
    trim(&mut remains, edges.iter().map(|(from, to)| (*to, *from)));
    remains.truncate(calls.len());
    remains
}

/// Removes the nodes from which no edge leads to a remaining node, until there is none.
fn trim(remains: &mut [bool], edges: impl Iterator<Item = (usize, usize)>) {
    let (mut degrees, mut sources) = (vec![0usize; remains.len()], vec![Vec::new(); remains.len()]);
    for (from, to) in edges.filter(|(from, to)| remains[*from] && remains[*to]) {
        degrees[from] += 1;
        sources[to].push(from);
    }
    let mut dead_ends = Vec::from_iter((0..remains.len()).filter(|node| degrees[*node] == 0));
    while let Some(node) = dead_ends.pop() {
        remains[node] = false;
        for &source in &sources[node] {
            degrees[source] -= 1;
            dead_ends.extend((degrees[source] == 0).then_some(source));
        }
    }
}

/// The line for a deadlock across communicators.
pub fn order_line(job: &Job, calls: &[&BlockedCall]) -> Option<Line> {
    let is_unpaired =
        |call: &&BlockedCall| call.first().peer.is_some() && call.first().is_matched != Some(true);
    let communicator = calls.first()?.communicator;
    if calls.iter().all(|call| std::ptr::eq(call.communicator, communicator))
        || calls.iter().any(is_unpaired)
    {
        return None;
    }
    let mut earliest = HashMap::default();
    for (participant, wait) in calls.iter().flat_map(|call| call.current_waiters()) {
        let sequence = earliest.entry(participant).or_insert(wait.sequence);
        *sequence = wait.sequence.min(*sequence);
    }
    let first_waiters = |call: &&BlockedCall| {
        let is_earliest = |(rank, wait): (&u32, &&Wait)| {
            (earliest.get(&call.communicator.ranks[rank].participant) == Some(&wait.sequence))
                .then_some(*rank)
        };
        let ranks = job.name(call.communicator, call.waits.iter().filter_map(is_earliest));
        (ranks.numbers.len(), ranks, call.name(), call.communicator.name.clone())
    };
    let parts: BTreeSet<_> =
        calls.iter().map(first_waiters).filter(|(count, ..)| *count > 0).collect();
    let (mut texts, mut names) = (Vec::new(), Vec::new());
    for (_, ranks, call, communicator) in parts.into_iter().take(MAX_NAMED_CALLS) {
        texts.push(match names.last() {
            None => format!("{} in {call} on one", ranks.waiting()),
            Some(last) if *last == communicator => format!("{ranks} in {call} on the same"),
            Some(_) => format!("{ranks} in {call} on another"),
        });
        names.push(communicator);
    }
    let summary = format!("communicators are used in different orders: {}", texts.join(", and "));
    // It comes before the lines of its own sends and receives.
    let line = Line::new(Topic::Deadlock { number: 0 }, summary);
    Some(line.with_detail(&format!("communicators {}", names.join(", "))))
}
