//! What is particular to a GPU: streams, graphs, and kernels that wait. All ranks share GPU 0.

use std::sync::Arc;

use comm_lib::cudarc::driver::CudaStream;
use comm_lib::cudarc::driver::sys::CUevent_flags;
use comm_lib::{
    Backend, Call, Collectives, Communicator, Config, DataType, Group, Operation, PreMulSum,
    ReduceOp,
};

use crate::support::conformance::Conformance;
use crate::support::memory::{Memory, capture, download, new_stream, upload};
use crate::support::reference::Data;
use crate::support::{Route, config, configs_on, on_processes, on_threads};

fn cuda() -> Config {
    config(Backend::Cuda)
}

/// Allocating and freeing can wait for a peer's kernel, so barriers keep them apart from `body`.
fn between_barriers(comm: &Communicator, stream: &CudaStream, body: impl FnOnce()) {
    comm.barrier().unwrap();
    body();
    comm.on(stream).synchronize().unwrap();
    comm.barrier().unwrap();
}

/// A graph of every protocol, replayed on new data, with eager calls in between.
fn graph_replays(comm: &Communicator) {
    let stream = new_stream();
    let counts = [100, 500_000, 3000, 70_001];
    let mut sends = counts.map(|count| upload(&stream, &vec![0f32; count]));
    let mut recvs = counts.map(|count| upload(&stream, &vec![0f32; count]));
    comm.barrier().unwrap();
    let graph = capture(&stream, || {
        for (send, recv) in sends.iter().zip(&mut recvs) {
            comm.on(&stream).all_reduce(send, recv, ReduceOp::Sum).unwrap();
        }
    });
    for seed in 0..4 {
        let data = Data { seed, ranks: comm.size() };
        for send in &mut sends {
            stream.memcpy_htod(&data.of::<f32>(comm.rank(), 0..send.len()), send).unwrap();
        }
        between_barriers(comm, &stream, || graph.launch().unwrap());
        for recv in &recvs {
            data.assert_reduced(&download(&stream, recv), 0, ReduceOp::Sum);
        }
        chain(comm, 1 + seed as usize, std::slice::from_ref(&stream));
    }
}

