//! Allocation and registration. comm-lib reaches any buffer equally fast, so a
//! registration is only checked and remembered.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use comm_lib::internal::PerProcess;
use comm_lib::{Allocation, Backend, Error, ErrorKind};

use crate::handle::{Comm, Handle};
use crate::locked;
use crate::status::{Status, answer, guarded, invalid};

/// By address.
static ALLOCATIONS: PerProcess<BTreeMap<usize, Allocation>> = PerProcess::new();

/// The numbers that stand for them.
#[derive(Default)]
pub struct Registrations(Mutex<BTreeSet<usize>>);

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemAlloc(result: *mut *mut c_void, bytes: usize) -> Status {
    let allocate = || {
        if bytes == 0 {
            return Ok(null_mut());
        }
        let allocation = Allocation::new(Backend::from_env()?, bytes)?;
        let address = allocation.address();
        ALLOCATIONS.lock().insert(address.addr(), allocation);
        Ok(address)
    };
    // SAFETY: the crate's conditions.
    unsafe { answer("ncclMemAlloc", result, allocate) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(address: *mut c_void) -> Status {
    guarded("ncclMemFree", || {
        // Freeing can wait for kernels, so the lock is released first.
        let allocation = ALLOCATIONS.lock().remove(&address.addr());
        match allocation {
            None if !address.is_null() => {
                Err(invalid(format!("{address:p} is not a live allocation of ncclMemAlloc")))
            }
            _ => Ok(()),
        }
    })
}

fn check_buffer(buffer: *mut c_void, bytes: usize) -> comm_lib::Result<()> {
    match buffer.is_null() || bytes == 0 {
        true => Err(invalid("the buffer is null or empty")),
        false => Ok(()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRegister(
    comm: Comm,
    buffer: *mut c_void,
    bytes: usize,
    result: *mut *mut c_void,
) -> Status {
    static NUMBERS: AtomicUsize = AtomicUsize::new(1);
    // SAFETY: the crate's conditions.
    unsafe {
        answer("ncclCommRegister", result, || {
            let handle = Handle::share(comm)?;
            check_buffer(buffer, bytes)?;
            let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
            locked(&handle.registrations.0).insert(number);
            Ok(without_provenance_mut(number))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDeregister(comm: Comm, registration: *mut c_void) -> Status {
    guarded("ncclCommDeregister", || {
        // SAFETY: the crate's conditions.
        let handle = unsafe { Handle::share(comm) }?;
        match registration.is_null() || locked(&handle.registrations.0).remove(&registration.addr())
        {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::InvalidUsage,
                "this communicator has no such registration",
            )),
        }
    })
}

/// A null window is how NCCL says that it has no symmetric memory.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut *mut c_void,
    _flags: c_int,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        answer("ncclCommWindowRegister", window, || {
            Handle::share(comm)?;
            check_buffer(buffer, bytes).map(|()| null_mut())
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowDeregister(comm: Comm, window: *mut c_void) -> Status {
    guarded("ncclCommWindowDeregister", || {
        // SAFETY: the crate's conditions.
        unsafe { Handle::share(comm) }?;
        if window.is_null() { Ok(()) } else { Err(invalid("this communicator has no such window")) }
    })
}
