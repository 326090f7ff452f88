//! Pairs our results with the peer's, and does the arithmetic.

use std::collections::BTreeMap;

use crate::operation::Operation;
use crate::point::{Mode, Point, median};
use crate::record::{Outcome, Record, Side};

/// The points of one table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub processes: bool,
    pub operation: Operation,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub bytes: usize,
    pub ranks: usize,
}

/// Microseconds under each setting.
pub type Times<'a> = BTreeMap<&'a str, f64>;

#[derive(Default)]
pub struct Pair<'a> {
    pub ours: Option<&'a Point>,
    peer: Times<'a>,
}

#[derive(Default)]
pub struct Inits {
    ours: Vec<f64>,
    peer: Vec<f64>,
}

#[derive(Default)]
pub struct Results<'a> {
    pub gpus: std::collections::BTreeSet<&'a str>,
    pub pairs: BTreeMap<Series, BTreeMap<Shape, Pair<'a>>>,
    pub protocols: BTreeMap<Series, BTreeMap<Shape, Times<'a>>>,
    /// By the number of ranks.
    pub inits: BTreeMap<usize, Inits>,
    pub failures: Vec<(Side, String)>,
}

pub struct Summary {
    pub geometric_mean: f64,
    pub least: (f64, Shape),
    /// Points that only one side has.
    pub unpaired: usize,
}

impl<'a> Results<'a> {
    /// Of two points with the same shape and setting, the later one counts.
    pub fn new(records: &'a [Record]) -> Self {
        let mut results = Self::default();
        for Record { side, setting, outcome } in records {
            match outcome {
                Outcome::Point(point) => results.add(*side, setting, point),
                Outcome::Init(time) => {
                    let Inits { ours, peer } = results.inits.entry(time.ranks).or_default();
                    if *side == Side::Peer { peer } else { ours }.push(time.init_milliseconds);
                }
                Outcome::Failure { failure } => {
                    results.failures.push((*side, format!("{}, {failure}", side.label(setting))));
                }
            }
        }
        results
    }

    fn add(&mut self, side: Side, setting: &'a str, point: &'a Point) {
        let Point { processes, operation, mode, bytes, ranks, microseconds, .. } = *point;
        let (series, shape) = (Series { processes, operation, mode }, Shape { bytes, ranks });
        self.gpus.insert(&point.gpu);
        if side == Side::Protocol {
            let times = self.protocols.entry(series).or_default().entry(shape).or_default();
            times.insert(setting, microseconds);
            return;
        }
        let pair = self.pairs.entry(series).or_default().entry(shape).or_default();
        if side == Side::Ours {
            pair.ours = Some(point);
        } else {
            pair.peer.insert(setting, microseconds);
        }
    }

    pub fn ratios(&self) -> impl Iterator<Item = f64> {
        let points = self.pairs.values().flat_map(BTreeMap::values).filter_map(Pair::ratio);
        points.chain(self.inits.values().filter_map(Inits::ratio))
    }
}

pub fn fastest<'a>(times: &Times<'a>) -> Option<(&'a str, f64)> {
    times.iter().map(|(setting, time)| (*setting, *time)).min_by(|a, b| a.1.total_cmp(&b.1))
}

impl<'a> Pair<'a> {
    /// The peer's best setting, and its time.
    pub fn peer(&self) -> Option<(&'a str, f64)> {
        fastest(&self.peer)
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.peer()?.1 / self.ours?.microseconds)
    }
}

impl Inits {
    /// Ours and the peer's.
    pub fn medians(&self) -> [Option<f64>; 2] {
        [&self.ours, &self.peer].map(|samples| (!samples.is_empty()).then(|| median(samples)))
    }

    pub fn ratio(&self) -> Option<f64> {
        let [ours, peer] = self.medians();
        Some(peer? / ours?)
    }
}

impl Summary {
    pub fn of(pairs: &BTreeMap<Shape, Pair>) -> Option<Self> {
        let ratios: Vec<_> =
            pairs.iter().filter_map(|(shape, pair)| Some((pair.ratio()?, *shape))).collect();
        let logarithms = ratios.iter().map(|(ratio, _)| ratio.ln());
        Some(Self {
            least: *ratios.iter().min_by(|a, b| a.0.total_cmp(&b.0))?,
            geometric_mean: (logarithms.sum::<f64>() / ratios.len() as f64).exp(),
            unpaired: pairs.len() - ratios.len(),
        })
    }
}
