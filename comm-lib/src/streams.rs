//! The safe API for GPU memory, on cudarc's buffers and streams.

use std::ffi::c_void;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use crate::slices::check_lengths;
use crate::{Call, Communicator, Element, Operation, ReduceOp, Result};

/// A communicator whose operations are queued on a stream and return at once. They can be
/// captured in a graph. After synchronising the stream, ask [`Communicator::check`].
#[derive(Clone, Copy)]
pub struct OnStream<'a> {
    comm: &'a Communicator,
    stream: &'a CudaStream,
}

impl Communicator {
    /// Operations on GPU memory. Ranks that share a GPU each need a stream of their own.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> OnStream<'a> {
        OnStream { comm: self, stream }
    }
}

impl OnStream<'_> {
    /// Gives every rank the reduction of all ranks' `send`.
    pub fn all_reduce<T: Element>(
        self,
        send: &impl DevicePtr<T>,
        recv: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        let lengths = (send.len(), recv.len());
        let (send, _reading) = send.device_ptr(self.stream);
        let (recv, _writing) = recv.device_ptr_mut(self.stream);
        self.queue::<T>(Operation::AllReduce { op }, send, recv, lengths)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers.
    pub fn all_reduce_in_place<T: Element>(
        self,
        buffer: &mut impl DevicePtrMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        let lengths = (buffer.len(), buffer.len());
        let (buffer, _writing) = buffer.device_ptr_mut(self.stream);
        self.queue::<T>(Operation::AllReduce { op }, buffer, buffer, lengths)
    }

    fn queue<T: Element>(
        self,
        operation: Operation,
        send: u64,
        recv: u64,
        lengths: (usize, usize),
    ) -> Result<()> {
        let call =
            Call::new(operation, send as *const c_void, recv as *mut c_void, lengths.0, T::TYPE)
                .on_stream(self.stream.cu_stream().cast());
        check_lengths(self.comm, &call, lengths)?;
        if self.comm.device().is_some_and(|device| device != self.stream.context().ordinal()) {
            return Err(call.invalid("the stream belongs to another GPU than the communicator"));
        }
        // SAFETY: the lengths fit, and cudarc orders later uses and frees of the buffers after
        // the work that is queued while their guards are held.
        unsafe { self.comm.submit(&call) }
    }
}
