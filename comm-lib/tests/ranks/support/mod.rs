//! Ranks as threads or processes, on one node or several.

pub mod conformance;
pub mod lossy_switch;
pub mod memory;
pub mod reference;
mod route;

use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use comm_lib::{Backend, Communicator, Config, ErrorKind, Network, Result, UniqueId};

pub use route::Route;

/// The exit code of a child process that passed. It is not 0, which a child that ran no test gives.
pub const CHILD_PASSED: i32 = 42;
pub const CHILD_ARG: &str = "COMM_TEST_CHILD_ARG";

pub fn config(backend: Backend) -> Config {
    let mut config = Config::new(backend);
    config.timeout = Duration::from_secs(40);
    config.interfaces = Some("lo".into());
    config
}

/// On libfabric. Its provider is that of [`child_command`].
pub fn on_libfabric(mut config: Config) -> Config {
    config.network = Network::Libfabric;
    config
}

/// Small calls then take the algorithms of large ones.
pub fn without_bruck(mut config: Config) -> Config {
    config.algorithms = "Ring".parse().unwrap();
    config
}

/// Runs `body` in a child process, which no other test disturbs. Returns what it printed.
pub fn in_a_process_of_its_own(settings: &str, body: impl FnOnce()) -> String {
    if child_arg().is_some() {
        body();
        std::process::exit(CHILD_PASSED);
    }
    outputs_of([child_command_with("alone", settings)]).remove(0)
}

/// A config for each rank. Each letter names one rank's node, and different nodes use TCP.
pub fn configs_on(nodes: &str, config: &Config) -> Vec<Config> {
    let on_node = |node: char| {
        let mut config = config.clone();
        config.machine = Some(node.into());
        config
    };
    nodes.chars().map(on_node).collect()
}

/// Runs `body` as every rank, a thread each. A rank leaves when its body ends.
pub fn on_threads(size: usize, config: &Config, body: impl Fn(&Communicator) + Sync) {
    on_nodes(&"a".repeat(size), config, body);
}

pub fn on_nodes(nodes: &str, config: &Config, body: impl Fn(&Communicator) + Sync) {
    let ranks = Communicator::join_all(&configs_on(nodes, config)).unwrap();
    std::thread::scope(|scope| {
        for comm in ranks {
            let body = &body;
            scope.spawn(move || body(&comm));
        }
    });
}

/// A command that runs the current test again, in a child process, under `wrapper`. There,
/// [`child_arg`] returns `arg`.
pub fn child_command(wrapper: &[&str], arg: &str) -> Command {
    let test = std::thread::current().name().expect("a test's thread").to_owned();
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command
        .args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"])
        .env(CHILD_ARG, arg);
    command.env("FI_PROVIDER", "tcp");
    command
}

/// A [`child_command`] on the host back end and loopback, with these `NAME=value` settings and no
/// inherited `NCCL_` variable.
pub fn child_command_with(arg: &str, settings: &str) -> Command {
    let mut command = child_command(&[], arg);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("NCCL_")) {
        command.env_remove(name);
    }
    command.env("COMM_BACKEND", "host").env("NCCL_SOCKET_IFNAME", "lo");
    command.envs(settings.split_whitespace().map(|it| it.split_once('=').unwrap()));
    command
}

/// The argument from the parent test, or `None` if this process is the parent.
pub fn child_arg() -> Option<String> {
    std::env::var(CHILD_ARG).ok()
}

/// The argument for a child process that is to call [`join_as_child`].
pub fn encode_rank_and_id(rank: usize, id: &UniqueId) -> String {
    format!("{rank} {}", id.to_bytes().map(|byte| byte.to_string()).join(" "))
}

pub fn join_as_child(configs: &[Config]) -> Option<Result<Communicator>> {
    let (rank, id) = child_rank_and_id()?;
    Some(Communicator::join(&id, rank, configs.len(), &configs[rank]))
}

pub fn child_rank_and_id() -> Option<(usize, UniqueId)> {
    let bytes: Vec<u8> = child_arg()?.split(' ').map(|byte| byte.parse().unwrap()).collect();
    Some((usize::from(bytes[0]), UniqueId::from_bytes(&bytes[1..]).unwrap()))
}

/// Runs child processes concurrently, and returns what each printed. All must pass.
pub fn outputs_of(commands: impl IntoIterator<Item = Command>) -> Vec<String> {
    std::thread::scope(|scope| {
        let run = |mut command: Command| {
            let output = command.output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert_eq!(output.status.code(), Some(CHILD_PASSED), "{text}");
            text
        };
        let threads: Vec<_> = commands.into_iter().map(|it| scope.spawn(move || run(it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `body` as every rank, each in a process of its own. Returns the failed ranks' statuses.
pub fn on_processes(configs: &[Config], body: impl Fn(&Communicator)) -> Vec<ExitStatus> {
    if let Some(comm) = join_as_child(configs) {
        body(&comm.unwrap());
        std::process::exit(CHILD_PASSED);
    }
    let id = UniqueId::for_config(&configs[0]).unwrap();
    let spawn = |rank| {
        child_command(&[], &encode_rank_and_id(rank, &id)).stdout(Stdio::null()).spawn().unwrap()
    };
    let children: Vec<_> = (0..configs.len()).map(spawn).collect();
    let statuses = children.into_iter().map(|mut child| child.wait().unwrap());
    statuses.filter(|status| status.code() != Some(CHILD_PASSED)).collect()
}

pub fn kill_this_process() -> ! {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
    unreachable!()
}

/// Waits until the communicator's error has reached this rank, and returns its text.
pub fn wait_for_error(comm: &Communicator) -> String {
    loop {
        match comm.check() {
            Ok(()) => std::thread::sleep(Duration::from_millis(10)),
            Err(error) => return error.to_string(),
        }
    }
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, message: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (kind, message));
}
