//! Finds the flakiest tests. Counting flips picks the candidates, and `update`'s rule decides.

use std::cmp::Reverse;
use std::path::Path;
use std::rc::Rc;

use foldhash::HashMap;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::git::ancestry::on_other_branches;
use crate::store::history::{History, ResultRow};
use harness_triage::error::Result;
use harness_triage::history::flakiness::is_flaky;
use harness_triage::history::{StoredOutcome, SuiteRecord, by_run};
use harness_triage::known::{Index, List};
use harness_triage::model::{COMMIT, TestId, Tries};

/// The runs of each suite and platform that count. Older ones say little about today.
const RECENT_RUNS: usize = 200;
const MOST_CANDIDATES: usize = 200;

#[derive(Serialize, JsonSchema)]
pub struct FlakyTest {
    pub suite: Option<String>,
    /// Like `gpu H100, 8 GPUs`. Empty if the runs have no such facts.
    pub platform: String,
    #[serde(flatten)]
    pub id: TestId,
    /// The runs in which an attempt failed. Each try of a repeated test counts as a run.
    pub failures: usize,
    pub runs: usize,
    /// `failures` over `runs`.
    pub rate: f64,
    /// Whether an entry names the test there.
    pub is_listed: bool,
}

/// The tests that ran in one suite's run, each as its row id and its outcome.
pub struct Outcomes(Vec<(u32, StoredOutcome)>);

impl Outcomes {
    pub fn of(results: &[ResultRow]) -> Self {
        let ran = results.iter().filter(|(_, outcome, _)| *outcome >= StoredOutcome::Passed);
        Self(
            ran.filter_map(|(row, outcome, _)| Some((u32::try_from(*row).ok()?, *outcome)))
                .collect(),
        )
    }
}

/// Whether each of `suites`, which are oldest first, is among its platform's latest runs.
pub fn recent(suites: &[&SuiteRecord]) -> Vec<bool> {
    // For each platform: how many runs were seen, and the last of them.
    let mut seen = HashMap::default();
    let mut is_recent: Vec<_> = (suites.iter().rev())
        .map(|suite| {
            let (count, last) = seen.entry(suite.platform()).or_insert((1, suite.order));
            *count += usize::from(std::mem::replace(last, suite.order) != suite.order);
            *count <= RECENT_RUNS
        })
        .collect();
    is_recent.reverse();
    is_recent
}

type Runs<'a> = Vec<(&'a Rc<SuiteRecord>, &'a Outcomes)>;

pub fn find(
    history: &History,
    recent: Runs,
    list: &List,
    checkout: &Path,
) -> Result<Vec<FlakyTest>> {
    let groups = comparable(recent, checkout);
    let mut mixed: HashMap<_, Vec<_>> = HashMap::default();
    history
        .mixed_repeats()?
        .into_iter()
        .for_each(|(run, test)| mixed.entry(run).or_default().push(test));
    let mut candidates: Vec<_> = (groups.iter().enumerate())
        .flat_map(|(group, runs)| {
            flips(runs, &mixed).map(move |(row, flips)| (Reverse(flips), group, row))
        })
        .collect();
    candidates.sort_unstable();
    candidates.truncate(MOST_CANDIDATES);
    candidates.sort_unstable_by_key(|(_, group, row)| (*group, *row));

    let (index, mut found) = (Index::new(&list.rules), IndexMap::new());
    for candidates in candidates.chunk_by(|a, b| a.1 == b.1) {
        let suites: Vec<_> =
            groups[candidates[0].1].iter().map(|(suite, _)| Rc::clone(suite)).collect();
        let tests = history.tests_at(candidates.iter().map(|(.., row)| i64::from(*row)))?;
        for (records, (_, id)) in history.records(&suites, &tests)?.into_iter().zip(tests) {
            let runs = by_run(records.iter().filter(|record| record.ran()));
            let Some(last) = runs.last().filter(|_| is_flaky(records.iter())) else { continue };
            let (suite, platform) = (&last.suite, last.suite.on_platform());
            let mut rules = index.rules_at(index.rules_for(&id)).into_iter();
            let test = found.entry((suite.name.clone(), platform.clone(), id.clone())).or_insert(
                FlakyTest {
                    suite: suite.name.clone(),
                    platform: platform.trim_start().trim_start_matches("on ").to_owned(),
                    is_listed: rules
                        .any(|rule| rule.mismatch(suite.name.as_deref(), &suite.facts).is_none()),
                    id,
                    failures: 0,
                    runs: 0,
                    rate: 0.0,
                },
            );
            let tries = runs.iter().map(|run| run.tries.unwrap_or(Tries::one(run.saw_failure())));
            let tries: Tries = tries.sum();
            test.failures += tries.failures as usize;
            test.runs += tries.count() as usize;
            test.rate = test.failures as f64 / test.runs as f64;
        }
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by(|a, b| b.rate.total_cmp(&a.rate).then_with(|| a.id.cmp(&b.id)));
    Ok(found)
}

/// Groups the runs by platform. Other branches and uncommitted edits have bugs of their own, so
/// their runs are compared only with runs of the same code.
fn comparable<'a>(runs: Runs<'a>, checkout: &Path) -> Vec<Runs<'a>> {
    let foreign =
        on_other_branches(checkout, runs.iter().map(|(suite, _)| &***suite)).unwrap_or_default();
    let mut groups: IndexMap<_, Runs> = IndexMap::new();
    for (suite, outcomes) in runs {
        let commit = suite.facts.get(COMMIT);
        let is_foreign =
            suite.edits.is_some() || commit.is_some_and(|commit| foreign.contains(commit));
        let code = is_foreign.then_some((commit, &suite.edits));
        groups.entry((suite.platform(), code)).or_default().push((suite, outcomes));
    }
    groups.into_values().collect()
}

/// How often each test changed between passing and failing, within a run or between two.
/// `mixed` has the tests of each run whose repeats went both ways.
fn flips(
    runs: &Runs,
    mixed: &HashMap<i64, Vec<u32>>,
) -> impl Iterator<Item = (u32, usize)> + use<> {
    let mut tests: HashMap<u32, (bool, usize)> = HashMap::default();
    for (row, outcome) in runs.iter().flat_map(|(_, outcomes)| &outcomes.0) {
        let has_failed = *outcome != StoredOutcome::Passed;
        let (last, flips) = tests.entry(*row).or_insert((has_failed, 0));
        *flips += usize::from(std::mem::replace(last, has_failed) != has_failed);
        *flips += usize::from(*outcome == StoredOutcome::Flaky);
    }
    for row in runs.iter().filter_map(|(suite, _)| mixed.get(&suite.id)).flatten() {
        tests.entry(*row).or_default().1 += 1;
    }
    tests.into_iter().map(|(row, (_, flips))| (row, flips)).filter(|(_, flips)| *flips > 0)
}
