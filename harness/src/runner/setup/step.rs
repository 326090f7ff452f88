//! Runs one set-up step, unless its result exists and has the same cache key.

use std::path::PathBuf;

use super::Setup;
use crate::config::{self, Step};
use crate::files;
use crate::runner::cache_key::{self, CacheKey};
use crate::runner::environment::Environment;
use crate::store::lock::Access;
use crate::supervisor::{self, Log, cancel};
use harness_triage::error::{At, Result};
use harness_triage::model::Facts;
use harness_triage::text::digest;

/// A step as one variant runs it.
pub struct Instance<'a> {
    pub step: &'a Step,
    pub name: String,
    pub log: PathBuf,
    /// The suite's earlier steps, with their instance names.
    pub earlier: Vec<(&'a Step, String)>,
}

impl<'a> Instance<'a> {
    /// The earlier steps whose results this one may use.
    pub fn used_steps(&self) -> impl Iterator<Item = &(&'a Step, String)> {
        let is_used = |earlier: &Step| earlier.path.is_some() || self.step.uses(earlier.name());
        self.earlier.iter().filter(move |(earlier, _)| is_used(earlier))
    }

    /// Fails unless the step's result exists.
    fn check(&self, environment: &Environment) -> Result<()> {
        let product = &environment.placeholders[self.step.name()];
        self.run(self.step.check.as_slice(), environment)?;
        self.step.artifact.iter().try_for_each(|_| product.metadata().map(drop).at(product))
    }

    fn run(&self, commands: &[Vec<String>], environment: &Environment) -> Result<()> {
        let (log, timeout) = (|| Log::new(self.log.clone()), self.step.timeout.0);
        commands
            .iter()
            .try_for_each(|words| supervisor::run(&environment.command(words)?, log(), timeout))
    }
}

