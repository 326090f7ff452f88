//! Whether a command stopped at a failure. Its report then lacks the later tests, without a trace.

use std::sync::LazyLock;

use regex::Regex;

use crate::model::{Outcome, Producer, Results};

/// What runners print when they stop early.
const STOPPED: [&str; 6] = [
    // pytest, with -x, --maxfail or --stepwise
    r"^!+ .*(stopping after \d+ failure|Interrupted: )",
    // nextest
    r"tests? (was|were) not run due to|\d+/\d+ tests? run:",
    // Jest
    r"^Test Suites: .* \d+ of \d+ total",
    // lit
    r"reached maximum number of test failures",
    // Surefire
    r"skipAfterFailureCount",
    // cargo test, which does not go on to the next test binary
    r"^error: test failed, to rerun pass",
];
const OPTIONS: &str = r"(?x)(^|\s)(
    --?(gtest_)?fail[-_]?fast | --exitfirst | --max-?fail(ures)? | --stop-on-failure | --bail | --abortx?
    | --abort-after | (pytest|py\.test)\s(.*\s)?-[qsv]*x[qsv]* | (unittest|xmlrunner)\s(.*\s)?-f
)($|\s|=[1-9tT])";

pub enum Finding {
    WentOn,
    /// With the reason to think so.
    Stopped(String),
    /// The report ends with a failure, and its runner is not one that we know.
    Unknown,
}

pub struct Evidence<'a> {
    pub results: &'a Results,
    pub producer: &'a Producer,
    pub command: &'a str,
    /// The end of it.
    pub output: &'a str,
    /// Whether the config says how many tests there are, and the report has them all.
    pub is_counted: bool,
}

impl Evidence<'_> {
    pub fn weigh(&self) -> Finding {
        static STOP: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&format!("(?m){}", STOPPED.join("|"))).expect("valid"));
        static OPTION: LazyLock<Regex> = LazyLock::new(|| Regex::new(OPTIONS).expect("valid"));
        let outcomes = || self.results.iter().map(|(_, result)| &result.outcome);
        let failures = outcomes().filter(|outcome| outcome.is_failure()).count();
        let has_run = |outcome: &&Outcome| outcome.ran() || outcome.is_failure();
        let ends_with_failure = outcomes().rev().find(has_run).is_some_and(Outcome::is_failure);
        let output = crate::text::plain(self.output);
        if failures == 0 {
            return Finding::WentOn;
        } else if *self.producer == Producer::GoogleTest {
            // It reports every test, and skips the later ones with a place and no reason.
            let is_bare = |outcome: &Outcome| matches!(outcome, Outcome::Skipped(why) if !why.trim().contains([' ', '\n']) && why.contains(':'));
            let mut later = outcomes().rev().take_while(|outcome| !outcome.is_failure());
            return match ends_with_failure && later.any(is_bare) {
                true => Finding::Stopped("the later tests are skipped without a reason".into()),
                false => Finding::WentOn,
            };
        } else if self.is_counted && !STOP.is_match(&output) || self.shows_the_end(&output) {
            return Finding::WentOn;
        }
        let goes_past_binaries = self.command.contains("--no-fail-fast");
        if let Some(said) = STOP.find(&output).filter(|_| !goes_past_binaries) {
            return Finding::Stopped(format!(
                "it printed {:?}",
                said.as_str().trim_matches(['!', ' '])
            ));
        }
        match (OPTION.find(self.command), self.producer) {
            // Tests that were running beside the failure end after it.
            (Some(option), _) => {
                Finding::Stopped(format!("the command has {:?}", option.as_str().trim()))
            }
            _ if !ends_with_failure || self.ended_without_stopping(&output) => Finding::WentOn,
            // Its failures come last whenever they ran, and it can stop only at the first.
            (_, Producer::Unittest) if failures > 1 => Finding::WentOn,
            (_, Producer::Unknown) => Finding::Unknown,
            _ => Finding::Stopped("nothing shows that it went on after its last test".into()),
        }
    }

    /// Whether pytest or CTest has counted up to its last test.
    fn shows_the_end(&self, output: &str) -> bool {
        static COUNT: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?m)^ *(\d+)/(\d+) Test +#").expect("valid"));
        match self.producer {
            Producer::Pytest => output.contains("[100%]"),
            _ => COUNT.captures_iter(output).last().is_some_and(|count| count[1] == count[2]),
        }
    }

    /// Whether the output has the summary of a runner that would have said so if it had stopped.
    fn ended_without_stopping(&self, output: &str) -> bool {
        static SUMMARY: LazyLock<Regex> = LazyLock::new(|| {
            let summaries = r"\d+ (failed|errors?).* in [\d.]+s|short test summary info|\d+ tests? run: |^Test Suites: |Tests run: \d+, Failures";
            Regex::new(&format!("(?m){summaries}")).expect("valid")
        });
        SUMMARY.is_match(output)
    }
}
