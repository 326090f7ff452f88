//! The primitive under every collective in shared memory. In a step each rank publishes one letter
//! and waits for everyone else's.
//!
//! Two letters a rank are enough. A rank writes for step `s + 1` only when all have published
//! `s`, and a rank that has published `s` no longer reads `s - 1`.

use std::slice;

use crate::config::choices::Protocol;
use crate::host::copy;
use crate::host::task::Task;
use crate::team::letter::INLINE_BYTES;
use crate::team::segment::{STEP_BYTES, StepLetter};
use crate::{Call, Result};

pub(in crate::host) struct Steps<'a> {
    pub rank: usize,
    pub size: usize,
    pub call: &'a Call,
    task: &'a Task<'a>,
    last: &'a mut u64,
    /// The size of the payloads of the last step.
    last_bytes: usize,
    /// Payloads that travel with flags inside have plain copies here: each rank's, and the next.
    copies: *mut u8,
    longest: usize,
}

impl<'a> Steps<'a> {
    #[inline]
    pub fn new(task: &'a Task<'a>, last: &'a mut u64, scratch: &'a mut Vec<u8>) -> Self {
        let (rank, size, call) = (task.team.rank, task.team.size, task.call);
        let longest = STEP_BYTES.min(size * call.bytes());
        if task.protocol != Protocol::Simple
            && longest > INLINE_BYTES
            && scratch.len() < (size + 1) * longest
        {
            scratch.resize((size + 1) * longest, 0);
        }
        Self { rank, size, call, task, last, last_bytes: 0, copies: scratch.as_mut_ptr(), longest }
    }

    #[inline]
    fn letter(&self, rank: usize, step: u64) -> &'a StepLetter {
        self.task.team.segment.letter(self.task.plane, rank, step)
    }

    #[inline]
    fn plain_copy(&self, index: usize) -> *mut u8 {
        self.copies.wrapping_add(index * self.longest)
    }

    /// Where `rank`'s payload for a step is, if it has no flags inside.
    ///
    /// Two ranks swap places every other step, so each writes the cache lines that it last read.
    /// That halves the times that a line moves between their cores.
    #[inline]
    fn plain(&self, rank: usize, step: u64, bytes: usize) -> Option<*mut u8> {
        let swaps = self.size == 2 && bytes > INLINE_BYTES && step & 2 != 0;
        self.letter(rank ^ usize::from(swaps), step).plain(self.task.protocol, bytes)
    }

    /// Where to write this rank's payload for the next step. All ranks give the same `bytes`.
    #[inline]
    pub fn outbox(&self, bytes: usize) -> *mut u8 {
        self.plain(self.rank, *self.last + 1, bytes).unwrap_or(self.plain_copy(self.size))
    }

    /// What `rank` published in the last step. It stays readable until the next one.
    #[inline]
    pub fn inbox(&self, rank: usize) -> *const u8 {
        self.plain(rank, *self.last, self.last_bytes).unwrap_or(self.plain_copy(rank))
    }

    /// Publishes the outbox, and waits for every peer's.
    #[inline]
    pub async fn step(&mut self, bytes: usize) -> Result<()> {
        assert!(bytes <= self.longest);
        *self.last += 1;
        self.last_bytes = bytes;
        let (task, step) = (self.task, *self.last);
        let own = self.letter(self.rank, step);
        own.publish(step, task.signature);
        let has_flags = own.plain(task.protocol, bytes).is_none();
        if has_flags {
            // SAFETY: the copies hold `longest` bytes each, and the module's argument.
            unsafe {
                own.encode(
                    step,
                    task.protocol,
                    slice::from_raw_parts(self.plain_copy(self.size), bytes),
                );
                copy(self.plain_copy(self.size), self.plain_copy(self.rank), bytes);
            }
        }
        for peer in task.team.peers() {
            let (letter, mut theirs, mut done) = (self.letter(peer, step), None, 0);
            let arrived = || {
                // SAFETY: as above.
                let is_whole = !has_flags
                    || unsafe {
                        letter.decode(
                            step,
                            task.protocol,
                            slice::from_raw_parts_mut(self.plain_copy(peer), bytes),
                            &mut done,
                        )
                    };
                theirs = letter.peek(step);
                theirs.is_some_and(|theirs| is_whole || !theirs.agrees_with(task.signature))
            };
            task.until(peer, arrived).await?;
            theirs.map_or(Ok(()), |theirs| task.compare(peer, theirs))?;
        }
        Ok(())
    }
}
