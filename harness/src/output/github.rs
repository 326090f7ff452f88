//! The step summary and the annotations of GitHub Actions.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::console::warn;
use super::page::{Block, Item, ListKind, Page, short_line};
use super::{Render, markdown};
use harness_triage::error::{At, Result};
use harness_triage::evaluate::{TriageReport, Verdict};
use harness_triage::text::{counted, printable, shortened};

const SUMMARY_VARIABLE: &str = "GITHUB_STEP_SUMMARY";
/// GitHub drops a larger summary entirely, including what the step's other commands wrote.
const SUMMARY_BYTES: u64 = 1 << 20;
/// GitHub shows this many errors per step, and as many warnings. It silently drops the rest.
const PER_LEVEL: usize = 10;
/// GitHub truncates a message at 4,096 UTF-16 units.
const MESSAGE_CHARACTERS: usize = 2000;
const NAMES_SHOWN: usize = 10;

pub fn publish(report: &TriageReport) {
    let page = report.page();
    let _ = std::io::stderr().write_all(annotations(&page, report.verdict()).as_bytes());
    let appended = match std::env::var_os(SUMMARY_VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => append(Path::new(&path), &page),
        None => Err(error!(Io, "{SUMMARY_VARIABLE} is not set")),
    };
    appended.unwrap_or_else(|error| warn("the step summary lacks the verdict", &error));
}

fn append(path: &Path, page: &Page) -> Result<()> {
    let mut file = File::options().append(true).create(true).open(path).at(path)?;
    let used = file.metadata().at(path)?.len();
    // The existing summary may end mid-line, or in an HTML block that only an empty line ends.
    let separator = if used == 0 { "" } else { "\n\n" };
    let room = SUMMARY_BYTES.saturating_sub(used + separator.len() as u64) as usize;
    match markdown::within(page, room.min(markdown::COMMENT_BYTES)) {
        text if text.len() > room => Err("it is at GitHub's limit of 1 MiB").at(path),
        text => file.write_all((separator.to_owned() + &text).as_bytes()).at(path),
    }
}

/// Returns one workflow command per line, with the verdict first.
fn annotations(page: &Page, verdict: Verdict) -> String {
    let (mut reasons, mut groups, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for block in page.urgent_first() {
        let Block::List { kind, title, items } = block else { continue };
        let subjects = || first_lines(items.iter().map(|item| &item.subject));
        match kind {
            ListKind::Background => {}
            ListKind::UnexpectedFailures => groups.extend(items.iter().map(failure_annotation)),
            ListKind::Errors => reasons.push(workflow_command("error", title, &subjects())),
            ListKind::Note => warnings.push(workflow_command("warning", title, &subjects())),
        }
    }
    // The verdict itself is one annotation.
    let (mut errors, max_errors) = ([reasons, groups].concat(), PER_LEVEL - 1);
    let mut summary = vec![page.summary.clone()];
    if errors.len() > max_errors || warnings.len() > PER_LEVEL {
        let limit = counted(PER_LEVEL, "annotation");
        summary.push(format!("GitHub shows {limit} of a kind. The step's summary has more."));
    }
    errors.truncate(max_errors);
    warnings.truncate(PER_LEVEL);
    let level = if verdict == Verdict::Passed { "notice" } else { "error" };
    workflow_command(level, "Verdict", &summary) + &errors.concat() + &warnings.concat()
}

fn failure_annotation(item: &Item) -> String {
    let mut lines = vec![short_line(&item.subject)];
    lines.extend(first_lines(item.members.iter()));
    lines.extend(item.details.iter().chain(&item.command).cloned());
    workflow_command("error", "Unexpected failure", &lines)
}

fn first_lines<'a>(lines: impl ExactSizeIterator<Item = &'a String>) -> Vec<String> {
    let rest = (lines.len() > NAMES_SHOWN).then(|| "and more".to_owned());
    lines.take(NAMES_SHOWN).map(|line| short_line(line)).chain(rest).collect()
}

fn workflow_command(level: &str, title: &str, lines: &[String]) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\n', "%0A");
    let title = data(title).replace(':', "%3A").replace(',', "%2C");
    let message = lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n");
    format!("::{level} title={title}::{}\n", data(&shortened(&message, MESSAGE_CHARACTERS)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::output::samples::pages;

    proptest! {
        #![proptest_config(crate::seeded(40))]

        #[test]
        fn each_line_is_one_of_our_commands_within_the_limits(page in pages()) {
            let text = annotations(&page, Verdict::Failed);
            let mut levels = Vec::new();
            for line in text.split_terminator(['\n', '\r']) {
                let (level, rest) = line.split_once(" title=").unwrap();
                let (title, message) = rest.split_once("::").unwrap();
                let message = message.replace("%0A", "\n");
                prop_assert!(!title.contains([',', ':']) && !line.contains("##["));
                prop_assert_eq!(message.matches('%').count(), message.matches("%25").count());
                prop_assert!(message.replace("%25", "%").encode_utf16().count() <= 4096);
                levels.push(level);
            }
            let count = |wanted| levels.iter().filter(|level| **level == wanted).count();
            prop_assert!((1..=10).contains(&count("::error")) && count("::warning") <= 10);
            prop_assert_eq!(count("::error") + count("::warning"), levels.len());
        }
    }
}
