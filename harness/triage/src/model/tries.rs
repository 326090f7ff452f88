//! How often a repeated test failed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The normal quantile for an interval of 95%.
const Z: f64 = 1.959964;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tries {
    pub failures: u32,
    pub passes: u32,
}

/// The failures among a test's tries, and the bounds of its true failure rate.
#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct FailureRate {
    pub failures: u32,
    pub tries: u32,
    /// Wilson's 95% interval, from 0 to 1.
    pub low: f64,
    pub high: f64,
}

impl Tries {
    pub fn one(has_failed: bool) -> Self {
        Self { failures: has_failed.into(), passes: (!has_failed).into() }
    }

    pub fn count(self) -> u32 {
        self.failures.saturating_add(self.passes)
    }

    pub fn is_mixed(self) -> bool {
        self.failures > 0 && self.passes > 0
    }

    pub fn rate(self) -> FailureRate {
        let [failures, passes] = [self.failures, self.passes].map(f64::from);
        let tries = (failures + passes).max(1.0);
        let centre = failures + Z * Z / 2.0;
        let spread = Z * (failures * passes / tries + Z * Z / 4.0).sqrt();
        let bound = |count: f64| (count / (tries + Z * Z) * 1e4).round().abs() / 1e4;
        let (low, high) = (bound(centre - spread), bound(centre + spread));
        FailureRate { failures: self.failures, tries: self.count(), low, high }
    }
}

impl std::ops::Add for Tries {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let failures = self.failures.saturating_add(other.failures);
        Self { failures, passes: self.passes.saturating_add(other.passes) }
    }
}

impl std::iter::Sum for Tries {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

/// Like `20 of 40 tries failed (35% to 65%)`.
impl std::fmt::Display for FailureRate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { failures, tries, low, high } = *self;
        let percent = |share: f64| {
            let is_near_end = share > 0.0 && share < 0.1 || share > 0.99 && share < 1.0;
            format!("{:.*}%", usize::from(is_near_end), share * 100.0)
        };
        let noun = if tries == 1 { "try" } else { "tries" };
        write!(f, "{failures} of {tries} {noun} failed ({} to {})", percent(low), percent(high))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_wilsons() {
        let shown = |failures, passes| Tries { failures, passes }.rate().to_string();
        assert_eq!(shown(20, 20), "20 of 40 tries failed (35% to 65%)");
        assert_eq!(shown(0, 40), "0 of 40 tries failed (0% to 8.8%)");
        assert_eq!(shown(1, 9), "1 of 10 tries failed (1.8% to 40%)");
        assert_eq!(shown(5, 0), "5 of 5 tries failed (57% to 100%)");
    }
}
