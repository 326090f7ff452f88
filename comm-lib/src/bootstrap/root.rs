//! The bootstrap root. Each rank of an id sends it its address, and it sends all ranks the rank
//! table.
//!
//! A process has one root for all its ids on an interface. So an unused id, or one whose init has
//! failed, holds no thread and no file descriptor of its own.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::id::BootstrapHandle;
use super::rank_table::RankInfo;
use super::timer::{INIT_STEP, timeout_error};
use crate::net::{self, Acceptor, Secret};
use crate::os::fork::{CloseOnFork, PerProcess};
use crate::os::thread;
use crate::types::Context;
use crate::{Error, Result, log};

const INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// For how long late ranks are told why the init failed.
const FAILURE_RETENTION: Duration = Duration::from_secs(60);

type Name = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct JoinRequest {
    pub name: Name,
    pub info: RankInfo,
    pub rank: u32,
    pub size: u32,
    pub timeout_ms: u64,
    pub settings: [u8; 16],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct ReplyHeader {
    /// [`RANK_TABLE`], [`MISSING`] or [`FAILED`].
    pub kind: u32,
    pub length: u32,
}

/// The communicator's hash and each rank's `RankInfo` follow.
pub(super) const RANK_TABLE: u32 = 0;
/// The ranks that have not joined follow, as `u32`s, and then another reply.
pub(super) const MISSING: u32 = 1;
/// An error follows, as [`Error::to_bytes`] writes it.
pub(super) const FAILED: u32 = 2;

/// Passes new ids to a running root.
struct RootHandle {
    addresses: (Name, Option<SocketAddr>),
    new_ids: Sender<BootstrapHandle>,
}

static ROOTS: PerProcess<HashMap<Option<IpAddr>, RootHandle>> = PerProcess::new();

/// Makes an id, and starts a root for it if none is running. Without `ip` it serves only this node.
pub(crate) fn new_id_with_root(ip: Option<IpAddr>) -> Result<BootstrapHandle> {
    let (name, secret, mut roots) = (net::random()?, net::random()?, ROOTS.lock());
    if let Some(root) = roots.get(&ip) {
        let handle = BootstrapHandle::new(name, secret, root.addresses, false);
        if root.new_ids.send(handle).is_ok() {
            return Ok(handle);
        }
    }
    let socket = ip.map(net::listen_on_free_port).transpose()?;
    let addresses = (net::random()?, socket.as_deref().and_then(net::address_of));
    let (handle, (new_ids, received)) =
        (BootstrapHandle::new(name, secret, addresses, false), channel());
    Root::start(handle, socket, Some((ip, received)))?;
    roots.insert(ip, RootHandle { addresses, new_ids });
    Ok(handle)
}

/// Starts the root of an id that every rank has derived from the environment.
pub(super) fn start_root_on_rank_0(handle: &BootstrapHandle) -> Result<()> {
    let listen = |address: SocketAddr| {
        net::listen(&address.into()).context(&format!("rank 0 listening on {address}"))
    };
    Root::start(*handle, handle.address.get().map(listen).transpose()?, None)
}

struct Root {
    acceptor: Acceptor,
    /// The root's key in [`ROOTS`], and the new ids from there. `None` for a root on rank 0.
    shared: Option<(Option<IpAddr>, Receiver<BootstrapHandle>)>,
    /// The secret of each id that the root serves.
    secrets: HashMap<Name, Secret>,
    rendezvous_by_id: HashMap<Name, Rendezvous>,
    failed: HashMap<Name, (Error, Instant)>,
}

impl Root {
    fn start(
        first: BootstrapHandle,
        socket: Option<CloseOnFork>,
        shared: Option<(Option<IpAddr>, Receiver<BootstrapHandle>)>,
    ) -> Result<()> {
        let local = match net::listen(&net::local_address(first.socket)) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
                return Err(Error::usage("two callers joined as rank 0"));
            }
            root => root.context("listening for the ranks")?,
        };
        let root = Self {
            acceptor: Acceptor::new([local].into_iter().chain(socket).collect()),
            shared,
            secrets: [(first.name, first.secret)].into(),
            rendezvous_by_id: HashMap::new(),
            failed: HashMap::new(),
        };
        thread::spawn(c"comm-bootstrap", move || root.serve())
    }

    fn serve(mut self) {
        let mut has_warned = false;
        loop {
            self.acceptor.wait(if self.rendezvous_by_id.is_empty() {
                IDLE_INTERVAL
            } else {
                INTERVAL
            });
            self.accept_authenticated();
            if let Err(error) = self.acceptor.check()
                && !std::mem::replace(&mut has_warned, true)
            {
                log::warn_always(format_args!("the bootstrap root: {error}"));
            }
            let ended = self.take_ended();
            let reply =
                || ended.into_iter().for_each(|(rendezvous, outcome)| rendezvous.reply(outcome));
            if self.unregister_if_idle() {
                // Closed first, since a rank that has its reply may start a new root at the same
                // address.
                drop(self);
                return reply();
            }
            reply();
        }
    }

    fn take_new_ids(&mut self) {
        let new = self.shared.iter().flat_map(|(_, new_ids)| new_ids.try_iter());
        self.secrets.extend(new.map(|handle| (handle.name, handle.secret)));
    }

    fn accept_authenticated(&mut self) {
        self.take_new_ids();
        for (socket, request) in self
            .acceptor
            .accept_authenticated(|request: &JoinRequest| self.secrets.get(&request.name).copied())
        {
            let pending =
                PendingRank { socket, request, arrived: Instant::now(), present_at_last_reply: 0 };
            match self.failed.get(&request.name) {
                Some((error, _)) => pending.reply_with_error(error),
                None => self.rendezvous_by_id.entry(request.name).or_default().0.push(pending),
            }
        }
    }

    /// Removes the finished rendezvous. Each comes with its communicator's hash, or its error.
    fn take_ended(&mut self) -> Vec<(Rendezvous, Result<Name>)> {
        let mut ended = Vec::new();
        for (name, mut rendezvous) in std::mem::take(&mut self.rendezvous_by_id) {
            let outcome = match self.acceptor.check().and_then(|()| rendezvous.is_complete()) {
                Ok(false) => {
                    self.rendezvous_by_id.insert(name, rendezvous);
                    continue;
                }
                // A derived id serves one communicator after another, so each needs a new hash.
                Ok(true) if self.shared.is_none() => net::random(),
                outcome => outcome.map(|_| name),
            };
            match &outcome {
                Err(error) if self.shared.is_some() => {
                    _ = self.failed.insert(name, (error.clone(), Instant::now()))
                }
                _ => _ = self.secrets.remove(&name),
            }
            ended.push((rendezvous, outcome));
        }
        for (name, _) in
            self.failed.extract_if(|_, (_, failed)| failed.elapsed() > FAILURE_RETENTION)
        {
            self.secrets.remove(&name);
        }
        ended
    }

    fn unregister_if_idle(&mut self) -> bool {
        if let Some(&(ip, _)) = self.shared.as_ref().filter(|_| self.secrets.is_empty()) {
            let mut roots = ROOTS.lock();
            self.take_new_ids();
            if self.secrets.is_empty() {
                roots.remove(&ip);
            }
        }
        self.secrets.is_empty()
    }
}

