//! TCP between nodes. A message is its signature and then its bytes, which go straight from and to
//! the callers' buffers.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::sync::Arc;

use rustix::event::PollFlags;
use socket2::Socket;

use super::{Connection, Data, Link, Polled, Progress, Request, Transport, TransportError};
use crate::collective::Signature;
use crate::log::{Subsystem, info};
use crate::net::{ConnectError, Connector, nothing_if_busy};
use crate::os::fork::CloseOnFork;
use crate::os::memory::{Input, Output};

const HEADER: usize = size_of::<Signature>();

pub(super) struct Tcp;

impl Transport for Tcp {
    fn name(&self) -> &str {
        "TCP"
    }

    fn listen(&self, link: Link) -> Box<dyn Connection> {
        Box::new(Receiver { link, socket: None, header: [0; _] })
    }

    fn connect(&self, link: Link) -> Box<dyn Connection> {
        Box::new(Sender { link, connector: None, socket: None })
    }
}

struct Sender {
    link: Link,
    connector: Option<Box<Connector>>,
    socket: Option<Arc<CloseOnFork>>,
}

struct Receiver {
    link: Link,
    socket: Option<CloseOnFork>,
    header: [u8; HEADER],
}

/// Advances `connector`, which connects to the listener of the link's peer.
pub(super) fn advance_connector(
    Link { comm, peer, .. }: &Link,
    connector: &mut Connector,
) -> Result<Option<CloseOnFork>, TransportError> {
    connector.advance().map_err(|error| match error {
        ConnectError::Failed(_) if !comm.is_gone(*peer) => {
            TransportError::Failed(comm.connect_error(*peer, error))
        }
        _ => TransportError::Closed(io::Error::other(error)),
    })
}

/// Counts the result of one read or write.
fn advance(request: &mut Request, moved: io::Result<usize>, data_bytes: usize) -> Polled {
    if matches!(moved, Ok(0)) {
        return Err(TransportError::Closed(io::ErrorKind::UnexpectedEof.into()));
    }
    match nothing_if_busy(moved).map_err(TransportError::Closed)? {
        0 => Ok(Progress::Blocked),
        moved => request.advance_to(request.done + moved, HEADER + data_bytes),
    }
}

impl Sender {
    fn connect(&mut self) -> Polled {
        let Link { ref comm, peer, domain, kind } = self.link;
        let connector =
            self.connector.get_or_insert_with(|| Box::new(comm.connector(peer, domain, kind)));
        let Some(socket) = advance_connector(&self.link, connector)? else {
            return Ok(Progress::Blocked);
        };
        let address = comm.address(peer);
        info!(Subsystem::Net, "rank {} connected to rank {peer} at {address}", comm.rank);
        self.connector = None;
        comm.close_when_leaving(self.socket.insert(socket.into()));
        Ok(Progress::Moved)
    }

    fn write(&mut self, request: &mut Request, data: Input) -> Polled {
        let Some(socket) = &self.socket else { return self.connect() };
        let (header, done) = (bytemuck::bytes_of(&request.header.signature), request.done);
        let moved = data.with_slice(|data| {
            let rest = [&header[done.min(HEADER)..], &data[done.saturating_sub(HEADER)..]];
            socket.send_vectored_with_flags(&rest.map(IoSlice::new), libc::MSG_NOSIGNAL)
        });
        advance(request, moved, data.len())
    }
}

impl Connection for Sender {
    fn test(&mut self, request: &mut Request) -> Polled {
        let Data::Send(data) = request.data else { unreachable!("a sender's request") };
        self.write(request, data)
    }

    fn awaited(&self) -> Option<(&CloseOnFork, PollFlags)> {
        match &self.socket {
            Some(socket) => Some((socket, PollFlags::OUT)),
            None => Some((self.connector.as_ref()?.socket()?, PollFlags::IN)),
        }
    }

    fn cancel(&mut self) {
        self.connector = None;
    }
}

impl Receiver {
    fn accept(&mut self) -> Polled {
        let Link { ref comm, peer, domain, kind } = self.link;
        self.socket = comm.take_connection(peer, domain, kind).map_err(TransportError::Failed)?;
        Ok(if self.socket.is_some() { Progress::Moved } else { Progress::Blocked })
    }

    fn read(&mut self, request: &mut Request, data: Output) -> Polled {
        let Some(socket) = &self.socket else { return self.accept() };
        let (header, done) = (&mut self.header, request.done);
        let moved = data.with_slice(|data| {
            let rest = [&mut header[done.min(HEADER)..], &mut data[done.saturating_sub(HEADER)..]];
            (socket as &Socket).read_vectored(&mut rest.map(IoSliceMut::new))
        });
        let progress = advance(request, moved, data.len())?;
        if request.done >= HEADER {
            request.check(bytemuck::pod_read_unaligned(header))?;
        }
        Ok(progress)
    }
}

impl Connection for Receiver {
    fn test(&mut self, request: &mut Request) -> Polled {
        let Data::Receive(data) = request.data else { unreachable!("a receiver's request") };
        self.read(request, data)
    }

    fn awaited(&self) -> Option<(&CloseOnFork, PollFlags)> {
        Some((self.socket.as_ref()?, PollFlags::IN))
    }

    fn detects_end(&self) -> bool {
        self.socket.is_some()
    }
}
