//! Proves that peer access works. Some PCIe machines report access over which data never arrives.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Zeroable;

use crate::gpu::device::{Gpu, Pinned};
use crate::gpu::driver::Grid;
use crate::gpu::kernel_set::{KernelSet, Untyped};
use crate::gpu::layout::{MAX_RANKS, Rows, Stage};
use crate::gpu::retirement::Holdings;
use crate::team::Team;
use crate::{Error, ErrorKind, Result, host};

/// In host memory. The last two are by rank.
#[repr(C)]
#[derive(Zeroable)]
struct Tokens {
    own: AtomicU64,
    written: [AtomicU64; MAX_RANKS],
    read: [AtomicU64; MAX_RANKS],
}

/// Each rank's kernels write a token into every arena, at `offset`, and read one from each. The
/// inner error names a peer whose token did not come here.
pub(super) fn probe(
    (gpu, kernels): (&'static Gpu, &KernelSet),
    team: &Team,
    host: &host::Engine,
    (arenas, offset): (&[u64], usize),
    holdings: &mut Holdings,
) -> Result<Result<()>> {
    const WORD: usize = size_of::<u64>();
    let tag: u64 = bytemuck::pod_read_unaligned(&team.roster.tag[..WORD]);
    let token_of = |rank: usize| (tag ^ rank as u64) | 1 << 63;
    let tokens = holdings.keep::<Pinned<Tokens>>(Pinned::zeroed(gpu, 0)?);
    let on_host = |field: &AtomicU64| {
        tokens.address + (field.as_ptr().addr() - tokens.own.as_ptr().addr()) as u64
    };
    let in_arena = |owner: usize, writer: usize| arenas[owner] + (offset + writer * WORD) as u64;
    let copy_words = |copies: Vec<(u64, u64)>| {
        gpu.on_new_stream(|stream| {
            copies.into_iter().try_for_each(|(from, to)| {
                let args =
                    Stage { rows: Rows::new(from, to, WORD, 1, [0, 0]), arena: arenas[team.rank] };
                // SAFETY: each word lies in an arena or in `tokens`, which the holdings keep.
                unsafe {
                    stream.launch(
                        kernels.untyped(Untyped::Stage),
                        Grid { blocks: 1, threads: 64 },
                        false,
                        &args,
                    )
                }
            })
        })
    };

    tokens.own.store(token_of(team.rank), Ordering::Release);
    copy_words(
        (0..team.size).map(|owner| (on_host(&tokens.own), in_arena(owner, team.rank))).collect(),
    )?;
    host.exchange(&0u8)?;
    let fetches = team.peers().flat_map(|peer| {
        [
            (in_arena(team.rank, peer), on_host(&tokens.written[peer])),
            (in_arena(peer, peer), on_host(&tokens.read[peer])),
        ]
    });
    copy_words(fetches.collect())?;
    Ok(team.peers().try_for_each(|peer| {
        let is_right = |token: &AtomicU64| token.load(Ordering::Acquire) == token_of(peer);
        let why = match (is_right(&tokens.written[peer]), is_right(&tokens.read[peer])) {
            (true, true) => return Ok(()),
            (false, _) => format!("a test write from rank {peer}'s GPU did not arrive"),
            (true, false) => format!("a test read from rank {peer}'s GPU gave a wrong value"),
        };
        Err(Error::new(ErrorKind::Gpu, why))
    }))
}
