//! The page of `diff`.

use indicatif::BinaryBytes;

use crate::commands::diff::{Blame, Blamed, Change, ChangeKind, Diff, State, Subject};
use crate::output::Render;
use crate::output::page::{Item, Page, duration, tally, test_name, verdict_word, words};
use harness_triage::evaluate::Verdict;
use harness_triage::model::label;

impl Render for Diff {
    fn page(&self) -> Page {
        let mut summary =
            tally(self.counts.iter().map(|(class, count)| (*count, words(class))), "no changes");
        if !self.failing_alike.is_empty() {
            summary += &format!("; {} failing alike", self.failing_alike.len());
        }
        if let Some(Blame { ours, theirs, both, undecided }) = &self.failures {
            summary = format!(
                "Failures: {} ours, {} theirs, {} both",
                ours.len(),
                theirs.len(),
                both.len()
            );
            if !undecided.is_empty() {
                summary += &format!(", {} undecided", undecided.len());
            }
        }
        if self.is_gate || self.verdict != Verdict::Passed {
            summary += &format!(" -> {}", verdict_word(self.verdict));
        }
        let mut page = Page { summary, ..Page::default() };
        // Whose a failure is says the same, and libraries differ in speed and output as a rule.
        let is_told = |class: ChangeKind| {
            self.failures.is_none()
                || self.denied.contains(&class)
                || matches!(
                    class,
                    ChangeKind::NewlyFlaky | ChangeKind::NewlySkipped | ChangeKind::Removed
                )
        };
        let classes = self.changes.chunk_by(|a, b| a.change == b.change);
        for changes in classes.rev().filter(|changes| is_told(changes[0].change)) {
            let mut title = format!("{} ({})", words(changes[0].change), changes.len());
            title[..1].make_ascii_uppercase();
            page.titled(title, changes.iter().map(item).collect());
        }
        if let Some(Blame { ours, theirs, both, undecided }) = &self.failures {
            page.list("Theirs: failing in the first run only", theirs.iter().map(blamed));
            page.list("Both: failing in each run", both.iter().map(blamed));
            page.list(
                "Undecided: failing in one run, and not run in the other",
                undecided.iter().map(blamed),
            );
            page.list("Ours: failing in the second run only", ours.iter().map(blamed));
        }
        page.gaps(&self.gaps);
        page.list("Denied", self.denied.iter().map(|class| words(class).replace(' ', "-")));
        page
    }
}

fn name_of(Subject { suite, variant, id }: &Subject) -> String {
    match id {
        Some(id) => test_name(suite.as_deref(), variant.as_deref(), id),
        None => format!(
            "all of {} together",
            label(suite.as_deref().unwrap_or("the tests"), variant.as_deref())
        ),
    }
}

fn blamed(Blamed { subject, theirs, ours }: &Blamed) -> Item {
    let mut item = Item::from(name_of(subject));
    let [theirs, ours] =
        [theirs, ours].map(|state| state.as_ref().map_or(&[][..], |state| &state.signatures));
    let sides = if theirs == ours {
        vec![("both", ours)]
    } else {
        vec![("theirs", theirs), ("ours", ours)]
    };
    for (whose, signatures) in sides {
        item.details.extend(signatures.iter().map(|signature| format!("{whose}: {signature}")));
    }
    item
}

fn item(Change { change, subject, before, after }: &Change) -> Item {
    let name = name_of(subject);
    let show = |state: &Option<State>| match (state, change) {
        (None, _) => "absent".to_owned(),
        (Some(state), ChangeKind::MuchSlower) => duration(state.seconds),
        (Some(state), ChangeKind::MuchMoreOutput) => BinaryBytes(state.output_bytes).to_string(),
        (Some(state), _) => state.outcome.map(words).unwrap_or_default(),
    };
    let mut item = Item::from(format!("{name}: {} -> {}", show(before), show(after)));
    if matches!(
        change,
        ChangeKind::NewlyFailing | ChangeKind::FailingDifferently | ChangeKind::NewlyFlaky
    ) {
        for (when, state) in [("was", before), ("now", after)] {
            let signatures = state.iter().flat_map(|state| &state.signatures);
            item.details.extend(signatures.map(|signature| format!("{when} {signature}")));
        }
    }
    item
}
