//! The route between ranks of one node whose kernels can address each other's memory.

mod collectives;
mod registration;
mod send_recv;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Init;
use super::access::{self, Access, PeerInfo};
use super::deferred_free::DeferredFree;
use super::device::{Gpu, Kernel, Pinned};
use super::driver::Scheduling;
use super::jit::KernelSet;
use super::layout::{DevComm, DeviceState, Offsets};
use super::stream::Stream;
use crate::health::CommState;
use crate::log::{Subsystem, info};
use crate::os::monitor::Watch;
use crate::tuning::RouteKind;
use crate::tuning::gpu::{
    Grid, MAX_P2P_RANKS, Placement, Planner, Scope, block_budget, blocks_to_fill_links,
};
use crate::types::Protocol;
use crate::{Config, Result};
use registration::{Mapper, Registry};
pub(crate) use registration::{Registration, stop_sharing};
use watchdog::KernelSignals;

/// A rank's block limit and link capabilities, derived from all ranks' [`PeerInfo`].
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct PeerCaps {
    blocks: u32,
    is_time_sliced: u32,
    supports_ll128: u32,
}

pub(super) struct P2p {
    _watchdog: Watch,
    _mapper: Option<Mapper>,
    /// `None` if the ranks share a context, and so need no registration.
    pub registry: Option<Arc<Registry>>,
    pub signals: Arc<KernelSignals>,
    kernels: &'static KernelSet,
    planner: Planner,
    offsets: Offsets,
    dev_comm: DevComm,
    /// The address of this rank's wait flag, if the ranks wait on their streams and do not spin.
    wait_flag: Option<u64>,
    is_on_one_gpu: bool,
    scheduling: Scheduling,
}

impl P2p {
    /// Returns `None` if the data must go through the proxy.
    pub fn start(init: &mut Init, infos: &[PeerInfo]) -> Result<Option<Self>> {
        let Init { gpu, comm, host, config, .. } = *init;
        if comm.is_multi_node() || comm.size > MAX_P2P_RANKS {
            return Ok(None);
        }
        let mut access = Access::allowed(init, &comm.rank_table.nodes, infos)?;
        if !access.holds_for(comm.rank) {
            return Ok(None);
        }
        let all_caps = host.exchange(&capabilities(gpu, comm, infos, config))?;
        let max_blocks = all_caps.iter().map(|caps| caps.blocks as usize).min().unwrap_or(1);
        let placement = placement(comm, infos, &all_caps);
        let (scope, uses_stream_waits) = (placement.scope(), placement == Placement::TimeSliced);
        let protocols = match all_caps.iter().all(|caps| caps.supports_ll128 != 0) {
            true => config.protocols,
            false => config.protocols.among(&[Protocol::Ll, Protocol::Simple]),
        };
        let warp = gpu.props.target.warp();
        let planner = Planner::new(comm.size, max_blocks, warp, placement, protocols, config);
        let offsets = Offsets::new(comm.size, max_blocks, &planner);
        let kernels = KernelSet::shared(gpu, scope)?;
        let probe = (scope == Scope::System).then_some((kernels, offsets.probe));
        let arenas = access.share_arenas(init, offsets.end, probe)?;
        if !access.holds_for(comm.rank) {
            return Ok(None);
        }

        if !config.algorithms.are_unrestricted() {
            info!(
                Subsystem::Env,
                "NCCL_ALGO has no effect on these GPUs, which always reduce in rank order"
            );
        }
        info!(Subsystem::Tuning, "GPU thresholds: {}", planner.describe());
        info!(Subsystem::Tuning, "kernels that wait for peers have at most {max_blocks} blocks");

        let wait_flags =
            uses_stream_waits.then(|| Pinned::new(gpu, comm.map_wait_flags()?)).transpose()?;
        let status = init.deferred.keep(Pinned::zeroed(gpu)?);
        let signals = Arc::new(KernelSignals {
            comm: comm.clone(),
            status,
            wait_flags: wait_flags.map(|flags| init.deferred.keep(flags)),
        });
        let wait_flags = signals.wait_flags.as_ref().map(|flags| flags.address);
        let dev_comm = DevComm {
            arenas: std::array::from_fn(|rank| arenas.get(rank).copied().unwrap_or(0)),
            status: signals.status.address,
            wait_flags: wait_flags.unwrap_or(0),
            rings_offset: offsets.rings as u64,
            ring_slot_bytes: offsets.ring_slot_bytes as u64,
            rank: comm.rank as u32,
            ranks: comm.size as u32,
        };
        let registry = (scope == Scope::System).then(|| Registry::new(init)).transpose()?;
        let mapper = registry.as_ref().map(|registry| Mapper::start(registry, &mut init.deferred));
        Ok(Some(Self {
            _watchdog: watchdog::start(signals.clone())?,
            _mapper: mapper.transpose()?.flatten(),
            registry,
            signals,
            kernels,
            planner,
            offsets,
            dev_comm,
            wait_flag: wait_flags.map(|flags| flags + (comm.rank * size_of::<u32>()) as u64),
            is_on_one_gpu: infos.iter().all(|info| info.gpu == gpu.props.identity),
            scheduling: Scheduling {
                overlaps_previous: gpu.props.target.overlaps_launches() && !uses_stream_waits,
                // Else one rank's blocks can queue behind a long kernel, while the others' hold most
                // of the GPU and wait for them.
                has_priority: comm.size > 1
                    && matches!(placement, Placement::OneContext | Placement::SharedGpu),
            },
        }))
    }

