//! What can be asked of the library and of a communicator, or waited for.

use std::ffi::{c_int, c_void};

use comm_lib::Result;

use crate::handle::{Comm, Handle, output, timeout_of};
use crate::status::{Status, answer, guarded, status_of};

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

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommGetDeadRanks(
    comm: Comm,
    ranks: *mut c_int,
    count: *mut c_int,
) -> Status {
    // SAFETY: the crate's conditions, by which the list has room for every rank.
    unsafe {
        answer("commlibCommGetDeadRanks", count, || {
            let (ranks, dead) = (output(ranks)?, Handle::share(comm)?.idle()?.dead_ranks()?);
            dead.iter()
                .enumerate()
                .for_each(|(index, rank)| ranks.add(index).write(*rank as c_int));
            Ok(dead.len() as c_int)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibCommSetTimeout(comm: Comm, seconds: f64) -> Status {
    guarded("commlibCommSetTimeout", || {
        // SAFETY: the crate's conditions.
        unsafe { Handle::share(comm) }?.idle()?.set_timeout(timeout_of(seconds)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn commlibStreamSynchronize(comm: Comm, stream: *mut c_void) -> Status {
    // SAFETY: the crate's conditions.
    guarded("commlibStreamSynchronize", || unsafe {
        Handle::share(comm)?.idle()?.synchronize(stream)
    })
}
