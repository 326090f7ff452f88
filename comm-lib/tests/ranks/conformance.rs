//! One test body on shared memory, TCP and CUDA.

use comm_lib::half::{bf16, f16};
use comm_lib::{
    Backend, Call, Collectives, Communicator, Config, DataType, Operation, ReduceOp, UniqueId,
};

use crate::support::conformance::{Conformance, SIZES, beyond_4_gib};
use crate::support::memory::Memory;
use crate::support::{
    CHILD_PASSED, child_command, child_rank_and_id, config, configs_on, encode_rank_and_id,
    in_a_process_of_its_own, on_libfabric, on_nodes, on_processes, on_threads, outputs_of,
    without_bruck,
};

const LONGEST: usize = SIZES[SIZES.len() - 1];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

fn with_protocol(backend: Backend, protocol: &str) -> Config {
    let mut config = config(backend);
    config.protocols = protocol.parse().unwrap();
    config
}

fn everything(comm: &Communicator) {
    Conformance::new(comm, LONGEST).everything();
}

fn every_size(comm: &Communicator) {
    Conformance::new(comm, LONGEST).every_operation_at(SIZES);
}

fn with_hop_rounding(comm: &Communicator) -> Conformance<'_> {
    Conformance::with_hop_rounding(comm, LONGEST)
}

#[test]
fn shared_memory_between_threads() {
    on_threads(3, &config(Backend::Host), everything);
    for size in [1, 2, 5] {
        on_threads(size, &config(Backend::Host), every_size);
    }
}

#[test]
fn shared_memory_between_processes() {
    assert_eq!(on_processes(&configs_on("aa", &config(Backend::Host)), everything), []);
}

#[test]
fn shared_memory_in_each_protocol() {
    for protocol in PROTOCOLS {
        on_threads(3, &with_protocol(Backend::Host, protocol), every_size);
    }
}

#[test]
fn sixty_four_ranks() {
    for nodes in ["a".repeat(64), "a".repeat(61) + "bbc"] {
        on_nodes(&nodes, &config(Backend::Host), |comm| {
            Conformance::with_hop_rounding(comm, 2000).every_operation_at(&[4, 1100]);
        });
    }
}

#[test]
fn tcp_between_processes() {
    assert_eq!(
        on_processes(&configs_on("abc", &config(Backend::Host)), |comm| with_hop_rounding(comm)
            .everything()),
        []
    );
}

#[test]
fn tcp_and_shared_memory_together() {
    for nodes in ["ab", "abab", "abcaab", "aaabb"] {
        on_nodes(nodes, &config(Backend::Host), |comm| {
            with_hop_rounding(comm).every_operation_at(SIZES)
        });
    }
}

#[test]
fn every_type_and_reduction_in_two_levels() {
    on_nodes("aabab", &config(Backend::Host), |comm| {
        with_hop_rounding(comm).every_type_and_reduction(&[131, 17_001])
    });
}

/// Each rank has the largest value, so any rounding upwards would make the average infinite.
fn average_of_the_largest_values(comm: &Communicator) {
    const COUNT: usize = 20_000;
    let mut memory = Memory::new(comm, 4 * COUNT);
    for (datatype, largest) in [
        (DataType::Float16, &f16::MAX.to_le_bytes()[..]),
        (DataType::Bfloat16, &bf16::MAX.to_le_bytes()),
        (DataType::Float32, &f32::MAX.to_le_bytes()),
    ] {
        memory.write(0, &largest.repeat(COUNT));
        let call = Call::new(
            Operation::AllReduce { op: ReduceOp::Avg },
            memory.at(0),
            memory.at(0),
            COUNT,
            datatype,
        );
        memory.between_barriers(|| memory.queue(&[call])).unwrap();
        let bits =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u32::from(*byte));
        for average in memory.read(0..largest.len() * COUNT).chunks(largest.len()).map(bits) {
            assert!(
                (bits(largest) - 4..=bits(largest)).contains(&average),
                "{datatype}: {average:#x}"
            );
        }
    }
}

const UNEVEN_NODES: [&str; 4] = ["aaabbb", "aaabb", "aaaaabbc", "abcdefghijk"];

