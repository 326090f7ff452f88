//! The calls of a group that start, finalize and revoke communicators. For a non-blocking communicator they
//! run on a thread of their own.

use std::sync::Arc;

use comm_lib::{Communicator, Config, Error, Result, UniqueId};

use crate::handle::Handle;
use crate::offspring::Requests;
use crate::status::{Progress, without_panics};

pub type Seat = (UniqueId, usize, usize, Config);

#[derive(Default)]
pub struct Jobs {
    pub joins: Vec<(Arc<Handle>, Seat)>,
    pub offspring: Requests,
    pub finals: Vec<Arc<Handle>>,
    pub revoked: Vec<Arc<Handle>>,
}

impl Jobs {
    fn newcomers(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.joins.iter().map(|(handle, _)| handle).chain(self.offspring.children())
    }

    fn handles(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.newcomers().chain(self.existing())
    }

    fn existing(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.offspring.parents().chain(&self.finals).chain(&self.revoked)
    }

    /// Tells the communicators that will now never start why.
    pub fn give_up(&self, error: &Error) {
        self.newcomers().for_each(|handle| handle.fail_to_start(error));
    }

    pub fn run(&self) -> Result<()> {
        let run = || {
            self.revoked.iter().flat_map(|handle| handle.get()).for_each(Communicator::revoke);
            // The old ranks of a grown communicator wait for the new ones, which may be here too.
            let mut joins = self.offspring.prepare_grow_group()?;
            joins.extend(self.joins.iter().cloned());
            let (handles, seats): (Vec<_>, Vec<_>) = joins.into_iter().unzip();
            for (handle, comm) in handles.iter().zip(Communicator::join_group(&seats)?) {
                handle.fill(comm);
            }
            self.offspring.run()?;
            let finished = self.finals.iter().map(|handle| handle.get()?.finish());
            finished.fold(Ok(()), Result::and)
        };
        run().inspect_err(|error| self.give_up(error))
    }

    /// Runs them, or has them run.
    pub fn start(self) -> Result<Progress> {
        // A child's mode plays no part in its own start.
        let joining = self.joins.iter().map(|(handle, _)| handle);
        if !joining.chain(self.existing()).any(|handle| handle.is_non_blocking) {
            return self.run().map(Into::into);
        }
        let jobs = Arc::new(self);
        jobs.handles().for_each(|handle| handle.jobs.begin());
        let own = jobs.clone();
        let started = comm_lib::internal::spawn(c"comm-job", move || {
            if let Err(error) = without_panics(|| own.run()) {
                comm_lib::warn(format_args!("a non-blocking call: {error}"));
                own.give_up(&error);
            }
            Self::end(own);
        });
        started.map(|()| Progress::Ongoing).inspect_err(|error| {
            jobs.give_up(error);
            Self::end(jobs);
        })
    }

    /// The counts go first, so that a caller who sees the end and then destroys is the one who
    /// frees. Otherwise its process could exit under this thread.
    fn end(jobs: Arc<Self>) {
        let counters: Vec<_> = jobs.handles().map(|handle| handle.jobs.clone()).collect();
        drop(jobs);
        counters.iter().for_each(|counter| counter.end());
    }
}
