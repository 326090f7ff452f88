//! Registered and captured GPU buffers: right results on both paths, the choice of path, and what
//! happens to the peers' mappings.

use std::time::Duration;

use comm_lib::cudarc::driver::result::mem_get_info;
use comm_lib::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use comm_lib::{Backend, Call, Collectives, Communicator, DataType, Operation, ReduceOp, UniqueId};

use crate::support::conformance::Conformance;
use crate::support::memory::{Memory, download, new_stream, upload};
use crate::support::reference::Data;
use crate::support::{
    CHILD_PASSED, Route, child_command, config, encode_rank_and_id, join_as_child, outputs_of,
};

/// A module with a GPU test for each route on which a registration changes the path.
macro_rules! on_routes_with_two_paths {
    ($name:ident, $body:expr) => {
        mod $name {
            use super::*;
            crate::on_every_route!(@each $body; threads_as_processes ThreadsAsProcesses, processes Processes, spinning_processes SpinningProcesses);
        }
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    Registered,
    AtRandom,
    Captured,
}

/// With two blocks, the longest size goes round the slots many times, and is a long direct copy.
/// Processes that spin take a time slice for each wait, so they get fewer ranks and cases.
fn conforms(route: Route, sharing: Sharing) {
    const LONGEST: usize = 2_400_012;
    let is_slow = route == Route::SpinningProcesses;
    let mut configs = route.configs(if is_slow { 2 } else { 3 });
    for config in &mut configs {
        config.protocols = "Simple".parse().unwrap();
        config.max_blocks =
            (if is_slow && sharing == Sharing::AtRandom { 16 } else { 2 }).try_into().ok();
    }
    let body = |comm: &Communicator| {
        let bytes = Conformance::memory_bytes(comm, LONGEST);
        let mut memory = Memory::shareable(comm, bytes);
        let _all =
            (sharing == Sharing::Registered).then(|| comm.register(memory.at(0), bytes).unwrap());
        let mut test = Conformance::on(memory);
        test.registers_at_random = sharing == Sharing::AtRandom;
        test.in_graphs = sharing == Sharing::Captured;
        test.every_operation_at(&[0, 52, 70_004, LONGEST]);
        if !is_slow && sharing == Sharing::Registered {
            test.every_type_and_reduction(&[2001]);
        }
    };
    assert_eq!(route.run_with(&configs, body), []);
}

on_routes_with_two_paths!(cuda_registered_buffers, |route| conforms(route, Sharing::Registered));
on_routes_with_two_paths!(cuda_mixed_registrations, |route| conforms(route, Sharing::AtRandom));
on_routes_with_two_paths!(cuda_captured_buffers, |route| conforms(route, Sharing::Captured));

const COUNT: usize = 1 << 20;
const BYTES: usize = 4 * COUNT;

fn sum_call(memory: &mut Memory) -> Call {
    let (operation, buffer) = (Operation::AllReduce { op: ReduceOp::Sum }, memory.at(0));
    Call::new(operation, buffer, buffer, COUNT, DataType::Uint32)
}

/// `queue` gets an all-reduce in place, which must then give the right sum.
fn check_sum(memory: &mut Memory, seed: u64, queue: impl FnOnce(&Memory, Call)) {
    let (data, call) = (Data { seed, ranks: memory.comm.size() }, sum_call(memory));
    memory.write(0, bytemuck::cast_slice(&data.of::<u32>(memory.comm.rank(), 0..COUNT)));
    queue(memory, call);
    memory.finish().unwrap();
    let sums = memory.read(0..BYTES);
    data.assert_reduced(
        &Vec::from_iter(sums.chunks(4).map(bytemuck::pod_read_unaligned::<u32>)),
        0,
        ReduceOp::Sum,
    );
}

fn eagerly(memory: &Memory, call: Call) {
    memory.queue(&[call]).unwrap();
}

type Scenario = fn(&Communicator);

/// Runs each scenario between two processes, on a communicator of its own, and compares the number
/// of its collectives that took the direct path.
fn assert_direct_calls(route: Route, scenarios: &[(Scenario, usize)]) {
    if let Some(parent) = join_as_child(&route.configs(2)) {
        let parent = parent.unwrap();
        scenarios.iter().for_each(|(run, _)| run(&parent.split(Some(0), 0).unwrap().unwrap()));
        std::process::exit(CHILD_PASSED);
    }
    let id = UniqueId::for_config(&config(Backend::Cuda)).unwrap();
    for log in outputs_of([0, 1].map(|rank| {
        let mut command = child_command(&[], &encode_rank_and_id(rank, &id));
        command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "REG");
        command
    })) {
        let count =
            |line: &str| line.split_once("collectives on the direct path: ")?.1.parse().ok();
        let expected = Vec::from_iter(scenarios.iter().map(|(_, direct_calls)| *direct_calls));
        assert_eq!(Vec::<usize>::from_iter(log.lines().filter_map(count)), expected, "{log}");
    }
}

fn registered_and_then_not(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, BYTES);
    check_sum(&mut memory, 1, eagerly);
    let [first, second] = [(); 2].map(|()| comm.register(memory.at(0), BYTES).unwrap());
    check_sum(&mut memory, 2, eagerly);
    drop(first);
    check_sum(&mut memory, 3, eagerly);
    drop(second);
    check_sum(&mut memory, 4, eagerly);
}

