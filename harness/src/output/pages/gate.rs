//! The page of `plan`, and the blocks that `gate` adds to a verdict's page.

use crate::commands::gate::{Plan, short_hash};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, short_line, verdict_word};
use harness_triage::evaluate::{Action, FewerTests, Gate};
use harness_triage::text::counted;

const REASON_LINES: usize = 10;
const DROPPED_TESTS: usize = 10;
const IN_NO_STAGE: &str = "Suites that no stage runs";

fn paragraph(text: &str, max_lines: usize) -> Vec<Item> {
    let mut lines = text.lines().take(max_lines).map(short_line);
    vec![Item::new(lines.next().unwrap_or_default(), lines)]
}

impl Render for Plan {
    fn page(&self) -> Page {
        let jobs = &self.matrix.include;
        let stages = counted(self.stages.len(), "stage");
        let (summary, title) = match self.action {
            Action::Run => (format!("Run {stages} in {}", counted(jobs.len(), "job")), ""),
            Action::Reuse => (format!("Reuse the latest run of {stages}"), ""),
            Action::Skip => ("Skip the check".into(), "Reason"),
            Action::Kill => ("Stop the runs".into(), ""),
            Action::Help => ("Nothing runs".into(), "Help"),
            Action::Wait => ("Nothing runs yet".into(), "Waiting"),
            Action::Refuse => ("Nothing runs".into(), "Refused"),
            Action::Ignore => ("Nothing runs".into(), "Ignored"),
        };
        let mut page = Page::in_order(summary);
        if let (Some(base), Some(_), "") = (&self.base, &self.merge, title) {
            page.summary += &format!(", as merged with {}", short_hash(base));
        }
        if !jobs.is_empty() {
            let rows = jobs.iter().map(|job| {
                let (stage, shard) = (job.stage.clone(), job.shard.to_string());
                vec![stage, shard, job.command.clone(), job.runs_on.join(", ")]
            });
            page.table(&["Stage", "Shard", "Command", "Runs on"], rows);
        }
        if let Some(message) = &self.message {
            page.add(ListKind::Note, title, paragraph(message, 100));
        }
        let narrowed = self.narrowed_by.iter().map(Item::from).collect();
        page.add(ListKind::Note, "This run cannot satisfy the check, because of", narrowed);
        page.list(IN_NO_STAGE, &self.suites_in_no_stage);
        page
    }
}

pub fn add(page: &mut Page, gate: &Gate) {
    if !gate.stages.is_empty() {
        let rows = gate.stages.iter().map(|stage| {
            let counts = [stage.counts.passed, stage.counts.unexpected, stage.counts.known];
            let commits: Vec<_> = stage.commits.iter().map(|commit| short_hash(commit)).collect();
            let run = match stage.commits.iter().any(|commit| *commit != gate.commit) {
                _ if commits.is_empty() => "missing".into(),
                _ if stage.is_outdated => "outdated: the files differ".into(),
                true => format!("earlier, of {}", commits.join(", ")),
                false if gate.uncommitted.is_empty() => "of this commit".into(),
                false => "of this checkout".into(),
            };
            let counts = counts.map(|count| count.to_string());
            [&[stage.name.clone(), run][..], &counts, &[verdict_word(stage.verdict)]].concat()
        });
        page.table(&["Stage", "Run", "Passed", "Unexpected", "Known", "Verdict"], rows);
    }
    let added = gate.added_entries.iter().flatten().map(|entry| {
        let how = if entry.is_new_key { "new" } else { "altered" };
        let excuses = counted(entry.excuses, "failure");
        let effect = match entry.skips {
            0 => format!("excuses {excuses}"),
            count => format!("keeps {} from starting", counted(count, "test")),
        };
        format!("{} ({}): {how}, and {effect} here", entry.key, entry.category)
    });
    page.list("Entries that this change itself adds to the list", added);
    let edit = gate.edits_config.then(|| "check that it tests no less than before".into());
    page.add(ListKind::Note, "This change edits the config", edit.into_iter().collect());
    let fewer = gate.fewer_tests.iter().map(|fewer| {
        let FewerTests { stage, ran, ran_on_base, dropped } = fewer;
        let details = dropped.iter().take(DROPPED_TESTS).map(|test| short_line(test));
        Item::new(format!("{stage}: {ran} now, {ran_on_base} on the target"), details)
    });
    page.list("Stages that run fewer tests than on the target", fewer);
    let uncompared = &gate.uncompared_stages;
    page.list("Stages with no run on the target to compare their tests with", uncompared);
    page.list(IN_NO_STAGE, &gate.suites_in_no_stage);
    page.list("This verdict is for uncommitted edits, not for the commit", &gate.uncommitted);
    if let Some(skip) = &gate.skip {
        let by = skip.by.as_ref().map(|by| format!("{by}: ")).unwrap_or_default();
        let reason = paragraph(&format!("{by}{}", skip.reason), REASON_LINES);
        page.add(ListKind::Note, "Skipped on request, with nothing tested", reason);
    }
}
