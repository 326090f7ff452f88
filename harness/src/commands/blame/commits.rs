//! The search for the revision that broke a test.

use std::path::PathBuf;

use foldhash::HashMap;

use super::Input;
use super::answer::{Answer, Blame, CommitTrial};
use super::evidence::{ErrorSet, Followed, Matching, Observation};
use super::journal::{Entry, Journal, StateDir};
use super::last_good::Past;
use super::notes::{Notes, on_edits};
use super::revisions::{Revisions, Searched};
use super::target::{Recorded, Target};
use super::tester::{Tester, TrialPlan};
use super::worktree::{ADVICE, Worktree};
use crate::config::request::{Selection, SourceOverride};
use crate::config::{Config, DEFAULT_SCOPE};
use crate::git::checkout::Checkout;
use crate::supervisor::cancel;
use harness_triage::blame::{Step, next_step};
use harness_triage::error::{Error, ErrorKind, Result};
use harness_triage::history::SuiteRecord;
use harness_triage::model::{COMMIT, LIBRARY_FILE, Run, SOURCE_COMMIT};
use harness_triage::text::{counted, digest};

struct Search<'a> {
    input: &'a Input<'a>,
    revisions: &'a Revisions,
    tester: Tester<'a>,
    journal: Journal,
    recorded: Option<ErrorSet>,
    /// Whether the bad revision is known to have the recorded failure, so that no other will do.
    insists: bool,
    /// The revision that is checked out.
    current: Option<String>,
    /// The trials of this command, without those of a resumed search.
    trials: usize,
}

pub fn find_culprit(input: &Input) -> Result<Blame> {
    let records = input.records()?;
    let recorded = Recorded::find(input, &records)?;
    let selection = input.selection_for(recorded.as_ref())?;
    let platform = recorded.as_ref().map(|recorded| SuiteRecord::unstored(recorded.suite()));
    let past = Past::of(&records, platform.as_ref());
    let revisions = Revisions::find(input, &selection, recorded.as_ref(), &past)?;
    let state = StateDir::lock(input)?;
    let mut search = Search::open(input, &revisions, selection, &state)?;
    search.recorded = recorded.as_ref().map(|own| ErrorSet::of(&own.target.id, own.failure()));
    search.insists = recorded.as_ref().is_some_and(|own| {
        let is_bad = |fact| own.suite().facts.get(fact) == Some(&revisions.bad);
        input.options.from.is_some()
            || [COMMIT, SOURCE_COMMIT, LIBRARY_FILE].into_iter().any(is_bad)
    });
    let target = match (recorded, search.journal.entries.first()) {
        (Some(recorded), _) => recorded.target,
        (None, Some(entry)) => entry.target.clone(),
        (None, None) => search.find_target()?,
    };
    search.journal.entries.retain(|entry| entry.target == target);
    if let resumed @ 1.. = search.journal.entries.len() - search.trials {
        let runs = counted(resumed, "run");
        (input.progress)(&format!(
            "going on after {runs} of an earlier search; --restart drops them"
        ));
    }
    let mut blame = search.run(&target, &revisions.ranges[0])?;
    if matches!(blame.answer, Answer::Untestable | Answer::NotReproduced)
        && search.journal.forget_untestable()
    {
        blame = search.run(&target, &revisions.ranges[0])?;
    }
    let is_flaky = blame.after.is_some_and(|rate| rate.failures < rate.tries);
    if let (Answer::NoCommit, true, Some(wider)) = (blame.answer, is_flaky, revisions.ranges.get(1))
    {
        blame = search.run(&target, wider)?;
    }
    let notes = Notes {
        revisions: &revisions,
        past: &past,
        worktree: search.tester.worktree.as_ref(),
        why_stopped: search.why_stopped(),
        unseen: search.recorded.as_ref().filter(|recorded| !search.has_shown(recorded)),
    };
    blame.notes = notes.on(&blame);
    if blame.answer != Answer::Undecided {
        search.journal.finish()?;
    }
    Ok(blame)
}

