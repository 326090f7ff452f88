//! Any collective in `log2 g` messages, by Bruck's all-gather of the inputs.
//!
//! Each group's first rank collects its members' inputs, and those ranks gather all groups'. Every
//! rank then computes its own output, in rank order and with wide sums. That moves `n` times too much
//! data, so it is for small calls.

use smallvec::SmallVec;

use super::Lane;
use super::circulant::{self, Blocks};
use crate::Result;
use crate::host::device::Buffer;
use crate::os::memory::{Input, Output};

pub(super) async fn barrier(lane: &mut Lane<'_>) -> Result<()> {
    gather_inputs(lane, Input::EMPTY, |_| 0).await.map(drop)
}

/// `offset` gives the bytes of the ranks before a position, group by group. The result starts with
/// this rank's group, and wraps around.
async fn gather_inputs<'a>(
    lane: &mut Lane<'a>,
    own: Input<'a>,
    offset: impl Fn(usize) -> usize,
) -> Result<Output<'a>> {
    let (groups, count) = (lane.groups, lane.groups.count());
    let (first, total) = (groups.partition.start(groups.own), offset(lane.ranks()));
    let mut gathered = lane.work.output().slice(0..total);
    if groups.size == 1 {
        gathered.slice(0..own.len()).copy_from(own);
    } else {
        lane.host_outbox().slice(0..own.len()).copy_from(own);
        lane.step().await?;
        gathered = lane.host_outbox().slice(0..total);
        for member in (0..groups.size).filter(|_| groups.index == 0) {
            let [start, end] = [member, member + 1].map(|it| offset(first + it) - offset(first));
            gathered
                .slice(start..end)
                .copy_from(lane.host_inbox(member).slice(0..end - start).input());
        }
    }
    if groups.index == 0 {
        let boundary = |index: usize| {
            let group = groups.own + index;
            group / count * total + offset(groups.partition.start(group % count)) - offset(first)
        };
        circulant::all_gather(lane, &Blocks { count, own: 0, boundary }, Buffer::Host(gathered), 2)
            .await?;
    }
    if groups.size > 1 {
        lane.step().await?;
        gathered = lane.host_inbox(0).slice(0..total);
    }
    Ok(gathered)
}

pub(super) async fn run(lane: &mut Lane<'_>) -> Result<()> {
    let (partition, rank, ranks) = (&lane.groups.partition, lane.rank, lane.ranks());
    let (pattern, bytes) = (lane.call.operation.pattern(), lane.call.bytes());
    let (blocks, own_block) = if pattern.scatters { (ranks, rank) } else { (1, 0) };
    let offset = |position: usize| {
        let senders = pattern
            .only_sender
            .map_or(position, |root| usize::from(partition.position(root) < position));
        senders * blocks * bytes
    };
    let own = lane.stage(lane.input, lane.incoming);
    lane.finish_jobs().await?;
    let mut gathered = gather_inputs(lane, own.input(), offset).await?;
    if bytes == 0 || !pattern.receives(rank) {
        return Ok(());
    }
    if lane.is_on_a_device() {
        let for_device = lane.work.output().slice(0..gathered.len());
        for_device.copy_from(std::mem::replace(&mut gathered, for_device).input());
    }
    let (total, start) = (gathered.len(), offset(partition.start(lane.groups.own)));
    let source = |sender: usize| {
        let at = (offset(partition.position(sender)) + total - start) % total + own_block * bytes;
        Buffer::Host(gathered.slice(at..at + bytes))
    };
    let output = lane.output;
    match pattern.only_sender {
        Some(root) => lane.copy(source(root), &[output]),
        None if pattern.gathers => {
            (0..ranks).for_each(|sender| lane.copy(source(sender), &[output.block(sender, bytes)]))
        }
        None => lane.finish_reduction(
            &SmallVec::<[_; 16]>::from_iter((0..ranks).map(source)),
            [1; 2],
            &[output],
        ),
    }
    lane.start_jobs()
}
