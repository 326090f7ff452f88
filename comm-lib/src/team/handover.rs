//! The first rank of each machine makes the shared segment, and passes it to the others there.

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

use super::roster::Roster;
use super::segment::Segment;
use super::timer::Timer;
use super::{News, died_in_the_start};
use crate::error::Doing;
use crate::id::digest;
use crate::net::{self, Caller, Reception, Refusal};
use crate::{Config, Error, ErrorKind, Result};

const INTERVAL: Duration = Duration::from_millis(50);

struct Handover<'a> {
    roster: &'a Roster,
    locals: Vec<usize>,
    address: SockAddr,
    timer: Timer,
    config: &'a Config,
    news: News<'a>,
}

pub(super) fn share_segment(
    roster: &Roster,
    planes: usize,
    config: &Config,
    news: News,
) -> Result<Segment> {
    let locals: Vec<_> = roster.neighbours(roster.rank).collect();
    let (first, count) = (locals[0], locals.len());
    let address = net::local_address(digest(&[&roster.tag, &[first as u8]]));
    let timer = Timer::start(roster.tag, roster.rank, config.warn_interval);
    let mut handover = Handover { roster, locals, address, timer, config, news };
    if roster.rank != first {
        return Segment::map(handover.ask()?, count, planes);
    }
    let segment = Segment::map(Segment::create_file(count)?, count, planes)?;
    handover.serve(&segment.file).inspect_err(|error| segment.failure().write(first, error))?;
    Ok(segment)
}

impl Handover<'_> {
    fn check(&mut self, missing: &[usize]) -> Result<()> {
        (self.news)().and_then(|()| self.timer.check(self.config, missing))?;
        let waited = self.timer.elapsed();
        let dead =
            self.locals.iter().find(|rank| waited > INTERVAL && self.roster.sees_dead(**rank));
        dead.map_or(Ok(()), |rank| Err(died_in_the_start(*rank)))
    }

    fn serve(&mut self, file: &OwnedFd) -> Result<()> {
        let mut missing = self.locals[1..].to_vec();
        let listener = net::listen(&self.address).doing("listening for this machine's ranks")?;
        let mut reception = Reception::new(vec![listener]);
        while !missing.is_empty() {
            self.check(&missing).and_then(|()| reception.check())?;
            reception.wait(INTERVAL);
            for (socket, rank) in reception.admit::<usize>(|_| Some(self.roster.secret)) {
                if send_file(&socket, file).is_ok() {
                    missing.retain(|other| *other != rank);
                }
            }
        }
        Ok(())
    }

    fn ask(&mut self) -> Result<OwnedFd> {
        let first = self.locals[0];
        let mut caller = Caller::new(self.address.clone(), self.roster.secret, &self.roster.rank);
        let socket = loop {
            self.check(&[first])?;
            match caller.advance() {
                Ok(Some(socket)) => break socket,
                Ok(None) => caller.pause(INTERVAL),
                Err(Refusal::Absent) => self.timer.nap(),
                Err(refusal) => {
                    return Err(Error::new(
                        ErrorKind::Remote,
                        format!("calling rank {first}: {refusal}"),
                    ));
                }
            }
        };
        loop {
            match receive_file(&socket) {
                Ok(file) => return file.ok_or_else(|| died_in_the_start(first)),
                Err(Errno::AGAIN | Errno::INTR) => _ = net::wait_for_input([&socket], INTERVAL),
                Err(error) => return Err(error).doing("receiving the shared memory"),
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
    // The kernel drops a file that the process has no room for.
    if message.bytes > 0 && file.is_none() { Err(Errno::MFILE) } else { Ok(file) }
}
