//! What a root knows of one id: the ranks that have joined it, and whether they agree.

use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::rank_table::RankInfo;
use super::timer::{INIT_STEP, name_ranks, timeout_error};
use super::tree::{
    Children, FAILED, FAN_OUT, Hello, JOINED, JoinRequest, PARENT, Placement, Purpose, RANK_TABLE,
};
use super::{validate_rank, version_error};
use crate::net::Framed;
use crate::os::fork::CloseOnFork;
use crate::{Error, Result};

/// The least time between two lists of missing ranks. Each goes to every rank.
const MISSING_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Rendezvous {
    placement: Placement,
    children: Children,
    /// For a secondary root, which only places ranks: how many it serves.
    secondary_ranks: Option<usize>,
    joined: Option<Joined>,
}

struct Joined {
    first: JoinRequest,
    /// By rank.
    infos: Vec<Option<RankInfo>>,
    count: usize,
    started: Instant,
    /// The earliest end of any rank's timeout, from `started`, and that timeout.
    deadline: (Duration, Duration),
    /// When the missing ranks were last named, from `started`, and how many had joined by then.
    last_named: (Duration, usize),
}

impl Rendezvous {
    /// Tells a late rank why the init has failed.
    pub fn refuse(socket: CloseOnFork, error: &Error) {
        let mut stream = Framed::new(socket);
        stream.push(FAILED, &[&error.to_bytes()]);
        stream.flush();
    }

    pub fn admit(&mut self, socket: CloseOnFork, hello: &Hello) {
        let mut stream = Framed::new(socket);
        let is_secondary = hello.purpose == Purpose::PlaceAtSecondaryRoot as u32;
        if is_secondary {
            self.secondary_ranks = Some(hello.ranks as usize);
        }
        if hello.purpose != Purpose::Attach as u32 {
            let parent =
                self.placement.place(hello.contact, if is_secondary { 1 } else { FAN_OUT });
            stream.push(PARENT, &[bytemuck::cast_slice(parent.as_slice())]);
            stream.flush();
            if is_secondary || parent.is_some() {
                return;
            }
        }
        // A rank in the root's own process may exit as soon as it has its reply.
        self.children.add(stream, hello.contact.rank as usize, hello.may_be_from_this_process());
    }

    pub fn sockets(&self) -> impl Iterator<Item = (&CloseOnFork, PollFlags)> {
        self.children.sockets()
    }

    pub fn is_complete(&mut self) -> Result<bool> {
        if let Some(ranks) = self.secondary_ranks {
            return Ok(self.placement.placed >= ranks);
        }
        for (kind, payload) in self.children.receive() {
            if kind != JOINED {
                return Err(Error::from_bytes(&payload).unwrap_or_else(version_error));
            }
            let request: JoinRequest =
                bytemuck::try_pod_read_unaligned(&payload).map_err(|_| version_error())?;
            validate_rank(request.rank as usize, request.size as usize)?;
            self.joined.get_or_insert_with(|| Joined::new(request)).add(&request)?;
        }
        let Some(joined) = &mut self.joined else { return Ok(false) };
        if joined.count == joined.infos.len() {
            return Ok(true);
        }
        let (waited, (deadline, timeout)) = (joined.started.elapsed(), joined.deadline);
        if waited > deadline {
            return Err(timeout_error(&joined.missing(), INIT_STEP, timeout));
        }
        let (named_at, count) = joined.last_named;
        let interval = MISSING_INTERVAL * joined.infos.len().div_ceil(256).min(20) as u32;
        if count != joined.count && waited > named_at + interval {
            joined.last_named = (waited, joined.count);
            self.children.tell_missing(name_ranks(&joined.missing()));
        }
        Ok(false)
    }

    /// `outcome` is the communicator's hash.
    pub fn reply(self, outcome: Result<[u8; 16]>) {
        match outcome {
            Ok(comm_hash) => {
                let infos = self.joined.into_iter().flat_map(|joined| joined.infos).flatten();
                let infos = Vec::from_iter(infos);
                self.children
                    .finish(RANK_TABLE, &[&comm_hash, bytemuck::cast_slice(&infos)].concat())
            }
            Err(error) => self.children.finish(FAILED, &error.to_bytes()),
        }
    }
}

impl Joined {
    fn new(first: JoinRequest) -> Self {
        Self {
            first,
            infos: vec![None; first.size as usize],
            count: 0,
            started: Instant::now(),
            deadline: (Duration::MAX, Duration::MAX),
            last_named: (Duration::ZERO, 0),
        }
    }

    fn add(&mut self, request: &JoinRequest) -> Result<()> {
        let mut pair = [&self.first, request];
        pair.sort_by_key(|request| request.rank);
        check_compatible(pair)?;
        if self.infos[request.rank as usize].replace(request.info).is_some() {
            return Err(Error::usage(format!("two callers joined as rank {}", request.rank)));
        }
        self.count += 1;
        let timeout = Duration::from_millis(request.timeout_ms);
        self.deadline =
            self.deadline.min((self.started.elapsed().saturating_add(timeout), timeout));
        Ok(())
    }

    fn missing(&self) -> Vec<usize> {
        (0..self.infos.len()).filter(|rank| self.infos[*rank].is_none()).collect()
    }
}

fn check_compatible([first, second]: [&JoinRequest; 2]) -> Result<()> {
    let (one, other) = (first.rank, second.rank);
    Err(Error::usage(if first.size != second.size {
        format!("rank {one} expects {} ranks, but rank {other} expects {}", first.size, second.size)
    } else if first.settings != second.settings {
        format!("ranks {one} and {other} differ in NCCL_NET, NCCL_PROTO, NCCL_ALGO or a threshold")
    } else {
        return Ok(());
    }))
}