impl<'a> Search<'a> {
    fn open(
        input: &'a Input<'a>,
        revisions: &'a Revisions,
        selection: Selection,
        state: &StateDir,
    ) -> Result<Self> {
        let (checkout, is_in_place) =
            (Checkout::find(input.config)?, revisions.kind != Searched::Commits);
        if selection.prebuilt.is_some() && revisions.kind != Searched::Libraries {
            bail!(
                Usage,
                "--prebuilt is for --order and for libraries, since each commit needs its own build"
            );
        }
        let worktree = checkout.as_ref().filter(|_| !is_in_place);
        let worktree =
            worktree.map(|own| Worktree::create(input, own, state, &selection)).transpose()?;
        let content = match (&worktree, &checkout) {
            (Some(worktree), _) => Some(worktree.fingerprint()),
            (None, checkout) => checkout.as_ref().map(Checkout::content).transpose()?,
        };
        let modified = |file: &PathBuf| file.metadata().and_then(|own| own.modified()).ok();
        let built = Vec::from_iter(input.options.libraries.iter().map(modified));
        let names = [&input.options.test, &input.config.text, &revisions.bad];
        let inputs = serde_json::json!((names, &selection, content, built));
        let journal = Journal::open(state.path.join(digest([inputs.to_string()])), input.options)?;
        let mut tester = Tester::new(input, selection, journal.dir());
        tester.worktree = worktree;
        // A step may install the source into another step's result.
        if revisions.kind == Searched::Source {
            let user = input.config;
            let config = tester.config.insert(Config::from_text(user.text.clone(), &user.file)?);
            config.borrow_from(user, &user.root, &state.cache());
        }
        Ok(Self {
            input,
            revisions,
            tester,
            journal,
            recorded: None,
            insists: false,
            current: None,
            trials: 0,
        })
    }

    fn switch_to(&mut self, revision: &str) -> Result<()> {
        if self.current.as_deref() == Some(revision) {
            return Ok(());
        }
        let about = self.revisions.describe(revision).unwrap_or_default();
        (self.input.progress)(
            format!("testing {} {about}", self.revisions.kind.short(revision)).trim_end(),
        );
        self.current = None;
        self.tester.forget_setup();
        let Tester { selection, worktree, .. } = &mut self.tester;
        match (worktree, self.revisions.url.clone()) {
            (Some(worktree), _) => {
                let scope = selection.scope.as_deref().unwrap_or(DEFAULT_SCOPE);
                let has_suite = |own: &Config| own.suites_named(scope, &selection.suites).is_ok();
                worktree.check_out(revision, has_suite)?
            }
            (None, None) => selection.libraries = vec![revision.into()],
            (None, url) => {
                selection.source = Some(SourceOverride::Git { url, revision: revision.into() })
            }
        }
        self.current = Some(revision.into());
        Ok(())
    }

    /// Runs what the user's key names on the bad revision, which is the search's first trial too.
    fn find_target(&mut self) -> Result<Target> {
        let bad = &self.revisions.bad;
        self.switch_to(bad)?;
        let run = self.tester.run(TrialPlan::Named)?.run;
        let target =
            Target::only_in(&run, self.input, &format!("on {}", self.revisions.kind.short(bad)));
        let target = target.map_err(|error| {
            let Some(worktree) = &self.tester.worktree else { return error };
            let advice = (error.kind == ErrorKind::Setup).then(|| ADVICE.into());
            let lines = [error.to_string()].into_iter().chain(advice).chain(on_edits(worktree));
            Error::new(error.kind, Vec::from_iter(lines).join("\n"))
        })?;
        self.add(&target, bad, Observation::of(&target, &run), Some(&run))?;
        Ok(target)
    }

    fn try_revision(&mut self, target: &Target, revision: &str) -> Result<()> {
        self.tester.selection.suites = vec![target.suite.clone()];
        match self.switch_to(revision).and_then(|()| self.run_or_follow_move(target)) {
            Ok((test, run)) => self.add(target, revision, Observation::of(&test, &run), Some(&run)),
            Err(error) if error.kind == ErrorKind::Io => Err(error),
            Err(error) => {
                cancel::check()?;
                self.add(target, revision, Observation::untestable(&error.to_string()), None)
            }
        }
    }

