//! The part of a node's shared segment in which its ranks publish their status and first error.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};

use bytemuck::Zeroable;

use super::status::{FirstFailing, RankStatus};
use crate::Error;

/// A [`LocalStatus`] for each local rank follows.
#[repr(C, align(128))]
#[derive(Zeroable)]
pub(super) struct Header {
    pub failure: Failure,
    pub first_failing: FirstFailing,
}

/// On a cache line of its own, since its rank writes it in every call.
#[repr(C, align(128))]
#[derive(Zeroable)]
pub(super) struct LocalStatus(pub RankStatus);

impl Header {
    pub fn status_offset(local_rank: usize) -> usize {
        size_of::<Self>() + local_rank * size_of::<LocalStatus>()
    }
}

/// The first error of any rank, as [`Error::to_bytes`] writes it. A longer one is cut.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Failure {
    claimed: AtomicBool,
    length: AtomicU32,
    bytes: [AtomicU8; 1024],
}

impl Failure {
    pub fn write(&self, error: &Error) {
        if self.claimed.swap(true, Ordering::Relaxed) {
            return;
        }
        let bytes = error.to_bytes();
        self.bytes.iter().zip(&bytes).for_each(|(to, byte)| to.store(*byte, Ordering::Relaxed));
        self.length.store(bytes.len() as u32, Ordering::Release);
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.length.load(Ordering::Acquire) > 0
    }

    pub fn read(&self) -> Option<Error> {
        let length = self.length.load(Ordering::Acquire) as usize;
        let bytes = self.bytes.iter().take(length).map(|byte| byte.load(Ordering::Relaxed));
        (length > 0).then(|| Error::from_bytes(&bytes.collect::<Vec<_>>()))?
    }
}
