//! What a forked child must not inherit: locks that other threads hold, and the rank's sockets.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use socket2::Socket;

type OpenFiles = MutexGuard<'static, BTreeSet<RawFd>>;

static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_DURING_FORK: Cell<Option<ManuallyDrop<OpenFiles>>> = const { Cell::new(None) };
}

/// Runs a block when the library is loaded. A `Once` at first use could be inherited while held.
macro_rules! at_load {
    ($body:block) => {
        const _: () = {
            extern "C" fn run() {
                $body;
            }
            #[used]
            #[unsafe(link_section = ".init_array")]
            static RUN: extern "C" fn() = run;
        };
    };
}

pub(crate) use at_load;

at_load!({
    // SAFETY: the C library forgets these handlers before it unloads this one.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) }
});

/// Tells a forked child from the process that made this, without a system call.
#[derive(Clone, Copy)]
pub(crate) struct Generation(u32);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_past(self) -> bool {
        self.0 != Self::current().0
    }
}

/// Process-wide state. A forked child starts with the default value, under a new lock.
pub struct PerProcess<T>(AtomicPtr<(Generation, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    /// For a `static`.
    #[expect(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub(crate) fn mutex(&'static self) -> &'static Mutex<T> {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some((generation, mutex)) = unsafe { seen.as_ref() }
                && !generation.is_past()
            {
                return mutex;
            }
            // The loser of a race leaks one empty value.
            let new = Box::leak(Box::new((Generation::current(), Mutex::default())));
            let _ = self.0.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    /// Locks this process's value, also after a panic.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        self.mutex().lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn open_files() -> OpenFiles {
    static FILES: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    FILES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket or file that a forked child does not get. Peers learn of a rank's death when these
/// close, so a child such as a data loader must not hold them open.
pub(crate) struct Uninherited<T: AsRawFd = Socket> {
    file: ManuallyDrop<T>,
    generation: Generation,
}

impl<T: AsRawFd> Uninherited<T> {
    /// No fork happens during `open`, so it must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut files = open_files();
        let file = open()?;
        files.insert(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), generation: Generation::current() })
    }
}

impl<T: AsRawFd> std::ops::Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        // In a forked child the number has been closed, and may be another file's by now.
        if !self.generation.is_past() {
            let mut files = open_files();
            files.remove(&self.file.as_raw_fd());
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) }
        }
    }
}

extern "C" fn before_fork() {
    HELD_DURING_FORK.set(Some(ManuallyDrop::new(open_files())));
}

extern "C" fn after_fork() {
    drop(HELD_DURING_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut files) = HELD_DURING_FORK.take().map(ManuallyDrop::into_inner) else { return };
    for file in std::mem::take(&mut *files) {
        // SAFETY: its owner belongs to a past generation, and so neither uses nor closes it.
        unsafe { libc::close(file) };
    }
}
