//! What the host and the kernels agree on. `kernels/layout.cuh` has the other side.

use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Zeroable;

use crate::signature::Signature;

/// A GPU has at most 32 hardware queues, and ranks that share one need a queue each.
pub(super) const MAX_RANKS: usize = 32;
pub(super) const MAX_BLOCKS: usize = 256;
pub(super) const MAX_THREADS: usize = 512;
/// The threads of a block that move LL or LL128 data. One more warp compares the calls.
pub(super) const MAX_MOVERS: usize = MAX_THREADS - 64;
/// The sends and receives that fit in a launch's arguments. It has as many lanes at most.
pub(super) const MAX_TRANSFERS: usize = 2 * MAX_RANKS;
/// A launch with more finds them in a table in the arena, which holds this many.
pub(super) const TABLE_TRANSFERS: usize = u16::MAX as usize;
/// Those that one launch writes into the table. Its arguments may have 4 KiB.
pub(super) const STORED_TRANSFERS: usize = 168;
/// The warps of one such launch.
pub(super) const MAX_WORKERS: usize = 2048;
/// The chunks that can be on their way from one rank to another.
pub(super) const SLOTS: usize = 128;
/// The lines of LL or LL128 data in one chunk.
pub(super) const CHUNK_LINES: usize = 128;
/// A longer collective between separate contexts goes in pieces. All of a rank's rings together
/// hold as much again.
pub(super) const STAGING_BYTES: usize = 32 << 20;
pub(super) const RELAY_BLOCKS: usize = 8;
pub(super) const COLLECTIVE_LANE: usize = 2 * MAX_RANKS;

const CONTROL_BYTES: usize = 20 << 10;
const LINE_BYTES: usize = 16;
const HEADER_LINES: usize = 8;
/// LL and LL128 have an area each, or one's data could pass for the other's flags.
const INBOX_LINES: usize = HEADER_LINES + 2 * MAX_MOVERS;
const SLOT_LINES: usize = HEADER_LINES + 2 * CHUNK_LINES;

pub(super) const CONSTANTS: [(&str, u64); 18] = [
    ("MAX_RANKS", MAX_RANKS as u64),
    ("MAX_BLOCKS", MAX_BLOCKS as u64),
    ("MAX_THREADS", MAX_THREADS as u64),
    ("MAX_MOVERS", MAX_MOVERS as u64),
    ("MAX_TRANSFERS", MAX_TRANSFERS as u64),
    ("STORED_TRANSFERS", STORED_TRANSFERS as u64),
    ("MAX_WORKERS", MAX_WORKERS as u64),
    ("SLOTS", SLOTS as u64),
    ("CHUNK_LINES", CHUNK_LINES as u64),
    ("RELAY_BLOCKS", RELAY_BLOCKS as u64),
    ("CONTROL_BYTES", CONTROL_BYTES as u64),
    ("HEADER_LINES", HEADER_LINES as u64),
    ("INBOX_LINES", INBOX_LINES as u64),
    ("MESSAGE_MASK", Signature::MESSAGE_MASK),
    ("COLLECTIVE_SIZE", size_of::<Collective>() as u64),
    ("MESSAGES_SIZE", size_of::<Messages>() as u64),
    ("STATUS_SIZE", size_of::<Status>() as u64),
    ("DESK_SIZE", size_of::<Desk>() as u64),
];

/// How the ranks' kernels reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// All ranks share a context, so they can address each other's buffers.
    Direct,
    /// Through the library's own buffers, which can be mapped into any process and GPU.
    Staged,
}

/// Where the parts of a rank's arena are.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub rings: usize,
    /// The Simple data that a slot holds.
    pub chunk_bytes: usize,
    pub slot_bytes: usize,
    pub staging: usize,
    /// A word for each rank, with which access is tested.
    pub probe: usize,
    pub table: usize,
    pub end: usize,
}

impl Offsets {
    pub fn new(ranks: usize, blocks: usize, path: Path) -> Self {
        let staging_bytes = if path == Path::Staged { STAGING_BYTES } else { 0 };
        let rings = CONTROL_BYTES + blocks * 2 * ranks * INBOX_LINES * LINE_BYTES;
        let chunk_bytes = staging_bytes / ranks.next_power_of_two() / SLOTS;
        let slot_bytes = SLOT_LINES * LINE_BYTES + chunk_bytes;
        let staging = rings + ranks * SLOTS * slot_bytes;
        let probe = staging + staging_bytes;
        let table = probe + MAX_RANKS * size_of::<u64>();
        let end = table + TABLE_TRANSFERS * size_of::<Transfer>();
        Self { rings, chunk_bytes, slot_bytes, staging, probe, table, end }
    }
}

/// The part of the kernels' arguments that never changes.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Team {
    pub arenas: [u64; MAX_RANKS],
    pub status: u64,
    pub board: u64,
    pub rings_offset: u64,
    pub slot_bytes: u64,
    pub rank: u32,
    pub ranks: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Ranks {
    pub first: u32,
    pub count: u32,
}

