//! Pairs our results with the peer's, and does the arithmetic.

use std::collections::BTreeMap;

use super::products::Products;
use crate::operation::Operation;
use crate::point::{Mode, Point, median};
use crate::record::{Outcome, Record, Side};
use crate::route::Route;
use crate::setup::{BufferKind, Datatype};

/// The points of one table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub route: Route,
    pub datatype: Datatype,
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
    /// Microseconds on each kind of buffer, under each setting.
    peer: BTreeMap<(BufferKind, &'a str), f64>,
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
    pub products: Products<'a>,
    /// By the number of ranks.
    pub inits: BTreeMap<usize, Inits>,
    pub failures: Vec<(Side, String)>,
}

pub struct Summary {
    pub geometric_mean: f64,
    pub lowest: (f64, Shape),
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
                Outcome::Product(times) => {
                    results.gpus.insert(&times.gpu);
                    results.products.add(*side, setting, times);
                }
                Outcome::Failure { failure } => {
                    results.failures.push((*side, format!("{}, {failure}", side.label(setting))));
                }
            }
        }
        // NCCL's results serve several routes, and we may have measured only some.
        let has_ours = |pairs: &BTreeMap<_, Pair>| pairs.values().any(|pair| pair.ours.is_some());
        results.pairs.retain(|_, pairs| has_ours(pairs));
        results
    }

    fn add(&mut self, side: Side, setting: &'a str, point: &'a Point) {
        let Point { datatype, buffers, operation, mode, bytes, ranks, microseconds, .. } = *point;
        let series = |route| Series { route, datatype, operation, mode };
        let (own, shape) = (series(Route::of(setting, point.setup())), Shape { bytes, ranks });
        self.gpus.insert(&point.gpu);
        match side {
            Side::Ours => self.pair(own, shape).ours = Some(point),
            Side::Peer => {
                for route in Route::ALL.into_iter().filter(|route| route.faces(point.setup())) {
                    self.pair(series(route), shape).peer.insert((buffers, setting), microseconds);
                }
            }
            Side::Protocol => {
                let times = self.protocols.entry(own).or_default().entry(shape).or_default();
                times.insert(setting, microseconds);
            }
        }
    }

    fn pair(&mut self, series: Series, shape: Shape) -> &mut Pair<'a> {
        self.pairs.entry(series).or_default().entry(shape).or_default()
    }

    pub fn ratios(&self) -> impl Iterator<Item = f64> {
        let points = self.pairs.values().flat_map(BTreeMap::values).filter_map(Pair::ratio);
        points.chain(self.products.ratios()).chain(self.inits.values().filter_map(Inits::ratio))
    }
}

pub fn fastest<K: Copy>(times: &BTreeMap<K, f64>) -> Option<(K, f64)> {
    times.iter().map(|(setting, time)| (*setting, *time)).min_by(|a, b| a.1.total_cmp(&b.1))
}

impl<'a> Pair<'a> {
    /// The peer's best kind of buffer and setting, and its time.
    pub fn peer(&self) -> Option<((BufferKind, &'a str), f64)> {
        fastest(&self.peer)
    }

    pub fn peer_tried_windows(&self) -> bool {
        self.peer.keys().any(|(buffers, _)| *buffers == BufferKind::Windows)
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
            lowest: *ratios.iter().min_by(|a, b| a.0.total_cmp(&b.0))?,
            geometric_mean: (logarithms.sum::<f64>() / ratios.len() as f64).exp(),
            unpaired: pairs.len() - ratios.len(),
        })
    }
}

/// Our points at the largest size, one for each number of ranks.
pub fn largest<'a>(pairs: &BTreeMap<Shape, Pair<'a>>) -> Vec<&'a Point> {
    let points = pairs.values().filter_map(|pair| pair.ours);
    let bytes = points.clone().map(|point| point.bytes).max();
    points.filter(|point| Some(point.bytes) == bytes).collect()
}

pub fn gb_per_second(point: &Point) -> f64 {
    point.traffic_bytes as f64 / point.microseconds / 1e3
}

pub fn percent_of_a_copy(point: &Point) -> f64 {
    100.0 * gb_per_second(point) / point.copy_gb_per_second
}
