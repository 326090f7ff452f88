//! Standard output, standard error and the exit codes.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;

use crate::error::{Error, Result};
use crate::render::{self, Format, Shown};
use crate::secrets;
use crate::text::printable_lines;
use crate::triage::Verdict;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Passed = 0,
    Failed = 1,
    Unusable = 2,
    Incomplete = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Passed,
            Verdict::Failed => Self::Failed,
            Verdict::Incomplete => Self::Incomplete,
        }
    }
}

#[derive(clap::Args)]
pub struct Output {
    /// The form of the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Output {
    pub fn show(&self, result: &impl Shown) -> Result<()> {
        print(|out| render::print(out, result, self.format))
    }
}

fn safe(text: &str) -> String {
    printable_lines(&secrets::hide(text))
}

pub fn complain(error: &Error, exit: Exit) -> Exit {
    let _ = writeln!(std::io::stderr(), "error: {}", safe(&error.0));
    exit
}

pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", safe(text));
}

pub fn warn(effect: &str, cause: &Error) {
    let _ = writeln!(std::io::stderr(), "warning: {effect}: {}", safe(&cause.0));
}

/// A reader that stops early, like `head`, does not change the exit code.
pub fn print(write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) -> Result<()> {
    // `Stdout` would search all of it for line ends.
    let file = std::io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let out = file.map(|file| BufWriter::with_capacity(1 << 16, file));
    match out.and_then(|mut out| write(&mut out).and_then(|()| out.flush())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error(format!("writing the result: {error}")))
        }
        _ => Ok(()),
    }
}
