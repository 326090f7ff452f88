//! The page of `timeouts`.

use crate::commands::timeouts::{Limit, SuiteAdvice, TimeoutAdvice};
use crate::output::Render;
use crate::output::page::{Block, Item, Page, duration, test_name};
use harness_triage::text::counted;

impl Render for TimeoutAdvice {
    fn page(&self) -> Page {
        let summary = format!("Timeouts for {}", counted(self.suites.len(), "suite"));
        let mut page = Page { summary, is_in_order: true, ..Page::default() };
        let rows = self.suites.iter().flat_map(|suite| {
            suite.by_gpus.iter().map(|row| {
                let (gpus, runs) = (row.pass.gpus.to_string(), row.runs.to_string());
                vec![
                    name(suite),
                    gpus,
                    runs,
                    row.pass.id.to_string(),
                    duration(row.pass.seconds),
                    duration(row.limit),
                ]
            })
        });
        let header = vec!["Suite", "GPUs", "Runs", "Slowest pass", "Took", "Limit"];
        page.blocks.push(Block::Table { header, rows: rows.collect() });
        let unknown = self.suites.iter().flat_map(|suite| {
            suite.unknown.iter().map(|test| {
                let name = test_name(suite.suite.as_deref(), None, &test.id);
                format!(
                    "{name}: stopped after {} on {}",
                    duration(test.seconds),
                    counted(test.gpus as usize, "GPU")
                )
            })
        });
        page.list("Timed out and never passed there, so no limit allows for them", unknown);
        page.titled("For harness.toml".into(), self.suites.iter().filter_map(settings).collect());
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
    Some(Item { details, ..name(suite).into() })
}
