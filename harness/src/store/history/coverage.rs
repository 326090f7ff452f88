//! Finds runs that test far less than the earlier runs of their suite, and so are no proof.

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
    Marks, Roster, class_of, has_one_class, is_raw, place_by_names,
};
use harness_triage::history::{Mark, Visit};
use harness_triage::model::{
    COMMIT, Facts, Gap, GapKind, Outcome, Run, SOURCE_COMMIT, SuiteRun, VARIANT, VIRTUAL_GPUS,
};

/// The facts that a user chooses. The others can change because a GPU has vanished.
const CHOSEN_FACTS: [&str; 4] = [VARIANT, VIRTUAL_GPUS, "os", "platform"];
/// Other suites and scopes lie between the runs that can be compared.
const RUNS_SEARCHED: usize = 30;
/// Reports that are further apart are of two runs.
const LONGEST_PAUSE: TimeDelta = TimeDelta::hours(6);
/// Surefire, Gradle and Ant write a report for each class, and name it so.
const CLASS_REPORT: &str = "TEST-";

const ADVICE: &str = "If that is as it should be,";

/// Compares runs with those that the history had when this was made.
pub struct Coverage<'a> {
    history: &'a History,
    /// Oldest first. A run that fell short is not among them, so it never becomes the norm.
    references: Vec<Rc<Visit>>,
    config: Option<&'a Config>,
    allowed: Vec<WildMatch>,
}

/// The classes that the history has. They spare most reports the comparison test by test.
pub struct KnownClasses(HashSet<String>);

impl KnownClasses {
    /// False if the raw reports among `runs` cannot fall short of any earlier run.
    pub fn may_be_lost_in(&self, runs: &[Run]) -> bool {
        let raw = || runs.iter().flat_map(|run| &run.suites).filter(|suite| is_raw(suite));
        let (mut running, mut last) = (HashSet::default(), None);
        let (mut ran, mut skipped, mut is_related) = (0, 0, false);
        for (id, result) in raw().flat_map(|suite| &suite.results) {
            let (class, mark) = (class_or_none(&id.classname, &id.name), Mark::of(&result.outcome));
            ran += usize::from(mark >= Mark::Passed);
            skipped += usize::from(mark == Mark::Skipped);
            if last.replace((class, mark)) != Some((class, mark)) && self.0.contains(class) {
                running.extend((mark >= Mark::Passed).then_some(class));
                is_related = true;
            }
            is_related |= result.outcome.is_skipped_module();
        }
        // Each report may have the same passes.
        is_related && (skipped * raw().count() > ran || running.len() < self.0.len())
    }
}

fn class_or_none<'a>(classname: &'a str, name: &'a str) -> &'a str {
    place_by_names(classname, name).map_or("", |(class, _)| class)
}

