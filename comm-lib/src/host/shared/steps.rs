//! The primitive under every collective in shared memory. In a step, each rank publishes one slot
//! and waits for all the others'.
//!
//! Two slots for each rank are enough. A rank writes for step `s + 1` only when all have published
//! `s`, and a rank that has published `s` no longer reads `s - 1`.

use crate::Result;
use crate::host::task::Task;
use crate::os::memory::{Input, Output};
use crate::transport::shm::{INLINE_BYTES, STEP_BYTES, StepSlots};
use crate::types::Protocol;

pub(in crate::host) struct Steps<'a> {
    pub rank: usize,
    pub size: usize,
    pub task: &'a Task<'a>,
    segment: &'a StepSlots,
    /// The number of the last step, and the size of its payloads.
    last: &'a mut u64,
    last_bytes: usize,
    /// Plain copies of LL and LL128 payloads: one for each rank, and then this rank's next.
    copies: Output<'a>,
    longest: usize,
}

impl<'a> Steps<'a> {
    #[inline]
    pub fn new(
        task: &'a Task<'a>,
        segment: &'a StepSlots,
        last: &'a mut u64,
        scratch: &'a mut Vec<u8>,
    ) -> Self {
        let (rank, size) = (task.comm.rank, task.comm.size);
        let longest = STEP_BYTES.min(size * task.call.bytes());
        if task.protocol != Protocol::Simple
            && longest > INLINE_BYTES
            && scratch.len() < (size + 1) * longest
        {
            scratch.resize((size + 1) * longest, 0);
        }
        Self {
            rank,
            size,
            task,
            segment,
            last,
            last_bytes: 0,
            copies: Output::new(scratch),
            longest,
        }
    }

    #[inline]
    fn plain_copy(&self, index: usize, bytes: usize) -> Output<'a> {
        self.copies.block(index, self.longest).slice(0..bytes)
    }

    /// The place of `rank`'s payload for a step, if it has no flags inside.
    ///
    /// Two ranks swap slots every other step, so that each writes the cache lines that it last read.
    /// That halves the number of times that a line moves between their cores.
    #[inline(always)]
    fn plain(&self, rank: usize, step: u64, bytes: usize) -> Option<Output<'a>> {
        let swaps = self.size == 2 && bytes > INLINE_BYTES && step & 2 != 0;
        self.segment.slot(rank ^ usize::from(swaps), step).plain(self.task.protocol, bytes)
    }

    /// Where to write this rank's payload for the next step. All ranks give the same `bytes`.
    #[inline(always)]
    pub fn outbox(&self, bytes: usize) -> Output<'a> {
        self.plain(self.rank, *self.last + 1, bytes)
            .unwrap_or_else(|| self.plain_copy(self.size, bytes))
    }

    /// What `rank` published in the last step. It stays valid until the next step.
    #[inline(always)]
    pub fn inbox(&self, rank: usize) -> Input<'a> {
        let plain = self.plain(rank, *self.last, self.last_bytes);
        plain.unwrap_or_else(|| self.plain_copy(rank, self.last_bytes)).input()
    }

    /// Publishes the outbox, and waits for every peer's.
    #[inline(always)]
    pub async fn step(&mut self, bytes: usize) -> Result<()> {
        *self.last += 1;
        self.last_bytes = bytes;
        let (task, step) = (self.task, *self.last);
        let own = self.segment.slot(self.rank, step);
        own.publish(step, task.signature);
        let has_flags = own.plain(task.protocol, bytes).is_none();
        if has_flags {
            let payload = self.plain_copy(self.size, bytes).input();
            own.encode(step, task.protocol, payload);
            self.plain_copy(self.rank, bytes).copy_from(payload);
        }
        for peer in task.comm.peers() {
            let (slot, mut theirs, mut done) = (self.segment.slot(peer, step), None, 0);
            let arrived = || {
                let is_complete = !has_flags
                    || slot.decode(step, task.protocol, self.plain_copy(peer, bytes), &mut done);
                theirs = slot.peek(step);
                theirs.is_some_and(|theirs| is_complete || !theirs.agrees_with(task.signature))
            };
            task.until(peer, arrived).await?;
            if let Some(theirs) = theirs.filter(|theirs| !theirs.agrees_with(task.signature)) {
                return Err(task.mismatch(peer, theirs));
            }
        }
        Ok(())
    }
}
