//! A run as JUnit XML. Outcomes are raw, and properties carry what a replay needs besides.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use quick_junit::{
    NonSuccessKind, Property, Report, TestCase, TestCaseStatus, TestRerun, TestSuite,
};

use harness_triage::error::{At, Result};
use harness_triage::model::{Failure, Gap, Kind, Outcome, Producer, Run, SuiteRun, TestId};
use harness_triage::text::{plain, printable};

/// The file's name in a run directory.
pub const JUNIT: &str = "junit.xml";
pub const BLOCKED: &str = "blocked";
pub const INEXCUSABLE: &str = "runner_error";
/// The `type` of a test that was never reached. Like the two above, JUnit has no word for it.
pub const NOT_RUN: &str = "not_run";

pub mod property {
    pub const PREFIX: &str = "harness.";
    /// Comes first in each `<testsuite>`, with the value [`VERSION`].
    pub const FORMAT: &str = "harness.format";
    pub const VERSION: &str = "1";
    /// In place of [`VERSION`], where known failures are written as skipped.
    pub const FOR_VIEWERS: &str = "for-viewers";
    pub const SUITE: &str = "harness.suite";
    pub const FULLY_LISTED: &str = "harness.fully_listed";
    pub const MINIMUM: &str = "harness.minimum";
    pub const SUITE_PROBLEM: &str = "harness.problem";
    pub const RUN_PROBLEM: &str = "harness.run_problem";
    /// Precedes each problem.
    pub const GAP_KIND: &str = "harness.gap_kind";
    pub const EVERY_SUITE: &str = "harness.every_suite";
    pub const RUN_ID: &str = "harness.run_id";
    pub const OPTION: &str = "harness.option";
    pub const SHARD: &str = "harness.shard";
    pub const PLAN: &str = "harness.plan";
    pub const FINGERPRINT: &str = "harness.fingerprint";
    pub const PARALLEL: &str = "harness.parallel";
    /// Of a `<testcase>` that was repeated: the failures and the passes, as JSON.
    pub const TRIES: &str = "harness.tries";
    /// Of a `<testcase>` that passed only in a fresh worker.
    pub const FRESH_WORKER: &str = "harness.fresh_worker";
    /// Of a failed `<testcase>`: what its ranks were doing, as JSON.
    pub const RANKS: &str = "harness.ranks";
    /// Of a `<testcase>` in a report for viewers.
    pub const ORIGIN: &str = "harness.origin";
    /// Of a `<testcase>`.
    pub const OUTPUT_BYTES: &str = "harness.output_bytes";
    /// Of a `<testcase>` whose name XML cannot hold: the exact name and classname, as JSON.
    pub const ID: &str = "harness.id";
    pub const FACT: &str = "harness.fact.";
    pub const LEFT_OUT: &str = "harness.left_out.";
}

pub fn write_junit(run: &Run, path: &Path) -> Result<()> {
    let mut report = Report::new("harness");
    report.add_test_suites(run.suites.iter().map(suite_element));
    // An empty suite holds the properties of the whole run.
    let mut header = marked_suite("harness");
    header.add_property((property::EVERY_SUITE, &*run.has_every_suite.to_string()));
    header.add_properties(run.id.as_deref().map(|id| (property::RUN_ID, id)));
    header.add_properties(run.shard.map(|shard| pair(property::SHARD, &shard.to_string())));
    header.add_properties(run.plan.as_deref().map(|plan| (property::PLAN, plan)));
    header.add_properties(gaps(property::RUN_PROBLEM, &run.problems));
    for left in &run.left_out {
        header.add_property(pair(&format!("{}{}", property::LEFT_OUT, left.suite), &left.reason));
    }
    report.test_suites.insert(0, header);
    // Write a new file and rename it, so that a failure leaves neither a partial nor an old report.
    let _ = std::fs::remove_file(path);
    let temporary = path.with_extension("part");
    let write = || {
        let mut file = std::io::BufWriter::new(std::fs::File::create(&temporary).at(path)?);
        report.serialize(&mut file).at(path)?;
        file.flush().and_then(|()| std::fs::rename(&temporary, path)).at(path)
    };
    write().inspect_err(|_| drop(std::fs::remove_file(&temporary)))
}

fn pair(name: &str, value: &str) -> Property {
    Property::new(plain(name), plain(value))
}

fn gaps(name: &str, gaps: &[Gap]) -> impl Iterator<Item = Property> {
    gaps.iter().flat_map(|gap| {
        let kind = serde_json::json!(gap.kind);
        [pair(property::GAP_KIND, kind.as_str().unwrap_or_default()), pair(name, &gap.message)]
    })
}

/// A test's own properties, except those with the harness's prefix, on which a replay would act.
pub fn recorded(properties: &[(String, String)]) -> impl Iterator<Item = Property> {
    let all = properties.iter().map(|(name, value)| pair(name, value));
    all.filter(|property| !property.name.starts_with(property::PREFIX))
}

