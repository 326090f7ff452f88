//! How much memory NVIDIA's GPUs have in use, and by which processes.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::time::Duration;

use libloading::Library;
use serde::{Deserialize, Serialize};

/// The hidden command that runs [`sample_forever`].
pub const COMMAND: &str = "gpu-memory-probe";
const INTERVAL: Duration = Duration::from_millis(200);
const MAX_PROCESSES: usize = 1024;

type Device = *mut c_void;

/// Of the GPU with the least free memory, in bytes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub total: u64,
    pub used: u64,
    /// In a container, NVML may give the host's pids, or none.
    pub by_pid: Vec<(i32, u64)>,
}

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessUse {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

/// Writes a line of JSON for each sample, until that or NVML fails. `names` are indices or UUIDs.
pub fn sample_forever(names: &[String], out: &mut dyn Write) -> Option<()> {
    // SAFETY: loading NVML runs only its own initialisers, and the types are its signatures.
    let (nvml, devices) = unsafe {
        let nvml = Library::new("libnvidia-ml.so.1").ok()?;
        succeeds(nvml.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?())?;
        let by_index = nvml
            .get::<unsafe extern "C" fn(c_uint, *mut Device) -> c_int>(
                "nvmlDeviceGetHandleByIndex_v2",
            )
            .ok()?;
        let open = |name: &String| {
            let mut device = std::ptr::null_mut();
            let status = match name.parse() {
                Ok(index) => by_index(index, &mut device),
                Err(_) => {
                    let by_name = nvml
                        .get::<unsafe extern "C" fn(*const c_char, *mut Device) -> c_int>(
                            "nvmlDeviceGetHandleByUUID",
                        )
                        .ok()?;
                    by_name(CString::new(&**name).ok()?.as_ptr(), &mut device)
                }
            };
            succeeds(status).map(|()| device)
        };
        let devices: Vec<_> = names.iter().filter_map(open).collect();
        (nvml, devices)
    };
    loop {
        let fullest = devices
            .iter()
            .filter_map(|device| sample(&nvml, *device))
            .min_by_key(|it| it.total.saturating_sub(it.used))?;
        writeln!(out, "{}", serde_json::json!(fullest)).and_then(|()| out.flush()).ok()?;
        std::thread::sleep(INTERVAL);
    }
}

fn succeeds(status: c_int) -> Option<()> {
    (status == 0).then_some(())
}

fn sample(nvml: &Library, device: Device) -> Option<Sample> {
    type Memory = unsafe extern "C" fn(Device, *mut [u64; 3]) -> c_int;
    type Processes = unsafe extern "C" fn(Device, *mut c_uint, *mut ProcessUse) -> c_int;
    let (mut memory, mut processes, mut count) =
        ([0; 3], vec![ProcessUse::default(); MAX_PROCESSES], MAX_PROCESSES as c_uint);
    // SAFETY: the types are NVML's signatures, NVML gave `device`, and `count` is the list's length.
    let listed = unsafe {
        succeeds(nvml.get::<Memory>("nvmlDeviceGetMemoryInfo").ok()?(device, &mut memory))?;
        let list = nvml.get::<Processes>("nvmlDeviceGetComputeRunningProcesses_v3").ok();
        list.and_then(|list| succeeds(list(device, &mut count, processes.as_mut_ptr())))
    };
    let [total, free, _] = memory;
    processes.truncate(listed.map_or(0, |()| count as usize));
    // A use that NVML does not know is the largest integer.
    let by_pid = processes
        .iter()
        .filter(|process| process.bytes <= total)
        .map(|process| (process.pid as i32, process.bytes));
    Some(Sample { total, used: total.saturating_sub(free), by_pid: by_pid.collect() })
}
