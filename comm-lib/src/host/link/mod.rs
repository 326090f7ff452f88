//! Messages from one rank to another: through shared memory within a machine, and TCP between
//! machines. Each carries its call's signature, and both ends know its length.

mod channel;
mod tcp;

use std::sync::Arc;

use super::task::Task;
use crate::Result;
use crate::fork::Uninherited;
use crate::net::Purpose;

/// This rank's end of the link to or from one peer.
#[derive(Default)]
pub(super) struct End {
    /// The cells that have been written or read.
    position: u64,
    /// Opened by the first message.
    socket: Option<Arc<Uninherited>>,
}

impl End {
    /// # Safety
    /// `data` is valid for `bytes` until the future ends.
    pub async unsafe fn send(
        &mut self,
        task: &Task<'_>,
        peer: usize,
        data: *const u8,
        bytes: usize,
    ) -> Result<()> {
        let team = task.team;
        // SAFETY: the caller's promise, and each link has one sending end.
        unsafe {
            match team.place(team.rank).zip(team.place(peer)) {
                Some((own, other)) => {
                    let link = team.segment.channel(task.plane, purpose(task), own, other);
                    channel::send(task, peer, link, &mut self.position, data, bytes).await
                }
                None => tcp::send(task, peer, &mut self.socket, data, bytes).await,
            }
        }
    }

    /// # Safety
    /// `data` is valid for `bytes`, and used by nothing else, until the future ends.
    pub async unsafe fn receive(
        &mut self,
        task: &Task<'_>,
        peer: usize,
        data: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let team = task.team;
        // SAFETY: the caller's promise, and each link has one receiving end.
        unsafe {
            match team.place(team.rank).zip(team.place(peer)) {
                Some((own, other)) => {
                    let link = team.segment.channel(task.plane, purpose(task), other, own);
                    channel::receive(task, peer, link, &mut self.position, data, bytes).await
                }
                None => tcp::receive(task, peer, &mut self.socket, data, bytes).await,
            }
        }
    }
}

fn purpose(task: &Task<'_>) -> Purpose {
    if task.call.operation.peer().is_some() { Purpose::Messages } else { Purpose::Collectives }
}
