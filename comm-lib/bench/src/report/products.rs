//! The arithmetic and the table for a matrix product beside an all-reduce.

use std::collections::BTreeMap;

use super::markdown::{MISSING, number, setting_name, size_name, table};
use super::results::Shape;
use crate::matrices::ORDER;
use crate::point::{ProductSample, ProductTimes};
use crate::record::Side;
use crate::route::Route;
use crate::setup::Setup;

#[derive(Default)]
pub struct Products<'a> {
    ours: BTreeMap<(Route, Shape), Ends>,
    /// Under each setting.
    peer: BTreeMap<Shape, BTreeMap<&'a str, Ends>>,
}

/// Means, not medians: the samples fall into groups, by which kernel reached the GPU first.
#[derive(Clone, Copy)]
struct Ends {
    alone: f64,
    beside: f64,
    both: f64,
    /// The latest that the product ended beside the all-reduce.
    worst: f64,
}

impl Ends {
    fn of(samples: &[ProductSample]) -> Self {
        let mean = |time: fn(&ProductSample) -> f64| {
            samples.iter().map(time).sum::<f64>() / samples.len() as f64
        };
        Self {
            alone: mean(|sample| sample.alone),
            beside: mean(|sample| sample.beside),
            both: mean(|sample| sample.both),
            worst: samples.iter().map(|sample| sample.beside).fold(0.0, f64::max),
        }
    }
}

impl<'a> Products<'a> {
    pub fn add(&mut self, side: Side, setting: &'a str, times: &ProductTimes) {
        let shape = Shape { bytes: times.bytes, ranks: times.ranks };
        let ends = Ends::of(&times.product_samples);
        if side == Side::Peer {
            self.peer.entry(shape).or_default().insert(setting, ends);
        } else {
            self.ours.insert((Route::of(setting, Setup::default()), shape), ends);
        }
    }

    /// The setting with which both end soonest.
    fn best_peer(&self, shape: &Shape) -> Option<(&'a str, Ends)> {
        let settings = self.peer.get(shape)?.iter().map(|(setting, ends)| (*setting, *ends));
        settings.min_by(|a, b| a.1.both.total_cmp(&b.1.both))
    }

    /// The product's end beside NCCL's all-reduce, over its end beside ours.
    pub fn ratios(&self) -> impl Iterator<Item = f64> {
        let ours = self.ours.iter();
        ours.filter_map(|((_, shape), ours)| Some(self.best_peer(shape)?.1.beside / ours.beside))
    }

    /// No blocks if we have no results.
    pub fn render(&self) -> Vec<String> {
        if self.ours.is_empty() {
            return Vec::new();
        }
        let explanation = format!(
            "One bfloat16 product of {ORDER} by {ORDER} matrices starts together with an eager \
             all-reduce on plain buffers. Times are means, from that start. NCCL's are those of \
             its setting with which both end soonest."
        );
        let header = [
            "Route, all-reduce",
            "Product alone",
            "Product ends: ours",
            "NCCL",
            "ratio",
            "Both end: ours",
            "NCCL",
            "ratio",
            "Latest product: ours",
            "NCCL",
            "NCCL's setting",
        ];
        let rows = self.ours.iter().map(|((route, shape), ours)| self.row(*route, shape, ours));
        let table = table(header.map(Into::into).into(), rows);
        vec!["## A matrix product beside an all-reduce".into(), explanation, table]
    }

    fn row(&self, route: Route, shape: &Shape, ours: &Ends) -> Vec<String> {
        let (setting, peer) = self.best_peer(shape).unzip();
        let route = if route == Route::Threads { "threads" } else { "deployed" };
        let label = format!("{route}, {}, {} ranks", size_name(shape.bytes), shape.ranks);
        let compared = |time: fn(&Ends) -> f64| {
            let (ours, peer) = (time(ours), peer.as_ref().map(time));
            [number(Some(ours), 0), number(peer, 0), number(peer.map(|peer| peer / ours), 2)]
        };
        let mut row = vec![label, number(Some(ours.alone), 0)];
        row.extend(compared(|ends| ends.beside));
        row.extend(compared(|ends| ends.both));
        row.extend([Some(ours.worst), peer.map(|peer| peer.worst)].map(|time| number(time, 0)));
        row.push(setting.map_or(MISSING.into(), setting_name));
        row
    }
}
