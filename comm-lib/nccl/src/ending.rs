//! Finalizing, revoking, destroying and aborting communicators.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::Duration;

use comm_lib::Communicator;

use crate::group::{with_job, with_open};
use crate::handle::{Comm, Handle};
use crate::status::{Status, guarded, invalid};

const REVOKE_DEFAULT: c_int = 0;

/// Lets the thread of a non-blocking call let go, so that the caller is the one who frees.
fn wait_for_jobs(handle: &Handle) {
    while !handle.jobs.is_zero() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommFinalize(comm: Comm) -> Status {
    with_job("ncclCommFinalize", |jobs| {
        if !comm.is_null() {
            // SAFETY: the crate's conditions.
            let handle = unsafe { Handle::share(comm) }?;
            if handle.is_revoked.load(Ordering::Relaxed) {
                return Err(invalid(
                    "the communicator has been revoked; destroy it without finalizing",
                ));
            }
            handle.open()?;
            handle.is_finalized.store(true, Ordering::Relaxed);
            jobs.finals.push(handle);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    guarded("ncclCommDestroy", || {
        // SAFETY: the crate's conditions.
        let Some(handle) = (unsafe { Handle::take(comm) }) else { return Ok(()) };
        wait_for_jobs(&handle);
        // Dropping it lets a stream go on that a failed call holds, which the caller must know.
        handle.get().map_or(Ok(()), Communicator::wait_for_queued_work)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Status {
    with_job("ncclCommRevoke", |jobs| {
        if comm.is_null() {
            return Ok(());
        }
        if flags != REVOKE_DEFAULT {
            return Err(invalid(format!("{flags} is not a flag for revoking")));
        }
        // SAFETY: the crate's conditions.
        let handle = unsafe { Handle::share(comm) }?;
        if handle.is_finalized.load(Ordering::Relaxed)
            || handle.is_revoked.swap(true, Ordering::Relaxed)
        {
            return Err(invalid("the communicator has been finalized or revoked already"));
        }
        // At once, since in a group its kernels may be queued behind those of the next.
        handle.abort();
        jobs.revoked.push(handle);
        Ok(())
    })
}

/// It does not wait for jobs, whose group may hold other communicators.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    with_open("ncclCommAbort", |group| {
        // SAFETY: the crate's conditions.
        let Some(handle) = (unsafe { Handle::take(comm) }) else { return Ok(()) };
        handle.abort();
        // Freeing waits for its kernels, which may be queued behind those of the next to be aborted.
        if let Some(group) = group {
            group.aborted.push(handle);
        }
        Ok(())
    })
}
