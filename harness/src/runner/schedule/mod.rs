//! Hands tasks to threads, the longest first, within CPU slots, GPUs and locks.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, PoisonError};

use foldhash::HashSet;
use indexmap::IndexSet;

use crate::supervisor::cancel;
use crate::sync::Locked;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Needs {
    /// An index into the schedule's groups.
    pub group: usize,
    pub cpus: usize,
    pub gpus: usize,
    pub locks: BTreeSet<String>,
}

pub struct Task {
    pub needs: Needs,
    /// The expected duration. Among equals, the earlier task goes first.
    pub seconds: f64,
    /// The tasks that must end before this one starts.
    pub after: Vec<usize>,
}

/// The tasks of one variant.
pub struct Group {
    /// The groups of one suite share `max_slots`.
    pub suite: usize,
    pub max_slots: usize,
    /// The seconds that a worker takes to start, if tasks run in workers.
    pub worker_cost: Option<f64>,
}

/// A thread's claim on a group and on GPUs. A thread with a worker keeps it between tasks.
pub struct Slot {
    pub group: usize,
    pub gpus: Vec<usize>,
}

pub enum NextAction {
    Run {
        task: usize,
        then: Option<usize>,
    },
    /// End the thread's worker, and then free the slot.
    Leave,
    Done,
}

pub struct Schedule {
    groups: Vec<Group>,
    /// Tasks with equal needs share a queue, so that a choice looks only at the heads.
    queues: IndexSet<Needs>,
    tasks: Vec<Entry>,
    by_priority: Vec<usize>,
    state: Mutex<State>,
    changed: Condvar,
}

struct Entry {
    queue: usize,
    order: usize,
    seconds: f64,
    dependents: Vec<usize>,
}

#[derive(Default)]
struct State {
    /// For each queue, the tasks that may start, as indices into `by_priority`.
    ready: Vec<BTreeSet<usize>>,
    /// For each task, the number of unfinished dependencies.
    awaited: Vec<usize>,
    free_cpus: usize,
    free_gpus: BTreeSet<usize>,
    unhealthy_gpus: HashSet<usize>,
    locks: HashSet<String>,
    /// For each suite, the number of slots in use.
    slots: Vec<usize>,
    stopped_groups: HashSet<usize>,
    is_stopped: bool,
}

impl Schedule {
    pub fn new(groups: Vec<Group>, tasks: Vec<Task>, cpus: usize, gpus: usize) -> Self {
        let mut queues = IndexSet::new();
        let entry = |task: &Task| {
            let needs = Needs { cpus: task.needs.cpus.min(cpus), ..task.needs.clone() };
            let (queue, _) = queues.insert_full(needs);
            Entry { queue, order: 0, seconds: task.seconds, dependents: Vec::new() }
        };
        let mut entries: Vec<_> = tasks.iter().map(entry).collect();
        for (index, task) in tasks.iter().enumerate() {
            for &earlier in &task.after {
                entries[earlier].dependents.push(index);
                // A dependency of a long task is as urgent as that task.
                entries[earlier].seconds =
                    entries[earlier].seconds.max(tasks[earlier].seconds + task.seconds);
            }
        }
        let mut by_priority: Vec<_> = (0..tasks.len()).collect();
        by_priority.sort_by(|a, b| entries[*b].seconds.total_cmp(&entries[*a].seconds));
        let mut state = State {
            ready: vec![BTreeSet::new(); queues.len()],
            awaited: tasks.iter().map(|task| task.after.len()).collect(),
            free_cpus: cpus,
            free_gpus: (0..gpus).collect(),
            slots: vec![0; groups.iter().map(|group| group.suite + 1).max().unwrap_or(0)],
            ..State::default()
        };
        for (order, &task) in by_priority.iter().enumerate() {
            entries[task].order = order;
            if state.awaited[task] == 0 {
                state.ready[entries[task].queue].insert(order);
            }
        }
        let (state, changed) = (Mutex::new(state), Condvar::new());
        Self { groups, queues, tasks: entries, by_priority, state, changed }
    }

