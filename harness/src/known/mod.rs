//! The known-failures list: its format, its faults, and which entries speak of which test.

mod condition;
mod format;
mod index;
mod lint;
mod source;
mod validate;

use std::path::Path;

use regex::Regex;

pub use format::{Entry, ListFile};
pub use index::Index;
pub use lint::{Severity, lint};

use crate::error::{Error, Result};
use crate::model::{Failure, SuiteRun};
use condition::Condition;

/// A sound list, ready to be asked.
#[derive(Default)]
pub struct List {
    pub rules: Vec<Rule>,
    pub orphan_categories: Vec<String>,
}

/// An entry with its key, and with its patterns compiled.
pub struct Rule {
    pub key: String,
    pub entry: Entry,
    /// Present unless the key is literal.
    pattern: Option<Regex>,
    message: Option<Regex>,
    conditions: Vec<Condition>,
}

impl List {
    pub fn load(path: &Path) -> Result<Self> {
        let (list, findings) = lint(&crate::text::read(path)?, None);
        let broken = findings.iter().filter(|finding| finding.severity == Severity::Broken);
        let shown: Vec<_> = broken.map(|finding| finding.show(path)).collect();
        list.ok_or_else(|| {
            Error(format!("the list of known failures is broken\n{}", shown.join("\n")))
        })
    }
}

impl Rule {
    pub fn is_literal(&self) -> bool {
        self.pattern.is_none()
    }

    /// Why this entry is not about `suite` on its platform, if it is not.
    pub fn misfit_for(&self, suite: &SuiteRun) -> Option<String> {
        if let Some(wanted) =
            self.entry.suite.as_ref().filter(|wanted| suite.name.as_ref() != Some(wanted))
        {
            let actual = suite
                .name
                .as_ref()
                .map_or("not named (use --suite)".into(), |name| format!("{name:?}"));
            return Some(format!("it is for suite {wanted:?}, and this suite is {actual}"));
        }
        self.conditions.iter().find_map(|condition| condition.misfit(&suite.facts))
    }

    /// Why this entry does not excuse `failure`, if it does not.
    pub fn objection(
        &self,
        suite: &SuiteRun,
        failure: &Failure,
        day: chrono::NaiveDate,
    ) -> Option<String> {
        let Entry { kind, expires, .. } = self.entry;
        if !failure.excusable {
            Some("collection, internal and nameless errors cannot be excused".into())
        } else if let Some(misfit) = self.misfit_for(suite) {
            Some(misfit)
        } else if let Some(expired) = expires.filter(|last_day| day > *last_day) {
            Some(format!("it expired after {expired}"))
        } else if let Some(kind) = kind.filter(|kind| *kind != failure.kind) {
            Some(format!("it wants kind {}, and this is {}", kind.name(), failure.kind.name()))
        } else {
            let wanted = self.message.as_ref()?;
            let found = wanted.is_match(&failure.message) || wanted.is_match(&failure.text);
            (!found).then(|| format!("it wants a message that matches /{wanted}/"))
        }
    }
}
