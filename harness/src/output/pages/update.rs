//! The page of `update`. What comes before the diff is fit for a commit message.

use crate::commands::update::{Edit, Update};
use crate::output::Render;
use crate::output::page::{Block, Page};
use harness_triage::text::counted;

impl Render for Update {
    fn page(&self) -> Page {
        let edits = counted(self.edits.len(), "edit");
        let summary = match (self.edits.is_empty(), self.written) {
            (true, _) => "No edits".to_owned(),
            (false, true) => format!("{edits} written"),
            (false, false) => format!("{edits}, which --write applies"),
        };
        let mut page = Page { summary, is_in_order: true, ..Page::default() };
        page.list("Edits", self.edits.iter().map(Edit::to_string));
        if !self.edits.is_empty() {
            page.blocks
                .extend([super::verdict::table(&self.effect), Block::Diff(self.diff.clone())]);
        }
        page.list("Proposed, for --prune or --narrow", self.proposals.iter().map(Edit::to_string));
        page.list("Left as it is", &self.notes);
        page
    }
}