    fn rank(&self) -> usize {
        self.dev_comm.rank as usize
    }

    pub fn route_kind(&self) -> RouteKind {
        match self.planner.placement {
            Placement::OneContext => RouteKind::ThreadsOnOneGpu,
            Placement::SharedGpu | Placement::SeparateGpus => RouteKind::SeparateGpus,
            Placement::TimeSliced => RouteKind::ProcessesOnOneGpu,
        }
    }

    pub fn route_name(&self) -> &'static str {
        match self.route_kind() {
            RouteKind::ThreadsOnOneGpu => "direct access",
            RouteKind::ProcessesOnOneGpu => "staging buffers and stream waits",
            _ => "staging buffers",
        }
    }

    /// For a call whose buffers this rank may have shared with its peers.
    fn route_name_for(&self, is_shared: bool) -> &'static str {
        if is_shared { "shared buffers" } else { self.route_name() }
    }

    /// Reads the kernels' count of the collectives that took the direct path, if they have a choice.
    pub fn direct_calls(&self, gpu: &'static Gpu, deferred: &mut DeferredFree) -> Result<u64> {
        let count = deferred.keep::<Pinned<AtomicU64>>(Pinned::zeroed(gpu)?);
        let counter = self.dev_comm.arenas[self.rank()]
            + std::mem::offset_of!(DeviceState, direct_calls) as u64;
        access::copy_words(gpu, self.kernels, [(counter, count.address)])?;
        Ok(count.load(Ordering::Acquire))
    }

    fn launch<A>(&self, stream: &Stream, kernel: &Kernel<A>, grid: Grid, args: &A) -> Result<()> {
        stream.launch(kernel, grid, self.scheduling, args)
    }

    /// Launches `arm`, which sets this rank's wait flag, and holds the stream until a peer
    /// clears it.
    fn arm_and_wait<A>(
        &self,
        stream: &Stream,
        arm: &Kernel<A>,
        threads: usize,
        args: &A,
    ) -> Result<()> {
        self.launch(stream, arm, Grid { blocks: 1, threads }, args)?;
        self.wait_flag.map_or(Ok(()), |wait_flag| stream.wait_for_zero(wait_flag))
    }
}

fn placement(comm: &CommState, infos: &[PeerInfo], all_caps: &[PeerCaps]) -> Placement {
    let is_in_context =
        |rank: usize| comm.shares_process_with(rank) && infos[rank].gpu == infos[0].gpu;
    let shares_gpu = |rank: usize| infos[..rank].iter().any(|info| info.gpu == infos[rank].gpu);
    if (0..comm.size).all(|rank| is_in_context(rank) && infos[rank].allows_direct != 0) {
        Placement::OneContext
    } else if all_caps.iter().any(|caps| caps.is_time_sliced != 0) {
        Placement::TimeSliced
    } else if (0..comm.size).any(shares_gpu) {
        Placement::SharedGpu
    } else {
        Placement::SeparateGpus
    }
}

fn capabilities(gpu: &Gpu, comm: &CommState, infos: &[PeerInfo], config: &Config) -> PeerCaps {
    let ranks_on_gpu: Vec<_> =
        (0..comm.size).filter(|rank| infos[*rank].gpu == gpu.props.identity).collect();
    let in_process = ranks_on_gpu.iter().filter(|rank| comm.shares_process_with(**rank)).count();
    let is_time_sliced = config.stream_waits
        && gpu.props.target.time_slices_processes()
        && in_process < ranks_on_gpu.len();
    let at_once = if is_time_sliced { in_process } else { ranks_on_gpu.len() };
    let supports_ll128 = infos.iter().all(|info| gpu.driver.supports_ll128(gpu.ordinal, info.gpu));
    let mut budget = block_budget(gpu.props.multiprocessors, at_once);
    if ranks_on_gpu.len() == 1 && comm.size > 1 {
        // The links that LL128 needs are direct ones, and asking for that is quicker.
        let is_linked =
            |peer: usize| gpu.driver.have_direct_link([&gpu.props.bus, &infos[peer].bus()]);
        budget = budget.min(blocks_to_fill_links(supports_ll128 || comm.peers().any(is_linked)));
    }
    PeerCaps {
        blocks: config.max_blocks.map_or(budget, |most| budget.min(most.get())) as u32,
        is_time_sliced: is_time_sliced.into(),
        supports_ll128: supports_ll128.into(),
    }
}
