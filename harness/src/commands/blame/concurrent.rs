//! Finds the test beside which a test fails, and the lock that keeps the two apart.

use indexmap::IndexMap;

use super::order_trials::Trials;
use super::target::{Recorded, Target};
use harness_triage::error::Result;
use harness_triage::known::key::bare_name;
use harness_triage::model::Detail;
use harness_triage::text::first_names;

/// A collision is a matter of timing, so a trial that passes is tried for longer. Each effort is
/// both the seconds that a trial should last, and its fewest repeats.
const EFFORTS: [u32; 3] = [1, 3, 9];
const MAX_REPEATS_PER_EFFORT: u32 = 100;
/// Alone, the test must pass this many times as many tries as it needed to fail beside others.
const CONTROL_FACTOR: u32 = 4;
const NAMES_SHOWN: usize = 10;

pub struct Collision {
    pub other: Target,
    /// How often the other test must run for the failure to be likely.
    pub repeats: u32,
}

/// The tests of all suites that ran during the recorded failure. `None` if the run does not say.
pub fn overlapping(recorded: &Recorded) -> Option<Vec<Target>> {
    let span = |detail: &Detail| detail.started.zip(detail.ended);
    let own = recorded.suite().details.get(&recorded.target.id)?;
    let ((start, end), mut tests) = (span(own)?, Vec::new());
    for suite in recorded.run.suites.iter().filter(|_| own.concurrent == Some(true)) {
        let overlaps = |other: &Detail| {
            let is_elsewhere = own.worker.is_none() || other.worker != own.worker;
            is_elsewhere && span(other).is_some_and(|(from, to)| from <= end && start <= to)
        };
        let others = suite.tests().filter(|id| suite.details.get(*id).is_some_and(overlaps));
        tests.extend(
            others.map(|id| Target::new(suite, id)).filter(|test| *test != recorded.target),
        );
    }
    Some(tests)
}

/// `None` also if the test turns out to fail by itself, which `trials` then notes.
pub fn find(trials: &mut Trials, mut others: &[Target]) -> Result<Option<Collision>> {
    if first_failing(trials, &[others])?.is_none()
        || trials.fails_when_repeated(trials.tries.count() * CONTROL_FACTOR)?
    {
        return Ok(None);
    }
    let mut most_tries = 0;
    loop {
        let (first, second) = others.split_at(others.len() / 2);
        // A single test runs once more, to confirm it.
        let Some((half, repeats)) = first_failing(trials, &[first, second])? else {
            let names = first_names(others.iter().map(|test| &test.id), NAMES_SHOWN);
            trials
                .notes
                .push(format!("It failed once beside these tests, and then not again: {names}."));
            return Ok(None);
        };
        most_tries = trials.tries.count().max(most_tries);
        if first.is_empty() {
            let collision = Collision { other: half[0].clone(), repeats: repeats * EFFORTS[1] };
            return Ok(
                (!trials.fails_when_repeated(most_tries * CONTROL_FACTOR)?).then_some(collision)
            );
        }
        others = half;
    }
}

/// Repeats the test alone for a few seconds.
pub fn check_for_flakiness(trials: &mut Trials) -> Result<()> {
    let count = repeats(trials, std::slice::from_ref(&trials.target), EFFORTS[1]);
    trials.fails_when_repeated(count).map(drop)
}

/// The first of `groups` beside which the test fails, with its number of repeats.
fn first_failing<'a>(
    trials: &mut Trials,
    groups: &[&'a [Target]],
) -> Result<Option<(&'a [Target], u32)>> {
    for effort in EFFORTS {
        for group in groups.iter().filter(|group| !group.is_empty()) {
            let repeats = repeats(trials, group, effort);
            if trials.fails_beside(group, repeats)? {
                return Ok(Some((group, repeats)));
            }
        }
    }
    Ok(None)
}

fn repeats(trials: &Trials, tests: &[Target], effort: u32) -> u32 {
    let seconds: f64 =
        tests.iter().map(|test| trials.seconds.get(test).copied().unwrap_or(1.0)).sum();
    effort * ((1.0 / seconds) as u32).clamp(1, MAX_REPEATS_PER_EFFORT)
}

/// The overrides that give both tests one lock. It covers all cases of each, which share its code.
pub fn lock(other: &Target, target: &Target) -> String {
    let mut suites: IndexMap<_, indexmap::IndexSet<_>> = IndexMap::new();
    for Target { suite, id, .. } in [other, target] {
        let name = id.to_string();
        let pattern = match &id.name[bare_name(&id.name).len()..] {
            "" => name,
            cases => {
                let any = if cases.starts_with('[') { "[*]" } else { "/*" };
                format!("{}{any}", &name[..name.len() - cases.len()])
            }
        };
        suites.entry(suite).or_default().insert(toml::Value::from(pattern).to_string());
    }
    let name = toml::Value::from(bare_name(&target.id.name));
    let lines = suites.into_iter().map(|(suite, tests)| {
        let tests = Vec::from_iter(tests).join(", ");
        format!(
            "# below the suite {suite}\n[[suite.override]]\ntests = [{tests}]\nlocks = [{name}]\n"
        )
    });
    lines.collect()
}
