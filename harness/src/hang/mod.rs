//! Explains a hang or a crash: from a library's status files or the recorded calls, and from the
//! stacks and reports that the test's processes give before they are killed.

mod causes;
mod files;
mod job;
mod launcher;
mod notes;
mod ras;
pub mod stacks;
mod status;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::preload::{self, variables};
use crate::supervisor::{self, Explanation, ProcessInfo, variable};
use causes::Diagnosis;
use harness_triage::error::{At, Result};
use harness_triage::model::RankReport;
use harness_triage::signature::HANG_HEADING;
use harness_triage::text::{counted, printable};
use job::{Job, Ranks};
use notes::{Moment, Recorded, Recording};
use stacks::{Subject, TimeoutCommand};

const MAX_PROCESSES: usize = 256;
const MAX_FLIGHT_RECORDERS: usize = 8;

/// Watches one supervised command.
pub struct Inspector {
    /// Where its ranks write. It is removed when dropped.
    dir: TempDir,
    stacks_dir: PathBuf,
    recording: Option<Recording>,
    ras_address: Option<String>,
    pub on_timeout: Option<TimeoutCommand>,
}

impl Inspector {
    /// `stacks_dir` holds `sitecustomize.py`.
    pub fn new(command: &mut Command, dir: TempDir, stacks_dir: &Path) -> Self {
        let python_path = supervisor::prepend_path(stacks_dir, variable(command, "PYTHONPATH"));
        command.env("PYTHONPATH", python_path).env(stacks::python::DIR_VARIABLE, stacks_dir);
        command.env(status::DIR_VARIABLE, dir.path());
        let ras_address =
            variable(command, ras::ADDRESS_VARIABLE).and_then(|it| it.into_string().ok());
        Self {
            dir,
            stacks_dir: stacks_dir.to_owned(),
            recording: None,
            ras_address,
            on_timeout: None,
        }
    }

    /// The command must load the preload library.
    pub fn record_calls(&mut self, command: &mut Command) -> Result<()> {
        self.recording = Some(Recording::start(self.dir.path()).at(self.dir.path())?);
        preload::set_variable(command, variables::NOTES, self.dir.path());
        command.env(ras::ADDRESS_VARIABLE, self.ras_address.get_or_insert(ras::OWN_ADDRESS.into()));
        Ok(())
    }

    fn read_notes(&mut self, moment: Moment) -> Recorded {
        self.recording.as_mut().map(|recording| recording.read(moment)).unwrap_or_default()
    }
}

impl supervisor::Inspector for Inspector {
    fn next_test(&mut self) {
        // The last test may have removed the directory.
        let _ = std::fs::create_dir(self.dir.path());
        status::clear(self.dir.path());
        self.recording.iter_mut().for_each(Recording::forget_earlier_tests);
    }

    fn before_kill(
        &mut self,
        processes: &[ProcessInfo],
        slot: usize,
        is_timeout: bool,
    ) -> Explanation {
        let live = processes.iter().filter(|process| !process.is_dead());
        let live = BTreeSet::from_iter(live.map(|process| process.pid.as_raw_pid()));
        let recorded = self.read_notes(Moment::BeforeKill);
        let statuses = status::read(self.dir.path(), &live);
        let mut text = format!("{HANG_HEADING}\n");
        // A debugger would stop the threads that answer.
        if let Some(report) =
            self.ras_address.as_ref().and_then(|address| ras::report(address, &live))
        {
            let _ = write!(text, "NCCL's RAS report:\n{report}\n\n");
        }
        let subjects = subjects(processes, &statuses, &recorded);
        let python_file = self.stacks_dir.join(format!("stacks-{slot}"));
        let on_timeout = self.on_timeout.as_ref().filter(|_| is_timeout);
        let [native, python] = stacks::gather(&subjects, &python_file, on_timeout);
        explain(text + &native, &python, &statuses, recorded)
    }

    fn after_failure(&mut self, has_ended: bool) -> Explanation {
        let recorded =
            self.read_notes(if has_ended { Moment::AllEnded } else { Moment::WorkerRuns });
        // Status files lag, so those of killed ranks show only a death reliably.
        let Job { death, world_ranks, .. } = status::read(self.dir.path(), &BTreeSet::new());
        let death = death.filter(|_| recorded.job.death.is_none());
        explain(String::new(), "", &Job { death, world_ranks, ..Job::default() }, recorded)
    }
}

/// The processes with their ranks.
fn subjects<'a>(
    processes: &'a [ProcessInfo],
    statuses: &Job,
    recorded: &Recorded,
) -> Vec<Subject<'a>> {
    let mut ranks = foldhash::HashMap::<_, BTreeSet<_>>::default();
    for (participant, rank) in &recorded.job.world_ranks {
        ranks.entry(recorded.pids[participant.process]).or_default().insert(*rank);
    }
    for (participant, rank) in statuses.world_ranks.iter().filter(|_| recorded.pids.is_empty()) {
        ranks.entry(Some(participant.process as i32)).or_default().insert(*rank);
    }
    let mut all = Vec::from_iter(processes.iter().take(MAX_PROCESSES).map(Subject::new));
    for subject in all.iter_mut().filter(|subject| !subject.is_wrapper()) {
        let launched =
            || launcher::rank_and_size(subject.pid()).iter().map(|(rank, _)| *rank).collect();
        subject.ranks = ranks.remove(&Some(subject.pid())).unwrap_or_else(launched);
    }
    all
}

/// Entries can match the text from `python` on.
fn explain(mut text: String, python: &str, statuses: &Job, recorded: Recorded) -> Explanation {
    let Recorded { job, columns, ranks_without_column, flight_recorder, .. } = recorded;
    for (calls, ranks) in flight_recorder.into_iter().take(MAX_FLIGHT_RECORDERS) {
        let calls = Vec::from_iter(calls.iter().map(|call| printable(call))).join("\n  ");
        let _ = writeln!(text, "PyTorch's flight recorder on {}:\n  {calls}", Ranks::from(ranks));
    }
    for column in &columns {
        let _ = writeln!(text, "The last calls of {}:", column.ranks);
        for call in column.calls.iter().flatten() {
            let _ = writeln!(text, "  {}: {}", call.call, call.state);
        }
    }
    if ranks_without_column > 0 {
        let _ = writeln!(text, "{} made other calls.", counted(ranks_without_column, "more rank"));
    }
    let diagnosis = Diagnosis::of(&job, statuses);
    let _ = write!(text, "{python}{diagnosis}");
    Explanation {
        text,
        ranks: RankReport { cause: diagnosis.cause(), columns, ranks_without_column },
    }
}
