//! Finalizing, destroying and aborting communicators.

use std::sync::atomic::Ordering;
use std::time::Duration;

use comm_lib::Communicator;

use crate::group::{with_job, with_open};
use crate::handle::{Comm, Handle};
use crate::status::{Status, guarded};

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
        unsafe { Handle::take(comm) }.inspect(|handle| wait_for_jobs(handle));
        Ok(())
    })
}

/// It does not wait for jobs, whose group may hold other communicators.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    with_open("ncclCommAbort", |group| {
        // SAFETY: the crate's conditions.
        let Some(handle) = (unsafe { Handle::take(comm) }) else { return Ok(()) };
        handle.interrupt.raise();
        handle.get().into_iter().for_each(Communicator::abort);
        // Freeing waits for its kernels, which may be queued behind those of the next to be aborted.
        if let Some(group) = group {
            group.aborted.push(handle);
        }
        Ok(())
    })
}
