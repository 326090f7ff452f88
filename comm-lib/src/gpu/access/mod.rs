//! Finds out which GPUs of a node can address each other's memory, and maps it.
//!
//! Access is for whole groups of ranks. All ranks of the communicator take part in every exchange,
//! whatever their group has found so far.

mod arenas;
mod probe;
mod topology;

use super::Init;
use super::device::Gpu;
use super::jit::KernelSet;
use crate::types::Partition;
use crate::{Config, Error, ErrorKind, PeerLevel, Result, log};
pub(super) use probe::copy_words;

/// A rank's GPU, which the ranks all-gather before they allocate.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct PeerInfo {
    pub gpu: [u8; 16],
    /// The PCI bus id, padded with zeros.
    bus: [u8; 16],
    allows_access: u32,
    pub allows_direct: u32,
}

impl PeerInfo {
    pub fn new(gpu: &Gpu, config: &Config) -> Self {
        let bus =
            std::array::from_fn(|index| gpu.props.bus.as_bytes().get(index).copied().unwrap_or(0));
        let allows_access = config.peer_access && config.peer_level != PeerLevel::Local;
        Self {
            gpu: gpu.props.identity,
            bus,
            allows_access: allows_access.into(),
            allows_direct: config.direct.into(),
        }
    }

    pub fn bus(&self) -> String {
        String::from_utf8_lossy(&self.bus).trim_end_matches('\0').into()
    }
}

pub(super) struct Access<'a> {
    groups: &'a Partition,
    rank: usize,
    /// By group.
    has_failed: Vec<bool>,
}

impl<'a> Access<'a> {
    /// Applies the ranks' settings. `infos` are all ranks'.
    pub fn allowed(init: &Init, groups: &'a Partition, infos: &[PeerInfo]) -> Result<Self> {
        let forbids = |group| groups.members(group).any(|rank| infos[rank].allows_access == 0);
        let mut access = Self {
            groups,
            rank: init.comm.rank,
            has_failed: (0..groups.len()).map(forbids).collect(),
        };
        let distances = check_distances(init.gpu, &access.members(), infos, init.config.peer_level);
        access.require(init, distances).map(|()| access)
    }

    pub fn holds_for(&self, rank: usize) -> bool {
        !self.has_failed[self.groups.part_of(rank)]
    }

    /// This rank's group, or only this rank if the group has no access.
    pub fn members(&self) -> Vec<usize> {
        let members = self.groups.members(self.groups.part_of(self.rank));
        members.filter(|member| *member == self.rank || self.holds_for(self.rank)).collect()
    }

    /// Takes access from each group in which a rank has not met a condition. The first such rank of
    /// a group prints why.
    fn require(&mut self, Init { comm, host, .. }: &Init, own: Result<()>) -> Result<()> {
        let fails = host.exchange(&u8::from(own.is_err()))?;
        let members = self.members();
        let is_first = members.iter().find(|rank| fails[**rank] != 0) == Some(&self.rank);
        if let Some(why) = own.err().filter(|_| is_first && members.len() > 1) {
            log::warn_always(format_args!(
                "{comm}: GPU data goes through the host, which is much slower, because {why}"
            ));
        }
        for (rank, fails) in fails.into_iter().enumerate() {
            self.has_failed[self.groups.part_of(rank)] |= fails != 0;
        }
        Ok(())
    }

    /// Allocates this rank's arena. Returns the address of each of the [`members`](Self::members)'.
    /// With a `probe`, which has the offset of a word for each member, access is tested too.
    pub fn share_arenas(
        &mut self,
        init: &mut Init,
        bytes: usize,
        probe: Option<(&KernelSet, usize)>,
    ) -> Result<Vec<u64>> {
        let (own, mapped) = arenas::share(init, &self.members(), bytes)?;
        self.require(init, mapped.clone().map(drop))?;
        let arenas = |access: &Self| {
            mapped.clone().ok().filter(|_| access.holds_for(access.rank)).unwrap_or(vec![own])
        };
        if let Some((kernels, offset)) = probe {
            let probed = probe::probe(init, kernels, &self.members(), &arenas(self), offset)?;
            self.require(init, probed)?;
        }
        Ok(arenas(self))
    }
}

fn check_distances(
    gpu: &Gpu,
    members: &[usize],
    infos: &[PeerInfo],
    limit: PeerLevel,
) -> Result<()> {
    let others = members.iter().filter(|rank| infos[**rank].gpu != gpu.props.identity);
    for rank in others.filter(|_| limit < PeerLevel::System) {
        let buses = [gpu.props.bus.as_str(), &infos[*rank].bus()];
        let distance = topology::pci_distance("/sys/bus/pci/devices".as_ref(), buses);
        if distance > limit && !gpu.driver.have_direct_link(buses) {
            let why = format!(
                "the distance to rank {rank}'s GPU is {distance}, and NCCL_P2P_LEVEL is {limit}"
            );
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
    }
    Ok(())
}
