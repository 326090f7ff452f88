//! Checks that this node has what a run needs. It runs no set-up step and no test.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexSet;
use indicatif::BinaryBytes;
use schemars::JsonSchema;
use serde::Serialize;

use crate::config::{Config, FactSource, Suite, Variant};
use crate::files::display_path;
use crate::hang::stacks::Debugger;
use crate::runner::{Environment, Node, Progress, Settings, Setup, oldest_supported};
use crate::store::list_file;
use crate::supervisor::{self, CommandOutput, Log};
use harness_triage::error::{At, Error, Result};
use harness_triage::known::version;
use harness_triage::text::counted;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_FREE_BYTES: u64 = 100 << 20;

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
        let one_line = |error: Error| Error::new(error.kind, error.to_string().replace('\n', "; "));
        let keys = list_file::load(path).map(|list| counted(list.by_key().len(), "key"));
        let listed = keys.map(|keys| format!("{}: {keys} listed", display_path(path)));
        found.note(listed.map_err(one_line), false);
    }
    if let Err(error) = crate::git::head(&config.root) {
        found.notes.insert(format!("shards, stages, packs and resumes need git, and {error}"));
    }
    found.debugger();
    let node = Node::inspect("/dev/null".into());
    if node.gpu_count() > 0 && suites.iter().any(|suite| suite.may_use_gpus()) {
        let unhealthy = node.unhealthy_among(&Vec::from_iter(0..node.gpu_count()))?;
        let healthy = counted(node.gpu_count() - unhealthy.len(), "working GPU");
        let model = node.facts.get("gpu").map_or("", String::as_str);
        found.in_place.insert(format!("{healthy}: {model}"));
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
    let writable = std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
    let disk = writable.and_then(|_| Ok(rustix::fs::statvfs(dir)?)).at(dir);
    let disk =
        disk.map_err(|why| error!(Setup, "the cache cannot be written: {why}").caused_by(why))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let text = format!("the cache, {}, has {} free", display_path(dir), BinaryBytes(free));
    if free < MIN_FREE_BYTES { Err(error!(Io, "{text}")) } else { Ok(text) }
}

impl Diagnosis {
    fn note(&mut self, checked: Result<String>, set_up_may_help: bool) {
        match checked.map_err(|lack| harness_triage::secrets::mask(&lack.to_string())) {
            Ok(fact) => self.in_place.insert(fact),
            Err(lack) if set_up_may_help => {
                self.notes.insert(format!("{lack}; a set-up step may provide it"))
            }
            Err(lack) => self.missing.insert(lack),
        };
    }

    fn debugger(&mut self) {
        let Some(debugger) = Debugger::find() else {
            let lack = "neither eu-stack nor gdb is on PATH, so a timeout gives no stacks of C, C++ or Rust";
            self.notes.insert(lack.into());
            return;
        };
        self.in_place.insert(format!("native stacks come from {}", debugger.path().display()));
        let scope =
            std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let lacking = match (scope.trim(), rustix::process::geteuid().is_root()) {
            ("3", _) | ("2", false) => "any process",
            ("1", false) => "processes whose calls are not recorded",
            _ => return,
        };
        self.notes.insert(format!(
            "kernel.yama.ptrace_scope is {}, so there are no native stacks of {lacking}",
            scope.trim()
        ));
    }

    fn hardware(&mut self, node: &Node, variant: &Variant) {
        let facts = node.facts.clone().into_iter().chain(variant.written_facts()).collect();
        let whole = Settings::of(variant.suite, &facts, None).gpus;
        let overrides = variant.suite.overrides.iter();
        let partial = overrides.filter(|rule| rule.tests.is_some() && rule.when.fits(&facts));
        let programs = Settings::of_programs(variant.suite, &facts).map(|settings| settings.gpus);
        let parts = partial.map(|rule| rule.gpus).chain(programs).map(|gpus| (", in part,", gpus));
        let wanted = [("", whole)].into_iter().chain(parts);
        let mut lacks = wanted.filter_map(|(part, gpus)| Some((part, node.grant(gpus).err()?)));
        let Some((part, lack)) = lacks.next() else { return };
        let (label, reason) = (&variant.label, &lack.reason);
        match variant.suite.optional && !lack.is_unhealthy {
            true => self.notes.insert(format!("{label}{part} would be left out: {reason}")),
            false => self.missing.insert(format!("{label}{part} cannot run: {reason}")),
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
        let mut look_for = |words: &[String], environment: &Environment, (files, programs)| {
            let Some(program) = words.first().map(|word| environment.expand(word)) else {
                return true;
            };
            let found = find(&program, environment);
            let exists = found.is_ok();
            self.note(about(found), if program.contains('/') { files } else { programs });
            exists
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
        for words in facts.chain(&suite.list).chain([&suite.launcher, &suite.on_timeout]) {
            look_for(words, &environment, (may_add_files, may_add_programs));
        }
        for program in suite.programs.0.values() {
            let own = environment.for_program(program);
            look_for(&program.command, &own, (may_add_files, may_add_programs));
        }
        if look_for(&suite.runner_command(), &environment, (may_add_files, may_add_programs))
            && let Some(checked) = runner_version(suite, &environment)
        {
            self.note(about(checked), may_add_programs);
        }
        let own_dirs = suite.programs.0.values().map(|it| environment.for_program(it).dir);
        let dirs = [dir].into_iter().chain(own_dirs.filter(|_| has_dir));
        for dir in dirs.filter(|dir| suite.source.is_none() && !dir.is_dir()) {
            let missing = error!(Setup, "there is no directory {}", display_path(&dir));
            self.note(about(Err(missing)), may_add_files);
        }
    }
}

fn find(program: &str, environment: &Environment) -> Result<String> {
    environment.find(program).map(|file| format!("{program} is {}", file.display()))
}

fn output(words: &[String], environment: &Environment) -> Result<String> {
    let log = Log::new("/dev/null".into());
    supervisor::standard_output(&environment.command(words)?, log, COMMAND_TIMEOUT)
}

/// Checks the runner's version. `None` for a runner that has no minimum version.
fn runner_version(suite: &Suite, environment: &Environment) -> Option<Result<String>> {
    let (runner, least) = oldest_supported(suite.kind)?;
    let words = [suite.runner_command(), vec!["--version".into()]].concat();
    let found = output(&words, environment).map(|text| text.split_whitespace().find_map(version));
    Some(match found {
        Ok(Some(found)) if Some(found) < version(least) => {
            Err(error!(Setup, "{runner} is {found}, and {least} or later is needed"))
        }
        Ok(Some(found)) => Ok(format!("{runner} {found}")),
        Ok(None) => Ok(format!("{runner} starts")),
        Err(error) => {
            let last_line = error.source_as().and_then(|CommandOutput(text)| text.lines().last());
            let why = last_line.map_or_else(|| error.to_string(), str::to_owned);
            Err(error!(Setup, "{runner} does not start: {why}").caused_by(error))
        }
    })
}
