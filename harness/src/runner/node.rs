//! This node's GPUs, and the facts of a run that do not depend on a suite.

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
    virtual_gpus: Option<Virtual>,
    log: PathBuf,
}

impl Node {
    pub fn inspect(log: PathBuf) -> Self {
        let mut node = Self { facts: Facts::new(), gpus: gpu::find(&log), virtual_gpus: None, log };
        node.facts.extend(node.gpus.iter().flat_map(|gpus| gpus.facts.clone()));
        node.facts.insert("gpus".into(), node.gpu_count().to_string());
        node
    }

    /// Shows the first GPU to tests as `count` GPUs, and hides the others.
    pub fn make_virtual(&mut self, count: usize, preload: Result<PathBuf>) {
        let Ok(gpus) = &self.gpus else { return };
        match Virtual::new(gpus, count, preload, &self.log) {
            Ok(virtual_gpus) => self.virtual_gpus = Some(virtual_gpus),
            Err(why) => {
                let reason = format!("virtual GPUs do not work here: {why}");
                return self.gpus = Err(GpuUnavailable::unhealthy(reason));
            }
        }
        self.facts.extend(["gpus", VIRTUAL_GPUS].map(|fact| (fact.into(), count.to_string())));
    }

    pub fn is_virtual(&self) -> bool {
        self.virtual_gpus.is_some()
    }

    pub fn gpu_count(&self) -> usize {
        let real = self.gpus.as_ref().map_or(0, |gpus| gpus.devices.len());
        self.virtual_gpus.as_ref().map_or(real, |virtual_gpus| virtual_gpus.count)
    }

    /// The names of the real GPUs that tests use.
    pub fn physical_gpus(&self) -> &[String] {
        let all = self.gpus.as_ref().map_or(&[][..], |gpus| &gpus.devices);
        if self.is_virtual() { &all[..1] } else { all }
    }

    /// Virtual GPUs are shared, so each thread can have all of them.
    pub fn schedulable_gpus(&self, threads: usize) -> usize {
        self.gpu_count() * if self.is_virtual() { threads } else { 1 }
    }

    /// The number of GPUs that `wanted` means on this node, or why they are unavailable.
    pub fn grant(&self, wanted: Option<Gpus>) -> Result<usize, GpuUnavailable> {
        let (count, available) = match (wanted, self.gpu_count()) {
            (None, _) => return Ok(0),
            (Some(Gpus::All), available) => (available.max(1), available),
            (Some(Gpus::Count(count)), available) => (count, available),
        };
        let needs = if count == 1 { "a GPU".to_owned() } else { counted(count, "GPU") };
        let unavailable = |why: &str, is_unhealthy| {
            Err(GpuUnavailable { reason: format!("it needs {needs}, and {why}"), is_unhealthy })
        };
        match &self.gpus {
            _ if count <= available => Ok(count),
            Ok(_) => unavailable(&format!("the machine has {available}"), false),
            Err(GpuUnavailable { reason, is_unhealthy }) => unavailable(reason, *is_unhealthy),
        }
    }

    /// Lets `command` see only the GPUs at `indices`. If that is all GPUs, it is left unchanged.
    pub fn confine(&self, command: &mut Command, indices: Option<&[usize]>) {
        match (&self.virtual_gpus, &self.gpus, indices) {
            (Some(virtual_gpus), ..) => virtual_gpus.show(command, indices.map(<[usize]>::len)),
            (None, Ok(gpus), Some(indices)) if indices.len() < self.gpu_count() => {
                gpus.confine(command, indices)
            }
            _ => {}
        }
    }

    /// The unhealthy GPUs among `indices`, with reasons. Virtual GPUs are all physical GPU 0.
    pub fn unhealthy_among(&self, indices: &[usize]) -> Result<Vec<(usize, String)>> {
        let Ok(gpus) = &self.gpus else { return Ok(Vec::new()) };
        let indices = if self.is_virtual() && !indices.is_empty() { &[0] } else { indices };
        let check = |index| Ok(gpus.health_problem(index, &self.log)?.map(|why| (index, why)));
        let checked = map_on_threads(indices.to_vec(), indices.len(), check);
        checked.into_iter().filter_map(Result::transpose).collect()
    }
}
