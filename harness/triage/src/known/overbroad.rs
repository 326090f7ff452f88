//! Finds overbroad entries, which match any test or failure, and entries that others shadow.

use super::format::Matching;
use super::key::splits;
use super::{Condition, Index, Rule};
use crate::model::{COLLECTION_FAILURE, TestId};

/// A pattern that matches all of these is taken to match any test.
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
    pub(super) fn matches_any_test(&self) -> bool {
        let classes = ["ring", "pkg.Mesh", "Q"];
        let mut tests = classes.into_iter().zip(UNRELATED_NAMES);
        !self.is_literal() && tests.all(|(class, name)| self.names(&TestId::new(class, name)))
    }

    pub(super) fn matches_any_message(&self) -> bool {
        let Some(wanted) = &self.message else { return true };
        UNRELATED_MESSAGES.into_iter().all(|message| wanted.is_found_in(message))
    }

    /// For example `Scalars are not equal!`, which starts every failed PyTorch comparison.
    pub(super) fn has_generic_message(&self) -> bool {
        let Some(wanted) = &self.message else { return false };
        let is_generic = |text: &String| text.contains(" are not ") || text.contains("exited with");
        wanted.is_found_in(COLLECTION_FAILURE)
            && wanted.literals.iter().any(|text| text.contains("collection"))
            || !wanted.is_whole_cause()
                && GENERIC_MESSAGES.into_iter().any(|message| wanted.is_found_in(message))
                && wanted.literals.iter().any(is_generic)
    }

    fn may_be_for_import_error(&self) -> bool {
        self.is_literal() && self.module.is_some()
    }

    /// Whether `other` would add nothing, if both named the same tests.
    fn covers(&self, other: &Self) -> bool {
        let (broad, narrow) = (&self.entry, &other.entry);
        let is_implied = |wanted: &Condition| other.conditions.iter().any(|it| wanted.covers(it));
        (broad.suite.is_none() || broad.suite == narrow.suite)
            && (broad.kind.is_none() || broad.kind == narrow.kind)
            && broad.expires.is_none_or(|day| narrow.expires.is_some_and(|other| other <= day))
            && broad.blocks >= narrow.blocks
            && (broad.skip || !narrow.skip)
            && (self.is_literal() || !other.may_be_for_import_error())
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
        // If two rules cover each other, the later one is reported.
        let shadows_it = |broad: &usize| {
            let other = &rules[*broad];
            *broad != narrow
                && other.covers(rule)
                && (*broad < narrow || !rule.covers(other) || !have_same_key(rule, other))
        };
        let shadow = |broad, is_certain| Shadow { broad, narrow, is_certain };
        let first_sibling =
            (0..narrow).rev().take_while(|sibling| rules[*sibling].key == rule.key).last();
        let siblings = (first_sibling.unwrap_or(narrow)..rules.len())
            .take_while(|sibling| rules[*sibling].key == rule.key)
            .filter(|sibling| rules[*sibling].entry.matching == rule.entry.matching);
        if let Some(broad) = siblings.into_iter().find(shadows_it) {
            return Some(shadow(broad, true));
        }
        // A glob that matches another's text matches all that the other does, unless a `?`
        // stands in for a `*`.
        let includes = |other: &Rule| match rule.entry.matching {
            Matching::Literal => true,
            Matching::Glob => {
                other.entry.matching == Matching::Glob
                    && !(other.key.contains('?') && rule.key.contains('*'))
            }
            Matching::Regex => false,
        };
        let splittings = std::iter::once(("", rule.key.as_str())).chain(splits(&rule.key));
        let found = splittings.filter_map(|(class, name)| {
            let matching = index.rules_for(&TestId::new(class, name)).into_iter();
            let broad = matching.filter(|other| includes(&rules[*other])).find(shadows_it)?;
            let is_certain = match class {
                // A pattern for test names could mistake the class for the start of a name.
                "" => {
                    rules[broad].pattern_includes_class()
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
fn have_same_key(a: &Rule, b: &Rule) -> bool {
    a.entry.matching == b.entry.matching && a.key.replace("::", ".") == b.key.replace("::", ".")
}
