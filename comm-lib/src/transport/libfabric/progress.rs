//! The lock around an endpoint, and the thread that drives it while no rank does.
//!
//! A send completes only when the peer's provider answers, and many providers work only inside a
//! call. Even the others need their packet receives replaced.

use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::queues::Queues;
use crate::os::fork::{ForkGeneration, PerProcess};
use crate::os::thread::BackgroundThread;
use crate::types::Context;
use crate::{Result, os};

/// While ranks poll, the thread only looks this often whether they still do.
const STANDBY: Duration = Duration::from_millis(1);
/// Without a file to wait on, the pause doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];
/// A provider may have timers that its file does not announce.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// The progress threads of this process, which must be out of libfabric when its destructor runs.
#[derive(Default)]
struct Threads {
    has_exit_handler: bool,
    is_exiting: bool,
    in_library: usize,
}

static THREADS: PerProcess<Threads> = PerProcess::new();

extern "C" fn stop_threads() {
    // A signal handler may call `exit` on a thread that holds a lock, so the wait has a limit.
    let started = Instant::now();
    while started.elapsed() < LONGEST_WAIT {
        if let Ok(mut threads) = THREADS.mutex().try_lock() {
            threads.is_exiting = true;
            if threads.in_library == 0 {
                return;
            }
        }
        std::thread::sleep(PAUSES[0]);
    }
}

/// Runs `body`, unless the process is exiting.
fn unless_exiting<T>(body: impl FnOnce() -> T) -> Option<T> {
    Some(THREADS.lock()).filter(|threads| !threads.is_exiting)?.in_library += 1;
    let result = body();
    THREADS.lock().in_library -= 1;
    Some(result)
}

struct Shared {
    queues: Mutex<Queues>,
    was_used: AtomicBool,
    /// Whether the thread waits on the provider's file. It is set under the lock.
    is_waiting: AtomicBool,
    wake: OwnedFd,
}

impl Shared {
    fn wake(&self) {
        // It fails only if the counter is full, and the thread is then awake.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Returns how long to pause.
    fn step(&self, file: Option<&OwnedFd>, pause: &mut Duration) -> Duration {
        if self.was_used.swap(false, Ordering::Relaxed) {
            *pause = PAUSES[0];
            return STANDBY;
        }
        let polled = unless_exiting(|| {
            let mut queues = os::lock(&self.queues);
            // The next call of a rank reports an error.
            let has_moved = queues.progress().ok()?;
            let may_wait = !has_moved && file.is_some() && queues.endpoint.may_wait();
            self.is_waiting.store(may_wait, Ordering::Relaxed);
            Some((has_moved, may_wait))
        });
        let Some((has_moved, may_wait)) = polled.flatten() else { return LONGEST_WAIT };
        if has_moved {
            *pause = PAUSES[0];
            return Duration::ZERO;
        }
        if let Some(file) = file.filter(|_| may_wait) {
            let started = Instant::now();
            let mut files = [file, &self.wake].map(|file| PollFd::new(file, PollFlags::IN));
            // After an error or a signal, the next step waits again.
            let _ = poll(&mut files, LONGEST_WAIT.try_into().ok().as_ref());
            let _ = rustix::io::read(&self.wake, &mut [0; 8]);
            self.is_waiting.store(false, Ordering::Relaxed);
            // Otherwise the file may be stuck at readable, and the thread must not spin on it.
            if started.elapsed() >= *pause {
                *pause = PAUSES[0];
                return Duration::ZERO;
            }
        }
        std::mem::replace(pause, (*pause * 2).min(PAUSES[1]))
    }
}

pub struct DrivenQueues {
    thread: BackgroundThread,
    shared: Arc<Shared>,
    generation: ForkGeneration,
}

impl DrivenQueues {
    pub fn start(mut queues: Queues) -> Result<Self> {
        // Handlers run in reverse order, so this one must be newer than the library.
        if !std::mem::replace(&mut THREADS.lock().has_exit_handler, true) {
            os::at_exit(stop_threads);
        }
        let (file, mut pause) = (queues.endpoint.wait_fd(), PAUSES[0]);
        let shared = Arc::new(Shared {
            queues: Mutex::new(queues),
            was_used: AtomicBool::new(false),
            is_waiting: AtomicBool::new(false),
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .context("creating an eventfd")?,
        });
        let own = shared.clone();
        let step = move || own.step(file.as_ref(), &mut pause);
        let thread = BackgroundThread::start(c"comm-fabric", step)?;
        Ok(Self { thread, shared, generation: ForkGeneration::current() })
    }

    /// A forked child must leave the endpoint alone, and may have inherited the lock while held.
    pub fn lock_unless_inherited(&self) -> Option<MutexGuard<'_, Queues>> {
        (!self.generation.is_stale()).then(|| self.lock())
    }

    pub fn lock(&self) -> MutexGuard<'_, Queues> {
        let (shared, queues) = (&self.shared, os::lock(&self.shared.queues));
        // The caller may leave work behind that the provider's file does not announce.
        if shared.is_waiting.swap(false, Ordering::Relaxed) {
            shared.wake();
        }
        queues
    }

    /// For a caller that polls, so that the thread need not.
    pub fn progress(&self) -> Result<MutexGuard<'_, Queues>> {
        self.shared.was_used.store(true, Ordering::Relaxed);
        let mut queues = self.lock();
        queues.progress()?;
        Ok(queues)
    }
}

impl Drop for DrivenQueues {
    fn drop(&mut self) {
        if self.generation.is_stale() {
            // With a reference left over, the parent's endpoint is never closed here.
            let _ = ManuallyDrop::new(self.shared.clone());
        } else {
            self.thread.request_stop();
            self.shared.wake();
        }
    }
}
