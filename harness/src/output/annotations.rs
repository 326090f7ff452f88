//! A verdict as annotations of GitHub Actions.

use super::page::{Block, Item, Page, short_line};
use harness_triage::evaluate::Verdict;
use harness_triage::text::{counted, printable, shortened};

/// GitHub shows this many errors of a step, and as many warnings. It drops the rest in silence.
const PER_LEVEL: usize = 10;
/// It cuts a message at 4,096 UTF-16 units.
const MESSAGE_CHARACTERS: usize = 2000;
const NAMES_SHOWN: usize = 10;

/// One workflow command a line, with the verdict first.
pub fn annotations(page: &Page, verdict: Verdict) -> String {
    let (mut reasons, mut groups, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
    for block in page.urgent_first() {
        let Block::List { title, items } = block else { continue };
        let subjects = || first(items.iter().map(|item| &item.subject));
        match title.split([',', '(']).next().unwrap_or_default().trim_end() {
            "Known failures" => {}
            "Unexpected failures" => groups.extend(items.iter().map(group)),
            "No proof" | "Denied" => reasons.push(command("error", title, &subjects())),
            _ => warnings.push(command("warning", title, &subjects())),
        }
    }
    // The verdict takes one place.
    let (mut errors, places) = ([reasons, groups].concat(), PER_LEVEL - 1);
    let mut summary = vec![page.summary.clone()];
    if errors.len() > places || warnings.len() > PER_LEVEL {
        let limit = counted(PER_LEVEL, "annotation");
        summary.push(format!("GitHub shows {limit} of a kind. The step's summary has more."));
    }
    errors.truncate(places);
    warnings.truncate(PER_LEVEL);
    let level = if verdict == Verdict::Passed { "notice" } else { "error" };
    command(level, "Verdict", &summary) + &errors.concat() + &warnings.concat()
}

fn group(item: &Item) -> String {
    let mut lines = vec![short_line(&item.subject)];
    lines.extend(first(item.members.iter()));
    lines.extend(item.details.iter().chain(&item.command).cloned());
    command("error", "Unexpected failure", &lines)
}

fn first<'a>(lines: impl ExactSizeIterator<Item = &'a String>) -> Vec<String> {
    let rest = (lines.len() > NAMES_SHOWN).then(|| "and more".to_owned());
    lines.take(NAMES_SHOWN).map(|line| short_line(line)).chain(rest).collect()
}

fn command(level: &str, title: &str, lines: &[String]) -> String {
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
