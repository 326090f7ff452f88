//! Safe wrappers for what the standard library lacks: fork safety, threads, raw memory, and a few
//! functions of the C library.

pub(crate) mod fork;
pub(crate) mod helpers;
pub(crate) mod memory;
pub(crate) mod monitor;
pub(crate) mod thread;

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, also after a panic: that has been reported, and must not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the C library runs the handler before it unloads the code that holds it.
    unsafe { libc::atexit(handler) };
}

/// The number at the start of `text`, as NCCL reads its variables: `0x10` is 16, and `4k` is 4.
pub(crate) fn leading_integer(text: &str) -> Option<i64> {
    let (text, mut end) = (CString::new(text).ok()?, std::ptr::null_mut());
    // SAFETY: the text ends with a NUL, and `end` is only compared.
    let number = unsafe { libc::strtoll(text.as_ptr(), &mut end, 0) };
    (end.cast_const() != text.as_ptr()).then_some(number)
}

/// The file that this code was loaded from.
pub(crate) fn library_path() -> Option<&'static Path> {
    // SAFETY: a zeroed `Dl_info` is valid, and on success it names a file that stays loaded.
    let file = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(library_path as *const _, &mut found) != 0)
            .then(|| CStr::from_ptr(found.dli_fname))
    }?;
    Some(OsStr::from_bytes(file.to_bytes()).as_ref())
}

/// Ignores errors, and discards the signal that a closed pipe or a limit on file size would raise.
pub(crate) fn write_without_signals(file: BorrowedFd<'_>, bytes: &[u8]) {
    // SAFETY: zeroed signal sets and times are valid, and the thread's mask is restored.
    unsafe {
        let (mut fatal, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigaddset(&mut fatal, libc::SIGPIPE);
        libc::sigaddset(&mut fatal, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &fatal, &mut before);
        if rustix::io::retry_on_intr(|| rustix::io::write(file, bytes)).is_err() {
            libc::sigtimedwait(&fatal, std::ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}
