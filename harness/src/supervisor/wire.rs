//! JSON lines between processes, and polling for them.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// Received bytes that have not been parsed yet.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    /// The length of the prefix that is known to hold no newline.
    searched: usize,
}

impl Inbox {
    /// Reads once, and returns the number of bytes.
    pub fn fill(&mut self, mut from: impl Read) -> io::Result<usize> {
        let mut buffer = [0; 1 << 13];
        let count = from.read(&mut buffer)?;
        self.bytes.extend_from_slice(&buffer[..count]);
        Ok(count)
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Option<serde_json::Result<T>> {
        let Some(offset) = memchr::memchr(b'\n', &self.bytes[self.searched..]) else {
            self.searched = self.bytes.len();
            return None;
        };
        let end = std::mem::take(&mut self.searched) + offset;
        Some(serde_json::from_slice(self.bytes.drain(..=end).as_slice()))
    }
}

/// Waits until one of `sources` is readable, and returns which are. It may return early with none.
pub fn readable<const N: usize>(sources: [BorrowedFd; N], until: Option<Instant>) -> [bool; N] {
    let mut polled = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
    let left = until.map(|until| until.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    match rustix::event::poll(&mut polled, left.as_ref()) {
        Ok(_) => polled.map(|source| !source.revents().is_empty()),
        Err(_) => [false; N],
    }
}
