//! The page of `timeouts`.

use crate::commands::timeouts::{Limit, SuiteAdvice, TimeoutAdvice};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, duration, test_name};
use harness_triage::text::counted;

impl Render for TimeoutAdvice {
    fn page(&self) -> Page {
        let summary = format!("Timeouts for {}", counted(self.suites.len(), "suite"));
        let mut page = Page::in_order(summary);
        let (mut rows, mut unknown) = (Vec::new(), Vec::new());
        for suite in &self.suites {
            for row in &suite.by_gpus {
                let (gpus, runs) = (row.pass.gpus.to_string(), row.runs.to_string());
                let (took, limit) = (duration(row.pass.seconds), duration(row.limit));
                rows.push(vec![name(suite), gpus, runs, row.pass.id.to_string(), took, limit]);
            }
            for test in &suite.unknown {
                let name = test_name(suite.suite.as_deref(), None, &test.id);
                let (took, gpus) = (duration(test.seconds), counted(test.gpus as usize, "GPU"));
                unknown.push(format!("{name}: stopped after {took} on {gpus}"));
            }
        }
        page.table(&["Suite", "GPUs", "Runs", "Slowest pass", "Took", "Limit"], rows);
        page.list("Ignored: timed out and never passed on that many GPUs", unknown);
        let settings = self.suites.iter().filter_map(settings).collect();
        page.add(ListKind::Note, "For harness.toml", settings);
        page
    }
}

fn name(suite: &SuiteAdvice) -> String {
    suite.suite.clone().unwrap_or("unnamed".into())
}

fn settings(suite: &SuiteAdvice) -> Option<Item> {
    let setting = |Limit { base, per_gpu }: &Limit| match *per_gpu > 0.0 {
        true => format!("timeout = {{ base = \"{base}s\", per_gpu = \"{per_gpu}s\" }}"),
        false => format!("timeout = \"{base}s\""),
    };
    let mut details = vec![setting(suite.timeout.as_ref()?)];
    for own in &suite.overrides {
        let tests = format!("tests = [{}]", serde_json::json!(own.id.to_string()));
        details.extend(["[[suite.override]]".to_owned(), tests, setting(&own.timeout)]);
    }
    Some(Item::new(name(suite), details))
}
