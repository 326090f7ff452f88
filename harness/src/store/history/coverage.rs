//! Finds runs that test far less than earlier runs of their suite, and are therefore incomplete.

use std::path::Path;
use std::rc::Rc;

use chrono::TimeDelta;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use wildmatch::WildMatch;

use super::History;
use crate::config::{Config, Runner, Suite};
use harness_triage::error::Result;
use harness_triage::history::suite_tests::{
    StoredOutcomes, SuiteTests, class_and_name, class_of, has_one_class, is_raw,
};
use harness_triage::history::{StoredOutcome, SuiteRecord};
use harness_triage::model::{
    COMMIT, Facts, Gap, GapKind, Outcome, PLATFORM_FACTS, Run, SOURCE_COMMIT, SuiteRun, VARIANT,
    VIRTUAL_GPUS,
};

/// The facts that a user chooses. Other facts can change because a GPU has vanished.
const CHOSEN_FACTS: [&str; 4] = [VARIANT, VIRTUAL_GPUS, "os", "platform"];
/// How far back to look, since other suites and scopes lie between comparable runs.
const RUNS_SEARCHED: usize = 30;
/// Reports that are further apart belong to different runs.
const LONGEST_PAUSE: TimeDelta = TimeDelta::hours(6);
/// The prefix of the per-class reports of Surefire, Gradle and Ant.
const CLASS_REPORT: &str = "TEST-";

const ADVICE: &str = "If that is as it should be,";

/// Compares runs with the history as it was when this value was created.
pub struct Coverage<'a> {
    history: &'a History,
    /// Oldest first. Runs that fell short are left out, so that they never become the norm.
    references: Vec<Rc<SuiteRecord>>,
    config: Option<&'a Config>,
    allowed: Vec<WildMatch>,
}

/// The test classes in the history. With them, most reports need no test-by-test comparison.
pub struct HistoryClasses(HashSet<String>);

impl HistoryClasses {
    /// False if the raw reports among `runs` cannot fall short of any earlier run.
    fn may_be_lost_in(&self, runs: &[Run]) -> bool {
        let raw = || runs.iter().flat_map(|run| &run.suites).filter(|suite| is_raw(suite));
        let (mut running, mut last) = (HashSet::default(), None);
        let (mut ran, mut skipped, mut is_related) = (0, 0, false);
        for (id, result) in raw().flat_map(|suite| &suite.results) {
            let (class, outcome) =
                (class_or_none(&id.classname, &id.name), StoredOutcome::of(&result.outcome));
            ran += usize::from(outcome >= StoredOutcome::Passed);
            skipped += usize::from(outcome == StoredOutcome::Skipped);
            if last.replace((class, outcome)) != Some((class, outcome)) && self.0.contains(class) {
                running.extend((outcome >= StoredOutcome::Passed).then_some(class));
                is_related = true;
            }
            is_related |= result.outcome.is_skipped_module();
        }
        // The reports may all repeat the same passes, so each skip counts once for each report.
        is_related && (skipped * raw().count() > ran || running.len() < self.0.len())
    }
}

fn class_or_none<'a>(classname: &'a str, name: &'a str) -> &'a str {
    class_and_name(classname, name).map_or("", |(class, _)| class)
}

/// Whether later runs may be compared with this suite's run.
pub fn is_reference(suite: &SuiteRun) -> bool {
    !is_narrowed(suite) && suite.problems.is_empty() && suite.outcomes().any(Outcome::ran)
}

fn is_narrowed(suite: &SuiteRun) -> bool {
    !is_raw(suite) && suite.minimum == 0
}

impl<'a> Coverage<'a> {
    pub fn new(
        history: &'a History,
        config: Option<&'a Config>,
        allow_missing: &[String],
    ) -> Result<Self> {
        let mut references = history.suite_records()?;
        references.retain(|earlier| earlier.is_whole && earlier.is_reference);
        let allowed = allow_missing.iter().map(|class| WildMatch::new(class)).collect();
        Ok(Self { history, references, config, allowed })
    }

