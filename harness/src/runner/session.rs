//! The state and helpers that an adapter uses for one variant of a suite.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use super::adapters::Listed;
use super::adapters::launcher::{self, AssignedGpus};
use super::environment::Environment;
use super::library::Library;
use super::settings::Settings;
use super::{Context, faults};
use crate::config::{FactSource, Gpus, PID, RANK, Suite, Variant, names_in};
use crate::hang::Inspector;
use crate::hang::stacks::TimeoutCommand;
use crate::preload;
use crate::supervisor::{self, Log, Process, Watcher};
use harness_triage::error::{At, Result};
use harness_triage::known::Rule;
use harness_triage::model::{Detail, Facts, Gap, SuiteRun, TestId, TestResult, mask_id};
use harness_triage::secrets;

/// The fact with each test's GPU count, if a test does not get all GPUs.
pub const TEST_GPUS: &str = "test_gpus";

pub struct Session<'a> {
    pub context: &'a Context<'a>,
    pub variant: &'a Variant<'a>,
    pub suite: &'a Suite,
    pub environment: Environment,
    /// The facts that are specific to this suite.
    pub own_facts: Facts,
    /// The suite's name and all its facts, for matching entries of the list.
    pub identity: SuiteRun,
    pub library: Option<Library>,
    /// The suite was stopped by an error, which the record has as a gap.
    pub was_given_up: AtomicBool,
    logs: PathBuf,
}

impl<'a> Session<'a> {
    pub fn new(context: &'a Context, variant: &'a Variant, environment: Environment) -> Self {
        let (name, facts) = (Some(variant.suite.name().to_owned()), context.facts());
        Self {
            context,
            variant,
            suite: variant.suite,
            environment,
            own_facts: Facts::new(),
            identity: SuiteRun { name, facts, ..SuiteRun::default() },
            library: None,
            was_given_up: AtomicBool::new(false),
            logs: context.dir.join("logs").join(variant.file_name()),
        }
    }

    /// Collects the facts that the config names. Fails if the library's version is not allowed.
    pub fn learn_facts(&mut self) -> Result<()> {
        let (mut facts, mut probed) = (self.variant.written_facts(), None);
        let resolve = |path| self.context.config.resolve(self.environment.expand(path).as_ref());
        let written = self.suite.library.as_deref().map(resolve);
        if let Some(path) = self.variant.library.clone().or(written) {
            let (library, mut found) = Library::open(self, &path, "libraries")?;
            probed = Some(found.clone());
            found.retain(|name, _| !self.variant.values.contains_key(name));
            self.add_facts(found);
            self.library = Some(library);
        }
        for (name, source) in &self.suite.facts {
            let value = match source {
                FactSource::Value(value) => self.environment.expand(value),
                FactSource::Command(words) => {
                    self.output_of(self.environment.command(words)?, "facts")?
                }
            };
            facts.insert(name.clone(), value);
        }
        self.add_facts(facts);
        if let Some(Gpus::Count(count)) = self.settings(None).gpus {
            self.add_facts(Facts::from([(TEST_GPUS.into(), count.to_string())]));
        }
        // The version that the library reports wins over any configured fact.
        let facts = probed.as_ref().unwrap_or(&self.identity.facts);
        self.suite.versions.iter().try_for_each(|rule| rule.check(facts))
    }

    /// Adds facts, without replacing earlier facts or those from the command line.
    pub fn add_facts(&mut self, facts: Facts) {
        for (name, value) in facts {
            let is_given = self.context.request.facts.contains_key(&name);
            if !is_given || self.variant.values.contains_key(&name) {
                self.own_facts.entry(name).or_insert(secrets::mask(value.trim()));
            }
        }
        self.identity.facts.extend(self.own_facts.clone());
    }

    pub fn settings(&self, test: Option<&Listed>) -> Settings {
        let mut settings = Settings::of(self.suite, &self.identity.facts, test);
        let known_hang =
            test.and_then(|test| self.context.expectations.short_limit(&self.identity, &test.id));
        settings.limit = known_hang.map_or(settings.limit, |short| short.min(settings.limit));
        settings
    }

    pub fn is_unexpected(&self, id: &TestId, result: &TestResult) -> bool {
        self.context.expectations.is_unexpected(&self.identity, id, result)
    }

