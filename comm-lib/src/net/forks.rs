//! Other machines learn of a death when the rank's sockets close. A forked child, such as a data
//! loader, must not hold them open.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use socket2::Socket;

static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

fn sockets() -> MutexGuard<'static, Vec<RawFd>> {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket that is cut off in a forked child.
pub(crate) struct Uninherited(Socket);

impl Uninherited {
    pub fn new(socket: Socket) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are allowed after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(cut_off)) });
        sockets().push(socket.as_raw_fd());
        Self(socket)
    }
}

impl std::ops::Deref for Uninherited {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        sockets().retain(|socket| *socket != self.0.as_raw_fd());
    }
}

extern "C" fn cut_off() {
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
