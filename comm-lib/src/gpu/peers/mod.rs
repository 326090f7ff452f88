//! Ranks of one machine whose kernels can address each other's memory.

mod arenas;
mod collectives;
mod messages;
mod plan;
mod watchdog;

use std::sync::Arc;

use super::device::{Gpu, Kernel, Pinned, Stream};
use super::driver::Grid;
use super::kernel_set::{KernelSet, Untyped};
use super::layout::{self, MAX_RANKS, Offsets, Path};
use super::retirement::Holdings;
use crate::background::Background;
use crate::config::choices::Protocol;
use crate::estimate::Medium;
use crate::log::{Subsystem, info};
use crate::team::Team;
use crate::{Config, Error, Result, host};
use plan::Planner;
use watchdog::Signals;

/// What ranks tell each other before they allocate.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Card {
    gpu: [u8; 16],
    allows_access: u32,
}

/// What each makes of the others' cards.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct View {
    blocks: u32,
    takes_turns: u32,
    stores_whole_lines: u32,
}

pub(super) struct Peers {
    _watchdog: Background,
    pub signals: Arc<Signals>,
    kernels: &'static KernelSet,
    planner: Planner,
    offsets: Offsets,
    team: layout::Team,
    /// The address of this rank's bell, if waits go through gates.
    bell: Option<u64>,
    starts_early: bool,
}

impl Peers {
    /// `None` if the data must go through the host.
    pub fn start(
        gpu: &'static Gpu,
        team: &Arc<Team>,
        host: &host::Engine,
        config: &Config,
        holdings: &mut Holdings,
    ) -> Result<Option<Self>> {
        if team.spans_machines() || team.size > MAX_RANKS {
            return Ok(None);
        }
        let identity = gpu.facts.identity;
        let cards =
            host.exchange(&Card { gpu: identity, allows_access: config.peer_access.into() })?;
        if cards.iter().any(|card| card.allows_access == 0) {
            return Ok(None);
        }
        let views = host.exchange(&view_of(gpu, team, &cards, config))?;
        let one_context =
            team.peers().all(|peer| team.shares_process_with(peer) && cards[peer].gpu == identity);
        let path = if one_context { Path::Direct } else { Path::Staged };
        let max_blocks = views.iter().map(|view| view.blocks as usize).min().unwrap_or(1);
        let is_gated = views.iter().any(|view| view.takes_turns != 0);
        let offsets = Offsets::new(team.size, max_blocks, path);
        let Some(arenas) = arenas::share(gpu, team, host, offsets.end, holdings)? else {
            return Ok(None);
        };

        if !config.algorithms.leave_the_choice_open() {
            return Err(Error::argument(
                "NCCL_ALGO cannot force an algorithm on GPUs that address each other's memory: they use neither rings nor trees",
            ));
        }
        let protocols = match views.iter().all(|view| view.stores_whole_lines != 0) {
            true => config.protocols,
            false => config.protocols.among(
                &[Protocol::Ll, Protocol::Simple],
                ": LL128 is not safe on these GPUs' links",
            )?,
        };
        let planner = Planner::new(
            team.size,
            max_blocks,
            gpu.facts.target.warp(),
            (path, is_gated),
            protocols,
            config,
        );
        info!(Subsystem::Tuning, "GPU thresholds: {}", planner.describe());
        info!(Subsystem::Tuning, "kernels that wait for peers have at most {max_blocks} blocks");

        let kernels = KernelSet::shared(gpu, Some(path))?;
        let board = is_gated.then(|| Pinned::new(gpu, team.segment.map_board()?)).transpose()?;
        let status = holdings.keep(Pinned::zeroed(gpu, 0)?);
        let signals = Arc::new(Signals {
            team: team.clone(),
            status,
            board: board.map(|board| holdings.keep(board)),
        });
        let board = signals.board.as_ref().map(|board| board.address);
        let constants = layout::Team {
            arenas: std::array::from_fn(|rank| arenas.get(rank).copied().unwrap_or(0)),
            status: signals.status.address,
            board: board.unwrap_or(0),
            timeout_ms: watchdog::kernels_timeout_ms(team.timeout),
            rings_offset: offsets.rings as u64,
            slot_bytes: offsets.slot_bytes as u64,
            rank: team.rank as u32,
            ranks: team.size as u32,
        };
        Ok(Some(Self {
            _watchdog: watchdog::start(signals.clone())?,
            signals,
            kernels,
            planner,
            offsets,
            team: constants,
            bell: board.map(|board| board + (team.rank * size_of::<u32>()) as u64),
            starts_early: gpu.facts.target.starts_early() && !is_gated,
        }))
    }

    pub fn medium(&self) -> Medium {
        match (self.planner.path, self.bell) {
            (Path::Direct, _) => Medium::ThreadsOnOneGpu,
            (Path::Staged, None) => Medium::SeparateGpus,
            (Path::Staged, Some(_)) => Medium::ProcessesOnOneGpu,
        }
    }

    pub fn way(&self) -> &'static str {
        match self.medium() {
            Medium::ThreadsOnOneGpu => "direct access",
            Medium::ProcessesOnOneGpu => "staging buffers and stream waits",
            _ => "staging buffers",
        }
    }

    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch<A>(
        &self,
        stream: &Stream,
        kernel: Kernel,
        grid: Grid,
        args: &A,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { stream.launch(kernel, grid, self.starts_early, args) }
    }

    /// Holds the stream until the next launch need not spin.
    ///
    /// # Safety
    /// As for [`Stream::launch`], and waits go through gates.
    unsafe fn gate<A>(
        &self,
        stream: &Stream,
        kernel: Untyped,
        threads: usize,
        args: &A,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the board is kept as long as the arenas.
        unsafe {
            self.launch(stream, self.kernels.untyped(kernel), Grid { blocks: 1, threads }, args)?;
            self.bell.map_or(Ok(()), |bell| stream.wait_for_zero(bell))
        }
    }
}

fn view_of(gpu: &Gpu, team: &Team, cards: &[Card], config: &Config) -> View {
    let sharers: Vec<_> =
        (0..team.size).filter(|rank| cards[*rank].gpu == gpu.facts.identity).collect();
    let in_process = sharers.iter().filter(|rank| team.shares_process_with(**rank)).count();
    let takes_turns =
        config.stream_waits && gpu.facts.target.slices_time() && in_process < sharers.len();
    let at_once = if takes_turns { in_process } else { sharers.len() };
    let budget = plan::block_budget(gpu.facts.multiprocessors, at_once, sharers.len() == 1);
    View {
        blocks: config.max_blocks.map_or(budget, |most| budget.min(most.get())) as u32,
        takes_turns: takes_turns.into(),
        stores_whole_lines: cards
            .iter()
            .all(|card| gpu.driver.stores_whole_lines(gpu.ordinal, card.gpu))
            .into(),
    }
}
