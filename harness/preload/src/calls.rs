//! Records calls and groups around the library's own functions.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::communicator::{Communicator, Recorded};
use crate::hook::OK;
use crate::layout::{Signature, State};
use crate::recorder::Recorder;

pub const INVALID_ARGUMENT: c_int = 4;
pub const IN_PROGRESS: c_int = 7;

struct Thread {
    /// A library may call its own exported functions, and those calls are not the program's.
    is_in_library: Cell<bool>,
    depth: Cell<u32>,
    group: Cell<u16>,
    /// Without a destructor, since programs make calls while they exit.
    grouped: ManuallyDrop<RefCell<Vec<Recorded>>>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            is_in_library: Cell::new(false),
            depth: Cell::new(0),
            group: Cell::new(0),
            grouped: ManuallyDrop::new(RefCell::new(Vec::new())),
        }
    };
}

pub fn is_in_library() -> bool {
    THREAD.with(|thread| thread.is_in_library.get())
}

pub fn is_in_group() -> bool {
    THREAD.with(|thread| thread.depth.get() > 0)
}

pub fn in_library<T>(call: impl FnOnce() -> T) -> T {
    THREAD.with(|thread| {
        let was_in_library = thread.is_in_library.replace(true);
        let result = call();
        thread.is_in_library.set(was_in_library);
        result
    })
}

/// Notes a call before the library gets it.
pub fn begin(communicator: &'static Communicator, signature: Signature, stream: usize) -> Recorded {
    communicator.record(signature, stream, THREAD.with(|thread| thread.group.get()))
}

/// Notes the library's answer to a call.
pub fn end(call: Recorded, status: c_int) {
    THREAD.with(|thread| match status {
        OK | IN_PROGRESS if thread.depth.get() > 0 => thread.grouped.borrow_mut().push(call),
        _ => conclude(&call, status, true),
    });
}

fn conclude(call: &Recorded, status: c_int, is_last_on_stream: bool) {
    let Recorded { communicator, sequence, signature, stream, .. } = *call;
    match status {
        OK if !signature.operation.is_on_stream() => call.set_state(State::Finished),
        OK if is_last_on_stream => call.set_state(communicator.events.follow(sequence, stream)),
        OK => call.set_state(State::Launched),
        IN_PROGRESS => call.set_state(State::Deferred),
        INVALID_ARGUMENT => call.refuse(),
        _ => call.set_state(State::Failed),
    }
    if ![OK, IN_PROGRESS].contains(&status) {
        communicator.note_error(status);
    }
}

pub fn start_group(next: impl FnOnce() -> c_int) -> c_int {
    static GROUPS: AtomicU32 = AtomicU32::new(0);
    let status = in_library(next);
    THREAD.with(|thread| {
        if status == OK
            && !thread.is_in_library.get()
            && thread.depth.replace(thread.depth.get() + 1) == 0
        {
            thread
                .group
                .set((GROUPS.fetch_add(1, Ordering::Relaxed) % u32::from(u16::MAX) + 1) as u16);
        }
    });
    status
}

/// A group that `is_simulated` launches nothing.
pub fn end_group(is_simulated: bool, next: impl FnOnce() -> c_int) -> c_int {
    THREAD.with(|thread| {
        if thread.is_in_library.get()
            || thread.depth.replace(thread.depth.get().saturating_sub(1)) != 1
        {
            return in_library(next);
        }
        thread.group.set(0);
        let mut calls = thread.grouped.take();
        // A child that was forked inside a group has its parent's calls.
        let notes = Recorder::get().map(|recorder| &raw const recorder.notes);
        calls.retain(|call| notes == Some(call.communicator.notes));
        calls.iter().for_each(|call| call.set_state(State::Entered));
        let status = in_library(next);
        let mut followed = Vec::new();
        for call in calls.drain(..).rev() {
            let launch = (call.communicator.serial, call.stream);
            let is_last_on_stream = !followed.contains(&launch);
            followed.extend(is_last_on_stream.then_some(launch));
            if is_simulated { call.refuse() } else { conclude(&call, status, is_last_on_stream) }
        }
        thread.grouped.replace(calls);
        status
    })
}
