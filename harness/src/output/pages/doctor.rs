//! The page of `doctor`.

use crate::commands::doctor::Diagnosis;
use crate::output::Render;
use crate::output::page::Page;
use harness_triage::text::counted;

impl Render for Diagnosis {
    fn page(&self) -> Page {
        let summary = match self.missing.len() {
            0 => "Nothing is missing".to_owned(),
            count => format!("{} to put right", counted(count, "thing")),
        };
        let mut page = Page { summary, ..Page::default() };
        for (title, lines) in
            [("In place", &self.in_place), ("Notes", &self.notes), ("Missing", &self.missing)]
        {
            page.list(title, lines.iter().map(String::as_str));
        }
        page
    }
}
