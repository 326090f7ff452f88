//! The safe API for host memory.

use crate::datatype::parts;
use crate::{Call, Communicator, Element, Factor, Operation, ReduceOp, Reduction, Result};

pub(crate) mod sealed {
    use cudarc::driver::SyncOnDrop;

    use super::*;

    /// Somewhere for a call to go, whose buffers are borrowed for `'a`.
    pub trait Target<'a>: Sized {
        fn communicator(&self) -> &Communicator;

        /// # Safety
        /// The call's buffers are valid for `'a`.
        unsafe fn accept(self, call: Call) -> Result<()>;

        /// Also keeps cudarc's `guards` of the buffers until the call has been queued.
        ///
        /// # Safety
        /// As for [`accept`](Self::accept).
        unsafe fn accept_guarded(
            self,
            call: Call,
            guards: [Option<SyncOnDrop<'a>>; 2],
        ) -> Result<()> {
            let _guards = guards;
            // SAFETY: the caller's promise.
            unsafe { self.accept(call) }
        }
    }
}

use sealed::Target;

impl Target<'_> for &Communicator {
    fn communicator(&self) -> &Communicator {
        self
    }

    unsafe fn accept(self, call: Call) -> Result<()> {
        // SAFETY: the caller's promise, and the call ends before this returns.
        unsafe { self.submit(&call) }
    }
}

impl<'a, T: Target<'a>> Collectives<'a> for T {}

/// Operations on slices. On a [`Communicator`] each is done when it returns; on a
/// [`GroupedComm`](crate::GroupedComm), when its group has run.
///
/// A buffer that holds a block for each rank is in rank order. One that only the root uses may be
/// empty on the other ranks.
pub trait Collectives<'a>: Target<'a> {
    /// Waits for every rank.
    fn barrier(self) -> Result<()> {
        submit::<u8>(self, (Operation::Barrier, None), 0, Some(&[]), &mut [])
    }

    /// Gives every rank the reduction of all ranks' `send`.
    fn all_reduce<T: Element>(
        self,
        send: &'a [T],
        recv: &'a mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        submit(self, (Operation::AllReduce { op }, factor), send.len(), Some(send), recv)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers.
    fn all_reduce_in_place<T: Element>(
        self,
        buffer: &'a mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        submit(self, (Operation::AllReduce { op }, factor), buffer.len(), None, buffer)
    }

    /// Copies the root's `buffer` into every other rank's.
    fn broadcast<T: Element>(self, buffer: &'a mut [T], root: usize) -> Result<()> {
        submit(self, (Operation::Broadcast { root }, None), buffer.len(), None, buffer)
    }

    /// Gives the root the reduction of all ranks' `send`.
    fn reduce<T: Element>(
        self,
        send: &'a [T],
        recv: &'a mut [T],
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        submit(self, (Operation::Reduce { op, root }, factor), send.len(), Some(send), recv)
    }

    /// Gives every rank all ranks' `send`.
    fn all_gather<T: Element>(self, send: &'a [T], recv: &'a mut [T]) -> Result<()> {
        submit(self, (Operation::AllGather, None), send.len(), Some(send), recv)
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    fn reduce_scatter<T: Element>(
        self,
        send: &'a [T],
        recv: &'a mut [T],
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        submit(self, (Operation::ReduceScatter { op }, factor), recv.len(), Some(send), recv)
    }

    /// Gives each rank its block of every rank's `send`.
    fn all_to_all<T: Element>(self, send: &'a [T], recv: &'a mut [T]) -> Result<()> {
        let count = send.len().div_ceil(self.communicator().size());
        submit(self, (Operation::AllToAll, None), count, Some(send), recv)
    }

    /// Gives the root all ranks' `send`.
    fn gather<T: Element>(self, send: &'a [T], recv: &'a mut [T], root: usize) -> Result<()> {
        submit(self, (Operation::Gather { root }, None), send.len(), Some(send), recv)
    }

    /// Gives each rank its block of the root's `send`.
    fn scatter<T: Element>(self, send: &'a [T], recv: &'a mut [T], root: usize) -> Result<()> {
        submit(self, (Operation::Scatter { root }, None), recv.len(), Some(send), recv)
    }

    /// Sends to `peer`'s next [`recv`](Self::recv) from this rank. It may wait for that call.
    fn send<T: Element>(self, buffer: &'a [T], peer: usize) -> Result<()> {
        submit(self, (Operation::Send { peer }, None), buffer.len(), Some(buffer), &mut [])
    }

    /// Receives `peer`'s next [`send`](Self::send), which has as many bytes.
    fn recv<T: Element>(self, buffer: &'a mut [T], peer: usize) -> Result<()> {
        submit(self, (Operation::Recv { peer }, None), buffer.len(), Some(&[]), buffer)
    }
}

/// Without `send`, the call is in place.
#[inline]
fn submit<'a, T: Element>(
    target: impl Target<'a>,
    what: (Operation, Option<Factor>),
    count: usize,
    send: Option<&'a [T]>,
    recv: &'a mut [T],
) -> Result<()> {
    let output = (recv.as_mut_ptr(), recv.len());
    let input = send.map_or((output.0.cast_const(), output.1), |send| (send.as_ptr(), send.len()));
    let call = typed_call(target.communicator(), what, count, input, output)?;
    // SAFETY: both buffers are borrowed for `'a`, and have the lengths that the call implies.
    unsafe { target.accept(call) }
}

/// The call on buffers of `T`, if their lengths fit it.
#[inline]
pub(crate) fn typed_call<T: Element>(
    comm: &Communicator,
    (operation, factor): (Operation, Option<Factor>),
    count: usize,
    send: (*const T, usize),
    recv: (*mut T, usize),
) -> Result<Call> {
    let call = Call::new(operation, send.0.cast(), recv.0.cast(), count * parts::<T>(), T::TYPE);
    if let (2, Some(op @ (ReduceOp::Prod | ReduceOp::Max | ReduceOp::Min))) =
        (parts::<T>(), operation.reduction())
    {
        return Err(call.invalid(format!("complex numbers have sums and averages, but no {op}")));
    }
    let (blocks_in, blocks_out) = operation.blocks(comm.rank(), comm.size());
    for (which, length, blocks) in [("send", send.1, blocks_in), ("receive", recv.1, blocks_out)] {
        let needed = count.saturating_mul(blocks);
        if blocks > 0 && length != needed {
            return Err(
                call.invalid(format!("the {which} buffer has {length} elements, not {needed}"))
            );
        }
    }
    Ok(Call { factor, ..call })
}
