//! Lets a run in one of `blame`'s worktrees use the set-up results of the user's own checkout.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use super::{Reservation, Setup};
use crate::config::{Config, Lender, Variant};
use crate::runner::cache_key::{self, CacheKey};
use crate::store::lock::Access;
use crate::sync::Locked;
use harness_triage::text::digest;

/// Whether each result refers to the checkout, by its directory and the time it was made. Finding
/// out reads all of a virtualenv.
static REFERS_TO_CHECKOUT: Mutex<BTreeMap<(PathBuf, String), bool>> = Mutex::new(BTreeMap::new());

impl Setup<'_> {
    /// Borrows the variant's cached results that have the same inputs in the worktree, and hold
    /// nothing of the user's checkout. They are only read, and are locked against other runs.
    pub(super) fn borrow(&mut self, variant: &Variant, lender: &Lender) {
        let Ok(mut config) = Config::from_text(self.config.text.clone(), &self.config.file) else {
            return;
        };
        config.cache = lender.cache.clone();
        let theirs = Setup::new(&config, None, self.logs.clone(), self.progress);
        let Ok((_, base, source)) = self.locate(variant) else { return };
        let environment =
            theirs.environment(variant, variant.suite.source.as_ref().map(|_| &*base));
        for instance in theirs.instances(variant.suite, &environment) {
            let (step, name, dir) = (instance.step, &instance.name, theirs.dir(&instance.name));
            let is_self_contained = step.cache_on.is_some()
                && step.artifact.is_none()
                && step.uses(step.name())
                && instance.used_steps().all(|(step, earlier)| {
                    self.borrowed.contains_key(earlier)
                        || step.check.is_some() && !CacheKey::is_in(&theirs.dir(earlier))
                });
            if !is_self_contained || self.borrowed.contains_key(name) {
                continue;
            }
            let (lock, key) = theirs.reservations(&instance, &environment, &source).remove(0);
            let is_current = || {
                let found = CacheKey::read(&dir).filter(|found| found.inputs == key)?;
                (found.earlier == theirs.earlier_results(&instance, &environment)).then_some(found)
            };
            let Some(found) = is_current() else { continue };
            let held = theirs.lock(&digest([&lock]), name, Access::Shared(&key));
            let refers = || cache_key::refers_to(&dir, &lender.top, Some(&lender.cache));
            let is_portable = found.checkout.is_none()
                || !*REFERS_TO_CHECKOUT
                    .locked()
                    .entry((dir.clone(), found.time))
                    .or_insert_with(refers);
            // Another run may have replaced the result before it was locked.
            if is_portable && is_current().is_some() {
                let reservation = Reservation { step: name.clone(), lock: held };
                self.reserved.insert(format!("{lock}, borrowed"), reservation);
                self.borrowed.insert(name.clone(), dir);
            }
        }
    }
}
