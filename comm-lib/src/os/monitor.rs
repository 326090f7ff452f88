//! The one thread that does the background work of all communicators of a process. It sleeps until
//! a watched socket is ready, or a step is due.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use super::fork::{CloseOnFork, ForkGeneration, PerProcess};
use super::lock;
use super::thread::BackgroundThread;
use crate::Result;
use crate::types::Context;

const WAKE_TOKEN: u64 = 0;
/// For a step whose sockets the kernel has refused to watch.
const FALLBACK_INTERVAL: Duration = Duration::from_millis(10);

/// It returns the longest pause before its next run, if there is a limit. It must not wait.
type Step = Box<dyn FnMut(&Interest) -> Option<Duration> + Send>;
type SharedStep = Arc<Mutex<Option<Step>>>;

/// A step that the monitor repeats. Dropping it waits for a running step, and ends the thread if no
/// other is left.
pub(crate) struct Watch {
    monitor: Arc<Monitor>,
    token: u64,
    step: SharedStep,
    generation: ForkGeneration,
}

/// Takes the sockets that a step waits for. Each run of the step names them anew.
pub(crate) struct Interest<'a> {
    epoll: &'a OwnedFd,
    token: u64,
    has_failed: Cell<bool>,
}

struct Monitor {
    thread: BackgroundThread,
    shared: Arc<Shared>,
}

struct Shared {
    epoll: CloseOnFork<OwnedFd>,
    wake: CloseOnFork<OwnedFd>,
    schedule: Mutex<Schedule>,
}

#[derive(Default)]
struct Schedule {
    last_token: u64,
    /// Each with its time in `due`.
    steps: HashMap<u64, (SharedStep, Option<Instant>)>,
    due: BTreeSet<(Instant, u64)>,
}

impl Schedule {
    fn run_by(&mut self, token: u64, time: Instant) {
        if let Some((_, due)) = self.steps.get_mut(&token)
            && due.is_none_or(|due| time < due)
        {
            due.replace(time).inspect(|later| _ = self.due.remove(&(*later, token)));
            self.due.insert((time, token));
        }
    }

    fn take_due(&mut self, now: Instant) -> Vec<(u64, SharedStep)> {
        let later = self.due.split_off(&(now, u64::MAX));
        let due = std::mem::replace(&mut self.due, later).into_iter();
        due.filter_map(|(_, token)| {
            let (step, due) = self.steps.get_mut(&token)?;
            *due = None;
            Some((token, step.clone()))
        })
        .collect()
    }
}

impl Interest<'_> {
    /// Runs the step again when `socket` can be read or, with `for_output`, written.
    pub fn add(&self, socket: impl AsFd, for_output: bool) {
        // One-shot, so a socket that the step has closed or given away needs no removal.
        let output = if for_output { EventFlags::OUT } else { EventFlags::empty() };
        let (data, flags) =
            (EventData::new_u64(self.token), EventFlags::IN | EventFlags::ONESHOT | output);
        if epoll::modify(self.epoll, &socket, data, flags).is_err()
            && epoll::add(self.epoll, &socket, data, flags).is_err()
        {
            self.has_failed.set(true);
        }
    }
}

impl Shared {
    fn new() -> std::io::Result<Self> {
        let epoll = CloseOnFork::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let wake = CloseOnFork::open(|| Ok(eventfd(0, flags)?))?;
        epoll::add(&*epoll, &*wake, EventData::new_u64(WAKE_TOKEN), EventFlags::IN)?;
        Ok(Self { epoll, wake, schedule: Mutex::default() })
    }

    fn interrupt(&self) {
        // It fails only if the counter is full, and so wakes the thread already.
        let _ = rustix::io::write(&*self.wake, &1u64.to_ne_bytes());
    }

    fn run_once(&self) {
        let next = lock(&self.schedule).due.first().map(|(time, _)| *time);
        let pause = next.map(|time| time.saturating_duration_since(Instant::now()));
        let (pause, mut events) =
            (pause.and_then(|pause| pause.try_into().ok()), Vec::with_capacity(256));
        // A signal only ends the wait early.
        let _ = epoll::wait(&*self.epoll, spare_capacity(&mut events), pause.as_ref());
        let now = Instant::now();
        for event in events {
            match event.data.u64() {
                WAKE_TOKEN => _ = rustix::io::read(&*self.wake, &mut [0; 8]),
                token => lock(&self.schedule).run_by(token, now),
            }
        }
        let due = lock(&self.schedule).take_due(Instant::now());
        for (token, step) in due {
            let interest = Interest { epoll: &self.epoll, token, has_failed: false.into() };
            let pause = lock(&step).as_mut().and_then(|step| step(&interest));
            if let Some(pause) = interest.has_failed.get().then_some(FALLBACK_INTERVAL).or(pause) {
                lock(&self.schedule).run_by(token, Instant::now() + pause);
            }
        }
    }
}

impl Monitor {
    fn shared() -> Result<Arc<Self>> {
        static MONITOR: PerProcess<Weak<Monitor>> = PerProcess::new();
        let mut known = MONITOR.lock();
        if let Some(monitor) = known.upgrade() {
            return Ok(monitor);
        }
        let shared = Arc::new(Shared::new().context("starting the monitor")?);
        let in_thread = shared.clone();
        let thread = BackgroundThread::start(c"comm-monitor", move || {
            in_thread.run_once();
            Duration::ZERO
        })?;
        let monitor = Arc::new(Self { thread, shared });
        *known = Arc::downgrade(&monitor);
        Ok(monitor)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.thread.request_stop();
        self.shared.interrupt();
    }
}

impl Watch {
    /// The step's first run comes at once.
    pub fn start(step: impl FnMut(&Interest) -> Option<Duration> + Send + 'static) -> Result<Self> {
        let (monitor, step) =
            (Monitor::shared()?, Arc::new(Mutex::new(Some(Box::new(step) as Step))));
        let mut schedule = lock(&monitor.shared.schedule);
        schedule.last_token += 1;
        let token = schedule.last_token;
        schedule.steps.insert(token, (step.clone(), None));
        drop(schedule);
        let watch = Self { monitor, token, step, generation: ForkGeneration::current() };
        watch.wake();
        Ok(watch)
    }

    /// Has the step run soon.
    pub fn wake(&self) {
        lock(&self.monitor.shared.schedule).run_by(self.token, Instant::now());
        self.monitor.shared.interrupt();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child has no monitor, and the parent's may have held the locks.
        if self.generation.is_stale() {
            return std::mem::forget((self.monitor.clone(), self.step.clone()));
        }
        lock(&self.monitor.shared.schedule).steps.remove(&self.token);
        let step = lock(&self.step).take();
        drop(step);
    }
}
