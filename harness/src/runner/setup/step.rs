//! Takes one set-up step, unless its result is there and was made from the same.

use std::path::{Path, PathBuf};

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

/// A step as one variant takes it.
pub struct Instance<'a> {
    pub step: &'a Step,
    pub name: String,
    /// The suite's steps before it, with their names.
    pub earlier: Vec<(&'a Step, String)>,
}

impl Instance<'_> {
    fn mentions(&self, placeholder: &str) -> bool {
        self.step.mentions().iter().any(|name| name == placeholder)
    }
}

impl Setup<'_> {
    /// The locks that keep other runs from replacing its result, each with a key. Runs with the
    /// same key would make the same.
    pub(super) fn reservations(
        &self,
        own: &Instance,
        before: &Environment,
        source: &Facts,
    ) -> Vec<(String, String)> {
        let (Instance { step, name, .. }, config) = (own, self.config);
        if step.artifact.is_some() && self.pack.is_some() {
            return Vec::new();
        }
        let (root, inputs) = (self.root(), cache_key::inputs(step, before, &config.cache).ok());
        let key = match (&inputs, &step.cache_on) {
            (Some(inputs), Some(_)) => inputs.clone(),
            _ => {
                let source = own.mentions(config::SOURCE).then_some(source);
                format!("{inputs:?} {root} {source:?} {}", self.build_key)
            }
        };
        let is_in_cache =
            [config::CACHE, config::SOURCE].into_iter().any(|name| own.mentions(name))
                || config.steps.iter().any(|other| own.mentions(other.name.get_ref()));
        let place = if is_in_cache { "the cache" } else { &root };
        let mut wanted = vec![(format!("{name} in {place}"), key.clone())];
        wanted.extend(self.built(step, before).map(|file| (format!("{}", file.display()), key)));
        let serves_any = CacheKey::read(&self.dir(name))
            .is_some_and(|key| key.checkout.is_none() && Some(key.inputs) == inputs);
        wanted.extend((is_in_cache && !serves_any).then(|| (for_one_checkout(name), root)));
        wanted
    }

    fn root(&self) -> String {
        self.config.root.display().to_string()
    }

    /// A cached step is out of date when an earlier result that it uses has been made anew.
    fn earlier_results(&self, own: &Instance, environment: &Environment) -> String {
        let used = own.earlier.iter().filter(|(step, _)| {
            own.step.cache_on.is_some()
                && (step.path.is_some() || own.mentions(step.name.get_ref()))
        });
        digest(used.filter_map(|(step, name)| match (&step.artifact, &step.cache_on) {
            (Some(_), _) => cache_key::content(&environment.placeholders[step.name.get_ref()]).ok(),
            (None, Some(_)) => Some(CacheKey::read(&self.dir(name))?.time),
            (None, None) => None,
        }))
    }

    /// Gives the folder that it adds to PATH.
    pub(super) fn take(&mut self, own: &Instance, before: &Environment) -> Result<Option<PathBuf>> {
        let Instance { step, name, .. } = own;
        let (product, dir) = (&before.placeholders[step.name.get_ref()], self.dir(name));
        if step.artifact.is_some() && self.pack.is_some() {
            self.note(name, "prebuilt");
            return product.metadata().map(|_| None).at(product);
        }
        // What an earlier run made is not the machine's own.
        let mut checked = step.check.iter().flatten().flat_map(|word| config::names_in(word));
        let checks_own_result = match step.artifact {
            Some(_) => CacheKey::is_in(&dir),
            None => checked.any(|name| name == step.name.get_ref()),
        };
        if step.check.is_some() && !checks_own_result && self.check(own, before).is_ok() {
            self.note(name, "the machine has it");
            self.reserved.retain(|_, reservation| reservation.step != *name);
            return Ok(None);
        }
        let mut reserved = self.reserved.values().filter(|reservation| reservation.step == *name);
        reserved.try_for_each(|reservation| {
            reservation.lock.as_ref().map(drop).map_err(Clone::clone)
        })?;

        let path = step.path.as_ref().map(|path| self.config.root.join(before.expand(path)));
        let mut after = before.clone();
        path.iter().for_each(|dir| after.prepend("PATH", dir));
        let _lock = self.lock(name, name, Access::Exclusive)?;
        self.make(own, (before, &after), checks_own_result)?;
        if CacheKey::read(&dir).is_some_and(|key| key.checkout.is_none()) {
            self.reserved.remove(&for_one_checkout(name));
        }
        Ok(path)
    }

    /// Runs its commands, unless its stamp shows that there is no need.
    fn make(
        &self,
        own: &Instance,
        (before, after): (&Environment, &Environment),
        checks_own_result: bool,
    ) -> Result<()> {
        let (Instance { step, name, .. }, cache) = (own, &self.config.cache);
        let (product, dir) = (&before.placeholders[step.name.get_ref()], self.dir(name));
        let is_cached = step.cache_on.is_some();
        let (inputs, earlier) =
            (cache_key::inputs(step, before, cache)?, self.earlier_results(own, before));
        let artifact = || step.artifact.as_ref().and_then(|_| cache_key::content(product).ok());
        let cmake_files = || (!is_cached).then(|| cache_key::cmake_files(&dir, cache)).flatten();
        let found = CacheKey::read(&dir).filter(|found| {
            (&found.inputs, &found.earlier) == (&inputs, &earlier)
                && found.checkout.as_ref().is_none_or(|root| *root == self.root())
                && found.cmake_files == cmake_files()
        });
        let may_skip = is_cached || checks_own_result;
        if found.as_ref().is_some_and(|found| may_skip && found.artifact == artifact())
            && self.check(own, after).is_ok()
        {
            self.note(name, "cached");
            return Ok(());
        }
        // A check that an interrupt cut short says nothing against the cache.
        cancel::check()?;
        let mut before_it = own.earlier.iter().flat_map(|(earlier, _)| earlier.mentions());
        let is_stale = found.is_none() && !before_it.any(|name| name == *step.name.get_ref());
        if (is_cached || is_stale) && dir.exists() {
            std::fs::remove_dir_all(&dir).at(&dir)?;
        }
        std::fs::create_dir_all(&dir).at(&dir)?;
        let log = files::display_path(&self.log(name));
        self.progress.busy(&format!("set-up {name}: running, with its log in {log}"));
        let made =
            step.run.iter().try_for_each(|words| self.run(own, words, before)).and_then(|()| {
                let built = self.built(step, before).filter(|built| built != product);
                built.map_or(Ok(()), |built| crate::runner::pack::copy(&built, product))?;
                self.check(own, after)
            });
        let is_sound = || {
            made.is_ok() && cache_key::inputs(step, before, cache).is_ok_and(|now| now == inputs)
        };
        // After a compiler's error the folder is still worth keeping.
        if !may_skip || is_sound() {
            let serves_any = is_cached
                && step.artifact.is_none()
                && own.mentions(step.name.get_ref())
                && !cache_key::refers_to_checkout(&dir, self.config);
            let key = CacheKey {
                inputs,
                earlier,
                checkout: (!serves_any).then(|| self.root()),
                artifact: (is_cached || step.check.is_some()).then(artifact).flatten(),
                cmake_files: cmake_files(),
                time: chrono::Utc::now().to_rfc3339(),
            };
            return made.and(key.write(&dir));
        }
        made
    }

    /// Whether its result is there.
    fn check(&self, own: &Instance, environment: &Environment) -> Result<()> {
        let product: &Path = &environment.placeholders[own.step.name.get_ref()];
        own.step.check.iter().try_for_each(|words| self.run(own, words, environment))?;
        own.step.artifact.iter().try_for_each(|_| product.metadata().map(drop).at(product))
    }

    fn run(&self, own: &Instance, words: &[String], environment: &Environment) -> Result<()> {
        supervisor::run(
            &environment.command(words)?,
            Log::new(self.log(&own.name)),
            own.step.timeout.0,
        )
    }

    fn log(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    fn note(&self, name: &str, how: &str) {
        self.progress.line(&format!("set-up {name}: {how}"));
    }
}

/// The lock on a result that may refer to the checkout in which it was made.
fn for_one_checkout(name: &str) -> String {
    format!("{name} for one checkout")
}
