use proptest::prelude::*;

use super::*;

fn id() -> TestId {
    TestId::new("Ring", "test_own_name")
}

/// Whether the entries that `update --add` writes for `listed` name each error of `later`.
fn excuses(listed: &Failure, later: &Failure) -> bool {
    let written = Errors::of(listed).all.into_iter().map(|error| expression(&id(), &error));
    let entries = regex::RegexSet::new(written).unwrap();
    let errors = Errors::of(later);
    (0..errors.all.len()).all(|at| errors.statements(at).any(|text| entries.is_match(&text)))
}

fn signature(kind: Kind, message: &str, text: &str) -> String {
    let failure = Failure::new(kind, message, text);
    assert!(excuses(&failure, &failure), "{message}\n{text}");
    Signature::of(&id(), &failure).text
}

fn failure(message: impl AsRef<str>, text: impl AsRef<str>) -> Arc<Failure> {
    Failure::new(Kind::Failure, message, text)
}

fn log(text: &str) -> Arc<Failure> {
    failure("Failed", text)
}

fn rank(number: u32, error: &str) -> String {
    format!(
        "Process {number} exited with error code 10 and exception:\nTraceback (most recent call last):\n  \
         File \"t.py\", line 3, in run\n    check()\n{error}\n\nTo execute this test, run it\n\n"
    )
}

#[test]
fn what_changes_between_runs_goes() {
    // Each line is an error and its signature.
    let cases = r"
        rank 12 and [rank3] and local_rank=0 lost => rank <n> and [rank<n>] and local_rank=<n> lost
        ranks 0, 2, 3 never came => ranks <n> never came
        pid 4711 wrote to 0x7f3a9c001000, code 0x1f => pid <n> wrote to <address>, code 0x1f
        no '/tmp/tmpab_3x/store' in /build/.tmpQ1/a => no '<tmp>' in <tmp>
        no /tmp/pytest-of-me/pytest-3/t0/ring.xml => no <folder>/ring.xml
        after 300.05 seconds, or 1m 30s, at 2026-12-25 10:00:01.5 => after <time>, or <time>, at <time>
        refused by 10.0.0.7:29500 on cuda:1 => refused by <address> on cuda:<n>
        at node7:811:902 [3] in init.cc:1412 => at <rank> in init.cc:<n>
        WorkNCCL(SeqNum=7, Timeout(ms)=600000) => WorkNCCL(SeqNum=<n>, Timeout(ms)=<n>)
        wanted 1.50 GiB, off by 0.00312 => wanted <size>, off by <n>
        test_own_name is not test_own_name_2 => <test> is not test_own_name_2
        to 10.0.0.1<41321>, [10.0.0.1]:213 or (node-3, 29501) => to <address>, <address> or (<address>)
        to [fe80::1]:29500, peer 10.0.0.1<41321> or peer a.example<4132> => to <address>, peer <address> or peer <address>
        closed by peer [127.0.0.1]:36252 or peer [::1]:4018 => closed by peer <address> or peer <address>
        gpu-a1: rank 3@cn0412 on host alpha => <host>: rank <n>@<host> on host <host>
        '2018-02-13T23:08:32Z' != '1h 5m' after 3s => '2018-02-13T23:08:32Z' != '1h 5m' after <time>
        https://a.org/b/c is not tcp://n7:29500 => https://a.org/b/c is not tcp://<address>
        [gpu-a1] no room on host memory => [<host>] no room on host memory
        test-12: no k_9f8e7d6c5b4a3928.bin => test-12: no k_<id>.bin
        float128: <Mock id='140234567891234'> => float128: <Mock id='<address>'>
        ring[4242]: [a7:77   :0] late => ring[<n>]: <rank> late
        Tue Mar  5 10:00:01 2024, 2024/03/05 10:00:01 or 1712345678.1 => <time>, <time> or <time>
        E0312 10:01:02.123456  4242 a.cc:8] late => <time> a.cc:<n>] late
        job 48113 on gpu-b12.example.org, host=alpha, node07 => job <n> on <host>, host=<host>, <host>
        wrong on float32, on fp8, on sm_90 and on layer1 => wrong on float32, on fp8, on sm_90 and on layer1
        node1: Test NCCL failure on CUDA device 1b000 => <host>: Test NCCL failure on CUDA device <n>
        0 bytes is free, 3.06 MiB is free, 4 bytes read => <size> is free, <size> is free, 4 bytes read
        0x3f800000 == 0x3f800001 in /app/tmpl/x.so => 0x3f800000 == 0x3f800001 in <folder>/x.so
        '<test_a.Comm...7f3a9c001000>' or <C at 0x7f...1000> => '<test_a.Comm<address>' or <C at <address>>
        /home/me/a/t.c:4: main: bad => <folder>/t.c:<n>: main: bad
        /home/me/my copy/t.c:4: main: bad => <folder>/t.c:<n>: main: bad
        /tmp/x/t.c:4: main: bad => <folder>/t.c:<n>: main: bad
        src/a/t.c:4 cannot open /etc/a/t.h => src/a/t.c:<n> cannot open /etc/a/t.h
        got '\x1b[0m' and '\033[1;31m' => got '\x1b[0m' and '\033[1;31m'
        '2.10' != '2.4', exit code 10, 3 != 4 => '2.10' != '2.4', exit code 10, 3 != 4
    ";
    for case in cases.trim().lines() {
        let (error, masked) = case.trim().split_once(" => ").unwrap();
        assert_eq!(signature(Kind::Failure, error, ""), masked);
    }
}

