//! The libfabric transport, on the providers that need no hardware. libfabric reads `FI_PROVIDER`
//! once, so each provider has a child process.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use comm_lib::{Backend, Collectives, Communicator, Config, ErrorKind, Group, ReduceOp, UniqueId};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::support::conformance::{Conformance, SIZES};
use crate::support::{
    CHILD_PASSED, assert_fails, child_arg, child_command_with, configs_on, encode_rank_and_id,
    join_as_child, kill_this_process, on_libfabric, on_nodes, outputs_of, wait_for_error,
};

const LONGEST: usize = SIZES[SIZES.len() - 1];
/// The most bytes that a send delivers without a matching receive.
const EAGER: usize = 8 << 10;
const LONG: usize = 5 << 20;

fn config() -> Config {
    on_libfabric(crate::support::config(Backend::Host))
}

/// `PROVIDERS` may name others.
fn providers() -> Vec<String> {
    let names = std::env::var("PROVIDERS").unwrap_or("tcp shm".into());
    names.split_whitespace().map(str::to_owned).collect()
}

fn child(arg: &str, provider: &str) -> Command {
    let settings = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=NET";
    child_command_with(arg, &format!("FI_PROVIDER={provider} {settings}"))
}

fn exit_if_child(body: impl FnOnce()) {
    if child_arg().is_some() {
        body();
        std::process::exit(CHILD_PASSED);
    }
}

fn on_each_provider(body: impl FnOnce()) {
    exit_if_child(body);
    for provider in providers() {
        let log = outputs_of([child("alone", &provider)]).remove(0);
        assert!(log.contains(&format!("uses libfabric's provider {provider}")), "{log}");
    }
}

/// Runs a process for each rank, which exits without destroying its communicator.
fn on_processes(nodes: &str, body: impl FnOnce(&Communicator)) {
    on_processes_with(providers(), nodes, None, body);
}

/// In shm, a small send completes without the peer, and one to a dead peer holds up all later ones.
fn network_providers() -> Vec<String> {
    providers().into_iter().filter(|provider| provider != "shm").collect()
}

fn on_processes_with(
    providers: Vec<String>,
    nodes: &str,
    killed: Option<usize>,
    body: impl FnOnce(&Communicator),
) {
    let configs = configs_on(nodes, &config());
    if let Some(comm) = join_as_child(&configs) {
        body(comm.as_ref().unwrap());
        std::process::exit(CHILD_PASSED);
    }
    for provider in providers {
        let id = UniqueId::for_config(&configs[0]).unwrap();
        let spawn = |rank| {
            child(&encode_rank_and_id(rank, &id), &provider).stdout(Stdio::null()).spawn().unwrap()
        };
        let children = Vec::from_iter((0..configs.len()).map(spawn));
        let statuses = Vec::from_iter(children.into_iter().map(|mut child| {
            let status = child.wait().unwrap();
            remove_shm_files_of(child.id());
            status
        }));
        for (rank, status) in statuses.into_iter().enumerate() {
            let passed = match killed == Some(rank) {
                true => status.signal() == Some(libc::SIGKILL),
                false => status.code() == Some(CHILD_PASSED),
            };
            assert!(passed, "rank {rank} on {provider}: {status}");
        }
    }
}

/// The shm provider leaves the file of an endpoint that was never closed.
fn remove_shm_files_of(process: u32) {
    for file in std::fs::read_dir("/dev/shm").unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with(&format!("{process}:")) {
            std::fs::remove_file(file.path()).unwrap();
        }
    }
}

fn pair() -> [Communicator; 2] {
    Communicator::join_all(&configs_on("ab", &config())).unwrap().try_into().ok().unwrap()
}

