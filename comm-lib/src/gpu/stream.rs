//! Callers' streams, what the back end queues on them, and what it adds to their captured graphs.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use super::device::{ContextGuard, Event, Kernel};
use super::driver::{Driver, EventUse, Handle, Scheduling};
use crate::tuning::gpu::Grid;
use crate::{Call, Result};

/// A caller's live stream.
#[derive(Clone, Copy)]
pub(crate) struct RawStream(Handle);

impl RawStream {
    /// # Safety
    /// While the result is used, `handle` is a live stream of the rank's GPU, or a default stream.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(handle as Handle)
    }
}

/// A validated call on GPU memory.
#[derive(Clone, Copy)]
pub struct StreamCall(Call);

// SAFETY: the host never dereferences the call's pointers. It only passes them to the driver.
unsafe impl Send for StreamCall {}
// SAFETY: as for `Send`, and the call never changes.
unsafe impl Sync for StreamCall {}

impl StreamCall {
    /// # Safety
    /// The call is validated, and meets the conditions of `Communicator::submit`.
    pub(crate) unsafe fn new(call: Call) -> Self {
        Self(call)
    }

    pub(super) fn raw_stream(&self) -> RawStream {
        RawStream(self.stream.unwrap_or_default() as Handle)
    }
}

impl std::ops::Deref for StreamCall {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.0
    }
}

/// A live stream of the GPU whose context is current.
#[derive(Clone, Copy)]
pub(super) struct Stream<'a> {
    pub handle: Handle,
    pub driver: &'a dyn Driver,
}

impl<'a> Stream<'a> {
    pub fn new(stream: RawStream, context: &'a ContextGuard) -> Self {
        Self { handle: stream.0, driver: context.gpu.driver }
    }

    /// The id of the capture that the stream is in.
    pub fn capture(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        unsafe { self.driver.capture(self.handle) }
    }

    pub fn id(&self) -> Result<Option<u64>> {
        // SAFETY: the stream is live.
        unsafe { self.driver.stream_id(self.handle) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        unsafe { self.driver.is_idle(self.handle) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { self.driver.wait_for_event(self.handle, event.handle) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        unsafe { self.driver.record(self.handle, event.handle) }
    }

    pub fn record_launch_event(&self, call: &StreamCall) -> Result<()> {
        // SAFETY: the stream is live, and so is the event of a `StreamCall`.
        call.launch_event
            .map_or(Ok(()), |event| unsafe { self.driver.record(self.handle, event.addr().get()) })
    }

    /// Holds the stream until the 32-bit wait flag at `address` is 0.
    pub fn wait_for_zero(&self, address: u64) -> Result<()> {
        // SAFETY: the wait flags are pinned, and `DeferredFree` keeps them until no work is queued.
        unsafe { self.driver.wait_for_zero(self.handle, address) }
    }

    pub fn launch<Args>(
        &self,
        kernel: &Kernel<Args>,
        grid: Grid,
        scheduling: Scheduling,
        args: &Args,
    ) -> Result<()> {
        let args = std::ptr::from_ref(args).cast();
        // SAFETY: `Args` is the kernel's parameter. Only this back end can build one, and it takes each
        // address from a `StreamCall` or from memory that `DeferredFree` keeps while work is queued.
        unsafe { self.driver.launch(self.handle, kernel.0, grid, scheduling, args) }
    }

    /// Makes the stream's next work wait for what `event` stands for when the graph is launched.
    pub fn wait_at_each_launch(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live, and the graph is until its capture ends.
        unsafe {
            let (graph, _) = self.driver.captured_graph(self.handle)?;
            let node = self.driver.add_event_node(graph, event.handle, EventUse::Wait)?;
            self.driver.add_capture_dependency(self.handle, node)
        }
    }

    pub fn record_at_each_launch(&self, event: &Event) -> Result<RecordNode> {
        // SAFETY: the stream and the event are live, and the graph is until its capture ends.
        let node = unsafe {
            let (graph, _) = self.driver.captured_graph(self.handle)?;
            self.driver.add_event_node(graph, event.handle, EventUse::Record)
        }?;
        Ok(RecordNode { node, follows: Vec::new() })
    }

    /// A reference that is alive until the graph and all its instances have been destroyed.
    pub fn graph_lifetime(&self) -> Result<Weak<()>> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer from `into_raw`.
            drop(unsafe { Arc::<()>::from_raw(owner.cast()) });
        }
        let owner = Arc::new(());
        let lifetime = Arc::downgrade(&owner);
        // SAFETY: the stream is live, and `release` makes no call to the driver.
        unsafe {
            let (graph, _) = self.driver.captured_graph(self.handle)?;
            self.driver.call_when_destroyed(graph, release, Arc::into_raw(owner).cast_mut().cast())
        }?;
        Ok(lifetime)
    }
}

/// A node that records an event. Nothing depends on it, so it delays no kernel.
pub(super) struct RecordNode {
    node: Handle,
    follows: Vec<Handle>,
}

impl RecordNode {
    /// Makes it follow what is on `stream`, which is in its capture, in place of what it followed.
    pub fn depend_on(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: all these nodes are of the stream's graph, whose nodes stay during its capture.
        unsafe {
            let (graph, last_nodes) = stream.driver.captured_graph(stream.handle)?;
            for node in self.follows.drain(..) {
                stream.driver.remove_edge(graph, node, self.node)?;
            }
            last_nodes
                .iter()
                .try_for_each(|node| stream.driver.add_edge(graph, *node, self.node))?;
            self.follows = last_nodes;
        }
        Ok(())
    }
}
