//! One operation with untyped buffers. Every API builds one, and every back end runs it.

use std::ffi::c_void;
use std::fmt;
use std::num::{NonZeroU8, NonZeroUsize};
use std::ops::Range;
use std::ptr::NonNull;

use super::{Operation, Signature};
use crate::{DataType, Error, Factor, ReduceOp, Result};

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
    /// The user's call, if this one is a piece of it or an internal step of it.
    pub(crate) parent: Option<ParentCall>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ParentCall {
    pub signature: Signature,
    /// Only the first piece advances the call counter.
    pub is_first_piece: bool,
}

impl Call {
    /// A call on host memory.
    #[inline]
    pub fn new(
        operation: Operation,
        send: *const c_void,
        recv: *mut c_void,
        count: usize,
        datatype: DataType,
    ) -> Self {
        let (send, recv) = (send.cast(), recv.cast());
        let count = if operation == Operation::Barrier { 0 } else { count };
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
            parent: None,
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

    /// The same collective, with at most this many GPU thread blocks. All ranks give the same
    /// limit.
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
    pub(crate) fn is_empty_collective(&self) -> bool {
        self.count == 0 && self.operation.peer().is_none() && self.operation != Operation::Barrier
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.datatype.size()
    }

    /// Cuts one block into byte ranges. An empty block is one empty range, so that a barrier or an
    /// empty message still waits for its peers.
    #[inline]
    pub(crate) fn pieces(&self, longest: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let total = self.bytes();
        std::iter::successors(Some(0..total.min(longest)), move |last| {
            (last.end < total).then(|| last.end..total.min(last.end.saturating_add(longest)))
        })
    }

    /// Whether this is a whole call, or the first piece of one.
    #[inline]
    pub(crate) fn is_first_piece(&self) -> bool {
        self.parent.is_none_or(|parent| parent.is_first_piece)
    }

    #[cold]
    pub(crate) fn invalid(&self, why: impl fmt::Display) -> Error {
        Error::argument(format!("{}: {why}", self.operation.name()))
    }

    /// Returns the lengths of the send and receive buffers in bytes.
    #[inline]
    pub(crate) fn validate(&self, rank: usize, size: usize) -> Result<(usize, usize)> {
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
        Ok((send_bytes, recv_bytes))
    }

    #[inline]
    pub(crate) fn signature(&self) -> Signature {
        match self.parent {
            Some(parent) => parent.signature,
            None => Signature::of(self),
        }
    }
}
