//! What a command has left running on purpose, such as a fixture's server.

use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::thread::JoinHandle;

use super::{Process, Watcher};

/// If it is dropped, the processes are ended a moment later.
pub struct Background<W: Watcher>(Option<(PipeWriter, JoinHandle<Process<W>>)>);

impl<W: Watcher + Send + 'static> Process<W> {
    /// For a command that has exited. Its children's output still goes to its log and its watcher.
    pub fn keep_in_background(mut self) -> Background<W> {
        let pipe = if self.is_tree_gone { None } else { std::io::pipe().ok() };
        Background(pipe.map(|(closed, closer)| {
            let keep = move || {
                while !self.is_tree_gone && !self.listen(None, [Some(closed.as_fd()), None]) {}
                self.settling = super::POLL_INTERVAL;
                self.end();
                self
            };
            (closer, std::thread::spawn(keep))
        }))
    }
}

impl<W: Watcher> Background<W> {
    /// Gives the ended process back, if it had left anything.
    pub fn end(self) -> Option<Process<W>> {
        let (closer, thread) = self.0?;
        drop(closer);
        thread.join().ok()
    }
}