    /// The entry that keeps the test from starting in this run.
    pub fn skip(&self, id: &TestId) -> Option<&'a Rule> {
        let Context { request, expectations, .. } = self.context;
        (!request.selection.include_skipped)
            .then(|| expectations.skip(&self.identity, &mask_id(id)))?
    }

    /// For a test of a suite that runs whole.
    pub fn warn_if_skip_was_ignored(&self, id: &TestId) {
        if self.skip(id).is_some() {
            let advice = "leave it out in the suite's command";
            self.warn(format!(
                "the list skips {id}, but this suite runs whole and started it; {advice}"
            ));
        }
    }

    /// The suite's runner with the suite's arguments.
    pub fn runner(&self) -> Result<Command> {
        self.environment.command(&self.suite.runner_with_arguments())
    }

    fn records_calls(&self) -> bool {
        let selection = &self.context.request.selection;
        let asked = selection.record_calls.or(self.suite.record_calls);
        !selection.faults.is_empty() || asked.unwrap_or(self.library.is_some())
    }

    fn timeout_command(&self) -> Option<TimeoutCommand> {
        if self.suite.on_timeout.is_empty() {
            return None;
        }
        let (words, environment) = (self.suite.on_timeout.clone(), self.environment.clone());
        let is_for_each_process =
            words.iter().flat_map(|word| names_in(word)).any(|name| [PID, RANK].contains(&name));
        let build = move |pid: &str, rank: &str| {
            let mut environment = environment.clone();
            environment.placeholders.extend([(PID.into(), pid.into()), (RANK.into(), rank.into())]);
            environment.command(&words).ok()
        };
        Some(TimeoutCommand {
            build: Box::new(build),
            is_for_each_process,
            limit: self.suite.on_timeout_limit.0,
        })
    }

    /// Gives `command` its GPUs and its library.
    fn configure(
        &self,
        command: &mut Command,
        gpus: Option<&[usize]>,
        library: Option<&Library>,
    ) -> Result<()> {
        self.context.node.confine(command, gpus);
        library.iter().for_each(|library| library.apply_to(command));
        if library.is_some() || self.context.node.is_virtual() || self.records_calls() {
            preload::put_first(command, &self.context.scratch.preload()?);
        }
        Ok(())
    }

    /// Records a gap unless the tests used the chosen library. Call it only if tests ran.
    pub fn verify_library(&self) {
        let Some(library) = &self.library else { return };
        match library.verify() {
            Ok(false) if !self.was_given_up.load(Ordering::Relaxed) => {
                self.transient_problem(library.unused_error())
            }
            verified => self.record_problem(verified.map(drop)),
        }
    }

    /// Starts `command` as a test: behind the launcher, on its GPUs, and with hang diagnosis.
    pub fn start_test<W: Watcher>(
        &self,
        command: Command,
        gpus: Option<&[usize]>,
        log: Log,
        watcher: W,
    ) -> Result<Process<W>> {
        self.start_test_on(self.library.as_ref(), command, gpus, log, watcher)
    }

    pub fn start_test_on<W: Watcher>(
        &self,
        library: Option<&Library>,
        mut command: Command,
        gpus: Option<&[usize]>,
        log: Log,
        watcher: W,
    ) -> Result<Process<W>> {
        if !self.suite.launcher.is_empty() {
            let (node, mut confined) = (&self.context.node, Command::new(""));
            node.confine(&mut confined, gpus);
            let share = AssignedGpus::of(&confined, gpus.filter(|_| !node.is_virtual()));
            command = launcher::launch(&self.environment, &self.suite.launcher, &command, share)?;
        }
        self.configure(&mut command, gpus, library)?;
        let scratch = &self.context.scratch;
        let mut inspector = Inspector::new(&mut command, scratch.new_dir()?, scratch.path());
        if self.records_calls() {
            inspector.record_calls(&mut command)?;
            faults::apply_to(self.context, &mut command)?;
        }
        inspector.on_timeout = self.timeout_command();
        let mut process = Process::start(&command, log, watcher)?;
        process.inspector = Some(Box::new(inspector));
        Ok(process)
    }

    /// A new directory for a runner's unmasked output. It is in the cache, so that even a killed
    /// run leaves no secret in the run directory.
    pub fn raw_dir(&self) -> Result<tempfile::TempDir> {
        let parent = self.context.config.cache.join("raw");
        let made = std::fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent));
        made.or_else(|_| tempfile::tempdir()).at(&parent)
    }

    /// Like [`Self::raw_dir`], for a launcher's ranks. All nodes share only the run directory.
    pub fn ranks_dir(&self) -> Result<tempfile::TempDir> {
        match self.suite.launcher.is_empty() {
            true => self.raw_dir(),
            false => self.context.scratch.new_dir(),
        }
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    /// The number separates tests whose names differ only in characters that are replaced.
    pub fn test_log(&self, number: usize, id: &TestId) -> PathBuf {
        let name = secrets::mask_name(&id.name);
        let safe = name.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
        self.log(&format!("{:04}-{}", number + 1, safe.collect::<String>()))
    }

    /// Runs a query, such as a listing, with the GPUs and library that the tests will see.
    pub fn output_of(&self, mut command: Command, log_name: &str) -> Result<String> {
        self.configure(&mut command, None, self.library.as_ref())?;
        let log = Log::new(self.log(log_name));
        supervisor::standard_output(&command, log, self.suite.startup_timeout.0)
    }

    /// Records a result from outside any attempt, such as a collection error.
    pub fn record(&self, id: &TestId, result: &TestResult) {
        self.context.sink.result(&self.variant.label, id, result, Detail::default());
        if let Some(failure) = result.outcome.failure() {
            let (label, kind) = (&self.variant.label, failure.kind.name());
            self.context.sink.progress.line(&format!("{label}: {kind} {id}"));
        }
    }

    pub fn warn(&self, text: String) {
        self.context.sink.warn(&self.variant.label, text);
    }

    pub fn transient_problem(&self, gap: impl Into<Gap>) {
        self.context.sink.transient_problem(Some(&self.variant.label), gap);
    }

    /// Records an error as a gap that casts doubt on the suite's results.
    pub fn record_problem(&self, checked: Result<()>) {
        if let Err(error) = checked {
            self.context.sink.problem(Some(&self.variant.label), error);
        }
    }
}