#[test]
fn an_average_across_nodes_does_not_overflow() {
    UNEVEN_NODES
        .iter()
        .for_each(|nodes| on_nodes(nodes, &config(Backend::Host), average_of_the_largest_values));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_an_average_across_nodes_does_not_overflow() {
    UNEVEN_NODES
        .iter()
        .for_each(|nodes| on_nodes(nodes, &config(Backend::Cuda), average_of_the_largest_values));
}

/// Floats of very different sizes give another sum in any other order, or with narrow partial sums.
#[test]
fn up_to_eight_nodes_give_the_bits_of_one() {
    let sums = ["aaaaaaa", "abcdefg"].map(|nodes| {
        let result = std::sync::OnceLock::new();
        on_nodes(nodes, &config(Backend::Host), |comm| {
            let mut random = fastrand::Rng::with_seed(comm.rank() as u64);
            let mut value = || bf16::from_f32((random.f32() - 0.5) * 4f32.powi(random.i32(0..12)));
            let mut data = Vec::from_iter((0..100_000).map(|_| value()));
            comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
            result.get_or_init(|| data);
        });
        result.into_inner()
    });
    assert!(sums[0] == sums[1]);
}

#[test]
fn lanes_take_several_pieces() {
    const BYTES: usize = (8 << 20) + 70_004;
    on_nodes("aba", &config(Backend::Host), |comm| {
        Conformance::with_hop_rounding(comm, BYTES).every_operation_at(&[BYTES])
    });
}

#[test]
fn each_algorithm_at_every_size() {
    for (algorithm, nodes, protocol) in [
        ("Ring", "aba", "^LL"),
        ("Tree", "abbab", "^LL"),
        ("Ring", "aaa", "LL"),
        ("NVLS", "aab", "LL128"),
        ("PAT", "a", "LL128"),
    ] {
        let mut config = with_protocol(Backend::Host, protocol);
        config.algorithms = algorithm.parse().unwrap();
        on_nodes(nodes, &config, |comm| {
            with_hop_rounding(comm).every_operation_at(&[0, 4, 1000, 300_004]);
            with_hop_rounding(comm).every_type_and_reduction(&[if algorithm == "Tree" {
                17_001
            } else {
                131
            }]);
        });
    }
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn large_beyond_4_gib() {
    for nodes in ["aa", "ab"] {
        on_nodes(nodes, &config(Backend::Host), beyond_4_gib);
    }
}

/// For blocks that exceed one pass of the largest grid, or the pipeline's slots.
fn long_blocks(comm: &Communicator, bytes: usize) {
    Conformance::new(comm, bytes).every_operation_at(&[bytes]);
}

fn in_graphs(comm: &Communicator) {
    let mut test = with_hop_rounding(comm);
    test.in_graphs = true;
    test.every_operation_at(&[0, 1000, 70_004, LONGEST]);
}

fn through_proxy() -> Config {
    let mut config = config(Backend::Cuda);
    config.peer_access = false;
    config
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads() {
    for size in [1, 2, 4, 8] {
        on_threads(size, &config(Backend::Cuda), every_size);
    }
    on_threads(2, &config(Backend::Cuda), |comm| long_blocks(comm, 10_000_012));
    on_threads(3, &config(Backend::Cuda), in_graphs);
    // With one block, these are long copies, whose tiles are dealt out.
    let mut one_block = config(Backend::Cuda);
    one_block.max_blocks = 1.try_into().ok();
    on_threads(3, &one_block, |comm| long_blocks(comm, 1_600_012));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_in_each_protocol() {
    for protocol in PROTOCOLS {
        on_threads(3, &with_protocol(Backend::Cuda, protocol), everything);
        on_threads(9, &with_protocol(Backend::Cuda, protocol), |comm| {
            Conformance::new(comm, LONGEST).every_operation_at(&[52, 262_148]);
            Conformance::new(comm, LONGEST).every_type_and_reduction(&[515]);
        });
    }
}

fn as_processes(mut config: Config) -> Config {
    config.direct = false;
    config
}

/// With few blocks, short calls go round the pipeline's slots many times.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_as_processes() {
    let mut config = as_processes(with_protocol(Backend::Cuda, "Simple"));
    on_threads(3, &config, everything);
    on_threads(2, &config, |comm| long_blocks(comm, 5_000_012));
    config.max_blocks = 2.try_into().ok();
    for size in [1, 2, 4, 9] {
        on_threads(size, &config, |comm| {
            Conformance::new(comm, LONGEST).every_operation_at(&[0, 52, LONGEST])
        });
    }
    on_threads(3, &config, in_graphs);
    on_threads(8, &as_processes(self::config(Backend::Cuda)), every_size);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes() {
    let body = |comm: &Communicator| {
        everything(comm);
        in_graphs(comm);
    };
    assert_eq!(on_processes(&configs_on("aaa", &config(Backend::Cuda)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_longer_than_their_buffers() {
    assert_eq!(
        on_processes(&configs_on("aa", &config(Backend::Cuda)), |comm| long_blocks(
            comm,
            (33 << 20) + 12
        )),
        []
    );
}

/// Without stream waits, processes run the same kernels as ranks on separate GPUs.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_that_spin() {
    let mut config = config(Backend::Cuda);
    config.stream_waits = false;
    let body = |comm: &Communicator| {
        Conformance::new(comm, LONGEST).every_operation_at(&[0, 52, 70_004, LONGEST]);
        long_blocks(comm, (17 << 20) + 12);
        in_graphs(comm);
    };
    assert_eq!(on_processes(&configs_on("aa", &config), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_two_ranks_in_each_process() {
    let config = config(Backend::Cuda);
    if let Some((first, id)) = child_rank_and_id() {
        let joins = [first, first + 2].map(|rank| (id, rank, 4, config.clone()));
        std::thread::scope(|scope| {
            for comm in Communicator::join_group(&joins).unwrap() {
                scope.spawn(move || every_size(&comm));
            }
        });
        std::process::exit(CHILD_PASSED);
    }
    let id = UniqueId::for_config(&config).unwrap();
    outputs_of([0, 1].map(|first| child_command(&[], &encode_rank_and_id(first, &id))));
}

fn processes_with_protocol(protocol: &str) {
    let body = |comm: &Communicator| {
        every_size(comm);
        long_blocks(comm, 1_000_004);
        Conformance::new(comm, LONGEST).every_type_and_reduction(&[515]);
    };
    assert_eq!(on_processes(&configs_on("aa", &with_protocol(Backend::Cuda, protocol)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_ll() {
    processes_with_protocol("LL");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_ll128() {
    processes_with_protocol("LL128");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_simple() {
    processes_with_protocol("Simple");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_over_tcp() {
    on_nodes("aba", &config(Backend::Cuda), |comm| {
        with_hop_rounding(comm).everything();
        in_graphs(comm);
    });
}

/// One pair of nodes has equal groups, and one has a member that is on no rail.
fn in_two_levels(config: &Config) {
    on_nodes("abab", config, |comm| {
        with_hop_rounding(comm).everything();
        in_graphs(comm);
        // Each lane takes more than one piece.
        let bytes = (17 << 20) + 12;
        Conformance::with_hop_rounding(comm, bytes).every_operation_at(&[bytes]);
    });
    on_nodes("aaabb", config, |comm| with_hop_rounding(comm).every_operation_at(SIZES));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_in_two_levels() {
    in_two_levels(&config(Backend::Cuda));
}

#[test]
#[ignore = "needs a CUDA GPU and libfabric"]
fn cuda_in_two_levels_on_fabric() {
    in_a_process_of_its_own("", || in_two_levels(&on_libfabric(config(Backend::Cuda))));
}

/// A group of sends and receives then has more peers than the proxy has slots.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_on_many_nodes() {
    on_nodes("abcdefghijklmn", &config(Backend::Cuda), |comm| {
        with_hop_rounding(comm).every_operation_at(&[52, 4100, 300_004]);
    });
    on_nodes("abcdefghijklmn", &without_bruck(config(Backend::Cuda)), |comm| {
        with_hop_rounding(comm).every_type_and_reduction(&[2001]);
    });
}

/// Only the first node has peer access.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_with_a_route_for_each_peer() {
    let mut configs = configs_on("aabb", &config(Backend::Cuda));
    configs[3].peer_access = false;
    std::thread::scope(|scope| {
        for comm in Communicator::join_all(&configs).unwrap() {
            scope
                .spawn(move || with_hop_rounding(&comm).every_operation_at(&[52, 70_004, LONGEST]));
        }
    });
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_over_tcp_between_processes() {
    let body =
        |comm: &Communicator| with_hop_rounding(comm).every_operation_at(&[0, 1000, LONGEST]);
    assert_eq!(on_processes(&configs_on("aba", &config(Backend::Cuda)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_without_peer_access() {
    on_threads(2, &through_proxy(), |comm| long_blocks(comm, (9 << 20) + 4));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_beyond_4_gib() {
    on_threads(2, &config(Backend::Cuda), beyond_4_gib);
    on_threads(2, &through_proxy(), beyond_4_gib);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_beyond_4_gib() {
    assert_eq!(on_processes(&configs_on("aa", &config(Backend::Cuda)), beyond_4_gib), []);
}

/// Short enough for compute-sanitizer. It runs a process's kernels one at a time, so only ranks
/// that never spin for each other can work under it.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_for_the_sanitizer() {
    let body = |comm: &Communicator| {
        let mut test = with_hop_rounding(comm);
        test.every_operation_at(&[0, 52, 70_004, LONGEST]);
        test.every_type_and_reduction(&[131]);
    };
    if crate::support::child_arg().is_none() {
        PROTOCOLS
            .iter()
            .for_each(|protocol| on_threads(1, &with_protocol(Backend::Cuda, protocol), body));
        on_threads(1, &through_proxy(), body);
    }
    let mut config = config(Backend::Cuda);
    config.message_thresholds.ll128 = Some(100_000);
    assert_eq!(on_processes(&configs_on("aa", &config), body), []);
}
