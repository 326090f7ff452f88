//! The GPU back end. A call only queues kernels on the caller's stream, so the caller does not
//! wait, and graphs can replay it.

mod access;
mod deferred_free;
mod device;
mod driver;
mod header;
mod jit;
mod launch;
mod layout;
mod order;
mod p2p;
mod proxy;
mod stream;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crate::health::CommState;
use crate::log::{self, Subsystem, info};
use crate::os::monitor::Watch;
use crate::tuning::RouteKind;
use crate::{Backend, Call, Config, Error, Factor, Result, host, os};
use access::PeerInfo;
use deferred_free::DeferredFree;
pub(crate) use device::Memory;
use device::{Event, Gpu};
use driver::Driver;
pub(crate) use driver::driver_for;
pub use jit::package_kernels;
pub(crate) use launch::launch_group;
use order::Order;
use p2p::P2p;
pub(crate) use p2p::{Registration, stop_sharing};
use proxy::Proxy;
use stream::Stream;
pub(crate) use stream::{RawStream, StreamCall};

/// A wait for the GPU yields for this long before it sleeps.
const YIELD_TIME: Duration = Duration::from_millis(2);
/// The driver reports a destroyed graph on a thread of its own, a little later.
const GRAPH_RELEASE_WAIT: Duration = Duration::from_millis(50);

/// Returns 0 on an error, which init then reports.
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

/// The kernels of a reduction need buffers that are aligned for one element.
#[inline]
pub(crate) fn check_alignment(call: &Call, (send_bytes, recv_bytes): (usize, usize)) -> Result<()> {
    let used = |address: usize, bytes: usize| if bytes > 0 { address } else { 0 };
    let factor = if let Some(Factor::At(address)) = call.factor { address.addr() } else { 0 };
    let addresses =
        used(call.send.addr(), send_bytes) | used(call.recv.addr(), recv_bytes) | factor;
    if call.operation.reduction().is_some() && !addresses.is_multiple_of(call.datatype.size()) {
        return Err(call.invalid(format!("a buffer is not aligned for one {}", call.datatype)));
    }
    Ok(())
}

fn warn_that_stream_is_held(comm: &CommState, error: &Error) {
    log::warn_always(format_args!(
        "{comm}: {error}. The stream is held until the communicator is aborted or revoked"
    ));
}

/// What a route needs during init.
struct Init<'a> {
    gpu: &'static Gpu,
    comm: &'a Arc<CommState>,
    /// For exchanges between the ranks.
    host: &'a host::Engine,
    config: &'a Config,
    order: &'a Arc<Mutex<Order>>,
    deferred: DeferredFree,
}

enum Route {
    /// The ranks' kernels address each other's GPU memory.
    P2p(Box<P2p>),
    /// A proxy thread runs each call, with a route for each peer.
    Proxy(Proxy),
}

pub(crate) struct Engine {
    comm: Arc<CommState>,
    gpu: &'static Gpu,
    order: Arc<Mutex<Order>>,
    /// The event of `order`. Waits use this copy, since a blocked launch may hold that lock.
    latest_work: Arc<Event>,
    first_wait: Duration,
    is_before_first_call: AtomicBool,
    route: Route,
    deferred: DeferredFree,
}

impl Engine {
    pub fn start(
        driver: &'static dyn Driver,
        comm: &Arc<CommState>,
        host: &host::Engine,
        config: &Config,
    ) -> Result<Self> {
        let gpu = open(driver, config.device)?;
        let order = Order::new(gpu, config.graph_mixing)?;
        let (latest_work, order) = (order.latest_work.clone(), Arc::new(Mutex::new(order)));
        let deferred = DeferredFree::new(comm, &order);
        let mut init = Init { gpu, comm, host, config, order: &order, deferred };
        let infos = host.exchange(&PeerInfo::new(gpu, config))?;
        let route = match P2p::start(&mut init, &infos)? {
            Some(p2p) => Route::P2p(Box::new(p2p)),
            None => Route::Proxy(Proxy::start(&mut init, &infos)?),
        };
        let route_name = match &route {
            Route::P2p(p2p) => p2p.route_name(),
            Route::Proxy(proxy) => proxy.route_name(),
        };
        info!(
            Subsystem::Init,
            "rank {} on GPU {} reaches its peers via {route_name}", comm.rank, gpu.ordinal
        );
        // A barrier. Allocating and loading can wait for running kernels, so none may spin until
        // all ranks have finished both.
        host.exchange(&0u8)?;
        Ok(Self {
            comm: comm.clone(),
            gpu,
            order: order.clone(),
            latest_work,
            first_wait: config.first_call_wait.min(config.timeout / 4),
            is_before_first_call: (!config.first_call_wait.is_zero()).into(),
            route,
            deferred: init.deferred,
        })
    }

