//! The state of one communicator that every back end watches: how far each rank has come, and
//! which have failed, died or left.
//!
//! | A rank has | When it |
//! |---|---|
//! | left | has aborted, revoked or destroyed the communicator, or has exited |
//! | ended | has destroyed it, exited or died, and so cannot take part in a shrink |
//! | gone | has left, died or become unreachable. To a call that needs it, it is *lost* |
//! | given up | has failed a collective because of a lost rank |
//!
//! The ranks of a node publish all this in shared memory, and nodes learn it by [`gossip`].

mod failures;
mod gossip;
mod header;
mod links;
mod liveness_lock;
mod membership;
mod neighbours;
mod status;
mod status_file;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::bootstrap::{
    AbortCheck, InitWait, RankTable, SegmentExchange, WaitTimer, version_error,
};
use crate::net::{ConnectError, ConnectionId, ConnectionKind, Connector};
use crate::os::fork::{CloseOnFork, ForkGeneration};
use crate::os::memory::{Mapping, anonymous_file};
use crate::os::monitor::Watch;
use crate::types::Context;
use crate::{Config, Error, ErrorKind, Result, os};
use header::{Failure, Header, LocalStatus};
use links::Links;
use liveness_lock::LivenessLock;
use membership::Membership;
pub(crate) use status::{Domain, Wait};
use status::{FirstFailing, RankState, RankStatus};
pub(crate) use status_file::StatusFile;

const STATUS_FILE_INTERVAL: Duration = Duration::from_millis(100);
/// A node's segment has the GPU back end's wait flags, a [`Header`], the registered buffers of
/// each local rank, and then the transport's buffers. Each of these starts at a multiple of this
/// size, which is a multiple of any page size.
const PART_BYTES: usize = 64 << 10;
pub(crate) const REGISTRATION_BYTES: usize = 24 * PART_BYTES;

/// How a communicator comes to be.
pub(crate) enum Origin<'a> {
    /// With the socket on which the rank listens, if there are several nodes.
    Join(Option<CloseOnFork>),
    /// All ranks of this parent have just taken part in a collective.
    Split(&'a CommState),
    /// Each rank begins it alone, so after a timeout it may try again.
    Shrink(&'a CommState),
}

pub(crate) struct CommState {
    pub rank: usize,
    pub size: usize,
    timeout_ns: AtomicU64,
    warn_interval: Duration,
    pub link_timeout: Duration,
    pub rank_table: Arc<RankTable>,
    segment: OwnedFd,
    header: Mapping,
    /// Where this rank's status is in the header.
    own_status: usize,
    liveness_lock: Option<LivenessLock>,
    generation: ForkGeneration,
    /// Present if the ranks are on several nodes.
    membership: Option<Membership>,
    /// The part of the header's that is due to this rank, and that it tells other nodes.
    own_first_failing: FirstFailing,
    waits: Mutex<Vec<Wait>>,
    error: OnceLock<Error>,
    first_loss: OnceLock<Error>,
    is_aborted: AtomicBool,
}

fn registrations_offset(local_size: usize) -> usize {
    PART_BYTES + Header::status_offset(local_size).next_multiple_of(PART_BYTES)
}

fn transport_offset(local_size: usize) -> usize {
    registrations_offset(local_size) + local_size * REGISTRATION_BYTES
}

fn join_gossip(
    table: &Arc<RankTable>,
    origin: Origin,
    config: &Config,
) -> Result<Option<Membership>> {
    let may_be_retried = matches!(origin, Origin::Shrink(_));
    let links = match origin {
        _ if !table.is_multi_node() => None,
        Origin::Join(socket) => {
            let open = |socket| Links::open(socket, table.secret, config.link_timeout);
            socket.map(open).transpose()?.map(Arc::new)
        }
        Origin::Split(parent) | Origin::Shrink(parent) => {
            parent.membership.as_ref().map(|membership| membership.links.clone())
        }
    };
    Ok(links.map(|links| Membership::new(links, table.clone(), may_be_retried)))
}

/// Returns this node's segment, and a mapping of its header.
fn share_segment(
    table: &RankTable,
    transport_bytes: fn(usize) -> usize,
    config: &Config,
    abort_check: AbortCheck,
) -> Result<(OwnedFd, Mapping)> {
    let (local_size, is_first) = (table.locals().count(), table.nodes.index(table.rank) == 0);
    let bytes = transport_offset(local_size) + transport_bytes(local_size);
    let mut exchange = SegmentExchange::new(table, config, abort_check);
    let segment = if is_first { anonymous_file(bytes) } else { exchange.receive() }?;
    if rustix::fs::fstat(&segment).context("examining shared memory")?.st_size as usize != bytes {
        return Err(version_error());
    }
    let header = Mapping::new(&segment, PART_BYTES, Header::status_offset(local_size))?;
    if is_first {
        let publish =
            |error: &Error| header.at::<Header>(0).failure.write(&error.for_peers(table.rank));
        exchange.serve(&segment).inspect_err(publish)?;
    }
    Ok((segment, header))
}

/// Keeps a [`Wait`] on the list that the status file shows.
pub(crate) struct WaitGuard<'a>(&'a CommState, Wait);

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.remove_wait(&self.1);
    }
}