struct PendingRank {
    socket: CloseOnFork,
    request: JoinRequest,
    arrived: Instant,
    /// How many ranks had joined when this rank was last told which are missing.
    present_at_last_reply: usize,
}

impl PendingRank {
    /// A failed write is ignored: the other ranks detect a rank that has died.
    fn reply(&self, kind: u32, payload: &[u8]) {
        let header = ReplyHeader { kind, length: payload.len() as u32 };
        let _ = net::write_short(&self.socket, &[bytemuck::bytes_of(&header), payload].concat());
    }

    fn reply_with_error(&self, error: &Error) {
        self.reply(FAILED, &error.to_bytes());
    }
}

/// The ranks that have joined one id. There is at least one.
#[derive(Default)]
struct Rendezvous(Vec<PendingRank>);

impl Rendezvous {
    fn is_complete(&mut self) -> Result<bool> {
        let pending_ranks = &mut self.0;
        pending_ranks.sort_by_key(|pending| pending.request.rank);
        pending_ranks
            .windows(2)
            .try_for_each(|pair| check_compatible(&pair[0].request, &pair[1].request))?;
        let (present, size) = (pending_ranks.len(), pending_ranks[0].request.size);
        if present == size as usize {
            return Ok(true);
        }
        let is_missing = |rank: &u32| {
            pending_ranks.binary_search_by_key(rank, |pending| pending.request.rank).is_err()
        };
        let missing: Vec<_> = (0..size).filter(is_missing).collect();
        for pending in pending_ranks {
            let timeout = Duration::from_millis(pending.request.timeout_ms);
            if pending.arrived.elapsed() > timeout {
                return Err(timeout_error(
                    &Vec::from_iter(missing.iter().map(|rank| *rank as usize)),
                    INIT_STEP,
                    timeout,
                ));
            }
            if net::read_some(&pending.socket, &mut [0]).is_err() {
                return Err(super::died_during_init(pending.request.rank as usize));
            }
            if pending.present_at_last_reply != present && pending.arrived.elapsed() > 2 * INTERVAL
            {
                pending.present_at_last_reply = present;
                pending.reply(MISSING, bytemuck::cast_slice(&missing));
            }
        }
        Ok(false)
    }

    fn reply(mut self, outcome: Result<Name>) {
        let ranks: Vec<_> = self.0.iter().map(|pending| pending.request.info).collect();
        let rank_table =
            outcome.map(|comm_hash| [&comm_hash, bytemuck::cast_slice(&ranks)].concat());
        // Ranks in the root's own process come last, since one may exit as soon as it has its
        // reply.
        self.0.sort_by_key(|pending| pending.request.info.process.is_current());
        for pending in &self.0 {
            match &rank_table {
                Ok(rank_table) => pending.reply(RANK_TABLE, rank_table),
                Err(error) => pending.reply_with_error(error),
            }
        }
    }
}

fn check_compatible(first: &JoinRequest, second: &JoinRequest) -> Result<()> {
    let (one, other) = (first.rank, second.rank);
    Err(Error::usage(if first.size != second.size {
        format!("rank {one} expects {} ranks, but rank {other} expects {}", first.size, second.size)
    } else if one == other {
        format!("two callers joined as rank {one}")
    } else if first.settings != second.settings {
        format!("ranks {one} and {other} differ in NCCL_PROTO, NCCL_ALGO or a threshold")
    } else {
        return Ok(());
    }))
}
