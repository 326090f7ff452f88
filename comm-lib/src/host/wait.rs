//! The one place where the host back end waits for peers, so that every wait is bounded.

use std::time::{Duration, Instant};

use super::executor::{Pace, next_round};
use crate::team::{Team, timeout_error};
use crate::{Call, Error, Result};

const POLLS_PER_CLOCK_READ: u32 = 32;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// A call in progress.
pub(super) struct Waiter<'a> {
    pub team: &'a Team,
    pub pace: &'a Pace,
    pub call: &'a Call,
    pub number: u64,
}

impl Waiter<'_> {
    /// Waits until each of `peers` has `arrived`. Any failure ends the communicator.
    #[inline]
    pub async fn until(
        &self,
        peers: impl Iterator<Item = usize> + Clone,
        arrived: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut polls = 0u32;
        let mut started = None;
        let mut next_check = HEALTH_CHECK_INTERVAL;
        for peer in peers.clone() {
            while !arrived(peer) {
                next_round().await;
                polls = polls.wrapping_add(1);
                if !polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
                    continue;
                }
                let waited = started.get_or_insert_with(Instant::now).elapsed();
                if waited >= next_check {
                    next_check = waited + HEALTH_CHECK_INTERVAL;
                    if let Some(error) = self.trouble(peers.clone(), &arrived, waited) {
                        return Err(self.team.fail(error));
                    }
                }
            }
        }
        self.pace.moved();
        Ok(())
    }

    #[cold]
    fn trouble(
        &self,
        peers: impl Iterator<Item = usize>,
        arrived: &impl Fn(usize) -> bool,
        waited: Duration,
    ) -> Option<Error> {
        let missing: Vec<_> = peers.filter(|peer| !arrived(*peer)).collect();
        // A peer may have done its part and gone since it was last looked at.
        let gone = missing.iter().find(|peer| self.team.is_gone(**peer) && !arrived(**peer));
        let during = format!("{} #{}", self.call.operation.name(), self.number);
        if missing.is_empty() {
            None
        } else if let Err(error) = self.team.check() {
            Some(error)
        } else if let Some(peer) = gone {
            Some(self.team.gone_error(*peer, &during))
        } else {
            (waited > self.team.timeout)
                .then(|| timeout_error(&missing, &during, self.team.timeout))
        }
    }
}
