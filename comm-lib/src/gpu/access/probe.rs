//! Tests peer access. Some PCIe systems report access over which data never arrives.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;

use crate::gpu::Init;
use crate::gpu::device::{Gpu, Pinned};
use crate::gpu::driver::Scheduling;
use crate::gpu::jit::KernelSet;
use crate::gpu::layout::CopyArgs;
use crate::tuning::gpu::{Grid, MAX_P2P_RANKS};
use crate::{Error, ErrorKind, Result};

const WORD: usize = size_of::<u64>();

/// In pinned host memory. The arrays are by member.
#[repr(C)]
#[derive(Zeroable)]
struct Tokens {
    own: AtomicU64,
    written: [AtomicU64; MAX_P2P_RANKS],
    read: [AtomicU64; MAX_P2P_RANKS],
}

/// Has kernels copy a word from the first address of each pair to the second, and waits for them.
pub(in crate::gpu) fn copy_words(
    gpu: &'static Gpu,
    kernels: &KernelSet,
    copies: impl IntoIterator<Item = (u64, u64)>,
) -> Result<()> {
    let grid = Grid { blocks: 1, threads: 64 };
    gpu.on_new_stream(|stream| {
        copies.into_iter().try_for_each(|(from, to)| {
            let args = CopyArgs { from, to, bytes: WORD as u64 };
            stream.launch(&kernels.copy_bytes, grid, Scheduling::default(), &args)
        })
    })
}

/// Each member's kernels write a token into every arena, at `offset`, and read one from each. The
/// inner error names a peer whose token did not arrive.
pub(super) fn probe(
    init: &mut Init,
    kernels: &KernelSet,
    members: &[usize],
    arenas: &[u64],
    offset: usize,
) -> Result<Result<()>> {
    let Init { gpu, comm, host, deferred, .. } = init;
    let comm_hash: u64 = bytemuck::pod_read_unaligned(&comm.rank_table.comm_hash[..WORD]);
    let token_of = |member: usize| (comm_hash ^ member as u64) | 1 << 63;
    let tokens = deferred.keep::<Pinned<Tokens>>(Pinned::zeroed(gpu)?);
    let on_host = |field: &AtomicU64| tokens.address_of(field);
    let in_arena = |owner: usize, writer: usize| arenas[owner] + (offset + writer * WORD) as u64;

    let own = members.iter().position(|rank| *rank == comm.rank).expect("a member");
    let peers = || (0..members.len()).filter(|member| *member != own);

    tokens.own.store(token_of(own), Ordering::Release);
    copy_words(
        gpu,
        kernels,
        (0..members.len()).map(|owner| (on_host(&tokens.own), in_arena(owner, own))),
    )?;
    host.exchange(&0u8)?;
    let fetches = peers().flat_map(|peer| {
        [
            (in_arena(own, peer), on_host(&tokens.written[peer])),
            (in_arena(peer, peer), on_host(&tokens.read[peer])),
        ]
    });
    copy_words(gpu, kernels, fetches)?;
    Ok(peers().try_for_each(|peer| {
        let rank = members[peer];
        let is_right = |token: &AtomicU64| token.load(Ordering::Acquire) == token_of(peer);
        let why = match (is_right(&tokens.written[peer]), is_right(&tokens.read[peer])) {
            (true, true) => return Ok(()),
            (false, _) => format!("a test write from rank {rank}'s GPU did not arrive"),
            (true, false) => format!("a test read from rank {rank}'s GPU gave a wrong value"),
        };
        Err(Error::new(ErrorKind::Gpu, why))
    }))
}
