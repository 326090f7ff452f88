//! The pages of `blame`.

use std::hash::Hash;

use indexmap::IndexMap;

use crate::commands::blame::{
    Answer, Blame, OrderAnswer, OrderBlame, Searched, Suspect, Target, TrialOutcome,
};
use crate::output::Render;
use crate::output::page::{Item, ListKind, Page, more, short_line, tally, test_name, words};
use harness_triage::text::counted;

const SUSPECTS_SHOWN: usize = 30;
const REASONS_SHOWN: usize = 3;

fn name(test: &Target) -> String {
    test_name(Some(&test.suite), test.variant.as_deref(), &test.id)
}

/// Rounded down, so that it never says 100%.
fn percent(probability: f64) -> String {
    format!("{:.1}%", (probability * 1000.0).floor().min(999.0) / 10.0)
}

fn add_test(page: &mut Page, test: &Target, signature: &Option<String>) {
    let item = Item::new(name(test), signature.as_deref().map(short_line));
    page.add(ListKind::Note, "Test", vec![item]);
}

/// Each key with its outcomes, like `2 passed, 1 failed`, in the order of first appearance.
fn tally_by<K: Hash + Eq>(trials: impl Iterator<Item = (K, TrialOutcome)>) -> IndexMap<K, String> {
    let mut counts: IndexMap<_, IndexMap<_, usize>> = IndexMap::new();
    for (key, outcome) in trials {
        *counts.entry(key).or_default().entry(outcome).or_default() += 1;
    }
    let describe = |outcomes: IndexMap<_, _>| {
        tally(outcomes.into_iter().map(|(outcome, count)| (count, words(outcome))), "")
    };
    counts.into_iter().map(|(key, outcomes)| (key, describe(outcomes))).collect()
}

/// Each trial is its outcome, its detail and its run directory.
fn add_reasons<'a>(
    page: &mut Page,
    trials: impl Iterator<Item = (TrialOutcome, &'a Option<String>, Option<&'a String>)>,
) {
    let mut reasons = IndexMap::new();
    for (outcome, detail, run) in trials
        .filter(|(outcome, ..)| ![TrialOutcome::Passed, TrialOutcome::Failed].contains(outcome))
    {
        let mut lines = detail.iter().flat_map(|detail| detail.lines()).map(short_line);
        let subject = format!("{}: {}", words(outcome), lines.next().unwrap_or_default());
        let details = lines.chain(run.map(|run| format!("the run is in {run}")));
        reasons.entry(subject).or_insert_with_key(|subject| Item::new(subject, details));
    }
    let rest = more(reasons.len(), REASONS_SHOWN).map(Item::from);
    let items = reasons.into_values().take(REASONS_SHOWN).chain(rest).collect();
    page.add(ListKind::Note, "Runs that neither passed nor failed in this way", items);
}

impl Render for Blame {
    fn page(&self) -> Page {
        let noun = if self.searched == Searched::Libraries { "library" } else { "commit" };
        let (runs, confidence) =
            (counted(self.trials.len(), "run"), percent(self.confidence.unwrap_or(0.0)));
        let has_run = self.trials.iter().any(|trial| trial.outcome == TrialOutcome::Passed);
        let mut page = Page::new(match (self.answer, &self.culprit) {
            (Answer::Culprit, Some(hash)) if self.searched != Searched::Libraries => {
                format!("The culprit is {hash}, with {confidence} confidence after {runs}")
            }
            (Answer::Culprit, _) => {
                format!("The culprit is found, with {confidence} confidence after {runs}")
            }
            (Answer::NoCommit, _) => {
                format!("There is no {noun} to blame, with {confidence} confidence after {runs}")
            }
            (Answer::Untestable, _) => format!(
                "Untestable revisions leave {}, with {confidence} confidence after {runs}",
                counted(self.suspects.len(), "suspect")
            ),
            (Answer::NotReproduced, _) if !has_run => {
                format!("The test has no usable result on the bad {noun}, in {runs}")
            }
            (Answer::NotReproduced, _) => {
                format!("The test did not fail on the bad {noun}, in {runs}")
            }
            (Answer::Undecided, _) => format!("There is no answer yet, after {runs}"),
        });
        add_test(&mut page, &self.test, &self.signature);
        let mut revisions =
            tally_by(self.trials.iter().map(|own| ((own.position, &own.revision), own.outcome)));
        revisions.sort_keys();
        let rows = revisions.into_iter().map(|((position, revision), outcomes)| {
            let place = match position {
                0 => "good".into(),
                _ => format!("{position} of {}", self.revisions),
            };
            vec![place, self.searched.short(revision), outcomes]
        });
        let column = match self.searched {
            Searched::Commits => "Commit",
            Searched::Source => "Commit of the source",
            Searched::Libraries => "Library",
        };
        page.table(&["Place", column, "Runs"], rows);
        add_reasons(
            &mut page,
            self.trials.iter().map(|own| (own.outcome, &own.detail, own.run.as_ref())),
        );
        page.list("Notes", &self.notes);
        add_suspects(&mut page, self);
        page
    }
}

