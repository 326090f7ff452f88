//! How long tests took before, and how much GPU memory.

use std::path::Path;

use foldhash::HashMap;
use serde::Deserialize;

use super::adapters::Listed;
use crate::config::Variant;
use crate::store::history::History;
use crate::store::record;
use crate::{files, input};
use harness_triage::error::{At, Result};
use harness_triage::model::{self, SuiteRun, TestId};

/// How many of a suite's latest runs are read from the history.
const RECENT_RUNS: usize = 5;

/// Each test's seconds, by suite label. A raw report has no label.
#[derive(Default)]
pub struct Timings(HashMap<Option<String>, HashMap<TestId, f64>>);

/// The part of `--format json` that is read.
#[derive(Deserialize)]
struct Verdict {
    tests: Vec<TimedTest>,
}

#[derive(Deserialize)]
struct TimedTest {
    suite: Option<String>,
    variant: Option<String>,
    #[serde(flatten)]
    id: TestId,
    seconds: f64,
}

impl Timings {
    pub fn read(path: &Path) -> Result<Self> {
        let mut timings = Self::default();
        let file = std::fs::File::open(path).at(path)?;
        let start = files::decode(files::Peeked::new(file).start());
        if start.trim_start().starts_with('{') && !start.as_bytes().starts_with(record::START) {
            for test in serde_json::from_str::<Verdict>(&files::read(path)?).at(path)?.tests {
                let label = test.suite.map(|suite| model::label(&suite, test.variant.as_deref()));
                timings.add(label, [(test.id, test.seconds)]);
            }
        } else {
            for suite in input::load(path)?.into_iter().flat_map(|run| run.suites) {
                let times = suite.results.iter().map(|(id, result)| (id.clone(), result.seconds));
                timings.add(suite.label(), times);
            }
        }
        match timings.0.values().all(HashMap::is_empty) {
            true => Err(error!(InvalidData, "it holds no test's time")).at(path),
            false => Ok(timings),
        }
    }

    pub fn from_history(history: &History, variants: &[Variant]) -> Result<Self> {
        let (mut timings, records) = (Self::default(), history.suite_records()?);
        for variant in variants {
            let matching = records.iter().rev().filter(|record| {
                record.name.as_deref() == Some(variant.suite.name())
                    && record.facts.get(model::VARIANT) == variant.name.as_ref()
            });
            for record in matching.take(RECENT_RUNS) {
                let times =
                    history.times_in(record)?.into_iter().map(|time| (time.id, time.seconds));
                timings.add(Some(variant.label.clone()), times);
            }
        }
        Ok(timings)
    }

    pub fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    fn add(&mut self, label: Option<String>, times: impl IntoIterator<Item = (TestId, f64)>) {
        let suite = self.0.entry(label).or_default();
        for (id, seconds) in times {
            suite.entry(id).and_modify(|max| *max = max.max(seconds)).or_insert(seconds);
        }
    }

    /// Each test's seconds. A new test gets its suite's median.
    pub fn of(&self, variant: &Variant, tests: &[Listed]) -> Vec<Option<f64>> {
        let labels = [Some(variant.label.clone()), Some(variant.suite.name().to_owned()), None];
        let known = labels.iter().find_map(|label| self.0.get(label));
        let seconds = |test: &Listed| match test.covers {
            // Whole milliseconds, since a sum of floats depends on the order.
            Some(_) => {
                Some(known?.values().map(|seconds| (seconds * 1e3).round()).sum::<f64>() / 1e3)
            }
            None => known?.get(&test.id).copied(),
        };
        let seconds: Vec<_> = tests.iter().map(seconds).collect();
        let mut sorted: Vec<_> = seconds.iter().flatten().copied().collect();
        sorted.sort_by(f64::total_cmp);
        let median = sorted.get(sorted.len() / 2).copied();
        seconds.into_iter().map(|seconds| seconds.or(median)).collect()
    }
}

/// For each suite, the most bytes of a shared GPU that each test used in the latest runs on its
/// platform. What cannot be read is left out.
pub fn gpu_memory<'a>(
    history: Option<&History>,
    suites: impl Iterator<Item = &'a SuiteRun>,
) -> Vec<HashMap<TestId, u64>> {
    let records = history.and_then(|history| history.suite_records().ok()).unwrap_or_default();
    let peaks_of = |suite: &SuiteRun| {
        let matching = records.iter().rev().filter(|record| {
            let is_equal = |fact: &&str| record.facts.get(*fact) == suite.facts.get(*fact);
            record.name == suite.name && model::PLATFORM_FACTS.iter().all(is_equal)
        });
        let mut peaks = HashMap::<_, u64>::default();
        for record in matching.take(RECENT_RUNS) {
            for (id, bytes) in history?.gpu_memory_in(record).ok()? {
                peaks.entry(id).and_modify(|max| *max = bytes.max(*max)).or_insert(bytes);
            }
        }
        Some(peaks)
    };
    suites.map(|suite| peaks_of(suite).unwrap_or_default()).collect()
}
