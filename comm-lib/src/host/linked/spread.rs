//! Any collective in `log2 n` rounds, by Bruck's all-gather of the inputs.
//!
//! A rank holds the inputs of the ranks from itself onwards. In each round it sends those to the
//! rank as many places back, and gets as many more. In the end it has all, and works out its own
//! output. That moves `n` times too much, so it is for small calls.

use super::Links;
use crate::host::copy;
use crate::host::reduction::{self, Job};
use crate::{Operation, Result};

/// The most that all inputs together may be.
const GATHERED_BYTES: usize = 64 << 10;

/// The longest block whose call takes one set of rounds.
pub(super) fn longest_piece(operation: Operation, size: usize) -> usize {
    let blocks: usize = (0..size).map(|rank| operation.blocks(rank, size).0).sum();
    GATHERED_BYTES / blocks.max(1) / 8 * 8
}

/// The rounds without data.
pub(super) async fn open(links: &mut Links<'_>) -> Result<()> {
    // SAFETY: no byte is moved.
    unsafe { rounds(links, std::ptr::null_mut(), |_| 0).await }
}

/// `offset(i)` is where the input of the rank `i` places after this one goes.
async unsafe fn rounds(
    links: &mut Links<'_>,
    inputs: *mut u8,
    offset: impl Fn(usize) -> usize,
) -> Result<()> {
    let (rank, size, mut held) = (links.rank, links.size, 1);
    while held < size {
        let more = held.min(size - held);
        let out = ((rank + size - held) % size, inputs.cast_const(), offset(more));
        let back = (
            (rank + held) % size,
            inputs.wrapping_add(offset(held)),
            offset(held + more) - offset(held),
        );
        // SAFETY: the parent module's condition.
        unsafe { links.trade(out, back).await? };
        held += more;
    }
    Ok(())
}

pub(super) async unsafe fn run(links: &mut Links<'_>) -> Result<()> {
    let (call, rank, size) = (links.call, links.rank, links.size);
    let (blocks_in, blocks_out) = call.operation.blocks(rank, size);
    let mut blocks_before = [0; crate::team::MAX_RANKS + 1];
    for places in 0..size {
        blocks_before[places + 1] =
            blocks_before[places] + call.operation.blocks((rank + places) % size, size).0;
    }
    for piece in call.pieces(longest_piece(call.operation, size)) {
        let (length, inputs) = (piece.len(), links.scratch(blocks_before[size] * piece.len()));
        let input = |from: usize, block: usize| {
            inputs.wrapping_add((blocks_before[(from + size - rank) % size] + block) * length)
        };
        let place = |block: usize| block * call.bytes() + piece.start;
        // SAFETY: the parent module's condition.
        unsafe {
            for block in 0..blocks_in {
                copy(call.send.wrapping_add(place(block)), input(rank, block), length);
            }
            rounds(links, inputs, |places| blocks_before[places] * length).await?;
            for block in 0..blocks_out {
                let target = call.recv.wrapping_add(place(block));
                let reduce = |op, block| {
                    let source = &|from| input(from, block).cast_const();
                    reduction::reduce(&Job::new(call.datatype, op, size, source, target, length));
                };
                match call.operation {
                    Operation::AllReduce { op } | Operation::Reduce { op, .. } => reduce(op, 0),
                    Operation::ReduceScatter { op } => reduce(op, rank),
                    Operation::Broadcast { root } => copy(input(root, 0), target, length),
                    Operation::Scatter { root } => copy(input(root, rank), target, length),
                    Operation::AllToAll => copy(input(block, rank), target, length),
                    _ => copy(input(block, 0), target, length),
                }
            }
        }
    }
    Ok(())
}
