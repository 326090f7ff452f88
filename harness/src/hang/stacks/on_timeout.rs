//! A suite's command for the moment before the kill.

use std::process::Command;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use super::subject::{Subject, names};
use super::tool::{MAX_BYTES, THREADS, capped, output_of};
use crate::sync::map_on_threads;
use harness_triage::text::shortened;

/// Builds the command for a pid and a rank.
type Builder = dyn Fn(&str, &str) -> Option<Command> + Send + Sync;

pub struct TimeoutCommand {
    pub build: Box<Builder>,
    pub is_for_each_process: bool,
    pub limit: Duration,
}

impl TimeoutCommand {
    /// It runs for the ranks or, if none is known, for all processes that do work.
    pub(super) fn output(&self, subjects: &[Subject]) -> String {
        let deadline = Instant::now() + self.limit;
        let has_ranks = subjects.iter().any(|subject| !subject.ranks.is_empty());
        let is_wanted = |it: &&Subject| {
            !it.process.is_dead() && !it.is_wrapper() && it.ranks.is_empty() != has_ranks
        };
        let targets = match self.is_for_each_process {
            true => subjects.iter().filter(is_wanted).map(Some).collect(),
            false => vec![None],
        };
        let run = |subject: Option<&Subject>| {
            let pid = subject.map(|it| it.pid().to_string()).unwrap_or_default();
            let rank =
                subject.and_then(|it| it.ranks.first()).map(u32::to_string).unwrap_or_default();
            let (output, exit) = (self.build)(&pid, &rank)
                .map(|command| output_of(&command, deadline))
                .unwrap_or_default();
            let output = shortened(output.trim_end(), MAX_BYTES / 4);
            output + &exit.map(|exit| format!("\n[harness] the command {exit}")).unwrap_or_default()
        };
        let mut outputs = IndexMap::<_, Vec<_>>::new();
        for (subject, output) in targets.iter().zip(map_on_threads(targets.clone(), THREADS, run)) {
            outputs.entry(output).or_default().extend(*subject);
        }
        capped(outputs.iter().map(|(output, own)| match own.is_empty() {
            true => format!("Output of on_timeout:\n{output}\n\n"),
            false => format!("Output of on_timeout for {}:\n{output}\n\n", names(own)),
        }))
    }
}
