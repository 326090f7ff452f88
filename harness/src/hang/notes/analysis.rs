//! Turns the notes of a test's processes into what its ranks wait for.

use foldhash::HashMap;

use super::deaths::{self, Life};
use super::file::{Membership, Notes, RECENT};
use super::members::{self, Member, Members, Series};
use super::replay;
use crate::hang::job::{Communicator, Death, Job, Rank, Wait, numbered};
use crate::preload::layout::{Call, Operation, State};

/// A process that dies in a call that has waited this long has probably given up on it.
const MIN_WAIT_TO_GIVE_UP: u64 = 1000;
/// By `ncclResult_t`, from 1.
const ERRORS: [&str; 8] = [
    "ncclUnhandledCudaError",
    "ncclSystemError",
    "ncclInternalError",
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "ncclRemoteError",
    "ncclInProgress",
    "ncclTimeout",
];

pub struct Analysis<'a> {
    /// A participant's `process` is an index into these.
    pub lives: &'a [Life<'a>],
    /// Whether the test hangs now, as opposed to having ended.
    pub is_hanging: bool,
    /// When the test began, in milliseconds since 1970.
    pub since: u64,
    pub has_lost_notes: bool,
}

impl<'a> Analysis<'a> {
    /// The job's communicators and their ranks are in the same order as the members.
    pub fn run(&self, launched: &HashMap<usize, (u32, u32)>) -> (Job, Vec<Members<'a>>) {
        let is_current = |notes: &Notes, membership: &Membership| {
            membership.closed.is_none_or(|closed| notes.started + closed >= self.since)
        };
        let all =
            members::join(&Vec::from_iter(self.lives.iter().map(|life| life.notes)), is_current);
        let mut waits = replay::waits(&all, self.has_lost_notes);
        let first_dead = deaths::first(self.lives).filter(|process| {
            let own = waits
                .iter()
                .filter(|((at, rank), _)| all[*at].by_rank[rank].participant.process == *process);
            let is_long =
                |call: &Call| self.lives[*process].notes.age_of(call) >= MIN_WAIT_TO_GIVE_UP;
            !own.flat_map(|(_, waits)| waits).any(|(call, _)| is_long(call))
        });
        let mut job = Job::default();
        for (index, members) in all.iter().enumerate() {
            let disputed = members.first_disputed();
            let rank = |(number, member): (&u32, &Member<'a>)| {
                let waits = waits.remove(&(index, *number)).unwrap_or_default();
                let mut rank = self.rank(members, member, waits, first_dead.is_some());
                rank.disputed = disputed.and_then(|number| member.collective(number));
                (*number, rank)
            };
            job.communicators.push(Communicator {
                name: (index + 1).to_string(),
                size: members.size,
                ranks: members.by_rank.iter().map(rank).collect(),
                is_world: false,
                is_progressing: members
                    .by_rank
                    .values()
                    .any(|member| member.membership.is_progressing),
                unequal_message: members.unequal_message(),
            });
        }
        job.number_ranks(launched);
        job.death = first_dead.and_then(|process| self.death(process, &all));
        (job, all)
    }

    fn rank(
        &self,
        members: &Members,
        member: &Member<'a>,
        mut waits: Vec<(&'a Call, Wait)>,
        has_death: bool,
    ) -> Rank {
        let Member { participant, notes, membership, .. } = *member;
        let life = &self.lives[participant.process];
        if self.is_hanging && waits.is_empty() && membership.closed.is_none() {
            let last = replay::last_of_unknown_state(member)
                .filter(|it| it.number == members.common_collectives());
            waits.extend(
                last.map(|call| (call, Wait { is_guess: true, ..replay::wait_in(members, call) })),
            );
        }
        waits.retain(|(call, _)| notes.age_of(call) >= RECENT);
        let is_later_work = |closed, call: &Call| {
            u64::from(call.time) * 100 + 200 > closed
                && !membership.has(call)
                && call.signature.operation != Operation::Destroy
        };
        let has_gone_on = membership
            .closed
            .zip(notes.calls.last())
            .is_some_and(|(closed, call)| is_later_work(closed, call));
        // The waits of a rank that gave up on them are what explains its death.
        let is_gone =
            self.is_hanging && life.has_ended && (has_death || notes.exit_code == Some(0));
        let has_aborted = membership.closed.is_some()
            && member.calls(Series::Control(Operation::Destroy)).is_empty();
        let error = |code: u64| {
            ERRORS.get(code as usize - 1).map_or(format!("error {code}"), |name| name.to_string())
        };
        Rank {
            participant,
            is_stale: has_gone_on || is_gone,
            has_left: self.is_hanging && (has_aborted || life.has_ended),
            waits: waits.into_iter().map(|(_, wait)| wait).collect(),
            disputed: None,
            error: membership.error.map(error),
        }
    }

    fn death(&self, process: usize, all: &[Members]) -> Option<Death> {
        let is_own = |member: &&Member| member.participant.process == process;
        let own = all.iter().flat_map(|members| members.by_rank.values()).filter(is_own);
        let participants: std::collections::BTreeSet<_> =
            own.map(|member| member.participant).collect();
        let is_first = !self.has_lost_notes && !all.iter().any(Members::lacks_ranks);
        // Without all notes, a death is worth naming only if the other known processes outlive it.
        if !is_first && self.lives.iter().filter(|life| life.has_ended).count() > 1 {
            return None;
        }
        let notes = self.lives[process].notes;
        let moment = |call: &Call| {
            let is_inside = matches!(call.state, State::Entered | State::Grouped);
            let name = numbered(call.signature.operation.name(), call.number);
            format!("{} {name}", if is_inside { "in" } else { "after" })
        };
        let moment = notes.calls.last().filter(|_| participants.len() == 1).map(moment);
        Some(Death { participants, is_first, moment, exit_code: notes.exit_code })
    }
}
