//! The part of NCCL's C interface that the benchmark calls, from a file chosen at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::buffers::Buffers;
use crate::operation::{Operation, ROOT};
use crate::setup::Datatype;

const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;
const SUM: c_int = 0;
const WIN_COLL_SYMMETRIC: c_int = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

type Handle = *mut c_void;
type Stream = *mut c_void;

// The parameters are: buffers, count, data type, reduction and root (if any), communicator, stream.
type Collective = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Stream) -> c_int;
type WithOpOrRoot = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Stream) -> c_int;
type WithOpAndRoot =
    unsafe extern "C" fn(u64, u64, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
type PointToPoint = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Stream) -> c_int;

pub struct Library {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: WithOpOrRoot,
    broadcast: WithOpOrRoot,
    reduce: WithOpAndRoot,
    all_gather: Collective,
    reduce_scatter: WithOpOrRoot,
    all_to_all: Collective,
    gather: WithOpOrRoot,
    scatter: WithOpOrRoot,
    send: PointToPoint,
    recv: PointToPoint,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    windows: Option<WindowFunctions>,
}

/// A library without these can still be measured on plain buffers.
struct WindowFunctions {
    mem_alloc: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    mem_free: unsafe extern "C" fn(u64) -> c_int,
    register: unsafe extern "C" fn(Handle, u64, usize, *mut Handle, c_int) -> c_int,
    deregister: unsafe extern "C" fn(Handle, Handle) -> c_int,
}

pub struct Comm<'a> {
    library: &'a Library,
    handle: Handle,
    ranks: usize,
    next: c_int,
    previous: c_int,
    windows: Vec<Handle>,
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

    fn checked(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: `ncclGetLastError` accepts a null communicator, and returns a C string.
        let cause = unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) };
        bail!("{function} returned {status}: {}", cause.to_string_lossy())
    }

    fn windows(&self) -> Result<&WindowFunctions> {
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

    pub fn init_rank(&self, id: UniqueId, rank: usize, ranks: usize) -> Result<Comm<'_>> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: `handle` is writable, and the other arguments are passed by value.
        let status = unsafe { (self.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        self.checked("ncclCommInitRank", status)?;
        let [next, previous] = [1, ranks - 1].map(|distance| ((rank + distance) % ranks) as c_int);
        Ok(Comm { library: self, handle, ranks, next, previous, windows: Vec::new() })
    }
}

impl Comm<'_> {
    /// Makes windows of the first `bytes` of both buffers, until `destroy`. All ranks must call it.
    pub fn register(&mut self, buffers: &Buffers, bytes: usize) -> Result<()> {
        let register = self.library.windows()?.register;
        for address in buffers.addresses(bytes) {
            let mut window = std::ptr::null_mut();
            // SAFETY: the handle is live, the buffer holds `bytes`, and `window` is writable.
            let status =
                unsafe { register(self.handle, address, bytes, &mut window, WIN_COLL_SYMMETRIC) };
            self.library.checked("ncclCommWindowRegister", status)?;
            self.windows.push(window);
        }
        Ok(())
    }

    /// Queues one call on the buffers' stream. `bytes` is the size of a rank's larger buffer.
    pub fn call(&self, operation: Operation, bytes: usize, buffers: &Buffers) -> Result<()> {
        let Self { library, handle, ranks, next, previous, .. } = *self;
        let count = operation.count(bytes / buffers.datatype().size(), ranks);
        let [send, recv] = buffers.addresses(bytes);
        let datatype = match buffers.datatype() {
            Datatype::Float32 => FLOAT32,
            Datatype::Bfloat16 => BFLOAT16,
        };
        let (stream, root) = (buffers.stream().cu_stream().cast(), ROOT as c_int);
        // SAFETY: `handle` is live. For this `count`, no operation touches over `bytes` of a
        // buffer, and both hold that many. They are freed only after the work on `stream`.
        let status = unsafe {
            let plain = |call: Collective| call(send, recv, count, datatype, handle, stream);
            let with =
                |call: WithOpOrRoot, one| call(send, recv, count, datatype, one, handle, stream);
            match operation {
                Operation::AllReduce => with(library.all_reduce, SUM),
                Operation::Broadcast => with(library.broadcast, root),
                Operation::Reduce => {
                    (library.reduce)(send, recv, count, datatype, SUM, root, handle, stream)
                }
                Operation::AllGather => plain(library.all_gather),
                Operation::ReduceScatter => with(library.reduce_scatter, SUM),
                Operation::AllToAll => plain(library.all_to_all),
                Operation::Gather => with(library.gather, root),
                Operation::Scatter => with(library.scatter, root),
                Operation::SendRecv => {
                    let statuses = [
                        (library.group_start)(),
                        (library.send)(send, count, datatype, next, handle, stream),
                        (library.recv)(recv, count, datatype, previous, handle, stream),
                        (library.group_end)(),
                    ];
                    statuses.into_iter().find(|status| *status != 0).unwrap_or(0)
                }
            }
        };
        library.checked("the call", status)
    }

    pub fn destroy(self) -> Result<()> {
        for window in self.windows {
            // SAFETY: the window belongs to this live handle, and this is its last use.
            let status = unsafe { (self.library.windows()?.deregister)(self.handle, window) };
            self.library.checked("ncclCommWindowDeregister", status)?;
        }
        // SAFETY: the handle is live, and this is its last use.
        self.library.checked("ncclCommDestroy", unsafe { (self.library.destroy)(self.handle) })
    }
}
