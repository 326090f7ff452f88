//! NVIDIA's driver, which is loaded at run time.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::libcuda::{self, checked, code_of, cu};
use super::{
    Callback, DeviceProps, Driver, EventUse, Grid, Handle, IpcHandle, Scheduling,
    ShareableAllocation, Target, nvml,
};
use crate::{Backend, Error, ErrorKind, Result, log};

const NO_DEVICE: c_int = CUresult::CUDA_ERROR_NO_DEVICE as c_int;
const STUB_LIBRARY: c_int = CUresult::CUDA_ERROR_STUB_LIBRARY as c_int;
const NOT_READY: c_int = CUresult::CUDA_ERROR_NOT_READY as c_int;
const PEER_ACCESS_ALREADY_ENABLED: c_int =
    CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as c_int;

/// The first driver with `cuStreamGetCaptureInfo_v3`, and with overlapping launches in graphs.
const OLDEST_DRIVER: i32 = 12030;
const OLDEST_ARCH: u32 = 80;
/// On every supported GPU.
const HIGHEST_PRIORITY: c_int = -5;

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

fn driver_version() -> Result<i32> {
    let mut version = 0;
    cu!(cuDriverGetVersion(&mut version)).map(|()| version)
}

fn is_ready(function: &str, code: c_int) -> Result<bool> {
    if code == NOT_READY { Ok(false) } else { checked(function, code).map(|()| true) }
}

/// A container that was started without its GPUs often has the toolkit, and no driver.
fn warn_if_only_stub_is_installed() {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if !HAS_LOOKED.swap(true, Ordering::Relaxed) && !libcuda::open(c"libcuda.so").is_null() {
        log::warn_always(
            "no GPU is used: there is a libcuda.so, such as the toolkit's stub, but no libcuda.so.1",
        );
    }
}

impl Driver for Cuda {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn device_count(&self) -> Result<usize> {
        if !libcuda::is_installed() {
            warn_if_only_stub_is_installed();
            return Ok(0);
        }
        match code_of!(cuInit(0)) {
            NO_DEVICE => return Ok(0),
            STUB_LIBRARY => {
                let message = "libcuda.so.1 is the toolkit's stub and no driver; take its directory off the library path, or set COMM_BACKEND=host";
                return Err(Error::new(ErrorKind::Gpu, message));
            }
            code => checked("cuInit", code)?,
        }
        let mut count = 0;
        if driver_version()? < OLDEST_DRIVER {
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

    fn open(&self, ordinal: usize) -> Result<(Handle, DeviceProps)> {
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
        let mut bus = [0u8; 32];
        cu!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast(), 31, device))?;
        let props = DeviceProps {
            identity: identity(device)?,
            bus: CStr::from_bytes_until_nul(&bus).expect("a last zero").to_string_lossy().into(),
            multiprocessors,
            target: Target::Nvidia(arch),
            newest_compiler: driver_version()? as u32 / 1000,
        };
        cu!(cuDevicePrimaryCtxRetain(&mut context, device)).map(|()| (context as Handle, props))
    }

    /// Such stores are atomic within a GPU and over NVLink, which is the link that has native
    /// atomics.
    fn supports_ll128(&self, ordinal: usize, peer: [u8; 16]) -> bool {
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

    fn have_direct_link(&self, buses: [&str; 2]) -> bool {
        nvml::have_nvlink(buses).unwrap_or(false)
    }

    /// Only `cuMemAlloc` makes those. Memory pools and virtual memory have other ways of sharing.
    fn shareable_allocation_at(
        &self,
        context: Handle,
        address: u64,
    ) -> Option<ShareableAllocation> {
        use sys::CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let mut values = [0u64; 5];
        let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        cu!(cuPointerGetAttributes(5, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address))
            .ok()?;
        let [is_shareable, owner, start, bytes, id] = values;
        (is_shareable != 0 && owner as Handle == context)
            .then(|| ShareableAllocation { range: start..start + bytes, id })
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
        match code_of!(cuCtxEnablePeerAccess(context as _, 0)) {
            PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => checked("cuCtxEnablePeerAccess", code),
        }
    }

    fn exchange_capture_mode(&self, mode: &mut u32) -> Result<()> {
        cu!(cuThreadExchangeStreamCaptureMode(std::ptr::from_mut(mode).cast()))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        cu!(cuMemAlloc_v2(&mut address, bytes)).map(|()| address)
    }

    unsafe fn zero(&self, stream: Handle, address: u64, bytes: usize) -> Result<()> {
        cu!(cuMemsetD8Async(address, 0, bytes, stream as _))
    }

    unsafe fn free(&self, address: u64) {
        let _ = cu!(cuMemFree_v2(address));
    }

    fn export(&self, address: u64) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        cu!(cuIpcGetMemHandle(&mut handle, address)).map(|()| bytemuck::cast(handle.reserved))
    }

