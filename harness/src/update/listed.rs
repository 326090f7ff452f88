//! What to do with each key that is in the list already.

use super::Options;
use super::edit::{Action, Edit};
use super::evidence::{Evidence, Platforms};
use super::retire::{Narrowing, Streak, narrowing};
use crate::config::Variant;
use crate::error::Result;
use crate::known::Rule;
use crate::model::{TestId, VARIANT};
use crate::past::{Mark, Sighting, Visit};
use crate::triage::Rename;

/// A key, with the past of each test that it names.
pub struct Listed<'a> {
    pub key: &'a str,
    pub rules: &'a [Rule],
    pub tests: &'a [(&'a TestId, &'a [Sighting])],
}

impl<'a> Listed<'a> {
    fn edit(&self, action: Action, reason: impl Into<String>) -> Edit {
        Edit { action, key: self.key.to_owned(), reason: reason.into() }
    }

    /// Of all its tests in the suites that its entries are for, in order.
    fn sightings(&self) -> Vec<&'a Sighting> {
        let all = self.tests.iter().flat_map(|(_, sightings)| *sightings);
        let in_suite = |sighting: &&Sighting| {
            self.rules.iter().any(|rule| sighting.visit.may_be_of(rule.entry.suite.as_deref()))
        };
        in_order(all.filter(in_suite))
    }
}

fn in_order<'a>(sightings: impl Iterator<Item = &'a Sighting>) -> Vec<&'a Sighting> {
    let mut sightings: Vec<_> = sightings.collect();
    sightings.sort_by_key(|sighting| (sighting.visit.moment, sighting.mark));
    sightings
}

/// Whether the last run that exercised it saw a failure, if any did.
fn failed_last(sightings: &[&Sighting]) -> Option<bool> {
    sightings.iter().rfind(|sighting| sighting.ran()).map(|last| last.saw_failure())
}

pub struct Plan<'a> {
    pub evidence: &'a Evidence<'a>,
    pub variants: &'a [Variant<'a>],
    pub options: &'a Options,
    pub edits: Vec<Edit>,
    pub proposals: Vec<Edit>,
    pub notes: Vec<String>,
}

impl Plan<'_> {
    fn edit_or_propose(&mut self, is_asked_for: bool, edit: Edit) {
        if is_asked_for { &mut self.edits } else { &mut self.proposals }.push(edit);
    }

    pub fn retire_on_request(&mut self, listed: &Listed) {
        let reason = match failed_last(&listed.sightings()) {
            Some(false) => "it is known to be fixed, and passed in the last run that exercised it",
            Some(true) => {
                "it is known to be fixed, although it failed in the last run that exercised it"
            }
            None => "it is known to be fixed; no run exercised it",
        };
        self.edits.push(listed.edit(Action::Retire { position: None }, reason));
    }

    /// Says whether the key is dealt with.
    pub fn settle_stale(&mut self, listed: &Listed, rename: Option<&Rename>) -> Result<bool> {
        let mut sightings = listed.sightings();
        // The old name may live on elsewhere, and a rename is for the last run's platform.
        sightings.retain(|sighting| {
            rename.is_none() || self.evidence.is_current_platform(&sighting.visit)
        });
        let platforms = if rename.is_some() { Platforms::Possible } else { Platforms::Proven };
        match (self.evidence.may_still_exist(&sightings, platforms)?, rename) {
            (Some(visit @ Visit { source, .. }), _) => {
                let (key, place) = (listed.key, visit.on_platform());
                if self.options.prune || rename.is_some() {
                    self.notes.push(format!("{key} stays: {source} has it{place}, and no later run is known to be all of that suite there"));
                }
                return Ok(false);
            }
            (None, Some(Rename { to, reason, .. })) => {
                let reason = format!("the old name is gone, and the new one fails; {reason}");
                self.edits.push(listed.edit(Action::Rename { to: to.clone() }, reason));
            }
            (None, None) => match listed
                .rules
                .iter()
                .find_map(|rule| rule.unmet_platform(self.evidence.complete_runs()))
            {
                Some(platform) => self
                    .notes
                    .push(format!("{} stays: no complete run is on {platform}", listed.key)),
                None => self.edit_or_propose(
                    self.options.prune,
                    listed.edit(Action::Prune, "it matches no test"),
                ),
            },
        }
        Ok(true)
    }

    /// A variant that `rule` is for and that has not run, beside one that has.
    fn unseen_variant(&self, rule: &Rule, sightings: &[&Sighting]) -> Option<String> {
        let is_unseen = |variant: &&Variant| {
            let suite = Some(variant.suite.name());
            let mut visits = sightings
                .iter()
                .map(|sighting| &sighting.visit)
                .filter(|visit| visit.suite.as_deref() == suite);
            let is_own = |sighting: &&Sighting| {
                sighting.ran()
                    && sighting.visit.suite.as_deref() == suite
                    && sighting.visit.facts.get(VARIANT) == variant.name.as_ref()
            };
            !sightings.iter().any(is_own)
                && visits.any(|visit| {
                    rule.misfit(
                        suite,
                        &visit.facts.clone().into_iter().chain(variant.written_facts()).collect(),
                    )
                    .is_none()
                })
        };
        self.variants.iter().find(is_unseen).map(|variant| variant.label.clone())
    }

    pub fn weigh_passes(&mut self, listed: &Listed) -> Result<()> {
        for rule in listed.rules {
            let fits = |sighting: &&Sighting| {
                rule.misfit(sighting.visit.suite.as_deref(), &sighting.visit.facts).is_none()
            };
            let mut tests = Vec::new();
            for (_, sightings) in listed.tests.iter().filter(|(id, _)| rule.names(id)) {
                let sightings: Vec<_> = sightings.iter().filter(fits).collect();
                // To forget a test that never passed again is to prune it.
                let was_failing = failed_last(&sightings) == Some(true);
                let platforms = if was_failing { Platforms::Proven } else { Platforms::Possible };
                if was_failing && !self.options.prune
                    || self.evidence.may_still_exist(&sightings, platforms)?.is_some()
                {
                    tests.push(sightings);
                }
            }
            let Some(streak) = Streak::of(rule, &tests) else { continue };
            let all = in_order(tests.iter().flatten().copied());
            let passes = all
                .iter()
                .filter(|sighting| sighting.mark == Mark::Passed)
                .map(|pass| &pass.visit.facts);
            if let Some(platform) = rule
                .unmet_platform(passes)
                .or_else(|| self.unseen_variant(rule, &all))
                .filter(|_| streak.is_enough())
            {
                self.notes.push(format!(
                    "{} stays: it has not been seen to pass on {platform}",
                    listed.key
                ));
            } else if streak.is_enough() {
                let position = (listed.rules.len() > 1).then_some(rule.position);
                self.edits.push(listed.edit(Action::Retire { position }, streak.describe(rule)));
            } else if let Some(Narrowing { fact, wanted, reason }) = narrowing(rule, &all) {
                let action = Action::Narrow { position: rule.position, fact, wanted };
                self.edit_or_propose(self.options.narrow, listed.edit(action, reason));
            } else if failed_last(&all) == Some(false) {
                self.notes.push(format!("{} stays: {}", listed.key, streak.describe(rule)));
            }
        }
        Ok(())
    }
}
