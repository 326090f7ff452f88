//! Recommends timeouts from the times that passes took, by number of GPUs.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;

use crate::config::Config;
use crate::runner::TEST_GPUS;
use crate::store::history::History;
use harness_triage::error::Result;
use harness_triage::history::{StoredOutcome, SuiteRecord};
use harness_triage::model::TestId;

/// How many of the latest runs are read, for each suite and number of GPUs.
const RECENT_RUNS: usize = 20;
/// The shortest timeout. Below it, the load on the node matters more than the test.
const MIN_SECONDS: f64 = 10.0;
/// A test gets its own limit if it needs this many times the limit of the 90th percentile.
const OUTLIER_FACTOR: f64 = 4.0;

/// Serialised, it is the output of `--format json`.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "Timeouts")]
pub struct TimeoutAdvice {
    pub version: u32,
    pub suites: Vec<SuiteAdvice>,
}

#[derive(Serialize, JsonSchema)]
pub struct SuiteAdvice {
    /// Null for raw reports that were imported without `--suite`.
    pub suite: Option<String>,
    pub by_gpus: Vec<Slowest>,
    /// For the tests that are not in `overrides`. Null if none has passed.
    pub timeout: Option<Limit>,
    pub overrides: Vec<OwnLimit>,
    /// Tests that timed out on a number of GPUs and never passed on it. No limit allows for them.
    pub unknown: Vec<Timed>,
}

#[derive(Serialize, JsonSchema)]
pub struct Slowest {
    pub runs: usize,
    #[serde(flatten)]
    pub pass: Timed,
    /// A limit, in seconds, that is enough for every test on this many GPUs.
    pub limit: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Timed {
    pub gpus: u32,
    #[serde(flatten)]
    pub id: TestId,
    pub seconds: f64,
}

/// In seconds.
#[derive(Serialize, JsonSchema)]
pub struct Limit {
    pub base: f64,
    pub per_gpu: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct OwnLimit {
    #[serde(flatten)]
    pub id: TestId,
    pub timeout: Limit,
}

/// A suite on one number of GPUs.
#[derive(Default)]
struct Sample {
    runs: usize,
    passes: BTreeMap<TestId, f64>,
    timeouts: BTreeMap<TestId, f64>,
}

/// Uses only the runs of `suite`, if it is given, that have `facts`.
pub fn advise(
    history: &History,
    config: Option<&Config>,
    (suite, facts): (Option<&str>, &[(String, String)]),
    margin: f64,
) -> Result<TimeoutAdvice> {
    let is_wanted = |run: &SuiteRecord| {
        (suite.is_none() || run.name.as_deref() == suite)
            && facts.iter().all(|(fact, value)| run.facts.get(fact) == Some(value))
    };
    let configured = || config.iter().flat_map(|config| &config.suites);
    let runs_whole =
        |name: &&str| configured().any(|suite| suite.name() == *name && suite.kind.runs_whole());
    let keep_max = |seen: &mut BTreeMap<_, f64>, id, seconds: f64| {
        seen.entry(id).and_modify(|max| *max = max.max(seconds)).or_insert(seconds);
    };
    let mut suites: BTreeMap<_, BTreeMap<u32, Sample>> = BTreeMap::new();
    for run in history.suite_records()?.iter().rev().filter(|run| is_wanted(run)) {
        let gpus = [TEST_GPUS, "gpus"].iter().find_map(|fact| run.facts.get(*fact)?.parse().ok());
        let samples = suites.entry(run.name.clone()).or_default();
        let sample = samples.entry(gpus.unwrap_or(0)).or_default();
        if sample.runs == RECENT_RUNS {
            continue;
        }
        let times = history.times_in(run)?;
        sample.runs += usize::from(!times.is_empty());
        if let Some(name) = run.name.as_deref().filter(|name| runs_whole(name) && !times.is_empty())
        {
            let total = times.iter().map(|time| time.seconds).sum();
            keep_max(&mut sample.passes, TestId::new("", name), total);
            continue;
        }
        for time in times {
            if matches!(time.outcome, StoredOutcome::Passed | StoredOutcome::Flaky) {
                keep_max(&mut sample.passes, time.id, time.seconds);
            } else if time.is_timeout {
                keep_max(&mut sample.timeouts, time.id, time.seconds);
            }
        }
    }
    suites.retain(|_, samples| samples.values().any(|sample| sample.runs > 0));
    if suites.is_empty() {
        bail!(Usage, "the history has no such run; `run` and `history import` add runs");
    }
    let advise = |(suite, samples)| for_suite(suite, &samples, margin);
    Ok(TimeoutAdvice { version: 1, suites: suites.into_iter().map(advise).collect() })
}

fn for_suite(suite: Option<String>, samples: &BTreeMap<u32, Sample>, margin: f64) -> SuiteAdvice {
    let need = |seconds: f64| (seconds * margin).max(MIN_SECONDS).ceil();
    let mut outliers = BTreeSet::new();
    for sample in samples.values() {
        let mut times: Vec<_> = sample.passes.values().copied().collect();
        times.sort_by(f64::total_cmp);
        let usual = times.get(times.len().saturating_sub(1) * 9 / 10).copied().unwrap_or_default();
        let is_outlier = |seconds| need(seconds) > OUTLIER_FACTOR * need(usual);
        outliers.extend(sample.passes.keys().filter(|id| is_outlier(sample.passes[id])));
    }
    let slowest = |includes: &dyn Fn(&TestId) -> bool| -> Vec<Timed> {
        let of = |(&gpus, sample): (&u32, &Sample)| {
            let passes = sample.passes.iter().filter(|(id, _)| includes(id));
            let (id, &seconds) = passes.max_by(|a, b| a.1.total_cmp(b.1))?;
            Some(Timed { gpus, id: id.clone(), seconds })
        };
        samples.iter().filter_map(of).collect()
    };
    let limit = |includes: &dyn Fn(&TestId) -> bool| {
        let point = |pass: &Timed| (pass.gpus.into(), need(pass.seconds));
        line_above(&Vec::from_iter(slowest(includes).iter().map(point)))
    };
    let own_limit =
        |id: &&TestId| Some(OwnLimit { id: (*id).clone(), timeout: limit(&|other| other == *id)? });
    let unknown = samples.iter().flat_map(|(&gpus, sample)| {
        let never_passed =
            sample.timeouts.iter().filter(|(id, _)| !sample.passes.contains_key(*id));
        never_passed.map(move |(id, &seconds)| Timed { gpus, id: id.clone(), seconds })
    });
    let row =
        |pass: Timed| Slowest { runs: samples[&pass.gpus].runs, limit: need(pass.seconds), pass };
    SuiteAdvice {
        suite,
        by_gpus: slowest(&|_| true).into_iter().map(row).collect(),
        timeout: limit(&|id| !outliers.contains(id)),
        overrides: outliers.iter().filter_map(own_limit).collect(),
        unknown: unknown.collect(),
    }
}

/// The lowest line over all `points` that has the slope from the first point to the last.
fn line_above(points: &[(f64, f64)]) -> Option<Limit> {
    let (first, last) = (points.first()?, points.last()?);
    let slope = if last.0 > first.0 { (last.1 - first.1) / (last.0 - first.0) } else { 0.0 };
    let per_gpu = (slope.max(0.0) * 10.0).ceil() / 10.0;
    let base =
        points.iter().map(|(gpus, seconds)| seconds - per_gpu * gpus).fold(MIN_SECONDS, f64::max);
    Some(Limit { base: base.ceil(), per_gpu })
}
