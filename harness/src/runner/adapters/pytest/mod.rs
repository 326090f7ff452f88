//! pytest, in long-lived workers, through the plug-in beside this file. When a test hangs or takes
//! its worker down, it is blamed and a new worker goes on with the rest.

mod events;
mod outcome;
mod process;
mod transport;
mod worker;

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::env_filters::PYTEST_OPTIONS;
use super::{Adapter, Listed, Listing};
use crate::config::TestPattern;
use crate::runner::attempt::{Attempt, WorkerUse};
use crate::runner::session::Session;
use crate::sync::Locked;
use events::{ParameterOrders, Request, test_id};
use harness_triage::error::Result;
use harness_triage::model::{Outcome, Results, TestId};
use process::PytestProcess;
use worker::{Response, Worker};

pub const PLUGIN: [(&str, &str); 5] = [
    ("harness_capture.py", include_str!("harness_capture.py")),
    ("harness_listing.py", include_str!("harness_listing.py")),
    ("harness_pytest.py", include_str!("harness_pytest.py")),
    ("harness_channel.py", include_str!("harness_channel.py")),
    ("harness_forks.py", include_str!("harness_forks.py")),
];
/// Plug-in marks under which a test relies on earlier tests in its process.
const ORDERING_MARKS: [&str; 3] = ["dependency", "order", "incremental"];
/// The prefixes of the options that affect only what pytest prints.
const DISPLAY_OPTIONS: &str = "-v -q -r -s --verbose --tb= --color= --durations=";

struct Pytest {
    node_ids: Vec<String>,
    startup_seconds: f64,
    is_sequential: bool,
    /// By thread. The worker that listed the tests is under `None` until a thread adopts it.
    workers: Mutex<HashMap<Option<usize>, Worker>>,
    /// Whether pytest's own `-x` or `--maxfail` has stopped the suite.
    is_stopped: AtomicBool,
    /// From the worker that listed the tests.
    parameter_orders: ParameterOrders,
    warnings: Option<Mutex<WarningBudget>>,
}

/// pytest's `max_warnings` is for the whole suite, of which each worker sees a part.
struct WarningBudget {
    max: u64,
    /// The warnings of the collection, and of each test's latest round.
    count: u64,
    by_test: HashMap<usize, u64>,
}

impl WarningBudget {
    /// Fails for the test that takes the count over the limit.
    fn note(&mut self, test: usize, warnings: u64) -> Result<()> {
        let was_over = self.count > self.max && !self.by_test.is_empty();
        self.count = self.count + warnings - self.by_test.insert(test, warnings).unwrap_or(0);
        if self.count > self.max && !was_over {
            bail!(Runner, "there are more warnings than pytest's max_warnings of {}", self.max);
        }
        Ok(())
    }
}

/// The number of tests without the inherited `PYTEST_ADDOPTS`, if it may hold a plug-in's filter.
/// `None` also if pytest does not start without those options, since they are then needed.
fn count_without_addopts(session: &mut Session, gpus: Option<&[usize]>) -> Option<usize> {
    let options = crate::supervisor::variable(&session.runner().ok()?, PYTEST_OPTIONS)?;
    let is_for_display = |word: &str| super::starts_with_any(DISPLAY_OPTIONS, word);
    if session.environment.variables.contains_key(PYTEST_OPTIONS)
        || options.to_string_lossy().split_whitespace().all(is_for_display)
    {
        return None;
    }
    session.environment.variables.insert(PYTEST_OPTIONS.into(), "".into());
    let collected = PytestProcess::start(session, gpus, true)
        .and_then(|mut pytest| pytest.collect(session, drop));
    session.environment.variables.remove(PYTEST_OPTIONS);
    Some(collected.ok()?.tests.len())
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let context = session.context;
    context.sink.progress.busy(&format!("{}: collecting", session.variant.label));
    // Tests decide what to skip at import, so the collection must see as many GPUs as they will.
    let wanted = session.settings(None).gpus;
    let gpus = wanted.map(|_| Vec::from_iter(0..context.node.grant(wanted).unwrap_or(0)));
    let unfiltered = count_without_addopts(session, gpus.as_deref());
    let started = Instant::now();
    let (worker, collection) = Worker::start(session, gpus.as_deref(), true)?;
    if let Some(all) = unfiltered.filter(|all| *all > collection.tests.len()) {
        let (left, advice) = (collection.tests.len(), "unset it, or put it in the suite's `env`");
        bail!(Runner, "the inherited {PYTEST_OPTIONS} leaves {left} of {all} tests; {advice}");
    }
    session.add_facts(collection.facts);

    let (mut tests, mut node_ids, mut seen) = (Vec::new(), Vec::new(), HashSet::default());
    let mut last_ordered = None;
    for test in collection.tests {
        let mut listed = Listed { labels: test.labels, ..test_id(&test.node_id).into() };
        if !seen.insert(listed.id.clone()) {
            bail!(Runner, "two tests are both named {}; check pytest's rootdir", listed.id);
        }
        listed.group = test.scope.or((!test.groups.is_empty()).then(|| test.groups.join("_")));
        listed.own.locks = test.groups;
        if listed.labels.iter().any(|label| ORDERING_MARKS.contains(&&**label)) {
            listed.after.extend(last_ordered.replace(tests.len()));
        }
        tests.push(listed);
        node_ids.push(test.node_id);
    }
    let warnings =
        |max| WarningBudget { max, count: collection.warnings, by_test: HashMap::default() };
    let adapter = Box::new(Pytest {
        node_ids,
        startup_seconds: started.elapsed().as_secs_f64(),
        is_sequential: collection.reports_on_session || last_ordered.is_some(),
        workers: Mutex::new(HashMap::from_iter([(None, worker)])),
        is_stopped: AtomicBool::new(false),
        parameter_orders: collection.parameter_orders,
        warnings: collection.max_warnings.map(warnings).map(Mutex::new),
    });
    let is_complete = !session.suite.args.iter().any(|word| word.contains("::"));
    Ok(Listing { tests, unselected: collection.deselected, is_complete, adapter })
}

