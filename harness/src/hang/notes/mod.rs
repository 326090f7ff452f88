//! The notes in which the preload library records each process's calls to NCCL or RCCL.

mod analysis;
mod deaths;
mod file;
mod last_calls;
mod members;
mod replay;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use serde::Deserialize;

use super::files;
use super::job::Job;
use crate::preload::layout;
use crate::supervisor::{is_alive, is_stopped};
use analysis::Analysis;
use deaths::{Endings, Life};
use file::{Notes, NotesFile};
use harness_triage::model::CallColumn;

/// How long the next process may take to answer, and all of them together.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const TOTAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The milliseconds for which a live process of another node may show no heartbeat.
const MAX_SILENCE: u64 = 2000;

/// When the notes are read.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// The test's processes are about to be killed, and can be asked.
    BeforeKill,
    /// A test has failed in a worker that goes on.
    WorkerRuns,
    AllEnded,
}

/// The notes of one supervised command.
pub struct Recording {
    dir: PathBuf,
    endings: Endings,
    /// When the current test began, in milliseconds since 1970.
    since: u64,
}

#[derive(Default)]
pub struct Recorded {
    pub job: Job,
    /// The pid of each participant's process, if it is on this node.
    pub pids: Vec<Option<i32>>,
    pub columns: Vec<CallColumn>,
    pub ranks_without_column: usize,
    /// The calls in PyTorch's flight recorder, with the ranks that have just those.
    pub flight_recorder: BTreeMap<Vec<String>, BTreeSet<u32>>,
}

/// What `preload/src/flight_recorder.py` writes.
#[derive(Deserialize)]
struct FlightRecorder {
    rank: u32,
    size: u32,
    calls: Vec<String>,
}

fn now() -> u64 {
    chrono::Utc::now().timestamp_millis() as u64
}

impl Recording {
    pub fn start(dir: &Path) -> std::io::Result<Self> {
        std::fs::write(dir.join(layout::REQUEST_FILE), "")?;
        Ok(Self { dir: dir.to_owned(), endings: Endings::watch(dir), since: 0 })
    }

    /// Before a worker's next test. The processes that go on keep their notes.
    pub fn forget_earlier_tests(&mut self) {
        self.endings.update();
        self.endings.created.clear();
        self.since = now();
        for file in NotesFile::list(&self.dir) {
            if file.pid.is_some_and(|pid| !is_alive(pid)) {
                let _ = std::fs::remove_file(file.path);
            }
        }
        let is_fault = |file: &std::fs::DirEntry| {
            file.file_name().as_encoded_bytes().starts_with(layout::FAULT_PREFIX.as_bytes())
        };
        files::list(&self.dir)
            .filter(is_fault)
            .for_each(|file| _ = std::fs::remove_file(file.path()));
    }

    pub fn read(&mut self, moment: Moment) -> Recorded {
        // A process that ends from now on is not the cause.
        self.endings.update();
        let (all, asked, is_hanging) =
            (NotesFile::list(&self.dir), now(), moment == Moment::BeforeKill);
        let ended = Vec::from_iter(all.iter().map(|file| self.has_ended(file, moment)));
        if is_hanging {
            let others = all.iter().zip(&ended).filter(|(_, ended)| **ended != Some(true));
            self.ask(others.map(|(file, _)| file).collect());
        }
        let read: Vec<_> =
            all.par_iter().map_init(Vec::new, |buffer, file| file.read(buffer)).collect();
        let (mut files, mut lives, mut has_lost_notes) =
            (Vec::new(), Vec::new(), self.has_removed_notes(&all));
        for ((file, notes), ended) in all.iter().zip(&read).zip(ended) {
            let has_ended = ended
                .or_else(|| has_ended_elsewhere(notes.as_ref().filter(|_| is_hanging)?, asked));
            let Some((notes, has_ended)) = notes.as_ref().zip(has_ended) else {
                has_lost_notes = true;
                continue;
            };
            let is_of_earlier_test =
                has_ended && file.pid.is_none() && notes.last_alive() < self.since;
            if !is_of_earlier_test {
                has_lost_notes |= notes.has_overflowed;
                let is_stopped = is_hanging && file.pid.is_some_and(is_stopped);
                lives.push(Life {
                    notes,
                    has_ended,
                    is_stopped,
                    position: self.endings.position(&file.path),
                });
                files.push(file);
            }
        }
        let analysis = Analysis { lives: &lives, is_hanging, since: self.since, has_lost_notes };
        Recorded::of(&analysis, &files)
    }

    /// `None` if this node cannot tell.
    fn has_ended(&self, file: &NotesFile, moment: Moment) -> Option<bool> {
        match file.pid {
            _ if moment == Moment::AllEnded => Some(true),
            Some(pid) => Some(!is_alive(pid)),
            None => self.endings.position(&file.path).map(|_| true),
        }
    }

    fn has_removed_notes(&self, present: &[NotesFile]) -> bool {
        let names = present.iter().filter_map(|file| file.path.file_name());
        names.filter(|name| self.endings.created.contains(*name)).count()
            < self.endings.created.len()
    }

    /// Has the processes query their streams and flight recorders, and write their notes out.
    fn ask(&self, mut silent: Vec<&NotesFile>) {
        let (request, started) = (self.dir.join(layout::REQUEST_FILE), Instant::now());
        // A test may have put a link or a pipe in its place.
        if !request.symlink_metadata().is_ok_and(|found| found.is_file()) {
            let _ = std::fs::remove_file(&request);
        }
        let (_, mut last_answer) = (std::fs::write(request, "1"), started);
        let is_done = |file: &mut &NotesFile| {
            file.has_answered() || file.pid.is_some_and(|pid| is_stopped(pid) || !is_alive(pid))
        };
        while !silent.is_empty()
            && last_answer.elapsed() < ANSWER_TIMEOUT
            && started.elapsed() < TOTAL_ANSWER_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(20));
            if silent.extract_if(.., is_done).count() > 0 {
                last_answer = Instant::now();
            }
        }
    }
}

/// Another node's notes are up to date only once the process has answered or ended.
fn has_ended_elsewhere(notes: &Notes, asked: u64) -> Option<bool> {
    let is_silent = notes.last_alive() + MAX_SILENCE < asked || notes.exit_code.is_some();
    if notes.has_answered { Some(false) } else { is_silent.then_some(true) }
}

impl Recorded {
    fn of(analysis: &Analysis, files: &[&NotesFile]) -> Self {
        let (mut launched, mut flight_recorder) =
            (foldhash::HashMap::default(), BTreeMap::<_, BTreeSet<_>>::new());
        for (process, (file, life)) in files.iter().zip(analysis.lives).enumerate() {
            launched.extend(life.notes.launched.map(|pair| (process, pair)));
            let path = file.path.with_extension(layout::FLIGHT_RECORDER_SUFFIX);
            if let Some(FlightRecorder { rank, size, calls }) = files::read_json(&path) {
                launched.insert(process, (rank, size));
                flight_recorder.entry(calls).or_default().insert(rank);
            }
        }
        flight_recorder.retain(|calls: &Vec<String>, _| !calls.is_empty());
        let (job, members) = analysis.run(&launched);
        let (columns, ranks_without_column) = last_calls::columns(&job, &members);
        let pids = files.iter().map(|file| file.pid).collect();
        Self { job, pids, columns, ranks_without_column, flight_recorder }
    }
}
