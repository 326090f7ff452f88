//! A lost rank fails only the calls that need it, and a job can go on without it or replace it.

use std::process::Stdio;
use std::time::Duration;

use comm_lib::Operation::{AllReduce, Recv, Send};
use comm_lib::{
    Backend, Call, Collectives, Communicator, Config, DataType, ErrorKind, ReduceOp, UniqueId,
};

use crate::support::memory::Memory;
use crate::support::{
    CHILD_PASSED, Route, assert_fails, child_command, child_rank_and_id, config, configs_on,
    encode_rank_and_id, join_as_child, kill_this_process, on_nodes, on_processes,
};

fn await_deaths(comm: &Communicator, expected: &[usize]) {
    while comm.dead_ranks().unwrap().len() < expected.len() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(comm.dead_ranks().unwrap(), expected);
}

/// Ranks 0 and 1 exchange their rank numbers.
fn exchange_rank_numbers(memory: &mut Memory) {
    let (rank, peer) = (memory.comm.rank(), 1 - memory.comm.rank());
    memory.write(0, &[rank as u8, 9]);
    let calls = [Send { peer }, Recv { peer }]
        .map(|it| Call::new(it, memory.at(0), memory.at(1), 1, DataType::Uint8));
    memory.run(&calls).unwrap();
    assert_eq!(memory.read(1..2), [peer as u8]);
}

/// Rank 2 is killed, rank 3 calls `_exit` and rank 4 calls `exit`.
fn two_ranks_outlive_the_others(comm: &Communicator) {
    let mut memory = Memory::new(comm, 2);
    comm.barrier().unwrap();
    match comm.rank() {
        2 => kill_this_process(),
        // SAFETY: it only ends the process.
        3 => unsafe { libc::_exit(CHILD_PASSED) },
        4 => std::process::exit(CHILD_PASSED),
        _ => await_deaths(comm, &[2, 3, 4]),
    }
    std::thread::sleep(Duration::from_secs(1));
    exchange_rank_numbers(&mut memory);
    comm.finish().unwrap();
    if comm.backend() != Backend::Host {
        return;
    }
    if comm.rank() == 0 {
        assert_fails(
            comm.recv(&mut [0], 2),
            ErrorKind::Remote,
            "rank 2 died before it finished recv #1",
        );
        comm.send(&[7], 1).unwrap();
    } else {
        comm.recv(&mut [0], 0).unwrap();
        comm.check().unwrap();
    }
    assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Remote);
    comm.send(&[comm.rank() as u32], 1 - comm.rank()).unwrap();
    let mut received = [9u32];
    comm.recv(&mut received, 1 - comm.rank()).unwrap();
    assert_eq!(received, [1 - comm.rank() as u32]);
    assert_eq!(comm.shrink(&[2, 3, 4]).unwrap().size(), 2);
}

#[test]
fn a_lost_rank_fails_only_the_calls_that_need_it() {
    assert_eq!(
        on_processes(&configs_on("aaaaa", &config(Backend::Host)), two_ranks_outlive_the_others)
            .len(),
        1
    );
}

