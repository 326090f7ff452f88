//! The page of `update`. As Markdown it is the text of a pull request.

use indexmap::IndexMap;

use super::stability::order_command;
use super::verdict::{add_comparison, describe};
use crate::commands::gate::short_hash;
use crate::commands::update::{Alone, Before, Edit, NewFailure, Update};
use crate::output::Render;
use crate::output::page::{Block, Item, ListKind, Page, more, short_line, test_name};
use harness_triage::evaluate::Status;
use harness_triage::text::counted;

const TESTS_PER_ERROR: usize = 10;

impl Render for Update {
    const MARKDOWN_BYTES: usize = crate::output::markdown::COMMENT_BYTES;

    fn page(&self) -> Page {
        let with = |before| {
            Vec::from_iter(self.failures.iter().filter(|failure| failure.before == before))
        };
        let (edits, regressions) = (counted(self.edits.len(), "edit"), with(Before::Passed));
        let mut summary = match (self.edits.is_empty(), self.written) {
            (true, _) => "No edits".to_owned(),
            (false, true) => format!("{edits} written"),
            (false, false) => format!("{edits} proposed; use --write to apply"),
        };
        if !regressions.is_empty() {
            summary = format!("{}; {summary}", counted(regressions.len(), "regression"));
        }
        let is_in_doubt =
            |failure: &&NewFailure| failure.is_added && failure.alone == Some(Alone::Passed);
        if let count @ 1.. = self.failures.iter().filter(is_in_doubt).count() {
            summary = format!("{} passed alone; {summary}", counted(count, "listed failure"));
        }
        let hidden: usize = self.failures.iter().filter_map(|failure| failure.hidden_tests).sum();
        if hidden > 0 {
            summary = format!("Import errors hide {}; {summary}", counted(hidden, "test"));
        }
        let mut page = Page::in_order(summary);
        page.list("Regressions: tests that passed before", regressions.into_iter().map(regression));
        for (before, title) in [
            (Before::Absent, "New tests that fail"),
            (Before::NeverPassed, "Unlisted failures of tests that never passed"),
            (Before::Unknown, "Failures with no earlier run to compare with"),
        ] {
            let failures = with(before);
            page.add(ListKind::Note, &format!("{title} ({})", failures.len()), by_error(&failures));
        }
        add_parallel(&mut page, &self.failures);
        if !self.edits.is_empty() {
            let totals = self
                .totals
                .iter()
                .map(|(action, count)| vec![action.replace('_', " "), count.to_string()]);
            page.table(&["Edit", "Count"], totals);
        }
        let versions = self
            .versions
            .iter()
            .map(|change| format!("{}: {} -> {}", change.fact, change.from, change.to));
        page.list("Versions that changed", versions);
        if !self.edits.is_empty() {
            add_comparison(&mut page, &self.effect);
            let unskipped =
                self.effect.changes.iter().filter(|change| change.from == Status::Skipped);
            page.list(
                "No longer skipped, so the last run lacks them and the next will have them",
                unskipped.map(|test| {
                    test_name(test.suite.as_deref(), test.variant.as_deref(), &test.id)
                }),
            );
            page.list("Edits", self.edits.iter().map(Edit::to_string));
            page.blocks.push(Block::Diff(self.diff.clone()));
        }
        page.list(
            "Edits that need --prune or --narrow",
            self.proposals.iter().map(Edit::to_string),
        );
        page.list("Not changed", &self.notes);
        page
    }
}

fn name(failure: &NewFailure) -> String {
    let name = test_name(failure.suite.as_deref(), failure.variant.as_deref(), &failure.id);
    if failure.is_added { name } else { format!("{name} (not added)") }
}

/// A test that only collides with another needs a lock, and not an entry.
fn add_parallel(page: &mut Page, failures: &[NewFailure]) {
    let item = |(alone, subject): (Alone, &str)| {
        let tests: Vec<_> =
            failures.iter().filter(|failure| failure.alone == Some(alone)).collect();
        let names = tests.iter().take(TESTS_PER_ERROR).map(|failure| name(failure));
        Some(Item {
            members: names.chain(more(tests.len(), TESTS_PER_ERROR)).collect(),
            command: order_command(&tests.first()?.id).filter(|_| alone != Alone::Failed),
            ..subject.into()
        })
    };
    let groups = [
        (Alone::Passed, "passed alone on the same code, so another test may be the cause"),
        (Alone::NotSeen, "not seen alone, so another test may be the cause"),
        (Alone::Failed, "seen to fail alone too"),
    ];
    let items = groups.into_iter().filter_map(item).collect();
    page.add(ListKind::Note, "Failures from a parallel run", items);
}

fn regression(failure: &NewFailure) -> Item {
    let mut details = vec![short_line(&failure.signature.to_string())];
    details.extend(failure.last_pass.iter().map(|pass| {
        let subject = match failure.hidden_tests {
            Some(count) => format!("it hides {}, and some", counted(count, "test")),
            None => "it".into(),
        };
        let commit = pass.commit.as_ref().map(|commit| format!(", at {}", short_hash(commit)));
        let flaky = if failure.is_flaky { "; it fails only at times" } else { "" };
        format!(
            "{subject} last passed on {}{}{flaky}",
            pass.time.date_naive(),
            commit.unwrap_or_default()
        )
    }));
    details.extend(failure.bare_entry.iter().map(|entry| {
        format!(
            "an entry for any failure hid this; check that its cause still holds: {}",
            describe(entry)
        )
    }));
    Item::new(name(failure), details)
}

fn by_error(failures: &[&NewFailure]) -> Vec<Item> {
    let mut groups: IndexMap<_, Vec<_>> = IndexMap::new();
    failures
        .iter()
        .for_each(|failure| groups.entry(&failure.signature).or_default().push(*failure));
    groups.sort_by(|_, a, _, b| b.len().cmp(&a.len()));
    let item = |(signature, tests): (&_, Vec<&NewFailure>)| {
        let names = tests.iter().take(TESTS_PER_ERROR).map(|failure| name(failure));
        Item {
            members: names.chain(more(tests.len(), TESTS_PER_ERROR)).collect(),
            ..short_line(&format!("{signature}")).into()
        }
    };
    groups.into_iter().map(item).collect()
}
