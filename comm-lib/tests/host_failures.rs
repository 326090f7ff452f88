//! What goes wrong on the host back end ends in an error that names the cause.

mod support;

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use comm_lib::{Backend, Collectives, Communicator, Config, ErrorKind, ReduceOp, Result, UniqueId};
use support::{config, kill_this_process, on_processes, on_threads};

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, message: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (kind, message));
}

fn impatient() -> Config {
    let mut config = Config::new(Backend::Host);
    config.timeout = Duration::from_secs(1);
    config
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
fn ranks_that_disagree_are_told_both_calls() {
    on_threads(2, &config(Backend::Host), |comm| {
        comm.barrier().unwrap();
        let result = match comm.rank() {
            0 => comm.all_reduce_in_place(&mut [0f32; 100_000], ReduceOp::Max),
            _ => comm.broadcast(&mut [0u8; 3], 1),
        };
        let message = result.unwrap_err().to_string();
        for part in [
            "call #2",
            "rank 0 called all_reduce(100000 x float32, max)",
            "rank 1 called broadcast(3 x uint8, rank 1)",
        ] {
            assert!(message.contains(part), "{message}");
        }
        assert_eq!(comm.barrier().unwrap_err().to_string(), message);
    });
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
    let ranks = Communicator::join_all(&vec![impatient(); 3]).unwrap();
    let message = "ranks 0, 2 did not arrive at barrier #1 within 1s";
    assert_fails(ranks[1].barrier(), ErrorKind::Timeout, message);
    assert_fails(ranks[0].check(), ErrorKind::Remote, &format!("rank 1 failed: {message}"));
}

#[test]
fn a_rank_that_left_is_an_error_but_its_last_message_arrives() {
    let mut ranks = Communicator::join_all(&vec![config(Backend::Host); 2]).unwrap();
    ranks.pop().unwrap().send(&[5], 0).unwrap();
    let mut recv = [0];
    ranks[0].recv(&mut recv, 1).unwrap();
    assert_eq!(recv, [5]);
    let message = "rank 1 left the communicator before it finished recv #2";
    assert_fails(ranks[0].recv(&mut recv, 1), ErrorKind::Remote, message);
}

#[test]
fn a_killed_rank_is_an_error_on_the_others() {
    let failed = on_processes(3, &config(Backend::Host), |comm| {
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            kill_this_process();
        }
        let error = comm.barrier().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Remote);
        assert!(
            error.to_string().ends_with("rank 2 died before it finished barrier #2"),
            "{error}"
        );
    });
    assert_eq!(failed.iter().map(ExitStatusExt::signal).collect::<Vec<_>>(), [Some(9)]);
}

#[test]
fn abort_ends_a_wait_in_another_thread() {
    let ranks = Communicator::join_all(&vec![config(Backend::Host); 2]).unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| ranks[0].barrier());
        std::thread::sleep(Duration::from_millis(50));
        ranks[0].abort();
        assert_fails(waiter.join().unwrap(), ErrorKind::Aborted, "the communicator was aborted");
    });
}

#[test]
fn joining_names_what_is_wrong() {
    let join = |seats: &[(usize, usize)]| {
        let id = UniqueId::new().unwrap();
        let seats: Vec<_> =
            seats.iter().map(|&(rank, size)| (id, rank, size, impatient())).collect();
        Communicator::join_together(&seats)
    };
    assert_fails(join(&[(0, 2), (2, 2)]), ErrorKind::InvalidArgument, "there is no rank 2 among 2");
    assert_fails(
        join(&[(0, 65)]),
        ErrorKind::InvalidArgument,
        "a communicator has 1 to 64 ranks, not 65",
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
    let message = "rank 0 did not arrive at the communicator's start within 1s";
    assert_fails(join(&[(1, 2)]), ErrorKind::Timeout, message);
}

#[test]
fn ranks_on_different_back_ends_are_refused() {
    let message = "rank 0 uses the host back end and rank 1 uses cuda; set COMM_BACKEND";
    let configs = [config(Backend::Host), config(Backend::Cuda)];
    assert_fails(Communicator::join_all(&configs), ErrorKind::InvalidUsage, message);
}
