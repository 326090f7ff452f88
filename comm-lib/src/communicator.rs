use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Instant;

use crate::background::Background;
use crate::launcher::Launch;
use crate::log::{self, Subsystem, info};
use crate::offspring::Births;
use crate::team::{self, News, Plane, Roster, StatusFile, Team, short_name};
use crate::{Backend, Call, Config, Error, ErrorKind, Result, UniqueId, gpu, host};

/// One rank's end of a set of ranks that communicate.
///
/// All ranks make the same collective calls in the same order. A failure while communicating is
/// final and reaches every rank. Dropping it waits for its queued GPU work, except in graphs.
pub struct Communicator {
    // Dropped first, so that queued kernels finish before peers are told that this rank has left.
    gpu: Option<gpu::Engine>,
    pub(crate) host: host::Engine,
    _monitor: Option<Background>,
    pub(crate) team: Arc<Team>,
    pub(crate) config: Config,
    pub(crate) births: Births,
}

impl Communicator {
    /// The largest [`size`](Self::size).
    pub const MAX_RANKS: usize = team::MAX_RANKS;

    /// Whether a communicator can have `size` ranks, and `rank` is one of them.
    pub fn check_seat(rank: usize, size: usize) -> Result<()> {
        team::check_seat(rank, size)
    }

    /// Joins the communicator that `id` names as `rank`, and waits for all `size` ranks.
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        log::start()?;
        team::check_seat(rank, size)?;
        let (invitation, started) = (id.invitation(), Instant::now());
        let status = |name| {
            config
                .status_folder
                .as_deref()
                .map(|folder| StatusFile::create(folder, name, rank, size))
        };
        let joining = status(invitation.name).transpose()?;
        let interrupt = config.interrupt.clone().unwrap_or_default();
        let roster = team::join(&invitation, rank, size, config, &|| interrupt.check())?;
        drop(joining);
        Self::start(roster, config, started, &|| Ok(()))
    }

    /// Joins as the rank that torchrun, Open MPI's `mpirun` or `srun` gave this process. Without a
    /// `device` in `config`, the ranks of a machine take its GPUs in turn.
    ///
    /// On several machines, `NCCL_COMM_ID` must be rank 0's `host:port`, and `COMM_SECRET` set.
    pub fn from_launcher(config: &Config) -> Result<Self> {
        let Launch { id, rank, size, local_rank } = Launch::from_env()?;
        let device =
            config.device.or_else(|| local_rank.checked_rem(gpu::device_count(config.backend)));
        Self::join(&id, rank, size, &Config { device, ..config.clone() })
    }

    pub(crate) fn start(
        roster: Roster,
        config: &Config,
        started: Instant,
        news: News,
    ) -> Result<Self> {
        let (rank, size, name) = (roster.rank, roster.size(), short_name(roster.tag));
        let status = config
            .status_folder
            .as_deref()
            .map(|folder| StatusFile::create(folder, roster.tag, rank, size));
        let interrupt = config.interrupt.clone().unwrap_or_default();
        let team = Team::form(roster, config, &|| interrupt.check().and_then(|()| news()))?;
        let start_parts = || {
            let monitor = team.monitor(status.transpose()?)?;
            let host = host::Engine::start(team.clone(), Plane::Host, config)?;
            Ok((monitor, start_gpu(&team, &host, config)?, host))
        };
        let (_monitor, gpu, host) =
            interrupt.during(&team, start_parts).map_err(|error| team.fail(error))?;
        let config = Config { interrupt: None, ..config.clone() };
        let mut comm = Self { gpu, host, _monitor, team, config, births: Births::default() };
        (comm.config.backend, comm.config.device) = (comm.backend(), comm.device());

        let roster = &comm.team.roster;
        info!(
            Subsystem::Shm,
            "rank {rank} shares memory with ranks {:?}",
            roster.neighbours(rank).collect::<Vec<_>>()
        );
        info!(Subsystem::Init, "Using network Socket between machines");
        info!(Subsystem::Graph, "rank {rank}: ring {:?}", roster.by_machine());
        info!(
            Subsystem::Init,
            "comm {name} rank {rank} nranks {size} machines {} backend {} - Init COMPLETE in {:.3} s",
            roster.machines(),
            comm.backend(),
            started.elapsed().as_secs_f64()
        );
        Ok(comm)
    }

    /// Makes every rank of a new communicator in this process, one for each of `configs`.
    pub fn join_all(configs: &[Config]) -> Result<Vec<Self>> {
        team::check_seat(0, configs.len())?;
        let id = UniqueId::local()?;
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
        side_by_side(seats, |(id, rank, size, config)| Self::join(id, *rank, *size, config))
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
        self.gpu.as_ref().map_or(Backend::Host, gpu::Engine::backend)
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

    /// Waits for the queued GPU work, except in graphs, and then makes a [`check`](Self::check).
    /// A fault of the GPU is left for its driver to report, as it does in every later call.
    pub fn finish(&self) -> Result<()> {
        self.team.check_is_no_copy()?;
        self.gpu.iter().for_each(gpu::Engine::wait_for_eager_work);
        self.check()
    }

    /// Makes this rank's calls fail, in any thread, and ends its waiting kernels. Other ranks
    /// fail when they next need this one.
    pub fn abort(&self) {
        info!(Subsystem::Destroy, "{self:?} aborts");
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
        self.log_call(call);
        // SAFETY: the caller's promise, and `admit` validates the call.
        unsafe {
            match self.admit(call)? {
                Some(gpu) => gpu.launch(std::slice::from_ref(call)),
                None => self.host.run(call),
            }
        }
    }

    /// Whether [`submit`](Self::submit) would accept `call`.
    #[inline]
    pub fn validate(&self, call: &Call) -> Result<()> {
        self.admit(call).map(drop)
    }

    #[inline]
    pub(crate) fn log_call(&self, call: &Call) {
        info!(Subsystem::Call, "{self:?}: {call:?}");
    }

    /// Checks a call without running it, and returns the GPU engine if it is the one to run it.
    #[inline]
    pub(crate) fn admit(&self, call: &Call) -> Result<Option<&gpu::Engine>> {
        self.team.check_is_no_copy()?;
        call.validate(self.rank(), self.size())?;
        match (call.stream, &self.gpu) {
            (None, _) => Ok(None),
            (Some(_), Some(gpu)) => {
                gpu::validate(call, self.rank(), self.size()).map(|()| Some(gpu))
            }
            (Some(_), None) => Err(call.invalid("the host back end has no streams")),
        }
    }
}

