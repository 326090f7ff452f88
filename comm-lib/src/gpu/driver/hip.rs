//! AMD's runtime, through hip-sys. A context is a device's ordinal.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{from_mut, null, null_mut};

use hip_sys::hiprt::{self, hipDeviceAttribute_t};

use super::{
    Callback, DeviceProps, Driver, EventUse, Grid, Handle, IpcHandle, Scheduling,
    ShareableAllocation, Target, kfd,
};
use crate::bootstrap::digest;
use crate::{Backend, Error, ErrorKind, Result};

const NO_DEVICE: c_int = 100;
const NOT_READY: c_int = 600;
const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
const LINK_XGMI: u32 = 4;
const ADD_CAPTURE_DEPENDENCIES: c_uint = 0;
const NO_DESTRUCTOR_SYNC: c_uint = 1;
const MOVE_USER_OBJECT: c_uint = 1;

/// Calls HIP, and takes the result as an integer: newer releases have codes that the bindings'
/// enum lacks.
macro_rules! code_of {
    ($function:ident($($argument:expr),*)) => {{
        let typed: unsafe extern "C" fn($(code_of!(@any $argument)),*) -> hiprt::hipError_t = hiprt::$function;
        // SAFETY: the enum is a C `int`. Outputs are local variables, and handles and addresses are
        // live ones of this runtime.
        clear_last_error(unsafe { AsInteger::cast(typed)($($argument),*) })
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
                unsafe { transmute::<Self, Self::Function>(self) }
            }
        }
    )*};
}

as_integer!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G H I J K));

/// ROCm 7 keeps an error until it is read, and the caller's next check would report ours.
#[inline]
fn clear_last_error(code: c_int) -> c_int {
    if code != 0 {
        let read: unsafe extern "C" fn() -> hiprt::hipError_t = hiprt::hipGetLastError;
        // SAFETY: the enum is a C `int`, and the function has no conditions.
        unsafe { AsInteger::cast(read)() };
    }
    code
}

fn is_ready(function: &str, code: c_int) -> Result<bool> {
    if code == NOT_READY { Ok(false) } else { checked(function, code).map(|()| true) }
}

