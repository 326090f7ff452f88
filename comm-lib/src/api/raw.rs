//! The boundary between raw pointers and the back ends. Past it, a call is a [`HostCall`] with
//! bounds-checked views or a [`StreamCall`], so the code that runs it is safe.

use std::ffi::c_void;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::{Group, OnStream};
use crate::gpu::{self, RawStream, StreamCall};
use crate::host::HostCall;
use crate::log::{Subsystem, info};
use crate::os::memory::{Input, Output};
use crate::types::parts;
use crate::{Backend, Call, Communicator, Element, Error, Factor, Operation, ReduceOp, Result};

/// A validated call whose memory is valid for `'a`.
pub enum CheckedCall<'a> {
    /// A collective without elements, which does nothing.
    Empty,
    Host(HostCall<'a>),
    Gpu(StreamCall),
}

/// A communicator or a group, which takes calls whose buffers are borrowed for `'a`. It is public
/// only as a bound: no other crate can name it.
pub trait Target<'a>: Sized {
    fn communicator(&self) -> &Communicator;
    /// Keeps cudarc's `guards` of the buffers until the call is on its stream.
    fn accept(self, call: CheckedCall<'a>, guards: [Option<SyncOnDrop<'a>>; 2]) -> Result<()>;
}

impl<'a> Target<'a> for &Communicator {
    fn communicator(&self) -> &Communicator {
        self
    }

    #[inline(always)]
    fn accept(self, call: CheckedCall<'a>, _guards: [Option<SyncOnDrop<'a>>; 2]) -> Result<()> {
        match call {
            CheckedCall::Empty => Ok(()),
            CheckedCall::Host(call) => self.host.run(&call),
            CheckedCall::Gpu(call) => self.gpu_engine().launch(&[call]),
        }
    }
}

impl Communicator {
    /// Runs a call on host memory to its end, or queues one that has a stream.
    ///
    /// # Safety
    /// The buffers have the lengths that the [`Operation`] states, and nothing else writes them, or
    /// reads the output, until the call is done. With a stream, it and the buffers belong to this
    /// rank's GPU.
    pub unsafe fn submit(&self, call: &Call) -> Result<()> {
        // SAFETY: the memory is valid until the call is done, and `accept` runs or queues it at once.
        self.accept(unsafe { self.checked(call) }?, [None, None])
    }

    /// Waits for all work on the driver's `stream`, or for an error of this communicator. A failed
    /// call holds its stream, so the driver's own wait would not return.
    ///
    /// # Safety
    /// The stream belongs to this rank's GPU. The host back end ignores it.
    pub unsafe fn synchronize(&self, stream: *mut c_void) -> Result<()> {
        self.state.check_not_inherited()?;
        // SAFETY: the stream is a live one of this GPU, and is used only until this returns.
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.synchronize(unsafe { RawStream::new(stream) }))
    }

    pub(super) fn gpu_engine(&self) -> &gpu::Engine {
        self.gpu.as_ref().expect("a call with a stream is valid only on a GPU back end")
    }

    /// # Safety
    /// The conditions of [`submit`](Self::submit) hold for `'a`.
    #[inline(always)]
    unsafe fn checked<'a>(&self, call: &Call) -> Result<CheckedCall<'a>> {
        info!(Subsystem::Call, "{self:?}: {call:?}");
        let (send_bytes, recv_bytes) = self.check_call(call)?;
        if call.is_empty_collective() {
            return Ok(CheckedCall::Empty);
        }
        if call.stream.is_some() {
            // SAFETY: the call is validated, and its stream and buffers are valid for `'a`.
            return Ok(CheckedCall::Gpu(unsafe { StreamCall::new(*call) }));
        }
        // SAFETY: the memory is valid for `'a`, with the lengths that the operation states.
        Ok(CheckedCall::Host(unsafe {
            HostCall {
                call: *call,
                input: Input::from_raw(call.send, send_bytes),
                output: Output::from_raw(call.recv, recv_bytes),
                factor_at: match call.factor {
                    Some(Factor::At(at)) => Input::from_raw(at.cast(), call.datatype.size()),
                    _ => Input::EMPTY,
                },
            }
        }))
    }
}

