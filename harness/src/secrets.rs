//! Registers this process's secrets for masking, and hides the webhook's URL from the tests.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use harness_triage::secrets::{PATH_EXISTS, Scope, learn};

pub const WEBHOOK: &str = "HARNESS_WEBHOOK";
static URL: OnceLock<String> = OnceLock::new();

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *mut c_char;
}

/// Removes the webhook's URL from the environment, under any name, so that no command inherits it.
/// It is also wiped from the memory that `/proc/PID/environ` shows.
///
/// # Safety
/// The process must have only one thread.
pub unsafe fn take_webhook() {
    let Some(url) = std::env::var_os(WEBHOOK) else { return };
    let url = URL.get_or_init(|| url.to_string_lossy().trim().to_owned());
    let is_url = url.contains("://");
    for (name, value) in std::env::vars_os() {
        let is_copy = is_url && value.to_string_lossy().contains(url);
        let Ok(c_name) = CString::new(name.clone().into_vec()) else { continue };
        if name == WEBHOOK || is_copy {
            // SAFETY: no other thread uses the environment. `getenv` points at `value`'s bytes in
            // the writable block that the process started with, which is unused once it is unset.
            unsafe {
                let bytes = getenv(c_name.as_ptr());
                std::env::remove_var(&name);
                if !bytes.is_null() {
                    bytes.write_bytes(0, value.len());
                }
            }
        }
    }
    if is_url {
        // Otherwise a test of the same user could read this process's memory.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    }
}

pub fn webhook() -> Option<&'static str> {
    URL.get().map(String::as_str)
}

/// Must be called before any text is masked, and after [`take_webhook`].
pub fn learn_process() {
    PATH_EXISTS.get_or_init(|| |text| std::path::Path::new(text).exists());
    let url = (WEBHOOK.into(), webhook().unwrap_or_default().into());
    let variables = Vec::from_iter(std::env::vars_os().chain([url]));
    learn(&variables, &Vec::from_iter(std::env::args_os()), Scope::Name);
}

/// Registers secrets that only a runner knows, such as a CTest test's arguments. They are masked in
/// text only, since the tests already have their names.
pub fn learn_command(command: &std::process::Command) {
    let variables =
        command.get_envs().map(|(name, value)| (name.into(), value.unwrap_or_default().into()));
    let arguments = Vec::from_iter(command.get_args().map(Into::into));
    learn(&Vec::from_iter(variables), &arguments, Scope::Text);
}
