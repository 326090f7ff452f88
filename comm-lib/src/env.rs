//! Where a setting's text comes from: the environment, or else NCCL's configuration files.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::Error;
use crate::os::{fork::PerProcess, leading_integer};

const SYSTEM_FILE: &str = "/etc/nccl.conf";

/// The value of a setting. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let from_environment = std::env::var_os(name).map(|text| text.to_string_lossy().into_owned());
    let value = from_environment.or_else(|| from_files(name))?.trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Whether `text` is 1 or 0. NCCL ignores any other value of such a variable.
pub fn switch(text: &str) -> Option<bool> {
    leading_integer(text).filter(|number| matches!(number, 0 | 1)).map(|number| number == 1)
}

pub(crate) fn invalid_setting(name: &str, value: &str, why: impl std::fmt::Display) -> Error {
    Error::argument(format!("{name}={value:?}: {why}"))
}

/// Each file is read once, since it may be on a file server.
fn from_files(name: &str) -> Option<String> {
    static FILES: PerProcess<HashMap<PathBuf, HashMap<String, String>>> = PerProcess::new();
    let path = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let users_file = path("NCCL_CONF_FILE").or_else(|| Some(path("HOME")?.join(".nccl.conf")));
    let mut files = FILES.lock();
    users_file.into_iter().chain([SYSTEM_FILE.into()]).find_map(|path| {
        // As in NCCL, a file that cannot be read has no settings.
        let read = |path: &PathBuf| parse(&std::fs::read(path).unwrap_or_default());
        files.entry(path).or_insert_with_key(read).get(name).cloned()
    })
}

/// Lines of `NAME=value`. The first for a name holds.
fn parse(bytes: &[u8]) -> HashMap<String, String> {
    let text = String::from_utf8_lossy(bytes);
    let lines = text.trim_start_matches('\u{feff}').lines().rev();
    let settings = lines.filter_map(|line| line.split_once('='));
    settings.map(|(name, value)| (name.trim().to_owned(), value.to_owned())).collect()
}
