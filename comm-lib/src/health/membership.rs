//! A rank's part in the [gossip](super::gossip) of one communicator with several nodes.

use std::net::Shutdown;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::gossip::Gossip;
use super::links::Links;
use super::status::{Domain, RankState, Record};
use crate::bootstrap::{InitWait, RankTable, died_during_init, name_ranks};
use crate::os::fork::CloseOnFork;
use crate::os::lock;
use crate::{Error, Result};

const INIT_INTERVAL: Duration = Duration::from_millis(100);
/// By this time after a question, the ranks' answers count as complete.
const ANSWER_TIME: Duration = Duration::from_millis(200);
/// After a death during init, this is the time to learn of other deaths, and of their cause.
const INIT_GRACE: Duration = Duration::from_millis(400);

pub(super) struct Membership {
    pub links: Arc<Links>,
    pub gossip: Arc<Gossip>,
    /// The latest call about which this rank has asked, and when.
    questions: Mutex<[Option<(u64, Instant)>; Domain::ALL.len()]>,
    data_streams: Mutex<Vec<Weak<CloseOnFork>>>,
}

impl Membership {
    pub fn new(links: Arc<Links>, table: Arc<RankTable>, may_be_retried: bool) -> Self {
        let gossip = Arc::new(Gossip::new(table, may_be_retried));
        links.add(&gossip);
        Self { links, gossip, questions: Mutex::default(), data_streams: Mutex::default() }
    }

    pub fn check(&self) -> Result<()> {
        self.gossip.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until a death of this rank would be noticed, and it would hear of any other. Without
    /// `needs_all`, a rank that has ended is left to the first call to report.
    pub fn wait_for_neighbours(&self, mut wait: InitWait, needs_all: bool) -> Result<()> {
        let mut first_death = None;
        loop {
            let unlinked = self.links.wait_for_neighbours(&self.gossip, INIT_INTERVAL);
            self.check()?;
            let waited = wait.timer.elapsed();
            if let Some(error) = needs_all.then(|| self.deaths()).flatten() {
                if unlinked.is_none() || waited > *first_death.get_or_insert(waited) + INIT_GRACE {
                    return Err(error);
                }
                continue;
            }
            let Some(unlinked) = unlinked else { return Ok(()) };
            self.links.lock().listener.acceptor.check()?;
            let own_error = self.links.update(&self.gossip, |member| member.error.clone());
            own_error.flatten().map_or(Ok(()), Err)?;
            if waited < wait.config.timeout.min(wait.config.warn_interval) / 2
                || !self.ask(Domain::Host, 0)
            {
                (wait.abort_check)()?;
                continue;
            }
            let is_silent =
                |rank: &usize| !self.gossip.statuses[*rank].has_entered(Domain::Host, 0);
            let missing = Vec::from_iter((0..self.gossip.table.size()).filter(is_silent));
            wait.check(if missing.is_empty() { &unlinked } else { &missing })?;
        }
    }

    /// A rank that fails during init may be unable to say why, so all that are gone are named.
    fn deaths(&self) -> Option<Error> {
        let (table, state) = (&self.gossip.table, |rank: usize| self.gossip.statuses[rank].state());
        let is_dead = |rank: &usize| state(*rank).is_gone() && state(*rank) != RankState::Left;
        let dead = Vec::from_iter((0..table.size()).filter(is_dead));
        let (&first, others) = dead.split_first()?;
        let mut message = match state(first) {
            RankState::Unreachable => super::failures::unreachable(first),
            _ => died_during_init(first).to_string(),
        };
        if !others.is_empty() {
            message += &format!(", and so did {}", name_ranks(others));
        }
        // A firewall that rejects the connection looks like a dead rank, so the address is named.
        if let Some(rank) = self.links.update(&self.gossip, |member| member.refused).flatten() {
            message += &format!(": nobody listens at {}", table.address(rank));
        }
        Some(Error::lost(first, message))
    }

    /// Asks all ranks whether they have entered a collective. Returns whether they have had the
    /// time to answer.
    pub fn ask(&self, domain: Domain, number: u64) -> bool {
        match &mut lock(&self.questions)[domain as usize] {
            Some((asked, time)) if *asked >= number => time.elapsed() > ANSWER_TIME,
            question => {
                *question = Some((number, Instant::now()));
                let asked = &self.gossip.asked[domain as usize];
                self.links.update(&self.gossip, |_| asked.fetch_max(number + 1, Ordering::AcqRel));
                false
            }
        }
    }

    /// Tells the other nodes this rank's `own` state, with what `change` adds to the gossip.
    pub fn announce(&self, own: &Record, change: impl FnOnce(&Gossip)) {
        self.links.update(&self.gossip, |member| {
            change(&self.gossip);
            // The last record goes out with the news that is still unread.
            member.merge(&Record { has_ended: 0, ..*own });
        });
        if own.has_ended != 0 {
            self.links.remove(&self.gossip, own);
        }
    }

    /// For an init that fails before it has a [`CommState`](super::CommState).
    pub fn fail(&self, error: &Error) {
        let rank = self.gossip.table.rank;
        let publish = |gossip: &Gossip| _ = gossip.failure.set(error.for_peers(rank));
        self.announce(&Record::ended(rank, RankState::Left), publish);
    }

    pub fn add_data_stream(&self, socket: &Arc<CloseOnFork>) {
        lock(&self.data_streams).push(Arc::downgrade(socket));
    }

    /// Data may arrive long after the news that this rank has left, so receivers read until their
    /// connections end.
    pub fn end_data_streams(&self) {
        for socket in lock(&self.data_streams).iter().filter_map(Weak::upgrade) {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }
}
