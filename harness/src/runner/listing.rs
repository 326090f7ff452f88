//! The result of `harness list`.

use schemars::JsonSchema;
use serde::Serialize;

use super::plan::RunPlan;
use crate::store::record::Event;
use harness_triage::evaluate::Reason;
use harness_triage::model::{GapKind, Gaps, LeftOut, TestId, TestResult};

/// The output of `list --format json`.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(title = "List of tests")]
pub struct TestList {
    pub version: u32,
    pub tests: Vec<SelectedTest>,
    /// The selected tests that an entry with `skip` keeps from starting.
    pub skipped_by_list: Vec<UnstartedTest>,
    pub left_out: Vec<LeftOut>,
    pub warnings: Vec<String>,
    #[serde(flatten)]
    pub gaps: Gaps,
}

#[derive(Serialize, JsonSchema)]
pub struct SelectedTest {
    pub suite: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    /// A `command` suite without `list` is one entry, with the suite's name.
    #[serde(flatten)]
    pub id: TestId,
    pub labels: Vec<String>,
    /// In seconds, on this node.
    pub timeout: f64,
    /// The CPU slots and GPUs that the test takes on this node. `gpus` is null if too few exist.
    pub cpus: usize,
    pub gpus: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct UnstartedTest {
    pub suite: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    #[serde(flatten)]
    pub id: TestId,
    #[serde(flatten)]
    pub reason: Reason,
}

impl TestList {
    pub(super) fn new(plan: &RunPlan, left_out: Vec<LeftOut>, events: Vec<Event>) -> Self {
        let mut list = Self { version: 1, left_out, ..Self::default() };
        for suite in &plan.suites {
            let (context, variant) = (suite.session.context, suite.session.variant);
            list.skipped_by_list.extend(suite.skipped().map(|(test, rule)| UnstartedTest {
                suite: variant.suite.name().to_owned(),
                variant: variant.name.clone(),
                id: harness_triage::model::mask_id(&test.id).into_owned(),
                reason: rule.into(),
            }));
            for test in suite.to_start() {
                let settings = suite.session.settings(Some(test));
                let ids =
                    if test.ids().is_empty() { std::slice::from_ref(&test.id) } else { test.ids() };
                list.tests.extend(ids.iter().map(|id| SelectedTest {
                    suite: variant.suite.name().to_owned(),
                    variant: variant.name.clone(),
                    id: harness_triage::model::mask_id(id).into_owned(),
                    labels: test.labels.clone(),
                    timeout: settings.limit.as_secs_f64(),
                    cpus: settings.cpus.min(context.jobs),
                    gpus: context.node.grant(settings.gpus).ok(),
                }));
            }
        }
        let mut gaps = Vec::new();
        for event in events {
            match event {
                Event::Problem { suite, kind, text, .. } => match suite {
                    Some(suite) => gaps.push(kind.gap(text).of_suite(&suite)),
                    None => gaps.push(kind.gap(text)),
                },
                Event::Warning { suite, text } => list.warnings.push(format!("{suite}: {text}")),
                Event::Result(event) => {
                    let mut sessions = plan.suites.iter().map(|suite| &suite.session);
                    let session = sessions.find(|session| session.variant.label == event.suite);
                    let result = TestResult::new(event.outcome.clone(), 0.0);
                    if session.is_none_or(|session| session.is_unexpected(&event.id, &result)) {
                        gaps.extend(event.as_gap());
                    } else if result.outcome.is_failure() {
                        let why = "cannot be imported, which is a known failure";
                        list.warnings.push(format!("{}: {} {why}", event.suite, event.id));
                    }
                }
                _ => {}
            }
        }
        if list.tests.is_empty() && gaps.is_empty() {
            gaps.push(GapKind::TooFewTests.gap("no test is selected"));
        }
        Self { gaps: gaps.into(), ..list }
    }
}
