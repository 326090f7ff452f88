//! The route for ranks on several nodes, or without peer access.
//!
//! When the stream reaches a call's kernel, the kernel posts the call's id in a mailbox. The proxy
//! thread then runs the host's two-level algorithms on it. It moves the messages itself, and has the
//! kernel do every copy and reduction, through the [`fifo`]s. Data for a peer of this rank's group
//! stays in GPU memory, and other data passes through pinned host memory.

mod fifo;
mod memory;
mod progress;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Init;
use super::access::{Access, PeerInfo};
use super::driver::Scheduling;
use super::jit::KernelSet;
use super::layout::ProxyArgs;
use super::order::GraphLifetime;
use super::stream::{Stream, StreamCall};
use crate::Result;
use crate::host::Groups;
use crate::os::thread::BackgroundThread;
use crate::tuning::gpu::{Grid, MAX_P2P_RANKS, MAX_THREADS, Scope, block_budget, proxy_blocks};
use crate::tuning::two_level::network_threads;
use memory::{ARENA_BYTES, PROBE_OFFSET, ProxyMemory};
use progress::{ProxyOp, ProxyState};

pub(super) struct Proxy {
    thread: BackgroundThread,
    state: Arc<ProxyState>,
    kernels: &'static KernelSet,
    max_blocks: usize,
}

impl Proxy {
    /// `infos` are all ranks'.
    pub fn start(init: &mut Init, infos: &[PeerInfo]) -> Result<Self> {
        let Init { gpu, comm, host, config, .. } = *init;
        let (kernels, table) = (KernelSet::shared(gpu, Scope::System)?, &comm.rank_table);
        // Fewer ranks on one node come here only after peer access has failed.
        let may_have_access = comm.is_multi_node() || comm.size > MAX_P2P_RANKS;
        let (mut groups, mut arenas) = (Groups::new(table, |_| may_have_access), Vec::new());
        if !groups.is_flat() {
            let mut access = Access::allowed(init, &groups.partition, infos)?;
            if !Groups::new(table, |rank| access.holds_for(rank)).is_flat() {
                arenas = access.share_arenas(init, ARENA_BYTES, Some((kernels, PROBE_OFFSET)))?;
            }
            groups = Groups::new(table, |rank| access.holds_for(rank));
        }
        let on_this_gpu = infos.iter().filter(|info| info.gpu == gpu.props.identity).count();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = network_threads(cores, on_this_gpu.max(comm.local_size()));
        let state = Arc::new(ProxyState::new(
            comm.clone(),
            ProxyMemory::new(init, arenas)?,
            host.for_device(groups, config)?,
            config.network_threads.map_or(threads, usize::from),
        ));
        let (shared, mut idle_since) = (state.clone(), None);
        let thread =
            BackgroundThread::start(c"comm-proxy", move || shared.progress(&mut idle_since))?;
        let budget = block_budget(gpu.props.multiprocessors, on_this_gpu);
        let max_blocks = config.max_blocks.map_or(budget, |most| budget.min(most.get()));
        Ok(Self { thread, state, kernels, max_blocks })
    }

    pub fn route_name(&self) -> &'static str {
        match self.state.host.groups().is_some_and(|groups| groups.size > 1) {
            true => "peer access within its group, and the host",
            false => "the host",
        }
    }

    /// Ends the kernels. Until then, the kernel of a failed call holds its stream.
    pub fn release(&self) {
        self.state.memory.pinned.mailbox.stop.store(1, Ordering::Release);
    }

    /// `calls` are one collective, or sends and receives that are sorted by queue.
    pub fn launch(
        &self,
        stream: &Stream,
        calls: Vec<StreamCall>,
        graph: Option<&GraphLifetime>,
    ) -> Result<()> {
        let (comm, kernel) = (&self.state.comm, self.kernels.proxy(&calls[0]));
        let moved = calls.iter().map(|call| {
            let (blocks_in, blocks_out) = call.operation.blocks(comm.rank, comm.size);
            blocks_in.max(blocks_out) * call.bytes()
        });
        let limit = calls[0]
            .max_blocks
            .map_or(self.max_blocks, |most| self.max_blocks.min(most.get().into()));
        let blocks = proxy_blocks(moved.sum(), limit);
        let op_id = self.state.add(ProxyOp { calls, blocks, graph: graph.cloned() });
        self.thread.wake();
        let pinned = &self.state.memory.pinned;
        let args = ProxyArgs { mailbox: pinned.address_of(&pinned.mailbox), op_id };
        stream.launch(kernel, Grid { blocks, threads: MAX_THREADS }, Scheduling::default(), &args)
    }
}
