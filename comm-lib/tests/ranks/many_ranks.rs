//! Communicators that are large enough for the bootstrap tree, for several rounds on a rail, and for
//! ranks that do not watch each other directly.

use std::time::Duration;

use comm_lib::half::f16;
use comm_lib::{
    AbortHandle, Backend, Collectives, Communicator, Config, ErrorKind, ReduceOp, Result, UniqueId,
};

use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::support::conformance::Conformance;
use crate::support::{
    config, configs_on, in_a_process_of_its_own, kill_this_process, on_nodes, on_processes,
    wait_for_error, without_bruck,
};

/// A letter for each rank, on `nodes` nodes that are neither equal nor contiguous.
fn scattered(ranks: usize, nodes: u32) -> String {
    let mut random = fastrand::Rng::with_seed(ranks as u64);
    let node = |rank: u32| if rank < nodes { rank } else { random.u32(..nodes) };
    (0..ranks as u32).map(node).map(|node| char::from_u32(0x100 + node).unwrap()).collect()
}

/// Runs each of `ranks` on a thread, and returns their results.
fn each<T: Send>(ranks: impl Iterator<Item = usize>, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let body = &body;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.map(|rank| scope.spawn(move || body(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn sum_of_ranks(comm: &Communicator) -> Result<()> {
    let mut sum = [comm.rank() as u64];
    comm.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum[0] as usize, comm.size() * (comm.size() - 1) / 2);
    Ok(())
}

#[test]
fn rails_of_more_groups_than_one_round_takes() {
    for nodes in [scattered(11, 11), scattered(31, 13), "aabbccddeeffgghhii".into()] {
        on_nodes(&nodes, &config(Backend::Host), |comm| {
            Conformance::with_hop_rounding(comm, 70_004).every_operation_at(&[52, 4100, 70_004]);
        });
    }
    on_nodes(&scattered(11, 11), &without_bruck(config(Backend::Host)), |comm| {
        Conformance::with_hop_rounding(comm, 70_004).every_type_and_reduction(&[2001]);
    });
}

#[test]
fn a_hundred_ranks_on_one_node() {
    on_nodes(&"a".repeat(100), &config(Backend::Host), |comm| {
        Conformance::with_hop_rounding(comm, 2000).every_operation_at(&[4, 1100]);
    });
}

#[test]
fn ranks_and_their_number_exceed_a_byte() {
    in_a_process_of_its_own("", || {
        on_nodes(&scattered(300, 70), &config(Backend::Host), |comm| {
            let other = comm.split(Some(0), 0).unwrap().unwrap();
            for count in [3, 40_000] {
                let mut data = vec![comm.rank() as u32; count];
                comm.broadcast(&mut data, 299).unwrap();
                comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
                assert!(data.iter().all(|sum| *sum == 299 * 300));

                // The sum wraps to 255, and the sum of the floats would be infinite.
                let mut bytes = vec![if comm.rank() == 0 { 255u8 } else { 0 }; count];
                let mut floats = vec![f16::MAX; count];
                comm.all_reduce_in_place(&mut bytes, ReduceOp::Avg).unwrap();
                comm.all_reduce_in_place(&mut floats, ReduceOp::Avg).unwrap();
                assert!(bytes.iter().all(|average| *average == 0));
                assert!(
                    floats.iter().all(|it| (65_000.0..=65_504.0).contains(&it.to_f32())),
                    "{}",
                    floats[0]
                );
            }
            let root = if comm.rank() == 280 { 258 } else { 3 };
            other.broadcast(&mut [0], root).unwrap_err();
            let message = wait_for_error(&other);
            assert!(
                message.contains("rank 280 called broadcast(1 x int32, rank 258)"),
                "{message}"
            );
        });
    });
}

fn configs_with_timeout(ranks: usize, seconds: u64) -> Vec<Config> {
    let mut config = config(Backend::Host);
    config.timeout = Duration::from_secs(seconds);
    configs_on(&scattered(ranks, 20), &config)
}

#[test]
fn ranks_that_never_join_are_named_on_all_others() {
    let configs = configs_with_timeout(90, 3);
    for id_count in [1, 4] {
        let ids = Vec::from_iter((0..id_count).map(|_| UniqueId::for_config(&configs[0]).unwrap()));
        let errors = each((0..90).filter(|rank| ![0, 61].contains(rank)), |rank| {
            let config = configs[rank].clone().with_ids(&ids, rank, 90);
            Communicator::join(&ids[0], rank, 90, &config).unwrap_err().to_string()
        });
        let expected = "ranks 0, 61 did not arrive at communicator init within 3s";
        assert!(errors.iter().all(|error| error == expected), "{errors:?}");
    }
}

#[test]
fn a_rank_that_leaves_the_bootstrap_tree_is_named_on_all_others() {
    let mut configs = configs_with_timeout(90, 40);
    let (id, abort_handle) = (UniqueId::for_config(&configs[0]).unwrap(), AbortHandle::default());
    // It comes first, so other ranks become its children.
    configs[7].abort_handle = Some(abort_handle.clone());
    let errors = each(0..90, |rank| {
        std::thread::sleep(Duration::from_millis(match rank {
            7 => 0,
            89 => 2000,
            _ => 200,
        }));
        if rank == 89 {
            abort_handle.abort();
            std::thread::sleep(Duration::from_millis(500));
        }
        Communicator::join(&id, rank, 90, &configs[rank]).unwrap_err()
    });
    for (rank, error) in errors.iter().enumerate().filter(|(rank, _)| *rank != 7) {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Remote, Some(7)), "{rank}: {error}");
    }
}

#[test]
fn several_ids_serve_one_communicator_and_are_used_up() {
    let configs = configs_with_timeout(50, 40);
    let ids = [(); 3].map(|()| UniqueId::for_config(&configs[0]).unwrap());
    each(0..50, |rank| {
        let config = configs[rank].clone().with_ids(&ids, rank, 50);
        sum_of_ranks(&Communicator::join(&ids[0], rank, 50, &config).unwrap()).unwrap();
    });
    for id in ids {
        let error = Communicator::join(&id, 0, 1, &configs[0]).unwrap_err().to_string();
        assert!(error.contains("the id has been used"), "{error}");
    }
}

#[test]
fn a_timeout_names_missing_ranks_that_are_nobodys_neighbours() {
    let ranks = Communicator::join_all(&configs_with_timeout(60, 40)).unwrap();
    ranks.iter().for_each(|comm| comm.set_timeout(Duration::from_secs(2)));
    each((0..60).filter(|rank| ![18, 47].contains(rank)), |rank| {
        sum_of_ranks(&ranks[rank]).unwrap_err()
    });
    for error in ranks.iter().map(wait_for_error) {
        assert!(
            error.ends_with("ranks 18, 47 did not arrive at all_reduce #1 within 2s"),
            "{error}"
        );
    }
}

/// The root of the nodes' tree dies with its neighbour, and so does the leader of a third node.
#[test]
fn dead_nodes_and_leaders_are_named_on_all_others() {
    const DEAD: [usize; 6] = [0, 1, 2, 3, 4, 9];
    let configs = configs_on("aaabbccddeeefghijk", &config(Backend::Host));
    let killed = on_processes(&configs, |comm| {
        sum_of_ranks(comm).unwrap();
        if DEAD.contains(&comm.rank()) {
            std::thread::sleep(Duration::from_millis(500));
            kill_this_process();
        }
        let error = sum_of_ranks(comm).unwrap_err();
        assert!(DEAD.contains(&error.rank().unwrap()), "{error}");
        while comm.dead_ranks().unwrap().len() < DEAD.len() {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(comm.dead_ranks().unwrap(), DEAD);
        sum_of_ranks(&comm.shrink(&DEAD).unwrap()).unwrap();
    });
    assert_eq!(killed.len(), DEAD.len(), "{killed:?}");
}

/// The kill often comes when some ranks have finished a split's exchange, and others cannot.
#[test]
fn a_kill_during_splits_is_an_error_on_all_others() {
    let configs = configs_on("abcdeeff", &config(Backend::Host));
    for _ in 0..6 {
        let killed = on_processes(&configs, |comm| {
            sum_of_ranks(comm).unwrap();
            if comm.rank() == 2 {
                std::thread::spawn(|| {
                    std::thread::sleep(Duration::from_micros(fastrand::u64(50_000..100_000)));
                    kill_this_process()
                });
            }
            let error =
                std::iter::repeat_with(|| comm.split(Some(0), 0)).find_map(Result::err).unwrap();
            assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
            // The survivors stay, so that no rank is freed by another's exit.
            while comm.dead_ranks().unwrap().is_empty() {
                std::thread::sleep(Duration::from_millis(10));
            }
            sum_of_ranks(&comm.shrink(&[2]).unwrap()).unwrap();
        });
        assert_eq!(killed.len(), 1, "{killed:?}");
    }
}

#[test]
fn ranks_that_retry_a_shrink_at_once_wait_anew() {
    let ranks = Communicator::join_all(&configs_on("abc", &config(Backend::Host))).unwrap();
    ranks.iter().for_each(|comm| comm.set_timeout(Duration::from_secs(1)));
    let failures = each(0..3, |rank| {
        std::thread::sleep(Duration::from_millis([0, 200, 2600][rank]));
        std::iter::repeat_with(|| ranks[rank].shrink(&[])).take_while(Result::is_err).count()
    });
    assert!(failures[0] >= 1 && failures.iter().all(|count| *count <= 6), "{failures:?}");
}

/// Runs `body` on all ranks but `stopped`, whose process is stopped until rank `waker` has run it.
fn beside_a_stopped_rank(comm: &Communicator, [stopped, waker]: [usize; 2], body: impl FnOnce()) {
    let mut processes = vec![0; comm.size()];
    comm.all_gather(&[getpid().as_raw_pid()], &mut processes).unwrap();
    if comm.rank() == stopped {
        kill_process(getpid(), Signal::STOP).unwrap();
        // This thread may run on for a moment.
        return std::thread::sleep(Duration::from_millis(200));
    }
    std::thread::sleep(Duration::from_millis(300));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    if comm.rank() == waker {
        std::thread::sleep(Duration::from_millis(500));
        kill_process(Pid::from_raw(processes[stopped]).unwrap(), Signal::CONT).unwrap();
    }
    outcome.unwrap();
}

#[test]
fn a_stopped_leader_is_the_only_rank_that_a_timeout_names() {
    let failed = on_processes(&configs_on("aaabbbcc", &config(Backend::Host)), |comm| {
        beside_a_stopped_rank(comm, [0, 7], || {
            comm.set_timeout(Duration::from_secs(2));
            let error = sum_of_ranks(comm).unwrap_err().to_string();
            assert!(error.ends_with("rank 0 did not arrive at all_reduce #2 within 2s"), "{error}");
        })
    });
    assert_eq!(failed, []);
}

/// The killed rank has entered the call, and the ranks of its node wait for another.
#[test]
fn a_stopped_rank_hides_no_death() {
    let killed = on_processes(&configs_on("aaabbbcc", &config(Backend::Host)), |comm| {
        beside_a_stopped_rank(comm, [3, 0], || {
            if comm.rank() == 7 {
                std::thread::spawn(|| {
                    std::thread::sleep(Duration::from_millis(300));
                    kill_this_process()
                });
            }
            let error = sum_of_ranks(comm).unwrap_err().to_string();
            assert_eq!(error, "rank 7 died before it finished all_reduce #2");
        })
    });
    assert_eq!(killed.len(), 1, "{killed:?}");
}

#[test]
fn splits_share_one_monitor_and_its_sockets() {
    in_a_process_of_its_own("", || {
        let ranks =
            Communicator::join_all(&configs_on("abcdefgh", &config(Backend::Host))).unwrap();
        let split = |count| {
            let splits = |rank: usize| {
                Vec::from_iter((0..count).map(|_| ranks[rank].split(Some(0), 0).unwrap()))
            };
            each(0..ranks.len(), splits)
        };
        let sockets = || {
            let links = std::fs::read_dir("/proc/self/fd")
                .unwrap()
                .flat_map(|it| it.unwrap().path().read_link());
            links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
        };
        let (_first, before) = (split(1), sockets());
        let children = split(30);
        assert_eq!(sockets(), before);
        let names = std::fs::read_dir("/proc/self/task").unwrap();
        let names =
            names.flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("comm")));
        assert_eq!(
            Vec::from_iter(names.filter(|name| name.starts_with("comm-"))),
            ["comm-monitor\n"]
        );
        each(0..ranks.len(), |rank| sum_of_ranks(children[rank][29].as_ref().unwrap()).unwrap());
    });
}
