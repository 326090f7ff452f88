//! What a suite's command line asks of CTest.

use std::path::Path;
use std::time::Duration;

use crate::runner::adapters::values_of;

/// The options that choose tests by a value.
const FILTERS: [&str; 18] = [
    "-R",
    "-E",
    "-L",
    "-LE",
    "-I",
    "-FA",
    "-FS",
    "-FC",
    "--tests-regex",
    "--exclude-regex",
    "--label-regex",
    "--label-exclude",
    "--tests-information",
    "--tests-from-file",
    "--exclude-from-file",
    "--fixture-exclude-any",
    "--fixture-exclude-setup",
    "--fixture-exclude-cleanup",
];
const FILTERS_WITHOUT_VALUE: [&str; 3] = ["-U", "--union", "--rerun-failed"];
/// The starts of the other options that change nothing in how one test runs.
const HARMLESS: [&str; 13] = [
    "--timeout",
    "-C",
    "-j",
    "-V",
    "--build-config",
    "--parallel",
    "--verbose",
    "--extra-verbose",
    "--test-dir",
    "--output-on-failure",
    "--no-tests",
    "--progress",
    "--no-label-summary",
];

pub struct Arguments {
    /// The command without its filters, which could leave out a fixture that is asked for by name.
    pub unfiltered: Vec<String>,
    pub is_filtered: bool,
    /// Whether they ask for more than the harness can do itself.
    pub need_ctest: bool,
    /// For the tests that have no TIMEOUT.
    pub timeout: Option<Duration>,
    pub test_dir: Option<String>,
    pub has_preset: bool,
}

impl Arguments {
    pub fn new(words: Vec<String>) -> Self {
        let is_ctest = |word: &String| {
            Path::new(word)
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with("ctest"))
        };
        let own = words.iter().position(is_ctest).unwrap_or(0);
        let (mut unfiltered, mut rest) = (words[..=own].to_vec(), words[own + 1..].iter());
        while let Some(word) = rest.next() {
            if FILTERS.contains(&&**word) {
                rest.next();
            } else if !FILTERS
                .iter()
                .chain(&FILTERS_WITHOUT_VALUE)
                .any(|filter| word.starts_with(filter))
            {
                unfiltered.push(word.clone());
            }
        }
        let is_special = |word: &String| {
            word.starts_with('-') && !HARMLESS.iter().any(|start| word.starts_with(start))
        };
        let value_of = |option| values_of(option, &words).last();
        let has_preset = value_of("--preset").is_some();
        Self {
            is_filtered: unfiltered.len() < words.len() || has_preset,
            timeout: value_of("--timeout")
                .and_then(|seconds| super::listing::time(&seconds.parse::<f64>().ok().into())),
            test_dir: value_of("--test-dir").map(str::to_owned),
            has_preset,
            // A wrapper, such as `env`, may change what the tests see.
            need_ctest: !is_ctest(&words[0]) || unfiltered.iter().any(is_special),
            unfiltered,
        }
    }
}
