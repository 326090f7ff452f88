//! What the host and the kernels agree on. `kernels/meeting.cuh` has the other side.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// A GPU has at most 32 hardware queues, and ranks that share one need a queue each.
pub(super) const MAX_RANKS: usize = 32;
pub(super) const MAX_BLOCKS: usize = 256;
pub(super) const MAX_THREADS: usize = 512;
/// The lines of LL data that one block posts to each peer.
pub(super) const DATA_LINES: usize = 256;
/// A longer message between separate contexts takes several kernels.
pub(super) const STAGING_BYTES: usize = 32 << 20;

const CONTROL_BYTES: usize = 4096;
const CONTROL_LINES: usize = 4;
/// Rounded up to whole cache lines.
const INBOX_LINES: usize = (CONTROL_LINES + DATA_LINES).next_multiple_of(8);
const LINE_BYTES: usize = 16;

pub(super) const CONSTANTS: [(&str, usize); 6] = [
    ("MAX_RANKS", MAX_RANKS),
    ("MAX_BLOCKS", MAX_BLOCKS),
    ("MAX_THREADS", MAX_THREADS),
    ("CONTROL_BYTES", CONTROL_BYTES),
    ("CONTROL_LINES", CONTROL_LINES),
    ("INBOX_LINES", INBOX_LINES),
];

/// Where an arena's inboxes end.
pub(super) fn staging_offset(ranks: usize, blocks: usize) -> usize {
    CONTROL_BYTES + blocks * 2 * ranks * INBOX_LINES * LINE_BYTES
}

/// How the ranks reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// All ranks share a context, so they can address each other's buffers.
    Direct,
    /// Through the library's own buffers, which can be mapped into any process and GPU.
    Staged,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Args {
    pub send: u64,
    pub recv: u64,
    pub count: u64,
    pub signature: u64,
    pub timeout_ns: u64,
    pub staging_offset: u64,
    pub status: u64,
    pub rank: u32,
    pub ranks: u32,
    pub op: u32,
    pub arenas: [u64; MAX_RANKS],
}

/// The host writes the first two fields, and a kernel that gives up writes the rest.
#[repr(C)]
#[derive(Default)]
pub(super) struct Status {
    pub stop: AtomicU32,
    /// A bit for each rank that has left or died.
    pub gone: AtomicU32,
    pub fault: AtomicU32,
    pub peer: AtomicU32,
    pub call: AtomicU64,
    pub mine: AtomicU64,
    pub theirs: AtomicU64,
}

pub(super) mod fault {
    pub const NONE: u32 = 0;
    pub const STOPPED: u32 = 1;
    pub const TIMED_OUT: u32 = 2;
    pub const PEER_GONE: u32 = 3;
    pub const DISAGREED: u32 = 4;
}
