//! The log that `NCCL_DEBUG`, `NCCL_DEBUG_SUBSYS` and `NCCL_DEBUG_FILE` describe.

use std::fmt;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

// The standard library makes its handles under a lock, which a fork could inherit.
use rustix::stdio::{stderr, stdout};

use crate::collective::Call;
use crate::env::variable;
use crate::os::{self, fork::PerProcess};
use crate::types::Protocol;

/// The subsystems that this library logs under. Each is an index into [`SUBSYSTEMS`].
#[derive(Clone, Copy)]
pub(crate) enum Subsystem {
    Init,
    Bootstrap,
    Env,
    Coll,
    Shm,
    Net,
    Graph,
    Tuning,
    Alloc,
    Destroy,
    Call,
    Reg,
}

const SUBSYSTEMS: [&str; 12] = [
    "INIT",
    "BOOTSTRAP",
    "ENV",
    "COLL",
    "SHM",
    "NET",
    "GRAPH",
    "TUNING",
    "ALLOC",
    "DESTROY",
    "CALL",
    "REG",
];
const DEFAULT_MASK: u32 = 0b111;
const WARNINGS: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Level {
    None,
    Version,
    Warn,
    Info,
    Trace,
}

/// [`WARNINGS`], and a bit for each subsystem whose lines are written.
static ENABLED: AtomicU32 = AtomicU32::new(0);

struct Sink {
    /// The values of the three variables when the sink was opened.
    settings: [Option<String>; 3],
    file: Option<Arc<File>>,
}

static SINK: PerProcess<Option<Sink>> = PerProcess::new();

/// Applies the current log variables. As in NCCL, an unknown level or subsystem is ignored.
pub fn start() {
    let settings = ["NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"].map(variable);
    let mut sink = SINK.lock();
    if sink.as_ref().is_some_and(|sink| sink.settings == settings) {
        return;
    }
    let [level, subsystems, path] = settings.clone();
    let level = level.as_deref().map_or(Level::None, parse_level);
    let mask = subsystems.as_deref().map_or(DEFAULT_MASK, parse_subsystems);
    let (file, refusal) = match path.as_deref().filter(|_| level >= Level::Warn).map(open) {
        Some(Ok(file)) => (Some(file), None),
        _ if level == Level::None => (None, None),
        // A program may have closed its standard output.
        other => (duplicate(stdout()).ok(), other.and_then(Result::err)),
    };
    *sink = Some(Sink { settings, file: file.map(Arc::new) });
    drop(sink);
    let enabled = match level {
        Level::None | Level::Version => 0,
        Level::Warn => WARNINGS,
        Level::Info => WARNINGS | mask,
        Level::Trace => WARNINGS | mask | 1 << Subsystem::Call as u32,
    };
    ENABLED.store(enabled, Ordering::Relaxed);
    write(
        "",
        format_args!("version {} (comm-lib {})", crate::NCCL_VERSION, env!("CARGO_PKG_VERSION")),
    );
    if let Some((path, why)) = path.zip(refusal) {
        write(
            "WARN ",
            format_args!("NCCL_DEBUG_FILE={path:?}: {why}; the log goes to standard output"),
        );
    }
}

fn parse_level(text: &str) -> Level {
    match text.to_ascii_uppercase().as_str() {
        "VERSION" => Level::Version,
        "WARN" => Level::Warn,
        "INFO" | "ABORT" => Level::Info,
        "TRACE" => Level::Trace,
        _ => Level::None,
    }
}

/// A leading `^` inverts the list. A `^` before a later name removes that subsystem.
fn parse_subsystems(list: &str) -> u32 {
    let inverted = list.starts_with('^');
    list.split(',').map(str::trim).fold(if inverted { u32::MAX } else { 0 }, |mask, word| {
        let name = word.trim_start_matches('^').to_ascii_uppercase();
        let named = match SUBSYSTEMS.iter().position(|known| *known == name) {
            None if name == "ALL" => u32::MAX,
            index => index.map_or(0, |index| 1 << index),
        };
        if inverted || word.starts_with('^') { mask & !named } else { mask | named }
    })
}

fn duplicate(stream: impl AsFd) -> std::io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().to_owned()
}

fn open(pattern: &str) -> std::io::Result<File> {
    match pattern {
        "/dev/stdout" => return duplicate(stdout()),
        "/dev/stderr" => return duplicate(stderr()),
        _ => {}
    }
    let expand = |part: &str| {
        part.replace("%p", &std::process::id().to_string()).replace("%h", &host_name())
    };
    let path = pattern.split("%%").map(expand).collect::<Vec<_>>().join("%");
    // Appending keeps lines whole when ranks share a file.
    let file = File::options().create(true).append(true).open(&path)?;
    // A forked child inherits this, and so does not empty the file that its parent writes.
    static LAST_PATH: AtomicU64 = AtomicU64::new(0);
    let mut hasher = DefaultHasher::new();
    path.hash(&mut hasher);
    let is_new = LAST_PATH.swap(hasher.finish(), Ordering::Relaxed) != hasher.finish();
    if is_new && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

#[inline]
pub(crate) fn is_enabled(subsystem: Subsystem) -> bool {
    ENABLED.load(Ordering::Relaxed) & 1 << subsystem as u32 != 0
}

fn log_file() -> Option<Arc<File>> {
    SINK.lock().as_ref()?.file.clone()
}

#[cold]
pub(crate) fn write(level: &str, message: fmt::Arguments<'_>) {
    log_file().inspect(|file| write_to(file.as_fd(), level, message));
}

/// A full disk, a limit on file size or a closed pipe must not end the job.
fn write_to(file: BorrowedFd<'_>, level: &str, message: fmt::Arguments<'_>) {
    let (process, thread) = (std::process::id(), rustix::thread::gettid().as_raw_nonzero());
    let message = message.to_string().replace(char::is_control, " ");
    let line = format!("{}:{process}:{thread} NCCL {level}{message}\n", host_name());
    os::write_without_signals(file, line.as_bytes());
}

/// A warning that is printed to standard error whatever `NCCL_DEBUG` says, and is logged too.
#[cold]
pub(crate) fn warn_always(message: impl fmt::Display) {
    warn(&message);
    let identity = |file| rustix::fs::fstat(file).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let log = log_file().filter(|_| warns());
    if log.as_ref().is_none_or(|log| identity(log.as_fd()) != identity(stderr())) {
        write_to(stderr(), "WARN ", format_args!("{message}"));
    }
}

fn warns() -> bool {
    ENABLED.load(Ordering::Relaxed) & WARNINGS != 0
}

/// Writes a line to the log at the level `WARN`, for layers built on this library.
pub fn warn(message: impl fmt::Display) {
    start();
    if warns() {
        write("WARN ", format_args!("{message}"));
    }
}

/// Writes a line to the log's `ENV` subsystem, for layers built on this library.
pub fn log_setting(message: impl fmt::Display) {
    start();
    if is_enabled(Subsystem::Env) {
        write("INFO ", format_args!("{message}"));
    }
}

macro_rules! info {
    ($subsystem:expr, $($message:tt)*) => {
        if $crate::log::is_enabled($subsystem) {
            $crate::log::write("INFO ", format_args!($($message)*));
        }
    };
}

pub(crate) use info;

/// Logs how `call` travels. There is a line for each call, so it is under COLL.
#[inline]
pub(crate) fn route(call: &Call, rank: usize, protocol: Protocol, route: impl fmt::Display) {
    if call.is_first_piece() {
        info!(
            Subsystem::Coll,
            "rank {rank}: {}: protocol {protocol} via {route}",
            call.signature()
        );
    }
}
