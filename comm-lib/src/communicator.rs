use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::launcher::Launch;
use crate::log::{self, Subsystem, info};
use crate::offspring::Births;
use crate::team::{self, News, Plane, Roster, StatusFile, Team, short_name};
use crate::thread::{Background, side_by_side};
use crate::{AbortHandle, Backend, Call, Config, Error, Result, UniqueId, gpu, host};

/// One rank's end of a set of ranks that communicate.
///
/// All ranks make the same collective calls in the same order. A rank that dies or leaves fails the
/// calls that need it. Any other failure while communicating is final, and reaches every rank.
///
/// Dropping it waits for its queued GPU work, or aborts it if that has failed. Graphs that hold its
/// calls go on working.
pub struct Communicator {
    gpu: Option<gpu::Engine>,
    pub(crate) host: host::Engine,
    monitor: Option<Background>,
    pub(crate) team: Arc<Team>,
    pub(crate) config: Config,
    pub(crate) births: Births,
    /// The id that this rank has made for the next [`grow`](Self::grow).
    pub(crate) id_for_growing: Mutex<Option<UniqueId>>,
}

impl Communicator {
    /// The largest [`size`](Self::size).
    pub const MAX_RANKS: usize = team::MAX_RANKS;

    /// Whether a communicator can have `size` ranks, and `rank` is one of them.
    pub fn validate_rank(rank: usize, size: usize) -> Result<()> {
        team::validate_rank(rank, size)
    }

    /// Joins the communicator that `id` names as `rank`, and waits for all `size` ranks.
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        log::start();
        team::validate_rank(rank, size)?;
        let (invitation, started) = (id.invitation(), Instant::now());
        let status = |name| {
            config
                .status_folder
                .as_deref()
                .map(|folder| StatusFile::create(folder, name, rank, size))
        };
        let joining = status(invitation.name).transpose()?;
        let interrupt = config.abort_handle.clone().unwrap_or_default();
        let roster = team::join(&invitation, rank, size, config, &|| interrupt.check())?;
        drop(joining);
        Self::start(roster, config, started, &|| Ok(()))
    }

    /// Joins as the rank that torchrun, Open MPI's `mpirun` or `srun` gave this process. Without a
    /// `device` in `config`, the ranks of a machine take its GPUs in turn.
    ///
    /// On several machines, `NCCL_COMM_ID` must be rank 0's `host:port`.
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
        let interrupt = config.abort_handle.clone().unwrap_or_default();
        let team = Team::form(roster, config, &|| interrupt.check().and_then(|()| news()))?;
        let start_parts = || {
            let monitor = team.monitor(status.transpose()?)?;
            let host = host::Engine::start(team.clone(), Plane::Host, config)?;
            Ok((monitor, start_gpu(&team, &host, config)?, host))
        };
        let (monitor, gpu, host) =
            interrupt.during(&team, start_parts).map_err(|error| team.fail(error))?;
        let config = Config { abort_handle: None, ..config.clone() };
        let mut comm = Self {
            gpu,
            host,
            monitor,
            team,
            config,
            births: Births::default(),
            id_for_growing: Mutex::default(),
        };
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
        team::validate_rank(0, configs.len())?;
        let id = UniqueId::local()?;
        let seats = configs.iter().enumerate();
        let seats = seats
            .map(|(rank, config)| (id, rank, configs.len(), config.clone().on_current_device()));
        Self::join_group(&seats.collect::<Vec<_>>())
    }

    /// Makes several [`join`](Self::join) calls at once, which one thread needs in order to hold
    /// more than one rank of a communicator.
    pub fn join_group(seats: &[(UniqueId, usize, usize, Config)]) -> Result<Vec<Self>> {
        // Or the other seats would wait for the bad one for ever.
        seats.iter().try_for_each(|(_, rank, size, _)| team::validate_rank(*rank, *size))?;
        let mut seats = seats.to_vec();
        seats.iter_mut().for_each(|(.., config)| _ = config.abort_handle.get_or_insert_default());
        side_by_side(&seats, |(id, rank, size, config)| {
            // The others may not hear of a failure that came before the meeting point.
            let waiting = seats.iter().filter(|seat| seat.0 == *id && seat.1 != *rank);
            let end_others =
                |_: &_| waiting.flat_map(|seat| &seat.3.abort_handle).for_each(AbortHandle::abort);
            Self::join(id, *rank, *size, config).inspect_err(end_others)
        })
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

    /// The error that ended the communicator, or else that of this rank's first call that needed a
    /// lost rank.
    pub fn check(&self) -> Result<()> {
        self.team.check_is_no_copy()?;
        self.gpu.as_ref().map_or_else(|| self.team.check(), gpu::Engine::check)?;
        self.team.check_losses()
    }

    /// The ranks that a [`shrink`](Self::shrink) must exclude: those that are known to have died,
    /// exited, become unreachable or destroyed this communicator.
    pub fn dead_ranks(&self) -> Result<Vec<usize>> {
        self.team.check_is_no_copy()?;
        Ok(self.team.peers().filter(|peer| self.team.has_ended(*peer)).collect())
    }

    /// SplitConfig the longest wait for a live peer, also for waits that have begun.
    pub fn set_timeout(&self, timeout: Duration) {
        self.team.set_timeout(timeout);
    }

    /// Waits for the queued GPU work. It fails if a failed call holds that work's stream.
    /// A fault of the GPU is left for its driver to report, as it does in every later call.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        let engine = self.gpu.as_ref().filter(|_| !self.team.is_a_forked_copy());
        engine.map_or(Ok(()), gpu::Engine::wait_for_queued_work)
    }

    /// The same, and then a [`check`](Self::check).
    pub fn finish(&self) -> Result<()> {
        self.wait_for_queued_work().and_then(|()| self.check())
    }

    /// Waits for all work on the driver's `stream`, or for an error of this communicator. A failed
    /// call holds its stream, so the driver's own wait would not return.
    ///
    /// # Safety
    /// The stream belongs to this rank's GPU. The host back end ignores it.
    pub unsafe fn synchronize(&self, stream: *mut c_void) -> Result<()> {
        self.team.check_is_no_copy()?;
        // SAFETY: the caller's promise.
        self.gpu.as_ref().map_or(Ok(()), |gpu| unsafe { gpu.synchronize(stream) })
    }

    /// Makes this rank's calls fail, in any thread, and lets their streams go on. Other ranks
    /// fail when they next need this one. It can still be split, shrunk and grown.
    pub fn abort(&self) {
        info!(Subsystem::Destroy, "{self:?} aborts");
        self.team.abort();
        self.gpu.iter().for_each(gpu::Engine::release_streams);
    }

    /// An [`abort`](Self::abort) that waits until the communicator's kernels have ended.
    pub fn revoke(&self) {
        self.abort();
        // After an abort this cannot fail.
        let _ = self.wait_for_queued_work();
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
                _ if call.is_dropped() => Ok(()),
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

impl Drop for Communicator {
    fn drop(&mut self) {
        info!(Subsystem::Destroy, "{self:?} is destroyed");
        let (engine, monitor) = (self.gpu.take(), self.monitor.take());
        match engine {
            // The parent's threads may have held locks in these at the fork.
            engine if self.team.is_a_forked_copy() => {
                std::mem::forget((engine, monitor, self.team.clone()))
            }
            Some(engine) => engine.close(monitor),
            None => self.team.end(),
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {}, {:?})", self.rank(), self.size(), self.backend())
    }
}
