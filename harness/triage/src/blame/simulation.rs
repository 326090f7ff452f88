//! The search for a culprit on simulated histories. `--nocapture` prints the manual's figures.

#![allow(clippy::disallowed_macros)]

use std::ops::Range;

use fastrand::Rng;
use rayon::prelude::*;

use super::{DEFAULT_BUDGET, Sample, Step, next_step};

const CONFIDENCE: f64 = 0.95;

#[derive(Clone)]
struct History {
    commits: usize,
    culprit: usize,
    /// The failure rates before the culprit, and from it on.
    rates: [f64; 2],
    untestable: Range<usize>,
    rng: Rng,
}

/// What a search said, and how many runs it took.
struct Outcome {
    suspects: Option<Range<usize>>,
    runs: usize,
}

impl History {
    fn plain_break(commits: usize, culprit: usize) -> Self {
        Self { commits, culprit, rates: [0.0, 1.0], untestable: 0..0, rng: Rng::with_seed(0) }
    }

    fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (culprit, rates) = (rng.usize(1..=100), [0.1 * rng.f64(), 0.1 + 0.9 * rng.f64()]);
        Self { rates, rng, ..Self::plain_break(100, culprit) }
    }

    fn fails(&mut self, commit: usize) -> bool {
        self.rng.f64() < self.rates[usize::from(commit >= self.culprit)]
    }

    fn search(mut self) -> Outcome {
        let (mut samples, mut current) = (vec![Sample::Untried; self.commits + 1], None);
        for runs in 0.. {
            let commit = match next_step(&samples, current, CONFIDENCE) {
                Step::Run(commit) if runs < DEFAULT_BUDGET => commit,
                Step::Answer(found) => {
                    let (first, last) = found.revisions.into_inner();
                    return Outcome { suspects: Some(first..last + 1), runs };
                }
                _ => return Outcome { suspects: None, runs },
            };
            match self.untestable.contains(&commit) {
                true => samples[commit] = Sample::Untestable,
                false => samples[commit].add(self.fails(commit)),
            }
            current = Some(commit);
        }
        unreachable!("the budget ends the loop")
    }

    /// A commit is bad if `limit` of `repeats` runs fail. Its runs end as soon as that is decided.
    /// Returns whether the bisection is right, and its number of runs.
    fn bisect(mut self, repeats: usize, limit: usize) -> (bool, usize) {
        let (mut good, mut bad, mut runs) = (0, self.commits, 0);
        while bad - good > 1 {
            let (middle, mut counts) = (good.midpoint(bad), [0, 0]);
            while counts[1] < limit && counts[0] <= repeats - limit {
                counts[usize::from(self.fails(middle))] += 1;
            }
            *(if counts[1] == limit { &mut bad } else { &mut good }) = middle;
            runs += counts[0] + counts[1];
        }
        (bad == self.culprit, runs)
    }
}

/// The runs of the cheapest bisection that is right in `wanted` histories. Its number of repeats
/// and its limit are chosen with hindsight.
fn cheapest_bisection(histories: &[History], wanted: usize) -> usize {
    let of_settings = |repeats: usize, limit: usize| {
        let outcomes = histories.par_iter().map(|own| own.clone().bisect(repeats, limit));
        let (right, runs): (Vec<_>, Vec<_>) = outcomes.unzip();
        (right.into_iter().filter(|is_right| *is_right).count() >= wanted)
            .then(|| runs.iter().sum())
    };
    let best_of = |repeats: usize| {
        let limits = (repeats / 10).max(1)..=repeats / 5 + 1;
        limits.step_by(repeats / 100 + 1).filter_map(|limit| of_settings(repeats, limit)).min()
    };
    let repeats = std::iter::successors(Some(10), |repeats| Some(repeats * 11 / 10));
    repeats.take(60).find_map(best_of).expect("some bisection is accurate enough")
}

#[test]
fn a_named_commit_is_right_and_takes_half_the_runs_of_a_repeated_bisection() {
    let histories: Vec<_> = (0..1000).map(History::random).collect();
    let outcomes: Vec<_> = histories.par_iter().map(|own| own.clone().search()).collect();
    let answers = outcomes.iter().map(|outcome| outcome.suspects.as_ref().map(|all| all.start));
    let named = answers.clone().filter(|answer| *answer > Some(0)).count();
    let acquitted = answers.clone().filter(|answer| *answer == Some(0)).count();
    let right =
        answers.zip(&histories).filter(|(answer, own)| *answer == Some(own.culprit)).count();
    let mut runs: Vec<_> = outcomes.iter().map(|outcome| outcome.runs).collect();
    runs.sort();
    let (total, median) = (runs.iter().sum::<usize>(), runs[runs.len() / 2]);
    let bisection = cheapest_bisection(&histories, right);
    let usual = histories.iter().filter(|own| History::clone(own).bisect(1, 1).0).count();
    println!("named {named}, right {right}, no commit {acquitted}; {total} runs, median {median}");
    println!("a bisection takes {bisection} runs for as many, and has {usual} without repeats");
    assert!(named >= 900 && right as f64 >= CONFIDENCE * (named + acquitted) as f64);
    assert!(2 * total <= bisection);
}

#[test]
fn a_plain_break_takes_at_most_eight_runs_more_than_a_bisection() {
    for commits in (1..=40).chain([63, 64, 100, 127, 128, 1000]) {
        let search = |culprit| {
            let Outcome { suspects, runs } = History::plain_break(commits, culprit).search();
            assert_eq!(suspects, Some(culprit..culprit + 1), "of {commits}");
            runs
        };
        let most = (1..=commits).into_par_iter().map(search).max().unwrap();
        println!("{commits} commits: at most {most} runs");
        assert!(most <= commits.ilog2() as usize + 8, "{commits} commits took {most} runs");
    }
}

#[test]
fn a_test_that_was_always_flaky_has_no_culprit() {
    for rate in [0.3, 0.5, 0.8, 1.0] {
        let history = |seed| History { culprit: 0, rates: [rate; 2], ..History::random(seed) };
        let answers = (0..200).into_par_iter().map(|seed| history(seed).search().suspects);
        let (right, wrong): (Vec<_>, Vec<_>) = answers.flatten().partition(|all| *all == (0..1));
        let (right, wrong) = (right.len(), wrong.len());
        println!("always {rate}: of 200, no commit in {right}, and a commit in {wrong}");
        assert!(right >= 180 && wrong <= 10, "{right} and {wrong} at the rate {rate}");
    }
}

#[test]
fn untestable_commits_are_passed_by_and_those_that_hide_the_culprit_are_named_with_it() {
    for culprit in 1..=100 {
        let history = History { untestable: 40..60, ..History::plain_break(100, culprit) };
        let Outcome { suspects, runs } = history.search();
        let is_hidden = (40..=60).contains(&culprit);
        assert_eq!(suspects, Some(if is_hidden { 40..61 } else { culprit..culprit + 1 }));
        assert!(runs <= if is_hidden { 45 } else { 25 }, "{culprit}: {runs}");
    }
}
