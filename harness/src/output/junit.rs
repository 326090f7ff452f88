//! Writes a verdict as JUnit XML for a CI service's test viewer. Known failures appear as skipped,
//! so each suite has a property that stops the harness from reading the file as a run.

use std::io::Write;
use std::time::Duration;

use indexmap::IndexMap;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::page::words;
use super::pages::stability::remarks_on;
use super::pages::verdict::{describe, origin_tag};
use crate::store::junit::{NOT_RUN, property, recorded, spelled_out as xml_line};
use harness_triage::error::Result;
use harness_triage::evaluate::{Status, TriageReport, TriagedTest};
use harness_triage::model::{Failure, Kind, Outcome};

/// The suite and class name of the cases that are not tests.
const HARNESS_NAME: &str = "harness";
/// GitLab refuses a file of 30 MB.
const FILE_BYTES: usize = 28_000_000;
/// An upper bound for a case's tags, attribute names and indentation.
const MARKUP_BYTES: usize = 120;
/// The minimum and maximum budget for a case's message and text together.
const TEXT_BYTES: (usize, usize) = (400, 17 << 10);
const MESSAGE_BYTES: usize = 1 << 10;

pub fn write_for_viewers(out: &mut impl Write, report: &TriageReport) -> Result<()> {
    let (shown, budget) = select_tests(report);
    let mut suites = IndexMap::new();
    for tests in shown.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
        let name = tests[0].suite.label().unwrap_or_else(|| tests[0].suite.source.clone());
        let suite = suites.entry(name).or_insert_with_key(|name| viewer_suite(name));
        suite.add_test_cases(tests.iter().map(|test| case(test, report.allows(test), budget)));
    }
    let mut xml = Report::new(HARNESS_NAME);
    let run_level = run_level_cases(report, report.tests.len() - shown.len(), budget);
    if !run_level.is_empty() {
        let mut suite = viewer_suite(HARNESS_NAME);
        suite.add_test_cases(run_level);
        xml.add_test_suite(suite);
    }
    xml.add_test_suites(suites.into_values());
    xml.serialize(out).map_err(|error| error!(Io, "{error}").caused_by(error))
}

/// Returns the tests that fit in the file, preferring red ones, and each test's text budget.
fn select_tests<'a>(report: &'a TriageReport<'a>) -> (Vec<&'a TriagedTest<'a>>, usize) {
    let priority = |test: &TriagedTest| match test.status {
        Status::Unexpected | Status::NotRun => 0,
        Status::Known | Status::Flaky | Status::Skipped => 1,
        Status::Passed | Status::NowPassing => 2,
    };
    let (min_text, max_text) = TEXT_BYTES;
    let (tests, mut with_text) = (&report.tests, report.gaps.len());
    let mut left = FILE_BYTES.saturating_sub(with_text * (2 * MARKUP_BYTES + min_text));
    let mut is_shown = vec![false; tests.len()];
    for wanted in 0..3 {
        for (index, test) in tests.iter().enumerate().filter(|(_, test)| priority(test) == wanted) {
            let properties = test.properties().iter();
            let properties = properties
                .map(|(name, value)| MARKUP_BYTES + escaped_size(name) + escaped_size(value));
            let names =
                MARKUP_BYTES + escaped_size(&test.id.name) + escaped_size(&test.id.classname);
            let has_remark = test.origin.is_some() || test.failure_rate().is_some();
            let text = usize::from(wanted < 2) * (MARKUP_BYTES + min_text)
                + usize::from(has_remark) * MARKUP_BYTES;
            if let Some(rest) = left.checked_sub(names + text + properties.sum::<usize>()) {
                (left, is_shown[index]) = (rest, true);
                with_text +=
                    usize::from(wanted == 0 || test.failure.is_some() || is_long_skip(test));
            }
        }
    }
    let shown = tests.iter().zip(is_shown).filter_map(|(test, is_shown)| is_shown.then_some(test));
    (shown.collect(), max_text.min(min_text + left / with_text.max(1)))
}

