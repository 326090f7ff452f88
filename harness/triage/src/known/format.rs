//! The list as it is written. The schema is generated from these types and their comments.

use std::collections::BTreeMap;

use chrono::NaiveDate;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::Kind;

/// Failures that do not count against a run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Known failures")]
pub struct ListFile {
    /// Where editors find this schema.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    /// Free text.
    _comment: Option<String>,
    /// By test name, alone or joined by `.` or `::` to a trailing part of its classname, or by
    /// pytest's node id.
    pub tests: IndexMap<String, Entries>,
    /// The causes that entries name.
    pub categories: IndexMap<String, Category>,
}

/// A category's name, an entry, or several entries.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Entries {
    Category(String),
    One(Entry),
    Several(#[schemars(length(min = 1))] Vec<Entry>),
}

/// An error is known only if it fits every field that is given.
#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// A key of `categories`.
    pub category: String,
    /// The suite that the test is in.
    pub suite: Option<String>,
    /// The way in which the test fails.
    pub kind: Option<Kind>,
    /// A regular expression that names one of the failure's errors. Without it, any failure fits.
    pub message: Option<String>,
    /// Facts that the run must have.
    #[serde(default)]
    pub when: BTreeMap<String, FactMatcher>,
    /// The test sometimes passes, so a pass is not news.
    #[serde(default)]
    pub flaky: bool,
    /// How many later tests this failure may leave not run.
    #[serde(default)]
    pub blocks: u32,
    /// For a known hang: a shorter limit, such as `20s`. It needs the kind `timeout`.
    pub timeout: Option<String>,
    /// The last day, in UTC, on which the entry excuses anything: YYYY-MM-DD.
    #[schemars(with = "Option<String>", extend("format" = "date"))]
    pub expires: Option<NaiveDate>,
    /// A ticket or URL.
    pub issue: Option<String>,
    /// Who looks after this entry, in place of the category's owner.
    pub owner: Option<String>,
    /// Do not start the test where `suite` and `when` fit, until the entry expires.
    #[serde(default)]
    pub skip: bool,
    /// Whether the key is literal, a glob or a regular expression.
    #[serde(default, rename = "match")]
    pub matching: Matching,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Matching {
    #[default]
    Literal,
    Glob,
    Regex,
}

/// A value or comparisons such as `>=2.16,<2.17`, or several of which one must fit.
#[derive(PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum FactMatcher {
    Text(String),
    Count(u64),
    AnyOf(#[schemars(length(min = 1))] Vec<String>),
}

/// A cause: free text, or the same with a ticket and an owner.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum Category {
    Text(String),
    Detailed { description: String, issue: Option<String>, owner: Option<String> },
}
