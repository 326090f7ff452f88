//! The virtual GPUs of this process. The driver sees only the real one, as its GPU 0.

use std::ffi::c_int;
use std::sync::OnceLock;

use crate::environment::{VISIBLE, variable};
use crate::variables::GPU_COUNT;

/// `None` if the harness shows the machine as it is.
pub fn total() -> Option<c_int> {
    variable(GPU_COUNT)?.to_str().ok()?.parse().ok()
}

/// As with the driver, the first use settles it, and a list ends at its first bad entry.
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

/// An ordinal that names no virtual GPU names no real one either, and gets the driver's own error.
pub fn real(ordinal: c_int) -> c_int {
    if is_virtual(ordinal) { 0 } else { ordinal }
}
