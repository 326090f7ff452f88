//! The layout of the memory that the ranks of a machine map. It has no name in any file system, so
//! it is private to them and goes with the last of them. Pages that nobody touches cost nothing.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, fchmod, fstat, ftruncate, memfd_create};

use super::MAX_RANKS;
use super::letter::{Aligned, LINE_BYTES, Letter, WORD_BYTES};
use super::progress::{Plane, Presence};
use crate::Result;
use crate::error::Doing;
use crate::net::Purpose;

/// The most that one rank publishes in one step of a collective.
pub(crate) const STEP_BYTES: usize = 256 << 10;
pub(crate) const CELLS: usize = 8;
pub(super) const LONGEST_FAILURE: usize = 1024;
/// The file starts with a part for the GPU engine. This is a multiple of any page size.
const BOARD_BYTES: usize = 64 << 10;

pub(crate) type StepLetter =
    Letter<STEP_BYTES, { STEP_BYTES / WORD_BYTES }, { STEP_BYTES.div_ceil(LINE_BYTES) }>;
pub(crate) type Cell = Letter<{ 32 << 10 }, 512, 64>;

/// Messages from one rank to another.
#[repr(C)]
pub(crate) struct Channel {
    pub cells: [Cell; CELLS],
    pub consumed: Aligned<AtomicU64>,
}

/// The first error of any rank.
#[repr(C)]
pub(crate) struct Failure {
    claimed: AtomicBool,
    length: AtomicU32,
    text: [AtomicU8; LONGEST_FAILURE],
}

impl Failure {
    pub fn write(&self, rank: usize, error: &dyn std::fmt::Display) {
        self.write_text(&format!("rank {rank} failed: {error}"));
    }

    /// Takes what was [`read`](Self::read) on another machine.
    pub fn write_text(&self, text: &str) {
        if self.claimed.swap(true, Ordering::Relaxed) {
            return;
        }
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

type Outbox = [StepLetter; 2];
/// One for collectives, and one for sends and receives.
type Channels = [Channel; 2];

/// A [`Header`], and for each plane an [`Outbox`] for each rank and [`Channels`] for each ordered
/// pair. Ranks go by their places on the machine.
pub(crate) struct Segment {
    pub(super) file: OwnedFd,
    map: MmapRaw,
    ranks: usize,
}

/// Memory that only this user can open, and that no fork copies.
pub(crate) fn anonymous_file(bytes: usize) -> Result<OwnedFd> {
    let file = memfd_create("comm-lib", MemfdFlags::CLOEXEC).doing("creating shared memory")?;
    fchmod(&file, Mode::RUSR | Mode::WUSR).doing("making shared memory private")?;
    ftruncate(&file, bytes as u64).doing("sizing shared memory")?;
    Ok(file)
}

impl Segment {
    fn plane_offset(ranks: usize, plane: usize) -> usize {
        size_of::<Header>() + plane * ranks * (size_of::<Outbox>() + ranks * size_of::<Channels>())
    }

    fn file_length(ranks: usize) -> usize {
        BOARD_BYTES + Self::plane_offset(ranks, Plane::ALL.len())
    }

    pub(super) fn create_file(ranks: usize) -> Result<OwnedFd> {
        anonymous_file(Self::file_length(ranks))
    }

    pub(super) fn map(file: OwnedFd, ranks: usize, planes: usize) -> Result<Self> {
        if fstat(&file).doing("examining shared memory")?.st_size as usize
            != Self::file_length(ranks)
        {
            return Err(super::version_error());
        }
        let map = MmapOptions::new()
            .offset(BOARD_BYTES as u64)
            .len(Self::plane_offset(ranks, planes))
            .map_raw(&file);
        Ok(Self { map: map.doing("mapping shared memory")?, file, ranks })
    }

    /// A mapping of its own, since the GPU may need it for longer.
    pub fn map_board(&self) -> Result<MmapRaw> {
        MmapOptions::new().len(BOARD_BYTES).map_raw(&self.file).doing("mapping shared memory")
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

    #[inline]
    pub(super) fn presence(&self, place: usize) -> &Presence {
        &self.at::<Header>(0).ranks[place]
    }

    /// What a rank publishes in `step`. Steps alternate between two letters.
    #[inline]
    pub fn letter(&self, plane: Plane, place: usize, step: u64) -> &StepLetter {
        let offset = Self::plane_offset(self.ranks, plane as usize) + place * size_of::<Outbox>();
        &self.at::<Outbox>(offset)[step as usize % 2]
    }

    #[inline]
    pub fn channel(&self, plane: Plane, purpose: Purpose, from: usize, to: usize) -> &Channel {
        let first =
            Self::plane_offset(self.ranks, plane as usize) + self.ranks * size_of::<Outbox>();
        &self.at::<Channels>(first + (from * self.ranks + to) * size_of::<Channels>())
            [purpose as usize]
    }
}
