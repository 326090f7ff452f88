//! The warnings and the error of a wait that goes on too long.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::roster::short_name;
use crate::{Config, Error, ErrorKind, Result, log};

/// The step that is named when a wait is for a communicator to form.
pub(super) const JOINING: &str = "the communicator's start";

/// Times one wait of one rank.
#[derive(Clone, Copy)]
pub(crate) struct Timer {
    communicator: [u8; 16],
    rank: usize,
    started: Instant,
    next_warning: Duration,
}

impl Timer {
    pub(super) fn start(communicator: [u8; 16], rank: usize, warn_interval: Duration) -> Self {
        Self { communicator, rank, started: Instant::now(), next_warning: warn_interval }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// `missing` is called only when a warning is due.
    pub fn warn_if_due(&mut self, during: impl Display, missing: impl FnOnce() -> Vec<usize>) {
        if self.elapsed() >= self.next_warning {
            log::alert(format_args!(
                "rank {} of communicator {} has waited {:?} for {} at {during}",
                self.rank,
                short_name(self.communicator),
                self.next_warning,
                name_ranks(&missing())
            ));
            self.next_warning = self.next_warning.max(self.elapsed() / 2).saturating_mul(2);
        }
    }

    /// Warns or fails, as is due, in a communicator's start.
    pub(super) fn check(&mut self, config: &Config, missing: &[usize]) -> Result<()> {
        if self.elapsed() > config.timeout {
            return Err(timeout_error(missing, JOINING, config.timeout));
        }
        self.warn_if_due(JOINING, || missing.to_vec());
        Ok(())
    }

    /// A pause that is short beside the time that has been spent waiting.
    pub fn nap(&self) {
        std::thread::sleep(
            (self.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(20)),
        );
    }
}

fn name_ranks(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    match &numbers[..] {
        [] => "the other ranks".to_owned(),
        [only] => format!("rank {only}"),
        _ => format!("ranks {}", numbers.join(", ")),
    }
}

pub(super) fn timeout_error(missing: &[usize], during: impl Display, waited: Duration) -> Error {
    let message = format!("{} did not arrive at {during} within {waited:?}", name_ranks(missing));
    Error::new(ErrorKind::Timeout, message)
}
