//! Works out in which calls the ranks wait. The library returns from a call before it runs, so the
//! calls are played again in the order of their streams, until none can finish.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;

use super::members::{Member, Members, Series};
use crate::hang::job::{Participant, Wait};
use crate::preload::layout::{Call, Operation, State};

/// A rank with more, such as in an all-to-all of sends, repeats itself.
const MAX_WAITS: usize = 16;

/// The waits of each communicator's ranks, each with the rank's own call.
pub type Waits<'a> = HashMap<(usize, u32), Vec<(&'a Call, Wait)>>;

/// A call of one rank, in the communicator at this index.
#[derive(Clone, Copy)]
struct Part<'a> {
    communicator: u32,
    rank: u32,
    call: &'a Call,
}

/// One call on all its ranks. A message is under its sender.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    communicator: u32,
    series: Series,
    sender: u32,
    number: u64,
}

/// The calls of a stream that are not known to have finished.
#[derive(Default)]
struct Queue<'a> {
    parts: Vec<Part<'a>>,
    /// The next part to begin. The parts of a group begin together.
    next: usize,
    running: usize,
}

struct Replay<'a, 'b> {
    communicators: &'b [Members<'a>],
    common_collectives: Vec<u64>,
    queues: Vec<Queue<'a>>,
    /// For each call but the messages, how many ranks have it in a queue.
    queued: HashMap<Key, usize>,
    /// The queue and the index of each part that has begun and not finished.
    begun: HashMap<Key, Vec<(usize, usize)>>,
}

fn is_queued(call: &Call) -> bool {
    use State::*;
    matches!(call.state, Entered | Launched | Deferred | Captured | Unfinished)
}

/// Whether the call is known not to have finished.
fn is_stuck(call: &Call) -> bool {
    matches!(call.state, State::Entered | State::Unfinished)
}

impl Part<'_> {
    fn key(&self) -> Key {
        let (series, sender) = match Series::of(self.call) {
            Series::SendsTo(peer) => (Series::SendsTo(peer), self.rank),
            Series::RecvsFrom(peer) => (Series::SendsTo(self.rank), peer),
            series => (series, 0),
        };
        Key { communicator: self.communicator, series, sender, number: self.call.number }
    }
}

/// With `has_lost_notes`, a rank without notes may have entered init.
pub fn waits<'a>(communicators: &[Members<'a>], has_lost_notes: bool) -> Waits<'a> {
    let mut replay = Replay::new(communicators);
    let mut ready = Vec::from_iter(0..replay.queues.len());
    while let Some(queue) = ready.pop() {
        replay.advance(queue, &mut ready);
    }
    let mut waits = Waits::default();
    let mut begun = Vec::from_iter(&replay.begun);
    // Which waits a rank keeps must not depend on the map's order.
    begun.sort_by_cached_key(|(_, places)| places.iter().min().copied());
    for (key, places) in begun {
        let parts =
            Vec::from_iter(places.iter().map(|(queue, at)| replay.queues[*queue].parts[*at]));
        let missing = Rc::new(replay.missing(key, &parts, has_lost_notes));
        for (part, place) in parts.iter().zip(places) {
            let own = waits.entry((part.communicator as usize, part.rank)).or_default();
            if own.len() < MAX_WAITS || !missing.is_empty() && own.len() < 2 * MAX_WAITS {
                own.push((part.call, replay.wait(part, *place, &missing)));
            }
        }
    }
    waits
}

