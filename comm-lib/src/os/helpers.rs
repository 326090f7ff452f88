//! Threads that take a share of another thread's work. They stay between jobs, since starting a
//! thread, or waking an idle core, takes as long as a short job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::lock;
use super::thread::BackgroundThread;
use crate::Result;

/// For how long a thread polls before it sleeps.
const BUSY_TIME: Duration = Duration::from_millis(2);
/// The next job ends it.
const SLEEP: Duration = Duration::from_secs(3600);

type Job<'a> = &'a (dyn Fn(usize) + Sync);
/// Holds a job from when it is given until it has ended.
type Slot = Arc<Mutex<Option<Job<'static>>>>;

#[derive(Default)]
pub(crate) struct Helpers(Mutex<Vec<(BackgroundThread, Slot)>>);

/// Dropping it waits until the helpers have ended their jobs.
struct Running<'a>(&'a [(BackgroundThread, Slot)]);

impl Helpers {
    /// Calls `job` with each index below `count` at the same time, and with 0 on this thread.
    pub fn run(&self, count: usize, job: Job) -> Result<()> {
        let mut helpers = lock(&self.0);
        for index in helpers.len() + 1..count {
            helpers.push(start(index)?);
        }
        let running = Running(&helpers[..count - 1]);
        for (thread, slot) in running.0 {
            // SAFETY: `running` keeps this function from ending while a helper has the reference.
            *lock(slot) = Some(unsafe { std::mem::transmute::<Job, Job<'static>>(job) });
            thread.wake();
        }
        job(0);
        Ok(())
    }
}

fn start(index: usize) -> Result<(BackgroundThread, Slot)> {
    let (slot, mut last_job) = (Slot::default(), Instant::now());
    let shared = slot.clone();
    let thread = BackgroundThread::start(c"comm-helper", move || {
        let job = *lock(&shared);
        if let Some(job) = job {
            // The panic's message has been printed, and the caller sees that the job has no result.
            let _ = catch_unwind(AssertUnwindSafe(|| job(index)));
            (*lock(&shared), last_job) = (None, Instant::now());
        }
        std::thread::yield_now();
        if last_job.elapsed() < BUSY_TIME { Duration::ZERO } else { SLEEP }
    })?;
    Ok((thread, slot))
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let started = Instant::now();
        while self.0.iter().any(|(_, slot)| lock(slot).is_some()) {
            match started.elapsed() {
                waited if waited < BUSY_TIME => std::thread::yield_now(),
                waited => std::thread::sleep(BUSY_TIME.min(waited / 32)),
            }
        }
    }
}
