//! One operation with untyped buffers: what every API ends in and every back end starts from.

use std::ffi::c_void;
use std::fmt;
use std::ops::Range;

use crate::{DataType, Error, ReduceOp, Result};

/// What a [`Call`] does. `count` is the call's, and `n` the number of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Operation {
    /// Waits for every rank.
    Barrier,
    /// `count` in, `count` out.
    AllReduce { op: ReduceOp },
    /// `count` in at the root, `count` out.
    Broadcast { root: usize },
    /// `count` in, `count` out at the root.
    Reduce { op: ReduceOp, root: usize },
    /// `count` in, `n * count` out.
    AllGather,
    /// `n * count` in, `count` out.
    ReduceScatter { op: ReduceOp },
    /// `n * count` in, `n * count` out.
    AllToAll,
    /// `count` in, `n * count` out at the root.
    Gather { root: usize },
    /// `n * count` in at the root, `count` out.
    Scatter { root: usize },
    /// `count` in.
    Send { peer: usize },
    /// `count` out.
    Recv { peer: usize },
}

const NAMES: [&str; 11] = [
    "barrier",
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "send",
    "recv",
];

impl Operation {
    /// The index into [`NAMES`], the reduction and the root or peer.
    fn parts(self) -> (u8, Option<ReduceOp>, Option<usize>) {
        match self {
            Self::Barrier => (0, None, None),
            Self::AllReduce { op } => (1, Some(op), None),
            Self::Broadcast { root } => (2, None, Some(root)),
            Self::Reduce { op, root } => (3, Some(op), Some(root)),
            Self::AllGather => (4, None, None),
            Self::ReduceScatter { op } => (5, Some(op), None),
            Self::AllToAll => (6, None, None),
            Self::Gather { root } => (7, None, Some(root)),
            Self::Scatter { root } => (8, None, Some(root)),
            Self::Send { peer } => (9, None, Some(peer)),
            Self::Recv { peer } => (10, None, Some(peer)),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES[usize::from(self.parts().0)]
    }

    /// The lengths of the input and the output on `rank`, in units of the call's count.
    pub(crate) fn blocks(self, rank: usize, size: usize) -> (usize, usize) {
        let at = |root| usize::from(rank == root);
        match self {
            Self::Barrier => (0, 0),
            Self::AllReduce { .. } => (1, 1),
            Self::Broadcast { root } => (at(root), 1),
            Self::Reduce { root, .. } => (1, at(root)),
            Self::AllGather => (1, size),
            Self::ReduceScatter { .. } => (size, 1),
            Self::AllToAll => (size, size),
            Self::Gather { root } => (1, size * at(root)),
            Self::Scatter { root } => (size * at(root), 1),
            Self::Send { .. } => (1, 0),
            Self::Recv { .. } => (0, 1),
        }
    }
}

/// An operation on raw buffers, for bindings to other languages.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub(crate) operation: Operation,
    pub(crate) send: *const u8,
    pub(crate) recv: *mut u8,
    pub(crate) count: usize,
    pub(crate) datatype: DataType,
    /// Present when the buffers are GPU memory.
    pub(crate) stream: Option<*mut c_void>,
}

/// A count has 44 bits of a [`Signature`].
const MAX_COUNT: usize = (1 << 44) - 1;

impl Call {
    /// A call on host memory.
    pub fn new(
        operation: Operation,
        send: *const c_void,
        recv: *mut c_void,
        count: usize,
        datatype: DataType,
    ) -> Self {
        let (send, recv) = (send.cast(), recv.cast());
        Self { operation, send, recv, count, datatype, stream: None }
    }

    /// The same call on GPU memory, queued on the driver's `stream`.
    pub fn on_stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream), ..self }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.datatype.size()
    }

    /// Cuts one block's bytes into pieces. An empty call has one empty piece, so that it still
    /// meets its peers and is compared with theirs.
    pub(crate) fn pieces(&self, longest: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = self.bytes();
        (0..total.max(1)).step_by(longest).map(move |start| start..total.min(start + longest))
    }

    pub(crate) fn invalid(&self, why: impl fmt::Display) -> Error {
        Error::argument(format!("{}: {why}", self.operation.name()))
    }

    pub(crate) fn validate(&self, rank: usize, size: usize) -> Result<()> {
        if let Some(other) = self.operation.parts().2.filter(|other| *other >= size) {
            return Err(self.invalid(format!("there is no rank {other} among {size}")));
        }
        if self.count > MAX_COUNT {
            return Err(self.invalid(format!("a count of {} is too large", self.count)));
        }
        let (blocks_in, blocks_out) = self.operation.blocks(rank, size);
        let (send, recv) = (self.send.addr(), self.recv.addr());
        let (send_bytes, recv_bytes) = (blocks_in * self.bytes(), blocks_out * self.bytes());
        for (which, address, bytes) in [("send", send, send_bytes), ("receive", recv, recv_bytes)] {
            if address == 0 && bytes > 0 {
                return Err(self.invalid(format!("the {which} buffer is null")));
            }
        }
        let overlap = send_bytes > 0
            && recv_bytes > 0
            && send < recv.wrapping_add(recv_bytes)
            && recv < send.wrapping_add(send_bytes);
        // In place, the shorter buffer is this rank's block of the longer one.
        let offset = |blocks, other| if blocks < other { rank * self.bytes() } else { 0 };
        let in_place = send.wrapping_sub(offset(blocks_in, blocks_out))
            == recv.wrapping_sub(offset(blocks_out, blocks_in));
        if overlap && !in_place {
            return Err(self.invalid("the buffers overlap, but not as an in-place call does"));
        }
        Ok(())
    }

    pub(crate) fn signature(&self) -> Signature {
        let (name, op, rank) = self.operation.parts();
        Signature(
            (self.count as u64) << 20
                | u64::from(name) << 16
                | (self.datatype as u64) << 12
                | op.map_or(0xf, |op| op as u64) << 8
                | rank.map_or(0xff, |rank| rank as u64),
        )
    }
}

/// All that the ranks of a collective must agree on, in one word that they exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature(pub u64);

impl Signature {
    fn nibble(self, shift: u32) -> usize {
        (self.0 >> shift & 0xf) as usize
    }

    pub fn name(self) -> &'static str {
        NAMES.get(self.nibble(16)).unwrap_or(&"an unknown operation")
    }

    /// The error for a `peer` whose call number `sequence` differs from `rank`'s.
    pub fn disagreement(self, rank: usize, theirs: Self, peer: usize, sequence: u64) -> Error {
        Error::usage(format!(
            "ranks disagree on call #{sequence}: rank {rank} called {self}, rank {peer} called {theirs}"
        ))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let Some(datatype) = DataType::ALL.get(self.nibble(12)).filter(|_| self.nibble(16) > 0)
        else {
            return Ok(());
        };
        write!(f, "({} x {datatype}", self.0 >> 20)?;
        if let Some(op) = ReduceOp::ALL.get(self.nibble(8)) {
            write!(f, ", {op}")?;
        }
        match self.0 & 0xff {
            0xff => f.write_str(")"),
            rank => write!(f, ", rank {rank})"),
        }
    }
}
