//! The library's threads. They come from `pthread_create`, because in a Rust program a thread of
//! the standard library takes a process-wide lock as it starts and ends, which a fork could inherit.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::os::fork::ForkGeneration;
use crate::types::Context;
use crate::{Error, ErrorKind, Result, os};

type Body<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Dropping it waits for the thread to end.
struct Thread {
    id: libc::pthread_t,
    generation: ForkGeneration,
}

impl Thread {
    /// # Safety
    /// The result is dropped before anything that `body` borrows.
    unsafe fn start(name: &'static CStr, body: impl FnOnce() + Send) -> Result<Self> {
        extern "C" fn run(body: *mut c_void) -> *mut c_void {
            // SAFETY: `start` passes this thread a box of this type.
            let body = unsafe { Box::from_raw(body.cast::<Body>()) };
            // The panic's message has been printed.
            let _ = catch_unwind(AssertUnwindSafe(body));
            null_mut()
        }
        let named: Body = Box::new(move || {
            let _ = rustix::thread::set_name(name);
            body();
        });
        let (argument, mut id) = (Box::into_raw(Box::new(named)), 0);
        // SAFETY: the new thread takes ownership of the box. If none starts, the box is freed here.
        unsafe {
            match libc::pthread_create(&mut id, null(), run, argument.cast()) {
                0 => Ok(Self { id, generation: ForkGeneration::current() }),
                code => {
                    drop(Box::from_raw(argument));
                    Err(std::io::Error::from_raw_os_error(code)).context("starting a thread")
                }
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // A forked child has no such thread.
        if !self.generation.is_stale() {
            // SAFETY: the thread has been neither joined nor detached.
            unsafe { libc::pthread_join(self.id, null_mut()) };
        }
    }
}

/// Starts a detached thread.
pub fn spawn(name: &'static CStr, body: impl FnOnce() + Send + 'static) -> Result<()> {
    // SAFETY: `body` borrows nothing, and a thread that is not dropped is not joined.
    unsafe { libc::pthread_detach(std::mem::ManuallyDrop::new(Thread::start(name, body)?).id) };
    Ok(())
}

/// Runs calls that wait for each other, each on its own thread.
pub(crate) fn run_parallel<In: Sync, Out: Send>(
    inputs: &[In],
    call: impl Fn(&In) -> Result<Out> + Sync,
) -> Result<Vec<Out>> {
    if let [only] = inputs {
        return call(only).map(|result| vec![result]);
    }
    let (mut outcomes, call) = (Vec::from_iter(inputs.iter().map(|_| None)), &call);
    // No call begins until every thread exists, or it could wait for ever for one that does not.
    let all_started = &OnceLock::new();
    let threads = Vec::from_iter(inputs.iter().zip(&mut outcomes).map(|(input, outcome)| {
        let body = move || {
            if *all_started.wait() {
                *outcome = Some(catch_unwind(AssertUnwindSafe(|| call(input))));
            }
        };
        // SAFETY: the threads are dropped below, before `outcomes` is used again.
        unsafe { Thread::start(c"comm-worker", body) }
    }));
    all_started.get_or_init(|| threads.iter().all(Result::is_ok));
    threads.into_iter().try_for_each(|thread| thread.map(drop))?;
    let results = outcomes.into_iter().flatten();
    let results = Vec::from_iter(results.map(|it| it.unwrap_or_else(|panic| resume_unwind(panic))));
    // The rank that found the cause has the most useful error.
    let errors = results.iter().filter_map(|result| result.as_ref().err());
    match errors.min_by_key(|error| (error.kind() == ErrorKind::Aborted, error.is_from_peer())) {
        Some(error) => Err(Error::clone(error)),
        None => results.into_iter().collect(),
    }
}

/// A thread that lives as long as its owner. Dropping it ends the thread, and waits for that.
pub(crate) struct BackgroundThread {
    requests: Arc<(Mutex<Requests>, Condvar)>,
    thread: Thread,
}

#[derive(Default)]
struct Requests {
    wake: bool,
    end: bool,
}

impl BackgroundThread {
    /// Repeats `step`, which returns how long to pause before the next.
    pub fn start(
        name: &'static CStr,
        mut step: impl FnMut() -> Duration + Send + 'static,
    ) -> Result<Self> {
        let requests = Arc::<(Mutex<Requests>, Condvar)>::default();
        let shared = requests.clone();
        let body = move || {
            loop {
                let pause = step();
                let asked = os::lock(&shared.0);
                let waited = shared.1.wait_timeout_while(asked, pause, |asked| {
                    !pause.is_zero() && !asked.wake && !asked.end
                });
                if std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0).end {
                    return;
                }
            }
        };
        // SAFETY: `body` borrows nothing.
        Ok(Self { requests, thread: unsafe { Thread::start(name, body) }? })
    }

    fn request(&self, change: impl FnOnce(&mut Requests)) {
        if !self.thread.generation.is_stale() {
            change(&mut os::lock(&self.requests.0));
            self.requests.1.notify_one();
        }
    }

    /// Cuts the pause short.
    pub fn wake(&self) {
        self.request(|requests| requests.wake = true);
    }

    /// Asks the thread to end without waiting, for an owner that must also interrupt the step.
    pub fn request_stop(&self) {
        self.request(|requests| requests.end = true);
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        self.request_stop();
    }
}
