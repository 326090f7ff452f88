//! The connections on which a rank gets its [neighbours](super::neighbours)' news. A communicator
//! and all that are split or shrunk from it share them, and their listener.
//!
//! A rank connects to each neighbour, and subscribes to a communicator. The neighbour answers with
//! all that it knows, and later with each change. If the connection ends before the neighbour has
//! left, it has died. TCP's keep-alive probes detect a node that has vanished.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::gossip::{Gossip, Summary};
use super::neighbours;
use super::status::{RankState, Record};
use crate::net::{
    self, ConnectError, ConnectionId, ConnectionKind, Connector, Framed, Listener, Secret,
};
use crate::os::fork::CloseOnFork;
use crate::os::lock;
use crate::os::monitor::{Interest, Watch};
use crate::{Error, ErrorKind, Result};

/// How often a rank that has been asked for its progress looks at it.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// Ranks usually end together, and then nobody needs a new neighbour.
const REPAIR_DELAY: Duration = Duration::from_millis(50);
/// After a fault of this process, such as a lack of file descriptors.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const LOCK_TIMEOUT_AT_EXIT: Duration = Duration::from_millis(200);

type CommHash = [u8; 16];

/// A subscriber sends it, and the news for that subscriber starts with it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Subscription {
    comm: CommHash,
    /// Tells the subscriber's attempts to make the communicator apart.
    attempt: u32,
    subscriber: u16,
    publisher: u16,
}

/// The only kind of message in either direction.
const MESSAGE: u8 = 0;

pub(super) struct Links {
    watch: Watch,
    shared: Arc<(Mutex<State>, Condvar)>,
}

pub(super) struct State {
    pub listener: Listener,
    secret: Secret,
    link_timeout: Duration,
    outgoing: HashMap<SocketAddr, Outgoing>,
    incoming: HashMap<u64, Framed>,
    serial: u64,
    members: HashMap<CommHash, Member>,
    /// Each with its key in `incoming`. A neighbour may subscribe before this rank's init begins.
    subscribers: HashMap<CommHash, Vec<(u64, Subscription)>>,
    /// Those that came while an attempt to make their communicator was failing. They are for the
    /// next attempt, or ranks that try again at once would pass the old error back and forth.
    postponed: HashMap<CommHash, Vec<(u64, Subscription)>>,
    /// The last news of each communicator that this rank has ended.
    last_news: HashMap<CommHash, Vec<u8>>,
}

enum Outgoing {
    /// With the subscriptions to send.
    Connecting(Box<Connector>, Vec<Subscription>),
    Connected(Framed),
}

/// This rank in one communicator.
pub(super) struct Member {
    pub gossip: Arc<Gossip>,
    attempt: u32,
    neighbours: Vec<usize>,
    /// The ranks that it has subscribed to, and whether each has answered.
    publishers: HashMap<usize, bool>,
    /// When to choose the neighbours anew.
    repair_at: Option<Instant>,
    /// What the subscribers have yet to be told, and what they were told last.
    changed: Vec<usize>,
    published: Summary,
    /// A rank at whose address nobody listened.
    pub refused: Option<usize>,
    /// Why this rank could not connect to a neighbour.
    pub error: Option<Error>,
}

impl Member {
    pub fn merge(&mut self, record: &Record) {
        self.changed.extend(self.gossip.merge(record).then_some(usize::from(record.rank)));
    }

    fn repair_within(&mut self, delay: Duration) {
        let time = Instant::now() + delay;
        self.repair_at = Some(self.repair_at.map_or(time, |planned| planned.min(time)));
    }

    /// The connection to `rank` has ended, or could not be made.
    fn lose(&mut self, rank: usize, why: &ConnectError) {
        let table = self.gossip.table.clone();
        let has_answered = self.publishers.remove(&rank) == Some(true);
        match why {
            _ if self.gossip.has_ended(rank) => return,
            ConnectError::Failed(error) if net::is_unreachable(error) => {
                let node = table.nodes.members(table.nodes.part_of(rank));
                let lost = node.filter(|other| *other == rank || table.local_rank(rank).is_none());
                lost.for_each(|rank| self.merge(&Record::ended(rank, RankState::Unreachable)));
            }
            ConnectError::Failed(_) => {
                let message =
                    format!("connecting to rank {rank} at {}: {why}", table.address(rank));
                self.error = Some(Error::new(ErrorKind::System, message));
                return self.repair_within(RETRY_INTERVAL);
            }
            _ if has_answered => self.merge(&Record::ended(rank, RankState::Died)),
            _ => self.merge(&Record::ended(rank, RankState::Vanished)),
        }
        self.repair_within(Duration::ZERO);
    }

