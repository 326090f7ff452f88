//! A rank's side of the bootstrap: it takes its place in the tree, and passes messages up and down
//! until it has the rank table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use bytemuck::Zeroable;
use socket2::SockAddr;

use super::id::{BootstrapHandle, digest};
use super::rank_table::{RankInfo, RankTable};
use super::root::start_root_on_rank_0;
use super::timer::{INIT_STEP, InitWait, WaitTimer, name_ranks};
use super::tree::{
    Children, Contact, FAILED, FAN_OUT, Hello, JOINED, JoinRequest, MISSING, PARENT, Purpose,
    RANK_TABLE, events_of,
};
use super::{AbortCheck, UniqueId, died_during_init, version_error};
use crate::log::{Subsystem, info};
use crate::net::{self, Acceptor, ConnectError, Connector, Framed, interface};
use crate::os::fork::CloseOnFork;
use crate::types::Context;
use crate::{Config, Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(100);
/// The root knows which ranks are missing, so its timeout should come first.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(1);
/// For how long an unreachable root is retried, as in NCCL. The limit is short since its address
/// may be wrong.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// Returns the rank table. With several nodes, also the socket on which this rank listens.
pub(crate) fn join(
    handle: &BootstrapHandle,
    rank: usize,
    size: usize,
    config: &Config,
    abort_check: AbortCheck,
) -> Result<(RankTable, Option<CloseOnFork>)> {
    let ip = own_ip(handle, config)?;
    let socket = ip.map(net::listen_on_free_port).transpose()?;
    let request = JoinRequest {
        info: RankInfo::here(
            config.machine.as_deref(),
            socket.as_deref().and_then(net::address_of).into(),
        )?,
        rank: rank as u32,
        size: size as u32,
        timeout_ms: config.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        settings: digest(&[config.wire_settings().as_bytes()]),
    };
    if rank == 0 && handle.root_is_on_rank_0 != 0 {
        start_root_on_rank_0(handle)?;
    }
    let mut contact = Contact { rank: rank as u32, ..Contact::zeroed() };
    let may_have_children = size > FAN_OUT || config.secondary_root.is_some();
    let listeners = if may_have_children { contact.listen(ip)? } else { Vec::new() };
    let timer = WaitTimer::start(handle.name, rank, config.warn_interval);
    let mut joiner = Joiner { handle, contact, wait: InitWait { timer, config, abort_check } };
    let parent = joiner.find_parent(size)?;
    joiner.wait.timer = WaitTimer::start(handle.name, rank, config.warn_interval);
    let reply = joiner.relay(parent, Acceptor::new(listeners), &request)?;

    let (comm_hash, ranks) = reply
        .split_first_chunk()
        .filter(|(_, ranks)| ranks.len() == size * size_of::<RankInfo>())
        .ok_or_else(version_error)?;
    let table = RankTable::new(
        *comm_hash,
        handle.secret,
        rank,
        ranks.chunks_exact(size_of::<RankInfo>()).map(bytemuck::pod_read_unaligned),
    );
    if !table.is_multi_node() {
        return Ok((table, None));
    }
    match table.rank_without_address() {
        Some(rank) => {
            Err(Error::usage(format!("rank {rank} has no network address; set NCCL_SOCKET_IFNAME")))
        }
        None => Ok((table, socket)),
    }
}

/// The address at which ranks of other nodes can reach this one, if there may be any.
fn own_ip(handle: &BootstrapHandle, config: &Config) -> Result<Option<IpAddr>> {
    match (config.interfaces.as_deref(), handle.address.get()) {
        (None, Some(root)) => match source_of_route_to(root) {
            Err(error) if net::is_out_of_files(&error) => Err(error).context("looking up a route"),
            source => Ok(source.ok()),
        },
        (None, None) if config.machine.is_none() => Ok(None),
        _ => interface::choose(config),
    }
}

/// Connecting a datagram socket looks up the route, and sends nothing.
fn source_of_route_to(address: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address).and_then(|()| socket.local_addr()).map(|own| own.ip())
}

struct Joiner<'a> {
    handle: &'a BootstrapHandle,
    contact: Contact,
    wait: InitWait<'a>,
}

struct Parent {
    stream: Framed,
    /// `None` for the root.
    rank: Option<usize>,
}

/// The outer error ends the init, and the inner one only this attempt.
type Connected = Result<std::result::Result<Framed, ConnectError>>;

