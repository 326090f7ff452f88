//! The GPU back end. A call is kernels on the caller's stream, so no caller's thread waits and
//! graphs replay.

mod compile;
mod compiler;
mod device;
mod driver;
mod graph;
mod images;
mod kernel_set;
mod layout;
mod order;
mod peers;
mod relay;
mod retirement;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::estimate::Medium;
use crate::log::{self, Subsystem, info};
use crate::team::Team;
use crate::thread::Background;
use crate::{Backend, Call, Config, Error, Factor, Result, host};
pub(crate) use device::Memory;
use device::{Event, Gpu, Stream};
use driver::Driver;
pub(crate) use driver::{check_is_built, driver_for};
pub use images::package_kernels;
use order::Order;
use peers::Peers;
use relay::Relay;
use retirement::Holdings;

/// A wait for the GPU yields for this long before it sleeps.
const TIME_TO_YIELD: Duration = Duration::from_millis(2);
/// The driver tells of a graph's end on a thread of its own, a little later.
const TIME_FOR_GRAPHS: Duration = Duration::from_millis(50);

/// The driver queues about 1,000 launches, and then blocks the caller without watching for a failed
/// peer. Above this many, the engine waits for the queue itself before it adds another round.
const MAX_QUEUED_LAUNCHES: usize = 640;

/// 0 if there is an error, which a communicator's start reports.
pub(crate) fn device_count(backend: Backend) -> usize {
    driver_for(backend).ok().flatten().and_then(|driver| driver.device_count().ok()).unwrap_or(0)
}

pub(crate) fn current_ordinal(backend: Backend) -> Option<usize> {
    driver_for(backend).ok()?.filter(|_| device_count(backend) > 0)?.current_ordinal()
}

