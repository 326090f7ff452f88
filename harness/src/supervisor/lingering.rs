//! What a command has left running on purpose, such as a fixture's server.

use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::thread::JoinHandle;

use super::{Process, Watcher};

/// If it is dropped, the processes are ended a moment later.
pub struct Lingering<W: Watcher>(Option<(PipeWriter, JoinHandle<Process<W>>)>);

impl<W: Watcher + Send + 'static> Process<W> {
    /// For a command that has exited. Its children's output still goes to its log and its watcher.
    pub fn linger(mut self) -> Lingering<W> {
        let pipe = if self.is_swept { None } else { std::io::pipe().ok() };
        Lingering(pipe.map(|(closed, closer)| {
            let keep = move || {
                while !self.is_swept && !self.listen(None, [Some(closed.as_fd()), None]) {}
                self.settling = super::BLINK;
                self.end();
                self
            };
            (closer, std::thread::spawn(keep))
        }))
    }
}

impl<W: Watcher> Lingering<W> {
    /// Gives the ended process back, if it had left anything.
    pub fn end(self) -> Option<Process<W>> {
        let (closer, thread) = self.0?;
        drop(closer);
        thread.join().ok()
    }
}