impl<'a> Group<'a> {
    /// Adds a raw call.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], from now until the group has run.
    pub unsafe fn push(&mut self, comm: &'a Communicator, call: Call) -> Result<()> {
        // SAFETY: the memory is valid until the group has run, and only the group keeps the call.
        self.on(comm).accept(unsafe { comm.checked(&call) }?, [None, None])
    }
}

/// An operation, and the factor of a pre-multiplied sum.
pub(super) type Request = (Operation, Option<Factor>);

/// A call on slices. Without `send`, it is in place.
#[inline]
pub(super) fn submit_slices<'a, T: Element>(
    target: impl Target<'a>,
    request: Request,
    count: usize,
    send: Option<&'a [T]>,
    recv: &'a mut [T],
) -> Result<()> {
    let output = (recv.as_mut_ptr(), recv.len());
    let input = send.map_or((output.0.cast_const(), output.1), |send| (send.as_ptr(), send.len()));
    let call = typed_call(target.communicator(), request, count, input, output)?;
    // SAFETY: both slices are borrowed for `'a`, and `typed_call` has checked their lengths.
    let call = unsafe { target.communicator().checked(&call) }?;
    target.accept(call, [None, None])
}

/// cudarc orders later uses and frees of a buffer after the work that is queued under its guard.
#[derive(Default)]
pub(super) struct DeviceBuffer<'a> {
    address: u64,
    length: usize,
    guard: Option<SyncOnDrop<'a>>,
}

impl<'a> DeviceBuffer<'a> {
    pub fn input<T>(buffer: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> Self {
        let (address, guard) = buffer.device_ptr(stream);
        Self { address, length: buffer.len(), guard: Some(guard) }
    }

    pub fn output<T>(buffer: &'a mut impl DevicePtrMut<T>, stream: &'a CudaStream) -> Self {
        let (length, (address, guard)) = (buffer.len(), buffer.device_ptr_mut(stream));
        Self { address, length, guard: Some(guard) }
    }

    /// The input and the output of an in-place call.
    pub fn in_place(self) -> [Self; 2] {
        [Self { guard: None, ..self }, self]
    }
}

impl<'a, To: Target<'a>> OnStream<'a, To> {
    pub(super) fn submit<T: Element>(
        self,
        request: Request,
        count: usize,
        [send, recv]: [DeviceBuffer<'a>; 2],
    ) -> Result<()> {
        let comm = self.target.communicator();
        let (input, output) =
            ((send.address as *const T, send.length), (recv.address as *mut T, recv.length));
        let call = typed_call(comm, request, count, input, output)?;
        check_stream(comm, self.stream, call.operation.name())?;
        // SAFETY: the lengths fit, the stream is of this GPU, and the guards last until the launch.
        let call = unsafe { comm.checked(&call.on_stream(self.stream.cu_stream().cast())) }?;
        self.target.accept(call, [send.guard, recv.guard])
    }
}

impl OnStream<'_> {
    /// Waits for all work on the stream, or for an error of the communicator.
    ///
    /// A failed call holds its stream until [`Communicator::abort`], so that no later work runs on
    /// its output. The stream's own `synchronize` would wait that long.
    pub fn synchronize(self) -> Result<()> {
        check_stream(self.target, self.stream, "synchronize")?;
        // SAFETY: the stream is borrowed, and `check_stream` found it to be of this rank's GPU.
        unsafe { self.target.synchronize(self.stream.cu_stream().cast()) }
    }
}

fn check_stream(comm: &Communicator, stream: &CudaStream, operation: &str) -> Result<()> {
    let is_elsewhere =
        |device| comm.backend() != Backend::Cuda || device != stream.context().ordinal();
    match comm.device().is_some_and(is_elsewhere) {
        true => Err(Error::argument(format!(
            "{operation}: the stream belongs to another GPU than the communicator"
        ))),
        false => Ok(()),
    }
}

/// The call on buffers of `T`, if their lengths fit it.
#[inline]
fn typed_call<T: Element>(
    comm: &Communicator,
    (operation, factor): Request,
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
