//! Follows the creation of communicators, and gives each an id that all its ranks share.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_int};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::calls::{self, IN_PROGRESS, in_library};
use crate::communicator::{Communicator, Identity};
use crate::environment::variable;
use crate::hook::OK;
use crate::layout::{self, Operation, Signature, State, communicator::SPLITS, mix};
use crate::loader::{self, Address, NCCL};
use crate::recorder::Recorder;
use crate::streams::Driver;
use crate::{exit, watcher};

const NO_COLOR: c_int = -1;
const MAX_PENDING: usize = 1024;

/// The creations whose handle the library had not yet written when it returned.
static PENDING: Mutex<Vec<Pending>> = Mutex::new(Vec::new());
static HAS_PENDING: AtomicBool = AtomicBool::new(false);

struct Pending {
    recorder: &'static Recorder,
    /// Where the library writes the handle.
    output: usize,
    new: New,
}

enum New {
    Known(&'static Communicator),
    /// Only the library knows its rank and size. `creation` is the sequence of the call that makes it.
    Unknown {
        id: u64,
        owner: u32,
        creation: u64,
    },
}

/// `None` if this call is not to be recorded.
fn recorder() -> Option<&'static Recorder> {
    let start = |recorder| {
        exit::watch();
        watcher::start(recorder);
    };
    (!calls::is_in_library()).then(|| Recorder::get_or_start(start))?
}

/// The communicator of a handle that the program has passed.
pub fn find(handle: Address) -> Option<&'static Communicator> {
    let recorder = Recorder::get().filter(|_| !calls::is_in_library())?;
    recorder.find(handle.addr())
}

/// Like [`find`], where the communicator must be ready for use.
pub fn find_ready(handle: Address) -> Option<&'static Communicator> {
    let late = || {
        (HAS_PENDING.load(Ordering::Relaxed) && !calls::is_in_library())
            .then(|| bind_pending(|_, written| written == handle.addr()));
        find(handle)
    };
    find(handle).or_else(late).inspect(|communicator| note_ready(communicator, handle.addr()))
}

/// The library has said that the communicator can be used, or the program takes it to be so.
fn note_ready(communicator: &Communicator, handle: usize) {
    if !communicator.is_ready.load(Ordering::Relaxed) {
        communicator.is_ready.store(true, Ordering::Relaxed);
        communicator
            .notes
            .set_state(communicator.creation.load(Ordering::Relaxed), State::Finished);
        Driver::find();
        ask(handle, c"ncclCommCuDevice").map(|device| communicator.events.device.set(device));
    }
}

/// Called when a group has ended well, so that the creations in it are complete.
pub fn bind_grouped() {
    if !calls::is_in_group() && !calls::is_in_library() {
        bind_pending(|pending, _| pending.is_complete());
    }
}

/// Binds the pending creations for which the library has written a handle that `is_ready`.
fn bind_pending(is_ready: impl Fn(&Pending, usize) -> bool) {
    let Some(recorder) = Recorder::get().filter(|_| HAS_PENDING.load(Ordering::Relaxed)) else {
        return;
    };
    let Ok(mut pending) = PENDING.lock() else { return };
    // The program may have freed an output, and the kernel reads it without a fault.
    let Ok(memory) = std::fs::File::open("/proc/self/mem") else { return };
    pending.retain(|each| {
        let mut bytes = [0; size_of::<usize>()];
        if !std::ptr::eq(each.recorder, recorder)
            || memory.read_exact_at(&mut bytes, each.output as u64).is_err()
        {
            return false;
        }
        let handle = usize::from_ne_bytes(bytes);
        let is_bound = handle != 0 && is_ready(each, handle);
        is_bound.then(|| each.bind(handle));
        !is_bound
    });
    HAS_PENDING.store(!pending.is_empty(), Ordering::Relaxed);
}

