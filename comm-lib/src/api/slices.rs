//! The safe API for host memory.

use super::raw::{Target, submit_slices as submit};
use crate::{Element, Operation, Reduction, Result};

impl<'a, T: Target<'a>> Collectives<'a> for T {}

/// Operations on slices. On a [`Communicator`](crate::Communicator) each is done when it returns; on a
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
