//! The operations: what each one leaves in a rank's output, and the least memory traffic it needs.

use serde::{Deserialize, Serialize};

pub const ROOT: usize = 0;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Operation {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    SendRecv,
}

/// A rank's output, as `pieces` pieces of `count` elements. Piece `p` is the sum of the inputs of
/// `summed` ranks from `first_rank + p` on, each read from `offset`.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub pieces: usize,
    pub count: usize,
    pub first_rank: usize,
    pub summed: usize,
    pub offset: usize,
}

impl Operation {
    /// Whether NCCL builds it from sends and receives.
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::AllToAll | Self::Gather | Self::Scatter | Self::SendRecv)
    }

    /// The call's count argument, when a rank's larger buffer has `elements`.
    pub fn count(self, elements: usize, ranks: usize) -> usize {
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::SendRecv => elements,
            _ => elements / ranks,
        }
    }

    /// Elements that all ranks move, with each input read once and each output written once.
    pub fn traffic(self, elements: usize, ranks: usize) -> usize {
        let pieces = match self {
            Self::AllReduce | Self::SendRecv | Self::Gather | Self::Scatter => 2 * ranks,
            Self::Broadcast | Self::Reduce => ranks + 1,
            Self::AllGather | Self::ReduceScatter => ranks * (ranks + 1),
            Self::AllToAll => 2 * ranks * ranks,
        };
        self.count(elements, ranks) * pieces
    }

    /// `None` for a rank that has no output.
    pub fn expected(self, count: usize, rank: usize, ranks: usize) -> Option<Expected> {
        let (pieces, first_rank, summed, offset) = match self {
            Self::Reduce | Self::Gather if rank != ROOT => return None,
            Self::AllReduce | Self::Reduce => (1, 0, ranks, 0),
            Self::Broadcast => (1, ROOT, 1, 0),
            Self::AllGather | Self::Gather => (ranks, 0, 1, 0),
            Self::ReduceScatter => (1, 0, ranks, rank * count),
            Self::AllToAll => (ranks, 0, 1, rank * count),
            Self::Scatter => (1, ROOT, 1, rank * count),
            Self::SendRecv => (1, (rank + ranks - 1) % ranks, 1, 0),
        };
        Some(Expected { pieces, count, first_rank, summed, offset })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::ValueEnum;

    use super::*;

    #[test]
    fn the_traffic_is_the_outputs_and_the_inputs_that_they_need() {
        let (elements, ranks) = (25, 3);
        for operation in Operation::value_variants() {
            let count = operation.count(elements, ranks);
            let (mut read, mut written, mut largest) = (BTreeSet::new(), 0, 0);
            for output in (0..ranks).filter_map(|rank| operation.expected(count, rank, ranks)) {
                written += output.pieces * count;
                largest = largest.max(output.pieces * count).max(output.offset + count);
                for source in 0..output.pieces + output.summed - 1 {
                    let source = output.first_rank + source;
                    assert!(source < ranks, "{operation:?}");
                    read.extend((0..count).map(|index| (source, output.offset + index)));
                }
            }
            assert_eq!(operation.traffic(elements, ranks), read.len() + written);
            assert!((elements + 1 - ranks..=elements).contains(&largest), "{operation:?}");
        }
    }
}