#[test]
fn a_long_cause_is_masked_before_it_is_cut() {
    let error = |dir: &str, end| failure(format!("no /{dir}/a/x.so: {end}"), "");
    let [short, long] = ["a".to_owned(), "b/".repeat(200) + "c"];
    assert!(excuses(&error(&long, "denied"), &error(&short, "denied")));
    assert!(!excuses(&error(&long, "denied"), &error(&long, "not ELF")));
    assert!(signature(Kind::Failure, &"é".repeat(5000), "").ends_with("é..."));
}

#[test]
fn each_ranks_own_error_stands_for_its_wrappers() {
    let nccl = "torch.distributed.DistBackendError: NCCL error in: a.cpp:9, unhandled cuda error\n\
                ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'";
    let (reset, sum) = ("RuntimeError: Connection reset by peer", "AssertionError: wrong sum");
    for (ranks, cause) in [
        (rank(0, sum), sum),
        (rank(0, sum) + &rank(1, sum), sum),
        (rank(0, reset) + &rank(1, sum), sum),
        (rank(0, sum) + &rank(1, reset), sum),
        (rank(0, "KeyError: 1") + &rank(1, sum), "AssertionError: wrong sum | KeyError: 1"),
        (rank(0, reset), reset),
        (rank(0, nccl), "Cuda failure 'out of memory'"),
    ] {
        let message = format!("RuntimeError: {ranks}");
        let text: String = message.lines().map(|line| format!("E   {line}\n")).collect();
        assert_eq!(signature(Kind::Failure, &message, &format!("t.py:1: in join\n{text}")), cause);
        assert_eq!(signature(Kind::Failure, "", &format!("t.py:1: in join\n{text}")), cause);
        assert_eq!(signature(Kind::Failure, &message, ""), cause);
    }
}

