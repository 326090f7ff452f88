//! The structs and constants that the host and the kernels share. [`header`] is the kernels' side.

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::header::{constant_declarations, shared_structs};
use crate::ReduceOp;
use crate::collective::{PRE_MULTIPLIED_SUM, Signature};
use crate::host::device::MAX_SOURCES;
use crate::tuning::gpu::{
    CHUNK_LINES, MAX_BLOCKS, MAX_DATA_THREADS, MAX_P2P_RANKS, MAX_THREADS, MAX_WARPS,
    PIPELINE_THREADS, PROXY_BLOCKS, Planner, SLOTS,
};
use crate::tuning::pipeline::LAG;
use crate::types::Protocol;

/// The sends and receives that fit in a launch's arguments. A launch has at most as many queues.
pub(super) const MAX_TRANSFERS: usize = 2 * MAX_P2P_RANKS;
/// A launch with more transfers finds them in a table in the arena, which holds this many.
pub(super) const TABLE_TRANSFERS: usize = u16::MAX as usize;
/// The transfers that one launch writes into that table. Its arguments may have 4 KiB.
pub(super) const STORED_TRANSFERS: usize = 4080 / size_of::<Transfer>();
/// The commands that the proxy can have posted to one block.
pub(super) const FIFO_SLOTS: usize = 32;
/// The queues of sends, by peer, are followed by those of receives and then that of collectives.
pub(super) const COLLECTIVE_QUEUE: usize = 2 * MAX_P2P_RANKS;

/// The phases of a call, as bits. One launch may run any of them.
pub(super) const POST: u32 = 1;
pub(super) const WORK: u32 = 2;
pub(super) const END: u32 = 4;
pub(super) const ALL_PHASES: u32 = POST | WORK | END;

/// Why a kernel gave up.
pub(super) const NO_FAULT: u32 = 0;
pub(super) const STOPPED: u32 = 1;
pub(super) const TIMED_OUT: u32 = 2;
pub(super) const PEER_GONE: u32 = 3;
pub(super) const DISAGREED: u32 = 4;
const OVERLAPPED: u32 = 5;

const DEVICE_STATE_BYTES: usize = size_of::<DeviceState>().next_multiple_of(4096);
const LINE_BYTES: usize = 16;
const HEADER_LINES: usize = 8;
/// LL and LL128 have an area each, or one protocol's data could pass for the other's flags.
const INBOX_LINES: usize = HEADER_LINES + 2 * MAX_DATA_THREADS;
const SLOT_LINES: usize = HEADER_LINES + 2 * CHUNK_LINES;
const MESSAGE_MASK: u64 = Signature::MESSAGE_MASK;

/// The text of `layout.cuh`.
pub(super) fn header() -> String {
    let constants = constant_declarations!(
        MAX_P2P_RANKS MAX_BLOCKS MAX_THREADS PIPELINE_THREADS MAX_DATA_THREADS MAX_TRANSFERS SLOTS CHUNK_LINES LAG
        DEVICE_STATE_BYTES HEADER_LINES INBOX_LINES MESSAGE_MASK COLLECTIVE_QUEUE POST WORK END ALL_PHASES
        NO_FAULT STOPPED TIMED_OUT PEER_GONE DISAGREED OVERLAPPED PRE_MULTIPLIED_SUM FIFO_SLOTS
    );
    let declare =
        |name: String, value| format!("constexpr u32 {} = {value};\n", name.to_uppercase());
    let protocols =
        Protocol::ALL.map(|protocol| declare(format!("proto_{protocol}"), protocol as u32));
    let reductions = ReduceOp::ALL.iter().map(|op| declare(op.to_string(), *op as u32));
    [constants, protocols.concat(), reductions.collect(), struct_declarations()].concat()
}

/// The parts of a rank's arena, which is the GPU memory that its peers map. The arena starts with a
/// [`DeviceState`] and the collectives' inboxes.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub rings: usize,
    pub ring_slot_bytes: usize,
    /// The pipeline's slots.
    pub pipeline: usize,
    /// A word for each rank, with which access is tested.
    pub probe: usize,
    pub table: usize,
    pub end: usize,
}

