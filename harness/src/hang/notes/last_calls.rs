//! Each rank's calls around the one that matters, with equal ranks in one column.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};

use super::members::{Member, Members, Series};
use crate::hang::job::{Job, Participant, numbered};
use crate::preload::layout::Call;
use harness_triage::model::{CallColumn, LastCall};

const CALLS_BEFORE: usize = 3;
const CALLS_FROM: usize = 4;
const MAX_COLUMNS: usize = 8;

/// One of a participant's communicators.
struct Place<'a> {
    name: &'a str,
    member: &'a Member<'a>,
    /// The sequences of the calls in which it waits, and of the one on which ranks disagree.
    waits: Vec<u64>,
    disputed: Option<u64>,
}

/// Also returns the number of ranks that have no column.
pub fn columns(job: &Job, communicators: &[Members]) -> (Vec<CallColumn>, usize) {
    let mut places = BTreeMap::<Participant, Vec<Place>>::new();
    for (communicator, members) in job.communicators.iter().zip(communicators) {
        for (rank, member) in communicator.ranks.values().zip(members.by_rank.values()) {
            let waits =
                rank.waits.iter().filter(|wait| !wait.is_guess).filter_map(|wait| wait.sequence);
            let disputed =
                rank.disputed.and_then(|call| member.call(Series::Collectives, call.number));
            let place = Place {
                name: &communicator.name,
                member,
                waits: waits.collect(),
                disputed: disputed.map(|call| call.sequence),
            };
            places.entry(rank.participant).or_default().push(place);
        }
    }
    let mut columns = IndexMap::<_, Vec<_>>::new();
    for (participant, places) in places {
        let waits = places.iter().any(|place| !place.waits.is_empty());
        columns
            .entry((waits, calls_of(&places, communicators.len() > 1)))
            .or_default()
            .push(participant);
    }
    let lowest = |all: &[Participant]| all.iter().map(|it| (job.world_ranks.get(it), *it)).min();
    // A rank that differs from most, or that waits for nobody, is the likeliest cause.
    let mut columns = Vec::from_iter(columns);
    columns.sort_by_key(|((waits, _), all)| (all.len(), *waits, lowest(all)));
    let surplus = MAX_COLUMNS - 1..columns.len().max(MAX_COLUMNS) - 1;
    let left_out =
        if surplus.is_empty() { 0 } else { columns.drain(surplus).map(|(_, all)| all.len()).sum() };
    columns.sort_by_key(|(_, all)| lowest(all));
    let column = |((_, calls), all)| {
        Some(CallColumn {
            ranks: job.name_participants(&Vec::into_iter(all).collect())?.to_string(),
            calls,
        })
    };
    (columns.into_iter().filter_map(column).collect(), left_out)
}

/// The call that matters is in the same row for all ranks. Without one, that row is empty.
fn calls_of(places: &[Place], names_communicators: bool) -> Vec<Option<LastCall>> {
    let place_of = |call: &Call| places.iter().find(|place| place.member.membership.has(call));
    let disputed = places.iter().filter_map(|place| place.disputed).min();
    let focus = disputed.or(places.iter().flat_map(|place| place.waits.iter().copied()).min());
    let all = &places[0].member.notes.calls;
    let (before, after) =
        all.split_at(all.partition_point(|call| focus.is_none_or(|it| call.sequence < it)));
    let placed = |call| Some((call, place_of(call)?));
    let mut rows =
        Vec::from_iter(before.iter().rev().filter_map(placed).map(Some).take(CALLS_BEFORE));
    rows.resize(CALLS_BEFORE, None);
    rows.reverse();
    rows.extend(after.iter().filter_map(placed).map(Some).take(CALLS_FROM));
    let mut groups = IndexSet::new();
    let mut describe = |(call, place): (&Call, &Place)| {
        let mut text = numbered(call.signature.operation.name(), call.number);
        text = format!("{text} {}", call.signature.arguments()).trim_end().to_owned();
        if names_communicators {
            text += &format!(" on communicator {}", place.name);
        }
        if call.group != 0 {
            text += &format!(" in group {}", groups.insert_full(call.group).0 + 1);
        }
        let is_wait = place.waits.contains(&call.sequence);
        let state = if is_wait { "waits here" } else { call.state.name() };
        LastCall {
            call: text,
            state: state.into(),
            is_marked: is_wait || disputed == Some(call.sequence),
        }
    };
    rows.into_iter().map(|row| row.map(&mut describe)).collect()
}
