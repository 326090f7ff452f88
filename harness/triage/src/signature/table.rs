//! Classifies the lines that frameworks and launchers print. The first matching row decides.

use std::sync::{LazyLock, OnceLock};

use regex::bytes::{Regex, RegexBuilder};
use regex_automata::util::syntax;
use regex_automata::{Input, PatternSet, meta};

use Extent::{Through, Until, While, WhileAndMessage};
use Role::{Complaint, Count, Error, Exit, FollowOn, Generic, Heading, Progress, Signal};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Marked as an error.
    Error,
    /// Contains words that suggest an error. A banner can contain them too.
    Complaint,
    /// A process died of a signal that no launcher sends.
    Signal,
    /// What a rank prints when another has failed. It counts only if there is no other error.
    FollowOn,
    /// An exit code or an abort. It counts only if the test names no error.
    Exit,
    /// A count of errors. It counts only if the test names none of them.
    Count,
    /// Names the test to which the next errors belong.
    Heading,
    /// Ordinary output of a healthy test.
    Progress,
    /// Text that is the same for every failure.
    Generic,
}

/// The lines after a row's first that belong to it.
#[derive(Clone, Copy)]
pub enum Extent {
    Line,
    While(&'static str),
    /// Without the line that matches.
    Until(&'static str),
    Through(&'static str),
    /// Like `While`, and then the one line that a test may add.
    WhileAndMessage(&'static str),
}

pub struct Row {
    pub role: Role,
    /// An ASCII regular expression. If it has a group, only that group is the cause.
    pattern: &'static str,
    pub extent: Extent,
    /// Which of the further lines belong to the cause, if not all.
    keeps: Option<&'static str>,
    /// A line as it was printed.
    #[cfg_attr(not(test), expect(dead_code))]
    sample: &'static str,
}

const fn row(role: Role, pattern: &'static str, sample: &'static str) -> Row {
    Row { role, pattern, extent: Extent::Line, keeps: None, sample }
}

impl Row {
    const fn and(self, extent: Extent) -> Self {
        Self { extent, ..self }
    }

    const fn keeping(self, lines: &'static str) -> Self {
        Self { keeps: Some(lines), ..self }
    }
}

/// One of `words`, and not a part of a name, a path or an option.
macro_rules! word {
    ($($words:literal),+) => {
        concat!(r#"(?i)(?:^|[ :(\[,'"*<]|\.\.)(?:"#, $($words,)+ r#")(?:$|[ :,;()\]!'"*>]|\.+(?: |$))"#)
    };
}

const DASHES: Extent = Through(r"^-{20,}$");

#[rustfmt::skip]
static ROWS: &[Row] = &[
    // The harness
    row(Exit, r"^(?:Failed with exit code \d+|the process (?:exited with code \d+|was killed by SIGABRT)(?: without a result)?)$", "Failed with exit code 3"),
    row(Generic, r"^(?:\[harness\] The test's state before it was killed:$|Python stacks of process |Where each process was:$)", "Where each process was:").and(While("")),
    row(Error, r"^(?:The output must (?:not )?match /|It passed, and has WILL_FAIL$|\[harness\] too much output)", "The output must match /done/"),
    row(Generic, r"^(?:\[harness\] |This was \S|collection failure$|internal error$)", "[harness] 4096 bytes are left out here"),

    // Open MPI
    row(Generic, r"^(?:Primary job +terminated normally|\w+ has exited due to process rank|WARNING: (?:There was an error initializing an OpenFabrics|No preset parameters|Open MPI ))", "Primary job  terminated normally, but 1 process returned").and(DASHES),
    row(Generic, r"^\w+ detected that one or more processes exited with non-zero status", "mpirun detected that one or more processes exited with non-zero status, thus causing").and(Until(r"Exit code:|^-{20,}$")),
    row(Exit, r"^Process name: \S+ +(Exit code: +\d+)", "Process name: [prterun-a7-4242@1,0] Exit code:    1"),
    row(Exit, r"^MPI_ABORT was invoked on rank \d+()", "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD").and(DASHES).keeping(r"(?i)error ?code"),
    row(Exit, r"^\w+ noticed that process rank \d+ .* exited on (signal (?:6|9|15) .*)", "mpirun noticed that process rank 0 with PID 0 on node a7 exited on signal 6 (Aborted)."),
    row(Generic, r"^\w+ noticed that process rank \d+ .* exited on$", "prterun noticed that process rank 1 with PID 4242 on node a7 exited on"),
    row(Exit, r"^signal (?:6|9|15) \(", "signal 6 (Aborted)."),
    row(Signal, r"(?:^|^\w+ noticed that process rank \d+ .* exited on )(signal \d+ \(.*)", "mpirun noticed that process rank 1 with PID 0 on node a7 exited on signal 11 (Segmentation fault)."),
    row(Error, r"^(?:\[[\w.-]+:\d+\] )?\*\*\* (An error occurred in MPI_\w+|MPI_ERR_\w+: .*)", "[a7:04242] *** MPI_ERR_TRUNCATE: message truncated"),
    row(Generic, r"^\[[\w.-]+:\d+\] (?:\*\*\* |Signal|Failing at address|\[ ?\d+\] |\d+ more process|Set MCA parameter|PMIX ERROR|Read -1, expected )", "[a7:04242] *** Process received signal ***"),
    row(Generic, r"(?:ORTE|PRTE|OPAL)_ERROR_LOG: .*show_help", "[a7:04242] [[3016,0],0] ORTE_ERROR_LOG: Out of resource in file ../../../orte/util/show_help.c at line 507"),
    row(Generic, r"^(?:\*\*\* (?:Process received signal|End of error message|MPI_ERRORS_ARE_FATAL|and potentially)|Signal(?: code)?: .*\(-?\d+\)$|Failing at address)", "Signal code: Address not mapped (1)"),

    // MPICH and Intel MPI
    row(Exit, r"^= +(KILLED BY SIGNAL: (?:6|9|15) .*|EXIT (?:CODE|STATUS): \d+)", "=   EXIT CODE: 1"),
    row(Signal, r"^= +(KILLED BY SIGNAL: .*)", "=   KILLED BY SIGNAL: 11 (Segmentation fault)"),
    row(Exit, r"^YOUR APPLICATION TERMINATED WITH THE EXIT STRING: ((?:Aborted|Killed|Terminated|Hangup).*)", "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Aborted (signal 6)"),
    row(Signal, r"^YOUR APPLICATION TERMINATED WITH THE EXIT STRING: (.*)", "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Segmentation fault (signal 11)"),
    row(Exit, r"application called (MPI_Abort\(.*\)) - process \d+", "Abort(1) on node 2 (rank 2 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 1) - process 2"),
    row(Generic, r"^(?:= +(?:BAD TERMINATION|PID \d+|RANK \d+|CLEANING UP|YOU CAN IGNORE)|This typically refers to a problem|Please see the FAQ page|\[(?:proxy:[\d:]+|mpiexec)@\S+\] )", "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES"),

    // Slurm
    row(Generic, r"^srun: error: \S+ tasks? [\d,-]+: (?:Terminated|Force Terminated)", "srun: error: a7: tasks 0,2-3: Terminated"),
    row(Exit, r"^srun: error: \S+ tasks? [\d,-]+: (Exited with exit code \d+|Aborted|Killed)", "srun: error: a7: task 1: Exited with exit code 1"),
    row(Signal, r"^srun: error: \S+ tasks? [\d,-]+: ([^(]*[^( ])", "srun: error: a7: task 1: Segmentation fault (core dumped)"),
    row(Error, r"error: \*\*\* (?:STEP|JOB) .* (DUE TO TIME LIMIT|DUE TO NODE FAILURE|DUE TO PREEMPTION)", "slurmstepd: error: *** STEP 48.0 ON a7 CANCELLED AT 2026-03-02T04:10:07 DUE TO TIME LIMIT ***"),
    row(Generic, r"error: (?:\*\*\* (?:STEP|JOB) |Detected \d+ oom.kill| ?mpi/pmix)|^srun: (?:[A-Z]|job \d+|launch/)", "slurmstepd: error: *** STEP 48.0 ON a7 CANCELLED AT 2026-03-02T04:10:07 ***"),

    // PBS, PALS and DeepSpeed
    row(Error, r"^=>> (PBS: job killed: \w+)", "=>> PBS: job killed: walltime 3620 exceeded limit 3600"),
    row(Generic, r"^\S+: rank \d+ died from signal 15$", "x1000c0s0b0n1: rank 5 died from signal 15"),
    row(Exit, r"^\S+: rank \d+ (exited with code \d+|died from signal [69]\b)", "x1000c0s0b0n0: rank 3 exited with code 1"),
    row(Signal, r"^\S+: rank \d+ (died from signal \d+)", "x1000c0s0b0n0: rank 3 died from signal 11 and dumped core"),
    row(Exit, r"sigkill_handler\] .* (exits with return code = (?:\d+|-6|-9|-15))$", "[ERROR] [launch.py:322:sigkill_handler] ['python3', 't.py'] exits with return code = 1"),

    // torchrun, and PyTorch's tests
    row(Exit, r"\bfailed \((exitcode: (?:\d+|-6|-9|-15))\) local_rank", "E1229 10:00:01.5 42 api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 43) of binary: python"),
    row(Signal, r"\bfailed \((exitcode: -\d+)\) local_rank", "E1229 10:00:01.5 42 api.py:874] failed (exitcode: -11) local_rank: 0 (pid: 43) of binary: python"),
    row(Exit, r"^[\w.]*SignalException: Process \d+ (got signal: 15)$", "torch.distributed.elastic.multiprocessing.api.SignalException: Process 43 got signal: 15"),
    row(Generic, r"^[\w.]*ChildFailedError:|^\S+ FAILED$|^(?:Failures|Root Cause \(first observed failure\)):$|<NO_OTHER_FAILURES>|^\[\d+\]:$|^(?:time|host|rank|exitcode|traceback) +: |^error_file: ", "exitcode  : 1 (pid: 43)"),
    row(Exit, r"^(Expected (?:zero )?exit code (?:\d+ )?but got (?:\d+|-6|-9|-15))\b", "Expected exit code 0 but got -6 for pid: 15287"),
    row(Signal, r"^(Expected (?:zero )?exit code (?:\d+ )?but got -\d+)", "Expected exit code 0 but got -11 for pid: 15287"),
    row(Exit, r"^[\w.]*ProcessExitedException: process \d+ (terminated with (?:exit code \d+|signal SIG(?:ABRT|KILL|TERM)))", "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with exit code 1"),
    row(Generic, r"\] (?:Caught exception: ?$| ?exiting process \d+ with exit code)|^(?:Process \S+:|Exception in thread \S+.*:|Exception ignored in.*)$|^(?:AssertionError: )?(?:Scalars|Tensor-likes) are not '?(?:equal|close)'?!$", "AssertionError: Scalars are not equal!"),
    row(Exit, r"^(SIGABRT)\(6\), PID: \d+, Thread ", "SIGABRT(6), PID: 17886, Thread 17886:"),
    row(Signal, r"^(SIG[A-Z]+)\(\d+\), PID: \d+, Thread ", "SIGSEGV(11), PID: 17886, Thread 17886:"),
    row(Generic, r"^<omitting python frames>$|^E\d{4} [^\]]*\](?:$| To execute this test| +python | This message can be suppressed)|\] gpuGetDeviceCount failed with code", "E1229 20:45:32.135000 17876 common_distributed.py:952] To execute this test, run the following from the base repo dir:"),
    row(Generic, r"^To execute this test, run the following", "To execute this test, run the following from the base repo dir:").and(Through("PYTORCH_PRINT_REPRO_ON_FAILURE")),
    row(Generic, r"^(?:Exception raised from \S+ at |frame #\d+: |#\d+ +\S+ (?:in|from) |C\+\+ CapturedTraceback:|CUDA kernel errors might be|For debugging consider passing|Compile with `TORCH_USE|Search for `cudaError)", "frame #0: c10::Error::Error() + 0x96"),
    row(FollowOn, concat!(
        r"Watchdog caught collective operation timeout|failure detected by watchdog|Stack trace of the failed collective|Some NCCL operations have failed",
        r"|dump signal|signal dumping|we are taking the entire process down|Timed out waiting \d+ms for (?:recv|send)|wait timeout after \d+ms",
        r"|failed to pass monitoredBarrier|Application timeout caused pair closure|[Ff]ailed to recv, got 0 bytes",
    ), "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE)"),

    // NCCL, RCCL, nccl-tests, Gloo, and peers of any kind
    row(Generic, r"^\.\. \S+ pid \d+: Test failure|^# Avg bus bandwidth", ".. a7 pid 41233: Test failure common.cu:915"),
    row(Progress, r"^(?:\[[^\]]*\] )?\S+:\d+:\d+ \[\d+\] (?:\S+ )?[NR]CCL (?:INFO|TRACE|CALL)", "a7:811:902 [3] NCCL INFO Failed to open libibverbs.so[.1]"),
    row(FollowOn, concat!(
        r"(?i)connection (?:was )?(?:reset|closed|aborted|lost) by|connection closed|broken pipe|remote process exit|ncclRemoteError",
        r"|communicator (?:was |has been |is )?(?:aborted|revoked)|Got completion .*(?:status=(?:\w+\()?|error )(?:5|12)\b|Connect to \S+ (?:returned 111|failed : Connection refused)",
        r"|lost (?:the |its |a )?(?:connection|contact|peer|rank \d)|(?:peer|rank \d+|process \d+)(?: \d+)? (?:has |was |is )?(?:died|dead|gone|exited|ended|aborted|killed|lost|disconnected|hung up|closed the)",
        r"|(?:another|a) (?:rank|process|peer) (?:has )?(?:failed|died|exited|aborted)|aborted by (?:a |another )?(?:peer|rank)",
    ), "RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:21712"),
    row(Error, r"^\S+: (Test (?:NCCL|CUDA|HIP|MPI) failure .*)", "a7: Test NCCL failure common.cu:1119 'unhandled cuda error'"),
    row(Error, r"^# (Out of bounds values) : [1-9]", "# Out of bounds values : 12 FAILED"),
    row(Complaint, r"\b([NR]CCL WARN .*)", "a7:811:902 [3] init.cc:1412 NCCL WARN Cuda failure 'out of memory'"),

    // GoogleTest
    row(Error, r"^(?:unknown file|\S+:\d+): Failure()$", "/src/ring.cc:5: Failure").and(WhileAndMessage(
        r"^(?:  +\S| Error msg:|Expected|Actual|Value of:|The difference between|The abs_error|Which is|With diff:|@@ |[-+ ]\S|Failed$|Death test:|\[  DEATH   \]|Google Test trace:|\S+:\d+: [^F])| evaluates to ",
    )),
    row(Heading, r"^\[ RUN +\] (\S+)", "[ RUN      ] Ring.Sums"),
    row(Generic, r"^\[ *(?:OK|PASSED|FAILED|SKIPPED|DISABLED|=+|-+) *\]|^\d+ FAILED TESTS?$|^Running main\(\) from|^Note: |^YOU HAVE \d+ DISABLED|^(?:unknown file|[^ :]+\.[a-z]+:\d+)$", "[  FAILED  ] Ring.Sums (0 ms)"),

    // doctest and Catch2
    row(Error, r"^(?:\S+[:(]\d+\)?: (?:FATAL )?ERROR: )?((?:CHECK|REQUIRE)\w*\( .* \) (?:is NOT correct|THREW|threw|did NOT).*)", "CHECK( joined() ) is NOT correct!").and(While(r"^ +\S")),
    row(Error, r"^\S+:\d+: FAILED:()$", "queue.cpp:10: FAILED:").and(Until("^$")),
    row(Generic, r"^(?:\[doctest\] |TEST CASE: |test cases: |assertions: |Randomness seeded to|\S+\.(?:c|cc|cpp|cu|h|hpp)[:(]\d+\)?:$)", "[doctest] Status: FAILURE!"),

    // Rust
    row(Error, r"^thread '.*' (?:\(\d+\) )?panicked at \S+:\d+:\d+:?()$", "thread 'sums' (9773) panicked at src/lib.rs:4:26:").and(Until(r"^(?:$|note: |stack backtrace:|thread '|test |failures:|FAILED$)")),
    row(Error, r"^thread '.*' (?:\(\d+\) )?(panicked at '.*|has overflowed its stack)", "thread 'sums' has overflowed its stack"),
    row(Generic, r"^stack backtrace:$", "stack backtrace:").and(While(r"^ |^$")),
    row(Generic, r"^(?:running \d+ tests?$|test .* \.\.\.(?: |$)|test result: |---- .* stdout ----$|note: (?:run with|Some details)|error: (?:aborting due to|\w*test failed, to rerun)|Test executable failed|Couldn't compile the test|std(?:out|err):$)", "test result: FAILED. 0 passed; 1 failed"),
    row(Generic, r"^failures:$", "failures:").and(While(r"^    \S")),

    // pytest, unittest and Python
    row(Generic, r"^=+ (?:FAILURES|ERRORS) =+$", "=== FAILURES ===").and(Until(r"^=+ .* in [\d.]+s|^-+ Captured ")),
    row(Heading, r"^(?:FAIL|ERROR): (\w+) \(\S+\)$", "FAIL: test_get (test_store.Store.test_get)"),
    row(Generic, r"^(?:=+ .* =+|_+ .* _+|-+ Captured .* -+|(?:FAILED|ERROR) \S+::.*|FAILED \(\w+=.*|Ran \d+ tests? in .*|.*\[ *\d+%\]|\d+ failed.* in [\d.]+s.*|Extension modules: .*)$", "FAILED (failures=1)"),
    row(Exit, r"^[\w.]*CalledProcessError: Command .* (?:returned non-zero exit status|died with <Signals\.SIG(?:ABRT|KILL|TERM))", "subprocess.CalledProcessError: Command '['./ring']' returned non-zero exit status 1."),
    row(Exit, r"^Fatal Python error: Aborted", "Fatal Python error: Aborted").and(While(r"^(?:$|  |(?:Current t|T)hread 0x)")).keeping("^$"),
    row(Signal, r"^Fatal Python error: ", "Fatal Python error: Segmentation fault").and(While(r"^(?:$|  |(?:Current t|T)hread 0x)")).keeping("^$"),

    // C, C++ and sanitizers
    row(Error, r"^(?:==\d+== ?)?ERROR: (LeakSanitizer: detected memory leaks)", "==42==ERROR: LeakSanitizer: detected memory leaks").and(Through("^SUMMARY: ")).keeping("^#1 "),
    row(Error, r"^(?:==\d+== ?)?(?:ERROR|WARNING): (\w+Sanitizer: [a-zA-Z -]*?)(?: on | \(|:|$)", "==42==ERROR: AddressSanitizer: heap-use-after-free on address 0x6020000000f0").and(Through("^SUMMARY: ")).keeping(r"^SUMMARY: \w+: [a-zA-Z]"),
    row(Generic, r"^Shadow bytes around", "Shadow bytes around the buggy address:").and(Through("ABORTING$")),
    row(Error, r"^terminate called after throwing an instance of ", "terminate called after throwing an instance of 'std::runtime_error'"),
    row(Error, r"^(?:what\(\): |terminate called without|(?:free|malloc|realloc|munmap_chunk)\(\): |double free|corrupted (?:size|double)|\*\*\* (?:stack smashing|buffer overflow))", "what():  link down"),
    row(Error, r"\S+:\d+: .*Assertion .* failed", "ring: ring.c:4: main: Assertion `size > 0' failed."),
    row(Exit, r"^(?:\S+: line \d+: +\d+ )?(Aborted|Killed|Terminated)(?: +\(core dumped\).*|  .*)?$", "Aborted (core dumped)"),
    row(Signal, r"^(?:\S+: line \d+: +\d+ )?(Segmentation fault|Bus error|Floating point exception|Illegal instruction)(?: +\(core dumped\).*|  .*)?$", "run.sh: line 3: 4242 Segmentation fault      (core dumped) ./ring"),

    // CTest, lit, Bazel, nextest and make
    row(Exit, r"(?i)^(?:# error: )?(?:(?:command |test |process )?(?:failed|exited|aborted|terminated) with )?(?:exit|error|return) ?(?:code|status|value):? +-?\d+\.?$|^Subprocess aborted$|^process aborted with signal 6 ", "exited with error code 1"),
    row(Generic, r"^(?:Failed test dependencies: .*|Command Output \(std\w+\):|# RUN: at line \d+|RUN: at line .*|# executed command: .*|# \.---.*|# note: command had no output.*|Script:|Generated test\.log .*|exec \$\{PAGER.*|Executing tests from //.*|g?make(?:\[\d+\])?: \*\*\* .*)$", "# executed command: ring-check all_reduce"),
    row(Error, r"^(?:\.\.\.\s*)?\[This part of the test output was removed", "[This part of the test output was removed since it exceeds the threshold of 307200 bytes.]"),

    // glog and Go
    row(Error, r"^(?:F\d{4,8} [\d:.]+ +\d+ \S+\] )(.*)", "F0312 10:01:02.123456  4242 ring.cc:88] Check failed: ok"),
    row(Generic, r"^(?:\*\*\* Check failure stack trace|@ +(?:0x[0-9a-f]+|\(nil\)) |FAIL +\S+ +[\d.]+s$|=== (?:RUN|PAUSE|CONT) |--- (?:PASS|SKIP): )", "*** Check failure stack trace: ***"),
    row(Heading, r"^--- FAIL: (\S+)", "--- FAIL: TestSum (0.01s)"),

    // Java and JavaScript
    row(Generic, r"^(?:at \S.*(?:[:(]\d+\)?|\((?:Native Method|Unknown Source|<anonymous>)\))|\.\.\. \d+ more)$", "at shop.OrderTest.total(OrderTest.java:8)"),

    // Unity, TAP and other runners that print a line for each check
    row(Progress, r"(?i)^(?:\[ *(?:pass(?:ed)?|ok|skip(?:ped)?) *\]|ok \d|(?:pass(?:ed)?|ok|skip(?:ped)?):|\xe2\x9c[\x93\x94] )|:\d+:\S+:(?:PASS$|IGNORE)", "[pass] Bad XML [XML_ERROR_PARSING][XML_ERROR_PARSING]"),
    row(Error, r"(?i)^(?:\[ *fail(?:ed)? *\]|\xe2\x9c[\x95-\x98]) +\S|:\d+:\S+:FAIL", "tests/parse.c:45:parses_strings:FAIL: Expected 'a' Was 'b'. Not as expected."),
    row(Count, r"(?i)^\W*(?:(?:\d+ (?:tests?|pass(?:ed)?|fail(?:ed|ures?)?|errors?|ignored|skipped)|(?:pass(?:ed)?|fail(?:ed|ures?)?|skipped|total)[ :=]+\d+)\W*){2,}$", "6 Tests 2 Failures 0 Ignored"),

    // Any test
    row(Count, r"(?i)^\W*(?:(?:found|total(?: of)?|there were|failed with) )?[1-9]\d* (?:(?:out )?of \d+ )?(?:(?:tests?|checks?|assertions?|cases?)(?:\(s\))? failed|errors?|failures?|mismatches)(?: (?:found|in total|detected))?\W*$|^(?:total )?(?:errors|failures|mismatches) ?[:=] ?[1-9]\d*$|^\d+ passed, \d+ failed", " Found 12 errors"),
    row(Generic, concat!(
        r"(?i)^(?:\W*(?:error|fatal|result|status)\W+)?[^\w\x80-\xff]*(?:the |some )?(?:tests?|checks?|assertions?|cases?|run|test case)?(?:\(s\))? ?",
        r"(?:has |have )?(?:fail(?:ed|ures?)?|errors?|exception|false|true|abort(?:ing|ed)?|exiting|giving up)?[^\w\x80-\xff]*$",
    ), "Some tests FAILED!"),
    row(Generic, r"^[\d .,:e+/%|-]+$", "1024   256   12.5   0.08"),
    row(Progress, r"(?i)cannot be preloaded.*: ignored|^\W*(?:got |caught )?(?:an |the )?expected (?:error|failure|exception)s?:", "ERROR: ld.so: object 'a.so' cannot be preloaded: ignored."),
    row(Progress, r"(?i)^(?:[\d\[(][\w\])(\[ :.,+/-]*? )?(?:[\w.-]+: )?(?:[\[<(] ?(?:info|debug|trace|notice|warn(?:ing)?) ?[\]>)]|(?:info|debug|trace|notice|note|hint|warn(?:ing)?) ?[:|-])|(?-i:^\[?[IWV]\d{3,8} \d|^(?:[\d\[][\d\] :.,TZ-]* )?(?:INFO|DEBUG|TRACE|WARN(?:ING)?) |:\d+: \w*[Ww]arning: )", "[W1226 11:30:57.952 socket.cpp:755] The client socket has failed to connect"),
    row(Error, r"(?:^|[ \[(<])(?:(?i:error|fatal|panic|critical)(?:\[\w+\])? ?[:\]>]|(?:FAIL|FAILED|FAILURE)[:\]]|(?:ERROR|FATAL) |[\w.]*(?:Error|Exception): )|^not ok \d", "error: unsupported datatype fp8"),
    row(Progress, word!(r"ignored|ignoring|falling back|fall(?:ing)? ?back to|using (?:the )?defaults?|retrying|will retry|continuing|(?:fail(?:ed|s)|threw|raised|rejected|aborted|died),? as expected"), "could not open the tuner, using the default"),
    row(Progress, concat!(
        r"(?i)[:=] ?(?:on|off|yes|no|enabled|disabled)$|(?-i:^(?:[\w.-]+:? ){0,3}(?:[A-Z][A-Z0-9_]+=\S*,? ?)+$)|^[\w+-]+(?: version:?)? v?\d+\.\d+\.\d+(?:$|[ +,(-]|: [^a-z])",
        r"|^[^:]*(?::[^:]*)?\b(?:0|no|zero|without) (?:errors?|fail\w*|mismatch\w*|wrong|leaks?)\b[^1-9]*$|^[^1-9]*(?:error|fail|mismatch|wrong)\w*(?: \w+)? ?[:=] ?0\b[^1-9]*$|[ .:](?:ok|passed|done)\.?$",
    ), "libring 2.4.1: RING_ABORT_ON_ERROR=1"),
    row(Complaint, word!(
        r"failed|fails|(?-i:FAIL)|mismatch(?:ed|es)?|wrong|incorrect|corrupt\w*|differs?|out of (?:\w+ )?(?:memory|range|bounds|resources|order)|(?:ran|running) out",
        r"|expected.* (?:got|but|actual|found|was|received)|(?:is|was|got|are) .*(?:expected|instead of|should be|want(?:ed)?)|[1-9]\d* (?:errors?|failures?)|timed out|!=|not (?:equal|close)"
    ), "mismatch at element 7: expected 36, got 35"),
    row(Progress, concat!(
        r"(?i)^\W*(?:(?:rank|process|thread|worker) ?\d+\W+)?(?:(?:check|runn|test|us|start|load|initiali[sz]|finali[sz]|clean|sett|creat|build|connect|verify|skipp|shutt|tear|warm)ing\b|(?:done|finished|started|ok|passed|ready|bye)\b)|^#",
        r"|\b(?:on|upon|max|maximum|with)[ -](?:error|failure|assert)s?\b ?(?:$|[,)]|is|enabled)|\b(?:error|failure|exception|abort|assert(?:ion)?)s? (?:handl|check|report|mode|level|inject|recover|toleran|are (?:on|off|enabled)|enabled|disabled)",
    ), "checking error handling"),
    row(Complaint, word!(
        r"errors?|err|failures?|fail|fatal|assert(?:ion)?|exception|abort(?:ed|ing)?|panic(?:ked)?|crash(?:ed)?|segfault|segmentation fault|deadlock\w*|hang|hung|stuck",
        r"|cannot|can't|can not|could not|couldn't|unable|did not|does not|do not|is not|are not|was not|were not|never|not (?:found|supported|implemented|allowed|permitted)|no (?:such|space|route)",
        r"|invalid|illegal|unsupported|unexpected(?:ly)?|unknown|unhandled|bad|missing|refused|denied|lost|overflow\w*|underflow|leak(?:s|ed)?|truncated|misaligned|exceed(?:s|ed)|violat\w+|too (?:many|few|large|small|long|short|slow)|timeout (?:after|waiting|while|in|on|at)|nan",
        r"|(?-i:[a-z]+(?:[A-Z][a-z]+)*Error(?:[A-Z][a-z]+)*|[A-Z]+_ERR(?:OR)?_[A-Z_]+)"
    ), "ringMalloc: cannot map 64 MiB"),
];

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("valid")
}

pub struct CompiledRow {
    pub row: &'static Row,
    first: Regex,
    further: Option<Regex>,
    keeps: Option<Regex>,
}

impl CompiledRow {
    /// Empty if only the further lines tell the cause.
    pub fn cause<'a>(&self, line: &'a str) -> &'a str {
        let group = (self.first.captures_len() > 1).then(|| self.first.captures(line.as_bytes()));
        group.flatten().and_then(|groups| line.get(groups.get(1)?.range())).unwrap_or(line)
    }

    /// Whether the expression of the row's extent matches.
    pub fn is_marker(&self, line: &str) -> bool {
        self.further.as_ref().is_some_and(|marker| marker.is_match(line.as_bytes()))
    }

    pub fn keeps(&self, line: &str) -> bool {
        self.keeps.as_ref().is_none_or(|kept| kept.is_match(line.as_bytes()))
    }
}

fn number_of(line: &str) -> Option<usize> {
    static ALL: LazyLock<meta::Regex> = LazyLock::new(|| {
        let config = meta::Config::new()
            .match_kind(regex_automata::MatchKind::All)
            .which_captures(regex_automata::nfa::thompson::WhichCaptures::None)
            .utf8_empty(false)
            .auto_prefilter(false)
            .hybrid_cache_capacity(16 << 20);
        meta::Builder::new()
            .configure(config)
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .build_many(&ROWS.iter().map(|row| row.pattern).collect::<Vec<_>>())
            .expect("valid")
    });
    let mut fitting = PatternSet::new(ROWS.len());
    ALL.which_overlapping_matches(&Input::new(line), &mut fitting);
    fitting.iter().next().map(|pattern| pattern.as_usize())
}

/// `None` if no row matches.
pub fn role(line: &str) -> Option<Role> {
    number_of(line).map(|number| ROWS[number].role)
}

pub fn find(line: &str) -> Option<&'static CompiledRow> {
    static COMPILED: [OnceLock<CompiledRow>; ROWS.len()] = [const { OnceLock::new() }; ROWS.len()];
    let number = number_of(line)?;
    Some(COMPILED[number].get_or_init(|| {
        let row = &ROWS[number];
        let further = match row.extent {
            Extent::Line => None,
            While(marker) | Until(marker) | Through(marker) | WhileAndMessage(marker) => {
                Some(marker)
            }
        };
        let [further, keeps] = [further, row.keeps].map(|pattern| pattern.map(compile));
        CompiledRow { row, first: compile(row.pattern), further, keeps }
    }))
}

#[cfg(test)]
pub fn samples() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|row| row.sample)
}

#[cfg(test)]
#[test]
fn each_sample_fits_its_own_row_first() {
    for (number, row) in ROWS.iter().enumerate() {
        assert_eq!(number_of(row.sample), Some(number), "{}", row.sample);
        assert!(find(row.sample).is_some());
    }
}
