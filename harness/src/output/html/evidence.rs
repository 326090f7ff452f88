//! Why tests did not pass: messages, tracebacks and logs. Urgent tests get their space first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use super::escape::is_hidden;
use super::logs::{Log, Logs};
use super::pool::{Pool, PoolIndex};
use crate::output::page::short_line;
use harness_triage::evaluate::{Findings, Group, Status, TriagedTest};
use harness_triage::model::{Failure, Kind, Outcome, Run, SuiteRun};
use harness_triage::signature::Signature;
use harness_triage::text::shortened;

/// The limit for one test, which may have thousands of failed subtests.
const MAX_FAILURES: usize = 10;
const MAX_SIGNATURE_CHARACTERS: usize = 500;

#[derive(Serialize)]
pub struct Evidence<'a> {
    groups: Vec<FailureGroup<'a>>,
    /// By test index. A pass without a list entry has no details.
    about: BTreeMap<usize, TestDetails<'a>>,
    messages: Pool,
    traces: Pool,
    logs: Logs<'a>,
    #[serde(skip)]
    runs: HashMap<*const SuiteRun, &'a Run>,
}

#[derive(Serialize)]
struct FailureGroup<'a> {
    kind: Kind,
    signature: String,
    tests: &'a [usize],
    /// `excerpt` and `command` are indices into `traces`.
    excerpt: PoolIndex,
    command: PoolIndex,
}

#[derive(Default, Serialize)]
struct TestDetails<'a> {
    /// Each failure's kind, message and trace. The failure that decided the status comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<(Kind, PoolIndex, PoolIndex)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    further: Option<usize>,
    /// In `messages`. Set for a failure outside any group, since its message often names no cause.
    #[serde(skip_serializing_if = "Option::is_none")]
    signature: PoolIndex,
    /// In `messages`. Why the test did not run, or why its entries do not excuse it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remarks: Vec<PoolIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<Log>,
}

#[derive(Serialize)]
struct Entry<'a> {
    key: &'a str,
    category: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    issue: Option<&'a str>,
}

impl<'a> Evidence<'a> {
    pub fn of(Findings { tests, groups, .. }: &'a Findings, runs: &'a [Run]) -> Self {
        let suites = |run: &'a Run| run.suites.iter().map(move |suite| (&raw const *suite, run));
        let mut evidence = Self {
            groups: Vec::new(),
            about: BTreeMap::new(),
            messages: Pool::new("message", 2 << 10, 4 << 20),
            traces: Pool::new("traceback", 16 << 10, 4 << 20),
            logs: Logs::new(),
            runs: runs.iter().flat_map(suites).collect(),
        };
        // Start with one test of each group, so that a large group leaves space for the others.
        for group in groups {
            let first = group.tests[0];
            evidence.add_group(group, &tests[first]);
            evidence.add_test(first, &tests[first]);
        }
        let is_plain = |test: &TriagedTest| test.status == Status::Passed && test.rule.is_none();
        let mut others: Vec<_> = (0..).zip(tests).filter(|(_, test)| !is_plain(test)).collect();
        others.sort_by_key(|(_, test)| {
            Reverse((test.status == Status::Unexpected, test.status == Status::Flaky, test.status))
        });
        for (index, test) in others {
            if !evidence.about.contains_key(&index) {
                evidence.add_test(index, test);
            }
        }
        evidence
    }

    pub fn omissions(&self) -> impl Iterator<Item = String> {
        self.messages.omissions().chain(self.traces.omissions()).chain(self.logs.omissions())
    }

    fn add_group(&mut self, group: &'a Group, first: &TriagedTest) {
        let mut shown = FailureGroup {
            kind: group.signature.kind,
            signature: shortened(&group.signature.text, MAX_SIGNATURE_CHARACTERS),
            tests: &group.tests,
            excerpt: None,
            command: None,
        };
        if !self.traces.is_full() {
            let lines: Vec<_> = first.excerpt().into_iter().map(short_line).collect();
            // With a hidden character escaped, the command would select another test.
            let command = group.rerun.command().filter(|text| !text.contains(is_hidden));
            shown.command = command.and_then(|text| self.traces.add_whole(&text));
            shown.excerpt = self.traces.add(&lines.join("\n"));
        }
        self.groups.push(shown);
    }

    fn add_test(&mut self, index: usize, test: &'a TriagedTest) {
        let mut about = TestDetails::default();
        if let (Some(decisive), Some(all)) = (test.failure, test.result.outcome.failure()) {
            let others = all.parts().filter(|part| !std::ptr::eq(*part, decisive));
            let add = |Failure { kind, message, text, .. }: &Failure| {
                (*kind, self.messages.add(message), self.traces.add(text))
            };
            about.failures =
                std::iter::once(decisive).chain(others).take(MAX_FAILURES).map(add).collect();
            about.further = Some(all.parts().count() - about.failures.len()).filter(|n| *n > 0);
            if test.status != Status::Unexpected && !self.messages.is_full() {
                about.signature = self.messages.add(&Signature::of(test.id, decisive).text);
            }
        }
        let remarks = why_not_run(test).into_iter().chain(test.objections().iter().cloned());
        about.remarks = remarks.map(|remark| self.messages.add(&remark)).collect();
        about.entry = test.rule.map(|rule| Entry {
            key: &rule.key,
            category: &rule.entry.category,
            issue: rule.issue.as_deref(),
        });
        let log = test.log().filter(|_| test.failure.is_some() || test.status == Status::NotRun);
        let run = self.runs.get(&std::ptr::from_ref(test.suite));
        about.log = run.zip(log).map(|(run, name)| self.logs.add(run, name));
        self.about.insert(index, about);
    }
}

fn why_not_run(test: &TriagedTest) -> Option<String> {
    match (&test.result.outcome, test.cause()) {
        (_, Some(cause)) => Some(format!("not run because {cause} failed")),
        (Outcome::Skipped(reason), _) if !reason.is_empty() => Some(reason.to_string()),
        (Outcome::Blocked, _) => Some("skipped because an earlier test failed".into()),
        (Outcome::NotRun, _) => Some("never reached".into()),
        _ => None,
    }
}
