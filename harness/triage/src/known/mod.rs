//! The known-failures list: its format, its lint, and which entries match which test.

mod condition;
mod document;
mod format;
mod index;
pub mod key;
pub mod lint;
mod matching;
mod omissions;
mod overbroad;
mod pattern;
mod prefilter;
mod schema;
mod source;

use std::sync::Arc;

use chrono::NaiveDate;

pub use condition::{Condition, Version, version};
pub use document::Document;
pub use format::{Entry, FactMatcher, ListFile};
pub use index::Index;
pub use lint::{Severity, lint};
pub use matching::{Excuse, Mismatch, quote_unexcused};
pub use omissions::Omission;
pub use pattern::Expression;

use crate::error::Result;
use crate::model::{Facts, SuiteRun, TestId};
use format::Matching;
use pattern::KeyPattern;

/// Starts the description of a category that the harness made, and that no person has explained.
pub const UNSTATED_CAUSE: &str = "The cause is not yet stated";

/// A list that has been validated and compiled.
#[derive(Default)]
pub struct List {
    /// In file order, so the rules of one key are adjacent.
    pub rules: Vec<Rule>,
    pub categories: Vec<String>,
    pub orphan_categories: Vec<String>,
    /// The faults that `lint` fails on, other than orphans.
    pub faults: Vec<Fault>,
}

pub struct Fault {
    pub problem: String,
    /// The keys of the entries at fault.
    pub keys: Vec<String>,
}

/// An entry with its key, and with its patterns parsed.
pub struct Rule {
    pub key: String,
    /// The key as runs record it, if it is a pytest node id or contains a secret.
    recorded_key: Option<String>,
    /// The name of the import error, if the key is the path of a Python file.
    module: Option<String>,
    /// The entry's index among its key's entries.
    pub position: usize,
    pub entry: Entry,
    /// The category's description.
    pub description: Arc<str>,
    /// The entry's owner, or else its category's.
    pub owner: Option<Arc<str>>,
    /// The entry's ticket, or else its category's.
    pub issue: Option<Arc<str>>,
    pub short_limit: Option<std::time::Duration>,
    /// Present unless the key is literal.
    pattern: Option<KeyPattern>,
    pub message: Option<Arc<Expression>>,
    conditions: Vec<Condition>,
    /// Present where suites have lists of their own.
    scope: Option<Arc<SuiteScope>>,
}

/// The suites to which a list applies.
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
    /// `origin` says where the text is from.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let (list, diagnostics) = lint(text, None, &[]);
        let broken =
            diagnostics.iter().filter(|diagnostic| diagnostic.severity == Severity::Broken);
        let shown: Vec<_> = broken.map(|diagnostic| diagnostic.show(origin)).collect();
        list.ok_or_else(|| {
            error!(Usage, "the list of known failures is broken\n{}", shown.join("\n"))
        })
    }

    /// Adds the entries of `other`, which apply only within `scope`.
    pub fn append(&mut self, other: Self, scope: &SuiteScope) {
        let scope = Some(Arc::new(scope.clone()));
        self.rules
            .extend(other.rules.into_iter().map(|rule| Rule { scope: scope.clone(), ..rule }));
        self.categories.extend(other.categories);
        self.orphan_categories.extend(other.orphan_categories);
        self.faults.extend(other.faults);
    }

    pub fn by_key(&self) -> indexmap::IndexMap<&str, &[Rule]> {
        let keys = self.rules.chunk_by(|a, b| a.key == b.key);
        keys.map(|rules| (rules[0].key.as_str(), rules)).collect()
    }
}

impl Rule {
    pub fn is_literal(&self) -> bool {
        self.pattern.is_none()
    }

    /// Whether the pattern is tried on qualified names. `test_a*` must not match a module `test_a`.
    fn pattern_includes_class(&self) -> bool {
        match self.entry.matching {
            Matching::Literal => false,
            Matching::Glob => self.key.contains('.') || self.key.contains("::"),
            Matching::Regex => self.key.contains(r"\.") || self.key.contains("::"),
        }
    }

    pub fn names(&self, id: &TestId) -> bool {
        let Some(pattern) = &self.pattern else {
            let mut keys = std::iter::once(&self.key).chain(&self.recorded_key);
            return keys.any(|key| key::matches_name(key, id));
        };
        let in_class =
            |joiner: &&str| key::spellings(id, joiner).iter().any(|form| pattern.matches(form));
        pattern.matches(&id.name)
            || self.pattern_includes_class() && key::JOINERS.iter().any(in_class)
    }

    pub fn has_expired(&self, day: NaiveDate) -> bool {
        self.entry.expires.is_some_and(|last| last < day)
    }

    /// Whether the entry keeps its tests from starting in this suite on this day.
    pub fn skips_in(&self, suite: &SuiteRun, day: NaiveDate) -> bool {
        self.entry.skip && !self.has_expired(day) && self.applies_to(suite)
    }

    /// Equal for the rules of one list, where suites have lists of their own.
    pub fn scope_id(&self) -> Option<usize> {
        self.scope.as_ref().map(|scope| Arc::as_ptr(scope).addr())
    }

    pub fn is_in_scope(&self, suite: Option<&str>) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.has(suite))
    }

    /// The suites to which the rule applies, or `None` for any suite.
    pub fn suites(&self) -> Option<&[String]> {
        match (&self.entry.suite, self.scope.as_deref()) {
            (Some(suite), _) => Some(std::slice::from_ref(suite)),
            (None, Some(SuiteScope::Only(suites))) => Some(suites),
            (None, _) => None,
        }
    }

    /// Why the rule does not apply to this suite and these facts, or `None` if it does.
    pub fn mismatch(&self, suite: Option<&str>, facts: &Facts) -> Option<Mismatch<'_>> {
        match self.entry.suite.as_deref() {
            _ if !self.is_in_scope(suite) => Some(Mismatch::OtherList),
            Some(wanted) if suite != Some(wanted) => Some(Mismatch::Suite(wanted)),
            _ => self.conditions.iter().find(|wanted| !wanted.fits(facts)).map(Mismatch::Fact),
        }
    }

    /// A platform listed in `when` that none of `runs` covered.
    pub fn unmet_platform<'a>(
        &self,
        runs: impl Iterator<Item = &'a Facts> + Clone,
    ) -> Option<String> {
        self.conditions.iter().find_map(|condition| condition.uncovered_value(runs.clone()))
    }

    pub fn applies_to(&self, suite: &SuiteRun) -> bool {
        self.mismatch(suite.name.as_deref(), &suite.facts).is_none()
    }
}
