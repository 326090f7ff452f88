//! All-reduce on a GPU, against a float64 reference on random data. All ranks share GPU 0.
//!
//! Run each test in a process of its own, as the harness does, with
//! `CUDA_DEVICE_MAX_CONNECTIONS=32`: ranks that share a hardware queue wait for each other.

mod support;

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use comm_lib::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use comm_lib::cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DeviceRepr};
use comm_lib::half::{bf16, f16};
use comm_lib::{
    Backend, Call, Collectives, Communicator, Config, DataType, ErrorKind, Group, Operation,
    ReduceOp,
};
use support::{Data, Sample, config, kill_this_process, on_processes, on_threads};

/// Through both protocols, and past one round of the largest grid.
const COUNTS: [usize; 9] = [0, 1, 3, 255, 1024, 4099, 40_001, 300_000, 2_500_003];

fn cuda() -> Config {
    config(Backend::Cuda)
}

fn new_stream() -> Arc<CudaStream> {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: the tests synchronise a stream before another uses or frees its buffers.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> CudaSlice<T> {
    let buffer = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    buffer
}

fn download<T: DeviceRepr>(stream: &Arc<CudaStream>, buffer: &CudaSlice<T>) -> Vec<T> {
    stream.synchronize().unwrap();
    let values = stream.clone_dtoh(buffer).unwrap();
    stream.synchronize().unwrap();
    values
}

fn capture(stream: &Arc<CudaStream>, body: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    body();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap()
}

/// Allocating and freeing can wait for a peer's kernel, so they never overlap with `body`.
fn together(comm: &Communicator, stream: &CudaStream, body: impl FnOnce()) {
    comm.barrier().unwrap();
    body();
    stream.synchronize().unwrap();
    comm.check().unwrap();
    comm.barrier().unwrap();
}

/// `offsets` are of the input and the output in their allocations. No output offset: in place.
fn all_reduce<T: Sample + DeviceRepr>(
    comm: &Communicator,
    stream: &Arc<CudaStream>,
    count: usize,
    op: ReduceOp,
    offsets: (usize, Option<usize>),
) {
    let data = Data { seed: count as u64 + op as u64, ranks: comm.size() };
    let poison = T::from_bits(0x5a5a_5a5a_5a5a_5a5a);
    let padded = |offset, values: Vec<T>| [vec![poison; offset], values, vec![poison; 32]].concat();
    let input = padded(offsets.0, data.of(comm.rank(), 0..count));
    let mut send = upload(stream, &input);
    let start = offsets.1.unwrap_or(offsets.0);
    let mut recv = upload(stream, &padded(start, vec![poison; count]));

    together(comm, stream, || {
        let mut send = send.slice_mut(offsets.0..offsets.0 + count);
        match offsets.1 {
            None => comm.on(stream).all_reduce_in_place(&mut send, op),
            Some(_) => {
                comm.on(stream).all_reduce(&send, &mut recv.slice_mut(start..start + count), op)
            }
        }
        .unwrap()
    });

    let output = download(stream, if offsets.1.is_some() { &recv } else { &send });
    let result = &output[start..start + count];
    assert!(output == padded(start, result.to_vec()), "a write outside the buffer");
    assert!(offsets.1.is_none() || download(stream, &send) == input, "the input changed");
    // Each rank checks a part against the reference, and that all have the same bits.
    let part = comm.rank() * count / comm.size()..(comm.rank() + 1) * count / comm.size();
    data.assert_reduced(&result[part.clone()], part.start, op);
    let mut first_ranks = result.to_vec();
    comm.broadcast(&mut first_ranks, 0).unwrap();
    assert!(first_ranks == result, "the ranks' results differ");
}

fn every_count(comm: &Communicator) {
    assert_eq!((comm.backend(), comm.device()), (Backend::Cuda, Some(0)));
    let stream = new_stream();
    for count in COUNTS {
        for output in [Some(0), None] {
            for_each_type!(all_reduce(comm, &stream, count, ReduceOp::Sum, (0, output)): f32, f16, bf16);
        }
    }
}

fn every_type_and_reduction(comm: &Communicator) {
    let stream = new_stream();
    for &op in ReduceOp::ALL {
        for count in [1001, 150_001] {
            for_each_type!(all_reduce(comm, &stream, count, op, (0, Some(0))));
        }
    }
}

fn every_alignment(comm: &Communicator) {
    let (stream, rank) = (new_stream(), comm.rank());
    for offsets in [(1, Some(1)), (3, None), (0, Some(1)), (rank, Some(rank)), (rank, None)] {
        for count in [2, 777, 200_003] {
            for_each_type!(all_reduce(comm, &stream, count, ReduceOp::Sum, offsets): u8, f16, f32, f64);
        }
    }
}

/// A graph of both protocols, replayed on new data, with eager calls in between.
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
        together(comm, &stream, || graph.launch().unwrap());
        for recv in &recvs {
            data.assert_reduced(&download(&stream, recv), 0, ReduceOp::Sum);
        }
        all_reduce::<f32>(comm, &stream, 10 + seed as usize * 30_000, ReduceOp::Max, (0, None));
    }
}

