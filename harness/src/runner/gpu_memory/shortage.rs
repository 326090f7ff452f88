//! Tells a failure for lack of GPU memory from others.

use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use harness_triage::model::{Kind, Results};

#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    /// The test's output says so.
    Stated,
    /// The GPU was full, and the test hung, crashed or got an error that names no cause.
    Suspected,
}

static STATED: LazyLock<Regex> = LazyLock::new(|| {
    let words = r"(?:cuda|hip|gpu).{0,40}out.?of.?memory|cudaErrorMemoryAllocation|_STATUS_ALLOC_FAILED|Failed to CUDA \w*alloc|RESOURCE_EXHAUSTED: Out of memory|OutOfMemoryError: Out of memory allocating";
    Regex::new(&format!("(?i-u){words}")).expect("valid")
});

impl Shortage {
    pub(super) fn of(results: &Results, log: &Path, was_full: bool) -> Option<Self> {
        let failed = results.iter().filter(|(_, result)| result.outcome.is_failure());
        let failures = Vec::from_iter(
            failed.flat_map(|(_, result)| result.outcome.failure()).flat_map(|it| it.parts()),
        );
        let mut texts = failures.iter().flat_map(|failure| [&failure.message, &failure.text]);
        let is_stated = texts.any(|text| STATED.is_match(text.as_bytes()))
            || !failures.is_empty() && std::fs::read(log).is_ok_and(|log| STATED.is_match(&log));
        let is_unexplained = failures.iter().any(|failure| {
            matches!(failure.kind, Kind::Timeout | Kind::Crash)
                || failure.text.contains("unhandled cuda error")
        });
        // In a suite that runs whole, other tests may have failed for other reasons.
        let is_proven = is_stated && results.len() == 1;
        (is_stated || was_full && is_unexplained).then_some(if is_proven {
            Self::Stated
        } else {
            Self::Suspected
        })
    }
}
