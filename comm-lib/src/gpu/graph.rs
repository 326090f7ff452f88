//! What the engine adds to the graph that a stream is being captured in.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use super::device::{Event, Stream};
use super::driver::{EventUse, Handle};
use crate::Result;

/// A node that records an event. Nothing depends on it, so it delays no kernel.
pub(super) struct RecordNode {
    node: Handle,
    follows: Vec<Handle>,
}

impl Stream<'_> {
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
    pub fn life_of_graph(&self) -> Result<Weak<()>> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer from `into_raw`.
            drop(unsafe { Arc::<()>::from_raw(owner.cast()) });
        }
        let owner = Arc::new(());
        let life = Arc::downgrade(&owner);
        // SAFETY: the stream is live, and `release` makes no call to the driver.
        unsafe {
            let (graph, _) = self.driver.captured_graph(self.handle)?;
            self.driver.call_when_destroyed(graph, release, Arc::into_raw(owner).cast_mut().cast())
        }?;
        Ok(life)
    }
}

impl RecordNode {
    /// Makes it follow what is on `stream`, which is in its capture, in place of what it followed.
    pub fn move_behind(&mut self, stream: &Stream) -> Result<()> {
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
