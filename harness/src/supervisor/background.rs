//! Processes that a command leaves running on purpose, such as a fixture's server.

use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::thread::JoinHandle;

use super::{Process, Watcher};

/// Dropping this ends the processes a moment later.
pub struct Background<W: Watcher>(Option<(PipeWriter, JoinHandle<Process<W>>)>);

impl<W: Watcher + Send + 'static> Process<W> {
    /// Keeps an exited command's children running. Their output still goes to the log and watcher.
    pub fn keep_in_background(mut self) -> Background<W> {
        let pipe = if self.is_tree_gone { None } else { std::io::pipe().ok() };
        Background(pipe.map(|(closed, closer)| {
            let keep = move || {
                while !self.is_tree_gone && !self.listen(None, [Some(closed.as_fd()), None]) {}
                self.exit_grace = super::POLL_INTERVAL;
                self.end();
                self
            };
            (closer, std::thread::spawn(keep))
        }))
    }
}

impl<W: Watcher> Background<W> {
    /// Ends the children. Returns `None` if the command had left none.
    pub fn end(self) -> Option<Process<W>> {
        let (closer, thread) = self.0?;
        drop(closer);
        thread.join().ok()
    }
}
