//! A communicator's kernels must run one after another, whichever streams they are on.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::device::{Event, Gpu, Stream};
use crate::Result;

/// Eager launches are ordered among themselves, and so are the launches of one capture. Between
/// graphs the caller keeps order, and the kernels report a breach.
pub(super) struct Order {
    last_eager: Event,
    last_stream: Option<u64>,
    used_streams: HashSet<u64>,
    last_captured: Event,
    last_capture: Option<u64>,
    junction: Event,
}

impl Order {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        Ok(Self {
            last_eager: Event::new(gpu)?,
            last_stream: None,
            used_streams: HashSet::new(),
            last_captured: Event::new(gpu)?,
            last_capture: None,
            junction: Event::new(gpu)?,
        })
    }

    /// Runs `launch` so that its work follows what came before.
    pub fn in_turn<T>(&mut self, stream: &Stream, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut _alone = None;
        let (event, must_wait) = match stream.capture()? {
            Some(capture) => {
                (&self.last_captured, self.last_capture.replace(capture) == Some(capture))
            }
            None => {
                let id = stream.id()?;
                let is_same = id.is_some() && std::mem::replace(&mut self.last_stream, id) == id;
                if !is_same && id.is_some_and(|id| self.is_first_use(id)) {
                    _alone = launch_alone();
                }
                (&self.last_eager, !is_same)
            }
        };
        if must_wait {
            stream.wait_for(event)?;
        }
        let launched = launch()?;
        // Now, because the stream may no longer exist when the next call needs the event.
        stream.record(event).map(|()| launched)
    }

    /// Waits for the work that is on `stream`, and fails if that faults. The wait is
    /// bounded, since that work may need this thread.
    pub fn await_work_on(&mut self, stream: &Stream, patience: Duration) -> Result<()> {
        if stream.capture()?.is_some() {
            return Ok(());
        }
        stream.record(&self.junction)?;
        let until = Instant::now() + patience;
        while !self.junction.has_happened()? && Instant::now() < until {
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }

    /// Makes what comes next on `later` wait for all that is on `earlier` now.
    pub fn follow(&mut self, later: &Stream, earlier: &Stream) -> Result<()> {
        earlier.record(&self.junction)?;
        later.wait_for(&self.junction)
    }

    fn is_first_use(&mut self, stream: u64) -> bool {
        if self.used_streams.len() >= 1024 {
            self.used_streams.clear();
        }
        self.used_streams.insert(stream)
    }

    pub fn wait_for_eager_work(&self) -> Result<()> {
        self.last_eager.synchronize()
    }
}

/// When two threads make the first launches on their streams at the same moment, the driver can
/// queue one behind the other, and kernels that wait for each other then deadlock. So first
/// launches take turns. The wait is bounded, since the holder's stream could be full.
fn launch_alone() -> Option<MutexGuard<'static, ()>> {
    static FIRST_LAUNCH: Mutex<()> = Mutex::new(());
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(1) {
        match FIRST_LAUNCH.try_lock() {
            Ok(turn) => return Some(turn),
            Err(_) => std::thread::yield_now(),
        }
    }
    None
}
