//! Reads the process's real environment, without `getenv` and without allocating.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub const VISIBLE: &CStr = c"CUDA_VISIBLE_DEVICES";

unsafe extern "C" {
    static environ: *const *const c_char;
}

/// The value lasts until the variable is next set, as `getenv`'s does.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: `environ` is null, or a null-terminated array of NUL-terminated strings. `value` is
    // the end of such a string, so it has exactly one NUL, as its last byte.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !entry.read().is_null() && !name.is_empty() {
            let text = CStr::from_ptr(entry.read()).to_bytes_with_nul();
            if let Some([b'=', value @ ..]) = text.strip_prefix(name.to_bytes()) {
                return Some(CStr::from_bytes_with_nul_unchecked(value));
            }
            entry = entry.add(1);
        }
    }
    None
}

pub fn path(name: &CStr) -> Option<&'static Path> {
    variable(name).map(|value| Path::new(OsStr::from_bytes(value.to_bytes())))
}
