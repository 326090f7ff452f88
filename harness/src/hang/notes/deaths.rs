//! Which of a test's processes died first.

use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::file::{Notes, RECENT};
use crate::preload::layout;

/// Processes whose last heartbeats differ by less may have ended together.
const HEARTBEAT_MARGIN: u64 = 200;
/// The same between nodes, whose clocks differ.
const CLOCK_MARGIN: u64 = 1000;
/// `ncclRemoteError`.
const REMOTE_ERROR: u8 = 6;

/// The kernel closes a process's notes as the process ends, and inotify keeps the order.
#[derive(Default)]
pub struct Endings {
    /// `None` if the user has used up all instances.
    watch: Option<OwnedFd>,
    /// The names of all notes that were created on this node.
    pub created: HashSet<OsString>,
    positions: HashMap<OsString, usize>,
}

impl Endings {
    pub fn watch(dir: &Path) -> Self {
        let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let events = WatchFlags::CREATE | WatchFlags::CLOSE_WRITE;
        Self {
            watch: watch.filter(|watch| inotify::add_watch(watch, dir, events).is_ok()),
            ..Self::default()
        }
    }

    pub fn update(&mut self) {
        let Some(watch) = &self.watch else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(watch, &mut buffer);
        while let Ok(event) = reader.next() {
            let name = event
                .file_name()
                .map(|name| Path::new(std::ffi::OsStr::from_bytes(name.to_bytes())));
            let Some(name) =
                name.filter(|name| name.extension().is_some_and(|it| it == layout::SUFFIX))
            else {
                continue;
            };
            if event.events().contains(ReadFlags::CREATE) {
                self.created.insert(name.into());
            } else {
                self.positions.insert(name.into(), self.positions.len());
            }
        }
    }

    /// The process's place in the order of endings, if it has ended.
    pub fn position(&self, notes: &Path) -> Option<usize> {
        self.positions.get(notes.file_name()?).copied()
    }
}

/// A process with notes.
pub struct Life<'a> {
    pub notes: &'a Notes,
    pub has_ended: bool,
    pub is_stopped: bool,
    pub position: Option<usize>,
}

impl Life<'_> {
    fn has_died(&self) -> bool {
        self.has_ended && self.notes.exit_code != Some(0)
    }

    /// Whether the library has told it of a lost peer, so that its own death is a consequence.
    fn has_lost_peer(&self) -> bool {
        self.notes
            .memberships
            .iter()
            .any(|membership| matches!(membership.error, Some((REMOTE_ERROR, _))))
    }
}

/// The index of the process that died before the others, unless all were killed together.
/// `is_awaited` says whether others waited for a process that waited for none.
pub fn first(lives: &[Life], is_awaited: impl Fn(usize) -> bool) -> Option<usize> {
    let mut dead = Vec::from_iter(lives.iter().enumerate().filter(|(_, life)| life.has_died()));
    let earliest = dead.iter().map(|(_, life)| life.notes.last_alive()).min()?;
    let is_ordered = dead.iter().all(|(_, life)| life.position.is_some());
    let margin = if is_ordered { HEARTBEAT_MARGIN } else { CLOCK_MARGIN };
    dead.retain(|(_, life)| life.notes.last_alive() <= earliest + margin);
    // A process that frees much GPU memory may be closed after the peers that its death has failed.
    dead.retain(|(_, life)| !life.has_lost_peer());
    let (index, first) = *dead
        .iter()
        .min_by_key(|(_, life)| life.position)
        .filter(|_| is_ordered || dead.len() == 1)?;
    // A launcher may kill the rest when a rank ends too early, whatever its exit code.
    let may_be_the_cause = |other: &Life| {
        other.has_ended
            && !other.has_died()
            && other.position < first.position
            && other.notes.last_alive() + CLOCK_MARGIN > earliest
    };
    if lives.iter().all(|life| life.has_ended) && lives.iter().any(may_be_the_cause) {
        return None;
    }
    let is_awaited = is_awaited(index);
    let was_at_work =
        |notes: &Notes| notes.calls.last().is_some_and(|call| notes.age_of(call) < RECENT);
    let outlives = |other: &Life| {
        !other.has_ended
            || is_awaited
            || other.has_lost_peer()
            || other.notes.last_alive() > first.notes.last_alive() + margin
            || other.has_died() && (was_at_work(other.notes) || was_at_work(first.notes))
    };
    lives.iter().enumerate().any(|(other, life)| other != index && outlives(life)).then_some(index)
}
