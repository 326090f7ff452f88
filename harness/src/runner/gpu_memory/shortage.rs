//! Tells a failure for lack of GPU memory from others.

use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::ledger::Usage;
use harness_triage::model::{Failure, Kind, Results};
use harness_triage::signature::Errors;

#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    /// It is all that the failure's errors say.
    Stated,
    /// The GPU was crowded, and the test's output mentions it. Or the GPU was full, and the test
    /// hung, crashed or got an error that names no cause.
    Suspected,
}

/// NCCL names the cause only in its log.
const UNEXPLAINED: &str = "unhandled cuda error";

static OUT_OF_MEMORY: LazyLock<Regex> = LazyLock::new(|| {
    let words = [
        r"\b(?i:cuda|hip)\b.{0,60}\bout of memory\b",
        r"\b(?:CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory|[A-Z]+_STATUS_ALLOC_FAILED)\b",
        r"Failed to CUDA \w*alloc|RESOURCE_EXHAUSTED: Out of memory|OutOfMemoryError: Out of memory allocating",
    ];
    Regex::new(&format!("(?-u){}", words.join("|"))).expect("valid")
});

impl Shortage {
    pub(super) fn of(results: &Results, log: &Path, usage: Usage) -> Option<Self> {
        let failed = results.iter().filter(|(_, result)| result.outcome.is_failure());
        let failures = Vec::from_iter(
            failed.flat_map(|(_, result)| result.outcome.failure()).flat_map(Failure::parts),
        );
        if failures.is_empty() || !usage.was_shared {
            return None;
        }
        let says_so = |text: &str| OUT_OF_MEMORY.is_match(text.as_bytes());
        let is_mentioned =
            failures.iter().any(|failure| says_so(&failure.message) || says_so(&failure.text))
                || std::fs::read(log).is_ok_and(|log| OUT_OF_MEMORY.is_match(&log));
        let errors = failures.iter().flat_map(|failure| Errors::of(failure).all);
        let causes =
            Vec::from_iter(errors.filter(|error| !error.is_termination).map(|error| error.cause()));
        let is_vague = |cause: &String| cause.contains(UNEXPLAINED);
        let is_stated = is_mentioned
            && !causes.is_empty()
            && causes.iter().all(|cause| says_so(cause) || is_vague(cause));
        let is_cut_off =
            failures.iter().any(|failure| matches!(failure.kind, Kind::Crash | Kind::Timeout));
        // In a suite that runs whole, a hang or a crash may be another test's.
        if is_stated && results.len() == 1 {
            return Some(Self::Stated);
        }
        let is_unexplained = is_cut_off || causes.iter().any(is_vague);
        (is_stated || is_mentioned && usage.was_crowded || is_unexplained && usage.was_full)
            .then_some(Self::Suspected)
    }
}
