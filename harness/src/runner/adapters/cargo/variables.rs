//! The variables that cargo gives a test as it runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use cargo_config2::{Config, ResolveOptions};
use serde_json::Value;

use crate::runner::adapters::values_of;
use crate::runner::environment::Environment;
use crate::supervisor::{because, variable};
use harness_triage::error::{At, Result};

pub type Variables = BTreeMap<String, String>;

/// The fields of `cargo metadata` that are variables.
const FIELDS: &str =
    "name version authors description homepage repository license license_file readme rust_version";

/// The `CARGO_PKG_*` variables. `package` is an entry of `cargo metadata`.
pub fn of_package(package: &Value) -> Variables {
    let field = |name: &str| match &package[name] {
        Value::Array(all) => all.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(":"),
        one => one.as_str().unwrap_or_default().to_owned(),
    };
    let version = field("version");
    let version = version.split('+').next().unwrap_or_default();
    let (numbers, pre) = version.split_once('-').unwrap_or((version, ""));
    let parts = ["MAJOR", "MINOR", "PATCH", "PRE"].into_iter().zip(numbers.split('.').chain([pre]));
    let parts = parts.map(|(name, part)| (format!("CARGO_PKG_VERSION_{name}"), part.to_owned()));
    let variable = |name: &str| (format!("CARGO_PKG_{}", name.to_uppercase()), field(name));
    FIELDS.split(' ').map(variable).chain(parts).collect()
}

/// The build script's variables, and for an integration test the `CARGO_BIN_EXE_*` variables.
pub fn of_build(test: &Value, messages: &[Value]) -> Variables {
    let is_integration = matches!(test["target"]["kind"][0].as_str(), Some("test" | "bench"));
    let (mut variables, text) =
        (Variables::new(), |value: &Value| value.as_str().map(str::to_owned));
    for message in messages.iter().filter(|message| message["package_id"] == test["package_id"]) {
        let set = message["env"].as_array().into_iter().flatten();
        variables.extend(set.filter_map(|pair| text(&pair[0]).zip(text(&pair[1]))));
        variables.extend(text(&message["out_dir"]).map(|dir| ("OUT_DIR".into(), dir)));
        let target = &message["target"];
        if is_integration && target["kind"][0] == "bin" && message["profile"]["test"] == false {
            let name = text(&target["name"]).map(|name| format!("CARGO_BIN_EXE_{name}"));
            variables.extend(name.zip(text(&message["executable"])));
        }
    }
    variables
}

/// The directories in which the loader looks for the libraries of the test binary `file`, in order.
pub fn library_dirs(file: &Path, messages: &[Value]) -> Vec<PathBuf> {
    let Some(profile) = file.ancestors().nth(2) else { return Vec::new() };
    let linked = messages.iter().filter_map(|message| message["linked_paths"].as_array()).flatten();
    let without_kind = |path: &str| match path.split_once('=') {
        Some((kind, dir)) if !kind.contains('/') => PathBuf::from(dir),
        _ => path.into(),
    };
    // Like cargo, leave out system directories, so that they hide none of the built libraries.
    let built =
        linked.filter_map(Value::as_str).map(without_kind).filter(|own| own.starts_with(profile));
    built.chain([profile.to_owned(), profile.join("deps")]).collect()
}

/// The `[env]` of cargo's config files, and of the `--config` options of `cargo`.
pub fn configured(cargo: &Command, environment: &Environment) -> Result<Variables> {
    let own = environment.variables.iter().map(|(name, value)| (name.into(), value.clone()));
    let options = ResolveOptions::default().env(std::env::vars_os().chain(own));
    let files = Config::load_with_options(&environment.dir, options).at(&environment.dir)?;
    let mut settings = BTreeMap::new();
    for (name, set) in files.env {
        let value = set.value.to_string_lossy().into_owned();
        settings.insert(name, Setting { value, is_forced: set.force, ..Setting::default() });
    }
    let words: Vec<_> = cargo.get_args().map(|word| word.to_string_lossy().into_owned()).collect();
    for given in values_of("--config", &words) {
        let file = environment.dir.join(given);
        let (text, base) = match file.is_file() {
            true => (crate::files::read(&file)?, file.ancestors().nth(2).unwrap_or(&file)),
            false => (given.to_owned(), &*environment.dir),
        };
        let table: toml::Table = text.parse().map_err(because(&format!("--config {given}")))?;
        let entries = table.get("env").and_then(toml::Value::as_table);
        for (name, written) in entries.into_iter().flatten() {
            settings.entry(name.clone()).or_default().update(written, base);
        }
    }
    settings.retain(|name, set| set.is_forced || variable(cargo, name).is_none());
    let resolved = |set: Setting| match set.is_relative {
        true => set.base.join(set.value).display().to_string(),
        false => set.value,
    };
    Ok(settings.into_iter().map(|(name, set)| (name, resolved(set))).collect())
}

/// An entry of `[env]`, whose fields can come from several options.
#[derive(Default)]
struct Setting {
    value: String,
    base: PathBuf,
    is_forced: bool,
    is_relative: bool,
}

impl Setting {
    fn update(&mut self, written: &toml::Value, base: &Path) {
        if let Some(value) = written.get("value").unwrap_or(written).as_str() {
            (self.value, self.base) = (value.to_owned(), base.to_owned());
        }
        let flag = |name| written.get(name).and_then(toml::Value::as_bool);
        self.is_forced = flag("force").unwrap_or(self.is_forced);
        self.is_relative = flag("relative").unwrap_or(self.is_relative);
    }
}
