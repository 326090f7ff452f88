//! What `perf` suites add to a verdict's page.

use crate::output::page::{Block, Item, Page, words};
use harness_triage::evaluate::TriageReport;
use harness_triage::model::{Comparison, PerfOutcome, percent_change};
use harness_triage::perf::FirstSlow;

/// Of more points than this, only those that did not pass are shown. JSON has them all.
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
    let rows: Vec<_> = rows.collect();
    if !rows.is_empty() {
        let header =
            vec!["Candidate", "Point", "Baseline, us", "Its own", "Change", "Interval", "Finding"];
        page.blocks.push(Block::Table { header, rows });
    }
}

pub fn add_first_slow(page: &mut Page, found: &[FirstSlow]) {
    let item = |first: &FirstSlow| {
        let good = first.last_good.iter().map(|library| format!("the last good one is {library}"));
        let open = first
            .undecided
            .iter()
            .map(|library| format!("{library} comes before it, and is undecided"));
        Item {
            details: good.chain(open).collect(),
            ..format!("{}: {}", first.suite, first.library).into()
        }
    };
    page.titled("The first slow version".into(), found.iter().map(item).collect());
}