impl Offsets {
    pub fn new(ranks: usize, blocks: usize, planner: &Planner) -> Self {
        let rings = DEVICE_STATE_BYTES + blocks * 2 * ranks * INBOX_LINES * LINE_BYTES;
        let ring_slot_bytes = SLOT_LINES * LINE_BYTES + planner.largest_chunk();
        let pipeline = rings + ranks * SLOTS * ring_slot_bytes;
        let probe = pipeline + planner.pipeline_bytes();
        let table = probe + MAX_P2P_RANKS * size_of::<u64>();
        let end = table + TABLE_TRANSFERS * size_of::<Transfer>();
        Self { rings, ring_slot_bytes, pipeline, probe, table, end }
    }
}

shared_structs! {
    /// The last long wait of one queue.
    struct WaitStatus {
        number: AtomicU64,
        signature: AtomicU64,
        /// When a kernel last spun in this wait.
        seen_ms: AtomicU64,
        /// The number of the last stream wait that was armed for it.
        stream_wait: AtomicU64,
    }

    /// In pinned host memory. The watchdog writes the first five fields, and the kernels the rest.
    struct HostStatus {
        /// Makes waiting kernels give up.
        stop: AtomicU32,
        /// A bit for each rank that has left or died.
        gone: AtomicU32,
        /// The kernels' clock, which is never 0.
        now_ms: AtomicU64,
        timeout_ms: AtomicU64,
        /// Lets a kernel that has given up end. Until then it holds its stream.
        released: AtomicU64,
        fault: AtomicU32,
        queue: AtomicU32,
        peer: AtomicU64,
        number: AtomicU64,
        mine: AtomicU64,
        theirs: AtomicU64,
        /// The number of the latest stream wait.
        stream_wait: AtomicU64,
        waiting: [WaitStatus; COLLECTIVE_QUEUE + 1],
    }

    /// Each rank's flag for stream waits, and its count of collective phases. It is in host memory
    /// that all ranks share; `kernels/stream_waits.cuh` has the protocol.
    struct WaitFlags {
        flags: [AtomicU32; MAX_P2P_RANKS],
        arrivals: [AtomicU64; MAX_P2P_RANKS],
    }

    /// The counters that a rank's kernels keep between launches, at the start of its arena.
    struct DeviceState {
        /// The pipeline's rounds that each block of each rank has finished, as that rank writes them.
        rounds: [[[u64; 2]; MAX_P2P_RANKS]; MAX_BLOCKS],
        /// Twice the epochs that each block of a collective has finished, plus 1 while it is in one.
        epochs: [u64; MAX_BLOCKS],
        /// By queue. Both count what came before the running kernel, until that ends.
        calls: [u64; COLLECTIVE_QUEUE + 1],
        chunks: [u64; COLLECTIVE_QUEUE],
        /// Where each warp resumes its sends or receives after a stream wait.
        cursors: [u64; MAX_WARPS],
        stream_waits: u64,
        /// The collectives that took the direct path when they had the choice.
        direct_calls: u64,
        failed: u32,
        begun_blocks: u32,
        /// The tiles of a long direct copy that warps have asked for.
        dealt_tiles: u32,
        served_peers: u32,
    }

    /// The part of the kernels' arguments that never changes.
    #[derive(Clone, Copy)]
    struct DevComm {
        arenas: [u64; MAX_P2P_RANKS] as "char*",
        status: u64 as "volatile HostStatus*",
        wait_flags: u64 as "volatile WaitFlags*",
        rings_offset: u64,
        ring_slot_bytes: u64,
        rank: u32,
        ranks: u32,
    }

    #[derive(Clone, Copy)]
    struct RankRange {
        first: u32,
        count: u32,
    }

    /// Every sender gives every receiver a block of `bytes`.
    #[derive(Clone, Copy)]
    struct CollectiveArgs {
        comm: DevComm,
        send: u64,
        recv: u64,
        bytes: u64,
        /// From one receiver's block to the next in the input, or 0 if all get the same.
        send_stride: u64,
        /// From one sender's block to the next in the output, or 0 if there is one or they are reduced.
        recv_stride: u64,
        signature: u64,
        /// The bits of the signature in which ranks may differ.
        ignored_bits: u64,
        /// For an average, what each term is multiplied by, in the type that it is accumulated in.
        factor: u64,
        senders: RankRange,
        receivers: RankRange,
        op: u32,
        factor_is_address: u32,
        phases: u32,
        /// Whether this is the call's last piece.
        ends_call: u32,
    }

    struct SimpleArgs {
        call: CollectiveArgs,
        /// For the direct path.
        deals_tiles: u32,
        is_on_one_gpu: u32,
        /// Whether every peer can address this rank's buffers.
        is_shared: u32,
        /// With stream waits, the call's launches before this one.
        launch: u32,
        /// The pipeline's.
        slots_offset: u32,
        slot_bytes: u32,
        /// These three are a [`Plan`](crate::tuning::pipeline::Plan).
        owners: RankRange,
        piece_bytes: u32,
        steps: u32,
        /// By peer, if `is_shared`.
        send_in_peers: [u64; MAX_P2P_RANKS],
        recv_in_peers: [u64; MAX_P2P_RANKS],
    }

    /// One send or receive.
    #[derive(Clone, Copy)]
    struct Transfer {
        /// For a shared send, the receiver's address for the buffer.
        address: u64,
        bytes: u64,
        signature: u64,
        /// 0 if the message is one chunk.
        chunk_bytes: u32,
        protocol: u16,
        is_shared: u16,
    }

    /// A launch's sends to one peer, or its receives from one.
    #[derive(Clone, Copy)]
    struct PeerQueue {
        index: u16,
        first_warp: u16,
        warps: u16,
        first_transfer: u16,
        transfers: u16,
    }

    #[derive(Clone, Copy)]
    struct SendRecvArgs {
        comm: DevComm,
        /// Not 0 if the transfers are in the arena's table, and not here.
        table: u64 as "const Transfer*",
        queue_count: u32,
        phases: u32,
        queues: [PeerQueue; MAX_TRANSFERS],
        transfers: [Transfer; MAX_TRANSFERS],
    }

    struct StoreTransfersArgs {
        to: u64 as "Transfer*",
        count: u64,
        transfers: [Transfer; STORED_TRANSFERS],
    }

    struct CopyArgs {
        from: u64,
        to: u64,
        bytes: u64,
    }

    /// A copy or a reduction for one block of the proxy's kernel. Without sources, it ends the block.
    #[derive(Clone, Copy, bytemuck::Pod)]
    struct ProxyCommand {
        bytes: u64,
        /// A copy may have several rows of `bytes`.
        source_stride: u64,
        target_stride: u64,
        rows: u32,
        source_count: u32,
        target_count: u32,
        reduces: u32,
        /// The rest is as in the kernels' `Arithmetic`. A pre-multiplied sum only multiplies its one
        /// source by `factor`.
        op: u32,
        count: u32,
        first_factor: u64,
        factor: u64,
        factor_is_address: u64,
        unit: u64,
        targets: [u64; 3],
        sources: [u64; MAX_SOURCES],
    }

    /// Both counters go on from one kernel to the next. Each has a cache line of its own.
    struct ProxyFifo {
        posted: AtomicU64,
        after_posted: [u64; 15],
        done: AtomicU64,
        after_done: [u64; 15],
        commands: [[AtomicU64; size_of::<ProxyCommand>() / 8]; FIFO_SLOTS],
    }

    /// In pinned host memory.
    struct ProxyMailbox {
        fifos: [ProxyFifo; PROXY_BLOCKS],
        /// The operation whose kernel has started, or 0.
        op_id: AtomicU64,
        after_op_id: [u64; 15],
        stop: AtomicU64,
    }

    struct ProxyArgs {
        mailbox: u64 as "volatile ProxyMailbox*",
        op_id: u64,
    }
}
