//! The state of one communicator that every back end watches: how far each rank has come, and
//! which have failed, died or left.
//!
//! | A rank has | When it |
//! |---|---|
//! | left | has aborted, revoked or destroyed the communicator, or has exited |
//! | ended | has destroyed it, exited or died, and so cannot take part in a shrink |
//! | gone | has left, died or become unreachable. To a call that needs it, it is *lost* |
//! | given up | has failed a collective because of a lost rank |

mod failures;
mod header;
mod heartbeat;
mod liveness_lock;
mod status;
mod status_file;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::bootstrap::{AbortCheck, RankTable, SegmentExchange, WaitTimer, version_error};
use crate::net::{ConnectError, ConnectionId, ConnectionKind, Connector};
use crate::os::fork::{CloseOnFork, ForkGeneration};
use crate::os::memory::{Mapping, anonymous_file};
use crate::os::thread::BackgroundThread;
use crate::types::Context;
use crate::{Config, Error, ErrorKind, Result, os};
use header::{Failure, Header};
use heartbeat::Heartbeats;
use liveness_lock::LivenessLock;
pub(crate) use status::{Domain, Wait};
use status::{RankState, RankStatus};
pub(crate) use status_file::StatusFile;

const MONITOR_INTERVAL: Duration = Duration::from_millis(100);
/// A node's segment has the GPU back end's wait flags, a [`Header`], the registered buffers of
/// each local rank, and then the transport's buffers. The first two have this size each, which is a
/// multiple of any page size.
const PART_BYTES: usize = 64 << 10;
pub(crate) const REGISTRATION_BYTES: usize = 24 * PART_BYTES;
const _: () = assert!(size_of::<Header>() <= PART_BYTES);

pub(crate) struct CommState {
    pub rank: usize,
    pub size: usize,
    timeout_ns: AtomicU64,
    warn_interval: Duration,
    pub link_timeout: Duration,
    pub rank_table: RankTable,
    segment: OwnedFd,
    header: Mapping,
    /// By rank: its index among this node's ranks, if it is one of them.
    local_ranks: Vec<Option<usize>>,
    remote_statuses: Vec<RankStatus>,
    liveness_lock: Option<LivenessLock>,
    generation: ForkGeneration,
    heartbeats: Heartbeats,
    waits: Mutex<Vec<Wait>>,
    error: OnceLock<Error>,
    first_loss: OnceLock<Error>,
    is_aborted: AtomicBool,
}

/// Keeps a [`Wait`] on the list that the status file shows.
pub(crate) struct WaitGuard<'a>(&'a CommState, Wait);

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.remove_wait(&self.1);
    }
}

impl CommState {
    /// Shares this node's segment, and connects to the other nodes' ranks. `transport_bytes` gives
    /// the size of the transport's part for a number of local ranks.
    pub fn connect(
        rank_table: RankTable,
        transport_bytes: fn(usize) -> usize,
        config: &Config,
        abort_check: AbortCheck,
    ) -> Result<Arc<Self>> {
        let (rank, size) = (rank_table.rank, rank_table.size());
        let locals: Vec<_> = rank_table.ranks_on_node_of(rank).collect();
        let local_ranks: Vec<_> = (0..size).map(|peer| locals.binary_search(&peer).ok()).collect();
        let bytes =
            2 * PART_BYTES + locals.len() * REGISTRATION_BYTES + transport_bytes(locals.len());
        let mut exchange = SegmentExchange::new(&rank_table, config, abort_check);
        let segment = if rank == locals[0] { anonymous_file(bytes) } else { exchange.receive() }?;
        if rustix::fs::fstat(&segment).context("examining shared memory")?.st_size as usize != bytes
        {
            return Err(version_error());
        }
        let header = Mapping::new(&segment, PART_BYTES, size_of::<Header>())?;
        if rank == locals[0] {
            let publish =
                |error: &Error| header.at::<Header>(0).failure.write(&error.for_peers(rank));
            exchange.serve(&segment).inspect_err(publish)?;
        }
        let comm = Arc::new(Self {
            rank,
            size,
            timeout_ns: AtomicU64::default(),
            warn_interval: config.warn_interval,
            link_timeout: config.link_timeout,
            liveness_lock: local_ranks[rank]
                .map_or(Ok(None), |own| LivenessLock::hold(&segment, own))?,
            rank_table,
            segment,
            header,
            local_ranks,
            remote_statuses: (0..size).map(|_| RankStatus::default()).collect(),
            heartbeats: Heartbeats::default(),
            generation: ForkGeneration::current(),
            waits: Mutex::default(),
            error: OnceLock::new(),
            first_loss: OnceLock::new(),
            is_aborted: AtomicBool::new(false),
        });
        comm.set_timeout(config.timeout);
        if comm.liveness_lock.is_some() {
            comm.status(rank).set_state(RankState::Running);
        }
        failures::leave_at_exit(&comm);
        comm.heartbeats.connect(&comm, config, abort_check).map_err(|error| comm.fail(error))?;
        Ok(comm)
    }

