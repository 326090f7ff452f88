//! Takes a suite's set-up steps, each at most once a run.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use super::environment::Environment;
use super::pack::Pack;
use super::progress::Progress;
use super::source::{self, Checkout, Origin};
use super::stamp::stamp;
use crate::config::{self, Config, Runner, Source, Step, Suite, Variant, names_in};
use crate::error::{At, Error, Result};
use crate::model::{self, Facts};
use crate::process::{self, Log, halt};
use crate::{secrets, text};

pub struct Setup<'a> {
    /// In place of the suites' own sources.
    pub origin: Option<&'a Origin>,
    /// Whether only artifacts are wanted, and so no source that their steps do not use.
    pub only_builds: bool,
    config: &'a Config,
    pack: Option<&'a Pack>,
    logs: PathBuf,
    progress: &'a Progress,
    /// The folder that each finished step adds to PATH.
    taken: HashMap<String, Result<Option<PathBuf>>>,
    /// By URL, ref and paths.
    checkouts: HashMap<Vec<String>, Result<Checkout>>,
}

impl<'a> Setup<'a> {
    pub fn new(
        config: &'a Config,
        pack: Option<&'a Pack>,
        logs: PathBuf,
        progress: &'a Progress,
    ) -> Self {
        Self {
            origin: None,
            only_builds: false,
            config,
            pack,
            logs,
            progress,
            taken: HashMap::new(),
            checkouts: HashMap::new(),
        }
    }

    /// Takes those of the suite's steps that are `wanted`. Gives its environment, and the facts of
    /// its source.
    pub fn prepare(
        &mut self,
        variant: &Variant,
        wanted: impl Fn(usize) -> bool,
    ) -> Result<(Environment, Facts)> {
        let (config, suite, mut facts) = (self.config, variant.suite, Facts::new());
        let mut base = config.root.clone();
        let steps = suite.setup.iter().enumerate().filter(|(index, _)| wanted(*index));
        let steps: Vec<_> = steps.filter_map(|(_, name)| config.step(name.get_ref())).collect();
        let needs_source = !self.only_builds
            || suite.kind == Runner::Cargo
            || steps.iter().flat_map(|step| step.mentions()).any(|name| name == config::SOURCE);
        if let Some(source) = suite.source.as_ref().filter(|_| needs_source) {
            (base, facts) = self.find_source(source, &self.environment(variant, None))?;
        }
        let mut environment = self.environment(variant, suite.source.as_ref().map(|_| &*base));
        for step in steps {
            let name = self.name(step, suite, &environment);
            if !self.taken.contains_key(&name) {
                let failed = |why| Error(format!("the set-up step {name} failed: {why}"));
                self.taken
                    .insert(name.clone(), self.take(step, &name, &environment).map_err(failed));
            }
            if let Some(folder) = self.taken[&name].clone()? {
                environment.prepend("PATH", &folder);
            }
        }
        environment.folder = base.join(environment.expand(&suite.dir.to_string_lossy()));
        if suite.kind == Runner::Cargo && variant.name.is_some() {
            // One variant's build could replace another's binaries.
            let target = config.cache.join("cargo").join(variant.file_name());
            environment.variables.insert("CARGO_TARGET_DIR".into(), target.into());
        }
        for (name, value) in &suite.env {
            environment.variables.insert(name.clone(), environment.expand(value).into());
        }
        Ok((environment, facts))
    }

    /// The placeholders of a variant, in the config's folder.
    pub fn environment(&self, variant: &Variant, source: Option<&Path>) -> Environment {
        let config = self.config;
        let mut placeholders: BTreeMap<String, PathBuf> =
            variant.values.iter().map(|(name, value)| (name.clone(), value.into())).collect();
        placeholders.extend([
            (config::ROOT.into(), config.root.clone()),
            (config::CACHE.into(), config.cache.clone()),
            (model::VARIANT.into(), variant.file_name().into()),
        ]);
        placeholders.extend(source.map(|folder| (config::SOURCE.into(), folder.to_owned())));
        let mut environment =
            Environment { folder: config.root.clone(), placeholders, variables: BTreeMap::new() };
        let products = config.steps.iter().map(|step| {
            (
                step.name.get_ref().clone(),
                self.product(step, &self.name(step, variant.suite, &environment), &environment),
            )
        });
        let products: Vec<_> = products.collect();
        environment.placeholders.extend(products);
        environment
    }

    /// A step is one step for each of a variant's values that it uses: itself, or through another
    /// step's placeholder or `path`.
    pub fn name(&self, step: &Step, suite: &Suite, environment: &Environment) -> String {
        let (mut steps, mut values) = (vec![step], BTreeMap::new());
        let mut next = 0;
        while let Some(&step) = steps.get(next) {
            let earlier =
                &suite.setup[..suite.setup.iter().position(|name| *name == step.name).unwrap_or(0)];
            let on_path = earlier.iter().map(|name| name.get_ref().clone());
            let on_path = on_path
                .filter(|name| self.config.step(name).is_some_and(|step| step.path.is_some()));
            for name in step.mentions().into_iter().chain(on_path) {
                match (self.config.step(&name), environment.placeholders.get(&name)) {
                    (Some(other), _) if steps.iter().any(|own| own.name == other.name) => {}
                    (Some(other), _) => steps.push(other),
                    (None, Some(value)) if is_variants_own(&name) => {
                        drop(values.insert(name, value.display().to_string()))
                    }
                    (None, _) => {}
                }
            }
            next += 1;
        }
        text::file_name(step.name.get_ref(), values.values())
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.config.cache.join("setup").join(name)
    }