fn one_rank_registers_too_little(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, BYTES);
    let _registration = comm.register(memory.at(0), BYTES - comm.rank()).unwrap();
    check_sum(&mut memory, 1, eagerly);
}

/// Before a call of this length, only the rank that has not registered waits in a kernel of its own.
fn one_rank_registers_a_long_buffer(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, 9 * BYTES);
    let (buffer, operation) = (memory.at(0), Operation::AllReduce { op: ReduceOp::Sum });
    let _registration = (comm.rank() == 0).then(|| comm.register(buffer, 9 * BYTES).unwrap());
    let long = Call::new(operation, buffer, buffer, 9 * COUNT, DataType::Uint32);
    (0..3).for_each(|seed| check_sum(&mut memory, seed, |memory, _| eagerly(memory, long)));
}

fn from_a_memory_pool(comm: &Communicator) {
    let mut memory = Memory::new(comm, BYTES);
    let _registration = comm.register(memory.at(0), BYTES).unwrap();
    check_sum(&mut memory, 1, eagerly);
}

fn graph_outlives_its_registration(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, BYTES);
    let (registration, call) = (comm.register(memory.at(0), BYTES).unwrap(), sum_call(&mut memory));
    let graph = memory.capture(&[call]);
    drop(registration);
    (1..4).for_each(|seed| check_sum(&mut memory, seed, |_, _| graph.launch().unwrap()));
}

/// Rank 1 makes its call only after rank 0 has deregistered the buffer of its own.
fn deregistered_while_queued(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, BYTES);
    let registration = comm.register(memory.at(0), BYTES).unwrap();
    check_sum(&mut memory, 1, |memory, call| {
        std::thread::sleep(Duration::from_millis(500 * comm.rank() as u64));
        eagerly(memory, call);
        drop(registration);
    });
}

/// Each rank maps and unmaps the other's buffer during a capture that forbids such calls.
fn registered_during_a_capture(comm: &Communicator) {
    let (mut memory, stream) = (Memory::shareable(comm, BYTES), new_stream());
    let mut canary = upload(&stream, &[1u32]);
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    stream.memset_zeros(&mut canary).unwrap();
    comm.barrier().unwrap();
    drop(comm.register(memory.at(0), BYTES).unwrap());
    comm.barrier().unwrap();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap().launch().unwrap();
    assert_eq!(download(&stream, &canary), [0]);
}

/// Rank 0's kernel is waiting for rank 1 while it maps rank 1's buffer.
fn registered_while_a_peer_waits(comm: &Communicator) {
    let mut memory = Memory::shareable(comm, BYTES);
    let (buffer, mut registration) = (memory.at(0), None);
    check_sum(&mut memory, 1, |memory, call| {
        std::thread::sleep(Duration::from_millis(300 * comm.rank() as u64));
        registration = Some(comm.register(buffer, BYTES).unwrap());
        eagerly(memory, call);
    });
}

/// Each allocation has the address of the one before, whose registration was never ended.
fn freed_while_registered(comm: &Communicator) {
    let (mut registrations, mut addresses) = (Vec::new(), Vec::new());
    for seed in 0..4 {
        let mut memory = Memory::shareable(comm, BYTES);
        addresses.push(memory.at(0));
        check_sum(&mut memory, seed, eagerly);
        registrations.push(comm.register(memory.at(0), BYTES).unwrap());
        check_sum(&mut memory, seed + 10, eagerly);
        comm.barrier().unwrap();
    }
    assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address was reused");
}

fn path_follows_the_registrations(route: Route) {
    assert_direct_calls(
        route,
        &[
            (registered_and_then_not, 2),
            (one_rank_registers_too_little, 0),
            (one_rank_registers_a_long_buffer, 0),
            (from_a_memory_pool, 0),
            (graph_outlives_its_registration, 3),
            (deregistered_while_queued, 1),
            (registered_during_a_capture, 0),
            (registered_while_a_peer_waits, 1),
            (freed_while_registered, 4),
        ],
    );
}

mod cuda_the_path_follows_the_registrations {
    use super::*;
    crate::on_every_route!(@each path_follows_the_registrations; processes Processes, spinning_processes SpinningProcesses);
}

/// A peer's mapping would keep the memory allocated. Together the ranks allocate more than the GPU has.
fn capture_and_free_in_turn(comm: &Communicator) {
    const LARGE: usize = 4 << 30;
    for round in 0..mem_get_info().unwrap().1 / (2 * LARGE) + 2 {
        let mut memory = Memory::shareable(comm, LARGE);
        let (buffer, call) = (memory.at(0), sum_call(&mut memory));
        let registration = (round % 2 == 0).then(|| comm.register(buffer, LARGE).unwrap());
        let graph = memory.capture(&[call]);
        check_sum(&mut memory, round as u64, |_, _| graph.launch().unwrap());
        drop((graph, registration));
        comm.barrier().unwrap();
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_freed_memory_does_not_stay_mapped() {
    Route::Processes.run(2, |comm| {
        let mut memory = Memory::shareable(comm, BYTES);
        capture_and_free_in_turn(comm);
        // With a graph and a second communicator, only the program's own calls may unmap.
        let (other, call) = (comm.split(Some(0), 0).unwrap().unwrap(), sum_call(&mut memory));
        let _graph = memory.capture(&[call]);
        capture_and_free_in_turn(&other);
    });
}
