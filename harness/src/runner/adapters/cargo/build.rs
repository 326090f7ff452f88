//! Builds a suite's test binaries, and finds out how cargo would start them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::variables::{self, Variables};
use super::{Capture, cargo_test, doc_tests, printed};
use crate::config::Suite;
use crate::runner::environment::Environment;
use crate::runner::progress::Progress;
use crate::supervisor::{self, Log, Process};
use harness_triage::error::{At, Result};

const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);
const LIBRARIES: [&str; 3] = ["lib", "rlib", "proc-macro"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TestBinary {
    /// The package, and the target unless it is the library. nextest names them alike.
    pub classname: String,
    pub file: PathBuf,
    pub package: PathBuf,
    /// The variables that cargo sets, except for the package's paths.
    pub variables: Variables,
    /// In a pack: whether the suite has doc tests too. Old packs lack this field.
    #[serde(default)]
    pub with_doc_tests: Option<bool>,
    /// The target runner from cargo's config, such as a sanitizer.
    #[serde(default)]
    pub runner: Vec<String>,
    /// With `harness = false` the binary has its own `main`, and is one test unless it lists cases.
    #[serde(default)]
    pub is_one_test: bool,
    /// For `LD_LIBRARY_PATH`. A pack does not store them.
    #[serde(skip)]
    pub library_dirs: Vec<PathBuf>,
}

pub struct Built {
    pub binaries: Vec<TestBinary>,
    pub doc_tests: Vec<doc_tests::DocTest>,
}

/// Builds the test binaries for a pack.
pub fn build(
    suite: &Suite,
    environment: &Environment,
    log: &Path,
    progress: &Progress,
) -> Result<Vec<TestBinary>> {
    let Built { mut binaries, doc_tests } = Builder { suite, environment, log }.build(progress)?;
    let with_doc_tests = Some(doc_tests.iter().any(|test| test.is_selected));
    binaries.iter_mut().for_each(|binary| binary.with_doc_tests = with_doc_tests);
    Ok(binaries)
}

/// Runs cargo for a suite, outside its tests.
pub struct Builder<'a> {
    pub suite: &'a Suite,
    pub environment: &'a Environment,
    pub log: &'a Path,
}