    /// Starts the thread that exchanges heartbeats and updates the status file, if either is
    /// needed.
    pub fn monitor(
        self: &Arc<Self>,
        mut file: Option<StatusFile>,
    ) -> Result<Option<BackgroundThread>> {
        let (is_needed, comm) = (file.is_some() || self.is_multi_node(), self.clone());
        let step = move || {
            comm.heartbeats.exchange(&comm);
            if let Some(file) = &mut file {
                let waits: Vec<_> =
                    comm.waits().iter().map(|wait| (*wait, comm.ranks_not_entered(wait))).collect();
                // A full disk must not stop the communication.
                let _ = file.update(&waits, comm.check().and_then(|()| comm.check_losses()).err());
            }
            MONITOR_INTERVAL
        };
        is_needed.then(|| BackgroundThread::start(c"comm-monitor", step)).transpose()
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
        self.local_ranks[rank]
    }

    pub fn local_size(&self) -> usize {
        self.local_ranks.iter().flatten().count()
    }

    /// Peers get `address` from a connection of the kind [`ConnectionKind::Address`].
    pub fn publish_address(&self, address: Vec<u8>) {
        self.rank_table.listener.iter().for_each(|listener| listener.publish(address.clone()));
    }

    pub fn is_multi_node(&self) -> bool {
        self.rank_table.listener.is_some()
    }

    pub fn shares_process_with(&self, peer: usize) -> bool {
        self.local_rank(peer).is_some()
            && self.rank_table.ranks[self.rank].process == self.rank_table.ranks[peer].process
    }

    #[inline]
    fn status(&self, rank: usize) -> &RankStatus {
        match self.local_rank(rank) {
            Some(local) => &self.header.at::<Header>(0).ranks[local],
            None => &self.remote_statuses[rank],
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

    fn registrations_bytes(&self) -> usize {
        self.local_ranks.iter().flatten().count() * REGISTRATION_BYTES
    }

    pub fn map_registrations(&self) -> Result<Mapping> {
        Mapping::new(&self.segment, 2 * PART_BYTES, self.registrations_bytes())
    }

    pub fn map_transport(&self, offset: usize, bytes: usize) -> Result<Mapping> {
        Mapping::new(&self.segment, 2 * PART_BYTES + self.registrations_bytes() + offset, bytes)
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
        self.rank_table.ranks[remote]
            .address
            .get()
            .expect("joining checked that every rank has one")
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
        self.heartbeats.add_data_stream(socket);
        if self.status(self.rank).state() == RankState::Left {
            self.heartbeats.end_data_streams();
        }
    }

    /// The receiving end of a connection from `remote`, once the listener has accepted it.
    pub fn take_connection(
        &self,
        remote: usize,
        domain: Domain,
        kind: ConnectionKind,
    ) -> Result<Option<CloseOnFork>> {
        self.rank_table
            .listener
            .as_ref()
            .map_or(Ok(None), |listener| listener.take(&self.connection_id(remote, domain, kind)))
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

    /// For a rank of another node, a count that grows while its heartbeats arrive.
    pub fn heartbeats_received(&self, peer: usize) -> Option<u32> {
        self.local_rank(peer)
            .is_none()
            .then(|| self.status(peer).heartbeats_received.load(Ordering::Acquire))
    }

    /// Set once `rank` has closed its mappings of its peers' GPU memory.
    pub fn has_unmapped(&self, rank: usize) -> &AtomicBool {
        &self.status(rank).has_unmapped
    }

    #[inline]
    pub fn enter(&self, domain: Domain, number: u64) {
        self.status(self.rank).entered[domain as usize].store(number, Ordering::Relaxed);
    }

    /// The ranks that a call needs and that are not known to have entered it.
    pub fn ranks_not_entered(&self, wait: &Wait) -> Vec<usize> {
        let is_behind = |peer: &usize| {
            self.status(*peer).entered[wait.domain as usize].load(Ordering::Relaxed) < wait.number
        };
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
