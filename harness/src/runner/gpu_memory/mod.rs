//! Tests that share a GPU share its memory. A test starts only when there is room for what it used
//! before, and one that runs out beside others can wait until it is alone.

mod ledger;
mod shortage;

use std::process::Command;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use ledger::Demand;
pub use shortage::Shortage;

use super::gpu::nvml::{self, Sample};
use crate::supervisor::{Log, Process, THIS_PROGRAM, Watcher, cancel, find_ancestor};
use crate::sync::Locked;
use harness_triage::model::Results;
use ledger::Ledger;

/// How long tests wait for the first sample.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct GpuMemory {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    /// Set by the first sample, or when it is clear that none will come.
    is_ready: bool,
    is_closed: bool,
}

/// A thread's leave to run a test. It ends when this is dropped.
pub struct Admission<'a> {
    memory: &'a GpuMemory,
    thread: usize,
    demand: Demand,
}

/// Ends the measuring, even after a panic.
struct Closer<'a>(&'a GpuMemory);

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.is_closed = true);
    }
}

/// Feeds the probe's lines to the ledger.
struct Samples<'a>(&'a GpuMemory, Vec<u8>);

impl Watcher for Samples<'_> {
    fn see(&mut self, output: &[u8]) {
        self.1.extend_from_slice(output);
        let complete = memchr::memrchr(b'\n', &self.1).map_or(0, |end| end + 1);
        let lines = Vec::from_iter(self.1.drain(..complete));
        for sample in lines.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice::<Sample>)
        {
            self.0.change(|state| {
                state.ledger.add_sample(&sample, find_ancestor);
                state.is_ready = true;
            });
        }
    }
}

impl GpuMemory {
    /// If the `gpus` cannot be measured, no test waits for room.
    pub fn while_measuring<T>(&self, gpus: &[String], work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            scope.spawn(|| self.measure(gpus));
            let _closer = Closer(self);
            work()
        })
    }

    fn measure(&self, gpus: &[String]) {
        let (mut command, started) = (Command::new(THIS_PROGRAM), Instant::now());
        command.arg(nvml::COMMAND).args(gpus);
        if let Ok(mut probe) =
            Process::start(&command, Log::new("/dev/null".into()), Samples(self, Vec::new()))
        {
            while !self.state.locked().is_closed
                && matches!(probe.poll(Instant::now() + POLL_INTERVAL, None), Ok(None))
            {
                self.state.locked().is_ready |= started.elapsed() > STARTUP_TIMEOUT;
            }
        }
        self.change(|state| {
            state.ledger.forget_samples();
            state.is_ready = true;
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.locked());
        self.changed.notify_all();
        result
    }

    /// Tells of a test of `group` that has used this much, in an earlier run.
    pub fn learn(&self, group: usize, bytes: u64) {
        self.state.locked().ledger.learn(group, bytes);
    }

    /// Waits until there is room, or the run is cancelled. `end_worker` is called if the thread's
    /// idle worker holds memory that another test needs.
    pub fn admit(&self, thread: usize, demand: Demand, end_worker: impl FnOnce()) -> Admission<'_> {
        self.wait_for_turn(self.state.locked(), thread, demand, end_worker);
        Admission { memory: self, thread, demand }
    }

    fn wait_for_turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        thread: usize,
        demand: Demand,
        end_worker: impl FnOnce(),
    ) {
        let mut end_worker = Some(end_worker);
        state.ledger.enqueue(thread, demand);
        self.changed.notify_all();
        while !((state.is_ready || !demand.is_on_gpu) && state.ledger.may_start(thread))
            && cancel::reason().is_none()
        {
            if let Some(end_worker) = end_worker.take_if(|_| state.ledger.must_end_worker(thread)) {
                drop(state);
                end_worker();
                self.change(|state| state.ledger.note_worker_ended(thread));
                state = self.state.locked();
            } else {
                state = self
                    .changed
                    .wait_timeout(state, POLL_INTERVAL)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
        }
        state.ledger.start(thread);
        self.changed.notify_all();
    }
}

impl Admission<'_> {
    /// From now on, the descendants of this supervisor count as the thread's.
    pub fn track(&self, supervisor: i32) {
        self.memory.state.locked().ledger.track(self.thread, supervisor);
    }

    /// The most that the test has used, if that was measured.
    pub fn peak(&self) -> Option<u64> {
        self.memory.state.locked().ledger.usage(self.thread).peak
    }

    /// Whether the attempt that gave `results` and `log` may have failed for other tests' memory.
    pub fn shortage(&self, results: &Results, log: &std::path::Path) -> Option<Shortage> {
        let usage = self.memory.state.locked().ledger.usage(self.thread);
        let shortage = Shortage::of(results, log, usage);
        if shortage == Some(Shortage::Stated) {
            self.memory.state.locked().ledger.note_full();
        }
        shortage
    }

    /// Waits until no other test runs. None starts until this admission ends.
    pub fn wait_until_alone(&self, end_worker: impl FnOnce()) {
        let mut state = self.memory.state.locked();
        state.ledger.end(self.thread, false);
        self.memory.wait_for_turn(
            state,
            self.thread,
            Demand { is_alone: true, ..self.demand },
            end_worker,
        );
    }

    /// A test that was skipped says nothing of what its suite's other tests need.
    pub fn end(self, has_run: bool) {
        self.memory.change(|state| state.ledger.end(self.thread, has_run));
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.memory.change(|state| state.ledger.end(self.thread, false));
    }
}