impl CommState {
    /// Shares this node's segment, and connects to this rank's neighbours. `transport_bytes` gives
    /// the size of the transport's part for a number of local ranks.
    pub fn connect(
        rank_table: RankTable,
        origin: Origin,
        transport_bytes: fn(usize) -> usize,
        config: &Config,
        abort_check: AbortCheck,
    ) -> Result<Arc<Self>> {
        let (rank, size, table) = (rank_table.rank, rank_table.size(), Arc::new(rank_table));
        let needs_all = !matches!(origin, Origin::Split(_));
        let (membership, local_rank) =
            (join_gossip(&table, origin, config)?, table.nodes.index(rank));
        let check = || abort_check().and(membership.as_ref().map_or(Ok(()), Membership::check));
        let (segment, header, liveness_lock) =
            share_segment(&table, transport_bytes, config, &check)
                .and_then(|(segment, header)| {
                    LivenessLock::hold(&segment, local_rank).map(|lock| (segment, header, lock))
                })
                .inspect_err(|error| {
                    membership.iter().for_each(|membership| membership.fail(error))
                })?;
        let comm = Arc::new(Self {
            rank,
            size,
            timeout_ns: AtomicU64::default(),
            warn_interval: config.warn_interval,
            link_timeout: config.link_timeout,
            rank_table: table,
            segment,
            header,
            own_status: Header::status_offset(local_rank),
            liveness_lock,
            generation: ForkGeneration::current(),
            membership,
            own_first_failing: bytemuck::Zeroable::zeroed(),
            waits: Mutex::default(),
            error: OnceLock::new(),
            first_loss: OnceLock::new(),
            is_aborted: AtomicBool::new(false),
        });
        comm.set_timeout(config.timeout);
        Domain::ALL.into_iter().for_each(|domain| comm.enter(domain, 0));
        if comm.liveness_lock.is_some() {
            comm.own_status().set_state(RankState::Running);
        }
        failures::leave_at_exit(&comm);
        if let Some(membership) = &comm.membership {
            let wait = InitWait { timer: comm.start_timer(), config, abort_check };
            membership.wait_for_neighbours(wait, needs_all).map_err(|error| comm.fail(error))?;
        }
        Ok(comm)
    }

    /// From now on, a rank that asks about this one after it has ended is told so.
    pub fn finish_init(&self) {
        self.membership
            .iter()
            .for_each(|it| it.gossip.may_be_retried.store(false, Ordering::Relaxed));
    }

    /// Has the monitor keep `file` up to date.
    pub fn watch_status(self: &Arc<Self>, mut file: StatusFile) -> Result<Watch> {
        let comm = self.clone();
        Watch::start(move |_| {
            let waits = comm.waits().clone().into_iter().filter(|wait| comm.ask_progress(wait));
            let waits = Vec::from_iter(waits.map(|wait| (wait, comm.ranks_not_entered(&wait))));
            // A full disk must not stop the communication.
            let _ = file.update(&waits, comm.check().and_then(|()| comm.check_losses()).err());
            Some(STATUS_FILE_INTERVAL)
        })
    }

    /// It is several centuries if there is no limit.
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns.load(Ordering::Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ns.store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    pub fn start_timer(&self) -> WaitTimer {
        WaitTimer::start(self.rank_table.comm_hash, self.rank, self.warn_interval)
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).filter(|peer| *peer != self.rank)
    }

