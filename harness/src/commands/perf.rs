//! Chooses the `perf` suites to run, or makes one from a benchmark's command line.

use std::path::Path;

use serde_json::json;

use crate::config::{Config, Runner, Tolerance};
use harness_triage::duration::Time;
use harness_triage::error::{At, Result};
use harness_triage::secrets::mask;
use harness_triage::text::{digest, suggest};

pub struct Options {
    pub suite: Option<String>,
    pub tolerance: Option<Tolerance>,
    pub rounds: Option<usize>,
    pub timeout: Option<Time>,
}

/// The names of the selected `perf` suites, and a scope that contains them all.
pub fn select_suites(config: &Config, wanted: Option<&str>) -> Result<(String, Vec<String>)> {
    let all: Vec<_> = config.suites.iter().filter(|suite| suite.kind == Runner::Perf).collect();
    let is_wanted = |name: &str| wanted.is_none_or(|wanted| wanted == name);
    let suites: Vec<_> = all.iter().filter(|suite| is_wanted(suite.name())).collect();
    let Some(first) = suites.first() else {
        if let Some(name) = wanted.filter(|_| !all.is_empty()) {
            let advice = suggest(name, all.iter().map(|suite| suite.name()));
            bail!(Usage, "there is no perf suite {name:?}; {advice}");
        }
        bail!(Usage, "the config has no suite of the kind `perf`; give a benchmark after --");
    };
    let is_shared =
        |scope: &&str| suites.iter().all(|suite| suite.scope_names().any(|own| own == *scope));
    let no_common_scope =
        || error!(Usage, "the perf suites have no scope in common; choose with --suite");
    let scope = first.scope_names().find(is_shared).ok_or_else(no_common_scope)?;
    Ok((scope.into(), suites.iter().map(|suite| suite.name().into()).collect()))
}

/// Writes a config for the benchmark to the cache, so that the run can be repeated and resumed.
/// The file has the benchmark's secrets masked.
pub fn write_config(
    options: &Options,
    command: &[String],
    library: &Path,
    project: Option<&Config>,
) -> Result<Config> {
    let absolute = |path: &Path| -> Result<String> {
        let absolute = std::path::absolute(path).at(path)?;
        Ok(absolute.to_str().ok_or("this path is not UTF-8").at(path)?.to_owned())
    };
    let cache = Config::cache(project);
    let mut suite = json!({
        "name": options.suite.as_deref().unwrap_or("perf"),
        "kind": "perf",
        "dir": absolute(Path::new("."))?,
        "command": Vec::from_iter(command.iter().map(|word| mask(word))),
        "library": absolute(library)?,
        "perf": {"whole": false},
    });
    if let Some(Tolerance(fraction)) = options.tolerance {
        suite["perf"]["tolerance"] = json!(format!("{}%", fraction * 100.0));
    }
    if let Some(rounds) = options.rounds {
        suite["perf"]["rounds"] = json!(rounds);
    }
    if let Some(Time(limit)) = options.timeout {
        suite["timeout"] = json!(humantime::format_duration(limit).to_string());
    }
    let history = absolute(&Config::history(project))?;
    let mut config = json!({"cache": absolute(&cache)?, "history": history, "suite": [suite]});
    if let Some(known) = project.and_then(|project| project.known.as_ref()) {
        config["known"] = json!(absolute(known)?);
    }
    let text = toml::to_string(&config).map_err(|why| error!(Usage, "{why}").caused_by(why))?;
    let file = cache.join(format!("perf-{}.toml", digest([&text])));
    std::fs::create_dir_all(&cache).and_then(|()| std::fs::write(&file, text)).at(&file)?;
    let mut config = Config::load(Some(&file))?;
    config.suites[0].command = Some(command.to_vec());
    Ok(config)
}
