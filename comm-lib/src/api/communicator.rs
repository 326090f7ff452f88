use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::split::SplitCounts;
use crate::bootstrap::{self, AbortCheck, Launch, RankTable, short_name};
use crate::config::SecondaryRoot;
use crate::health::{CommState, Origin, StatusFile};
use crate::log::{self, Subsystem, info};
use crate::os::monitor::Watch;
use crate::os::thread::run_parallel;
use crate::transport::shm::segment_bytes;
use crate::transport::{Transport, open_network};
use crate::tuning::RouteKind;
use crate::{AbortHandle, Backend, Call, Config, Error, Result, UniqueId, gpu, host};

/// One rank's handle to a communicator.
///
/// All ranks make the same collective calls in the same order. A rank that dies or leaves fails
/// only the calls that need it. Any other failure while communicating ends the communicator on
/// every rank.
///
/// Dropping it waits for its queued GPU work, or aborts that work if it has failed. Graphs that
/// hold its calls keep working.
pub struct Communicator {
    pub(super) gpu: Option<gpu::Engine>,
    pub(super) host: host::Engine,
    status_file: Option<Watch>,
    pub(super) state: Arc<CommState>,
    pub(super) config: Config,
    pub(super) split_counts: SplitCounts,
    /// The id that this rank has made for the next [`grow`](Self::grow).
    pub(super) grow_id: Mutex<Option<UniqueId>>,
}

impl Communicator {
    /// The largest [`size`](Self::size).
    pub const MAX_RANKS: usize = bootstrap::MAX_RANKS;

    /// Whether a communicator can have `size` ranks, and `rank` is one of them.
    pub fn validate_rank(rank: usize, size: usize) -> Result<()> {
        bootstrap::validate_rank(rank, size)
    }

