//! The safe API for host memory.

use crate::{Call, Communicator, Element, Operation, ReduceOp, Result};

pub(crate) mod sealed {
    use super::*;

    /// Somewhere for a call to go, whose buffers are borrowed for `'a`.
    pub trait Target<'a>: Sized {
        fn communicator(&self) -> &Communicator;

        /// # Safety
        /// The call's buffers are valid for `'a`.
        unsafe fn accept(self, call: Call) -> Result<()>;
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
/// [`Member`](crate::Member), when its group has run.
///
/// A buffer that holds a block for each rank is in rank order. One that only the root uses may be
/// empty on the other ranks.
pub trait Collectives<'a>: Target<'a> {
    /// Waits for every rank.
    fn barrier(self) -> Result<()> {
        submit::<u8>(self, Operation::Barrier, 0, Some(&[]), &mut [])
    }

    /// Gives every rank the reduction of all ranks' `send`.
    fn all_reduce<T: Element>(self, send: &'a [T], recv: &'a mut [T], op: ReduceOp) -> Result<()> {
        submit(self, Operation::AllReduce { op }, send.len(), Some(send), recv)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers.
    fn all_reduce_in_place<T: Element>(self, buffer: &'a mut [T], op: ReduceOp) -> Result<()> {
        submit(self, Operation::AllReduce { op }, buffer.len(), None, buffer)
    }

    /// Copies the root's `buffer` into every other rank's.
    fn broadcast<T: Element>(self, buffer: &'a mut [T], root: usize) -> Result<()> {
        submit(self, Operation::Broadcast { root }, buffer.len(), None, buffer)
    }

    /// Gives the root the reduction of all ranks' `send`.
    fn reduce<T: Element>(
        self,
        send: &'a [T],
        recv: &'a mut [T],
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        submit(self, Operation::Reduce { op, root }, send.len(), Some(send), recv)
    }

    /// Gives every rank all ranks' `send`.
    fn all_gather<T: Element>(self, send: &'a [T], recv: &'a mut [T]) -> Result<()> {
        submit(self, Operation::AllGather, send.len(), Some(send), recv)
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    fn reduce_scatter<T: Element>(
        self,
        send: &'a [T],
        recv: &'a mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        submit(self, Operation::ReduceScatter { op }, recv.len(), Some(send), recv)
    }

    /// Gives each rank its block of every rank's `send`.
    fn all_to_all<T: Element>(self, send: &'a [T], recv: &'a mut [T]) -> Result<()> {
        let count = send.len().div_ceil(self.communicator().size());
        submit(self, Operation::AllToAll, count, Some(send), recv)
    }

    /// Gives the root all ranks' `send`.
    fn gather<T: Element>(self, send: &'a [T], recv: &'a mut [T], root: usize) -> Result<()> {
        submit(self, Operation::Gather { root }, send.len(), Some(send), recv)
    }

    /// Gives each rank its block of the root's `send`.
    fn scatter<T: Element>(self, send: &'a [T], recv: &'a mut [T], root: usize) -> Result<()> {
        submit(self, Operation::Scatter { root }, recv.len(), Some(send), recv)
    }

    /// Sends to `peer`'s next [`recv`](Self::recv) from this rank. It may wait for that call.
    fn send<T: Element>(self, buffer: &'a [T], peer: usize) -> Result<()> {
        submit(self, Operation::Send { peer }, buffer.len(), Some(buffer), &mut [])
    }

    /// Receives `peer`'s next [`send`](Self::send), which has the same length and type.
    fn recv<T: Element>(self, buffer: &'a mut [T], peer: usize) -> Result<()> {
        submit(self, Operation::Recv { peer }, buffer.len(), Some(&[]), buffer)
    }
}

/// Without `send`, the call is in place.
#[inline]
fn submit<'a, T: Element>(
    target: impl Target<'a>,
    operation: Operation,
    count: usize,
    send: Option<&'a [T]>,
    recv: &'a mut [T],
) -> Result<()> {
    let lengths = (send.map_or(recv.len(), <[T]>::len), recv.len());
    let recv = recv.as_mut_ptr();
    let send = send.map_or(recv.cast_const(), <[T]>::as_ptr);
    let call = Call::new(operation, send.cast(), recv.cast(), count, T::TYPE);
    check_lengths(target.communicator(), &call, lengths)?;
    // SAFETY: both buffers are borrowed for `'a`, and have the lengths that the call implies.
    unsafe { target.accept(call) }
}

#[inline]
pub(crate) fn check_lengths(
    comm: &Communicator,
    call: &Call,
    (send, recv): (usize, usize),
) -> Result<()> {
    let (blocks_in, blocks_out) = call.operation.blocks(comm.rank(), comm.size());
    for (which, length, blocks) in [("send", send, blocks_in), ("receive", recv, blocks_out)] {
        let needed = call.count.saturating_mul(blocks);
        if blocks > 0 && length != needed {
            return Err(
                call.invalid(format!("the {which} buffer has {length} elements, not {needed}"))
            );
        }
    }
    Ok(())
}
