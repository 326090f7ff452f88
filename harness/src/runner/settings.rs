//! A test's limits and resources: the suite's, then the runner's properties or the program's own,
//! then overrides.

use std::time::Duration;

use super::adapters::Listed;
use crate::config::{Gpus, LogRules, Suite, TestPattern, Timeout};
use harness_triage::model::{Facts, TestId};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// Keeps `Instant + limit` from overflowing.
const MAX_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

pub struct Settings {
    pub limit: Duration,
    /// `usize::MAX` for a test that runs alone.
    pub cpus: usize,
    /// `None` if the harness does not restrict the test's GPUs.
    pub gpus: Option<Gpus>,
    pub locks: Vec<String>,
    pub may_leave_processes: bool,
    pub log: LogRules,
}

impl Settings {
    /// Without `test`, returns the settings of the suite as a whole.
    pub fn of(suite: &Suite, facts: &Facts, test: Option<&Listed>) -> Self {
        let own = test.map(|test| test.own.clone()).unwrap_or_default();
        let mut timeout = suite.timeout.unwrap_or_default();
        timeout.base = own.timeout.or(timeout.base);
        let mut cpus = own.cpus.or(suite.cpus.map(|cpus| cpus.get().into()));
        let mut gpus = suite.gpus.or(suite.requires.map(|_| Gpus::All));
        let (mut is_serial, mut locks) = (own.is_serial, own.locks);
        let mut may_leave_processes = suite.may_leave_processes || own.may_leave_processes;
        let mut log = suite.log.clone().unwrap_or_default();
        let names_test = |pattern: &TestPattern| {
            test.is_some_and(|test| pattern.matches(&test.id, &test.labels))
        };
        let program = test.and_then(|test| suite.programs.0.get(&*test.id.name));
        for rule in program.map(|program| &program.settings).into_iter().chain(&suite.overrides) {
            let applies =
                rule.tests.as_ref().is_none_or(|patterns| patterns.iter().any(names_test));
            if applies && rule.when.fits(facts) {
                let Timeout { base, per_gpu } = rule.timeout.unwrap_or_default();
                timeout =
                    Timeout { base: base.or(timeout.base), per_gpu: per_gpu.or(timeout.per_gpu) };
                cpus = rule.cpus.map(|cpus| cpus.get().into()).or(cpus);
                gpus = rule.gpus.or(gpus);
                is_serial = rule.serial.unwrap_or(is_serial);
                may_leave_processes = rule.may_leave_processes.unwrap_or(may_leave_processes);
                locks.extend(rule.locks.iter().cloned());
                rule.log.iter().for_each(|later| log.add(later));
            }
        }
        let scale = match gpus {
            Some(Gpus::Count(count)) => count as u32,
            _ => facts.get("gpus").and_then(|count| count.parse().ok()).unwrap_or(0),
        };
        let for_gpus = timeout.per_gpu.unwrap_or_default().saturating_mul(scale);
        let limit =
            timeout.base.unwrap_or(DEFAULT_TIMEOUT).saturating_add(for_gpus).min(MAX_TIMEOUT);
        let cpus = if is_serial { usize::MAX } else { cpus.unwrap_or(1) };
        if test.is_none() {
            gpus = gpus.or_else(|| Self::fewest_gpus(suite, facts));
        }
        Self { limit, cpus, gpus, locks, may_leave_processes, log }
    }

    /// The settings of each program of a `programs` suite.
    pub fn of_programs(suite: &Suite, facts: &Facts) -> impl Iterator<Item = Self> {
        let of = |name: &String| Self::of(suite, facts, Some(&TestId::new("", name).into()));
        suite.programs.0.keys().map(of)
    }

    /// If every program needs GPUs, so does the suite, and `optional` can then leave it out.
    fn fewest_gpus(suite: &Suite, facts: &Facts) -> Option<Gpus> {
        let least_count = |gpus: &Option<Gpus>| match gpus {
            None => 0,
            Some(Gpus::All) => 1,
            Some(Gpus::Count(count)) => *count,
        };
        let wanted = Self::of_programs(suite, facts).map(|settings| settings.gpus);
        wanted.min_by_key(least_count).filter(|gpus| least_count(gpus) > 0)?
    }
}
