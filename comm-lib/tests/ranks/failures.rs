//! Every failure is an error that names its cause, on every back end and transport.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use comm_lib::Operation::{AllGather, AllReduce, Broadcast, Recv, Send};
use comm_lib::{
    Backend, Call, Collectives, Communicator, Config, DataType, ErrorKind, Operation, ReduceOp,
    SplitConfig, UniqueId,
};

use crate::support::memory::Memory;
use crate::support::{
    assert_fails, config, configs_on, kill_this_process, on_nodes, on_processes, on_threads,
    wait_for_error,
};

const SUM: Operation = AllReduce { op: ReduceOp::Sum };
const LONG: usize = 1 << 20;

fn with_short_timeout(backend: Backend) -> Config {
    let mut config = config(backend);
    config.timeout = Duration::from_secs(if backend == Backend::Host { 1 } else { 4 });
    config
}

/// Allocates the memory for [`call`], and waits until every rank has done so.
fn memory_for(comm: &Communicator) -> Memory<'_> {
    let memory = Memory::new(comm, 32 * LONG);
    comm.barrier().unwrap();
    memory
}

fn call(memory: &mut Memory, operation: Operation, count: usize) -> Call {
    Call::new(operation, memory.at(0), memory.at(8 * LONG), count, DataType::Float32)
}

fn run(memory: &mut Memory, operation: Operation, count: usize) -> comm_lib::Result<()> {
    let call = call(memory, operation, count);
    memory.run(&[call])
}

/// The number of a test's next collective. On the host, [`memory_for`] has made one.
fn next_call_number(comm: &Communicator, earlier: u64) -> u64 {
    earlier + 1 + u64::from(comm.backend() == Backend::Host)
}

/// The last rank makes the second call, and all others the first.
fn disagree(comm: &Communicator, calls: [(Operation, usize, &str); 2]) {
    let (mut memory, last) = (memory_for(comm), comm.size() - 1);
    // A faster rank's error in the next call may already fail this call.
    let _ = run(&mut memory, SUM, 1);
    let (operation, count, _) = calls[usize::from(comm.rank() == last)];
    let message = run(&mut memory, operation, count).unwrap_err().to_string();
    let call_number = format!("disagree on call #{}:", next_call_number(comm, 1));
    for part in [
        call_number,
        format!("called {}", calls[0].2),
        format!("rank {last} called {}", calls[1].2),
    ] {
        assert!(message.contains(&part), "{message}");
    }
    assert_eq!(wait_for_error(comm), message);
}

const DISAGREEMENTS: [[(Operation, usize, &str); 2]; 3] = [
    [(SUM, 10, "all_reduce(10 x float32, sum)"), (SUM, LONG, "all_reduce(1048576 x float32, sum)")],
    [
        (SUM, LONG, "all_reduce(1048576 x float32, sum)"),
        (AllGather, LONG, "all_gather(1048576 x float32)"),
    ],
    [
        (Broadcast { root: 0 }, 3, "broadcast(3 x float32, rank 0)"),
        (Broadcast { root: 1 }, 3, "broadcast(3 x float32, rank 1)"),
    ],
];

fn mismatched_message(comm: &Communicator) {
    let mut memory = memory_for(comm);
    let (operation, count) = [(Send { peer: 1 }, 3), (Recv { peer: 0 }, LONG)][comm.rank()];
    let _ = run(&mut memory, operation, count);
    let expected = "ranks disagree on call #1: rank 1 called recv(1048576 x float32, rank 0), rank 0 called send(3 x float32, rank 1)";
    assert!(wait_for_error(comm).ends_with(expected), "{}", wait_for_error(comm));
}

/// Ranks 1 and 3 never make the second call.
fn two_never_arrive(comm: &Communicator, count: usize) {
    let mut memory = memory_for(comm);
    run(&mut memory, SUM, count).unwrap();
    if comm.rank().is_multiple_of(2) {
        run(&mut memory, SUM, count).unwrap_err();
    }
    let (message, expected) = (
        wait_for_error(comm),
        format!("ranks 1, 3 did not arrive at all_reduce #{} within", next_call_number(comm, 1)),
    );
    assert!(message.contains(&expected), "{message}");
}

