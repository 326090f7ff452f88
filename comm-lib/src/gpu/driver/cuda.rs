//! NVIDIA's driver, which is loaded at run time.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::{Driver, Facts, Grid, Handle, Target, Ticket};
use crate::{Backend, Error, ErrorKind, Result};

/// Calls the driver, and names the function in the error.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: outputs are valid local variables, and the rest is the trait's condition.
        checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

#[inline]
fn checked(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::new(ErrorKind::Gpu, format!("{function} failed with {result:?}"))),
    }
}

/// The first driver with `cuStreamGetCaptureInfo_v3`, and with overlapping launches in graphs.
const OLDEST_DRIVER: i32 = 12030;
const OLDEST_ARCH: u32 = 80;

pub(super) struct Cuda;

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let mut device = 0;
    cu!(cuDeviceGet(&mut device, ordinal as i32)).map(|()| device)
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    cu!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
}

fn identity(device: sys::CUdevice) -> Result<[u8; 16]> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    cu!(cuDeviceGetUuid_v2(&mut uuid, device)).map(|()| bytemuck::cast(uuid.bytes))
}

impl Driver for Cuda {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn device_count(&self) -> Result<usize> {
        // SAFETY: cudarc panics without the library, so that is asked first.
        match unsafe { sys::is_culib_present().then(|| sys::cuInit(0)) } {
            None | Some(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY) => {
                return Ok(0);
            }
            Some(result) => checked("cuInit", result)?,
        }
        let (mut version, mut count) = (0, 0);
        cu!(cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            return Err(Error::new(ErrorKind::Gpu, "the CUDA driver is older than 12.3"));
        }
        cu!(cuDeviceGetCount(&mut count)).map(|()| count as usize)
    }

    fn current_ordinal(&self) -> Option<usize> {
        // Without a context the second call fails, which compute-sanitizer would report.
        let (mut context, mut device) = (null_mut(), 0);
        cu!(cuCtxGetCurrent(&mut context)).ok().filter(|()| !context.is_null())?;
        cu!(cuCtxGetDevice(&mut device)).ok().map(|()| device as usize)
    }

    fn open(&self, ordinal: usize) -> Result<(Handle, Facts)> {
        let (device, mut context) = (device(ordinal)?, null_mut());
        let arch = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if arch < OLDEST_ARCH {
            let message =
                format!("GPU {ordinal} is sm_{arch}, and sm_{OLDEST_ARCH} is the oldest supported");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let multiprocessors =
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let facts =
            Facts { identity: identity(device)?, multiprocessors, target: Target::Nvidia(arch) };
        cu!(cuDevicePrimaryCtxRetain(&mut context, device)).map(|()| (context as Handle, facts))
    }

    /// That holds within a GPU and over NVLink, which is the link that has native atomics.
    fn stores_whole_lines(&self, ordinal: usize, peer: [u8; 16]) -> bool {
        let mut visible = (0..self.device_count().unwrap_or(0)).flat_map(device);
        let other = visible.find(|device| identity(*device).is_ok_and(|identity| identity == peer));
        let (Ok(own), Some(other), mut has_atomics) = (device(ordinal), other, 0) else {
            return false;
        };
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        own == other
            || cu!(cuDeviceGetP2PAttribute(&mut has_atomics, atomics, own, other)).is_ok()
                && has_atomics != 0
    }

    unsafe fn enter(&self, context: Handle) -> Result<Option<Handle>> {
        let mut current = null_mut();
        cu!(cuCtxGetCurrent(&mut current))?;
        if current as Handle == context {
            return Ok(None);
        }
        cu!(cuCtxPushCurrent_v2(context as _)).map(|()| Some(current as Handle))
    }

    unsafe fn leave(&self, _previous: Handle) {
        let _ = cu!(cuCtxPopCurrent_v2(&mut null_mut()));
    }

    unsafe fn allow_access_to(&self, context: Handle) -> Result<()> {
        // SAFETY: the trait's condition.
        match unsafe { sys::cuCtxEnablePeerAccess(context as _, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            result => checked("cuCtxEnablePeerAccess", result),
        }
    }

    fn exchange_capture_mode(&self, mode: &mut u32) -> Result<()> {
        cu!(cuThreadExchangeStreamCaptureMode(std::ptr::from_mut(mode).cast()))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        cu!(cuMemAlloc_v2(&mut address, bytes)).map(|()| address)
    }

    unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        let mut stream = null_mut();
        cu!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        let filled = cu!(cuMemsetD8Async(address, 0, bytes, stream))
            .and_then(|()| cu!(cuStreamSynchronize(stream)));
        filled.and(cu!(cuStreamDestroy_v2(stream)))
    }

    unsafe fn free(&self, address: u64) {
        let _ = cu!(cuMemFree_v2(address));
    }

    unsafe fn export(&self, address: u64) -> Result<Ticket> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        cu!(cuIpcGetMemHandle(&mut handle, address)).map(|()| bytemuck::cast(handle.reserved))
    }

