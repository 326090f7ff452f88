//! Splitting, shrinking and growing.

use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::sync::Arc;

use comm_lib::{Communicator, Config, Result, SplitConfig, UniqueId};

use crate::group::with_start;
use crate::handle::{Comm, Handle, natural};
use crate::jobs::Seat;
use crate::options::{Options, RawConfig};
use crate::starting::{RawId, ncclCommInitRankConfig};
use crate::status::{Status, answer, invalid};

const NO_COLOR: c_int = -1;
const SAME_RANK: c_int = -1;
const SHRINK_DEFAULT: c_int = 0;
const SHRINK_ABORT: c_int = 1;

struct Family {
    parent: Arc<Handle>,
    child: Arc<Handle>,
    changes: SplitConfig,
}

impl Family {
    /// Without a config, the child has its parent's.
    unsafe fn new(parent: Comm, config: *const RawConfig) -> Result<Self> {
        // SAFETY: the crate's conditions.
        let parent = unsafe { Handle::share(parent) }?;
        let (backend, mut changes) = (parent.as_parent()?.backend(), SplitConfig::default());
        let mut is_non_blocking = parent.is_non_blocking;
        if !config.is_null() {
            // SAFETY: the crate's conditions.
            let options = unsafe { Options::read(config) }?;
            let own = options.applied_to(Config::from_env_on(backend)?);
            changes.max_blocks = own.max_blocks.or(Some(NonZeroUsize::MAX));
            is_non_blocking = options.is_non_blocking;
        }
        let child = Handle::new(is_non_blocking);
        changes.abort_handle = Some(child.abort_handle.clone());
        Ok(Self { parent, child, changes })
    }
}

/// The calls of one group, which may be for several ranks of a communicator.
#[derive(Default)]
pub struct Requests {
    splits: Vec<(Family, (Option<u32>, c_int))>,
    shrinks: Vec<(Family, Vec<usize>)>,
    grows: Vec<(Family, (usize, Option<UniqueId>))>,
}

impl Requests {
    fn families(&self) -> impl Iterator<Item = &Family> {
        let splits = self.splits.iter().map(|split| &split.0);
        splits
            .chain(self.shrinks.iter().map(|shrink| &shrink.0))
            .chain(self.grows.iter().map(|grow| &grow.0))
    }

    pub fn parents(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.families().map(|family| &family.parent)
    }

    pub fn children(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.families().map(|family| &family.child)
    }

    pub fn prepare_grow_group(&self) -> Result<Vec<(Arc<Handle>, Seat)>> {
        let mut joins = Vec::new();
        for round in rounds(&self.grows) {
            let calls = round.iter().map(|(family, (size, id))| {
                Ok((family.parent.get()?, *size, *id, family.changes.clone()))
            });
            let seats = Communicator::prepare_grow_group(&calls.collect::<Result<Vec<_>>>()?)?;
            joins.extend(round.iter().map(|(family, _)| family.child.clone()).zip(seats));
        }
        Ok(joins)
    }

    /// The splits and the shrinks.
    pub fn run(&self) -> Result<()> {
        for round in rounds(&self.splits) {
            let calls = round.iter().map(|(family, (color, key))| {
                Ok((family.parent.get()?, *color, *key, family.changes.clone()))
            });
            fill(&round, Communicator::split_group(&calls.collect::<Result<Vec<_>>>()?)?);
        }
        for round in rounds(&self.shrinks) {
            let calls = round.iter().map(|(family, excluded)| {
                Ok((family.parent.get()?, &excluded[..], family.changes.clone()))
            });
            let children = Communicator::shrink_group(&calls.collect::<Result<Vec<_>>>()?)?;
            fill(&round, children.into_iter().map(Some));
        }
        Ok(())
    }
}

/// Each parent's first call, then its second, and so on, since they must keep their order.
fn rounds<Wish>(requests: &[(Family, Wish)]) -> Vec<Vec<&(Family, Wish)>> {
    let mut rounds: Vec<Vec<_>> = Vec::new();
    for (place, request) in requests.iter().enumerate() {
        let siblings = requests[..place]
            .iter()
            .filter(|earlier| Arc::ptr_eq(&earlier.0.parent, &request.0.parent));
        match rounds.get_mut(siblings.count()) {
            Some(round) => round.push(request),
            None => rounds.push(vec![request]),
        }
    }
    rounds
}

fn fill<Wish>(round: &[&(Family, Wish)], children: impl IntoIterator<Item = Option<Communicator>>) {
    for ((family, _), child) in round.iter().zip(children) {
        child.into_iter().for_each(|child| family.child.fill(child));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: Comm,
    color: c_int,
    key: c_int,
    result: *mut Comm,
    config: *const RawConfig,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        with_start("ncclCommSplit", result, |jobs| {
            let family = Family::new(comm, config)?;
            let color = (color != NO_COLOR).then(|| natural(color, "color")).transpose()?;
            let child = color.map(|_| family.child.clone());
            jobs.offspring.splits.push((family, (color.map(|color| color as u32), key)));
            Ok(child)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: Comm,
    excluded: *const c_int,
    count: c_int,
    result: *mut Comm,
    config: *const RawConfig,
    flags: c_int,
) -> Status {
    // SAFETY: the crate's conditions, by which the list has `count` entries.
    unsafe {
        with_start("ncclCommShrink", result, |jobs| {
            let family = Family::new(comm, config)?;
            let count = natural(count, "number of excluded ranks")?;
            if excluded.is_null() && count > 0 {
                return Err(invalid("the list of excluded ranks is null"));
            }
            let excluded = (0..count)
                .map(|index| natural(excluded.add(index).read(), "excluded rank"))
                .collect::<Result<Vec<_>>>()?;
            // A refused call must not abort anything.
            family.parent.get()?.remaining_ranks(&excluded)?;
            match flags {
                SHRINK_DEFAULT => {}
                SHRINK_ABORT => family.parent.get()?.abort(),
                _ => return Err(invalid(format!("{flags} is not a flag for shrinking"))),
            }
            let child = family.child.clone();
            jobs.offspring.shrinks.push((family, excluded));
            Ok(Some(child))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetUniqueId(comm: Comm, id: *mut RawId) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        answer("ncclCommGetUniqueId", id, || {
            Ok(RawId(Handle::share(comm)?.as_parent()?.unique_id()?.to_bytes()))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGrow(
    comm: Comm,
    size: c_int,
    id: *const RawId,
    rank: c_int,
    result: *mut Comm,
    config: *const RawConfig,
) -> Status {
    // SAFETY: the crate's conditions.
    unsafe {
        if comm.is_null() && !id.is_null() {
            return ncclCommInitRankConfig(result, size, id.read(), rank, config);
        }
        with_start("ncclCommGrow", result, |jobs| {
            if comm.is_null() || rank != SAME_RANK {
                return Err(invalid(
                    "an old rank gives its communicator and the rank -1, and a new one the id and its rank",
                ));
            }
            let (family, size) = (Family::new(comm, config)?, natural(size, "number of ranks")?);
            family.parent.get()?.check_can_grow_to(size)?;
            // As in NCCL, an old rank may pass an id that it never filled in.
            let id = id.as_ref().and_then(|id| UniqueId::from_bytes(&id.0).ok());
            let child = family.child.clone();
            jobs.offspring.grows.push((family, (size, id)));
            Ok(Some(child))
        })
    }
}
