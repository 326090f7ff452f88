//! What the back end needs of CUDA or HIP. Every call's result is checked, except where something
//! is released and nothing could be done about a failure.

mod cuda;
#[cfg(feature = "hip")]
mod hip;
#[cfg(any(feature = "hip", test))]
mod kfd;
mod libcuda;
mod nvml;

use std::ffi::{CStr, c_void};
use std::ops::Range;

use crate::tuning::gpu::Grid;
use crate::{Backend, Result};

/// A context, module, kernel, event, stream, graph or node.
pub(crate) type Handle = usize;
/// What another process needs to map some GPU memory.
pub(crate) type IpcHandle = [u8; 64];

/// A GPU's architecture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// 90 for sm_90.
    Nvidia(u32),
    #[cfg_attr(not(any(feature = "hip", test)), expect(dead_code))]
    Amd(String),
}

impl Target {
    pub fn warp(&self) -> usize {
        if matches!(self, Self::Nvidia(_)) { 32 } else { 64 }
    }

    /// Whether a kernel may start while its predecessor is ending.
    pub fn overlaps_launches(&self) -> bool {
        matches!(self, Self::Nvidia(90..))
    }

    /// Whether the driver time-slices processes, and does not run them at the same time.
    pub fn time_slices_processes(&self) -> bool {
        matches!(self, Self::Nvidia(_))
    }
}

pub(crate) struct DeviceProps {
    /// The same in every process, unlike the ordinal.
    pub identity: [u8; 16],
    /// Like `0000:c1:00.0`.
    pub bus: String,
    pub multiprocessors: usize,
    pub target: Target,
    /// The highest major version of a compiler whose code the driver can run.
    pub newest_compiler: u32,
}

/// GPU memory that other processes can map, and that GPUs with peer access can address.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ShareableAllocation {
    pub range: Range<u64>,
    /// Unlike the range, this is never reused.
    pub id: u64,
}

/// Requests that a driver may ignore.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scheduling {
    /// The kernel may start before the previous one has ended.
    pub overlaps_previous: bool,
    /// Its blocks go before other kernels' waiting ones, whatever its stream's priority.
    pub has_priority: bool,
}

pub(crate) enum EventUse {
    Wait,
    Record,
}

pub(crate) type Callback = unsafe extern "C" fn(*mut c_void);

/// From `allow_access_to` on, the functions act in the context that has been entered.
///
/// # Safety
/// For every unsafe function: the handles and addresses came from this driver, and are live.
pub(crate) trait Driver: Sync {
    fn backend(&self) -> Backend;
    /// 0 without a driver or a device. A driver that does not work is an error.
    fn device_count(&self) -> Result<usize>;
    /// The calling thread's GPU, once [`device_count`](Self::device_count) has found one.
    fn current_ordinal(&self) -> Option<usize>;
    /// Returns the primary context, which the vendor's runtime and PyTorch use too.
    fn open(&self, ordinal: usize) -> Result<(Handle, DeviceProps)>;
    /// Whether a warp's 128-byte store to the GPU with this identity is atomic, as LL128 needs.
    fn supports_ll128(&self, ordinal: usize, peer: [u8; 16]) -> bool;
    /// Whether the GPUs with these bus ids are joined by NVLink or Infinity Fabric.
    fn have_direct_link(&self, buses: [&str; 2]) -> bool;
    /// The allocation of `context` that holds `address`, which may be any number.
    fn shareable_allocation_at(&self, context: Handle, address: u64)
    -> Option<ShareableAllocation>;
    /// Makes `context` the thread's, and returns what [`leave`](Self::leave) needs, if anything.
    unsafe fn enter(&self, context: Handle) -> Result<Option<Handle>>;
    unsafe fn leave(&self, previous: Handle);

    unsafe fn allow_access_to(&self, context: Handle) -> Result<()>;
    /// Swaps the thread's capture mode with `mode`.
    fn exchange_capture_mode(&self, mode: &mut u32) -> Result<()>;

    fn allocate(&self, bytes: usize) -> Result<u64>;
    unsafe fn zero(&self, stream: Handle, address: u64, bytes: usize) -> Result<()>;
    unsafe fn free(&self, address: u64);
    fn export(&self, address: u64) -> Result<IpcHandle>;
    fn import(&self, ipc_handle: IpcHandle) -> Result<u64>;
    unsafe fn close_import(&self, address: u64);
    /// Lets kernels use host memory, and returns their address for it.
    unsafe fn pin(&self, memory: *mut c_void, bytes: usize) -> Result<u64>;
    unsafe fn unpin(&self, memory: *mut c_void);

    /// `image` must be the compiler's output.
    unsafe fn load(&self, image: &[u8]) -> Result<Handle>;
    /// Also loads the kernel onto the GPU, which a first launch could not do while peers spin.
    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Result<Handle>;

    fn new_event(&self) -> Result<Handle>;
    unsafe fn is_complete(&self, event: Handle) -> Result<bool>;
    unsafe fn destroy_event(&self, event: Handle);

    /// It does not wait for other streams.
    fn new_stream(&self) -> Result<Handle>;
    unsafe fn synchronize(&self, stream: Handle) -> Result<()>;
    unsafe fn is_idle(&self, stream: Handle) -> Result<bool>;
    unsafe fn destroy_stream(&self, stream: Handle);

    /// The graph that the stream is being captured in, and the nodes that its next work follows.
    unsafe fn captured_graph(&self, stream: Handle) -> Result<(Handle, Vec<Handle>)>;
    /// Makes the stream's next work follow `node` too.
    unsafe fn add_capture_dependency(&self, stream: Handle, node: Handle) -> Result<()>;
    unsafe fn add_event_node(
        &self,
        graph: Handle,
        event: Handle,
        usage: EventUse,
    ) -> Result<Handle>;
    unsafe fn add_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()>;
    unsafe fn remove_edge(&self, graph: Handle, from: Handle, to: Handle) -> Result<()>;
    /// Has another thread call `callback` once the graph, its instances and their launches have ended.
    unsafe fn call_when_destroyed(
        &self,
        graph: Handle,
        callback: Callback,
        data: *mut c_void,
    ) -> Result<()>;

    /// The id of the capture that the stream is in.
    unsafe fn capture(&self, stream: Handle) -> Result<Option<u64>>;
    /// Unlike the handle, this is never reused. Not for a stream that is being captured.
    unsafe fn stream_id(&self, stream: Handle) -> Result<Option<u64>>;
    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Holds the stream until the 32 bits at `address` are 0.
    unsafe fn wait_for_zero(&self, stream: Handle, address: u64) -> Result<()>;
    /// `argument` is the kernel's only parameter.
    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: Handle,
        grid: Grid,
        scheduling: Scheduling,
        argument: *const c_void,
    ) -> Result<()>;
}

/// The drivers that this build has.
const DRIVERS: &[&dyn Driver] = &[
    &cuda::Cuda,
    #[cfg(feature = "hip")]
    &hip::Hip,
];

/// Returns `None` for the host back end.
pub(crate) fn driver_for(backend: Backend) -> Result<Option<&'static dyn Driver>> {
    backend.check_is_built()?;
    for driver in DRIVERS {
        if driver.backend() == backend || backend == Backend::Auto && driver.device_count()? > 0 {
            return Ok(Some(*driver));
        }
    }
    Ok(None)
}
