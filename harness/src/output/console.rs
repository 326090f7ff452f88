//! Standard output and standard error.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;

use harness_triage::error::Result;
use harness_triage::secrets;
use harness_triage::text::printable_lines;

fn safe(text: &str) -> String {
    printable_lines(&secrets::mask(text))
}

pub fn eprint_line(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", safe(text));
}

pub fn warn(effect: &str, cause: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "warning: {effect}: {}", safe(&cause.to_string()));
}

/// A reader that stops early, like `head`, does not change the exit code.
pub fn print(write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) -> Result<()> {
    // `Stdout` is line-buffered, and would scan all output for line ends.
    let file = std::io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let out = file.map(|file| BufWriter::with_capacity(1 << 16, file));
    match out.and_then(|mut out| write(&mut out).and_then(|()| out.flush())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error!(Io, "writing the result: {error}").caused_by(error))
        }
        _ => Ok(()),
    }
}
