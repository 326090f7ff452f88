//! Checks that this node has what a run needs. It runs no set-up step and no test.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

use crate::config::{Config, FactSource, Suite, Variant};
use crate::files::display_path;
use crate::runner::{Environment, Node, Progress, Settings, Setup, oldest_supported};
use crate::store::list_file;
use crate::supervisor::{self, CommandOutput, Log};
use harness_triage::error::{At, Error, Result};
use harness_triage::known::version;
use harness_triage::text::counted;

const PATIENCE: Duration = Duration::from_secs(60);
const LEAST_SPACE: u64 = 100 << 20;

/// Serialised, it is the output of `--format json`.
#[derive(Default, Serialize, JsonSchema)]
pub struct Diagnosis {
    pub version: u32,
    pub in_place: IndexSet<String>,
    /// Missing things that a run can do without, or that set-up may provide.
    pub notes: IndexSet<String>,
    pub missing: IndexSet<String>,
}

pub fn examine(config: &Config, suites: &[&Suite], lists: &[PathBuf]) -> Result<Diagnosis> {
    let mut found = Diagnosis { version: 1, ..Diagnosis::default() };
    found.note(cache(&config.cache), false);
    for path in lists {
        let loaded = list_file::load(path)
            .map_err(|error| Error::new(error.kind, error.to_string().replace('\n', "; ")));
        found.note(
            loaded.map(|list| {
                format!("{}: {} listed", display_path(path), counted(list.by_key().len(), "key"))
            }),
            false,
        );
    }
    if let Err(error) = crate::git::head(&config.root) {
        found.notes.insert(format!("shards, stages, packs and resumes need git, and {error}"));
    }
    let node = Node::inspect("/dev/null".into());
    if node.gpu_count() > 0 && suites.iter().any(|suite| suite.may_use_gpus()) {
        let unhealthy = node.unhealthy_among(&Vec::from_iter(0..node.gpu_count()))?;
        let well = counted(node.gpu_count() - unhealthy.len(), "working GPU");
        found.in_place.insert(format!("{well}: {}", node.facts.get("gpu").map_or("", |name| name)));
        found.missing.extend(unhealthy.into_iter().map(|(_, why)| why));
    }
    let progress = Progress::new();
    let setup = Setup::new(config, None, PathBuf::new(), &progress);
    for variant in suites.iter().flat_map(|suite| suite.variants()) {
        found.hardware(&node, &variant);
        found.programs(config, &variant, setup.environment(&variant, None));
    }
    progress.clear();
    Ok(found)
}

fn cache(dir: &Path) -> Result<String> {
    let probe = || {
        std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir)).at(dir)?;
        rustix::fs::statvfs(dir).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)).at(dir)
    };
    let free = probe()
        .map_err(|error| error!(Setup, "the cache cannot be written: {error}").caused_by(error))?;
    let said =
        format!("the cache, {}, has {} free", display_path(dir), indicatif::BinaryBytes(free));
    if free < LEAST_SPACE { Err(error!(Io, "{said}")) } else { Ok(said) }
}

impl Diagnosis {
    fn note(&mut self, checked: Result<String>, may_come: bool) {
        match checked.map_err(|lack| harness_triage::secrets::hide(&lack.to_string())) {
            Ok(fact) => self.in_place.insert(fact),
            Err(lack) if may_come => self.notes.insert(format!("{lack}; set-up may bring it")),
            Err(lack) => self.missing.insert(lack),
        };
    }

    fn hardware(&mut self, node: &Node, variant: &Variant) {
        let facts = node.facts.clone().into_iter().chain(variant.written_facts()).collect();
        let whole = Settings::of(variant.suite, &facts, None).gpus;
        let for_some = variant
            .suite
            .overrides
            .iter()
            .filter(|rule| rule.tests.is_some() && rule.when.fits(&facts));
        let wanted =
            [("", whole)].into_iter().chain(for_some.map(|rule| (", in part,", rule.gpus)));
        let mut lacks = wanted.filter_map(|(part, gpus)| Some((part, node.grant(gpus).err()?)));
        let Some((part, lack)) = lacks.next() else { return };
        match variant.suite.optional && !lack.is_unhealthy {
            true => self
                .notes
                .insert(format!("{}{part} would be left out: {}", variant.label, lack.reason)),
            false => {
                self.missing.insert(format!("{}{part} cannot run: {}", variant.label, lack.reason))
            }
        };
    }

