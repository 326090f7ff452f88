//! Allocation and buffer registration. comm-lib is equally fast with any buffer, so a registration
//! is only checked and recorded.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use comm_lib::internal::PerProcess;
use comm_lib::{Allocation, Backend, Result};

use crate::comm::{CommHandle, lock};
use crate::ffi::{Out, export, non_null, write_result};
use crate::result::{ensure, invalid_usage};

/// The live allocations of `ncclMemAlloc`, by address.
static ALLOCATIONS: PerProcess<BTreeMap<usize, Allocation>> = PerProcess::new();
static NEXT_REGISTRATION: AtomicUsize = AtomicUsize::new(1);

fn check_buffer(buffer: *mut c_void, bytes: usize) -> Result<()> {
    ensure(!buffer.is_null() && bytes > 0, "the buffer is null or empty")
}

export!(
    fn ncclMemAlloc(buffer: Option<&Out<*mut c_void>>, bytes: usize) -> Result<()> {
        write_result(buffer, || {
            if bytes == 0 {
                return Ok(null_mut());
            }
            let allocation = Allocation::new(Backend::from_env()?, bytes)?;
            let address = allocation.address();
            ALLOCATIONS.lock().insert(address.addr(), allocation);
            Ok(address)
        })
    }

    fn ncclMemFree(buffer: *mut c_void) -> Result<()> {
        // Freeing can wait for kernels, so the allocation is dropped after the lock is released.
        let allocation = ALLOCATIONS.lock().remove(&buffer.addr());
        let is_valid = allocation.is_some() || buffer.is_null();
        ensure(is_valid, &format!("{buffer:p} is not a live allocation of ncclMemAlloc"))
    }

    fn ncclCommRegister(
        comm: CommHandle,
        buffer: *mut c_void,
        bytes: usize,
        registration: Option<&Out<*mut c_void>>,
    ) -> Result<()> {
        let (registration, comm) = (non_null(registration)?, comm.get()?);
        check_buffer(buffer, bytes)?;
        let number = NEXT_REGISTRATION.fetch_add(1, Ordering::Relaxed);
        lock(&comm.registrations).insert(number);
        registration.write(without_provenance_mut(number));
        Ok(())
    }

    fn ncclCommDeregister(comm: CommHandle, registration: *mut c_void) -> Result<()> {
        let comm = comm.get()?;
        match registration.is_null() || lock(&comm.registrations).remove(&registration.addr()) {
            true => Ok(()),
            false => Err(invalid_usage("this communicator has no such registration")),
        }
    }

    /// Returns a null window, as NCCL does on a node without symmetric memory.
    fn ncclCommWindowRegister(
        comm: CommHandle,
        buffer: *mut c_void,
        bytes: usize,
        window: Option<&Out<*mut c_void>>,
        _flags: c_int,
    ) -> Result<()> {
        write_result(window, || comm.get().and(check_buffer(buffer, bytes)).map(|()| null_mut()))
    }

    fn ncclCommWindowDeregister(comm: CommHandle, window: *mut c_void) -> Result<()> {
        comm.get()?;
        ensure(window.is_null(), "this communicator has no such window")
    }
);
