//! Builds a suite's test binaries, and finds out how cargo would start them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cargo_config2::{Config, ResolveOptions};
use serde::{Deserialize, Serialize};

use super::{arguments, cargo_test};
use crate::config::Suite;
use crate::error::{At, Result};
use crate::process::{self, Log};
use crate::run::adapters::values_of;
use crate::run::environment::Environment;
use crate::run::progress::Progress;

const LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TestBinary {
    /// The package, and the target unless it is the library. nextest names them alike.
    pub classname: String,
    pub file: PathBuf,
    pub package: PathBuf,
    /// Those of the variables that cargo sets which can be known from outside.
    pub variables: BTreeMap<String, String>,
    pub has_doc_tests: bool,
    /// What cargo's config puts before it, such as a sanitizer.
    #[serde(default)]
    pub runner: Vec<String>,
    /// With `harness = false` it has a `main` of its own, and is one test.
    #[serde(default)]
    pub is_one_test: bool,
}

pub fn build(
    suite: &Suite,
    environment: &Environment,
    log: &Path,
    progress: &Progress,
) -> Result<Vec<TestBinary>> {
    progress.busy(&format!("{}: building", suite.name()));
    let mut cargo = cargo_test(suite, environment)?;
    cargo.args(["--no-run", "--message-format=json-render-diagnostics"]);
    let messages = process::standard_output(&cargo, Log::new(log.to_owned()), LIMIT)?;
    let configured = configured(suite, environment).at(&environment.folder)?;
    let mut binaries = Vec::new();
    for line in messages.lines() {
        let message: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
        let (Some(file), Some(manifest), Some(target), true) = (
            message["executable"].as_str(),
            message["manifest_path"].as_str().map(Path::new),
            message["target"]["name"].as_str(),
            message["profile"]["test"] == true,
        ) else {
            continue;
        };
        let table: toml::Table = crate::text::read(manifest)?.parse().at(manifest)?;
        let package = table
            .get("package")
            .and_then(|package| package.get("name")?.as_str())
            .unwrap_or(target);
        let (classname, section) = match message["target"]["kind"][0].as_str() {
            Some("test") => (format!("{package}::{target}"), "test"),
            Some(kind @ ("bin" | "bench" | "example")) => {
                (format!("{package}::{kind}/{target}"), kind)
            }
            _ => (package.to_owned(), "lib"),
        };
        let is_named =
            |own: &&toml::Value| own.get("name").and_then(toml::Value::as_str) == Some(target);
        let declared = table.get(section).and_then(|found| {
            found.as_array().map_or(Some(found), |all| all.iter().find(is_named))
        });
        let version = message["package_id"].as_str().and_then(|id| id.rsplit(['@', '#']).next());
        let own = [("CARGO_PKG_NAME", package), ("CARGO_PKG_VERSION", version.unwrap_or_default())];
        let mut binary = TestBinary {
            classname,
            file: file.into(),
            has_doc_tests: message["target"]["doctest"] == true,
            package: manifest.parent().unwrap_or(manifest).to_owned(),
            is_one_test: declared.and_then(|declared| declared.get("harness")?.as_bool())
                == Some(false),
            ..configured.clone()
        };
        binary.variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        binaries.push(binary);
    }
    binaries.sort_by(|a, b| a.classname.cmp(&b.classname));
    Ok(binaries)
}

/// The runner and the variables that cargo's config gives every test.
fn configured(
    suite: &Suite,
    environment: &Environment,
) -> std::result::Result<TestBinary, cargo_config2::Error> {
    let own = environment.variables.iter().map(|(name, value)| (name.into(), value.clone()));
    let variables: BTreeMap<_, _> = std::env::vars_os().chain(own).collect();
    let mut options = ResolveOptions::default().env(variables.clone());
    if let Ok(rustc) = environment.find("rustc") {
        options = options.rustc(cargo_config2::PathAndArgs::new(rustc));
    }
    let config = Config::load_with_options(&environment.folder, options)?;
    let named = values_of("--target", arguments(suite).0);
    let targets = config.build_target_for_config(named.map(|word| environment.expand(word)))?;
    let runner = targets.first().map(|target| config.runner(target)).transpose()?.flatten();
    let runner =
        runner.into_iter().flat_map(|runner| [runner.path.into()].into_iter().chain(runner.args));
    let applied = config
        .env
        .iter()
        .filter(|(name, set)| set.force || !variables.contains_key(std::ffi::OsStr::new(name)));
    Ok(TestBinary {
        runner: runner.map(|word| word.to_string_lossy().into_owned()).collect(),
        variables: applied
            .map(|(name, set)| (name.clone(), set.value.to_string_lossy().into_owned()))
            .collect(),
        ..TestBinary::default()
    })
}
