//! The known-failures list: its format, its faults, and which entries speak of which test.

mod breadth;
mod condition;
mod document;
mod excuse;
mod format;
mod index;
pub mod key;
pub mod lint;
mod literals;
mod pattern;
mod source;
mod validate;

use std::sync::Arc;

pub use condition::{Condition, Version, version};
pub use document::Document;
pub use excuse::{Excuse, Mismatch, quoted};
pub use format::{Entry, FactMatcher, ListFile};
pub use index::Index;
pub use lint::{Severity, lint};
pub use pattern::Expression;

use crate::error::Result;
use crate::model::{Facts, SuiteRun, TestId};
use format::Matching;
use pattern::KeyPattern;

/// A usable list, ready to be asked.
#[derive(Default)]
pub struct List {
    /// In the file's order, so those of one key are together.
    pub rules: Vec<Rule>,
    pub categories: Vec<String>,
    pub orphan_categories: Vec<String>,
    /// The faults that `lint` fails on, other than orphans.
    pub faults: Vec<Fault>,
}

pub struct Fault {
    pub problem: String,
    /// The keys of the entries that it is about.
    pub keys: Vec<String>,
}

/// An entry with its key, and with its patterns parsed.
pub struct Rule {
    pub key: String,
    /// The key as runs spell it, if it is a node id of pytest's or has a secret.
    recorded_key: Option<String>,
    /// Its place among its key's entries.
    pub position: usize,
    pub entry: Entry,
    /// Its category's.
    pub owner: Option<Arc<str>>,
    /// Its own ticket, or else its category's.
    pub issue: Option<Arc<str>>,
    pub short_limit: Option<std::time::Duration>,
    /// Present unless the key is literal.
    pattern: Option<KeyPattern>,
    pub message: Option<Arc<Expression>>,
    conditions: Vec<Condition>,
    /// Present where suites have lists of their own.
    reach: Option<Arc<SuiteScope>>,
}

/// The suites that a list speaks for.
#[derive(Clone)]
pub enum SuiteScope {
    Only(Vec<String>),
    AllBut(Vec<String>),
}

impl SuiteScope {
    pub fn has(&self, suite: Option<&str>) -> bool {
        let (Self::Only(names) | Self::AllBut(names)) = self;
        names.iter().any(|name| Some(name.as_str()) == suite) == matches!(self, Self::Only(_))
    }
}

impl List {
    /// `place` says where the text is from.
    pub fn parse(text: &str, place: &str) -> Result<Self> {
        let (list, findings) = lint(text, None);
        let broken = findings.iter().filter(|finding| finding.severity == Severity::Broken);
        let shown: Vec<_> = broken.map(|finding| finding.show(place)).collect();
        list.ok_or_else(|| {
            error!(Usage, "the list of known failures is broken\n{}", shown.join("\n"))
        })
    }

    /// Adds the entries of `other`, which hold only within `reach`.
    pub fn append(&mut self, other: Self, reach: &SuiteScope) {
        let reach = Some(Arc::new(reach.clone()));
        self.rules
            .extend(other.rules.into_iter().map(|rule| Rule { reach: reach.clone(), ..rule }));
        self.categories.extend(other.categories);
        self.orphan_categories.extend(other.orphan_categories);
        self.faults.extend(other.faults);
    }

    /// Each key's rules.
    pub fn by_key(&self) -> indexmap::IndexMap<&str, &[Rule]> {
        let keys = self.rules.chunk_by(|a, b| a.key == b.key);
        keys.map(|rules| (rules[0].key.as_str(), rules)).collect()
    }
}

impl Rule {
    pub fn is_literal(&self) -> bool {
        self.pattern.is_none()
    }

    /// `test_a*` is about names, and must not take in every test of a module `test_a`.
    fn pattern_spells_class(&self) -> bool {
        match self.entry.matching {
            Matching::Literal => false,
            Matching::Glob => self.key.contains('.') || self.key.contains("::"),
            Matching::Regex => self.key.contains(r"\.") || self.key.contains("::"),
        }
    }

    pub fn names(&self, id: &TestId) -> bool {
        let Some(pattern) = &self.pattern else {
            return std::iter::once(&self.key)
                .chain(&self.recorded_key)
                .any(|key| key::spells(key, id));
        };
        let in_class =
            |joiner: &&str| key::spellings(id, joiner).iter().any(|form| pattern.matches(form));
        pattern.matches(&id.name)
            || self.pattern_spells_class() && key::JOINERS.iter().any(in_class)
    }

    pub fn reaches(&self, suite: Option<&str>) -> bool {
        self.reach.as_ref().is_none_or(|reach| reach.has(suite))
    }

    /// The suites that it is for, unless that is any suite.
    pub fn suites(&self) -> Option<&[String]> {
        match (&self.entry.suite, self.reach.as_deref()) {
            (Some(suite), _) => Some(std::slice::from_ref(suite)),
            (None, Some(SuiteScope::Only(suites))) => Some(suites),
            (None, _) => None,
        }
    }

    /// Why this entry is not about a suite on its platform, if it is not.
    pub fn mismatch(&self, suite: Option<&str>, facts: &Facts) -> Option<Mismatch<'_>> {
        match self.entry.suite.as_deref() {
            _ if !self.reaches(suite) => Some(Mismatch::OtherList),
            Some(wanted) if suite != Some(wanted) => Some(Mismatch::Suite(wanted)),
            _ => self.conditions.iter().find(|wanted| !wanted.fits(facts)).map(Mismatch::Fact),
        }
    }

    /// A platform that its `when` names and none of `runs` is on.
    pub fn unmet_platform<'a>(
        &self,
        runs: impl Iterator<Item = &'a Facts> + Clone,
    ) -> Option<String> {
        self.conditions.iter().find_map(|condition| condition.unmet_choice(runs.clone()))
    }

    pub fn is_about(&self, suite: &SuiteRun) -> bool {
        self.mismatch(suite.name.as_deref(), &suite.facts).is_none()
    }
}
