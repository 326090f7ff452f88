//! Rank 0 listens on an abstract Unix socket that the id names, and hands the shared segment to
//! each caller of the same user who knows the id's secret.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};

use super::process::Process;
use super::segment::Segment;
use super::timeout_error;
use crate::error::Doing;
use crate::{Error, ErrorKind, Result, UniqueId};

const JOINING: &str = "the communicator's start";

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Hello {
    secret: [u64; 2],
    rank: u64,
    size: u64,
}

pub(super) fn share_segment(
    id: &UniqueId,
    rank: usize,
    size: usize,
    timeout: Duration,
    process: &Process,
) -> Result<Segment> {
    let address = SocketAddr::from_abstract_name(id.socket_name()).doing("naming the socket")?;
    let hello = Hello { secret: id.secret(), rank: rank as u64, size: size as u64 };
    let file = match rank {
        0 => Segment::create_file(size)?,
        _ => ask_for_segment(&address, &hello, timeout)?,
    };
    let segment = Segment::map(&file, size)?;
    process.announce(segment.presence(rank));
    if rank == 0 && size > 1 {
        serve_segment(&address, &hello, &file, timeout)
            .inspect_err(|error| segment.failure().write(0, error))?;
    }
    Ok(segment)
}

fn is_same_user(stream: &UnixStream) -> bool {
    sockopt::socket_peercred(stream).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn serve_segment(
    address: &SocketAddr,
    own: &Hello,
    file: &OwnedFd,
    timeout: Duration,
) -> Result<()> {
    let listener = match UnixListener::bind_addr(address) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            return Err(Error::usage("two callers joined as rank 0"));
        }
        bound => bound.doing("listening for the other ranks")?,
    };
    listener.set_nonblocking(true).doing("listening for the other ranks")?;
    let started = Instant::now();
    let mut missing: Vec<usize> = (1..own.size as usize).collect();
    let mut callers: Vec<UnixStream> = Vec::new();
    while !missing.is_empty() {
        if started.elapsed() > timeout {
            return Err(timeout_error(&missing, JOINING, timeout));
        }
        wait_for_input(&listener, &callers)?;
        match listener.accept() {
            Ok((caller, _)) if is_same_user(&caller) => {
                caller.set_nonblocking(true).doing("accepting a rank")?;
                callers.push(caller);
            }
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                return Err(error).doing("accepting a rank");
            }
            _ => {}
        }
        for mut caller in std::mem::take(&mut callers) {
            let mut hello: Hello = bytemuck::Zeroable::zeroed();
            match caller.read(bytemuck::bytes_of_mut(&mut hello)) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    callers.push(caller)
                }
                Ok(read) if read == size_of::<Hello>() && hello.secret == own.secret => {
                    let admitted = admit(&hello, own, &mut missing);
                    answer(&caller, admitted.as_ref().map(|()| file))?;
                    admitted?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn wait_for_input(listener: &UnixListener, callers: &[UnixStream]) -> Result<()> {
    let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
    watched.extend(callers.iter().map(|caller| PollFd::new(caller, PollFlags::IN)));
    match poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 })) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error).doing("waiting for the other ranks"),
    }
}

fn admit(hello: &Hello, own: &Hello, missing: &mut Vec<usize>) -> Result<()> {
    let Hello { rank, size, .. } = *hello;
    if size != own.size {
        return Err(Error::usage(format!(
            "rank 0 expects {} ranks, but rank {rank} expects {size}",
            own.size
        )));
    }
    let place = missing.iter().position(|waited| *waited as u64 == rank);
    missing
        .remove(place.ok_or_else(|| Error::usage(format!("two callers joined as rank {rank}")))?);
    Ok(())
}

/// Sends the segment, or else the reason why not.
fn answer(caller: &UnixStream, verdict: std::result::Result<&OwnedFd, &Error>) -> Result<()> {
    let text = verdict.map_or_else(Error::to_string, |_| "welcome".to_owned());
    let files: Vec<_> = verdict.iter().map(|file| file.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(caller, &[IoSlice::new(text.as_bytes())], &mut control, SendFlags::NOSIGNAL)
        .doing("answering a rank")?;
    Ok(())
}

fn ask_for_segment(address: &SocketAddr, hello: &Hello, timeout: Duration) -> Result<OwnedFd> {
    let started = Instant::now();
    let late = || timeout_error(&[0], JOINING, timeout);
    let mut stream = loop {
        match UnixStream::connect_addr(address) {
            Ok(stream) => break stream,
            Err(error) if error.kind() != std::io::ErrorKind::ConnectionRefused => {
                return Err(error).doing("calling rank 0");
            }
            Err(_) if started.elapsed() > timeout => return Err(late()),
            Err(_) => std::thread::sleep(
                (started.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(20)),
            ),
        }
    };
    if !is_same_user(&stream) {
        return Err(Error::usage("rank 0 belongs to another user"));
    }
    stream.set_read_timeout(Some(timeout)).doing("calling rank 0")?;
    let hung_up = || Error::new(ErrorKind::Remote, format!("rank 0 hung up during {JOINING}"));
    stream.write_all(bytemuck::bytes_of(hello)).map_err(|_| hung_up())?;

    let mut text = [0; 256];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(&stream, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)
    });
    let length = match received {
        Ok(message) if message.bytes > 0 => message.bytes,
        Err(Errno::AGAIN) => return Err(late()),
        _ => return Err(hung_up()),
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| Error::usage(String::from_utf8_lossy(&text[..length])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_without_the_secret_get_nothing_and_disturb_nobody() {
        let id = UniqueId::new().unwrap();
        let timeout = Duration::from_secs(30);
        let join = move |rank| share_segment(&id, rank, 2, timeout, &Process::current()).is_ok();
        let root = std::thread::spawn(move || join(0));

        let address = SocketAddr::from_abstract_name(id.socket_name()).unwrap();
        let wrong = Hello { secret: [1, 2], rank: 1, size: 2 };
        let refusal = ask_for_segment(&address, &wrong, timeout).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Remote);
        let _silent = UnixStream::connect_addr(&address).unwrap();
        UnixStream::connect_addr(&address).unwrap().write_all(b"hello?").unwrap();

        assert!(join(1) && root.join().unwrap());
    }
}
