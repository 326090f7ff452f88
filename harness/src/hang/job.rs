//! What a test's ranks wait for. Status files and recorded calls both end in these types.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};
use std::rc::Rc;

use foldhash::HashMap;

use crate::preload::layout::{DATATYPES, REDUCTIONS, Signature};

const MAX_RANK_RANGES: usize = 16;

/// A rank across its communicators: a process, or one of several ranks in a process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Participant {
    pub process: usize,
    pub part: u32,
}

#[derive(Default)]
pub struct Job {
    /// In the order of their creation, if that is known.
    pub communicators: Vec<Communicator>,
    pub death: Option<Death>,
    /// Those that a signal has stopped.
    pub stopped: BTreeSet<Participant>,
    /// The numbers by which messages call the ranks.
    pub world_ranks: HashMap<Participant, u32>,
}

#[derive(Default)]
pub struct Communicator {
    pub name: String,
    pub size: u32,
    /// Only the ranks of which something is known.
    pub ranks: BTreeMap<u32, Rank>,
    /// Whether its own numbers are the world's.
    pub is_world: bool,
    /// Whether calls were still made or finished just before the kill.
    pub is_progressing: bool,
    /// The first send and receive that pair up and differ in size.
    pub unequal_message: Option<UnequalMessage>,
    /// In a test that has ended: the ranks that left in good order, and the call that they lack.
    pub abandoned: Option<(Vec<u32>, Collective)>,
}

pub struct Rank {
    pub participant: Participant,
    /// It has ended or gone on without this communicator, so its waits are probably of the past.
    pub is_stale: bool,
    /// It has ended, or has aborted the communicator.
    pub has_left: bool,
    pub waits: Vec<Wait>,
    /// Its call with the first number on which the ranks may disagree.
    pub disputed: Option<Collective>,
    pub error: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Collective {
    pub number: u64,
    pub signature: Signature,
    /// A hash of the rank's earlier collectives, or 0 on all ranks.
    pub history: u32,
}

pub struct UnequalMessage {
    pub number: u64,
    pub send: Signature,
    pub recv: Signature,
}

#[derive(Default)]
pub struct Wait {
    pub operation: String,
    pub number: u64,
    /// The call with its arguments.
    pub call: Option<String>,
    pub peer: Option<u32>,
    /// The ranks that have not entered the call.
    pub missing: Rc<BTreeSet<u32>>,
    /// For a send or a receive: whether the peer has made the matching call, if that is known.
    pub is_matched: Option<bool>,
    /// An earlier number, if any call from that one on may be the one that does not finish.
    pub since: Option<u64>,
    /// Orders one participant's calls, if their order is known.
    pub sequence: Option<u64>,
    /// It is only the rank's last call. Nothing says whether it has finished.
    pub is_guess: bool,
    /// Some ranks have no notes, and may be missing too.
    pub has_unknown_ranks: bool,
}

/// A process that ended abnormally before the others did.
pub struct Death {
    pub participants: BTreeSet<Participant>,
    /// False if a process without notes may have died earlier.
    pub is_first: bool,
    /// Like `after all_reduce #40`.
    pub moment: Option<String>,
    pub exit_code: Option<u8>,
}

impl Job {
    /// Numbers the participants as their largest communicator does. `launched` has each process's
    /// rank and the number of ranks, as its launcher or PyTorch gives them.
    pub fn number_ranks(&mut self, launched: &HashMap<usize, (u32, u32)>) {
        // Processes that have only inherited a launcher's variables all have the same rank.
        let is_usable = launched.values().collect::<BTreeSet<_>>().len() == launched.len();
        let launched = Some(launched).filter(|_| is_usable);
        let mut world_size =
            launched.iter().flat_map(|all| all.values()).map(|(_, size)| *size).max();
        // Communicators that each have only some of the ranks number them differently.
        let all = self.communicators.iter().flat_map(|it| it.ranks.values());
        let current =
            BTreeSet::from_iter(all.filter(|rank| !rank.is_stale).map(|rank| rank.participant));
        world_size = world_size.max(Some(current.len() as u32));
        let mut by_size = Vec::from_iter(&mut self.communicators);
        by_size.sort_by_key(|communicator| std::cmp::Reverse(communicator.size));
        let numbers = &mut self.world_ranks;
        for communicator in by_size.into_iter().filter(|it| !it.ranks.is_empty()) {
            let fits = |(number, rank): (&u32, &Rank)| {
                numbers.get(&rank.participant).is_none_or(|own| own == number)
            };
            if Some(communicator.size) >= world_size && communicator.ranks.iter().all(fits) {
                communicator.is_world = true;
                numbers.extend(
                    communicator.ranks.iter().map(|(number, rank)| (rank.participant, *number)),
                );
                // An earlier part of the test may have had more ranks, in other processes.
                if communicator.ranks.values().any(|rank| !rank.is_stale) {
                    world_size = Some(communicator.size);
                }
            }
        }
        for participant in
            self.communicators.iter().flat_map(|it| it.ranks.values()).map(|it| it.participant)
        {
            if let Some((rank, _)) = launched.and_then(|all| all.get(&participant.process)) {
                numbers.entry(participant).or_insert(*rank);
            }
        }
    }

