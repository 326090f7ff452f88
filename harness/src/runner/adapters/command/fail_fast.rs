//! Detects that a command stopped at a failure. Its report then silently lacks the later tests.

use std::sync::LazyLock;

use regex::Regex;

use crate::input::tools;
use harness_triage::model::{Outcome, Producer, Results};

/// What runners print when they stop early.
const STOPPED: [&str; 5] = [
    // pytest, with -x, --maxfail, --stepwise or a plug-in's own reason
    r"^!+ .*(stopping after \d+ failure|Interrupted: )|^!+ .* !+\n.* in [\d.]+s",
    // nextest
    r"tests? (was|were) not run due to|\d+/\d+ tests? run:",
    // Jest
    r"^Test Suites: .* \d+ of \d+ total",
    // lit
    r"reached maximum number of test failures",
    // cargo test, which does not go on to the next test binary
    r"^error: test failed, to rerun pass",
];
/// The summaries of pytest, nextest and Jest. These runners always say so if they stop early.
const SUMMARIES: &str = r"\d+ (failed|errors?).* in [\d.]+s|\d+ tests? run: |^Test Suites: ";
/// How pytest and CTest say how many tests they are to run.
const TOTALS: &str =
    r"collected (?:\d+ items / \d+ deselected / (\d+) selected|(\d+) items?)$|^ *\d+/(\d+) Test +#";
/// The ways to ask for fail-fast, in a command, a script or pytest's settings.
const OPTIONS: &str = r#"(?x)
    (^|[\s"'=]) ( --?(gtest_)?fail[-_]?fast | --exitfirst | --max-?fail(ures)? | --stop-on-failure
        | --bail | --abortx? | --abort-after ) ($|[\s"']|=[1-9tT])
    | (pytest|py\.test|(?i:addopts))\b.*[\s"'=]-[qsv]*x[qsv]* ($|[\s"'])
    | \b(unittest|xmlrunner)\b.*\s-[bv]*f[bv]* ($|\s)
    | \bfailfast\s*=\s*True | skipAfterFailureCount=[1-9]
"#;

pub enum FailFast {
    Continued,
    /// With the reason for this conclusion.
    Stopped(String),
    /// The report ends with a failure, and nothing tells whether tests were to follow.
    Unknown,
}

pub struct CommandRun<'a> {
    pub results: &'a Results,
    pub producer: &'a Producer,
    /// The command line, followed by the suite's `env`.
    pub command: &'a str,
    /// The names and texts of the files that may give the runner its options.
    pub files: &'a [(String, String)],
    /// The tail of the output.
    pub output: &'a str,
    /// Whether the suite has a `list`, which reveals any test that the report lacks.
    pub has_list: bool,
    /// Whether the suite's `minimum` would reveal a single missing test.
    pub has_exact_minimum: bool,
}

fn compiled(pattern: &str) -> Regex {
    Regex::new(&format!("(?m){pattern}")).expect("valid")
}

impl CommandRun<'_> {
    pub fn detect(&self) -> FailFast {
        let failures = self.outcomes().filter(|outcome| outcome.is_failure()).count();
        if failures == 0 {
            return FailFast::Continued;
        } else if *self.producer == tools::GOOGLETEST {
            return self.detect_by_skips();
        }
        let output = harness_triage::text::plain(self.output);
        let total = total(&output);
        let stopped = compiled(&STOPPED.join("|"));
        let notice = stopped.find(&output).filter(|_| !self.command.contains("--no-fail-fast"));
        if self.has_list || total == Some(self.results.len()) {
            FailFast::Continued
        } else if let Some(notice) = notice.and_then(|notice| notice.as_str().lines().next()) {
            FailFast::Stopped(format!("it printed {:?}", notice.trim_matches(['!', ' '])))
        } else if let Some(total) = total.filter(|_| *self.producer == tools::CTEST) {
            FailFast::Stopped(format!("the report has {} of {total} tests", self.results.len()))
        } else if compiled(SUMMARIES).is_match(&output) {
            FailFast::Continued
        } else if let Some(option) = self.option_in(self.command) {
            // The failure need not be last, since tests that ran in parallel with it end later.
            FailFast::Stopped(format!("the command has {option:?}"))
        } else if !self.ends_with_failure() || *self.producer == tools::UNITTEST && failures > 1 {
            // unittest reports failures last whenever they ran, and can stop only at the first.
            FailFast::Continued
        } else if let Some((file, option)) =
            self.files.iter().find_map(|(file, text)| Some((file, self.option_in(text)?)))
        {
            FailFast::Stopped(format!("{file} has {option:?}"))
        } else if self.has_exact_minimum {
            FailFast::Continued
        } else {
            FailFast::Unknown
        }
    }

    fn outcomes(&self) -> impl DoubleEndedIterator<Item = &Outcome> {
        self.results.iter().map(|(_, result)| &result.outcome)
    }

    fn ends_with_failure(&self) -> bool {
        let last = self.outcomes().rev().find(|outcome| outcome.ran() || outcome.is_failure());
        last.is_some_and(Outcome::is_failure)
    }

    fn option_in<'t>(&self, text: &'t str) -> Option<&'t str> {
        static OPTION: LazyLock<Regex> = LazyLock::new(|| compiled(OPTIONS));
        let is_catch2s =
            |word: &&str| *self.producer == tools::CATCH2 && matches!(*word, "-a" | "-x");
        let found = OPTION.find(text).map(|option| option.as_str().trim());
        found.or_else(|| text.split_whitespace().find(is_catch2s))
    }

    /// GoogleTest reports every test, and skips those after the failure with a location but no
    /// reason.
    fn detect_by_skips(&self) -> FailFast {
        let is_bare = |outcome: &Outcome| match outcome {
            Outcome::Skipped(why) => why.contains(':') && !why.trim().contains([' ', '\n']),
            _ => false,
        };
        let mut later = self.outcomes().rev().take_while(|outcome| !outcome.is_failure());
        match self.ends_with_failure() && later.any(is_bare) {
            true => FailFast::Stopped("the later tests are skipped without a reason".into()),
            false => FailFast::Continued,
        }
    }
}

/// The first count is the runner's own. A later one may be in a test's output.
fn total(output: &str) -> Option<usize> {
    compiled(TOTALS).captures(output)?.iter().skip(1).flatten().next()?.as_str().parse().ok()
}