    /// Adds a gap to each suite, except raw ones, whose tests have mostly turned to skips. Returns
    /// those gaps with their suites' labels. Sets of shards must be complete.
    pub fn mark_skips<'r>(
        &self,
        runs: impl IntoIterator<Item = &'r mut Run>,
    ) -> Result<Vec<(String, Gap)>> {
        let mut runs = Vec::from_iter(runs);
        let mut suites: IndexMap<_, Vec<_>> = IndexMap::new();
        for (number, run) in runs.iter().enumerate() {
            let whole = run.shard.map(|_| run.plan.clone()).ok_or(number);
            for (index, suite) in run.suites.iter().enumerate().filter(|(_, suite)| !is_raw(suite))
            {
                suites.entry((whole.clone(), suite.label())).or_default().push((number, index));
            }
        }
        let mut marked = Vec::new();
        for ((_, label), indexes) in suites {
            let parts =
                || indexes.iter().map(|(run, suite)| (&*runs[*run], &runs[*run].suites[*suite]));
            let outcomes = || parts().flat_map(|(_, suite)| suite.outcomes());
            let skipped =
                outcomes().filter(|outcome| matches!(outcome, Outcome::Skipped(_))).count();
            let ran = outcomes().filter(|outcome| outcome.ran()).count();
            let may_be_cut_short = parts().any(|(_, suite)| self.may_be_cut_short(suite));
            // If no test ran, the suite's minimum already gives a gap.
            if ran == 0
                || skipped <= ran
                    && !outcomes().any(Outcome::is_skipped_module)
                    && !may_be_cut_short
                || parts().any(|(run, suite)| self.is_exempt(run, suite))
            {
                continue;
            }
            let mut current = SuiteTests::default();
            current.may_be_cut_short = may_be_cut_short;
            parts().for_each(|(run, suite)| current.add(run, suite));
            if let Some(loss) = self.loss(&current)? {
                let problem =
                    format!("{loss}\n{ADVICE} set `minimum = {ran}` for the suite in the config.");
                let problem = GapKind::CoverageLoss.gap(problem);
                runs[indexes[0].0].suites[indexes[0].1].problems.push(problem.clone());
                marked.push((label.unwrap_or_default(), problem));
            }
        }
        Ok(marked)
    }

    /// Without a `list`, only earlier runs show that a failure kept a command's other tests from
    /// running.
    fn may_be_cut_short(&self, suite: &SuiteRun) -> bool {
        let is_unlisted = |suite: &Suite| suite.kind == Runner::Command && suite.list.is_none();
        self.configured(suite).is_some_and(is_unlisted) && suite.outcomes().any(Outcome::is_failure)
    }

    fn configured(&self, suite: &SuiteRun) -> Option<&Suite> {
        self.config?.suites.iter().find(|known| suite.name.as_deref() == Some(known.name()))
    }

    fn is_exempt(&self, run: &Run, suite: &SuiteRun) -> bool {
        // The record has a minimum of 1 also where the config has none.
        let has_minimum = suite.minimum > 1
            || self.configured(suite).is_some_and(|configured| {
                let scope = run.scope.as_ref().and_then(|scope| configured.scope.get(scope));
                configured.minimum > 0 || scope.is_some_and(|scope| scope.minimum.is_some())
            });
        // An older record does not say which of its gaps is a loss of coverage.
        let is_compared = |gap: &Gap| matches!(gap.kind, GapKind::CoverageLoss | GapKind::Unknown);
        has_minimum
            || is_narrowed(suite)
            || !run.problems.is_empty()
            || suite.problems.iter().any(is_compared)
    }

    /// Compares the shards and raw reports among `runs` with the history. Unsharded runs were
    /// compared when they ran. Returns the gap of the raw reports.
    pub fn compare(&self, classes: &HistoryClasses, runs: &mut [Run]) -> Result<Option<Gap>> {
        self.mark_skips(runs.iter_mut().filter(|run| run.shard.is_some()))?;
        if !classes.may_be_lost_in(runs) {
            return Ok(None);
        }
        let mut reports = SuiteTests::default();
        for run in runs {
            self.gather(run, &mut reports);
        }
        self.shortfall(&reports)
    }

    pub fn history_classes(&self) -> Result<HistoryClasses> {
        let mut classes = HashSet::default();
        self.history.for_each_test(|classname, name| {
            let class = class_or_none(classname, name);
            if !classes.contains(class) {
                classes.insert(class.to_owned());
            }
        })?;
        Ok(HistoryClasses(classes))
    }

    /// Adds the raw suites of `run` that have a reference to `reports`. Returns whether there were
    /// any.
    pub fn gather(&self, run: &Run, reports: &mut SuiteTests) -> bool {
        let has_reference = |suite: &&SuiteRun| {
            self.references.iter().any(|earlier| earlier.may_be_of(suite.name.as_deref()))
        };
        let before = reports.reports;
        let raw = run.suites.iter().filter(|suite| is_raw(suite));
        raw.filter(has_reference).for_each(|suite| reports.add(run, suite));
        reports.reports > before
    }

    pub fn shortfall(&self, reports: &SuiteTests) -> Result<Option<Gap>> {
        let loss = if reports.test_count() == 0 { None } else { self.loss(reports)? };
        let advice = "give `--allow-missing CLASS` to `replay`, and to `history import` for good.";
        let gap = loss.map(|loss| GapKind::CoverageLoss.gap(format!("{loss}\n{ADVICE} {advice}")));
        Ok(gap.map(|gap| reports.suite.iter().fold(gap, |gap, name| gap.of_suite(name))))
    }

    /// Describes the loss of coverage. If several platforms may match, there must be a loss on
    /// each.
    fn loss(&self, current: &SuiteTests) -> Result<Option<String>> {
        let is_equal = |earlier: &SuiteRecord, fact: &str| match current.facts.get(fact) {
            None if current.is_raw => true,
            value => value == earlier.facts.get(fact),
        };
        let is_candidate = |earlier: &&SuiteRecord| {
            let stages = current.stage.as_ref().zip(earlier.stage.as_ref());
            (earlier.name == current.suite
                || current.is_raw && earlier.may_be_of(current.suite.as_deref()))
                && current.time.is_none_or(|time| earlier.order.time <= time)
                && stages.is_none_or(|(a, b)| a == b)
                && CHOSEN_FACTS.iter().all(|fact| is_equal(earlier, fact))
        };
        // First the runs with the same facts, then those on the same platform, then any.
        let tiers: [&dyn Fn(&SuiteRecord) -> bool; 3] = [
            &|earlier| !current.is_raw && stable(&earlier.facts).eq(stable(&current.facts)),
            &|earlier| PLATFORM_FACTS.iter().all(|fact| is_equal(earlier, fact)),
            &|_| true,
        ];
        let is_allowed = |class: &str| self.allowed.iter().any(|allowed| allowed.matches(class));
        for is_in_tier in tiers {
            let mut platforms: IndexMap<_, Vec<&SuiteRecord>> = IndexMap::new();
            let candidates = self.references.iter().map(|earlier| &**earlier).filter(is_candidate);
            for earlier in candidates.filter(|earlier| is_in_tier(earlier)) {
                platforms.entry(earlier.platform().1).or_default().push(earlier);
            }
            let mut loss = None;
            for references in platforms.values() {
                let Some((mut before, source)) = self.reference_outcomes(current, references)?
                else {
                    continue;
                };
                before.retain(|id, _| !(current.is_raw && is_allowed(class_of(id))));
                let of_classes = || {
                    current.missing_classes(&before).or_else(|| current.skipped_classes(&before))
                };
                let lost = (current.mass_skip(&before))
                    .or_else(|| current.is_raw.then(of_classes)?)
                    .or_else(|| current.may_be_cut_short.then(|| current.cut_short(&before))?);
                match lost {
                    Some(lost) => loss = Some(format!("{lost}\nThe earlier run is {source}.")),
                    None => return Ok(None),
                }
            }
            if loss.is_some() {
                return Ok(loss);
            }
        }
        Ok(None)
    }

    /// The latest outcome of each test among `references`, and the name of the latest run used.
    fn reference_outcomes(
        &self,
        current: &SuiteTests,
        references: &[&SuiteRecord],
    ) -> Result<Option<(StoredOutcomes, String)>> {
        let (mut before, mut latest) = (StoredOutcomes::default(), None);
        let mut batches = batches(references);
        for _ in 0..RUNS_SEARCHED + current.reports {
            let Some((earlier, outcomes)) = self.pop_run(current, &mut batches)? else {
                break;
            };
            let shared = outcomes.keys().filter(|id| current.has(id)).count();
            if shared == 0
                || current.is_raw && shared * 2 < outcomes.len().min(current.test_count())
            {
                continue;
            }
            let seen =
                outcomes.keys().filter(|id| current.has(id) && before.contains_key(*id)).count();
            let is_superseded = seen * 2 > shared;
            for (id, outcome) in outcomes {
                if current.has(&id) || !is_superseded {
                    before.entry(id).or_insert(outcome);
                }
            }
            latest.get_or_insert(earlier);
            if is_superseded
                || before.keys().filter(|id| current.has(id)).count() >= current.test_count()
            {
                break;
            }
        }
        let name = |run: &SuiteRecord| format!("{} of {}", run.source, run.order.time.date_naive());
        Ok(latest.map(|earlier| (before, name(earlier))))
    }

    /// Takes the latest run out of `batches`, and rejoins the reports that the history keeps apart.
    fn pop_run<'v>(
        &self,
        current: &SuiteTests,
        batches: &mut Vec<Vec<&'v SuiteRecord>>,
    ) -> Result<Option<(&'v SuiteRecord, StoredOutcomes)>> {
        let read = |earlier| -> Result<StoredOutcomes> {
            let mut outcomes = self.history.outcomes_in(earlier)?;
            outcomes.retain(|_, outcome| *outcome != StoredOutcome::NotRun);
            Ok(outcomes)
        };
        let is_part = |earlier: &SuiteRecord, outcomes: &StoredOutcomes| {
            let is_one_of_many = current.reports > 1
                && (current.suite.is_some() && earlier.name.is_some() || has_one_class(outcomes));
            current.is_raw && (file_name(earlier).starts_with(CLASS_REPORT) || is_one_of_many)
        };
        let Some(mut batch) = batches.pop() else { return Ok(None) };
        let latest = batch.pop().expect("no batch is empty");
        let mut outcomes = read(latest)?;
        let has_siblings = is_part(latest, &outcomes);
        while let Some(sibling) = batch.last().filter(|_| has_siblings) {
            let more = read(sibling)?;
            if !is_part(sibling, &more) || more.keys().any(|id| outcomes.contains_key(id)) {
                break;
            }
            outcomes.extend(more);
            batch.pop();
        }
        batches.extend((!batch.is_empty()).then_some(batch));
        Ok(Some((latest, outcomes)))
    }
}

