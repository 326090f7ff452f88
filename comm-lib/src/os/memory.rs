//! Bounds-checked views of host memory, and shared mappings.
//!
//! Slices cannot serve here: the buffers of an in-place call alias, and other processes or the GPU
//! write to shared memory. A view makes no reference to its bytes, and cannot leave its thread.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::OwnedFd;

use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, fchmod, ftruncate, memfd_create};

use crate::Result;
use crate::types::Context;

/// Bytes that can be read.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be read and written.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a>(Input<'a>);

impl<'a> Input<'a> {
    pub const EMPTY: Self = Output::EMPTY.0;

    /// # Safety
    /// For `'a`, `len` bytes at `start` can be read, and only this thread's views write them.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len, borrow: PhantomData }
    }

    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len(), borrow: PhantomData }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start, ..self }
    }

    /// Number `index` of the equal blocks that the view consists of.
    #[inline]
    pub fn block(self, index: usize, block_len: usize) -> Self {
        self.slice(index * block_len..(index + 1) * block_len)
    }

    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// Lends the bytes as a slice. `body` must not view the same bytes again; `Send` keeps it from
    /// capturing a view.
    #[inline]
    pub fn with_slice<T>(self, body: impl FnOnce(&[u8]) -> T + Send) -> T {
        let Self { start, len, .. } = self;
        // SAFETY: a view that is not empty points to `len` readable bytes.
        body(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } })
    }
}

impl<'a> Output<'a> {
    pub const EMPTY: Self =
        Self(Input { start: std::ptr::null_mut(), len: 0, borrow: PhantomData });

    /// # Safety
    /// For `'a`, `len` bytes at `start` can be written, and only this thread's views use them.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(Input { start, len, borrow: PhantomData })
    }

    #[inline]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self(Input { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData })
    }

    #[inline]
    pub fn input(self) -> Input<'a> {
        self.0
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    #[inline]
    pub fn block(self, index: usize, block_len: usize) -> Self {
        Self(self.0.block(index, block_len))
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.start
    }

    #[inline]
    pub fn starts_at(self, other: Input) -> bool {
        self.0.start == other.start
    }

    /// Does nothing for an in-place call, whose bytes are here already.
    #[inline]
    pub fn copy_from(self, from: Input) {
        assert!(from.len == self.len());
        if from.len > 0 && !self.starts_at(from) {
            // SAFETY: both views point to `len` bytes, and `copy_from` allows an overlap.
            unsafe { self.0.start.copy_from(from.start, from.len) }
        }
    }

    /// Lends the bytes as a slice. `body` must not view the same bytes again; `Send` keeps it from
    /// capturing a view.
    #[inline]
    pub fn with_slice<T>(self, body: impl FnOnce(&mut [u8]) -> T + Send) -> T {
        let Input { start, len, .. } = self.0;
        // SAFETY: a view that is not empty points to `len` writable bytes.
        body(if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, len) } })
    }
}

/// A payload in shared memory. Its users take turns, by way of an atomic flag beside it.
#[repr(transparent)]
#[derive(Zeroable)]
pub(crate) struct SharedBytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: the bytes are reached only through views, and any values are valid in them.
unsafe impl<const N: usize> Sync for SharedBytes<N> {}

impl<const N: usize> SharedBytes<N> {
    #[inline]
    pub fn view(&self) -> Output<'_> {
        Output(Input { start: self.0.get().cast(), len: N, borrow: PhantomData })
    }
}

/// Zeroed memory that only this user can open. It has no name, so it goes with its last user.
pub(crate) fn anonymous_file(bytes: usize) -> Result<OwnedFd> {
    let file = memfd_create("comm-lib", MemfdFlags::CLOEXEC).context("creating shared memory")?;
    fchmod(&file, Mode::RUSR | Mode::WUSR).context("making shared memory private")?;
    ftruncate(&file, bytes as u64).context("sizing shared memory")?;
    Ok(file)
}

/// A shared mapping of a part of an [`anonymous_file`]. Pages that nobody touches cost nothing.
pub(crate) struct Mapping(pub MmapRaw);

impl Mapping {
    pub fn new(file: &OwnedFd, offset: usize, len: usize) -> Result<Self> {
        let map = MmapOptions::new().offset(offset as u64).len(len).map_raw(file);
        map.map(Self).context("mapping shared memory")
    }

    /// For a mapping whose users take turns with each of its bytes.
    pub fn view(&self) -> Output<'_> {
        Output(Input { start: self.0.as_mut_ptr(), len: self.0.len(), borrow: PhantomData })
    }

    /// `T` consists of atomics and [`SharedBytes`], and every user of `offset` takes it for a `T`.
    #[inline]
    pub fn at<T: Zeroable + Sync>(&self, offset: usize) -> &T {
        let start = self.0.as_ptr().wrapping_add(offset).cast::<T>();
        assert!(offset + size_of::<T>() <= self.0.len() && start.is_aligned());
        // SAFETY: the range is mapped and aligned. It began as zeros, which are a valid `T`.
        unsafe { &*start }
    }
}
