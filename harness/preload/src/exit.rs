//! Notes the process's exit code. A process that ends without one was killed by a signal.

use std::ffi::{c_int, c_long};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::layout::header;
use crate::loader::{self, Address, RTLD_NEXT};
use crate::recorder::Recorder;

const SYS_EXIT_GROUP: c_long = 231;

/// Looked up in advance, since `_exit` is called from signal handlers.
static NEXT_EXIT: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, usize), argument: usize) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = find_next_exit;

extern "C" fn find_next_exit() {
    // SAFETY: the name is NUL-terminated.
    NEXT_EXIT
        .store(unsafe { loader::real_dlsym()(RTLD_NEXT, c"_exit".as_ptr()) }, Ordering::Relaxed);
}

pub fn watch() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Ordering::Relaxed) {
        // SAFETY: this library is never unloaded.
        unsafe { on_exit(note, 0) };
    }
}

extern "C" fn note(code: c_int, _: usize) {
    // The child of a `vfork` shares its parent's recorder.
    if let Some(recorder) = Recorder::get().filter(|recorder| recorder.pid == std::process::id()) {
        recorder.notes.set(header::EXIT_CODE, u64::from(code as u8) + 1);
    }
}

/// Python's `multiprocessing` ends its forks with this.
#[unsafe(no_mangle)]
extern "C" fn _exit(code: c_int) -> ! {
    note(code, 0);
    // SAFETY: the pointer is null or the next `_exit`. It is null in another library's initialiser.
    unsafe {
        type Exit = extern "C" fn(c_int) -> !;
        if let Some(next) =
            std::mem::transmute::<Address, Option<Exit>>(NEXT_EXIT.load(Ordering::Relaxed))
        {
            next(code);
        }
        loop {
            syscall(SYS_EXIT_GROUP, code);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(code: c_int) -> ! {
    _exit(code)
}