    fn import(&self, ipc_handle: IpcHandle) -> Result<u64> {
        let (handle, mut address) =
            (sys::CUipcMemHandle { reserved: bytemuck::cast(ipc_handle) }, 0);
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

    unsafe fn is_complete(&self, event: Handle) -> Result<bool> {
        is_ready("cuEventQuery", code_of!(cuEventQuery(event as _)))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = cu!(cuEventDestroy_v2(event as _));
    }

    fn new_stream(&self) -> Result<Handle> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        cu!(cuStreamCreate(&mut stream, flags)).map(|()| stream as Handle)
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        cu!(cuStreamSynchronize(stream as _))
    }

    unsafe fn is_idle(&self, stream: Handle) -> Result<bool> {
        is_ready("cuStreamQuery", code_of!(cuStreamQuery(stream as _)))
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        let _ = cu!(cuStreamDestroy_v2(stream as _));
    }

    unsafe fn captured_graph(&self, stream: Handle) -> Result<(Handle, Vec<Handle>)> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut nodes, mut edges, mut count) = (null_mut(), null(), null(), 0);
        cu!(cuStreamGetCaptureInfo_v3(
            stream as _,
            &mut status,
            null_mut(),
            &mut graph,
            &mut nodes,
            &mut edges,
            &mut count
        ))?;
        // SAFETY: the driver's list has `count` nodes, until the next call on this stream.
        Ok((
            graph as Handle,
            (0..count).map(|index| unsafe { *nodes.add(index) } as Handle).collect(),
        ))
    }

    unsafe fn add_capture_dependency(&self, stream: Handle, node: Handle) -> Result<()> {
        let add =
            sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_ADD_CAPTURE_DEPENDENCIES as u32;
        cu!(cuStreamUpdateCaptureDependencies_v2(stream as _, &mut (node as _), null(), 1, add))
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
                cu!(cuGraphAddEventWaitNode(&mut node, graph as _, null(), 0, event as _))
            }
            EventUse::Record => {
                cu!(cuGraphAddEventRecordNode(&mut node, graph as _, null(), 0, event as _))
            }
        }
        .map(|()| node as Handle)
    }

    unsafe fn add_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()> {
        cu!(cuGraphAddDependencies_v2(graph as _, &(from as _), &(to as _), null(), 1))
    }

    unsafe fn remove_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()> {
        cu!(cuGraphRemoveDependencies_v2(graph as _, &(from as _), &(to as _), null(), 1))
    }

    unsafe fn call_when_destroyed(
        &self,
        graph: Handle,
        callback: Callback,
        data: *mut c_void,
    ) -> Result<()> {
        let (mut object, flags) =
            (null_mut(), sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32);
        cu!(cuUserObjectCreate(&mut object, data, Some(callback), 1, flags))?;
        cu!(cuGraphRetainUserObject(
            graph as _,
            object,
            1,
            sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32
        ))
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
        scheduling: Scheduling,
        argument: *const c_void,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        // SAFETY: zero is a valid value of this C struct.
        let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        let mut count = 0;
        if scheduling.overlaps_previous {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        if scheduling.has_priority {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PRIORITY;
            attributes[count].value.priority = HIGHEST_PRIORITY;
            count += 1;
        }
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream as _,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        cu!(cuLaunchKernelEx(&config, kernel as _, &mut argument.cast_mut(), null_mut()))
    }
}
