//! Lets the runs of `blame`, which have a cache of their own, use the user's set-up results.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use super::step::Instance;
use super::{Reservation, Setup};
use crate::config::{Config, Lender, Variant};
use crate::runner::cache_key::{self, CacheKey};
use crate::runner::environment::Environment;
use crate::store::lock::Access;
use crate::sync::Locked;
use harness_triage::model::Facts;
use harness_triage::text::digest;

/// Whether each result refers to the checkout, by its directory and the time it was made. Finding
/// out reads all of a virtualenv.
static REFERS_TO_CHECKOUT: Mutex<BTreeMap<(PathBuf, String), bool>> = Mutex::new(BTreeMap::new());

impl Setup<'_> {
    /// Borrows the cached results that have the same inputs here, and hold nothing of another
    /// checkout. A step that runs may write to any result that it uses, so those are not borrowed.
    pub(super) fn borrow(&mut self, variants: &[&Variant], lender: &Lender) {
        let Ok(mut config) = Config::from_text(self.config.text.clone(), &self.config.file) else {
            return;
        };
        config.cache = lender.cache.clone();
        let theirs = Setup::new(&config, None, self.logs.clone(), self.progress);
        let (mut usable, mut uses) = (BTreeMap::new(), Vec::new());
        for variant in variants {
            let Ok((_, base, source)) = self.locate(variant) else { continue };
            let source_dir = variant.suite.source.as_ref().map(|_| &*base);
            let environment = theirs.environment(variant, source_dir);
            // A step that the node satisfies has no result.
            let has_run = |name: &String| theirs.dir(name).exists();
            for instance in theirs.instances(variant.suite, &environment) {
                let used = instance
                    .used_steps()
                    .filter(|(step, name)| step.check.is_none() || has_run(name));
                uses.extend(used.map(|(_, earlier)| [instance.name.clone(), earlier.clone()]));
                let lent = theirs.lend(&instance, &environment, &source, lender);
                usable.extend(lent.map(|reservation| (instance.name, reservation)));
            }
        }
        let is_split = |usable: &BTreeMap<_, _>, [a, b]: &[String; 2]| {
            usable.contains_key(a) != usable.contains_key(b)
        };
        while let Some(pair) = uses.iter().find(|pair| is_split(&usable, pair)) {
            usable.retain(|name, _| !pair.contains(name));
        }
        for (name, reservation) in usable {
            self.borrowed.insert(name.clone(), theirs.dir(&name));
            self.reserved.insert(format!("{name}, borrowed"), reservation);
        }
    }

    /// Locks the step's result against other runs, if it is current and serves this checkout.
    fn lend(
        &self,
        instance: &Instance,
        environment: &Environment,
        source: &Facts,
        lender: &Lender,
    ) -> Option<Reservation> {
        let (step, dir) = (instance.step, self.dir(&instance.name));
        if step.cache_on.is_none() || step.artifact.is_some() || !step.uses(step.name()) {
            return None;
        }
        let (name, key) = self.reservations(instance, environment, source).remove(0);
        let current = || {
            let found = CacheKey::read(&dir).filter(|found| found.inputs == key)?;
            (found.earlier == self.earlier_results(instance, environment)).then_some(found)
        };
        current()?;
        let lock = self.lock(&digest([&name]), &instance.name, Access::Shared(&key));
        // Another run may have replaced the result before it was locked.
        let found = current()?;
        let refers = || cache_key::refers_to(&dir, &lender.top, Some(&lender.cache));
        let is_portable = found.checkout.is_none_or(|root| root == self.root())
            || !*REFERS_TO_CHECKOUT
                .locked()
                .entry((dir.clone(), found.time))
                .or_insert_with(refers);
        is_portable.then(|| Reservation { step: instance.name.clone(), lock })
    }
}
