//! A TCP connection between nodes. A message is its signature and then its bytes, which go straight
//! from and to the callers' buffers.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::sync::Arc;

use socket2::Socket;

use super::{Connection, Message, Polled, Progress, TransportError};
use crate::collective::Signature;
use crate::health::{CommState, Domain};
use crate::log::{Subsystem, info};
use crate::net::{ConnectError, ConnectionKind, Connector, nothing_if_busy};
use crate::os::fork::CloseOnFork;
use crate::os::memory::{Input, Output};

const HEADER: usize = size_of::<Signature>();

pub(super) struct TcpEnd {
    comm: Arc<CommState>,
    peer: usize,
    domain: Domain,
    kind: ConnectionKind,
    connector: Option<Connector>,
    socket: Option<Arc<CloseOnFork>>,
    received_header: [u8; HEADER],
}

impl TcpEnd {
    pub fn new(comm: Arc<CommState>, peer: usize, domain: Domain, kind: ConnectionKind) -> Self {
        Self { comm, peer, domain, kind, connector: None, socket: None, received_header: [0; _] }
    }

    fn connect(&mut self) -> Polled {
        let (comm, peer) = (&self.comm, self.peer);
        let connector =
            self.connector.get_or_insert_with(|| comm.connector(peer, self.domain, self.kind));
        let socket = connector.advance().map_err(|error| match error {
            ConnectError::Failed(_) if !comm.is_gone(peer) => {
                TransportError::Failed(comm.connect_error(peer, error))
            }
            _ => TransportError::Closed(io::Error::other(error)),
        })?;
        let Some(socket) = socket else { return Ok(Progress::Blocked) };
        info!(
            Subsystem::Net,
            "rank {} connected to rank {peer} at {}",
            comm.rank,
            comm.address(peer)
        );
        comm.close_when_leaving(self.socket.insert(socket.into()));
        Ok(Progress::Moved)
    }

    fn accept(&mut self) -> Polled {
        let socket = self.comm.take_connection(self.peer, self.domain, self.kind);
        self.socket = socket.map_err(TransportError::Failed)?.map(Arc::new);
        Ok(if self.socket.is_some() { Progress::Moved } else { Progress::Blocked })
    }
}

/// Counts the result of one read or write.
fn advance(message: &mut Message, moved: io::Result<usize>, data_bytes: usize) -> Polled {
    if matches!(moved, Ok(0)) {
        return Err(TransportError::Closed(io::ErrorKind::UnexpectedEof.into()));
    }
    match nothing_if_busy(moved).map_err(TransportError::Closed)? {
        0 => Ok(Progress::Blocked),
        moved => message.advance_to(message.done + moved, HEADER + data_bytes),
    }
}

impl Connection for TcpEnd {
    fn send(&mut self, message: &mut Message, data: Input) -> Polled {
        let Some(socket) = &self.socket else { return self.connect() };
        let (header, done) = (message.signature.0.to_le_bytes(), message.done);
        let moved = data.with_slice(|data| {
            let rest = [&header[done.min(HEADER)..], &data[done.saturating_sub(HEADER)..]];
            socket.send_vectored_with_flags(&rest.map(IoSlice::new), libc::MSG_NOSIGNAL)
        });
        advance(message, moved, data.len())
    }

    fn receive(&mut self, message: &mut Message, data: Output) -> Polled {
        let Some(socket) = &self.socket else { return self.accept() };
        let (header, done) = (&mut self.received_header, message.done);
        let moved = data.with_slice(|data| {
            let rest = [&mut header[done.min(HEADER)..], &mut data[done.saturating_sub(HEADER)..]];
            (socket as &Socket).read_vectored(&mut rest.map(IoSliceMut::new))
        });
        let progress = advance(message, moved, data.len())?;
        if message.done >= HEADER {
            message.check(Signature(u64::from_le_bytes(*header)))?;
        }
        Ok(progress)
    }

    fn cancel(&mut self) {
        self.connector = None;
    }

    fn detects_end(&self) -> bool {
        self.connector.is_none() && self.socket.is_some()
    }
}
