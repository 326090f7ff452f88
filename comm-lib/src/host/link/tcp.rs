//! A link through a TCP connection of its own. A message is its signature and then its bytes,
//! straight from and to the callers' buffers.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::purpose;
use crate::Result;
use crate::fork::Uninherited;
use crate::host::task::Task;
use crate::log::{Subsystem, info};
use crate::net::{Refusal, nothing_if_busy};
use crate::signature::Signature;

const HEADER: usize = size_of::<u64>();

/// What is left of a header and its data after `done` bytes.
fn rest(header: *mut u64, data: *mut u8, bytes: usize, done: usize) -> [libc::iovec; 2] {
    let part = |start: *mut u8, length, done| libc::iovec {
        iov_base: start.wrapping_add(done).cast(),
        iov_len: length - done,
    };
    [part(header.cast(), HEADER, done.min(HEADER)), part(data, bytes, done.saturating_sub(HEADER))]
}

/// Repeats a system call until it has moved some bytes.
async fn move_some(
    task: &Task<'_>,
    (peer, is_reading): (usize, bool),
    mut system_call: impl FnMut() -> isize,
) -> Result<usize> {
    let mut moved = Ok(0);
    task.wait(peer, is_reading, || {
        moved = match system_call() {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => {
                nothing_if_busy(usize::try_from(count).map_err(|_| io::Error::last_os_error()))
            }
        };
        !matches!(moved, Ok(0))
    })
    .await?;
    match moved {
        Ok(count) => Ok(count),
        Err(error) => Err(task.broken(peer, error).await),
    }
}

async fn connect(task: &Task<'_>, peer: usize) -> Result<Arc<Uninherited>> {
    let (team, mut outcome) = (task.team, None);
    let mut caller = team.caller(peer, task.plane, purpose(task));
    task.until(peer, || {
        outcome = caller.advance().transpose();
        outcome.is_some()
    })
    .await?;
    match outcome.expect("the wait has ended") {
        Ok(socket) => {
            info!(
                Subsystem::Net,
                "rank {} connected to rank {peer} at {}",
                team.rank,
                team.address(peer)
            );
            let socket = Arc::new(socket);
            team.end_on_leaving(&socket);
            Ok(socket)
        }
        Err(refusal @ Refusal::Failed(_)) if !team.is_gone(peer) => {
            Err(team.fail(team.call_error(peer, refusal)))
        }
        Err(refusal) => Err(task.broken(peer, refusal).await),
    }
}

async fn accept(task: &Task<'_>, peer: usize) -> Result<Arc<Uninherited>> {
    let mut outcome = None;
    task.until(peer, || {
        outcome = task.team.answer(peer, task.plane, purpose(task)).transpose();
        outcome.is_some()
    })
    .await?;
    outcome.expect("the wait has ended").map(Arc::new).map_err(|error| task.team.fail(error))
}

pub(super) async unsafe fn send(
    task: &Task<'_>,
    peer: usize,
    socket: &mut Option<Arc<Uninherited>>,
    data: *const u8,
    bytes: usize,
) -> Result<()> {
    let socket = match socket {
        Some(socket) => socket,
        none => none.insert(Box::pin(connect(task, peer)).await?),
    };
    let (mut header, mut done) = (task.signature.0, 0);
    while done < HEADER + bytes {
        let mut parts = rest(&mut header, data.cast_mut(), bytes, done);
        // SAFETY: a zeroed `msghdr` is valid, and so are both parts.
        let system_call = || unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        };
        done += move_some(task, (peer, false), system_call).await?;
    }
    Ok(())
}

pub(super) async unsafe fn receive(
    task: &Task<'_>,
    peer: usize,
    socket: &mut Option<Arc<Uninherited>>,
    data: *mut u8,
    bytes: usize,
) -> Result<()> {
    let socket = match socket {
        Some(socket) => socket,
        none => none.insert(accept(task, peer).await?),
    };
    let (mut header, mut done) = (0, 0);
    while done < HEADER + bytes {
        let parts = rest(&mut header, data, bytes, done);
        // SAFETY: both parts are valid.
        done += move_some(task, (peer, true), || unsafe {
            libc::readv(socket.as_raw_fd(), parts.as_ptr(), 2)
        })
        .await?;
        if done >= HEADER {
            task.compare(peer, Signature(header))?;
        }
    }
    Ok(())
}
