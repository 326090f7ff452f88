//! AMD's runtime, through hip-sys. A context is a device's ordinal.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{from_mut, null_mut};

use hip_sys::hiprt::{self, hipDeviceAttribute_t};

use super::{Driver, Facts, Grid, Handle, Target, Ticket, kfd};
use crate::id::digest;
use crate::{Backend, Error, ErrorKind, Result};

const NO_DEVICE: c_int = 100;
const NOT_READY: c_int = 600;
const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;

/// Calls HIP, and takes the result as an integer: newer releases have codes that the bindings'
/// enum lacks.
macro_rules! code_of {
    ($function:ident($($argument:expr),*)) => {{
        let typed: unsafe extern "C" fn($(code_of!(@any $argument)),*) -> hiprt::hipError_t = hiprt::$function;
        // SAFETY: the enum is a C `int`. Outputs are valid local variables, and the rest is the
        // trait's condition.
        unsafe { AsInteger::cast(typed)($($argument),*) }
    }};
    (@any $argument:expr) => { _ };
}

macro_rules! hip {
    ($function:ident $arguments:tt) => {
        checked(stringify!($function), code_of!($function $arguments))
    };
}

trait AsInteger {
    type Function;
    unsafe fn cast(self) -> Self::Function;
}

macro_rules! as_integer {
    ($(($($argument:ident)*))*) => {$(
        impl<$($argument),*> AsInteger for unsafe extern "C" fn($($argument),*) -> hiprt::hipError_t {
            type Function = unsafe extern "C" fn($($argument),*) -> c_int;

            unsafe fn cast(self) -> Self::Function {
                // SAFETY: both results are passed as a C `int`.
                unsafe { std::mem::transmute::<Self, Self::Function>(self) }
            }
        }
    )*};
}

as_integer!((A) (A B) (A B C) (A B C D) (A B C D E F G H I J K));

fn checked(function: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::Gpu, format!("{function} failed with the error {code}"))),
    }
}

pub(super) struct Hip;

impl Driver for Hip {
    fn backend(&self) -> Backend {
        Backend::Hip
    }

    fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        match code_of!(hipGetDeviceCount(&mut count)) {
            // Releases differ in their error for a machine without a card.
            code if code == NO_DEVICE || code != 0 && !kfd::is_present() => Ok(0),
            code => checked("hipGetDeviceCount", code).map(|()| count as usize),
        }
    }

    fn current_ordinal(&self) -> Option<usize> {
        let mut device = 0;
        hip!(hipGetDevice(&mut device)).ok().map(|()| device as usize)
    }

    fn open(&self, ordinal: usize) -> Result<(Handle, Facts)> {
        let (mut bus, mut multiprocessors) = ([0u8; 64], 0);
        hip!(hipDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 63, ordinal as c_int))?;
        let bus = CStr::from_bytes_until_nul(&bus).expect("a last zero").to_string_lossy();
        let count = hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount;
        hip!(hipDeviceGetAttribute(&mut multiprocessors, count, ordinal as c_int))?;
        let arch = kfd::arch_at(&bus).filter(|arch| arch.starts_with("gfx9")).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                format!("GPU {ordinal} at {bus} is no gfx9 card, with 64-wide wavefronts"),
            )
        })?;
        let facts = Facts {
            identity: digest(&[bus.as_bytes()]),
            multiprocessors: multiprocessors as usize,
            target: Target::Amd(arch),
        };
        Ok((ordinal, facts))
    }

    fn stores_whole_lines(&self, _ordinal: usize, _peer: [u8; 16]) -> bool {
        false
    }

    unsafe fn enter(&self, context: Handle) -> Result<Option<Handle>> {
        let mut current = 0;
        hip!(hipGetDevice(&mut current))?;
        if current as Handle == context {
            return Ok(None);
        }
        hip!(hipSetDevice(context as c_int)).map(|()| Some(current as Handle))
    }

    unsafe fn leave(&self, previous: Handle) {
        let _ = hip!(hipSetDevice(previous as c_int));
    }

    unsafe fn allow_access_to(&self, context: Handle) -> Result<()> {
        match code_of!(hipDeviceEnablePeerAccess(context as c_int, 0)) {
            PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => checked("hipDeviceEnablePeerAccess", code),
        }
    }

    fn exchange_capture_mode(&self, mode: &mut u32) -> Result<()> {
        hip!(hipThreadExchangeStreamCaptureMode(from_mut(mode).cast()))
    }

    /// Only fine-grained memory is coherent between GPUs while kernels run.
    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut memory = null_mut();
        hip!(hipExtMallocWithFlags(&mut memory, bytes, hiprt::hipDeviceMallocFinegrained))
            .map(|()| memory as u64)
    }

    unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        let mut stream = null_mut();
        hip!(hipStreamCreateWithFlags(&mut stream, hiprt::hipStreamNonBlocking))?;
        let filled = hip!(hipMemsetAsync(address as _, 0, bytes, stream))
            .and_then(|()| hip!(hipStreamSynchronize(stream)));
        filled.and(hip!(hipStreamDestroy(stream)))
    }

    unsafe fn free(&self, address: u64) {
        let _ = hip!(hipFree(address as _));
    }

    unsafe fn export(&self, address: u64) -> Result<Ticket> {
        let mut handle = hiprt::hipIpcMemHandle_t { reserved: [0; 64] };
        hip!(hipIpcGetMemHandle(&mut handle, address as _))
            .map(|()| bytemuck::cast(handle.reserved))
    }

    fn import(&self, ticket: Ticket) -> Result<u64> {
        let (handle, mut memory) =
            (hiprt::hipIpcMemHandle_t { reserved: bytemuck::cast(ticket) }, null_mut());
        hip!(hipIpcOpenMemHandle(&mut memory, handle, hiprt::hipIpcMemLazyEnablePeerAccess))
            .map(|()| memory as u64)
    }

    unsafe fn close_import(&self, address: u64) {
        let _ = hip!(hipIpcCloseMemHandle(address as _));
    }

    unsafe fn pin(&self, memory: *mut c_void, bytes: usize) -> Result<u64> {
        let mut address = null_mut();
        hip!(hipHostRegister(memory, bytes, hiprt::hipHostRegisterMapped))?;
        hip!(hipHostGetDevicePointer(&mut address, memory, 0)).map(|()| address as u64)
    }

    unsafe fn unpin(&self, memory: *mut c_void) {
        let _ = hip!(hipHostUnregister(memory));
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Handle> {
        // Some releases read the image again later.
        let (image, mut module) = (image.to_vec().leak(), null_mut());
        hip!(hipModuleLoadData(&mut module, image.as_ptr().cast())).map(|()| module as Handle)
    }

    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut kernel = null_mut();
        hip!(hipModuleGetFunction(&mut kernel, module as _, name.as_ptr()))
            .map(|()| kernel as Handle)
    }

    fn new_event(&self) -> Result<Handle> {
        let mut event = null_mut();
        hip!(hipEventCreateWithFlags(&mut event, hiprt::hipEventDisableTiming))
            .map(|()| event as Handle)
    }

    unsafe fn synchronize(&self, event: Handle) -> Result<()> {
        hip!(hipEventSynchronize(event as _))
    }

    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        match code_of!(hipEventQuery(event as _)) {
            NOT_READY => Ok(false),
            code => checked("hipEventQuery", code).map(|()| true),
        }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = hip!(hipEventDestroy(event as _));
    }

    unsafe fn capture(&self, stream: Handle) -> Result<Option<u64>> {
        let (mut status, mut id) = (0 as c_int, 0);
        hip!(hipStreamGetCaptureInfo(stream as _, from_mut(&mut status).cast(), &mut id))?;
        Ok((status != 0).then_some(id))
    }

    unsafe fn stream_id(&self, _stream: Handle) -> Result<Option<u64>> {
        Ok(None)
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        hip!(hipEventRecord(event as _, stream as _))
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        hip!(hipStreamWaitEvent(stream as _, event as _, 0))
    }

    /// Never asked for: AMD's GPUs run several processes at once, so their kernels may spin.
    unsafe fn wait_for_zero(&self, _stream: Handle, _address: u64) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "HIP's streams cannot wait on host memory"))
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: Handle,
        grid: Grid,
        _early: bool,
        argument: *const c_void,
    ) -> Result<()> {
        let (blocks, threads, mut argument) =
            (grid.blocks as u32, grid.threads as u32, argument.cast_mut());
        hip!(hipModuleLaunchKernel(
            kernel as _,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream as _,
            &mut argument,
            null_mut()
        ))
    }
}
