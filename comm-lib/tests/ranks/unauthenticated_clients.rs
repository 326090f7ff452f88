//! Clients without the secret are disconnected, and do not affect the ranks.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use comm_lib::{Backend, Communicator, ErrorKind, UniqueId};
use socket2::{SockAddr, SockRef, Socket, Type};

use crate::support::conformance::Conformance;
use crate::support::{CHILD_PASSED, child_arg, child_command, config, configs_on, outputs_of};

/// More than a listener's limit of unauthenticated connections.
const SILENT_CLIENTS: usize = 140;
const CHALLENGE_BYTES: usize = 16;
const SECRET_IN_ID: usize = 40;

fn own_listeners() -> Vec<SockAddr> {
    let address = |number| {
        // SAFETY: the descriptor is only queried, which fails if it is closed.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&file);
        socket.is_listener().ok()?.then(|| socket.local_addr().unwrap())
    };
    (0..4096).filter_map(address).collect()
}

fn connect(address: &SockAddr) -> Socket {
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(40))).unwrap();
    socket
}

/// Sends garbage to each listener. Returns the clients that stay silent, or stop half way.
fn connect_unauthenticated_clients(random: &mut fastrand::Rng) -> Vec<Socket> {
    let listeners = own_listeners();
    assert!(listeners.iter().any(|address| address.as_socket().is_some()));
    let mut silent = Vec::new();
    for address in &listeners {
        drop(connect(address));
        for length in [176, 177, 100_000] {
            let (mut socket, mut garbage, mut reply) =
                (connect(address), vec![0; length], Vec::new());
            random.fill(&mut garbage);
            let _ = socket.write_all(&garbage);
            let end = socket.read_to_end(&mut reply).map_err(|error| error.kind());
            assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
            assert!(reply.len() <= CHALLENGE_BYTES);
        }
        for index in 0..SILENT_CLIENTS {
            silent.push(connect(address));
            let _ = silent.last().unwrap().send(&vec![0; index % 2 * 100]);
        }
    }
    silent
}

#[test]
fn clients_without_the_secret_are_dropped_and_do_not_affect_the_ranks() {
    // The test connects to every socket on which its process listens, so it needs a process of its own.
    if child_arg().is_none() {
        return drop(outputs_of([child_command(&[], "alone")]));
    }
    let (configs, mut random) =
        (configs_on("aba", &config(Backend::Host)), fastrand::Rng::with_seed(1));
    let id = UniqueId::for_config(&configs[0]).unwrap();
    let at_the_bootstrap_root = connect_unauthenticated_clients(&mut random);

    let mut forged = id.to_bytes();
    forged[SECRET_IN_ID] ^= 1;
    let error = Communicator::join(&UniqueId::from_bytes(&forged).unwrap(), 1, 3, &configs[1]);
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System);
    assert!(error.to_string().contains("the listener there has another secret"), "{error}");

    let joins: Vec<_> =
        configs.into_iter().enumerate().map(|(rank, it)| (id, rank, 3, it)).collect();
    let ranks = Communicator::join_group(&joins).unwrap();
    drop(at_the_bootstrap_root);

    // The first call that needs a data connection opens it, so these clients connect earlier.
    let _at_the_ranks = connect_unauthenticated_clients(&mut random);
    std::thread::scope(|scope| {
        for comm in &ranks {
            scope.spawn(move || {
                Conformance::with_hop_rounding(comm, 70_004).every_operation_at(&[4, 70_004])
            });
        }
    });
    std::process::exit(CHILD_PASSED);
}
