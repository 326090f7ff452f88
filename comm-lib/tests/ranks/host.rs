//! The API on slices, groups, and split and shrink.

use comm_lib::num_complex::Complex;
use comm_lib::{
    Backend, Call, Collectives, Communicator, DataType, ErrorKind, Group, Operation, PreMulSum,
    ReduceOp,
};

use crate::support::conformance::Conformance;
use crate::support::reference::{Data, Sample};
use crate::support::{assert_fails, config, on_nodes, on_threads};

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

#[test]
fn complex_numbers_are_summed_and_moved() {
    on_threads(2, &config(Backend::Host), |comm| {
        let own = [Complex::new(1.0, 2.0), Complex::new(comm.rank() as f64, -4.0)];
        let (mut sum, mut all) = (own, [Complex::default(); 4]);
        comm.all_reduce_in_place(&mut sum, PreMulSum(1.0 + comm.rank() as f64)).unwrap();
        assert_eq!(sum, [Complex::new(3.0, 6.0), Complex::new(2.0, -12.0)]);
        comm.all_gather(&own, &mut all).unwrap();
        assert_eq!(all[3], Complex::new(1.0, -4.0));
        let message = "all_reduce: complex numbers have sums and averages, but no prod";
        assert_fails(
            comm.all_reduce(&own, &mut sum, ReduceOp::Prod),
            ErrorKind::InvalidArgument,
            message,
        );
    });
}

#[test]
fn an_average_of_narrow_floats_survives_a_sum_that_would_overflow() {
    use comm_lib::half::f16;
    for nodes in ["aaa", "abc", "abcab"] {
        on_nodes(nodes, &config(Backend::Host), |comm| {
            for count in [10, 30_000, 300_000] {
                let mut values = vec![f16::from_f32(60_000.0); count];
                comm.all_reduce_in_place(&mut values, ReduceOp::Avg).unwrap();
                assert!(values.iter().all(|value| value.to_f32() == 60_000.0));
            }
        });
    }
}

#[test]
fn a_sum_across_nodes_has_the_same_bits_on_every_run() {
    let sums = std::sync::Mutex::new(std::collections::HashSet::new());
    for _ in 0..3 {
        on_nodes("abacb", &config(Backend::Host), |comm| {
            let data = Data { seed: 6, ranks: 5 };
            let mut values =
                [10, 20_000, 400_000].map(|count| data.of::<f32>(comm.rank(), 0..count));
            values
                .iter_mut()
                .for_each(|values| comm.all_reduce_in_place(values, ReduceOp::Sum).unwrap());
            sums.lock().unwrap().insert(bytemuck::cast_slice::<_, u32>(&values.concat()).to_vec());
        });
    }
    assert_eq!(sums.lock().unwrap().len(), 1);
}

fn members(child: &Communicator, parent: &Communicator) -> Vec<u32> {
    let mut members = vec![0; child.size()];
    child.all_gather(&[parent.rank() as u32], &mut members).unwrap();
    let mut test = Conformance::new(child, 300_000);
    (0..20).for_each(|_| test.any_case(300_000).unwrap());
    members
}

#[test]
fn split_orders_by_key_and_shrink_closes_the_gaps() {
    for nodes in ["aaaaaa", "ababcc"] {
        on_nodes(nodes, &config(Backend::Host), |comm| {
            let rank = comm.rank();
            for _ in 0..2 {
                let child = comm
                    .split((rank != 4).then_some(rank as u32 % 2), -(rank as i32 / 2).min(1))
                    .unwrap();
                let expected =
                    [Some(vec![2, 0]), Some(vec![3, 5, 1])][rank % 2].clone().filter(|_| rank != 4);
                assert_eq!(child.map(|child| members(&child, comm)), expected);
            }
            if rank != 0 && rank != 3 {
                let child = comm.shrink(&[3, 0]).unwrap();
                assert_eq!(members(&child, comm), [1, 2, 4, 5]);
                let grandchild = child.split(Some(0), -(rank as i32)).unwrap().unwrap();
                drop(child);
                assert_eq!(members(&grandchild, comm), [5, 4, 2, 1]);
            }
            comm.barrier().unwrap();
            let message = format!("shrink: rank {rank} is excluded, so it must not call");
            assert_fails(comm.shrink(&[rank]), ErrorKind::InvalidArgument, &message);
        });
    }
}
