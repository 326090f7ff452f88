//! The page of `diff`.

use indicatif::BinaryBytes;

use crate::commands::diff::ChangeKind::{self, *};
use crate::commands::diff::{AttributedTest, Attribution, Change, Diff, State, Subject};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, duration, tally, test_name, verdict_word, words};
use harness_triage::evaluate::Verdict;
use harness_triage::model::label;

impl Render for Diff {
    fn page(&self) -> Page {
        let mut summary =
            tally(self.counts.iter().map(|(kind, count)| (*count, words(kind))), "no changes");
        if !self.failing_alike.is_empty() {
            summary += &format!("; {} failing the same way in both runs", self.failing_alike.len());
        }
        if let Some(Attribution { ours, theirs, both, undecided }) = &self.failures {
            let [ours, theirs, both] = [ours, theirs, both].map(Vec::len);
            summary = format!("Failures: {ours} ours, {theirs} theirs, {both} both");
            if !undecided.is_empty() {
                summary += &format!(", {} undecided", undecided.len());
            }
        }
        if self.is_gate || self.verdict != Verdict::Passed {
            summary += &format!(" -> {}", verdict_word(self.verdict));
        }
        let mut page = Page::new(summary);
        // In a comparison of libraries, the attribution lists already show the failures, and differences
        // in speed and output are normal.
        let is_shown = |kind: ChangeKind| {
            self.failures.is_none()
                || self.denied.contains(&kind)
                || matches!(kind, NewlyFlaky | NewlySkipped | Removed)
        };
        let by_kind = self.changes.chunk_by(|a, b| a.change == b.change);
        for changes in by_kind.rev().filter(|changes| is_shown(changes[0].change)) {
            let mut title = format!("{} ({})", words(changes[0].change), changes.len());
            title[..1].make_ascii_uppercase();
            page.add(ListKind::Note, &title, changes.iter().map(item).collect());
        }
        if let Some(Attribution { ours, theirs, both, undecided }) = &self.failures {
            page.list("Theirs: failing in the first run only", theirs.iter().map(attributed));
            page.list("Both: failing in each run", both.iter().map(attributed));
            let undecided = undecided.iter().map(attributed);
            page.list("Undecided: failing in one run, and not run in the other", undecided);
            page.list("Ours: failing in the second run only", ours.iter().map(attributed));
        }
        page.gaps(&self.gaps);
        let denied = self.denied.iter().map(|kind| words(kind).replace(' ', "-"));
        page.list("Forbidden by --deny", denied);
        page
    }
}

fn name_of(Subject { suite, variant, id }: &Subject) -> String {
    let (suite, variant) = (suite.as_deref(), variant.as_deref());
    match id {
        Some(id) => test_name(suite, variant, id),
        None => format!("all of {} together", label(suite.unwrap_or("the tests"), variant)),
    }
}

fn attributed(AttributedTest { subject, theirs, ours }: &AttributedTest) -> Item {
    let mut item = Item::from(name_of(subject));
    let [theirs, ours] =
        [theirs, ours].map(|state| state.as_ref().map_or(&[][..], |state| &state.signatures));
    let sides: &[_] =
        if theirs == ours { &[("both", ours)] } else { &[("theirs", theirs), ("ours", ours)] };
    for (side, signatures) in sides {
        item.details.extend(signatures.iter().map(|signature| format!("{side}: {signature}")));
    }
    item
}

fn item(Change { change, subject, before, after }: &Change) -> Item {
    let name = name_of(subject);
    let show = |state: &Option<State>| match (state, change) {
        (None, _) => "absent".to_owned(),
        (Some(state), MuchSlower) => duration(state.seconds),
        (Some(state), MuchMoreOutput) => BinaryBytes(state.output_bytes).to_string(),
        (Some(state), _) => state.outcome.map(words).unwrap_or_default(),
    };
    let mut item = Item::from(format!("{name}: {} -> {}", show(before), show(after)));
    if matches!(change, NewlyFailing | FailingDifferently | NewlyFlaky) {
        for (when, state) in [("was", before), ("now", after)] {
            let signatures = state.iter().flat_map(|state| &state.signatures);
            item.details.extend(signatures.map(|signature| format!("{when} {signature}")));
        }
    }
    item
}