/// Which parts of a call one launch does.
pub(super) mod phase {
    pub const POST: u32 = 1;
    pub const WORK: u32 = 2;
    pub const END: u32 = 4;
    pub const ALL: u32 = POST | WORK | END;
}

/// Every sender gives every receiver a block of `bytes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Collective {
    pub team: Team,
    pub send: u64,
    pub recv: u64,
    pub bytes: u64,
    /// From one receiver's block to the next in the input, or 0 if all get the same.
    pub send_stride: u64,
    /// From one sender's block to the next in the output, or 0 if there is one or they are reduced.
    pub recv_stride: u64,
    pub signature: u64,
    /// The bits of the signature in which ranks may differ.
    pub free_bits: u64,
    /// For an average, what each term is multiplied by, in the type that it is accumulated in.
    pub factor: u64,
    pub senders: Ranks,
    pub receivers: Ranks,
    pub op: u32,
    pub factor_is_address: u32,
    pub phases: u32,
    /// Whether this is the call's last piece.
    pub ends_call: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Transfer {
    pub address: u64,
    pub bytes: u64,
    pub signature: u64,
    /// 0 if the message is one chunk.
    pub chunk_bytes: u32,
    pub protocol: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Lane {
    pub index: u16,
    pub first_worker: u16,
    pub workers: u16,
    pub first_transfer: u16,
    pub transfers: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Messages {
    pub team: Team,
    /// The address of the table, if the transfers are there and not here.
    pub table: u64,
    pub lane_count: u32,
    pub phases: u32,
    pub lanes: [Lane; MAX_TRANSFERS],
    pub transfers: [Transfer; MAX_TRANSFERS],
}

/// A part of the table, and where it goes.
#[repr(C)]
pub(super) struct TablePart {
    pub to: u64,
    pub count: u64,
    pub transfers: [Transfer; STORED_TRANSFERS],
}

/// A copy that is left out once the rank that has `arena` has failed.
#[repr(C)]
pub(super) struct Stage {
    pub rows: Rows,
    pub arena: u64,
}

/// A copy of `count` rows of `bytes`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
pub(super) struct Rows {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
    pub count: u64,
    pub from_stride: u64,
    pub to_stride: u64,
}

impl Rows {
    pub fn new(from: u64, to: u64, bytes: usize, count: usize, strides: [usize; 2]) -> Self {
        let [from_stride, to_stride] = strides.map(|stride| stride as u64);
        Self { from, to, bytes: bytes as u64, count: count as u64, from_stride, to_stride }
    }
}

/// What a lane last waited for at length.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Waiting {
    pub number: AtomicU64,
    pub signature: AtomicU64,
    /// When a kernel last spun for it.
    pub seen_ms: AtomicU64,
    /// Which gate last closed for it.
    pub gate: AtomicU64,
}

/// In host memory. The host writes the first five fields, and the kernels the rest.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Status {
    /// Makes waiting kernels give up.
    pub stop: AtomicU32,
    /// A bit for each rank that has left or died.
    pub gone: AtomicU32,
    /// The kernels' clock, which is never 0.
    pub now_ms: AtomicU64,
    pub timeout_ms: AtomicU64,
    /// Lets a kernel that has given up end. Until then it holds its stream.
    pub released: AtomicU64,
    pub fault: AtomicU32,
    pub lane: AtomicU32,
    pub peer: AtomicU64,
    pub number: AtomicU64,
    pub mine: AtomicU64,
    pub theirs: AtomicU64,
    /// How many gates there have been.
    pub gate: AtomicU64,
    pub waiting: [Waiting; COLLECTIVE_LANE + 1],
}

pub(super) mod fault {
    pub const NONE: u32 = 0;
    pub const STOPPED: u32 = 1;
    pub const TIMED_OUT: u32 = 2;
    pub const PEER_GONE: u32 = 3;
    pub const DISAGREED: u32 = 4;
}

/// In host memory that all ranks share. `kernels/gates.cuh` explains it.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Board {
    pub bells: [AtomicU32; MAX_RANKS],
    pub arrivals: [AtomicU64; MAX_RANKS],
}

/// In host memory: where the relay thread and its kernel meet.
#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Desk {
    pub stop: AtomicU64,
    /// The call whose kernel has started, or 0.
    pub ticket: AtomicU64,
    /// Counts the requests. Storing it publishes the next two fields.
    pub serial: AtomicU64,
    pub is_over: AtomicU64,
    pub rows: [AtomicU64; size_of::<Rows>() / 8],
    /// The last request that each block has served.
    pub done: [AtomicU64; RELAY_BLOCKS],
}

#[repr(C)]
pub(super) struct Errand {
    pub desk: u64,
    pub ticket: u64,
}