    fn programs(&mut self, config: &Config, variant: &Variant, mut environment: Environment) {
        let suite = variant.suite;
        // A step can make any file, but only one with `path` can put a program on PATH.
        let (mut may_add_files, mut may_add_programs) = (suite.source.is_some(), false);
        let about = |checked: Result<String>| {
            checked.map_err(|lack| error!(Setup, "{}: {lack}", variant.label))
        };
        if suite.source.is_some() {
            self.note(about(find("git", &environment)), false);
        }
        let mut look_for =
            |words: &[String], environment: &Environment, (files, programs): (bool, bool)| {
                let Some(program) = words.first().map(|word| environment.expand(word)) else {
                    return true;
                };
                let found = find(&program, environment);
                let is_there = found.is_ok();
                self.note(about(found), if program.contains('/') { files } else { programs });
                is_there
            };
        for step in suite.setup.iter().filter_map(|name| config.step(name.get_ref())) {
            if step.check.as_ref().is_some_and(|check| output(check, &environment).is_ok()) {
                continue;
            }
            for words in &step.run {
                look_for(words, &environment, (may_add_files, may_add_programs));
                may_add_files = true;
            }
            if let Some(dir) = &step.path {
                environment.prepend("PATH", &config.root.join(environment.expand(dir)));
                may_add_programs = true;
            }
        }
        let dir = config.root.join(environment.expand(&suite.dir.to_string_lossy()));
        let has_dir = suite.source.is_none() && dir.is_dir();
        environment.dir = if has_dir { dir.clone() } else { config.root.clone() };
        for (name, value) in &suite.env {
            environment.variables.insert(name.clone(), environment.expand(value).into());
        }
        let facts = suite.facts.values().filter_map(|source| match source {
            FactSource::Command(words) => Some(words),
            FactSource::Value(_) => None,
        });
        for words in facts.chain(&suite.list).chain([&suite.launcher]) {
            look_for(words, &environment, (may_add_files, may_add_programs));
        }
        if look_for(&suite.runner_command(), &environment, (may_add_files, may_add_programs)) {
            release(suite, &environment)
                .into_iter()
                .for_each(|checked| self.note(about(checked), may_add_programs));
        }
        if !has_dir && suite.source.is_none() {
            self.note(
                about(Err(error!(Setup, "there is no folder {}", display_path(&dir)))),
                may_add_files,
            );
        }
    }
}

fn find(program: &str, environment: &Environment) -> Result<String> {
    environment.find(program).map(|file| format!("{program} is {}", file.display()))
}

fn output(words: &[String], environment: &Environment) -> Result<String> {
    supervisor::standard_output(
        &environment.command(words)?,
        Log::new("/dev/null".into()),
        PATIENCE,
    )
}

/// Checks the runner's version. `None` for a runner that has no minimum version.
fn release(suite: &Suite, environment: &Environment) -> Option<Result<String>> {
    let (runner, least) = oldest_supported(suite.kind)?;
    let words = [suite.runner_command(), vec!["--version".into()]].concat();
    let said = output(&words, environment).map_err(|error| {
        let last_line = error.source_as().and_then(|CommandOutput(text)| text.lines().last());
        last_line.map_or_else(|| error.to_string(), str::to_owned)
    });
    Some(match said.as_deref().map(|said| said.split_whitespace().find_map(version)) {
        Ok(Some(found)) if Some(found) < version(least) => {
            Err(error!(Setup, "{runner} is {found}, and {least} or later is needed"))
        }
        Ok(found) => {
            Ok(format!("{runner} {}", found.map_or("starts".into(), |found| found.to_string())))
        }
        Err(why) => Err(error!(Setup, "{runner} does not start: {why}")),
    })
}
