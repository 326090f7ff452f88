//! Ranks of one machine whose kernels can address each other's memory.

mod arenas;
mod collectives;
mod messages;
mod plan;
mod probe;
mod topology;
mod watchdog;

use std::sync::Arc;

use super::device::{Gpu, Kernel, Pinned, Stream};
use super::driver::Grid;
use super::kernel_set::{KernelSet, Untyped};
use super::layout::{self, MAX_RANKS, Offsets, Path};
use super::retirement::Holdings;
use crate::config::choices::Protocol;
use crate::estimate::Medium;
use crate::log::{self, Subsystem, info};
use crate::team::Team;
use crate::thread::Background;
use crate::{Config, Error, ErrorKind, PeerLevel, Result, host};
use plan::Planner;
use watchdog::Signals;

/// What ranks tell each other before they allocate.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Card {
    gpu: [u8; 16],
    /// Its PCI bus id, followed by zeros.
    bus: [u8; 16],
    allows_access: u32,
}

impl Card {
    fn new(gpu: &Gpu, config: &Config) -> Self {
        let bus =
            std::array::from_fn(|index| gpu.facts.bus.as_bytes().get(index).copied().unwrap_or(0));
        let allows_access = config.peer_access && config.peer_level != PeerLevel::Local;
        Self { gpu: gpu.facts.identity, bus, allows_access: allows_access.into() }
    }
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
        if team.spans_machines() {
            return Ok(None);
        }
        let (identity, cards) = (gpu.facts.identity, host.exchange(&Card::new(gpu, config))?);
        if cards.iter().any(|card| card.allows_access == 0)
            || !holds_on_all_ranks(team, host, check_can_address(gpu, &cards, config.peer_level))?
        {
            return Ok(None);
        }
        let views = host.exchange(&view_of(gpu, team, &cards, config))?;
        let one_context =
            team.peers().all(|peer| team.shares_process_with(peer) && cards[peer].gpu == identity);
        let path = if one_context { Path::Direct } else { Path::Staged };
        let max_blocks = views.iter().map(|view| view.blocks as usize).min().unwrap_or(1);
        let is_gated = views.iter().any(|view| view.takes_turns != 0);
        let offsets = Offsets::new(team.size, max_blocks, path);
        let kernels = KernelSet::shared(gpu, Some(path))?;
        let shared = arenas::share(gpu, team, host, offsets.end, holdings)?;
        if !holds_on_all_ranks(team, host, shared.clone().map(drop))? {
            return Ok(None);
        }
        let arenas = shared?;
        if path == Path::Staged {
            let probed =
                probe::probe((gpu, kernels), team, host, (&arenas, offsets.probe), holdings)?;
            if !holds_on_all_ranks(team, host, probed)? {
                return Ok(None);
            }
        }

        if !config.algorithms.leave_the_choice_open() {
            info!(
                Subsystem::Env,
                "NCCL_ALGO has no effect on these GPUs, which always reduce in rank order"
            );
        }
        let protocols = match views.iter().all(|view| view.stores_whole_lines != 0) {
            true => config.protocols,
            false => config.protocols.among(&[Protocol::Ll, Protocol::Simple]),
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

/// Whether every rank has met a condition for peer access. The first that has not says why.
fn holds_on_all_ranks(team: &Team, host: &host::Engine, own: Result<()>) -> Result<bool> {
    let first_to_fail =
        host.exchange(&u8::from(own.is_err()))?.iter().position(|fails| *fails != 0);
    if let Some(why) = own.err().filter(|_| first_to_fail == Some(team.rank)) {
        log::alert(format_args!(
            "{team}: GPU data goes through the host, which is much slower, because {why}"
        ));
    }
    Ok(first_to_fail.is_none())
}

fn check_can_address(gpu: &Gpu, cards: &[Card], limit: PeerLevel) -> Result<()> {
    let refusal = |why| Err(Error::new(ErrorKind::Unsupported, why));
    if cards.len() > MAX_RANKS {
        return refusal(format!("peer access is for at most {MAX_RANKS} ranks"));
    }
    let others = cards.iter().enumerate().filter(|(_, card)| card.gpu != gpu.facts.identity);
    for (rank, card) in others.filter(|_| limit < PeerLevel::System) {
        let bus = String::from_utf8_lossy(&card.bus);
        let buses = [&gpu.facts.bus, bus.trim_end_matches('\0')];
        let distance = topology::pci_distance("/sys/bus/pci/devices".as_ref(), buses);
        if distance > limit && !gpu.driver.have_direct_link(buses) {
            return refusal(format!(
                "the distance to rank {rank}'s GPU is {distance}, and NCCL_P2P_LEVEL is {limit}"
            ));
        }
    }
    Ok(())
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
