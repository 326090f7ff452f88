//! Asks NVML, which also sees the GPUs that `CUDA_VISIBLE_DEVICES` hides.

use std::ffi::{CString, c_char, c_int, c_void};

use libloading::Library;

type Device = *mut c_void;

const CAPABILITY_NVLINK: c_int = 2;
const STATUS_OK: c_int = 0;

/// Whether the GPUs with these PCI bus ids can reach each other over NVLink.
pub(super) fn have_nvlink(buses: [&str; 2]) -> Option<bool> {
    // SAFETY: these are the functions' types in nvml.h, and the outputs are local variables.
    unsafe {
        let nvml: &Library = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
        let start = nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?;
        let end = nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlShutdown").ok()?;
        let find = nvml
            .get::<unsafe extern "C" fn(*const c_char, *mut Device) -> c_int>(
                "nvmlDeviceGetHandleByPciBusId_v2",
            )
            .ok()?;
        let ask = nvml
            .get::<unsafe extern "C" fn(Device, Device, c_int, *mut c_int) -> c_int>(
                "nvmlDeviceGetP2PStatus",
            )
            .ok()?;
        (start() == 0).then_some(())?;
        let devices = buses.map(|bus| {
            let mut device = std::ptr::null_mut();
            (find(CString::new(bus).ok()?.as_ptr(), &mut device) == 0).then_some(device)
        });
        let mut status = -1;
        let answer =
            devices[0].zip(devices[1]).map(|(a, b)| ask(a, b, CAPABILITY_NVLINK, &mut status));
        end();
        Some(answer? == 0 && status == STATUS_OK)
    }
}
