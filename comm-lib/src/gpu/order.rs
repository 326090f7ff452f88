//! A communicator's kernels must run one after another, whichever streams they are on.

use std::sync::Arc;

use super::driver::{Context, Event, Stream};
use crate::Result;

/// Eager launches are ordered among themselves, and so are the launches of one capture. Between
/// graphs the caller keeps order, and the kernels report a breach.
pub(super) struct Order {
    last_eager: Event,
    last_stream: Option<u64>,
    last_captured: Event,
    last_capture: Option<u64>,
}

impl Order {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            last_eager: Event::new(context)?,
            last_stream: None,
            last_captured: Event::new(context)?,
            last_capture: None,
        })
    }

    /// Runs `launch` so that its work follows what came before.
    pub fn in_turn(&mut self, stream: &Stream, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let (event, must_wait) = match stream.capture()? {
            Some(capture) => {
                (&self.last_captured, self.last_capture.replace(capture) == Some(capture))
            }
            None => {
                let id = stream.id()?;
                (&self.last_eager, self.last_stream.replace(id).is_some_and(|last| last != id))
            }
        };
        if must_wait {
            stream.wait_for(event)?;
        }
        launch()?;
        // Now, because the stream may no longer exist when the next call needs the event.
        stream.record(event)
    }

    pub fn wait_for_eager_work(&self) -> Result<()> {
        self.last_eager.synchronize()
    }
}