impl Pending {
    fn is_complete(&self) -> bool {
        let creation = match self.new {
            New::Known(communicator) => communicator.creation.load(Ordering::Relaxed),
            New::Unknown { creation, .. } => creation,
        };
        self.recorder.notes.state(creation) == Some(State::Finished)
    }

    /// Called when the library has returned `status` from the creation.
    unsafe fn settle(self, status: c_int) {
        if self.output == 0 || ![OK, IN_PROGRESS].contains(&status) {
            if let New::Known(communicator) = self.new {
                communicator.close();
            }
            return;
        }
        // SAFETY: the program has passed this address to the library, for the library to write.
        let handle = unsafe { (self.output as *const usize).read_volatile() };
        if status == OK && !calls::is_in_group() {
            self.bind(handle);
        } else if let Ok(mut pending) = PENDING.lock() {
            pending.retain(|other| other.output != self.output);
            let surplus = pending.len().saturating_sub(MAX_PENDING);
            pending.drain(..surplus);
            pending.push(self);
            HAS_PENDING.store(true, Ordering::Relaxed);
        }
    }

    fn bind(&self, handle: usize) {
        let communicator = match self.new {
            New::Known(communicator) => Some(communicator),
            New::Unknown { id, owner, creation } => {
                let asked = ask(handle, c"ncclCommUserRank").zip(ask(handle, c"ncclCommCount"));
                let identity = asked.map(|(rank, size)| Identity { id, rank, size, owner });
                let added = identity.and_then(|identity| self.recorder.add(identity));
                added.inspect(|added| added.creation.store(creation, Ordering::Relaxed))
            }
        };
        if let Some(communicator) = communicator {
            self.recorder.set_handle(communicator, handle);
            note_ready(communicator, handle);
        }
    }
}

fn ask(handle: usize, function: &CStr) -> Option<u32> {
    type Query = unsafe extern "C" fn(usize, *mut c_int) -> c_int;
    let mut answer = 0;
    // SAFETY: these queries of NCCL all have this signature, and the communicator is ready.
    let status = unsafe {
        let query = std::mem::transmute::<Address, Option<Query>>(loader::next(function, NCCL));
        let query = query.filter(|_| handle != 0)?;
        in_library(|| query(handle, &mut answer))
    };
    answer.try_into().ok().filter(|_| status == OK)
}

/// The id that ranks with this `ncclUniqueId` share. Under `NCCL_COMM_ID`, its bytes may be anything.
pub fn id_of(bytes: &[u8]) -> u64 {
    layout::hash(
        variable(c"NCCL_COMM_ID").filter(|id| !id.is_empty()).map_or(bytes, CStr::to_bytes),
    )
}

/// Records the init of `ranks`, whose handles `next` writes to `outputs`.
pub unsafe fn init(
    outputs: Address,
    id: u64,
    ranks: std::ops::Range<c_int>,
    size: c_int,
    parent: Option<&Communicator>,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let is_valid = ranks.start >= 0 && ranks.end <= size;
    let Some(recorder) = is_valid.then(recorder).flatten() else { return next() };
    let are_several = ranks.len() > 1 || calls::is_in_group();
    let begin = |rank| {
        let (rank, size) = (rank as u32, size as u32);
        let id = recorder.unique_id(mix(id, size.into()), rank);
        let new_owner = || recorder.owner(id, rank, size, are_several);
        let owner = parent.map_or_else(new_owner, |parent| parent.identity.owner);
        let communicator = recorder.add(Identity { id, rank, size, owner })?;
        let call = calls::begin(communicator, Signature::of(Operation::Init), 0);
        communicator.creation.store(call.sequence, Ordering::Relaxed);
        Some(call)
    };
    let calls = Vec::from_iter(ranks.map(begin));
    // SAFETY: the library takes an output for each rank, or refuses a null one.
    let first_handle = || unsafe { outputs.cast::<usize>().as_ref().copied() };
    let before = first_handle();
    let status = in_library(next);
    // The program may copy the handle elsewhere before the communicator is ready.
    if let ([Some(call)], Some(handle @ 1..)) = (&calls[..], first_handle())
        && before != Some(handle)
        && [OK, IN_PROGRESS].contains(&status)
    {
        calls::end(*call, status);
        recorder.set_handle(call.communicator, handle);
        return status;
    }
    for (index, call) in calls.into_iter().enumerate() {
        let Some(call) = call else { continue };
        calls::end(call, status);
        let output =
            if outputs.is_null() { 0 } else { outputs.addr() + index * size_of::<usize>() };
        // SAFETY: the library takes an output for each rank.
        unsafe { Pending { recorder, output, new: New::Known(call.communicator) }.settle(status) };
    }
    status
}

