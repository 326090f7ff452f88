//! The ratio of two sets of times, with bounds that assume no distribution.
//!
//! The estimate is Hodges and Lehmann's: the median of the ratios of all pairs. The bounds are
//! those that the Mann-Whitney test cannot reject, so one stalled round moves none of them far.

/// Up to this many rounds, the counts of `orderings` fit in an `i128`.
pub const MOST_ROUNDS: usize = 60;
/// The chance that any point's true ratio is under its lower bound. It is shared among the
/// points, since any one of them can fail the run.
pub const LOW_RISK: f64 = 0.01;
/// The chance that a point's true ratio is over its upper bound. It is not shared, since all
/// must pass.
pub const HIGH_RISK: f64 = 0.025;

pub struct Estimate {
    pub ratio: f64,
    /// Zero if the rounds are too few for a bound.
    pub low: f64,
    pub high: f64,
}

/// Which of the sorted ratios are the bounds.
pub struct Ranks {
    low: Option<usize>,
    high: Option<usize>,
}

impl Ranks {
    pub fn new(rounds: usize, points: usize) -> Self {
        let ways = orderings(rounds);
        let all = ways.iter().sum::<i128>() as f64;
        let rank = |risk: f64| {
            let sums = ways.iter().scan(0, |sum, count| {
                *sum += count;
                Some(*sum)
            });
            sums.take_while(|sum| *sum as f64 <= risk * all).count().checked_sub(1)
        };
        Self { low: rank(LOW_RISK / points as f64), high: rank(HIGH_RISK) }
    }

    pub fn has_both_bounds(&self) -> bool {
        self.low.is_some() && self.high.is_some()
    }

    /// Both slices must have the number of rounds that was given to `new`.
    pub fn estimate(&self, baseline: &[f64], candidate: &[f64]) -> Estimate {
        let pairs = candidate.iter().flat_map(|new| baseline.iter().map(move |old| new / old));
        let mut ratios: Vec<_> = pairs.collect();
        let ratio = median(&mut ratios);
        Estimate {
            ratio,
            low: self.low.map_or(0.0, |rank| ratios[rank]),
            high: self.high.map_or(f64::MAX, |rank| ratios[ratios.len() - 1 - rank]),
        }
    }
}

/// For each count of pairs in which the first side is the slower, how many orders of two sides of
/// `n` times have it: the coefficients of the Gaussian binomial of 2n over n.
fn orderings(n: usize) -> Vec<i128> {
    let mut ways = vec![0; n * n + 1];
    ways[0] = 1;
    for step in 1..=n {
        for count in (n + step..ways.len()).rev() {
            ways[count] -= ways[count - n - step];
        }
        for count in step..ways.len() {
            ways[count] += ways[count - step];
        }
    }
    ways
}

/// Leaves `values` sorted.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_the_critical_values_of_the_published_tables() {
        for (rounds, two_sided_five_percent, one_sided_one_percent) in
            [(6, 5, 3), (10, 23, 19), (15, 64, 56), (20, 127, 114)]
        {
            let Ranks { low, high } = Ranks::new(rounds, 1);
            assert_eq!((high, low), (Some(two_sided_five_percent), Some(one_sided_one_percent)));
        }
        assert!(Ranks::new(6, 9).has_both_bounds() && !Ranks::new(6, 10).has_both_bounds());
    }

    #[test]
    fn the_most_rounds_are_counted_exactly() {
        let of_120_choose_60 = 96_614_908_840_363_322_603_893_139_521_372_656;
        assert_eq!(orderings(MOST_ROUNDS).iter().sum::<i128>(), of_120_choose_60);
    }
}
