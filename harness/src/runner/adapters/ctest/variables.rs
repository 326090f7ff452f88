//! A test's ENVIRONMENT and ENVIRONMENT_MODIFICATION.

use std::ffi::OsString;
use std::process::Command;

use foldhash::HashMap;

use super::listing::Test;
use crate::supervisor::{set_variable, variable};
use harness_triage::error::Result;

pub fn apply(test: &Test, command: &mut Command) -> Result<()> {
    command.env("CTEST_INTERACTIVE_DEBUG_MODE", "1");
    command.envs(test.config.iter().map(|config| ("CMAKE_CONFIG_TYPE", config)));
    for assignment in test.list("ENVIRONMENT").filter(|assignment| !assignment.is_empty()) {
        let (name, value) = assignment.split_once('=').unzip();
        set_variable(command, name.unwrap_or(assignment), value);
    }
    let mut unmodified = HashMap::default();
    for change in test.list("ENVIRONMENT_MODIFICATION") {
        let unknown = || error!(Runner, "{change:?} in ENVIRONMENT_MODIFICATION is not understood");
        let (name, rest) = change.split_once('=').ok_or_else(unknown)?;
        let (operation, operand) = rest.split_once(':').ok_or_else(unknown)?;
        let old = variable(command, name);
        let original = unmodified.entry(name).or_insert(old.clone());
        let (old, operand) = (old.unwrap_or_default(), OsString::from(operand));
        let value = match operation {
            "reset" => original.clone(),
            "set" => Some(operand),
            "unset" => None,
            _ => {
                let (kind, end) = operation.rsplit_once('_').ok_or_else(unknown)?;
                let separator = match kind {
                    "string" => "",
                    "path_list" => ":",
                    "cmake_list" => ";",
                    _ => return Err(unknown()),
                };
                let separator = OsString::from(if old.is_empty() { "" } else { separator });
                match end {
                    "append" => Some([old, operand].join(&separator)),
                    "prepend" => Some([operand, old].join(&separator)),
                    _ => return Err(unknown()),
                }
            }
        };
        set_variable(command, name, value);
    }
    Ok(())
}
