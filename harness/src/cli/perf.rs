//! `perf`: a `run` of the config's `perf` suites, or of one that the command line describes.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::inputs::FactArgs;
use super::output::Exit;
use super::run::{RunCommand, SelectionArgs};
use super::triage::TriageArgs;
use crate::config::{Config, Runner, Tolerance, parse_rounds};
use harness_triage::duration::Time;
use harness_triage::error::{At, Result};
use harness_triage::text::{digest, suggest};

const USUAL_NAME: &str = "perf";

#[derive(Args)]
pub struct PerfCommand {
    /// The library to compare with [default: the suite's]
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// The libraries to judge, the oldest first [default: the suite's]
    #[arg(long = "candidate", value_name = "PATH", num_args = 1..)]
    candidates: Vec<PathBuf>,
    /// Of the config's perf suites, only this one. With a benchmark, its name [default: perf]
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// How much slower a point may be [default: 5%]
    #[arg(long, value_name = "PERCENT")]
    tolerance: Option<Tolerance>,
    /// The most times that each library is measured [default: 40]
    #[arg(long, value_name = "N", value_parser = parse_rounds)]
    rounds: Option<usize>,
    /// For each start of the benchmark [default: 10m]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
    /// Show one GPU to the benchmark as N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    virtual_gpus: Option<u8>,
    /// The run folder, which must be new or empty [default: a new one in the cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    given: FactArgs,
    /// `comm-bench run …`, or a program of nccl-tests [default: the config's perf suites]
    #[arg(last = true, value_name = "BENCHMARK", requires_all = ["baseline", "candidates"])]
    benchmark: Vec<String>,
    #[command(flatten, next_help_heading = "Judging")]
    triage: TriageArgs,
}

impl PerfCommand {
    pub fn execute(mut self) -> Result<Exit> {
        self.triage.reports.prepare()?;
        let mut selection = SelectionArgs::default();
        if self.benchmark.is_empty() {
            self.check_without_benchmark()?;
            let (scope, suites) = self.suites_of(self.triage.config.load()?)?;
            (selection.scope, selection.suites) = (Some(scope), suites);
        } else {
            self.triage.config = self.write_config()?.into();
        }
        (selection.baseline, selection.libraries) = (self.baseline, self.candidates);
        selection.virtual_gpus = self.virtual_gpus;
        RunCommand::of(selection, self.out, self.given, self.triage).execute()
    }

    fn check_without_benchmark(&self) -> Result<()> {
        if let Some(path) = self.candidates.iter().skip(1).find(|path| !path.exists()) {
            return Err("there is no such library; a benchmark goes after --").at(path);
        }
        let settings = [
            ("tolerance", self.tolerance.is_some(), "[suite.perf]"),
            ("rounds", self.rounds.is_some(), "[suite.perf]"),
            ("timeout", self.timeout.is_some(), "[[suite]]"),
        ];
        match settings.into_iter().find(|(_, is_given, _)| *is_given) {
            Some((name, _, table)) => Err(error!(
                Usage,
                "--{name} is for a benchmark after --; a suite has `{name}` in its {table}"
            )),
            None => Ok(()),
        }
    }

    /// The names of the selected `perf` suites, and a scope that contains them all.
    fn suites_of(&self, config: &Config) -> Result<(String, Vec<String>)> {
        let all: Vec<_> = config.suites.iter().filter(|suite| suite.kind == Runner::Perf).collect();
        let is_wanted = |name: &str| self.suite.as_ref().is_none_or(|wanted| wanted == name);
        let suites: Vec<_> = all.iter().filter(|suite| is_wanted(suite.name())).collect();
        let Some(first) = suites.first() else {
            match &self.suite {
                Some(name) if !all.is_empty() => {
                    let advice = suggest(name, all.iter().map(|suite| suite.name()));
                    bail!(Usage, "there is no perf suite {name:?}; {advice}")
                }
                _ => bail!(
                    Usage,
                    "the config has no suite of the kind `perf`; give a benchmark after --"
                ),
            }
        };
        let is_shared =
            |scope: &&str| suites.iter().all(|suite| suite.scope_names().any(|own| own == *scope));
        let apart =
            || error!(Usage, "the perf suites have no scope in common; choose with --suite");
        let scope = first.scope_names().find(is_shared).ok_or_else(apart)?;
        Ok((scope.into(), suites.iter().map(|suite| suite.name().into()).collect()))
    }

    /// Writes a config for the benchmark to the cache, so that the run can be repeated and resumed.
    /// The file has the benchmark's secrets masked.
    fn write_config(&self) -> Result<Config> {
        let project = self.triage.config.load_if_any()?;
        let absolute = |path: &Path| std::path::absolute(path).at(path);
        let text_of = |path: &Path| -> Result<String> {
            Ok(absolute(path)?.to_str().ok_or("this path is not UTF-8").at(path)?.to_owned())
        };
        let cache = Config::cache(project);
        let mut suite = json!({
            "name": self.suite.as_deref().unwrap_or(USUAL_NAME),
            "kind": "perf",
            "dir": text_of(Path::new("."))?,
            "command": Vec::from_iter(self.benchmark.iter().map(|word| harness_triage::secrets::hide(word))),
            "library": text_of(&self.candidates[0])?,
            "perf": {"whole": false},
        });
        if let Some(Tolerance(fraction)) = self.tolerance {
            suite["perf"]["tolerance"] = json!(format!("{}%", fraction * 100.0));
        }
        if let Some(rounds) = self.rounds {
            suite["perf"]["rounds"] = json!(rounds);
        }
        if let Some(Time(limit)) = self.timeout {
            suite["timeout"] = json!(humantime::format_duration(limit).to_string());
        }
        let history = text_of(&Config::history(project))?;
        let mut config = json!({"cache": text_of(&cache)?, "history": history, "suite": [suite]});
        if let Some(known) = project.and_then(|project| project.known.as_ref()) {
            config["known"] = json!(text_of(known)?);
        }
        let text = toml::to_string(&config).map_err(|why| error!(Usage, "{why}").caused_by(why))?;
        let file = cache.join(format!("perf-{}.toml", digest([&text])));
        std::fs::create_dir_all(&cache).and_then(|()| std::fs::write(&file, text)).at(&file)?;
        let mut config = Config::load(Some(&file))?;
        config.suites[0].command = Some(self.benchmark.clone());
        Ok(config)
    }
}
