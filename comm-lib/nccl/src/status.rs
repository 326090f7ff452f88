//! Turns errors and panics into NCCL's result codes, and keeps the last message.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use comm_lib::internal::{PerProcess, reload_log};
use comm_lib::{Error, ErrorKind, Result};

/// `ncclResult_t`.
pub type Status = c_int;

const SUCCESS: Status = 0;
const INTERNAL_ERROR: Status = 3;
const IN_PROGRESS: Status = 7;
const BUG: &str = "a bug in comm-lib; standard error has its place";

pub enum Progress {
    Done,
    /// For a non-blocking communicator.
    Ongoing,
}

impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::Done
    }
}

static LAST_IN_PROCESS: PerProcess<Option<CString>> = PerProcess::new();

thread_local! {
    static LAST_IN_THREAD: RefCell<Option<CString>> = const { RefCell::new(None) };
    static BORROWED_FROM_PROCESS: RefCell<CString> = RefCell::default();
}

/// Runs the body of the C function `name`.
#[inline]
pub fn guarded<T: Into<Progress>>(name: &str, body: impl FnOnce() -> Result<T>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => status_of(
            name,
            result.inspect_err(|error| comm_lib::warn(format_args!("{name}: {error}"))),
        ),
        Err(_) => {
            remember(format!("{name}: {BUG}"));
            INTERNAL_ERROR
        }
    }
}

/// For work whose result is kept for later.
pub fn without_panics(body: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::new(ErrorKind::System, BUG)))
}

/// Runs a C function whose only work is to write `value` to `pointer`.
pub unsafe fn answer<T>(name: &str, pointer: *mut T, value: impl FnOnce() -> Result<T>) -> Status {
    guarded(name, || {
        // SAFETY: the crate's conditions.
        unsafe { crate::handle::output(pointer)?.write(value()?) };
        Ok(())
    })
}

#[inline]
pub fn status_of(name: &str, result: Result<impl Into<Progress>>) -> Status {
    let error = match result.map(Into::into) {
        Ok(Progress::Done) => return SUCCESS,
        Ok(Progress::Ongoing) => return IN_PROGRESS,
        Err(error) => error,
    };
    remember(format!("{name}: {error}"));
    match error.kind() {
        ErrorKind::Gpu => 1,
        ErrorKind::System => 2,
        ErrorKind::InvalidArgument => 4,
        ErrorKind::InvalidUsage | ErrorKind::Unsupported | ErrorKind::Aborted => 5,
        ErrorKind::Remote => 6,
        ErrorKind::Timeout => 8,
        _ => INTERNAL_ERROR,
    }
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
fn remember(message: String) {
    let message = CString::new(message.replace('\0', " ")).ok();
    LAST_IN_PROCESS.lock().clone_from(&message);
    // This fails only in a thread that is ending.
    let _ = LAST_IN_THREAD.try_with(|last| last.replace(message));
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: *const c_void) -> *const c_char {
    let own = LAST_IN_THREAD.try_with(|last| last.borrow().as_ref().map(|text| text.as_ptr()));
    own.ok().flatten().unwrap_or_else(|| {
        let any = LAST_IN_PROCESS.lock().clone();
        let lent = BORROWED_FROM_PROCESS.try_with(|copy| {
            copy.replace(any.unwrap_or_default());
            copy.borrow().as_ptr()
        });
        lent.unwrap_or(c"".as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    let text = match status {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"another rank failed or exited",
        7 => c"operation in progress",
        8 => c"timeout",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {
    guarded("ncclResetDebugInit", || {
        reload_log();
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    ncclResetDebugInit();
}
