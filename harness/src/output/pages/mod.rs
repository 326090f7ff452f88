//! Builds the page of each command's result. The short ones are here.

mod diff;
mod gate;
mod history;
mod import;
mod perf;
mod timeouts;
pub mod verdict;

use super::Render;
use super::page::{Block, Page, duration, test_name};
use crate::commands::doctor::Diagnosis;
use crate::commands::update::{Edit, Update};
use crate::runner::TestList;
use harness_triage::text::counted;

impl Render for Diagnosis {
    fn page(&self) -> Page {
        let summary = match self.missing.len() {
            0 => "Nothing is missing".to_owned(),
            count => format!("{} to fix", counted(count, "thing")),
        };
        let mut page = Page::new(summary);
        page.list("Found", &self.in_place);
        page.list("Notes", &self.notes);
        page.list("Missing", &self.missing);
        page
    }
}

impl Render for TestList {
    fn page(&self) -> Page {
        let mut page = Page::new(counted(self.tests.len(), "test"));
        let tests = self.tests.iter().map(|test| {
            let name = test_name(Some(&test.suite), test.variant.as_deref(), &test.id);
            let gpus = match test.gpus {
                Some(0) => String::new(),
                Some(count) => format!(", {}", counted(count, "GPU")),
                None => ", too few GPUs".to_owned(),
            };
            format!("{name} (up to {}{gpus})", duration(test.timeout))
        });
        page.list("Tests", tests);
        page.left_out(self.left_out.iter());
        page.list("Warnings", &self.warnings);
        page.gaps(&self.gaps);
        page
    }
}

/// The part before the diff is fit for a commit message.
impl Render for Update {
    fn page(&self) -> Page {
        let edits = counted(self.edits.len(), "edit");
        let summary = match (self.edits.is_empty(), self.written) {
            (true, _) => "No edits".to_owned(),
            (false, true) => format!("{edits} written"),
            (false, false) => format!("{edits} proposed; use --write to apply"),
        };
        let mut page = Page::in_order(summary);
        page.list("Edits", self.edits.iter().map(Edit::to_string));
        if !self.edits.is_empty() {
            verdict::add_comparison(&mut page, &self.effect);
            page.blocks.push(Block::Diff(self.diff.clone()));
        }
        let proposals = self.proposals.iter().map(Edit::to_string);
        page.list("Edits that need --prune or --narrow", proposals);
        page.list("Not changed", &self.notes);
        page
    }
}