    fn import(&self, ticket: Ticket) -> Result<u64> {
        let (handle, mut address) = (sys::CUipcMemHandle { reserved: bytemuck::cast(ticket) }, 0);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)).map(|()| address)
    }

    unsafe fn close_import(&self, address: u64) {
        let _ = cu!(cuIpcCloseMemHandle(address));
    }

    unsafe fn pin(&self, memory: *mut c_void, bytes: usize) -> Result<u64> {
        let mut address = 0;
        cu!(cuMemHostRegister_v2(memory, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
        cu!(cuMemHostGetDevicePointer_v2(&mut address, memory, 0)).map(|()| address)
    }

    unsafe fn unpin(&self, memory: *mut c_void) {
        let _ = cu!(cuMemHostUnregister(memory));
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Handle> {
        let mut module = null_mut();
        cu!(cuModuleLoadData(&mut module, image.as_ptr().cast())).map(|()| module as Handle)
    }

    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Result<Handle> {
        let mut kernel = null_mut();
        cu!(cuModuleGetFunction(&mut kernel, module as _, name.as_ptr())).map(|()| kernel as Handle)
    }

    fn new_event(&self) -> Result<Handle> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        cu!(cuEventCreate(&mut event, flags)).map(|()| event as Handle)
    }

    unsafe fn synchronize(&self, event: Handle) -> Result<()> {
        cu!(cuEventSynchronize(event as _))
    }

    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        // SAFETY: the trait's condition.
        match unsafe { sys::cuEventQuery(event as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => checked("cuEventQuery", result).map(|()| true),
        }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = cu!(cuEventDestroy_v2(event as _));
    }

    unsafe fn capture(&self, stream: Handle) -> Result<Option<u64>> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut status, mut id) = (none, 0);
        cu!(cuStreamGetCaptureInfo_v3(
            stream as _,
            &mut status,
            &mut id,
            null_mut(),
            null_mut(),
            null_mut(),
            null_mut()
        ))?;
        Ok((status != none).then_some(id))
    }

    unsafe fn stream_id(&self, stream: Handle) -> Result<Option<u64>> {
        let mut id = 0;
        cu!(cuStreamGetId(stream as _, &mut id)).map(|()| Some(id))
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        cu!(cuEventRecord(event as _, stream as _))
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        cu!(cuStreamWaitEvent(stream as _, event as _, 0))
    }

    unsafe fn wait_for_zero(&self, stream: Handle, address: u64) -> Result<()> {
        let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        cu!(cuStreamWaitValue32_v2(stream as _, address, 0, equal))
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: Handle,
        grid: Grid,
        early: bool,
        argument: *const c_void,
    ) -> Result<()> {
        // SAFETY: zero is a valid value of this C struct.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream as _,
            attrs: &mut overlap,
            numAttrs: early.into(),
        };
        cu!(cuLaunchKernelEx(&config, kernel as _, &mut argument.cast_mut(), null_mut()))
    }
}