fn add_suspects(page: &mut Page, blame: &Blame) {
    let describe = |Suspect { revision, description, .. }: &Suspect| {
        let description = description.iter().map(|text| format!(" {}", short_line(text)));
        blame.searched.short(revision) + &String::from_iter(description)
    };
    let rate = |(when, rate): (&str, Option<_>)| Some(format!("{when}: {}", rate?));
    let (title, items) = match blame.answer {
        Answer::Culprit => {
            let rates = [("before it", blame.before), ("from it on", blame.after)];
            (
                "Culprit",
                vec![Item::new(describe(&blame.suspects[0]), rates.into_iter().filter_map(rate))],
            )
        }
        Answer::NoCommit => (
            "Failure rate",
            Vec::from_iter(rate(("on all revisions", blame.after)).map(Item::from)),
        ),
        Answer::Untestable => {
            let shown = blame.suspects.iter().take(SUSPECTS_SHOWN).map(describe);
            let all = shown.chain(more(blame.suspects.len(), SUSPECTS_SHOWN));
            ("Suspects, of which only the last can be tested", all.map(Item::from).collect())
        }
        Answer::Undecided | Answer::NotReproduced => {
            let line = |suspect: &Suspect| {
                format!("{}: {}", percent(suspect.probability), describe(suspect))
            };
            let none = blame.no_commit.map(|chance| format!("{}: none of them", percent(chance)));
            (
                "The likeliest so far",
                blame.suspects.iter().map(line).chain(none).map(Item::from).collect(),
            )
        }
    };
    page.add(ListKind::Note, title, items);
}

impl Render for OrderBlame {
    fn page(&self) -> Page {
        let answer = match self.answer {
            OrderAnswer::Polluted => format!(
                "It passes alone, and fails after {}",
                counted(self.polluters.len(), "polluter")
            ),
            OrderAnswer::Concurrent => "It passes alone, and fails beside another test".into(),
            OrderAnswer::FailsAlone => "It fails alone too".into(),
            OrderAnswer::Flaky => "It fails alone too, at times".into(),
            OrderAnswer::NotReproduced => "No other test was found to make it fail".into(),
            OrderAnswer::Untestable => "It could not be run alone".into(),
            OrderAnswer::Undecided => "There is no answer yet".into(),
        };
        let mut page = Page::new(format!("{answer} ({})", counted(self.trials.len(), "run")));
        add_test(&mut page, &self.test, &self.signature);
        let settings = tally_by(self.trials.iter().map(|own| (own.setting(), own.outcome)));
        let rows = settings.into_iter().map(|(setting, outcomes)| vec![setting, outcomes]);
        page.table(&["The test ran", "Runs"], rows);
        add_reasons(
            &mut page,
            self.trials.iter().map(|own| (own.outcome, &own.detail, Some(&own.run))),
        );
        page.list("Notes", &self.notes);
        let mut polluters: Vec<_> = self.polluters.iter().map(Item::from).collect();
        polluters.last_mut().into_iter().for_each(|last| last.command = self.command.clone());
        page.list("Polluters", polluters);
        if let Some((other, lock)) = self.beside.as_ref().zip(self.lock.as_ref()) {
            let other = Item { command: self.command.clone(), ..name(other).into() };
            page.add(ListKind::Note, "It fails beside", vec![other]);
            let lock = Item::new("add this to the config", lock.lines().map(Into::into));
            page.add(ListKind::Note, "A lock keeps the two apart", vec![lock]);
        }
        page
    }
}
