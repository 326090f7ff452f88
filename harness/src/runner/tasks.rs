//! Turns a plan's pending tests into a schedule.

use foldhash::HashMap;
use indexmap::IndexMap;

use super::plan::SuitePlan;
use super::schedule::{Group, Needs, Schedule, Task};
use super::settings::Settings;
use super::timings::Timings;
use super::{Context, order};
use harness_triage::error::Error;
use harness_triage::model::Gap;

/// Quicker tests keep the runner's order, in which they share fixtures.
const MIN_SECONDS_TO_REORDER: f64 = 1.0;
/// A difference of priority that outweighs the start of any worker.
const STRICT_ORDER_SECONDS: f64 = 1e6;

/// One pending test of a task.
pub struct Item {
    pub plan: usize,
    pub test: usize,
    pub settings: Settings,
    pub gpus: usize,
}

/// Also returns each task's tests, which one thread runs in sequence.
pub fn schedule(
    context: &Context,
    plans: &[SuitePlan],
    timings: &Timings,
) -> (Vec<Vec<Item>>, Schedule) {
    let suite_of = |plan: &SuitePlan| {
        let mut suites = context.config.suites.iter();
        suites.position(|suite| suite.name() == plan.session.suite.name()).expect("of this config")
    };
    let mut items: Vec<_> =
        plans.iter().enumerate().flat_map(|(index, plan)| pending_items(index, plan)).collect();
    // Interleave the variants of a suite, so that they run in parallel.
    items.sort_by_cached_key(|item| (suite_of(&plans[item.plan]), item.test));
    let places: Option<Vec<_>> =
        plans.iter().map(|plan| order::places(context.request, plan)).collect();
    places.iter().for_each(|places| items.sort_by_key(|item| places[item.plan][item.test]));
    let items = grouped(context, plans, items);

    let priorities: Vec<_> = plans.iter().map(|plan| priorities(context, plan, timings)).collect();
    let task_of: HashMap<_, _> = (items.iter().zip(0..))
        .flat_map(|(items, task)| items.iter().map(move |item| ((item.plan, item.test), task)))
        .collect();
    let seconds = |index: usize, own: &[Item]| match places {
        None => own.iter().map(|item| priorities[item.plan][item.test]).sum(),
        Some(_) if context.request.order.seed().is_some() => 0.0,
        Some(_) => (items.len() - index) as f64 * STRICT_ORDER_SECONDS,
    };
    let task = |(index, items): (usize, &Vec<Item>)| {
        let Item { plan, test, .. } = items[0];
        let max = |need: fn(&Item) -> usize| items.iter().map(need).max().unwrap_or_default();
        let locks = items.iter().flat_map(|item| item.settings.locks.clone()).collect();
        let (cpus, gpus) = (max(|item| item.settings.cpus), max(|item| item.gpus));
        let after = plans[plan].listing.tests[test].after.iter();
        Task {
            needs: Needs { group: plan, cpus, gpus, locks },
            seconds: seconds(index, items),
            after: after.filter_map(|earlier| task_of.get(&(plan, *earlier)).copied()).collect(),
        }
    };
    let group = |plan: &SuitePlan| Group {
        suite: suite_of(plan),
        max_slots: max_jobs(plan),
        worker_cost: plan.listing.adapter.worker_cost(),
    };
    let (groups, tasks) =
        (plans.iter().map(group).collect(), items.iter().enumerate().map(task).collect());
    (items, Schedule::new(groups, tasks, context.jobs, context.node.schedulable_gpus(context.jobs)))
}

/// The tests of a group form one task, unless their suite has a fixed order.
fn grouped(context: &Context, plans: &[SuitePlan], items: Vec<Item>) -> Vec<Vec<Item>> {
    let is_ordered = |plan: &SuitePlan| {
        context.jobs.min(max_jobs(plan)) == 1
            || context.request.order.is_given()
            || plan.listing.tests.iter().any(|test| !test.after.is_empty())
    };
    let is_ordered: Vec<_> = plans.iter().map(is_ordered).collect();
    let mut tasks: IndexMap<_, Vec<_>> = IndexMap::new();
    for item in items {
        let group = plans[item.plan].listing.tests[item.test].group.as_ref();
        let group = group.filter(|_| !is_ordered[item.plan]).ok_or(item.test);
        tasks.entry((item.plan, group)).or_default().push(item);
    }
    tasks.into_values().collect()
}

fn max_jobs(plan: &SuitePlan) -> usize {
    let suite = plan.session.suite;
    if suite.jobs.is_none() && plan.listing.adapter.is_sequential() { 1 } else { suite.max_jobs() }
}

fn pending_items(index: usize, plan: &SuitePlan) -> Vec<Item> {
    let (context, mut items, mut gaps) = (plan.session.context, Vec::new(), IndexMap::new());
    let tests = plan.listing.tests.iter().enumerate();
    for (test, listed) in tests.filter(|(test, _)| plan.pending[*test]) {
        let settings = plan.session.settings(Some(listed));
        match context.node.grant(settings.gpus) {
            Ok(gpus) => items.push(Item { plan: index, test, settings, gpus }),
            Err(missing) => drop(gaps.entry(Gap::from(Error::from(missing))).or_insert(&listed.id)),
        }
    }
    for (gap, first) in gaps {
        plan.session.transient_problem(gap.prefixed(&format!("{first} cannot run")));
    }
    items
}

/// Each test's priority, as its expected seconds.
fn priorities(context: &Context, plan: &SuitePlan, timings: &Timings) -> Vec<f64> {
    let tests = &plan.listing.tests;
    let known = timings.of(plan.session.variant, tests).into_iter().zip(tests);
    let seconds = known.map(|(seconds, test)| seconds.or(test.own.cost).unwrap_or(0.0));
    match (context.jobs, max_jobs(plan)) {
        (1, _) => vec![0.0; tests.len()],
        // A suite that runs one test at a time is one long task, and keeps its order.
        (_, 1) => {
            let pending = seconds.zip(&plan.pending).filter(|(_, is_pending)| **is_pending);
            vec![pending.map(|(seconds, _)| seconds).sum(); tests.len()]
        }
        _ => seconds
            .map(|seconds| if seconds < MIN_SECONDS_TO_REORDER { 0.0 } else { seconds })
            .collect(),
    }
}
