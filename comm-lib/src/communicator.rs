use std::panic::resume_unwind;
use std::sync::Arc;

use crate::team::{self, Team};
use crate::{Backend, Call, Config, Error, ErrorKind, Result, UniqueId, gpu, host};

/// One rank's end of a set of ranks that communicate.
///
/// All ranks make the same collective calls in the same order. A failure while communicating is
/// final and reaches every rank. Dropping it waits for its queued GPU work, except in graphs.
pub struct Communicator {
    // Dropped first, so that queued kernels finish before peers are told that this rank has left.
    gpu: Option<gpu::Engine>,
    pub(crate) host: host::Engine,
    team: Arc<Team>,
}

impl Communicator {
    /// Joins the communicator that `id` names as `rank`, and waits for all `size` ranks.
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        let team = Arc::new(Team::meet(id, rank, size, config.timeout)?);
        let host = host::Engine::new(team.clone());
        let gpu = start_gpu(&team, &host, config).map_err(|error| team.fail(error))?;
        host.restart_numbering();
        Ok(Self { gpu, host, team })
    }

    /// Makes every rank of a new communicator in this process, one for each of `configs`.
    pub fn join_all(configs: &[Config]) -> Result<Vec<Self>> {
        team::check_seat(0, configs.len())?;
        let id = UniqueId::new()?;
        let seats = configs.iter().enumerate();
        let seats = seats
            .map(|(rank, config)| (id, rank, configs.len(), config.clone().on_current_device()));
        Self::join_together(&seats.collect::<Vec<_>>())
    }

    /// Makes several [`join`](Self::join) calls at once, which one thread needs in order to hold
    /// more than one rank of a communicator.
    pub fn join_together(seats: &[(UniqueId, usize, usize, Config)]) -> Result<Vec<Self>> {
        // Or the other seats would wait for the bad one until the timeout.
        seats.iter().try_for_each(|(_, rank, size, _)| team::check_seat(*rank, *size))?;
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = seats
                .iter()
                .map(|(id, rank, size, config)| {
                    scope.spawn(|| Self::join(id, *rank, *size, config))
                })
                .collect();
            let joined = threads.into_iter().map(|thread| thread.join());
            joined.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
        });
        // The rank that failed first explains it best.
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        match errors.min_by_key(|error| error.kind() == ErrorKind::Remote) {
            Some(error) => Err(error.clone()),
            None => results.into_iter().collect(),
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.team.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.team.size
    }

    /// The back end in use, never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        if self.gpu.is_some() { Backend::Cuda } else { Backend::Host }
    }

    /// The ordinal of this rank's GPU, if it has one.
    pub fn device(&self) -> Option<usize> {
        self.gpu.as_ref().map(gpu::Engine::ordinal)
    }

    /// The error that ended the communicator, if any. GPU work is asynchronous, so its results
    /// are good only if this succeeds after the stream has been synchronised.
    pub fn check(&self) -> Result<()> {
        self.gpu.as_ref().map_or_else(|| self.team.check(), gpu::Engine::check)
    }

    /// Makes this rank's calls fail, in any thread, and ends its waiting kernels. Other ranks
    /// fail when they next need this one.
    pub fn abort(&self) {
        self.team.abort();
        if let Some(gpu) = &self.gpu {
            gpu.stop();
        }
    }

    /// Runs a call on host memory to its end, or queues one that has a stream.
    ///
    /// # Safety
    /// The buffers have the lengths that the [`Operation`](crate::Operation) states, and nothing
    /// else writes them, or reads the output, until the call is done. With a stream, it and the
    /// buffers belong to this rank's GPU.
    pub unsafe fn submit(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise, and `admit` validates the call.
        unsafe {
            match self.admit(call)? {
                Some(gpu) => gpu.launch(call),
                None => self.host.run(call),
            }
        }
    }

    /// Checks a call without running it, and returns the GPU engine if it is the one to run it.
    pub(crate) fn admit(&self, call: &Call) -> Result<Option<&gpu::Engine>> {
        call.validate(self.rank(), self.size())?;
        match (call.stream, &self.gpu) {
            (None, _) => Ok(None),
            (Some(_), Some(gpu)) => gpu::validate(call).map(|_| Some(gpu)),
            (Some(_), None) => Err(call.invalid("the host back end has no streams")),
        }
    }
}

fn start_gpu(
    team: &Arc<Team>,
    host: &host::Engine,
    config: &Config,
) -> Result<Option<gpu::Engine>> {
    let on_gpu =
        config.backend == Backend::Cuda || config.backend == Backend::Auto && gpu::is_present()?;
    let choices = host.exchange(&u8::from(on_gpu))?;
    let first = |choice| choices.iter().position(|other| *other == choice);
    if let (Some(on_host), Some(on_cuda)) = (first(0), first(1)) {
        return Err(Error::usage(format!(
            "rank {on_host} uses the host back end and rank {on_cuda} uses cuda; set COMM_BACKEND"
        )));
    }
    on_gpu.then(|| gpu::Engine::start(team, host, config)).transpose()
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {}, {:?})", self.rank(), self.size(), self.backend())
    }
}
