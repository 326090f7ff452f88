//! Builds commands from a config: placeholders, variables and the working directory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Captures;

use super::adapters::env_filters;
use crate::config::PLACEHOLDER;
use crate::supervisor::{prepend_path, set_variable};
use harness_triage::error::Result;

/// Appends `command` to `launcher`, with its working directory and variables.
pub fn with_launcher(mut launcher: Command, command: &Command) -> Command {
    launcher.arg(command.get_program()).args(command.get_args());
    if let Some(dir) = command.get_current_dir() {
        launcher.current_dir(dir);
    }
    for (name, value) in command.get_envs() {
        set_variable(&mut launcher, name, value);
    }
    launcher
}

#[derive(Clone)]
pub struct Environment {
    pub dir: PathBuf,
    pub placeholders: BTreeMap<String, PathBuf>,
    pub variables: BTreeMap<String, OsString>,
}

impl Environment {
    /// Braces around anything but a placeholder's name are plain text.
    pub fn expand(&self, word: &str) -> String {
        if !word.contains('{') {
            return word.to_owned();
        }
        let value = |found: &Captures| match self.placeholders.get(&found[1]) {
            Some(path) => path.display().to_string(),
            None => found[0].to_owned(),
        };
        PLACEHOLDER.replace_all(word, value).into_owned()
    }

    pub fn expand_all(&self, words: &[String]) -> Vec<String> {
        words.iter().map(|word| self.expand(word)).collect()
    }

    /// Adds a placeholder, and substitutes it in the variables, which are already expanded.
    pub fn add_late_placeholder(&mut self, name: &str, value: &Path) {
        self.placeholders.insert(name.to_owned(), value.to_owned());
        let (placeholder, value) = (format!("{{{name}}}"), value.to_string_lossy());
        for variable in self.variables.values_mut() {
            if let Some(text) = variable.to_str() {
                *variable = text.replace(&placeholder, &value).into();
            }
        }
    }

    pub fn variable(&self, name: &str) -> Option<OsString> {
        self.variables.get(name).cloned().or_else(|| std::env::var_os(name))
    }

    /// Puts `dir` first in a variable like PATH.
    pub fn prepend(&mut self, variable: &str, dir: &Path) {
        self.variables.insert(variable.to_owned(), prepend_path(dir, self.variable(variable)));
    }

    /// The path of the program that a command's first word names.
    pub fn find(&self, word: &str) -> Result<PathBuf> {
        let (program, path) = (self.expand(word), self.variable("PATH"));
        which::which_in(&program, path, &self.dir).map_err(|_| match program.contains('/') {
            true => error!(Runner, "{program} is not a program"),
            false => error!(Runner, "{program} is not on PATH"),
        })
    }

    pub fn program(&self, program: &Path) -> Command {
        // A bare name is looked up on PATH, and a path is relative to the working directory.
        let is_path = program.components().count() > 1;
        let mut command =
            Command::new(if is_path { self.dir.join(program) } else { program.to_owned() });
        self.apply_to(command.current_dir(&self.dir));
        command
    }

    /// Sets the variables on `command`, and removes inherited ones that would deselect tests.
    pub fn apply_to(&self, command: &mut Command) {
        for (name, rest) in env_filters::narrowing() {
            set_variable(command, name, rest.as_ref());
        }
        command.envs(&self.variables);
    }

    pub fn command(&self, words: &[String]) -> Result<Command> {
        let (program, arguments) =
            words.split_first().ok_or_else(|| error!(Runner, "a command is empty"))?;
        if !self.dir.is_dir() {
            bail!(Runner, "{} is not a folder", self.dir.display());
        }
        let mut command = self.program(Path::new(&self.expand(program)));
        command.args(self.expand_all(arguments));
        Ok(command)
    }
}
