//! Decides when passes show that an entry is no longer needed, everywhere or on some platforms.

use foldhash::HashSet;

use harness_triage::history::flakiness::unlikely_streak;
use harness_triage::history::{SuiteRecord, TestRecord, by_run, fact_names};
use harness_triage::known::{Condition, FactMatcher, Rule, version};
use harness_triage::model::PLATFORM_FACTS;
use harness_triage::text::counted;

pub const PASSES_TO_RETIRE: usize = 2;

/// How many passes in a row retire an entry.
#[derive(Clone, Copy)]
pub struct Threshold {
    pub least: usize,
    /// If set, the streak must also be unlikely at the earlier failure rate.
    pub is_flaky: bool,
}

impl Threshold {
    fn after(self, failures: usize, passes: usize) -> usize {
        if self.is_flaky { unlikely_streak(passes, failures).max(self.least) } else { self.least }
    }
}

/// A truncated report may be a partial copy of another, so its passes prove nothing.
fn counts(record: &&TestRecord) -> bool {
    record.saw_failure() || record.ran() && record.suite.is_whole
}

/// Selects the runs whose passes count against a failure: those on its platform, and not with an
/// earlier version. A later version counts unless both versions were in use side by side.
fn counts_against<'a>(
    failed: &'a SuiteRecord,
    all: &[&TestRecord],
) -> impl Fn(&SuiteRecord) -> bool + use<'a> {
    let all = all.iter().map(|record| &record.suite);
    let is_kept_in_use = (all.take_while(|suite| suite.order <= failed.order))
        .any(|suite| suite.may_share_platform(failed) && failed.is_behind(suite));
    move |suite| {
        suite.is_on_platform_of(failed)
            && !suite.is_behind(failed)
            && !(is_kept_in_use && failed.is_behind(suite))
    }
}

/// An entry's passes in a row, on the test and platform that are furthest from retiring it.
pub struct Streak<'a> {
    pub passes: usize,
    needed: usize,
    is_flaky: bool,
    /// The failures and runs before the streak.
    failures: usize,
    runs: usize,
    platform: Option<&'a SuiteRecord>,
}

impl<'a> Streak<'a> {
    /// `tests` has the records of each test that the entry matches.
    pub fn of(threshold: Threshold, tests: &[Vec<&'a TestRecord>]) -> Option<Self> {
        let mut streaks = Vec::new();
        for records in tests {
            let on = |platform: Option<&'a SuiteRecord>| {
                let filter = platform.map(|failed| counts_against(failed, records));
                let is_there =
                    |record: &&TestRecord| filter.as_ref().is_none_or(|keep| keep(&record.suite));
                let runs = by_run(records.iter().copied().filter(counts).filter(is_there));
                let passes = runs.iter().rev().take_while(|run| !run.saw_failure()).count();
                let (failures, runs) =
                    (runs.iter().filter(|run| run.saw_failure()).count(), runs.len() - passes);
                let needed = threshold.after(failures, runs - failures);
                Self { passes, needed, is_flaky: threshold.is_flaky, failures, runs, platform }
            };
            let mut seen = HashSet::default();
            let failed = records.iter().rev().filter(|record| record.saw_failure());
            let last_failed = (failed.map(|record| &*record.suite))
                .filter(|suite| seen.insert((suite.platform(), Vec::from_iter(suite.versions()))));
            streaks.extend(last_failed.map(|suite| on(Some(suite))));
            streaks.extend(seen.is_empty().then(|| on(None)));
        }
        streaks.into_iter().min_by_key(|streak| (streak.is_enough(), streak.passes))
    }

    pub fn is_enough(&self) -> bool {
        self.passes >= self.needed
    }

    pub fn describe(&self) -> String {
        let Self { passes, needed, failures, runs, .. } = *self;
        let place = self.platform.map(SuiteRecord::on_platform).unwrap_or_default();
        let mut text = match (passes, self.platform) {
            (0, Some(_)) => format!("it has not passed{place} since it last failed"),
            (0, None) => "no complete run passed all of its tests".to_owned(),
            (1, _) => format!("it passed in the last run that exercised it{place}"),
            _ => format!("it passed in the last {passes} runs that exercised it{place}"),
        };
        if self.is_flaky && failures > 0 {
            text +=
                &format!(", after {} in {}", counted(failures, "failure"), counted(runs, "run"));
        }
        if !self.is_enough() {
            text += &format!(", and retiring requires {needed} in a row");
        }
        text
    }
}

/// A condition that all of an entry's failures fit, and many of its passes do not.
pub struct Narrowing {
    pub fact: String,
    pub wanted: String,
    pub reason: String,
}

/// `records` has the records of all the entry's tests, oldest first.
pub fn narrowing(rule: &Rule, threshold: Threshold, records: &[&TestRecord]) -> Option<Narrowing> {
    let failures: Vec<_> = records.iter().copied().filter(|record| record.saw_failure()).collect();
    let failed_runs = by_run(failures.iter().copied()).len();
    if failed_runs < PASSES_TO_RETIRE {
        return None;
    }
    let mut facts =
        fact_names(&failures).into_iter().filter(|fact| !rule.entry.when.contains_key(*fact));
    facts.find_map(|fact| {
        let values: Vec<_> = failures.iter().map(|failure| failure.suite.facts.get(fact)).collect::<Option<_>>()?;
        let records = || records.iter().copied().filter(counts);
        let wanted = match values.iter().map(|value| version(value)).collect::<Option<Vec<_>>>() {
            Some(failed) => {
                let (lowest, highest) = (*failed.iter().min()?, *failed.iter().max()?);
                let mut seen = records().filter_map(|record| version(record.suite.facts.get(fact)?));
                // A future version is assumed to fail like the latest one.
                if seen.any(|other| other > highest) { format!("<{}", highest.next()) } else { format!(">={lowest}") }
            }
            None if PLATFORM_FACTS.contains(&fact) && values.iter().all(|value| *value == values[0]) => values[0].clone(),
            None => return None,
        };
        let condition = Condition::new(fact, &FactMatcher::Text(wanted.clone())).ok()?;
        let labelled = records().filter(|record| record.suite.facts.contains_key(fact));
        let (there, elsewhere): (Vec<_>, Vec<_>) = labelled.partition(|record| condition.fits(&record.suite.facts));
        if elsewhere.iter().any(|record| record.saw_failure()) {
            return None;
        }
        let [passes, runs_there] = [elsewhere, there].map(|records| by_run(records.into_iter()).len());
        (passes >= threshold.after(failed_runs, runs_there - failed_runs)).then(|| Narrowing {
            fact: fact.to_owned(),
            reason: format!("it failed in {failed_runs} runs on {fact} {wanted}, and passed in all {passes} on others"),
            wanted,
        })
    })
}
