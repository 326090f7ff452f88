//! What can be asked of the library and of a communicator.

use std::ffi::c_int;

use comm_lib::Result;

use crate::handle::{Comm, Handle};
use crate::status::{Status, answer, status_of};

/// The NCCL release whose interface this is.
const VERSION: c_int = 23203;

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Status {
    // SAFETY: the crate's conditions.
    unsafe { answer("ncclGetVersion", version, || Ok(VERSION)) }
}

macro_rules! queries {
    ($($name:ident: $read:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(comm: Comm, result: *mut c_int) -> Status {
            let read: fn(&Handle) -> Result<c_int> = $read;
            // SAFETY: the crate's conditions.
            unsafe { answer(stringify!($name), result, || read(&*Handle::share(comm)?)) }
        }
    )*};
}

queries! {
    ncclCommCount: |handle| Ok(handle.idle()?.size() as c_int);
    ncclCommUserRank: |handle| Ok(handle.idle()?.rank() as c_int);
    ncclCommCuDevice: |handle| Ok(handle.idle()?.device().map_or(-1, |device| device as c_int));
    ncclCommGetAsyncError: |handle| Ok(status_of("an earlier call", handle.state()));
}
