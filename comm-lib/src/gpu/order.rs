//! A communicator's kernels must run one after another, whichever streams and graphs they are in.
//!
//! One event marks the end of its latest work. An eager call waits for that event and records it
//! again. A graph does the same at each launch, with a node before its first call and one after its
//! last.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::device::{Event, Gpu};
use super::stream::{RecordNode, Stream};
use crate::Result;
use crate::os::fork::PerProcess;

pub(super) struct Order {
    gpu: &'static Gpu,
    pub latest_work: Arc<Event>,
    last_stream: Option<u64>,
    used_streams: HashSet<u64>,
    mixes_graphs: bool,
    /// By capture id.
    graphs: HashMap<u64, Graph>,
    fork_join: Event,
}

/// Alive until a graph and all its instances have been destroyed.
pub(super) type GraphLifetime = Weak<()>;

struct Graph {
    lifetime: GraphLifetime,
    last_call: Event,
    end: Option<RecordNode>,
}

impl Order {
    pub fn new(gpu: &'static Gpu, mixes_graphs: bool) -> Result<Self> {
        Ok(Self {
            gpu,
            latest_work: Arc::new(Event::new(gpu)?),
            last_stream: None,
            used_streams: HashSet::new(),
            mixes_graphs,
            graphs: HashMap::new(),
            fork_join: Event::new(gpu)?,
        })
    }

    /// Runs `launch` so that its work follows the communicator's earlier work. The argument of
    /// `launch` is the graph, if the stream is being captured.
    pub fn enqueue<T>(
        &mut self,
        stream: &Stream,
        launch: impl FnOnce(Option<&GraphLifetime>) -> Result<T>,
    ) -> Result<T> {
        if let Some(capture) = stream.capture()? {
            return self.in_graph(capture, stream, launch);
        }
        let id = stream.id()?;
        let is_same = id.is_some() && std::mem::replace(&mut self.last_stream, id) == id;
        let _alone =
            (!is_same && id.is_some_and(|id| self.is_first_use(id))).then(serialize_first_launch);
        if !is_same || self.mixes_graphs && !self.graphs.is_empty() {
            stream.wait_for(&self.latest_work)?;
            if !self.has_graphs() {
                self.forget_ended_graphs();
            }
        }
        let launched = launch(None)?;
        // Recorded now, because the stream may no longer exist when the next call needs the event.
        stream.record(&self.latest_work).map(|()| launched)
    }

    fn in_graph<T>(
        &mut self,
        capture: u64,
        stream: &Stream,
        launch: impl FnOnce(Option<&GraphLifetime>) -> Result<T>,
    ) -> Result<T> {
        match self.graphs.get(&capture) {
            Some(graph) => stream.wait_for(&graph.last_call)?,
            None => {
                self.forget_ended_graphs();
                let end = self.mixes_graphs.then(|| {
                    stream.wait_at_each_launch(&self.latest_work)?;
                    stream.record_at_each_launch(&self.latest_work)
                });
                let graph = Graph {
                    lifetime: stream.graph_lifetime()?,
                    last_call: Event::new(self.gpu)?,
                    end: end.transpose()?,
                };
                self.graphs.insert(capture, graph);
            }
        }
        let graph = self.graphs.get_mut(&capture).expect("it was inserted");
        let launched = launch(Some(&graph.lifetime))?;
        graph.end.iter_mut().try_for_each(|end| end.depend_on(stream))?;
        stream.record(&graph.last_call).map(|()| launched)
    }

    /// A graph lives until its launches have ended, so an ended graph has no work left to wait for.
    fn forget_ended_graphs(&mut self) {
        self.graphs.retain(|_, graph| graph.lifetime.strong_count() > 0);
    }

    pub fn has_graphs(&self) -> bool {
        self.graphs.values().any(|graph| graph.lifetime.strong_count() > 0)
    }

    /// Whether none of the communicator's kernels is running or queued.
    pub fn is_idle(&self) -> bool {
        (self.mixes_graphs || !self.has_graphs()) && self.latest_work.is_complete().unwrap_or(true)
    }

    /// Waits for the work that is on `stream`, and fails if that faults. The wait is
    /// bounded, since that work may need this thread.
    pub fn await_work_on(&mut self, stream: &Stream, timeout: Duration) -> Result<()> {
        if stream.capture()?.is_some() {
            return Ok(());
        }
        stream.record(&self.fork_join)?;
        let until = Instant::now() + timeout;
        while !self.fork_join.is_complete()? && Instant::now() < until {
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }

    /// Makes what comes next on `later` wait for all that is on `earlier` now.
    pub fn follow(&mut self, later: &Stream, earlier: &Stream) -> Result<()> {
        earlier.record(&self.fork_join)?;
        later.wait_for(&self.fork_join)
    }

    fn is_first_use(&mut self, stream: u64) -> bool {
        if self.used_streams.len() >= 1024 {
            self.used_streams.clear();
        }
        self.used_streams.insert(stream)
    }
}

/// When two threads make the first launches on their streams at the same moment, the driver can put
/// both in one hardware queue, and kernels that wait for each other then deadlock. So first
/// launches are serialised. The wait is bounded, since the lock holder's stream could be full.
fn serialize_first_launch() -> Option<MutexGuard<'static, ()>> {
    static FIRST_LAUNCH: PerProcess<()> = PerProcess::new();
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(1) {
        match FIRST_LAUNCH.mutex().try_lock() {
            Ok(guard) => return Some(guard),
            Err(_) => std::thread::yield_now(),
        }
    }
    None
}