    /// Waits for a thread's next action. `ended`, its last task, is ended under the same lock, so
    /// that a thread with a worker has the first claim on the freed resources.
    pub fn next(&self, slot: &mut Option<Slot>, ended: Option<usize>) -> NextAction {
        let mut state = self.state.locked();
        if let Some(task) = ended {
            self.end(&mut state, task);
            let has_no_worker = |slot: &mut Slot| self.groups[slot.group].worker_cost.is_none();
            slot.take_if(has_no_worker)
                .into_iter()
                .for_each(|slot| self.free_slot(&mut state, slot));
            self.changed.notify_all();
        }
        loop {
            if state.is_stopped || cancel::reason().is_some() {
                return if slot.is_some() { NextAction::Leave } else { NextAction::Done };
            }
            let best = self.first(&state, |needs| self.has_room(&state, needs, slot.as_ref()));
            match (&*slot, best) {
                (None, Some(queue)) => {
                    *slot = Some(self.take_slot(&mut state, queue));
                    return self.start(&mut state, queue);
                }
                (None, None) if state.slots.iter().all(|n| *n == 0) => return NextAction::Done,
                (None, None) => {}
                (Some(slot), best) => match self.next_queue(&state, slot, best) {
                    Some(Some(queue)) => return self.start(&mut state, queue),
                    Some(None) => {}
                    None => return NextAction::Leave,
                },
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// The queue that a thread with a slot runs next, `Some(None)` to wait, or `None` to leave.
    fn next_queue(&self, state: &State, slot: &Slot, best: Option<usize>) -> Option<Option<usize>> {
        let suits = |needs: &Needs| needs.group == slot.group && needs.gpus == slot.gpus.len();
        if slot.gpus.iter().any(|gpu| state.unhealthy_gpus.contains(gpu)) {
            return None;
        }
        let seconds =
            |queue: usize| self.head(state, queue).map_or(0.0, |task| self.tasks[task].seconds);
        // Leaving costs one worker start in the other group, and perhaps another on returning.
        let switch_cost = 2.0 * self.groups[slot.group].worker_cost.unwrap_or_default();
        match (self.first(state, |needs| suits(needs) && state.is_free(needs)), best) {
            (Some(own), Some(best)) => {
                (seconds(best) <= seconds(own) + switch_cost).then_some(Some(own))
            }
            (_, Some(_)) => None,
            (_, None) => self.first(state, suits).map(|_| None),
        }
    }

    fn head(&self, state: &State, queue: usize) -> Option<usize> {
        state.ready[queue].first().map(|order| self.by_priority[*order])
    }

    /// The queue with the most urgent task, among those whose needs fit.
    fn first(&self, state: &State, fits: impl Fn(&Needs) -> bool) -> Option<usize> {
        let heads =
            state.ready.iter().zip(0..).filter_map(|(ready, queue)| Some((ready.first()?, queue)));
        let is_open = |needs: &Needs| !state.stopped_groups.contains(&needs.group) && fits(needs);
        heads.filter(|(_, queue)| is_open(&self.queues[*queue])).min().map(|(_, queue)| queue)
    }

    /// Whether `needs` could be met once the slot `own` is freed.
    fn has_room(&self, state: &State, needs: &Needs, own: Option<&Slot>) -> bool {
        let group = &self.groups[needs.group];
        let own_slots =
            own.filter(|slot| self.groups[slot.group].suite == group.suite).iter().count();
        state.is_free(needs)
            && needs.gpus <= state.free_gpus.len() + own.map_or(0, |slot| slot.gpus.len())
            && state.slots[group.suite] - own_slots < group.max_slots
    }

    fn take_slot(&self, state: &mut State, queue: usize) -> Slot {
        let Needs { group, gpus, .. } = self.queues[queue];
        state.slots[self.groups[group].suite] += 1;
        let gpus = std::iter::from_fn(|| state.free_gpus.pop_first()).take(gpus).collect();
        Slot { group, gpus }
    }

    fn start(&self, state: &mut State, queue: usize) -> NextAction {
        let order = state.ready[queue].pop_first().expect("chosen for its head");
        state.free_cpus -= self.queues[queue].cpus;
        state.locks.extend(self.queues[queue].locks.iter().cloned());
        NextAction::Run { task: self.by_priority[order], then: self.head(state, queue) }
    }

    fn end(&self, state: &mut State, task: usize) {
        let needs = &self.queues[self.tasks[task].queue];
        state.free_cpus += needs.cpus;
        state.locks.retain(|lock| !needs.locks.contains(lock));
        for &dependent in &self.tasks[task].dependents {
            state.awaited[dependent] -= 1;
            if state.awaited[dependent] == 0 {
                state.ready[self.tasks[dependent].queue].insert(self.tasks[dependent].order);
            }
        }
    }

    fn free_slot(&self, state: &mut State, mut slot: Slot) {
        state.slots[self.groups[slot.group].suite] -= 1;
        slot.gpus.retain(|gpu| !state.unhealthy_gpus.contains(gpu));
        state.free_gpus.extend(slot.gpus);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.locked());
        self.changed.notify_all();
    }

    pub fn leave(&self, slot: Slot) {
        self.change(|state| self.free_slot(state, slot));
    }

    pub fn retire(&self, gpu: usize) {
        self.change(|state| {
            state.unhealthy_gpus.insert(gpu);
            state.free_gpus.remove(&gpu);
        });
    }

    /// Starts no more tasks.
    pub fn stop(&self) {
        self.change(|state| state.is_stopped = true);
    }

    /// Returns false if the group was already stopped.
    pub fn stop_group(&self, group: usize) -> bool {
        let was_going = self.state.locked().stopped_groups.insert(group);
        self.changed.notify_all();
        was_going
    }
}

impl State {
    fn is_free(&self, needs: &Needs) -> bool {
        needs.cpus <= self.free_cpus && !needs.locks.iter().any(|lock| self.locks.contains(lock))
    }
}

#[cfg(test)]
mod tests;
