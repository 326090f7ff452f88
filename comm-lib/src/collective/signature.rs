//! Everything that the ranks of a call must agree on, packed so that each message can carry it.

use std::fmt;

use super::{Call, NAMES, Operation};
use crate::{DataType, Error, ReduceOp};

/// A reduction's length is in elements. Other calls only move bytes, so their length is in bytes,
/// and their data type serves only error messages.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Signature {
    /// From the high bits down: the length; four bits each for the block limit, the operation, the
    /// data type and the reduction; and a byte for the root or peer, modulo [`NO_RANK`].
    pub word: u64,
    /// The root or peer, divided by [`NO_RANK`].
    pub high_rank: u64,
}

const OPERATION: u32 = 16;
const DATATYPE: u32 = 12;
const REDUCTION: u32 = 8;
const BLOCKS: u32 = 20;
const LENGTH: u32 = 24;
const NO_REDUCTION: u64 = 0xf;
const NO_RANK: u64 = 0xff;
pub(crate) const PRE_MULTIPLIED_SUM: u32 = ReduceOp::ALL.len() as u32;
// The operations, init and split share four bits.
const _: () = assert!(NAMES.len() + 2 <= 16);

impl Signature {
    pub const INIT: Self = Self::from_word((NAMES.len() as u64) << OPERATION);
    pub const SPLIT: Self = Self::from_word((NAMES.len() as u64 + 1) << OPERATION);

    /// The bits that a send and its receive have in common.
    pub const MESSAGE_MASK: u64 = !(0xf << OPERATION | 0xf << DATATYPE | NO_RANK);
    pub const MAX_LENGTH: usize = (1 << (64 - LENGTH)) - 1;

    /// For the kernels between GPUs with peer access, whose ranks are few.
    pub const fn from_word(word: u64) -> Self {
        Self { word, high_rank: 0 }
    }

    #[inline]
    fn with_rank(word: u64, rank: Option<usize>) -> Self {
        match rank.map(|rank| rank as u64) {
            Some(rank) => Self { word: word | (rank % NO_RANK), high_rank: rank / NO_RANK },
            None => Self::from_word(word | NO_RANK),
        }
    }

    #[inline]
    pub fn of(call: &Call) -> Self {
        let (name, op, rank) = call.operation.parts();
        let op = match call.factor {
            Some(_) => PRE_MULTIPLIED_SUM.into(),
            None => op.map_or(NO_REDUCTION, |op| op as u64),
        };
        let length = if op == NO_REDUCTION { call.bytes() } else { call.count };
        Self::with_rank(
            (length as u64) << LENGTH
                | u64::from(call.max_blocks.map_or(0, |blocks| blocks.ilog2() + 1)) << BLOCKS
                | u64::from(name) << OPERATION
                | (call.datatype as u64) << DATATYPE
                | op << REDUCTION,
            rank,
        )
    }

    /// For a receive on `rank`: the signature of the matching send.
    #[inline]
    pub fn matching_send(self, rank: usize) -> Self {
        let send = u64::from(Operation::Send { peer: rank }.parts().0);
        Self::with_rank(self.word & Self::MESSAGE_MASK | send << OPERATION, Some(rank))
    }

    /// The bits in which the ranks of this call may differ.
    #[inline]
    pub fn ignored_bits(self) -> u64 {
        if self.nibble(REDUCTION) == NO_REDUCTION as usize { 0xf << DATATYPE } else { 0 }
    }

    #[inline]
    pub fn agrees_with(self, other: Self) -> bool {
        (self.word ^ other.word) & !self.ignored_bits() == 0 && self.high_rank == other.high_rank
    }

    #[inline]
    fn nibble(self, shift: u32) -> usize {
        (self.word >> shift & 0xf) as usize
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::INIT => "init",
            Self::SPLIT => "split",
            _ => NAMES.get(self.nibble(OPERATION)).unwrap_or(&"an unknown operation"),
        }
    }

    /// The call as errors name it.
    pub fn numbered(self, number: u64) -> String {
        match self {
            Self::INIT => "communicator init".to_owned(),
            _ => format!("{} #{number}", self.name()),
        }
    }

    /// The error for a `peer` whose call `number` differs from `rank`'s.
    pub fn disagreement(self, rank: usize, theirs: Self, peer: usize, number: u64) -> Error {
        Error::usage(format!(
            "ranks disagree on call #{number}: rank {rank} called {self}, rank {peer} called {theirs}"
        ))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let has_data = (1..NAMES.len()).contains(&self.nibble(OPERATION));
        let Some(datatype) = DataType::ALL.get(self.nibble(DATATYPE)).filter(|_| has_data) else {
            return Ok(());
        };
        let unit = if self.ignored_bits() == 0 { 1 } else { datatype.size() as u64 };
        write!(f, "({} x {datatype}", (self.word >> LENGTH) / unit)?;
        match self.nibble(REDUCTION) {
            op if op < ReduceOp::ALL.len() => write!(f, ", {}", ReduceOp::ALL[op])?,
            op if op == PRE_MULTIPLIED_SUM as usize => f.write_str(", premul_sum")?,
            _ => {}
        }
        if let Some(exponent) = self.nibble(BLOCKS).checked_sub(1) {
            write!(f, ", at most {} blocks", 1 << exponent)?;
        }
        match self.word & NO_RANK {
            NO_RANK => f.write_str(")"),
            low => write!(f, ", rank {})", self.high_rank * NO_RANK + low),
        }
    }
}
