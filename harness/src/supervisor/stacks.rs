//! The stacks and states of a hung test's processes, gathered before they are killed.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::tree::{self, ProcessInfo};

pub const SITECUSTOMIZE: &str = include_str!("sitecustomize.py");
/// Names the directory in which `sitecustomize.py` writes stacks.
pub const DIR_VARIABLE: &str = "HARNESS_STACKS";

const PROCESS_TIMEOUT: Duration = Duration::from_millis(500);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PROCESSES: usize = 256;
const MAX_STACK_BYTES: usize = 128 << 10;
/// Frames that are the same in every test.
const PYTEST_FRAMES: [&str; 5] =
    ["/_pytest/", "/pluggy/", "/harness_pytest.py", "/pytest/__main__.py", "<frozen runpy>"];

/// Returns the Python stacks of the descendants of `supervisor`, and then a line for each process.
/// `stacks` is the file to which they write their stacks.
pub fn gather(supervisor: Pid, stacks: Option<&Path>) -> String {
    let (mut dumps, mut locations, started) = (String::new(), String::new(), Instant::now());
    for process in tree::descendants(supervisor, |_| true).iter().take(MAX_PROCESSES) {
        let dump = stacks
            .filter(|_| started.elapsed() < TOTAL_TIMEOUT)
            .and_then(|file| ask_for_stacks(process, file))
            .unwrap_or_default();
        // The main thread comes last, and its innermost frame first.
        let main_thread = dump.rsplit("(most recent call first):").next().unwrap_or_default();
        let _ = match main_thread.lines().find_map(|line| line.strip_prefix("  File ")) {
            Some(frame) => writeln!(locations, "{process}: {frame}"),
            None => writeln!(locations, "{process}"),
        };
        if !dump.is_empty() && dumps.len() < MAX_STACK_BYTES {
            let _ = writeln!(dumps, "Python stacks of {process}:\n{dump}\n");
        }
    }
    format!("{dumps}Where each process was:\n{locations}")
}

/// Processes share `file`, so they must be asked one at a time.
fn ask_for_stacks(process: &ProcessInfo, file: &Path) -> Option<String> {
    if process.is_dead() || !process.may_catch(Signal::URG) {
        return None;
    }
    std::fs::File::options().write(true).open(file).ok()?.set_len(0).ok()?;
    process.signal(Signal::URG);
    let (asked, mut size) = (Instant::now(), 0);
    while asked.elapsed() < PROCESS_TIMEOUT {
        std::thread::sleep(Duration::from_millis(8));
        let before = std::mem::replace(&mut size, file.metadata().ok()?.len());
        if size > 0 && size == before {
            break;
        }
    }
    let dump = String::from_utf8_lossy(&std::fs::read(file).ok()?).into_owned();
    let lines = dump.lines().filter(|line| !PYTEST_FRAMES.iter().any(|part| line.contains(part)));
    Some(lines.collect::<Vec<_>>().join("\n"))
}
