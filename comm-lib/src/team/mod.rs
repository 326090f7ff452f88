//! The ranks of one communicator: how they meet, what they share, and how each learns that
//! another has failed.

mod bootstrap;
mod process;
pub(crate) mod segment;

use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::{Error, ErrorKind, Result, UniqueId};
use process::Process;
use segment::Segment;

pub(crate) const MAX_RANKS: usize = 64;

pub(crate) struct Team {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub segment: Segment,
    process: Process,
    error: OnceLock<Error>,
}

impl Team {
    /// Returns once this rank has the shared segment. Others may still be on their way.
    pub fn meet(id: &UniqueId, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        check_seat(rank, size)?;
        let process = Process::current();
        let segment = bootstrap::share_segment(id, rank, size, timeout, &process)?;
        Ok(Self { rank, size, timeout, segment, process, error: OnceLock::new() })
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).filter(|peer| *peer != self.rank)
    }

    /// The error that ended this communicator, here or on another rank.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Some(error) = self.error.get() {
            return Err(error.clone());
        }
        match self.segment.failure().read() {
            None => Ok(()),
            Some(text) => Err(self.fail_locally(Error::new(ErrorKind::Remote, text))),
        }
    }

    /// Ends the communicator on every rank. The first error stands, and is returned.
    pub fn fail(&self, error: Error) -> Error {
        let error = self.fail_locally(error);
        if error.kind() != ErrorKind::Aborted {
            self.segment.failure().write(self.rank, &error);
        }
        error
    }

    fn fail_locally(&self, error: Error) -> Error {
        self.error.get_or_init(|| error).clone()
    }

    /// Stops this rank alone: others fail only if they still need it.
    pub fn abort(&self) {
        self.fail_locally(Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        self.leave();
    }

    fn leave(&self) {
        // A forked child holds a copy of its parent's communicator, but is no rank.
        if self.process.is_current() {
            self.segment.presence(self.rank).left.store(true, Ordering::Release);
        }
    }

    /// Whether `peer` will never make another call. This reads `/proc`, so it is slow.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.has_left(peer) || self.process.sees_dead(&Process::of(self.segment.presence(peer)))
    }

    fn has_left(&self, peer: usize) -> bool {
        self.segment.presence(peer).left.load(Ordering::Acquire)
    }

    pub fn shares_process_with(&self, peer: usize) -> bool {
        self.process == Process::of(self.segment.presence(peer))
    }

    pub fn gone_error(&self, peer: usize, during: &str) -> Error {
        let how = if self.has_left(peer) { "left the communicator" } else { "died" };
        Error::new(ErrorKind::Remote, format!("rank {peer} {how} before it finished {during}"))
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.leave();
    }
}

pub(crate) fn check_seat(rank: usize, size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(Error::argument(format!("there is no rank {rank} among {size}"))),
        _ => Err(Error::argument(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

pub(crate) fn timeout_error(missing: &[usize], during: &str, waited: Duration) -> Error {
    let noun = if missing.len() == 1 { "rank" } else { "ranks" };
    let ranks: Vec<_> = missing.iter().map(usize::to_string).collect();
    Error::new(
        ErrorKind::Timeout,
        format!("{noun} {} did not arrive at {during} within {waited:?}", ranks.join(", ")),
    )
}
