//! The state behind an `ncclComm_t`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use comm_lib::{AbortHandle, Communicator, Error, Registration, Result};

use crate::ffi::{Handle, OwnedHandle, PreMulSum};
use crate::result::{ResultCode, ensure, invalid_usage};

pub type CommHandle = Handle<Comm>;
pub type OwnedCommHandle = OwnedHandle<Comm>;

#[derive(Default)]
pub struct Comm {
    /// Empty until init has ended. In a group or without blocking, C gets the handle before that.
    inner: OnceLock<Result<Communicator>>,
    pub is_non_blocking: bool,
    /// The number of non-blocking calls in progress. See `Jobs::finish` for why it is an `Arc`.
    pub running_jobs: Arc<AtomicUsize>,
    pub is_finalized: AtomicBool,
    pub is_revoked: AtomicBool,
    /// Aborts the init.
    pub abort_handle: AbortHandle,
    /// `None` marks a destroyed reduction, whose code can be used again.
    pub pre_mul_sums: Mutex<Vec<Option<PreMulSum>>>,
    /// Registered buffers and windows, by handle. `None` if a setting has turned their kind off.
    pub registrations: Mutex<BTreeMap<usize, Option<Registration>>>,
}

impl Comm {
    pub fn uninitialized(is_non_blocking: bool) -> Arc<Self> {
        Arc::new(Self { is_non_blocking, ..Self::default() })
    }

    pub fn new_handle(inner: Communicator) -> OwnedCommHandle {
        OwnedHandle::new(Arc::new(Self { inner: Ok(inner).into(), ..Self::default() }))
    }

    /// Stores the result of init. Only the first result counts.
    pub fn finish_init(&self, result: Result<Communicator>) {
        self.inner.get_or_init(|| result);
    }

    /// Aborts the init if it is still running, and otherwise the communicator's operations.
    pub fn abort(&self) {
        self.abort_handle.abort();
        self.inner().into_iter().for_each(Communicator::abort);
    }

    #[inline]
    pub fn has_running_jobs(&self) -> bool {
        self.running_jobs.load(Ordering::Acquire) > 0
    }

    /// The communicator, if init has succeeded.
    #[inline]
    pub fn inner(&self) -> Result<&Communicator> {
        let message = "the group that initialises this communicator has not ended";
        self.inner.get().ok_or_else(|| invalid_usage(message))?.as_ref().map_err(Error::clone)
    }

    /// Like `inner`, but also fails while a non-blocking call is in progress.
    #[inline]
    pub fn for_query(&self) -> Result<&Communicator> {
        ensure(
            !self.has_running_jobs(),
            "an earlier call is in progress; wait until ncclCommGetAsyncError gives ncclSuccess",
        )?;
        self.inner()
    }

    /// Like `for_query`, but also fails after a finalize. For split, shrink and grow.
    #[inline]
    pub fn for_split(&self) -> Result<&Communicator> {
        ensure(!self.is_finalized.load(Ordering::Relaxed), "the communicator has been finalized")?;
        self.for_query()
    }

    /// Like `for_split`, but also fails after a revoke.
    #[inline]
    pub fn for_operation(&self) -> Result<&Communicator> {
        match self.is_revoked.load(Ordering::Relaxed) {
            true => Err(invalid_usage("the communicator has been revoked")),
            false => self.for_split(),
        }
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn async_result(&self) -> Result<ResultCode> {
        match self.has_running_jobs() || self.inner.get().is_none() {
            true => Ok(ResultCode::IN_PROGRESS),
            false if self.is_revoked.load(Ordering::Relaxed) => Ok(ResultCode::SUCCESS),
            false => self.inner()?.check().map(Into::into),
        }
    }
}

/// Ignores poisoning: the panic was returned as an error, and must not fail every later call.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
