//! Every operation of the host back end, against a reference.

mod support;

use comm_lib::{Backend, Call, Collectives, Communicator, DataType, Group, Operation, ReduceOp};
use support::{Data, Sample, config, on_processes, on_threads};

/// Either side of each size at which the algorithm or the number of steps changes.
const BYTES: [usize; 8] = [0, 8, 48, 56, 1000, 16_392, 262_144, 600_008];

fn reductions<T: Sample>(comm: &Communicator, count: usize, op: ReduceOp, seed: u64) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let (data, root) = (Data { seed, ranks }, seed as usize % ranks);
    let send: Vec<T> = data.of(rank, 0..count);

    let mut all = vec![T::zeroed(); count];
    comm.all_reduce(&send, &mut all, op).unwrap();
    data.assert_reduced(&all, 0, op);

    // Every other way to the same reduction gives the same bits.
    let mut in_place = send.clone();
    comm.all_reduce_in_place(&mut in_place, op).unwrap();
    assert!(in_place == all);

    let mut at_root = vec![T::zeroed(); if rank == root { count } else { 0 }];
    comm.reduce(&send, &mut at_root, op, root).unwrap();
    assert!(rank != root || at_root == all);

    let mut block = vec![T::zeroed(); count / ranks];
    comm.reduce_scatter(&send[..count / ranks * ranks], &mut block, op).unwrap();
    assert!(block == all[rank * block.len()..][..block.len()]);
}

fn copies<T: Sample>(comm: &Communicator, count: usize, seed: u64) {
    let (rank, ranks) = (comm.rank(), comm.size());
    let (data, root) = (Data { seed, ranks }, seed as usize % ranks);
    let block = |from, index: usize| data.of::<T>(from, index * count..(index + 1) * count);
    let from_each = |index| (0..ranks).flat_map(|from| block(from, index)).collect::<Vec<_>>();
    let (one, many) = (block(rank, 0), data.of::<T>(rank, 0..ranks * count));
    let blank = |blocks: usize| vec![T::zeroed(); blocks * count];

    let mut recv = one.clone();
    comm.broadcast(&mut recv, root).unwrap();
    assert!(recv == block(root, 0), "broadcast of {count}");

    let mut recv = blank(ranks);
    comm.all_gather(&one, &mut recv).unwrap();
    assert!(recv == from_each(0), "all_gather of {count}");

    let mut recv = blank(if rank == root { ranks } else { 0 });
    comm.gather(&one, &mut recv, root).unwrap();
    assert!(rank != root || recv == from_each(0), "gather of {count}");

    let mut recv = blank(1);
    comm.scatter(if rank == root { &many } else { &[] }, &mut recv, root).unwrap();
    assert!(recv == block(root, rank), "scatter of {count}");

    let mut recv = blank(ranks);
    comm.all_to_all(&many, &mut recv).unwrap();
    assert!(recv == from_each(rank), "all_to_all of {count}");

    let mut recv = vec![blank(1); ranks];
    let mut group = Group::new();
    for (peer, recv) in recv.iter_mut().enumerate() {
        group.on(comm).send(&many[peer * count..][..count], peer).unwrap();
        group.on(comm).recv(recv, peer).unwrap();
    }
    group.run().unwrap();
    assert!(recv.concat() == from_each(rank), "send and recv of {count}");
}

fn every_size(comm: &Communicator) {
    for (seed, bytes) in (0..).zip(BYTES) {
        reductions::<f32>(comm, bytes / 4, ReduceOp::Sum, seed);
        copies::<u64>(comm, bytes / 8, seed);
    }
}

#[test]
fn every_operation_between_threads() {
    for size in [1, 2, 3, 5] {
        on_threads(size, &config(Backend::Host), every_size);
    }
}

#[test]
fn every_operation_between_processes() {
    assert_eq!(on_processes(3, &config(Backend::Host), every_size), []);
}

#[test]
fn every_type_and_reduction() {
    on_threads(3, &config(Backend::Host), |comm| {
        for (seed, &op) in (0..).zip(ReduceOp::ALL) {
            for count in [1, 131, 9001] {
                for_each_type!(reductions(comm, count, op, seed));
            }
        }
        for_each_type!(copies(comm, 77, 5));
    });
}

