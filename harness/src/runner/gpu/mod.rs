//! Finds and checks GPUs. A child process calls the drivers, since they can hang or crash, and
//! since the harness must hold no GPU memory.

mod amd;
mod cuda;
#[cfg(feature = "hip")]
mod hip;
pub mod nvml;
mod shared;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use shared::Virtual;

use crate::supervisor::{self, Log, THIS_PROGRAM, probe};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::model::Facts;

/// The hidden command that runs [`answer`].
pub const COMMAND: &str = "gpu-probe";
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// What a check writes to a GPU and reads back.
const PATTERN: u8 = 0xa5;
const CHECKED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

#[derive(Serialize, Deserialize)]
pub struct Devices {
    vendor: Vendor,
    /// The visible devices, as `CUDA_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES` names them.
    pub devices: Vec<String>,
    pub facts: Facts,
}

/// Why there is no GPU to use.
#[derive(Clone, Serialize, Deserialize)]
pub struct GpuUnavailable {
    pub reason: String,
    /// A GPU is present but broken. Even an optional suite is then not left out.
    pub is_unhealthy: bool,
}

pub type Found = Result<Devices, GpuUnavailable>;
type Checked = probe::Reply<()>;

impl From<GpuUnavailable> for Error {
    fn from(GpuUnavailable { reason, is_unhealthy }: GpuUnavailable) -> Self {
        Self::new(if is_unhealthy { ErrorKind::UnhealthyGpu } else { ErrorKind::Hardware }, reason)
    }
}

impl GpuUnavailable {
    fn absent(reason: &str) -> Self {
        Self { reason: reason.to_owned(), is_unhealthy: false }
    }

    pub fn unhealthy(reason: String) -> Self {
        Self { reason, is_unhealthy: true }
    }
}

/// The probe's reply: the list of GPUs or, with `check`, the health of the one visible GPU.
pub fn answer(check: Option<Vendor>) -> serde_json::Value {
    #[cfg(not(feature = "hip"))]
    use amd as rocm;
    #[cfg(feature = "hip")]
    use hip as rocm;
    match check {
        Some(Vendor::Nvidia) => serde_json::json!(cuda::check()),
        Some(Vendor::Amd) => serde_json::json!(rocm::check()),
        None => serde_json::json!(cuda::find().or_else(|nvidia| match rocm::find() {
            Err(amd_error) if nvidia.is_unhealthy || !amd_error.is_unhealthy => Err(nvidia),
            found => found,
        })),
    }
}

fn run_probe<T: serde::de::DeserializeOwned>(command: &Command, log: &Path) -> Result<T> {
    probe::read(&supervisor::standard_output(command, Log::new(log.to_owned()), PROBE_TIMEOUT)?)
}

pub fn find(log: &Path) -> Found {
    find_with(Command::new(THIS_PROGRAM), log)
}

fn find_with(mut harness: Command, log: &Path) -> Found {
    run_probe(harness.arg(COMMAND), log).unwrap_or_else(|error| {
        Err(GpuUnavailable::unhealthy(format!("asking the driver failed: {error}")))
    })
}

impl Devices {
    /// Lets `command` see only the devices at `indices`.
    pub fn confine(&self, command: &mut Command, indices: &[usize]) {
        let names: Vec<_> = indices.iter().map(|index| self.devices[*index].as_str()).collect();
        // HIP reads both variables, and treats an empty value as unset.
        if self.vendor == Vendor::Amd {
            let names = if names.is_empty() { "-1".to_owned() } else { names.join(",") };
            command.env(amd::VISIBLE, &names).env(cuda::VISIBLE, &names);
        } else {
            command.env(cuda::VISIBLE, names.join(","));
        }
    }

    /// Why a device is unhealthy, if it is. Fails only if the run is cancelled.
    pub fn health_problem(&self, index: usize, log: &Path) -> Result<Option<String>> {
        let mut command = Command::new(THIS_PROGRAM);
        command.args([COMMAND, if self.vendor == Vendor::Amd { "amd" } else { "nvidia" }]);
        self.confine(&mut command, &[index]);
        let checked: Checked =
            run_probe(&command, log).unwrap_or_else(|error| Err(error.to_string()));
        supervisor::cancel::check()?;
        Ok(checked.err().map(|why| format!("GPU {} is unhealthy: {why}", self.devices[index])))
    }
}

/// The names of the `count` visible devices, given the `*_VISIBLE_DEVICES` value.
fn visible(value: Option<String>, count: usize) -> Vec<String> {
    match value {
        Some(value) => value.split(',').take(count).map(|name| name.trim().to_owned()).collect(),
        None => (0..count).map(|ordinal| ordinal.to_string()).collect(),
    }
}

fn compare(read_back: &[u8]) -> Checked {
    let is_intact = read_back.iter().all(|byte| *byte == PATTERN);
    is_intact.then_some(()).ok_or("its memory does not hold what was written".into())
}

fn first_line(file: impl AsRef<Path>) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().next().map(|line| line.trim().to_owned()).filter(|line| !line.is_empty())
}