fn start_gpu(
    team: &Arc<Team>,
    host: &host::Engine,
    config: &Config,
) -> Result<Option<gpu::Engine>> {
    let driver = gpu::driver_for(config.backend)?;
    let choices =
        host.exchange(&(driver.map_or(Backend::Host, |driver| driver.backend()) as u8))?;
    if let Some(other) = choices.iter().position(|choice| *choice != choices[0]) {
        let [first, second] =
            [0, other].map(|rank| Backend::ALL[usize::from(choices[rank]) % Backend::ALL.len()]);
        return Err(Error::usage(format!(
            "rank 0 uses the {first} back end and rank {other} uses {second}; set COMM_BACKEND"
        )));
    }
    driver.map(|driver| gpu::Engine::start(driver, team, host, config)).transpose()
}

/// Runs calls that wait for each other, a thread each.
pub(crate) fn side_by_side<In: Sync, Out: Send>(
    inputs: &[In],
    call: impl Fn(&In) -> Result<Out> + Sync,
) -> Result<Vec<Out>> {
    if let [only] = inputs {
        return call(only).map(|result| vec![result]);
    }
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = inputs.iter().map(|input| scope.spawn(|| call(input))).collect();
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

impl Drop for Communicator {
    fn drop(&mut self) {
        info!(Subsystem::Destroy, "{self:?} is destroyed");
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {}, {:?})", self.rank(), self.size(), self.backend())
    }
}
