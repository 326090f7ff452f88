//! Compares a run's results under two lists.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Counts, Findings, Status, Verdict};
use crate::model::TestId;

#[derive(Serialize, JsonSchema)]
pub struct BaselineComparison {
    pub before: Side,
    pub after: Side,
    /// The tests whose status differs.
    pub changes: Vec<StatusChange>,
}

#[derive(Serialize, JsonSchema)]
pub struct Side {
    pub list: String,
    pub verdict: Verdict,
    pub counts: Counts,
}

#[derive(Serialize, JsonSchema)]
pub struct StatusChange {
    pub suite: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    #[serde(flatten)]
    pub id: TestId,
    pub from: Status,
    pub to: Status,
}

impl BaselineComparison {
    /// Each side is a list's name and its findings. Both must be of the same runs.
    pub fn new(before: (&str, &Findings), after: (&str, &Findings)) -> Self {
        let side = |(list, judged): (&str, &Findings)| Side {
            list: list.to_owned(),
            verdict: judged.verdict,
            counts: judged.counts,
        };
        let pairs = before.1.tests.iter().zip(&after.1.tests);
        let changes =
            pairs.filter(|(old, new)| old.status != new.status).map(|(old, new)| StatusChange {
                suite: new.suite.name.clone(),
                variant: new.suite.variant().map(str::to_owned),
                id: new.id.clone(),
                from: old.status,
                to: new.status,
            });
        Self { before: side(before), after: side(after), changes: changes.collect() }
    }
}
