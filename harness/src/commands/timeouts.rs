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
const RECENT: usize = 20;
/// The shortest timeout. Below it, the load on the node matters more than the test.
const LEAST_SECONDS: f64 = 10.0;
/// A test gets its own limit if it needs this many times the limit of the 90th percentile.
const OUTLIER: f64 = 4.0;

pub struct Options {
    pub suite: Option<String>,
    pub facts: Vec<(String, String)>,
    pub margin: f64,
}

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

pub fn advise(
    history: &History,
    config: Option<&Config>,
    options: &Options,
) -> Result<TimeoutAdvice> {
    let is_wanted = |suite_record: &SuiteRecord| {
        (options.suite.is_none() || suite_record.name == options.suite)
            && options.facts.iter().all(|(fact, value)| suite_record.facts.get(fact) == Some(value))
    };
    let runs_whole = |name: &str| {
        config
            .iter()
            .flat_map(|config| &config.suites)
            .any(|suite| suite.name() == name && suite.kind.runs_whole())
    };
    let mut suites: BTreeMap<_, BTreeMap<u32, Sample>> = BTreeMap::new();
    for suite_record in
        history.suite_records()?.iter().rev().filter(|suite_record| is_wanted(suite_record))
    {
        let gpus =
            [TEST_GPUS, "gpus"].iter().find_map(|fact| suite_record.facts.get(*fact)?.parse().ok());
        let sample = suites
            .entry(suite_record.name.clone())
            .or_default()
            .entry(gpus.unwrap_or(0))
            .or_default();
        if sample.runs == RECENT {
            continue;
        }
        let times = history.times_in(suite_record)?;
        sample.runs += usize::from(!times.is_empty());
        let note = |seen: &mut BTreeMap<_, f64>, id, seconds: f64| {
            seen.entry(id).and_modify(|most| *most = most.max(seconds)).or_insert(seconds);
        };
        if let Some(name) =
            suite_record.name.as_deref().filter(|name| runs_whole(name) && !times.is_empty())
        {
            note(
                &mut sample.passes,
                TestId::new("", name),
                times.iter().map(|time| time.seconds).sum(),
            );
            continue;
        }
        for time in times {
            match time.outcome {
                StoredOutcome::Passed | StoredOutcome::Flaky => {
                    note(&mut sample.passes, time.id, time.seconds)
                }
                _ if time.is_timeout => note(&mut sample.timeouts, time.id, time.seconds),
                _ => {}
            }
        }
    }
    suites.retain(|_, samples| samples.values().any(|sample| sample.runs > 0));
    if suites.is_empty() {
        bail!(Usage, "the history has no such run; `run` and `history import` add runs");
    }
    let advise = |(suite, samples)| for_suite(suite, &samples, options.margin);
    Ok(TimeoutAdvice { version: 1, suites: suites.into_iter().map(advise).collect() })
}

fn for_suite(suite: Option<String>, samples: &BTreeMap<u32, Sample>, margin: f64) -> SuiteAdvice {
    let need = |seconds: f64| (seconds * margin).max(LEAST_SECONDS).ceil();
    let mut outliers = BTreeSet::new();
    for sample in samples.values() {
        let mut times: Vec<_> = sample.passes.values().copied().collect();
        times.sort_by(f64::total_cmp);
        let usual = times.get(times.len().saturating_sub(1) * 9 / 10).copied().unwrap_or_default();
        outliers.extend(
            sample
                .passes
                .iter()
                .filter(|(_, seconds)| need(**seconds) > OUTLIER * need(usual))
                .map(|(id, _)| id),
        );
    }
    let slowest = |is_meant: &dyn Fn(&TestId) -> bool| -> Vec<Timed> {
        let of = |(&gpus, sample): (&u32, &Sample)| {
            let (id, &seconds) = sample
                .passes
                .iter()
                .filter(|(id, _)| is_meant(id))
                .max_by(|a, b| a.1.total_cmp(b.1))?;
            Some(Timed { gpus, id: id.clone(), seconds })
        };
        samples.iter().filter_map(of).collect()
    };
    let limit = |is_meant: &dyn Fn(&TestId) -> bool| {
        line_above(
            &slowest(is_meant)
                .iter()
                .map(|pass| (pass.gpus.into(), need(pass.seconds)))
                .collect::<Vec<_>>(),
        )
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
        points.iter().map(|(gpus, seconds)| seconds - per_gpu * gpus).fold(LEAST_SECONDS, f64::max);
    Some(Limit { base: base.ceil(), per_gpu })
}