    /// The index of `rank` among this node's ranks, if it is on this node.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> Option<usize> {
        self.rank_table.local_rank(rank)
    }

    pub fn local_size(&self) -> usize {
        self.rank_table.nodes.size(self.rank_table.nodes.part_of(self.rank))
    }

    /// Peers get `address` from a connection of the kind [`ConnectionKind::Address`].
    pub fn publish_address(&self, address: Vec<u8>) {
        self.membership.iter().for_each(|it| it.links.lock().listener.publish(address.clone()));
    }

    pub fn is_multi_node(&self) -> bool {
        self.membership.is_some()
    }

    pub fn shares_process_with(&self, peer: usize) -> bool {
        self.rank_table.process(peer) == self.rank_table.process(self.rank)
    }

    #[inline]
    fn own_status(&self) -> &RankStatus {
        &self.header.at::<LocalStatus>(self.own_status).0
    }

    fn status(&self, rank: usize) -> &RankStatus {
        match (self.local_rank(rank), &self.membership) {
            (None, Some(membership)) => &membership.gossip.statuses[rank],
            _ => {
                &self
                    .header
                    .at::<LocalStatus>(Header::status_offset(self.rank_table.nodes.index(rank)))
                    .0
            }
        }
    }

    #[inline]
    fn failure(&self) -> &Failure {
        &self.header.at::<Header>(0).failure
    }

    /// A mapping of its own, since the GPU may use it for longer than this state lives.
    pub fn map_wait_flags(&self) -> Result<Mapping> {
        Mapping::new(&self.segment, 0, PART_BYTES)
    }

    pub fn map_registrations(&self) -> Result<Mapping> {
        let ranks = self.local_size();
        Mapping::new(&self.segment, registrations_offset(ranks), ranks * REGISTRATION_BYTES)
    }

    pub fn map_transport(&self, offset: usize, bytes: usize) -> Result<Mapping> {
        Mapping::new(&self.segment, transport_offset(self.local_size()) + offset, bytes)
    }

    pub fn connection_id(&self, from: usize, domain: Domain, kind: ConnectionKind) -> ConnectionId {
        ConnectionId {
            comm: self.rank_table.comm_hash,
            from: from as u16,
            domain: domain as u8,
            kind: kind.index() as u8,
        }
    }

    pub fn address(&self, remote: usize) -> SocketAddr {
        self.rank_table.address(remote)
    }

    /// Opens a connection on which to send to a rank of another node.
    pub fn connector(&self, remote: usize, domain: Domain, kind: ConnectionKind) -> Connector {
        Connector::new(
            self.address(remote).into(),
            self.rank_table.secret,
            &self.connection_id(self.rank, domain, kind),
        )
        .retrying_for(self.link_timeout)
    }

    /// Has a data connection closed for writing when this rank leaves.
    pub fn close_when_leaving(&self, socket: &Arc<CloseOnFork>) {
        if let Some(membership) = &self.membership {
            membership.add_data_stream(socket);
            if self.own_status().state() == RankState::Left {
                membership.end_data_streams();
            }
        }
    }

    /// The receiving end of a connection from `remote`, once the listener has accepted it.
    pub fn take_connection(
        &self,
        remote: usize,
        domain: Domain,
        kind: ConnectionKind,
    ) -> Result<Option<CloseOnFork>> {
        let id = self.connection_id(remote, domain, kind);
        self.membership.as_ref().map_or(Ok(None), |it| it.links.lock().listener.take(&id))
    }

    pub fn connect_error(&self, remote: usize, error: ConnectError) -> Error {
        Error::new(
            ErrorKind::System,
            format!("connecting to rank {remote} at {}: {error}", self.address(remote)),
        )
    }

    /// A forked child holds a copy of its parent's communicator, but is not a rank of it.
    #[inline]
    pub fn is_inherited_by_fork(&self) -> bool {
        self.generation.is_stale()
    }

    #[inline]
    pub fn check_not_inherited(&self) -> Result<()> {
        match self.is_inherited_by_fork() {
            true => Err(Error::usage("a forked child cannot use its parent's communicator")),
            false => Ok(()),
        }
    }

    /// Set once `rank` has closed its mappings of its peers' GPU memory.
    pub fn has_unmapped(&self, rank: usize) -> &AtomicBool {
        &self.status(rank).has_unmapped
    }

    #[inline]
    pub fn enter(&self, domain: Domain, number: u64) {
        self.own_status().entered[domain as usize].store(number + 1, Ordering::Relaxed);
        if let Some(membership) = &self.membership {
            membership.gossip.entered[domain as usize].store(number + 1, Ordering::Release);
        }
    }

    /// How long a wait can last before it must [`ask_progress`](Self::ask_progress), in order to
    /// name the missing ranks in time.
    pub fn time_until_asking(&self) -> Duration {
        self.timeout().min(self.warn_interval) / 2
    }

    /// Has other nodes report whether their ranks have entered the call. Returns whether
    /// [`ranks_not_entered`](Self::ranks_not_entered) can be relied on yet.
    pub fn ask_progress(&self, wait: &Wait) -> bool {
        let membership = self.membership.as_ref().filter(|_| wait.peer.is_none());
        membership.is_none_or(|membership| membership.ask(wait.domain, wait.number))
    }

    /// The ranks that a call needs and that are not known to have entered it.
    pub fn ranks_not_entered(&self, wait: &Wait) -> Vec<usize> {
        let is_behind = |peer: &usize| !self.status(*peer).has_entered(wait.domain, wait.number);
        wait.peer.map_or_else(|| self.peers().filter(is_behind).collect(), |peer| vec![peer])
    }

    /// The ranks that have not entered the call, or else the `awaited` rank.
    pub fn missing_ranks(&self, wait: &Wait, awaited: usize) -> Vec<usize> {
        Some(self.ranks_not_entered(wait))
            .filter(|absent| !absent.is_empty())
            .unwrap_or(vec![awaited])
    }

    fn waits(&self) -> MutexGuard<'_, Vec<Wait>> {
        os::lock(&self.waits)
    }

    pub fn track_wait(&self, wait: Wait) -> WaitGuard<'_> {
        self.add_wait(wait);
        WaitGuard(self, wait)
    }

    pub fn add_wait(&self, wait: Wait) {
        self.waits().push(wait);
    }

    pub fn remove_wait(&self, wait: &Wait) {
        let mut waits = self.waits();
        if let Some(index) = waits.iter().position(|other| other == wait) {
            waits.remove(index);
        }
    }
}
