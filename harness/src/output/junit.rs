//! A verdict as JUnit XML for a CI service's test viewer. Known failures are written as skipped, so
//! each suite has a mark that keeps the reader from taking it for a run.

use std::io::Write;
use std::time::Duration;

use indexmap::IndexMap;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::page::words;
use crate::store::junit::{NOT_RUN, property, recorded, spelled_out as line};
use harness_triage::error::Result;
use harness_triage::evaluate::{Status, TriageReport, TriagedTest};
use harness_triage::model::{Failure, Kind, Outcome};

/// The suite and the class of what belongs to no test.
const OURS: &str = "harness";
/// GitLab refuses a file of 30 MB.
const FILE_BYTES: usize = 28_000_000;
/// Of a case's tags, attributes' names and indentation, at most.
const MARKUP_BYTES: usize = 120;
/// The least and the most that a case gets for its message and text together.
const WORDS_BYTES: (usize, usize) = (400, 17 << 10);
const MESSAGE_BYTES: usize = 1 << 10;

pub fn write_for_viewers(out: &mut impl Write, report: &TriageReport) -> Result<()> {
    let (shown, room) = fit(report);
    let mut suites = IndexMap::new();
    for tests in shown.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
        let name = tests[0].suite.label().unwrap_or_else(|| tests[0].suite.source.clone());
        let suite = suites.entry(name).or_insert_with_key(|name| marked(name));
        suite.add_test_cases(tests.iter().map(|test| case(test, room)));
    }
    let mut xml = Report::new(OURS);
    let besides = besides_tests(report, report.tests.len() - shown.len(), room);
    if !besides.is_empty() {
        let mut suite = marked(OURS);
        suite.add_test_cases(besides);
        xml.add_test_suite(suite);
    }
    xml.add_test_suites(suites.into_values());
    xml.serialize(out).map_err(|error| error!(Io, "{error}").caused_by(error))
}

/// The tests that the file has room for, red ones first, and the bytes that each has for its words.
fn fit<'a>(report: &'a TriageReport<'a>) -> (Vec<&'a TriagedTest<'a>>, usize) {
    let rank = |test: &TriagedTest| match test.status {
        Status::Unexpected | Status::NotRun => 0,
        Status::Known | Status::Flaky | Status::Skipped => 1,
        Status::Passed | Status::NowPassing => 2,
    };
    let (least, most) = WORDS_BYTES;
    let (tests, mut wordy) = (&report.tests, report.gaps.len());
    let mut left = FILE_BYTES.saturating_sub(wordy * (2 * MARKUP_BYTES + least));
    let mut is_shown = vec![false; tests.len()];
    for wanted in 0..3 {
        for (place, test) in tests.iter().enumerate().filter(|(_, test)| rank(test) == wanted) {
            let properties = test.properties().iter();
            let properties =
                properties.map(|(name, value)| MARKUP_BYTES + size(name) + size(value));
            let names = MARKUP_BYTES + size(&test.id.name) + size(&test.id.classname);
            let words = if wanted < 2 { MARKUP_BYTES + least } else { 0 };
            if let Some(rest) = left.checked_sub(names + words + properties.sum::<usize>()) {
                (left, is_shown[place]) = (rest, true);
                wordy += usize::from(wanted == 0 || test.failure.is_some() || is_long_skip(test));
            }
        }
    }
    let shown = tests.iter().zip(is_shown).filter_map(|(test, is_shown)| is_shown.then_some(test));
    (shown.collect(), most.min(least + left / wordy.max(1)))
}

fn is_long_skip(test: &TriagedTest) -> bool {
    matches!(&test.result.outcome, Outcome::Skipped(reason) if size(reason) > WORDS_BYTES.0)
}

fn marked(name: &str) -> TestSuite {
    let mut suite = TestSuite::new(line(name));
    suite.add_property((property::FORMAT, property::FOR_VIEWERS));
    suite
}

/// A verdict can be red without a red test.
fn besides_tests(report: &TriageReport, omitted: usize, room: usize) -> Vec<TestCase> {
    let red = || TestCaseStatus::non_success(NonSuccessKind::Error);
    let ours = |name: String, mut status: TestCaseStatus, why: &str| {
        status.set_message(message(why, room)).set_description(text(why, room));
        let mut case = TestCase::new(line(&name), status);
        case.set_classname(OURS);
        case
    };
    let gaps =
        (1..).zip(&*report.gaps).map(|(n, gap)| ours(format!("no proof {n}"), red(), &gap.message));
    let denied = report.denied.iter().map(words).map(|what| {
        ours(format!("denied: {what}"), red(), &format!("--deny {what} fails this run"))
    });
    let left_out = report.left_out.iter().map(|left| {
        ours(format!("left out: {}", left.suite), TestCaseStatus::skipped(), &left.reason)
    });
    let skip = report.gate.as_ref().and_then(|gate| gate.skip.as_ref());
    let skip =
        skip.map(|skip| ours("skipped on request".into(), TestCaseStatus::skipped(), &skip.reason));
    let omitted = (omitted > 0).then(|| {
        let why = format!("this file has no room for {omitted} more tests");
        ours("tests not shown".into(), TestCaseStatus::skipped(), &why)
    });
    gaps.chain(denied).chain(left_out).chain(skip).chain(omitted).collect()
}