#[test]
fn seeded_sequences_of_calls() {
    for seed in 0..6 {
        on_threads(2 + seed as usize, &config(Backend::Host), |comm| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..25 {
                let count = random.usize(..1 << 15) >> random.usize(..15);
                let (op, seed) = (ReduceOp::ALL[random.usize(..5)], random.u64(..1000));
                match random.u8(..4) {
                    0 => reductions::<i8>(comm, count, op, seed),
                    1 => reductions::<f64>(comm, count, op, seed),
                    2 => copies::<u8>(comm, count, seed),
                    _ => comm.barrier().unwrap(),
                }
            }
        });
    }
}

#[test]
fn sixty_four_ranks() {
    on_threads(64, &config(Backend::Host), |comm| {
        reductions::<i32>(comm, 300, ReduceOp::Sum, 1);
        copies::<u8>(comm, 5, 2);
    });
}

#[test]
fn buffers_at_any_address() {
    on_threads(2, &config(Backend::Host), |comm| {
        let (data, count, op) = (Data { seed: 9, ranks: 2 }, 5000, ReduceOp::Sum);
        let mut memory = vec![0u8; 1 + comm.rank()];
        memory.extend(bytemuck::cast_slice(&data.of::<f64>(comm.rank(), 0..count)));
        let buffer = &mut memory[1 + comm.rank()..];
        let address = buffer.as_mut_ptr().cast();
        let call =
            Call::new(Operation::AllReduce { op }, address, address, count, DataType::Float64);
        // SAFETY: the buffer holds `count` values.
        unsafe { comm.submit(&call) }.unwrap();
        let result: Vec<f64> = buffer.chunks(8).map(bytemuck::pod_read_unaligned).collect();
        data.assert_reduced(&result, 0, op);
    });
}

#[test]
fn nan_spreads_through_sums_and_is_ignored_by_max() {
    use comm_lib::half::bf16;
    on_threads(2, &config(Backend::Host), |comm| {
        let send = [[bf16::NAN, bf16::ONE][comm.rank()]; 40];
        let mut recv = [bf16::ZERO; 40];
        comm.all_reduce(&send, &mut recv, ReduceOp::Sum).unwrap();
        assert!(recv.iter().all(|value| value.is_nan()));
        comm.all_reduce(&send, &mut recv, ReduceOp::Max).unwrap();
        assert_eq!(recv, [bf16::ONE; 40]);
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last_arrives() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let arrivals = AtomicUsize::new(0);
    on_threads(4, &config(Backend::Host), |comm| {
        for round in 1..=200 {
            arrivals.fetch_add(1, SeqCst);
            comm.barrier().unwrap();
            assert!(arrivals.load(SeqCst) >= round * 4);
        }
    });
}

#[test]
fn one_thread_drives_all_ranks_in_a_group() {
    let ranks = Communicator::join_all(&vec![config(Backend::Host); 3]).unwrap();
    let data = Data { seed: 3, ranks: 3 };
    let mut sums: Vec<Vec<f32>> = (0..3).map(|rank| data.of(rank, 0..200_000)).collect();
    let (mut first, mut second) = (vec![0; 100_000], [0]);
    let long = vec![1; 100_000];

    let mut group = Group::new();
    for (comm, sum) in ranks.iter().zip(&mut sums) {
        group.on(comm).all_reduce_in_place(sum, ReduceOp::Sum).unwrap();
        group.on(comm).barrier().unwrap();
    }
    group.on(&ranks[2]).recv(&mut first, 0).unwrap();
    group.on(&ranks[2]).recv(&mut second, 0).unwrap();
    group.on(&ranks[0]).send(&long, 2).unwrap();
    group.on(&ranks[0]).send(&[2], 2).unwrap();
    group.run().unwrap();

    sums.iter().for_each(|sum| data.assert_reduced(sum, 0, ReduceOp::Sum));
    assert!(first == long && second == [2]);
}

#[test]
fn threads_of_one_rank_send_and_receive_at_once() {
    on_threads(2, &config(Backend::Host), |comm| {
        let (data, peer) = (Data { seed: 4, ranks: 2 }, 1 - comm.rank());
        let mut recv = vec![0u32; 500_000];
        std::thread::scope(|scope| {
            scope.spawn(|| comm.send(&data.of::<u32>(comm.rank(), 0..500_000), peer).unwrap());
            scope.spawn(|| comm.recv(&mut recv, peer).unwrap());
            reductions::<i64>(comm, 50_000, ReduceOp::Min, 4);
        });
        assert!(recv == data.of::<u32>(peer, 0..500_000));
    });
}
