//! What the processes of a hung test are doing, gathered before they are ended.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::tree::{self, Member};

pub const SITECUSTOMIZE: &str = include_str!("sitecustomize.py");
/// Names the folder in which `sitecustomize.py` writes stacks.
pub const DIR_VARIABLE: &str = "HARNESS_STACKS";

const FOR_EACH: Duration = Duration::from_millis(500);
const FOR_ALL: Duration = Duration::from_secs(3);
const MOST_PROCESSES: usize = 256;
const LONGEST_STACKS: usize = 128 << 10;
/// Frames that are the same in every test.
const SCAFFOLDING: [&str; 5] =
    ["/_pytest/", "/pluggy/", "/harness_pytest.py", "/pytest/__main__.py", "<frozen runpy>"];

/// The Python stacks below `supervisor`, and then a line for each process. `stacks` is the file to
/// which they write.
pub fn gather(supervisor: Pid, stacks: Option<&Path>) -> String {
    let (mut dumps, mut places, started) = (String::new(), String::new(), Instant::now());
    for member in tree::below(supervisor, |_| true).iter().take(MOST_PROCESSES) {
        let dump = stacks
            .filter(|_| started.elapsed() < FOR_ALL)
            .and_then(|file| ask_for_stacks(member, file))
            .unwrap_or_default();
        // The main thread comes last, and its innermost frame first.
        let main_thread = dump.rsplit("(most recent call first):").next().unwrap_or_default();
        let _ = match main_thread.lines().find_map(|line| line.strip_prefix("  File ")) {
            Some(frame) => writeln!(places, "{member}: {frame}"),
            None => writeln!(places, "{member}"),
        };
        if !dump.is_empty() && dumps.len() < LONGEST_STACKS {
            let _ = writeln!(dumps, "Python stacks of {member}:\n{dump}\n");
        }
    }
    format!("{dumps}Where each process was:\n{places}")
}

/// One process at a time, since they share the file.
fn ask_for_stacks(member: &Member, file: &Path) -> Option<String> {
    if member.is_dead() || !member.may_catch(Signal::URG) {
        return None;
    }
    std::fs::File::options().write(true).open(file).ok()?.set_len(0).ok()?;
    member.signal(Signal::URG);
    let (asked, mut size) = (Instant::now(), 0);
    while asked.elapsed() < FOR_EACH {
        std::thread::sleep(Duration::from_millis(8));
        let before = std::mem::replace(&mut size, file.metadata().ok()?.len());
        if size > 0 && size == before {
            break;
        }
    }
    let dump = String::from_utf8_lossy(&std::fs::read(file).ok()?).into_owned();
    let lines = dump.lines().filter(|line| !SCAFFOLDING.iter().any(|part| line.contains(part)));
    Some(lines.collect::<Vec<_>>().join("\n"))
}
