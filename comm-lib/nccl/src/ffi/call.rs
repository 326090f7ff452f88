//! Buffers, streams and scalars from C, and the calls that pass them to comm-lib.

use std::ffi::{c_int, c_void};
use std::num::NonZeroUsize;

use comm_lib::{Backend, Call, Communicator, DataType, Factor, Group, Operation, Result};

use crate::result::invalid_argument;

/// A send or receive buffer. The caller keeps it valid until its operation is done.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Buffer(*mut c_void);

impl Buffer {
    pub const NULL: Self = Self(std::ptr::null_mut());
}

/// The number of elements that the caller's buffers hold, or hold for each rank.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Count(usize);

/// A `cudaEvent_t`, which may be null.
#[repr(transparent)]
#[derive(Default)]
pub struct Event(*mut c_void);

/// A `cudaStream_t` on the GPU of the call's communicator. The host back end ignores it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Stream(*mut c_void);

impl Stream {
    pub fn synchronize(self, comm: &Communicator) -> Result<()> {
        // SAFETY: the C caller passed the stream together with `comm`, so it is on `comm`'s GPU.
        unsafe { comm.synchronize(self.0) }
    }
}

/// The address of a pre-multiplied sum's scalar.
#[repr(transparent)]
pub struct Scalar(*const c_void);

/// A reduction made by `ncclRedOpCreatePreMulSum`.
#[derive(Clone, Copy)]
pub struct PreMulSum(DataType, Factor);

// SAFETY: a device scalar's address is not tied to a thread, and is only passed on to operations.
unsafe impl Send for PreMulSum {}

impl PreMulSum {
    pub fn new(scalar: Scalar, datatype: DataType, residence: c_int) -> Result<Self> {
        const DEVICE: c_int = 0;
        const HOST_IMMEDIATE: c_int = 1;
        match residence {
            _ if scalar.0.is_null() => Err(invalid_argument("the scalar's address is null")),
            DEVICE => Ok(Self(datatype, Factor::At(scalar.0))),
            HOST_IMMEDIATE => {
                let mut bytes = [0; 8];
                let value = &mut bytes[..datatype.size()];
                // SAFETY: an immediate scalar is one value of `datatype` in host memory.
                unsafe { scalar.0.cast::<u8>().copy_to(value.as_mut_ptr(), value.len()) };
                Ok(Self(datatype, Factor::Value(bytes)))
            }
            _ => Err(invalid_argument(format!("{residence} is not a scalar's residence"))),
        }
    }

    pub fn datatype(self) -> DataType {
        self.0
    }
}

/// A [`Call`] whose every pointer came from the C caller.
#[derive(Clone, Copy)]
pub struct UserCall(Call);

impl UserCall {
    #[inline]
    pub fn new(
        operation: Operation,
        (send, recv): (Buffer, Buffer),
        count: Count,
        datatype: DataType,
    ) -> Self {
        Self(Call::new(operation, send.0, recv.0, count.0, datatype))
    }

    pub fn pre_multiplied(self, sum: PreMulSum) -> Self {
        Self(self.0.pre_multiplied(sum.1))
    }

    pub fn with_config(self, max_blocks: Option<NonZeroUsize>, launch_event: Event) -> Self {
        let call = max_blocks.map_or(self.0, |blocks| self.0.with_max_blocks(blocks));
        Self(call.with_launch_event(launch_event.0))
    }

    #[inline]
    pub fn on_stream(self, comm: &Communicator, stream: Stream) -> Self {
        if comm.backend() == Backend::Host { self } else { Self(self.0.on_stream(stream.0)) }
    }

    pub fn as_call(&self) -> &Call {
        &self.0
    }

    #[inline]
    pub fn submit(&self, comm: &Communicator) -> Result<()> {
        // SAFETY: the C caller sized the buffers for this operation, and leaves them alone until it
        // is done. On a GPU, the buffers and the stream belong to `comm`'s device.
        unsafe { comm.submit(&self.0) }
    }

    pub fn add_to<'a>(self, group: &mut Group<'a>, comm: &'a Communicator) -> Result<()> {
        // SAFETY: the buffers are sized for this operation and are in `comm`'s memory. A grouped
        // operation is not done before its group has run, so the C caller keeps them until then.
        unsafe { group.push(comm, self.0) }
    }
}
