//! The search for the revision that broke a test.

use foldhash::HashMap;

use super::Input;
use super::answer::{Answer, Blame, CommitTrial};
use super::evidence::{ErrorSet, Followed, Matching, Observation};
use super::journal::{Entry, Journal};
use super::last_good::Past;
use super::notes::Notes;
use super::revisions::{Revisions, Searched};
use super::target::{Recorded, Target};
use super::tester::{StateDir, Tester, TrialPlan};
use super::worktree::Worktree;
use crate::config::request::{Selection, SourceOverride};
use crate::config::{Config, DEFAULT_SCOPE};
use crate::git::checkout::Checkout;
use crate::supervisor::cancel;
use harness_triage::blame::{Step, next_step};
use harness_triage::error::{ErrorKind, Result};
use harness_triage::history::SuiteRecord;
use harness_triage::text::{counted, digest};

struct Search<'a> {
    input: &'a Input<'a>,
    revisions: &'a Revisions,
    tester: Tester<'a>,
    journal: Journal,
    recorded: Option<ErrorSet>,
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
        let mut edits = checkout.as_ref().map(Checkout::edits).transpose()?.unwrap_or_default();
        edits.files.retain(|_, edit| is_in_place || !edit.is_tracked);
        let head = checkout.as_ref().filter(|_| is_in_place).map(|checkout| &checkout.commit);
        let built = input
            .options
            .libraries
            .iter()
            .map(|file| file.metadata().and_then(|own| own.modified()).ok());
        let inputs = serde_json::json!([
            [&input.options.test, &input.config.text, &revisions.bad],
            (&selection, &input.options.copy, head, edits.hash(), Vec::from_iter(built)),
        ]);
        let journal = Journal::open(state.path.join(digest([inputs.to_string()])), input.options)?;
        let mut tester = Tester::new(input, selection, journal.dir());
        if let Some(checkout) = checkout.filter(|_| !is_in_place) {
            tester.worktree =
                Some(Worktree::create(input, &checkout, &state.path, &tester.selection)?);
        }
        Ok(Self { input, revisions, tester, journal, recorded: None, current: None, trials: 0 })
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
        let target = target.map_err(|error| match error.kind {
            ErrorKind::Setup if self.tester.worktree.is_some() => {
                error!(Setup, "{error}\n{}", super::worktree::ADVICE)
            }
            _ => error,
        })?;
        self.add(&target, bad, Observation::of(&target, &run), Some(run.source))?;
        Ok(target)
    }

    fn try_revision(&mut self, target: &Target, revision: &str) -> Result<()> {
        self.tester.selection.suites = vec![target.suite.clone()];
        let tests = std::slice::from_ref(target);
        match self.switch_to(revision).and_then(|()| self.tester.run(TrialPlan::InOrder(tests))) {
            Ok(trial) => self.add(
                target,
                revision,
                Observation::of(target, &trial.run),
                Some(trial.run.source),
            ),
            Err(error) if error.kind == ErrorKind::Io => Err(error),
            Err(error) => {
                cancel::check()?;
                self.add(target, revision, Observation::untestable(&error.to_string()), None)
            }
        }
    }

    fn add(
        &mut self,
        target: &Target,
        revision: &str,
        observation: Observation,
        run: Option<String>,
    ) -> Result<()> {
        self.trials += 1;
        (self.input.progress)(&format!(
            "  run {}: {}",
            self.journal.entries.len() + 1,
            observation.summary()
        ));
        self.journal.add(Entry {
            target: target.clone(),
            revision: revision.into(),
            observation,
            run,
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
                false => Followed::among(&seen, range.len() - 1, self.recorded.as_ref()),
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
        let budget = self.input.options.budget;
        let spent = (self.trials >= budget)
            .then(|| format!("the budget of {} is used up", counted(budget, "run")));
        cancel::reason().map(Into::into).or(spent)
    }

    /// Whether any trial has failed as the earlier run did.
    fn has_shown(&self, recorded: &ErrorSet) -> bool {
        let mut failures = self.journal.entries.iter().filter_map(|own| own.observation.errors());
        failures.any(|errors| errors.includes(recorded, Matching::WithoutNumbers))
    }
}
