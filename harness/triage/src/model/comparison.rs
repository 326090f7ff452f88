//! One benchmark point's times on two libraries.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Failure, Kind, Outcome, TestId};

/// What a benchmark times.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    /// The name shared by all message sizes, like `all_reduce.float32.2_ranks`.
    pub series: String,
    pub mode: Mode,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Eager,
    Graph,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PerfOutcome {
    /// Not slower than the tolerance allows.
    Within,
    Slower,
    /// The interval is too wide to tell.
    Noisy,
}

/// One point on both libraries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    #[serde(flatten)]
    pub point: Point,
    /// The median, in microseconds.
    pub baseline: f64,
    /// The median, in microseconds.
    pub candidate: f64,
    /// The candidate's time over the baseline's.
    pub ratio: f64,
    /// The ratio's confidence interval.
    pub low: f64,
    pub high: f64,
    /// The greatest ratio that passes.
    pub limit: f64,
    /// How often each library was measured.
    pub rounds: usize,
    pub finding: PerfOutcome,
}

impl Point {
    /// Like `all_reduce.float32.2_ranks::graph_32KiB`.
    pub fn id(&self) -> TestId {
        let mode = if self.mode == Mode::Graph { "graph" } else { "eager" };
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        let fits = |(shift, _): &(u32, _)| self.bytes > 0 && self.bytes.trailing_zeros() >= *shift;
        let (shift, unit) = units.into_iter().find(fits).unwrap_or((0, "B"));
        TestId::new(&self.series, &format!("{mode}_{}{unit}", self.bytes >> shift))
    }
}

/// A ratio of times, like `+12.5%`.
pub fn percent_change(ratio: f64) -> String {
    format!("{:+.1}%", (ratio - 1.0) * 100.0)
}

impl Comparison {
    pub fn interval(&self) -> String {
        format!("{} to {}", percent_change(self.low), percent_change(self.high))
    }

    /// The result of the point's test. `baseline` is that library's name and version.
    pub fn outcome(&self, baseline: &str) -> Outcome {
        match self.finding {
            PerfOutcome::Within => Outcome::Passed,
            PerfOutcome::Noisy => Outcome::NotRun,
            PerfOutcome::Slower => {
                let message =
                    format!("slower than the baseline by {:.1}%", (self.ratio - 1.0) * 100.0);
                let Self { candidate: new, baseline: old, rounds, .. } = self;
                let (interval, limit) = (self.interval(), percent_change(self.limit));
                let text = format!(
                    "{new:.2} us, and {old:.2} us on {baseline}; {interval} in {rounds} rounds, and the limit is {limit}"
                );
                Outcome::Failed(Failure::new(Kind::Failure, message, text))
            }
        }
    }
}
