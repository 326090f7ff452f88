//! This machine's GPUs, and the facts of a run that do not depend on a suite.

use std::path::PathBuf;
use std::process::Command;

use super::gpu::{self, GpuUnavailable, Virtual};
use crate::config::Gpus;
use crate::sync::map_on_threads;
use harness_triage::error::Result;
use harness_triage::model::{Facts, VIRTUAL_GPUS};
use harness_triage::text::counted;

pub struct Node {
    pub facts: Facts,
    pub gpus: gpu::Found,
    shown: Option<Virtual>,
    log: PathBuf,
}

impl Node {
    pub fn inspect(log: PathBuf) -> Self {
        let mut node = Self { facts: Facts::new(), gpus: gpu::find(&log), shown: None, log };
        node.facts.extend(node.gpus.iter().flat_map(|gpus| gpus.facts.clone()));
        node.facts.insert("gpus".into(), node.gpu_count().to_string());
        node
    }

    /// Has tests see its first GPU as `count`, and no other.
    pub fn make_virtual(&mut self, count: usize, preload: Result<PathBuf>) {
        let Ok(gpus) = &self.gpus else { return };
        match Virtual::new(gpus, count, preload, &self.log) {
            Ok(shown) => self.shown = Some(shown),
            Err(lack) => return self.gpus = Err(lack),
        }
        self.facts.extend(["gpus", VIRTUAL_GPUS].map(|fact| (fact.into(), count.to_string())));
    }

    pub fn is_virtual(&self) -> bool {
        self.shown.is_some()
    }

    pub fn gpu_count(&self) -> usize {
        let real = self.gpus.as_ref().map_or(0, |gpus| gpus.devices.len());
        self.shown.as_ref().map_or(real, |shown| shown.count)
    }

    /// How many GPUs a schedule can hand out. Virtual ones are shared, so each thread can have all.
    pub fn places(&self, threads: usize) -> usize {
        self.gpu_count() * if self.is_virtual() { threads } else { 1 }
    }

    /// How many GPUs that is here, or why they cannot be had.
    pub fn grant(&self, wanted: Option<Gpus>) -> std::result::Result<usize, GpuUnavailable> {
        let (count, there) = match (wanted, self.gpu_count()) {
            (None, _) => return Ok(0),
            (Some(Gpus::All), there) => (there.max(1), there),
            (Some(Gpus::Count(count)), there) => (count, there),
        };
        let needs = if count == 1 { "a GPU".to_owned() } else { counted(count, "GPU") };
        let lack = |why: &str, is_unhealthy| {
            Err(GpuUnavailable { reason: format!("it needs {needs}, and {why}"), is_unhealthy })
        };
        match &self.gpus {
            _ if count <= there => Ok(count),
            Ok(_) => lack(&format!("the machine has {there}"), false),
            Err(GpuUnavailable { reason, is_unhealthy }) => lack(reason, *is_unhealthy),
        }
    }

    /// Lets `command` see the GPUs at `places` alone. If that is all, it keeps its own choice.
    pub fn confine(&self, command: &mut Command, places: Option<&[usize]>) {
        match (&self.shown, &self.gpus, places) {
            (Some(shown), ..) => shown.show(command, places.map(<[usize]>::len)),
            (None, Ok(gpus), Some(places)) if places.len() < self.gpu_count() => {
                gpus.confine(command, places)
            }
            _ => {}
        }
    }

    /// Of the GPUs at `places`, those that are unhealthy, and why. Virtual ones all stand for place 0.
    pub fn unhealthy_among(&self, places: &[usize]) -> Result<Vec<(usize, String)>> {
        let Ok(gpus) = &self.gpus else { return Ok(Vec::new()) };
        let places = if self.is_virtual() && !places.is_empty() { &[0] } else { places };
        let check = |place| Ok(gpus.health_problem(place, &self.log)?.map(|why| (place, why)));
        let checked = map_on_threads(places.to_vec(), places.len(), check);
        checked.into_iter().filter_map(Result::transpose).collect()
    }
}
