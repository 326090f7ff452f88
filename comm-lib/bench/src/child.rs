//! Runs this program as a child process, and kills the child if it stalls.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;

pub fn command(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    crate::gpu::kill_with_parent(command.arg(subcommand));
    Ok(command)
}

/// Passes each line of the child's output to `read`, which returns a new timeout if the line shows
/// progress. Returns a description of the child's stall or failure, if any.
pub fn watch(
    command: &mut Command,
    first_timeout: Duration,
    mut read: impl FnMut(&str) -> Result<Option<Duration>>,
) -> Result<Option<String>> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (sender, lines) = channel();
    let output = BufReader::new(child.stdout.take().expect("piped"));
    std::thread::spawn(move || {
        output.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let (mut progress, mut timeout) = (Instant::now(), first_timeout);
    loop {
        match lines.recv_timeout(timeout.saturating_sub(progress.elapsed())) {
            Ok(line) => match read(&String::from_utf8_lossy(&line))? {
                Some(allowed) => (progress, timeout) = (Instant::now(), allowed),
                // NCCL logs to standard output.
                None => eprintln!("{}", String::from_utf8_lossy(&line)),
            },
            Err(RecvTimeoutError::Timeout) => {
                child.kill()?;
                child.wait()?;
                return Ok(Some("stalled".into()));
            }
            Err(RecvTimeoutError::Disconnected) => {
                let status = child.wait()?;
                return Ok((!status.success()).then(|| format!("failed ({status})")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(script: &str) -> Option<String> {
        let read = |line: &str| Ok((line == "point").then_some(Duration::from_millis(500)));
        watch(Command::new("sh").args(["-c", script]), Duration::from_secs(60), read).unwrap()
    }

    #[test]
    fn a_stall_and_a_failure_are_told_apart() {
        assert_eq!(failure("true"), None);
        assert_eq!(failure("exit 2").unwrap(), "failed (exit status: 2)");
        assert_eq!(failure("echo point; while sleep 0.1; do echo log; done").unwrap(), "stalled");
    }
}
