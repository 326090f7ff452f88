//! The host's side of a GPU communicator's init and destroy, on the fake NVIDIA libraries in
//! fixtures/fake-cuda. They simulate GPUs and drivers that the test node does not have.

use std::ffi::c_void;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use comm_lib::{Allocation, Collectives, Communicator, Config};

use crate::support::{CHILD_PASSED, child_arg, child_command_with, outputs_of};

const DRIVER: &str = include_str!("../../../fixtures/fake-cuda/libcuda.c");
const NVRTC: &str = include_str!("../../../fixtures/fake-cuda/libnvrtc.c");
const NVML: &str = include_str!("../../../fixtures/fake-cuda/libnvidia-ml.c");
const FALLBACK_WARNING: &str = "GPU data goes through the host, which is much slower, because";

/// A directory with fake libraries and a kernel cache.
struct FakeNode(tempfile::TempDir);

impl FakeNode {
    /// In a child process, this runs the scenario that its argument names, and exits.
    fn new() -> Self {
        let Some(scenario) = child_arg() else { return Self(tempfile::tempdir().unwrap()) };
        let config = Config::from_env().unwrap();
        let on_gpu = |device| {
            let mut config = config.clone();
            config.device = Some(device);
            config
        };
        if scenario == "destroy_in_order" {
            let comm = Communicator::from_launcher(&config).unwrap();
            let other_comm = comm.split(Some(0), 0).unwrap().unwrap();
            // Rank 1 destroys its communicator only after rank 0 has.
            let mut comm = Some(comm);
            for rank in 0..2 {
                drop(comm.take_if(|comm| comm.rank() == rank));
                other_comm.barrier().unwrap();
            }
            comm_lib::warn("both have ended");
            other_comm.barrier().unwrap();
        } else if scenario == "registrations" {
            register_and_free(&Communicator::from_launcher(&config).unwrap());
        } else if let Err(error) = Communicator::join_all(&[on_gpu(0), on_gpu(1)]) {
            println!("refused: {error}");
        }
        std::process::exit(CHILD_PASSED);
    }

    fn with_gpus() -> Self {
        let node = Self::new();
        node.install("libcuda.so.1", DRIVER, "-DWORKING");
        // Both versions, or the system's real NVRTC could be loaded beside the fake driver.
        node.install("libnvrtc.so.12", NVRTC, "-DMAJOR=12");
        node.install("libnvrtc.so.13", NVRTC, "-DMAJOR=13");
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn install(&self, name: &str, source: &str, definition: &str) {
        std::fs::write(self.path("source.c"), source).unwrap();
        let options = ["-shared", "-fPIC", definition, "source.c", "-o", name];
        assert!(Command::new("cc").args(options).current_dir(&self.0).status().unwrap().success());
    }

    fn command(&self, scenario: &str, settings: &str) -> Command {
        let mut command =
            child_command_with(scenario, &format!("COMM_BACKEND=auto NCCL_DEBUG=INFO {settings}"));
        command.env("LD_LIBRARY_PATH", self.0.path()).env("XDG_CACHE_HOME", self.0.path());
        // The harness's virtual GPUs would merge the fake driver's two GPUs into one.
        command.env_remove("LD_PRELOAD");
        command
    }

    /// What two ranks on separate GPUs print during init.
    fn init_output(&self, settings: &str) -> String {
        outputs_of([self.command("threads", settings)]).remove(0)
    }

    /// The lines that two processes log in `scenario`, each as the first of `events` that it has.
    fn events<'a>(&self, scenario: &str, subsystems: &str, events: &[&'a str]) -> Vec<&'a str> {
        let log = self.path("log");
        // Tests run at the same time, and the port only has to tell their jobs apart.
        let port = rustix::thread::gettid().as_raw_nonzero();
        let command_for = |rank| {
            let launcher =
                format!("RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT={port}");
            let mut command =
                self.command(scenario, &format!("NCCL_DEBUG_SUBSYS={subsystems} {launcher}"));
            command.stdout(std::fs::File::options().create(true).append(true).open(&log).unwrap());
            command
        };
        outputs_of([0, 1].map(command_for));
        let log = std::fs::read_to_string(log).unwrap();
        println!("{log}");
        log.lines()
            .filter_map(|line| events.iter().copied().find(|event| line.contains(event)))
            .collect()
    }

    #[track_caller]
    fn assert_prints(&self, settings: &str, expected: &str) {
        let output = self.init_output(settings);
        assert!(output.contains(expected), "{settings}: {output}");
    }
}

/// Only rank 0 acts, and it logs each step once that has returned.
fn register_and_free(comm: &Communicator) {
    const BYTES: usize = 4096;
    if comm.rank() == 0 {
        let memory = Allocation::new(comm.backend(), BYTES).unwrap();
        let register = |bytes| comm.register(memory.address(), bytes).unwrap();
        let (too_long, first, second) = (register(BYTES + 1), register(BYTES), register(1));
        drop((too_long, first));
        comm_lib::warn("step: one registration is left");
        drop(second);
        comm_lib::warn("step: none is left");
        let _outlives_its_memory = register(BYTES);
        drop(memory);
        comm_lib::warn("step: the library has freed it");

        let memory = std::mem::ManuallyDrop::new(Allocation::new(comm.backend(), BYTES).unwrap());
        let _outlives_its_memory = comm.register(memory.address(), BYTES).unwrap();
        // SAFETY: the fake driver's function has this type, and the memory is not used again.
        unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            driver.get::<extern "C" fn(*mut c_void)>("cuMemFree_v2").unwrap()(memory.address());
        }
        std::thread::sleep(Duration::from_secs(2));
        comm_lib::warn("step: the program has freed it");
    }
    comm.barrier().unwrap();
    std::process::exit(CHILD_PASSED);
}

