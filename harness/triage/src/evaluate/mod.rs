//! Judges runs against a list. Only [`evaluate`] gives a final verdict.

mod baseline;
mod blocking;
mod classify;
mod gate;
mod groups;
mod keys;
mod origin;
mod renames;
mod report;
mod status;
mod unstarted;

use chrono::NaiveDate;
use serde::Serialize;

pub use baseline::BaselineComparison;
pub use classify::classify;
pub use gate::{Action, FewerTests, Gate, Skip, StageVerdict};
pub use groups::{Group, Rerun};
pub use origin::{Base, BaseSummary, Origin};
pub use renames::RenameCandidates;
pub use report::{Counts, DenyKind, Findings, NearLimit, Rename, Status, TriagedTest, Verdict};
pub use status::Expectations;
pub use unstarted::{ImportError, Reason, SkippedTest};

use crate::history::TestRecords;
use crate::known::List;
use crate::model::{Gap, Gaps, Run};

/// What decides a verdict besides the results and the list.
#[derive(Default)]
pub struct Policy<'a> {
    /// Decides expiry for suites that have no date of their own.
    pub today: NaiveDate,
    pub deny: &'a [DenyKind],
    pub base: Option<&'a Base>,
    /// The origins with which a test's failure does not fail the run.
    pub allow: &'a [Origin],
    pub baseline: Option<Baseline<'a>>,
    pub gate: Option<Gate>,
}

/// An earlier list to compare with. It does not affect the verdict.
pub struct Baseline<'a> {
    pub list: &'a List,
    pub name: &'a str,
    pub current_name: &'a str,
}

/// What the history contributes to an evaluation.
#[derive(Default)]
pub struct HistoryInput<'a> {
    /// Coverage that the runs together have lost. A single suite's loss is in its `problems`.
    pub gaps: Vec<Gap>,
    /// Looks up the tests that may have been renamed. It is called only if there are any.
    pub lookup: Option<&'a dyn Fn(&RenameCandidates) -> TestRecords>,
}

/// A final verdict with its findings. It can be read and not changed.
#[derive(Serialize)]
pub struct TriageReport<'a>(Findings<'a>);

impl TriageReport<'_> {
    pub fn verdict(&self) -> Verdict {
        self.0.verdict
    }
}

impl<'a> std::ops::Deref for TriageReport<'a> {
    type Target = Findings<'a>;

    fn deref(&self) -> &Findings<'a> {
        &self.0
    }
}

pub fn evaluate<'a>(
    runs: &'a [Run],
    list: &'a List,
    policy: Policy,
    history: HistoryInput,
) -> TriageReport<'a> {
    let mut gaps = history.gaps;
    gaps.extend(policy.gate.iter().flat_map(|gate| gate.gaps.clone()));
    let mut findings = classify::classify_with(runs, list, &policy, &gaps);
    let gate = policy.gate.as_ref();
    // A skip needs no test to have run, but its plan must be sound.
    let is_skipped = findings.complete && gate.is_some_and(|gate| gate.skip.is_some());
    if is_skipped {
        findings.gaps = Gaps::default();
        findings.verdict = Verdict::of(findings.has_forbidden_failure(), &[]);
    }
    findings.deny(policy.deny);
    if let Some(baseline) = policy.baseline.as_ref().filter(|_| !is_skipped) {
        let mut before = classify::classify_with(runs, baseline.list, &policy, &gaps);
        before.deny(policy.deny);
        let after = (baseline.current_name, &findings);
        findings.against = Some(BaselineComparison::new((baseline.name, &before), after));
    }
    if let Some(candidates) = RenameCandidates::find(&findings, list) {
        let past = history.lookup.map(|lookup| lookup(&candidates)).unwrap_or_default();
        findings.renames = candidates.decide(&past);
    }
    findings.group_failures();
    findings.find_unstarted();
    let added_entries = (policy.baseline)
        .filter(|_| gate.is_some())
        .map(|baseline| gate::added_entries(&findings, list, baseline.list));
    findings.gate = policy.gate.map(|gate| Gate { added_entries, ..gate });
    TriageReport(findings)
}