fn is_long_skip(test: &TriagedTest) -> bool {
    matches!(&test.result.outcome, Outcome::Skipped(reason) if escaped_size(reason) > TEXT_BYTES.0)
}

fn viewer_suite(name: &str) -> TestSuite {
    let mut suite = TestSuite::new(xml_line(name));
    suite.add_property((property::FORMAT, property::FOR_VIEWERS));
    suite
}

/// Cases for gaps, denials and the like, since a verdict can be red without a red test.
fn run_level_cases(report: &TriageReport, omitted: usize, budget: usize) -> Vec<TestCase> {
    let red = || TestCaseStatus::non_success(NonSuccessKind::Error);
    let run_case = |name: String, mut status: TestCaseStatus, why: &str| {
        status.set_message(message(why, budget)).set_description(text(why, budget));
        let mut case = TestCase::new(xml_line(&name), status);
        case.set_classname(HARNESS_NAME);
        case
    };
    let gaps = (1..)
        .zip(&*report.gaps)
        .map(|(n, gap)| run_case(format!("no proof {n}"), red(), &gap.message));
    let denied = report.denied.iter().map(words).map(|what| {
        run_case(format!("denied: {what}"), red(), &format!("--deny {what} fails this run"))
    });
    let left_out = report.left_out.iter().map(|left| {
        run_case(format!("left out: {}", left.suite), TestCaseStatus::skipped(), &left.reason)
    });
    let skip = report.gate.as_ref().and_then(|gate| gate.skip.as_ref());
    let skip = skip
        .map(|skip| run_case("skipped on request".into(), TestCaseStatus::skipped(), &skip.reason));
    let omitted = (omitted > 0).then(|| {
        let why = format!("this file has no room for {omitted} more tests");
        run_case("tests not shown".into(), TestCaseStatus::skipped(), &why)
    });
    gaps.chain(denied).chain(left_out).chain(skip).chain(omitted).collect()
}

fn case(test: &TriagedTest, is_allowed: bool, budget: usize) -> TestCase {
    let name = if test.id.name.is_empty() { "(nameless)" } else { &test.id.name };
    let mut case = TestCase::new(xml_line(name), status(test, is_allowed, budget));
    case.set_classname(xml_line(&test.id.classname))
        .set_time(Duration::try_from_secs_f64(test.result.seconds).unwrap_or_default())
        .add_properties(recorded(test.properties()))
        .add_properties(test.origin.map(words).as_deref().map(|word| (property::ORIGIN, word)));
    if let (Status::Flaky, Some(failure)) = (test.status, test.failure) {
        let first_failure = message(&failure.message, budget);
        let how = if test.needed_fresh_worker() { "only in a fresh worker" } else { "on a retry" };
        case.set_system_out(format!("passed {how}, after: {first_failure}"));
    } else if let (Some(rate), false) = (test.failure_rate(), test.status == Status::Unexpected) {
        case.set_system_out(rate.to_string());
    }
    case
}

fn status(test: &TriagedTest, is_allowed: bool, budget: usize) -> TestCaseStatus {
    let failure_message = test.failure.map_or("", |failure| &failure.message);
    let (mut status, why) = match test.status {
        Status::Passed | Status::NowPassing | Status::Flaky => return TestCaseStatus::success(),
        Status::Skipped if test.is_skipped_by_list() => {
            let reason = test.rule.map(|rule| describe(&rule.into())).unwrap_or_default();
            (TestCaseStatus::skipped(), format!("skipped by the list, for {reason}"))
        }
        Status::Skipped => match &test.result.outcome {
            Outcome::Skipped(reason) => (TestCaseStatus::skipped(), reason.to_string()),
            _ => (TestCaseStatus::skipped(), String::new()),
        },
        Status::Known => {
            let category = test.rule.map_or("", |rule| &rule.entry.category);
            (
                TestCaseStatus::skipped(),
                format!("known failure ({category}): {}", failure_message.trim()),
            )
        }
        Status::NotRun => {
            let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
            status.set_type(NOT_RUN);
            let cause = test.cause().map(|id| format!(", because {id} failed"));
            (status, format!("not run{}", cause.unwrap_or_default()))
        }
        Status::Unexpected => {
            let why = origin_tag(test.origin) + failure_message.trim_start();
            match is_allowed {
                true => (TestCaseStatus::skipped(), format!("allowed failure: {why}")),
                false => (unexpected(test, budget), why),
            }
        }
    };
    status.set_message(message(&why, budget));
    status
}

