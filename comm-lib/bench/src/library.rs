//! The part of NCCL's C interface that the benchmark calls, from a file chosen at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

type Handle = *mut c_void;

pub struct Library {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, *mut c_void) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
}

pub struct Comm<'a> {
    library: &'a Library,
    handle: Handle,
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
        self.checked("ncclCommInitRank", status).map(|()| Comm { library: self, handle })
    }
}

impl Comm<'_> {
    /// # Safety
    /// Both addresses hold `count` floats until the stream has run the call.
    pub unsafe fn sum(
        &self,
        send: u64,
        recv: u64,
        count: usize,
        stream: &CudaStream,
    ) -> Result<()> {
        let Self { library, handle } = *self;
        // SAFETY: the caller's promise.
        let status = unsafe {
            (library.all_reduce)(send, recv, count, FLOAT32, SUM, handle, stream.cu_stream().cast())
        };
        library.checked("ncclAllReduce", status)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and this is its last use.
        self.library.checked("ncclCommDestroy", unsafe { (self.library.destroy)(self.handle) })
    }
}
