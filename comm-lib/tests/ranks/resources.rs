//! Forks, threads and open files.

use std::sync::atomic::{AtomicBool, Ordering};

use comm_lib::{AbortHandle, Backend, Collectives, Communicator, Config, ErrorKind, UniqueId};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::{
    CHILD_PASSED, assert_fails, child_command, child_rank_and_id, config, configs_on,
    encode_rank_and_id, in_a_process_of_its_own, outputs_of,
};

fn init_and_destroy() {
    let ranks = Communicator::join_all(&configs_on("ab", &Config::from_env().unwrap())).unwrap();
    ranks[0].send(&[1], 1).and_then(|()| ranks[1].recv(&mut [0], 0)).unwrap();
}

/// Runs `body` in a forked child, which an alarm kills if it hangs.
fn in_a_fork(body: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: the child ends without returning to the test.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit(
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err().into(),
                );
            }
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
}

#[test]
fn a_child_that_is_forked_at_any_moment_can_init_a_communicator() {
    in_a_process_of_its_own("NCCL_DEBUG=INFO NCCL_DEBUG_FILE=/dev/null", || {
        let (is_done, (started, has_started)) =
            (AtomicBool::new(false), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    started.send(()).unwrap();
                    while !is_done.load(Ordering::Relaxed) {
                        init_and_destroy();
                    }
                });
            }
            has_started.iter().take(2).count();
            let forks =
                std::panic::catch_unwind(|| (0..150).for_each(|_| in_a_fork(init_and_destroy)));
            is_done.store(true, Ordering::Relaxed);
            forks.unwrap();
        });
    });
}

#[test]
fn a_forked_child_does_not_empty_its_parents_log() {
    let file = tempfile::NamedTempFile::new().unwrap();
    in_a_process_of_its_own(
        &format!("NCCL_DEBUG=WARN NCCL_DEBUG_FILE={}", file.path().display()),
        || {
            comm_lib::warn("from the parent");
            in_a_fork(|| comm_lib::warn("from the child"));
        },
    );
    let log = std::fs::read_to_string(file).unwrap();
    assert!(log.contains("from the parent") && log.contains("from the child"), "{log}");
}

#[test]
fn unused_ids_and_aborted_inits_hold_no_threads_or_files() {
    in_a_process_of_its_own("", || {
        let count = |dir| std::fs::read_dir(dir).unwrap().count();
        let used = || count("/proc/self/task") + count("/proc/self/fd");
        let (before, mut config) = (used(), config(Backend::Host));
        for round in 0..300 {
            let (id, abort_handle) =
                (UniqueId::for_config(&config).unwrap(), AbortHandle::default());
            config.abort_handle = Some(abort_handle.clone());
            if round % 3 == 0 {
                std::thread::scope(|scope| {
                    scope.spawn(|| Communicator::join(&id, 0, 2, &config).unwrap_err());
                    std::thread::sleep(std::time::Duration::from_millis(1));
                    abort_handle.abort();
                });
            }
        }
        // The bootstrap root's thread and two sockets, and the last clients' connections.
        assert!(used() <= before + 8, "{} after {before}", used());
    });
}

#[test]
fn running_out_of_files_is_named() {
    let configs = configs_on("abca", &config(Backend::Host));
    if let Some((rank, id)) = child_rank_and_id() {
        if let Some(limit) = std::env::var("FILES").ok().map(|limit| limit.parse().unwrap()) {
            setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })
                .unwrap();
        }
        let mut config = configs[rank].clone();
        config.timeout = std::time::Duration::from_secs(4);
        let joined = Communicator::join(&id, rank, configs.len(), &config);
        match joined.and_then(|comm| comm.all_to_all(&vec![0; 400_000], &mut vec![0; 400_000])) {
            Ok(()) => println!("it worked"),
            Err(error) => println!("{error}"),
        }
        std::process::exit(CHILD_PASSED);
    }
    let runs =
        Vec::from_iter((3..=21).map(|limit| (limit, UniqueId::for_config(&configs[0]).unwrap())));
    let commands = runs.iter().flat_map(|(limit, id)| {
        (0..configs.len()).map(move |rank| {
            let mut command = child_command(&[], &encode_rank_and_id(rank, id));
            command.envs((rank == 0).then(|| ("FILES", limit.to_string())));
            command
        })
    });
    let outputs = outputs_of(commands);
    for ((limit, _), output) in runs.iter().zip(outputs.iter().step_by(configs.len())) {
        assert!(
            output.contains("Too many open files") || *limit > 12 && output.contains("it worked"),
            "{limit}: {output}"
        );
    }
}

#[test]
fn ranks_do_not_wait_for_one_whose_thread_cannot_start() {
    in_a_process_of_its_own("", || {
        unsafe extern "C" {
            fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> libc::c_int;
        }
        // With stacks of 4 GiB, the address space has room for about four threads.
        let mut attributes = std::mem::MaybeUninit::uninit();
        // SAFETY: the first call initializes the attributes that the others use.
        unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), 4 << 30);
            assert_eq!(pthread_setattr_default_np(attributes.as_ptr()), 0);
        }
        setrlimit(Resource::As, Rlimit { current: Some(19 << 30), maximum: None }).unwrap();
        let mut config = config(Backend::Host);
        config.timeout = std::time::Duration::from_secs(20);
        let started = std::time::Instant::now();
        let joined = Communicator::join_all(&vec![config.clone(); 8]);
        let message = "starting a thread: Resource temporarily unavailable (os error 11)";
        assert_fails(joined, ErrorKind::System, message);
        assert!(started.elapsed() < config.timeout, "the other ranks waited");
    });
}
