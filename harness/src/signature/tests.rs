use proptest::prelude::*;

use super::*;

fn signature(kind: Kind, message: &str, text: &str) -> String {
    let (id, failure) = (TestId::new("Ring", "test_own_name"), Failure::new(kind, message, text));
    if let Some(written) = expression(&id, &failure) {
        let entry = regex::Regex::new(&written).unwrap();
        assert!(entry.is_match(&failure.message) || entry.is_match(&failure.text), "{written}");
    }
    Signature::of(&id, &failure).text
}

fn rank(number: u32, error: &str) -> String {
    format!(
        "Process {number} exited with error code 10 and exception:\nTraceback (most recent call last):\n  \
         File \"t.py\", line 3, in run\n    check()\n{error}\n\nTo execute this test, run it\n\n"
    )
}

#[test]
fn what_changes_between_runs_goes() {
    for (error, masked) in [
        (
            "rank 12 and [rank3] and local_rank=0 lost",
            "rank <n> and [rank<n>] and local_rank=<n> lost",
        ),
        ("ranks 0, 2, 3 never came", "ranks <n> never came"),
        ("pid 4711 wrote to 0x7f3a9c001000, code 0x1f", "pid <n> wrote to <address>, code 0x1f"),
        ("no '/tmp/tmpab_3x/store' in /work/.tmpQ1/a", "no '<tmp>' in <tmp>"),
        (
            "after 300.05 seconds, or 1m 30s, at 2026-12-25 10:00:01.5",
            "after <time>, or <time>, at <time>",
        ),
        ("refused by 10.0.0.7:29500 on cuda:1", "refused by <address> on cuda:<n>"),
        ("node7:811:902 [3] NCCL WARN at init.cc:1412", "<rank> NCCL WARN at init.cc:<n>"),
        ("WorkNCCL(SeqNum=7, Timeout(ms)=600000)", "WorkNCCL(SeqNum=<n>, Timeout(ms)=<n>)"),
        ("wanted 1.50 GiB, off by 0.00312", "wanted <size>, off by <n>"),
        ("test_own_name is not test_own_name_2", "<test> is not test_own_name_2"),
        ("'2.10' != '2.4', exit code 10, 3 != 4", "'2.10' != '2.4', exit code 10, 3 != 4"),
    ] {
        assert_eq!(signature(Kind::Failure, error, ""), masked);
    }
}

#[test]
fn the_innermost_error_stands_for_its_wrappers() {
    let nccl = "torch.distributed.DistBackendError: NCCL error in: a.cpp:9, unhandled cuda error\n\
                ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'";
    let (reset, sum) = ("RuntimeError: Connection reset by peer", "AssertionError: wrong sum");
    for (ranks, cause) in [
        (rank(0, sum), sum),
        (rank(0, reset) + &rank(1, sum), sum),
        (rank(0, sum) + &rank(1, reset), sum),
        (rank(0, reset), reset),
        (rank(0, nccl), "Cuda failure 'out of memory'"),
    ] {
        let message = format!("RuntimeError: {ranks}");
        let text: String = message.lines().map(|line| format!("E   {line}\n")).collect();
        assert_eq!(signature(Kind::Failure, &message, &format!("t.py:1: in join\n{text}")), cause);
        assert_eq!(signature(Kind::Failure, "", &format!("t.py:1: in join\n{text}")), cause);
    }
}

#[test]
fn a_log_gives_its_first_complaint_and_a_hang_nothing() {
    let log = "# size errors\nstep 1: 0 errors\nrank 2: wrong sum at 5\nFAILED\nbye\n";
    assert_eq!(signature(Kind::Failure, "Failed", log), "rank <n>: wrong sum at 5");
    assert_eq!(signature(Kind::Failure, "Failed", "one\ntwo\n"), "two");
    assert_eq!(signature(Kind::Timeout, "timed out after 3s", log), "timed out after <time>");
    assert_eq!(signature(Kind::Crash, "SEGFAULT", log), "SEGFAULT");
    assert_eq!(
        signature(Kind::Crash, "SIGABRT", "terminate called\n  what():  link down\n"),
        "what():  link down"
    );
    let torchrun = "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"a.py\"\n[rank1]: KeyError: 'x'\n\
                    Traceback (most recent call last):\n  File \"run.py\"\ntorch.errors.ChildFailedError:\n";
    assert_eq!(signature(Kind::Failure, "Failed", torchrun), "KeyError: 'x'");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_entry_fits_its_cause_on_any_rank_and_no_other(words in "[g-z(.*\\[\\\\é ]{1,20}", numbers: [(u16, u32); 2]) {
        let id = TestId::new("", "t");
        let [first, second] = numbers.map(|(rank, address)| format!("Error: rank {rank} at {address:#012x} says <{words}>"));
        let failures = [&first, &second].map(|error| Failure::new(Kind::Failure, error, ""));
        prop_assert_eq!(Signature::of(&id, &failures[0]), Signature::of(&id, &failures[1]));
        let entry = regex::Regex::new(&expression(&id, &failures[0]).unwrap()).unwrap();
        prop_assert!(entry.is_match(&second));
        for other in [second.replace('<', "<a"), format!("Os{second}"), second + " too"] {
            prop_assert!(!entry.is_match(&other));
        }
    }
}
