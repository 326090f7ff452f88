//! The page of `diff`.

use indicatif::BinaryBytes;

use super::Shown;
use super::page::{Item, Page, duration, tally, test_name, verdict_word, words};
use crate::diff::{Change, Class, Diff, State, Subject};
use crate::model::label;
use crate::triage::Verdict;

impl Shown for Diff {
    fn page(&self) -> Page {
        let mut summary =
            tally(self.counts.iter().map(|(class, count)| (*count, words(class))), "no changes");
        if !self.failing_alike.is_empty() {
            summary += &format!("; {} failing alike", self.failing_alike.len());
        }
        if self.is_gate || self.verdict != Verdict::Passed {
            summary += &format!(" -> {}", verdict_word(self.verdict));
        }
        let mut page = Page { summary, ..Page::default() };
        for changes in self.changes.chunk_by(|a, b| a.change == b.change).rev() {
            let mut title = format!("{} ({})", words(changes[0].change), changes.len());
            title[..1].make_ascii_uppercase();
            page.titled(title, changes.iter().map(item).collect());
        }
        page.gaps(&self.gaps);
        page.list("Denied", self.denied.iter().map(|class| words(class).replace(' ', "-")));
        page
    }
}

fn item(
    Change { change, subject: Subject { suite, variant, id }, before, after }: &Change,
) -> Item {
    let name = match id {
        Some(id) => test_name(suite.as_deref(), variant.as_deref(), id),
        None => format!(
            "all of {} together",
            label(suite.as_deref().unwrap_or("the tests"), variant.as_deref())
        ),
    };
    let show = |state: &Option<State>| match (state, change) {
        (None, _) => "absent".to_owned(),
        (Some(state), Class::MuchSlower) => duration(state.seconds),
        (Some(state), Class::MuchMoreOutput) => BinaryBytes(state.output_bytes).to_string(),
        (Some(state), _) => state.outcome.map(words).unwrap_or_default(),
    };
    let mut item = Item::from(format!("{name}: {} -> {}", show(before), show(after)));
    if matches!(change, Class::NewlyFailing | Class::FailingDifferently | Class::NewlyFlaky) {
        for (when, state) in [("was", before), ("now", after)] {
            let signatures = state.iter().flat_map(|state| &state.signatures);
            item.details.extend(signatures.map(|signature| format!("{when} {signature}")));
        }
    }
    item
}