    /// Joins the communicator that `id` names as `rank`, and waits for all `size` ranks.
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        log::start();
        bootstrap::validate_rank(rank, size)?;
        let (handle, started) = (id.handle(), Instant::now());
        let joining = StatusFile::create(config, handle.name, rank, size)?;
        let abort_handle = config.abort_handle.clone().unwrap_or_default();
        let (rank_table, socket) =
            bootstrap::join(&handle, rank, size, config, &|| abort_handle.check())?;
        drop(joining);
        Self::start(rank_table, Origin::Join(socket), None, config, started, &|| Ok(()))
    }

    /// Joins as the rank that torchrun, Open MPI's `mpirun` or `srun` gave this process. Without a
    /// `device` in `config`, the local rank chooses the GPU.
    ///
    /// On several nodes, `NCCL_COMM_ID` must be rank 0's `host:port`.
    pub fn from_launcher(config: &Config) -> Result<Self> {
        let Launch { id, rank, size, local_rank } = Launch::from_env()?;
        let device =
            config.device.or_else(|| local_rank.checked_rem(gpu::device_count(config.backend)));
        Self::join(&id, rank, size, &Config { device, ..config.clone() })
    }

    pub(super) fn start(
        rank_table: RankTable,
        origin: Origin,
        network: Option<Arc<dyn Transport>>,
        config: &Config,
        started: Instant,
        abort_check: AbortCheck,
    ) -> Result<Self> {
        let (rank, size, name) =
            (rank_table.rank, rank_table.size(), short_name(rank_table.comm_hash));
        let status = StatusFile::create(config, rank_table.comm_hash, rank, size);
        let abort_handle = config.abort_handle.clone().unwrap_or_default();
        let follows_a_barrier = matches!(origin, Origin::Split(_)) && rank_table.is_multi_node();
        let state = CommState::connect(rank_table, origin, segment_bytes, config, &|| {
            abort_handle.check().and_then(|()| abort_check())
        })?;
        let start_parts = || {
            let status_file = status?.map(|file| state.watch_status(file)).transpose()?;
            let network = network.map_or_else(|| open_network(&state, config), Ok)?;
            let host = host::Engine::start(&state, network, config)?;
            let needs_nothing_more = follows_a_barrier && config.backend == Backend::Host;
            let gpu = if needs_nothing_more { None } else { start_gpu(&state, &host, config)? };
            Ok((status_file, gpu, host))
        };
        let (status_file, gpu, host) =
            abort_handle.during(state.aborter(), start_parts).map_err(|error| state.fail(error))?;
        state.finish_init();
        let config = Config { abort_handle: None, secondary_root: None, ..config.clone() };
        let mut comm = Self {
            gpu,
            host,
            status_file,
            state,
            config,
            split_counts: SplitCounts::default(),
            grow_id: Mutex::default(),
        };
        (comm.config.backend, comm.config.device) = (comm.backend(), comm.device());

        let rank_table = &comm.state.rank_table;
        let locals = || Vec::from_iter(rank_table.locals());
        info!(Subsystem::Shm, "rank {rank} shares memory with ranks {:?}", locals());
        info!(
            Subsystem::Init,
            "Using network {} between nodes",
            comm.host.transports.network.name()
        );
        if let Some(groups) = comm.host.groups() {
            info!(
                Subsystem::Graph,
                "rank {rank} is member {} of group {}; {:?}",
                groups.index,
                groups.own,
                groups.shape()
            );
        }
        info!(
            Subsystem::Init,
            "comm {name} rank {rank} nranks {size} nodes {} backend {} - Init COMPLETE in {:.3} s",
            rank_table.nodes.len(),
            comm.backend(),
            started.elapsed().as_secs_f64()
        );
        Ok(comm)
    }

    /// Makes every rank of a new communicator in this process, one for each of `configs`.
    pub fn join_all(configs: &[Config]) -> Result<Vec<Self>> {
        bootstrap::validate_rank(0, configs.len())?;
        let id = UniqueId::local()?;
        let joins = configs.iter().enumerate();
        let joins = joins
            .map(|(rank, config)| (id, rank, configs.len(), config.clone().on_current_device()));
        Self::join_group(&joins.collect::<Vec<_>>())
    }

    /// Makes several [`join`](Self::join) calls at once, which one thread needs in order to hold
    /// more than one rank of a communicator.
    pub fn join_group(joins: &[(UniqueId, usize, usize, Config)]) -> Result<Vec<Self>> {
        // Validated first, or the valid ranks would wait for the invalid one for ever.
        joins.iter().try_for_each(|(_, rank, size, _)| bootstrap::validate_rank(*rank, *size))?;
        let mut joins = joins.to_vec();
        joins.iter_mut().for_each(|(.., config)| _ = config.abort_handle.get_or_insert_default());
        run_parallel(&joins, |(id, rank, size, config)| {
            // A rank that fails before it reaches the bootstrap root cannot tell the others that
            // way.
            let waiting = joins.iter().filter(|join| join.0 == *id && join.1 != *rank);
            let end_others =
                |_: &_| waiting.flat_map(|join| &join.3.abort_handle).for_each(AbortHandle::abort);
            Self::join(id, *rank, *size, config).inspect_err(end_others)
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.state.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.size
    }

    /// The back end in use, never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.gpu.as_ref().map_or(Backend::Host, gpu::Engine::backend)
    }

    /// The ordinal of this rank's GPU, if it has one.
    pub fn device(&self) -> Option<usize> {
        self.gpu.as_ref().map(gpu::Engine::ordinal)
    }

    /// Returns the error that ended the communicator, or else the error of this rank's first call
    /// that needed a lost rank.
    pub fn check(&self) -> Result<()> {
        self.state.check_not_inherited()?;
        self.gpu.as_ref().map_or_else(|| self.state.check(), gpu::Engine::check)?;
        self.state.check_losses()
    }

    /// The ranks that a [`shrink`](Self::shrink) must exclude: those that are known to have died,
    /// exited, become unreachable or destroyed this communicator.
    pub fn dead_ranks(&self) -> Result<Vec<usize>> {
        self.state.check_not_inherited()?;
        Ok(self.state.peers().filter(|peer| self.state.has_ended(*peer)).collect())
    }

    /// Changes the longest wait for a live peer, also for waits that have begun.
    pub fn set_timeout(&self, timeout: Duration) {
        self.state.set_timeout(timeout);
    }

    /// Waits for the queued GPU work. It fails if a failed call holds that work's stream. A GPU
    /// fault is not reported here: the driver reports it in every later call.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        let engine = self.gpu.as_ref().filter(|_| !self.state.is_inherited_by_fork());
        engine.map_or(Ok(()), gpu::Engine::wait_for_queued_work)
    }

    /// Calls [`wait_for_queued_work`](Self::wait_for_queued_work), and then [`check`](Self::check).
    pub fn finish(&self) -> Result<()> {
        self.wait_for_queued_work().and_then(|()| self.check())
    }

    /// Makes this rank's calls fail, in any thread, and releases their streams. Other ranks fail
    /// when they next need this rank. The communicator can still be split, shrunk and grown.
    pub fn abort(&self) {
        info!(Subsystem::Destroy, "{self:?} aborts");
        self.state.abort();
        self.gpu.iter().for_each(gpu::Engine::release_streams);
    }

    /// An [`abort`](Self::abort) that waits until the communicator's kernels have ended.
    pub fn revoke(&self) {
        self.abort();
        // After an abort this cannot fail.
        let _ = self.wait_for_queued_work();
    }

    /// Whether [`submit`](Self::submit) would accept `call`.
    #[inline]
    pub fn validate(&self, call: &Call) -> Result<()> {
        self.check_call(call).map(drop)
    }

    /// Roughly how long `call` takes once all ranks have made it. Nothing runs.
    pub fn estimate(&self, call: &Call) -> Result<Duration> {
        self.check_call(call)?;
        let route_kind = match call.stream.and(self.gpu.as_ref()) {
            Some(engine) => engine.route_kind(),
            None if self.state.is_multi_node() => RouteKind::Network,
            None => RouteKind::HostMemory,
        };
        Ok(route_kind.estimate(call, self.rank(), self.size()))
    }

    /// Validates a call without running it. Returns the lengths of its buffers in bytes.
    #[inline(always)]
    pub(super) fn check_call(&self, call: &Call) -> Result<(usize, usize)> {
        self.state.check_not_inherited()?;
        let lengths = call.validate(self.rank(), self.size())?;
        match (call.stream, &self.gpu) {
            (None, _) => Ok(lengths),
            (Some(_), Some(_)) => gpu::check_alignment(call, lengths).map(|()| lengths),
            (Some(_), None) => Err(call.invalid("the host back end has no streams")),
        }
    }
}

