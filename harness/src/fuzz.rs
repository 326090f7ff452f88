//! The entry point of the fuzz target, which `ci/checks/fuzz` runs.

use crate::output::{self, Format};
use harness_triage::evaluate::{self, Verdict};
use harness_triage::known::List;
use harness_triage::signature;

/// Reads `bytes` as `replay -` does, and panics if the result breaks an invariant.
pub fn replay(bytes: &[u8]) {
    let (mut runs, list) = (Vec::new(), List::default());
    let mut keep = |run| {
        runs.push(run);
        Ok(())
    };
    if crate::input::visit_bytes(bytes, &mut keep).is_err() {
        return;
    }
    let report = evaluate::evaluate(&runs, &list, Default::default(), Default::default());
    if report.verdict() == Verdict::Passed {
        assert!(report.complete && report.counts.passed + report.counts.flaky > 0);
    }
    for (id, failure) in report.tests.iter().filter_map(|test| Some((test.id, test.failure?))) {
        let errors = signature::Errors::of(failure);
        for (at, error) in errors.all.iter().enumerate() {
            let expression = signature::expression(id, error);
            let entry = regex::Regex::new(&expression).expect("update writes valid expressions");
            assert!(errors.statements(at).any(|said| entry.is_match(&said)), "{expression}");
        }
    }
    for format in [Format::Text, Format::Markdown] {
        let mut page = Vec::new();
        output::print(&mut page, &report, format).expect("memory takes any write");
        assert!(page.iter().all(|byte| *byte == b'\n' || !byte.is_ascii_control()));
    }
}
