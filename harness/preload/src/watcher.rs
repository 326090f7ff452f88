//! A thread that keeps the notes' heartbeat, notes which calls have finished, and answers the
//! harness before a kill.

use std::ffi::{CStr, CString, c_char, c_int, c_ulong};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use crate::communicator::Communicator;
use crate::layout::{self, State, communicator::IS_PROGRESSING, header};
use crate::loader::{self, Address};
use crate::recorder::Recorder;
use crate::streams::Driver;

const HEARTBEAT: Duration = Duration::from_millis(50);
/// Each look at the request may ask a file server.
const BEATS_PER_POLL: u64 = 4;
/// A communicator that does nothing for this long counts as stuck.
const OBSERVATION: Duration = Duration::from_millis(250);
const FLIGHT_RECORDER: &str = include_str!("flight_recorder.py");
const SIG_SETMASK: c_int = 2;
const PR_SET_PTRACER: c_int = 0x5961_6d61;

type Signals = [u64; 16];

unsafe extern "C" {
    fn pthread_sigmask(how: c_int, new: &Signals, old: Option<&mut Signals>) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
}

pub fn start(recorder: &'static Recorder) {
    let mut signals = Signals::default();
    // SAFETY: both sets have the size of `sigset_t`. The new thread inherits a mask that leaves
    // all signals to the program's own threads.
    unsafe {
        pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], Some(&mut signals));
        let _ = std::thread::Builder::new().name("call-recorder".into()).spawn(|| watch(recorder));
        pthread_sigmask(SIG_SETMASK, &signals, None);
    }
}

fn watch(recorder: &Recorder) {
    let notes = &recorder.notes;
    let request = notes.path.with_file_name(layout::REQUEST_FILE);
    // Opening the file makes NFS drop what it has cached of it.
    let is_asked =
        || std::fs::File::open(&request).is_ok_and(|mut file| file.read_exact(&mut [0]).is_ok());
    for beat in 1.. {
        std::thread::sleep(HEARTBEAT);
        notes.set(header::HEARTBEAT, notes.milliseconds());
        if beat % BEATS_PER_POLL == 0 && is_last_thread() {
            return;
        } else if beat % BEATS_PER_POLL != 0 || notes.get(header::HAS_ANSWERED) != 0 {
            continue;
        }
        // The driver may be gone once the process has begun to exit.
        if is_asked() {
            answer(recorder);
        } else if Driver::can_poll() && notes.get(header::EXIT_CODE) == 0 {
            recorder.open().for_each(|communicator| _ = communicator.events.poll(notes));
        }
    }
}

/// A program whose `main` has called `pthread_exit` ends with its last thread.
fn is_last_thread() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

fn answer(recorder: &Recorder) {
    let notes = &recorder.notes;
    // SAFETY: this call takes only integers. Under Yama, the harness's debugger is no ancestor.
    unsafe { prctl(PR_SET_PTRACER, c_ulong::MAX, 0, 0, 0) };
    let calls_so_far = |communicator: &'static Communicator| {
        communicator.events.poll(notes);
        (communicator, communicator.call_count())
    };
    let before = Vec::from_iter(recorder.open().map(calls_so_far));
    std::thread::sleep(OBSERVATION);
    notes.set(header::HEARTBEAT, notes.milliseconds());
    for (communicator, calls) in before {
        if communicator.events.poll(notes) > 0 || communicator.call_count() > calls {
            communicator.set(IS_PROGRESSING, 1);
        } else {
            query_streams(communicator);
        }
    }
    notes.flush();
    dump_flight_recorder(recorder);
    notes.set(header::HAS_ANSWERED, 1);
    notes.flush();
}

/// For the latest calls, which no event may follow.
fn query_streams(communicator: &Communicator) {
    for (stream, sequence) in communicator.latest_calls() {
        let notes = communicator.notes;
        let Some(known @ (State::Launched | State::Deferred)) = notes.state(sequence) else {
            continue;
        };
        match communicator.events.query_stream(stream) {
            // An idle stream may not have been given a deferred call yet.
            Some(State::Finished) if known == State::Deferred => {}
            Some(state) => notes.set_state(sequence, state),
            None => {}
        }
    }
}

/// Asks PyTorch through Python, since its other ways need variables that tests set themselves.
fn dump_flight_recorder(recorder: &Recorder) -> Option<()> {
    let file = recorder.notes.path.with_extension(layout::FLIGHT_RECORDER_SUFFIX);
    let script =
        format!("{FLIGHT_RECORDER}\n_harness_dump(bytes({:?}))\n", file.as_os_str().as_bytes());
    let script = CString::new(script).ok()?;
    let find = |name: &CStr| Some(loader::anywhere(name)).filter(|found| !found.is_null());
    // SAFETY: these are the signatures of Python's functions, and the script runs under the GIL.
    unsafe {
        use std::mem::transmute;
        let is_running = transmute::<Address, extern "C" fn() -> c_int>(find(c"Py_IsInitialized")?);
        let lock = transmute::<Address, extern "C" fn() -> c_int>(find(c"PyGILState_Ensure")?);
        let unlock = transmute::<Address, extern "C" fn(c_int)>(find(c"PyGILState_Release")?);
        let run = transmute::<Address, extern "C" fn(*const c_char) -> c_int>(find(
            c"PyRun_SimpleString",
        )?);
        if is_running() != 0 {
            let state = lock();
            run(script.as_ptr());
            unlock(state);
        }
    }
    Some(())
}