/// Rank 2 dies, and rank 1 is busy with something else. The others then go on without it.
fn one_is_killed(configs: &[Config], operation: Operation) {
    let failed = on_processes(configs, |comm| {
        let mut memory = memory_for(comm);
        match comm.rank() {
            2 => kill_this_process(),
            0 => {
                let error = run(&mut memory, operation, LONG).unwrap_err();
                let during = match operation {
                    SUM => format!("all_reduce #{}", next_call_number(comm, 0)),
                    _ => "recv #1".to_owned(),
                };
                assert_eq!(wait_for_error(comm), error.to_string());
                assert_fails(
                    Err::<(), _>(error),
                    ErrorKind::Remote,
                    &format!("rank 2 died before it finished {during}"),
                );
            }
            _ => {}
        }
        let rest = comm.shrink(&[2]).unwrap();
        run(&mut memory_for(&rest), SUM, LONG).unwrap();
    });
    assert_eq!(failed.iter().map(ExitStatusExt::signal).collect::<Vec<_>>(), [Some(9)]);
}

/// Rank 0 waits for rank 1 until another thread aborts it.
fn abort_ends_a_wait(comm: &Communicator, operation: Operation, count: usize) {
    let mut memory = memory_for(comm);
    if comm.rank() == 1 {
        return drop(comm.barrier());
    }
    let (first, second) =
        (call(&mut memory, operation, count), call(&mut memory, operation, count));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            comm.abort();
        });
        let waited = memory.queue(&[first]).and_then(|()| memory.run(&[second]));
        assert_fails(waited, ErrorKind::Aborted, "the communicator was aborted or revoked");
    });
}

#[test]
fn bad_arguments_leave_the_communicator_usable() {
    use ErrorKind::InvalidArgument;
    on_threads(2, &config(Backend::Host), |comm| {
        let message = "all_gather: the receive buffer has 3 elements, not 4";
        assert_fails(comm.all_gather(&[1, 2], &mut [0; 3]), InvalidArgument, message);
        let message = "all_to_all: the send buffer has 3 elements, not 4";
        assert_fails(comm.all_to_all(&[1; 3], &mut [0; 3]), InvalidArgument, message);
        assert_fails(comm.send(&[1], 2), InvalidArgument, "send: there is no rank 2 among 2");
        comm.barrier().unwrap();
    });
}

#[test]
fn a_mismatch_error_names_both_calls() {
    for nodes in ["aa", "ab", "abaca", "aabb", "abcdefghijk"] {
        DISAGREEMENTS.iter().for_each(|calls| {
            on_nodes(nodes, &config(Backend::Host), |comm| disagree(comm, *calls))
        });
    }
    on_nodes("ab", &config(Backend::Host), mismatched_message);
}

#[test]
fn a_receive_of_another_length_is_refused() {
    let ranks = Communicator::join_all(&vec![config(Backend::Host); 2]).unwrap();
    ranks[0].send(&[1, 2, 3], 1).unwrap();
    let mut recv = [0; 2];
    let message = "ranks disagree on call #1: rank 1 called recv(2 x int32, rank 0), rank 0 called send(3 x int32, rank 1)";
    assert_fails(ranks[1].recv(&mut recv, 0), ErrorKind::InvalidUsage, message);
    assert_eq!(recv, [0, 0]);
}

#[test]
fn a_timeout_names_the_missing_ranks_and_reaches_them() {
    let ranks = Communicator::join_all(&vec![with_short_timeout(Backend::Host); 3]).unwrap();
    let message = "ranks 0, 2 did not arrive at barrier #1 within 1s";
    assert_fails(ranks[1].barrier(), ErrorKind::Timeout, message);
    assert_fails(ranks[0].check(), ErrorKind::Timeout, &format!("rank 1 failed: {message}"));
}

