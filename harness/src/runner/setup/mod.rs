//! Runs a suite's set-up steps, each at most once a run.

mod borrow;
mod step;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::environment::Environment;
use super::pack::Pack;
use super::progress::Progress;
use super::source::{self, Snapshot, SourceCheckout};
use crate::config::request::{SourceOverride, Trial};
use crate::config::{self, Config, Runner, Source, Step, Suite, Variant, names_in};
use crate::store::lock::{Access, Holder, Lock};
use crate::supervisor::cancel;
use harness_triage::error::{At, Result};
use harness_triage::model::{self, Facts};
use harness_triage::{secrets, text};
use step::Instance;

/// Keeps other runs from replacing a step's result while this one uses it.
pub struct Reservation {
    step: String,
    lock: Result<Lock>,
}

impl Reservation {
    pub fn check(&self) -> Result<()> {
        let what = format!("another run may have replaced the set-up {}", self.step);
        let lost = |why| error!(Setup, "{what}: {why}").caused_by(why);
        self.lock.iter().try_for_each(|lock| lock.check().map_err(lost))
    }
}

pub struct Setup<'a> {
    /// From `--source`. It replaces the suites' own sources.
    pub source_override: Option<&'a SourceOverride>,
    /// Only artifacts are wanted, so sources that their steps do not use are not fetched.
    pub only_builds: bool,
    /// Runs with the same key share a step without `cache_on`. The default is unique to this run.
    pub build_key: String,
    /// By lock name. The locks must be held until the tests have ended.
    pub reserved: BTreeMap<String, Reservation>,
    /// For a run of `blame`.
    pub trial: Option<&'a Trial>,
    /// The directories of the results that are borrowed from another cache, by instance name.
    borrowed: BTreeMap<String, PathBuf>,
    config: &'a Config,
    pack: Option<&'a Pack>,
    logs: PathBuf,
    progress: &'a Progress,
    /// The directory that each finished step adds to PATH.
    finished: HashMap<String, Result<Option<PathBuf>>>,
    checkouts: HashMap<Source, Result<SourceCheckout>>,
    /// The hash of the `--source` directory, for each source's `paths`.
    dirs: BTreeMap<Vec<String>, Result<String>>,
}

impl<'a> Setup<'a> {
    pub fn new(
        config: &'a Config,
        pack: Option<&'a Pack>,
        logs: PathBuf,
        progress: &'a Progress,
    ) -> Self {
        Self {
            source_override: None,
            only_builds: false,
            build_key: format!("{} {}", std::process::id(), chrono::Utc::now()),
            reserved: BTreeMap::new(),
            trial: None,
            borrowed: BTreeMap::new(),
            config,
            pack,
            logs,
            progress,
            finished: HashMap::new(),
            checkouts: HashMap::new(),
            dirs: BTreeMap::new(),
        }
    }

