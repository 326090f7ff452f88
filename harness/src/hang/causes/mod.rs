//! Turns what the ranks wait for into a few lines, with the likeliest cause first.

mod calls;
mod deadlock;
mod disagreement;
mod line;

use std::fmt::{self, Display};

use super::job::{Communicator, Death, Job, numbered};
use calls::{BlockedCall, blocked_calls};
use line::{Line, Topic, group_ranks};

const MAX_LINES: usize = 12;

#[derive(Default)]
pub struct Diagnosis {
    lines: Vec<Line>,
}

impl Diagnosis {
    /// Where both sources show a cause, the notes have more detail, and number calls as `--inject` does.
    pub fn of(notes: &Job, statuses: &Job) -> Self {
        let (mut lines, mut reported) = (lines_of(notes), lines_of(statuses));
        if lines.iter().any(|line| line.topic < Topic::Error && !line.is_stale) {
            reported.retain(|line| line.topic == Topic::Error);
        }
        // A library that writes status files says itself whether a rank waits, and what went wrong.
        if !statuses.communicators.is_empty() {
            lines.retain(|line| !matches!(line.topic, Topic::Error | Topic::LastCall(_)));
        }
        lines.extend(reported);
        lines.sort_by_cached_key(|line| (line.is_stale, line.topic, line.summary.clone()));
        Self { lines }
    }

    /// The first line without its details, which is the same in every run.
    pub fn cause(&self) -> Option<String> {
        let first = self.lines.first().filter(|line| line.topic != Topic::Progress);
        first.map(|line| line.summary.clone())
    }
}

fn lines_of(job: &Job) -> Vec<Line> {
    let calls = blocked_calls(job);
    let in_deadlock = deadlock::find(&calls);
    let is_blocked = calls::blocked_participants(&calls);
    let mut lines = Vec::new();
    for (call, is_in_deadlock) in calls.iter().zip(&in_deadlock) {
        lines.extend(call.line(job, *is_in_deadlock, &is_blocked));
    }
    // The ranks' streams may only be busy with another communicator.
    if job.communicators.iter().any(|communicator| communicator.is_progressing) {
        lines.retain(|line| !matches!(line.topic, Topic::Stall { .. } | Topic::LastCall(_)));
    }
    let deadlocked = calls.iter().zip(&in_deadlock).filter(|(_, is_in)| **is_in);
    lines.extend(deadlock::order_line(job, &Vec::from_iter(deadlocked.map(|(call, _)| call))));
    lines.extend(job.death.as_ref().and_then(|death| death_line(job, death, &calls)));
    if let Some(ranks) = job.name_participants(&job.stopped) {
        let verb = if ranks.numbers.len() == 1 { "is" } else { "are" };
        lines.push(Line::new(Topic::Death, format!("{ranks} {verb} stopped by a signal")));
    }
    for communicator in &job.communicators {
        if let Some((ranks, call)) = &communicator.abandoned {
            let (ranks, call) = (
                job.name(communicator, ranks.iter().copied()),
                numbered(call.signature.operation.name(), call.number),
            );
            let line =
                Line::new(Topic::Death, format!("{ranks} left the communicator before {call}"));
            lines.push(line.of(job, communicator, communicator.ranks.keys().copied()));
        }
        lines.extend(disagreement::lines(job, communicator).chain(error_lines(job, communicator)));
        if communicator.is_progressing {
            let line = Line::new(Topic::Progress, "the ranks were still making progress".into());
            lines.push(line.of(job, communicator, communicator.ranks.keys().copied()));
        }
    }
    lines
}

fn death_line(job: &Job, death: &Death, calls: &[BlockedCall]) -> Option<Line> {
    let ranks = job.name_participants(&death.participants)?;
    let first = if death.is_first { " first" } else { "" };
    let moment = death.moment.as_ref().map(|moment| format!(", {moment}")).unwrap_or_default();
    let code = death.exit_code.map(|code| format!("exit code {code}")).unwrap_or_default();
    // A test of recovery kills a rank on purpose, and may hang later on a new communicator.
    let has_dead_rank = |call: &&BlockedCall| {
        call.communicator.ranks.values().any(|rank| death.participants.contains(&rank.participant))
            || call.communicator.ranks.len() < call.communicator.size as usize
    };
    let mut current = calls.iter().filter(|call| call.is_current()).peekable();
    let is_stale = current.peek().is_some() && !current.any(|call| has_dead_rank(&call));
    let line = Line::new(Topic::Death, format!("{ranks} died{first}{moment}"));
    Some(Line { is_stale, ..line.with_detail(&code) })
}

fn error_lines<'a>(job: &'a Job, communicator: &'a Communicator) -> impl Iterator<Item = Line> {
    let errors = communicator
        .ranks
        .iter()
        .filter_map(|(number, rank)| Some((rank.error.as_ref()?, *number)));
    group_ranks(errors).into_iter().map(|(error, ranks)| {
        let summary = format!("{} had an error", job.name(communicator, ranks.iter().copied()));
        Line::new(Topic::Error, summary).of(job, communicator, ranks.into_iter()).with_detail(error)
    })
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.lines.is_empty() {
            writeln!(f, "What the ranks say:")?;
        }
        for line in self.lines.iter().take(MAX_LINES) {
            line.communicator.iter().try_for_each(|name| write!(f, "communicator {name}: "))?;
            match &line.detail {
                Some(detail) => writeln!(f, "{}: {detail}", line.summary)?,
                None => writeln!(f, "{}", line.summary)?,
            }
        }
        match self.lines.len().saturating_sub(MAX_LINES) {
            0 => Ok(()),
            more => writeln!(f, "and {more} more"),
        }
    }
}