    /// Where the step's commands leave its artifact.
    fn built(&self, step: &Step, environment: &Environment) -> Option<PathBuf> {
        Some(
            self.config.resolve(Path::new(
                &environment.expand(&step.artifact.as_ref()?.to_string_lossy()),
            )),
        )
    }

    /// What the step's placeholder stands for.
    fn product(&self, step: &Step, name: &str, environment: &Environment) -> PathBuf {
        let written = step.artifact.iter().map(|path| path.to_string_lossy()).collect::<String>();
        let is_shared = name != step.name.get_ref() && !names_in(&written).any(is_variants_own);
        match (self.built(step, environment), self.pack) {
            (Some(built), Some(pack)) => pack.artifact(name, &built),
            // The next variant builds in the same place, so each gets a copy.
            (Some(built), None) if is_shared => {
                self.folder(name).join(built.file_name().unwrap_or_default())
            }
            (Some(built), None) => built,
            (None, _) => self.folder(name),
        }
    }

    /// Its folder, and the facts that say what is in there.
    fn find_source(
        &mut self,
        written: &Source,
        environment: &Environment,
    ) -> Result<(PathBuf, Facts)> {
        let mut failed = "fetching the source failed".to_owned();
        let source = match self.origin.cloned() {
            None => written.clone(),
            Some(Origin::Folder(folder)) => {
                let paths: Vec<_> =
                    written.paths.iter().map(|path| environment.expand(path)).collect();
                let facts = Facts::from([
                    (model::SOURCE_FOLDER.into(), folder.display().to_string()),
                    ("source_hash".into(), source::content_of(&folder, &paths)?),
                ]);
                return Ok((folder, facts));
            }
            Some(Origin::Git { url: None, revision }) => {
                failed = format!(
                    "there is no folder {revision}, and fetching it as a branch, tag or full hash failed"
                );
                Source { revision, ..written.clone() }
            }
            Some(Origin::Git { url: Some(git), revision }) => {
                if git.contains(secrets::HIDDEN) {
                    let advice = "leave it out of the URL, and let git's credential helper give it";
                    return Err(Error(format!("the login in --source was not recorded; {advice}")));
                }
                Source { git, revision, ..written.clone() }
            }
        };
        let fetched = self.check_out(&source, environment);
        let Checkout { folder, commit } =
            fetched.map_err(|why| Error(format!("{failed}: {why}")))?;
        Ok((folder, Facts::from([(model::SOURCE_COMMIT.into(), commit)])))
    }

    fn check_out(&mut self, source: &Source, environment: &Environment) -> Result<Checkout> {
        let words = [&source.git, &source.revision].into_iter().chain(&source.paths);
        let key: Vec<_> = words.map(|word| environment.expand(word)).collect();
        if !self.checkouts.contains_key(&key) {
            self.progress.busy(&secrets::hide(&format!("source: {} at {}", key[0], key[1])));
            let name = source::store_name(source, environment);
            let (store, log) =
                (self.config.cache.join("sources").join(&name), self.logs.join("source.log"));
            let fetched = self
                .lock(&name)
                .and_then(|_lock| source::check_out(source, environment, &store, &log));
            self.checkouts.insert(key.clone(), fetched);
        }
        self.checkouts[&key].clone()
    }

    fn take(&self, step: &Step, name: &str, before: &Environment) -> Result<Option<PathBuf>> {
        let product = &before.placeholders[step.name.get_ref()];
        let log = self.logs.join(format!("{name}.log"));
        let run = |words: &Vec<String>, environment: &Environment| {
            process::run(&environment.command(words)?, Log::new(log.clone()), step.timeout.0)
        };
        let check = |environment: &Environment| {
            step.check.as_ref().map_or(Ok(()), |words| run(words, environment))
        };
        let has_artifact =
            || step.artifact.as_ref().map_or(Ok(()), |_| product.metadata().map(drop).at(product));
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

        let folder = self.folder(name);
        let _lock = self.lock(name)?;
        let stamp_file = folder.join(".harness-stamp");
        let stamp = stamp(step, before, &self.config.cache)?;
        if stamp.is_some()
            && std::fs::read_to_string(&stamp_file).ok() == stamp
            && is_in_place().is_ok()
        {
            note("cached");
            return Ok(path);
        }
        // A check that an interrupt cut short says nothing against the cache.
        halt::check()?;
        if stamp.is_some() && folder.exists() {
            std::fs::remove_dir_all(&folder).at(&folder)?;
        }
        std::fs::create_dir_all(&folder).at(&folder)?;
        self.progress
            .busy(&format!("set-up {name}: running, with its log in {}", text::shown(&log)));
        step.run.iter().try_for_each(|words| run(words, before))?;
        if let Some(built) = self.built(step, before).filter(|built| built != product) {
            super::pack::copy(&built, product)?;
        }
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
                Err(std::fs::TryLockError::WouldBlock) if halt::reason().is_none() => {
                    std::thread::sleep(std::time::Duration::from_millis(100))
                }
                locked => return locked.map(|()| file).at(&folder),
            }
        }
    }
}

fn is_variants_own(placeholder: &str) -> bool {
    ![config::ROOT, config::CACHE].contains(&placeholder)
}