fn named_case(id: &TestId, status: TestCaseStatus) -> TestCase {
    let is_plain = plain(&id.name) == *id.name && plain(&id.classname) == *id.classname;
    let shown = |name: &str| if is_plain { name.to_owned() } else { spelled_out(name) };
    let mut case = TestCase::new(shown(&id.name), status);
    case.set_classname(shown(&id.classname));
    if !is_plain {
        let escaped = |c: char| match c {
            ' '..='~' => c.to_string(),
            _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        };
        let json: String = serde_json::json!(id).to_string().chars().map(escaped).collect();
        case.add_property((property::ID, &*json));
    }
    case
}

fn marked_suite(name: &str) -> TestSuite {
    let mut element = TestSuite::new(plain(name));
    element.add_property((property::FORMAT, property::VERSION));
    element
}

fn suite_element(suite: &SuiteRun) -> TestSuite {
    let name = suite.name.as_deref().unwrap_or_default();
    let mut element = marked_suite(&suite.label().unwrap_or_default());
    if let Some(day) = suite.date {
        element.set_timestamp(day.and_time(chrono::NaiveTime::MIN).and_utc());
    }
    let fully_listed = suite.fully_listed && suite.unselected.is_empty();
    element.add_properties([
        (property::SUITE, name),
        (property::FULLY_LISTED, &fully_listed.to_string()),
        (property::MINIMUM, &suite.minimum.to_string()),
    ]);
    element.add_properties(gaps(property::SUITE_PROBLEM, &suite.problems));
    element.add_properties(suite.fingerprint.as_deref().map(|hash| (property::FINGERPRINT, hash)));
    element.add_properties(suite.is_parallel.map(|is| pair(property::PARALLEL, &is.to_string())));
    if let Producer::Harness { options } = &suite.producer {
        element.add_properties(options.to_words().iter().map(|word| pair(property::OPTION, word)));
    }
    for (fact, value) in &suite.facts {
        element.add_property(pair(&format!("{}{fact}", property::FACT), value));
    }
    for (id, result) in &suite.results {
        let mut detail = suite.details.get(id);
        let mut add = |outcome: &Outcome, seconds, output_bytes: u64| {
            let mut case = named_case(id, status(outcome));
            case.set_time(Duration::try_from_secs_f64(seconds).unwrap_or_default());
            if let Some(detail) = detail.take() {
                case.add_properties(recorded(&detail.properties));
                let tries = detail.tries.map(|tries| serde_json::json!(tries).to_string());
                case.add_properties(tries.as_deref().map(|tries| (property::TRIES, tries)));
                let ranks = detail.ranks.as_ref().map(|ranks| serde_json::json!(ranks).to_string());
                case.add_properties(ranks.as_deref().map(|ranks| pair(property::RANKS, ranks)));
                case.add_properties(
                    detail.fresh_worker.then_some((property::FRESH_WORKER, "true")),
                );
            }
            if output_bytes > 0 {
                case.add_property((property::OUTPUT_BYTES, &*output_bytes.to_string()));
            }
            element.add_test_case(case);
        };
        add(&result.outcome, result.seconds, result.output_bytes);
        // As pytest does it, a further failure is a further case of the same name.
        if let Outcome::Failed(failure) = &result.outcome {
            for part in &failure.further {
                add(&Outcome::Failed(part.clone().into()), 0.0, 0);
            }
        }
    }
    element
}

fn status(outcome: &Outcome) -> TestCaseStatus {
    let element = |failure: &Failure| {
        if failure.kind == Kind::Error { NonSuccessKind::Error } else { NonSuccessKind::Failure }
    };
    let mut status = match outcome {
        Outcome::Passed | Outcome::Flaky(_) => TestCaseStatus::success(),
        Outcome::Failed(failure) => TestCaseStatus::non_success(element(failure)),
        Outcome::Skipped(_) | Outcome::Blocked | Outcome::NotRun => TestCaseStatus::skipped(),
    };
    match outcome {
        Outcome::Passed => &mut status,
        Outcome::Flaky(failure) => {
            let mut attempt = TestRerun::new(element(failure));
            attempt.set_type(failure.kind.name());
            attempt.set_message(plain(&failure.message)).set_description(plain(&failure.text));
            status.add_rerun(attempt)
        }
        Outcome::Failed(failure) => {
            let kind = if failure.excusable { failure.kind.name() } else { INEXCUSABLE };
            status.set_type(kind);
            status.set_message(plain(&failure.message)).set_description(plain(&failure.text))
        }
        Outcome::Skipped(reason) => status.set_message(plain(reason)),
        Outcome::Blocked => status.set_type(BLOCKED).set_message("an earlier test failed"),
        Outcome::NotRun => status.set_type(NOT_RUN).set_message("never reached"),
    };
    status
}

/// Escapes what XML cannot hold, on one line. Dropping it could make different names equal.
pub fn spelled_out(text: &str) -> String {
    printable(text).replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}")
}
