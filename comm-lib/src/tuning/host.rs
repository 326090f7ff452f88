//! The host back end's choices.

use crate::config::Limits;
use crate::transport::shm::{INLINE_BYTES, STEP_BYTES};
use crate::{Algorithms, Call, Operation};

/// LL is faster only while the payload fits beside its flag.
pub(crate) const PROTOCOL_LIMITS: Limits = Limits { ll: INLINE_BYTES, ll128: 0 };
/// The piece that is in flight on one connection. It fills a channel, and stays in a core's cache.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;
/// Up to this size, the steps that a tree saves outweigh the bytes that a ring saves.
const TREE_BYTES: usize = 128 << 10;
/// The most that Bruck's algorithm gathers on a rank at a time.
const BRUCK_BYTES: usize = 64 << 10;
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

/// For a collective that is made of point-to-point messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Bruck,
    Tree,
    /// Or direct messages, for the collectives in which a ring would move more.
    Ring,
}

/// The longest piece of a block that Bruck's algorithm takes at a time.
pub(crate) fn bruck_piece(operation: Operation, size: usize) -> usize {
    let blocks: usize = (0..size).map(|rank| operation.blocks(rank, size).0).sum();
    BRUCK_BYTES / blocks.max(1) / 8 * 8
}

pub(crate) fn algorithm(call: &Call, size: usize, allowed: &Algorithms) -> Algorithm {
    let is_small = call.bytes() <= bruck_piece(call.operation, size);
    let has_tree = matches!(
        call.operation,
        Operation::AllReduce { .. } | Operation::Reduce { .. } | Operation::Broadcast { .. }
    );
    let suits_a_tree = has_tree && size > 4 && call.bytes() <= TREE_BYTES;
    match allowed.choose_ring(call.operation, !is_small && !suits_a_tree) {
        true => Algorithm::Ring,
        false if has_tree && !is_small => Algorithm::Tree,
        false => Algorithm::Bruck,
    }
}