fn unexpected(test: &TriagedTest, budget: usize) -> TestCaseStatus {
    let kind = test.failure.map_or(Kind::Failure, |failure| failure.kind);
    let mut status = TestCaseStatus::non_success(match kind {
        Kind::Error => NonSuccessKind::Error,
        _ => NonSuccessKind::Failure,
    });
    // Some viewers show only the text.
    let full_text = |failure: &Failure| match failure.text.contains(&*failure.message) {
        true => failure.text.to_string(),
        false => format!("{}\n{}", failure.message, failure.text),
    };
    let parts = test.result.outcome.failure().into_iter().flat_map(Failure::parts).map(full_text);
    let log = test.log().map(|log| format!("the log is {log}, in the run directory"));
    let remarks = remarks_on(test).chain(test.objections().iter().cloned());
    let paragraphs: Vec<_> = remarks.chain(parts).chain(log).collect();
    status.set_type(kind.name()).set_description(text(&paragraphs.join("\n\n"), budget));
    status
}

/// The most bytes that a character takes in the file.
fn escaped_width(character: char) -> usize {
    match character {
        '<' | '>' | '&' | '"' | '\'' | '\t' => 6,
        '\n' | ' '..='~' => 1,
        _ if character.is_alphanumeric() => character.len_utf8(),
        _ => 8,
    }
}

fn escaped_size(text: &str) -> usize {
    text.chars().map(escaped_width).sum()
}

/// The UTF-8 length of the longest prefix of `characters` that fits `budget` once escaped.
fn fitting_bytes(characters: impl Iterator<Item = char>, budget: usize) -> usize {
    let within = |left: &mut usize, character| {
        *left = left.checked_sub(escaped_width(character))?;
        Some(character.len_utf8())
    };
    characters.scan(budget, within).sum()
}

fn message_budget(budget: usize) -> usize {
    MESSAGE_BYTES.min(budget / 2)
}

fn message(text: &str, budget: usize) -> String {
    let first = text.trim_start().lines().next().unwrap_or_default();
    match fitting_bytes(first.chars(), message_budget(budget)) {
        end if end < first.len() => xml_line(&first[..end]) + "...",
        _ => xml_line(first),
    }
}

/// A long text keeps its start and its end.
fn text(whole: &str, budget: usize) -> String {
    let lines = |text: &str| text.lines().map(xml_line).collect::<Vec<_>>().join("\n");
    let half = (budget - message_budget(budget)) / 2;
    let (from, to) = (
        fitting_bytes(whole.chars(), half),
        whole.len() - fitting_bytes(whole.chars().rev(), half),
    );
    if to <= from {
        return lines(whole);
    }
    let (start, end) = (lines(&whole[..from]), lines(&whole[to..]));
    format!("{start}\n[{} bytes are left out]\n{end}", to - from)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn only_characters_of_xml_are_written(
            piece in r"[\x00-\x20\x7f-\x9f\u{fffd}-\u{10000}a]{0,12}",
            times in prop_oneof![4 => Just(1), 1 => 1..3000usize],
        ) {
            let is_xml = |c| matches!(c, '\n' | ' '..='\u{fffd}' | '\u{10000}'..);
            let given = piece.repeat(times);
            for written in [xml_line(&given), message(&given, 400), text(&given, 400)] {
                prop_assert!(written.chars().all(is_xml));
            }
        }
    }
}
