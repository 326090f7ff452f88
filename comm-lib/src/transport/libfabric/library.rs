//! Loads libfabric, and turns its return codes into errors.

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ptr::{null, null_mut};

use super::abi::{FI_ERRNO_OFFSET, FabricAttr, Fid, Info, Pointer};
use crate::os::fork::PerProcess;

const FILE: &str = "libfabric.so.1";
const OLDEST_API: u32 = 1 << 16 | 9;
/// From this version on, the efa provider uses the device's RDMA by default.
const NEWEST_API: u32 = 1 << 16 | 18;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const Info,
    *mut *mut Info,
) -> c_int;

/// The exported functions, each in its default symbol version. Any version will do, because only
/// the library allocates an [`Info`].
pub struct Library {
    /// The version of the interface to ask for.
    pub api: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fid, Pointer) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// The library is never unloaded.
    pub fn get() -> io::Result<&'static Self> {
        static LOADED: PerProcess<Option<&'static Library>> = PerProcess::new();
        let mut loaded = LOADED.lock();
        if let Some(library) = *loaded {
            return Ok(library);
        }
        let library = keeping_signal_handlers(Self::load).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            io::Error::other(format!("loading {FILE}: {cause}"))
        })?;
        if library.api < OLDEST_API {
            return Err(io::Error::other(format!("{FILE} is older than version 1.9")));
        }
        Ok(loaded.insert(Box::leak(Box::new(library))))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: these are the functions' types in rdma/fabric.h, and the library stays loaded.
        unsafe {
            let file = std::mem::ManuallyDrop::new(libloading::Library::new(FILE)?);
            Ok(Self {
                api: file.get::<unsafe extern "C" fn() -> u32>("fi_version")?().min(NEWEST_API),
                getinfo: *file.get("fi_getinfo")?,
                dupinfo: *file.get("fi_dupinfo")?,
                freeinfo: *file.get("fi_freeinfo")?,
                fabric: *file.get("fi_fabric")?,
                strerror: *file.get("fi_strerror")?,
            })
        }
    }

    /// `code` is positive. Small codes are the system's.
    pub fn error(&self, code: c_int) -> io::Error {
        if code < FI_ERRNO_OFFSET {
            return io::Error::from_raw_os_error(code);
        }
        // SAFETY: fi_strerror returns a static string for any code.
        io::Error::other(unsafe { text((self.strerror)(code)) })
    }

    /// Checks what the function `call` has returned.
    pub fn check(&self, call: &str, returned: c_int) -> io::Result<()> {
        if returned >= 0 {
            return Ok(());
        }
        let error = self.error(-returned);
        Err(io::Error::new(error.kind(), format!("{call}: {error}")))
    }
}

/// # Safety
/// `start` is null, or points to a string that ends with a NUL.
pub unsafe fn text(start: *const c_char) -> String {
    if start.is_null() {
        return String::new();
    }
    // SAFETY: the pointer is not null, so it points to such a string.
    unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned()
}

/// Distributions link libfabric with the PSM libraries, which take over these signals as they load.
fn keeping_signal_handlers<T>(body: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let before = [SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM].map(|signal| {
        // SAFETY: a zeroed action is valid, and the call only writes to it.
        unsafe {
            let mut action = std::mem::zeroed();
            (libc::sigaction(signal, null(), &mut action) == 0).then_some((signal, action))
        }
    });
    let result = body();
    for (signal, action) in before.into_iter().flatten() {
        // SAFETY: the process had this action a moment ago, so setting it cannot fail either.
        unsafe { libc::sigaction(signal, &action, null_mut()) };
    }
    result
}
