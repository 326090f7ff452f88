//! A rank that dies ends its communicator, even if no call needs it. One that leaves does not.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Team;
use super::progress::Fate;
use crate::{Error, ErrorKind};

/// A call that needs the dead rank fails within this time, and its error says more.
const TIME_FOR_CALLS: Duration = Duration::from_millis(700);

static TEAMS: Mutex<Vec<Weak<Team>>> = Mutex::new(Vec::new());

/// Many programs exit without destroying their communicators, while other ranks work on.
pub(super) fn leave_at_exit(team: &Arc<Team>) {
    extern "C" fn leave_all() {
        // In a forked child the lock may never be free.
        let Ok(teams) = TEAMS.try_lock() else { return };
        teams.iter().filter_map(Weak::upgrade).for_each(|team| team.leave());
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the C library runs the handler before it unloads this one.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(leave_all) });
    let mut teams = TEAMS.lock().unwrap_or_else(PoisonError::into_inner);
    teams.retain(|team| team.strong_count() > 0);
    teams.push(Arc::downgrade(team));
}

/// The first death that this rank has seen, and when.
#[derive(Default)]
pub(super) struct Vigil(Option<(usize, Instant)>);

impl Vigil {
    pub fn look(&mut self, team: &Team) {
        match self.0 {
            None => self.0 = dead_rank(team).map(|rank| (rank, Instant::now())),
            Some((rank, seen)) if seen.elapsed() > TIME_FOR_CALLS && team.check().is_ok() => {
                team.fail(Error::new(ErrorKind::Remote, format!("rank {rank} died")));
            }
            Some(_) => {}
        }
    }
}

/// A look at a process is slow, so each rank watches only the next of its machine.
fn dead_rank(team: &Team) -> Option<usize> {
    let others = (1..team.size).map(|step| (team.rank + step) % team.size);
    let staying = others.filter(|rank| team.presence(*rank).fate() != Fate::Left);
    let (local, remote): (Vec<_>, Vec<_>) = staying.partition(|rank| team.place(*rank).is_some());
    local.into_iter().take(1).chain(remote).find(|rank| team.has_died(*rank))
}
