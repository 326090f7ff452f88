//! Passes a node's shared segment from its first rank to its other ranks, over a Unix socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::{SockAddr, Socket};

use super::id::digest;
use super::rank_table::RankTable;
use super::timer::{InitWait, WaitTimer};
use super::{AbortCheck, died_during_init};
use crate::net::{self, Acceptor, ConnectError, Connector};
use crate::types::Context;
use crate::{Config, Error, Result};

const INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct SegmentExchange<'a> {
    rank_table: &'a RankTable,
    locals: Vec<usize>,
    address: SockAddr,
    wait: InitWait<'a>,
    next_liveness_check: Duration,
}

impl<'a> SegmentExchange<'a> {
    pub fn new(rank_table: &'a RankTable, config: &'a Config, abort_check: AbortCheck<'a>) -> Self {
        let locals: Vec<_> = rank_table.locals().collect();
        let address =
            net::local_address(digest(&[&rank_table.comm_hash, &locals[0].to_le_bytes()]));
        let timer = WaitTimer::start(rank_table.comm_hash, rank_table.rank, config.warn_interval);
        let next_liveness_check = INTERVAL * locals.len().div_ceil(16) as u32;
        Self {
            rank_table,
            locals,
            address,
            wait: InitWait { timer, config, abort_check },
            next_liveness_check,
        }
    }

    fn check(&mut self, missing: &[usize]) -> Result<()> {
        self.wait.check(missing)?;
        let waited = self.wait.timer.elapsed();
        if waited < self.next_liveness_check {
            return Ok(());
        }
        // Each check reads `/proc` for every local rank, so on a large node they are rarer.
        self.next_liveness_check = waited + INTERVAL * self.locals.len().div_ceil(16) as u32;
        // With several nodes, a rank that has the segment may finish its init and exit. There, the
        // gossip says why the first rank has failed.
        let watched = if self.rank_table.is_multi_node() { missing } else { &self.locals };
        let dead = watched.iter().find(|rank| self.rank_table.sees_dead(**rank));
        dead.map_or(Ok(()), |rank| Err(died_during_init(*rank)))
    }

    pub fn serve(&mut self, file: &OwnedFd) -> Result<()> {
        let mut missing = self.locals[1..].to_vec();
        if missing.is_empty() {
            return Ok(());
        }
        let listener = net::listen(&self.address).context("listening for this node's ranks")?;
        let mut acceptor = Acceptor::new(vec![listener]);
        while !missing.is_empty() {
            self.check(&missing).and_then(|()| acceptor.check())?;
            acceptor.wait([], INTERVAL);
            for (socket, rank) in
                acceptor.accept_authenticated::<usize>(|_| Some(self.rank_table.secret))
            {
                if let (Ok(_), Ok(index)) = (send_file(&socket, file), missing.binary_search(&rank))
                {
                    missing.remove(index);
                }
            }
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<OwnedFd> {
        let first = self.locals[0];
        let mut connector =
            Connector::new(self.address.clone(), self.rank_table.secret, &self.rank_table.rank);
        let socket = loop {
            self.check(&[first])?;
            match connector.advance() {
                Ok(Some(socket)) => break socket,
                Ok(None) => connector.pause(INTERVAL),
                Err(ConnectError::Refused) => self.wait.timer.back_off(),
                Err(failure) => {
                    return Err(Error::lost(
                        first,
                        format!("connecting to rank {first}: {failure}"),
                    ));
                }
            }
        };
        loop {
            match receive_file(&socket) {
                Ok(file) => return file.ok_or_else(|| died_during_init(first)),
                Err(Errno::AGAIN | Errno::INTR) => _ = net::wait_for_input([&socket], INTERVAL),
                Err(error) => return Err(error).context("receiving the shared memory"),
            }
            self.check(&[first])?;
        }
    }
}

fn send_file(socket: &Socket, file: &OwnedFd) -> rustix::io::Result<usize> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
}

fn receive_file(socket: &Socket) -> rustix::io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message =
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The kernel drops the passed file if this process is out of file descriptors.
    if message.bytes > 0 && file.is_none() { Err(Errno::MFILE) } else { Ok(file) }
}
