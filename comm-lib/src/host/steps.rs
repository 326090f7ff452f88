//! The primitive under every host collective. In a step each rank publishes one letter and waits
//! for everyone else's.
//!
//! Two letters a rank are enough. A rank writes for step `s + 1` only when all have published
//! `s`, and a rank that has published `s` no longer reads `s - 1`.

use std::sync::atomic::Ordering;

use super::wait::Waiter;
use crate::call::Signature;
use crate::{Call, Result};

pub(super) struct Steps<'a> {
    pub rank: usize,
    pub size: usize,
    pub call: &'a Call,
    waiter: &'a Waiter<'a>,
    last: &'a mut u64,
    /// The size of the payloads of the last step.
    last_bytes: usize,
}

impl<'a> Steps<'a> {
    pub fn new(waiter: &'a Waiter<'a>, last: &'a mut u64) -> Self {
        let (rank, size) = (waiter.team.rank, waiter.team.size);
        Self { rank, size, call: waiter.call, waiter, last, last_bytes: 0 }
    }

    /// Where to write this rank's payload for the next step. All ranks give the same `bytes`.
    #[inline]
    pub fn outbox(&self, bytes: usize) -> *mut u8 {
        self.waiter.team.segment.letter(self.rank, *self.last + 1).payload(bytes)
    }

    /// What `rank` published in the last step. It stays readable until the next one.
    #[inline]
    pub fn inbox(&self, rank: usize) -> *const u8 {
        self.waiter.team.segment.letter(rank, *self.last).payload(self.last_bytes)
    }

    /// Publishes the outbox, and waits for every peer's.
    #[inline]
    pub async fn step(&mut self, bytes: usize) -> Result<()> {
        *self.last += 1;
        self.last_bytes = bytes;
        let (team, step, mine) = (self.waiter.team, *self.last, self.call.signature());
        let letter = |rank| team.segment.letter(rank, step);
        letter(self.rank).signature.store(mine.0, Ordering::Relaxed);
        letter(self.rank).sequence.store(step, Ordering::Release);
        let published = |peer| letter(peer).sequence.load(Ordering::Acquire) == step;
        self.waiter.until(team.peers(), published).await?;
        for peer in team.peers() {
            let theirs = Signature(letter(peer).signature.load(Ordering::Relaxed));
            if theirs != mine {
                return Err(team.fail(mine.disagreement(
                    self.rank,
                    theirs,
                    peer,
                    self.waiter.number,
                )));
            }
        }
        Ok(())
    }
}

/// Copies bytes, unless an in-place call has them there already.
///
/// # Safety
/// Both ranges are valid, and either equal or disjoint. The pointers of empty ones may be null.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if bytes > 0 && from != to {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
    }
}
