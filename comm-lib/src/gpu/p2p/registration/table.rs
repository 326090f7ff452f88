//! The table in the node's shared memory through which a rank offers its allocations to the other
//! processes, and learns where they have mapped them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use bytemuck::Zeroable;
use rustix::thread::futex;

use crate::Result;
use crate::gpu::driver::IpcHandle;
use crate::health::{CommState, REGISTRATION_BYTES};
use crate::os::memory::Mapping;
use crate::tuning::gpu::MAX_P2P_RANKS;

/// The allocations that one rank can have on offer.
pub(super) const MAX_OFFERS: usize = 4096;

/// What an answer can be besides an address. Only the offer's owner changes `NONE`, and only the
/// peer changes the others.
const NONE: u64 = 0;
const ASKED: u64 = 1;
const REFUSED: u64 = 2;

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct Offer {
    handle: [AtomicU64; size_of::<IpcHandle>() / 8],
    is_open: AtomicBool,
    /// By peer.
    answers: [AtomicU64; MAX_P2P_RANKS],
}

/// What a peer has to do about an offer.
pub(super) enum Request {
    Map(IpcHandle),
    Unmap,
}

impl Offer {
    /// The offer must be [free](Self::is_free).
    pub fn open(&self, handle: IpcHandle, peers: &[usize]) {
        let words: [u64; 8] = bytemuck::cast(handle);
        self.handle.iter().zip(words).for_each(|(to, word)| to.store(word, Relaxed));
        self.is_open.store(true, Relaxed);
        peers.iter().for_each(|peer| self.answers[*peer].store(ASKED, Release));
    }

    pub fn withdraw(&self) {
        self.is_open.store(false, Release);
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// Whether it is withdrawn, and no peer has its allocation mapped.
    pub fn is_free(&self) -> bool {
        !self.is_open() && (0..MAX_P2P_RANKS).all(|peer| self.is_released_by(peer))
    }

    pub fn is_released_by(&self, peer: usize) -> bool {
        self.answers[peer].load(Acquire) == NONE
    }

    pub fn is_answered_by(&self, peer: usize) -> bool {
        self.answers[peer].load(Acquire) != ASKED
    }

    pub fn address_in(&self, peer: usize) -> Option<u64> {
        Some(self.answers[peer].load(Acquire)).filter(|answer| *answer > REFUSED)
    }

    pub fn request_to(&self, peer: usize) -> Option<Request> {
        match self.answers[peer].load(Acquire) {
            NONE => None,
            _ if !self.is_open() => Some(Request::Unmap),
            ASKED => {
                let words = self.handle.each_ref().map(|word| word.load(Relaxed));
                Some(Request::Map(bytemuck::cast(words)))
            }
            _ => None,
        }
    }

    /// Answers [`Request::Map`]. `None` refuses it.
    pub fn answer(&self, peer: usize, address: Option<u64>) {
        self.answers[peer].store(address.unwrap_or(REFUSED), Release);
    }

    /// Answers [`Request::Unmap`].
    pub fn release(&self, peer: usize) {
        self.answers[peer].store(NONE, Release);
    }
}

#[repr(C)]
#[derive(Zeroable)]
struct RankPart {
    /// A futex that counts the times that the rank was woken.
    wakes: AtomicU32,
    /// The offers that have ever been used. Pages beyond them are never touched.
    used: AtomicUsize,
    offers: [Offer; MAX_OFFERS],
}

const _: () = assert!(size_of::<RankPart>() <= REGISTRATION_BYTES);

pub(super) struct Table(Mapping);

impl Table {
    /// All ranks of `comm` are on this node.
    pub fn map(comm: &CommState) -> Result<Self> {
        comm.map_registrations().map(Self)
    }

    fn part(&self, rank: usize) -> &RankPart {
        self.0.at(rank * REGISTRATION_BYTES)
    }

    pub fn offers(&self, rank: usize) -> &[Offer] {
        &self.part(rank).offers[..self.part(rank).used.load(Acquire)]
    }

    /// The index of a free offer. Only one thread of `rank` may call this at a time.
    pub fn find_free(&self, rank: usize) -> Option<usize> {
        let offers = self.offers(rank);
        offers.iter().position(Offer::is_free).or_else(|| {
            (offers.len() < MAX_OFFERS).then(|| self.part(rank).used.fetch_add(1, Release))
        })
    }

    pub fn wake(&self, rank: usize) {
        let wakes = &self.part(rank).wakes;
        wakes.fetch_add(1, Release);
        let _ = futex::wake(wakes, futex::Flags::empty(), 1);
    }

    /// Sleeps unless `rank` has been woken since this returned `seen`.
    pub fn sleep(&self, rank: usize, seen: u32, longest: Option<Duration>) -> u32 {
        let wakes = &self.part(rank).wakes;
        let longest = longest.and_then(|longest| longest.try_into().ok());
        // Every error means that the sleep is over.
        let _ = futex::wait(wakes, futex::Flags::empty(), seen, longest.as_ref());
        wakes.load(Acquire)
    }
}