fn open(driver: &'static dyn Driver, ordinal: Option<usize>) -> Result<&'static Gpu> {
    Gpu::open(driver, ordinal.or_else(|| current_ordinal(driver.backend())).unwrap_or(0))
}

pub(crate) fn allocate(driver: &'static dyn Driver, bytes: usize) -> Result<Memory> {
    Memory::zeroed(open(driver, None)?, bytes)
}

/// Checks what only this back end requires of a call.
#[inline]
pub(crate) fn validate(call: &Call, rank: usize, size: usize) -> Result<()> {
    let (blocks_in, blocks_out) = call.operation.blocks(rank, size);
    let used = |address: usize, blocks: usize| if blocks * call.count > 0 { address } else { 0 };
    let factor = if let Some(Factor::At(address)) = call.factor { address.addr() } else { 0 };
    let addresses = used(call.send.addr(), blocks_in) | used(call.recv.addr(), blocks_out) | factor;
    if call.operation.reduction().is_some() && !addresses.is_multiple_of(call.datatype.size()) {
        return Err(call.invalid(format!("a buffer is not aligned for one {}", call.datatype)));
    }
    Ok(())
}

fn alert_that_stream_is_held(team: &Team, error: &Error) {
    log::alert(format_args!(
        "{team}: {error}. The stream is held until the communicator is aborted or revoked"
    ));
}

fn is_message(call: &&Call) -> bool {
    call.operation.peer().is_some()
}

enum Route {
    /// The ranks' kernels find each other through GPU memory.
    Peers(Box<Peers>),
    /// The data goes through the host back end.
    Relay(Relay),
}

/// How far an engine has come with its calls of a group.
#[derive(Clone, Copy, Default)]
struct Progress {
    call: usize,
    round: usize,
    /// An upper bound on the group's launches that are still in the driver's queue.
    queued: usize,
}

/// What one round of a collective has put on its stream.
struct Round {
    /// An upper bound.
    launches: usize,
    is_last: bool,
}

/// Queues each engine's calls, also after another's error, and returns the first error.
///
/// The ranks of one communicator take turns. The driver queues only so many launches, and one
/// rank's would fill its queue while they wait for the next rank's.
///
/// # Safety
/// As for [`Engine::launch`].
pub(crate) unsafe fn launch_together(work: &[(&Engine, Vec<Call>)]) -> Result<()> {
    let (mut outcome, mut left) = (Ok(()), Vec::from_iter(work));
    while let Some(tag) = left.first().map(|(engine, _)| engine.team.roster.tag) {
        let ranks = left.extract_if(.., |(engine, _)| engine.team.roster.tag == tag);
        let mut ranks: Vec<_> = ranks.map(|rank| (rank, Progress::default())).collect();
        while !ranks.is_empty() {
            ranks.retain_mut(|((engine, calls), progress)| {
                // SAFETY: the caller's promise.
                unsafe { engine.launch_next(calls, progress) }.unwrap_or_else(|error| {
                    outcome = outcome.clone().and(Err(error));
                    false
                })
            });
        }
    }
    outcome
}

pub(crate) struct Engine {
    team: Arc<Team>,
    gpu: &'static Gpu,
    order: Arc<Mutex<Order>>,
    /// The order's, for waits that must not need its lock: a launch may block with it.
    latest_work: Arc<Event>,
    first_wait: Duration,
    is_before_first_call: AtomicBool,
    route: Route,
    _holdings: Holdings,
}

impl Engine {
    pub fn start(
        driver: &'static dyn Driver,
        team: &Arc<Team>,
        host: &host::Engine,
        config: &Config,
    ) -> Result<Self> {
        let gpu = open(driver, config.device)?;
        let order = Order::new(gpu, config.graph_mixing)?;
        let (latest_work, order) = (order.latest_work.clone(), Arc::new(Mutex::new(order)));
        let mut holdings = Holdings::new(team, &order);
        let route = match Peers::start(gpu, team, host, config, &mut holdings)? {
            Some(peers) => Route::Peers(Box::new(peers)),
            None => Route::Relay(Relay::start(gpu, team, config, &mut holdings)?),
        };
        let way = match &route {
            Route::Peers(peers) => peers.way(),
            Route::Relay(_) => "the host",
        };
        info!(
            Subsystem::Init,
            "rank {} on GPU {} reaches its peers via {way}", team.rank, gpu.ordinal
        );
        // No kernel may spin while a peer still allocates or loads: those can wait for it.
        host.exchange(&0u8)?;
        Ok(Self {
            team: team.clone(),
            gpu,
            order,
            latest_work,
            first_wait: config.first_call_wait.min(config.timeout / 4),
            is_before_first_call: (!config.first_call_wait.is_zero()).into(),
            route,
            _holdings: holdings,
        })
    }

    pub fn backend(&self) -> Backend {
        self.gpu.driver.backend()
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.ordinal
    }

    pub fn medium(&self) -> Medium {
        match &self.route {
            Route::Peers(peers) => peers.medium(),
            Route::Relay(_) => Medium::Relay,
        }
    }

    /// The driver's own waits would not return from a stream that a failed call holds.
    fn wait_until(&self, has_ended: impl Fn() -> Result<bool>) -> Result<()> {
        let timer = self.team.start_timer();
        while !has_ended()? {
            match timer.elapsed() < TIME_TO_YIELD {
                true => std::thread::yield_now(),
                false => std::thread::sleep((timer.elapsed() / 64).min(TIME_TO_YIELD)),
            }
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // An error here is a broken context, in which no kernel runs any more.
        self.latest_work.has_happened().unwrap_or(true)
    }

    /// The kernels of an aborted communicator end by themselves.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        self.wait_until(|| match self.is_idle() {
            false if !self.team.was_aborted() => self.check().map(|()| false),
            is_idle => Ok(is_idle),
        })
    }

    /// # Safety
    /// `stream` is a live stream of this GPU.
    pub unsafe fn synchronize(&self, stream: *mut c_void) -> Result<()> {
        let entered = self.gpu.enter()?;
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::new(stream, &entered) };
        self.wait_until(|| stream.is_idle().and_then(|is_idle| self.check().map(|()| is_idle)))
    }

    /// Ends the engine, or leaves it and its team's `monitor` to the graphs that still hold its calls.
    pub fn close(self, monitor: Option<Background>) {
        while self.wait_for_queued_work().is_err() {
            self.team.abort();
            self.release_streams();
        }
        let (team, timer) = (self.team.clone(), self.team.start_timer());
        while self.order().has_graphs() {
            if timer.elapsed() > TIME_FOR_GRAPHS {
                return retirement::keep_for_graphs(self, monitor);
            }
            timer.nap();
        }
        drop((self, monitor));
        retirement::free_after(&team);
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.route {
            Route::Peers(peers) => peers.signals.check(),
            Route::Relay(_) => self.team.check(),
        }
    }

    /// Ends this rank's waiting kernels, and lets their streams go on.
    pub fn release_streams(&self) {
        match &self.route {
            // The flags are shared with the process that this one was forked from.
            _ if self.team.is_a_forked_copy() => {}
            Route::Peers(peers) => peers.signals.release(),
            Route::Relay(relay) => relay.release(),
        }
    }

    /// Two ranks on one stream would wait for each other for ever.
    pub fn check_can_run_beside(
        &self,
        call: &Call,
        other: &Self,
        others_calls: &[Call],
    ) -> Result<()> {
        let is_peer =
            self.team.roster.tag == other.team.roster.tag && std::ptr::eq(self.gpu, other.gpu);
        if is_peer && others_calls.iter().any(|others| others.stream == call.stream) {
            let (first, second) = (other.team.rank, self.team.rank);
            return Err(call.invalid(format!(
                "ranks {first} and {second} share a GPU, so they need separate streams"
            )));
        }
        Ok(())
    }

    fn order(&self) -> MutexGuard<'_, Order> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the collectives of a group in their order, and then its sends and receives together.
    ///
    /// # Safety
    /// As for [`Communicator::submit`](crate::Communicator::submit), with validated calls.
    pub unsafe fn launch(&self, calls: &[Call]) -> Result<()> {
        let mut progress = Progress::default();
        // SAFETY: the caller's promise.
        while unsafe { self.launch_next(calls, &mut progress) }? {}
        Ok(())
    }

    /// Makes a bounded number of launches. Returns whether more may be left.
    unsafe fn launch_next(&self, calls: &[Call], progress: &mut Progress) -> Result<bool> {
        self.check()?;
        if self.is_before_first_call.load(Ordering::Relaxed) {
            // SAFETY: the promise of `launch`'s caller.
            calls.first().map_or(Ok(()), |call| unsafe { self.await_earlier_work(call) })?;
        }
        if progress.queued > MAX_QUEUED_LAUNCHES {
            progress.queued = 0;
            self.wait_for_queued_work()?;
        }
        let collective = (progress.call..calls.len()).find(|index| !is_message(&&calls[*index]));
        // SAFETY: the promise of `launch`'s caller.
        let launched = unsafe {
            match collective {
                None => self.launch_messages(calls).map(|()| false),
                Some(call) => self.launch_collective(&calls[call], progress.round).map(|round| {
                    let queued = progress.queued + round.launches;
                    *progress = match round.is_last {
                        true => Progress { call: call + 1, round: 0, queued },
                        false => Progress { call, round: progress.round + 1, queued },
                    };
                    !round.is_last
                        || progress.call < calls.len()
                        || calls.iter().any(|call| is_message(&call))
                }),
            }
        };
        // The peers' kernels are waiting for one that will not come.
        launched.map_err(|error| self.team.fail(error))
    }

    /// A fault there is the caller's and not the communicator's, so the rank only leaves.
    #[cold]
    unsafe fn await_earlier_work(&self, call: &Call) -> Result<()> {
        self.is_before_first_call.store(false, Ordering::Relaxed);
        let waited = self.gpu.enter().and_then(|entered| {
            // SAFETY: the promise of `launch`'s caller.
            let stream = unsafe { Stream::new(call.stream.unwrap_or_default(), &entered) };
            self.order().await_work_on(&stream, self.first_wait)
        });
        waited.inspect_err(|_| self.team.leave())
    }

    unsafe fn launch_collective(&self, call: &Call, round: usize) -> Result<Round> {
        let (entered, mut order) = (self.gpu.enter()?, self.order());
        // SAFETY: the promise of `launch`'s caller.
        unsafe {
            let stream = Stream::new(call.stream.unwrap_or_default(), &entered);
            order.in_turn(&stream, |is_captured| {
                if let Some(event) = call.launch_event.filter(|_| round == 0) {
                    self.gpu.driver.record(stream.handle, event.addr().get())?;
                }
                let round = match &self.route {
                    Route::Peers(peers) => peers.launch_collective(&stream, call, round)?,
                    Route::Relay(relay) => relay
                        .launch(&stream, vec![*call])
                        .map(|()| Round { launches: 1, is_last: true })?,
                };
                Ok(if is_captured { Round { launches: 0, ..round } } else { round })
            })
        }
    }

    unsafe fn launch_messages(&self, calls: &[Call]) -> Result<()> {
        let mut messages: Vec<_> = calls.iter().filter(is_message).copied().collect();
        let Some(&first) = messages.first() else { return Ok(()) };
        let (entered, mut order) = (self.gpu.enter()?, self.order());
        // SAFETY: the promise of `launch`'s caller, here and below.
        let stream_of =
            |call: &Call| unsafe { Stream::new(call.stream.unwrap_or_default(), &entered) };
        messages.sort_by_key(|call| call.operation.lane());
        let mut others: Vec<_> =
            messages.iter().filter(|call| call.stream != first.stream).copied().collect();
        others.sort_by_key(|call| call.stream);
        others.dedup_by_key(|call| call.stream);
        let stream = stream_of(&first);
        others.iter().try_for_each(|other| order.follow(&stream, &stream_of(other)))?;
        // SAFETY: as above.
        order.in_turn(&stream, |_| unsafe {
            match &self.route {
                Route::Peers(peers) => peers.launch_messages(&stream, &messages),
                Route::Relay(relay) => relay.launch(&stream, messages),
            }
        })?;
        others.iter().try_for_each(|other| order.follow(&stream_of(other), &stream))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.team.end();
    }
}
