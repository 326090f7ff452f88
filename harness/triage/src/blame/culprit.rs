//! Finds the revision at which a test's failure rate rose, by Bayesian inference.
//!
//! Revisions are numbered from 0, the good one, to the bad one. A hypothesis is a culprit with a
//! failure rate before it and one from it on. Culprit 0 means that no revision is to blame: the
//! test fails as often on the good one. The posterior covers every hypothesis on a grid of rates,
//! and the next run is the one whose outcome says most about the culprit.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use crate::model::Tries;

/// Each failure rate, with its prior weight.
const RATES_BEFORE: [(f64, f64); 8] = [
    (0.0, 0.30),
    (0.015, 0.14),
    (0.04, 0.17),
    (0.08, 0.22),
    (0.13, 0.10),
    (0.22, 0.03),
    (0.33, 0.02),
    (0.5, 0.02),
];
const RATES_AFTER: [(f64, f64); 12] = [
    (0.03, 0.01),
    (0.06, 0.02),
    (0.1, 0.04),
    (0.15, 0.05),
    (0.22, 0.06),
    (0.3, 0.07),
    (0.4, 0.07),
    (0.52, 0.08),
    (0.65, 0.08),
    (0.78, 0.08),
    (0.92, 0.08),
    (1.0, 0.12),
];
/// A smaller rise of the rate is not blamed on a revision. Without a margin, no number of runs
/// could show that a test was as flaky before.
const LEAST_FACTOR: f64 = 1.8;
/// The prior of the commonest case: the test never failed, and now it always does.
const PRIOR_OF_PLAIN_BREAK: f64 = 0.45;
const PRIOR_OF_NO_CULPRIT: f64 = 0.15;
/// Some pairs of rates mislead more often than the prior's average. So an answer is given at
/// this share of the allowed risk, except for a plain break and for the case below.
const SHARE_OF_RISK: f64 = 0.25;
/// "No culprit" is accepted at the full risk after this many runs, since rare flakes take hundreds.
const RUNS_FOR_NO_CULPRIT: u32 = 50;
/// The bad revision's passes in a row after which the search ends. A failure rate of 10% gives so
/// many in one search of 200.
const RUNS_TO_REPRODUCE: u32 = 50;
/// Another revision needs a build, so the current one runs again if it is nearly as informative.
const WORTH_OF_STAYING: f64 = 1.25;
/// The chance that a revision can be tested if its neighbours cannot.
const CHANCE_AMONG_UNTESTABLE: f64 = 0.1;

#[derive(Clone, Copy)]
struct Rate {
    chance: f64,
    log_of_failure: f64,
    log_of_pass: f64,
}

impl Rate {
    fn new(chance: f64) -> Self {
        Self { chance, log_of_failure: chance.ln(), log_of_pass: (1.0 - chance).ln() }
    }

    fn log_likelihood(self, tries: Tries) -> f64 {
        // An impossible outcome that never happened must not give a NaN.
        let term = |count: u32, log: f64| if count == 0 { 0.0 } else { f64::from(count) * log };
        term(tries.failures, self.log_of_failure) + term(tries.passes, self.log_of_pass)
    }
}

struct Rates {
    before: Rate,
    after: Rate,
    prior: f64,
}

static GRID: LazyLock<Vec<Rates>> = LazyLock::new(|| {
    let pairs = RATES_BEFORE.iter().flat_map(|before| RATES_AFTER.map(|after| (*before, after)));
    let rises = pairs.filter(|((before, _), (after, _))| *after >= before * LEAST_FACTOR);
    let total: f64 = rises.clone().map(|((_, a), (_, b))| a * b).sum();
    let share = |weight: f64| weight / total * (1.0 - PRIOR_OF_PLAIN_BREAK);
    let weighted = rises.map(|((before, a), (after, b))| (before, after, share(a * b)));
    let rates = |(before, after, prior)| Rates {
        before: Rate::new(before),
        after: Rate::new(after),
        prior,
    };
    weighted.chain([(0.0, 1.0, PRIOR_OF_PLAIN_BREAK)]).map(rates).collect()
});

/// The most runs of a search, unless the user says otherwise.
pub const DEFAULT_BUDGET: usize = 500;

