//! The log, and the protocols that it shows being chosen.

use std::process::Command;

use comm_lib::Operation::{AllGather, Recv, Send};
use comm_lib::{Call, Communicator, Config, DataType};

use crate::support::memory::Memory;
use crate::support::{CHILD_PASSED, child_arg, child_command_with, on_threads, outputs_of};

/// In a child, two ranks make a send and an all-gather of each size that its argument lists.
fn work_if_child() {
    let Some(sizes) = child_arg() else { return };
    let sizes: Vec<usize> = sizes.split_whitespace().map(|size| size.parse().unwrap()).collect();
    let longest = sizes.iter().copied().max().unwrap_or(1);
    let work = |comm: &Communicator| {
        let mut memory = Memory::new(comm, 3 * longest);
        let (send, recv) = (memory.at(0), memory.at(longest));
        for &size in &sizes {
            for operation in [[Send { peer: 1 }, Recv { peer: 0 }][comm.rank()], AllGather] {
                let call = Call::new(operation, send, recv, size, DataType::Uint8);
                memory.between_barriers(|| memory.queue(&[call])).unwrap();
            }
        }
    };
    match Config::from_env() {
        Ok(config) => on_threads(2, &config, work),
        Err(error) => println!("refused: {error}"),
    }
    std::process::exit(CHILD_PASSED);
}

fn child(settings: &str, sizes: &[usize]) -> Command {
    work_if_child();
    let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
    child_command_with(&sizes.join(" "), settings)
}

fn output(settings: &str, sizes: &[usize]) -> String {
    outputs_of([child(settings, sizes)]).remove(0)
}

fn log_lines(output: &str) -> usize {
    output.lines().filter(|line| line.contains(" NCCL ")).count()
}

/// What each call named `operation` chose, in order.
fn protocols<'a>(log: &'a str, operation: &str) -> Vec<&'a str> {
    let start = format!("rank {}: {operation}(", u8::from(operation == "recv"));
    let chosen = |line: &'a str| line.split_once(": protocol ")?.1.split(' ').next();
    log.lines().filter(|line| line.contains(&start)).filter_map(chosen).collect()
}

fn each_threshold_is_obeyed(backend: &str) {
    let common = format!("COMM_BACKEND={backend} NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL");
    let thresholds = "NCCL_P2P_LL_THRESHOLD=100 NCCL_P2P_LL128_THRESHOLD=5000 \
                      COMM_LL_THRESHOLD=200 COMM_LL128_THRESHOLD=7000";
    let sizes = [100, 101, 200, 201, 5000, 5001, 7000, 7001];
    for (list, messages, collectives) in [
        (
            "",
            "LL LL128 LL128 LL128 LL128 Simple Simple Simple",
            "LL LL LL LL128 LL128 LL128 LL128 Simple",
        ),
        (
            "^LL128",
            "LL Simple Simple Simple Simple Simple Simple Simple",
            "LL LL LL Simple Simple Simple Simple Simple",
        ),
        (
            "LL;sendrecv:LL128",
            "LL128 LL128 LL128 LL128 LL128 LL128 LL128 LL128",
            "LL LL LL LL LL LL LL LL",
        ),
    ] {
        let log = output(&format!("{common} {thresholds} NCCL_PROTO={list}"), &sizes);
        assert_eq!(protocols(&log, "send").join(" "), messages, "{list}");
        assert_eq!(protocols(&log, "recv").join(" "), messages, "{list}");
        assert_eq!(protocols(&log, "all_gather").join(" "), collectives, "{list}");
    }
}

/// The protocols change where the log's TUNING line says that they do.
fn the_measured_thresholds_are_obeyed(backend: &str, heading: &str) {
    let common = format!("COMM_BACKEND={backend} NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL,TUNING");
    let log = output(&common, &[]);
    let line = log.lines().find_map(|line| line.split_once(heading)).unwrap().1;
    let numbers: Vec<usize> =
        line.split([' ', ',', ';']).filter_map(|it| it.parse().ok()).collect();
    assert_eq!(numbers.len(), 4, "{line}");
    for (operation, limits) in ["all_gather", "send"].into_iter().zip(numbers.chunks(2)) {
        let sizes = [limits[0], limits[0] + 1, limits[1], limits[1] + 1].map(|size| size.max(1));
        let expected = sizes.map(|size| {
            ["LL", "LL128", "Simple"][limits.iter().position(|it| size <= *it).unwrap_or(2)]
        });
        assert_eq!(protocols(&output(&common, &sizes), operation), expected, "{line}");
    }
}

