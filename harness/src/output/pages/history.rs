//! The page of `history TEST`.

use indexmap::{IndexMap, IndexSet};

use crate::commands::history::{HistoryEntry, TestHistories, TestHistory};
use crate::output::Render;
use crate::output::page::{Block, Item, Page, tally, test_name, words};
use harness_triage::history::{StoredOutcome, major_minor};
use harness_triage::model::{COMMIT, PLATFORM_FACTS};
use harness_triage::text::counted;

/// JSON has every run.
const ROWS_SHOWN: usize = 60;
const COMMITS_SHOWN: usize = 10;
const OUTDATED_SHOWN: usize = 3;

impl Render for TestHistories {
    fn page(&self) -> Page {
        let runs = || self.tests.iter().flat_map(|story| &story.runs);
        let count = |outcome| (runs().filter(|run| run.outcome == outcome).count(), words(outcome));
        let outcomes = [
            StoredOutcome::Passed,
            StoredOutcome::Failed,
            StoredOutcome::Flaky,
            StoredOutcome::Skipped,
            StoredOutcome::NotRun,
        ];
        let mut page = Page {
            summary: tally(outcomes.map(count), "no runs"),
            is_in_order: true,
            ..Page::default()
        };
        for story in &self.tests {
            let (name, earlier) = story.names.split_last().expect("a name");
            let mut members: Vec<_> = earlier
                .iter()
                .map(|old| format!("earlier named {old}, judging by the name"))
                .collect();
            let (steady, changing) = facts(story);
            members
                .extend((!steady.is_empty()).then(|| format!("always on {}", steady.join(", "))));
            let outdated: IndexSet<_> =
                story.runs.iter().filter_map(|run| run.outdated_signature.as_ref()).collect();
            let outdated =
                outdated.into_iter().filter(|text| !text.is_empty()).take(OUTDATED_SHOWN);
            members
                .extend(outdated.map(|text| format!("its signature was once recorded as: {text}")));
            let mut rows = rows(story, &changing);
            if rows.len() > ROWS_SHOWN {
                members.push(format!(
                    "{} before these, which --format json has",
                    counted(rows.len() - ROWS_SHOWN, "row")
                ));
                rows.drain(..rows.len() - ROWS_SHOWN);
            }
            page.titled(
                "Test".into(),
                vec![Item { members, ..test_name(story.suite.as_deref(), None, name).into() }],
            );
            page.blocks.push(Block::Table {
                header: vec!["From", "To", "Runs", "Outcome", "Facts", "Signature"],
                rows,
            });
            page.list(
                "Facts that changed when it began to fail",
                story.turns.iter().map(|turn| turn.to_string()),
            );
            let latest = &story.commits[story.commits.len().saturating_sub(COMMITS_SHOWN)..];
            page.list(
                "Commits on which its outcome changed",
                latest.iter().map(ToString::to_string),
            );
        }
        page
    }
}

/// The facts that are the same in all runs, with their values, and the names of the others. One
/// that is new in most runs, like the commit, would only give each run a row.
fn facts(story: &TestHistory) -> (Vec<String>, Vec<&str>) {
    let names: IndexSet<_> = story.runs.iter().flat_map(|run| run.facts.keys()).collect();
    let (mut steady, mut changing) = (Vec::new(), Vec::new());
    for name in names {
        let values: IndexSet<_> = story
            .runs
            .iter()
            .map(|run| run.facts.get(name).map(|value| major_minor(value)))
            .collect();
        match values.first() {
            Some(Some(value)) if values.len() == 1 => steady.push(format!("{name} {value}")),
            _ if name == COMMIT || values.len() > 8 && values.len() * 2 > story.runs.len() => {}
            _ => changing.push(name.as_str()),
        }
    }
    (steady, changing)
}

/// A row is a stretch of runs on one platform in which nothing changed.
fn rows(story: &TestHistory, facts: &[&str]) -> Vec<Vec<String>> {
    let describe = |run: &HistoryEntry| {
        let values = facts
            .iter()
            .filter_map(|name| Some(format!("{name} {}", major_minor(run.facts.get(*name)?))));
        let signature = run.signature.as_ref().map(ToString::to_string).unwrap_or_default();
        [words(run.outcome), values.collect::<Vec<_>>().join(", "), signature]
    };
    let mut stretches: Vec<(&HistoryEntry, &HistoryEntry, usize, [String; 3])> = Vec::new();
    let mut open: IndexMap<_, usize> = IndexMap::new();
    for run in &story.runs {
        let (platform, description) =
            (PLATFORM_FACTS.map(|fact| run.facts.get(fact)), describe(run));
        match open.get(&platform).map(|place| &mut stretches[*place]) {
            Some((_, last, count, same)) if *same == description && last.id == run.id => {
                (*last, *count) = (run, *count + 1)
            }
            _ => {
                open.insert(platform, stretches.len());
                stretches.push((run, run, 1, description));
            }
        }
    }
    let day = |run: &HistoryEntry| run.time.date_naive().to_string();
    let row = |(first, last, count, rest): (_, _, usize, _)| {
        [[day(first), day(last), count.to_string()], rest].concat()
    };
    stretches.into_iter().map(row).collect()
}