impl Pytest {
    fn worker_for(&self, attempt: &Attempt) -> Result<Worker> {
        let mut workers = self.workers.locked();
        // The worker that listed the tests is kept for the thread that gets its GPUs.
        let is_elsewhere = |spare: &Worker| match (spare.gpus.as_deref(), attempt.gpus) {
            (Some(own @ [_, ..]), Some(wanted)) => !own.iter().any(|gpu| wanted.contains(gpu)),
            _ => false,
        };
        let may_adopt = !workers.get(&None).is_some_and(is_elsewhere);
        let kept = workers
            .remove(&Some(attempt.thread))
            .or_else(|| may_adopt.then(|| workers.remove(&None))?);
        drop(workers);
        match kept {
            // After a failure, the state that caused it may still be in the worker.
            Some(worker) if worker.gpus.as_deref() != attempt.gpus || attempt.follows_failure => {
                worker.close(attempt.session)
            }
            Some(worker) => return Ok(worker),
            None => {}
        }
        self.new_worker(attempt)
    }

    fn new_worker(&self, attempt: &Attempt) -> Result<Worker> {
        let (worker, collection) = Worker::start(attempt.session, attempt.gpus, false)?;
        // The hash seed does not fix the order of a set of objects that are hashed by address.
        for (function, hashes) in &collection.parameter_orders {
            let first = self.parameter_orders.get(function);
            if first.is_some_and(|first| first.0 == hashes.0 && first.1 != hashes.1) {
                let what = format!("the parameters of {function} in different orders");
                let why = "so one id means another value in each; sort them";
                bail!(Runner, "two workers have {what}, {why}");
            }
        }
        Ok(worker)
    }
}

impl Adapter for Pytest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        if self.is_stopped.load(Ordering::Relaxed) {
            return Ok(Vec::new());
        }
        let (session, mut worker) = (attempt.session, self.worker_for(attempt)?);
        let id_of = |test: usize| &*self.node_ids[test];
        let (node_id, next) = (Some(id_of(attempt.test)), attempt.then.map(id_of));
        let request = Request { node_id, next, stacks_after: None };
        loop {
            let (earlier_tests, is_fresh) = (worker.requests, worker.requests == 0);
            let Response { result, stops, warnings, has_leaked, holds_resources } =
                worker.run(attempt, request)?;
            if let Some(budget) = &self.warnings {
                session.record_problem(budget.locked().note(attempt.test, warnings));
            }
            self.is_stopped.fetch_or(stops, Ordering::Relaxed);
            match result {
                Ok(result) if is_fresh || result.outcome != Outcome::Blocked => {
                    let (id, is_kept) = (worker.id, worker.is_alive() && !has_leaked);
                    attempt.worker.set(Some(WorkerUse {
                        id,
                        earlier_tests,
                        is_kept,
                        holds_resources,
                    }));
                    match is_kept {
                        true => drop(self.workers.locked().insert(Some(attempt.thread), worker)),
                        false => worker.close(session),
                    }
                    return Ok(vec![(attempt.id.clone(), result)]);
                }
                // The test was blocked by what an earlier test did to this worker.
                Ok(_) => {}
                Err(error) if is_fresh => return Err(error),
                Err(error) => session.record_problem(Err(error)),
            }
            worker.close(session);
            worker = self.new_worker(attempt)?;
        }
    }

    fn is_sequential(&self) -> bool {
        self.is_sequential
    }

    fn needs_one_shard(&self) -> bool {
        self.warnings.is_some()
    }

    fn worker_cost(&self) -> Option<f64> {
        Some(self.startup_seconds)
    }

    fn release(&self, session: &Session, thread: Option<usize>) {
        let worker = self.workers.locked().remove(&thread);
        worker.into_iter().for_each(|worker| worker.close(session));
    }
}

/// Whether a module that listed no tests contains the pattern's words. True if it is unreadable.
pub fn module_may_match(pattern: &TestPattern, module: &TestId, session: &Session) -> bool {
    let dotted = [&*module.classname, &*module.name].join(".");
    let file =
        PathBuf::from_iter(dotted.split('.').filter(|part| !part.is_empty())).with_extension("py");
    // The name is relative to pytest's rootdir.
    let arguments = session.suite.args.iter().map(|word| session.environment.expand(word));
    let starts = arguments.map(|word| session.environment.dir.join(word));
    let starts: Vec<_> = starts.chain([session.environment.dir.clone()]).collect();
    let mut roots = starts.iter().flat_map(|start| start.ancestors());
    let Some(text) = roots.find_map(|root| crate::files::read(&root.join(&file)).ok()) else {
        return true;
    };
    let name = pattern.text.trim_start_matches("label:").split('[').next().unwrap_or_default();
    let mut pieces = name.split(['*', '?', '.', ':']);
    pieces.all(|piece| text.contains(piece) || dotted.contains(piece))
}
