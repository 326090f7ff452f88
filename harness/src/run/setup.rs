//! Takes a suite's set-up steps, each at most once a run.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::environment::Environment;
use super::pack::Pack;
use super::process::{Process, is_interrupted};
use super::progress::Progress;
use crate::config::{self, Config, Step, Suite};
use crate::error::{At, Error, Result};

pub struct Setup<'a> {
    config: &'a Config,
    pack: Option<&'a Pack>,
    logs: PathBuf,
    progress: &'a Progress,
    /// The folder that each finished step adds to PATH.
    taken: HashMap<&'a str, Result<Option<PathBuf>>>,
}

impl<'a> Setup<'a> {
    pub fn new(
        config: &'a Config,
        pack: Option<&'a Pack>,
        logs: PathBuf,
        progress: &'a Progress,
    ) -> Self {
        Self { config, pack, logs, progress, taken: HashMap::new() }
    }

    /// Takes those of the suite's steps that are `wanted`, and returns the suite's environment.
    pub fn prepare(
        &mut self,
        suite: &Suite,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<Environment> {
        let config = self.config;
        let mut placeholders = BTreeMap::from([
            (config::ROOT.into(), config.root.clone()),
            (config::CACHE.into(), config.cache.clone()),
        ]);
        placeholders.extend(
            config.steps.iter().map(|step| (step.name.get_ref().clone(), self.product(step))),
        );
        let mut environment =
            Environment { folder: config.root.clone(), placeholders, variables: BTreeMap::new() };
        for (_, name) in suite.setup.iter().enumerate().filter(|(index, _)| wanted(*index)) {
            let step = config.step(name.get_ref()).expect("checked when the config was read");
            let name = step.name.get_ref().as_str();
            if !self.taken.contains_key(name) {
                let taken = self
                    .take(step, &environment)
                    .map_err(|why| Error(format!("the set-up step {name} failed: {why}")));
                self.taken.insert(name, taken);
            }
            if let Some(folder) = self.taken[name].clone()? {
                environment.prepend("PATH", &folder);
            }
        }
        environment.folder = config.root.join(environment.expand(&suite.dir.to_string_lossy()));
        for (name, value) in &suite.env {
            environment.variables.insert(name.clone(), environment.expand(value).into());
        }
        Ok(environment)
    }

    fn folder(&self, step: &Step) -> PathBuf {
        self.config.cache.join("setup").join(step.name.get_ref())
    }

    /// What the step's placeholder stands for.
    pub fn product(&self, step: &Step) -> PathBuf {
        match (&step.artifact, self.pack) {
            (Some(artifact), Some(pack)) => pack.artifact(step.name.get_ref(), artifact),
            (Some(artifact), None) => self.config.resolve(artifact),
            (None, _) => self.folder(step),
        }
    }

    fn take(&self, step: &Step, before: &Environment) -> Result<Option<PathBuf>> {
        let name = step.name.get_ref();
        let log = self.logs.join(format!("{name}.log"));
        let run = |words: &Vec<String>, environment: &Environment| {
            Process::start(environment.command(words)?, &log, None)?.succeed(step.timeout.0)
        };
        let check = |environment: &Environment| {
            step.check.as_ref().map_or(Ok(()), |words| run(words, environment))
        };
        let has_artifact = || {
            step.artifact
                .as_ref()
                .map_or(Ok(()), |_| self.product(step).metadata().map(drop).at(&self.product(step)))
        };
        let note = |how: &str| self.progress.line(&format!("set-up {name}: {how}"));

        if step.artifact.is_some() && self.pack.is_some() {
            note("prebuilt");
            return has_artifact().map(|()| None);
        }
        if step.check.is_some() && check(before).and_then(|()| has_artifact()).is_ok() {
            note("the machine has it");
            return Ok(None);
        }
        let path = step.path.as_ref().map(|path| self.config.root.join(before.expand(path)));
        let mut after = before.clone();
        path.iter().for_each(|folder| after.prepend("PATH", folder));
        let is_in_place = || check(&after).and_then(|()| has_artifact());

        let folder = self.folder(step);
        let _lock = self.lock(name)?;
        let stamp_file = folder.join(".harness-stamp");
        let stamp = stamp(step, before)?;
        if stamp.is_some()
            && std::fs::read_to_string(&stamp_file).ok() == stamp
            && is_in_place().is_ok()
        {
            note("cached");
            return Ok(path);
        }
        // A check that an interrupt cut short says nothing against the cache.
        if is_interrupted() {
            return Err(Error("interrupted".into()));
        }
        if stamp.is_some() && folder.exists() {
            std::fs::remove_dir_all(&folder).at(&folder)?;
        }
        std::fs::create_dir_all(&folder).at(&folder)?;
        self.progress
            .busy(&format!("set-up {name}: running, with its log in {}", crate::text::shown(&log)));
        step.run.iter().try_for_each(|words| run(words, before))?;
        is_in_place()?;
        stamp.map_or(Ok(()), |stamp| std::fs::write(&stamp_file, stamp).at(&stamp_file))?;
        Ok(path)
    }

    /// Keeps two runs from taking one step at the same time.
    fn lock(&self, name: &str) -> Result<File> {
        let folder = self.config.cache.join("locks");
        std::fs::create_dir_all(&folder).at(&folder)?;
        let file = File::create(folder.join(name)).at(&folder)?;
        loop {
            match file.try_lock() {
                Err(std::fs::TryLockError::WouldBlock) if !is_interrupted() => {
                    std::thread::sleep(std::time::Duration::from_millis(100))
                }
                locked => return locked.map(|()| file).at(&folder),
            }
        }
    }
}

/// A hash of all that a cached step depends on.
fn stamp(step: &Step, environment: &Environment) -> Result<Option<String>> {
    let Some(inputs) = &step.cache_on else { return Ok(None) };
    let commands: Vec<Vec<_>> = step
        .run
        .iter()
        .map(|words| words.iter().map(|word| environment.expand(word)).collect())
        .collect();
    let mut hash = Sha256::new().chain_update(format!("{commands:?}"));
    for input in inputs.iter().map(|input| environment.folder.join(input)) {
        hash.update(Sha256::digest(std::fs::read(&input).at(&input)?));
    }
    Ok(Some(format!("{:x}", hash.finalize())))
}
