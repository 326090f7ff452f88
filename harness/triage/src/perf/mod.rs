//! Compares a benchmark's times on two libraries. `run` takes the measurements.

mod first_slow;
pub mod interval;

use indexmap::IndexMap;

pub use first_slow::{FirstSlow, first_slow};
pub use interval::MOST_ROUNDS;

use crate::error::Result;
use crate::model::{Comparison, PerfOutcome, Point};
use interval::{Estimate, Ranks, median};

pub const FEWEST_ROUNDS: usize = 6;

/// Each point's microseconds in one launch of the benchmark. The samples of a launch share a
/// process, its memory and its cores, so they count as one measurement.
pub type Times = IndexMap<Point, f64>;

#[derive(Default)]
pub struct Samples {
    /// The baseline's times and the candidate's times.
    points: IndexMap<Point, [Vec<f64>; 2]>,
    rounds: usize,
}

impl Samples {
    pub fn add_round(&mut self, sides: [Times; 2]) -> Result<()> {
        if self.rounds == 0 {
            let all = sides.iter().flat_map(IndexMap::keys);
            self.points = all.map(|point| (point.clone(), Default::default())).collect();
        }
        self.rounds += 1;
        for (side, (times, name)) in sides.iter().zip(["baseline", "candidate"]).enumerate() {
            let odd = |point: &Point, how| {
                error!(Runner, "in round {}, the {name} {how} time for {}", self.rounds, point.id())
            };
            if let Some(point) = times.keys().find(|point| !self.points.contains_key(*point)) {
                return Err(odd(point, "has a first"));
            }
            for (point, so_far) in &mut self.points {
                so_far[side].push(*times.get(point).ok_or_else(|| odd(point, "has no"))?);
            }
        }
        Ok(())
    }

    /// With too few rounds for this many points, no slowdown could be shown.
    pub fn check_enough(&self, rounds: usize) -> Result<()> {
        let points = self.points.len();
        let suffices = |rounds: &usize| Ranks::new(*rounds, points).has_both_bounds();
        match (rounds..=MOST_ROUNDS).find(suffices).unwrap_or(MOST_ROUNDS) {
            needed if needed == rounds => Ok(()),
            needed => {
                Err(error!(Runner, "{points} points need at least {needed} rounds, not {rounds}"))
            }
        }
    }

    /// Whether further rounds are needless. Each library has then gone first equally often.
    pub fn is_settled(&self, tolerance: f64) -> bool {
        self.rounds >= FEWEST_ROUNDS
            && self.rounds.is_multiple_of(2)
            && Ranks::new(self.rounds, self.points.len()).has_both_bounds()
            && self.compare(tolerance).iter().all(|point| point.finding != PerfOutcome::Noisy)
    }

    /// The estimate decides, once its bounds rule out an error of half the tolerance beyond the
    /// limit. Bounds that had to clear the limit itself would never settle a point close to it.
    pub fn compare(&self, tolerance: f64) -> Vec<Comparison> {
        let (ranks, limit) = (Ranks::new(self.rounds, self.points.len()), 1.0 + tolerance);
        let compare = |(point, [baseline, candidate]): (&Point, &[Vec<f64>; 2])| {
            let Estimate { ratio, low, high } = ranks.estimate(baseline, candidate);
            let finding = match ratio > limit {
                true if low > limit - tolerance / 2.0 => PerfOutcome::Slower,
                false if high < limit + tolerance / 2.0 => PerfOutcome::Within,
                _ => PerfOutcome::Noisy,
            };
            let [baseline, candidate] = [baseline, candidate].map(|side| median(&mut side.clone()));
            let (point, rounds) = (point.clone(), self.rounds);
            Comparison { point, baseline, candidate, ratio, low, high, limit, rounds, finding }
        };
        self.points.iter().map(compare).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Mode;

    fn samples_of(rounds: &[(f64, f64)]) -> Samples {
        let point = Point { series: "s".into(), mode: Mode::Graph, bytes: 1 };
        let mut samples = Samples::default();
        for (old, new) in rounds {
            let sides = [*old, *new].map(|time| Times::from([(point.clone(), time)]));
            samples.add_round(sides).unwrap();
        }
        samples
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_slowdown_scales_the_estimate_and_its_bounds(
            rounds in prop::collection::vec((1.0..2.0, 1.0..2.0), 6..30),
            factor in 1.0..3.0f64,
        ) {
            let slowed: Vec<_> = rounds.iter().map(|(old, new)| (*old, new * factor)).collect();
            let [plain, slow] = [&rounds, &slowed].map(|all| samples_of(all).compare(0.05).remove(0));
            prop_assert!(plain.low <= plain.ratio && plain.ratio <= plain.high);
            for (before, after) in [(plain.low, slow.low), (plain.ratio, slow.ratio), (plain.high, slow.high)] {
                prop_assert!((after / before - factor).abs() < 1e-9);
            }
            prop_assert!(plain.finding != PerfOutcome::Slower || slow.finding == PerfOutcome::Slower);
            prop_assert!(slow.finding != PerfOutcome::Within || plain.finding == PerfOutcome::Within);
        }

        #[test]
        fn one_stalled_round_changes_no_finding(at in 0..10usize, side: bool, is_slow: bool) {
            let mut rounds = vec![(1.0, if is_slow { 1.1 } else { 1.0 }); 10];
            *(if side { &mut rounds[at].0 } else { &mut rounds[at].1 }) *= 100.0;
            let wanted = if is_slow { PerfOutcome::Slower } else { PerfOutcome::Within };
            prop_assert_eq!(samples_of(&rounds).compare(0.05)[0].finding, wanted);
        }
    }
}
