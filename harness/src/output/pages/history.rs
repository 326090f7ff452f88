//! The page of `history TEST`.

use indexmap::{IndexMap, IndexSet};

use crate::commands::gate::short_hash;
use crate::commands::history::{HistoryEntry, TestHistories, TestHistory};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, tally, test_name, words};
use harness_triage::history::{StoredOutcome, describe_fact, major_minor, on_facts};
use harness_triage::model::{COMMIT, PLATFORM_FACTS};
use harness_triage::text::counted;

/// JSON has every run.
const ROWS_SHOWN: usize = 60;
const COMMITS_SHOWN: usize = 10;
const OUTDATED_SHOWN: usize = 3;

impl Render for TestHistories {
    fn page(&self) -> Page {
        use StoredOutcome::{Failed, Flaky, NotRun, Passed, Skipped};
        let runs = || self.tests.iter().flat_map(|test| &test.runs);
        let count = |outcome| (runs().filter(|run| run.outcome == outcome).count(), words(outcome));
        let mut page =
            Page::in_order(tally([Passed, Failed, Flaky, Skipped, NotRun].map(count), "no runs"));
        self.tests.iter().for_each(|test| add_test(&mut page, test));
        page
    }
}

fn add_test(page: &mut Page, test: &TestHistory) {
    let (name, old_names) = test.names.split_last().expect("a name");
    let mut notes = Vec::new();
    notes.extend(old_names.iter().map(|old| format!("probably renamed from {old} (similar name)")));
    let (constant, changing) = facts(test);
    notes.extend((!constant.is_empty()).then(|| format!("always ran{}", on_facts(constant))));
    let outdated: IndexSet<_> = test.runs.iter().flat_map(|run| &run.outdated_signature).collect();
    let outdated = outdated.into_iter().filter(|text| !text.is_empty()).take(OUTDATED_SHOWN);
    notes.extend(outdated.map(|text| format!("its signature was once recorded as: {text}")));
    let rows = rows(test, &changing);
    let omitted = rows.len().saturating_sub(ROWS_SHOWN);
    if omitted > 0 {
        notes.push(format!("{} omitted before these; see --format json", counted(omitted, "row")));
    }
    let name = test_name(test.suite.as_deref(), None, name);
    page.add(ListKind::Note, "Test", vec![Item { members: notes, ..name.into() }]);
    let header = ["From", "To", "Runs", "Outcome", "Commits", "Facts", "Signature"];
    page.table(&header, rows.into_iter().skip(omitted));
    let changed_facts = test.correlated_facts.iter().map(ToString::to_string);
    page.list("Facts that changed when it began to fail", changed_facts);
    let latest = &test.commits[test.commits.len().saturating_sub(COMMITS_SHOWN)..];
    page.list("Commits on which its outcome changed", latest.iter().map(ToString::to_string));
}

/// Returns the constant facts with their values, and the names of the changing facts. Omits a fact
/// that differs in most runs, such as the commit, since it would give each run its own row.
fn facts(test: &TestHistory) -> (Vec<String>, Vec<&str>) {
    let names: IndexSet<_> = test.runs.iter().flat_map(|run| run.facts.keys()).collect();
    let (mut constant, mut changing) = (Vec::new(), Vec::new());
    for name in names {
        let values = test.runs.iter().map(|run| Some(major_minor(run.facts.get(name)?)));
        let values: IndexSet<_> = values.collect();
        match values.first() {
            Some(Some(value)) if values.len() == 1 => constant.push(describe_fact(name, value)),
            _ if name == COMMIT || values.len() > 8 && values.len() * 2 > test.runs.len() => {}
            _ => changing.push(name.as_str()),
        }
    }
    (constant, changing)
}

/// Each row is a span of runs on one platform in which nothing changed.
fn rows(test: &TestHistory, facts: &[&str]) -> Vec<Vec<String>> {
    let describe = |run: &HistoryEntry| {
        let values = facts
            .iter()
            .filter_map(|name| Some(describe_fact(name, &major_minor(run.facts.get(*name)?))));
        let signature = run.signature.as_ref().map(ToString::to_string).unwrap_or_default();
        let outcome = run.repeats.map_or(words(run.outcome), |rate| rate.to_string());
        [outcome, values.collect::<Vec<_>>().join(", "), signature]
    };
    let mut spans: Vec<(&HistoryEntry, &HistoryEntry, usize, [String; 3])> = Vec::new();
    let mut latest_span: IndexMap<_, usize> = IndexMap::new();
    for run in &test.runs {
        let (platform, description) =
            (PLATFORM_FACTS.map(|fact| run.facts.get(fact)), describe(run));
        match latest_span.get(&platform).map(|index| &mut spans[*index]) {
            Some((_, last, count, same)) if *same == description && last.id == run.id => {
                (*last, *count) = (run, *count + 1)
            }
            _ => {
                latest_span.insert(platform, spans.len());
                spans.push((run, run, 1, description));
            }
        }
    }
    let day = |run: &HistoryEntry| run.time.date_naive().to_string();
    let commit = |run: &HistoryEntry| Some(short_hash(run.facts.get(COMMIT)?).to_owned());
    let row = |(first, last, count, [outcome, facts, signature]): (_, _, usize, [String; 3])| {
        let ends: IndexSet<_> = [first, last].into_iter().filter_map(commit).collect();
        let commits = Vec::from_iter(ends).join(" to ");
        vec![day(first), day(last), count.to_string(), outcome, commits, facts, signature]
    };
    spans.into_iter().map(row).collect()
}