#[test]
fn a_failure_has_one_kind_and_rank_on_every_node() {
    let ranks =
        Communicator::join_all(&configs_on("aabb", &with_short_timeout(Backend::Host))).unwrap();
    ranks[2].recv(&mut [0], 3).unwrap_err();
    for comm in &ranks {
        wait_for_error(comm);
        let error = comm.check().unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(2)), "{comm:?}");
    }
}

#[test]
fn a_system_error_keeps_its_source() {
    let error = comm_lib::Allocation::new(Backend::Host, 1 << 62).err().unwrap();
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
    assert_eq!(source.unwrap().raw_os_error(), Some(libc::ENOMEM));
}

#[test]
fn a_timeout_names_the_missing_ranks_across_nodes() {
    on_nodes("abca", &with_short_timeout(Backend::Host), |comm| two_never_arrive(comm, LONG));
}

#[test]
fn a_rank_that_left_is_an_error_but_its_last_message_arrives() {
    for nodes in ["aa", "ab"] {
        let mut ranks = Communicator::join_all(&configs_on(nodes, &config(Backend::Host))).unwrap();
        ranks.pop().unwrap().send(&[5], 0).unwrap();
        let mut recv = [0];
        ranks[0].recv(&mut recv, 1).unwrap();
        assert_eq!(recv, [5]);
        let message = "rank 1 left the communicator before it finished recv #2";
        assert_fails(ranks[0].recv(&mut recv, 1), ErrorKind::Remote, message);
        assert_eq!(ranks[0].check().unwrap_err().rank(), Some(1));
    }
}

#[test]
fn a_killed_rank_is_an_error_on_the_others() {
    one_is_killed(&configs_on("aaa", &config(Backend::Host)), SUM);
}

#[test]
fn a_killed_rank_is_an_error_on_other_nodes() {
    one_is_killed(&configs_on("abc", &config(Backend::Host)), SUM);
}

#[test]
fn a_shrink_that_keeps_a_dead_rank_fails() {
    let failed = on_processes(&configs_on("aab", &config(Backend::Host)), |comm| {
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            kill_this_process();
        }
        let error = comm.shrink(&[]).unwrap_err().to_string();
        assert!(
            error.contains("rank 2 of the parent communicator is dead")
                || error.contains("rank 2 died"),
            "{error}"
        );
    });
    assert_eq!(failed.iter().map(ExitStatusExt::signal).collect::<Vec<_>>(), [Some(9)]);
}

#[test]
fn a_shrink_that_timed_out_can_be_tried_again() {
    for nodes in ["aaa", "aba"] {
        let ranks =
            Communicator::join_all(&configs_on(nodes, &with_short_timeout(Backend::Host))).unwrap();
        assert_eq!(ranks[0].shrink(&[2]).unwrap_err().kind(), ErrorKind::Timeout);
        let calls = [0, 1].map(|rank| (&ranks[rank], &[2][..], SplitConfig::default()));
        assert_eq!(Communicator::shrink_group(&calls).unwrap()[1].size(), 2);
    }
}

/// The last rank is not the neighbour of all others, so some begin to exchange messages.
#[test]
fn a_shrink_among_many_nodes_names_its_missing_rank_and_can_be_tried_again() {
    let ranks = Communicator::join_all(&configs_on("abcdefghii", &config(Backend::Host))).unwrap();
    let shrink = |ranks: &[Communicator], seconds| {
        ranks.iter().for_each(|comm| comm.set_timeout(Duration::from_secs(seconds)));
        Communicator::shrink_group(&Vec::from_iter(
            ranks.iter().map(|comm| (comm, &[][..], SplitConfig::default())),
        ))
    };
    let error = shrink(&ranks[..9], 2).unwrap_err().to_string();
    assert!(error.ends_with("rank 9 did not arrive at communicator init within 2s"), "{error}");
    assert_eq!(shrink(&ranks, 20).unwrap()[9].size(), 10);
}

