//! The status files, in which a collective library writes what its ranks wait for.
//! docs/harness/reference/hangs.md has the format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::DirEntry;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::job::{Collective, Communicator, Death, Job, Participant, Rank, Wait};
use super::{files, launcher};
use crate::preload::layout::{Operation, Signature};

pub const DIR_VARIABLE: &str = "COMM_STATUS_DIR";

const VERSION: u32 = 1;
const MAX_RANKS: u32 = 1 << 16;
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct RankStatus {
    version: u32,
    communicator: String,
    rank: u32,
    ranks: u32,
    pid: Option<i32>,
    waiting: Vec<WrittenWait>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct WrittenWait {
    operation: String,
    number: u64,
    call: Option<String>,
    peer: Option<u32>,
    missing: BTreeSet<u32>,
}

#[derive(Default)]
struct Files {
    /// Taken from the file names, so that a rank with an unreadable file does not count as absent.
    present: BTreeSet<u32>,
    statuses: Vec<RankStatus>,
}

/// Removes the files before a worker's next test. A rank still in use rewrites its file.
pub fn clear(dir: &Path) {
    for file in files::list(dir).filter(|file| writer_of(file).is_some()) {
        let _ = std::fs::remove_file(file.path());
    }
}

/// `live` holds the pids of the test's processes. A participant's `process` is its pid, if it is
/// the only rank there.
pub fn read(dir: &Path, live: &BTreeSet<i32>) -> Job {
    let (mut all, started) = (BTreeMap::<_, Files>::new(), Instant::now());
    for file in files::list(dir) {
        let Some((id, rank)) = writer_of(&file) else { continue };
        let files = all.entry(id.clone()).or_default();
        files.present.insert(rank);
        if started.elapsed() < READ_TIMEOUT {
            let is_valid = |read: &RankStatus| {
                (read.version, &read.communicator, read.rank) == (VERSION, &id, rank)
                    && read.rank < read.ranks
                    && read.ranks <= MAX_RANKS
            };
            files.statuses.extend(files::read_json(&file.path()).filter(is_valid));
        }
    }
    all.retain(|_, files| !files.statuses.is_empty());
    let shared = pids_with_several_ranks(&all);
    let mut part = 0;
    let mut participant = |pid: Option<i32>| {
        // Nothing says which of a process's ranks in two communicators are the same.
        part += 1;
        let is_alone = pid.is_some_and(|pid| !shared.contains(&pid));
        Participant { process: pid.unwrap_or(0) as usize, part: if is_alone { 0 } else { part } }
    };
    let communicators =
        all.into_iter().map(|(name, files)| files.convert(name, live, &mut participant));
    let mut job = Job { communicators: communicators.collect(), ..Job::default() };
    let pids = job.communicators.iter().flat_map(|it| it.ranks.values()).map(|it| it.participant);
    let alone =
        BTreeSet::from_iter(pids.filter(|it| it.part == 0 && live.contains(&(it.process as i32))));
    let launched =
        |it: Participant| Some((it.process, launcher::rank_and_size(it.process as i32)?));
    job.number_ranks(&alone.into_iter().filter_map(launched).collect());
    for communicator in &mut job.communicators {
        if communicator.ranks.values().all(|rank| rank.participant.part > 0) {
            communicator.is_world = true;
            job.world_ranks
                .extend(communicator.ranks.iter().map(|(number, it)| (it.participant, *number)));
        }
    }
    job.death = job.communicators.iter().find_map(reported_death);
    job
}

fn pids_with_several_ranks(all: &BTreeMap<String, Files>) -> BTreeSet<i32> {
    let repeated = |files: &Files| {
        let mut seen = BTreeSet::new();
        Vec::from_iter(files.statuses.iter().flat_map(|it| it.pid).filter(|pid| !seen.insert(*pid)))
    };
    all.values().flat_map(repeated).collect()
}

/// A pid may be another node's, so only the other ranks' errors show a death.
fn reported_death(communicator: &Communicator) -> Option<Death> {
    let named = |rank: &Rank| {
        rank.error.as_ref()?.strip_prefix("rank ")?.split_once(" died")?.0.parse().ok()
    };
    let dead: BTreeSet<u32> = communicator.ranks.values().filter_map(named).collect();
    let participant =
        communicator.ranks.get(dead.first()?).filter(|_| dead.len() == 1)?.participant;
    Some(Death {
        participants: [participant].into(),
        is_first: true,
        moment: None,
        exit_code: None,
    })
}

impl Files {
    fn convert(
        self,
        name: String,
        live: &BTreeSet<i32>,
        mut participant: impl FnMut(Option<i32>) -> Participant,
    ) -> Communicator {
        let size = self.statuses.iter().map(|status| status.ranks).min().unwrap_or(0);
        let absent =
            Rc::new(BTreeSet::from_iter((0..size).filter(|rank| !self.present.contains(rank))));
        let wait = |WrittenWait { operation, number, call, peer, missing }| {
            // A communicator has only one init call, whatever number the library gives it.
            let (number, missing) = match peer {
                _ if operation == Operation::Init.name() => (0, absent.clone()),
                Some(peer) => (number, Rc::new([peer].into())),
                None => (number, Rc::new(missing)),
            };
            Wait { operation, number, call, peer, missing, ..Wait::default() }
        };
        let rank = |status: RankStatus| {
            let collective = |wait: &WrittenWait| {
                let signature = Signature::parse(wait.call.as_deref()?)?;
                signature.operation.is_collective().then_some(Collective {
                    number: wait.number,
                    signature,
                    history: 0,
                })
            };
            let rank = Rank {
                participant: participant(status.pid),
                is_stale: !status.pid.is_some_and(|pid| live.contains(&pid)),
                has_left: false,
                disputed: status
                    .waiting
                    .iter()
                    .filter_map(collective)
                    .min_by_key(|call| call.number),
                waits: status.waiting.into_iter().map(&wait).collect(),
                error: status.error,
            };
            (status.rank, rank)
        };
        let ranks = self.statuses.into_iter().map(rank).collect();
        Communicator { name, size, ranks, ..Communicator::default() }
    }
}

/// The communicator and the rank in a status file's name.
fn writer_of(file: &DirEntry) -> Option<(String, u32)> {
    let name = file.file_name();
    let (communicator, rank) = name.to_str()?.strip_suffix(".json")?.rsplit_once('-')?;
    Some((communicator.to_owned(), rank.parse().ok()?))
}
