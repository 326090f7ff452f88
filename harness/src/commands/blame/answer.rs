//! The result of a search for the revision that broke a test. Serialised, it is the JSON output.

use schemars::JsonSchema;
use serde::Serialize;

use super::evidence::TrialOutcome;
use super::revisions::{Revisions, Searched};
use super::target::Target;
use harness_triage::blame::{Posterior, Sample, Step};
use harness_triage::model::{FailureRate, Tries};

const SUSPECTS_SHOWN: usize = 5;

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
    pub trials: Vec<CommitTrial>,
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
pub struct CommitTrial {
    pub revision: String,
    /// The revision's place after the good one, which has 0.
    pub position: usize,
    pub outcome: TrialOutcome,
    /// A failure's signature, or why the test has no result.
    pub detail: Option<String>,
    /// The run directory.
    pub run: Option<String>,
}

impl Blame {
    /// The answer that `samples` give, as yet without its signature, trials and notes.
    pub(super) fn of(
        revisions: &Revisions,
        target: &Target,
        range: &[String],
        samples: &[Sample],
        step: Step,
    ) -> Self {
        let mut blame = Self {
            version: 1,
            test: target.clone(),
            searched: revisions.kind,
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
            bad: revisions.bad.clone(),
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
            description: revisions.describe(&range[at]),
            probability: posterior.probability_of(at),
        };
        let rate = |samples: &[Sample]| {
            Some(samples.iter().map(Sample::tries).sum::<Tries>().rate())
                .filter(|rate| rate.tries > 0)
        };
        let (before, after) = samples.split_at(first);
        Self {
            confidence: Some(likeliest.probability.min(1.0)),
            suspects: suspects.into_iter().map(suspect).collect(),
            no_commit: Some(posterior.probability_of(0)),
            before: rate(before),
            after: rate(after),
            ..blame
        }
    }
}
