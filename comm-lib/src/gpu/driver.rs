//! The CUDA driver, as the few owned objects that the engine needs. Every call's result is
//! checked, except where something is released and nothing could be done about a failure.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::{Error, ErrorKind, Result};

/// Calls the driver, and names the function in the error.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        checked(stringify!($function), sys::$function($($argument),*))
    };
}

fn checked(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::new(ErrorKind::Gpu, format!("{function} failed with {result:?}"))),
    }
}

/// The first driver with `cuStreamGetCaptureInfo_v3`, and with overlapping launches in graphs.
const OLDEST_DRIVER: i32 = 12030;

/// 0 without a driver or a device. A driver that does not work is an error.
pub(super) fn device_count() -> Result<usize> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: cudarc panics without the library, so that is asked first. The outputs are valid.
    unsafe {
        if !sys::is_culib_present() {
            return Ok(0);
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            result => checked("cuInit", result)?,
        }
        cu!(cuDriverGetVersion(&mut version))?;
        cu!(cuDeviceGetCount(&mut count))?;
    }
    if version < OLDEST_DRIVER {
        return Err(Error::new(ErrorKind::Gpu, "the CUDA driver is older than 12.3"));
    }
    Ok(count as usize)
}

/// The calling thread's GPU. [`device_count`] must have found one.
pub(super) fn current_ordinal() -> Option<usize> {
    let mut device = 0;
    // SAFETY: the output is valid.
    unsafe { cu!(cuCtxGetDevice(&mut device)) }.ok().map(|()| device as usize)
}

/// A GPU's primary context, which the CUDA runtime and PyTorch use too.
pub(super) struct Context {
    pub ordinal: usize,
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

/// Keeps a context current on this thread.
pub(super) struct Entered {
    pushed: bool,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let count = device_count()?;
        if count == 0 {
            return Err(Error::new(ErrorKind::Gpu, "the cuda back end found no driver or no GPU"));
        }
        if ordinal >= count {
            return Err(Error::argument(format!("there is no GPU {ordinal} among {count}")));
        }
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the outputs are valid.
        unsafe {
            cu!(cuDeviceGet(&mut device, ordinal as i32))?;
            cu!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Arc::new(Self { ordinal, device, handle }))
    }

    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the output is valid, and the context is retained.
        unsafe {
            cu!(cuCtxGetCurrent(&mut current))?;
            if current != self.handle {
                cu!(cuCtxPushCurrent_v2(self.handle))?;
            }
        }
        Ok(Entered { pushed: current != self.handle })
    }

    fn attribute(&self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the output is valid.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value as usize)
    }

    pub fn multiprocessors(&self) -> Result<usize> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    /// 90 for sm_90.
    pub fn arch(&self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((major * 10 + minor) as u32)
    }

    /// The same in every process, unlike the ordinal.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the output is valid.
        unsafe { cu!(cuDeviceGetUuid_v2(&mut uuid, self.device)) }?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    pub fn allow_access_to(&self, peer: &Self) -> Result<()> {
        if self.handle == peer.handle {
            return Ok(());
        }
        let _entered = self.enter()?;
        // SAFETY: both contexts are retained.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.handle, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            result => checked("cuCtxEnablePeerAccess", result),
        }
    }

    /// Runs a call that would otherwise break another thread's capture of a graph.
    fn outside_captures<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is valid.
        let mut swap = || unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        swap()?;
        let result = call();
        swap()?;
        result
    }

    fn release(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.outside_captures(|| Ok(call()));
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain in `open`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this undoes the push in `enter`, and the output is valid.
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

/// GPU memory: this process's own, or another's mapped into it.
pub(super) struct Memory {
    pub context: Arc<Context>,
    pub address: u64,
    imported: bool,
}

pub(super) type Ticket = [u8; 64];

impl Memory {
    /// The first `zeroed` bytes are zero when this returns.
    pub fn new(context: &Arc<Context>, bytes: usize, zeroed: usize) -> Result<Self> {
        let (mut address, mut stream) = (0, null_mut());
        // SAFETY: the outputs are valid, and the fill stays within the allocation.
        context.outside_captures(|| unsafe {
            cu!(cuMemAlloc_v2(&mut address, bytes))?;
            let memory = Self { context: context.clone(), address, imported: false };
            // The default stream would wait for other communicators' kernels.
            cu!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let filled = cu!(cuMemsetD8Async(address, 0, zeroed.min(bytes), stream))
                .and_then(|()| cu!(cuStreamSynchronize(stream)));
            cu!(cuStreamDestroy_v2(stream)).and(filled).map(|()| memory)
        })
    }

    /// What another process needs to [`import`](Self::import) this memory.
    pub fn export(&self) -> Result<Ticket> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the output is valid, and the address is an allocation's start.
        let export = || unsafe { cu!(cuIpcGetMemHandle(&mut handle, self.address)) };
        self.context.outside_captures(export)?;
        Ok(bytemuck::cast(handle.reserved))
    }

    pub fn import(context: &Arc<Context>, ticket: Ticket) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(ticket) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the output is valid, and the driver checks the handle.
        context.outside_captures(|| unsafe {
            cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))
        })?;
        Ok(Self { context: context.clone(), address, imported: true })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let release = if self.imported { sys::cuIpcCloseMemHandle } else { sys::cuMemFree_v2 };
        // SAFETY: this owns the address. The driver waits for kernels that may still use it.
        self.context.release(|| unsafe { release(self.address) });
    }
}

