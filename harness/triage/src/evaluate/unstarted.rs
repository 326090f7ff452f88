//! The tests that a run never started: those that the list skips, and those of a file that could
//! not be imported.

use chrono::NaiveDate;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Findings, Status, TriagedTest};
use crate::known::Rule;
use crate::model::TestId;

/// Why an entry is in the list, and whom to ask.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Reason {
    pub key: String,
    pub category: String,
    /// The category's description.
    pub cause: String,
    pub owner: Option<String>,
    pub issue: Option<String>,
    #[schemars(with = "Option<String>", extend("format" = "date"))]
    pub expires: Option<NaiveDate>,
}

#[derive(Serialize, JsonSchema)]
pub struct SkippedTest<'a> {
    pub suite: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<&'a str>,
    #[serde(flatten)]
    pub id: &'a TestId,
    #[serde(flatten)]
    pub reason: Reason,
}

#[derive(Serialize, JsonSchema)]
pub struct ImportError<'a> {
    pub suite: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<&'a str>,
    #[serde(flatten)]
    pub id: &'a TestId,
    /// How many tests the file had when it was last imported. Null if the history does not know.
    pub hidden_tests: Option<usize>,
    /// Null unless the error is a known failure.
    pub entry: Option<Reason>,
}

impl From<&Rule> for Reason {
    fn from(rule: &Rule) -> Self {
        Self {
            key: rule.key.clone(),
            category: rule.entry.category.clone(),
            cause: rule.description.to_string(),
            owner: rule.owner.as_deref().map(str::to_owned),
            issue: rule.issue.as_deref().map(str::to_owned),
            expires: rule.entry.expires,
        }
    }
}

impl<'a> Findings<'a> {
    pub(super) fn find_unstarted(&mut self) {
        let skipped = self.with(Status::Skipped).filter(|test| test.is_skipped_by_list());
        let skipped = skipped.filter_map(|&TriagedTest { suite, id, rule, .. }| {
            let (suite, variant) = (suite.name.as_deref(), suite.variant());
            Some(SkippedTest { suite, variant, id, reason: rule?.into() })
        });
        self.skipped_by_list = skipped.collect();

        let failed = self.with(Status::Unexpected).chain(self.with(Status::Known));
        let failed = failed.filter(|test| test.result.outcome.is_import_error());
        let describe = |&TriagedTest { suite, id, rule, .. }: &TriagedTest<'a>| ImportError {
            suite: suite.name.as_deref(),
            variant: suite.variant(),
            id,
            hidden_tests: suite.hidden.get(id).map(|hidden| hidden.count),
            entry: rule.map(Into::into),
        };
        self.import_errors = failed.map(describe).collect();
    }
}
