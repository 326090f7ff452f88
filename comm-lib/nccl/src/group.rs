//! `ncclGroupStart` and `ncclGroupEnd`: a thread's calls wait here until its outermost group ends.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use comm_lib::{Error, Group, Result};

use crate::comm::{Comm, OwnedCommHandle};
use crate::ffi::{Out, OwnedHandle, UserCall, export, non_null};
use crate::jobs::Jobs;
use crate::result::{ResultCode, ensure, invalid_usage};

const SIM_INFO_MAGIC: u32 = 0x7468_5283;

/// An `ncclComm_t*` for a new communicator.
pub type NewComm<'a> = Option<&'a Out<OwnedCommHandle>>;

#[derive(Default)]
pub struct OpenGroup {
    depth: usize,
    jobs: Jobs,
    pub calls: Vec<(Arc<Comm>, UserCall)>,
    /// Kept alive until the group ends.
    pub aborted: Vec<Arc<Comm>>,
    /// The first refused call fails the whole group, since the others could wait for it forever.
    error: Option<Error>,
}

thread_local! {
    static GROUP: RefCell<OpenGroup> = RefCell::default();
}

/// Runs `body` with this thread's open group, if it has one. An error also fails that group.
#[inline]
pub fn with_group<T>(body: impl FnOnce(Option<&mut OpenGroup>) -> Result<T>) -> Result<T> {
    // An exiting thread may still make calls after its thread-locals have been destroyed.
    if !GROUP.try_with(|group| group.borrow().depth > 0).unwrap_or(false) {
        return body(None);
    }
    GROUP.with_borrow_mut(|group| {
        body(Some(group)).inspect_err(|error| _ = group.error.get_or_insert_with(|| error.clone()))
    })
}

/// Lets `add` queue a job in this thread's open group. Outside a group, launches the job at once.
pub fn submit_job(add: impl FnOnce(&mut Jobs) -> Result<()>) -> Result<ResultCode> {
    with_group(|group| {
        let Some(group) = group else {
            let mut jobs = Jobs::default();
            return add(&mut jobs).and_then(|()| jobs.launch());
        };
        add(&mut group.jobs).map(Into::into)
    })
}

/// Like [`submit_job`], and writes the communicator that `add` returns to `result`. That is null
/// if there is no communicator, or the call fails.
pub fn submit_new_comm(
    result: NewComm,
    add: impl FnOnce(&mut Jobs) -> Result<Option<Arc<Comm>>>,
) -> Result<ResultCode> {
    let mut new_comm = None;
    let code = submit_job(|jobs| {
        non_null(result)?.write(OwnedHandle::NULL);
        add(jobs).map(|comm| new_comm = comm)
    })?;
    non_null(result)?.write(new_comm.map_or(OwnedHandle::NULL, OwnedHandle::new));
    Ok(code)
}

impl OpenGroup {
    /// Ends one level of nesting, and returns the group if that was the outermost.
    fn end() -> Result<Option<Self>> {
        let ended = GROUP.with_borrow_mut(|group| match group.depth {
            0 => Err(invalid_usage("no group is open")),
            1 => Ok(Some(std::mem::take(group))),
            _ => {
                group.depth -= 1;
                Ok(None)
            }
        })?;
        match ended {
            Some(Self { error: Some(error), jobs, .. }) => {
                jobs.fail_new_comms(&error);
                Err(error)
            }
            ended => Ok(ended),
        }
    }

    /// Operations run before jobs: a finalize in the same group must wait for them, and a
    /// communicator that the group creates has none yet.
    fn run(self) -> Result<ResultCode> {
        let mut group = Group::new();
        let mut calls = self.calls.iter();
        let added = calls.try_for_each(|(comm, call)| call.add_to(&mut group, comm.inner()?));
        added.and_then(|()| group.run()).inspect_err(|error| self.jobs.fail_new_comms(error))?;
        self.jobs.launch()
    }
}

/// `ncclSimInfo_t`.
#[repr(C)]
pub struct SimInfo {
    size: usize,
    magic: u32,
    version: u32,
    estimated_microseconds: f32,
}

export!(
    fn ncclGroupStart() -> Result<()> {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() -> Result<ResultCode> {
        OpenGroup::end()?.map_or(Ok(ResultCode::SUCCESS), OpenGroup::run)
    }

    fn ncclGroupSimulateEnd(info: Option<&mut SimInfo>) -> Result<()> {
        let Some(group) = OpenGroup::end()? else { return Ok(()) };
        let message = "the group that was to initialise this communicator was only simulated";
        group.jobs.fail_new_comms(&invalid_usage(message));
        let info = non_null(info)?;
        let is_set_up = info.magic == SIM_INFO_MAGIC;
        ensure(is_set_up, "the result was not set up with NCCL_SIM_INFO_INITIALIZER")?;
        let times = group.calls.iter().map(|(comm, call)| comm.inner()?.estimate(call.as_call()));
        info.estimated_microseconds = times.sum::<Result<Duration>>()?.as_secs_f32() * 1e6;
        Ok(())
    }
);
