//! Checks a test's output as it streams, which also covers what a truncated log omits.

use std::sync::Arc;

use bytesize::ByteSize;

use crate::config::{LinePattern, LogRules};
use crate::supervisor::Watcher;
use harness_triage::model::{Failure, Kind, Outcome, TestResult};
use harness_triage::text::{plain, shortened};

const DEFAULT_MAX_BYTES: ByteSize = ByteSize::mib(512);
/// A longer line is searched in pieces, which overlap.
const MAX_LINE_BYTES: usize = 1 << 20;
const OVERLAP: usize = 1 << 14;

#[derive(Default)]
pub struct LogChecks {
    /// The required patterns that have not matched yet.
    required: Vec<LinePattern>,
    forbidden: Vec<LinePattern>,
    max_lines: Option<u64>,
    max_bytes: Option<ByteSize>,
    lines: u64,
    is_inside_line: bool,
    unsearched: Vec<u8>,
    violations: Vec<Arc<Failure>>,
}

impl LogChecks {
    pub fn new(rules: &LogRules) -> Self {
        Self {
            required: rules.require.clone().unwrap_or_default(),
            max_lines: rules.max_lines,
            max_bytes: rules.max_bytes.or(Some(DEFAULT_MAX_BYTES)),
            ..Self::outside_tests(rules)
        }
    }

    /// Checks for a runner's output between tests, where only `forbid` applies.
    pub fn outside_tests(rules: &LogRules) -> Self {
        Self { forbidden: rules.forbid.clone().unwrap_or_default(), ..Self::default() }
    }

    /// Adds each violation to a test's result, as a failure.
    pub fn apply(&mut self, mut result: TestResult) -> TestResult {
        let rest = std::mem::take(&mut self.unsearched);
        if !rest.is_empty() {
            self.search(&rest);
        }
        let lines = self.lines + u64::from(self.is_inside_line);
        let mut add = |message, text| self.violations.push(violation(message, text));
        if let Some(max) = self.max_lines.filter(|max| lines > *max) {
            add(
                format!("the output is over its budget of {max} lines"),
                format!("it has {lines} lines"),
            );
        }
        let bytes = ByteSize(result.output_bytes);
        if let Some(max) = self.max_bytes.filter(|max| bytes > *max) {
            add(format!("the output is over its budget of {max}"), format!("it has {bytes}"));
        }
        // A failed or skipped test may have ended before it printed a required line.
        if matches!(result.outcome, Outcome::Passed | Outcome::Flaky(_)) {
            for LinePattern(pattern) in &self.required {
                add(format!("no line matches the required /{pattern}/"), String::new());
            }
        }
        for violation in self.violations.drain(..) {
            result.merge_from(TestResult::new(Outcome::Failed(violation), 0.0));
        }
        result
    }

    /// `block` is whole lines, without the final newline.
    fn search(&mut self, block: &[u8]) {
        if let Some(shown) = as_displayed(block) {
            self.search_bytes(shown.as_bytes());
        }
        // A pattern may match the escape codes themselves.
        self.search_bytes(block);
    }

    fn search_bytes(&mut self, block: &[u8]) {
        // Searching the whole block first is faster, but a match there may span lines.
        let line_with = |LinePattern(pattern): &LinePattern| {
            let mut lines = pattern.is_match(block).then(|| block.split(|byte| *byte == b'\n'))?;
            lines.find(|line| pattern.is_match(line))
        };
        self.required.retain(|pattern| line_with(pattern).is_none());
        self.forbidden.retain(|pattern| {
            let Some(line) = line_with(pattern) else { return true };
            let message = format!("a line matches the forbidden /{}/", pattern.0);
            let line = shortened(&String::from_utf8_lossy(line), 1000);
            self.violations.push(violation(message, line));
            false
        });
    }
}

fn violation(message: String, text: String) -> Arc<Failure> {
    Failure::new(Kind::Failure, format!("log check: {message}"), text)
}

/// Strips colour codes and turns carriage returns into newlines. `None` if there are neither.
fn as_displayed(block: &[u8]) -> Option<String> {
    memchr::memchr2(0x1b, b'\r', block)?;
    let lines = String::from_utf8_lossy(block).replace("\r\n", "\n").replace('\r', "\n");
    Some(lines.trim_end_matches('\n').split('\t').map(plain).collect::<Vec<_>>().join("\t"))
}

impl AsMut<Self> for LogChecks {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl Watcher for LogChecks {
    fn see(&mut self, output: &[u8]) {
        if self.max_lines.is_some() {
            self.lines += memchr::memchr_iter(b'\n', output).count() as u64;
            self.is_inside_line = output.last() != Some(&b'\n');
        }
        if self.required.is_empty() && self.forbidden.is_empty() {
            return;
        }
        let mut text = std::mem::take(&mut self.unsearched);
        let last_break = memchr::memrchr(b'\n', output).map(|at| text.len() + at);
        text.extend_from_slice(output);
        if let Some(end) = last_break {
            self.search(&text[..end]);
            text.drain(..=end);
        } else if text.len() > MAX_LINE_BYTES {
            self.search(&text);
            text.drain(..text.len() - OVERLAP);
        }
        self.unsearched = text;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn violations_do_not_depend_on_how_output_arrives(output in "[ab \n]{0,40}", piece in 1..9usize, budget in 0..9u64) {
            let pattern = |text: &str| Some(vec![LinePattern::try_from(text.to_owned()).unwrap()]);
            let rules = LogRules { require: pattern("^ab"), forbid: pattern(r"b\s+a$"), max_lines: Some(budget), ..LogRules::default() };
            let mut checks = LogChecks::new(&rules);
            output.as_bytes().chunks(piece).for_each(|piece| checks.see(piece));
            let found = checks.apply(TestResult::new(Outcome::Passed, 0.0)).outcome.failure().map_or(0, |failure| failure.parts().count());
            let is_forbidden = |line: &str| line.strip_suffix(" a").is_some_and(|rest| rest.trim_end().ends_with('b'));
            let expected = [
                !output.lines().any(|line| line.starts_with("ab")),
                output.lines().any(is_forbidden),
                output.lines().count() as u64 > budget,
            ];
            prop_assert_eq!(found, expected.iter().filter(|is_violated| **is_violated).count());
        }
    }
}
