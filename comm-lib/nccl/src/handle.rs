//! `ncclComm_t`, and other arguments that come from C.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use comm_lib::{Communicator, Error, ErrorKind, Result};

use crate::reductions::PreMultiplied;
use crate::status::invalid;

#[derive(Default)]
pub struct Handle {
    /// Empty from an init inside a group until that group ends.
    pub comm: OnceLock<Communicator>,
    pub reductions: PreMultiplied,
}

/// `ncclComm_t`: one count of an `Arc<Handle>`.
pub type Comm = *const Handle;

impl Handle {
    pub fn export(comm: Communicator) -> Comm {
        Arc::into_raw(Arc::new(Self { comm: comm.into(), ..Self::default() }))
    }

    /// Takes over the caller's count.
    pub unsafe fn take(comm: Comm) -> Option<Arc<Self>> {
        // SAFETY: a handle that is not null came from `Arc::into_raw`.
        (!comm.is_null()).then(|| unsafe { Arc::from_raw(comm) })
    }

    /// A count of its own keeps the communicator alive while another thread aborts it.
    #[inline]
    pub unsafe fn share(comm: Comm) -> Result<Arc<Self>> {
        if comm.is_null() {
            return Err(invalid("the communicator is null"));
        }
        // SAFETY: a handle that is not null came from `Arc::into_raw`, and is live.
        unsafe {
            Arc::increment_strong_count(comm);
            Ok(Arc::from_raw(comm))
        }
    }

    #[inline]
    pub fn get(&self) -> Result<&Communicator> {
        let why = "the group that starts this communicator has not ended, or has failed";
        self.comm.get().ok_or_else(|| Error::new(ErrorKind::InvalidUsage, why))
    }
}

/// Fails early, before the work whose result would have nowhere to go.
pub fn output<T>(pointer: *mut T) -> Result<std::ptr::NonNull<T>> {
    std::ptr::NonNull::new(pointer).ok_or_else(|| invalid("the pointer for the result is null"))
}

#[inline]
pub fn natural(value: c_int, what: &str) -> Result<usize> {
    value.try_into().map_err(|_| invalid(format!("the {what} is {value}, which is negative")))
}
