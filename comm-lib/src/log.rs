//! The log that `NCCL_DEBUG`, `NCCL_DEBUG_SUBSYS` and `NCCL_DEBUG_FILE` describe.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::config::choices::parse_mask;
use crate::config::{refusal, variable};
use crate::{Error, Result};

/// The subsystems that have lines. Each is an index into [`SUBSYSTEMS`].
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
}

const SUBSYSTEMS: [&str; 19] = [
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
    "P2P",
    "ALLOC_HOST",
    "PROXY",
    "NVLS",
    "REG",
    "PROFILE",
    "RAS",
    "ALL",
];
const ALL: u32 = 1 << (SUBSYSTEMS.len() - 1);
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
    /// The process and the variables that this was made for: a forked child needs its own.
    source: (u32, [Option<String>; 3]),
    file: Option<Arc<File>>,
}

fn sink() -> MutexGuard<'static, Option<Sink>> {
    static SINK: Mutex<Option<Sink>> = Mutex::new(None);
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Brings the log into line with the environment.
pub(crate) fn start() -> Result<()> {
    const NAMES: [&str; 3] = ["NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"];
    let source = (std::process::id(), NAMES.map(variable));
    let mut sink = sink();
    if sink.as_ref().is_some_and(|sink| sink.source == source) {
        return Ok(());
    }
    let [level, subsystems, path] = source.1.each_ref().map(Option::as_deref);
    let refused = |index: usize, why: Error| {
        refusal(NAMES[index], source.1[index].as_deref().unwrap_or(""), why)
    };
    let level = level.map_or(Ok(Level::None), parse_level).map_err(|why| refused(0, why))?;
    let mask =
        subsystems.map_or(Ok(DEFAULT_MASK), parse_subsystems).map_err(|why| refused(1, why))?;
    let file = match path.filter(|_| level >= Level::Warn) {
        _ if level == Level::None => None,
        // A program may have closed its standard output.
        None => std::io::stdout().as_fd().try_clone_to_owned().ok().map(File::from),
        Some(path) => Some(open(path).map_err(|why| refused(2, Error::argument(why.to_string())))?),
    };
    *sink = Some(Sink { source, file: file.map(Arc::new) });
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
    Ok(())
}

fn parse_level(text: &str) -> Result<Level> {
    match text.to_ascii_uppercase().as_str() {
        "NONE" => Ok(Level::None),
        "VERSION" => Ok(Level::Version),
        "WARN" => Ok(Level::Warn),
        "INFO" => Ok(Level::Info),
        "TRACE" => Ok(Level::Trace),
        _ => Err(Error::argument("the levels are VERSION, WARN, INFO and TRACE")),
    }
}

/// A leading `^` inverts the list, and a later one takes its name out again.
fn parse_subsystems(list: &str) -> Result<u32> {
    let inverted = list.starts_with('^');
    list.split(',').map(str::trim).try_fold(if inverted { u32::MAX } else { 0 }, |mask, word| {
        let named = parse_mask(word.trim_start_matches('^'), &SUBSYSTEMS)?;
        let named = if named == ALL { u32::MAX } else { named };
        Ok(if inverted || word.starts_with('^') { mask & !named } else { mask | named })
    })
}

fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split('.').next().unwrap_or_default().to_owned()
}

fn open(pattern: &str) -> std::io::Result<File> {
    match pattern {
        "/dev/stdout" => return std::io::stdout().as_fd().try_clone_to_owned().map(File::from),
        "/dev/stderr" => return std::io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => {}
    }
    let expand = |part: &str| {
        part.replace("%p", &std::process::id().to_string()).replace("%h", &host_name())
    };
    let path = pattern.split("%%").map(expand).collect::<Vec<_>>().join("%");
    // Appending keeps lines whole when ranks share a file.
    let file = File::options().create(true).append(true).open(path)?;
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

#[inline]
pub(crate) fn is_enabled(subsystem: Subsystem) -> bool {
    ENABLED.load(Ordering::Relaxed) & 1 << subsystem as u32 != 0
}

#[cold]
pub(crate) fn write(level: &str, message: fmt::Arguments<'_>) {
    let Some(file) = sink().as_ref().and_then(|sink| sink.file.clone()) else { return };
    let (process, thread) = (std::process::id(), rustix::thread::gettid().as_raw_nonzero());
    let message = message.to_string().replace(char::is_control, " ");
    let line = format!("{}:{process}:{thread} NCCL {level}{message}\n", host_name());
    // A full disk must not stop the communication.
    let _ = (&*file).write_all(line.as_bytes());
}

/// Writes a line to the log at the level `WARN`, for layers built on this library.
pub fn warn(message: impl fmt::Display) {
    // If the log's own settings are wrong, the next communicator says so.
    let _ = start();
    if ENABLED.load(Ordering::Relaxed) & WARNINGS != 0 {
        write("WARN ", format_args!("{message}"));
    }
}

/// Writes a line to the log's `ENV` subsystem, for layers built on this library.
pub fn note_setting(message: impl fmt::Display) {
    let _ = start();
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