#[test]
fn a_stub_never_selects_the_host_silently() {
    let node = FakeNode::with_gpus();
    node.install("libcuda.so", DRIVER, "-DSTUB");
    node.assert_prints("", "backend cuda - Init COMPLETE");
    std::fs::copy(node.path("libcuda.so"), node.path("libcuda.so.1")).unwrap();
    node.assert_prints("", "refused: libcuda.so.1 is the toolkit's stub");
    // The loader gives up on a file that is no library, also if the system has a driver.
    std::fs::write(node.path("libcuda.so.1"), "").unwrap();
    node.assert_prints("NCCL_DEBUG=", "no GPU is used: there is a libcuda.so");
}

#[test]
fn peer_access_is_limited_by_its_level_and_tested() {
    let node = FakeNode::with_gpus();
    node.install("libnvidia-ml.so.1", NVML, "-DWORKING");
    for (settings, route, cause) in [
        ("", "staging buffers", None),
        ("NCCL_P2P_LEVEL=NVL FAKE_NVLINK=1", "staging buffers", None),
        ("NCCL_P2P_LEVEL=LOC FAKE_NVLINK=1", "the host", None),
        (
            "NCCL_P2P_LEVEL=PXB",
            "the host",
            Some("the distance to rank 1's GPU is SYS, and NCCL_P2P_LEVEL is PXB"),
        ),
        ("FAKE_LOSES_COPIES=1", "the host", Some("a test write from rank 1's GPU did not arrive")),
    ] {
        node.assert_prints(settings, &format!("reaches its peers via {route}\n"));
        let warnings = node.init_output(&format!("{settings} NCCL_DEBUG="));
        let causes = Vec::from_iter(
            warnings.lines().filter_map(|line| Some(line.split_once(FALLBACK_WARNING)?.1.trim())),
        );
        assert_eq!(causes, Vec::from_iter(cause), "{settings}");
    }
}

#[test]
fn a_rank_with_its_own_gpu_takes_only_the_blocks_that_its_links_need() {
    let node = FakeNode::with_gpus();
    node.install("libnvidia-ml.so.1", NVML, "-DWORKING");
    for (settings, blocks) in [("", 4), ("FAKE_NVLINK=1", 24), ("FAKE_NVLINK=1 NCCL_MAX_CTAS=8", 8)]
    {
        node.assert_prints(
            &format!("NCCL_DEBUG_SUBSYS=TUNING {settings}"),
            &format!("at most {blocks} blocks\n"),
        );
    }
}

#[test]
fn a_forced_algorithm_or_protocol_does_not_fail_gpu_init() {
    let node = FakeNode::with_gpus();
    for settings in
        ["NCCL_ALGO=Ring", "NCCL_ALGO=allreduce:tree", "NCCL_ALGO=NVLS", "NCCL_PROTO=LL128"]
    {
        node.assert_prints(settings, "backend cuda - Init COMPLETE");
    }
}

#[test]
fn the_compiler_and_the_cache_suit_the_driver() {
    let node = FakeNode::with_gpus();
    node.assert_prints("FAKE_DRIVER=13000", "compiled the kernels for sm_90 with rtc-13.4");
    node.assert_prints("FAKE_DRIVER=12040", "compiled the kernels for sm_90 with rtc-12.4");
    node.assert_prints("FAKE_ARCH=86", "compiled the kernels for sm_80");
    node.assert_prints("FAKE_ARCH=100", "compiled the kernels for compute_90");
    node.assert_prints("FAKE_DRIVER=12040", "/comm-lib/rtc-12.4\n");
    node.assert_prints("FAKE_DRIVER=13000", "/comm-lib/rtc-13.4\n");

    // Code that the driver refuses is replaced, wherever it came from.
    let cache = node.path("comm-lib");
    std::fs::remove_dir_all(cache.join("rtc-12.4")).unwrap();
    std::fs::rename(cache.join("rtc-13.4"), cache.join("rtc-12.4")).unwrap();
    node.assert_prints("FAKE_DRIVER=12040", "compiled the kernels for sm_90 with rtc-12.4");
    assert!(!node.init_output("FAKE_DRIVER=12040").contains("compiled"));
}

#[test]
fn an_arena_is_freed_after_its_peers_have_unmapped_it() {
    let events = ["unmapping", "freeing", "both have ended"];
    let events = FakeNode::with_gpus().events("destroy_in_order", "ALLOC", &events);
    // Rank 1's own arena is freed at once, although its process has another communicator.
    assert_eq!(events[..4], ["unmapping", "unmapping", "freeing", "both have ended"]);
    assert!(events.iter().filter(|event| **event == "freeing").count() >= 3);
}

#[test]
fn a_peer_maps_registered_memory_until_it_is_deregistered_or_freed() {
    let expected = [
        "cannot share",
        "rank 1 mapped",
        "one registration is left",
        "unmapping",
        "none is left",
        "rank 1 mapped",
        "unmapping",
        "freeing",
        "the library has freed it",
        "rank 1 mapped",
        "unmapping",
        "the program has freed it",
    ];
    assert_eq!(FakeNode::with_gpus().events("registrations", "ALLOC,REG", &expected), expected);
}
