//! `ncclGroupStart` and `ncclGroupEnd`: a thread's calls wait here until its outermost group ends.

use std::cell::RefCell;
use std::sync::Arc;

use comm_lib::{Call, Communicator, Config, Error, ErrorKind, Group, Result, UniqueId};

use crate::handle::Handle;
use crate::offspring::Requests;
use crate::status::{Status, guarded};

pub type Seat = (UniqueId, usize, usize, Config);

#[derive(Default)]
pub struct Pending {
    depth: usize,
    pub joins: Vec<(Arc<Handle>, Seat)>,
    pub offspring: Requests,
    pub calls: Vec<(Arc<Handle>, Call)>,
    pub aborted: Vec<Arc<Handle>>,
    /// One bad call spoils the whole group: the rest could wait for ever for its part.
    error: Option<Error>,
}

thread_local! {
    static PENDING: RefCell<Pending> = RefCell::default();
}

/// Runs `body` with this thread's open group, if it has one.
#[inline]
pub fn with_open(name: &str, body: impl FnOnce(Option<&mut Pending>) -> Result<()>) -> Status {
    guarded(name, || {
        // A thread that is ending has no group any more, but may still make calls.
        if !PENDING.try_with(|pending| pending.borrow().depth > 0).unwrap_or(false) {
            return body(None);
        }
        PENDING.with_borrow_mut(|pending| {
            body(Some(pending)).inspect_err(|error| {
                pending.error.get_or_insert_with(|| error.clone());
            })
        })
    })
}

impl Pending {
    unsafe fn run(self) -> Result<()> {
        if let Some(error) = self.error {
            return Err(error);
        }
        if !self.joins.is_empty() {
            let (handles, seats): (Vec<_>, Vec<_>) = self.joins.into_iter().unzip();
            for (handle, comm) in handles.iter().zip(Communicator::join_together(&seats)?) {
                handle.comm.get_or_init(|| comm);
            }
        }
        self.offspring.run()?;
        let mut group = Group::new();
        for (handle, call) in &self.calls {
            // SAFETY: buffers stay valid until their group has ended.
            unsafe { group.push(handle.get()?, *call) }?;
        }
        group.run()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    guarded("ncclGroupStart", || {
        PENDING.with_borrow_mut(|pending| pending.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    guarded("ncclGroupEnd", || match PENDING.with_borrow(|pending| pending.depth) {
        0 => Err(Error::new(ErrorKind::InvalidUsage, "no group is open")),
        // SAFETY: the crate's conditions.
        1 => unsafe { PENDING.take().run() },
        _ => {
            PENDING.with_borrow_mut(|pending| pending.depth -= 1);
            Ok(())
        }
    })
}
