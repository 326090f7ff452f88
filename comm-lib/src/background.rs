//! Threads that live as long as their owners.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::Result;
use crate::error::Doing;

/// Dropping it ends the thread, and waits for that.
pub(crate) struct Background {
    thread: Option<JoinHandle<()>>,
    ending: Arc<AtomicBool>,
    owner: u32,
}

impl Background {
    /// Repeats `step`, which returns how long to pause before the next.
    pub fn start(name: &str, mut step: impl FnMut() -> Duration + Send + 'static) -> Result<Self> {
        let ending = Arc::new(AtomicBool::new(false));
        let told_to_end = ending.clone();
        let thread = spawn(name, move || {
            while !told_to_end.load(Ordering::Acquire) {
                std::thread::park_timeout(step());
            }
        })?;
        Ok(Self { thread: Some(thread), ending, owner: std::process::id() })
    }

    /// Cuts the pause short.
    pub fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// For an owner that must also interrupt the step.
    pub fn tell_to_end(&self) {
        self.ending.store(true, Ordering::Release);
        self.wake();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.tell_to_end();
        match self.thread.take() {
            Some(thread) if self.owner == std::process::id() => drop(thread.join()),
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}

pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(body).doing("starting a thread")
}
