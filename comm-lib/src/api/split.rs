//! Split, shrink and grow. A new communicator has its parent's settings, and may outlive it.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::collective::ParentCall;
use crate::collective::Signature;
use crate::health::Origin;
use crate::os::thread::run_parallel;
use crate::{AbortHandle, Backend, Communicator, Config, Error, Result, UniqueId, os};

/// Looking for dead ranks reads `/proc`, so with more ranks it is done less often.
const SCAN_TIME_FOR_A_RANK: Duration = Duration::from_micros(100);

/// The settings in which a communicator differs from its parent.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SplitConfig {
    /// In place of the parent's [`Config::max_blocks`].
    pub max_blocks: Option<NonZeroUsize>,
    /// Lets another thread abort the init.
    pub abort_handle: Option<AbortHandle>,
}

/// What tells child communicators of the same ranks apart.
#[derive(Default)]
pub(super) struct SplitCounts {
    /// All ranks make every split.
    splits: AtomicU64,
    /// By list of ranks. Only the ranks in a list count it, so they agree on the number whatever
    /// other shrinks each has joined.
    shrinks: Mutex<HashMap<Vec<usize>, u64>>,
}

impl Communicator {
    /// Makes a communicator for each `color`. Its ranks are ordered by `key`, and then by their
    /// ranks here. Every rank calls this, and a rank without a color gets `None`. After an error,
    /// every rank must [`abort`](Self::abort) first.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.split_with(color, key, &SplitConfig::default())
    }

    fn split_with(
        &self,
        color: Option<u32>,
        key: i32,
        split_config: &SplitConfig,
    ) -> Result<Option<Self>> {
        self.state.check_not_inherited()?;
        self.split_counts.splits.fetch_add(1, Ordering::Relaxed);
        let own = [color.map_or(-1, i64::from), key.into()];
        let was_aborted = self.state.was_aborted();
        let origin =
            if was_aborted { Origin::Shrink(&self.state) } else { Origin::Split(&self.state) };
        let colors_and_keys = match was_aborted {
            true => self.exchange_on_new_comm(&own, split_config)?,
            false => self.host.exchange_in(
                ParentCall { signature: Signature::SPLIT, is_first_piece: true },
                &own,
            )?,
        };
        let mut members: Vec<_> =
            (0..self.size()).filter(|rank| colors_and_keys[*rank][0] == own[0]).collect();
        members.sort_by_key(|rank| colors_and_keys[*rank][1]);
        color.map(|_| self.create_child(members, origin, self.config_for(split_config))).transpose()
    }

    /// Makes several [`split`](Self::split) calls at once, for a thread that holds several ranks.
    pub fn split_group(
        calls: &[(&Self, Option<u32>, i32, SplitConfig)],
    ) -> Result<Vec<Option<Self>>> {
        run_parallel(calls, |(comm, color, key, split_config)| {
            comm.split_with(*color, *key, split_config)
        })
    }

    /// Makes a communicator without the `excluded` ranks, which may be dead. All other ranks call
    /// this with the same list, and keep their order. If this communicator has failed on a GPU, it
    /// is aborted first.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.shrink_with(excluded, &SplitConfig::default())
    }

    fn shrink_with(&self, excluded: &[usize], split_config: &SplitConfig) -> Result<Self> {
        let members = self.remaining_ranks(excluded)?;
        self.release_if_failed();
        self.create_child(members, Origin::Shrink(&self.state), self.config_for(split_config))
    }

    /// Init uses the GPU, and its work could be queued behind a stream that a failed call holds.
    fn release_if_failed(&self) {
        if self.device().is_some() && self.check().is_err() {
            self.abort();
        }
    }

    /// Makes several [`shrink`](Self::shrink) calls at once, for a thread that holds several ranks.
    pub fn shrink_group(calls: &[(&Self, &[usize], SplitConfig)]) -> Result<Vec<Self>> {
        // Validated first, or the valid calls would wait for the invalid one for ever.
        calls
            .iter()
            .try_for_each(|(comm, excluded, _)| comm.remaining_ranks(excluded).map(drop))?;
        run_parallel(calls, |(comm, excluded, split_config)| {
            comm.shrink_with(excluded, split_config)
        })
    }

    /// The ranks that [`shrink`](Self::shrink) would keep, or why it would refuse.
    pub fn remaining_ranks(&self, excluded: &[usize]) -> Result<Vec<usize>> {
        self.state.check_not_inherited()?;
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
        let excluded = HashSet::<_>::from_iter(excluded);
        Ok((0..self.size()).filter(|rank| !excluded.contains(rank)).collect())
    }

    /// An id for the next [`grow`](Self::grow). One rank makes it, and hands it to the new ranks.
    pub fn unique_id(&self) -> Result<UniqueId> {
        self.state.check_not_inherited()?;
        let id = UniqueId::for_config(&self.config)?;
        Ok(*os::lock(&self.grow_id).insert(id))
    }

    /// Makes a communicator of `size` ranks, in which this one's ranks keep their numbers. They all
    /// call this, and the new ranks [`join`](Self::join) with the [`unique_id`](Self::unique_id).
    pub fn grow(&self, size: usize) -> Result<Self> {
        Self::join_group(&Self::prepare_grow_group(&[(self, size, None, SplitConfig::default())])?)
            .map(|mut new| new.remove(0))
    }

    /// Whether [`grow`](Self::grow) would accept `size`.
    pub fn check_can_grow_to(&self, size: usize) -> Result<()> {
        self.state.check_not_inherited()?;
        match size > self.size() {
            true => Self::validate_rank(self.rank(), size),
            false => {
                Err(Error::argument(format!("grow: {} ranks cannot grow to {size}", self.size())))
            }
        }
    }

    /// The first half of several [`grow`](Self::grow) calls. Returns the arguments for
    /// [`join_group`](Self::join_group). A rank that knows the id may pass it.
    pub fn prepare_grow_group(
        calls: &[(&Self, usize, Option<UniqueId>, SplitConfig)],
    ) -> Result<Vec<(UniqueId, usize, usize, Config)>> {
        calls.iter().try_for_each(|(comm, size, ..)| comm.check_can_grow_to(*size))?;
        run_parallel(calls, |(comm, size, given, split_config)| {
            comm.release_if_failed();
            let made = os::lock(&comm.grow_id).take();
            let own = given.or(made).map_or([0; UniqueId::BYTES], |id| id.to_bytes());
            let known = comm.exchange_on_new_comm(&own, split_config)?;
            let mut ids = known.iter().filter_map(|bytes| UniqueId::from_bytes(bytes).ok());
            match ids.next() {
                Some(id) if ids.all(|other| other == id) => {
                    Ok((id, comm.rank(), *size, comm.config_for(split_config)))
                }
                Some(_) => Err(Error::usage("grow: the ranks have different ids")),
                None => Err(Error::usage("grow: no rank has made or given an id")),
            }
        })
    }

    /// All-gathers `own` on a temporary communicator, so that it works after this one has failed.
    fn exchange_on_new_comm<T: bytemuck::Pod>(
        &self,
        own: &T,
        split_config: &SplitConfig,
    ) -> Result<Vec<T>> {
        let config = Config { backend: Backend::Host, ..self.config_for(split_config) };
        let temporary =
            self.create_child((0..self.size()).collect(), Origin::Shrink(&self.state), config)?;
        split_config
            .abort_handle
            .clone()
            .unwrap_or_default()
            .during(temporary.state.aborter(), || temporary.host.exchange(own))
    }

    fn config_for(&self, split_config: &SplitConfig) -> Config {
        Config {
            timeout: self.state.timeout(),
            max_blocks: split_config.max_blocks.or(self.config.max_blocks),
            abort_handle: split_config.abort_handle.clone(),
            ..self.config.clone()
        }
    }

    /// Fails if a rank of a child will never begin it.
    fn check_members(&self, members: &[usize], is_split: bool) -> Result<()> {
        if is_split {
            self.state.check_last_collective(Signature::SPLIT)?;
        }
        // A rank may finish a split and exit before this one has begun it. From another node, that
        // can look like a death.
        let mut watched =
            members.iter().filter(|rank| !is_split || self.state.local_rank(**rank).is_some());
        watched.find(|rank| self.state.has_died(**rank)).map_or(Ok(()), |rank| {
            Err(Error::lost(
                *rank,
                format!("rank {rank} of the parent communicator is dead or unreachable"),
            ))
        })
    }

    fn create_child(&self, members: Vec<usize>, origin: Origin, config: Config) -> Result<Self> {
        let (shrinks, is_split) =
            (|| os::lock(&self.split_counts.shrinks), matches!(origin, Origin::Split(_)));
        let number = match is_split {
            true => !self.split_counts.splits.load(Ordering::Relaxed),
            false => shrinks().get(&members).copied().unwrap_or(0),
        };
        let was_aborted = self.state.was_aborted();
        let (started, next_scan) = (Instant::now(), Cell::new(Duration::ZERO));
        let abort_check = || {
            if started.elapsed() >= next_scan.get() {
                self.check_members(&members, is_split)?;
                next_scan
                    .set(started.elapsed() + SCAN_TIME_FOR_A_RANK * self.state.local_size() as u32);
            }
            if !was_aborted && self.state.was_aborted() { self.state.check() } else { Ok(()) }
        };
        let rank_table = self.state.rank_table.of(&members, number);
        let child = Self::start(
            rank_table,
            origin,
            Some(self.host.transports.network.clone()),
            &config,
            Instant::now(),
            &abort_check,
        )
        .map_err(|error| {
            next_scan.take();
            abort_check().err().unwrap_or_else(|| with_parent_ranks(error, &members))
        })?;
        // A shrink counts only after success, so that a second attempt can pair with a late rank's first.
        if !is_split {
            shrinks().insert(members, number + 1);
        }
        Ok(child)
    }
}

/// A failed init names ranks by their new numbers, but the caller knows only the old ones.
fn with_parent_ranks(error: Error, members: &[usize]) -> Error {
    if members.iter().copied().eq(0..members.len()) {
        return error;
    }
    const MOST_LISTED: usize = 64;
    let more = if members.len() > MOST_LISTED { " and so on" } else { "" };
    let numbers = format!(
        "ranks are numbered as in the new communicator, of old ranks {:?}{more}",
        &members[..members.len().min(MOST_LISTED)]
    );
    let rank = error.rank().and_then(|rank| members.get(rank).copied());
    error.with_rank(rank).with_message(|text| format!("{text} ({numbers})"))
}