    fn read(&mut self, publisher: usize, news: &[u8]) {
        // What a rank beyond a broken network says of this side is wrong.
        if self.gossip.statuses[publisher].state() == RankState::Unreachable {
            return;
        }
        let is_first = self.publishers.insert(publisher, true) != Some(true);
        for rank in self.gossip.read(news).unwrap_or_default() {
            self.changed.push(rank);
            if self.gossip.has_ended(rank) {
                let has_left = self.gossip.statuses[rank].state() == RankState::Left;
                self.repair_within(if has_left && !is_first {
                    REPAIR_DELAY
                } else {
                    Duration::ZERO
                });
            }
        }
    }
}

impl Links {
    pub fn open(socket: CloseOnFork, secret: Secret, link_timeout: Duration) -> Result<Self> {
        let state = State {
            listener: Listener::new(socket, secret),
            secret,
            link_timeout,
            outgoing: HashMap::new(),
            incoming: HashMap::new(),
            serial: 0,
            members: HashMap::new(),
            subscribers: HashMap::new(),
            postponed: HashMap::new(),
            last_news: HashMap::new(),
        };
        let shared = Arc::new((Mutex::new(state), Condvar::new()));
        let in_monitor = shared.clone();
        let watch = Watch::start(move |interest| {
            let pause = lock(&in_monitor.0).step(interest);
            in_monitor.1.notify_all();
            pause
        })?;
        Ok(Self { watch, shared })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.shared.0)
    }

    /// False if the lock stays held, as it does if this very thread holds it.
    pub fn can_be_locked(&self) -> bool {
        let (started, is_held) =
            (Instant::now(), || matches!(self.shared.0.try_lock(), Err(TryLockError::WouldBlock)));
        while is_held() {
            if started.elapsed() > LOCK_TIMEOUT_AT_EXIT {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }

    pub fn add(&self, gossip: &Arc<Gossip>) {
        let (mut state, comm) = (self.lock(), gossip.table.comm_hash);
        if gossip.may_be_retried.load(Ordering::Relaxed) {
            state.listener.forget_closed(comm);
        }
        state.serial += 1;
        let member = Member {
            gossip: gossip.clone(),
            attempt: state.serial as u32,
            neighbours: Vec::new(),
            publishers: HashMap::new(),
            repair_at: Some(Instant::now()),
            changed: Vec::new(),
            published: gossip.summary(),
            refused: None,
            error: None,
        };
        state.members.insert(comm, member);
        let postponed = state.postponed.remove(&comm).unwrap_or_default();
        state.subscribers.entry(comm).or_default().extend(postponed);
        state.tell_subscribers(comm, &gossip.write(std::iter::empty()));
        drop(state);
        self.watch.wake();
    }

    /// Waits for at most `longest` until all neighbours watch this rank and are watched by it.
    /// Returns those that are not, unless there are none.
    pub fn wait_for_neighbours(&self, gossip: &Gossip, longest: Duration) -> Option<Vec<usize>> {
        let comm = gossip.table.comm_hash;
        let is_waiting = |state: &mut State| {
            state.unlinked_neighbours(comm).is_some() && gossip.failure.get().is_none()
        };
        let waited = self.shared.1.wait_timeout_while(self.lock(), longest, is_waiting);
        waited.unwrap_or_else(|poisoned| poisoned.into_inner()).0.unlinked_neighbours(comm)
    }

    /// Changes what this rank publishes, and sends it before it returns if the sockets have room.
    pub fn update<T>(
        &self,
        gossip: &Arc<Gossip>,
        change: impl FnOnce(&mut Member) -> T,
    ) -> Option<T> {
        let (mut state, comm) = (self.lock(), gossip.table.comm_hash);
        let result = change(state.member(gossip)?);
        state.publish(comm);
        let is_asked = state.members[&comm].gossip.asked_progress().is_some();
        if state.flush() || is_asked {
            self.watch.wake();
        }
        Some(result)
    }

    /// Publishes this rank's last `record`, and with it all that its neighbours have said so far.
    pub fn remove(&self, gossip: &Arc<Gossip>, record: &Record) {
        let (mut state, comm) = (self.lock(), gossip.table.comm_hash);
        if state.member(gossip).is_none() {
            return;
        }
        let has_read = state.read_news();
        state.read_subscriptions();
        state.members.entry(comm).and_modify(|member| member.merge(record));
        state.publish(comm);
        state.members.remove(&comm);
        state.subscribers.remove(&comm);
        state.listener.forget(comm);
        if !gossip.may_be_retried.load(Ordering::Relaxed) {
            state.last_news.insert(comm, gossip.write([gossip.table.rank].into_iter()));
        }
        if state.flush() || has_read {
            self.watch.wake();
        }
    }
}

impl State {
    /// A later attempt to make the communicator has the same hash, but other gossip.
    fn member(&mut self, gossip: &Arc<Gossip>) -> Option<&mut Member> {
        self.members.get_mut(&gossip.table.comm_hash).filter(|it| Arc::ptr_eq(&it.gossip, gossip))
    }

    fn step(&mut self, interest: &Interest) -> Option<Duration> {
        for socket in self.listener.accept(|comm| self.last_news.contains_key(comm)) {
            self.serial += 1;
            self.incoming.insert(self.serial, Framed::new(socket));
        }
        self.read_news();
        self.read_subscriptions();
        let mut pauses = Vec::from_iter(self.listener.acceptor.pause());
        for comm in Vec::from_iter(self.members.keys().copied()) {
            self.repair(comm);
            self.publish(comm);
        }
        self.connect();
        self.flush();
        for member in self.members.values() {
            let now = Instant::now();
            pauses.extend(member.repair_at.map(|time| time.saturating_duration_since(now)));
            pauses.extend(member.gossip.asked_progress().map(|_| PROGRESS_INTERVAL));
            pauses.extend((!member.changed.is_empty()).then_some(Duration::ZERO));
        }
        self.listener.acceptor.sockets().for_each(|socket| interest.add(&**socket, false));
        self.incoming.values().for_each(|it| interest.add(&*it.socket, it.has_unsent()));
        for link in self.outgoing.values() {
            match link {
                Outgoing::Connected(stream) => interest.add(&*stream.socket, stream.has_unsent()),
                Outgoing::Connecting(connector, _) => {
                    connector.socket().inspect(|socket| interest.add(&***socket, false));
                    pauses.extend(connector.longest_pause());
                }
            }
        }
        pauses.into_iter().min()
    }

    fn unlinked_neighbours(&self, comm: CommHash) -> Option<Vec<usize>> {
        let (member, subscribers) = (self.members.get(&comm)?, self.subscribers.get(&comm));
        let is_linked = |rank: usize| {
            member.publishers.get(&rank) == Some(&true)
                && subscribers
                    .into_iter()
                    .flatten()
                    .any(|(_, it)| usize::from(it.subscriber) == rank)
        };
        let unlinked =
            Vec::from_iter(member.neighbours.iter().copied().filter(|it| !is_linked(*it)));
        (member.repair_at.is_some() || !unlinked.is_empty()).then_some(unlinked)
    }

    fn read_subscriptions(&mut self) {
        let Self { incoming, members, subscribers, postponed, last_news, .. } = self;
        incoming.retain(|key, stream| {
            loop {
                let message = match stream.receive() {
                    Ok(Some((_, message))) => message,
                    ended => return ended.is_ok(),
                };
                let Ok(asked) = bytemuck::try_pod_read_unaligned::<Subscription>(&message) else {
                    return false;
                };
                if let Some(news) = last_news.get(&asked.comm) {
                    stream.push(MESSAGE, &[&message, news]);
                    continue;
                }
                if members.get(&asked.comm).is_some_and(|member| member.gossip.is_failed_attempt())
                {
                    postponed.entry(asked.comm).or_default().push((*key, asked));
                    continue;
                }
                subscribers.entry(asked.comm).or_default().push((*key, asked));
                if let Some(Member { gossip, .. }) = members.get(&asked.comm) {
                    stream.push(MESSAGE, &[&message, &gossip.write(0..gossip.table.size())]);
                }
            }
        });
    }

    /// Returns whether anything arrived.
    fn read_news(&mut self) -> bool {
        let (mut has_read, mut lost) = (false, Vec::new());
        for (address, link) in &mut self.outgoing {
            let Outgoing::Connected(stream) = link else { continue };
            let end = loop {
                let message = match stream.receive() {
                    Ok(Some((_, message))) => message,
                    ended => break ended.err(),
                };
                has_read = true;
                let Some((asked, news)) = message.split_at_checked(size_of::<Subscription>())
                else {
                    continue;
                };
                let asked: Subscription = bytemuck::pod_read_unaligned(asked);
                let member =
                    self.members.get_mut(&asked.comm).filter(|it| it.attempt == asked.attempt);
                member.into_iter().for_each(|member| member.read(asked.publisher.into(), news));
            };
            lost.extend(end.map(|error| (*address, error)));
        }
        has_read |= !lost.is_empty();
        for (address, error) in lost {
            let why =
                if net::is_unreachable(&error) { error.into() } else { ConnectError::AuthFailed };
            self.lose(address, &why);
        }
        has_read
    }

    fn lose(&mut self, address: SocketAddr, why: &ConnectError) {
        self.outgoing.remove(&address);
        for member in self.members.values_mut() {
            let is_there = |rank: &usize| member.gossip.table.address(*rank) == address;
            if let Some(rank) = member.publishers.keys().copied().find(is_there) {
                member.refused =
                    member.refused.or(matches!(why, ConnectError::Refused).then_some(rank));
                member.lose(rank, why);
            }
        }
    }

    /// Subscribes to the ranks that have become neighbours.
    fn repair(&mut self, comm: CommHash) {
        let Some(member) = self.members.get_mut(&comm) else { return };
        if member.repair_at.take_if(|time| *time <= Instant::now()).is_none() {
            return;
        }
        let (gossip, table) = (&member.gossip, &member.gossip.table);
        member.neighbours = neighbours::of(table.rank, &table.nodes, |rank| gossip.has_ended(rank));
        for &rank in &member.neighbours {
            if member.publishers.contains_key(&rank) {
                continue;
            }
            member.publishers.insert(rank, false);
            let (subscriber, publisher) = (table.rank as u16, rank as u16);
            let subscription =
                Subscription { comm, attempt: member.attempt, subscriber, publisher };
            let address = table.address(rank);
            let link = self.outgoing.entry(address).or_insert_with(|| {
                let id = ConnectionId {
                    kind: ConnectionKind::Status.index() as u8,
                    ..Zeroable::zeroed()
                };
                let connector = Connector::new(address.into(), self.secret, &id)
                    .retrying_for(self.link_timeout);
                let is_remote = table.local_rank(rank).is_none();
                let connector = if is_remote { connector.keeping_alive() } else { connector };
                Outgoing::Connecting(connector.into(), Vec::new())
            });
            match link {
                Outgoing::Connecting(_, unsent) => unsent.push(subscription),
                Outgoing::Connected(stream) => {
                    stream.push(MESSAGE, &[bytemuck::bytes_of(&subscription)])
                }
            }
        }
    }

    fn connect(&mut self) {
        let mut lost = Vec::new();
        for (address, link) in &mut self.outgoing {
            let Outgoing::Connecting(connector, unsent) = link else { continue };
            match connector.advance() {
                Ok(None) => {}
                Ok(Some(socket)) => {
                    let mut stream = Framed::new(socket);
                    unsent.iter().for_each(|it| stream.push(MESSAGE, &[bytemuck::bytes_of(it)]));
                    *link = Outgoing::Connected(stream);
                }
                Err(why) => lost.push((*address, why)),
            }
        }
        lost.iter().for_each(|(address, why)| self.lose(*address, why));
    }

    /// Queues what has changed for the subscribers.
    fn publish(&mut self, comm: CommHash) {
        let Some(member) = self.members.get_mut(&comm) else { return };
        if let Some(record) = member.gossip.asked_progress() {
            member.merge(&record);
        }
        let summary = member.gossip.summary();
        if std::mem::replace(&mut member.published, summary) != summary
            || !member.changed.is_empty()
        {
            let news = member.gossip.write(std::mem::take(&mut member.changed).into_iter());
            self.tell_subscribers(comm, &news);
        }
    }

    fn tell_subscribers(&mut self, comm: CommHash, news: &[u8]) {
        for (key, subscription) in self.subscribers.get(&comm).into_iter().flatten() {
            if let Some(stream) = self.incoming.get_mut(key) {
                stream.push(MESSAGE, &[bytemuck::bytes_of(subscription), news]);
            }
        }
    }

    /// Returns whether anything is left to send.
    fn flush(&mut self) -> bool {
        let outgoing = self.outgoing.values_mut().filter_map(|link| match link {
            Outgoing::Connected(stream) => Some(stream),
            Outgoing::Connecting(..) => None,
        });
        outgoing.chain(self.incoming.values_mut()).fold(false, |has_unsent, stream| {
            stream.flush();
            has_unsent || stream.has_unsent()
        })
    }
}