/// The facts that do not change with every commit.
fn stable(facts: &Facts) -> impl Iterator<Item = (&String, &String)> {
    facts.iter().filter(|(fact, _)| ![COMMIT, SOURCE_COMMIT].contains(&fact.as_str()))
}

fn file_name(report: &SuiteRecord) -> &str {
    report.source.rsplit('/').next().unwrap_or_default()
}

/// Groups the reports that one run may have written: those of a suite or directory, until a file
/// name repeats or there is a long pause. The batches are ordered by their last report.
fn batches<'v>(references: &[&'v SuiteRecord]) -> Vec<Vec<&'v SuiteRecord>> {
    let mut open: HashMap<_, (Vec<&SuiteRecord>, HashSet<&str>)> = HashMap::default();
    let mut batches = Vec::new();
    for earlier in references {
        let group = earlier.name.as_deref().ok_or_else(|| Path::new(&earlier.source).parent());
        let (batch, names) = open.entry(group).or_default();
        let is_late = |last: &&SuiteRecord| earlier.order.time - last.order.time > LONGEST_PAUSE;
        if names.contains(file_name(earlier)) || batch.last().is_some_and(is_late) {
            batches.push(std::mem::take(batch));
            names.clear();
        }
        names.insert(file_name(earlier));
        batch.push(earlier);
    }
    batches.extend(open.into_values().map(|(batch, _)| batch));
    batches.sort_by_key(|batch| batch.last().map(|last| (last.order, last.id)));
    batches
}
