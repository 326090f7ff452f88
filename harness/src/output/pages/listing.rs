//! The page of `list`.

use crate::output::Render;
use crate::output::page::{Page, duration, test_name};
use crate::runner::TestList;
use harness_triage::text::counted;

impl Render for TestList {
    fn page(&self) -> Page {
        let mut page = Page { summary: counted(self.tests.len(), "test"), ..Page::default() };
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
        page.list("Warnings", self.warnings.iter().map(String::as_str));
        page.gaps(&self.gaps);
        page
    }
}
