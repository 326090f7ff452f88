//! Runs a debugger, or a suite's own command, on a hung test.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::supervisor::{Capture, Log, Process};
use harness_triage::error::Error;
use harness_triage::secrets;

/// How many run at once.
pub const THREADS: usize = 8;
/// For each kind of stack, and for the output of the suite's command.
pub const MAX_BYTES: usize = 128 << 10;

pub fn capped(sections: impl Iterator<Item = String>) -> String {
    sections.fold(
        String::new(),
        |text, section| if text.len() < MAX_BYTES { text + &section } else { text },
    )
}

/// All that the command prints, and how it ended if that was not well.
pub fn output_of(command: &Command, deadline: Instant) -> (String, Option<String>) {
    let Some(limit) = deadline.checked_duration_since(Instant::now()) else {
        return (String::new(), Some("was not started, for lack of time".into()));
    };
    let run = || {
        let capture = Capture::<{ 8 * MAX_BYTES }>::default();
        let mut process = Process::start(command, Log::new("/dev/null".into()), capture)?;
        process.termination.1 = Duration::from_millis(200);
        let exit = process.wait(limit)?;
        let text = secrets::mask(&String::from_utf8_lossy(&process.watcher.0));
        Ok((text, (exit.code() != Some(0)).then(|| exit.to_string())))
    };
    run().unwrap_or_else(|error: Error| (String::new(), Some(error.to_string())))
}
