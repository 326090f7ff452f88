//! Progress on standard error. Failures get a line each. The rest is a bar on a terminal, and a
//! line now and then elsewhere.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::supervisor::cancel;
use crate::sync::Locked;
use harness_triage::model::{self, Outcome, TestId, TestResult};
use harness_triage::secrets;
use harness_triage::text::{counted, printable};

/// The pause between lines doubles from the first to the last. CI services end a silent job.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LAST_PAUSE: Duration = Duration::from_secs(60);

pub struct Progress {
    bar: ProgressBar,
    is_quiet: bool,
    done: AtomicUsize,
    unexpected: AtomicUsize,
    /// Each thread's test, and when it began.
    running: Mutex<BTreeMap<usize, (Instant, TestId)>>,
}

/// A test counts as running until this is dropped.
pub struct Running<'a> {
    progress: &'a Progress,
    thread: usize,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.progress.running.locked().remove(&self.thread);
    }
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
        Self { bar, is_quiet: false, ..Self::quiet() }
    }

    pub fn quiet() -> Self {
        let (done, unexpected, running) = Default::default();
        Self { bar: ProgressBar::hidden(), is_quiet: true, done, unexpected, running }
    }

    pub fn line(&self, text: &str) {
        if self.is_quiet {
            return;
        }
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

    /// Shows the progress of `work`, which runs `count` tests.
    pub fn while_testing(&self, count: usize, threads: usize, work: impl FnOnce()) {
        if count > 0 {
            self.line(&format!("running {}, at most {threads} at a time", counted(count, "test")));
        }
        self.restyle("[{bar:30}] {pos}/{len} {elapsed} {wide_msg}");
        self.bar.set_length(count as u64);
        std::thread::scope(|scope| {
            let (_working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
                while self.bar.is_hidden()
                    && ended.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout)
                {
                    self.line(&self.summary(started));
                    pause = LAST_PAUSE.min(pause * 2);
                }
            });
            work();
        });
    }

    fn summary(&self, started: Instant) -> String {
        let since = |start: &Instant| {
            humantime::format_duration(Duration::from_secs(start.elapsed().as_secs()))
        };
        let [done, unexpected] =
            [&self.done, &self.unexpected].map(|count| count.load(Ordering::Relaxed));
        let (all, unexpected) =
            (self.bar.length().unwrap_or(0), counted(unexpected, "unexpected failure"));
        let oldest =
            self.running.locked().values().min().map(|(start, id)| {
                format!("; {} has run for {}", model::mask_id(id), since(start))
            });
        format!(
            "[{done}/{all}] after {}, {unexpected}{}",
            since(&started),
            oldest.unwrap_or_default()
        )
    }

    /// Adds results that the listing did not have to the total.
    pub fn expect_more(&self, count: usize) {
        self.bar.inc_length(count as u64);
    }

    pub fn running(&self, thread: usize, id: &TestId) -> Running<'_> {
        self.bar.set_message(printable(&secrets::mask_name(&id.name)));
        self.running.locked().insert(thread, (Instant::now(), id.clone()));
        Running { progress: self, thread }
    }

    pub fn finished(&self, suite: &str, id: &TestId, result: &TestResult, is_unexpected: bool) {
        let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
        self.unexpected.fetch_add(is_unexpected.into(), Ordering::Relaxed);
        self.bar.inc(1);
        let (word, note) = match &result.outcome {
            Outcome::Failed(failure) => {
                (failure.kind.name(), if is_unexpected { "" } else { ", known" })
            }
            Outcome::Flaky(_) => ("flaky", ""),
            _ => return,
        };
        let (id, all, seconds) =
            (model::mask_id(id), self.bar.length().unwrap_or(0), result.seconds);
        self.line(&format!("{suite} [{done}/{all}] {word} {id} ({seconds:.2} s{note})"));
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }
}
