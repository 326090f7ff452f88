use std::sync::{Arc, Mutex};

use crate::os::lock;
use crate::{Error, ErrorKind, Result};

/// Aborts a communicator's init from another thread. Clones share their state.
///
/// It serves one init, through [`Config`](crate::Config) or [`SplitConfig`](crate::SplitConfig).
/// After that, use [`Communicator::abort`](crate::Communicator::abort).
#[derive(Clone, Default)]
pub struct AbortHandle(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    is_aborted: bool,
    on_abort: Option<Box<dyn Fn() + Send>>,
}

impl AbortHandle {
    /// Makes the init fail with [`ErrorKind::Aborted`], whether it has begun or not.
    pub fn abort(&self) {
        let mut state = lock(&self.0);
        state.is_aborted = true;
        state.on_abort.iter().for_each(|on_abort| on_abort());
    }

    pub(crate) fn check(&self) -> Result<()> {
        match lock(&self.0).is_aborted {
            true => Err(Error::new(ErrorKind::Aborted, "communicator init was aborted")),
            false => Ok(()),
        }
    }

    /// Runs `work`, which does not poll this handle. An abort meanwhile calls `on_abort`.
    pub(crate) fn during<T>(
        &self,
        on_abort: impl Fn() + Send + 'static,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        lock(&self.0).on_abort = Some(Box::new(on_abort));
        let result = self.check().and_then(|()| work());
        lock(&self.0).on_abort = None;
        result
    }
}

impl std::fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AbortHandle").field("is_aborted", &self.check().is_err()).finish()
    }
}