/// A value in host memory that kernels can read and write.
pub(super) struct Pinned<T> {
    context: Arc<Context>,
    value: NonNull<T>,
    pub address: u64,
}

impl<T: Default> Pinned<T> {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut pointer, mut address) = (null_mut(), 0);
        // SAFETY: the outputs are valid, and the allocation is page-aligned and holds a `T`.
        context.outside_captures(|| unsafe {
            cu!(cuMemHostAlloc(&mut pointer, size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            let value = NonNull::new(pointer.cast::<T>()).expect("a successful allocation");
            value.write(T::default());
            let mut pinned = Self { context: context.clone(), value, address };
            cu!(cuMemHostGetDevicePointer_v2(&mut address, pointer, 0))?;
            pinned.address = address;
            Ok(pinned)
        })
    }
}

impl<T> std::ops::Deref for Pinned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` wrote the value, and it lives until `drop`.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.value.as_ptr().cast()) });
    }
}

/// Loaded machine code.
pub(super) struct Module {
    context: Arc<Context>,
    handle: sys::CUmodule,
}

/// An entry point of a [`Module`], valid while the module lives.
#[derive(Clone, Copy)]
pub(super) struct Kernel(sys::CUfunction);

impl Module {
    pub fn load(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the output is valid, and the image is the compiler's.
        context.outside_captures(|| unsafe {
            cu!(cuModuleLoadData(&mut handle, image.as_ptr().cast()))
        })?;
        Ok(Self { context: context.clone(), handle })
    }

    /// Also puts the kernel on the GPU, which a first launch could not do beside spinning peers.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let (name, mut function) = (CString::new(name).expect("a name without NUL"), null_mut());
        // SAFETY: the output is valid, and the module is loaded.
        self.context.outside_captures(|| unsafe {
            cu!(cuModuleGetFunction(&mut function, self.handle, name.as_ptr()))
        })?;
        Ok(Kernel(function))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this owns the module.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle) });
    }
}

pub(super) struct Event {
    context: Arc<Context>,
    handle: sys::CUevent,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the output is valid.
        context.outside_captures(|| unsafe { cu!(cuEventCreate(&mut handle, flags)) })?;
        Ok(Self { context: context.clone(), handle })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.context.outside_captures(|| unsafe { cu!(cuEventSynchronize(self.handle)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}

/// A caller's stream, for the length of one call.
pub(super) struct Stream<'a> {
    handle: sys::CUstream,
    _entered: &'a Entered,
}

impl<'a> Stream<'a> {
    /// # Safety
    /// `handle` is a live stream of the entered context, or one of the default streams.
    pub unsafe fn new(handle: *mut c_void, entered: &'a Entered) -> Self {
        Self { handle: handle.cast(), _entered: entered }
    }

    /// The id of the capture that this stream is in.
    pub fn capture(&self) -> Result<Option<u64>> {
        let (mut status, mut id) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        // SAFETY: the outputs are valid or optional.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v3(
                self.handle,
                &mut status,
                &mut id,
                null_mut(),
                null_mut(),
                null_mut(),
                null_mut()
            ))
        }?;
        Ok((status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
    }

    /// Unlike the handle, this is never reused. Not for a stream that is being captured.
    pub fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the output is valid.
        unsafe { cu!(cuStreamGetId(self.handle, &mut id)) }.map(|()| id)
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { cu!(cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { cu!(cuEventRecord(event.handle, self.handle)) }
    }

    /// With `early`, the kernel may start before the previous one has ended.
    ///
    /// # Safety
    /// `args` is the kernel's one parameter, and what it points to outlives the kernel.
    pub unsafe fn launch<A>(
        &self,
        kernel: Kernel,
        blocks: usize,
        threads: usize,
        early: bool,
        args: &A,
    ) -> Result<()> {
        // SAFETY: zero is a valid value of these C structs; the rest is the caller's promise.
        unsafe {
            let mut overlap: sys::CUlaunchAttribute = std::mem::zeroed();
            overlap.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: blocks as u32,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: self.handle,
                attrs: &mut overlap,
                numAttrs: early.into(),
            };
            let mut parameters = [std::ptr::from_ref(args).cast_mut().cast()];
            cu!(cuLaunchKernelEx(&config, kernel.0, parameters.as_mut_ptr(), null_mut()))
        }
    }
}

macro_rules! any_thread {
    ($($handle:ty),*) => {$(
        // SAFETY: the driver's handles may be used from any thread.
        unsafe impl Send for $handle {}
        // SAFETY: the driver does its own locking.
        unsafe impl Sync for $handle {}
    )*};
}

any_thread!(Context, Module, Kernel, Event, Pinned<super::layout::Status>);
