//! Jobs: the calls that init, split, shrink, grow, finalize or revoke a communicator. Those of one
//! group run together, and on a background thread if a communicator is non-blocking.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use comm_lib::{Communicator, Config, Error, Result, SplitConfig, UniqueId};

use crate::comm::Comm;
use crate::result::{ResultCode, catch_panic};

/// The id, the rank, the number of ranks and the config.
pub type InitArgs = (UniqueId, usize, usize, Config);

/// What a split, a shrink and a grow have in common.
pub struct SplitRequest {
    pub parent: Arc<Comm>,
    pub child: Arc<Comm>,
    pub config: SplitConfig,
}

#[derive(Default)]
pub struct Jobs {
    pub inits: Vec<(Arc<Comm>, InitArgs)>,
    /// With the color and the key.
    pub splits: Vec<(SplitRequest, (Option<u32>, c_int))>,
    /// With the excluded ranks.
    pub shrinks: Vec<(SplitRequest, Vec<usize>)>,
    /// With the new number of ranks, and the id if the caller gave one.
    pub grows: Vec<(SplitRequest, (usize, Option<UniqueId>))>,
    pub finalizes: Vec<Arc<Comm>>,
    pub revokes: Vec<Arc<Comm>>,
}

impl Jobs {
    fn split_requests(&self) -> impl Iterator<Item = &SplitRequest> {
        let splits = self.splits.iter().map(|split| &split.0);
        let shrinks = self.shrinks.iter().map(|shrink| &shrink.0);
        splits.chain(shrinks).chain(self.grows.iter().map(|grow| &grow.0))
    }

    fn new_comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        let children = self.split_requests().map(|request| &request.child);
        self.inits.iter().map(|(comm, _)| comm).chain(children)
    }

    fn existing_comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        let parents = self.split_requests().map(|request| &request.parent);
        parents.chain(&self.finalizes).chain(&self.revokes)
    }

    fn comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        self.new_comms().chain(self.existing_comms())
    }

    /// Gives `error` to each new communicator whose init has not ended.
    pub fn fail_new_comms(&self, error: &Error) {
        self.new_comms().for_each(|comm| comm.finish_init(Err(error.clone())));
    }

    /// Runs the jobs, or starts a thread for them and returns `IN_PROGRESS`.
    pub fn launch(self) -> Result<ResultCode> {
        // Whether a split blocks depends on the parent, not on the child.
        let inits = self.inits.iter().map(|(comm, _)| comm);
        if !inits.chain(self.existing_comms()).any(|comm| comm.is_non_blocking) {
            return self.run().inspect_err(|error| self.fail_new_comms(error)).map(Into::into);
        }
        let jobs = Arc::new(self);
        jobs.comms().for_each(|comm| _ = comm.running_jobs.fetch_add(1, Ordering::AcqRel));
        let thread_jobs = jobs.clone();
        let spawned = comm_lib::internal::spawn(c"comm-job", move || {
            if let Err(error) = catch_panic(|| thread_jobs.run()).flatten() {
                thread_jobs.fail_new_comms(&error);
                comm_lib::warn(format_args!("a non-blocking call: {error}"));
            }
            thread_jobs.finish();
        });
        spawned.map(|()| ResultCode::IN_PROGRESS).inspect_err(|error| {
            jobs.fail_new_comms(error);
            jobs.finish();
        })
    }

    /// Drops the references to the communicators before it marks the jobs as done, so that a later
    /// `ncclCommDestroy` holds the last one. Otherwise the process could exit during the free.
    fn finish(self: Arc<Self>) {
        let counters: Vec<_> = self.comms().map(|comm| comm.running_jobs.clone()).collect();
        drop(self);
        counters.iter().for_each(|counter| _ = counter.fetch_sub(1, Ordering::AcqRel));
    }

    fn run(&self) -> Result<()> {
        self.revokes.iter().flat_map(|comm| comm.inner()).for_each(Communicator::revoke);
        self.run_grows_and_inits()?;
        self.run_splits_and_shrinks()?;
        self.finalizes.iter().map(|comm| comm.inner()?.finish()).fold(Ok(()), Result::and)
    }

    /// These run as one step, because a grow waits for its new ranks, whose inits may be here too.
    fn run_grows_and_inits(&self) -> Result<()> {
        let mut inits = Vec::new();
        for round in rounds(&self.grows) {
            let calls = round.iter().map(|(request, (size, id))| {
                Ok((request.parent.inner()?, *size, *id, request.config.clone()))
            });
            let args = Communicator::prepare_grow_group(&calls.collect::<Result<Vec<_>>>()?)?;
            inits.extend(round.iter().map(|(request, _)| request.child.clone()).zip(args));
        }
        inits.extend(self.inits.iter().cloned());
        let (comms, args): (Vec<_>, Vec<_>) = inits.into_iter().unzip();
        for (comm, inner) in comms.iter().zip(Communicator::join_group(&args)?) {
            comm.finish_init(Ok(inner));
        }
        Ok(())
    }

    fn run_splits_and_shrinks(&self) -> Result<()> {
        for round in rounds(&self.splits) {
            let calls = round.iter().map(|(request, (color, key))| {
                Ok((request.parent.inner()?, *color, *key, request.config.clone()))
            });
            let children = Communicator::split_group(&calls.collect::<Result<Vec<_>>>()?)?;
            for ((request, _), child) in round.iter().zip(children) {
                child.into_iter().for_each(|child| request.child.finish_init(Ok(child)));
            }
        }
        for round in rounds(&self.shrinks) {
            let calls = round.iter().map(|(request, excluded)| {
                Ok((request.parent.inner()?, &excluded[..], request.config.clone()))
            });
            let children = Communicator::shrink_group(&calls.collect::<Result<Vec<_>>>()?)?;
            for ((request, _), child) in round.iter().zip(children) {
                request.child.finish_init(Ok(child));
            }
        }
        Ok(())
    }
}

/// Round `n` has each parent's `n`th request. The requests of a round run in parallel, while those
/// of one parent keep their order.
fn rounds<Args>(requests: &[(SplitRequest, Args)]) -> Vec<Vec<&(SplitRequest, Args)>> {
    let mut rounds: Vec<Vec<_>> = Vec::new();
    for (index, request) in requests.iter().enumerate() {
        let earlier = requests[..index].iter();
        let round = earlier.filter(|other| Arc::ptr_eq(&other.0.parent, &request.0.parent)).count();
        match rounds.get_mut(round) {
            Some(round) => round.push(request),
            None => rounds.push(vec![request]),
        }
    }
    rounds
}
