use std::os::fd::{AsRawFd, OwnedFd};

use nix::fcntl::{FcntlArg, fcntl};

use crate::Result;
use crate::bootstrap::optional;
use crate::os::fork::CloseOnFork;

/// A lock on one byte of the node's segment, which the kernel releases when its process ends. It
/// shows a death to ranks in other PID namespaces, who cannot see the process in `/proc`.
pub(super) struct LivenessLock(CloseOnFork<std::fs::File>);

fn byte_of(local_rank: usize, kind: i32) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: 0, l_start: local_rank as _, l_len: 1, l_pid: 0 }
}

impl LivenessLock {
    pub fn hold(segment: &OwnedFd, local_rank: usize) -> Result<Option<Self>> {
        // The lock belongs to an open file description, so each rank opens the file anew.
        let open = || std::fs::File::open(format!("/proc/self/fd/{}", segment.as_raw_fd()));
        let (file, own) = (optional(CloseOnFork::open(open))?, byte_of(local_rank, libc::F_RDLCK));
        Ok(file.filter(|file| fcntl(&**file, FcntlArg::F_OFD_SETLK(&own)).is_ok()).map(Self))
    }

    pub fn is_released_by(&self, local_rank: usize) -> bool {
        let mut conflict = byte_of(local_rank, libc::F_WRLCK);
        fcntl(&*self.0, FcntlArg::F_OFD_GETLK(&mut conflict)).is_ok()
            && i32::from(conflict.l_type) == libc::F_UNLCK
    }
}
