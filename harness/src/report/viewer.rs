//! A verdict as JUnit XML for a CI service's test viewer. Known failures are written as skipped, so
//! each suite has a mark that keeps the reader from taking it for a run.

use std::io::Write;
use std::time::Duration;

use indexmap::IndexMap;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::dialect::NOT_RUN;
use super::writer::property;
use crate::error::{Error, Result};
use crate::model::{Failure, Kind, Outcome};
use crate::render::page::words;
use crate::text::{printable, shortened};
use crate::triage::{JudgedTest, Judgement, Status};

/// The suite and the class of what belongs to no test.
const OURS: &str = "harness";
const MESSAGE_CHARACTERS: usize = 1000;
/// Viewers refuse large files, so a long text keeps this much of its start and of its end.
const TEXT_BYTES: usize = 8 << 10;

pub fn write_for_viewers(out: &mut impl Write, judgement: &Judgement) -> Result<()> {
    let mut suites = IndexMap::new();
    for tests in judgement.tests.chunk_by(|a, b| std::ptr::eq(a.suite, b.suite)) {
        let name = tests[0].suite.label().unwrap_or_else(|| tests[0].suite.source.clone());
        let suite = suites.entry(name).or_insert_with_key(|name| marked(name));
        suite.add_test_cases(tests.iter().map(case));
    }
    let mut report = Report::new(OURS);
    let besides = besides_tests(judgement);
    if !besides.is_empty() {
        let mut suite = marked(OURS);
        suite.add_test_cases(besides);
        report.add_test_suite(suite);
    }
    report.add_test_suites(suites.into_values());
    report.serialize(out).map_err(|error| Error(error.to_string()))
}

fn marked(name: &str) -> TestSuite {
    let mut suite = TestSuite::new(line(name));
    suite.add_property((property::FORMAT, property::FOR_VIEWERS));
    suite
}

/// A verdict can be red without a red test.
fn besides_tests(judgement: &Judgement) -> Vec<TestCase> {
    let red = || TestCaseStatus::non_success(NonSuccessKind::Error);
    let ours = |name: String, mut status: TestCaseStatus, why: &str| {
        status.set_message(message(why)).set_description(text(why));
        let mut case = TestCase::new(line(&name), status);
        case.set_classname(OURS);
        case
    };
    let gaps = (1..).zip(&judgement.gaps).map(|(n, gap)| ours(format!("no proof {n}"), red(), gap));
    let denied = judgement.denied.iter().map(words).map(|what| {
        ours(format!("denied: {what}"), red(), &format!("--deny {what} fails this run"))
    });
    let left_out = judgement.left_out.iter().map(|left| {
        ours(format!("left out: {}", left.suite), TestCaseStatus::skipped(), &left.reason)
    });
    let skip = judgement.gate.as_ref().and_then(|gate| gate.skip.as_ref());
    let skip =
        skip.map(|skip| ours("skipped on request".into(), TestCaseStatus::skipped(), &skip.reason));
    gaps.chain(denied).chain(left_out).chain(skip).collect()
}

fn case(test: &JudgedTest) -> TestCase {
    let name = if test.id.name.is_empty() { "(nameless)" } else { &test.id.name };
    let mut case = TestCase::new(line(name), status(test));
    case.set_classname(line(&test.id.classname))
        .set_time(Duration::try_from_secs_f64(test.result.seconds).unwrap_or_default());
    if let (Status::Flaky, Some(failure)) = (test.status, test.failure) {
        case.set_system_out(format!("passed on a retry, after: {}", message(&failure.message)));
    }
    case
}

fn status(test: &JudgedTest) -> TestCaseStatus {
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
        Status::Unexpected => (unexpected(test), said.to_owned()),
    };
    status.set_message(message(&why));
    status
}

fn unexpected(test: &JudgedTest) -> TestCaseStatus {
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
    status.set_type(kind.name()).set_description(text(&paragraphs.join("\n\n")));
    status
}

/// What XML cannot hold is spelled out and not dropped, so that names stay apart.
fn line(text: &str) -> String {
    printable(text).replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}")
}

fn message(text: &str) -> String {
    line(&shortened(text.trim_start().lines().next().unwrap_or_default(), MESSAGE_CHARACTERS))
}

fn text(whole: &str) -> String {
    let lines = |text: &str| text.lines().map(line).collect::<Vec<_>>().join("\n");
    if whole.len() <= 2 * TEXT_BYTES {
        return lines(whole);
    }
    let boundary = |from| (from..).find(|at| whole.is_char_boundary(*at)).unwrap_or(from);
    let (from, to) = (boundary(TEXT_BYTES), boundary(whole.len() - TEXT_BYTES));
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
            for written in [line(&given), message(&given), text(&given)] {
                prop_assert!(written.chars().all(is_xml));
            }
        }
    }
}
