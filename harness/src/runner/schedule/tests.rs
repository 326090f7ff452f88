use proptest::prelude::*;

use super::*;

const CPUS: usize = 4;
const GPUS: usize = 3;

/// Each thread's task and seat, as the threads themselves see them.
#[derive(Default)]
struct Floor {
    running: Vec<usize>,
    seats: Vec<(usize, usize, Vec<usize>)>,
    ended: Vec<usize>,
}

fn groups() -> Vec<Group> {
    let group = |suite, most_seats, worker_cost| Group { suite, most_seats, worker_cost };
    vec![group(0, usize::MAX, None), group(1, 2, Some(1.0)), group(1, 2, Some(1.0))]
}

fn work(
    thread: usize,
    schedule: &Schedule,
    tasks: &[(Needs, Vec<usize>)],
    floor: &Mutex<Floor>,
) -> Vec<String> {
    let (mut slot, mut ended, mut faults) = (None, None, Vec::new());
    loop {
        let task = match schedule.next(&mut slot, ended.take()) {
            NextAction::Run { task, .. } => task,
            NextAction::Leave => {
                floor.locked().seats.retain(|(own, ..)| *own != thread);
                schedule.leave(slot.take().unwrap());
                continue;
            }
            NextAction::Done => return faults,
        };
        let (Slot { group, gpus }, (needs, after)) = (slot.as_ref().unwrap(), &tasks[task]);
        let mut now = floor.locked();
        now.seats.retain(|(own, ..)| *own != thread);
        let beside = || now.running.iter().map(|task| &tasks[*task].0);
        let rules = [
            (
                beside().chain([needs]).map(|needs| needs.cpus.min(CPUS)).sum::<usize>() <= CPUS,
                "CPUs",
            ),
            (beside().all(|other| other.locks.is_empty() || needs.locks.is_empty()), "the lock"),
            ((*group, gpus.len()) == (needs.group, needs.gpus), "its seat"),
            (
                now.seats.iter().all(|(.., other)| other.iter().all(|gpu| !gpus.contains(gpu))),
                "GPUs",
            ),
            (
                *group == 0 || now.seats.iter().filter(|(_, group, _)| *group > 0).count() < 2,
                "seats",
            ),
            (after.iter().all(|earlier| now.ended.contains(earlier)), "order"),
        ];
        faults.extend(
            rules.iter().filter(|(holds, _)| !holds).map(|(_, rule)| format!("{task}: {rule}")),
        );
        now.running.push(task);
        now.seats.push((thread, *group, gpus.clone()));
        drop(now);
        std::thread::sleep(std::time::Duration::from_micros(200));
        let mut now = floor.locked();
        now.running.retain(|own| *own != task);
        now.seats.retain(|(own, group, _)| *own != thread || *group > 0);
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
        let tasks: Vec<_> = drawn.iter().enumerate().map(|(place, &(group, cpus, gpus, is_locked, _, earlier))| {
            let locks = Vec::from_iter(is_locked.then(|| "port".to_owned()));
            (Needs { group, cpus, gpus, locks }, Vec::from_iter((earlier < place).then_some(earlier)))
        }).collect();
        let given = tasks.iter().cloned().zip(&drawn).map(|((needs, after), drawn)| Task { needs, after, seconds: drawn.4.into() });
        let (schedule, floor) = (Schedule::new(groups(), given.collect(), CPUS, GPUS), Mutex::default());
        let faults = crate::sync::map_on_threads((0..CPUS).collect(), CPUS, |thread| work(thread, &schedule, &tasks, &floor));
        prop_assert_eq!(faults.concat(), Vec::<String>::new());
        let mut ended = std::mem::take(&mut floor.locked().ended);
        ended.sort_unstable();
        prop_assert_eq!(ended, Vec::from_iter(0..tasks.len()));
    }
}