    /// Runs the test, also if this revision has it in another file or class. Returns its name here.
    fn run_or_follow_move(&mut self, target: &Target) -> Result<(Target, Run)> {
        let mut run_only = |test: Target| {
            let run = self.tester.run(TrialPlan::InOrder(std::slice::from_ref(&test)))?.run;
            Ok((test, run))
        };
        let (test, run) = run_only(target.clone())?;
        let on_bad = self.journal.entries.iter().find(|entry| entry.revision == self.revisions.bad);
        let mut moved = target.namesakes_in(&run);
        moved.retain(|id| on_bad.is_some_and(|entry| !entry.namesakes.contains(id)));
        match (&moved[..], Observation::of(target, &run)) {
            ([id], Observation::Absent(_)) if target.result_in(&run).is_none() => {
                run_only(Target { id: id.clone(), ..test })
            }
            _ => Ok((test, run)),
        }
    }

    fn add(
        &mut self,
        target: &Target,
        revision: &str,
        observation: Observation,
        run: Option<&Run>,
    ) -> Result<()> {
        self.trials += 1;
        let number = self.journal.entries.len() + 1;
        (self.input.progress)(&format!("  run {number}: {}", observation.summary()));
        self.journal.add(Entry {
            target: target.clone(),
            revision: revision.into(),
            observation,
            run: run.map(|run| run.source.clone()),
            namesakes: run.map(|run| target.namesakes_in(run)).unwrap_or_default(),
            is_fresh: true,
        })
    }

    fn run(&mut self, target: &Target, range: &[String]) -> Result<Blame> {
        let options = self.input.options;
        let positions: HashMap<_, usize> = range.iter().zip(0..).collect();
        loop {
            let entries = self.journal.entries.iter();
            let entries: Vec<_> = entries
                .filter_map(|entry| Some((*positions.get(&entry.revision)?, entry)))
                .collect();
            let seen: Vec<_> =
                entries.iter().map(|(at, entry)| (*at, &entry.observation)).collect();
            let followed = match options.any_failure {
                true => Followed::default(),
                false => {
                    Followed::among(&seen, range.len() - 1, self.recorded.as_ref(), self.insists)
                }
            };
            let samples = followed.samples(&seen, range.len());
            let current = self.current.as_ref().and_then(|current| positions.get(current));
            let step = match followed.is_in_doubt(&seen, range.len() - 1) {
                true => Step::Run(range.len() - 1),
                false => next_step(&samples, current.copied(), options.confidence),
            };
            if let (Step::Run(next), None) = (&step, self.why_stopped()) {
                match self.try_revision(target, &range[*next]) {
                    Err(error) if error.kind != ErrorKind::Cancelled => return Err(error),
                    _ => continue,
                }
            }
            let trial = |(position, entry): (usize, &Entry)| CommitTrial {
                revision: entry.revision.clone(),
                position,
                outcome: followed.judge(&entry.observation),
                detail: entry.observation.detail(),
                run: entry.run.clone(),
            };
            return Ok(Blame {
                signature: followed.errors.map(|errors| errors.signature.clone()),
                is_signature_varying: followed.matching != Matching::Exact,
                trials: entries.into_iter().map(trial).collect(),
                ..Blame::of(self.revisions, target, range, &samples, step)
            });
        }
    }

    fn why_stopped(&self) -> Option<String> {
        cancel::reason().map(Into::into).or(self.input.options.over_budget(self.trials))
    }

    /// Whether any trial has failed as the earlier run did.
    fn has_shown(&self, recorded: &ErrorSet) -> bool {
        let mut failures = self.journal.entries.iter().filter_map(|own| own.observation.errors());
        failures.any(|errors| errors.includes(recorded, Matching::WithoutNumbers))
    }
}
