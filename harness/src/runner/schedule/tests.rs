use proptest::prelude::*;

use super::*;

const CPUS: usize = 4;
const GPUS: usize = 3;

/// Each thread's task and slot, as the threads themselves see them.
#[derive(Default)]
struct Observed {
    running: Vec<usize>,
    slots: Vec<(usize, usize, Vec<usize>)>,
    ended: Vec<usize>,
}

fn groups() -> Vec<Group> {
    let group = |suite, max_slots, worker_cost| Group { suite, max_slots, worker_cost };
    vec![group(0, usize::MAX, None), group(1, 2, Some(1.0)), group(1, 2, Some(1.0))]
}

fn work(
    thread: usize,
    schedule: &Schedule,
    tasks: &[(Needs, Vec<usize>)],
    observed: &Mutex<Observed>,
) -> Vec<String> {
    let (mut slot, mut ended, mut violations) = (None, None, Vec::new());
    loop {
        let task = match schedule.next(&mut slot, ended.take()) {
            NextAction::Run { task, .. } => task,
            NextAction::Leave => {
                observed.locked().slots.retain(|(other, ..)| *other != thread);
                schedule.leave(slot.take().unwrap());
                continue;
            }
            NextAction::Done => return violations,
        };
        let (Slot { group, gpus }, (needs, after)) = (slot.as_ref().unwrap(), &tasks[task]);
        let mut now = observed.locked();
        now.slots.retain(|(other, ..)| *other != thread);
        let beside = || now.running.iter().map(|task| &tasks[*task].0);
        let mut check =
            |holds: bool, rule| violations.extend((!holds).then(|| format!("{task}: {rule}")));
        let cpus: usize = beside().chain([needs]).map(|needs| needs.cpus.min(CPUS)).sum();
        check(cpus <= CPUS, "CPUs");
        check(beside().all(|other| other.locks.is_empty() || needs.locks.is_empty()), "the lock");
        check((*group, gpus.len()) == (needs.group, needs.gpus), "its slot");
        check(now.slots.iter().flat_map(|(.., gpus)| gpus).all(|gpu| !gpus.contains(gpu)), "GPUs");
        let workers = now.slots.iter().filter(|(_, group, _)| *group > 0).count();
        check(*group == 0 || workers < 2, "slots");
        check(after.iter().all(|earlier| now.ended.contains(earlier)), "order");
        now.running.push(task);
        now.slots.push((thread, *group, gpus.clone()));
        drop(now);
        std::thread::sleep(std::time::Duration::from_micros(200));
        let mut now = observed.locked();
        now.running.retain(|other| *other != task);
        now.slots.retain(|(other, group, _)| *other != thread || *group > 0);
        now.ended.push(task);
        ended = Some(task);
    }
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn every_task_runs_once_within_what_there_is(
        drawn in prop::collection::vec((0..3usize, 1..6usize, 0..=GPUS, any::<bool>(), 0..9u8, 0..60usize), 0..30),
    ) {
        let tasks: Vec<_> = drawn.iter().enumerate().map(|(index, &(group, cpus, gpus, is_locked, _, earlier))| {
            let locks = BTreeSet::from_iter(is_locked.then(|| "port".to_owned()));
            (Needs { group, cpus, gpus, locks }, Vec::from_iter((earlier < index).then_some(earlier)))
        }).collect();
        let given = tasks.iter().cloned().zip(&drawn).map(|((needs, after), drawn)| Task { needs, after, seconds: drawn.4.into() });
        let (schedule, observed) = (Schedule::new(groups(), given.collect(), CPUS, GPUS), Mutex::default());
        let violations = crate::sync::map_on_threads((0..CPUS).collect(), CPUS, |thread| work(thread, &schedule, &tasks, &observed));
        prop_assert_eq!(violations.concat(), Vec::<String>::new());
        let mut ended = std::mem::take(&mut observed.locked().ended);
        ended.sort_unstable();
        prop_assert_eq!(ended, Vec::from_iter(0..tasks.len()));
    }
}
