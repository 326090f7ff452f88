//! Joins the processes' notes into communicators, and finds the calls that belong together.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::file::{Membership, Notes};
use crate::hang::job::{Collective, Participant, UnequalMessage};
use crate::preload::layout::{Call, MAX_CALLS, Operation, State};

/// The calls of a rank that share one numbering.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Series {
    Collectives,
    /// An init, a split or a destroy.
    Control(Operation),
    SendsTo(u32),
    RecvsFrom(u32),
}

impl Series {
    pub fn of(call: &Call) -> Self {
        match call.signature.operation {
            Operation::Send => Self::SendsTo(call.signature.rank),
            Operation::Recv => Self::RecvsFrom(call.signature.rank),
            operation if operation.is_collective() => Self::Collectives,
            operation => Self::Control(operation),
        }
    }

    /// For the sends or receives of `rank`: the peer, and the peer's side of them.
    pub fn opposite(self, rank: u32) -> Option<(u32, Self)> {
        match self {
            Self::SendsTo(peer) => Some((peer, Self::RecvsFrom(rank))),
            Self::RecvsFrom(peer) => Some((peer, Self::SendsTo(rank))),
            _ => None,
        }
    }
}

/// One rank of a communicator, with its calls.
pub struct Member<'a> {
    pub participant: Participant,
    pub notes: &'a Notes,
    pub membership: &'a Membership,
    /// The calls that the library has been given, in order.
    series: HashMap<Series, Vec<&'a Call>>,
    /// The collectives that the library has been given.
    collectives: u64,
    /// Whether the ring still has all its calls.
    is_complete: bool,
}

/// The ranks of one communicator that have notes.
pub struct Members<'a> {
    pub size: u32,
    pub by_rank: BTreeMap<u32, Member<'a>>,
    /// The ranks that two processes claim. They have entered init, and no more is known.
    pub ambiguous: BTreeSet<u32>,
}

/// In the order of their creation. `is_current` leaves out memberships of earlier tests.
pub fn join<'a>(
    processes: &[&'a Notes],
    is_current: impl Fn(&Notes, &Membership) -> bool,
) -> Vec<Members<'a>> {
    let mut all = HashMap::<_, Members>::default();
    for (process, notes) in processes.iter().enumerate() {
        let ids: BTreeSet<_> = notes.memberships.iter().map(|membership| membership.id).collect();
        let has_several_ranks = ids.len() < notes.memberships.len();
        for membership in notes.memberships.iter().filter(|it| is_current(notes, it)) {
            let Membership { id, rank, size, owner, .. } = *membership;
            let part = if has_several_ranks { owner + 1 } else { 0 };
            let new = || Members { size, by_rank: BTreeMap::new(), ambiguous: BTreeSet::new() };
            let members = all.entry((id, size)).or_insert_with(new);
            if members.by_rank.remove(&rank).is_some() || members.ambiguous.contains(&rank) {
                members.ambiguous.insert(rank);
            } else {
                members
                    .by_rank
                    .insert(rank, Member::new(Participant { process, part }, notes, membership));
            }
        }
    }
    let mut all = Vec::from_iter(all.into_values().filter(|members| !members.by_rank.is_empty()));
    all.sort_by_cached_key(|members| {
        let age = |member: &Member| {
            (member.membership.serial, member.membership.rank, member.notes.started)
        };
        members.by_rank.values().map(age).min()
    });
    all
}

impl<'a> Member<'a> {
    fn new(participant: Participant, notes: &'a Notes, membership: &'a Membership) -> Self {
        let (mut series, mut collectives) =
            (HashMap::<_, Vec<_>>::default(), membership.collectives);
        for call in notes.calls.iter().filter(|call| membership.has(call)) {
            match (call.state, Series::of(call)) {
                (State::Grouped, Series::Collectives) => {
                    collectives = collectives.min(call.number.saturating_sub(1))
                }
                (State::Grouped | State::Refused, _) => {}
                (_, own) => series.entry(own).or_default().push(call),
            }
        }
        let is_complete = series.contains_key(&Series::Control(Operation::Init))
            || notes.calls.last().is_none_or(|call| call.sequence < MAX_CALLS as u64);
        Self { participant, notes, membership, series, collectives, is_complete }
    }

