//! What `perf` suites add to a verdict's page.

use crate::output::page::{Item, ListKind, Page, words};
use harness_triage::evaluate::TriageReport;
use harness_triage::model::{Comparison, PerfOutcome, percent_change};
use harness_triage::perf::FirstSlow;

/// With more points than this, only the points that did not pass are shown. JSON has them all.
const POINTS_SHOWN: usize = 48;

pub fn add_points(page: &mut Page, report: &TriageReport) {
    let measured = report.tests.iter().filter_map(|test| Some((test, test.comparison()?)));
    let mut points: Vec<_> = measured.collect();
    if points.len() > POINTS_SHOWN {
        points.retain(|(_, point)| point.finding != PerfOutcome::Within);
    }
    let rows = points.iter().take(POINTS_SHOWN).map(|(test, point)| {
        let Comparison { baseline, candidate, ratio, finding, .. } = point;
        let fact = |name: &str| test.suite.facts.get(name).map_or("", String::as_str);
        vec![
            format!("{} {}", fact("library"), fact("library_version")),
            test.id.to_string(),
            format!("{baseline:.2}"),
            format!("{candidate:.2}"),
            percent_change(*ratio),
            point.interval(),
            words(finding),
        ]
    });
    if !points.is_empty() {
        let header =
            ["Candidate", "Point", "Baseline, us", "Its own", "Change", "Interval", "Finding"];
        page.table(&header, rows);
    }
}

pub fn add_first_slow(page: &mut Page, found: &[FirstSlow]) {
    let item = |first: &FirstSlow| {
        let good = first.last_good.iter().map(|library| format!("the last good one is {library}"));
        let undecided =
            first.undecided.iter().map(|name| format!("{name} comes before it, and is undecided"));
        Item::new(format!("{}: {}", first.suite, first.library), good.chain(undecided))
    };
    page.add(ListKind::Note, "The first slow version", found.iter().map(item).collect());
}
