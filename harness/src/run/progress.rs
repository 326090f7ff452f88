//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::model::{Outcome, TestId};
use crate::text::printable;

pub struct Progress {
    bar: ProgressBar,
}

impl Progress {
    pub fn new() -> Self {
        let in_ci =
            std::env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false");
        let bar = if std::io::stderr().is_terminal() && !in_ci {
            ProgressBar::new(0)
        } else {
            ProgressBar::hidden()
        };
        bar.enable_steady_tick(Duration::from_millis(200));
        Self { bar }
    }

    pub fn line(&self, text: &str) {
        self.bar.suspend(|| drop(writeln!(std::io::stderr(), "{}", printable(text))));
    }

    fn restyle(&self, template: &str) {
        self.bar.set_style(
            ProgressStyle::with_template(template).expect("valid").progress_chars("=> "),
        );
        self.bar.reset();
    }

    /// Announces work of unknown length.
    pub fn busy(&self, text: &str) {
        self.line(text);
        self.restyle("{spinner} {elapsed}");
    }

    pub fn start_tests(&self, suite: &str, count: usize) {
        self.line(&format!("{suite}: running {count} tests"));
        self.restyle("{prefix} [{bar:30}] {pos}/{len} {elapsed} {wide_msg}");
        self.bar.set_length(count as u64);
        self.bar.set_prefix(suite.to_owned());
        self.bar.set_message("");
    }

    pub fn running(&self, id: &TestId) {
        self.bar.set_message(printable(&id.name));
    }

    pub fn finished(&self, suite: &str, id: &TestId, outcome: &Outcome, seconds: f64) {
        let word = match outcome {
            Outcome::Passed => "pass",
            Outcome::Flaky(_) => "flaky",
            Outcome::Failed(failure) => failure.kind.name(),
            Outcome::Skipped(_) => "skip",
            Outcome::Blocked | Outcome::NotRun => "not run",
        };
        self.advance(suite, &format!("{word} {id} ({seconds:.2} s)"), outcome.is_failure());
    }

    /// Counts one test. Above a bar, only what is `notable` gets a line.
    pub fn advance(&self, suite: &str, text: &str, notable: bool) {
        self.bar.inc(1);
        if notable || self.bar.is_hidden() {
            self.line(&format!(
                "{suite} [{}/{}] {text}",
                self.bar.position(),
                self.bar.length().unwrap_or(0)
            ));
        }
    }

    pub fn finish(&self, text: &str) {
        self.bar.finish_and_clear();
        self.line(text);
    }
}