#[test]
fn a_log_gives_the_tests_own_errors() {
    let torchrun = "[rank1]: Traceback (most recent call last):\n[rank0]: Traceback (most recent call last):\n\
                    [rank1]:   File \"a.py\"\n[rank0]:   File \"a.py\"\n[rank1]: KeyError: 'x'\n[rank0]: OSError: Broken pipe\n\
                    Traceback (most recent call last):\n  File \"run.py\"\ntorch.errors.ChildFailedError:\n";
    let numpy = "Traceback (most recent call last):\n  File \"a.py\"\nAssertionError: \nArrays are not equal\n\n(shapes (2,), (3,) mismatch)";
    for (text, cause) in [
        (
            "# size errors\nstep 1: 0 errors\nrank 2: wrong sum at 5\nFAILED\nbye\n",
            "rank <n>: wrong sum at 5",
        ),
        (
            "ring 2.4.1: ABORT_ON_ERROR=1\nerror handling: on\nusing --abort-on-error\nthe sum is 3",
            "the sum is 3",
        ),
        (
            "warning: failed to load a plug-in\nERROR: ld.so: a.so cannot be preloaded: ignored.\nerror: late",
            "error: late",
        ),
        (
            "error: late\nrank 2: connection reset by peer\nfatal: aborting\nerror: no fp8",
            "error: late | error: no fp8",
        ),
        ("[1,0]<stderr>:error: late\n[1,1]<stderr>:error: late", "error: late"),
        (
            "[pass] Bad XML [XML_ERROR_PARSING]\n[fail] SetText [1.5][1.500]\nPass 521, Fail 1",
            "[fail] SetText [1.5][1.500]",
        ),
        (
            "t.c:4:a:PASS\nt.c:5:b:FAIL: Not as expected.\n2 Tests 1 Failures 0 Ignored",
            "t.c:<n>:b:FAIL: Not as expected.",
        ),
        ("checking fp8\n", "checking fp8"),
        (torchrun, "KeyError: 'x'"),
        (numpy, "AssertionError: Arrays are not equal; (shapes (2,), (3,) mismatch)"),
    ] {
        assert_eq!(signature(Kind::Failure, "Failed", text), cause);
    }
    assert_eq!(signature(Kind::Failure, "Failed with exit code 3", ""), "Failed with exit code 3");
    assert_eq!(signature(Kind::Failure, "Failed with exit code 3", "error: late"), "error: late");
}

