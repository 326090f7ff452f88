//! Finds the stages that run fewer tests than on the target of a change.

use foldhash::HashSet;

use harness_triage::evaluate::{FewerTests, Gate};
use harness_triage::model::{Run, SuiteRun, TestId};
use harness_triage::shard;

/// Compares each stage with its run on the commit `base`, if both runs are complete.
pub fn compare_tests(gate: &mut Gate, runs: &[Run], mut base_runs: Vec<Run>, base: &str) {
    base_runs.retain(|run| run.stage.as_ref().is_some_and(|stage| stage.commit == base));
    shard::require_whole_sets(&mut base_runs);
    for stage in gate.stages.iter().map(|stage| &stage.name) {
        let Some(there) = tests_that_ran(&base_runs, stage) else {
            gate.uncompared_stages.push(stage.clone());
            continue;
        };
        let fewer = tests_that_ran(runs, stage).filter(|here| here.len() < there.len());
        let Some(here) = fewer else { continue };
        let name = |(suite, id): &Test| format!("{}: {id}", suite.as_deref().unwrap_or(stage));
        let mut dropped: Vec<_> = there.difference(&here).map(name).collect();
        dropped.sort_unstable();
        let (ran, ran_on_base) = (here.len(), there.len());
        gate.fewer_tests.push(FewerTests { stage: stage.clone(), ran, ran_on_base, dropped });
    }
}

/// A test with its suite's label.
type Test<'a> = (Option<String>, &'a TestId);

/// `None` if the stage has no run, or one that was cut short.
fn tests_that_ran<'a>(runs: &'a [Run], stage: &str) -> Option<HashSet<Test<'a>>> {
    let own = || runs.iter().filter(|run| run.stage.as_ref().is_some_and(|of| of.name == stage));
    let ran = |suite: &'a SuiteRun| {
        let results = suite.results.iter().filter(|(_, result)| result.outcome.ran());
        results.map(|(id, _)| (suite.label(), id))
    };
    let is_whole = own().next().is_some() && own().all(|run| run.problems.is_empty());
    is_whole.then(|| own().flat_map(|run| &run.suites).flat_map(ran).collect())
}
