//! What a run is asked to do. The record keeps it, so that `--resume` does the same.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize, Serializer};

use super::Hardware;
use super::fault::Fault;
use crate::files::display_path;
use harness_triage::error::{Error, Result};
use harness_triage::evaluate::{DenyKind, Origin};
use harness_triage::model::{Facts, Shard, TestId};
use harness_triage::secrets;

/// Which tests run, and on what. `harness run --help` describes each field.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub stage: Option<String>,
    pub scope: Option<String>,
    pub suites: Vec<String>,
    pub variants: Vec<String>,
    pub tests: Vec<String>,
    pub filters: Vec<String>,
    pub rerun_failed: Option<Option<PathBuf>>,
    pub include_skipped: bool,
    pub shard: Option<Shard>,
    pub timings: Option<PathBuf>,
    pub prebuilt: Option<PathBuf>,
    pub require: Vec<Hardware>,
    pub virtual_gpus: Option<u8>,
    pub libraries: Vec<PathBuf>,
    pub baseline: Option<PathBuf>,
    pub source: Option<SourceOverride>,
    pub record_calls: Option<bool>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryPolicy {
    pub repeat: Option<u32>,
    pub retries: Option<u16>,
    pub fail_fast: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Order {
    /// A request has its seed, so that a resume keeps the order.
    pub shuffle: Option<Option<u32>>,
    pub in_order: bool,
    pub side_by_side: bool,
}

impl Order {
    /// Whether the tests start in the order in which they are named.
    pub fn is_given(&self) -> bool {
        self.in_order || self.side_by_side
    }

    /// The number of CPU slots, if this order has its own.
    pub fn jobs(&self) -> Option<usize> {
        self.is_given().then_some(1 + usize::from(self.side_by_side))
    }

    pub fn seed(&self) -> Option<u32> {
        self.shuffle.flatten()
    }
}

/// What one of `blame`'s runs does beyond the options of `run`.
#[derive(Clone, Default)]
pub struct Trial {
    /// Exactly these tests run, in this order. Each has its suite's label. If there are none, the
    /// selection applies.
    pub tests: IndexSet<(String, TestId)>,
    /// The last trial ran the set-up steps, and nothing has changed since.
    pub is_set_up: bool,
    /// For the set-up steps and the tests. A suite's `env` takes precedence.
    pub variables: BTreeMap<String, OsString>,
}

impl Trial {
    pub fn place_of(&self, label: &str, id: &TestId) -> Option<usize> {
        self.tests.get_index_of(&(label.to_owned(), id.clone()))
    }

    pub fn has_suite(&self, label: &str) -> bool {
        self.tests.iter().any(|(own, _)| own == label)
    }
}

/// How the run is judged and stored.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TriageOptions {
    pub known: Option<PathBuf>,
    pub deny: Vec<DenyKind>,
    pub base: Option<String>,
    pub allow: Vec<Origin>,
    pub as_of: Option<NaiveDate>,
    pub history: Option<PathBuf>,
    pub no_history: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub config: PathBuf,
    pub selection: Selection,
    #[serde(rename = "tries")]
    pub retry_policy: RetryPolicy,
    pub order: Order,
    pub jobs: Option<NonZeroU16>,
    pub facts: Facts,
    #[serde(rename = "terms")]
    pub triage_options: TriageOptions,
    /// A hash of the uncommitted edits before set-up.
    pub edits: Option<String>,
    #[serde(skip)]
    pub is_quiet: bool,
    #[serde(skip)]
    pub trial: Option<Trial>,
}

impl Request {
    /// The trial, if it names its tests in place of the selection.
    pub fn exact_trial(&self) -> Option<&Trial> {
        self.trial.as_ref().filter(|trial| !trial.tests.is_empty())
    }
}

/// The value of `--source`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceOverride {
    #[serde(rename = "folder")]
    Dir(PathBuf),
    Git {
        /// Masked, since a run's record must not hold a password.
        #[serde(serialize_with = "without_secrets")]
        url: Option<String>,
        revision: String,
    },
}

fn without_secrets<S: Serializer>(url: &Option<String>, to: S) -> Result<S::Ok, S::Error> {
    url.as_deref().map(secrets::mask).serialize(to)
}

impl std::str::FromStr for SourceOverride {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let dir = |text: &str| Path::new(text).canonicalize().ok().filter(|path| path.is_dir());
        if let Some(dir) = dir(text) {
            return Ok(Self::Dir(dir));
        }
        let is_like_path = text.starts_with(['.', '/', '~']) || text.ends_with('/');
        match text.rsplit_once('#') {
            Some((url, revision)) if !url.is_empty() && !revision.is_empty() => {
                let url = dir(url).map_or(url.to_owned(), |dir| dir.display().to_string());
                Ok(Self::Git { url: Some(url), revision: revision.into() })
            }
            _ if text.is_empty() || is_like_path || text.contains([':', '#']) => {
                Err(error!(Usage, "expected an existing directory, a git ref, or URL#REF"))
            }
            _ => Ok(Self::Git { url: None, revision: text.into() }),
        }
    }
}

impl std::fmt::Display for SourceOverride {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Dir(dir) => write!(f, "{}/", display_path(dir)),
            Self::Git { url: Some(url), revision } => write!(f, "{url}#{revision}"),
            Self::Git { url: None, revision } => f.write_str(revision),
        }
    }
}
