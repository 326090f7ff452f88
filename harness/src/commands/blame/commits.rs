//! The search for the revision that broke a test. Serialised, [`Blame`] is the JSON output.

use foldhash::HashMap;
use schemars::JsonSchema;
use serde::Serialize;

use super::Input;
use super::evidence::{Errors, Followed, Matching, Observation, Verdict};
use super::journal::{Entry, Journal};
use super::last_good::Past;
use super::revisions::{Revisions, Searched};
use super::target::{Recorded, Target};
use super::tester::{Plan, StateDir, Tester};
use super::worktree::Worktree;
use crate::config::request::{Selection, SourceOverride};
use crate::config::{Config, DEFAULT_SCOPE};
use crate::git::checkout::Checkout;
use crate::supervisor::cancel;
use harness_triage::blame::{Posterior, Sample, Step, next_step};
use harness_triage::error::{ErrorKind, Result};
use harness_triage::history::SuiteRecord;
use harness_triage::model::{FailureRate, Tries};
use harness_triage::text::{counted, digest, first_names};

const SUSPECTS_SHOWN: usize = 5;
const FILES_SHOWN: usize = 5;

#[derive(Serialize, JsonSchema)]
pub struct Blame {
    pub version: u32,
    pub test: Target,
    pub searched: Searched,
    pub answer: Answer,
    /// The commit's full hash, or the library's path. Null unless the answer is `culprit`.
    pub culprit: Option<String>,
    /// The probability of the answer. If it is `undecided`, that of the likeliest one.
    pub confidence: Option<f64>,
    /// The likeliest revisions, or those that cannot be told apart.
    pub suspects: Vec<Suspect>,
    /// The probability that no revision is to blame.
    pub no_commit: Option<f64>,
    pub good: String,
    pub bad: String,
    /// How many revisions are after the good one.
    pub revisions: usize,
    /// The failure that the search followed.
    pub signature: Option<String>,
    /// Whether its numbers or its text differ from run to run, and so were not compared.
    pub is_signature_varying: bool,
    /// The trials before the first suspect, and from it on.
    pub before: Option<FailureRate>,
    pub after: Option<FailureRate>,
    pub notes: Vec<String>,
    /// In the order in which they ran.
    pub trials: Vec<Trial>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Culprit,
    /// The test fails about as often on the good revision.
    NoCommit,
    /// It is one of the suspects, and all but the last are untestable.
    Untestable,
    /// The test does not fail on the bad revision.
    NotReproduced,
    /// The budget is used up, or the search was stopped.
    Undecided,
}

