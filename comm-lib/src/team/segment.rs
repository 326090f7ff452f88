//! The layout of the memory that all ranks map. It has no name in any file system, so it is
//! private to them and goes with the last of them. Pages that nobody touches cost nothing.

use std::cell::UnsafeCell;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::MAX_RANKS;
use crate::error::Doing;
use crate::{Error, Result};

/// The most that one rank publishes in one step of a collective.
pub(crate) const STEP_BYTES: usize = 256 << 10;
/// A channel is a ring of `CELLS` cells of this size.
pub(crate) const CELL_BYTES: usize = 32 << 10;
pub(crate) const CELLS: usize = 8;
const INLINE_BYTES: usize = 48;

/// A message with one writer. Storing `sequence` publishes the rest.
#[repr(C, align(128))]
pub(crate) struct Letter<const BYTES: usize> {
    pub sequence: AtomicU64,
    pub signature: AtomicU64,
    /// Shares a cache line with `sequence`, so that a tiny message costs one miss.
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    bulk: Aligned<UnsafeCell<[u8; BYTES]>>,
}

#[repr(C, align(128))]
pub(crate) struct Aligned<T>(pub T);

impl<const BYTES: usize> Letter<BYTES> {
    /// Where a payload of this size is.
    #[inline]
    pub fn payload(&self, bytes: usize) -> *mut u8 {
        assert!(bytes <= BYTES);
        if bytes <= INLINE_BYTES { self.inline.get().cast() } else { self.bulk.0.get().cast() }
    }
}

/// Messages from one rank to another.
#[repr(C)]
pub(crate) struct Channel {
    pub cells: [Letter<CELL_BYTES>; CELLS],
    pub consumed: Aligned<AtomicU64>,
}

#[repr(C)]
pub(crate) struct Presence {
    pub pid: AtomicU64,
    pub started: AtomicU64,
    pub namespace: AtomicU64,
    pub left: AtomicBool,
}

/// The first error of any rank.
#[repr(C)]
pub(crate) struct Failure {
    claimed: AtomicBool,
    length: AtomicU32,
    text: [AtomicU8; 1024],
}

impl Failure {
    pub fn write(&self, rank: usize, error: &Error) {
        if self.claimed.swap(true, Ordering::Relaxed) {
            return;
        }
        let text = format!("rank {rank} failed: {error}");
        for (slot, byte) in self.text.iter().zip(text.bytes()) {
            slot.store(byte, Ordering::Relaxed);
        }
        self.length.store(text.len() as u32, Ordering::Release);
    }

    #[inline]
    pub fn read(&self) -> Option<String> {
        let length = self.length.load(Ordering::Acquire) as usize;
        (length > 0).then(|| {
            let bytes = self.text.iter().take(length).map(|byte| byte.load(Ordering::Relaxed));
            String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
        })
    }
}

#[repr(C, align(128))]
struct Header {
    failure: Failure,
    ranks: [Presence; MAX_RANKS],
}

type Outbox = [Letter<STEP_BYTES>; 2];

/// A [`Header`], an [`Outbox`] for each rank, and a [`Channel`] for each ordered pair.
pub(crate) struct Segment {
    map: MmapRaw,
    size: usize,
}

impl Segment {
    fn channels_offset(size: usize) -> usize {
        size_of::<Header>() + size * size_of::<Outbox>()
    }

    fn length(size: usize) -> usize {
        Self::channels_offset(size) + size * size * size_of::<Channel>()
    }

    pub fn create_file(size: usize) -> Result<OwnedFd> {
        let file = memfd_create("comm-lib", MemfdFlags::CLOEXEC).doing("creating shared memory")?;
        ftruncate(&file, Self::length(size) as u64).doing("sizing shared memory")?;
        Ok(file)
    }

    pub fn map(file: &OwnedFd, size: usize) -> Result<Self> {
        let map = MmapOptions::new().map_raw(file).doing("mapping shared memory")?;
        if map.len() != Self::length(size) {
            return Err(Error::usage("the ranks use different versions of the library"));
        }
        Ok(Self { map, size })
    }

    #[inline]
    fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.map.len());
        // SAFETY: the range is mapped, and aligned because each part's size is a multiple of 128.
        // The parts hold only atomics and `UnsafeCell`s, for which zeroed memory is valid.
        unsafe { &*self.map.as_ptr().add(offset).cast() }
    }

    #[inline]
    pub fn failure(&self) -> &Failure {
        &self.at::<Header>(0).failure
    }

    pub fn presence(&self, rank: usize) -> &Presence {
        &self.at::<Header>(0).ranks[rank]
    }

    /// What `rank` publishes in `step`. Steps alternate between two letters.
    #[inline]
    pub fn letter(&self, rank: usize, step: u64) -> &Letter<STEP_BYTES> {
        &self.at::<Outbox>(size_of::<Header>() + rank * size_of::<Outbox>())[step as usize % 2]
    }

    #[inline]
    pub fn channel(&self, from: usize, to: usize) -> &Channel {
        self.at(Self::channels_offset(self.size) + (from * self.size + to) * size_of::<Channel>())
    }
}
