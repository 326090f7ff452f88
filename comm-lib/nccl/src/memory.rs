//! Allocation and buffer registration. A window is a registration like any other.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use comm_lib::internal::{PerProcess, switch, variable};
use comm_lib::{Allocation, Backend, Result};

use crate::comm::{CommHandle, lock};
use crate::ffi::{Out, export, write_result};
use crate::result::{ensure, invalid_usage};

/// The live allocations of `ncclMemAlloc`, by address.
static ALLOCATIONS: PerProcess<BTreeMap<usize, Allocation>> = PerProcess::new();
static NEXT_REGISTRATION: AtomicUsize = AtomicUsize::new(1);

/// `setting` is the variable with which NCCL turns this kind of registration off.
fn register(
    comm: CommHandle,
    buffer: *mut c_void,
    bytes: usize,
    setting: &str,
) -> Result<*mut c_void> {
    let comm = comm.get()?;
    ensure(!buffer.is_null() && bytes > 0, "the buffer is null or empty")?;
    let is_on = variable(setting).as_deref().and_then(switch).unwrap_or(true);
    let registration = is_on.then(|| comm.inner()?.register(buffer, bytes)).transpose()?;
    let number = NEXT_REGISTRATION.fetch_add(1, Ordering::Relaxed);
    lock(&comm.registrations).insert(number, registration);
    Ok(without_provenance_mut(number))
}

fn deregister(comm: CommHandle, handle: *mut c_void) -> Result<bool> {
    // Ending a registration can wait for the peers, so it is dropped after the lock is released.
    let registration = lock(&comm.get()?.registrations).remove(&handle.addr());
    Ok(registration.is_some() || handle.is_null())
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
        write_result(registration, || register(comm, buffer, bytes, "NCCL_LOCAL_REGISTER"))
    }

    fn ncclCommDeregister(comm: CommHandle, registration: *mut c_void) -> Result<()> {
        match deregister(comm, registration)? {
            true => Ok(()),
            false => Err(invalid_usage("this communicator has no such registration")),
        }
    }

    fn ncclCommWindowRegister(
        comm: CommHandle,
        buffer: *mut c_void,
        bytes: usize,
        window: Option<&Out<*mut c_void>>,
        _flags: c_int,
    ) -> Result<()> {
        write_result(window, || register(comm, buffer, bytes, "NCCL_WIN_ENABLE"))
    }

    fn ncclCommWindowDeregister(comm: CommHandle, window: *mut c_void) -> Result<()> {
        ensure(deregister(comm, window)?, "this communicator has no such window")
    }
);
