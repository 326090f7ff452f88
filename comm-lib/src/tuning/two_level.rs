//! The algorithm, the pieces and the lanes of a two-level collective.

use crate::net::ConnectionKind;
use crate::transport::shm::LANE_STEP_BYTES;
use crate::{Algorithms, Call, Operation};

/// Each member reads from every other, and a kernel reduces at most this many buffers.
pub(crate) const MAX_GROUP_SIZE: usize = 32;
/// A round on a rail has up to this many terms, and one peer less.
pub(crate) const RADIX: usize = 8;
/// The most that Bruck's algorithm gathers, for each group of a round. It saves about a message for
/// each of them.
const BRUCK_BYTES: usize = 40 << 10;
/// A message costs about as much as 30 KiB. Much shorter ones would cost more than a lane gains.
const SHORTEST_MESSAGE: usize = 256 << 10;
/// Among more than two groups, longer shares were a tenth slower: more of them is in flight at once.
const LONGEST_SHARE: usize = 2 << 20;
/// A shorter piece is not worth another rail, with its messages and connections.
pub(crate) const SMALLEST_SHARE: usize = 32 << 10;
/// From this share of a call for each thread, another thread gains more than waking it costs.
const SHARE_FOR_A_THREAD: usize = 512 << 10;
/// An element of any type.
const ELEMENT_BYTES: usize = 8;

/// The memory of one lane.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// A rail's share of a piece.
    pub rail_bytes: usize,
    /// A rank's outbox.
    pub step_bytes: usize,
    pub lanes: usize,
}

pub(crate) const HOST: Capacity =
    Capacity { rail_bytes: 4 << 20, step_bytes: LANE_STEP_BYTES, lanes: 2 };
pub(crate) const GPU: Capacity =
    Capacity { rail_bytes: 2 << 20, step_bytes: 8 << 20, lanes: ConnectionKind::LANES };

/// How a communicator's ranks are grouped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub ranks: usize,
    pub groups: usize,
    /// The sizes of the smallest and the largest group.
    pub rails: usize,
    pub largest: usize,
}

impl Shape {
    /// An upper bound on the ranks whose blocks one rail carries.
    fn blocks_on_a_rail(self) -> usize {
        self.groups * self.largest.div_ceil(self.rails)
    }