#[derive(Serialize, JsonSchema)]
pub struct Suspect {
    pub revision: String,
    /// A commit's subject, author and date.
    pub description: Option<String>,
    pub probability: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Trial {
    pub revision: String,
    /// The revision's place after the good one, which has 0.
    pub position: usize,
    pub outcome: Verdict,
    /// A failure's signature, or why the test has no result.
    pub detail: Option<String>,
    /// The run directory.
    pub run: Option<String>,
}

struct Search<'a> {
    input: &'a Input<'a>,
    revisions: &'a Revisions,
    tester: Tester<'a>,
    journal: Journal,
    recorded: Option<Errors>,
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
    search.recorded = recorded.as_ref().map(|own| Errors::of(&own.target.id, own.failure()));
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
    search.explain(&mut blame, &past)?;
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
                Some(Worktree::create(input, &checkout, &state.path, &tester.selection, false)?);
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
        let run = self.tester.run(Plan::Named)?.run;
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
        match self.switch_to(revision).and_then(|()| self.tester.run(Plan::InOrder(tests))) {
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
            let trial = |(position, entry): (usize, &Entry)| Trial {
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
                ..self.conclude(target, range, &samples, step)
            });
        }
    }

    fn why_stopped(&self) -> Option<String> {
        let budget = self.input.options.budget;
        let spent = (self.trials >= budget)
            .then(|| format!("the budget of {} is used up", counted(budget, "run")));
        cancel::reason().map(Into::into).or(spent)
    }

    fn conclude(&self, target: &Target, range: &[String], samples: &[Sample], step: Step) -> Blame {
        let mut blame = Blame {
            version: 1,
            test: target.clone(),
            searched: self.revisions.kind,
            answer: if matches!(step, Step::Run(_)) {
                Answer::Undecided
            } else {
                Answer::NotReproduced
            },
            culprit: None,
            confidence: None,
            suspects: Vec::new(),
            no_commit: None,
            good: range[0].clone(),
            bad: self.revisions.bad.clone(),
            revisions: range.len() - 1,
            signature: None,
            is_signature_varying: false,
            before: None,
            after: None,
            notes: Vec::new(),
            trials: Vec::new(),
        };
        if samples[samples.len() - 1].tries().failures == 0 {
            return blame;
        }
        let posterior = Posterior::of(samples);
        let likeliest = posterior.suspects();
        let (first, last) = (*likeliest.revisions.start(), *likeliest.revisions.end());
        let mut suspects = Vec::from_iter(first.max(1)..=last);
        if blame.answer == Answer::Undecided {
            suspects = Vec::from_iter(1..range.len());
            suspects.sort_by(|a, b| {
                posterior.probability_of(*b).total_cmp(&posterior.probability_of(*a))
            });
            suspects.truncate(SUSPECTS_SHOWN);
        } else if first < last {
            blame.answer = Answer::Untestable;
        } else if first == 0 {
            blame.answer = Answer::NoCommit;
        } else {
            (blame.answer, blame.culprit) = (Answer::Culprit, Some(range[first].clone()));
        }
        let suspect = |at: usize| Suspect {
            revision: range[at].clone(),
            description: self.revisions.describe(&range[at]),
            probability: posterior.probability_of(at),
        };
        let rate = |samples: &[Sample]| {
            Some(samples.iter().map(Sample::tries).sum::<Tries>().rate())
                .filter(|rate| rate.tries > 0)
        };
        let (before, after) = samples.split_at(first);
        Blame {
            confidence: Some(likeliest.probability.min(1.0)),
            suspects: suspects.into_iter().map(suspect).collect(),
            no_commit: Some(posterior.probability_of(0)),
            before: rate(before),
            after: rate(after),
            ..blame
        }
    }

    /// Adds what the user should know of the answer, and what to try next.
    fn explain(&self, blame: &mut Blame, past: &Past) -> Result<()> {
        let (mut notes, kind) = (Vec::new(), self.revisions.kind);
        let on =
            |position: usize| blame.trials.iter().filter(move |trial| trial.position == position);
        let has = |outcome| blame.trials.iter().any(|trial| trial.outcome == outcome);
        let checkout = Checkout::find(self.input.config)?.filter(|_| kind == Searched::Commits);
        let edits = checkout.as_ref().map(Checkout::edits).transpose()?.unwrap_or_default();
        match blame.answer {
            Answer::Culprit => {
                let culprit = blame.culprit.as_deref().unwrap_or_default();
                if let Some(merged) = self.revisions.merged_by(culprit) {
                    let range =
                        format!("--good {}^ --bad {}", kind.short(culprit), kind.short(&merged));
                    notes.push(format!(
                        "The culprit is a merge. {range} searches the commits that it merged."
                    ));
                }
                if blame.before.is_none() && has(Verdict::Absent) {
                    notes.push("Before the culprit, the test is skipped or does not exist under this name.".into());
                }
            }
            Answer::NoCommit => {
                let changes = Some(past.changed_facts()).filter(|changes| !changes.is_empty());
                notes.extend(changes.map(|changes| {
                    format!("Since its last pass, these changed: {}.", changes.join("; "))
                }));
                notes.push(match blame.after.is_some_and(|rate| rate.failures == rate.tries) {
                    true => "It fails on the good revision too. The break is earlier, or in something that is not built from these revisions.",
                    false => "It was as flaky on the good revision. An older one may show when that began.",
                }.into());
            }
            Answer::Untestable => {
                if on(0).all(|trial| {
                    ![Verdict::Passed, Verdict::Failed, Verdict::Absent].contains(&trial.outcome)
                }) && blame.before.is_none()
                {
                    notes.push(
                        "The good revision is untestable too, so the break may be earlier.".into(),
                    );
                }
                if has(Verdict::OtherFailure) {
                    notes.push(
                        "If the other failure has the same cause, --any-failure counts it too."
                            .into(),
                    );
                }
            }
            Answer::NotReproduced => {
                let edited: Vec<_> = edits
                    .files
                    .iter()
                    .filter(|(_, edit)| edit.is_tracked)
                    .map(|(name, _)| name.display())
                    .collect();
                if !edited.is_empty() {
                    notes.push(format!(
                        "Uncommitted edits are not tested: {}.",
                        first_names(edited.into_iter(), FILES_SHOWN)
                    ));
                }
                if has(Verdict::Passed) {
                    notes.push(
                        "It ran alone. If it fails only with other tests, --order finds them."
                            .into(),
                    );
                } else if kind == Searched::Commits {
                    notes.push(super::worktree::ADVICE.into());
                }
            }
            Answer::Undecided => {
                let why = self.why_stopped().unwrap_or_default();
                notes.push(format!(
                    "The search has stopped, since {why}. The same command goes on from here."
                ));
            }
        }
        if blame.is_signature_varying {
            notes.push("The failure's text varies between runs of one revision, so similar failures count too.".into());
        } else if let Some((recorded, followed)) =
            self.recorded.as_ref().zip(blame.signature.as_ref())
            && !self
                .journal
                .entries
                .iter()
                .filter_map(|entry| entry.observation.errors())
                .any(|own| own.includes(recorded, Matching::WithoutNumbers))
        {
            notes.push(format!(
                "The search followed {followed:?}, but the earlier run has {:?}.",
                recorded.signature
            ));
        }
        if let Some(Worktree { untracked, .. }) =
            self.tester.worktree.as_ref().filter(|own| !own.untracked.is_empty())
        {
            let names = first_names(untracked.iter().map(|name| name.display()), FILES_SHOWN);
            notes.push(format!("Each commit that lacks them got these untracked files: {names}."));
        }
        blame.notes = notes;
        Ok(())
    }
}
