//! `ncclGroupStart` and `ncclGroupEnd`: a thread's calls wait here until its outermost group ends.

use std::cell::RefCell;
use std::sync::Arc;

use comm_lib::{Call, Error, ErrorKind, Group, Result};

use crate::handle::{Comm, Handle, output};
use crate::jobs::Jobs;
use crate::status::{Progress, Status, guarded, invalid};

const SIMULATION_MAGIC: u32 = 0x7468_5283;

#[derive(Default)]
pub struct Pending {
    depth: usize,
    jobs: Jobs,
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
pub fn with_open<T: Into<Progress>>(
    name: &str,
    body: impl FnOnce(Option<&mut Pending>) -> Result<T>,
) -> Status {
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

/// Has `add` put a job in this thread's open group, or else in a group of its own.
pub fn with_job(name: &str, add: impl FnOnce(&mut Jobs) -> Result<()>) -> Status {
    with_open(name, |group| submit(group, add))
}

/// The same for a job that starts the communicator that `add` gives, if it gives one.
pub unsafe fn with_start(
    name: &str,
    result: *mut Comm,
    add: impl FnOnce(&mut Jobs) -> Result<Option<Arc<Handle>>>,
) -> Status {
    with_open(name, |group| {
        let (result, mut handle) = (output(result)?, None);
        // SAFETY: the crate's conditions.
        let store = |comm| unsafe { result.write(comm) };
        store(std::ptr::null());
        let progress = submit(group, |jobs| add(jobs).map(|added| handle = added))?;
        handle.map(Arc::into_raw).into_iter().for_each(store);
        Ok(progress)
    })
}

fn submit(
    group: Option<&mut Pending>,
    add: impl FnOnce(&mut Jobs) -> Result<()>,
) -> Result<Progress> {
    let Some(group) = group else {
        let mut alone = Jobs::default();
        return add(&mut alone).and_then(|()| alone.start());
    };
    add(&mut group.jobs).map(Into::into)
}

impl Pending {
    /// Closes one level, and gives the group if that was the outermost.
    fn close() -> Result<Option<Self>> {
        let closed = PENDING.with_borrow_mut(|pending| match pending.depth {
            0 => Err(Error::new(ErrorKind::InvalidUsage, "no group is open")),
            1 => Ok(Some(std::mem::take(pending))),
            _ => {
                pending.depth -= 1;
                Ok(None)
            }
        })?;
        match closed {
            Some(Self { error: Some(error), jobs, .. }) => {
                jobs.give_up(&error);
                Err(error)
            }
            closed => Ok(closed),
        }
    }

    /// The calls come first: a finalize in the same group waits for them, and a communicator that
    /// the group starts can have none.
    unsafe fn run(self) -> Result<Progress> {
        let mut group = Group::new();
        let pushed = self.calls.iter().try_for_each(|(handle, call)| {
            // SAFETY: buffers stay valid until their group has ended.
            unsafe { group.push(handle.get()?, *call) }
        });
        let ran = pushed.and_then(|()| group.run());
        ran.inspect_err(|error| self.jobs.give_up(error))?;
        self.jobs.start()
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
    guarded("ncclGroupEnd", || match Pending::close()? {
        // SAFETY: the crate's conditions.
        Some(group) => unsafe { group.run() },
        None => Ok(Progress::Done),
    })
}

/// `ncclSimInfo_t`.
#[repr(C)]
struct Simulation {
    size: usize,
    magic: u32,
    version: u32,
    microseconds: f32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(simulation: *mut Simulation) -> Status {
    guarded("ncclGroupSimulateEnd", || {
        let Some(group) = Pending::close()? else { return Ok(()) };
        let why = "the group that was to start this communicator was only simulated";
        group.jobs.give_up(&Error::new(ErrorKind::InvalidUsage, why));
        // SAFETY: the crate's conditions.
        let simulation = unsafe { output(simulation)?.as_mut() };
        if simulation.magic != SIMULATION_MAGIC {
            return Err(invalid("the result was not set up with NCCL_SIM_INFO_INITIALIZER"));
        }
        let times = group.calls.iter().map(|(handle, call)| handle.get()?.estimate(call));
        simulation.microseconds = times.sum::<Result<std::time::Duration>>()?.as_secs_f32() * 1e6;
        Ok(())
    })
}
