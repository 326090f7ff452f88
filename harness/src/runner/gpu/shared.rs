//! One GPU shown as several, through the preload library.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Devices, Vendor, cuda, find_with};
use crate::preload::{self, variables};
use crate::supervisor::{THIS_PROGRAM, variable};
use harness_triage::error::Result;

pub struct Virtual {
    pub count: usize,
    /// The physical GPU, as `CUDA_VISIBLE_DEVICES` names it.
    real: String,
}

impl Virtual {
    /// Shows the first of `gpus` as `count` GPUs, after a probe confirms that this works.
    pub fn new(gpus: &Devices, count: usize, library: Result<PathBuf>, log: &Path) -> Result<Self> {
        if gpus.vendor != Vendor::Nvidia {
            bail!(Hardware, "they need an NVIDIA GPU");
        }
        let this = Self { count, real: gpus.devices[0].clone() };
        let mut probe = Command::new(THIS_PROGRAM);
        preload::put_first(&mut probe, &library?);
        this.show(&mut probe, None);
        if find_with(probe, log)?.devices.len() != count {
            let advice = "the run folder must allow programs to run";
            bail!(Hardware, "the preload library had no effect; {advice}");
        }
        Ok(this)
    }

    /// Sets the preload library's variables. A command that may see all GPUs keeps its own list.
    pub fn show(&self, command: &mut Command, count: Option<usize>) {
        const SHARING: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
        let names: Vec<_> = (0..count.unwrap_or(self.count)).map(|gpu| gpu.to_string()).collect();
        let has_chosen = command.get_envs().any(|(name, _)| name == cuda::VISIBLE);
        if !has_chosen || names.len() < self.count {
            command.env(cuda::VISIBLE, names.join(","));
        }
        preload::set_variable(command, variables::GPU_COUNT, self.count.to_string());
        preload::set_variable(command, variables::REAL_GPU, &self.real);
        if variable(command, SHARING).is_none() {
            command.env(SHARING, "1");
        }
    }
}
