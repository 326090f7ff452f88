//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::supervisor::cancel;
use harness_triage::model::{self, Outcome, TestId, TestResult};
use harness_triage::secrets;
use harness_triage::text::{counted, printable};

pub struct Progress {
    bar: ProgressBar,
    done: AtomicUsize,
}

impl Progress {
    pub fn new() -> Self {
        let in_ci =
            std::env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false");
        let is_interactive = std::io::stderr().is_terminal() && !in_ci;
        let bar = if is_interactive { ProgressBar::new(0) } else { ProgressBar::hidden() };
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self { bar, done: AtomicUsize::new(0) }
    }

    pub fn line(&self, text: &str) {
        let line = printable(&secrets::mask(text)) + "\n";
        self.bar.suspend(|| {
            cancel::has_room(std::io::stderr().as_fd())
                .then(|| std::io::stderr().write_all(line.as_bytes()))
        });
    }

    fn restyle(&self, template: &str) {
        let style = ProgressStyle::with_template(template).expect("valid");
        self.bar.set_style(style.progress_chars("=> "));
        self.bar.reset();
    }

    /// Announces work of unknown length.
    pub fn busy(&self, text: &str) {
        self.line(text);
        self.restyle("{spinner} {elapsed}");
    }

    pub fn start_tests(&self, count: usize, threads: usize) {
        if count > 0 {
            self.line(&format!("running {}, at most {threads} at a time", counted(count, "test")));
        }
        self.restyle("[{bar:30}] {pos}/{len} {elapsed} {wide_msg}");
        self.bar.set_length(count as u64);
    }

    /// Adds results that the listing did not have to the total.
    pub fn expect_more(&self, count: usize) {
        self.bar.inc_length(count as u64);
    }

    pub fn running(&self, id: &TestId) {
        self.bar.set_message(printable(&secrets::mask_name(&id.name)));
    }

    /// While the bar is shown, only a failure gets a line.
    pub fn finished(&self, suite: &str, id: &TestId, result: &TestResult) {
        let word = match &result.outcome {
            Outcome::Passed => "pass",
            Outcome::Flaky(_) => "flaky",
            Outcome::Failed(failure) => failure.kind.name(),
            Outcome::Skipped(_) => "skip",
            Outcome::Blocked | Outcome::NotRun => "not run",
        };
        let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
        self.bar.inc(1);
        if result.outcome.is_failure() || self.bar.is_hidden() {
            let id = model::mask_id(id);
            let (all, seconds) = (self.bar.length().unwrap_or(0), result.seconds);
            self.line(&format!("{suite} [{done}/{all}] {word} {id} ({seconds:.2} s)"));
        }
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }
}
