//! A command's environment.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

/// A value like PATH's, with `dir` first.
pub fn prepend_path(dir: &Path, rest: Option<OsString>) -> OsString {
    let mut value = dir.as_os_str().to_owned();
    if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
        value.push(":");
        value.push(rest);
    }
    value
}

/// The value that `command` would see.
pub fn variable(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(own, _)| *own == name) {
        Some((_, value)) => value.map(Into::into),
        None => std::env::var_os(name),
    }
}

/// With `None`, removes the variable, so that the command does not inherit it either.
pub fn set_variable(
    command: &mut Command,
    name: impl AsRef<OsStr>,
    value: Option<impl AsRef<OsStr>>,
) {
    match value {
        Some(value) => command.env(name, value),
        None => command.env_remove(name),
    };
}
