//! Nodes as network namespaces on a switch. Each test makes its own, as an unprivileged user.

use std::process::Command;
use std::sync::atomic::Ordering;
use std::time::Duration;

use comm_lib::{Backend, Collectives, Communicator, Config, ErrorKind};

use crate::support::conformance::{Conformance, SIZES};
use crate::support::{
    CHILD_PASSED, assert_fails, child_arg, child_command, config, configs_on, lossy_switch,
    on_libfabric, outputs_of,
};

/// TCP's usual 200 ms would make each lost frame slow the test down.
const NETWORK: &str = "
    mount -t tmpfs none /run
    for n in 1 2 3; do
        ip netns add node$n
        ip link add port$n up type veth peer name eth0 address 02:00:00:00:00:0$n netns node$n
        ip -n node$n address add 192.0.2.$n/24 dev eth0 noprefixroute
        ip -n node$n link set eth0 up
        ip -n node$n link set lo up
        ip -n node$n route add 192.0.2.0/24 dev eth0 rto_min 10ms
    done";
const BRIDGE: &str = "
    ip link add switch up type bridge
    for n in 1 2 3; do ip link set port$n master switch; done";

/// What joins the nodes.
#[derive(PartialEq)]
enum Switch {
    Bridge,
    Lossy,
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Runs `body` as each rank, on the node with that number and under `wrapper`. Returns their logs.
fn on_network(
    switch: Switch,
    nodes: &[u8],
    wrapper: &[&str],
    config: Config,
    body: fn(&Communicator),
) -> String {
    match child_arg().as_deref() {
        None => return outputs_of([child_command(&["unshare", "-rnm"], "network")]).remove(0),
        Some("network") => {
            shell(NETWORK);
            let dropped = (switch == Switch::Lossy).then(|| lossy_switch::start(3));
            if switch == Switch::Bridge {
                shell(BRIDGE);
            }
            let command_for = |(rank, node): (usize, &u8)| {
                let name = format!("node{node}");
                let mut command =
                    child_command(&[&["ip", "netns", "exec", &name], wrapper].concat(), "rank");
                command.env("RANK", rank.to_string()).env("WORLD_SIZE", nodes.len().to_string());
                command.env("NCCL_COMM_ID", format!("192.0.2.{}:7000", nodes[0]));
                command.env("COMM_SECRET", "sixteen characters");
                command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT,SHM,NET");
                command
            };
            println!("{}", outputs_of(nodes.iter().enumerate().map(command_for)).concat());
            assert!(dropped.is_none_or(|dropped| dropped.load(Ordering::Relaxed) > 10));
        }
        Some(_) => body(&Communicator::from_launcher(&config).unwrap()),
    }
    std::process::exit(CHILD_PASSED);
}

fn on_any_interface() -> Config {
    let mut config = config(Backend::Host);
    config.interfaces = None;
    config
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_use_tcp_between_nodes_and_memory_within() {
    let log = on_network(Switch::Bridge, &[2, 1, 2, 3], &[], on_any_interface(), |comm| {
        for comm in [comm, &comm.split(Some(0), -(comm.rank() as i32)).unwrap().unwrap()] {
            Conformance::with_hop_rounding(comm, SIZES[SIZES.len() - 1]).every_operation_at(SIZES);
        }
    });
    for line in [
        "rank 3 nranks 4 nodes 3 ",
        "rank 0 shares memory with ranks [0, 2]",
        "rank 0 connected to rank 3 at 192.0.2.3:",
    ] {
        assert!(log.contains(line), "{log}");
    }
    assert!(!log.contains("rank 0 connected to rank 2 at 192.0.2.2"), "{log}");
}

fn with_delay_and_loss(mut config: Config) {
    config.interfaces = None;
    on_network(Switch::Lossy, &[2, 1, 2, 3], &[], config, |comm| {
        Conformance::with_hop_rounding(comm, 600_012)
            .every_operation_at(&[0, 1000, 70_004, 600_012]);
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_with_delay_and_loss() {
    with_delay_and_loss(config(Backend::Host));
}

#[test]
#[ignore = "needs iproute2, user namespaces and libfabric"]
fn namespaces_with_delay_and_loss_on_fabric() {
    with_delay_and_loss(on_libfabric(config(Backend::Host)));
}

#[test]
#[ignore = "needs a CUDA GPU, iproute2 and user namespaces"]
fn cuda_with_delay_and_loss() {
    with_delay_and_loss(config(Backend::Cuda));
}

#[test]
#[ignore = "needs a CUDA GPU, iproute2, user namespaces and libfabric"]
fn cuda_with_delay_and_loss_on_fabric() {
    with_delay_and_loss(on_libfabric(config(Backend::Cuda)));
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_a_node_that_vanishes_is_an_error() {
    let mut config = on_any_interface();
    config.link_timeout = Duration::from_millis(1500);
    on_network(Switch::Bridge, &[1, 2], &[], config, |comm| {
        // The message shows that rank 0 has left the barrier.
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            comm.send(&[0], 1).unwrap();
        } else {
            comm.recv(&mut [0], 0).unwrap();
            shell("ip address flush dev eth0");
        }
        let peer = 1 - comm.rank();
        let message = format!(
            "rank {peer} is unreachable: its node acknowledged nothing within COMM_LINK_TIMEOUT"
        );
        assert_fails(comm.recv(&mut [0], peer), ErrorKind::Remote, &message);
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_a_death_is_seen_from_another_container() {
    let log = on_network(
        Switch::Bridge,
        &[1, 1],
        &["unshare", "-pf", "--mount-proc"],
        on_any_interface(),
        |comm| {
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                // SAFETY: it only ends the process. PID 1 of a namespace cannot kill itself.
                unsafe { libc::_exit(CHILD_PASSED) }
            }
            assert_fails(
                comm.barrier(),
                ErrorKind::Remote,
                "rank 1 died before it finished barrier #2",
            );
        },
    );
    assert!(log.contains("rank 0 shares memory with ranks [0, 1]"), "{log}");
}

/// Runs `body` with two ranks on two nodes, whose network is a loopback that it may take down.
fn on_own_loopback(body: fn(Vec<Communicator>)) {
    if child_arg().is_none() {
        return drop(outputs_of([child_command(&["unshare", "-rn"], "alone")]));
    }
    shell("ip link set lo up");
    body(Communicator::join_all(&configs_on("ab", &config(Backend::Host))).unwrap());
    std::process::exit(CHILD_PASSED);
}

fn during_a_stall(seconds: u32, body: impl FnOnce()) {
    shell("ip link set lo down");
    std::thread::scope(|scope| {
        scope.spawn(|| shell(&format!("sleep {seconds}; ip link set lo up")));
        body();
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_a_stall_ends_no_job() {
    on_own_loopback(|ranks| {
        // The first message opens its connection.
        during_a_stall(4, || ranks[0].send(&[7], 1).unwrap());
        let mut received = [0];
        ranks[1].recv(&mut received, 0).unwrap();
        assert_eq!(received, [7]);
        assert!(
            ranks.iter().all(|comm| comm.check().is_ok() && comm.dead_ranks().unwrap().is_empty())
        );
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn namespaces_a_stall_loses_no_data_of_a_rank_that_has_left() {
    on_own_loopback(|mut ranks| {
        let (sent, mut received) = (Vec::from_iter(0..250_000u32), vec![0; 250_000]);
        ranks.remove(0).send(&sent, 1).unwrap();
        std::thread::sleep(Duration::from_millis(300));
        during_a_stall(2, || ranks[0].recv(&mut received, 0).unwrap());
        assert!(received == sent);
    });
}
