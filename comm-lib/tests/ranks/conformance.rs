//! One test body on shared memory, TCP and CUDA.

use comm_lib::{Backend, Communicator, Config, UniqueId};

use crate::support::conformance::{Conformance, SIZES, beyond_4_gib};
use crate::support::{
    CHILD_PASSED, again, config, on, on_machines, on_processes, on_threads, outputs_of, own_seat,
    seat,
};

const LONGEST: usize = SIZES[SIZES.len() - 1];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

fn forcing(backend: Backend, protocol: &str) -> Config {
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

fn linked(comm: &Communicator) -> Conformance<'_> {
    Conformance::linked(comm, LONGEST)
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
    assert_eq!(on_processes(&on("aa", &config(Backend::Host)), everything), []);
}

#[test]
fn shared_memory_in_each_protocol() {
    for protocol in PROTOCOLS {
        on_threads(3, &forcing(Backend::Host, protocol), every_size);
    }
}

#[test]
fn sixty_four_ranks() {
    for machines in ["a".repeat(64), "a".repeat(61) + "bbc"] {
        on_machines(&machines, &config(Backend::Host), |comm| {
            Conformance::linked(comm, 2000).every_operation_at(&[4, 1100]);
        });
    }
}

#[test]
fn tcp_between_processes() {
    assert_eq!(
        on_processes(&on("abc", &config(Backend::Host)), |comm| linked(comm).everything()),
        []
    );
}

#[test]
fn tcp_and_shared_memory_together() {
    for machines in ["ab", "abab", "abcaab"] {
        on_machines(machines, &config(Backend::Host), |comm| {
            linked(comm).every_operation_at(SIZES)
        });
    }
}

#[test]
fn each_algorithm_at_every_size() {
    for (algorithm, machines, protocol) in [
        ("Ring", "aba", "^LL"),
        ("Tree", "abbab", "^LL"),
        ("Ring", "aaa", "LL"),
        ("NVLS", "aab", "LL128"),
        ("PAT", "a", "LL128"),
    ] {
        let mut config = forcing(Backend::Host, protocol);
        config.algorithms = algorithm.parse().unwrap();
        on_machines(machines, &config, |comm| {
            linked(comm).every_operation_at(&[0, 4, 1000, 300_004]);
            linked(comm).every_type_and_reduction(&[if algorithm == "Tree" {
                14_001
            } else {
                131
            }]);
        });
    }
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn large_beyond_4_gib() {
    for machines in ["aa", "ab"] {
        on_machines(machines, &config(Backend::Host), beyond_4_gib);
    }
}

/// Past one round of the largest grid, and past the staging buffers' shares.
fn long_blocks(comm: &Communicator, bytes: usize) {
    Conformance::new(comm, bytes).every_operation_at(&[bytes]);
}

fn in_graphs(comm: &Communicator) {
    let mut test = linked(comm);
    test.in_graphs = true;
    test.every_operation_at(&[0, 1000, 70_004, LONGEST]);
}

fn relaying() -> Config {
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
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_in_each_protocol() {
    for protocol in PROTOCOLS {
        on_threads(3, &forcing(Backend::Cuda, protocol), everything);
        on_threads(9, &forcing(Backend::Cuda, protocol), |comm| {
            Conformance::new(comm, LONGEST).every_operation_at(&[52, 262_148]);
            Conformance::new(comm, LONGEST).every_type_and_reduction(&[515]);
        });
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes() {
    let body = |comm: &Communicator| {
        everything(comm);
        in_graphs(comm);
    };
    assert_eq!(on_processes(&on("aaa", &config(Backend::Cuda)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_longer_than_their_buffers() {
    assert_eq!(
        on_processes(&on("aa", &config(Backend::Cuda)), |comm| long_blocks(comm, (33 << 20) + 12)),
        []
    );
}

/// These are the kernels and launches of ranks on separate GPUs.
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
    assert_eq!(on_processes(&on("aa", &config), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_two_ranks_in_each_process() {
    let config = config(Backend::Cuda);
    if let Some((first, id)) = own_seat() {
        let seats = [first, first + 2].map(|rank| (id, rank, 4, config.clone()));
        std::thread::scope(|scope| {
            for comm in Communicator::join_group(&seats).unwrap() {
                scope.spawn(move || every_size(&comm));
            }
        });
        std::process::exit(CHILD_PASSED);
    }
    let id = UniqueId::for_config(&config).unwrap();
    outputs_of([0, 1].map(|first| again(&[], &seat(first, &id))));
}

fn processes_forcing(protocol: &str) {
    let body = |comm: &Communicator| {
        every_size(comm);
        long_blocks(comm, 1_000_004);
        Conformance::new(comm, LONGEST).every_type_and_reduction(&[515]);
    };
    assert_eq!(on_processes(&on("aa", &forcing(Backend::Cuda, protocol)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_ll() {
    processes_forcing("LL");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_ll128() {
    processes_forcing("LL128");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_in_simple() {
    processes_forcing("Simple");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_over_tcp() {
    on_machines("aba", &config(Backend::Cuda), |comm| {
        linked(comm).everything();
        in_graphs(comm);
    });
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_over_tcp_between_processes() {
    let body = |comm: &Communicator| linked(comm).every_operation_at(&[0, 1000, LONGEST]);
    assert_eq!(on_processes(&on("ab", &config(Backend::Cuda)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_without_peer_access() {
    on_threads(2, &relaying(), |comm| long_blocks(comm, (9 << 20) + 4));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_beyond_4_gib() {
    on_threads(2, &config(Backend::Cuda), beyond_4_gib);
    on_threads(2, &relaying(), beyond_4_gib);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_beyond_4_gib() {
    assert_eq!(on_processes(&on("aa", &config(Backend::Cuda)), beyond_4_gib), []);
}

/// Short enough for compute-sanitizer. It runs a process's kernels one at a time, so only ranks
/// that never spin for each other can work under it.
#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_for_the_sanitizer() {
    let body = |comm: &Communicator| {
        let mut test = linked(comm);
        test.every_operation_at(&[0, 52, 70_004, LONGEST]);
        test.every_type_and_reduction(&[131]);
    };
    if crate::support::role().is_none() {
        PROTOCOLS
            .iter()
            .for_each(|protocol| on_threads(1, &forcing(Backend::Cuda, protocol), body));
        on_threads(1, &relaying(), body);
    }
    let mut config = config(Backend::Cuda);
    config.message_thresholds.ll128 = Some(100_000);
    assert_eq!(on_processes(&on("aa", &config), body), []);
}
