//! The search for the tests that make a test fail. Serialised, [`OrderBlame`] is the JSON output.

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

use super::Input;
use super::concurrent::{self, Collision};
use super::evidence::{ErrorSet, TrialOutcome};
use super::journal::StateDir;
use super::notes::file_names;
use super::order_trials::{OrderTrial, Trials};
use super::target::{Recorded, Target};
use super::tester::{Tester, TrialPlan};
use super::worktree::Worktree;
use crate::config::Runner;
use crate::git::checkout::Checkout;
use harness_triage::blame::find_polluters;
use harness_triage::error::{ErrorKind, Result};
use harness_triage::model::Detail;
use harness_triage::text::counted;

/// How often a test must pass alone at the start, and how often an answer is confirmed at the end.
const CONFIRMATIONS: usize = 2;

#[derive(Serialize, JsonSchema)]
pub struct OrderBlame {
    pub version: u32,
    pub test: Target,
    pub answer: OrderAnswer,
    /// The tests after which it fails, in order. None of them can be left out.
    pub polluters: Vec<String>,
    /// The test beside which it fails.
    pub beside: Option<Target>,
    /// Lines for the config that keep those two tests apart.
    pub lock: Option<String>,
    /// A shell command that reproduces the failure.
    pub command: Option<String>,
    pub signature: Option<String>,
    pub notes: Vec<String>,
    pub trials: Vec<OrderTrial>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OrderAnswer {
    /// It passes alone, and fails after the `polluters`.
    Polluted,
    /// It fails only while another test runs.
    Concurrent,
    FailsAlone,
    /// It fails at times when it is repeated alone, on a busy CPU.
    Flaky,
    /// No order and no other test made it fail reliably.
    NotReproduced,
    /// It could not be run alone.
    Untestable,
    /// The budget is used up, or the search was stopped.
    Undecided,
}

enum Finding {
    Polluters(Vec<Target>),
    Beside(Collision),
    Other(OrderAnswer),
}

pub fn find_order(input: &Input) -> Result<OrderBlame> {
    if input.options.libraries.len() > 1 {
        bail!(Usage, "--order takes one --library");
    }
    let recorded = Recorded::find(input, &input.records()?)?;
    let state = StateDir::lock(input)?;
    let dir = state.path.join("order");
    let _ = std::fs::remove_dir_all(&dir);
    let mut tester = Tester::new(input, input.selection_for(recorded.as_ref())?, &dir);
    tester.isolates_temporary_files = true;
    let target = match &recorded {
        Some(recorded) => recorded.target.clone(),
        None => Target::only_in(&tester.run(TrialPlan::Named)?.run, input, "here")?,
    };
    tester.selection.suites = vec![target.suite.clone()];
    let mut trials = Trials::new(input, tester, target.clone());
    trials.recorded = recorded.as_ref().map(|own| ErrorSet::of(&target.id, own.failure()));

    // Only in a worktree can the files be removed that a test leaves. Without workers, files are
    // the only way to pollute. With them, the checkout is tried first, which saves a build.
    let checkout = Checkout::find(input.config)?.filter(|_| input.selection.prebuilt.is_none());
    let has_workers = input
        .config
        .suites
        .iter()
        .any(|own| own.name() == target.suite && own.kind == Runner::Pytest);
    // The worktree notes the user's edits now, before a trial in the checkout can add to them.
    let mut places = vec![None];
    if let Some(checkout) = checkout {
        let worktree = Worktree::create(input, &checkout, &state, &trials.tester.selection)?;
        places.insert(usize::from(has_workers), Some((worktree, checkout.commit)));
    }
    let mut finding = Finding::Other(OrderAnswer::Untestable);
    for place in places {
        let is_last = place.is_some() || !has_workers;
        trials.move_to(place);
        match search(&mut trials, recorded.as_ref()) {
            Err(stop) if stop.kind == ErrorKind::Cancelled => {
                trials.notes.push(format!("The search has stopped, since {stop}."));
                finding = Finding::Other(OrderAnswer::Undecided);
            }
            Ok(Finding::Other(OrderAnswer::Untestable)) => continue,
            found => finding = found?,
        }
        if is_last || !matches!(finding, Finding::Other(OrderAnswer::FailsAlone)) {
            break;
        }
    }
    Ok(conclude(trials, finding))
}

fn conclude(mut trials: Trials, finding: Finding) -> OrderBlame {
    let (target, mut polluters) = (trials.target.clone(), Vec::new());
    let (answer, command, beside) = match finding {
        Finding::Polluters(mut tests) => {
            polluters.extend(tests.iter().map(|test| test.id.to_string()));
            tests.push(target.clone());
            (OrderAnswer::Polluted, trials.command(&["--in-order"], &tests), None)
        }
        Finding::Beside(Collision { other, repeats }) => {
            let options = ["--side-by-side", "--repeat", &repeats.to_string()];
            (
                OrderAnswer::Concurrent,
                trials.command(&options, &[target.clone(), other.clone()]),
                Some(other),
            )
        }
        Finding::Other(answer) => (answer, None, None),
    };
    let is_shown = |trial: &&OrderTrial| {
        trial.outcome == TrialOutcome::Failed
            && (answer != OrderAnswer::FailsAlone || trial.other_tests == 0)
    };
    let signature = trials.all.iter().rfind(is_shown).and_then(|trial| trial.detail.clone());
    if answer == OrderAnswer::FailsAlone {
        trials.notes.push(advice_on_failing_alone(&trials));
    }
    OrderBlame {
        version: 1,
        lock: beside.as_ref().map(|other| concurrent::lock(other, &target)),
        test: target,
        answer,
        polluters,
        beside,
        command,
        signature,
        notes: trials.notes,
        trials: trials.all,
    }
}

fn advice_on_failing_alone(trials: &Trials) -> String {
    let has_failed =
        |trial: &OrderTrial| trial.in_worktree && trial.outcome == TrialOutcome::Failed;
    match trials.tester.worktree.as_ref().filter(|_| trials.all.iter().any(has_failed)) {
        Some(worktree) => match file_names(&worktree.edited) {
            Some(names) => format!(
                "It ran with these uncommitted edits, of which a test may have made some: {names}."
            ),
            None => {
                "It does so in a clean worktree too. Without --order, `blame` finds the commit."
                    .into()
            }
        },
        None => {
            "If an earlier test has left a file that it finds, remove that and try again.".into()
        }
    }
}

fn search(trials: &mut Trials, recorded: Option<&Recorded>) -> Result<Finding> {
    for _ in 0..CONFIRMATIONS {
        match trials.alone()? {
            TrialOutcome::Passed => {}
            TrialOutcome::Failed => return Ok(Finding::Other(OrderAnswer::FailsAlone)),
            _ => return Ok(Finding::Other(OrderAnswer::Untestable)),
        }
    }
    let (listed, target) = (trials.listed.clone(), trials.target.clone());
    let others: Vec<_> = listed.iter().filter(|test| **test != target).cloned().collect();
    let before: Vec<_> = listed.iter().take_while(|test| **test != target).cloned().collect();
    let [in_worker, in_run] = [true, false].map(|in_worker| {
        let mut earlier =
            recorded.map(|recorded| earlier_tests(recorded, in_worker)).unwrap_or_default();
        earlier.retain(|test| listed.contains(test));
        earlier
    });
    let beside = recorded.and_then(concurrent::overlapping);
    let may_collide =
        recorded.is_none_or(|own| own.suite().was_concurrent(&target.id) != Some(false));
    let candidates = [
        ("the tests before it in its worker", in_worker, false),
        ("the tests that ran beside it", beside.clone().unwrap_or_default(), true),
        ("the tests before it in the earlier run", in_run, false),
        ("the tests before it in the suite", before, false),
        ("all other tests of the suite", others.clone(), false),
        (
            "all other tests of the suite",
            if may_collide && beside.is_none() { others } else { Vec::new() },
            true,
        ),
    ];
    let mut tried = IndexSet::new();
    for (what, tests, is_concurrent) in candidates {
        if tests.is_empty() || !tried.insert((tests.clone(), is_concurrent)) {
            continue;
        }
        let how = if is_concurrent { "beside" } else { "after" };
        trials.say(&format!("trying it {how} {what} ({})", tests.len()));
        let finding = match is_concurrent {
            true => beside_any(trials, &tests)?,
            false => after_any(trials, &tests)?,
        };
        match finding {
            _ if trials.is_flaky => return Ok(Finding::Other(OrderAnswer::Flaky)),
            Some(Finding::Other(OrderAnswer::NotReproduced)) => break,
            Some(finding) => return Ok(finding),
            None => {}
        }
    }
    trials.followed = trials.recorded.clone();
    concurrent::check_for_flakiness(trials)?;
    Ok(Finding::Other(if trials.is_flaky {
        OrderAnswer::Flaky
    } else {
        OrderAnswer::NotReproduced
    }))
}

fn after_any(trials: &mut Trials, earlier: &[Target]) -> Result<Option<Finding>> {
    trials.followed = None;
    if !trials.fails_after(earlier)? {
        return Ok(None);
    } else if trials.alone()? == TrialOutcome::Failed {
        return Ok(Some(Finding::Other(OrderAnswer::FailsAlone)));
    }
    let polluters = find_polluters(earlier, |tests| trials.fails_after(tests))?;
    // A flaky test would also lead the search to some polluter.
    for _ in 0..CONFIRMATIONS {
        if !trials.fails_after(&polluters)? {
            let tests = counted(earlier.len(), "test");
            let note = format!("It failed after {tests}, but not each time after the same ones.");
            trials.notes.push(note);
            return Ok(Some(Finding::Other(OrderAnswer::NotReproduced)));
        } else if trials.alone()? == TrialOutcome::Failed {
            return Ok(Some(Finding::Other(OrderAnswer::FailsAlone)));
        }
    }
    Ok(Some(Finding::Polluters(polluters)))
}

fn beside_any(trials: &mut Trials, others: &[Target]) -> Result<Option<Finding>> {
    trials.followed = None;
    let Some(collision) = concurrent::find(trials, others)? else { return Ok(None) };
    // A test that leaves a file also fails the tests that run beside it.
    let other = std::slice::from_ref(&collision.other);
    match other[0].label() == trials.target.label() && trials.fails_after(other)? {
        true => after_any(trials, other),
        false => Ok(Some(Finding::Beside(collision))),
    }
}

/// The tests of its suite that had ended when the recorded failure began, in their order.
fn earlier_tests(recorded: &Recorded, in_worker: bool) -> Vec<Target> {
    let suite = recorded.suite();
    let Some(own) = suite.details.get(&recorded.target.id) else { return Vec::new() };
    let is_earlier = |other: &&Detail| {
        other.ended.or(other.started).is_some_and(|ended| Some(ended) <= own.started)
            && (!in_worker || own.worker.is_some() && other.worker == own.worker)
    };
    let others = suite.tests().filter(|id| **id != recorded.target.id);
    let mut earlier: Vec<_> =
        others.filter_map(|id| Some((suite.details.get(id).filter(is_earlier)?, id))).collect();
    earlier.sort_by_key(|(detail, _)| (detail.started, detail.ended));
    earlier.into_iter().map(|(_, id)| Target::new(suite, id)).collect()
}