    /// Names ranks of `communicator` by their numbers in the world, if all are known.
    pub fn name(&self, communicator: &Communicator, ranks: impl IntoIterator<Item = u32>) -> Ranks {
        let own = BTreeSet::from_iter(ranks);
        let in_world =
            |rank| self.world_ranks.get(&communicator.ranks.get(rank)?.participant).copied();
        match own.iter().map(in_world).collect() {
            _ if communicator.is_world => Ranks::from(own),
            Some(numbers) => Ranks { numbers, among: None },
            None => Ranks { numbers: own, among: Some(communicator.size) },
        }
    }

    /// By their numbers in the world, or else in the first communicator that has them all.
    pub fn name_participants(&self, all: &BTreeSet<Participant>) -> Option<Ranks> {
        all.first()?;
        let in_world: Option<BTreeSet<_>> =
            all.iter().map(|it| self.world_ranks.get(it).copied()).collect();
        in_world.map(Ranks::from).or_else(|| {
            self.communicators.iter().find_map(|communicator| {
                let own =
                    communicator.ranks.iter().filter(|(_, rank)| all.contains(&rank.participant));
                let own = Vec::from_iter(own.map(|(number, _)| *number));
                (own.len() == all.len()).then(|| self.name(communicator, own))
            })
        })
    }
}

/// Shown as `rank 2`, `ranks 0, 1, 3` or `ranks 0-62`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ranks {
    pub numbers: BTreeSet<u32>,
    /// The size of the communicator whose numbers these are, if it is not the world.
    among: Option<u32>,
}

impl From<BTreeSet<u32>> for Ranks {
    fn from(numbers: BTreeSet<u32>) -> Self {
        Self { numbers, among: None }
    }
}

impl Ranks {
    /// Like `rank 2 waits`.
    pub fn waiting(&self) -> String {
        format!("{self} {}", if self.numbers.len() == 1 { "waits" } else { "wait" })
    }
}

impl Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, mut list, mut listed) = (Vec::from_iter(&self.numbers), String::new(), 0);
        for run in ranks.chunk_by(|a, b| **b - **a == 1).take(MAX_RANK_RANGES) {
            match run {
                [first, _, _, .., last] => write!(list, ", {first}-{last}")?,
                _ => run.iter().try_for_each(|rank| write!(list, ", {rank}"))?,
            }
            listed += run.len();
        }
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        write!(f, "{noun} {}", list.trim_start_matches(", "))?;
        if listed < ranks.len() {
            write!(f, " and {} more", ranks.len() - listed)?;
        }
        self.among.iter().try_for_each(|size| write!(f, " of a subgroup of {size}"))
    }
}

/// Like `all_reduce #41`, or `init`.
pub fn numbered(operation: &str, number: u64) -> String {
    if number == 0 { operation.to_owned() } else { format!("{operation} #{number}") }
}

impl Signature {
    pub fn datatype_name(&self) -> String {
        let known = DATATYPES.get(usize::from(self.datatype));
        known.map_or_else(|| format!("type {}", self.datatype), |(name, _)| name.to_string())
    }

    pub fn reduction_name(&self) -> &'static str {
        REDUCTIONS[usize::from(self.reduction).min(REDUCTIONS.len() - 1)]
    }

    /// Like `(100 x float32, sum)`, as comm-lib writes them.
    pub fn arguments(&self) -> String {
        let Self { operation, count, rank, .. } = *self;
        let parts = [
            operation.has_count().then(|| format!("{count} x {}", self.datatype_name())),
            operation.reduces().then(|| self.reduction_name().to_owned()),
            (operation.has_root() || operation.is_message()).then(|| format!("rank {rank}")),
        ];
        let parts = Vec::from_iter(parts.into_iter().flatten());
        if parts.is_empty() { String::new() } else { format!("({})", parts.join(", ")) }
    }

    /// Reads a call like `all_reduce(100 x float32, sum)`.
    pub fn parse(call: &str) -> Option<Self> {
        let (name, arguments) =
            call.strip_suffix(')').map_or(Some((call, "")), |it| it.split_once('('))?;
        let mut signature = Self::of(crate::preload::layout::Operation::named(name)?);
        for argument in arguments.split(", ") {
            if let Some((count, datatype)) = argument.split_once(" x ") {
                signature.count = count.parse().ok().filter(|count| *count < 1 << 48)?;
                signature.datatype =
                    DATATYPES.iter().position(|(name, _)| *name == datatype)? as u8;
            } else if let Some(rank) = argument.strip_prefix("rank ") {
                signature.rank = rank.parse().ok()?;
            } else if let Some(reduction) = REDUCTIONS.iter().position(|name| *name == argument) {
                signature.reduction = reduction as u8;
            }
        }
        Some(signature)
    }
}
