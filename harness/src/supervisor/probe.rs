//! How a copy of the harness that has loaded a driver or a library gives its answer: as JSON on the
//! last line, since what it loaded may print too.

use std::io::Write;

use harness_triage::error::Result;

pub fn write(out: &mut dyn Write, answer: &serde_json::Value) -> std::io::Result<()> {
    writeln!(out, "\n{answer}")
}

pub fn read<T: serde::de::DeserializeOwned>(output: &str) -> Result<T> {
    serde_json::from_str(output.lines().last().unwrap_or_default())
        .map_err(|error| error!(Runner, "{error}").caused_by(error))
}

/// An error crosses the process boundary as its message.
pub type Reply<T> = Result<T, String>;
