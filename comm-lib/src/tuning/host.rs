//! The host back end's choices within one node.

use crate::config::Limits;
use crate::transport::shm::{INLINE_BYTES, STEP_BYTES};
use crate::{Call, Operation};

/// LL is faster only while the payload fits beside its flag.
pub(crate) const PROTOCOL_LIMITS: Limits = Limits { ll: INLINE_BYTES, ll128: 0 };
/// In a step every rank reads from every other. More ranks on a node use two levels.
pub(crate) const MAX_STEP_RANKS: usize = 64;
/// Up to this many bytes read from peers, a reduction's second step costs more than it saves.
const ONE_STEP_BYTES: usize = 16 << 10;
/// Two of these and the slots stay in a core's cache.
const PAIR_CHUNK_BYTES: usize = 128 << 10;

/// Within a node: the longest piece of a block for a call that takes one step a piece. `None` for
/// an all-reduce or reduce that is faster as a reduce-scatter and an all-gather.
#[inline]
pub(crate) fn one_step_piece(call: &Call, size: usize) -> Option<usize> {
    let is_small = call.bytes() * (size - 1).max(1) <= ONE_STEP_BYTES;
    match call.operation {
        // A pair reads no less in two steps. But narrow types are bound by arithmetic, which two
        // steps divide between the ranks.
        Operation::AllReduce { .. } if size == 2 && call.datatype.size() >= 4 => {
            Some(PAIR_CHUNK_BYTES)
        }
        Operation::AllReduce { .. } | Operation::Reduce { .. } => {
            is_small.then_some(PAIR_CHUNK_BYTES)
        }
        operation if operation.pattern().scatters => Some(STEP_BYTES / size / 64 * 64),
        _ => Some(STEP_BYTES),
    }
}
