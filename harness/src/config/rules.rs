//! Rules for a subset of a suite's tests: scopes, overrides and log checks.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU16;

use bytesize::ByteSize;
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Hir, HirKind, Look};
use schemars::JsonSchema;
use serde::Deserialize;
use wildmatch::WildMatch;

use super::units::{Gpus, Timeout, WrittenGpus, WrittenTimeout};
use harness_triage::error::{Error, Result};
use harness_triage::known::{Condition, FactMatcher, key};
use harness_triage::model::{Facts, TestId};

const LABEL: &str = "label:";

/// A test's name, `Class.name` or pytest node id, or `label:NAME` for a CTest label or a pytest mark. `*` and `?`
/// are wildcards.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(from = "String")]
#[schemars(with = "String")]
pub struct TestPattern {
    pub text: String,
    glob: WildMatch,
    node_id_globs: Vec<WildMatch>,
}

impl From<String> for TestPattern {
    fn from(text: String) -> Self {
        // pytest's node id of a test, of a class or of a whole file.
        let file = text.ends_with(".py").then(|| format!("{text}::*"));
        let node = key::from_node_id(file.as_ref().unwrap_or(&text)).into_iter();
        let node_id_globs = node.flat_map(|node| [format!("{node}.*"), format!("{node}[*]"), node]);
        let node_id_globs = node_id_globs.map(|node| WildMatch::new(&node)).collect();
        Self {
            glob: WildMatch::new(text.strip_prefix(LABEL).unwrap_or(&text)),
            node_id_globs,
            text,
        }
    }
}

impl TestPattern {
    pub fn matches(&self, id: &TestId, labels: &[String]) -> bool {
        if self.text.starts_with(LABEL) {
            return labels.iter().any(|label| self.glob.matches(label));
        }
        // As in the list, `test_a*` must not match every test of a module `test_a`.
        let in_class =
            |joiner: &&str| key::spellings(id, joiner).iter().any(|form| self.glob.matches(form));
        let matches_node_id =
            |node: &WildMatch| key::spellings(id, ".").iter().any(|form| node.matches(form));
        self.glob.matches(&id.name)
            || self.node_id_globs.iter().any(matches_node_id)
            || key::JOINERS.iter().filter(|joiner| self.text.contains(**joiner)).any(in_class)
    }

    /// Matches as `--filter` does: text without wildcards may be any part of `Class::name`.
    pub fn is_found_in(&self, id: &TestId, labels: &[String]) -> bool {
        let is_plain = !self.text.contains(['*', '?']) && !self.text.starts_with(LABEL);
        self.matches(id, labels) || is_plain && id.to_string().contains(&self.text)
    }
}

/// The part of a suite that is in one scope.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// Only these tests. By default, all.
    pub include: Option<Vec<TestPattern>>,
    /// More tests, which may be absent on some nodes. An `include` pattern must always match.
    #[serde(default)]
    pub include_if_present: Vec<TestPattern>,
    #[serde(default)]
    pub exclude: Vec<TestPattern>,
    /// Overrides the suite's `minimum`.
    pub minimum: Option<usize>,
}

impl Scope {
    pub fn has(&self, id: &TestId, labels: &[String]) -> bool {
        let any = |patterns: &Vec<TestPattern>| patterns.iter().any(|p| p.matches(id, labels));
        let is_included = self.include.as_ref().map_or(self.include_if_present.is_empty(), any);
        (is_included || any(&self.include_if_present)) && !any(&self.exclude)
    }
}

/// Facts that the run must have, as in an entry of the list.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, FactMatcher>")]
#[schemars(with = "BTreeMap<String, FactMatcher>")]
pub struct When(Vec<Condition>);

impl TryFrom<BTreeMap<String, FactMatcher>> for When {
    type Error = Error;

    fn try_from(wanted: BTreeMap<String, FactMatcher>) -> Result<Self> {
        let conditions = wanted.iter().map(|(fact, wanted)| Condition::new(fact, wanted));
        conditions.collect::<Result<_, _>>().map(Self)
    }
}

impl When {
    pub fn facts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|condition| &*condition.fact)
    }

    pub fn fits(&self, facts: &Facts) -> bool {
        self.0.iter().all(|condition| condition.fits(facts))
    }
}

/// Settings for some tests, or on some nodes. A later override wins over an earlier one.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Override {
    /// The tests that the override applies to. By default, all.
    pub tests: Option<Vec<TestPattern>>,
    #[serde(default)]
    #[schemars(!default)]
    pub when: When,
    /// Overrides CTest's TIMEOUT too.
    #[schemars(with = "Option<WrittenTimeout>")]
    pub timeout: Option<Timeout>,
    pub cpus: Option<NonZeroU16>,
    #[schemars(with = "Option<WrittenGpus>")]
    pub gpus: Option<Gpus>,
    /// Nothing else runs beside these tests.
    pub serial: Option<bool>,
    /// Tests that share a lock do not run together.
    #[serde(default)]
    pub locks: Vec<String>,
    pub may_leave_processes: Option<bool>,
    pub log: Option<LogRules>,
}

/// Checks of each test's output. An override's patterns add to the suite's; `[]` clears them.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogRules {
    /// Each pattern must match a line of a passing test's output.
    pub require: Option<Vec<LinePattern>>,
    /// No pattern may match any line.
    pub forbid: Option<Vec<LinePattern>>,
    /// The most lines that a test may print.
    pub max_lines: Option<u64>,
    /// The most that a test may print. The default is `512 MiB`.
    #[schemars(with = "Option<String>")]
    pub max_bytes: Option<ByteSize>,
    /// How much of a test's output is kept, such as `4 MiB`.
    #[schemars(with = "Option<String>")]
    pub keep: Option<ByteSize>,
}

impl LogRules {
    pub fn add(&mut self, later: &Self) {
        for (patterns, later) in
            [(&mut self.require, &later.require), (&mut self.forbid, &later.forbid)]
        {
            match later.as_deref() {
                None => {}
                Some([]) => *patterns = None,
                Some(more) => patterns.get_or_insert_default().extend_from_slice(more),
            }
        }
        self.max_lines = later.max_lines.or(self.max_lines);
        self.max_bytes = later.max_bytes.or(self.max_bytes);
        self.keep = later.keep.or(self.keep);
    }
}

/// A regular expression, searched in each line.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct LinePattern(pub Regex);

impl TryFrom<String> for LinePattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let refuse =
            |why: &dyn Display| error!(Usage, "{text:?} is not a pattern for a line: {why}");
        let compiled = RegexBuilder::new(&text).multi_line(true).crlf(true).build();
        let parsed = ParserBuilder::new().utf8(false).multi_line(true).build().parse(&text);
        match (compiled, parsed) {
            (Ok(_), Ok(parsed)) if spans_lines(&parsed) => {
                Err(refuse(&"it has a line end, \\A or \\z"))
            }
            (Ok(compiled), _) => Ok(Self(compiled)),
            (_, Err(regex_syntax::Error::Parse(error))) => Err(refuse(error.kind())),
            (_, Err(regex_syntax::Error::Translate(error))) => Err(refuse(error.kind())),
            (Err(error), _) => Err(refuse(&error)),
        }
    }
}

/// A pattern that spans lines would never match, and so would forbid nothing.
fn spans_lines(parsed: &Hir) -> bool {
    match parsed.kind() {
        HirKind::Literal(literal) => literal.0.contains(&b'\n'),
        HirKind::Look(look) => matches!(look, Look::Start | Look::End),
        other => other.subs().iter().any(spans_lines),
    }
}