impl Joiner<'_> {
    fn find_parent(&mut self, size: usize) -> Result<Parent> {
        let mut assigned = self.ask_secondary_root()?;
        if assigned.is_none() && size > FAN_OUT {
            let mut stream = self.connect_to_root(Purpose::Place)?;
            assigned = self.read_parent(&mut stream)?;
            if assigned.is_none() {
                return Ok(Parent { stream, rank: None });
            }
        }
        // The root takes a rank whose parent cannot be reached. If that has died, the root says so.
        if let Some(parent) = assigned {
            let hello = Hello::new(self.handle, Purpose::Attach, self.contact, 0);
            if let Ok(stream) = self.connect(self.handle, parent, &hello, Duration::ZERO)? {
                return Ok(Parent { stream, rank: Some(parent.rank as usize) });
            }
        }
        Ok(Parent { stream: self.connect_to_root(Purpose::Attach)?, rank: None })
    }

    /// That root only takes load off the first, so the init goes on without it.
    fn ask_secondary_root(&mut self) -> Result<Option<Contact>> {
        let Some(root) = &self.wait.config.secondary_root else { return Ok(None) };
        let handle = UniqueId::from_bytes(&root.id)?.handle();
        let hello = Hello::new(&handle, Purpose::PlaceAtSecondaryRoot, self.contact, root.ranks);
        let connected = self.connect(&handle, Contact::of_root(&handle), &hello, Duration::ZERO)?;
        Ok(connected.ok().and_then(|mut stream| self.read_parent(&mut stream).ok()?))
    }

    fn read_parent(&mut self, root: &mut Framed) -> Result<Option<Contact>> {
        loop {
            match root.receive().map_err(|_| root_died())? {
                Some((PARENT, contact)) => {
                    return Ok(bytemuck::try_pod_read_unaligned(&contact).ok());
                }
                Some(other) => return Err(error_in(other)),
                None => self.wait.check(&[])?,
            }
            net::wait_for_input([&root.socket], INTERVAL);
        }
    }

    /// Tries the Unix socket, and then TCP.
    fn connect(
        &mut self,
        handle: &BootstrapHandle,
        to: Contact,
        hello: &Hello,
        retry_time: Duration,
    ) -> Connected {
        let awaited: &[usize] = if handle.root_is_on_rank_0 != 0 { &[0] } else { &[] };
        let context = "connecting to the bootstrap root";
        let mut connect = |address: SockAddr| {
            let mut connector =
                Connector::new(address, handle.secret, hello).retrying_for(retry_time);
            loop {
                match connector.advance() {
                    Ok(Some(socket)) => return Ok(Ok(Framed::new(socket))),
                    Ok(None) => connector.pause(INTERVAL),
                    Err(ConnectError::Failed(error)) if net::is_out_of_files(&error) => {
                        return Err(error).context(context);
                    }
                    Err(failure) => return Ok(Err(failure)),
                }
                self.wait.check(awaited)?;
                // The root may be in this process, with no file descriptor left to accept the
                // connection.
                if self.wait.timer.elapsed() > TIMEOUT_MARGIN {
                    std::fs::File::open("/").context(context)?;
                }
            }
        };
        match (connect(net::local_address(to.socket))?, to.address.get()) {
            (Err(_), Some(address)) => connect(address.into()),
            (locally, _) => Ok(locally),
        }
    }

    fn connect_to_root(&mut self, purpose: Purpose) -> Result<Framed> {
        let (handle, rank) = (self.handle, self.contact.rank);
        let location = match handle.address.get() {
            Some(address) => format!("at {address}"),
            None => "on this node".to_owned(),
        };
        info!(Subsystem::Bootstrap, "Bootstrap: rank {rank} connects to the root {location}");
        let hello = Hello::new(handle, purpose, self.contact, 0);
        let retry_time = RETRY_TIME.min(self.wait.config.link_timeout);
        loop {
            let failure =
                match self.connect(handle, Contact::of_root(handle), &hello, retry_time)? {
                    Ok(stream) => return Ok(stream),
                    Err(failure) => failure,
                };
            let advice = match (&failure, handle.root_is_on_rank_0 != 0) {
                (ConnectError::AuthFailed, true) => "COMM_SECRET must be the same on all ranks",
                (_, true) => {
                    self.wait.check(&[0])?;
                    self.wait.timer.back_off();
                    continue;
                }
                (_, false) => {
                    "the id has been used, or the process that made it has ended, perhaps after an error"
                }
            };
            let message =
                format!("connecting to the bootstrap root {location}: {failure}; {advice}");
            return Err(Error::new(ErrorKind::System, message));
        }
    }

    /// Passes messages between the parent and the children. Returns the rank table's message.
    fn relay(
        &mut self,
        mut parent: Parent,
        mut acceptor: Acceptor,
        own: &JoinRequest,
    ) -> Result<Vec<u8>> {
        let (timeout, mut children) = (self.wait.config.timeout, Children::default());
        parent.stream.push(JOINED, &[bytemuck::bytes_of(own)]);
        let (kind, payload) = loop {
            (self.wait.abort_check)().and_then(|()| acceptor.check())?;
            for (socket, hello) in
                acceptor.accept_authenticated::<Hello>(|_| Some(self.handle.secret))
            {
                children.add(Framed::new(socket), hello.contact.rank as usize, false);
            }
            for (kind, payload) in children.receive() {
                parent.stream.push(kind, &[&payload]);
            }
            parent.stream.flush();
            match parent.stream.receive() {
                Ok(Some((MISSING, names))) => {
                    children.tell_missing(String::from_utf8_lossy(&names).into());
                    continue;
                }
                Ok(Some(last)) => break last,
                Ok(None) => {}
                Err(_) => {
                    break (
                        FAILED,
                        parent.rank.map_or_else(root_died, died_during_init).to_bytes(),
                    );
                }
            }
            if self.wait.timer.elapsed() > timeout.saturating_add(TIMEOUT_MARGIN) {
                let message = format!("the bootstrap root did not answer within {timeout:?}");
                break (FAILED, Error::new(ErrorKind::Timeout, message).to_bytes());
            }
            let missing = || children.missing.clone().unwrap_or_else(|| name_ranks(&[]));
            self.wait.timer.warn_if_due(INIT_STEP, missing);
            acceptor.wait(children.sockets().chain([events_of(&parent.stream)]), INTERVAL);
        };
        children.finish(kind, &payload);
        if kind == RANK_TABLE { Ok(payload) } else { Err(error_in((kind, payload))) }
    }
}

fn root_died() -> Error {
    Error::new(
        ErrorKind::Remote,
        format!("the process with the bootstrap root died during {INIT_STEP}"),
    )
}

fn error_in((kind, payload): (u8, Vec<u8>)) -> Error {
    Error::from_bytes(&payload).filter(|_| kind == FAILED).unwrap_or_else(version_error)
}
