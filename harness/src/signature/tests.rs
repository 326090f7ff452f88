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
        ("no '/tmp/tmpab_3x/store' in /build/.tmpQ1/a", "no '<tmp>' in <tmp>"),
        (
            "after 300.05 seconds, or 1m 30s, at 2026-12-25 10:00:01.5",
            "after <time>, or <time>, at <time>",
        ),
        ("refused by 10.0.0.7:29500 on cuda:1", "refused by <address> on cuda:<n>"),
        ("node7:811:902 [3] NCCL WARN at init.cc:1412", "<rank> NCCL WARN at init.cc:<n>"),
        ("WorkNCCL(SeqNum=7, Timeout(ms)=600000)", "WorkNCCL(SeqNum=<n>, Timeout(ms)=<n>)"),
        ("wanted 1.50 GiB, off by 0.00312", "wanted <size>, off by <n>"),
        ("test_own_name is not test_own_name_2", "<test> is not test_own_name_2"),
        (
            "to 10.0.0.1<41321>, [10.0.0.1]:213 or (node-3, 29501)",
            "to <address>, <address> or (<address>)",
        ),
        (
            "node1: Test NCCL failure on CUDA device 1b000",
            "<host>: Test NCCL failure on CUDA device <n>",
        ),
        (
            "0 bytes is free, 3.06 MiB is free, 4 bytes read",
            "<size> is free, <size> is free, 4 bytes read",
        ),
        (
            "0x3f800000 == 0x3f800001 in /app/tmpl/x.so",
            "0x3f800000 == 0x3f800001 in /app/tmpl/x.so",
        ),
        ("/home/me/a/t.c:4: main: bad", "<folder>/t.c:<n>: main: bad"),
        ("/tmp/x/t.c:4: main: bad", "<tmp>:<n>: main: bad"),
        ("src/a/t.c:4 cannot open /etc/a/t.h", "src/a/t.c:<n> cannot open /etc/a/t.h"),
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
    assert_eq!(
        signature(Kind::Failure, "Failed", "zero\nerror test... ok\none\ntwo\n"),
        "error test... ok; one; two"
    );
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

#[test]
fn errors_that_look_alike_are_told_apart() {
    let group = |inner| {
        format!(
            "  + Exception Group Traceback (most recent call last):\n  |   File \"a.py\"\n  | ExceptionGroup: 1 failed\n  +-+---- 1 ----\n    | Traceback (most recent call last):\n    |   File \"a.py\"\n    | {inner}\n"
        )
    };
    let unwrap = |file| {
        format!("thread 't' panicked at {file}:1:2:\ncalled `Option::unwrap()` on a `None` value")
    };
    let gtest = |left, code| {
        format!("a.cc:1\nExpected equality of these values:\n  {left}\n    Which is: {code}\n  0")
    };
    let scalars = "AssertionError: Scalars are not equal!\n\nExpected 0 but got 1.\n";
    let failure = |message: &str, text: &str| Failure::new(Kind::Failure, message, text);
    let error = |message| Failure::new(Kind::Error, message, "");
    for (known, new) in [
        (
            failure("AssertionError", ">   assert a\nE   AssertionError"),
            failure("AssertionError", "    assert a\n>   assert b\nE   AssertionError"),
        ),
        (failure("Failed", ""), failure("Failed", "error: data corruption")),
        (failure("", ""), failure("wrong", "wrong")),
        (failure("assert 0.30000004 == 0.3", ""), failure("assert nan == 0.3", "")),
        (failure("took 5s", ""), failure("took the wrong branch", "")),
        (
            error("failed on setup with \"KeyError: 1\""),
            error("failed on setup with \"KeyError: 12\""),
        ),
        (failure(&gtest("size", 1), ""), failure(&gtest("buffer_size", 1), "")),
        (failure(&gtest("result", 1), ""), failure(&gtest("result", 2), "")),
        (failure("", &unwrap("a.rs")), failure("", &unwrap("b.rs"))),
        (failure("", &group("KeyError: 1")), failure("", &group("OSError: 1"))),
        (failure(&format!("{scalars}Expected exit code 0 but got 1"), ""), failure(scalars, "")),
        (
            failure("Failed", "NCCL WARN no IB\nerror: late"),
            failure("Failed", "NCCL WARN no IB\nerror: wrong"),
        ),
    ] {
        let id = TestId::new("", "t");
        let entry = regex::Regex::new(&expression(&id, &known).unwrap()).unwrap();
        let fits =
            |failure: &Failure| entry.is_match(&failure.message) || entry.is_match(&failure.text);
        assert!(fits(&known) && !fits(&new), "{entry}");
        assert_ne!(Signature::of(&id, &known), Signature::of(&id, &new));
    }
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
