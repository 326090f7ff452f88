//! Communicators of another's ranks, or of more. They have its settings, and outlive it.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::call::Whole;
use crate::signature::Signature;
use crate::thread::side_by_side;
use crate::{AbortHandle, Backend, Communicator, Config, Error, ErrorKind, Result, UniqueId};

/// The settings in which a communicator differs from its parent.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SplitConfig {
    /// In place of the parent's [`Config::max_blocks`].
    pub max_blocks: Option<NonZeroUsize>,
    /// Lets another thread end the start.
    pub abort_handle: Option<AbortHandle>,
}

/// How often each list of members has been made into a communicator. Only its members count it, so
/// they agree whatever else each has taken part in.
#[derive(Default)]
pub(crate) struct Births(Mutex<HashMap<Vec<usize>, u64>>);

impl Communicator {
    /// Makes a communicator for each `color`, with its ranks in the order of their `key`s and then
    /// of their ranks here. Every rank calls this. One without a color gets none. After an error,
    /// every rank must [`abort`](Self::abort) first.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_with(color, key, &SplitConfig::default())
    }

    fn split_with(
        &self,
        color: Option<u32>,
        key: i32,
        changes: &SplitConfig,
    ) -> Result<Option<Self>> {
        self.team.check_is_no_copy()?;
        let own = [color.map_or(-1, i64::from), key.into()];
        let wishes = match self.team.was_aborted() {
            true => self.exchange_on_new_links(&own, changes)?,
            false => {
                self.host.exchange_in(Whole { signature: Signature::SPLIT, begins: true }, &own)?
            }
        };
        let mut members: Vec<_> =
            (0..self.size()).filter(|rank| wishes[*rank][0] == own[0]).collect();
        members.sort_by_key(|rank| wishes[*rank][1]);
        color.map(|_| self.bear(members, self.config_for(changes))).transpose()
    }

    /// Makes several [`split`](Self::split) calls at once, for a thread that holds several ranks.
    pub fn split_group(
        calls: &[(&Self, Option<u32>, i32, SplitConfig)],
    ) -> Result<Vec<Option<Self>>> {
        side_by_side(calls, |(comm, color, key, changes)| comm.split_with(*color, *key, changes))
    }

    /// Makes a communicator without the `excluded` ranks. All others call this, with the same
    /// list, and keep their order. The excluded may be dead. After an error, it aborts this one.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.shrink_with(excluded, &SplitConfig::default())
    }

    fn shrink_with(&self, excluded: &[usize], changes: &SplitConfig) -> Result<Self> {
        let members = self.remaining_ranks(excluded)?;
        self.release_if_failed();
        self.bear(members, self.config_for(changes))
    }

    /// A start uses the GPU, and could be queued behind a stream that a failed call holds.
    fn release_if_failed(&self) {
        if self.device().is_some() && self.check().is_err() {
            self.abort();
        }
    }

    /// Makes several [`shrink`](Self::shrink) calls at once, for a thread that holds several ranks.
    pub fn shrink_group(calls: &[(&Self, &[usize], SplitConfig)]) -> Result<Vec<Self>> {
        // Or the other calls would wait for the bad one for ever.
        calls
            .iter()
            .try_for_each(|(comm, excluded, _)| comm.remaining_ranks(excluded).map(drop))?;
        side_by_side(calls, |(comm, excluded, changes)| comm.shrink_with(excluded, changes))
    }

    /// The ranks that [`shrink`](Self::shrink) would keep, or why it would refuse.
    pub fn remaining_ranks(&self, excluded: &[usize]) -> Result<Vec<usize>> {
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

    /// An id for the next [`grow`](Self::grow). One rank makes it, and hands it to the new ranks.
    pub fn unique_id(&self) -> Result<UniqueId> {
        self.team.check_is_no_copy()?;
        let id = UniqueId::for_config(&self.config)?;
        Ok(*self.id_for_growing.lock().unwrap_or_else(PoisonError::into_inner).insert(id))
    }

    /// Makes a communicator of `size` ranks, in which this one's ranks keep their numbers. They all
    /// call this, and the new ranks [`join`](Self::join) with the [`unique_id`](Self::unique_id).
    pub fn grow(&self, size: usize) -> Result<Self> {
        Self::join_group(&Self::prepare_grow_group(&[(self, size, None, SplitConfig::default())])?)
            .map(|mut new| new.remove(0))
    }

    /// Whether [`grow`](Self::grow) would accept `size`.
    pub fn check_can_grow_to(&self, size: usize) -> Result<()> {
        self.team.check_is_no_copy()?;
        match size > self.size() {
            true => Self::validate_rank(self.rank(), size),
            false => {
                Err(Error::argument(format!("grow: {} ranks cannot grow to {size}", self.size())))
            }
        }
    }

    /// The first half of several [`grow`](Self::grow) calls: what each is to pass to
    /// [`join_group`](Self::join_group). A rank that knows the id may give it.
    pub fn prepare_grow_group(
        calls: &[(&Self, usize, Option<UniqueId>, SplitConfig)],
    ) -> Result<Vec<(UniqueId, usize, usize, Config)>> {
        calls.iter().try_for_each(|(comm, size, ..)| comm.check_can_grow_to(*size))?;
        side_by_side(calls, |(comm, size, given, changes)| {
            comm.release_if_failed();
            let made = comm.id_for_growing.lock().unwrap_or_else(PoisonError::into_inner).take();
            let own = given.or(made).map_or([0; UniqueId::BYTES], |id| id.to_bytes());
            let known = comm.exchange_on_new_links(&own, changes)?;
            let mut ids = known.iter().filter_map(|bytes| UniqueId::from_bytes(bytes).ok());
            match ids.next() {
                Some(id) if ids.all(|other| other == id) => {
                    Ok((id, comm.rank(), *size, comm.config_for(changes)))
                }
                Some(_) => Err(Error::usage("grow: the ranks have different ids")),
                None => Err(Error::usage("grow: no rank has made or given an id")),
            }
        })
    }

    /// Every rank's `own` value, whatever state this communicator's own links are in.
    fn exchange_on_new_links<T: bytemuck::Pod>(
        &self,
        own: &T,
        changes: &SplitConfig,
    ) -> Result<Vec<T>> {
        let config = Config { backend: Backend::Host, ..self.config_for(changes) };
        let temporary = self.bear((0..self.size()).collect(), config)?;
        changes
            .abort_handle
            .clone()
            .unwrap_or_default()
            .during(&temporary.team, || temporary.host.exchange(own))
    }

    fn config_for(&self, changes: &SplitConfig) -> Config {
        Config {
            timeout: self.team.timeout(),
            max_blocks: changes.max_blocks.or(self.config.max_blocks),
            abort_handle: changes.abort_handle.clone(),
            ..self.config.clone()
        }
    }

    fn bear(&self, members: Vec<usize>, config: Config) -> Result<Self> {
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
        let child = Self::start(roster, &config, Instant::now(), &news)
            .map_err(|error| news().err().unwrap_or_else(|| with_parent_ranks(error, &members)))?;
        // Only now, so that a second attempt can meet a late rank's first.
        births().insert(members, number + 1);
        Ok(child)
    }
}

/// A failed start names ranks by their new numbers, and its caller knows only the old ones.
fn with_parent_ranks(error: Error, members: &[usize]) -> Error {
    if members.iter().copied().eq(0..members.len()) {
        return error;
    }
    let numbers =
        format!("ranks are numbered as in the new communicator, of old ranks {members:?}");
    Error::new(error.kind(), format!("{error} ({numbers})"))
}