pub unsafe fn split(
    parent: Address,
    color: c_int,
    output: Address,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let (Some(parent), Some(recorder)) = (find_ready(parent), Recorder::get()) else {
        return next();
    };
    let call = calls::begin(parent, Signature::of(Operation::Split), 0);
    let id = mix(mix(parent.identity.id, parent.get(SPLITS)), color as u64) >> 16;
    let owner = parent.identity.owner;
    let status = in_library(next);
    calls::end(call, status);
    if color != NO_COLOR {
        let new = New::Unknown { id, owner, creation: call.sequence };
        // SAFETY: the library has accepted `output`, unless `status` is an error.
        unsafe { Pending { recorder, output: output.addr(), new }.settle(status) };
    }
    status
}

pub unsafe fn shrink(
    parent: Address,
    excluded: BTreeSet<c_int>,
    output: Address,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let Some(parent) = find_ready(parent) else { return next() };
    let Identity { id, rank, size, .. } = parent.identity;
    let id = excluded.iter().fold(id, |id, rank| mix(id, *rank as u64));
    let rank = rank as c_int - excluded.range(..rank as c_int).count() as c_int;
    let size = size as c_int - excluded.len() as c_int;
    // SAFETY: the caller's condition.
    unsafe { init(output, id, rank..rank + 1, size, Some(parent), next) }
}

/// The old ranks need not have the id, and the new ones know no parent, so only the size is shared.
pub unsafe fn grow(
    parent: Address,
    size: c_int,
    rank: c_int,
    output: Address,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let parent = find_ready(parent);
    let rank = parent.map_or(rank, |parent| parent.identity.rank as c_int);
    // SAFETY: the caller's condition.
    unsafe { init(output, layout::hash(b"grow"), rank..rank.saturating_add(1), size, parent, next) }
}

/// For an init whose arguments say nothing of the rank.
pub unsafe fn init_from_launcher(output: Address, next: impl FnOnce() -> c_int) -> c_int {
    let Some(recorder) = recorder() else { return next() };
    let id = recorder.unique_id(layout::hash(b"launcher"), 0);
    let status = in_library(next);
    let new = New::Unknown { id, owner: recorder.owner(id, 0, 0, false), creation: 0 };
    // SAFETY: the library has accepted `output`, unless `status` is an error.
    unsafe { Pending { recorder, output: output.addr(), new }.settle(status) };
    status
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Finalize,
    Destroy,
    Abort,
}

pub fn end(handle: Address, ending: Ending, next: impl FnOnce() -> c_int) -> c_int {
    let (Some(communicator), Some(recorder)) = (find(handle), Recorder::get()) else {
        return next();
    };
    let was_open = communicator.is_open();
    communicator.close();
    if ending == Ending::Abort {
        // A driver call could wait for the very kernel that the abort is to stop.
        recorder.set_handle(communicator, 0);
        let status = in_library(next);
        communicator.events.destroy();
        return status;
    }
    if ending == Ending::Destroy {
        recorder.set_handle(communicator, 0);
    }
    let call = was_open.then(|| calls::begin(communicator, Signature::of(Operation::Destroy), 0));
    let status = in_library(next);
    call.into_iter().for_each(|call| calls::end(call, status));
    if ending == Ending::Destroy {
        communicator.events.destroy();
    }
    status
}
