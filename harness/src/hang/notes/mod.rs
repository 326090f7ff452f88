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
use file::NotesFile;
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
        let (all, asked) = (NotesFile::list(&self.dir), now());
        let has_ended = |file: &NotesFile| match file.pid {
            _ if moment == Moment::AllEnded => Some(true),
            Some(pid) => Some(!is_alive(pid)),
            None => self.endings.position(&file.path).map(|_| true),
        };
        let ended = Vec::from_iter(all.iter().map(has_ended));
        if moment == Moment::BeforeKill {
            self.ask(
                all.iter()
                    .zip(&ended)
                    .filter(|(_, ended)| **ended != Some(true))
                    .map(|(file, _)| file)
                    .collect(),
            );
        }
        let read: Vec<_> =
            all.par_iter().map_init(Vec::new, |buffer, file| file.read(buffer)).collect();
        let (mut files, mut lives, mut lost) = (Vec::new(), Vec::new(), self.endings.created.len());
        let mut has_damage = false;
        for ((file, notes), ended) in all.iter().zip(&read).zip(ended) {
            // Another node's notes are up to date only once the process has answered or ended.
            let has_ended = ended.or_else(|| {
                let notes = notes.as_ref().filter(|_| moment == Moment::BeforeKill)?;
                let is_silent =
                    notes.last_alive() + MAX_SILENCE < asked || notes.exit_code.is_some();
                if notes.has_answered { Some(false) } else { is_silent.then_some(true) }
            });
            lost -= usize::from(
                file.path.file_name().is_some_and(|name| self.endings.created.contains(name)),
            );
            match notes.as_ref().zip(has_ended) {
                Some((notes, true)) if file.pid.is_none() && notes.last_alive() < self.since => {}
                Some((notes, has_ended)) => {
                    has_damage |= notes.has_overflowed;
                    lives.push(Life {
                        notes,
                        has_ended,
                        is_stopped: moment == Moment::BeforeKill
                            && file.pid.is_some_and(is_stopped),
                        position: self.endings.position(&file.path),
                    });
                    files.push(file);
                }
                None => has_damage = true,
            }
        }
        let (is_hanging, has_lost_notes) = (moment == Moment::BeforeKill, has_damage || lost > 0);
        Recorded::of(
            &Analysis { lives: &lives, is_hanging, since: self.since, has_lost_notes },
            &files,
        )
    }

    /// Has the processes query their streams and flight recorders, and write their notes out.
    fn ask(&self, mut silent: Vec<&NotesFile>) {
        let (request, started) = (self.dir.join(layout::REQUEST_FILE), Instant::now());
        // A test may have put a link or a pipe in its place.
        if !request.symlink_metadata().is_ok_and(|found| found.is_file()) {
            let _ = std::fs::remove_file(&request);
        }
        let (_, mut last_answer) = (std::fs::write(request, "1"), started);
        while !silent.is_empty()
            && last_answer.elapsed() < ANSWER_TIMEOUT
            && started.elapsed() < TOTAL_ANSWER_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(20));
            if silent
                .extract_if(.., |file| {
                    file.has_answered()
                        || file.pid.is_some_and(|pid| is_stopped(pid) || !is_alive(pid))
                })
                .count()
                > 0
            {
                last_answer = Instant::now();
            }
        }
    }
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