impl<'a, 'b> Replay<'a, 'b> {
    fn new(communicators: &'b [Members<'a>]) -> Self {
        let (mut indices, mut queues) =
            (HashMap::<(Participant, _), _>::default(), Vec::<Queue>::new());
        let mut queued = HashMap::default();
        // A closed communicator's calls block no stream any more.
        for (members, communicator) in communicators.iter().zip(0..) {
            for (&rank, member) in &members.by_rank {
                let own = member
                    .notes
                    .calls
                    .iter()
                    .filter(|call| is_queued(call) && member.membership.has(call));
                for call in own {
                    let is_shared = call.signature.operation.is_on_stream()
                        && member.membership.closed.is_none();
                    let stream = (
                        call.signature.operation.is_on_stream().then_some(call.stream),
                        (!is_shared).then_some(communicator),
                    );
                    let index =
                        *indices.entry((member.participant, stream)).or_insert(queues.len());
                    queues.resize_with(queues.len().max(index + 1), Queue::default);
                    let part = Part { communicator, rank, call };
                    queues[index].parts.push(part);
                    if !call.signature.operation.is_message() {
                        *queued.entry(part.key()).or_default() += 1;
                    }
                }
            }
        }
        queues.iter_mut().for_each(|queue| queue.parts.sort_by_key(|part| part.call.sequence));
        let common_collectives = communicators.iter().map(Members::common_collectives).collect();
        Self { communicators, common_collectives, queues, queued, begun: HashMap::default() }
    }

    /// Begins the queue's next call or group, if nothing of it is running.
    fn advance(&mut self, index: usize, ready: &mut Vec<usize>) {
        let queue = &mut self.queues[index];
        let Some(first) = queue.parts.get(queue.next).filter(|_| queue.running == 0) else {
            return;
        };
        let (start, group) = (queue.next, first.call.group);
        let rest = queue.parts[start + 1..]
            .iter()
            .take_while(|part| group != 0 && part.call.group == group);
        queue.running = 1 + rest.count();
        queue.next += queue.running;
        for at in start..queue.next {
            let part = self.queues[index].parts[at];
            let key = part.key();
            let mut places = self.begun.remove(&key).unwrap_or_default();
            places.push((index, at));
            if !self.can_finish(&key, &part, &places) {
                self.begun.insert(key, places);
                continue;
            }
            for (queue, _) in places {
                self.queues[queue].running -= 1;
                ready.extend((self.queues[queue].running == 0).then_some(queue));
            }
        }
    }

    fn can_finish(&self, key: &Key, part: &Part, places: &[(usize, usize)]) -> bool {
        let members = &self.communicators[key.communicator as usize];
        let have_all_begun = match Series::of(part.call).opposite(part.rank) {
            Some((peer, series)) => {
                places.len() == 2
                    || members
                        .by_rank
                        .get(&peer)
                        .is_none_or(|peer| !is_awaited(peer, series, key.number))
            }
            None if places.len() < self.queued[key] => false,
            None if key.series == Series::Collectives => {
                key.number <= self.common_collectives[key.communicator as usize]
            }
            None if key.series == Series::Control(Operation::Init)
                && self.queued[key] == members.by_rank.len() =>
            {
                members.by_rank.len() + members.ambiguous.len() == members.size as usize
            }
            None => members
                .by_rank
                .values()
                .all(|it| it.has_made(key.series, key.number) != Some(false)),
        };
        have_all_begun
            && !places.iter().any(|(queue, at)| is_stuck(self.queues[*queue].parts[*at].call))
    }

    fn missing(&self, key: &Key, parts: &[Part], has_lost_notes: bool) -> BTreeSet<u32> {
        let members = &self.communicators[key.communicator as usize];
        if let Some((peer, series)) = Series::of(parts[0].call).opposite(parts[0].rank) {
            let is_missing = |member| parts.len() < 2 && is_awaited(member, series, key.number);
            return members
                .by_rank
                .get(&peer)
                .is_some_and(is_missing)
                .then_some(peer)
                .into_iter()
                .collect();
        }
        let begun: BTreeSet<_> = parts.iter().map(|part| part.rank).collect();
        let mut missing = BTreeSet::new();
        for (rank, member) in members.by_rank.iter().filter(|(rank, _)| !begun.contains(rank)) {
            // It may still wait in its last call, for a rank without notes.
            let is_excused = members.lacks_ranks() && last_of_unknown_state(member).is_some();
            missing.extend(
                (is_awaited(member, key.series, key.number) && !is_excused).then_some(*rank),
            );
        }
        // A rank whose init has finished shows that all have entered it.
        if key.series == Series::Control(Operation::Init)
            && !has_lost_notes
            && self.queued[key] == members.by_rank.len()
        {
            missing.extend(
                (0..members.size).filter(|it| {
                    !members.by_rank.contains_key(it) && !members.ambiguous.contains(it)
                }),
            );
        }
        missing
    }

    fn wait(&self, part: &Part, (queue, at): (usize, usize), missing: &Rc<BTreeSet<u32>>) -> Wait {
        let (members, call) = (&self.communicators[part.communicator as usize], part.call);
        let (series, mut wait) = (Series::of(call), wait_in(members, call));
        wait.missing = missing.clone();
        if let Some((peer, series)) = series.opposite(part.rank) {
            wait.peer = Some(peer);
            wait.is_matched =
                members.by_rank.get(&peer).and_then(|peer| peer.has_made(series, call.number));
        }
        let peer = series
            .opposite(part.rank)
            .and_then(|(peer, series)| members.by_rank.get(&peer)?.calls(series).last());
        if let Some(number) =
            peer.map(|last| last.number + 1).filter(|number| *number < call.number)
            && members.by_rank[&part.rank].call(series, number).is_none()
        {
            // The ring has lost the first one that the peer has not matched.
            wait.number = number;
        }
        if series != Series::Collectives {
            return wait;
        }
        let first_lacking = self.common_collectives[part.communicator as usize] + 1;
        if call.number > first_lacking
            && members.by_rank[&part.rank].call(series, first_lacking).is_none()
        {
            // The rank has run so far ahead that its ring has lost the call.
            let lacks = |(rank, member): (&u32, &Member)| {
                (member.has_made(series, first_lacking) == Some(false)).then_some(*rank)
            };
            let missing = Rc::new(members.by_rank.iter().filter_map(lacks).collect());
            return Wait { operation: "collective".into(), number: first_lacking, missing, ..wait };
        }
        // A call that blocks its thread is the one. On a stream, so may be any since the last event.
        let earlier =
            self.queues[queue].parts[..at].iter().filter(|_| call.state == State::Unfinished);
        let mut earlier = earlier
            .filter(|it| it.communicator == part.communicator && it.call.state != State::Captured);
        let since = earlier.find(|it| {
            Series::of(it.call) == series && (call.group == 0 || it.call.group != call.group)
        });
        Wait { since: since.map(|it| it.call.number), ..wait }
    }
}

/// Whether the member has yet to make the call, or to finish it.
fn is_awaited(member: &Member, series: Series, number: u64) -> bool {
    member.has_made(series, number) == Some(false)
        || member.call(series, number).is_some_and(is_queued)
}

pub fn wait_in(members: &Members, call: &Call) -> Wait {
    let operation = call.signature.operation.name();
    Wait {
        operation: operation.into(),
        number: call.number,
        sequence: Some(call.sequence),
        has_unknown_ranks: members.lacks_ranks(),
        ..Wait::default()
    }
}

/// The rank's last collective, if nothing says whether it has finished.
pub fn last_of_unknown_state<'a>(member: &Member<'a>) -> Option<&'a Call> {
    member.calls(Series::Collectives).last().copied().filter(|call| is_queued(call))
}
