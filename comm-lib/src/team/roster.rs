//! Who the ranks of a communicator are, and where.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::process::{Process, optional};
use crate::Result;
use crate::id::digest;
use crate::net::{Address, Door, Secret};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Seat {
    /// The same for ranks that can share memory.
    pub machine: [u8; 16],
    pub process: Process,
    pub door: Address,
    padding: [u8; 6],
}

impl Seat {
    pub fn here(machine_name: Option<&str>, door: Address) -> Result<Self> {
        // Memory is handed over through an abstract socket, which belongs to a network namespace.
        let machine = (
            optional(std::fs::read_to_string("/proc/sys/kernel/random/boot_id"))?,
            rustix::system::uname().nodename().to_owned(),
            std::fs::metadata("/proc/thread-self/ns/net").map(|link| link.ino()).ok(),
            rustix::process::geteuid(),
            machine_name,
        );
        let machine = digest(&[format!("{machine:?}").as_bytes()]);
        Ok(Self { machine, process: Process::current()?, door, padding: [0; _] })
    }
}

pub(crate) struct Roster {
    /// Tells this communicator from all others. It is no secret.
    pub tag: [u8; 16],
    pub secret: Secret,
    pub rank: usize,
    pub(super) seats: Vec<Seat>,
    /// Present if the ranks are on several machines.
    pub(super) door: Option<Arc<Door>>,
}

impl Roster {
    /// The roster of `members`, in that order, who all give the same `occasion`.
    pub fn of(&self, members: &[usize], occasion: u64) -> Self {
        let seats: Vec<_> = members.iter().map(|rank| self.seats[*rank]).collect();
        Self {
            tag: digest(&[&self.tag, format!("{occasion} {members:?}").as_bytes()]),
            secret: self.secret,
            rank: members.iter().position(|rank| *rank == self.rank).expect("a member"),
            door: self.door.clone().filter(|_| spans_machines(&seats)),
            seats,
        }
    }

    pub fn size(&self) -> usize {
        self.seats.len()
    }

    /// The ranks on `rank`'s machine.
    pub fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |other| self.seats[*other].machine == self.seats[rank].machine)
    }

    /// Every rank, machine by machine, so that a ring crosses the network as rarely as it can.
    pub fn by_machine(&self) -> Vec<usize> {
        let mut ranks: Vec<_> = (0..self.size()).collect();
        ranks.sort_by_key(|rank| self.neighbours(*rank).next());
        ranks
    }

    pub fn machines(&self) -> usize {
        (0..self.size()).filter(|rank| self.neighbours(*rank).next() == Some(*rank)).count()
    }

    /// For a rank of this machine. This reads `/proc`, so it is slow.
    pub(super) fn sees_dead(&self, rank: usize) -> bool {
        self.seats[self.rank].process.sees_dead(&self.seats[rank].process)
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        self.door.iter().for_each(|door| door.forget(self.tag));
    }
}

pub(super) fn spans_machines(seats: &[Seat]) -> bool {
    seats.iter().any(|seat| seat.machine != seats[0].machine)
}

/// How logs and status files name a communicator.
pub(crate) fn short_name(name: [u8; 16]) -> String {
    format!("{:016x}", u128::from_be_bytes(name) >> 64)
}
