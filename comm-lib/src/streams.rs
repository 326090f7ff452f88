//! The safe API for GPU memory, on cudarc's buffers and streams.

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::slices::sealed::Target;
use crate::slices::typed_call;
use crate::{
    Backend, Communicator, Element, Error, Factor, GroupedComm, Operation, Reduction, Result,
};

/// A communicator whose operations are queued on a stream and return at once. They can be
/// captured in a graph. Wait for them with [`synchronize`](Self::synchronize).
///
/// The operations are those of [`Collectives`](crate::Collectives).
#[derive(Clone, Copy)]
pub struct OnStream<'a, To = &'a Communicator> {
    target: To,
    stream: &'a CudaStream,
}

impl Communicator {
    /// Operations on GPU memory. Ranks that share a GPU each need a stream of their own.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> OnStream<'a> {
        OnStream { target: self, stream }
    }
}

impl OnStream<'_> {
    /// Waits for all work on the stream, or for an error of the communicator.
    ///
    /// A failed call holds its stream until [`Communicator::abort`], so that no later work runs on
    /// its output. The stream's own `synchronize` would wait that long.
    pub fn synchronize(self) -> Result<()> {
        check_stream(self.target, self.stream)
            .map_err(|why| Error::argument(format!("synchronize: {why}")))?;
        // SAFETY: the stream is live, and of the communicator's GPU.
        unsafe { self.target.synchronize(self.stream.cu_stream().cast()) }
    }
}

fn check_stream(comm: &Communicator, stream: &CudaStream) -> std::result::Result<(), &'static str> {
    let is_elsewhere =
        |device| comm.backend() != Backend::Cuda || device != stream.context().ordinal();
    match comm.device().is_some_and(is_elsewhere) {
        true => Err("the stream belongs to another GPU than the communicator"),
        false => Ok(()),
    }
}

impl<'a> GroupedComm<'_, 'a> {
    /// Operations on GPU memory, which are queued when the group runs.
    pub fn on(self, stream: &'a CudaStream) -> OnStream<'a, Self> {
        OnStream { target: self, stream }
    }
}

/// cudarc orders later uses and frees of a buffer after the work that is queued under its guard.
#[derive(Default)]
struct Held<'a> {
    address: u64,
    length: usize,
    guard: Option<SyncOnDrop<'a>>,
}

impl<'a, To: Target<'a>> OnStream<'a, To> {
    /// Holds the stream until every rank's stream has come this far.
    pub fn barrier(self) -> Result<()> {
        self.queue::<u8>((Operation::Barrier, None), 0, [Held::default(), Held::default()])
    }

    /// Gives every rank the reduction of all ranks' `send`.
    pub fn all_reduce<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.between((Operation::AllReduce { op }, factor), send.len(), send, recv)
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers.
    pub fn all_reduce_in_place<T: Element>(
        self,
        buffer: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.within((Operation::AllReduce { op }, factor), buffer)
    }

    /// Copies the root's `buffer` into every other rank's.
    pub fn broadcast<T: Element>(
        self,
        buffer: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.within((Operation::Broadcast { root }, None), buffer)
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
        self.between((Operation::Reduce { op, root }, factor), send.len(), send, recv)
    }

    /// Gives every rank all ranks' `send`.
    pub fn all_gather<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.between((Operation::AllGather, None), send.len(), send, recv)
    }

    /// Gives each rank its block of the reduction of all ranks' `send`.
    pub fn reduce_scatter<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let (op, factor) = op.into_parts();
        self.between((Operation::ReduceScatter { op }, factor), recv.len(), send, recv)
    }

    /// Gives each rank its block of every rank's `send`.
    pub fn all_to_all<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let count = send.len().div_ceil(self.target.communicator().size());
        self.between((Operation::AllToAll, None), count, send, recv)
    }

    /// Gives the root all ranks' `send`.
    pub fn gather<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.between((Operation::Gather { root }, None), send.len(), send, recv)
    }

    /// Gives each rank its block of the root's `send`.
    pub fn scatter<T: Element>(
        self,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
        root: usize,
    ) -> Result<()> {
        self.between((Operation::Scatter { root }, None), recv.len(), send, recv)
    }

    /// Sends to `peer`'s next [`recv`](Self::recv) from this rank. The stream may wait for it.
    pub fn send<T: Element>(self, buffer: &'a impl DevicePtr<T>, peer: usize) -> Result<()> {
        let input = self.reading(buffer);
        self.queue::<T>((Operation::Send { peer }, None), input.length, [input, Held::default()])
    }

    /// Receives `peer`'s next [`send`](Self::send), which has as many bytes.
    pub fn recv<T: Element>(self, buffer: &'a mut impl DevicePtrMut<T>, peer: usize) -> Result<()> {
        let output = self.writing(buffer);
        self.queue::<T>((Operation::Recv { peer }, None), output.length, [Held::default(), output])
    }

    fn reading<T>(&self, buffer: &'a impl DevicePtr<T>) -> Held<'a> {
        let (address, guard) = buffer.device_ptr(self.stream);
        Held { address, length: buffer.len(), guard: Some(guard) }
    }

    fn writing<T>(&self, buffer: &'a mut impl DevicePtrMut<T>) -> Held<'a> {
        let length = buffer.len();
        let (address, guard) = buffer.device_ptr_mut(self.stream);
        Held { address, length, guard: Some(guard) }
    }

    fn between<T: Element>(
        self,
        what: (Operation, Option<Factor>),
        count: usize,
        send: &'a impl DevicePtr<T>,
        recv: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let buffers = [self.reading(send), self.writing(recv)];
        self.queue::<T>(what, count, buffers)
    }

    fn within<T: Element>(
        self,
        what: (Operation, Option<Factor>),
        buffer: &'a mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let output = self.writing(buffer);
        let input = Held { guard: None, ..output };
        self.queue::<T>(what, output.length, [input, output])
    }

    fn queue<T: Element>(
        self,
        what: (Operation, Option<Factor>),
        count: usize,
        [send, recv]: [Held<'a>; 2],
    ) -> Result<()> {
        let comm = self.target.communicator();
        let (input, output) =
            ((send.address as *const T, send.length), (recv.address as *mut T, recv.length));
        let call =
            typed_call(comm, what, count, input, output)?.on_stream(self.stream.cu_stream().cast());
        check_stream(comm, self.stream).map_err(|why| call.invalid(why))?;
        // SAFETY: the lengths fit, and the guards are held until the call has been queued.
        unsafe { self.target.accept_guarded(call, [send.guard, recv.guard]) }
    }
}
