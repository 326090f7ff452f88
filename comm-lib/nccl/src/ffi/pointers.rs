//! Handles, lists, strings and versioned structs from C. Values are copied in and out, never
//! borrowed, because the caller's inputs and outputs may overlap.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::Arc;

use comm_lib::{Communicator, Result};

use crate::result::ensure;

/// An `ncclComm_t` that the caller keeps. It is null, or a live [`OwnedHandle`]'s pointer.
#[repr(transparent)]
pub struct Handle<T>(*const T);

impl<T> Handle<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Returns a new reference, which keeps the communicator alive if another thread aborts it.
    #[inline]
    pub fn get(&self) -> Result<Arc<T>> {
        ensure(!self.is_null(), "the communicator is null")?;
        // SAFETY: the pointer came from `Arc::into_raw`, and the caller still holds that reference:
        // no call may begin on a communicator that has been destroyed or aborted.
        unsafe {
            Arc::increment_strong_count(self.0);
            Ok(Arc::from_raw(self.0))
        }
    }
}

/// An `ncclComm_t` that changes owner: init gives it to C, and destroy or abort takes it back.
#[repr(transparent)]
pub struct OwnedHandle<T>(*const T);

impl<T> OwnedHandle<T> {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn new(comm: Arc<T>) -> Self {
        Self(Arc::into_raw(comm))
    }

    pub fn take(self) -> Option<Arc<T>> {
        // SAFETY: the pointer came from `Arc::into_raw` in `new`, and C gives it back only once.
        (!self.0.is_null()).then(|| unsafe { Arc::from_raw(self.0) })
    }
}

/// The length of a call's lists: an argument of that call, or its communicator's size.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Len(c_int);

impl Len {
    pub fn one_per_rank(comm: &Communicator) -> Self {
        Self(comm.size() as c_int)
    }

    pub fn get(self) -> c_int {
        self.0
    }
}

/// An array that the caller has filled in. A null one arrives as `None`.
#[repr(transparent)]
pub struct List<T>(NonNull<T>);

impl<T: Copy> List<T> {
    pub fn read(self, len: Len) -> impl Iterator<Item = T> {
        // SAFETY: the array has `len` initialized entries, and `index` is below `len`.
        (0..len.0).map(move |index| unsafe { self.0.add(index as usize).read() })
    }
}

/// An array for results. A null one arrives as `None`.
#[repr(transparent)]
pub struct OutList<T>(NonNull<T>);

impl<T> OutList<T> {
    pub fn write(self, len: Len, values: impl Iterator<Item = T>) {
        for (index, value) in (0..len.0).zip(values) {
            // SAFETY: the array has room for `len` entries, and `index` is below `len`.
            unsafe { self.0.add(index as usize).write(value) };
        }
    }
}

/// A `const char*` in a config, which may be null.
#[repr(transparent)]
#[derive(Default)]
pub struct CText(*const c_char);

impl CText {
    pub fn read(&self) -> Option<String> {
        // SAFETY: a config's strings end with a NUL, and are valid during the call that reads it.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// A C struct that starts with its size in bytes, and grows with each NCCL release. `T` mirrors it
/// with integers and pointer wrappers. A null one arrives as `None`.
#[repr(transparent)]
pub struct Versioned<T>(NonNull<T>);

impl<T: Default> Versioned<T> {
    /// Fields that the caller's older header lacks keep their defaults.
    pub fn read(self) -> T {
        let mut copy = T::default();
        // SAFETY: the struct's first field is its size, so `size` bytes fit in both structs. They
        // are a prefix of `T`'s fields, as C filled them in.
        unsafe {
            let size = self.0.cast::<usize>().read().min(size_of::<T>());
            self.0.cast::<u8>().copy_to(NonNull::from(&mut copy).cast(), size);
        }
        copy
    }
}
