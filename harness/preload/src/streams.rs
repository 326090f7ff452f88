//! Finds out which calls their streams have finished, through events that follow them.
//!
//! An event costs several times as much as the rest of a call's recording, so not every call gets
//! one. The choice depends only on the call's position, and so is the same in every run.

use std::ffi::{CStr, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use crate::hook::OK;
use crate::layout::State;
use crate::loader::{self, Address};
use crate::notes::Notes;

/// This many launches of a communicator each get an event. A group is one launch.
const FIRST_LAUNCHES: u64 = 256;
const LATER_INTERVAL: u64 = 64;
/// More than can be unfinished at once.
const MAX_EVENTS: usize = 320;
/// CUDA and HIP have the same values.
const DISABLE_TIMING: c_uint = 2;
const NOT_READY: c_int = 600;
const RELAXED_CAPTURE: c_int = 2;
/// The handles up to this one name a default stream, of whichever GPU is current.
const PER_THREAD_STREAM: usize = 2;

/// The functions of CUDA's driver, or of HIP.
pub struct Driver {
    is_hip: bool,
    create_event: unsafe extern "C" fn(*mut Address, c_uint) -> c_int,
    destroy_event: unsafe extern "C" fn(Address) -> c_int,
    record_event: unsafe extern "C" fn(Address, usize) -> c_int,
    query_event: unsafe extern "C" fn(Address) -> c_int,
    query_stream: unsafe extern "C" fn(usize) -> c_int,
    is_capturing: unsafe extern "C" fn(usize, *mut c_int) -> c_int,
    exchange_capture_mode: unsafe extern "C" fn(*mut c_int) -> c_int,
    get_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    /// CUDA only.
    contexts: Option<Contexts>,
}

struct Contexts {
    current: unsafe extern "C" fn(*mut usize) -> c_int,
    set_current: unsafe extern "C" fn(usize) -> c_int,
    of_stream: unsafe extern "C" fn(usize, *mut usize) -> c_int,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Uses only a driver that the process has loaded already.
    pub fn find() {
        if DRIVER.get().is_none() {
            Self::load(false).or_else(|| Self::load(true)).map(|driver| DRIVER.set(driver));
        }
    }

    fn load(is_hip: bool) -> Option<Self> {
        let library = if is_hip { "libamdhip64.so" } else { "libcuda.so" };
        let find =
            |cuda: &CStr, hip: &CStr| loader::next(if is_hip { hip } else { cuda }, &[library]);
        macro_rules! function {
            ($cuda:literal, $hip:literal) => {{
                let found = Some(find($cuda, $hip)).filter(|found| !found.is_null());
                // SAFETY: each field has the signature of its two functions, with handles as words.
                found.map(|found| unsafe { std::mem::transmute_copy(&found) })
            }};
        }
        Some(Self {
            is_hip,
            create_event: function!(c"cuEventCreate", c"hipEventCreateWithFlags")?,
            destroy_event: function!(c"cuEventDestroy_v2", c"hipEventDestroy")?,
            record_event: function!(c"cuEventRecord", c"hipEventRecord")?,
            query_event: function!(c"cuEventQuery", c"hipEventQuery")?,
            query_stream: function!(c"cuStreamQuery", c"hipStreamQuery")?,
            is_capturing: function!(c"cuStreamIsCapturing", c"hipStreamIsCapturing")?,
            exchange_capture_mode: function!(
                c"cuThreadExchangeStreamCaptureMode",
                c"hipThreadExchangeStreamCaptureMode"
            )?,
            get_device: function!(c"cuCtxGetDevice", c"hipGetDevice")?,
            contexts: (|| {
                Some(Contexts {
                    current: function!(c"cuCtxGetCurrent", c"")?,
                    set_current: function!(c"cuCtxSetCurrent", c"")?,
                    of_stream: function!(c"cuStreamGetCtx", c"")?,
                })
            })(),
        })
    }

    /// The calling thread's GPU.
    fn device(&self) -> Option<u32> {
        let mut device = 0;
        // SAFETY: `device` is a live integer.
        (unsafe { (self.get_device)(&mut device) } == OK).then_some(device as u32)
    }

    /// Whether events may be queried while the test goes on. HIP fails a capture if an earlier
    /// event of the capturing stream is queried.
    pub fn can_poll() -> bool {
        DRIVER.get().is_some_and(|driver| !driver.is_hip)
    }

    /// Without the relaxed mode, a query would fail another thread's capture.
    fn query(&self, query: impl FnOnce() -> c_int) -> Option<State> {
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: `mode` is a live integer.
        let mut exchange = || unsafe { (self.exchange_capture_mode)(&mut mode) };
        let status = (exchange() == OK).then(query)?;
        exchange();
        match status {
            OK => Some(State::Finished),
            NOT_READY => Some(State::Unfinished),
            _ => None,
        }
    }

    /// Events must be of their stream's context, which need not be the current one. Returns that
    /// context, or 0.
    fn create_events(&self, events: &[Event], stream: usize) -> usize {
        let (mut current, mut own) = (0, 0);
        // SAFETY: the library has just used `stream`, and the outputs are live.
        unsafe {
            let is_current = self.contexts.as_ref().is_none_or(|contexts| {
                (contexts.current)(&mut current) == OK
                    && (contexts.of_stream)(stream, &mut own) == OK
                    && (own == current || (contexts.set_current)(own) == OK)
            });
            for event in events.iter().filter(|_| is_current) {
                let mut handle = null_mut();
                (self.create_event)(&mut handle, DISABLE_TIMING);
                event.handle.store(handle, Ordering::Release);
            }
            if let Some(contexts) = self.contexts.as_ref().filter(|_| is_current && own != current)
            {
                (contexts.set_current)(current);
            }
        }
        own
    }
}

#[derive(Default)]
struct Event {
    handle: AtomicPtr<std::ffi::c_void>,
    /// The call that it follows, or 0 once that has finished.
    sequence: AtomicU64,
}

/// The events of one communicator.
pub struct Events {
    /// Its GPU, once the library has named it.
    pub device: OnceLock<u32>,
    /// The CUDA context of its events, or 0. They are all made at once, since making one between
    /// two launches takes ten times as long.
    context: OnceLock<usize>,
    launches: AtomicU64,
    ring: Box<[Event]>,
    /// Whether the events are destroyed. A query holds the lock, and nothing ever waits for it.
    is_closed: Mutex<bool>,
}

impl Events {
    pub fn new() -> Self {
        let ring = (0..MAX_EVENTS).map(|_| Event::default()).collect();
        let (device, context, launches, is_closed) = Default::default();
        Self { device, context, launches, ring, is_closed }
    }

    /// Called when the library has launched the call. Returns the call's state.
    pub fn follow(&self, sequence: u64, stream: usize) -> State {
        let launch = self.launches.load(Ordering::Relaxed);
        self.launches.store(launch + 1, Ordering::Relaxed);
        let index = match launch.checked_sub(FIRST_LAUNCHES) {
            None => launch,
            Some(later) if later % LATER_INTERVAL == 0 => FIRST_LAUNCHES + later / LATER_INTERVAL,
            Some(_) => return State::Launched,
        };
        let Some(driver) = DRIVER.get() else { return State::Launched };
        let needs_own_gpu = driver.is_hip || stream <= PER_THREAD_STREAM;
        if needs_own_gpu
            && driver.device().is_none_or(|current| self.device.get() != Some(&current))
        {
            return State::Launched;
        }
        let (event, mut capture) = (&self.ring[index as usize % MAX_EVENTS], 0);
        // SAFETY: the library has just used `stream`, and the event lives until the communicator's
        // destruction, which no call may overlap.
        unsafe {
            match (driver.is_capturing)(stream, &mut capture) {
                OK if capture == 0 => {}
                OK => return State::Captured,
                _ => return State::Launched,
            }
            self.context.get_or_init(|| driver.create_events(&self.ring, stream));
            let handle = event.handle.load(Ordering::Relaxed);
            event.sequence.store(0, Ordering::Release);
            if !handle.is_null() && (driver.record_event)(handle, stream) == OK {
                event.sequence.store(sequence, Ordering::Release);
            }
        }
        State::Launched
    }

    /// Notes what the events say. Returns how many calls were found to have finished.
    pub fn poll(&self, notes: &Notes) -> usize {
        let (Some(driver), Ok(is_closed)) = (DRIVER.get(), self.is_closed.try_lock()) else {
            return 0;
        };
        let mut finished = 0;
        for event in self.ring.iter().filter(|_| !*is_closed) {
            let sequence @ 1.. = event.sequence.load(Ordering::Acquire) else { continue };
            let handle = event.handle.load(Ordering::Acquire);
            // SAFETY: the lock keeps the event from being destroyed.
            let state = driver.query(|| unsafe { (driver.query_event)(handle) });
            let next = if state == Some(State::Unfinished) { sequence } else { 0 };
            // The event may meanwhile follow a later call.
            let swap = event.sequence.compare_exchange(
                sequence,
                next,
                Ordering::AcqRel,
                Ordering::Relaxed,
            );
            if let (Ok(_), Some(state)) = (swap, state) {
                notes.set_state(sequence, state);
                finished += usize::from(state == State::Finished);
            }
        }
        finished
    }

    /// Only for a test that is about to be killed: this fails a capture, and the program may have
    /// destroyed the stream.
    pub fn query_stream(&self, stream: usize) -> Option<State> {
        let driver = DRIVER.get().filter(|_| stream != PER_THREAD_STREAM)?;
        // SAFETY: the context is the communicator's, which is open, and so is almost any stream
        // that it has used. Otherwise the process is lost a moment early.
        unsafe {
            if stream < PER_THREAD_STREAM {
                let context = self.context.get().copied().filter(|it| *it != 0)?;
                ((driver.contexts.as_ref()?.set_current)(context) == OK).then_some(())?;
            }
            driver.query(|| (driver.query_stream)(stream))
        }
    }

    /// While another thread queries the events, they are left to the end of the process.
    pub fn destroy(&self) {
        let (Some(driver), Ok(mut is_closed)) = (DRIVER.get(), self.is_closed.try_lock()) else {
            return;
        };
        *is_closed = true;
        let handles = self.ring.iter().map(|event| event.handle.swap(null_mut(), Ordering::AcqRel));
        for handle in handles.filter(|handle| !handle.is_null()) {
            // SAFETY: the driver made the event, and it was taken out of the ring.
            unsafe { (driver.destroy_event)(handle) };
        }
    }
}
