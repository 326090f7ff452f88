//! The safe API for GPU memory, on cudarc's buffers and streams.

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::raw::{DeviceBuffer, Request, Target};
use crate::{Communicator, Element, GroupedComm, Operation, Reduction, Result};

/// A communicator whose operations are queued on a stream and return at once. They can be
/// captured in a graph. Wait for them with [`synchronize`](Self::synchronize).
///
/// The operations are those of [`Collectives`](crate::Collectives).
#[derive(Clone, Copy)]
pub struct OnStream<'a, To = &'a Communicator> {
    pub(super) target: To,
    pub(super) stream: &'a CudaStream,
}

impl Communicator {
    /// Operations on GPU memory. Ranks that share a GPU each need a stream of their own.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> OnStream<'a> {
        OnStream { target: self, stream }
    }
}

impl<'a> GroupedComm<'_, 'a> {
    /// Operations on GPU memory, which are queued when the group runs.
    pub fn on(self, stream: &'a CudaStream) -> OnStream<'a, Self> {
        OnStream { target: self, stream }
    }
}

impl<'a, To: Target<'a>> OnStream<'a, To> {
    /// Holds the stream until every rank's stream has come this far.
    pub fn barrier(self) -> Result<()> {
        self.submit::<u8>((Operation::Barrier, None), 0, Default::default())
    }

    /// Gives every rank the reduction of all ranks' `send`.
    pub fn all_reduce<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.out_of_place((Operation::AllReduce { op }, factor), send.len(), send, recv)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers.
    pub fn all_reduce_in_place<T: Element>(
        self,
        buffer: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.in_place((Operation::AllReduce { op }, factor), buffer)
    }

    /// Copies the root's `buffer` into every other rank's.
    pub fn broadcast<T: Element>(
        self,
        buffer: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.in_place((Operation::Broadcast { root }, None), buffer)
    }

    /// Gives the root the reduction of all ranks' `send`.
    pub fn reduce<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.out_of_place((Operation::Reduce { op, root }, factor), send.len(), send, recv)
    }

    /// Gives every rank all ranks' `send`.
    pub fn all_gather<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.out_of_place((Operation::AllGather, None), send.len(), send, recv)
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    pub fn reduce_scatter<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.out_of_place((Operation::ReduceScatter { op }, factor), recv.len(), send, recv)
    }

    /// Gives each rank its block of every rank's `send`.
    pub fn all_to_all<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let count = send.len().div_ceil(self.target.communicator().size());
        self.out_of_place((Operation::AllToAll, None), count, send, recv)
    }

    /// Gives the root all ranks' `send`.
    pub fn gather<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.out_of_place((Operation::Gather { root }, None), send.len(), send, recv)
    }

    /// Gives each rank its block of the root's `send`.
    pub fn scatter<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.out_of_place((Operation::Scatter { root }, None), recv.len(), send, recv)
    }

    /// Sends to `peer`'s next [`recv`](Self::recv) from this rank. The stream may wait for it.
    pub fn send<T: Element>(self, buffer: &'a impl DevicePtr<T>, peer: usize) -> Result<()> {
        let buffers = [DeviceBuffer::input(buffer, self.stream), DeviceBuffer::default()];
        self.submit::<T>((Operation::Send { peer }, None), buffer.len(), buffers)
    }

    /// Receives `peer`'s next [`send`](Self::send), which has as many bytes.
    pub fn recv<T: Element>(self, buffer: &'a mut impl DevicePtrMut<T>, peer: usize) -> Result<()> {
        let (count, output) = (buffer.len(), DeviceBuffer::output(buffer, self.stream));
        self.submit::<T>((Operation::Recv { peer }, None), count, [DeviceBuffer::default(), output])
    }

    fn out_of_place<T: Element>(
        self,
        request: Request,
        count: usize,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let buffers =
            [DeviceBuffer::input(send, self.stream), DeviceBuffer::output(recv, self.stream)];
        self.submit::<T>(request, count, buffers)
    }

    fn in_place<T: Element>(
        self,
        request: Request,
        buffer: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let (count, output) = (buffer.len(), DeviceBuffer::output(buffer, self.stream));
        self.submit::<T>(request, count, output.in_place())
    }
}