fn checked(function: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::driver(code, format!("{function} failed with the error {code}"))),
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
            // Releases differ in their error for a node without a card.
            code if code == NO_DEVICE || code != 0 && !kfd::is_present() => Ok(0),
            code => checked("hipGetDeviceCount", code).map(|()| count as usize),
        }
    }

    fn current_ordinal(&self) -> Option<usize> {
        let mut device = 0;
        hip!(hipGetDevice(&mut device)).ok().map(|()| device as usize)
    }

    fn open(&self, ordinal: usize) -> Result<(Handle, DeviceProps)> {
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
        let props = DeviceProps {
            identity: digest(&[bus.as_bytes()]),
            bus: bus.into(),
            multiprocessors: multiprocessors as usize,
            target: Target::Amd(arch),
            newest_compiler: u32::MAX,
        };
        Ok((ordinal, props))
    }

    fn supports_ll128(&self, _ordinal: usize, _peer: [u8; 16]) -> bool {
        false
    }

    fn have_direct_link(&self, buses: [&str; 2]) -> bool {
        let [Some(first), Some(second)] = buses.map(|bus| {
            let (mut device, bus) = (0, CString::new(bus).ok()?);
            hip!(hipDeviceGetByPCIBusId(&mut device, bus.as_ptr())).ok().map(|()| device)
        }) else {
            return false;
        };
        let (mut kind, mut hops) = (0, 0);
        hip!(hipExtGetLinkTypeAndHopCount(first, second, &mut kind, &mut hops)).is_ok()
            && kind == LINK_XGMI
    }

    /// Callers' memory is coarse-grained, which HIP does not keep coherent while kernels run.
    fn shareable_allocation_at(
        &self,
        _context: Handle,
        _address: u64,
    ) -> Option<ShareableAllocation> {
        None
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

    unsafe fn zero(&self, stream: Handle, address: u64, bytes: usize) -> Result<()> {
        hip!(hipMemsetAsync(address as _, 0, bytes, stream as _))
    }

    unsafe fn free(&self, address: u64) {
        let _ = hip!(hipFree(address as _));
    }

    fn export(&self, address: u64) -> Result<IpcHandle> {
        let mut handle = hiprt::hipIpcMemHandle_t { reserved: [0; 64] };
        hip!(hipIpcGetMemHandle(&mut handle, address as _))
            .map(|()| bytemuck::cast(handle.reserved))
    }

    fn import(&self, ipc_handle: IpcHandle) -> Result<u64> {
        let (handle, mut memory) =
            (hiprt::hipIpcMemHandle_t { reserved: bytemuck::cast(ipc_handle) }, null_mut());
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

    unsafe fn is_complete(&self, event: Handle) -> Result<bool> {
        is_ready("hipEventQuery", code_of!(hipEventQuery(event as _)))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = hip!(hipEventDestroy(event as _));
    }

    fn new_stream(&self) -> Result<Handle> {
        let mut stream = null_mut();
        hip!(hipStreamCreateWithFlags(&mut stream, hiprt::hipStreamNonBlocking))
            .map(|()| stream as Handle)
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        hip!(hipStreamSynchronize(stream as _))
    }

    unsafe fn is_idle(&self, stream: Handle) -> Result<bool> {
        is_ready("hipStreamQuery", code_of!(hipStreamQuery(stream as _)))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        let _ = hip!(hipStreamDestroy(stream as _));
    }

    unsafe fn captured_graph(&self, stream: Handle) -> Result<(Handle, Vec<Handle>)> {
        let (mut status, mut graph, mut nodes, mut count) = (0 as c_int, null_mut(), null(), 0);
        hip!(hipStreamGetCaptureInfo_v2(
            stream as _,
            from_mut(&mut status).cast(),
            null_mut(),
            &mut graph,
            &mut nodes,
            &mut count
        ))?;
        // SAFETY: the runtime's list has `count` nodes, until the next call on this stream.
        Ok((
            graph as Handle,
            (0..count).map(|index| unsafe { *nodes.add(index) } as Handle).collect(),
        ))
    }

    unsafe fn add_capture_dependency(&self, stream: Handle, node: Handle) -> Result<()> {
        hip!(hipStreamUpdateCaptureDependencies(
            stream as _,
            &mut (node as _),
            1,
            ADD_CAPTURE_DEPENDENCIES
        ))
    }

    unsafe fn add_event_node(
        &self,
        graph: Handle,
        event: Handle,
        usage: EventUse,
    ) -> Result<Handle> {
        let mut node = null_mut();
        match usage {
            EventUse::Wait => {
                hip!(hipGraphAddEventWaitNode(&mut node, graph as _, null(), 0, event as _))
            }
            EventUse::Record => {
                hip!(hipGraphAddEventRecordNode(&mut node, graph as _, null(), 0, event as _))
            }
        }
        .map(|()| node as Handle)
    }

    unsafe fn add_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()> {
        hip!(hipGraphAddDependencies(graph as _, &(from as _), &(to as _), 1))
    }

    unsafe fn remove_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()> {
        hip!(hipGraphRemoveDependencies(graph as _, &(from as _), &(to as _), 1))
    }

    /// These two are looked up here, so that the library links against Debian 12's HIP 5.2.
    unsafe fn call_when_destroyed(
        &self,
        graph: Handle,
        callback: Callback,
        data: *mut c_void,
    ) -> Result<()> {
        type Create =
            unsafe extern "C" fn(*mut Handle, *mut c_void, Callback, c_uint, c_uint) -> c_int;
        type Retain = unsafe extern "C" fn(Handle, Handle, c_uint, c_uint) -> c_int;
        let mut object = 0;
        // SAFETY: the types are those of HIP's header, the graph is live, and `data` is only passed
        // on.
        unsafe {
            let find = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let create = transmute::<*mut c_void, Option<Create>>(find(c"hipUserObjectCreate"));
            let retain =
                transmute::<*mut c_void, Option<Retain>>(find(c"hipGraphRetainUserObject"));
            let (create, retain) = create.zip(retain).ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, "capturing a call needs HIP 5.3 or later")
            })?;
            checked(
                "hipUserObjectCreate",
                clear_last_error(create(&mut object, data, callback, 1, NO_DESTRUCTOR_SYNC)),
            )?;
            checked(
                "hipGraphRetainUserObject",
                clear_last_error(retain(graph, object, 1, MOVE_USER_OBJECT)),
            )
        }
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

    /// Never called: AMD's GPUs run several processes at once, so their kernels may spin.
    unsafe fn wait_for_zero(&self, _stream: Handle, _address: u64) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "HIP's streams cannot wait on host memory"))
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: Handle,
        grid: Grid,
        _scheduling: Scheduling,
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static READS: Cell<u32> = const { Cell::new(0) });

    /// In the test's binary, this takes the place of the runtime's.
    #[unsafe(no_mangle)]
    extern "C" fn hipGetLastError() -> c_int {
        READS.set(READS.get() + 1);
        0
    }

    #[test]
    fn an_error_is_not_left_for_the_caller() {
        Hip.import([0; _]).unwrap_err();
        assert_eq!(READS.get(), 1);
    }
}