/// What the runs of one revision have shown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sample {
    #[default]
    Untried,
    Ran(Tries),
    /// The test did not exist yet, so the culprit is later.
    Absent,
    /// The revision does not build, or fails in another way.
    Untestable,
}

impl Sample {
    pub fn tries(&self) -> Tries {
        if let Self::Ran(tries) = *self { tries } else { Tries::default() }
    }

    pub fn add(&mut self, has_failed: bool) {
        *self = Self::Ran(self.tries() + Tries::one(has_failed));
    }
}

#[derive(Debug)]
pub enum Step {
    Run(usize),
    Answer(Suspects),
    /// The test does not fail on the bad revision.
    NotReproduced,
}

/// What to do next. `current` is the revision that is built already.
pub fn next_step(samples: &[Sample], current: Option<usize>, confidence: f64) -> Step {
    let bad = samples.len() - 1;
    match (samples[0], samples[bad], samples[bad].tries()) {
        (_, Sample::Absent | Sample::Untestable, _)
        | (_, _, Tries { failures: 0, passes: RUNS_TO_REPRODUCE.. }) => {
            return Step::NotReproduced;
        }
        (_, _, Tries { failures: 0, .. }) => return Step::Run(bad),
        (Sample::Untried, ..) => return Step::Run(0),
        _ => {}
    }
    let posterior = Posterior::of(samples);
    let suspects = posterior.suspects();
    let (before, after) = samples.split_at(*suspects.revisions.start());
    let runs = sum(samples).count();
    // A coin can imitate a plain break for a few runs, so no culprit is named before it would take
    // such luck. At 95% that is 7 runs more than a bisection takes.
    let is_too_soon =
        !before.is_empty() && runs < bad.ilog2() + 3 + -(1.0 - confidence).log2() as u32;
    let is_plain_break = sum(before).failures + sum(after).passes == 0;
    let is_old_flake = before.is_empty() && runs >= RUNS_FOR_NO_CULPRIT;
    let share = if is_plain_break || is_old_flake { 1.0 } else { SHARE_OF_RISK };
    match 1.0 - suspects.probability <= (1.0 - confidence) * share && !is_too_soon {
        true => Step::Answer(suspects),
        false => Step::Run(posterior.most_informative(current)),
    }
}

fn sum(samples: &[Sample]) -> Tries {
    samples.iter().map(Sample::tries).sum()
}

/// The likeliest culprit, or several in a row that untestable revisions keep from being told apart.
#[derive(Debug)]
pub struct Suspects {
    pub revisions: RangeInclusive<usize>,
    pub probability: f64,
}

/// The belief about one culprit.
#[derive(Clone, Copy, Default)]
struct Belief {
    probability: f64,
    /// The expected failure rates, if this is the culprit.
    before: f64,
    after: f64,
}

pub struct Posterior<'a> {
    samples: &'a [Sample],
    beliefs: Vec<Belief>,
}

impl<'a> Posterior<'a> {
    /// `samples` has an item for each revision. There are at least two, and the last is not absent.
    pub fn of(samples: &'a [Sample]) -> Self {
        let total = sum(samples);
        let earliest =
            samples.iter().rposition(|own| *own == Sample::Absent).map_or(0, |at| at + 1);
        let prior_of_each = (1.0 - PRIOR_OF_NO_CULPRIT) / (samples.len() - 1) as f64;

        // Neighbours with no run between them have the same likelihood.
        let (mut earlier, mut fit) = (Tries::default(), Fit::of(Tries::default(), total));
        let mut fits = Vec::with_capacity(samples.len());
        for (culprit, sample) in samples.iter().enumerate() {
            let prior = if culprit == 0 { PRIOR_OF_NO_CULPRIT } else { prior_of_each };
            fits.push((if culprit < earliest { 0.0 } else { prior }, fit));
            if let Sample::Ran(tries) = sample {
                earlier = earlier + *tries;
                fit = Fit::of(earlier, total);
            }
        }
        let best = fits[earliest..].iter().map(|(_, fit)| fit.log).fold(f64::MIN, f64::max);
        let belief = |(prior, Fit { log, before, after }): (f64, Fit)| Belief {
            probability: prior * (log - best).min(0.0).exp(),
            before,
            after,
        };
        let mut beliefs: Vec<_> = fits.into_iter().map(belief).collect();
        let all: f64 = beliefs.iter().map(|belief| belief.probability).sum();
        beliefs.iter_mut().for_each(|belief| belief.probability /= all);
        Self { samples, beliefs }
    }

