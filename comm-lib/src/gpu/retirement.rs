//! Freeing memory waits for all kernels of the GPU, and one of another communicator may be waiting
//! for the freeing thread. So memory is only retired, and freed when no communicator is left or
//! the next one starts.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

type Resource = Arc<dyn Send + Sync>;

struct Retirement {
    in_use: usize,
    retired: Vec<Resource>,
}

fn retirement() -> MutexGuard<'static, Retirement> {
    static RETIREMENT: Mutex<Retirement> =
        Mutex::new(Retirement { in_use: 0, retired: Vec::new() });
    RETIREMENT.lock().unwrap_or_else(PoisonError::into_inner)
}

fn free_retired() {
    let retired = std::mem::take(&mut retirement().retired);
    // After the lock is released, since this can block.
    drop(retired);
}

/// One communicator's memory. It must be dropped after the other references to it.
pub(super) struct Holdings(Vec<Resource>);

impl Holdings {
    pub fn new() -> Self {
        free_retired();
        retirement().in_use += 1;
        Self(Vec::new())
    }

    pub fn keep<T: Send + Sync + 'static>(&mut self, resource: impl Into<Arc<T>>) -> Arc<T> {
        let resource = resource.into();
        self.0.push(resource.clone());
        resource
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        let mut state = retirement();
        state.retired.append(&mut self.0);
        state.in_use -= 1;
        if state.in_use == 0 {
            drop(state);
            free_retired();
        }
    }
}
