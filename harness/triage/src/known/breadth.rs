//! Entries that excuse more than was meant: anything at all, or all that another entry does.

use super::format::Matching;
use super::key::splits;
use super::{Condition, Index, Rule};
use crate::model::TestId;

/// Names with nothing in common but what most names have.
const UNRELATED_NAMES: [&str; 3] = ["test_a", "test_all_reduce_nccl", "test_Quiz7"];
const UNRELATED_MESSAGES: [&str; 5] =
    ["Timeout", "SEGFAULT", "assert 0", "KeyError: 'q'", "no such device"];
const GENERIC_MESSAGES: [&str; 6] = [
    "AssertionError: Scalars are not equal!",
    "AssertionError: Scalars are not close!",
    "AssertionError: Tensor-likes are not equal!",
    "AssertionError: Tensor-likes are not close!",
    "Arrays are not equal",
    "RuntimeError: Process 0 exited with error code 10 and exception:",
];

impl Rule {
    pub(super) fn names_any_test(&self) -> bool {
        let classes = ["ring", "pkg.Mesh", "Q"];
        let mut tests = classes.into_iter().zip(UNRELATED_NAMES);
        !self.is_literal() && tests.all(|(class, name)| self.names(&TestId::new(class, name)))
    }

    pub(super) fn wants_any_message(&self) -> bool {
        let Some(wanted) = &self.message else { return true };
        UNRELATED_MESSAGES.into_iter().all(|message| wanted.is_found_in(message))
    }

    /// Such as `Scalars are not equal!`, which any failed comparison of PyTorch's starts with.
    pub(super) fn wants_generic_words(&self) -> bool {
        let Some(wanted) = &self.message else { return false };
        let is_generic = |text: &String| text.contains(" are not ") || text.contains("exited with");
        !wanted.is_whole_cause()
            && GENERIC_MESSAGES.into_iter().any(|message| wanted.is_found_in(message))
            && wanted.literals().iter().any(is_generic)
    }

    /// Whether `other` would add nothing, if both named the same tests.
    fn covers(&self, other: &Self) -> bool {
        let (broad, narrow) = (&self.entry, &other.entry);
        let is_implied = |wanted: &Condition| other.conditions.iter().any(|it| wanted.covers(it));
        (broad.suite.is_none() || broad.suite == narrow.suite)
            && (broad.kind.is_none() || broad.kind == narrow.kind)
            && broad.expires.is_none_or(|day| narrow.expires.is_some_and(|other| other <= day))
            && broad.blocks >= narrow.blocks
            && (narrow.flaky || !broad.flaky)
            && self.message.as_ref().is_none_or(|wanted| {
                other.message.as_ref().is_some_and(|other| wanted.covers(other))
            })
            && self.conditions.iter().all(is_implied)
    }
}

/// The entry `narrow` changes nothing, because `broad` excuses all that it does.
pub struct Shadow {
    pub broad: usize,
    pub narrow: usize,
    /// False if the keys may name different tests: `ring.copy` can be a name of its own.
    pub is_certain: bool,
}

pub fn shadows(rules: &[Rule]) -> Vec<Shadow> {
    let index = Index::new(rules);
    let shadow_over = |narrow: usize| {
        let rule = &rules[narrow];
        // Of two that cover each other, the later goes.
        let hides = |broad: &usize| {
            let other = &rules[*broad];
            *broad != narrow
                && other.covers(rule)
                && (*broad < narrow || !rule.covers(other) || !name_alike(rule, other))
        };
        let shadow = |broad, is_certain| Shadow { broad, narrow, is_certain };
        let first_twin = (0..narrow).rev().take_while(|twin| rules[*twin].key == rule.key).last();
        let twins = (first_twin.unwrap_or(narrow)..rules.len())
            .take_while(|twin| rules[*twin].key == rule.key)
            .filter(|twin| rules[*twin].entry.matching == rule.entry.matching);
        if let Some(broad) = twins.into_iter().find(hides) {
            return Some(shadow(broad, true));
        }
        // A glob that matches another's text matches all that the other does, unless a `?`
        // stands in for a `*`.
        let takes_in = |other: &Rule| match rule.entry.matching {
            Matching::Literal => true,
            Matching::Glob => {
                other.entry.matching == Matching::Glob
                    && !(other.key.contains('?') && rule.key.contains('*'))
            }
            Matching::Regex => false,
        };
        let readings = std::iter::once(("", rule.key.as_str())).chain(splits(&rule.key));
        let found = readings.filter_map(|(class, name)| {
            let namers = index.rules_for(&TestId::new(class, name)).into_iter();
            let broad = namers.filter(|other| takes_in(&rules[*other])).find(hides)?;
            let is_certain = match class {
                // A pattern for names would take a class for the start of one.
                "" => {
                    rules[broad].pattern_spells_class()
                        || splits(name.split('[').next()?).next().is_none()
                }
                _ => class.rsplit(['.', ':']).next()?.starts_with(char::is_uppercase),
            };
            Some(shadow(broad, is_certain))
        });
        found.min_by_key(|shadow| !shadow.is_certain)
    };
    (0..rules.len()).filter_map(shadow_over).collect()
}

/// Whether two keys differ at most in their joiners.
fn name_alike(a: &Rule, b: &Rule) -> bool {
    a.entry.matching == b.entry.matching && a.key.replace("::", ".") == b.key.replace("::", ".")
}
