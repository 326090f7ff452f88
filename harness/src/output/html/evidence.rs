//! Why tests did not pass: messages, tracebacks and logs. Urgent tests get their space first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;

use super::entries::Entries;
use super::failure;
use super::logs::{Log, Logs};
use super::pool::{Pool, PoolIndex};
use crate::output::page::short_line;
use crate::output::pages::stability::remarks_on;
use harness_triage::evaluate::{Findings, Group, Origin, Status, TriagedTest};
use harness_triage::model::{Failure, Kind, Outcome, RankReport, Run, SuiteRun};
use harness_triage::signature::Signature;
use harness_triage::text::shortened;

/// The limit for one test, which may have thousands of failed subtests.
const MAX_FAILURES: usize = 10;
/// Only this many of the most urgent tests get the table of their ranks' calls.
const MAX_CALL_TABLES: usize = 500;
const MAX_SIGNATURE_CHARACTERS: usize = 500;

#[derive(Serialize)]
pub struct Evidence<'a> {
    groups: Vec<FailureGroup<'a>>,
    /// By test index. A pass without a list entry has no details.
    about: BTreeMap<usize, TestDetails<'a>>,
    #[serde(flatten)]
    entries: Entries<'a>,
    messages: Pool,
    traces: Pool,
    logs: Logs<'a>,
    #[serde(skip)]
    runs: HashMap<*const SuiteRun, &'a Run>,
}

#[derive(Serialize)]
struct FailureGroup<'a> {
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<Origin>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_allowed: bool,
    signature: String,
    /// The first test's errors, if the signature masks a part of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    errors: Option<String>,
    tests: &'a [usize],
    /// In `traces`.
    excerpt: PoolIndex,
}

#[derive(Default, Serialize)]
struct TestDetails<'a> {
    /// Each failure's kind, errors, message and trace. The errors are in `messages`. The failure
    /// that decided the status comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<(Kind, PoolIndex, PoolIndex, PoolIndex)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    further: Option<usize>,
    /// In `messages`. Why the test did not run, its origin and failure rate, or why its entries do not excuse it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remarks: Vec<PoolIndex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rename: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<Log>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks: Option<&'a RankReport>,
}

impl<'a> Evidence<'a> {
    pub fn of(
        report @ Findings { tests, groups, renames, .. }: &'a Findings,
        runs: &'a [Run],
    ) -> Self {
        let suites = |run: &'a Run| run.suites.iter().map(move |suite| (&raw const *suite, run));
        let mut evidence = Self {
            groups: Vec::new(),
            about: BTreeMap::new(),
            entries: Entries::new(renames),
            messages: Pool::new("message", 2 << 10, 4 << 20),
            traces: Pool::new("traceback", 16 << 10, 4 << 20),
            logs: Logs::new(),
            runs: runs.iter().flat_map(suites).collect(),
        };
        // Start with one test of each group, so that a large group leaves space for the others.
        for group in groups {
            let first = group.tests[0];
            evidence.add_group(group, &tests[first], report.allows(&tests[first]));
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

    fn add_group(&mut self, group: &'a Group, first: &TriagedTest, is_allowed: bool) {
        let Signature { kind, text } = &group.signature;
        // Every placeholder is in angle brackets.
        let masked = first.failure.filter(|_| text.contains('<'));
        let errors = masked.map(|failure| failure::errors(first, failure));
        let excerpt = (!self.traces.is_full()).then(|| first.excerpt().into_iter().map(short_line));
        self.groups.push(FailureGroup {
            kind: *kind,
            origin: group.origin,
            is_allowed,
            signature: shortened(text, MAX_SIGNATURE_CHARACTERS),
            errors: errors.map(|errors| shortened(&errors, MAX_SIGNATURE_CHARACTERS)),
            tests: &group.tests,
            excerpt: excerpt.and_then(|lines| self.traces.add(&Vec::from_iter(lines).join("\n"))),
        });
    }

    fn add_test(&mut self, index: usize, test: &'a TriagedTest) {
        let mut about = TestDetails::default();
        if let (Some(decisive), Some(all)) = (test.failure, test.result.outcome.failure()) {
            let others = all.parts().filter(|part| !std::ptr::eq(*part, decisive));
            let add = |part: &Failure| {
                // Finding the errors is slow, and in vain if there is no space for them.
                let errors = (!self.messages.is_full()).then(|| failure::errors(test, part));
                let errors = errors.and_then(|errors| self.messages.add(&errors));
                let message = self.messages.add(&failure::message(part));
                (part.kind, errors, message, self.traces.add(&part.text))
            };
            about.failures =
                std::iter::once(decisive).chain(others).take(MAX_FAILURES).map(add).collect();
            about.further = Some(all.parts().count() - about.failures.len()).filter(|n| *n > 0);
        }
        let remarks = why_not_run(test)
            .into_iter()
            .chain(remarks_on(test))
            .chain(test.objections().iter().cloned());
        about.remarks = remarks.map(|remark| self.messages.add(&remark)).collect();
        about.ranks = test.ranks().filter(|_| self.about.len() < MAX_CALL_TABLES);
        about.entry = self.entries.add(test);
        about.rename = self.entries.rename_of(test);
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
        (Outcome::NotRun, _) if test.comparison().is_some() => Some("too noisy to judge".into()),
        (Outcome::NotRun, _) => Some("never reached".into()),
        _ => None,
    }
}
