//! Communicators of some of another's ranks. They have its settings, and outlive it.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::call::Whole;
use crate::communicator::side_by_side;
use crate::signature::Signature;
use crate::{Communicator, Config, Error, ErrorKind, Interrupt, Result};

/// The settings in which a communicator differs from its parent.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// In place of the parent's [`Config::max_blocks`].
    pub max_blocks: Option<NonZeroUsize>,
    /// Lets another thread end the start.
    pub interrupt: Option<Interrupt>,
}

/// How often each list of members has been made into a communicator. Only its members count it, so
/// they agree whatever else each has taken part in.
#[derive(Default)]
pub(crate) struct Births(Mutex<HashMap<Vec<usize>, u64>>);

impl Communicator {
    /// Makes a communicator for each `color`, with its ranks in the order of their `key`s and then
    /// of their ranks here. Every rank calls this. One without a color gets none.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_with(color, key, &Changes::default())
    }

    fn split_with(&self, color: Option<u32>, key: i32, changes: &Changes) -> Result<Option<Self>> {
        self.team.check_is_no_copy()?;
        let own = [color.map_or(-1, i64::from), key.into()];
        let wishes =
            self.host.exchange_in(Whole { signature: Signature::SPLIT, begins: true }, &own)?;
        let mut members: Vec<_> =
            (0..self.size()).filter(|rank| wishes[*rank][0] == own[0]).collect();
        members.sort_by_key(|rank| wishes[*rank][1]);
        color.map(|_| self.bear(members, changes)).transpose()
    }

    /// Makes several [`split`](Self::split) calls at once, for a thread that holds several ranks.
    pub fn split_together(
        calls: &[(&Self, Option<u32>, i32, Changes)],
    ) -> Result<Vec<Option<Self>>> {
        side_by_side(calls, |(comm, color, key, changes)| comm.split_with(*color, *key, changes))
    }

    /// Makes a communicator without the `excluded` ranks. All others call this, with the same
    /// list, and keep their order. It works after a failure too, and the excluded may be dead.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.bear(self.survivors(excluded)?, &Changes::default())
    }

    /// Makes several [`shrink`](Self::shrink) calls at once, for a thread that holds several ranks.
    pub fn shrink_together(calls: &[(&Self, &[usize], Changes)]) -> Result<Vec<Self>> {
        // Or the other calls would wait for the bad one until the timeout.
        calls.iter().try_for_each(|(comm, excluded, _)| comm.survivors(excluded).map(drop))?;
        side_by_side(calls, |(comm, excluded, changes)| {
            comm.bear(comm.survivors(excluded)?, changes)
        })
    }

    /// The ranks that [`shrink`](Self::shrink) would keep, or why it would refuse.
    pub fn survivors(&self, excluded: &[usize]) -> Result<Vec<usize>> {
        self.team.check_is_no_copy()?;
        if let Some(rank) = excluded.iter().find(|rank| **rank >= self.size()) {
            return Err(Error::argument(format!(
                "shrink: there is no rank {rank} among {}",
                self.size()
            )));
        }
        if excluded.contains(&self.rank()) {
            return Err(Error::argument(format!(
                "shrink: rank {} is excluded, so it must not call",
                self.rank()
            )));
        }
        Ok((0..self.size()).filter(|rank| !excluded.contains(rank)).collect())
    }

    fn bear(&self, members: Vec<usize>, changes: &Changes) -> Result<Self> {
        let births = || self.births.0.lock().unwrap_or_else(PoisonError::into_inner);
        let number = births().get(&members).copied().unwrap_or(0);
        let was_aborted = self.team.was_aborted();
        let news = || match members.iter().find(|rank| self.team.has_died(**rank)) {
            Some(rank) => Err(Error::new(
                ErrorKind::Remote,
                format!("rank {rank} of the parent communicator is dead or unreachable"),
            )),
            None if !was_aborted && self.team.was_aborted() => self.team.check(),
            None => Ok(()),
        };
        let roster = self.team.roster.of(&members, number);
        let config = Config {
            max_blocks: changes.max_blocks.or(self.config.max_blocks),
            interrupt: changes.interrupt.clone(),
            ..self.config.clone()
        };
        let child = Self::start(roster, &config, Instant::now(), &news)?;
        // Only now, so that a second attempt can meet a late rank's first.
        births().insert(members, number + 1);
        Ok(child)
    }
}