    pub fn calls(&self, series: Series) -> &[&'a Call] {
        self.series.get(&series).map_or(&[], Vec::as_slice)
    }

    pub fn call(&self, series: Series, number: u64) -> Option<&'a Call> {
        let calls = self.calls(series);
        let offset = number.checked_sub(calls.first()?.number)?;
        calls.get(offset as usize).copied().filter(|call| call.number == number)
    }

    /// `None` if the ring may have lost the call.
    pub fn has_made(&self, series: Series, number: u64) -> Option<bool> {
        match (series, self.calls(series).last()) {
            (Series::Collectives, _) => Some(number <= self.collectives),
            (Series::Control(Operation::Split), _) => Some(number <= self.membership.splits),
            (Series::Control(Operation::Destroy), _) => Some(self.membership.closed.is_some()),
            (Series::Control(_), _) => Some(true),
            (_, Some(last)) => Some(number <= last.number),
            (_, None) => self.is_complete.then_some(false),
        }
    }

    pub fn has_called_destroy(&self) -> bool {
        !self.calls(Series::Control(Operation::Destroy)).is_empty()
    }

    pub fn collective(&self, number: u64) -> Option<Collective> {
        let Call { signature, history, .. } = *self.call(Series::Collectives, number)?;
        Some(Collective { number, signature, history })
    }
}

impl Members<'_> {
    pub fn lacks_ranks(&self) -> bool {
        self.by_rank.len() < self.size as usize
    }

    /// The number of the last collective that all have made.
    pub fn common_collectives(&self) -> u64 {
        self.by_rank.values().map(|member| member.collectives).min().unwrap_or(0)
    }

    /// The number of the first collective that two ranks made differently, or after different ones.
    pub fn first_disputed(&self) -> Option<u64> {
        let mut seen = HashMap::default();
        let differs = |call: &&&Call| {
            let own = (call.history, call.signature.essence());
            *seen.entry(call.number).or_insert(own) != own
        };
        let calls = self.by_rank.values().flat_map(|member| member.calls(Series::Collectives));
        calls.filter(differs).map(|call| call.number).min()
    }

    /// The ranks that have ended their part in good order before a collective that others made,
    /// and that call.
    pub fn abandoned(&self) -> Option<(Vec<u32>, Collective)> {
        let number = self.common_collectives() + 1;
        let has_left = |member: &Member| {
            member.collectives < number
                && member.membership.error.is_none()
                && (member.has_called_destroy() || member.notes.exit_code == Some(0))
        };
        let left = Vec::from_iter(
            self.by_rank.iter().filter(|(_, it)| has_left(it)).map(|(rank, _)| *rank),
        );
        let call = self.by_rank.values().find_map(|member| member.collective(number));
        call.filter(|_| !left.is_empty()).map(|call| (left, call))
    }

    /// Among those that `counts`.
    pub fn unequal_message(
        &self,
        counts: impl Fn(&Member, &Call) -> bool,
    ) -> Option<UnequalMessage> {
        let mut unequal = Vec::new();
        for (rank, member) in &self.by_rank {
            for (series, sends) in
                member.series.iter().filter(|(it, _)| matches!(it, Series::SendsTo(_)))
            {
                let Some((peer, opposite)) = series.opposite(*rank) else { continue };
                let recvs = self.by_rank.get(&peer).map_or(&[][..], |peer| peer.calls(opposite));
                let start = sends[0].number.max(recvs.first().map_or(0, |recv| recv.number));
                let [sends, recvs] = [&sends[..], recvs]
                    .map(|calls| calls.iter().skip_while(|call| call.number < start));
                let differs = |(send, recv): &(&&Call, &&Call)| {
                    send.number == recv.number
                        && send.signature.bytes() != recv.signature.bytes()
                        && counts(member, send)
                };
                unequal.extend(
                    sends
                        .zip(recvs)
                        .find(differs)
                        .map(|(send, recv)| (send.number, send.signature, recv.signature)),
                );
            }
        }
        unequal.into_iter().min().map(|(number, send, recv)| UnequalMessage { number, send, recv })
    }
}
