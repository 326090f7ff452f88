//! The parts of a verdict's page on repeats, retries in a fresh worker, and shuffled runs.

use super::verdict::{explain, members, name};
use crate::output::page::{Item, ListKind, Page};
use harness_triage::evaluate::{Findings, Status, TriagedTest};
use harness_triage::model::{FailureRate, TestId};
use harness_triage::text::{counted, shell_command};

const FRESH_WORKER: &str = "failed after other tests in a worker, and passed only in a fresh one";

pub fn add(page: &mut Page, report: &Findings) {
    add_repeats(page, report);
    let fresh: Vec<_> =
        report.with(Status::Flaky).filter(|test| test.needed_fresh_worker()).collect();
    if let Some(first) = fresh.first() {
        let item = Item {
            members: members(fresh.iter().map(|test| name(test))),
            command: order_command(first.id),
            .."they failed after other tests in a worker, so one of those may be the cause".into()
        };
        let title = format!("Passed only in a fresh worker ({})", fresh.len());
        page.add(ListKind::Note, &title, vec![item]);
    }
    if let Some(seed) = report.shuffle {
        let first = report.groups.first().map(|group| &report.tests[group.tests[0]]);
        let command = first.and_then(|test| order_command(test.id));
        let details = command.iter().map(|_| "to see if a failure depends on the order:".into());
        let item = Item::new(format!("--shuffle {seed} gives this order again"), details);
        page.add(ListKind::Background, "Shuffled", vec![Item { command, ..item }]);
    }
}

/// What a report says of one test, besides its failure.
pub fn remarks_on(test: &TriagedTest) -> impl Iterator<Item = String> + use<> {
    let origin = test.origin.map(|origin| explain(origin).to_owned());
    let fresh = test.needed_fresh_worker().then(|| FRESH_WORKER.to_owned());
    origin
        .into_iter()
        .chain(cause_in_ranks(test))
        .chain(test.failure_rate().map(|rate| rate.to_string()))
        .chain(fresh)
}

/// What the ranks' calls show, unless the failure's message says it already.
pub fn cause_in_ranks(test: &TriagedTest) -> Option<String> {
    let cause = test.ranks()?.cause.as_ref()?;
    (!test.failure?.message.ends_with(cause)).then(|| format!("the ranks' calls show: {cause}"))
}

pub fn order_command(test: &TestId) -> Option<String> {
    shell_command(&["harness", "blame", &test.to_string(), "--order"].map(String::from))
}

fn add_repeats(page: &mut Page, report: &Findings) {
    let repeated = report.tests.iter().filter_map(|test| Some((test, test.failure_rate()?)));
    let (mut failed, passed): (Vec<_>, Vec<_>) = repeated.partition(|(_, rate)| rate.failures > 0);
    failed.sort_by_key(|(test, _)| std::cmp::Reverse(test.status));
    let lines = failed.iter().map(|(test, rate)| format!("{}: {rate}", name(test)));
    let least_tried = passed.iter().map(|(_, rate)| *rate).min_by_key(|rate| rate.tries);
    let others = least_tried.map(|rate: FailureRate| match &passed[..] {
        [(test, _)] => format!("{}: {rate}", name(test)),
        _ => format!("each of {}: {rate}", counted(passed.len(), "test")),
    });
    let items = members(lines).into_iter().chain(others).map(Item::from).collect();
    let kind = if failed.is_empty() { ListKind::Background } else { ListKind::Note };
    page.add(kind, "Failure rates, with 95% intervals", items);
}
