//! The library versions that a suite pins or excludes.

use schemars::JsonSchema;
use serde::Deserialize;

use harness_triage::error::{Error, Result};
use harness_triage::known::{Condition, FactMatcher, version};
use harness_triage::model::Facts;

const FACT: &str = "library_version";

/// Has either `pin` or `exclude`: a version, a range such as `>=2.28,<2.29`, or a list of them.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "VersionRule")]
pub struct WrittenRule {
    /// The suite runs only on these versions.
    pin: Option<FactMatcher>,
    /// The suite does not run on these versions.
    exclude: Option<FactMatcher>,
    /// Limits the rule to this library.
    library: Option<LibraryName>,
    reason: String,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum LibraryName {
    Nccl,
    Rccl,
    CommLib,
}

impl LibraryName {
    fn as_fact(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Rccl => "rccl",
            Self::CommLib => "comm-lib",
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "WrittenRule")]
pub struct VersionRule {
    is_pin: bool,
    versions: Condition,
    written: String,
    library: Option<LibraryName>,
    reason: String,
}

impl TryFrom<WrittenRule> for VersionRule {
    type Error = Error;

    fn try_from(rule: WrittenRule) -> Result<Self> {
        let is_pin = rule.pin.is_some();
        let Some(wanted) = rule.pin.xor(rule.exclude) else {
            bail!(Usage, "give either `pin` or `exclude`")
        };
        let texts = match &wanted {
            FactMatcher::Text(text) => vec![text.clone()],
            FactMatcher::Count(count) => vec![count.to_string()],
            FactMatcher::AnyOf(texts) => texts.clone(),
        };
        // `2.28` is 2.28.0, so excluding it would let 2.28.3 through.
        let is_vague = |text: &&String| {
            let parts: Vec<_> = text.trim().trim_start_matches('=').split('.').collect();
            let is_exact =
                parts.len() == 3 && parts.iter().all(|part| part.trim().parse::<u32>().is_ok());
            !is_exact && !text.contains(['<', '>', '!'])
        };
        if let Some(text) = texts.iter().find(is_vague) {
            bail!(Usage, "{text:?} is neither a version like 2.28.3 nor a range like >=2.28,<2.29");
        } else if texts.is_empty() {
            bail!(Usage, "this rule names no version");
        } else if rule.reason.trim().is_empty() {
            bail!(Usage, "this rule needs a `reason`");
        }
        let (versions, written) = (Condition::new(FACT, &wanted)?, texts.join(" or "));
        Ok(Self { is_pin, versions, written, library: rule.library, reason: rule.reason })
    }
}

impl VersionRule {
    /// Fails if the rule forbids the library version in `facts`.
    pub fn check(&self, facts: &Facts) -> Result<()> {
        let name = facts.get("library").map(String::as_str);
        if self.library.zip(name).is_some_and(|(wanted, name)| wanted.as_fact() != name) {
            return Ok(());
        }
        let rule = if self.is_pin { "is pinned to" } else { "excludes" };
        let found = match facts.get(FACT).filter(|found| version(found).is_some()) {
            Some(_) if self.versions.fits(facts) == self.is_pin => return Ok(()),
            Some(found) => format!("this is {} {found}", name.unwrap_or("version")),
            None => format!("it has no `library` or fact {FACT} to tell its version"),
        };
        Err(error!(Usage, "it {rule} {}, and {found}: {}", self.written, self.reason))
    }
}
