use std::sync::{Mutex, MutexGuard, PoisonError};

pub trait Locked<T> {
    /// Ignores poisoning: a panic elsewhere must not keep this thread from ending its processes.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Maps `items` in order, on at most `threads` threads. `work` may block, which rules out rayon: a
/// waiting rayon thread runs other items, and could deadlock with the one that it holds.
pub fn map_on_threads<T: Send, R: Send>(
    items: Vec<T>,
    threads: usize,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let threads = threads.min(items.len());
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.into_iter().zip(&mut results));
    let next = || queue.locked().next();
    let drain_queue = || {
        while let Some((item, result)) = next() {
            *result = Some(work(item));
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(drain_queue))));
    results.into_iter().flatten().collect()
}