#[test]
fn a_crash_or_a_hang_does_not_hide_an_error() {
    let exception = "Traceback (most recent call last):\n  File \"a.py\"\nKeyError: 'x'\n";
    let dump = "Fatal Python error: Segmentation fault\n\nCurrent thread 0x00007f (most recent call first):\n  File \"a.py\", line 1 in f\n";
    let killed = "the process was killed by SIGSEGV without a result";
    let (timeout, aborted) = ("timed out after 3s", "Subprocess aborted");
    for (kind, message, text, cause) in [
        (Kind::Timeout, timeout, "step 1\nstep 2", "timed out after <time>"),
        (Kind::Timeout, timeout, exception, "KeyError: 'x' | timed out after <time>"),
        (Kind::Crash, "SEGFAULT", "step 1", "SEGFAULT"),
        (Kind::Crash, killed, &format!("{exception}{dump}"), &format!("KeyError: 'x' | {killed}")),
        (
            Kind::Crash,
            aborted,
            "terminate called after throwing an instance of 'E'\n  what():  link down\n",
            "terminate called after throwing an instance of 'E'; what():  link down",
        ),
        (Kind::Crash, aborted, "the ring has a gap\n", "Subprocess aborted; the ring has a gap"),
    ] {
        assert_eq!(signature(kind, message, text), cause);
    }
    let [after_error, alone] =
        [exception, ""].map(|text| Failure::new(Kind::Crash, "SEGFAULT", text));
    assert!(!excuses(&after_error, &alone) && !excuses(&alone, &after_error));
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
    let scalars =
        |got| format!("AssertionError: Scalars are not equal!\n\nExpected 0 but got {got}.\n");
    let tensors = |absolute, relative| {
        format!(
            "AssertionError: Tensor-likes are not close!\n\nMismatched elements: 2 / 64 (3.1%)\n\
             Greatest absolute difference: {absolute} at index (7,) (up to 1e-05 allowed)\n\
             Greatest relative difference: {relative} at index (7,) (up to 1e-05 allowed)"
        )
    };
    let leak = |function| {
        format!(
            "==7==ERROR: LeakSanitizer: detected memory leaks\n    #0 0x7f00aa in malloc\n    #1 0x5500bb in {function} a.c:3\nSUMMARY: 8 byte(s)"
        )
    };
    let many = |got| (0..20).map(|at| format!("wrong at {at}: got {got}\n")).collect::<String>();
    let raised = |error, code| failure(error, format!("{code}\nE   {error}"));
    let bare = |code| raised("AssertionError", code);
    let not_true = |code| raised("AssertionError: False is not true", code);
    let setup = |error| Failure::new(Kind::Error, format!("failed on setup with \"{error}\""), "");
    let compared = |absolute, relative| failure(tensors(absolute, relative), "");
    let unequal = |what| failure(format!("AssertionError: \n{what} are not equal"), "");
    assert!(!excuses(&compared("0.024", "0.0013"), &compared("1.0", "0.045")));
    for (known, new) in [
        (bare(">   assert a"), bare("    assert a\n>   assert b")),
        (not_true(">   t.assertTrue(a)"), not_true(">   t.assertTrue(b)")),
        (log(""), log("error: data corruption")),
        (log(""), failure("wrong", "")),
        (failure("", ""), failure("wrong", "wrong")),
        (failure("assert 0.30000004 == 0.3", ""), failure("assert nan == 0.3", "")),
        (failure("took 5s", ""), failure("took the wrong branch", "")),
        (setup("KeyError: 1"), setup("KeyError: 12")),
        (failure(gtest("size", 1), ""), failure(gtest("buffer_size", 1), "")),
        (failure(gtest("result", 1), ""), failure(gtest("result", 2), "")),
        (failure("", unwrap("a.rs")), failure("", unwrap("b.rs"))),
        (failure("", group("KeyError: 1")), failure("", group("OSError: 1"))),
        (
            failure(format!("{}Expected exit code 0 but got 1", scalars(1)), ""),
            failure(scalars(1), ""),
        ),
        (failure(scalars(1), ""), failure(scalars(2), "")),
        (compared("0.00244140625", "0.0043"), compared("3.14159274", "0.75")),
        (compared("3.14159274", "0.75"), compared("inf", "inf")),
        (unequal("Arrays"), unequal("Items")),
        (log("NCCL WARN no IB\nerror: late"), log("NCCL WARN no IB\nerror: wrong")),
        (log("running\n"), log("running\nthe sum is 3\n")),
        (log(&many(1)), log(&many(2))),
        (compared("1.0", "1.0"), failure(tensors("1.0", "1.0").replace("64", "8"), "")),
        (log(&leak("open_ring")), log(&leak("open_tree"))),
        (log("error: late"), log("error: late\nerror: the flag was ignored")),
        (log("error: status=12\n"), log("error: status=12\nerror: status=4\n")),
    ] {
        assert!(excuses(&known, &known) && !excuses(&known, &new), "{known:?}");
        assert_ne!(Signature::of(&id(), &known), Signature::of(&id(), &new));
    }
}

#[test]
fn a_complaint_that_the_test_went_on_from_does_not_excuse_its_last_words() {
    let after = |words| log(&format!("could not open the tuner\n{words}\n"));
    assert!(!excuses(&after("the ring has a gap"), &after("the tree has a loop")));
    assert!(excuses(
        &after("the ring has a gap"),
        &after("a new line\nthe ring has a gap\nand one more")
    ));
}

