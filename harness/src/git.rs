//! Asks git about a checkout.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::error::Result;
use crate::process::{self, Log};

const LIMIT: Duration = Duration::from_secs(30);

/// What `git WORDS` prints in `checkout`, without the last line end.
pub fn output(checkout: &Path, words: &[&str]) -> Result<String> {
    let mut git = Command::new("git");
    git.args(words).current_dir(checkout).env("GIT_OPTIONAL_LOCKS", "0");
    let output = process::standard_output(&git, Log::new("/dev/null".into()), LIMIT)?;
    Ok(output.trim_end().to_owned())
}
