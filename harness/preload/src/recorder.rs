//! The process's notes and its table of communicators. A forked child starts its own.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::communicator::{Communicator, Identity};
use crate::environment::{path, variable};
use crate::layout::{self, MAX_COMMUNICATORS, header};
use crate::notes::Notes;
use crate::streams::Events;
use crate::variables;

static RECORDER: AtomicPtr<Recorder> = AtomicPtr::new(null_mut());
/// Set by the thread that creates the recorder, and cleared when it is done.
static IS_STARTING: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn __register_atfork(
        before: usize,
        parent: usize,
        child: extern "C" fn(),
        library: usize,
    ) -> c_int;
}

pub struct Recorder {
    pub notes: Notes,
    pub pid: u32,
    /// The library's handle for each communicator, or 0. Calls search these without a lock.
    handles: [AtomicUsize; MAX_COMMUNICATORS],
    /// They are never freed, since another thread may still be in one of their calls.
    communicators: [AtomicPtr<Communicator>; MAX_COMMUNICATORS],
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    serial: u64,
    /// How often this process has joined each id as each rank.
    joins: BTreeMap<(u64, u32), u64>,
    /// By thread and, for a thread that makes several ranks, by size and rank.
    owners: BTreeMap<(u32, Option<(u32, u32)>), u32>,
    /// The id that each thread has joined last.
    last_ids: BTreeMap<u32, u64>,
}

impl Recorder {
    /// `None` until a communicator has been created with recording on.
    pub fn get() -> Option<&'static Self> {
        // SAFETY: the pointer is null or a leaked box.
        unsafe { RECORDER.load(Ordering::Acquire).as_ref() }
    }

    /// Calls `on_start` if it has created the recorder. Without notes, calls are only passed on.
    pub fn get_or_start(on_start: fn(&'static Self)) -> Option<&'static Self> {
        static AT_FORK: Once = Once::new();
        extern "C" fn forget() {
            RECORDER.store(null_mut(), Ordering::Release);
            IS_STARTING.store(false, Ordering::Release);
        }
        let dir = path(variables::NOTES)?;
        // SAFETY: this is `pthread_atfork`, for a library that is never unloaded.
        AT_FORK.call_once(|| _ = unsafe { __register_atfork(0, 0, forget, 0) });
        while IS_STARTING.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
        }
        if Self::get().is_none()
            && let Some(notes) = Notes::create(dir)
        {
            let recorder = Box::leak(Box::new(Self::new(notes)));
            RECORDER.store(recorder, Ordering::Release);
            on_start(recorder);
        }
        IS_STARTING.store(false, Ordering::Release);
        Self::get()
    }

    fn new(notes: Notes) -> Self {
        let number = |name: &CStr| variable(name)?.to_str().ok()?.parse::<u32>().ok();
        let mut launchers = variables::LAUNCHERS.into_iter();
        if let Some((rank, size)) =
            launchers.find_map(|(rank, size)| number(rank).zip(number(size)))
        {
            notes.set(header::LAUNCHER_RANK, u64::from(rank) + 1);
            notes.set(header::LAUNCHER_SIZE, size.into());
        }
        Self {
            notes,
            pid: std::process::id(),
            handles: [const { AtomicUsize::new(0) }; _],
            communicators: [const { AtomicPtr::new(null_mut()) }; _],
            table: Mutex::default(),
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn at(&self, slot: usize) -> Option<&'static Communicator> {
        // SAFETY: the pointer is null or a leaked box.
        unsafe { self.communicators[slot].load(Ordering::Acquire).as_ref() }
    }

    fn all(&self) -> impl Iterator<Item = &'static Communicator> {
        (0..MAX_COMMUNICATORS).map_while(|slot| self.at(slot))
    }

    pub fn open(&self) -> impl Iterator<Item = &'static Communicator> {
        self.all().filter(|communicator| communicator.is_open())
    }

    pub fn find(&self, handle: usize) -> Option<&'static Communicator> {
        let is_wanted = |own: &AtomicUsize| own.load(Ordering::Acquire) == handle;
        self.at(self.handles.iter().position(is_wanted).filter(|_| handle != 0)?)
    }

    /// With the handle 0, no later call finds the communicator.
    pub fn set_handle(&self, communicator: &Communicator, handle: usize) {
        for (slot, own) in self.handles.iter().enumerate() {
            if self.at(slot).is_some_and(|other| std::ptr::eq(other, communicator)) {
                own.store(handle, Ordering::Release);
            } else if handle != 0 {
                // The library reuses the addresses of communicators that are gone.
                let _ = own.compare_exchange(handle, 0, Ordering::AcqRel, Ordering::Relaxed);
            }
        }
    }

    /// An id may be used again, as under `NCCL_COMM_ID`. Each use makes another communicator.
    pub fn unique_id(&self, id: u64, rank: u32) -> u64 {
        let mut table = self.table();
        let joins = table.joins.entry((id, rank)).or_default();
        *joins += 1;
        layout::mix(id, *joins) >> 16
    }

    /// Tells a process's ranks apart. A thread that joins one communicator at a time is one rank.
    pub fn owner(&self, id: u64, rank: u32, size: u32, is_one_of_several: bool) -> u32 {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static THREAD: u32 = THREADS.fetch_add(1, Ordering::Relaxed));
        let (thread, mut table) = (THREAD.with(|thread| *thread), self.table());
        let is_one_of_several = table.last_ids.insert(thread, id) == Some(id) || is_one_of_several;
        let next = table.owners.len() as u32;
        *table.owners.entry((thread, is_one_of_several.then_some((size, rank)))).or_insert(next)
    }

    /// Takes a free slot, or else that of the oldest closed communicator.
    pub fn add(&'static self, identity: Identity) -> Option<&'static Communicator> {
        let mut table = self.table();
        let closed = || self.all().enumerate().filter(|(_, other)| !other.is_open());
        let oldest = || closed().min_by_key(|(_, other)| other.serial).map(|(slot, _)| slot);
        let free = Some(self.all().count()).filter(|slot| *slot < MAX_COMMUNICATORS);
        let Some(slot) = free.or_else(oldest) else {
            self.notes.set(header::HAS_OVERFLOWED, 1);
            return None;
        };
        table.serial += 1;
        if self.all().any(|other| other.identity.id == identity.id) {
            self.notes.has_several_ranks.store(true, Ordering::Relaxed);
        }
        self.handles[slot].store(0, Ordering::Release);
        let new = Communicator::new(&self.notes, slot, table.serial, identity, Events::new());
        self.communicators[slot].store(Box::leak(Box::new(new)), Ordering::Release);
        self.at(slot)
    }

    /// The number by which the harness's messages call the rank that holds `communicator`.
    pub fn world_rank(&self, communicator: &Communicator) -> u32 {
        let (own, has_several) =
            (communicator.identity, self.notes.has_several_ranks.load(Ordering::Relaxed));
        let same_rank =
            self.open().filter(|other| !has_several || other.identity.owner == own.owner);
        let largest =
            same_rank.max_by_key(|other| (other.identity.size, std::cmp::Reverse(other.serial)));
        let largest = largest.map_or(own, |largest| largest.identity);
        match !has_several && self.notes.get(header::LAUNCHER_SIZE) > largest.size.into() {
            true => self.notes.get(header::LAUNCHER_RANK) as u32 - 1,
            false => largest.rank,
        }
    }
}