#[test]
fn an_error_that_the_test_goes_on_from_excuses_no_cause_in_plain_words() {
    let after = |words| log(&format!("step 1\nERROR: no plug-in\nstep 2\n{words}\n"));
    let (gap, no_fp8) = (after("a gap in ring a7"), after("error: no fp8"));
    assert!(excuses(&gap, &after("a gap in ring b12")) && excuses(&no_fp8, &after("step 3")));
    for listed in [gap, no_fp8] {
        assert!(!excuses(&listed, &after("the tree has a loop")));
    }
}

#[test]
fn a_doctest_is_known_by_its_example_and_what_that_gave() {
    let doctest = |line: u32, end: &str| {
        let text = format!("{line} Raises an error:\n{} >>> dash('a_b')\n{end}", line + 1);
        failure(&text, &text)
    };
    let gave = |line, got| {
        let end =
            format!("Expected:\n    'a-b'\nGot:\n    {got}\n\n/a/b.py:{line}: DocTestFailure");
        doctest(line, &end)
    };
    assert!(excuses(&gave(178, "'a--b'"), &gave(300, "'a--b'")));
    assert!(!excuses(&gave(178, "'a--b'"), &gave(178, "''")));
    let raised = "UNEXPECTED EXCEPTION: KeyError(1)\nTraceback (most recent call last):\n  File \"a\"\nKeyError: 1\n/a/b.py:1: UnexpectedException";
    let signature = Signature::of(&id(), &doctest(100, raised)).text;
    assert_eq!(signature, ">>> dash('a_b'); UNEXPECTED EXCEPTION: KeyError(1)");
}

#[test]
fn an_entry_fits_a_run_of_a_test_and_ctests_own_xml() {
    let exited = |code| failure(format!("Failed with exit code {code}"), "a gap");
    let timeout = |message| Failure::new(Kind::Timeout, message, "");
    for (ours, theirs) in
        [(exited(2), log("a gap")), (timeout("timed out after 1m 5s"), timeout("Timeout"))]
    {
        assert!(excuses(&ours, &theirs) && excuses(&theirs, &ours));
    }
    assert!(!excuses(&exited(2), &exited(3)));
}

#[test]
fn the_order_of_a_set_is_no_part_of_a_cause() {
    let sets = |a, b| {
        let message =
            format!("assert {{{a}, {b}}} == set()\n\nExtra items in the left set:\n{a}\n{b}");
        failure(message, "")
    };
    assert!(excuses(&sets("'x'", "'y'"), &sets("'y'", "'x'")));
    assert!(!excuses(&sets("'x'", "'y'"), &sets("'x'", "'z'")));
}

#[test]
fn a_long_decimal_keeps_about_its_size() {
    let got = |value| failure(format!("got {value}"), "");
    assert!(excuses(&got("9.99981"), &got("10.0002")) && excuses(&got("0.31415"), &got("-0.5")));
    assert!(
        !excuses(&got("0.30012"), &got("917.30012")) && !excuses(&got("0.30012"), &got("1.0e+30"))
    );
}

#[test]
fn a_rank_that_aborts_is_the_cause_of_its_peers_errors() {
    let after = |lost: &str, log_tail: &str| {
        let message = format!("RuntimeError: {}", rank(0, lost));
        let text: String = message.lines().map(|line| format!("E   {line}\n")).collect();
        let mut failed = failure(message, text);
        add_output(&mut failed, || format!("{log_tail}\nSIGABRT(6), PID: 7, Thread 7:\n"));
        failed
    };
    let closed = "RuntimeError: [/a/pair.cc:547] Connection closed by peer [127.0.0.1]:20166";
    let reset =
        "RuntimeError: [/a/pair.cc:538] Read error [127.0.0.1]:33: Connection reset by peer";
    let known = after(closed, "the queue is full");
    assert_eq!(Signature::of(&id(), &known).text, "the queue is full");
    assert!(excuses(&known, &after(reset, "the queue is full")));
    assert!(!excuses(&known, &after(closed, "the ring has a gap")));
    assert!(excuses(&after(closed, ""), &after(reset, "")));
}

