//! Finalizing, revoking, destroying and aborting communicators.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::Duration;

use comm_lib::{Communicator, Result};

use crate::comm::{CommHandle, OwnedCommHandle};
use crate::ffi::export;
use crate::group::{submit_job, with_group};
use crate::result::{ResultCode, ensure};

const REVOKE_DEFAULT: c_int = 0;

export!(
    fn ncclCommFinalize(comm: CommHandle) -> Result<ResultCode> {
        submit_job(|jobs| {
            if comm.is_null() {
                return Ok(());
            }
            let comm = comm.get()?;
            let revoked = comm.is_revoked.load(Ordering::Relaxed);
            ensure(!revoked, "the communicator has been revoked; destroy it without finalizing")?;
            comm.for_operation()?;
            comm.is_finalized.store(true, Ordering::Relaxed);
            jobs.finalizes.push(comm);
            Ok(())
        })
    }

    fn ncclCommDestroy(comm: OwnedCommHandle) -> Result<()> {
        let Some(comm) = comm.take() else { return Ok(()) };
        // Let the job thread drop its reference first, so that this thread frees the communicator.
        while comm.has_running_jobs() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Freeing releases a stream that a failed operation blocks, so the caller needs that error.
        comm.inner().map_or(Ok(()), Communicator::wait_for_queued_work)
    }

    fn ncclCommRevoke(comm: CommHandle, flags: c_int) -> Result<ResultCode> {
        submit_job(|jobs| {
            if comm.is_null() {
                return Ok(());
            }
            ensure(flags == REVOKE_DEFAULT, &format!("{flags} is not a flag for revoking"))?;
            let comm = comm.get()?;
            let has_ended = comm.is_finalized.load(Ordering::Relaxed)
                || comm.is_revoked.swap(true, Ordering::Relaxed);
            ensure(!has_ended, "the communicator has been finalized or revoked already")?;
            // Abort now and wait in the job: this communicator's kernels may be queued behind those
            // of another that the same group revokes.
            comm.abort();
            jobs.revokes.push(comm);
            Ok(())
        })
    }

    /// Does not wait for running jobs, because their group may be waiting on other communicators.
    fn ncclCommAbort(comm: OwnedCommHandle) -> Result<()> {
        with_group(|group| {
            let Some(comm) = comm.take() else { return Ok(()) };
            comm.abort();
            // Free it when the group ends: freeing waits for its kernels, which may be queued
            // behind those of a communicator that the group has yet to abort.
            if let Some(group) = group {
                group.aborted.push(comm);
            }
            Ok(())
        })
    }
);
