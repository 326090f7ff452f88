//! The calls of a group that start and finalize communicators. For a non-blocking communicator they
//! run on a thread of their own.

use std::sync::Arc;

use comm_lib::{Communicator, Config, Error, ErrorKind, Result, UniqueId};

use crate::handle::Handle;
use crate::offspring::Requests;
use crate::status::{Progress, without_panics};

pub type Seat = (UniqueId, usize, usize, Config);

#[derive(Default)]
pub struct Jobs {
    pub joins: Vec<(Arc<Handle>, Seat)>,
    pub offspring: Requests,
    pub finals: Vec<Arc<Handle>>,
}

impl Jobs {
    fn newcomers(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.joins.iter().map(|(handle, _)| handle).chain(self.offspring.children())
    }

    fn handles(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.newcomers().chain(self.offspring.parents()).chain(&self.finals)
    }

    /// Tells the communicators that will now never start why.
    pub fn give_up(&self, error: &Error) {
        self.newcomers().for_each(|handle| handle.fail_to_start(error));
    }

    pub fn run(&self) -> Result<()> {
        let run = || {
            if !self.joins.is_empty() {
                let seats: Vec<_> = self.joins.iter().map(|(_, seat)| seat.clone()).collect();
                for ((handle, _), comm) in
                    self.joins.iter().zip(Communicator::join_together(&seats)?)
                {
                    handle.fill(comm);
                }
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
        if !joining
            .chain(self.offspring.parents())
            .chain(&self.finals)
            .any(|handle| handle.is_non_blocking)
        {
            return self.run().map(Into::into);
        }
        let jobs = Arc::new(self);
        jobs.handles().for_each(|handle| handle.jobs.begin());
        let own = jobs.clone();
        let started = std::thread::Builder::new().name("comm-job".into()).spawn(move || {
            if let Err(error) = without_panics(|| own.run()) {
                comm_lib::warn(format_args!("a non-blocking call: {error}"));
                own.give_up(&error);
            }
            Self::end(own);
        });
        started.map(|_| Progress::Ongoing).map_err(|error| {
            let error = Error::new(ErrorKind::System, format!("starting a thread: {error}"));
            jobs.give_up(&error);
            Self::end(jobs);
            error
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
