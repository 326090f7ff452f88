//! One operation with untyped buffers: what every API ends in and every back end starts from.

use std::ffi::c_void;
use std::fmt;
use std::num::{NonZeroU8, NonZeroUsize};
use std::ops::Range;
use std::ptr::NonNull;

use crate::config::choices::Protocol;
use crate::log::{Subsystem, info};
use crate::signature::Signature;
use crate::{DataType, Error, Factor, ReduceOp, Result};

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

pub(crate) const NAMES: [&str; 11] = [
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
    pub(crate) fn parts(self) -> (u8, Option<ReduceOp>, Option<usize>) {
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

    pub(crate) fn reduction(self) -> Option<ReduceOp> {
        self.parts().1
    }

    /// The other end of a send or a receive.
    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Send { peer } | Self::Recv { peer } => Some(peer),
            _ => None,
        }
    }

    /// Calls with the same lane run in order, and others side by side.
    pub(crate) fn lane(self) -> Option<(u8, usize)> {
        self.peer().map(|peer| (self.parts().0, peer))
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
    pub(crate) factor: Option<Factor>,
    /// A power of two, so that it fits in the signature.
    pub(crate) max_blocks: Option<NonZeroU8>,
    pub(crate) launch_event: Option<NonNull<c_void>>,
    /// The user's call, if this one is only a piece of it or a means to it.
    pub(crate) part_of: Option<Whole>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Whole {
    pub signature: Signature,
    /// Whether this piece gives the call its number.
    pub begins: bool,
}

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
        Self {
            operation,
            send,
            recv,
            count,
            datatype,
            stream: None,
            factor: None,
            max_blocks: None,
            launch_event: None,
            part_of: None,
        }
    }

    /// The same call on GPU memory, queued on the driver's `stream`.
    pub fn on_stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// The same sum, of inputs that each rank first multiplies by a factor of its own.
    pub fn pre_multiplied(self, factor: Factor) -> Self {
        Self { factor: Some(factor), ..self }
    }

    /// The same collective, on a GPU with at most so many thread blocks. All ranks give the same.
    pub fn with_max_blocks(self, blocks: NonZeroUsize) -> Self {
        let is_collective = self.operation.peer().is_none();
        Self {
            max_blocks: NonZeroU8::new(1 << blocks.ilog2().min(7)).filter(|_| is_collective),
            ..self
        }
    }

    /// The same collective, before whose first kernel the driver's `event` is recorded.
    pub fn with_launch_event(self, event: *mut c_void) -> Self {
        Self { launch_event: NonNull::new(event), ..self }
    }

    /// As in NCCL, a collective without data is dropped, so other ranks need not make it.
    #[inline]
    pub(crate) fn is_dropped(&self) -> bool {
        self.count == 0 && self.operation.peer().is_none() && self.operation != Operation::Barrier
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.datatype.size()
    }

    /// The [`pieces`] of one block.
    pub(crate) fn pieces(&self, longest: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(self.bytes(), longest)
    }

    /// Whether this is a call of its own, or the first piece of one.
    #[inline]
    pub(crate) fn begins(&self) -> bool {
        self.part_of.is_none_or(|whole| whole.begins)
    }

    /// Says how the call travels. There is a line for each call, so it is under COLL.
    #[inline]
    pub(crate) fn log(&self, rank: usize, protocol: Protocol, route: impl fmt::Display) {
        if self.begins() {
            info!(
                Subsystem::Coll,
                "rank {rank}: {}: protocol {protocol} via {route}",
                self.signature()
            );
        }
    }

    pub(crate) fn invalid(&self, why: impl fmt::Display) -> Error {
        Error::argument(format!("{}: {why}", self.operation.name()))
    }

    pub(crate) fn validate(&self, rank: usize, size: usize) -> Result<()> {
        if let Some(other) = self.operation.parts().2.filter(|other| *other >= size) {
            return Err(self.invalid(format!("there is no rank {other} among {size}")));
        }
        if self.count.saturating_mul(self.datatype.size()) > Signature::MAX_LENGTH {
            return Err(self.invalid(format!("a count of {} is too large", self.count)));
        }
        match self.factor {
            Some(_) if self.operation.reduction() != Some(ReduceOp::Sum) => {
                return Err(self.invalid("only a sum can be pre-multiplied"));
            }
            Some(Factor::At(address)) if address.is_null() => {
                return Err(self.invalid("the factor's address is null"));
            }
            _ => {}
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

    #[inline]
    pub(crate) fn signature(&self) -> Signature {
        self.part_of.map_or_else(|| Signature::of(self), |whole| whole.signature)
    }
}

/// Cuts bytes into pieces. No bytes are one empty piece, so that a barrier or an empty message
/// still meets its peers.
#[inline]
pub(crate) fn pieces(total: usize, longest: usize) -> impl Iterator<Item = Range<usize>> {
    let first = 0..total.min(longest);
    std::iter::successors(Some(first), move |last| {
        (last.end < total).then(|| last.end..total.min(last.end.saturating_add(longest)))
    })
}