fn check_sum(comm: &Communicator, count: usize) {
    let mut data = vec![1u32; count];
    comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
    assert!(data.iter().all(|sum| *sum as usize == comm.size()));
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_between_processes() {
    on_processes("abc", |comm| Conformance::with_hop_rounding(comm, LONGEST).everything());
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_with_unequal_nodes() {
    on_each_provider(|| {
        for nodes in ["ab", "aaabc", "abcaab"] {
            on_nodes(nodes, &config(), |comm| {
                Conformance::with_hop_rounding(comm, LONGEST).every_operation_at(SIZES);
                check_sum(comm, LONG);
            });
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_serves_splits_from_several_threads() {
    on_each_provider(|| {
        on_nodes("abca", &config(), |comm| {
            let rank = comm.rank() as u32;
            let splits =
                [0, rank % 2, rank / 2].map(|color| comm.split(Some(color), -(rank as i32)));
            std::thread::scope(|scope| {
                for split in splits.into_iter().map(|split| split.unwrap().unwrap()) {
                    scope.spawn(move || (0..22).for_each(|power| check_sum(&split, 1 << power)));
                }
            });
            check_sum(comm, 1);
        });
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_sends_small_messages_to_a_rank_that_is_not_calling() {
    on_each_provider(|| {
        let ([first, second], mut received) = (pair(), [0u8; EAGER]);
        // Enough for several credits, and for more than the posted receives.
        for round in 0..4 {
            let count = if round == 0 { 64 } else { 32 };
            (0..count).for_each(|index| first.send(&[index; EAGER], 1).unwrap());
            for index in 0..count {
                second.recv(&mut received, 0).unwrap();
                assert_eq!(received, [index; EAGER]);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    });
}

/// More fragments than an endpoint allows in flight, in both directions and on one thread.
#[test]
#[ignore = "needs libfabric"]
fn libfabric_does_not_deadlock_on_its_slots() {
    on_each_provider(|| {
        on_nodes("ab", &config(), |comm| {
            let splits = Vec::from_iter((0..24).map(|_| comm.split(Some(0), 0).unwrap().unwrap()));
            let (peer, sent) = (1 - comm.rank(), vec![7u8; 3 << 19]);
            let (mut received, mut group) = (vec![vec![0; sent.len()]; splits.len()], Group::new());
            for (split, buffer) in splits.iter().zip(&mut received) {
                group.on(split).send(&sent, peer).unwrap();
                group.on(split).recv(buffer, peer).unwrap();
            }
            group.run().unwrap();
            assert!(received.iter().all(|buffer| *buffer == sent));
        });
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_opens_one_endpoint_for_all_communicators_of_a_rank() {
    on_each_provider(|| {
        let exchange = |[first, second]: &[Communicator; 2]| {
            first.send(&[1], 1).and_then(|()| second.recv(&mut [0], 0)).unwrap();
        };
        let pairs = [(); 5].map(|()| pair());
        pairs.iter().for_each(exchange);
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let names =
            tasks.flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("comm")));
        assert_eq!(names.filter(|name| name == "comm-fabric\n").count(), 2);
        let [.., last] = pairs;
        exchange(&last);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_serves_a_shrink_that_is_tried_again() {
    on_each_provider(|| {
        let ranks = Communicator::join_all(&configs_on("abcdefghij", &config())).unwrap();
        // Rank 9 is not the neighbour of all others, so some begin to exchange messages.
        let shrink = |ranks: &[Communicator], seconds| {
            ranks.iter().for_each(|comm| comm.set_timeout(Duration::from_secs(seconds)));
            Communicator::shrink_group(&Vec::from_iter(
                ranks.iter().map(|comm| (comm, &[][..], Default::default())),
            ))
        };
        let error = shrink(&ranks[..9], 2).unwrap_err().to_string();
        assert!(error.contains("rank 9 did not arrive"), "{error}");
        std::thread::scope(|scope| {
            for comm in shrink(&ranks, 20).unwrap() {
                scope.spawn(move || check_sum(&comm, 100_000));
            }
        });
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_reports_a_mismatch_and_not_a_truncation() {
    on_each_provider(|| {
        for (sent, expected) in [(3, 2), (3, LONG), (LONG, 3), (LONG, LONG - 1)] {
            on_nodes("ab", &config(), |comm| {
                let _ = match comm.rank() {
                    0 => comm.send(&vec![1u8; sent], 1),
                    _ => comm.recv(&mut vec![0u8; expected], 0),
                };
                let message = wait_for_error(comm);
                assert!(message.contains("ranks disagree on call #1"), "{message}");
            });
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_abort_ends_a_waiting_receive_and_a_running_one() {
    on_each_provider(|| {
        for is_running in [false, true] {
            on_nodes("ab", &config(), |comm| {
                let (other, mut data) = (comm.split(Some(0), 0).unwrap().unwrap(), vec![0u8; LONG]);
                if comm.rank() == 0 {
                    std::thread::scope(|scope| {
                        scope.spawn(|| {
                            std::thread::sleep(Duration::from_millis(200));
                            other.abort();
                        });
                        let mut errors = std::iter::repeat_with(|| other.recv(&mut data, 1).err());
                        assert_eq!(errors.find_map(|it| it).unwrap().kind(), ErrorKind::Aborted);
                    });
                } else if is_running {
                    let mut errors = std::iter::repeat_with(|| other.send(&data, 0).err());
                    assert_eq!(errors.find_map(|it| it).unwrap().rank(), Some(0));
                }
                drop(data);
                check_sum(comm, LONG);
                drop(other);
                check_sum(comm, LONG);
            });
        }
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_names_a_killed_peer_and_goes_on_without_it() {
    on_processes_with(network_providers(), "abc", Some(2), |comm| {
        check_sum(comm, LONG);
        if comm.rank() == 2 {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(fastrand::u64(100..200)));
                kill_this_process()
            });
        }
        let mut data = vec![0u32; LONG];
        let mut calls =
            std::iter::repeat_with(|| comm.all_reduce_in_place(&mut data, ReduceOp::Sum));
        let error = calls.find_map(Result::err).unwrap();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Remote, Some(2)), "{error}");
        assert_eq!(
            comm.send(&[1], 2).and_then(|()| comm.send(&data, 2)).unwrap_err().rank(),
            Some(2)
        );
        check_sum(&comm.shrink(&[2]).unwrap(), LONG);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_delivers_the_last_messages_of_a_rank_that_has_exited() {
    on_processes("ab", |comm| {
        let (mut long, mut short) = (vec![comm.rank() as u8; LONG], [0u8; EAGER]);
        if comm.rank() == 1 {
            comm.send(&long, 0).unwrap();
            return (0..40).for_each(|index| comm.send(&[index as u8; EAGER], 0).unwrap());
        }
        comm.recv(&mut long, 1).unwrap();
        assert!(long.iter().all(|byte| *byte == 1));
        std::thread::sleep(Duration::from_secs(1));
        for index in 0..40 {
            comm.recv(&mut short, 1).unwrap();
            assert_eq!(short, [index; EAGER]);
        }
        assert_eq!(comm.recv(&mut short, 1).unwrap_err().rank(), Some(1));
    });
}

/// With 32 messages, the receiver's last act is to send a credit.
#[test]
#[ignore = "needs libfabric"]
fn libfabric_finishes_a_send_whose_receiver_exits_at_once() {
    on_processes("abc", |comm| {
        for (peer, last) in [(1, 1), (2, LONG)] {
            for len in [1; 31].into_iter().chain([last]) {
                match comm.rank() {
                    0 => comm.send(&vec![1u8; len], peer).unwrap(),
                    rank if rank == peer => comm.recv(&mut vec![0u8; len], 0).unwrap(),
                    _ => {}
                }
            }
        }
    });
}

/// Otherwise a rank could leave while a stalled network still holds its last message.
#[test]
#[ignore = "needs libfabric"]
fn libfabric_finishes_a_send_only_when_the_peer_has_it() {
    on_processes_with(network_providers(), "ab", None, |comm| {
        let (mut processes, pause) = ([0; 2], Duration::from_millis(300));
        comm.all_gather(&[getpid().as_raw_pid()], &mut processes).unwrap();
        if comm.rank() == 1 {
            return comm.recv(&mut [0], 0).unwrap();
        }
        let signal = |signal| kill_process(Pid::from_raw(processes[1]).unwrap(), signal).unwrap();
        signal(Signal::STOP);
        std::thread::sleep(pause);
        std::thread::scope(|scope| {
            let sending = scope.spawn(|| comm.send(&[1], 1).unwrap());
            std::thread::sleep(pause);
            let has_finished = sending.is_finished();
            signal(Signal::CONT);
            assert!(!has_finished);
        });
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_survives_a_forked_child_that_drops_the_communicator() {
    on_each_provider(|| {
        let ranks = pair();
        let exchange = |[first, second]: &[Communicator; 2]| {
            first.send(&[1], 1).and_then(|()| second.recv(&mut [0], 0)).unwrap();
        };
        exchange(&ranks);
        let mut status = -1;
        // SAFETY: the child ends without returning to the test.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(30);
                    drop(ranks);
                    libc::_exit(0);
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        exchange(&ranks);
    });
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_leaves_signal_handlers_and_the_environment_alone() {
    exit_if_child(|| {
        let state = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let caught = status.lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned();
            (caught, Vec::from_iter(std::env::vars_os()))
        };
        // The C library adds a handler of its own with the first thread.
        std::thread::spawn(|| ()).join().unwrap();
        let (before, _ranks) = (state(), pair());
        assert!(state() == before);
    });
    outputs_of([child("alone", "tcp")]);
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_names_a_missing_provider() {
    exit_if_child(|| {
        Communicator::join_all(&configs_on("aa", &config())).unwrap();
        assert_fails(
            Communicator::join_all(&configs_on("ab", &config())).map(drop),
            ErrorKind::System,
            "NCCL_NET=Libfabric with FI_PROVIDER=absent: no provider has reliable tagged messages; `fi_info` lists them all",
        );
    });
    outputs_of([child("alone", "absent")]);
}

#[test]
fn a_library_that_does_not_load_is_named() {
    exit_if_child(|| {
        let error = Communicator::join_all(&configs_on("ab", &config())).err().unwrap().to_string();
        let start = "NCCL_NET=Libfabric with FI_PROVIDER=tcp: loading libfabric.so.1: ";
        assert!(error.starts_with(start) && error.ends_with("file too short"), "{error}");
    });
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libfabric.so.1"), "").unwrap();
    let mut command = child("alone", "tcp");
    command.env("LD_LIBRARY_PATH", directory.path());
    outputs_of([command]);
}
