use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::team::Team;
use crate::{Error, ErrorKind, Result};

/// Ends a communicator's start from another thread. Clones share their state.
///
/// It serves one start, through [`Config`](crate::Config) or [`SplitConfig`](crate::SplitConfig). After
/// that, [`Communicator::abort`](crate::Communicator::abort) takes its place.
#[derive(Clone, Debug, Default)]
pub struct AbortHandle(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    is_raised: bool,
    starting: Weak<Team>,
}

impl AbortHandle {
    /// Makes the start fail with [`ErrorKind::Aborted`], whether it has begun or not.
    pub fn abort(&self) {
        let mut state = self.state();
        state.is_raised = true;
        state.starting.upgrade().inspect(|team| team.abort());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.state().is_raised {
            true => Err(Error::new(ErrorKind::Aborted, "the communicator's start was aborted")),
            false => Ok(()),
        }
    }

    /// Once a team has formed, its waits watch only its own state.
    pub(crate) fn during<T>(
        &self,
        team: &Arc<Team>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.state().starting = Arc::downgrade(team);
        let result = self.check().and_then(|()| work());
        self.state().starting = Weak::new();
        result
    }
}
