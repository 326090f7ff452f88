//! The warnings and the error of a wait that goes on too long.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::rank_table::short_name;
use crate::{Config, Error, ErrorKind, Result, log};

/// What messages call a wait during init.
pub(super) const INIT_STEP: &str = "communicator init";
const MOST_NAMED_RANKS: usize = 64;

/// Times one wait of one rank.
#[derive(Clone, Copy)]
pub(crate) struct WaitTimer {
    communicator: [u8; 16],
    rank: usize,
    started: Instant,
    next_warning: Duration,
}

impl WaitTimer {
    pub fn start(communicator: [u8; 16], rank: usize, warn_interval: Duration) -> Self {
        Self { communicator, rank, started: Instant::now(), next_warning: warn_interval }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// `missing` names the awaited ranks. It is called only when a warning is due.
    pub fn warn_if_due(&mut self, during: impl Display, missing: impl FnOnce() -> String) {
        if self.elapsed() >= self.next_warning {
            log::warn_always(format_args!(
                "rank {} of communicator {} has waited {:?} for {} at {during}",
                self.rank,
                short_name(self.communicator),
                self.next_warning,
                missing()
            ));
            self.next_warning = self.next_warning.max(self.elapsed() / 2).saturating_mul(2);
        }
    }

    /// Sleeps for a fraction of the time that has been spent waiting.
    pub fn back_off(&self) {
        std::thread::sleep(
            (self.elapsed() / 8).clamp(Duration::from_micros(50), Duration::from_millis(20)),
        );
    }
}

/// A wait during init, which has no communicator's state to watch yet.
pub(crate) struct InitWait<'a> {
    pub timer: WaitTimer,
    pub config: &'a Config,
    pub abort_check: super::AbortCheck<'a>,
}

impl InitWait<'_> {
    /// Fails after an abort or the timeout, and warns at intervals before that.
    pub fn check(&mut self, missing: &[usize]) -> Result<()> {
        (self.abort_check)()?;
        if self.timer.elapsed() > self.config.timeout {
            return Err(timeout_error(missing, INIT_STEP, self.config.timeout));
        }
        self.timer.warn_if_due(INIT_STEP, || name_ranks(missing));
        Ok(())
    }
}

pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().take(MOST_NAMED_RANKS).map(usize::to_string).collect();
    match &numbers[..] {
        [] => "the other ranks".to_owned(),
        [only] => format!("rank {only}"),
        _ if ranks.len() > numbers.len() => {
            format!("ranks {} and {} more", numbers.join(", "), ranks.len() - numbers.len())
        }
        _ => format!("ranks {}", numbers.join(", ")),
    }
}

pub(crate) fn timeout_error(missing: &[usize], during: impl Display, waited: Duration) -> Error {
    let message = format!("{} did not arrive at {during} within {waited:?}", name_ranks(missing));
    Error::new(ErrorKind::Timeout, message)
}
