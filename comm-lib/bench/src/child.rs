//! Runs this program again, and stops it if it stalls.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;

/// The child ends with the thread that starts it, so that no kernel is left spinning.
pub fn command(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(subcommand);
    // SAFETY: the closure makes one system call, which takes no pointer.
    unsafe {
        command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        });
    }
    Ok(command)
}

/// Hands each line of output to `read`. If the line was progress, that gives the time allowed
/// until more is made. Returns what went wrong, if anything did.
pub fn watch(
    command: &mut Command,
    first_patience: Duration,
    mut read: impl FnMut(&str) -> Result<Option<Duration>>,
) -> Result<Option<String>> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (sender, lines) = channel();
    let output = BufReader::new(child.stdout.take().expect("piped"));
    std::thread::spawn(move || {
        output.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let (mut progress, mut patience) = (Instant::now(), first_patience);
    loop {
        match lines.recv_timeout(patience.saturating_sub(progress.elapsed())) {
            Ok(line) => match read(&String::from_utf8_lossy(&line))? {
                Some(allowed) => (progress, patience) = (Instant::now(), allowed),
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

    fn ending(script: &str) -> Option<String> {
        let read = |line: &str| Ok((line == "point").then_some(Duration::from_millis(500)));
        watch(Command::new("sh").args(["-c", script]), Duration::from_secs(60), read).unwrap()
    }

    #[test]
    fn a_stall_and_a_failure_are_told_apart() {
        assert_eq!(ending("true"), None);
        assert_eq!(ending("exit 2").unwrap(), "failed (exit status: 2)");
        assert_eq!(ending("echo point; while sleep 0.1; do echo log; done").unwrap(), "stalled");
    }
}
