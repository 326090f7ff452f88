//! How a collective is cut up for the pipelined path, which `gpu/kernels/pipeline.cuh` describes.

use crate::collective::Pattern;

/// The rounds from a write to a peer until the peer reads it.
pub(crate) const LAG: usize = 2;
/// Pieces start on cache lines, and keep their buffer's alignment.
const PIECE_ALIGNMENT: usize = 128;

/// A rank's slots. Each block has `2 * LAG` of them.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    pub ranks: usize,
    /// The size of one.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    /// The ranks that each combine a piece of every step, and forward it. They wrap around. Without
    /// any, every receiver gets its data straight from the senders.
    pub first_owner: usize,
    pub owners: usize,
    pub piece_bytes: usize,
    pub steps: usize,
}

impl Slots {
    /// `bytes` is the call's count in bytes, and `blocks` are the kernel's.
    pub fn plan(self, pattern: Pattern, bytes: usize, blocks: usize) -> Plan {
        let ranks = self.ranks;
        let (first_owner, owners) = match pattern.only_sender.or(pattern.only_receiver) {
            _ if pattern.scatters || pattern.gathers => (0, 0),
            // The root's link is the busiest. If the root owns nothing, each byte crosses it once.
            Some(root) if ranks > 2 => ((root + 1) % ranks, ranks - 1),
            // Between two ranks, owners save no byte on the link. They only save reads of memory.
            None if ranks > 2 || ranks == 2 && bytes > blocks * self.bytes => (0, ranks),
            _ => (0, 0),
        };
        let places = if owners > 0 { 2 * ranks } else { ranks };
        let largest = self.bytes / places / PIECE_ALIGNMENT * PIECE_ALIGNMENT;
        let share = bytes.div_ceil(blocks * owners.max(1)).max(1);
        let piece_bytes = share.next_multiple_of(PIECE_ALIGNMENT).min(largest);
        Plan { first_owner, owners, piece_bytes, steps: share.div_ceil(piece_bytes) }
    }
}

impl Plan {
    pub fn rounds(self) -> usize {
        self.steps + if self.owners > 0 { 2 * LAG } else { LAG }
    }
}