/// Each call feeds the next with no pause, so a missing barrier or a stale flag changes the result.
fn chain(comm: &Communicator, calls: usize, streams: &[Arc<CudaStream>]) {
    let (data, longest) = (Data { seed: 7, ranks: comm.size() }, 400_000);
    let mut buffer = upload(&streams[0], &data.of::<u32>(comm.rank(), 0..longest));
    let mut random = fastrand::Rng::with_seed(11);
    let counts: Vec<_> =
        (0..calls).map(|_| random.usize(..longest) >> random.usize(..16)).collect();
    between_barriers(comm, &streams[calls % streams.len()], || {
        for (count, stream) in [longest].iter().chain(&counts).zip(streams.iter().cycle()) {
            comm.on(stream)
                .all_reduce_in_place(&mut buffer.slice_mut(..*count), ReduceOp::Sum)
                .unwrap();
        }
    });
    for (index, value) in download(&streams[0], &buffer).into_iter().enumerate() {
        let sum =
            (0..comm.size()).map(|rank| data.at::<u32>(rank, index)).fold(0, u32::wrapping_add);
        let further_sums = counts.iter().filter(|count| index < **count).count();
        assert_eq!(
            value,
            sum.wrapping_mul((comm.size() as u32).wrapping_pow(further_sums as u32)),
            "element {index}"
        );
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_graph_replays() {
    for size in [2, 8] {
        on_threads(size, &cuda(), graph_replays);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_long_chain() {
    for size in [3, 7] {
        on_threads(size, &cuda(), |comm| chain(comm, 600, &[new_stream()]));
    }
}

/// Calls of different lengths overlap in the pipeline's slots.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_pipeline_long_chain() {
    let mut config = Route::ThreadsAsProcesses.configs(1).remove(0);
    config.protocols = "Simple".parse().unwrap();
    for (size, blocks) in [(2, 3), (3, 100), (7, 2)] {
        config.max_blocks = blocks.try_into().ok();
        on_threads(size, &config, |comm| chain(comm, 2000, &[new_stream()]));
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_chain_over_two_streams() {
    on_threads(3, &cuda(), |comm| chain(comm, 200, &[new_stream(), new_stream()]));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_graph_replays_and_chain() {
    let body = |comm: &Communicator| {
        graph_replays(comm);
        chain(comm, 60, &[new_stream()]);
    };
    assert_eq!(on_processes(&configs_on("aaa", &cuda()), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_ranks_use_the_lowest_max_blocks() {
    let mut configs = configs_on("aaa", &cuda());
    (configs[1].max_blocks, configs[2].max_blocks) = (1.try_into().ok(), 5.try_into().ok());
    assert_eq!(on_processes(&configs, graph_replays), []);
    on_threads(3, &configs[1], graph_replays);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_graphs_replay_without_mixing() {
    let mut config = cuda();
    config.graph_mixing = false;
    on_threads(2, &config, graph_replays);
}

crate::on_every_route!(cuda_per_call_max_blocks_and_launch_event, |route: Route| {
    route.run(2, |comm| {
        let (mut memory, data) = (Memory::new(comm, 4 << 20), Data { seed: 1, ranks: 2 });
        let (buffer, context) = (memory.at(0), new_stream().context().clone());
        for (count, blocks) in [(100, 1), (100_000, 3), (1 << 20, 1000), (1 << 20, 1)] {
            let launched = context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
            memory.write(0, bytemuck::cast_slice(&data.of::<u32>(comm.rank(), 0..count)));
            let call = Call::new(
                Operation::AllReduce { op: ReduceOp::Sum },
                buffer,
                buffer,
                count,
                DataType::Uint32,
            );
            let call = call
                .with_max_blocks(blocks.try_into().unwrap())
                .with_launch_event(launched.cu_event().cast());
            memory.between_barriers(|| memory.queue(&[call])).unwrap();
            let sums: Vec<u32> =
                memory.read(0..4 * count).chunks(4).map(bytemuck::pod_read_unaligned).collect();
            data.assert_reduced(&sums, 0, ReduceOp::Sum);
            // This fails for an event that was never recorded.
            launched.elapsed_ms(&launched).unwrap();
        }
    });
});

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_call_returns_before_its_peer_calls() {
    let ranks = Communicator::join_all(&vec![cuda(); 2]).unwrap();
    let streams = [new_stream(), new_stream()];
    let mut buffers = [1f32, 2.0].map(|value| upload(&streams[0], &[value; 100_000]));
    for ((comm, stream), buffer) in ranks.iter().zip(&streams).zip(&mut buffers) {
        comm.on(stream).all_reduce_in_place(buffer, ReduceOp::Sum).unwrap();
    }
    for (stream, buffer) in streams.iter().zip(&buffers) {
        assert!(download(stream, buffer) == [3.0; 100_000]);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_calls_that_cannot_work_are_refused() {
    let ranks = Communicator::join_all(&vec![config(Backend::Auto); 2]).unwrap();
    let (null, stream) = (std::ptr::null_mut(), std::ptr::null_mut());
    let barrier = Call::new(Operation::Barrier, null, null, 0, DataType::Uint8).on_stream(stream);
    let mut group = Group::new();
    // SAFETY: a barrier has no buffers, and the group is never run.
    unsafe {
        group.push(&ranks[0], barrier).unwrap();
        let message = "barrier: ranks 0 and 1 share a GPU, so they need separate streams";
        assert_eq!(group.push(&ranks[1], barrier).unwrap_err().to_string(), message);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_leaving_one_communicator_does_not_wait_for_anothers_kernel() {
    let [mut old, new] = [(); 2].map(|()| Communicator::join_all(&vec![cuda(); 2]).unwrap());
    let streams = [new_stream(), new_stream()];
    let mut buffers = [1f32, 2.0].map(|value| upload(&streams[0], &[value; 100]));
    for ((comm, stream), buffer) in new.iter().zip(&streams).zip(&mut buffers) {
        drop(old.remove(0));
        comm.on(stream).all_reduce_in_place(buffer, ReduceOp::Sum).unwrap();
    }
    assert!(download(&streams[0], &buffers[0]) == [3.0; 100]);
    new[0].check().unwrap();
}

/// The group is longer than the driver's queue, and has a call on a communicator that has failed.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_one_thread_drives_two_ranks_in_a_long_group() {
    let [failed, ranks] = [1, 2].map(|size| Communicator::join_all(&vec![cuda(); size]).unwrap());
    failed[0].abort();
    let streams = [new_stream(), new_stream()];
    let mut buffers = [1i32, 2].map(|value| upload(&streams[0], &[value; 100]));
    let mut group = Group::new();
    group.on(&failed[0]).on(&streams[0]).barrier().unwrap();
    for ((comm, stream), buffer) in ranks.iter().zip(&streams).zip(&mut buffers) {
        (0..5000).for_each(|_| group.on(comm).on(stream).barrier().unwrap());
        group.on(comm).on(stream).all_reduce_in_place(buffer, ReduceOp::Sum).unwrap();
    }
    assert_eq!(group.run().unwrap_err().to_string(), "the communicator was aborted or revoked");
    assert!(download(&streams[1], &buffers[1]) == [3; 100]);
    ranks.iter().for_each(|comm| comm.check().unwrap());
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_launch_on_new_streams_at_the_same_moment() {
    on_threads(4, &cuda(), |comm| {
        for _ in 0..40 {
            chain(comm, 3, &[new_stream(), new_stream()]);
        }
    });
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_every_typed_operation() {
    on_threads(2, &cuda(), |comm| {
        let (stream, other, rank) = (new_stream(), new_stream(), comm.rank());
        let (one, two) =
            (upload(&stream, &[10 + rank as i32]), upload(&stream, &[1 + rank as i32, 20]));
        let mut outputs =
            [1, 1, 2, 1, 2, 2, 1, 1].map(|length| upload(&stream, &vec![-(rank as i32); length]));
        between_barriers(comm, &stream, || {
            let [broadcast, reduced, gathered, part, swapped, at_root, scattered, received] =
                &mut outputs;
            let queue = comm.on(&stream);
            queue.barrier().unwrap();
            queue.broadcast(broadcast, 1).unwrap();
            queue.reduce(&one, reduced, PreMulSum(2 + rank as i32), 0).unwrap();
            queue.all_gather(&one, gathered).unwrap();
            queue.reduce_scatter(&two, part, ReduceOp::Sum).unwrap();
            queue.all_to_all(&two, swapped).unwrap();
            queue.gather(&one, at_root, 1).unwrap();
            queue.scatter(&two, scattered, 0).unwrap();
            let mut group = Group::new();
            group.on(comm).on(&other).send(&one, 1 - rank).unwrap();
            group.on(comm).on(&stream).recv(received, 1 - rank).unwrap();
            group.run().unwrap();
        });
        let expected: [&[i32]; 2] = [
            &[-1, 53, 10, 11, 3, 1, 2, 0, 0, 1, 11],
            &[-1, -1, 10, 11, 40, 20, 20, 10, 11, 20, 10],
        ];
        assert_eq!(outputs.map(|output| download(&stream, &output)).concat(), expected[rank]);
    });
}

/// Rank 0 groups the calls that rank 1 makes one by one, and its messages overfill the ring.
fn groups_of_other_shapes(comm: &Communicator) {
    const MESSAGES: usize = 40;
    let (rank, peer, data) = (comm.rank(), 1 - comm.rank(), Data { seed: 5, ranks: 2 });
    let starts: Vec<_> = (0..=MESSAGES).map(|index| index * index * index * 701).collect();
    let total = starts[MESSAGES];
    let mut memory = Memory::new(comm, 2 * total);
    memory.write(0, &data.of::<u8>(rank, 0..total));
    let mut calls = Vec::new();
    for operation in [Operation::Recv { peer }, Operation::Send { peer }] {
        for range in starts.windows(2) {
            calls.push(Call::new(
                operation,
                memory.at(range[0]),
                memory.at(total + range[0]),
                range[1] - range[0],
                DataType::Uint8,
            ));
        }
    }
    let queue = || match rank {
        0 => memory.queue(&calls),
        _ => calls.iter().try_for_each(|call| memory.queue(&[*call])),
    };
    memory.between_barriers(queue).unwrap();
    assert!(memory.read(total..2 * total) == data.of::<u8>(peer, 0..total));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_groups_need_not_have_the_same_shape() {
    if crate::support::child_arg().is_none() {
        on_threads(2, &cuda(), groups_of_other_shapes);
    }
    assert_eq!(on_processes(&configs_on("aa", &cuda()), groups_of_other_shapes), []);
}

/// New data goes round the ring with no pause, which exposes a line that is read half written.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_flags_never_run_ahead_of_their_data() {
    const COUNT: usize = 100_003;
    const ROUNDS: u32 = 1500;
    for (protocol, direct) in [("LL", true), ("LL128", true), ("Simple", true), ("Simple", false)] {
        let mut config = cuda();
        (config.protocols, config.direct) = (protocol.parse().unwrap(), direct);
        on_threads(3, &config, |comm| {
            let (rank, data) = (comm.rank(), Data { seed: 8, ranks: 3 });
            let mut memory = Memory::new(comm, 8 * COUNT);
            memory.write(0, bytemuck::cast_slice(&data.of::<u32>(rank, 0..COUNT)));
            let (own, received) = (memory.at(0), memory.at(4 * COUNT));
            let call =
                |operation, from, to| Call::new(operation, from, to, COUNT, DataType::Uint32);
            let send_recv = [
                Operation::Send { peer: (rank + 1) % 3 },
                Operation::Recv { peer: (rank + 2) % 3 },
            ];
            let round = |_| {
                memory.queue(&send_recv.map(|operation| call(operation, own, received)))?;
                memory.queue(&[call(Operation::AllReduce { op: ReduceOp::Sum }, received, own)])
            };
            memory.between_barriers(|| (0..ROUNDS).try_for_each(round)).unwrap();
            let sum =
                |index| (0..3).map(|rank| data.at::<u32>(rank, index)).fold(0, u32::wrapping_add);
            let expected: Vec<_> = (0..COUNT)
                .map(|index| sum(index).wrapping_mul(3u32.wrapping_pow(ROUNDS - 1)))
                .collect();
            assert!(
                memory.read(0..4 * COUNT) == bytemuck::cast_slice::<_, u8>(&expected),
                "{protocol}"
            );
        });
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_split_and_shrink() {
    on_threads(4, &cuda(), |comm| {
        let half = comm.split(Some(comm.rank() as u32 % 2), 0).unwrap().unwrap();
        let rest = (comm.rank() != 1).then(|| comm.shrink(&[1]).unwrap());
        comm.barrier().unwrap();
        for child in [Some(&half), rest.as_ref()] {
            let test = child.map(|child| Conformance::new(child, 300_000));
            comm.barrier().unwrap();
            let test = test.map(|mut test| {
                test.every_operation_at(&[1000, 300_000]);
                test
            });
            comm.barrier().unwrap();
            drop(test);
        }
    });
}
