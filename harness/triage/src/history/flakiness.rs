//! Tells a test that fails at times from one that broke or was fixed.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::{StoredOutcome, TestRecord, by_run, fact_names, major_minor};
use crate::model::{COMMIT, LIBRARY_FILE, SOURCE_COMMIT, SOURCE_DIR};

/// A streak that is less likely than this is no luck.
const CHANCE: f64 = 0.01;
/// So many runs in a row with one outcome are a state of the test, and fewer may be luck.
pub const STEADY_RUNS: usize = 3;

/// The streak of an outcome that is unlikely after `same` runs with it and `other` runs without.
/// Its rate is itself uncertain, so each run is given its chance by Laplace's rule of succession.
pub fn unlikely_streak(same: usize, other: usize) -> usize {
    let (mut chance, mut streak) = (1.0, 0);
    while chance >= CHANCE {
        chance *= (same + streak + 1) as f64 / (same + other + streak + 2) as f64;
        streak += 1;
    }
    streak
}

/// Whether, on any platform, the test's latest failure is one that comes and goes.
/// `records` are in order.
pub fn is_flaky<'a>(records: impl Iterator<Item = &'a TestRecord>) -> bool {
    by_platform(records).iter().any(|runs| {
        let stretches = stretches(runs);
        let Some(last) = stretches.iter().rposition(|stretch| stretch[0].saw_failure()) else {
            return false;
        };
        let is_retried = stretches[last].iter().any(|run| run.outcome == StoredOutcome::Flaky);
        let goes_both_ways = || {
            let turns = turns_on_one_commit(&stretches) || turns_back_and_forth(&stretches);
            runs.iter().any(|run| run.outcome == StoredOutcome::Flaky)
                || turns && !follows_a_fact(runs)
        };
        is_retried || goes_both_ways() && !is_for_good(stretches[last], &stretches[..last])
    })
}

/// For each platform, the runs in which the test ran.
pub fn by_platform<'a>(records: impl Iterator<Item = &'a TestRecord>) -> Vec<Vec<&'a TestRecord>> {
    let mut platforms: IndexMap<_, Vec<_>> = IndexMap::new();
    for record in records.filter(|record| record.ran()) {
        platforms.entry(record.suite.platform()).or_default().push(record);
    }
    platforms.into_values().map(|records| by_run(records.into_iter())).collect()
}

type Stretch<'r, 'a> = &'r [&'a TestRecord];

/// Runs in a row that all saw a failure, or all did not.
pub fn stretches<'r, 'a>(runs: &'r [&'a TestRecord]) -> Vec<Stretch<'r, 'a>> {
    runs.chunk_by(|a, b| a.saw_failure() == b.saw_failure()).collect()
}

/// Whether failures in a row are too many for the luck that the test had before, or of a new cause.
fn is_for_good(failures: Stretch, before: &[Stretch]) -> bool {
    let (failed, passed): (Vec<&TestRecord>, Vec<_>) =
        before.concat().into_iter().partition(|run| run.saw_failure());
    let is_new = |run: &&TestRecord| {
        let mut causes =
            failed.iter().filter_map(|earlier| earlier.cause.as_ref().zip(run.cause.as_ref()));
        causes.all(|(earlier, own)| earlier.is_same_as(own) == Some(false))
    };
    failures.len() >= STEADY_RUNS
        && (failures.len() >= unlikely_streak(failed.len(), passed.len())
            || failures.iter().rev().take(STEADY_RUNS).all(is_new))
}

/// A single turn beside steady failures is a change of the machine, and does not count.
fn turns_on_one_commit(stretches: &[Stretch]) -> bool {
    // For each commit: its last outcome, how often that turned, and whether a failure was brief.
    let mut commits = HashMap::default();
    for stretch in stretches {
        for run in *stretch {
            let (suite_record, failed) = (&run.suite, run.saw_failure());
            let Some(commit) = suite_record.facts.get(COMMIT) else { continue };
            let versions: Vec<_> =
                suite_record.versions().map(|(fact, _)| &suite_record.facts[fact]).collect();
            let sources =
                [SOURCE_COMMIT, SOURCE_DIR, LIBRARY_FILE].map(|fact| suite_record.facts.get(fact));
            let (last, turns, is_brief) = commits
                .entry((commit, &suite_record.edits, versions, sources))
                .or_insert((failed, 0, false));
            *turns += usize::from(std::mem::replace(last, failed) != failed);
            *is_brief |= failed && stretch.len() < STEADY_RUNS;
        }
    }
    commits.values().any(|(_, turns, is_brief)| *turns > 1 || *turns == 1 && *is_brief)
}

/// A bug that is fixed and comes back has long stretches, and luck has short ones.
fn turns_back_and_forth(stretches: &[Stretch]) -> bool {
    let is_failure = |stretch: &Stretch| stretch[0].saw_failure();
    let (Some(first), Some(last)) =
        (stretches.iter().position(is_failure), stretches.iter().rposition(is_failure))
    else {
        return false;
    };
    let between = &stretches[first..=last];
    between.iter().any(|stretch| !is_failure(stretch) && stretch.len() == 1)
        || between.iter().filter(|stretch| stretch.len() < STEADY_RUNS).count() > 1
}

/// Whether a fact decides the outcome. One that is new in most runs would decide any.
fn follows_a_fact(runs: &[&TestRecord]) -> bool {
    fact_names(runs).into_iter().any(|fact| {
        let mut outcomes = HashMap::default();
        let decides = runs.iter().all(|run| {
            let value = run.suite.facts.get(fact).map(|value| major_minor(value));
            *outcomes.entry(value).or_insert(run.saw_failure()) == run.saw_failure()
        });
        decides && outcomes.len() * 2 <= runs.len() + 1
    })
}
