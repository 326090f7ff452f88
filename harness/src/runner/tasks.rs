//! Turns a plan's pending tests into a schedule.

use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};

use super::Context;
use super::plan::SuitePlan;
use super::schedule::{Group, Needs, Schedule, Task};
use super::settings::Settings;
use super::timings::Timings;
use harness_triage::error::Error;
use harness_triage::model::Gap;

/// Quicker tests keep the runner's order, in which they share fixtures.
const WORTH_MOVING: f64 = 1.0;

/// A test of a task, as a thread sees it.
pub struct Job {
    pub part: usize,
    pub test: usize,
    pub settings: Settings,
    pub gpus: usize,
}

/// Gives also each task's tests, which one thread runs in a row.
pub fn schedule(
    context: &Context,
    parts: &[SuitePlan],
    timings: &Timings,
) -> (Vec<Vec<Job>>, Schedule) {
    let suite_of = |part: &SuitePlan| {
        let mut suites = context.config.suites.iter();
        suites.position(|suite| suite.name() == part.session.suite.name()).expect("of this config")
    };
    let mut jobs: Vec<_> =
        parts.iter().enumerate().flat_map(|(place, part)| jobs_of(place, part)).collect();
    // Variants take turns, so that they run side by side.
    jobs.sort_by_cached_key(|job| (suite_of(&parts[job.part]), job.test));

    let jobs = grouped(context, parts, jobs);

    let urgency: Vec<_> = parts.iter().map(|part| urgency(context, part, timings)).collect();
    let places: HashMap<_, _> = (jobs.iter().zip(0..))
        .flat_map(|(jobs, task)| jobs.iter().map(move |job| ((job.part, job.test), task)))
        .collect();
    let task = |jobs: &Vec<Job>| {
        let Job { part, test, .. } = jobs[0];
        let most = |need: fn(&Job) -> usize| jobs.iter().map(need).max().unwrap_or_default();
        let locks: IndexSet<_> = jobs.iter().flat_map(|job| &job.settings.locks).collect();
        Task {
            needs: Needs {
                group: part,
                cpus: most(|job| job.settings.cpus),
                gpus: most(|job| job.gpus),
                locks: locks.into_iter().cloned().collect(),
            },
            seconds: jobs.iter().map(|job| urgency[part][job.test]).sum(),
            after: parts[part].listing.tests[test]
                .after
                .iter()
                .filter_map(|earlier| places.get(&(part, *earlier)).copied())
                .collect(),
        }
    };
    let group = |part: &SuitePlan| Group {
        suite: suite_of(part),
        most_seats: most_jobs(part),
        worker_cost: part.listing.adapter.worker_cost(),
    };
    let (groups, tasks) = (parts.iter().map(group).collect(), jobs.iter().map(task).collect());
    (jobs, Schedule::new(groups, tasks, context.jobs, context.node.places(context.jobs)))
}

/// The tests of a group are one task, unless their suite runs in an order of its own.
fn grouped(context: &Context, parts: &[SuitePlan], jobs: Vec<Job>) -> Vec<Vec<Job>> {
    let is_ordered = |part: &SuitePlan| {
        context.jobs.min(most_jobs(part)) == 1
            || part.listing.tests.iter().any(|test| !test.after.is_empty())
    };
    let is_ordered: Vec<_> = parts.iter().map(is_ordered).collect();
    let mut tasks: IndexMap<_, Vec<_>> = IndexMap::new();
    for job in jobs {
        let group = parts[job.part].listing.tests[job.test].group.as_ref();
        let group = group.filter(|_| !is_ordered[job.part]).ok_or(job.test);
        tasks.entry((job.part, group)).or_default().push(job);
    }
    tasks.into_values().collect()
}

fn most_jobs(part: &SuitePlan) -> usize {
    let suite = part.session.suite;
    if suite.jobs.is_none() && part.listing.adapter.is_sequential() { 1 } else { suite.most_jobs() }
}

fn jobs_of(place: usize, part: &SuitePlan) -> Vec<Job> {
    let (context, mut jobs, mut lacks) = (part.session.context, Vec::new(), IndexMap::new());
    for (test, listed) in
        part.listing.tests.iter().enumerate().filter(|(test, _)| part.pending[*test])
    {
        let settings = part.session.settings(Some(listed));
        match context.node.grant(settings.gpus) {
            Ok(gpus) => jobs.push(Job { part: place, test, settings, gpus }),
            Err(lack) => drop(lacks.entry(Gap::from(Error::from(lack))).or_insert(&listed.id)),
        }
    }
    for (gap, first) in lacks {
        let gap = gap.prefixed(&format!("{first} cannot run"));
        context.sink.transient_problem(Some(&part.session.variant.label), gap);
    }
    jobs
}

/// The seconds by which each test is ranked.
fn urgency(context: &Context, part: &SuitePlan, timings: &Timings) -> Vec<f64> {
    let tests = &part.listing.tests;
    let known = timings.of(part.session.variant, tests).into_iter().zip(tests);
    let seconds = known.map(|(seconds, test)| seconds.or(test.own.cost).unwrap_or(0.0));
    match (context.jobs, most_jobs(part)) {
        (1, _) => vec![0.0; tests.len()],
        // A suite that runs one test at a time is one long task, and keeps its order.
        (_, 1) => vec![
            seconds
                .zip(&part.pending)
                .filter(|(_, is_pending)| **is_pending)
                .map(|(seconds, _)| seconds)
                .sum();
            tests.len()
        ],
        _ => seconds.map(|seconds| if seconds < WORTH_MOVING { 0.0 } else { seconds }).collect(),
    }
}