#[test]
fn an_entry_holds_whether_or_not_pytest_cuts_its_explanation_short() {
    let explained = |end: &str| {
        let lines = "\n  - a\n  ? ^\n  + b\n  ? ^\n  - c\n  ? ^";
        failure(format!("assert 'b' == 'a'{lines}\n{end}"), "")
    };
    let [cut, whole] =
        ["  + d...\n\n  ...Full output truncated", "  + d\n  - e\n  + f"].map(explained);
    assert!(excuses(&cut, &whole) && excuses(&whole, &cut));
    let named = failure(format!("AssertionError: {}", cut.message), "");
    assert!(excuses(&named, &whole) && excuses(&whole, &named));
}

#[test]
fn a_shortened_log_keeps_each_error() {
    let steps: String = (0..300).map(|at| format!("step {at}: 0 errors é\n")).collect();
    let errors = [
        "step 7: 3 errors",
        "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\n    assert a\nAssertionError",
        "thread 't' panicked at a.rs:1:2:\nno link\n",
        "[ RUN      ] Ring.Sums\na.cc:1: Failure\nValue of: joined\n  Actual: false\nExpected: true\n[  FAILED  ] Ring.Sums",
    ];
    let whole = errors.map(|error| format!("{steps}{error}\n")).concat() + &steps;
    let mut short = whole.clone();
    for tail in [5000, 100] {
        shorten(&mut short, 0, tail);
        assert!(short.len() < tail + 1000, "{short}");
        assert_eq!(Signature::of(&id(), &log(&short)), Signature::of(&id(), &log(&whole)));
    }
    let word = |at: u32| format!("{at:b}").replace('0', "o").replace('1', "i");
    let mut flood: String = (0..6000).map(|at| format!("error: late in {}\n", word(at))).collect();
    shorten(&mut flood, 0, 100);
    assert!(flood.contains(TOO_MUCH));
}

#[test]
fn a_listed_slowdown_may_grow_only_so_far() {
    let slower = |percent: f64| failure(format!("slower than the baseline by {percent:.1}%"), "");
    for listed in [3.0, 14.2, 60.0, 70.0, 260.0, 900.0] {
        let most = (1.5 * listed + 10.0f64).floor();
        for (later, is_known) in
            [(0.5, true), (most, true), (most + 1.0, false), (10.0 * most, false)]
        {
            assert_eq!(excuses(&slower(listed), &slower(later)), is_known, "{listed} {later}");
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn an_entry_fits_its_cause_on_any_rank_and_no_other(words in "[g-z(.*\\[\\\\é ]{1,20}", numbers: [(u16, u32); 2]) {
        let [first, second] = numbers.map(|(rank, address)| format!("Error: rank {rank} at {address:#012x} says <{words}>"));
        prop_assert_eq!(Signature::of(&id(), &failure(&first, "")), Signature::of(&id(), &failure(&second, "")));
        prop_assert!(excuses(&failure(&first, ""), &failure(&second, "")));
        for other in [second.replace('<', "<a"), format!("Os{second}"), second + " too"] {
            prop_assert!(!excuses(&failure(&first, ""), &failure(&other, "")));
        }
    }

    #[test]
    fn any_failure_is_excused_by_its_own_entries(
        lines in prop::collection::vec(prop::sample::select(table::samples().chain([
            "", "E   KeyError: 'é'", "E", "Traceback (most recent call last):", "  File \"/a/b/é.py\"", "/tmp/é/é.c:1 at é", "[rank1]: é",
        ]).collect::<Vec<_>>()), 0..8),
        in_message in 0..3usize,
        kind in prop::sample::select(vec![Kind::Failure, Kind::Error, Kind::Crash, Kind::Timeout]),
    ) {
        let (message, text) = lines.split_at(in_message.min(lines.len()));
        signature(kind, &message.join("\n"), &text.join("\n"));
    }
}
