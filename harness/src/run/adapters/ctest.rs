//! A CTest project. CTest itself runs the tests, so all their properties keep their meaning.

use std::collections::HashSet;
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::model::{Outcome, TestId};
use crate::run::process::{Follower, Process};
use crate::run::session::Session;

const SOME_TESTS_FAILED: i32 = 8;
const PASSED_OUTPUT_BYTES: &str = "16777216";
/// The starts of the options that choose among a project's tests.
const FILTERS: [&str; 9] =
    ["-R", "-E", "-L", "-I", "--tests-", "--exclude-", "--label-", "--preset", "--rerun-failed"];

#[derive(Deserialize)]
struct Listing {
    tests: Vec<ListedTest>,
}

#[derive(Deserialize)]
struct ListedTest {
    name: String,
    #[serde(default)]
    properties: Vec<Property>,
}

#[derive(Deserialize)]
struct Property {
    name: String,
    value: serde_json::Value,
}

impl ListedTest {
    fn own_timeout(&self) -> Option<Duration> {
        let seconds =
            self.properties.iter().find(|property| property.name == "TIMEOUT")?.value.as_f64()?;
        Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero())
    }
}

pub fn run(session: &mut Session) -> Result<()> {
    let mut lister = session.runner()?;
    lister.arg("--show-only=json-v1");
    let listing: Listing = serde_json::from_str(&session.output_of(lister, "list")?)
        .map_err(|error| Error(format!("CTest's list of tests is unreadable: {error}")))?;
    let is_filtered =
        session.suite.args.iter().any(|word| FILTERS.iter().any(|filter| word.starts_with(filter)));
    session.list(
        listing.tests.iter().map(|test| TestId::new(&test.name, &test.name)).collect(),
        Vec::new(),
        !is_filtered,
    );
    let mut names = listing.tests.iter().map(|test| &test.name);
    let Some(first) = names.find(|name| session.wants(&TestId::new(name, name))) else {
        return Ok(());
    };

    let (report, log) = (session.logs.join("ctest.xml"), session.log("ctest"));
    let mut runner = session.runner()?;
    runner
        .args([
            "--output-on-failure",
            "--timeout",
            &session.timeout().as_secs_f64().to_string(),
            "--output-junit",
        ])
        .arg(&report);
    // By default the report has only the first KiB of a passed test's output.
    runner.args(["--test-output-size-passed", PASSED_OUTPUT_BYTES]);
    if session.only.is_some() {
        runner.args(["-R", &format!("^{}$", crate::text::regex_escaped(first))]);
    }
    // CTest keeps each test's limit. This one is for a CTest that hangs itself.
    let limits = listing.tests.iter().map(|test| test.own_timeout().unwrap_or(session.timeout()));
    let limit = limits.fold(session.overhead(), Duration::saturating_add);

    let mut process = Process::start(runner, &log, None)?;
    let (mut output, started) = (Follower::open(&log)?, process.started);
    let finished = Regex::new(
        r"^ *(?:\d+/\d+)? Test +#\d+: (.*?) \.* *(\*\*\*)? *(Passed|[A-Z].*?) +([\d.]+) sec$",
    )
    .expect("valid");
    // With --repeat, the report has only the last attempt, so these lines alone show a flake.
    let mut failed_once = HashSet::new();
    let mut show_progress = || {
        for found in output.new_lines()?.iter().filter_map(|line| finished.captures(line)) {
            let word = if &found[3] == "Passed" { "pass".into() } else { found[3].to_lowercase() };
            if word != "pass" {
                failed_once.insert(found[1].to_owned());
            }
            session.progress.advance(
                session.suite.name(),
                &format!("{word} {} ({} s)", &found[1], &found[4]),
                word != "pass",
            );
        }
        Ok(started.elapsed() > limit)
    };
    let ending = process.watch(&mut show_progress)?;
    show_progress()?;

    let (results, whole) = super::read_report(&report, &process, ending)?;
    let any_failed = super::any_failed(&results);
    for (id, mut result) in results {
        if result.outcome == Outcome::Passed && failed_once.contains(&*id.name) {
            result.outcome = Outcome::after_unreported_failure();
        }
        session.finish_quietly(id, result);
    }
    whole.and(super::check_exit(&process, ending, any_failed, &[SOME_TESTS_FAILED]))
}
