//! NVIDIA's GPUs, through the driver.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use super::{CHECKED_BYTES, Checked, Devices, Found, GpuUnavailable, PATTERN, Vendor};
use harness_triage::model::Facts;

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

pub fn find() -> Found {
    // SAFETY: loading NVIDIA's driver runs only its own initialisers. cudarc panics without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(GpuUnavailable::absent("there is no CUDA driver"));
    }
    let query = || -> Result<Devices, DriverError> {
        result::init()?;
        let (device, mut driver) = (result::device::get(0)?, 0);
        // SAFETY: the driver returned `device`, and `driver` is a live integer for the output.
        let (major, minor) = unsafe {
            sys::cuDriverGetVersion(&mut driver).result()?;
            let attribute = |which| result::device::get_attribute(device, which);
            (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            )
        };
        let count = result::device::get_count()? as usize;
        let mut facts = Facts::from([
            ("gpu".into(), result::device::get_name(device)?),
            ("arch".into(), format!("sm_{major}{minor}")),
            ("cuda".into(), format!("{}.{}", driver / 1000, driver % 1000 / 10)),
        ]);
        facts.extend(driver_version().map(|version| ("driver".into(), version)));
        let devices = super::visible(std::env::var(VISIBLE).ok(), count);
        Ok(Devices { vendor: Vendor::Nvidia, devices, facts })
    };
    let no_gpu = [CUresult::CUDA_ERROR_NO_DEVICE, CUresult::CUDA_ERROR_STUB_LIBRARY];
    query().map_err(|DriverError(code)| GpuUnavailable {
        reason: describe(code),
        is_unhealthy: !no_gpu.contains(&code),
    })
}

fn describe(code: CUresult) -> String {
    format!("the CUDA driver says {code:?}")
}

/// Reads the loaded library's name, like `libcuda.so.580.65.06`: a container may have no /sys.
fn driver_version() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let named = maps.lines().find_map(|line| Some(line.rsplit_once("/libcuda.so.")?.1));
    let named = named.filter(|version| version.contains('.')).map(str::to_owned);
    named.or_else(|| super::first_line("/sys/module/nvidia/version"))
}

/// Fills memory on the first visible device, and reads it back.
pub fn check() -> Checked {
    let mut read_back = vec![0u8; CHECKED_BYTES];
    let mut fill = || {
        result::init()?;
        let device = result::device::get(0)?;
        // SAFETY: the driver returned the device and context, and both buffers have `CHECKED_BYTES`
        // bytes. The probe process exits next, which frees the context and memory.
        unsafe {
            result::ctx::set_current(result::primary_ctx::retain(device)?)?;
            let memory = result::malloc_sync(CHECKED_BYTES)?;
            result::memset_d8_sync(memory, PATTERN, CHECKED_BYTES)?;
            result::memcpy_dtoh_sync(&mut read_back, memory)
        }
    };
    fill().map_err(|DriverError(code)| describe(code))?;
    super::compare(&read_back)
}
