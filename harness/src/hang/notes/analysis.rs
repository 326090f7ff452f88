//! Turns the notes of a test's processes into what its ranks wait for.

use foldhash::HashMap;

use super::deaths::{self, Life};
use super::file::{Membership, Notes, RECENT};
use super::members::{self, Member, Members, Series};
use super::replay::{self, Waits};
use crate::hang::job::{Communicator, Death, Job, Rank, Wait, numbered};
use crate::preload::layout::{Call, Operation, State};

/// A process that dies in a call that has waited this long has probably given up on it.
const MIN_WAIT_TO_GIVE_UP: u64 = 1000;
/// Fewer long pauses may be a test's set-up.
const USUAL_PAUSES: usize = 5;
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
            membership.closed.is_none_or(|closed| notes.is_since(closed, self.since))
        };
        let all =
            members::join(&Vec::from_iter(self.lives.iter().map(|life| life.notes)), is_current);
        let mut waits = replay::waits(&all, self.has_lost_notes);
        let first_dead = self.first_dead(&all, &waits);
        let mut job = Job::default();
        for (index, members) in all.iter().enumerate() {
            let own = members
                .by_rank
                .keys()
                .map(|rank| waits.remove(&(index, *rank)).unwrap_or_default());
            let communicator = self.communicator(members, own.collect(), first_dead.is_some());
            job.communicators.push(Communicator { name: (index + 1).to_string(), ..communicator });
            let participants = members.by_rank.values().map(|member| member.participant);
            job.stopped.extend(participants.filter(|it| self.lives[it.process].is_stopped));
        }
        job.number_ranks(launched);
        let is_explained =
            job.communicators.iter().any(|communicator| communicator.abandoned.is_some());
        job.death =
            first_dead.filter(|_| !is_explained).and_then(|process| self.death(process, &all));
        (job, all)
    }

    /// A process that has given up on a call, in which the others still wait, is not the cause.
    fn first_dead(&self, all: &[Members], waits: &Waits) -> Option<usize> {
        let process_of =
            |at: usize, rank: &u32| Some(all[at].by_rank.get(rank)?.participant.process);
        let of = |process| {
            waits.iter().filter(move |((at, rank), _)| process_of(*at, rank) == Some(process))
        };
        let is_awaited = |process| {
            let lacks_it = |at: usize, wait: &Wait| {
                all[at].by_rank.iter().any(|(rank, it)| {
                    it.participant.process == process && wait.missing.contains(rank)
                })
            };
            let mut firsts = waits.iter().filter_map(|((at, _), own)| Some((*at, &own.first()?.1)));
            of(process).next().is_none() && firsts.any(|(at, wait)| lacks_it(at, wait))
        };
        let process = deaths::first(self.lives, is_awaited)?;
        let has_given_up = |at: usize, (call, wait): &(&Call, Wait)| {
            let has_finished = |member: &Member| {
                member
                    .call(Series::Collectives, call.number)
                    .is_some_and(|it| it.state == State::Finished)
            };
            let is_past = wait.missing.is_empty()
                && (wait.peer.is_some() || all[at].by_rank.values().any(has_finished));
            self.lives[process].notes.age_of(call) >= MIN_WAIT_TO_GIVE_UP && !is_past
        };
        let mut own = of(process).flat_map(|((at, _), own)| own.iter().map(|wait| (*at, wait)));
        (!own.any(|(at, wait)| has_given_up(at, wait))).then_some(process)
    }

    fn communicator(
        &self,
        members: &Members<'a>,
        waits: Vec<Vec<(&'a Call, Wait)>>,
        has_death: bool,
    ) -> Communicator {
        // Ranks that outlive a test still have its calls, which count only while they wait in them.
        let is_blocked = waits.iter().any(|own| !own.is_empty());
        let counts = |member: &Member, call: &Call| {
            is_blocked || member.notes.is_since(call.time, self.since)
        };
        let disputed = members.first_disputed().filter(|number| {
            members.by_rank.values().any(|it| {
                it.call(Series::Collectives, *number).is_some_and(|call| counts(it, call))
            })
        });
        let is_progressing =
            members.by_rank.values().any(|member| member.membership.is_progressing)
                || self.is_hanging
                    && members
                        .by_rank
                        .values()
                        .zip(&waits)
                        .any(|(member, own)| is_usual_wait(member, own));
        let common_collectives = members.common_collectives();
        let rank = |((number, member), waits): ((&u32, &Member<'a>), _)| {
            let disputed = disputed.and_then(|number| member.collective(number));
            (
                *number,
                Rank {
                    disputed,
                    ..self.rank(members, member, waits, common_collectives, has_death)
                },
            )
        };
        Communicator {
            size: members.size,
            ranks: members.by_rank.iter().zip(waits).map(rank).collect(),
            is_progressing,
            unequal_message: members.unequal_message(counts),
            abandoned: members.abandoned().filter(|_| !self.is_hanging),
            ..Communicator::default()
        }
    }

    fn rank(
        &self,
        members: &Members,
        member: &Member<'a>,
        mut waits: Vec<(&'a Call, Wait)>,
        common_collectives: u64,
        has_death: bool,
    ) -> Rank {
        let Member { participant, notes, membership, .. } = *member;
        let life = &self.lives[participant.process];
        if self.is_hanging && waits.is_empty() && membership.closed.is_none() {
            let is_last = |call: &&Call| {
                call.number == common_collectives && notes.is_since(call.time, self.since)
            };
            let last = replay::last_of_unknown_state(member).filter(is_last);
            waits.extend(
                last.map(|call| (call, Wait { is_guess: true, ..replay::wait_in(members, call) })),
            );
        }
        waits.retain(|(call, _)| notes.age_of(call) >= RECENT);
        let is_later_work = |(closed, call): (u64, &Call)| {
            u64::from(call.time) + 1 >= closed
                && !membership.has(call)
                && call.signature.operation != Operation::Destroy
        };
        let has_gone_on = membership.closed.zip(notes.calls.last()).is_some_and(is_later_work);
        // The waits of a rank that gave up on them are what explains its death.
        let is_gone =
            life.has_ended && (self.is_hanging && has_death || notes.exit_code == Some(0));
        let has_aborted = membership.closed.is_some() && !member.has_called_destroy();
        let error = membership.error.filter(|(_, time)| notes.is_since(*time, self.since));
        let name = |code: u8| {
            ERRORS.get(usize::from(code) - 1).map_or(format!("error {code}"), |it| it.to_string())
        };
        Rank {
            participant,
            is_stale: has_gone_on || is_gone,
            has_left: self.is_hanging && (has_aborted || life.has_ended),
            waits: waits.into_iter().map(|(_, wait)| wait).collect(),
            disputed: None,
            error: error.map(|(code, _)| name(code)),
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

/// Whether the rank has often paused about as long before, as in a loop of slow steps.
fn is_usual_wait(member: &Member, waits: &[(&Call, Wait)]) -> bool {
    let (notes, Some(_)) = (member.notes, waits.first()) else { return false };
    let idle = notes.calls.iter().map(|call| notes.age_of(call)).min().unwrap_or(0).max(RECENT);
    let pauses =
        notes.calls.windows(2).map(|pair| u64::from(pair[1].time.saturating_sub(pair[0].time)));
    pauses.filter(|pause| 2 * pause > idle).count() >= USUAL_PAUSES
}
