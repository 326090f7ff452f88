//! Sockets whose two ends authenticate each other with a shared secret.

mod acceptor;
mod connector;
mod framed;
mod handshake;
pub(crate) mod interface;
mod listener;

use std::io::{
    self,
    ErrorKind::{Interrupted, WouldBlock},
    Read,
};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockAddr, Socket, Type};

use crate::Result;
use crate::os::fork::CloseOnFork;
use crate::types::Context;
pub(crate) use acceptor::Acceptor;
pub(crate) use connector::{ConnectError, Connector};
pub(crate) use framed::Framed;
pub(crate) use handshake::Secret;
pub(crate) use listener::{ConnectionId, ConnectionKind, Listener};

/// A TCP address as plain bytes. Port 0 is none.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Address {
    ip: [u8; 16],
    port: [u8; 2],
}

impl From<Option<SocketAddr>> for Address {
    fn from(address: Option<SocketAddr>) -> Self {
        let Some(address) = address else { return Self::zeroed() };
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().to_be_bytes() }
    }
}

impl Address {
    pub fn get(self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.port);
        (port != 0).then(|| (Ipv6Addr::from(self.ip).to_canonical(), port).into())
    }
}

pub(crate) fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).context("getting random bytes")?;
    Ok(bytes)
}

/// An abstract Unix socket: it is in no file system, so it leaves nothing behind.
pub(crate) fn local_address(name: [u8; 16]) -> SockAddr {
    SockAddr::unix(format!("\0comm-lib/{:032x}", u128::from_be_bytes(name))).expect("a short name")
}

fn new_socket(address: &SockAddr) -> io::Result<CloseOnFork> {
    CloseOnFork::open(|| Socket::new(address.domain(), Type::STREAM.nonblocking(), None))
}

pub(crate) fn is_out_of_files(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Raises the soft limit on open files to the hard one. If that fails, a later error says so.
pub(crate) fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Whether the other node could not be reached, which may be temporary.
pub(crate) fn is_unreachable(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}

pub(crate) fn listen_on_free_port(ip: IpAddr) -> Result<CloseOnFork> {
    listen(&SocketAddr::new(ip, 0).into()).context(&format!("listening on {ip}"))
}

pub(crate) fn listen(address: &SockAddr) -> io::Result<CloseOnFork> {
    let socket = new_socket(address)?;
    if address.as_socket().is_some_and(|address| address.port() != 0) {
        socket.set_reuse_address(true)?;
    }
    socket.bind(address)?;
    socket.listen(4096)?;
    Ok(socket)
}

pub(crate) fn address_of(listener: &Socket) -> Option<SocketAddr> {
    listener.local_addr().ok()?.as_socket()
}

/// Whether the other end of a Unix socket belongs to another user.
fn is_other_user(socket: &Socket) -> bool {
    // rustix cannot read this from a peer in another PID namespace, whose process is given as 0.
    let peer = || getsockopt(socket, PeerCredentials).map(|peer| peer.uid());
    socket.local_addr().is_ok_and(|address| address.is_unix())
        && peer() != Ok(rustix::process::geteuid().as_raw())
}

/// Reads what has arrived, which may be nothing. The end of the stream is an error.
pub(crate) fn read_some(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    match socket.read(buffer) {
        Ok(0) if !buffer.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
        result => nothing_if_busy(result),
    }
}

pub(crate) fn nothing_if_busy(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(0),
        result => result,
    }
}

/// Writes a message so short that the socket's buffer has room for it.
pub(crate) fn write_short(socket: &Socket, message: &[u8]) -> io::Result<()> {
    match socket.send_with_flags(message, libc::MSG_NOSIGNAL)? {
        written if written == message.len() => Ok(()),
        _ => Err(io::ErrorKind::WriteZero.into()),
    }
}

/// Waits for at most `longest`, or until a signal. Returns whether one of `sockets` can be read.
pub(crate) fn wait_for_input<'a>(
    sockets: impl IntoIterator<Item = &'a CloseOnFork>,
    longest: Duration,
) -> bool {
    wait_for(sockets.into_iter().map(|socket| (socket, PollFlags::IN)), longest)
}

/// The same, for any events.
pub(crate) fn wait_for<'a>(
    sockets: impl IntoIterator<Item = (&'a CloseOnFork, PollFlags)>,
    longest: Duration,
) -> bool {
    let watch =
        |(socket, events): (&'a CloseOnFork, _)| PollFd::from_borrowed_fd(socket.as_fd(), events);
    let mut watched: Vec<_> = sockets.into_iter().map(watch).collect();
    poll(&mut watched, longest.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
}