    /// Waits until no other run uses a different result of these variants' steps. All runs lock in
    /// the same order, which prevents deadlock.
    pub fn reserve<'v>(&mut self, variants: impl IntoIterator<Item = &'v Variant<'v>>) {
        let (mut wanted, variants) = (BTreeMap::new(), Vec::from_iter(variants));
        if let Some(lender) = &self.config.lender {
            self.borrow(&variants, lender);
        }
        for variant in variants {
            // `prepare` reports a source that cannot be fetched.
            let Ok((environment, _, source)) = self.locate(variant) else { continue };
            for instance in self.instances(variant.suite, &environment) {
                for (lock, key) in self.reservations(&instance, &environment, &source) {
                    wanted.entry(lock).or_insert((instance.name.clone(), key));
                }
            }
        }
        for (name, (step, key)) in wanted {
            let lock = self.lock(&text::digest([&name]), &step, Access::Shared(&key));
            self.reserved.insert(name, Reservation { step, lock });
        }
    }

    /// The current state of the `--source` directory, if there is one.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let Some(SourceOverride::Dir(dir)) = self.source_override else { return Vec::new() };
        self.dirs.keys().flat_map(|paths| Snapshot::take(dir, paths)).collect()
    }

    /// The suite's steps. With `only_builds`, a non-cargo suite stops at its last artifact.
    fn steps(&self, suite: &Suite) -> Vec<&'a Step> {
        let mut steps: Vec<_> = self.config.steps_of(suite).collect();
        if self.only_builds && suite.kind != Runner::Cargo {
            let last_build = steps.iter().rposition(|step| step.artifact.is_some());
            steps.truncate(last_build.map_or(0, |index| index + 1));
        }
        steps
    }

    fn instances(&self, suite: &Suite, environment: &Environment) -> Vec<Instance<'a>> {
        let (mut instances, mut earlier) = (Vec::new(), Vec::new());
        for step in self.steps(suite) {
            let name = self.name(step, suite, environment);
            let log = self.logs.join(format!("{name}.log"));
            instances.push(Instance { step, name: name.clone(), log, earlier: earlier.clone() });
            earlier.push((step, name));
        }
        instances
    }

    /// The variant's placeholders, the base of its `dir`, and its source's facts.
    fn locate(&mut self, variant: &Variant) -> Result<(Environment, PathBuf, Facts)> {
        let (suite, mut base, mut facts) = (variant.suite, self.config.root.clone(), Facts::new());
        let needs_source = !self.only_builds
            || suite.kind == Runner::Cargo
            || self.steps(suite).iter().any(|step| step.uses(config::SOURCE));
        if let Some(source) = suite.source.as_ref().filter(|_| needs_source) {
            (base, facts) = self.find_source(source, &self.environment(variant, None))?;
        }
        Ok((self.environment(variant, suite.source.as_ref().map(|_| &*base)), base, facts))
    }

    /// Runs the steps of a reserved variant. Returns its environment and its source's facts.
    pub fn prepare(&mut self, variant: &Variant) -> Result<(Environment, Facts)> {
        let (config, suite) = (self.config, variant.suite);
        let (mut environment, base, facts) = self.locate(variant)?;
        for instance in self.instances(suite, &environment) {
            let name = instance.name.clone();
            if !self.finished.contains_key(&name) {
                let failed =
                    |why| error!(Setup, "the set-up step {name} failed: {why}").caused_by(why);
                let finished = self.ensure(&instance, &environment).map_err(failed);
                self.finished.insert(name.clone(), finished);
            }
            if let Some(dir) = self.finished[&name].clone()? {
                environment.prepend("PATH", &dir);
            }
        }
        environment.dir = base.join(environment.expand(&suite.dir.to_string_lossy()));
        if suite.kind == Runner::Cargo && variant.name.is_some() {
            // One variant's build could replace another's binaries, and so could another config's.
            let target =
                config.cache.join("cargo").join(config.path_hash()).join(variant.file_name());
            environment.variables.insert("CARGO_TARGET_DIR".into(), target.into());
        }
        for (name, value) in &suite.env {
            environment.variables.insert(name.clone(), environment.expand(value).into());
        }
        Ok((environment, facts))
    }

    /// The placeholders of a variant, with the config's directory as the working directory.
    pub fn environment(&self, variant: &Variant, source: Option<&Path>) -> Environment {
        let config = self.config;
        let mut placeholders: BTreeMap<String, PathBuf> =
            variant.values.iter().map(|(name, value)| (name.clone(), value.into())).collect();
        placeholders.extend([
            (config::ROOT.into(), config.root.clone()),
            (config::CACHE.into(), config.cache.clone()),
            (model::VARIANT.into(), variant.file_name().into()),
        ]);
        placeholders.extend(source.map(|dir| (config::SOURCE.into(), dir.to_owned())));
        let variables = self.trial.map(|trial| trial.variables.clone()).unwrap_or_default();
        let mut environment = Environment { dir: config.root.clone(), placeholders, variables };
        let products = config.steps.iter().map(|step| {
            let name = self.name(step, variant.suite, &environment);
            (step.name().to_owned(), self.product(step, &name, &environment))
        });
        let products: Vec<_> = products.collect();
        environment.placeholders.extend(products);
        environment
    }

    /// The name of a step's instance. It includes each of the variant's values that the step uses,
    /// directly or through another step's placeholder or `path`.
    pub fn name(&self, step: &Step, suite: &Suite, environment: &Environment) -> String {
        let (mut steps, mut values) = (vec![step], BTreeMap::new());
        let mut next = 0;
        while let Some(&step) = steps.get(next) {
            let position = suite.setup.iter().position(|name| *name == step.name).unwrap_or(0);
            let earlier = self.config.steps_of(suite).take(position);
            let on_path = earlier.filter(|step| step.path.is_some()).map(|step| step.name().into());
            for name in step.mentions().into_iter().chain(on_path) {
                match (self.config.step(&name), environment.placeholders.get(&name)) {
                    (Some(other), _) if steps.iter().any(|seen| seen.name == other.name) => {}
                    (Some(other), _) => steps.push(other),
                    (None, Some(value)) if varies_by_variant(&name) => {
                        drop(values.insert(name, value.display().to_string()))
                    }
                    (None, _) => {}
                }
            }
            next += 1;
        }
        text::file_name(step.name(), values.values())
    }

    fn dir(&self, name: &str) -> PathBuf {
        self.borrowed
            .get(name)
            .cloned()
            .unwrap_or_else(|| self.config.cache.join("setup").join(name))
    }

    /// Where the step's commands leave its artifact.
    fn built(&self, step: &Step, environment: &Environment) -> Option<PathBuf> {
        let artifact = environment.expand(&step.artifact.as_ref()?.to_string_lossy());
        Some(self.config.resolve(Path::new(&artifact)))
    }

    /// The path that the step's placeholder expands to.
    fn product(&self, step: &Step, name: &str, environment: &Environment) -> PathBuf {
        let written = step.artifact.iter().map(|path| path.to_string_lossy()).collect::<String>();
        let is_shared = name != step.name() && !names_in(&written).any(varies_by_variant);
        match (self.built(step, environment), self.pack) {
            (Some(built), Some(pack)) => pack.artifact(name, &built),
            // The next variant builds to the same path, so each variant gets a copy.
            (Some(built), None) if is_shared => {
                self.dir(name).join(built.file_name().unwrap_or_default())
            }
            (Some(built), None) => built,
            (None, _) => self.dir(name),
        }
    }

    /// The source's directory, and the facts that identify its content.
    fn find_source(
        &mut self,
        written: &Source,
        environment: &Environment,
    ) -> Result<(PathBuf, Facts)> {
        let [git, revision] =
            [&written.git, &written.revision].map(|text| environment.expand(text));
        let mut source = Source { git, revision, paths: environment.expand_all(&written.paths) };
        let mut failed = "fetching the source failed".to_owned();
        match self.source_override {
            None => {}
            Some(SourceOverride::Dir(dir)) => {
                let hash = |paths: &Vec<String>| Ok(Snapshot::take(dir, paths)?.content);
                let hash = self.dirs.entry(source.paths).or_insert_with_key(hash).clone()?;
                let location = (model::SOURCE_DIR.into(), dir.display().to_string());
                return Ok((dir.clone(), Facts::from([location, ("source_hash".into(), hash)])));
            }
            Some(SourceOverride::Git { url: None, revision }) => {
                let fetching = "fetching it as a branch, tag or full hash failed";
                failed = format!("there is no folder {revision}, and {fetching}");
                source.revision = environment.expand(revision);
            }
            Some(SourceOverride::Git { url: Some(url), .. }) if url.contains(secrets::HIDDEN) => {
                let advice = "leave it out of the URL, and let git's credential helper give it";
                bail!(Setup, "the login in --source was not recorded; {advice}");
            }
            Some(SourceOverride::Git { url: Some(url), revision }) => {
                [source.git, source.revision] =
                    [url, revision].map(|text| environment.expand(text));
            }
        }
        if !self.checkouts.contains_key(&source) {
            self.checkouts.insert(source.clone(), self.fetch(&source, environment));
        }
        let explain = |why| error!(Setup, "{failed}: {why}").caused_by(why);
        let SourceCheckout { dir, commit } = self.checkouts[&source].clone().map_err(explain)?;
        Ok((dir, Facts::from([(model::SOURCE_COMMIT.into(), commit)])))
    }

    fn fetch(&self, source: &Source, environment: &Environment) -> Result<SourceCheckout> {
        self.progress.busy(&format!("source: {} at {}", source.git, source.revision));
        // The directory's name must not depend on a password in the URL.
        let name = text::digest([secrets::mask(&source.git)]);
        let cache = self.config.lender.as_ref().map_or(&self.config.cache, |lender| &lender.cache);
        let store = cache.join("sources").join(&name);
        let _lock = self.lock_in(cache, &name, config::SOURCE, Access::Exclusive)?;
        source::check_out(source, environment, &store, &self.logs.join("source.log"))
    }

    fn lock(&self, name: &str, step: &str, access: Access) -> Result<Lock> {
        self.lock_in(&self.config.cache, name, step, access)
    }

    /// Takes the lock `name`. While another run holds it, prints a message that names `step`.
    fn lock_in(&self, cache: &Path, name: &str, step: &str, access: Access) -> Result<Lock> {
        let dir = cache.join("locks");
        std::fs::create_dir_all(&dir).at(&dir)?;
        let mut is_reported = false;
        let keeps_waiting = |holder: &Holder, waited: std::time::Duration| {
            if waited.as_secs() > 0 && !std::mem::replace(&mut is_reported, true) {
                self.progress.line(&format!("set-up {step}: waiting for another run, {holder}"));
            }
            cancel::reason().is_none()
        };
        Lock::acquire(&dir.join(name), access, keeps_waiting).at(&dir)
    }
}

fn varies_by_variant(placeholder: &str) -> bool {
    ![config::ROOT, config::CACHE].contains(&placeholder)
}