/// Whether later runs may be held against this one.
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
        let mut references = history.visits()?;
        references.retain(|visit| visit.is_whole && visit.is_reference);
        let allowed = allow_missing.iter().map(|class| WildMatch::new(class)).collect();
        Ok(Self { history, references, config, allowed })
    }

    /// Gives a problem to each suite of the harness's runs whose tests have mostly turned to skips.
    /// Returns those problems, each with its suite's label. Sets of shards must be whole.
    pub fn mark_skips<'r>(
        &self,
        runs: impl IntoIterator<Item = &'r mut Run>,
    ) -> Result<Vec<(String, Gap)>> {
        let mut runs = Vec::from_iter(runs);
        let mut suites: IndexMap<_, Vec<_>> = IndexMap::new();
        for (number, run) in runs.iter().enumerate() {
            let whole = run.shard.map(|_| run.plan.clone()).ok_or(number);
            for (place, suite) in run.suites.iter().enumerate().filter(|(_, suite)| !is_raw(suite))
            {
                suites.entry((whole.clone(), suite.label())).or_default().push((number, place));
            }
        }
        let mut marked = Vec::new();
        for ((_, label), places) in suites {
            let parts =
                || places.iter().map(|(run, suite)| (&*runs[*run], &runs[*run].suites[*suite]));
            let outcomes = || parts().flat_map(|(_, suite)| suite.outcomes());
            let skipped =
                outcomes().filter(|outcome| matches!(outcome, Outcome::Skipped(_))).count();
            let ran = outcomes().filter(|outcome| outcome.ran()).count();
            let may_be_cut_short = parts().any(|(_, suite)| self.may_be_cut_short(suite));
            // With no test that ran, the suite is short of any minimum.
            if ran == 0
                || skipped <= ran
                    && !outcomes().any(Outcome::is_skipped_module)
                    && !may_be_cut_short
                || parts().any(|(run, suite)| self.is_exempt(run, suite))
            {
                continue;
            }
            let mut roster = Roster::default();
            roster.may_be_cut_short = may_be_cut_short;
            parts().for_each(|(run, suite)| roster.add(run, suite));
            if let Some(loss) = self.loss(&roster)? {
                let problem =
                    format!("{loss}\n{ADVICE} set `minimum = {ran}` for the suite in the config.");
                let problem = GapKind::CoverageLoss.gap(problem);
                runs[places[0].0].suites[places[0].1].problems.push(problem.clone());
                marked.push((label.unwrap_or_default(), problem));
            }
        }
        Ok(marked)
    }

    /// Without a `list`, only earlier runs show that a command's failure took other tests with it.
    fn may_be_cut_short(&self, suite: &SuiteRun) -> bool {
        let mut configured = self.config.iter().flat_map(|config| &config.suites);
        let is_unlisted = |own: &Suite| own.kind == Runner::Command && own.list.is_none();
        configured.any(|own| suite.name.as_deref() == Some(own.name()) && is_unlisted(own))
            && suite.outcomes().any(Outcome::is_failure)
    }

    fn is_exempt(&self, run: &Run, suite: &SuiteRun) -> bool {
        let mut configured = self.config.iter().flat_map(|config| &config.suites);
        // The record has a minimum of 1 also where the config has none.
        let has_minimum = suite.minimum > 1
            || configured.find(|own| suite.name.as_deref() == Some(own.name())).is_some_and(
                |own| {
                    let scope = run.scope.as_ref().and_then(|scope| own.scope.get(scope));
                    own.minimum > 0 || scope.is_some_and(|scope| scope.minimum.is_some())
                },
            );
        // An older record does not say which of its gaps is a loss of coverage.
        let is_compared = |gap: &Gap| matches!(gap.kind, GapKind::CoverageLoss | GapKind::Unknown);
        has_minimum
            || is_narrowed(suite)
            || !run.problems.is_empty()
            || suite.problems.iter().any(is_compared)
    }

    pub fn known_classes(&self) -> Result<KnownClasses> {
        let mut classes = HashSet::default();
        self.history.for_each_test(|classname, name| {
            let class = class_or_none(classname, name);
            if !classes.contains(class) {
                classes.insert(class.to_owned());
            }
        })?;
        Ok(KnownClasses(classes))
    }

    /// Adds `run` to `reports` if it is raw, and says whether it did.
    pub fn gather(&self, run: &Run, reports: &mut Roster) -> bool {
        let has_reference = |suite: &&SuiteRun| {
            self.references.iter().any(|visit| visit.may_be_of(suite.name.as_deref()))
        };
        let before = reports.reports;
        let raw = run.suites.iter().filter(|suite| is_raw(suite));
        raw.filter(has_reference).for_each(|suite| reports.add(run, suite));
        reports.reports > before
    }

    pub fn lack(&self, reports: &Roster) -> Result<Option<Gap>> {
        let loss = if reports.test_count() == 0 { None } else { self.loss(reports)? };
        let advice = "give `--allow-missing CLASS` to `replay`, and to `history import` for good.";
        let gap = loss.map(|loss| GapKind::CoverageLoss.gap(format!("{loss}\n{ADVICE} {advice}")));
        Ok(gap.map(|gap| reports.suite.iter().fold(gap, |gap, name| gap.of_suite(name))))
    }

    /// If several platforms can be this one, it must fall short of each.
    fn loss(&self, roster: &Roster) -> Result<Option<String>> {
        let is_equal = |visit: &Visit, fact: &str| match roster.facts.get(fact) {
            None if roster.is_raw => true,
            own => own == visit.facts.get(fact),
        };
        let is_candidate = |visit: &&Visit| {
            (visit.suite == roster.suite
                || roster.is_raw && visit.may_be_of(roster.suite.as_deref()))
                && roster.time.is_none_or(|time| visit.moment.time <= time)
                && roster.stage.as_ref().zip(visit.stage.as_ref()).is_none_or(|(a, b)| a == b)
                && CHOSEN_FACTS.iter().all(|fact| is_equal(visit, fact))
        };
        // First the runs with the same facts, then those on the same platform, then any.
        let tiers: [&dyn Fn(&Visit) -> bool; 3] = [
            &|visit| !roster.is_raw && lasting(&visit.facts).eq(lasting(&roster.facts)),
            &|visit| harness_triage::model::PLATFORM_FACTS.iter().all(|fact| is_equal(visit, fact)),
            &|_| true,
        ];
        for is_in_tier in tiers {
            let mut platforms: IndexMap<_, Vec<&Visit>> = IndexMap::new();
            let candidates = self.references.iter().map(|visit| &**visit).filter(is_candidate);
            for visit in candidates.filter(|visit| is_in_tier(visit)) {
                platforms.entry(visit.platform().1).or_default().push(visit);
            }
            let mut loss = None;
            for visits in platforms.values() {
                let Some((mut before, source)) = self.usual(roster, visits)? else { continue };
                if roster.is_raw {
                    before.retain(|id, _| {
                        !self.allowed.iter().any(|class| class.matches(class_of(id)))
                    });
                }
                let of_classes =
                    || roster.missing_classes(&before).or_else(|| roster.skipped_classes(&before));
                let lost = (roster.mass_skip(&before))
                    .or_else(|| roster.is_raw.then(of_classes)?)
                    .or_else(|| roster.may_be_cut_short.then(|| roster.cut_short(&before))?);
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

    /// What the suite's tests last did among `visits`, and the latest run that this is from.
    fn usual(&self, roster: &Roster, visits: &[&Visit]) -> Result<Option<(Marks, String)>> {
        let (mut before, mut latest) = (Marks::default(), None);
        let mut batches = batches(visits);
        for _ in 0..RUNS_SEARCHED + roster.reports {
            let Some((visit, marks)) = self.pop_run(roster, &mut batches)? else { break };
            let shared = marks.keys().filter(|id| roster.has(id)).count();
            if shared == 0 || roster.is_raw && shared * 2 < marks.len().min(roster.test_count()) {
                continue;
            }
            let seen = marks.keys().filter(|id| roster.has(id) && before.contains_key(*id)).count();
            let is_superseded = seen * 2 > shared;
            for (id, mark) in marks {
                if roster.has(&id) || !is_superseded {
                    before.entry(id).or_insert(mark);
                }
            }
            latest.get_or_insert(visit);
            if is_superseded
                || before.keys().filter(|id| roster.has(id)).count() >= roster.test_count()
            {
                break;
            }
        }
        let name =
            |visit: &Visit| format!("{} of {}", visit.source, visit.moment.time.date_naive());
        Ok(latest.map(|visit| (before, name(visit))))
    }

    /// Takes the latest run out of `batches`. The history has each of its reports as a run of its own.
    fn pop_run<'v>(
        &self,
        roster: &Roster,
        batches: &mut Vec<Vec<&'v Visit>>,
    ) -> Result<Option<(&'v Visit, Marks)>> {
        let read = |visit| -> Result<Marks> {
            let mut marks: Marks = self.history.marks_in(visit)?;
            marks.retain(|_, mark| *mark != Mark::NotRun);
            Ok(marks)
        };
        let is_part = |visit: &Visit, marks: &Marks| {
            let is_one_of_many = roster.reports > 1
                && (roster.suite.is_some() && visit.suite.is_some() || has_one_class(marks));
            roster.is_raw && (file_name(visit).starts_with(CLASS_REPORT) || is_one_of_many)
        };
        let Some(mut batch) = batches.pop() else { return Ok(None) };
        let latest = batch.pop().expect("no batch is empty");
        let mut marks = read(latest)?;
        let has_siblings = is_part(latest, &marks);
        while let Some(sibling) = batch.last().filter(|_| has_siblings) {
            let more = read(sibling)?;
            if !is_part(sibling, &more) || more.keys().any(|id| marks.contains_key(id)) {
                break;
            }
            marks.extend(more);
            batch.pop();
        }
        batches.extend((!batch.is_empty()).then_some(batch));
        Ok(Some((latest, marks)))
    }
}

fn lasting(facts: &Facts) -> impl Iterator<Item = (&String, &String)> {
    facts.iter().filter(|(fact, _)| ![COMMIT, SOURCE_COMMIT].contains(&fact.as_str()))
}

fn file_name(visit: &Visit) -> &str {
    visit.source.rsplit('/').next().unwrap_or_default()
}

/// Groups the reports that one run may have written: those of a suite or a folder, until a file's
/// name comes again or there is a long pause. The batch that ends last comes last.
fn batches<'v>(visits: &[&'v Visit]) -> Vec<Vec<&'v Visit>> {
    let mut open: HashMap<_, (Vec<&Visit>, HashSet<&str>)> = HashMap::default();
    let mut batches = Vec::new();
    for visit in visits {
        let home = visit.suite.as_deref().ok_or_else(|| Path::new(&visit.source).parent());
        let (batch, names) = open.entry(home).or_default();
        let is_late = |last: &&Visit| visit.moment.time - last.moment.time > LONGEST_PAUSE;
        if names.contains(file_name(visit)) || batch.last().is_some_and(is_late) {
            batches.push(std::mem::take(batch));
            names.clear();
        }
        names.insert(file_name(visit));
        batch.push(visit);
    }
    batches.extend(open.into_values().map(|(batch, _)| batch));
    batches.sort_by_key(|batch| batch.last().map(|visit| (visit.moment, visit.id)));
    batches
}