/// Each call feeds the next with no pause, so a missing barrier or a stale flag changes the result.
fn chain(comm: &Communicator, calls: usize, streams: &[Arc<CudaStream>]) {
    let (data, longest) = (Data { seed: 7, ranks: comm.size() }, 400_000);
    let mut buffer = upload(&streams[0], &data.of::<u32>(comm.rank(), 0..longest));
    let mut random = fastrand::Rng::with_seed(11);
    let counts: Vec<_> =
        (0..calls).map(|_| random.usize(..longest) >> random.usize(..16)).collect();
    together(comm, &streams[calls % streams.len()], || {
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

/// Queues a call that the peers do not match, and returns the communicator's error.
fn failure_of(
    comm: &Communicator,
    stream: &CudaStream,
    buffer: &mut CudaSlice<f32>,
    then: impl FnOnce(),
) -> comm_lib::Error {
    if let Err(error) = comm.on(stream).all_reduce_in_place(buffer, ReduceOp::Sum) {
        return error;
    }
    then();
    stream.synchronize().unwrap();
    comm.check().unwrap_err()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_every_count() {
    for size in [1, 2, 3, 4, 8] {
        on_threads(size, &cuda(), every_count);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_every_type_and_reduction() {
    for size in [2, 3, 9] {
        on_threads(size, &cuda(), every_type_and_reduction);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_every_alignment() {
    on_threads(3, &cuda(), every_alignment);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_without_ll() {
    let mut config = cuda();
    config.low_latency = false;
    on_threads(2, &config, every_count);
    on_threads(2, &config, every_alignment);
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

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_chain_over_two_streams() {
    on_threads(3, &cuda(), |comm| chain(comm, 200, &[new_stream(), new_stream()]));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_every_count() {
    assert_eq!(on_processes(2, &cuda(), every_count), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_every_type_and_reduction() {
    assert_eq!(on_processes(3, &cuda(), every_type_and_reduction), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_every_alignment() {
    // Five ranks take LL through more than one batch of peers.
    assert_eq!(on_processes(5, &cuda(), every_alignment), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_graph_replays_and_chain() {
    let body = |comm: &Communicator| {
        graph_replays(comm);
        chain(comm, 60, &[new_stream()]);
    };
    assert_eq!(on_processes(3, &cuda(), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_longer_than_the_staging_buffer() {
    let body = |comm: &Communicator| {
        all_reduce::<f32>(comm, &new_stream(), (16 << 20) + 5, ReduceOp::Sum, (1, Some(0)))
    };
    assert_eq!(on_processes(2, &cuda(), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_frees_the_others_kernel() {
    let failed = on_processes(2, &cuda(), |comm| {
        let stream = new_stream();
        let mut buffer = upload(&stream, &[1.0; 100]);
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            kill_this_process();
        }
        let error = failure_of(comm, &stream, &mut buffer, || ());
        assert_eq!(error.to_string(), "rank 1 died before it finished all_reduce #1");
    });
    assert_eq!(failed.iter().map(ExitStatusExt::signal).collect::<Vec<_>>(), [Some(9)]);
}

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
fn cuda_timeout_and_abort_free_a_waiting_kernel() {
    let stream = new_stream();
    for count in [10, 1 << 20] {
        let mut buffer = upload(&stream, &vec![1.0; count]);
        let mut ranks = Communicator::join_all(&vec![cuda(); 2]).unwrap();
        assert_eq!(
            failure_of(&ranks[0], &stream, &mut buffer, || ranks[0].abort()).kind(),
            ErrorKind::Aborted
        );

        let mut impatient = cuda();
        impatient.timeout = Duration::from_secs(2);
        ranks = Communicator::join_all(&vec![impatient; 2]).unwrap();
        let error = failure_of(&ranks[0], &stream, &mut buffer, || ());
        assert_eq!(error.to_string(), "rank 1 did not arrive at all_reduce #1 within 2s");
        assert_eq!(ranks[1].check().unwrap_err().kind(), ErrorKind::Remote);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_ranks_that_disagree_are_told_both_calls() {
    for counts in [[10, 11], [10, 1 << 20], [1 << 20, 1 << 21]] {
        on_threads(2, &cuda(), |comm| {
            let stream = new_stream();
            let mut buffer = upload(&stream, &vec![1.0; counts[comm.rank()]]);
            comm.barrier().unwrap();
            let message = failure_of(comm, &stream, &mut buffer, || ()).to_string();
            for (rank, count) in counts.iter().enumerate() {
                assert!(
                    message.contains(&format!(
                        "rank {rank} called all_reduce({count} x float32, sum)"
                    )),
                    "{message}"
                );
            }
        });
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_calls_that_cannot_work_are_refused() {
    let ranks = Communicator::join_all(&vec![config(Backend::Auto); 2]).unwrap();
    let call = |operation| {
        Call::new(operation, std::ptr::null(), std::ptr::null_mut(), 0, DataType::Float32)
            .on_stream(std::ptr::null_mut())
    };
    let sum = call(Operation::AllReduce { op: ReduceOp::Sum });
    let mut group = Group::new();
    // SAFETY: the calls are empty, and the group is never run.
    unsafe {
        assert_eq!(
            group.push(&ranks[0], call(Operation::AllGather)).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        group.push(&ranks[0], sum).unwrap();
        let message = "all_reduce: ranks 0 and 1 share a GPU, so they need separate streams";
        assert_eq!(group.push(&ranks[1], sum).unwrap_err().to_string(), message);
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

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_start_on_new_streams_at_the_same_moment() {
    on_threads(4, &cuda(), |comm| {
        for _ in 0..40 {
            chain(comm, 3, &[new_stream(), new_stream()]);
        }
    });
}
