//! pytest, in long-lived workers, through the plug-in beside this file. When a test hangs or takes
//! its worker down, it is blamed and a new worker goes on with the rest.

mod channel;
mod events;
mod link;
mod ranks;
mod tally;
mod worker;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::{Adapter, Listed, Listing};
use crate::error::{Error, Result};
use crate::model::{Outcome, Results};
use crate::run::attempt::Attempt;
use crate::run::session::Session;
use crate::sync::Locked;
use events::test_id;
use worker::{Ran, Worker};

pub const PLUGIN: [(&str, &str); 3] = [
    ("harness_pytest.py", include_str!("harness_pytest.py")),
    ("harness_channel.py", include_str!("harness_channel.py")),
    ("harness_forks.py", include_str!("harness_forks.py")),
];
/// The marks of plug-ins under which a test relies on earlier ones in its process.
const ORDERING_MARKS: [&str; 3] = ["dependency", "order", "incremental"];

struct Pytest {
    nodes: Vec<String>,
    start_up: f64,
    is_sequential: bool,
    /// By lane. The one that listed the tests has none yet.
    workers: Mutex<HashMap<Option<usize>, Worker>>,
    /// By pytest's own `-x` or `--maxfail`.
    is_stopped: AtomicBool,
}

pub fn list(session: &mut Session) -> Result<Listing> {
    let (context, started) = (session.context, Instant::now());
    context.ledger.progress.busy(&format!("{}: collecting", session.variant.label));
    // Tests decide what to skip as they are imported, so it sees as many GPUs as they will.
    let wanted = session.settings(None).gpus;
    let gpus = wanted.map(|_| Vec::from_iter(0..context.machine.grant(wanted).unwrap_or(0)));
    let (worker, collection) = Worker::start(session, gpus.as_deref(), true)?;
    session.add_facts(collection.facts);

    let (mut tests, mut nodes, mut seen) = (Vec::new(), Vec::new(), HashSet::default());
    let mut last_ordered = None;
    for test in collection.tests {
        let mut listed = Listed { labels: test.labels, ..test_id(&test.node).into() };
        if !seen.insert(listed.id.clone()) {
            return Err(Error(format!(
                "two tests are both named {}; check pytest's rootdir",
                listed.id
            )));
        }
        listed.own.locks = test.groups;
        if listed.labels.iter().any(|label| ORDERING_MARKS.contains(&&**label)) {
            listed.after.extend(last_ordered.replace(tests.len()));
        }
        tests.push(listed);
        nodes.push(test.node);
    }
    let workers = Mutex::new(HashMap::from_iter([(None, worker)]));
    let is_sequential = collection.reports_on_session || last_ordered.is_some();
    let start_up = started.elapsed().as_secs_f64();
    Ok(Listing {
        tests,
        unselected: collection.deselected,
        is_complete: !session.suite.args.iter().any(|word| word.contains("::")),
        adapter: Box::new(Pytest {
            nodes,
            start_up,
            is_sequential,
            workers,
            is_stopped: AtomicBool::new(false),
        }),
    })
}

impl Pytest {
    fn worker_for(&self, attempt: &Attempt) -> Result<Worker> {
        let mut workers = self.workers.locked();
        // The one that listed is for the lane that gets its GPUs.
        let is_elsewhere = |spare: &Worker| match (spare.gpus.as_deref(), attempt.gpus) {
            (Some(own @ [_, ..]), Some(wanted)) => !own.iter().any(|gpu| wanted.contains(gpu)),
            _ => false,
        };
        let may_adopt = !workers.get(&None).is_some_and(is_elsewhere);
        let kept = workers
            .remove(&Some(attempt.lane))
            .or_else(|| may_adopt.then(|| workers.remove(&None))?);
        drop(workers);
        match kept {
            // What made the test fail may still be in the worker.
            Some(worker) if worker.gpus.as_deref() != attempt.gpus || attempt.follows_failure => {
                worker.close(attempt.session)
            }
            Some(worker) => return Ok(worker),
            None => {}
        }
        Ok(Worker::start(attempt.session, attempt.gpus, false)?.0)
    }
}

impl Adapter for Pytest {
    fn run(&self, attempt: &Attempt) -> Result<Results> {
        if self.is_stopped.load(Ordering::Relaxed) {
            return Ok(Vec::new());
        }
        let (session, mut worker) = (attempt.session, self.worker_for(attempt)?);
        let (node, then) = (&self.nodes[attempt.test], attempt.then.map(|then| &*self.nodes[then]));
        loop {
            let is_fresh = worker.orders == 0;
            let Ran { result, stops, is_littered } = worker.run(attempt, node, then)?;
            self.is_stopped.fetch_or(stops, Ordering::Relaxed);
            match result {
                Ok(result) if is_fresh || result.outcome != Outcome::Blocked => {
                    match worker.is_alive() && !is_littered {
                        true => drop(self.workers.locked().insert(Some(attempt.lane), worker)),
                        false => worker.close(session),
                    }
                    return Ok(vec![(attempt.id.clone(), result)]);
                }
                // It was skipped for what an earlier test did to this worker.
                Ok(_) => {}
                Err(error) if is_fresh => return Err(error),
                Err(error) => session.doubt(Err(error)),
            }
            worker.close(session);
            worker = Worker::start(session, attempt.gpus, false)?.0;
        }
    }

    fn is_sequential(&self) -> bool {
        self.is_sequential
    }

    fn worker_cost(&self) -> Option<f64> {
        Some(self.start_up)
    }

    fn release(&self, session: &Session, lane: Option<usize>) {
        let worker = self.workers.locked().remove(&lane);
        worker.into_iter().for_each(|worker| worker.close(session));
    }
}
