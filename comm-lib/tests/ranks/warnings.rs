//! A wait has no timeout unless one is set. It prints warnings that name the missing ranks.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use comm_lib::{Backend, Call, Collectives, Communicator, Config, DataType, ErrorKind, Operation};

use crate::support::memory::Memory;
use crate::support::{
    CHILD_PASSED, assert_fails, child_arg, child_command_with, config, configs_on,
    in_a_process_of_its_own,
};

/// Ranks 1 and 2 delay each step until rank 0 has printed its line for that step.
fn assert_rank_0_prints(settings: [&str; 3], expected: &[&str]) {
    if child_arg().is_some() {
        let wait_for_go = || {
            if std::env::var("RANK").unwrap() != "0" && std::io::stdin().lines().next().is_none() {
                std::process::exit(CHILD_PASSED);
            }
        };
        wait_for_go();
        let comm = Communicator::from_launcher(&Config::from_env().unwrap()).unwrap();
        let mut memory = Memory::new(&comm, 1);
        let [barrier, receive] = [Operation::Barrier, Operation::Recv { peer: 2 }].map(|it| {
            Call::new(
                it,
                memory.at(0),
                memory.at(0),
                usize::from(it != Operation::Barrier),
                DataType::Uint8,
            )
        });
        wait_for_go();
        memory.run(&[barrier]).unwrap();
        wait_for_go();
        let _ = memory.queue(&[receive]);
        // The process must be able to end while its stream is held.
        crate::support::wait_for_error(&comm);
        std::thread::sleep(Duration::from_millis(300));
        std::process::exit(CHILD_PASSED);
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut ranks = [0, 1, 2].map(|rank| {
        let launcher = format!("RANK={rank} WORLD_SIZE=3 NCCL_COMM_ID=127.0.0.1:{port}");
        let mut command = child_command_with(
            "rank",
            &format!("{launcher} COMM_WARN_INTERVAL=0.5 {}", settings[rank]),
        );
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(if rank == 0 {
            Stdio::piped()
        } else {
            Stdio::null()
        });
        command.spawn().unwrap()
    });
    let mut lines = BufReader::new(ranks[0].stderr.take().unwrap()).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    assert!(first.contains("COMM_SECRET is not set, so whoever can reach 127.0.0.1:"), "{first}");
    for (step, expected) in expected.iter().enumerate() {
        assert!(lines.any(|line| line.ends_with(expected)), "{expected}");
        for rank in &mut ranks[1..] {
            match &mut rank.stdin {
                Some(stdin) if step < 2 => std::io::Write::write_all(stdin, b"go\n").unwrap(),
                stdin => drop(stdin.take()),
            }
        }
    }
    assert_eq!(ranks.map(|mut rank| rank.wait().unwrap().code()), [Some(CHILD_PASSED); 3]);
}

const WARNINGS: [&str; 3] = [
    "has waited 1s for ranks 1, 2 at communicator init",
    " for ranks 1, 2 at barrier #1",
    " for rank 2 at recv #1",
];
const HELD: &str = "rank 2 left the communicator before it finished recv #1. The stream is held until the communicator is aborted or revoked";

#[test]
fn a_long_wait_names_the_missing_ranks() {
    assert_rank_0_prints([""; 3], &WARNINGS);
    assert_rank_0_prints(["", "NCCL_HOSTID=b", ""], &WARNINGS);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_long_wait_and_a_held_stream_are_not_silent() {
    for settings in ["", "COMM_STREAM_WAITS=0", "NCCL_P2P_LEVEL=LOC"] {
        assert_rank_0_prints(
            [&format!("COMM_BACKEND=cuda {settings}"); 3].map(String::as_str),
            &[&WARNINGS[..], &[HELD]].concat(),
        );
    }
}

#[test]
fn a_network_that_tcp_stands_in_for_is_named_once() {
    let output = in_a_process_of_its_own("NCCL_NET=IB", || {
        for nodes in ["aa", "ab", "ab"] {
            Communicator::join_all(&configs_on(nodes, &Config::from_env().unwrap())).unwrap();
        }
    });
    let warning = "NCCL_NET=\"IB\" is neither Socket nor Libfabric, so nodes use TCP";
    assert_eq!(output.matches(warning).count(), 1, "{output}");
}

#[test]
fn there_is_no_timeout_until_one_is_set() {
    assert_eq!(Config::new(Backend::Host).timeout, Duration::MAX);
    let mut unlimited = config(Backend::Host);
    unlimited.timeout = Duration::MAX;
    let ranks = Communicator::join_all(&vec![unlimited; 2]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            ranks[0].set_timeout(Duration::from_millis(100));
        });
        assert_fails(
            ranks[0].barrier(),
            ErrorKind::Timeout,
            "rank 1 did not arrive at barrier #1 within 100ms",
        );
    });
}
