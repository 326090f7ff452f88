//! The part of NCCL's C interface that the benchmark calls, from a file chosen at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, bail};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

pub type Handle = *mut c_void;
pub type Stream = *mut c_void;

// The parameters are: buffers, count, data type, reduction and root (if any), communicator, stream.
pub type Collective = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Stream) -> c_int;
pub type WithOpOrRoot =
    unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Stream) -> c_int;
pub type WithOpAndRoot =
    unsafe extern "C" fn(u64, u64, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
pub type PointToPoint = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Stream) -> c_int;

pub struct Library {
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    pub all_reduce: WithOpOrRoot,
    pub broadcast: WithOpOrRoot,
    pub reduce: WithOpAndRoot,
    pub all_gather: Collective,
    pub reduce_scatter: WithOpOrRoot,
    pub all_to_all: Collective,
    pub gather: WithOpOrRoot,
    pub scatter: WithOpOrRoot,
    pub send: PointToPoint,
    pub recv: PointToPoint,
    pub group_start: unsafe extern "C" fn() -> c_int,
    pub group_end: unsafe extern "C" fn() -> c_int,
    pub destroy: unsafe extern "C" fn(Handle) -> c_int,
    pub last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    windows: Option<WindowFunctions>,
}

/// A library without these can still be measured on plain buffers.
pub struct WindowFunctions {
    pub mem_alloc: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    pub mem_free: unsafe extern "C" fn(u64) -> c_int,
    pub register: unsafe extern "C" fn(Handle, u64, usize, *mut Handle, c_int) -> c_int,
    pub deregister: unsafe extern "C" fn(Handle, Handle) -> c_int,
}

impl Library {
    /// The library stays loaded, since its threads may outlive its communicators.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: the user names a library that implements nccl.h, and the types are nccl.h's.
        let load = || unsafe {
            let file = Box::leak(Box::new(libloading::Library::new(path.canonicalize()?)?));
            let windows = || {
                Some(WindowFunctions {
                    mem_alloc: *file.get("ncclMemAlloc").ok()?,
                    mem_free: *file.get("ncclMemFree").ok()?,
                    register: *file.get("ncclCommWindowRegister").ok()?,
                    deregister: *file.get("ncclCommWindowDeregister").ok()?,
                })
            };
            anyhow::Ok(Self {
                get_unique_id: *file.get("ncclGetUniqueId")?,
                init_rank: *file.get("ncclCommInitRank")?,
                all_reduce: *file.get("ncclAllReduce")?,
                broadcast: *file.get("ncclBroadcast")?,
                reduce: *file.get("ncclReduce")?,
                all_gather: *file.get("ncclAllGather")?,
                reduce_scatter: *file.get("ncclReduceScatter")?,
                all_to_all: *file.get("ncclAlltoAll")?,
                gather: *file.get("ncclGather")?,
                scatter: *file.get("ncclScatter")?,
                send: *file.get("ncclSend")?,
                recv: *file.get("ncclRecv")?,
                group_start: *file.get("ncclGroupStart")?,
                group_end: *file.get("ncclGroupEnd")?,
                destroy: *file.get("ncclCommDestroy")?,
                last_error: *file.get("ncclGetLastError")?,
                windows: windows(),
            })
        };
        load().with_context(|| format!("loading {}", path.display()))
    }

    pub fn checked(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: `ncclGetLastError` accepts a null communicator, and returns a C string.
        let cause = unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) };
        bail!("{function} returned {status}: {}", cause.to_string_lossy())
    }

    pub fn windows(&self) -> Result<&WindowFunctions> {
        self.windows.as_ref().context(
            "windows need ncclMemAlloc, ncclMemFree, ncclCommWindowRegister and \
             ncclCommWindowDeregister, and the library lacks one of them",
        )
    }

    pub fn mem_alloc(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is writable, and has the size of a pointer.
        self.checked("ncclMemAlloc", unsafe { (self.windows()?.mem_alloc)(&mut address, bytes) })?;
        Ok(address)
    }

    /// # Safety
    /// `address` came from `mem_alloc`, and nothing uses it any more.
    pub unsafe fn mem_free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.checked("ncclMemFree", unsafe { (self.windows()?.mem_free)(address) })
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: `id` is writable, and has the 128 bytes of an `ncclUniqueId`.
        self.checked("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }
}
