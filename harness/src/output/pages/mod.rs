//! Builds the page of each command's result. The short ones are here.

mod blame;
mod diff;
mod gate;
mod history;
mod import;
mod perf;
pub mod stability;
pub mod status;
mod timeouts;
mod update;
pub mod verdict;

use super::Render;
use super::page::{Page, duration, test_name};
use crate::commands::doctor::Diagnosis;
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
        let skipped = self.skipped_by_list.iter().map(|test| {
            (test_name(Some(&test.suite), test.variant.as_deref(), &test.id), &test.reason)
        });
        verdict::add_skipped(&mut page, skipped);
        page.left_out(self.left_out.iter());
        page.list("Warnings", &self.warnings);
        page.gaps(&self.gaps);
        page
    }
}