#[test]
fn a_lost_rank_on_another_node_fails_only_the_calls_that_need_it() {
    assert_eq!(
        on_processes(&configs_on("abcad", &config(Backend::Host)), two_ranks_outlive_the_others)
            .len(),
        1
    );
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_lost_rank_fails_only_the_calls_that_need_it() {
    assert_eq!(Route::Processes.run_allowing_failures(5, two_ranks_outlive_the_others).len(), 1);
}

fn sum_of_ranks(memory: &mut Memory) -> comm_lib::Result<()> {
    const COUNT: usize = 200_000;
    let (comm, buffer) = (memory.comm, memory.at(0));
    memory.write(0, bytemuck::cast_slice(&vec![1 + comm.rank() as u32; COUNT]));
    memory.run(&[Call::new(
        AllReduce { op: ReduceOp::Sum },
        buffer,
        buffer,
        COUNT,
        DataType::Uint32,
    )])?;
    let sum: u32 = (1..=comm.size() as u32).sum();
    assert!(memory.read(0..4 * COUNT) == bytemuck::cast_slice::<_, u8>(&vec![sum; COUNT]));
    Ok(())
}

/// Rank 1 of 3 is killed. The others revoke, shrink, and grow by a process that one of them starts.
fn a_killed_rank_is_replaced(configs: &[Config]) {
    let sum_once = |comm: &Communicator| sum_of_ranks(&mut Memory::new(comm, 1 << 20)).unwrap();
    if std::env::var_os("IS_NEW").is_some() {
        assert_eq!(child_rank_and_id().unwrap().0, 2);
        sum_once(&join_as_child(configs).unwrap().unwrap());
        std::process::exit(CHILD_PASSED);
    }
    let killed = on_processes(configs, |comm| {
        let mut memory = Memory::new(comm, 1 << 20);
        sum_of_ranks(&mut memory).unwrap();
        if comm.rank() == 1 {
            kill_this_process();
        }
        let error = sum_of_ranks(&mut memory).unwrap_err().to_string();
        assert!(error.contains("rank 1 died"), "{error}");
        comm.revoke();
        await_deaths(comm, &[1]);
        let shrunk = comm.shrink(&[1]).unwrap();
        sum_once(&shrunk);
        let new = (shrunk.rank() == 1).then(|| {
            let child_arg = encode_rank_and_id(2, &shrunk.unique_id().unwrap());
            child_command(&[], &child_arg).env("IS_NEW", "1").stdout(Stdio::null()).spawn().unwrap()
        });
        let grown = shrunk.grow(3).unwrap();
        assert_eq!((grown.rank(), grown.size()), (shrunk.rank(), 3));
        sum_once(&grown);
        new.into_iter()
            .for_each(|mut new| assert_eq!(new.wait().unwrap().code(), Some(CHILD_PASSED)));
    });
    assert_eq!(killed.len(), 1, "{killed:?}");
}

#[test]
fn a_killed_rank_is_replaced_on_one_node() {
    a_killed_rank_is_replaced(&configs_on("aaa", &config(Backend::Host)));
}

#[test]
fn a_killed_rank_is_replaced_across_nodes() {
    a_killed_rank_is_replaced(&configs_on("abc", &config(Backend::Host)));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_is_replaced() {
    a_killed_rank_is_replaced(&Route::Processes.configs(3));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_is_replaced_among_spinning_processes() {
    a_killed_rank_is_replaced(&Route::SpinningProcesses.configs(3));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_killed_rank_is_replaced_across_nodes() {
    a_killed_rank_is_replaced(&Route::Proxy.configs(3));
}

#[test]
fn a_revoked_communicator_can_be_split_and_grown() {
    for nodes in ["aa", "ab"] {
        on_nodes(nodes, &config(Backend::Host), |comm| {
            comm.revoke();
            assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Aborted);
            let reversed = comm.split(Some(0), -(comm.rank() as i32)).unwrap().unwrap();
            assert_eq!(reversed.rank(), 1 - comm.rank());
            assert_fails(
                comm.grow(2),
                ErrorKind::InvalidArgument,
                "grow: 2 ranks cannot grow to 2",
            );
            assert_fails(
                comm.grow(3),
                ErrorKind::InvalidUsage,
                "grow: no rank has made or given an id",
            );
            let sum = |comm: Communicator| sum_of_ranks(&mut Memory::new(&comm, 1 << 20)).unwrap();
            let join = move |id: UniqueId| {
                std::thread::spawn(move || {
                    sum(Communicator::join(&id, 2, 3, &config(Backend::Host)).unwrap())
                })
            };
            let new = (comm.rank() == 0).then(|| join(comm.unique_id().unwrap()));
            sum(comm.grow(3).unwrap());
            new.into_iter().for_each(|new| new.join().unwrap());
        });
    }
}

#[test]
fn a_shrink_must_exclude_a_destroyed_rank_but_not_a_revoked_one() {
    for nodes in ["aaa", "abc"] {
        let mut ranks = Communicator::join_all(&configs_on(nodes, &config(Backend::Host))).unwrap();
        ranks.iter().for_each(Communicator::revoke);
        ranks.pop();
        ranks.iter().for_each(|comm| await_deaths(comm, &[2]));
    }
}

#[test]
fn a_failed_shrink_says_how_it_numbers_the_ranks() {
    let ranks = Communicator::join_all(&configs_on("aaa", &config(Backend::Host))).unwrap();
    ranks[0].set_timeout(Duration::from_millis(100));
    let message = "rank 1 did not arrive at communicator init within 100ms \
                   (ranks are numbered as in the new communicator, of old ranks [0, 2])";
    assert_fails(ranks[0].shrink(&[1]), ErrorKind::Timeout, message);
}
