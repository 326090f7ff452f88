//! Calls that NCCL's guide does not promise, but that work on NCCL, so programs rely on them.

use comm_lib::Operation::{AllGather, AllReduce, Broadcast, Recv, Send};
use comm_lib::half::bf16;
use comm_lib::{Backend, Call, Communicator, DataType, Element, ReduceOp};

use crate::support::memory::Memory;
use crate::support::reference::Data;
use crate::support::{Route, config, on_nodes};

const COUNTS: [usize; 3] = [4, 20_000, 300_000];
const BUFFER_BYTES: usize = 8 * COUNTS[2];

fn copies_under_different_types(comm: &Communicator) {
    let (rank, data) = (comm.rank(), Data { seed: 2, ranks: comm.size() });
    let mut memory = Memory::new(comm, (1 + comm.size()) * BUFFER_BYTES);
    let (send, recv, datatype) =
        (memory.at(0), memory.at(BUFFER_BYTES), [DataType::Float32, DataType::Uint8][rank % 2]);
    let (next, previous) = ((rank + 1) % comm.size(), (rank + comm.size() - 1) % comm.size());
    for bytes in COUNTS.map(|count| 4 * count) {
        memory.write(0, &data.of::<u8>(rank, 0..bytes));
        for (operations, from) in [
            (&[Broadcast { root: 1 }][..], 1),
            (&[Send { peer: next }, Recv { peer: previous }], previous),
            (&[AllGather], 0),
        ] {
            let call = |operation: &_| {
                Call::new(*operation, send, recv, bytes / datatype.size(), datatype)
            };
            memory
                .between_barriers(|| memory.queue(&Vec::from_iter(operations.iter().map(call))))
                .unwrap();
            assert!(
                memory.read(BUFFER_BYTES..BUFFER_BYTES + bytes) == data.of::<u8>(from, 0..bytes),
                "{operations:?}"
            );
        }
    }
}

fn an_empty_collective_on_one_rank(comm: &Communicator) {
    let mut memory = Memory::new(comm, 4);
    memory.write(0, &1u32.to_ne_bytes());
    let buffer = memory.at(0);
    let sum =
        |count| Call::new(AllReduce { op: ReduceOp::Sum }, buffer, buffer, count, DataType::Uint32);
    let calls = if comm.rank() == 0 { &[sum(0), sum(1)][..] } else { &[sum(1)] };
    memory.between_barriers(|| memory.queue(calls)).unwrap();
    assert_eq!(memory.read(0..4), (comm.size() as u32).to_ne_bytes());
}

fn averages_near_the_largest_value(comm: &Communicator) {
    fn check<T: Element>(memory: &mut Memory, value: T) {
        for count in COUNTS {
            let (buffer, values) = (memory.at(0), vec![value; count]);
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            memory.write(0, bytes);
            let call = Call::new(AllReduce { op: ReduceOp::Avg }, buffer, buffer, count, T::TYPE);
            memory.between_barriers(|| memory.queue(&[call])).unwrap();
            assert!(memory.read(0..bytes.len()) == bytes, "{count} x {}", T::TYPE);
        }
    }
    let (mut memory, large) = (Memory::new(comm, BUFFER_BYTES), 1.75 * 2f32.powi(127));
    check(&mut memory, large);
    check(&mut memory, bf16::from_f32(-large));
    check(&mut memory, 1.75 * 2f64.powi(1023));
}

/// Rank 0 has one group. Rank 1 uses small groups, and sends only after it has received everything.
fn a_group_of_many_messages(comm: &Communicator, messages: usize, bytes: usize) {
    let (rank, total) = (comm.rank(), messages * bytes);
    let (mut memory, data) = (Memory::new(comm, 2 * total), Data { seed: 5, ranks: 2 });
    memory.write(0, &data.of::<u8>(rank, 0..total));
    let mut calls = Vec::new();
    for operation in [Recv { peer: 1 - rank }, Send { peer: 1 - rank }] {
        for start in (0..total).step_by(bytes) {
            calls.push(Call::new(
                operation,
                memory.at(start),
                memory.at(total + start),
                bytes,
                DataType::Uint8,
            ));
        }
    }
    let size = if rank == 0 { calls.len() } else { messages / 20 };
    memory
        .between_barriers(|| calls.chunks(size).try_for_each(|group| memory.queue(group)))
        .unwrap();
    assert!(memory.read(total..2 * total) == data.of::<u8>(1 - rank, 0..total));
}

fn groups_of_any_size(comm: &Communicator) {
    a_group_of_many_messages(comm, 100, 70_001);
    a_group_of_many_messages(comm, 2000, 10);
}

fn on_the_host(body: fn(&Communicator)) {
    for nodes in ["aa", "aaa", "abc", "abcab"] {
        on_nodes(nodes, &config(Backend::Host), body);
    }
}

#[test]
fn equal_bytes_may_have_different_types_in_copies() {
    on_the_host(copies_under_different_types);
}

#[test]
fn an_empty_collective_needs_no_other_rank() {
    on_the_host(an_empty_collective_on_one_rank);
}

#[test]
fn an_average_does_not_overflow() {
    on_the_host(averages_near_the_largest_value);
}

#[test]
fn a_group_may_have_any_size() {
    ["aa", "ab"]
        .iter()
        .for_each(|nodes| on_nodes(nodes, &config(Backend::Host), groups_of_any_size));
}

crate::on_every_route!(cuda_types_empty_calls_and_averages, |route: Route| {
    route.run(3, |comm| {
        copies_under_different_types(comm);
        an_empty_collective_on_one_rank(comm);
        averages_near_the_largest_value(comm);
    });
});

crate::on_every_route!(cuda_a_group_may_have_any_size, |route: Route| route
    .run(2, groups_of_any_size));

/// The group has more transfers than one launch's table holds.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_group_may_be_larger_than_its_table() {
    const MESSAGES: usize = 40_000;
    Route::Threads.run(2, |comm| {
        let (peer, mut memory) = (1 - comm.rank(), Memory::new(comm, 2 * MESSAGES));
        let data = Data { seed: 1, ranks: 2 };
        memory.write(0, &data.of::<u8>(comm.rank(), 0..MESSAGES));
        let calls = Vec::from_iter((0..MESSAGES).flat_map(|index| {
            [Send { peer }, Recv { peer }].map(|operation| {
                Call::new(
                    operation,
                    memory.at(index),
                    memory.at(MESSAGES + index),
                    1,
                    DataType::Uint8,
                )
            })
        }));
        memory.between_barriers(|| memory.queue(&calls)).unwrap();
        assert!(memory.read(MESSAGES..2 * MESSAGES) == data.of::<u8>(peer, 0..MESSAGES));
    });
}
