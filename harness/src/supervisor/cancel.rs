//! Stopping a whole run: on a signal, at its deadline, or when it cannot be recorded.

use std::io::{PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::low_level::{pipe, signal_name};

use super::tree::is_under_nohup;
use harness_triage::error::Result;

pub const SIGNALS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static REASON: OnceLock<String> = OnceLock::new();
/// The pipe is never read, so after one write it stays readable for every waiter.
static WAKE_PIPE: LazyLock<(PipeReader, PipeWriter)> =
    LazyLock::new(|| std::io::pipe().expect("a pipe"));

/// Tests do not get the terminal's signals, so the harness must survive a signal to end them.
pub fn catch_signals() -> Result<()> {
    static IS_CATCHING: AtomicBool = AtomicBool::new(false);
    if IS_CATCHING.swap(true, Ordering::SeqCst) {
        return Ok(());
    }
    let catch = || {
        for signal in SIGNALS.into_iter().filter(|signal| *signal != SIGHUP || !is_under_nohup()) {
            signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
            pipe::register(signal, WAKE_PIPE.1.try_clone()?)?;
        }
        // Exceeding the file size limit is then a failed write, as on a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::default())
    };
    catch().map(drop).map_err(|error| error!(Io, "catching signals: {error}").caused_by(error))
}

pub fn request(reason: String) {
    if REASON.set(reason).is_ok() {
        let _ = (&WAKE_PIPE.1).write(b"!");
    }
}

pub fn after(deadline: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(deadline);
        request(format!("the deadline of {} passed", humantime::format_duration(deadline)));
    });
}

pub fn reason() -> Option<&'static str> {
    let signal = signal_name(SIGNAL.load(Ordering::SeqCst) as i32);
    let by_signal = || signal.map(|name| REASON.get_or_init(|| format!("the harness got {name}")));
    REASON.get().or_else(by_signal).map(String::as_str)
}

pub fn check() -> Result<()> {
    reason().map_or(Ok(()), |reason| Err(error!(Cancelled, "{reason}")))
}

/// Readable once the run is cancelled.
pub fn wake_fd() -> BorrowedFd<'static> {
    WAKE_PIPE.0.as_fd()
}

/// Waits until `output` is writable or the run is cancelled, which a stalled reader must not delay.
pub fn has_room(output: BorrowedFd) -> bool {
    let mut polled = [
        PollFd::from_borrowed_fd(output, PollFlags::OUT),
        PollFd::from_borrowed_fd(wake_fd(), PollFlags::IN),
    ];
    while rustix::event::poll(&mut polled, None) == Err(rustix::io::Errno::INTR) {}
    !polled[0].revents().is_empty()
}
