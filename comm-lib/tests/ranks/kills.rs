//! Kills a rank at a random moment. ci/checks/kill-loop makes many more runs, and limits the time
//! from the kill to the errors.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use comm_lib::{Backend, Config, ErrorKind, Network, UniqueId};

use crate::support::conformance::Conformance;
use crate::support::{
    CHILD_PASSED, child_command, config, configs_on, encode_rank_and_id, join_as_child,
    on_libfabric,
};

const LAYOUTS: [&str; 7] = ["aa", "aaaa", "ab", "abc", "abab", "aaabb", "abcdefg"];
const LONGEST: usize = 600_000;

struct KillRun {
    configs: Vec<Config>,
    victim: usize,
    /// Whether the delay counts from the spawn of the processes, and not from the end of init.
    is_during_init: bool,
    delay: Duration,
}

impl KillRun {
    fn new(config: &Config, seed: u64) -> Self {
        let (mut random, mut config, backend) =
            (fastrand::Rng::with_seed(seed), config.clone(), config.backend);
        let is_quick = backend == Backend::Host && config.network == Network::Socket;
        let is_during_init = seed % 5 == 4;
        if is_during_init {
            // Only the timeout can detect a rank that died before it called init.
            config.timeout = Duration::from_secs(if is_quick { 2 } else { 6 });
        }
        // Seven processes are slow to start on one GPU.
        let layouts = LAYOUTS.len() - usize::from(backend != Backend::Host);
        let configs = configs_on(LAYOUTS[random.usize(..layouts)], &config);
        let longest_us = match (is_during_init, is_quick) {
            (true, true) => 12_000,
            (true, false) => 1_500_000,
            (false, _) => 200_000,
        };
        let (victim, delay) = (random.usize(..configs.len()), random.u64(..longest_us));
        Self { configs, victim, is_during_init, delay: Duration::from_micros(delay) }
    }

    /// A child checks results until there is an error.
    fn work_if_child(&self) {
        let Some(joined) = join_as_child(&self.configs) else { return };
        let error = joined.map_or_else(
            |error| error,
            |comm| {
                assert_shared_memory_has_no_name();
                let mut test = Conformance::new(&comm, LONGEST);
                println!("\njoined");
                let error = std::iter::repeat_with(|| test.any_case(LONGEST)).find_map(Result::err);
                println!("\nfailed");
                error.unwrap()
            },
        );
        assert!(self.is_during_init || error.kind() == ErrorKind::Remote, "{error}");
        // During init, a list of ranks may name it.
        let (text, victim) = (error.to_string(), self.victim.to_string());
        let mut words = text.split([' ', ',', ':']);
        assert!(
            error.rank() == Some(self.victim)
                || self.is_during_init && words.any(|word| word == victim),
            "{error}"
        );
        std::process::exit(CHILD_PASSED);
    }

    /// Runs the ranks and kills one. Returns the time from the kill to the last rank's error,
    /// unless that may be a timeout.
    fn run(&self, seed: u64) -> Option<Duration> {
        let id = UniqueId::for_config(&self.configs[0]).unwrap();
        let (report, reports) = mpsc::channel();
        let spawn = |rank| {
            let mut command = child_command(&[], &encode_rank_and_id(rank, &id));
            let mut child =
                command.env("SEED", seed.to_string()).stdout(Stdio::piped()).spawn().unwrap();
            let (lines, report) = (BufReader::new(child.stdout.take().unwrap()), report.clone());
            std::thread::spawn(move || {
                for line in lines.lines().map_while(Result::ok) {
                    let _ = report.send((line, Instant::now()));
                }
            });
            child
        };
        let mut children: Vec<Child> = (0..self.configs.len()).map(spawn).collect();
        drop(report);
        let times_of = |word| reports.iter().filter(move |(line, _)| line == word).map(|it| it.1);
        if !self.is_during_init {
            assert_eq!(times_of("joined").take(children.len()).count(), children.len());
        }
        std::thread::sleep(self.delay);
        let killed = Instant::now();
        children[self.victim].kill().unwrap();
        let last_error = times_of("failed").max();
        for (rank, child) in children.iter_mut().enumerate() {
            let expected = (rank != self.victim).then_some(CHILD_PASSED);
            assert_eq!(child.wait().unwrap().code(), expected, "rank {rank} with seed {seed}");
        }
        last_error.filter(|_| !self.is_during_init).map(|time| time - killed)
    }
}

/// Memory without a name cannot be opened by others, and is freed with its last mapping.
fn assert_shared_memory_has_no_name() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_shared = |line: &&str| line.contains(" rw-s ") && !line.contains("/dev/nvidia");
    let shared: Vec<_> = maps.lines().filter(is_shared).collect();
    assert!(!shared.is_empty() && shared.iter().all(|it| it.ends_with("(deleted)")), "{shared:?}");
}

fn kill_ranks(config: Config) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = number("SEED").unwrap_or(0);
    KillRun::new(&config, first).work_if_child();
    let runs = number("KILLS").unwrap_or(5);
    let mut delays: Vec<_> =
        (first..first + runs).filter_map(|seed| KillRun::new(&config, seed).run(seed)).collect();
    delays.sort();
    if let Some(most) = delays.last() {
        let median = delays[delays.len() / 2];
        println!(
            "{runs} kills: all ranks had an error after {median:.0?} (median), {most:.0?} (most)"
        );
        let limit = number("KILL_LIMIT_MS").map(Duration::from_millis);
        assert!(limit.is_none_or(|limit| *most <= limit), "that is over the limit of {limit:?}");
    }
}

#[test]
fn a_kill_at_any_moment_is_an_error_on_every_other_rank() {
    kill_ranks(config(Backend::Host));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_a_kill_at_any_moment_is_an_error_on_every_other_rank() {
    kill_ranks(config(Backend::Cuda));
}

#[test]
#[ignore = "needs libfabric"]
fn libfabric_a_kill_at_any_moment_is_an_error_on_every_other_rank() {
    kill_ranks(on_libfabric(config(Backend::Host)));
}

#[test]
#[ignore = "needs a CUDA GPU and libfabric"]
fn cuda_fabric_a_kill_at_any_moment_is_an_error_on_every_other_rank() {
    kill_ranks(on_libfabric(config(Backend::Cuda)));
}
