//! Tells whether tests run at the same time.

use std::sync::Mutex;

use crate::sync::Locked;

#[derive(Default)]
pub struct Overlap(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    started: usize,
    ended: usize,
}

/// A test counts as running until this is dropped.
pub struct Running<'a> {
    overlap: &'a Overlap,
    /// How many tests had ended when it was last asked.
    ended: usize,
}

impl Overlap {
    pub fn start(&self) -> Running<'_> {
        let mut counts = self.0.locked();
        counts.started += 1;
        Running { overlap: self, ended: counts.ended }
    }
}

impl Running<'_> {
    /// Whether another test has run since this one began, or since the last call.
    pub fn was_concurrent(&mut self) -> bool {
        let counts = self.overlap.0.locked();
        counts.started - std::mem::replace(&mut self.ended, counts.ended) > 1
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.overlap.0.locked().ended += 1;
    }
}