#[test]
fn abort_ends_a_shrink_in_another_thread() {
    let ranks = Communicator::join_all(&vec![config(Backend::Host); 3]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(500));
            ranks[0].abort();
        });
        assert_fails(
            ranks[0].shrink(&[2]),
            ErrorKind::Aborted,
            "the communicator was aborted or revoked",
        );
    });
}

#[test]
fn a_forked_child_can_neither_use_nor_abort_the_communicator() {
    let body = |comm: &Communicator| {
        let mut status = 0;
        // SAFETY: the child makes calls that are refused at once, and ends.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let results =
                    [comm.barrier(), comm.split(Some(0), 0).map(drop), comm.shrink(&[]).map(drop)];
                let is_refusal =
                    |error: comm_lib::Error| error.to_string().contains("forked child");
                comm.abort();
                libc::_exit(
                    results
                        .into_iter()
                        .filter_map(Result::err)
                        .map(is_refusal)
                        .map(i32::from)
                        .sum(),
                );
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(libc::WEXITSTATUS(status), 3);
        comm.barrier().unwrap();
    };
    assert_eq!(on_processes(&configs_on("aab", &config(Backend::Host)), body), []);
}

#[test]
fn a_receive_from_oneself_needs_a_group() {
    on_threads(1, &with_short_timeout(Backend::Host), |comm| {
        let message =
            "recv #1 of rank 0 with itself found no match within 1s; put both calls in one group";
        assert_fails(comm.recv(&mut [0], 0), ErrorKind::Timeout, message);
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    let failed = on_processes(&configs_on("ab", &config(Backend::Host)), |comm| {
        let mut processes = [0; 2];
        comm.all_gather(&[std::process::id() as i32], &mut processes).unwrap();
        if comm.rank() == 1 {
            // SAFETY: the child only waits for rank 0 to end, and then ends too.
            unsafe {
                if libc::fork() == 0 {
                    while libc::kill(processes[0], 0) == 0 {
                        libc::usleep(10_000);
                    }
                    libc::_exit(0);
                }
            }
            kill_this_process();
        }
        assert_fails(
            comm.barrier(),
            ErrorKind::Remote,
            "rank 1 died before it finished barrier #2",
        );
    });
    assert_eq!(failed.iter().map(ExitStatusExt::signal).collect::<Vec<_>>(), [Some(9)]);
}

#[test]
fn abort_ends_a_wait_in_another_thread() {
    for nodes in ["aa", "ab"] {
        on_nodes(nodes, &config(Backend::Host), |comm| {
            abort_ends_a_wait(comm, Recv { peer: 1 }, LONG)
        });
    }
}

#[test]
fn init_errors_name_their_cause() {
    let join = |joins: &[(usize, usize)]| {
        let id = UniqueId::for_config(&config(Backend::Host)).unwrap();
        let joins: Vec<_> = joins
            .iter()
            .map(|&(rank, size)| (id, rank, size, with_short_timeout(Backend::Host)))
            .collect();
        Communicator::join_group(&joins)
    };
    assert_fails(join(&[(0, 2), (2, 2)]), ErrorKind::InvalidArgument, "there is no rank 2 among 2");
    assert_fails(
        join(&[(0, 65_537)]),
        ErrorKind::InvalidArgument,
        "a communicator has 1 to 65536 ranks, not 65537",
    );
    assert_fails(
        join(&[(0, 2), (1, 3)]),
        ErrorKind::InvalidUsage,
        "rank 0 expects 2 ranks, but rank 1 expects 3",
    );
    assert_fails(
        join(&[(0, 3), (1, 3), (1, 3)]),
        ErrorKind::InvalidUsage,
        "two callers joined as rank 1",
    );
    let message = "rank 0 did not arrive at communicator init within 1s";
    assert_fails(join(&[(1, 2)]), ErrorKind::Timeout, message);
}

#[test]
fn a_failed_init_aborts_the_other_ranks_of_its_process() {
    let mut configs = vec![Config::new(Backend::Host); 3];
    configs[1].status_folder = Some("/dev/null/status".into());
    let message = Communicator::join_all(&configs).unwrap_err().to_string();
    assert!(message.starts_with("COMM_STATUS_DIR=\"/dev/null/status\": "), "{message}");
}

#[test]
fn ranks_on_different_back_ends_are_refused() {
    let message = "rank 0 uses the host back end and rank 1 uses cuda; set COMM_BACKEND";
    let configs = [config(Backend::Host), config(Backend::Cuda)];
    assert_fails(Communicator::join_all(&configs), ErrorKind::InvalidUsage, message);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let mut configs = configs_on("aa", &config(Backend::Host));
    configs[1].protocols = "LL".parse().unwrap();
    let message = "ranks 0 and 1 differ in NCCL_NET, NCCL_PROTO, NCCL_ALGO or a threshold";
    assert_fails(Communicator::join_all(&configs), ErrorKind::InvalidUsage, message);
    configs[0].interfaces = Some("=l".into());
    let message = UniqueId::for_config(&configs[0]).unwrap_err().to_string();
    assert!(message.starts_with("NCCL_SOCKET_IFNAME=\"=l\": it matches none of ["), "{message}");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_that_disagree() {
    for nodes in ["aaa", "ab", "aabb"] {
        DISAGREEMENTS.iter().for_each(|calls| {
            on_nodes(nodes, &config(Backend::Cuda), |comm| disagree(comm, *calls))
        });
        on_nodes(&nodes[..2], &config(Backend::Cuda), mismatched_message);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_that_disagree() {
    let body = |parent: &Communicator| {
        let new = || parent.split(Some(0), 0).unwrap().unwrap();
        DISAGREEMENTS.iter().for_each(|calls| disagree(&new(), *calls));
        mismatched_message(&new());
    };
    assert_eq!(on_processes(&configs_on("aa", &config(Backend::Cuda)), body), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_threads_that_never_arrive() {
    // The kernels are compiled under the long timeout.
    ["aa", "ab"].iter().for_each(|nodes| on_nodes(nodes, &config(Backend::Cuda), |_| ()));
    for (nodes, count) in [("aaaa", 10), ("aaaa", LONG), ("abca", 10), ("aabb", LONG)] {
        on_nodes(nodes, &with_short_timeout(Backend::Cuda), |comm| two_never_arrive(comm, count));
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_processes_that_never_arrive() {
    let mut config = config(Backend::Cuda);
    config.timeout = Duration::from_secs(12);
    assert_eq!(on_processes(&configs_on("aaaa", &config), |comm| two_never_arrive(comm, LONG)), []);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_frees_a_collective() {
    one_is_killed(&configs_on("aaa", &config(Backend::Cuda)), SUM);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_frees_a_receive() {
    one_is_killed(&configs_on("aaa", &config(Backend::Cuda)), Recv { peer: 2 });
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_frees_the_proxy() {
    one_is_killed(&configs_on("abc", &config(Backend::Cuda)), SUM);
}

const ABORTED: [(Operation, usize); 4] =
    [(SUM, 10), (SUM, LONG), (Recv { peer: 1 }, 10), (Recv { peer: 1 }, LONG)];

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_abort_frees_a_spinning_kernel() {
    for nodes in ["aa", "ab"] {
        for (operation, count) in ABORTED {
            on_nodes(nodes, &config(Backend::Cuda), |comm| {
                abort_ends_a_wait(comm, operation, count)
            });
        }
    }
    on_threads(2, &config(Backend::Cuda), |comm| abort_ends_a_wait(comm, Send { peer: 1 }, LONG));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_abort_frees_a_waiting_stream() {
    let body = |parent: &Communicator| {
        for (operation, count) in ABORTED {
            abort_ends_a_wait(&parent.split(Some(0), 0).unwrap().unwrap(), operation, count);
        }
    };
    assert_eq!(on_processes(&configs_on("aa", &config(Backend::Cuda)), body), []);
}
