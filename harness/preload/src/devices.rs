//! The virtual GPUs of this process. The driver sees only the real one, as its GPU 0.

use std::ffi::c_int;
use std::sync::OnceLock;

use crate::environment::{VISIBLE, variable};
use crate::variables::GPU_COUNT;

/// The number of virtual GPUs, or `None` if the harness has asked for none.
pub fn total() -> Option<c_int> {
    variable(GPU_COUNT)?.to_str().ok()?.parse().ok()
}

/// The count after `CUDA_VISIBLE_DEVICES`. As in the driver, the variable is read only once, and
/// its list ends at the first invalid entry.
pub fn visible() -> Option<c_int> {
    static CACHED: OnceLock<Option<c_int>> = OnceLock::new();
    *CACHED.get_or_init(|| {
        let total = total()?;
        let Some(list) = variable(VISIBLE) else { return Some(total) };
        let is_valid = |name: &&str| name.trim().parse().is_ok_and(|gpu| (0..total).contains(&gpu));
        let valid = list.to_str().unwrap_or_default().split(',').take_while(is_valid);
        Some(total.min(valid.count() as c_int))
    })
}

pub fn is_virtual(ordinal: c_int) -> bool {
    visible().is_some_and(|count| (0..count).contains(&ordinal))
}

/// An ordinal that is not a virtual GPU's is passed on unchanged, so that the driver rejects it.
pub fn real(ordinal: c_int) -> c_int {
    if is_virtual(ordinal) { 0 } else { ordinal }
}
