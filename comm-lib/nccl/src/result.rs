//! Turns errors and panics into NCCL's result codes, and keeps the last error message.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use comm_lib::internal::PerProcess;
use comm_lib::{Error, ErrorKind, Result, warn};

/// `ncclResult_t`. It is not an enum, because C may pass any number to `ncclGetErrorString`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ResultCode(c_int);

impl ResultCode {
    pub const SUCCESS: Self = Self(0);
    const UNHANDLED_CUDA_ERROR: Self = Self(1);
    const SYSTEM_ERROR: Self = Self(2);
    const INTERNAL_ERROR: Self = Self(3);
    const INVALID_ARGUMENT: Self = Self(4);
    const INVALID_USAGE: Self = Self(5);
    const REMOTE_ERROR: Self = Self(6);
    pub const IN_PROGRESS: Self = Self(7);
    const TIMEOUT: Self = Self(8);

    pub fn description(self) -> &'static CStr {
        match self {
            Self::SUCCESS => c"no error",
            Self::UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
            Self::SYSTEM_ERROR => c"unhandled system error",
            Self::INTERNAL_ERROR => c"internal error",
            Self::INVALID_ARGUMENT => c"invalid argument",
            Self::INVALID_USAGE => c"invalid usage",
            Self::REMOTE_ERROR => c"another rank failed or exited",
            Self::IN_PROGRESS => c"operation in progress",
            Self::TIMEOUT => c"timeout",
            _ => c"unknown result code",
        }
    }
}

impl From<()> for ResultCode {
    fn from((): ()) -> Self {
        Self::SUCCESS
    }
}

pub fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Fails with an invalid argument unless `condition` holds.
#[inline]
pub fn ensure(condition: bool, message: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(invalid_argument(message)) }
}

pub fn invalid_usage(message: &str) -> Error {
    Error::new(ErrorKind::InvalidUsage, message)
}

/// Runs `body`, and turns a panic into an internal error.
#[inline]
pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Result<T> {
    let message = "a bug in comm-lib; the panic message is on standard error";
    catch_unwind(AssertUnwindSafe(body)).map_err(|_| Error::new(ErrorKind::Internal, message))
}

/// Runs the body of the C function `name`. Logs and records its error, and returns its code.
#[inline]
pub fn guard<T: Into<ResultCode>>(name: &str, body: impl FnOnce() -> Result<T>) -> ResultCode {
    catch_panic(|| body().inspect_err(|error| warn(format_args!("{name}: {error}"))))
        .flatten()
        .map_or_else(|error| record_error(name, &error), Into::into)
}

static LAST_IN_PROCESS: PerProcess<Option<CString>> = PerProcess::new();

thread_local! {
    static LAST_IN_THREAD: RefCell<Option<CString>> = const { RefCell::new(None) };
    /// A copy of `LAST_IN_PROCESS`, which another thread may replace while C reads the text.
    static PROCESS_COPY: RefCell<CString> = RefCell::default();
}

/// Keeps the error's message for `ncclGetLastError`, and returns its code.
#[cold]
pub fn record_error(source: &str, error: &Error) -> ResultCode {
    let message = CString::new(format!("{source}: {error}").replace('\0', " ")).ok();
    LAST_IN_PROCESS.lock().clone_from(&message);
    // This fails only in a thread that is exiting.
    let _ = LAST_IN_THREAD.try_with(|last| last.replace(message));
    match error.kind() {
        ErrorKind::Gpu => ResultCode::UNHANDLED_CUDA_ERROR,
        ErrorKind::System => ResultCode::SYSTEM_ERROR,
        ErrorKind::InvalidArgument => ResultCode::INVALID_ARGUMENT,
        ErrorKind::InvalidUsage | ErrorKind::Unsupported | ErrorKind::Aborted => {
            ResultCode::INVALID_USAGE
        }
        ErrorKind::Remote => ResultCode::REMOTE_ERROR,
        ErrorKind::Timeout => ResultCode::TIMEOUT,
        _ => ResultCode::INTERNAL_ERROR,
    }
}

/// This thread's last error message, or else any thread's. Valid until this thread's next call.
pub fn last_error() -> *const c_char {
    let own = LAST_IN_THREAD.try_with(|last| last.borrow().as_ref().map(|text| text.as_ptr()));
    own.ok().flatten().unwrap_or_else(|| {
        let message = LAST_IN_PROCESS.lock().clone().unwrap_or_default();
        let text = PROCESS_COPY.try_with(|copy| {
            copy.replace(message);
            copy.borrow().as_ptr()
        });
        text.unwrap_or(c"".as_ptr())
    })
}