    pub fn backend(&self) -> Backend {
        self.gpu.driver.backend()
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.ordinal
    }

    pub fn route_kind(&self) -> RouteKind {
        match &self.route {
            Route::P2p(p2p) => p2p.route_kind(),
            Route::Proxy(_) => RouteKind::Proxy,
        }
    }

    /// Returns `None` if a registration would change nothing.
    pub fn register(&self, buffer: Range<u64>) -> Option<Registration> {
        let Route::P2p(p2p) = &self.route else { return None };
        p2p.registry.as_ref()?.register(buffer)
    }

    fn log_direct_calls(&mut self) {
        if let Route::P2p(p2p) = &self.route
            && p2p.registry.is_some()
            && log::is_enabled(Subsystem::Reg)
            && let Ok(count) = p2p.direct_calls(self.gpu, &mut self.deferred)
        {
            info!(
                Subsystem::Reg,
                "rank {} ends; collectives on the direct path: {count}", self.comm.rank
            );
        }
    }

    /// The driver's own waits would not return from a stream that a failed call holds.
    fn wait_until(&self, has_ended: impl Fn() -> Result<bool>) -> Result<()> {
        let timer = self.comm.start_timer();
        while !has_ended()? {
            match timer.elapsed() < YIELD_TIME {
                true => std::thread::yield_now(),
                false => std::thread::sleep((timer.elapsed() / 64).min(YIELD_TIME)),
            }
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // An error means a broken context, in which no kernel runs any more.
        self.latest_work.is_complete().unwrap_or(true)
    }

    /// Fails if a failed call holds the stream. After an abort, the kernels end by themselves.
    pub fn wait_for_queued_work(&self) -> Result<()> {
        self.wait_until(|| match self.is_idle() {
            false if !self.comm.was_aborted() => self.check().map(|()| false),
            is_idle => Ok(is_idle),
        })
    }

    pub fn synchronize(&self, stream: RawStream) -> Result<()> {
        let context = self.gpu.enter()?;
        let stream = Stream::new(stream, &context);
        self.wait_until(|| stream.is_idle().and_then(|is_idle| self.check().map(|()| is_idle)))
    }

    /// Ends the engine. If graphs still hold its calls, it and its `status_file` live on with
    /// them.
    pub fn close(mut self, status_file: Option<Watch>) {
        while self.wait_for_queued_work().is_err() {
            self.comm.abort();
            self.release_streams();
        }
        self.log_direct_calls();
        let (comm, timer) = (self.comm.clone(), self.comm.start_timer());
        while self.order().has_graphs() {
            if timer.elapsed() > GRAPH_RELEASE_WAIT {
                return deferred_free::keep_for_graphs(self, status_file);
            }
            timer.back_off();
        }
        drop((self, status_file));
        deferred_free::free_after(&comm);
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.route {
            Route::P2p(p2p) => p2p.signals.check(),
            Route::Proxy(_) => self.comm.check(),
        }
    }

    /// Ends this rank's waiting kernels, which releases their streams.
    pub fn release_streams(&self) {
        match &self.route {
            // A forked child shares the flags with its parent, and must not set them.
            _ if self.comm.is_inherited_by_fork() => {}
            Route::P2p(p2p) => p2p.signals.release(),
            Route::Proxy(proxy) => proxy.release(),
        }
    }

    /// Two ranks on one stream would wait for each other for ever.
    pub fn check_can_run_beside(
        &self,
        call: &Call,
        other: &Self,
        others_calls: &[StreamCall],
    ) -> Result<()> {
        let is_peer = self.comm.rank_table.comm_hash == other.comm.rank_table.comm_hash
            && std::ptr::eq(self.gpu, other.gpu);
        if is_peer && others_calls.iter().any(|others| others.stream == call.stream) {
            let (first, second) = (other.comm.rank, self.comm.rank);
            return Err(call.invalid(format!(
                "ranks {first} and {second} share a GPU, so they need separate streams"
            )));
        }
        Ok(())
    }

    fn order(&self) -> MutexGuard<'_, Order> {
        os::lock(&self.order)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.comm.end();
    }
}
