//! The bootstrap root. It tells each rank of an id its place in the [`tree`](super::tree), and sends
//! the rank table down that tree.
//!
//! A process has one root for all its ids on an interface. So an unused id, or one whose init has
//! failed, holds no thread and no file descriptor of its own.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::id::BootstrapHandle;
use super::rendezvous::Rendezvous;
use super::tree::Hello;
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
            let pause = if self.rendezvous_by_id.is_empty() { IDLE_INTERVAL } else { INTERVAL };
            self.acceptor.wait(self.rendezvous_by_id.values().flat_map(Rendezvous::sockets), pause);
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
        let secret_for = |hello: &Hello| self.secrets.get(&hello.name).copied();
        for (socket, hello) in self.acceptor.accept_authenticated(secret_for) {
            match self.failed.get(&hello.name) {
                Some((error, _)) => Rendezvous::refuse(socket, error),
                None => self.rendezvous_by_id.entry(hello.name).or_default().admit(socket, &hello),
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
