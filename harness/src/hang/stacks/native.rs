//! The stacks of C, C++ and Rust processes, from eu-stack or gdb.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use regex::Regex;

use super::subject::{Subject, names};
use super::tool::{THREADS, capped, output_of};
use crate::sync::map_on_threads;
use harness_triage::text::{last_lines, shortened};

/// For all processes together.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The preload library's own thread.
const RECORDER_THREAD: &str = "call-recorder";
const MAX_FRAMES: usize = 40;
const MAX_FRAME_CHARACTERS: usize = 200;
/// A thread that spins in a GPU's driver is at another place each time.
const DRIVERS: [&str; 3] = ["libcuda.so", "libamdhip64.so", "libhsa-runtime"];
const GDB_SETTINGS: [&str; 7] = [
    "set auto-load off",
    "set debuginfod enabled off",
    "set print thread-events off",
    // Arguments may hold secrets, and differ between ranks.
    "set print frame-arguments none",
    "set print entry-values no",
    "set print address off",
    "set width 0",
];

#[derive(Clone)]
pub enum Debugger {
    EuStack(PathBuf),
    Gdb(PathBuf),
}

struct Thread {
    id: i32,
    /// The innermost first.
    frames: Vec<String>,
}

impl Debugger {
    /// eu-stack is much the faster on large libraries.
    pub fn find() -> Option<Self> {
        let eu_stack = which::which("eu-stack").map(Self::EuStack);
        eu_stack.or_else(|_| which::which("gdb").map(Self::Gdb)).ok()
    }

    pub fn path(&self) -> &Path {
        let (Self::EuStack(path) | Self::Gdb(path)) = self;
        path
    }

    fn command(&self, pid: i32) -> Command {
        let mut command = Command::new(self.path());
        // Neither may download symbols.
        command.env("DEBUGINFOD_URLS", "").env("LC_ALL", "C");
        match self {
            Self::EuStack(_) => {
                command.args(["--module", "--source", "-n", &MAX_FRAMES.to_string()])
            }
            Self::Gdb(_) => {
                command
                    .args(["-nx", "-batch"])
                    .args(GDB_SETTINGS.iter().flat_map(|setting| ["-iex", setting]));
                command
                    .args(["-ex", &format!("thread apply all -ascending backtrace {MAX_FRAMES}")])
            }
        };
        command.args(["-p", &pid.to_string()]);
        command
    }
}

pub fn stacks(debugger: &Debugger, subjects: &[&Subject]) -> String {
    let deadline = Instant::now() + TIMEOUT;
    let outputs = map_on_threads(subjects.to_vec(), THREADS, |it| {
        output_of(&debugger.command(it.pid()), deadline)
    });
    let (mut stacks, mut failures) = (IndexMap::<_, Vec<_>>::new(), IndexMap::<_, Vec<_>>::new());
    for (subject, (output, exit)) in subjects.iter().zip(outputs) {
        let threads = parse(&output);
        if threads.is_empty() {
            let why = last_lines(&output, 1).pop().map(str::to_owned).or(exit).unwrap_or_default();
            failures.entry(why).or_default().push(*subject);
        }
        for Thread { id, frames } in threads {
            let name = std::fs::read_to_string(format!("/proc/{}/task/{id}/comm", subject.pid()));
            if name.unwrap_or_default().trim() != RECORDER_THREAD {
                stacks.entry((id != subject.pid(), frames)).or_default().push(*subject);
            }
        }
    }
    stacks.sort_by_cached_key(|(is_other, _), _| *is_other);
    let stack = |((is_other, frames), own): (&(bool, Vec<String>), &Vec<&Subject>)| {
        let thread = if *is_other { "a thread" } else { "the main thread" };
        format!("Native stack of {thread} of {}:\n  {}\n\n", names(own), frames.join("\n  "))
    };
    let failure = |(why, own): (&String, &Vec<&Subject>)| {
        format!("No native stacks of {}: {}: {why}\n\n", names(own), debugger.path().display())
    };
    capped(stacks.iter().map(stack)) + &capped(failures.iter().map(failure))
}

/// Reads the output of either debugger.
fn parse(output: &str) -> Vec<Thread> {
    static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            r"^(?:TID |Thread \d+ \(.*(?:LWP|process) )(\d+)",
            // gdb: the function, its arguments, and its file or library.
            r"^#\d+ +(.*?) \((?:[^()]*=\.\.\.)?\)(?: (?:at|from) (.+))?$",
            // eu-stack: the address, the function and its library.
            r"^#\d+ +0x\w+ *(.*?)(?: ?- (\S[^>)]*))?$",
            r"^ +(\S.*?:\d+)(?::\d+)?$",
        ]
        .map(|pattern| Regex::new(pattern).expect("valid"))
    });
    let [heading, gdb, eu_stack, source] = &*PATTERNS;
    let mut threads = Vec::<(i32, Vec<(&str, &str)>)>::new();
    for line in output.lines() {
        let text = |found: &regex::Captures, at| found.get(at).map_or("", |it| &line[it.range()]);
        if let Some(id) = heading.captures(line).and_then(|found| found[1].parse().ok()) {
            threads.push((id, Vec::new()));
        } else if let Some((_, frames)) = threads.last_mut() {
            if let Some(found) = eu_stack.captures(line).or_else(|| gdb.captures(line)) {
                frames.push((text(&found, 1), text(&found, 2)));
            } else if let Some((found, (_, place))) = source.captures(line).zip(frames.last_mut()) {
                *place = text(&found, 1);
            }
        }
    }
    threads.retain(|(_, frames)| !frames.is_empty());
    threads.into_iter().map(|(id, frames)| Thread { id, frames: tidy(&frames) }).collect()
}

fn tidy(frames: &[(&str, &str)]) -> Vec<String> {
    let in_driver = |(_, place): &(&str, &str)| DRIVERS.iter().any(|name| place.contains(name));
    let entry = frames.iter().rposition(in_driver).unwrap_or(0);
    let describe = |(function, place): &(&str, &str)| {
        // eu-stack knows only C++'s names.
        let function = format!(
            "{:#}",
            rustc_demangle::demangle(if function.is_empty() { "??" } else { function })
        );
        let function = shortened(&function, MAX_FRAME_CHARACTERS);
        match place.rsplit('/').next().unwrap_or_default() {
            "" => function,
            place => format!("{function} in {place}"),
        }
    };
    let mut frames = Vec::from_iter(frames[entry..].iter().map(describe));
    frames.dedup();
    frames
}