#[test]
fn thresholds_and_lists_choose_the_protocol() {
    each_threshold_is_obeyed("host");
    the_measured_thresholds_are_obeyed("host", "host thresholds: ");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_thresholds_and_lists_choose_the_protocol() {
    each_threshold_is_obeyed("cuda");
    the_measured_thresholds_are_obeyed("cuda", "GPU thresholds: ");
}

#[test]
fn a_thousand_operations_log_no_more_than_one() {
    let lines = |settings, calls| log_lines(&output(settings, &vec![8; calls]));
    assert_eq!(lines("NCCL_DEBUG=INFO", 1000), lines("NCCL_DEBUG=INFO", 1));
    let asked = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL";
    assert_eq!(lines(asked, 1000) - lines(asked, 1), 999 * 4);
}

#[test]
fn levels_and_subsystems_choose_the_lines() {
    let marks = ["NCCL version", "Init COMPLETE", "set by environment", "protocol", "thresholds"];
    for (settings, expected) in [
        ("", [0, 0, 0, 0, 0]),
        ("NCCL_DEBUG=version", [1, 0, 0, 0, 0]),
        ("NCCL_DEBUG=WARN NCCL_DEBUG_SUBSYS=ALL", [1, 0, 0, 0, 0]),
        ("NCCL_DEBUG=INFO", [1, 1, 1, 0, 0]),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=init,coll", [1, 1, 0, 1, 0]),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=^INIT,COLL", [1, 0, 1, 0, 1]),
        ("NCCL_DEBUG=TRACE NCCL_DEBUG_SUBSYS=ALL", [1, 1, 1, 1, 1]),
    ] {
        let log = output(settings, &[8]);
        assert_eq!(marks.map(|mark| u8::from(log.contains(mark))), expected, "{settings}: {log}");
    }
}

#[test]
fn a_file_is_named_for_its_host_and_process() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = child("NCCL_DEBUG=INFO", &[8]);
    command.env("NCCL_DEBUG_FILE", dir.path().join("%h:%p.%%p"));
    assert_eq!(log_lines(&outputs_of([command])[0]), 0);
    let file = dir.path().read_dir().unwrap().next().unwrap().unwrap();
    let (name, log) = (file.file_name(), std::fs::read_to_string(file.path()).unwrap());
    let origin = name.to_str().unwrap().strip_suffix(".%p").unwrap();
    assert!(log.contains("Init COMPLETE") && log.lines().all(|it| it.starts_with(origin)), "{log}");
}

#[test]
fn a_log_setting_never_ends_a_job() {
    for (settings, expected) in [
        ("NCCL_DEBUG=ABORT", "Init COMPLETE"),
        ("NCCL_DEBUG=WARNING NCCL_DEBUG_SUBSYS=,COL", ""),
        ("NCCL_DEBUG=0", ""),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COL,,INIT", "Init COMPLETE"),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_FILE=/dev/null/log", "; the log goes to standard output"),
        ("NCCL_DEBUG=INFO NCCL_DEBUG_FILE=/dev/full", ""),
    ] {
        let output = output(settings, &[8]);
        assert!(!output.contains("refused") && output.contains(expected), "{settings}: {output}");
        assert_eq!(log_lines(&output) == 0, expected.is_empty(), "{settings}: {output}");
    }
}

#[test]
fn nccls_configuration_files_are_read() {
    work_if_child();
    let home = tempfile::tempdir().unwrap();
    let named = home.path().join("named.conf");
    let text =
        "\u{feff}NCCL_DEBUG=INFO\r\n#NCCL_MAX_CTAS=1\r\n\r\nNCCL_MAX_CTAS = 2\r\nNCCL_MAX_CTAS=3";
    std::fs::write(home.path().join(".nccl.conf"), text).unwrap();
    std::fs::write(&named, "NCCL_MAX_CTAS=4\nNCCL_DEBUG=INFO\n").unwrap();
    let named = format!("NCCL_CONF_FILE={}", named.display());
    for (settings, blocks) in [("", 2), (named.as_str(), 4), ("NCCL_MAX_CTAS=5", 5)] {
        let log = output(&format!("HOME={} {settings}", home.path().display()), &[]);
        assert!(log.contains(&format!("NCCL_MAX_CTAS set by environment to {blocks}\n")), "{log}");
    }
}