impl Setup<'_> {
    /// The names of the locks that protect the step's result, each with a key. Runs with the same
    /// key would build the same result, and so share the lock.
    pub(super) fn reservations(
        &self,
        instance: &Instance,
        before: &Environment,
        source: &Facts,
    ) -> Vec<(String, String)> {
        let (Instance { step, name, .. }, config) = (instance, self.config);
        if step.artifact.is_some() && self.pack.is_some() || self.borrowed.contains_key(name) {
            return Vec::new();
        }
        let (root, inputs) = (self.root(), cache_key::inputs(step, before, &config.cache).ok());
        let key = match (&inputs, &step.cache_on) {
            (Some(inputs), Some(_)) => inputs.clone(),
            _ => {
                let source = step.uses(config::SOURCE).then_some(source);
                format!("{inputs:?} {root} {source:?} {}", self.build_key)
            }
        };
        let is_in_cache = step.uses(config::CACHE)
            || step.uses(config::SOURCE)
            || config.steps.iter().any(|other| step.uses(other.name()));
        let location = if is_in_cache { "the cache" } else { &root };
        let mut wanted = vec![(format!("{name} in {location}"), key.clone())];
        wanted.extend(self.built(step, before).map(|file| (format!("{}", file.display()), key)));
        let is_portable = CacheKey::read(&self.dir(name))
            .is_some_and(|key| key.checkout.is_none() && Some(key.inputs) == inputs);
        wanted.extend((is_in_cache && !is_portable).then(|| (checkout_lock_name(name), root)));
        wanted
    }

    pub(super) fn root(&self) -> String {
        self.config.root.display().to_string()
    }

    /// A hash of the earlier results that a cached step uses, so that their rebuild outdates it.
    pub(super) fn earlier_results(&self, instance: &Instance, environment: &Environment) -> String {
        let used = instance.used_steps().filter(|_| instance.step.cache_on.is_some());
        digest(used.filter_map(|(step, name)| match (&step.artifact, &step.cache_on) {
            (Some(_), _) => cache_key::hash_file(&environment.placeholders[step.name()]).ok(),
            (None, Some(_)) => Some(CacheKey::read(&self.dir(name))?.time),
            (None, None) => None,
        }))
    }

    /// Makes sure that the step's result exists. Returns the directory that it adds to PATH.
    pub(super) fn ensure(
        &mut self,
        instance: &Instance,
        before: &Environment,
    ) -> Result<Option<PathBuf>> {
        let Instance { step, name, .. } = instance;
        let (product, dir) = (&before.placeholders[step.name()], self.dir(name));
        if step.artifact.is_some() && self.pack.is_some() {
            self.report(name, "prebuilt");
            return product.metadata().map(|_| None).at(product);
        }
        // If `check` would find an earlier run's result, it does not show that the node has one.
        let mut checked = step.check.iter().flatten().flat_map(|word| config::names_in(word));
        let checks_own_result = match step.artifact {
            Some(_) => CacheKey::is_in(&dir),
            None => checked.any(|name| name == step.name()),
        };
        // In a search for a commit, it would find the result of the commit before.
        let is_search = self.config.lender.is_some();
        let may_be_installed = !(checks_own_result || is_search && dir.exists());
        if step.check.is_some() && may_be_installed && instance.check(before).is_ok() {
            self.report(name, "already installed on this node");
            self.reserved.retain(|_, reservation| reservation.step != *name);
            return Ok(None);
        }
        for reservation in self.reserved.values().filter(|reserved| reserved.step == *name) {
            reservation.lock.as_ref().map_err(Clone::clone)?;
        }

        let path = step.path.as_ref().map(|path| self.config.root.join(before.expand(path)));
        if self.borrowed.contains_key(name) {
            return Ok(path);
        }
        let mut after = before.clone();
        path.iter().for_each(|dir| after.prepend("PATH", dir));
        let _lock = self.lock(name, name, Access::Exclusive)?;
        self.make(instance, (before, &after), checks_own_result && !is_search)?;
        if CacheKey::read(&dir).is_some_and(|key| key.checkout.is_none()) {
            self.reserved.remove(&checkout_lock_name(name));
        }
        Ok(path)
    }

    /// Runs the step's commands, unless its cache key shows that the result is current.
    fn make(
        &self,
        instance: &Instance,
        (before, after): (&Environment, &Environment),
        checks_own_result: bool,
    ) -> Result<()> {
        let (Instance { step, name, .. }, cache) = (instance, &self.config.cache);
        let (product, dir) = (&before.placeholders[step.name()], self.dir(name));
        let is_cached = step.cache_on.is_some();
        let (inputs, earlier) =
            (cache_key::inputs(step, before, cache)?, self.earlier_results(instance, before));
        let artifact = || step.artifact.as_ref().and_then(|_| cache_key::hash_file(product).ok());
        let cmake_files = || (!is_cached).then(|| cache_key::cmake_files(&dir, cache)).flatten();
        let found = CacheKey::read(&dir).filter(|found| {
            (&found.inputs, &found.earlier) == (&inputs, &earlier)
                && found.checkout.as_ref().is_none_or(|root| *root == self.root())
                && found.cmake_files == cmake_files()
        });
        let may_skip = is_cached || checks_own_result;
        let is_current = may_skip && found.as_ref().is_some_and(|key| key.artifact == artifact());
        let is_set_up = self.trial.is_some_and(|trial| trial.is_set_up) && found.is_some();
        if is_set_up || is_current && instance.check(after).is_ok() {
            self.report(name, "cached");
            return Ok(());
        }
        // A check that was interrupted must not invalidate the cache.
        cancel::check()?;
        let is_used_earlier = instance.earlier.iter().any(|(earlier, _)| earlier.uses(step.name()));
        let is_stale = found.is_none() && !is_used_earlier;
        if (is_cached || is_stale) && dir.exists() {
            std::fs::remove_dir_all(&dir).at(&dir)?;
        }
        std::fs::create_dir_all(&dir).at(&dir)?;
        let log = files::display_path(&instance.log);
        self.progress.busy(&format!("set-up {name}: running, with its log in {log}"));
        let made = instance.run(&step.run, before).and_then(|()| {
            let built = self.built(step, before).filter(|built| built != product);
            built.map_or(Ok(()), |built| crate::runner::pack::copy(&built, product))?;
            instance.check(after)
        });
        let is_unchanged = || cache_key::inputs(step, before, cache).is_ok_and(|now| now == inputs);
        // A step that always runs gets a key even if it fails, to keep its incremental build.
        if may_skip && !(made.is_ok() && is_unchanged()) {
            return made;
        }
        let top = crate::git::find_root(&self.config.root).unwrap_or(self.config.root.clone());
        let is_portable = is_cached
            && step.artifact.is_none()
            && step.uses(step.name())
            && !dir.starts_with(&top)
            && !cache_key::refers_to(&dir, &top, None);
        let key = CacheKey {
            inputs,
            earlier,
            checkout: (!is_portable).then(|| self.root()),
            artifact: (is_cached || step.check.is_some()).then(artifact).flatten(),
            cmake_files: cmake_files(),
            time: chrono::Utc::now().to_rfc3339(),
        };
        made.and(key.write(&dir))
    }

    fn report(&self, name: &str, how: &str) {
        self.progress.line(&format!("set-up {name}: {how}"));
    }
}

/// The lock on a result that may refer to the checkout that built it.
fn checkout_lock_name(name: &str) -> String {
    format!("{name} for one checkout")
}