    /// Whether a piece can hold an element for each rank. That fails only for thousands of very
    /// unequal groups.
    pub fn fits(self) -> bool {
        self.blocks_on_a_rail() * ELEMENT_BYTES <= HOST.rail_bytes.min(GPU.rail_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// For any small call.
    Bruck,
    /// For an all-reduce, an all-gather and a reduce-scatter.
    Circulant,
    /// These two are for a broadcast and a reduce.
    Chain,
    Tree,
    Direct,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub algorithm: Algorithm,
    /// Whether the algorithm's own first messages cannot open the call.
    pub needs_barrier: bool,
    /// The longest range of the call's count that a lane takes at a time.
    pub piece_bytes: usize,
    pub lanes: usize,
    pub most_threads: usize,
    /// With how many ranks the direct algorithm exchanges a piece at once.
    pub partners: usize,
}

impl Capacity {
    /// The host memory of all lanes.
    pub const fn scratch_bytes(self) -> usize {
        self.lanes * 3 * self.rail_bytes
    }

    /// `most_sources` is how many buffers can be reduced at once.
    pub fn plan(
        self,
        call: &Call,
        shape: Shape,
        allowed: &Algorithms,
        most_sources: usize,
    ) -> Plan {
        let (pattern, bytes) = (call.operation.pattern(), call.bytes());
        let senders = if pattern.only_sender.is_some() { 1 } else { shape.ranks };
        let gathered =
            bytes.saturating_mul(senders * if pattern.scatters { shape.ranks } else { 1 });
        let is_small = gathered <= BRUCK_BYTES * shape.groups.clamp(2, RADIX)
            && (call.operation.reduction().is_none() || senders <= most_sources);
        if bytes == 0 || is_small && !allowed.choose_ring(call.operation, false) {
            let algorithm = Algorithm::Bruck;
            return Plan {
                algorithm,
                needs_barrier: false,
                piece_bytes: bytes,
                lanes: 1,
                most_threads: 1,
                partners: 1,
            };
        }
        // The largest piece for which a rail has a share of `rail_bytes`.
        let piece_for = |rail_bytes: usize| match call.operation {
            _ if !pattern.scatters && !pattern.gathers => {
                self.step_bytes.min(rail_bytes * shape.rails)
            }
            Operation::AllGather | Operation::ReduceScatter { .. } => {
                (self.step_bytes / shape.ranks).min(rail_bytes / shape.blocks_on_a_rail())
            }
            _ => (self.step_bytes / shape.largest).min(rail_bytes),
        };
        let longest = bytes
            .div_ceil(self.lanes)
            .next_multiple_of(64)
            .max(piece_for(SHORTEST_MESSAGE * shape.groups.min(RADIX)));
        let longest_share = if shape.groups > 2 { LONGEST_SHARE } else { usize::MAX };
        let longest = longest.max(ELEMENT_BYTES).min(piece_for(self.rail_bytes.min(longest_share)));
        let piece_bytes = longest - longest % if longest < 64 { ELEMENT_BYTES } else { 64 };
        let (pieces, groups) = (bytes.div_ceil(piece_bytes), shape.groups);
        let algorithm = match call.operation {
            Operation::AllReduce { .. }
            | Operation::AllGather
            | Operation::ReduceScatter { .. } => Algorithm::Circulant,
            Operation::Broadcast { .. } | Operation::Reduce { .. } => {
                let is_chain_faster =
                    pieces + groups < pieces * groups.next_power_of_two().ilog2() as usize;
                if allowed.choose_ring(call.operation, is_chain_faster) {
                    Algorithm::Chain
                } else {
                    Algorithm::Tree
                }
            }
            _ => Algorithm::Direct,
        };
        let lanes = pieces.min(self.lanes);
        Plan {
            algorithm,
            needs_barrier: algorithm != Algorithm::Circulant || groups > RADIX,
            piece_bytes,
            lanes,
            most_threads: (bytes / piece_for(SHARE_FOR_A_THREAD).max(1)).clamp(1, lanes),
            partners: (self.rail_bytes / piece_bytes.min(bytes)).clamp(1, RADIX),
        }
    }
}

/// The threads that move a GPU call's data, if `ranks` share `cores`. Half of them are left
/// to the program, and each thread gets equally many lanes.
pub(crate) fn network_threads(cores: usize, ranks: usize) -> usize {
    1 << (cores / ranks / 2).clamp(1, GPU.lanes).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DataType, ReduceOp};

    #[test]
    fn every_piece_fits_its_lane_up_to_the_most_ranks() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let largest = random.usize(1..=MAX_GROUP_SIZE);
            let rails = if random.bool() { largest } else { random.usize(1..=largest) };
            let groups =
                ((crate::bootstrap::MAX_RANKS - largest) / rails + 1) >> random.usize(..12);
            let shape = Shape {
                ranks: (groups.max(1) - 1) * rails + largest,
                groups: groups.max(1),
                rails,
                largest,
            };
            let op = ReduceOp::Sum;
            let operations =
                [Operation::AllReduce { op }, Operation::ReduceScatter { op }, Operation::AllToAll];
            let (operation, count) = (
                operations[random.usize(..3)],
                10_000 + (random.usize(..1 << 30) >> random.usize(..30)),
            );
            let call = Call::new(
                operation,
                std::ptr::null(),
                std::ptr::null_mut(),
                count,
                DataType::Float64,
            );
            for capacity in [HOST, GPU].into_iter().filter(|_| shape.fits()) {
                let plan = capacity.plan(&call, shape, &Algorithms::default(), usize::MAX);
                let piece = plan.piece_bytes.min(call.bytes());
                let (in_outbox, on_rail) = match operation {
                    Operation::AllReduce { .. } => {
                        (piece, piece.div_ceil(rails).next_multiple_of(64))
                    }
                    Operation::AllToAll => (piece * largest, piece * plan.partners),
                    _ => (piece * shape.ranks, piece * shape.blocks_on_a_rail()),
                };
                assert!(piece > 0 && piece.is_multiple_of(ELEMENT_BYTES), "{shape:?} {plan:?}");
                assert!(
                    in_outbox <= capacity.step_bytes && on_rail <= capacity.rail_bytes,
                    "{shape:?} {plan:?}"
                );
            }
        }
    }
}