impl Builder<'_> {
    pub fn build(&self, progress: &Progress) -> Result<Built> {
        progress.busy(&format!("{}: building", self.suite.name()));
        if doc_tests::are_all(self.suite) {
            return Ok(Built { binaries: Vec::new(), doc_tests: doc_tests::list(self, &[])? });
        }
        let mut command = cargo_test(self.suite, self.environment)?;
        command.args(["--no-run", "--message-format=json-render-diagnostics"]);
        let messages =
            Vec::from_iter(self.stdout(&command)?.lines().flat_map(serde_json::from_str));
        // A library's doc tests do not depend on whether it has a test binary.
        let doc_tests =
            match super::has_all_targets(self.suite) && !libraries(&messages, true).is_empty() {
                true => doc_tests::list(self, &libraries(&messages, false))?,
                false => Vec::new(),
            };
        Ok(Built { binaries: self.binaries(&command, &messages)?, doc_tests })
    }

    fn stdout(&self, command: &Command) -> Result<String> {
        supervisor::standard_output(command, Log::new(self.log.to_owned()), BUILD_TIMEOUT)
    }

    /// Both streams of a cargo command, which must succeed.
    pub fn output(&self, cargo: &Command) -> Result<String> {
        let mut process = Process::start(cargo, Log::new(self.log.to_owned()), Capture::default())?;
        match process.wait(BUILD_TIMEOUT)? {
            exit if exit.code() == Some(0) => Ok(printed(&process)),
            exit => Err(process.explain(&format!("cargo {exit}"))),
        }
    }

    fn binaries(&self, build: &Command, messages: &[Value]) -> Result<Vec<TestBinary>> {
        let (command_lines, mut packages, mut binaries) =
            (self.command_lines()?, Vec::new(), Vec::new());
        let mut shared = variables::configured(build, self.environment)?;
        let program = self.environment.find("cargo").map(|file| file.display().to_string());
        shared.extend(program.map(|file| ("CARGO".into(), file)));
        // Tests of procedural macros link Rust's standard library dynamically. Without rustc on
        // PATH, only those tests fail, and they say why.
        let mut rustc = self.environment.program(Path::new("rustc"));
        let std_lib_dir = self.stdout(rustc.args(["--print", "target-libdir"]));
        for message in messages {
            let (Some(file), Some(manifest), Some(target), true) = (
                message["executable"].as_str().map(Path::new),
                message["manifest_path"].as_str(),
                message["target"]["name"].as_str(),
                message["profile"]["test"] == true,
            ) else {
                continue;
            };
            let package = self.package(manifest, &mut packages)?;
            let (name, manifest) =
                (package["name"].as_str().unwrap_or(target), Path::new(manifest));
            let (classname, section) = match message["target"]["kind"][0].as_str() {
                Some("test") => (format!("{name}::{target}"), "test"),
                Some(kind @ ("bin" | "bench" | "example")) => {
                    (format!("{name}::{kind}/{target}"), kind)
                }
                _ => (name.to_owned(), "lib"),
            };
            let runner = command_lines.iter().find_map(|words| {
                let is_match = |word: &String| Path::new(word).file_name() == file.file_name();
                Some(words[..words.iter().rposition(is_match)?].to_vec())
            });
            let unknown_runner =
                || error!(Runner, "cargo does not say how it would start {classname}");
            let own = [variables::of_build(message, messages), variables::of_package(&package)];
            let mut library_dirs = variables::library_dirs(file, messages);
            library_dirs.extend(std_lib_dir.iter().map(|dir| dir.trim().into()));
            binaries.push(TestBinary {
                runner: runner.ok_or_else(unknown_runner)?,
                classname,
                file: file.into(),
                package: manifest.parent().unwrap_or(manifest).to_owned(),
                variables: shared.clone().into_iter().chain(own.into_iter().flatten()).collect(),
                with_doc_tests: None,
                is_one_test: has_custom_harness(manifest, section, target)?,
                library_dirs,
            });
        }
        binaries.sort_by(|a, b| a.classname.cmp(&b.classname));
        Ok(binaries)
    }

    /// The command with which cargo would start each test binary. Only cargo knows which `runner`
    /// applies.
    fn command_lines(&self) -> Result<Vec<Vec<String>>> {
        let mut cargo = cargo_test(self.suite, self.environment)?;
        let output = self.output(cargo.args(["--no-run", "--verbose"]))?;
        let words = |line: &str| {
            let line = line.trim().strip_prefix("Executable `")?.strip_suffix('`')?;
            // cargo quotes the arguments, but not the program, whose path may have spaces.
            let ends = line.match_indices(' ').map(|(at, _)| at).chain([line.len()]);
            let end = ends.rev().find(|end| self.environment.find(&line[..*end]).is_ok());
            let (program, arguments) = line.split_at(end.or(line.find(' ')).unwrap_or(line.len()));
            Some([vec![program.to_owned()], shlex::split(arguments)?].concat())
        };
        Ok(output.lines().filter_map(words).collect())
    }

    /// The package's entry in `cargo metadata`. `known` caches the workspace's packages.
    fn package(&self, manifest: &str, known: &mut Vec<Value>) -> Result<Value> {
        let is_match = |package: &&Value| package["manifest_path"] == manifest;
        if !known.iter().any(|package| is_match(&package)) {
            let words = self.suite.runner_command();
            let is_cargo = |word: &String| Path::new(word).ends_with("cargo");
            let mut cargo = match words.iter().position(is_cargo) {
                Some(at) => {
                    let has_toolchain = words.get(at + 1).is_some_and(|word| word.starts_with('+'));
                    self.environment.command(&words[..=at + usize::from(has_toolchain)])?
                }
                None => self.environment.program(Path::new("cargo")),
            };
            cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
            let json = self.stdout(cargo.args(["--manifest-path", manifest]))?;
            let all: Value = serde_json::from_str(&json).at(Path::new(manifest))?;
            known.extend(all["packages"].as_array().into_iter().flatten().cloned());
        }
        let missing = || error!(InvalidData, "{manifest}: `cargo metadata` lacks it");
        known.iter().find(is_match).cloned().ok_or_else(missing)
    }
}

/// The crate names of the local libraries that have `doctest` set to `has_doc_tests`.
fn libraries(messages: &[Value], has_doc_tests: bool) -> Vec<String> {
    let is_match = |message: &&Value| {
        let mut kinds = message["target"]["kind"].as_array().into_iter().flatten();
        message["package_id"].as_str().is_some_and(|id| id.contains("path+file:"))
            && message["target"]["doctest"] == has_doc_tests
            && kinds.any(|kind| LIBRARIES.iter().any(|library| kind == library))
    };
    let names = messages.iter().filter(is_match).filter_map(|own| own["target"]["name"].as_str());
    names.map(|name| name.replace('-', "_")).collect()
}

fn has_custom_harness(manifest: &Path, section: &str, target: &str) -> Result<bool> {
    let table: toml::Table = crate::files::read(manifest)?.parse().at(manifest)?;
    let is_named =
        |own: &&toml::Value| own.get("name").and_then(toml::Value::as_str) == Some(target);
    let declared = table
        .get(section)
        .and_then(|found| found.as_array().map_or(Some(found), |all| all.iter().find(is_named)));
    Ok(declared.and_then(|declared| declared.get("harness")?.as_bool()) == Some(false))
}
