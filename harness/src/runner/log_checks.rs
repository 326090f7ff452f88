//! Checks a test's output as it goes by, so that they cover what the log leaves out.

use std::sync::Arc;

use bytesize::ByteSize;

use crate::config::{LinePattern, LogRules};
use crate::supervisor::Watcher;
use harness_triage::model::{Failure, Kind, Outcome, TestResult};
use harness_triage::text::{plain, shortened};

const USUAL_BUDGET: ByteSize = ByteSize::mib(512);
/// A longer line is searched in pieces, which overlap.
const LONGEST_LINE: usize = 1 << 20;
const OVERLAP: usize = 1 << 14;

#[derive(Default)]
pub struct LogChecks {
    /// Those that are not yet found.
    required: Vec<LinePattern>,
    forbidden: Vec<LinePattern>,
    budget: Option<u64>,
    most_bytes: Option<ByteSize>,
    lines: u64,
    is_inside_line: bool,
    unsearched: Vec<u8>,
    breaches: Vec<Arc<Failure>>,
}

impl LogChecks {
    pub fn new(rules: &LogRules) -> Self {
        let required = rules.require.clone().unwrap_or_default();
        Self {
            required,
            budget: rules.max_lines,
            most_bytes: rules.max_bytes.or(Some(USUAL_BUDGET)),
            ..Self::outside_tests(rules)
        }
    }

    /// What a runner prints between tests need not hold anything, and has no budget.
    pub fn outside_tests(rules: &LogRules) -> Self {
        Self { forbidden: rules.forbid.clone().unwrap_or_default(), ..Self::default() }
    }

    /// Adds each breach to a test's result, as a failure.
    pub fn apply(&mut self, mut result: TestResult) -> TestResult {
        let rest = std::mem::take(&mut self.unsearched);
        if !rest.is_empty() {
            self.search(&rest);
        }
        let lines = self.lines + u64::from(self.is_inside_line);
        if let Some(budget) = self.budget.filter(|budget| lines > *budget) {
            let message = format!("log check: the output is over its budget of {budget} lines");
            self.breaches.push(Failure::new(
                Kind::Failure,
                message,
                format!("it has {lines} lines"),
            ));
        }
        if let Some(budget) = self.most_bytes.filter(|budget| result.output_bytes > budget.as_u64())
        {
            let message = format!("log check: the output is over its budget of {budget}");
            self.breaches.push(Failure::new(
                Kind::Failure,
                message,
                format!("it has {}", ByteSize(result.output_bytes)),
            ));
        }
        // A test that failed or was skipped may not have come that far.
        if matches!(result.outcome, Outcome::Passed | Outcome::Flaky(_)) {
            self.breaches.extend(self.required.iter().map(|LinePattern(pattern)| {
                Failure::new(
                    Kind::Failure,
                    format!("log check: no line matches the required /{pattern}/"),
                    "",
                )
            }));
        }
        for breach in self.breaches.drain(..) {
            result.absorb(TestResult::new(Outcome::Failed(breach), 0.0));
        }
        result
    }

    /// `block` is whole lines, without the last line's end.
    fn search(&mut self, block: &[u8]) {
        if let Some(shown) = as_shown(block) {
            self.search_bytes(shown.as_bytes());
        }
        // A pattern may be about the codes themselves.
        self.search_bytes(block);
    }

    fn search_bytes(&mut self, block: &[u8]) {
        // All of the block at once is faster, but a match there may span lines.
        let line_with = |LinePattern(pattern): &LinePattern| {
            let mut lines = pattern.is_match(block).then(|| block.split(|byte| *byte == b'\n'))?;
            lines.find(|line| pattern.is_match(line))
        };
        self.required.retain(|pattern| line_with(pattern).is_none());
        self.forbidden.retain(|pattern| {
            let Some(line) = line_with(pattern) else { return true };
            let message = format!("log check: a line matches the forbidden /{}/", pattern.0);
            let line = shortened(&String::from_utf8_lossy(line), 1000);
            self.breaches.push(Failure::new(Kind::Failure, message, line));
            false
        });
    }
}

/// Without colour codes, and with a carriage return as a line's end. `None` if it has neither.
fn as_shown(block: &[u8]) -> Option<String> {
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
        if self.budget.is_some() {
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
        } else if text.len() > LONGEST_LINE {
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
        fn breaches_do_not_depend_on_how_output_arrives(output in "[ab \n]{0,40}", piece in 1..9usize, budget in 0..9u64) {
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
            prop_assert_eq!(found, expected.iter().filter(|is_breach| **is_breach).count());
        }
    }
}