    pub fn probability_of(&self, culprit: usize) -> f64 {
        self.beliefs[culprit].probability
    }

    pub fn suspects(&self) -> Suspects {
        let (mut best, mut first) = (Suspects { revisions: 0..=0, probability: 0.0 }, 0);
        // Only a run of revision n tells the culprits n and n + 1 apart.
        for group in self.samples.split_inclusive(|sample| *sample != Sample::Untestable) {
            let revisions = first..=first + group.len() - 1;
            let probability = revisions.clone().map(|at| self.probability_of(at)).sum();
            if probability > best.probability {
                best = Suspects { revisions, probability };
            }
            first += group.len();
        }
        best
    }

    /// The revision with the most mutual information between its outcome and the culprit.
    fn most_informative(&self, current: Option<usize>) -> usize {
        // The chance of a failure, and the entropy that is left if the culprit is known.
        let share = |weight: f64, rate: f64| [weight * rate, weight * entropy(rate)];
        let shares = self.beliefs.iter().map(|own| share(own.probability, own.before));
        let [mut chance, mut noise] = shares.fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
        let mut best = (self.samples.len() - 1, 0.0);
        for ((revision, own), testable) in self.beliefs.iter().enumerate().zip(self.testability()) {
            let [old, new] = [own.before, own.after].map(|rate| share(own.probability, rate));
            (chance, noise) = (chance + new[0] - old[0], noise + new[1] - old[1]);
            let bonus = if current == Some(revision) { WORTH_OF_STAYING } else { 1.0 };
            let gain = (entropy(chance) - noise) * testable * bonus;
            if gain > best.1 {
                best = (revision, gain);
            }
        }
        best.0
    }

    /// For each revision, the chance that a run gives evidence. Broken builds come in stretches, so
    /// an untried revision is like the tried ones around it.
    fn testability(&self) -> Vec<f64> {
        let of_neighbour = |at: usize| match self.samples[at] {
            Sample::Untestable => CHANCE_AMONG_UNTESTABLE,
            _ => 1.0,
        };
        let own =
            |sample: &Sample| f64::from(!matches!(sample, Sample::Untestable | Sample::Absent));
        let mut chances: Vec<_> = self.samples.iter().map(own).collect();
        let tried = (0..chances.len()).filter(|at| self.samples[*at] != Sample::Untried);
        for pair in Vec::from_iter(tried).windows(2) {
            let (left, right) = (pair[0], pair[1]);
            for (at, chance) in chances.iter_mut().enumerate().take(right).skip(left + 1) {
                let way = (at - left) as f64 / (right - left) as f64;
                *chance = of_neighbour(left) * (1.0 - way) + of_neighbour(right) * way;
            }
        }
        chances
    }
}

/// How well one culprit explains the runs, over all rates.
#[derive(Clone, Copy)]
struct Fit {
    /// The logarithm of the likelihood, which itself would underflow.
    log: f64,
    before: f64,
    after: f64,
}

impl Fit {
    /// `before` are those of `all` tries that are before the culprit.
    fn of(before: Tries, all: Tries) -> Self {
        let after =
            Tries { failures: all.failures - before.failures, passes: all.passes - before.passes };
        let log = |own: &Rates| own.before.log_likelihood(before) + own.after.log_likelihood(after);
        let logs: Vec<_> = GRID.iter().map(log).collect();
        let best = logs.iter().copied().fold(f64::MIN, f64::max);
        let (mut sum, mut before, mut after) = (0.0, 0.0, 0.0);
        for (rates, log) in GRID.iter().zip(logs) {
            let weight = rates.prior * (log - best).exp();
            (sum, before, after) = (
                sum + weight,
                before + weight * rates.before.chance,
                after + weight * rates.after.chance,
            );
        }
        Self { log: best + sum.ln(), before: before / sum, after: after / sum }
    }
}

/// Of an outcome that has this chance.
fn entropy(chance: f64) -> f64 {
    let term = |chance: f64| if chance > 0.0 { -chance * chance.ln() } else { 0.0 };
    term(chance) + term(1.0 - chance)
}