fn start_gpu(
    state: &Arc<CommState>,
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
    driver.map(|driver| gpu::Engine::start(driver, state, host, config)).transpose()
}

impl Drop for Communicator {
    fn drop(&mut self) {
        info!(Subsystem::Destroy, "{self:?} is destroyed");
        let (engine, status_file) = (self.gpu.take(), self.status_file.take());
        match engine {
            // In a forked child, the parent's threads may have held locks inside these values.
            engine if self.state.is_inherited_by_fork() => {
                std::mem::forget((engine, status_file, self.state.clone()))
            }
            Some(engine) => engine.close(status_file),
            None => self.state.end(),
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Communicator(rank {} of {}, {:?})", self.rank(), self.size(), self.backend())
    }
}

impl Config {
    /// For a [`join`](Communicator::join) of `ids[0]` as `rank` of `size`. The other ids' bootstrap
    /// roots then take an equal share of the ranks each. All ranks give the same ids.
    pub fn with_ids(mut self, ids: &[UniqueId], rank: usize, size: usize) -> Self {
        let index = rank % ids.len().max(1);
        let id = ids.get(index).filter(|id| **id != ids[0] && id.handle().root_is_on_rank_0 == 0);
        let ranks = size.saturating_sub(index).div_ceil(ids.len().max(1));
        self.secondary_root = id.map(|id| SecondaryRoot { id: id.to_bytes(), ranks });
        self
    }

    /// Fills in `device` from the calling thread, for a rank that another thread will join.
    pub fn on_current_device(mut self) -> Self {
        self.device = self.device.or_else(|| gpu::current_ordinal(self.backend));
        self
    }
}
