//! What a forked child must not inherit: locks that other threads hold, and the rank's sockets.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use socket2::Socket;

use crate::os;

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
    // SAFETY: the C library unregisters these handlers before it unloads their code.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) }
});

/// Counts forks, so that a value can tell without a system call that a child has inherited it.
#[derive(Clone, Copy)]
pub(crate) struct ForkGeneration(u32);

impl ForkGeneration {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_stale(self) -> bool {
        self.0 != Self::current().0
    }
}

/// Process-wide state. A forked child starts with the default value, under a new lock.
pub struct PerProcess<T>(AtomicPtr<(ForkGeneration, Mutex<T>)>);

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
                && !generation.is_stale()
            {
                return mutex;
            }
            // The loser of a race leaks one empty value.
            let new = Box::leak(Box::new((ForkGeneration::current(), Mutex::default())));
            let _ = self.0.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    /// Locks this process's value, also after a panic.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        os::lock(self.mutex())
    }
}

fn open_files() -> OpenFiles {
    static FILES: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    os::lock(&FILES)
}

/// A socket or file that is closed in a forked child. Peers learn of a rank's death when these
/// close, so a child such as a data loader must not hold them open.
pub(crate) struct CloseOnFork<T: AsRawFd = Socket> {
    file: ManuallyDrop<T>,
    generation: ForkGeneration,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Forks wait while `open` runs, so it must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut files = open_files();
        let file = open()?;
        files.insert(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), generation: ForkGeneration::current() })
    }
}

impl<T: AsRawFd> std::ops::Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // In a forked child the descriptor has been closed, and its number may have been reused.
        if !self.generation.is_stale() {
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
        // SAFETY: the `CloseOnFork` that owns it is now stale, and will not close it again.
        unsafe { libc::close(file) };
    }
}
