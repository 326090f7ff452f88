//! `ncclComm_t`, and other arguments that come from C.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use comm_lib::{AbortHandle, Communicator, Error, ErrorKind, Result};

use crate::memory::Registrations;
use crate::reductions::PreMultiplied;
use crate::status::{Progress, invalid};

#[derive(Default)]
pub struct Handle {
    /// Empty until the start has ended: in its group, or without blocking.
    comm: OnceLock<Result<Communicator>>,
    pub is_non_blocking: bool,
    pub jobs: Arc<JobCount>,
    pub is_finalized: AtomicBool,
    pub is_revoked: AtomicBool,
    pub abort_handle: AbortHandle,
    pub reductions: PreMultiplied,
    pub registrations: Registrations,
}

/// The non-blocking calls that are under way.
#[derive(Default)]
pub struct JobCount(AtomicUsize);

impl JobCount {
    pub fn begin(&self) {
        self.0.fetch_add(1, Ordering::AcqRel);
    }

    pub fn end(&self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }

    #[inline]
    pub fn is_zero(&self) -> bool {
        self.0.load(Ordering::Acquire) == 0
    }
}

/// `ncclComm_t`: one count of an `Arc<Handle>`.
pub type Comm = *const Handle;

impl Handle {
    pub fn new(is_non_blocking: bool) -> Arc<Self> {
        Arc::new(Self { is_non_blocking, ..Self::default() })
    }

    pub fn export(comm: Communicator) -> Comm {
        Arc::into_raw(Arc::new(Self { comm: Ok(comm).into(), ..Self::default() }))
    }

    pub fn fill(&self, comm: Communicator) {
        self.comm.get_or_init(|| Ok(comm));
    }

    /// Has no effect on one that has started.
    pub fn fail_to_start(&self, error: &Error) {
        self.comm.get_or_init(|| Err(error.clone()));
    }

    /// Ends its start, or its calls.
    pub fn abort(&self) {
        self.abort_handle.abort();
        self.get().into_iter().for_each(Communicator::abort);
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
        let why = "the group that starts this communicator has not ended";
        let started = self.comm.get().ok_or_else(|| Error::new(ErrorKind::InvalidUsage, why))?;
        started.as_ref().map_err(Error::clone)
    }

    /// For a call that only asks about the communicator.
    #[inline]
    pub fn idle(&self) -> Result<&Communicator> {
        if !self.jobs.is_zero() {
            return Err(invalid(
                "an earlier call is in progress; wait until ncclCommGetAsyncError gives ncclSuccess",
            ));
        }
        self.get()
    }

    /// For a call that communicates.
    #[inline]
    pub fn open(&self) -> Result<&Communicator> {
        match self.is_revoked.load(Ordering::Relaxed) {
            true => Err(Error::new(ErrorKind::InvalidUsage, "the communicator has been revoked")),
            false => self.as_parent(),
        }
    }

    /// For a call that makes another communicator from it.
    #[inline]
    pub fn as_parent(&self) -> Result<&Communicator> {
        match self.is_finalized.load(Ordering::Relaxed) {
            true => Err(invalid("the communicator has been finalized")),
            false => self.idle(),
        }
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn state(&self) -> Result<Progress> {
        match self.jobs.is_zero() && self.comm.get().is_some() {
            true if self.is_revoked.load(Ordering::Relaxed) => Ok(Progress::Done),
            true => self.get()?.check().map(Into::into),
            false => Ok(Progress::Ongoing),
        }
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

pub fn timeout_of(seconds: f64) -> Result<Duration> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout
        .ok_or_else(|| invalid(format!("a timeout of {seconds} s is not positive and under 1e19")))
}
