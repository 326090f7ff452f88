//! What a suite's command line asks of CTest.

use std::path::Path;
use std::time::Duration;

use super::listing::{Test, parse_time};
use crate::runner::adapters::{is_one_of, starts_with_any, values_of};

/// The options that select tests and take a value.
const FILTERS: &str = "-R -E -L -LE -I -FA -FS -FC --tests-regex --exclude-regex --label-regex \
    --label-exclude --tests-information --tests-from-file --exclude-from-file \
    --fixture-exclude-any --fixture-exclude-setup --fixture-exclude-cleanup";
const FILTER_FLAGS: &str = "-U --union --rerun-failed";
/// The prefixes of the other options that do not affect how one test runs.
const HARMLESS: &str = "--timeout -C -j -V --build-config --parallel --verbose --extra-verbose \
    --test-dir --output-on-failure --no-tests --progress --no-label-summary";

pub struct Arguments {
    /// The command without its filters, which could leave out a fixture that is asked for by name.
    pub unfiltered: Vec<String>,
    pub is_filtered: bool,
    /// Whether the arguments ask for something that only CTest can do.
    pub need_ctest: bool,
    /// For the tests that have no TIMEOUT.
    pub timeout: Option<Duration>,
    pub test_dir: Option<String>,
    pub has_preset: bool,
}

impl Arguments {
    pub fn new(words: Vec<String>) -> Self {
        let is_ctest = |word: &String| {
            Path::new(word).file_name().unwrap_or_default().to_string_lossy().starts_with("ctest")
        };
        let own = words.iter().position(is_ctest).unwrap_or(0);
        let (mut unfiltered, mut rest) = (words[..=own].to_vec(), words[own + 1..].iter());
        while let Some(word) = rest.next() {
            if is_one_of(FILTERS, word) {
                rest.next();
            } else if !starts_with_any(FILTERS, word) && !starts_with_any(FILTER_FLAGS, word) {
                unfiltered.push(word.clone());
            }
        }
        let is_special = |word: &String| word.starts_with('-') && !starts_with_any(HARMLESS, word);
        let value_of = |option| values_of(option, &words).last();
        let has_preset = value_of("--preset").is_some();
        Self {
            is_filtered: unfiltered.len() < words.len() || has_preset,
            timeout: value_of("--timeout").and_then(parse_time),
            test_dir: value_of("--test-dir").map(str::to_owned),
            has_preset,
            // A wrapper, such as `env`, may change what the tests see.
            need_ctest: !is_ctest(&words[0]) || unfiltered.iter().any(is_special),
            unfiltered,
        }
    }

    /// Whether `test` must run through CTest, and not directly.
    pub fn leave_to_ctest(&self, test: &Test) -> bool {
        self.need_ctest || !test.property("RESOURCE_GROUPS").is_null()
    }
}
