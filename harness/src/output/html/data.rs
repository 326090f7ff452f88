//! The JSON in the page, which `script/data.js` reads.

use chrono::{DateTime, Utc};
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::commands::Commands;
use super::evidence::Evidence;
use super::recent::RecentResults;
use crate::store::history::History;
use harness_triage::evaluate::{Status, TriageReport, TriagedTest};
use harness_triage::model::{Comparison, Facts, Run};
use harness_triage::perf::interval::{HIGH_RISK, LOW_RISK};

#[derive(Serialize)]
pub struct Data<'a> {
    /// The time of the earliest run.
    time: Option<DateTime<Utc>>,
    scopes: IndexSet<&'a str>,
    /// As pairs, since JavaScript would reorder an object's keys that look like numbers.
    #[serde(with = "indexmap::map::serde_seq")]
    suites: Suites,
    tests: TestColumns<'a>,
    #[serde(flatten)]
    evidence: Evidence<'a>,
    commands: Commands,
    /// Each benchmark comparison, with its test's index.
    comparisons: Vec<(usize, &'a Comparison)>,
    /// The error rates of the comparisons' lower and upper bounds.
    risks: [f64; 2],
    history: Option<RecentResults>,
    /// What the page lacks, in sentences.
    omissions: Vec<String>,
}

/// By label. A suite's shards and repeated runs are merged, and keep the facts that they share.
type Suites = IndexMap<String, Suite>;

#[derive(Serialize)]
struct Suite {
    /// False if the label is a report's path, which may change from run to run.
    is_named: bool,
    facts: Facts,
    /// A suite with a gap must not look passed, even if all its tests passed.
    lacks_proof: bool,
}

/// Columns are smaller and quicker to parse than an object for each test.
#[derive(Default, Serialize)]
struct TestColumns<'a> {
    classes: IndexSet<&'a str, foldhash::fast::RandomState>,
    statuses: Vec<Status>,
    /// Where `started` counts from, in milliseconds since 1970.
    origin: Option<i64>,
    suite: Vec<usize>,
    class: Vec<usize>,
    name: Vec<&'a str>,
    status: Vec<usize>,
    seconds: Vec<f32>,
    #[serde(serialize_with = "unless_all_absent")]
    limit: Vec<Option<f32>>,
    #[serde(serialize_with = "unless_all_absent")]
    started: Vec<Option<i64>>,
    #[serde(serialize_with = "unless_all_absent")]
    log: Vec<Option<&'a str>>,
}

impl<'a> Data<'a> {
    pub fn of(report: &'a TriageReport, runs: &'a [Run], history: Option<&History>) -> Self {
        let mut suites = Suites::default();
        for suite in runs.iter().flat_map(|run| &run.suites) {
            let is_named = suite.name.is_some();
            let new = || Suite { is_named, facts: suite.facts.clone(), lacks_proof: false };
            let facts = &mut suites.entry(suite.display_name()).or_insert_with(new).facts;
            facts.retain(|name, value| suite.facts.get(name) == Some(value));
        }
        for label in report.gaps.iter().filter_map(|gap| gap.suite.clone()) {
            suites.entry(label).and_modify(|suite| suite.lacks_proof = true);
        }
        let evidence = Evidence::of(report, runs);
        let commands = Commands::of(&report.tests);
        let mut omissions: Vec<_> = evidence.omissions().chain(commands.omission()).collect();
        // The history does not affect the verdict, so the page is written even if it is unreadable.
        let history = history.and_then(|history| {
            RecentResults::of(&report.tests, runs, history)
                .inspect_err(|error| omissions.push(format!("The history: {error}.")))
                .ok()?
        });
        let comparison = |(index, test): (usize, &'a TriagedTest)| {
            Some((index, test.suite.comparisons.get(test.id)?))
        };
        Self {
            time: runs.iter().filter_map(|run| run.time).min(),
            scopes: runs.iter().filter_map(|run| run.scope.as_deref()).collect(),
            tests: TestColumns::of(&report.tests, &suites),
            suites,
            evidence,
            commands,
            comparisons: report.tests.iter().enumerate().filter_map(comparison).collect(),
            risks: [LOW_RISK, HIGH_RISK],
            history,
            omissions,
        }
    }
}

impl<'a> TestColumns<'a> {
    fn of(tests: &[TriagedTest<'a>], suites: &Suites) -> Self {
        let mut columns = Self::default();
        for same_suite in tests.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
            let label = same_suite[0].suite.display_name();
            let suite = suites.get_index_of(&label).expect("a suite of a run");
            same_suite.iter().for_each(|test| columns.add(suite, test));
        }
        columns.origin = columns.started.iter().flatten().copied().min();
        for started in columns.started.iter_mut().flatten() {
            *started = started.saturating_sub(columns.origin.unwrap_or_default());
        }
        columns
    }

    fn add(&mut self, suite: usize, test: &TriagedTest<'a>) {
        let status = self.statuses.iter().position(|status| *status == test.status);
        self.status.push(status.unwrap_or(self.statuses.len()));
        self.statuses.extend(status.is_none().then_some(test.status));
        self.suite.push(suite);
        self.class.push(self.classes.insert_full(&test.id.classname).0);
        self.name.push(&test.id.name);
        self.seconds.push(((test.result.seconds * 1e4).round() / 1e4) as f32);
        let detail = test.suite.details.get(test.id);
        self.limit.push(detail.and_then(|detail| Some(detail.limit? as f32)));
        self.started.push(detail.and_then(|detail| detail.started));
        self.log.push(detail.and_then(|detail| detail.log.as_deref()));
    }
}

fn unless_all_absent<S: serde::Serializer, T: Serialize>(
    column: &[Option<T>],
    to: S,
) -> Result<S::Ok, S::Error> {
    to.collect_seq(if column.iter().any(Option::is_some) { column } else { &[] })
}
