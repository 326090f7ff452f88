//! A supervisor: a small process that starts one command at a time for the harness. As a subreaper
//! it adopts every orphan below it, so no child escapes by forking twice or starting a session. It
//! outlives a killed harness just long enough to end them all.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use super::cancel;
use super::tree::{self, ProcessInfo};
use super::wire::{self, Inbox};

/// The supervisor's `argv[0]`. It is not `harness`, so it survives `pkill harness` to clean up.
pub const NAME: &str = "test-supervisor";
/// The time between the first signal and SIGKILL.
pub const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// A killed process can take seconds to release its GPU memory.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(20);
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Start(Launch),
    KillTree { exit_grace: Duration, signal: i32, grace: Duration },
}

/// A process that had to be ended.
#[derive(Serialize, Deserialize)]
pub struct Leftover {
    pub name: String,
    pub started: tree::ProcessStart,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    argv: Vec<OsString>,
    dir: Option<OsString>,
    variables: Vec<(OsString, Option<OsString>)>,
    /// Both streams normally go to the supervisor's standard output. With this flag, the command's
    /// standard output goes to the supervisor's standard error, so that it can be captured apart.
    captures: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    NotStarted(String),
    Exited { status: i32, elapsed: Duration, is_childless: bool },
    TreeKilled { leftovers: Vec<Leftover>, survivors: Vec<String> },
}

impl Launch {
    pub fn of(command: &Command, captures: bool) -> Self {
        let argv = std::iter::once(command.get_program()).chain(command.get_args());
        let variables =
            command.get_envs().map(|(name, value)| (name.into(), value.map(Into::into)));
        Self {
            argv: argv.map(Into::into).collect(),
            dir: command.get_current_dir().map(Into::into),
            variables: variables.collect(),
            captures,
        }
    }

    fn explain(&self, why: &io::Error) -> String {
        let missing_dir = self.dir.as_ref().filter(|dir| !std::path::Path::new(dir).is_dir());
        let location = missing_dir.map(|dir| format!(" in {}", dir.display())).unwrap_or_default();
        format!("{}{location}: {why}", self.argv[0].display())
    }

    fn spawn(&self) -> io::Result<Pid> {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).stdin(Stdio::null()).stderr(io::stdout()).process_group(0);
        if self.captures {
            command.stdout(io::stderr());
        }
        if let Some(dir) = &self.dir {
            command.current_dir(dir);
        }
        for (name, value) in &self.variables {
            super::set_variable(&mut command, name, value.as_ref());
        }
        // The last command may have left the shared pipes non-blocking.
        rustix::io::ioctl_fionbio(io::stdout(), false)?;
        rustix::io::ioctl_fionbio(io::stderr(), false)?;
        command.spawn().map(|child| Pid::from_child(&child))
    }
}

struct Supervisor {
    harness: UnixStream,
    /// Readable when a child has ended.
    wake_fd: UnixStream,
    command: Option<(Pid, Instant)>,
}

/// The supervisor's `main`. `open_files` is the limit on open files that commands get.
pub fn serve(open_files: Option<u64>) -> io::Result<()> {
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    rustix::thread::set_name(&std::ffi::CString::new(NAME)?)?;
    let limit = Rlimit { current: open_files, ..process::getrlimit(Resource::Nofile) };
    process::setrlimit(Resource::Nofile, limit)?;
    // Slurm and systemd signal every process of a job. The harness decides what follows.
    for signal in cancel::SIGNALS {
        signal_hook::flag::register(signal, std::sync::Arc::default())?;
    }
    let (wake_fd, wake_writer) = UnixStream::pair()?;
    wake_fd.set_nonblocking(true)?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, wake_writer)?;
    let harness = io::stdin().as_fd().try_clone_to_owned()?.into();
    let mut supervisor = Supervisor { harness, wake_fd, command: None };
    let served = supervisor.serve_requests();
    supervisor.kill_tree(POLL_INTERVAL, Signal::TERM, GRACE_PERIOD);
    served
}

impl Supervisor {
    fn serve_requests(&mut self) -> io::Result<()> {
        let mut inbox = Inbox::default();
        loop {
            let [has_requests, has_sigchld] =
                wire::readable([self.harness.as_fd(), self.wake_fd.as_fd()], None);
            if has_sigchld {
                self.reap();
            }
            if has_requests && inbox.fill(&self.harness)? == 0 {
                return Ok(());
            }
            while let Some(request) = inbox.take() {
                match request? {
                    Request::Start(launch) => match launch.spawn() {
                        Ok(pid) => self.command = Some((pid, Instant::now())),
                        Err(why) => {
                            wire::send(&self.harness, &Reply::NotStarted(launch.explain(&why)))?
                        }
                    },
                    Request::KillTree { exit_grace, signal, grace } => {
                        let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
                        let reply = self.kill_tree(exit_grace, signal, grace);
                        wire::send(&self.harness, &reply)?;
                    }
                }
            }
        }
    }

    /// Reaps dead children and reports the command's exit. Returns whether no child is left.
    fn reap(&mut self) -> bool {
        let _ = self.wake_fd.read(&mut [0; 256]);
        let mut exited = None;
        let is_childless = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some((_, started)) = self.command.take_if(|(own, _)| *own == pid) {
                        exited = Some((status.as_raw(), started.elapsed()));
                    }
                }
                Ok(None) => break false,
                Err(error) => break error == rustix::io::Errno::CHILD,
            }
        };
        if let Some((status, elapsed)) = exited {
            // If the harness is gone, the next read detects it.
            let _ = wire::send(&self.harness, &Reply::Exited { status, elapsed, is_childless });
        }
        is_childless
    }

    fn is_childless_within(&mut self, time: Duration) -> bool {
        let until = Instant::now() + time;
        while !self.reap() {
            if Instant::now() >= until {
                return false;
            }
            wire::readable([self.wake_fd.as_fd()], Some(until));
        }
        true
    }

    /// Ends every descendant: with `signal`, and after `grace` with SIGKILL. The children of an
    /// exited command first get `exit_grace` to end by themselves.
    fn kill_tree(&mut self, exit_grace: Duration, signal: Signal, grace: Duration) -> Reply {
        let descendants = || tree::descendants(process::getpid(), |_| true);
        if self.command.is_none() && self.is_childless_within(exit_grace) {
            return Reply::TreeKilled { leftovers: Vec::new(), survivors: Vec::new() };
        }
        let leftovers = descendants();
        for info in &leftovers {
            info.signal(signal);
            info.signal(Signal::CONT);
        }
        let mut is_childless = self.is_childless_within(grace);
        let killing = Instant::now();
        // A process may fork between the scan and the signal, so the scan is repeated.
        while !is_childless && killing.elapsed() < KILL_TIMEOUT {
            descendants().iter().for_each(|info| info.signal(Signal::KILL));
            is_childless = self.is_childless_within(POLL_INTERVAL);
        }
        let survivors = if is_childless { Vec::new() } else { descendants() };
        let alive = leftovers.into_iter().filter(|info| !info.is_dead());
        let leftovers =
            alive.map(|ProcessInfo { name, started, .. }| Leftover { name, started }).collect();
        Reply::TreeKilled {
            leftovers,
            survivors: survivors.iter().map(ToString::to_string).collect(),
        }
    }
}
