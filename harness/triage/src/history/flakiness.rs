//! Distinguishes a flaky test from one that broke or was fixed.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::{TestRecord, by_run, fact_names, major_minor};
use crate::model::{COMMIT, LIBRARY_FILE, SOURCE_COMMIT, SOURCE_DIR};

/// A streak that is less likely than this is not put down to chance.
const SIGNIFICANCE: f64 = 0.01;
/// This many equal outcomes in a row are a steady state. Fewer may be chance.
pub const STEADY_RUNS: usize = 3;

/// The length from which a streak is unlikely, after `same` runs with its outcome and `other` runs
/// without. The rate is uncertain, so each run's probability is by Laplace's rule of succession.
pub fn unlikely_streak(same: usize, other: usize) -> usize {
    let (mut chance, mut streak) = (1.0, 0);
    while chance >= SIGNIFICANCE {
        chance *= (same + streak + 1) as f64 / (same + other + streak + 2) as f64;
        streak += 1;
    }
    streak
}

/// Whether the test's latest failure is intermittent on any platform. `records` are oldest first.
pub fn is_flaky<'a>(records: impl Iterator<Item = &'a TestRecord>) -> bool {
    by_platform(records).iter().any(|runs| {
        let streaks = streaks(runs);
        let Some(last) = streaks.iter().rposition(|streak| streak[0].saw_failure()) else {
            return false;
        };
        let is_mixed = streaks[last].iter().any(|run| run.is_mixed());
        let goes_both_ways = || {
            let flips = flips_on_one_commit(&streaks) || flips_repeatedly(&streaks);
            runs.iter().any(|run| run.is_mixed()) || flips && !is_explained_by_a_fact(runs)
        };
        is_mixed || goes_both_ways() && !is_regression(streaks[last], &streaks[..last])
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

type Streak<'r, 'a> = &'r [&'a TestRecord];

/// Splits `runs` into streaks with a failure and streaks without.
pub fn streaks<'r, 'a>(runs: &'r [&'a TestRecord]) -> Vec<Streak<'r, 'a>> {
    runs.chunk_by(|a, b| a.saw_failure() == b.saw_failure()).collect()
}

/// Whether a streak of failures is too long for the earlier failure rate, or has a new cause.
fn is_regression(failures: Streak, before: &[Streak]) -> bool {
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

/// A single flip next to steady failures suggests that the node changed, and does not count.
fn flips_on_one_commit(streaks: &[Streak]) -> bool {
    // For each commit: its last outcome, how often that flipped, and whether a failure was brief.
    let mut commits = HashMap::default();
    for streak in streaks {
        for run in *streak {
            let (suite, failed) = (&run.suite, run.saw_failure());
            let Some(commit) = suite.facts.get(COMMIT) else { continue };
            let versions: Vec<_> = suite.versions().map(|(fact, _)| &suite.facts[fact]).collect();
            let sources =
                [SOURCE_COMMIT, SOURCE_DIR, LIBRARY_FILE].map(|fact| suite.facts.get(fact));
            let (last, flips, is_brief) = commits
                .entry((commit, &suite.edits, versions, sources))
                .or_insert((failed, 0, false));
            *flips += usize::from(std::mem::replace(last, failed) != failed);
            *is_brief |= failed && streak.len() < STEADY_RUNS;
        }
    }
    commits.values().any(|(_, flips, is_brief)| *flips > 1 || *flips == 1 && *is_brief)
}

/// A bug that is fixed and returns has long streaks. A flaky test has short ones.
fn flips_repeatedly(streaks: &[Streak]) -> bool {
    let is_failure = |streak: &Streak| streak[0].saw_failure();
    let (Some(first), Some(last)) =
        (streaks.iter().position(is_failure), streaks.iter().rposition(is_failure))
    else {
        return false;
    };
    let between = &streaks[first..=last];
    between.iter().any(|streak| !is_failure(streak) && streak.len() == 1)
        || between.iter().filter(|streak| streak.len() < STEADY_RUNS).count() > 1
}

/// Whether one fact predicts the outcome. A fact that differs in most runs would predict anything.
fn is_explained_by_a_fact(runs: &[&TestRecord]) -> bool {
    fact_names(runs).into_iter().any(|fact| {
        let mut outcomes = HashMap::default();
        let decides = runs.iter().all(|run| {
            let value = run.suite.facts.get(fact).map(|value| major_minor(value));
            *outcomes.entry(value).or_insert(run.saw_failure()) == run.saw_failure()
        });
        decides && outcomes.len() * 2 <= runs.len() + 1
    })
}
