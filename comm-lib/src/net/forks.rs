//! Other machines and containers learn of a death when the rank's files close. A forked child, such
//! as a data loader, must not hold them open.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use socket2::Socket;

static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

static FORKS: AtomicU32 = AtomicU32::new(0);

fn watch_for_forks() {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes only calls that are allowed after a fork.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(cut_off)) });
}

/// Tells a forked child from the process that made this, without a system call.
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        watch_for_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_past(&self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

fn sockets() -> MutexGuard<'static, Vec<RawFd>> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket or file that is cut off in a forked child.
pub(crate) struct Uninherited<T: AsRawFd = Socket>(T);

impl<T: AsRawFd> Uninherited<T> {
    pub fn new(socket: T) -> Self {
        watch_for_forks();
        sockets().push(socket.as_raw_fd());
        Self(socket)
    }
}

impl<T: AsRawFd> std::ops::Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        sockets().retain(|socket| *socket != self.0.as_raw_fd());
    }
}

extern "C" fn cut_off() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(sockets) = SOCKETS.try_lock() else { return };
    // SAFETY: each number stays open, on an unconnected socket, until its owner closes it.
    unsafe {
        let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        for socket in sockets.iter() {
            libc::dup3(blank, *socket, libc::O_CLOEXEC);
        }
        libc::close(blank);
    }
}
