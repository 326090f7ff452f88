//! Messages of any length on a socket that never blocks.

use std::io;

use super::{is_unreachable, nothing_if_busy, read_some};
use crate::os::fork::CloseOnFork;

/// A byte for the message's kind, and four for its payload's length.
const HEADER: usize = 5;
const SHORTEST_READ: usize = 512;
const LONGEST_READ: usize = 256 << 10;

pub(crate) struct Framed {
    pub socket: CloseOnFork,
    unread: Vec<u8>,
    /// The bytes at the start of `unread` that have been returned.
    taken: usize,
    unsent: Vec<u8>,
    write_error: Option<io::Error>,
}

impl Framed {
    pub fn new(socket: CloseOnFork) -> Self {
        Self { socket, unread: Vec::new(), taken: 0, unsent: Vec::new(), write_error: None }
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn push(&mut self, kind: u8, payload: &[&[u8]]) {
        let length: usize = payload.iter().map(|part| part.len()).sum();
        self.unsent.push(kind);
        self.unsent.extend((length as u32).to_le_bytes());
        payload.iter().for_each(|part| self.unsent.extend_from_slice(part));
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Writes what fits. A failure shows in [`receive`](Self::receive), after the peer's last
    /// messages.
    pub fn flush(&mut self) {
        if self.has_unsent() {
            match nothing_if_busy(self.socket.send_with_flags(&self.unsent, libc::MSG_NOSIGNAL)) {
                Ok(written) => self.unsent = self.unsent.split_off(written),
                Err(error) => {
                    self.write_error.get_or_insert(error);
                    self.unsent = Vec::new();
                }
            }
        }
    }

    /// The next message's kind and payload, once all of it has arrived.
    pub fn receive(&mut self) -> io::Result<Option<(u8, Vec<u8>)>> {
        loop {
            let (rest, mut wanted) = (&self.unread[self.taken..], 0);
            if let Some((&[kind, ref length @ ..], payload)) = rest.split_first_chunk::<HEADER>() {
                wanted = u32::from_le_bytes(*length) as usize;
                // A rank table is long and comes last, so it is worth not copying.
                if payload.len() == wanted {
                    let mut payload = std::mem::take(&mut self.unread);
                    payload.drain(..std::mem::take(&mut self.taken) + HEADER);
                    return Ok(Some((kind, payload)));
                }
                if let Some(payload) = payload.get(..wanted) {
                    self.taken += HEADER + wanted;
                    return Ok(Some((kind, payload.to_vec())));
                }
            }
            if self.taken > 0 {
                self.unread = self.unread.split_off(std::mem::take(&mut self.taken));
            }
            let filled = self.unread.len();
            let lacking = (HEADER + wanted).saturating_sub(filled).max(SHORTEST_READ);
            self.unread.reserve_exact(lacking);
            self.unread.resize(filled + lacking.min(LONGEST_READ), 0);
            let read = read_some(&self.socket, &mut self.unread[filled..]);
            self.unread.truncate(filled + read.as_ref().map_or(0, |read| *read));
            match read {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                // The socket reports its cause once, perhaps to the write.
                Err(error) => {
                    return Err(self.write_error.take().filter(is_unreachable).unwrap_or(error));
                }
            }
        }
    }
}
