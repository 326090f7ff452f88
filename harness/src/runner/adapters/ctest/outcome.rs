//! Derives the outcome that CTest would from a test's properties, output and exit status.

use std::borrow::Cow;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGTERM};

use super::listing::{self, Test};
use super::search::Search;
use super::verbose::VerboseFilter;
use crate::runner::adapters::googletest_output::GoogleTestOutput;
use crate::runner::log_checks::LogChecks;
use crate::supervisor::Watcher;
use harness_triage::error::Result;
use harness_triage::model::{Failure, Kind, Outcome};

#[derive(Default)]
pub struct OutcomeRules {
    log_checks: LogChecks,
    pub googletest: GoogleTestOutput,
    verbose: Option<VerboseFilter>,
    pass: Vec<Search>,
    fail: Vec<Search>,
    skip: Vec<Search>,
    /// A match restarts the timer, with `later_limit`.
    restart: Vec<Search>,
    later_limit: Option<Duration>,
    /// Carriage returns that count only if the line goes on.
    pending_returns: usize,
    is_inside_line: bool,
}

impl OutcomeRules {
    /// For the output of `ctest --verbose`, which decides the outcome itself.
    pub fn behind_ctest(log_checks: LogChecks) -> Self {
        Self { log_checks, verbose: Some(VerboseFilter::default()), ..Self::default() }
    }

    pub fn new(test: &Test, log_checks: LogChecks) -> Result<Self> {
        let searches =
            |value| listing::texts(value).map(Search::new).collect::<Result<Vec<_>, _>>();
        let after_match = test.property("TIMEOUT_AFTER_MATCH");
        Ok(Self {
            log_checks,
            pass: searches(test.property("PASS_REGULAR_EXPRESSION"))?,
            fail: searches(test.property("FAIL_REGULAR_EXPRESSION"))?,
            skip: searches(test.property("SKIP_REGULAR_EXPRESSION"))?,
            restart: searches(&after_match["regex"])?,
            later_limit: listing::time(&after_match["timeout"]),
            ..Self::default()
        })
    }

    fn searches(&mut self) -> impl Iterator<Item = &mut Search> {
        [&mut self.pass, &mut self.fail, &mut self.skip, &mut self.restart].into_iter().flatten()
    }

    /// CTest reads lines: a zero byte ends one too, and carriage returns at the end are dropped.
    fn as_lines<'a>(&mut self, output: &'a [u8]) -> Cow<'a, [u8]> {
        self.is_inside_line = !matches!(output.last(), Some(b'\n' | 0));
        if self.pending_returns == 0 && memchr::memchr2(b'\r', 0, output).is_none() {
            return output.into();
        }
        let mut lines = Vec::with_capacity(output.len());
        for &byte in output {
            match (byte, std::mem::take(&mut self.pending_returns)) {
                (b'\r', held) => self.pending_returns = (held + 1).min(1 << 16),
                (b'\n' | 0, _) => lines.push(b'\n'),
                (_, held) => lines.extend(std::iter::repeat_n(b'\r', held).chain([byte])),
            }
        }
        lines.into()
    }

    /// Messages start like those in CTest's own XML, so that one list entry can match both.
    pub fn outcome(&mut self, test: &Test, status: ExitStatus, output: &str) -> Outcome {
        let failed = |kind, message: &str, why: &str| {
            Outcome::Failed(Failure::new(kind, message, output.to_owned() + why))
        };
        let Some(code) = status.code() else {
            return failed(Kind::Crash, signal_message(status), "");
        };
        if self.is_inside_line {
            self.searches().for_each(|search| search.feed(b"\n"));
        }
        let found = |searches: &mut Vec<Search>| {
            let first = searches.iter_mut().position(Search::is_found_at_end)?;
            Some(searches[first].pattern.clone())
        };
        if found(&mut self.skip).is_some() {
            return Outcome::Skipped("SKIP_REGULAR_EXPRESSION_MATCHED".into());
        } else if *test.property("SKIP_RETURN_CODE") == code {
            return Outcome::Skipped(format!("SKIP_RETURN_CODE={code}").into());
        }
        // CTest's XML does not give the reason, so it is appended to the output.
        let mismatch = match (found(&mut self.fail), &self.pass[..]) {
            (Some(pattern), _) => Some(format!("\nThe output must not match /{pattern}/")),
            (None, []) => (code != 0).then(String::new),
            (None, [first, ..]) => {
                let lack = format!("\nThe output must match /{}/", first.pattern);
                found(&mut self.pass).is_none().then_some(lack)
            }
        };
        match (mismatch, test.is("WILL_FAIL")) {
            (None, false) | (Some(_), true) => Outcome::Passed,
            (Some(why), false) if why.is_empty() => {
                failed(Kind::Failure, &format!("Failed with exit code {code}"), "")
            }
            (Some(why), false) => failed(Kind::Failure, "Failed", &why),
            (None, true) => failed(Kind::Failure, "Failed", "\nIt passed, and has WILL_FAIL"),
        }
    }
}

fn signal_message(status: ExitStatus) -> &'static str {
    match status.signal().unwrap_or_default() {
        SIGSEGV => "SEGFAULT",
        SIGILL => "ILLEGAL",
        SIGFPE => "NUMERICAL",
        SIGINT => "INTERRUPT",
        SIGABRT => "Subprocess aborted",
        SIGKILL => "Subprocess killed",
        SIGTERM => "Subprocess terminated",
        SIGBUS => "Bus error",
        other => signal_hook::low_level::signal_name(other).unwrap_or("OTHER_FAULT"),
    }
}

impl AsMut<LogChecks> for OutcomeRules {
    fn as_mut(&mut self) -> &mut LogChecks {
        &mut self.log_checks
    }
}

impl Watcher for OutcomeRules {
    fn see(&mut self, output: &[u8]) {
        self.googletest.see(output);
        match &mut self.verbose {
            Some(verbose) => verbose.forward(output, &mut self.log_checks),
            None => self.log_checks.see(output),
        }
        if self.searches().next().is_some() {
            let lines = self.as_lines(output);
            self.searches().for_each(|search| search.feed(&lines));
        }
    }

    fn new_limit(&mut self) -> Option<Duration> {
        self.later_limit.take_if(|_| self.restart.iter().any(Search::is_found_so_far))
    }
}