fn case(test: &TriagedTest, room: usize) -> TestCase {
    let name = if test.id.name.is_empty() { "(nameless)" } else { &test.id.name };
    let mut case = TestCase::new(line(name), status(test, room));
    case.set_classname(line(&test.id.classname))
        .set_time(Duration::try_from_secs_f64(test.result.seconds).unwrap_or_default())
        .add_properties(recorded(test.properties()));
    if let (Status::Flaky, Some(failure)) = (test.status, test.failure) {
        case.set_system_out(format!(
            "passed on a retry, after: {}",
            message(&failure.message, room)
        ));
    }
    case
}

fn status(test: &TriagedTest, room: usize) -> TestCaseStatus {
    let said = test.failure.map_or("", |failure| &failure.message);
    let (mut status, why) = match test.status {
        Status::Passed | Status::NowPassing | Status::Flaky => return TestCaseStatus::success(),
        Status::Skipped => match &test.result.outcome {
            Outcome::Skipped(reason) => (TestCaseStatus::skipped(), reason.to_string()),
            _ => (TestCaseStatus::skipped(), String::new()),
        },
        Status::Known => {
            let category = test.rule.map_or("", |rule| &rule.entry.category);
            (TestCaseStatus::skipped(), format!("known failure ({category}): {}", said.trim()))
        }
        Status::NotRun => {
            let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
            status.set_type(NOT_RUN);
            let cause = test.cause().map(|id| format!(", because {id} failed"));
            (status, format!("not run{}", cause.unwrap_or_default()))
        }
        Status::Unexpected => (unexpected(test, room), said.to_owned()),
    };
    status.set_message(message(&why, room));
    status
}

fn unexpected(test: &TriagedTest, room: usize) -> TestCaseStatus {
    let kind = test.failure.map_or(Kind::Failure, |failure| failure.kind);
    let mut status = TestCaseStatus::non_success(match kind {
        Kind::Error => NonSuccessKind::Error,
        _ => NonSuccessKind::Failure,
    });
    // Some viewers show only the text.
    let told = |failure: &Failure| match failure.text.contains(&*failure.message) {
        true => failure.text.to_string(),
        false => format!("{}\n{}", failure.message, failure.text),
    };
    let parts = test.result.outcome.failure().into_iter().flat_map(Failure::parts).map(told);
    let log = test.log().map(|log| format!("the log is {log}, in the run folder"));
    let paragraphs: Vec<_> = test.objections().iter().cloned().chain(parts).chain(log).collect();
    status.set_type(kind.name()).set_description(text(&paragraphs.join("\n\n"), room));
    status
}

/// The most bytes that a character takes in the file.
fn width(character: char) -> usize {
    match character {
        '<' | '>' | '&' | '"' | '\'' | '\t' => 6,
        '\n' | ' '..='~' => 1,
        _ if character.is_alphanumeric() => character.len_utf8(),
        _ => 8,
    }
}

fn size(text: &str) -> usize {
    text.chars().map(width).sum()
}

/// The length in UTF-8 of as many of `characters` as take `room` bytes in the file.
fn fitting(characters: impl Iterator<Item = char>, room: usize) -> usize {
    let within = |left: &mut usize, character| {
        *left = left.checked_sub(width(character))?;
        Some(character.len_utf8())
    };
    characters.scan(room, within).sum()
}

/// A case's message has up to half of its room.
fn message_room(room: usize) -> usize {
    MESSAGE_BYTES.min(room / 2)
}

fn message(text: &str, room: usize) -> String {
    let first = text.trim_start().lines().next().unwrap_or_default();
    match fitting(first.chars(), message_room(room)) {
        end if end < first.len() => line(&first[..end]) + "...",
        _ => line(first),
    }
}

/// A long text keeps its start and its end.
fn text(whole: &str, room: usize) -> String {
    let lines = |text: &str| text.lines().map(line).collect::<Vec<_>>().join("\n");
    let half = (room - message_room(room)) / 2;
    let (from, to) =
        (fitting(whole.chars(), half), whole.len() - fitting(whole.chars().rev(), half));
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
            for written in [line(&given), message(&given, 400), text(&given, 400)] {
                prop_assert!(written.chars().all(is_xml));
            }
        }
    }
}
