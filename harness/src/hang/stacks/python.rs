//! The stacks of Python processes, which they write on a signal.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::supervisor::ProcessInfo;

pub const SITECUSTOMIZE: &str = include_str!("sitecustomize.py");
/// Names the directory in which `sitecustomize.py` writes stacks.
pub const DIR_VARIABLE: &str = "HARNESS_STACKS";

const PROCESS_TIMEOUT: Duration = Duration::from_millis(500);
const HEADING_END: &str = "(most recent call first):";
/// The preload library's own thread may still be reading the flight recorder.
const RECORDER_FRAME: &str = " in _harness_dump";
/// Frames that are the same in every test.
const PYTEST_FRAMES: [&str; 5] =
    ["/_pytest/", "/pluggy/", "/harness_pytest.py", "/pytest/__main__.py", "<frozen runpy>"];

/// Processes share `file`, so they must be asked one at a time. The threads' addresses are left
/// out, so that equal stacks are equal texts.
pub fn ask(process: &ProcessInfo, file: &Path) -> Option<String> {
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
    let threads = dump
        .split("\n\n")
        .filter(|thread| !thread.contains(RECORDER_FRAME) && !thread.contains("<no Python frame>"));
    let dump = Vec::from_iter(threads).join("\n\n");
    let lines = dump.lines().filter(|line| !PYTEST_FRAMES.iter().any(|part| line.contains(part)));
    let without_address = |line: &str| match line.ends_with(HEADING_END) {
        true => format!("Thread {HEADING_END}"),
        false => line.to_owned(),
    };
    Some(Vec::from_iter(lines.map(without_address)).join("\n")).filter(|dump| !dump.is_empty())
}

/// The main thread comes last, and its innermost frame first.
pub fn innermost_frame(dump: &str) -> Option<&str> {
    dump.rsplit(HEADING_END).next()?.lines().find_map(|line| line.strip_prefix("  File "))
}
