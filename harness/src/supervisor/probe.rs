//! A probe is a child harness that loads a driver or a library. It answers with JSON on its last
//! line, since the loaded code may print too.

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
