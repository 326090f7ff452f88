//! Keeps credentials out of facts and messages.

use std::sync::{LazyLock, OnceLock};

use regex::Regex;

pub const HIDDEN: &str = "***";
/// A shorter value is more likely a setting, and would be found in other words.
const SHORTEST: usize = 10;

pub const WEBHOOK: &str = "HARNESS_WEBHOOK";
static WEBHOOK_URL: OnceLock<String> = OnceLock::new();

/// Takes the webhook's URL out of the environment, so that no command inherits it.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn take_webhook() {
    if let Some(url) = std::env::var_os(WEBHOOK) {
        WEBHOOK_URL.get_or_init(|| url.to_string_lossy().trim().to_owned());
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::remove_var(WEBHOOK) };
    }
}

pub fn webhook() -> Option<&'static str> {
    WEBHOOK_URL.get().map(String::as_str)
}

/// Without the user and password of any URL, or the value of a variable that is named like a secret.
pub fn hide(text: &str) -> String {
    static LOGIN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"://[^/\s]+@").expect("valid"));
    static VALUES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let is_secret = |name: &str| {
            let endings = ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "_KEY", "CREDENTIALS"];
            endings.iter().any(|ending| name.to_uppercase().ends_with(ending))
        };
        let secrets = std::env::vars_os().filter(|(name, _)| is_secret(&name.to_string_lossy()));
        let values = secrets.filter_map(|(_, value)| value.into_string().ok());
        let values = values.chain(webhook().map(str::to_owned));
        values.filter(|value| value.len() >= SHORTEST).collect()
    });
    let text = match text.contains('@') {
        true => LOGIN.replace_all(text, format!("://{HIDDEN}@")).into_owned(),
        false => text.to_owned(),
    };
    VALUES.iter().fold(text, |text, value| text.replace(value, HIDDEN))
}
