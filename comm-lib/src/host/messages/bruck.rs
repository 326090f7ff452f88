//! Any collective in `log2 n` rounds, by Bruck's all-gather of the inputs.
//!
//! A rank holds the inputs of the ranks from itself onwards. In each round it sends them to the rank
//! that many places before it, and receives as many more. In the end it has all inputs, and computes
//! its own output. That moves `n` times too much data, so it is for small calls.

use super::Peers;
use crate::Result;
use crate::bootstrap::MAX_RANKS;
use crate::host::reduce::fill_output;
use crate::tuning::host::bruck_piece;

pub(super) async fn barrier(peers: &mut Peers<'_>) -> Result<()> {
    all_gather(peers, |_| 0).await
}

/// `offset(i)` is where in the scratch memory the input of the rank `i` places after this one goes.
async fn all_gather(peers: &mut Peers<'_>, offset: impl Fn(usize) -> usize) -> Result<()> {
    let (rank, size, inputs, mut held) = (peers.rank, peers.size, peers.scratch, 1);
    while held < size {
        let more = held.min(size - held);
        let send = ((rank + size - held) % size, inputs.slice(0..offset(more)).input());
        peers
            .sendrecv(send, ((rank + held) % size, inputs.slice(offset(held)..offset(held + more))))
            .await?;
        held += more;
    }
    Ok(())
}

pub(super) async fn run(peers: &mut Peers<'_>) -> Result<()> {
    let (call, rank, size, inputs) = (peers.call, peers.rank, peers.size, peers.scratch);
    let mut blocks_before = [0; MAX_RANKS + 1];
    for places in 0..size {
        blocks_before[places + 1] =
            blocks_before[places] + call.operation.blocks((rank + places) % size, size).0;
    }
    let own_block = if call.operation.pattern().scatters { rank } else { 0 };
    for piece in call.pieces(bruck_piece(call.operation, size)) {
        for block in 0..blocks_before[1] {
            inputs.block(block, piece.len()).copy_from(peers.input(block, &piece));
        }
        all_gather(peers, |places| blocks_before[places] * piece.len()).await?;
        fill_output(peers.task, &piece, |sender| {
            inputs
                .block(blocks_before[(sender + size - rank) % size] + own_block, piece.len())
                .input()
        });
    }
    Ok(())
}
