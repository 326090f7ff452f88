//! Facts about this machine and the checkout.

use std::path::Path;
use std::process::{Command, Stdio};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use crate::config::Hardware;
use crate::model::Facts;

pub struct Machine {
    pub facts: Facts,
    no_gpu: Option<Lack>,
}

/// Why hardware cannot be used.
#[derive(Clone)]
pub struct Lack {
    pub reason: String,
    /// It is there, but does not work. That excuses not even an optional suite.
    pub is_sick: bool,
}

impl Machine {
    pub fn inspect(checkout: &Path) -> Self {
        let (mut facts, no_gpu) = match gpu_facts() {
            Ok(facts) => (facts, None),
            Err(why) => (Facts::from([("gpus".into(), "0".into())]), Some(why)),
        };
        facts.extend(commit(checkout).map(|commit| ("commit".into(), commit)));
        Self { facts, no_gpu }
    }

    /// Why `hardware` cannot be had, if it cannot.
    pub fn lacks(&self, hardware: Hardware) -> Option<Lack> {
        match hardware {
            Hardware::Gpu => self.no_gpu.clone(),
        }
    }
}

fn gpu_facts() -> Result<Facts, Lack> {
    let lack = |why: &str, is_sick| Lack { reason: format!("it needs a GPU, and {why}"), is_sick };
    // SAFETY: loading NVIDIA's driver runs only its own initialisers. cudarc panics without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(lack("there is no CUDA driver", false));
    }
    let ask = || -> Result<Facts, DriverError> {
        result::init()?;
        let (device, mut driver) = (result::device::get(0)?, 0);
        // SAFETY: the device is the driver's own, and the output is valid.
        let (major, minor) = unsafe {
            sys::cuDriverGetVersion(&mut driver).result()?;
            (
                result::device::get_attribute(
                    device,
                    Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                )?,
                result::device::get_attribute(
                    device,
                    Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                )?,
            )
        };
        Ok(Facts::from([
            ("gpus".into(), result::device::get_count()?.to_string()),
            ("gpu".into(), result::device::get_name(device)?),
            ("arch".into(), format!("sm_{major}{minor}")),
            ("cuda".into(), format!("{}.{}", driver / 1000, driver % 1000 / 10)),
        ]))
    };
    ask().map_err(|DriverError(code)| {
        let is_absent =
            matches!(code, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY);
        lack(&format!("the CUDA driver says {code:?}"), !is_absent)
    })
}

fn commit(checkout: &Path) -> Option<String> {
    let output = Command::new("git")
        .args(["rev-parse", "HEAD"])
        .current_dir(checkout)
        .stderr(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
