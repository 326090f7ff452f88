//! The part of NCCL's C interface that the benchmark calls, from a file chosen at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;

use crate::operation::{Operation, ROOT};

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

type Handle = *mut c_void;
type Stream = *mut c_void;

// After the buffers, the count and the data type come a reduction, a root, both or neither.
type Plain = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, Stream) -> c_int;
type WithOne = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Stream) -> c_int;
type WithBoth = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
type Message = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, Stream) -> c_int;

pub struct Library {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: WithOne,
    broadcast: WithOne,
    reduce: WithBoth,
    all_gather: Plain,
    reduce_scatter: WithOne,
    all_to_all: Plain,
    gather: WithOne,
    scatter: WithOne,
    send: Message,
    recv: Message,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
}

pub struct Comm<'a> {
    library: &'a Library,
    handle: Handle,
    next: c_int,
    previous: c_int,
}

impl Library {
    /// The library stays loaded, since its threads may outlive its communicators.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: the user vouches for the file, and the types are those of nccl.h.
        let load = || unsafe {
            let file = Box::leak(Box::new(libloading::Library::new(path.canonicalize()?)?));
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
            })
        };
        load().with_context(|| format!("loading {}", path.display()))
    }

    fn checked(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function ignores its argument and returns a C string.
        let cause = unsafe { CStr::from_ptr((self.last_error)(std::ptr::null_mut())) };
        bail!("{function} returned {status}: {}", cause.to_string_lossy())
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the output is valid.
        self.checked("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }

    pub fn join(&self, id: UniqueId, rank: usize, ranks: usize) -> Result<Comm<'_>> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the output is valid.
        let status = unsafe { (self.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        self.checked("ncclCommInitRank", status)?;
        let neighbour = |distance| ((rank + distance) % ranks) as c_int;
        Ok(Comm { library: self, handle, next: neighbour(1), previous: neighbour(ranks - 1) })
    }
}

impl Comm<'_> {
    /// # Safety
    /// Both addresses hold what the operation needs for `count` until the stream has run the call.
    pub unsafe fn call(
        &self,
        operation: Operation,
        send: u64,
        recv: u64,
        count: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let Self { library, handle, next, previous } = *self;
        let (stream, root) = (stream.cu_stream().cast(), ROOT as c_int);
        // SAFETY: the caller's promise.
        let status = unsafe {
            let plain = |call: Plain| call(send, recv, count, FLOAT32, handle, stream);
            let with = |call: WithOne, one| call(send, recv, count, FLOAT32, one, handle, stream);
            match operation {
                Operation::AllReduce => with(library.all_reduce, SUM),
                Operation::Broadcast => with(library.broadcast, root),
                Operation::Reduce => {
                    (library.reduce)(send, recv, count, FLOAT32, SUM, root, handle, stream)
                }
                Operation::AllGather => plain(library.all_gather),
                Operation::ReduceScatter => with(library.reduce_scatter, SUM),
                Operation::AllToAll => plain(library.all_to_all),
                Operation::Gather => with(library.gather, root),
                Operation::Scatter => with(library.scatter, root),
                Operation::SendRecv => {
                    let statuses = [
                        (library.group_start)(),
                        (library.send)(send, count, FLOAT32, next, handle, stream),
                        (library.recv)(recv, count, FLOAT32, previous, handle, stream),
                        (library.group_end)(),
                    ];
                    statuses.into_iter().find(|status| *status != 0).unwrap_or(0)
                }
            }
        };
        library.checked("the call", status)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and this is its last use.
        self.library.checked("ncclCommDestroy", unsafe { (self.library.destroy)(self.handle) })
    }
}
