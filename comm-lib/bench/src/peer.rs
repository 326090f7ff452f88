//! The settings under which NCCL is measured, and the points at which each could be its best.

use std::ops::RangeBounds;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::operation::Operation::{
    self, AllGather, AllReduce, AllToAll, Gather, Reduce, ReduceScatter, Scatter,
};
use crate::sweep::Sweep;

const MIB: u64 = 1 << 20;

/// NCCL deadlocks unless all ranks' blocks fit on the GPU together, and an H100 holds about this
/// many.
const RESIDENT_BLOCKS: u32 = 128;
/// NCCL's own limit for a kernel on windows.
const MOST_SYMMETRIC_CTAS: u32 = 64;

#[derive(clap::Args)]
pub struct Peer {
    /// NCCL 2.30 or later, which can run several ranks on one GPU
    #[arg(long = "peer", id = "peer", value_name = "FILE", required_unless_present = "only")]
    library: Option<PathBuf>,
    /// Values of NCCL_MAX_CTAS to try. The peer gets its best at each point [default: 2,32,48 for
    /// two ranks, 2,8,24 for up to four, 8,16 for up to eight]
    #[arg(long, value_delimiter = ',')]
    peer_max_ctas: Vec<u32>,
    /// More settings to try for the operations that NCCL makes of sends and receives, each with
    /// the most CTAs. Spaces separate the variables of one setting
    #[arg(
        long,
        value_name = "NAME=VALUE",
        value_delimiter = ',',
        num_args = 0..,
        default_value = "NCCL_P2P_NVL_CHUNKSIZE=131072"
    )]
    peer_p2p_settings: Vec<String>,
}

/// A setting, and the points to measure under it. There may be none.
pub type Attempt = (String, Sweep);

impl Peer {
    /// Checks the options, and returns NCCL's path.
    pub fn library(&self) -> Result<PathBuf> {
        let Some(library) = &self.library else { anyhow::bail!("measuring NCCL needs --peer") };
        ensure!(library.is_file(), "{} is not a file", library.display());
        for variable in self.peer_p2p_settings.iter().flat_map(|setting| setting.split(' ')) {
            ensure!(variable.contains('='), "--peer-p2p-settings: {variable:?} is not NAME=VALUE");
        }
        Ok(library.clone())
    }

    /// From the fewest to the most. The defaults are NCCL's best for all-reduce on an H100.
    fn ctas(&self, ranks: usize) -> Vec<u32> {
        let mut ctas = match ranks {
            _ if !self.peer_max_ctas.is_empty() => self.peer_max_ctas.clone(),
            ..=2 => vec![2, 32, 48],
            3..=4 => vec![2, 8, 24],
            5..=8 => vec![8, 16],
            _ => vec![2, 4],
        };
        ctas.sort_unstable();
        ctas
    }

    fn most_ctas(&self, ranks: usize) -> u32 {
        self.ctas(ranks).pop().expect("there is a default")
    }

    pub fn on_plain_buffers(&self, sweep: &Sweep, ranks: usize) -> Vec<Attempt> {
        let most = self.most_ctas(ranks);
        let by_ctas = self.ctas(ranks).into_iter().map(|ctas| {
            // So few blocks can only win on latency.
            let largest = if ctas <= 2 && ctas < most { 4 * MIB } else { u64::MAX };
            (max_ctas(ctas), narrow(sweep, |_| true, ..=largest))
        });
        let point_to_point = self.peer_p2p_settings.iter().map(|setting| {
            let sweep = narrow(sweep, Operation::is_point_to_point, ..);
            (format!("{} {setting}", max_ctas(most)), sweep)
        });
        by_ctas.chain(point_to_point).collect()
    }

    /// Only with the most CTAs, since on windows NCCL itself takes fewer for a small call.
    pub fn on_windows(&self, sweep: &Sweep, ranks: usize) -> Vec<Attempt> {
        let most = self.most_ctas(ranks);
        let base = max_ctas(most);
        // Windows make no difference to a reduce.
        let mut attempts = vec![(base.clone(), narrow(sweep, |other| other != Reduce, ..))];

        // NCCL takes only as many blocks as would fill NVLink. Within one GPU, more are faster.
        let forced = (RESIDENT_BLOCKS / ranks as u32).min(MOST_SYMMETRIC_CTAS);
        let symmetric = |operation| matches!(operation, AllReduce | AllGather | ReduceScatter);
        attempts.push((format!("{base} NCCL_SYM_CTAS={forced}"), narrow(sweep, symmetric, MIB..)));

        // This policy uses copies in place of kernels. They take 40 µs or more to start.
        let copies = |operation| matches!(operation, AllGather | AllToAll | Gather | Scatter);
        attempts.push((format!("{base} NCCL_CTA_POLICY=2"), narrow(sweep, copies, 4 * MIB..)));
        attempts
    }

    /// Fewer blocks leave more of the GPU to the product.
    pub fn beside_a_product(&self, ranks: usize) -> Vec<String> {
        let mut ctas = self.peer_max_ctas.clone();
        if ctas.is_empty() {
            let share = RESIDENT_BLOCKS / ranks as u32;
            ctas = vec![share / 4, share / 2, self.most_ctas(ranks)];
        }
        ctas.dedup();
        ctas.into_iter().map(max_ctas).collect()
    }

    pub fn between_two_processes(&self) -> Vec<String> {
        self.ctas(2).into_iter().map(max_ctas).collect()
    }

    /// With the fewest CTAs, NCCL has the fewest channels to set up.
    pub fn for_init(&self, ranks: usize) -> String {
        max_ctas(self.ctas(ranks)[0])
    }
}

fn max_ctas(ctas: u32) -> String {
    format!("NCCL_MAX_CTAS={ctas}")
}

fn narrow(sweep: &Sweep, keep: impl Fn(Operation) -> bool, bytes: impl RangeBounds<u64>) -> Sweep {
    let mut sweep = sweep.clone();
    sweep.sizes = sweep.sizes().into_iter().map(|size| size as u64).collect();
    sweep.sizes.retain(|size| bytes.contains(size));
    // An empty list of sizes would stand for the whole series.
    let any_size = !sweep.sizes.is_empty();
    sweep.operations.retain(|operation| any_size && keep(*operation));
    sweep
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::setup::Datatype;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Only {
        #[command(flatten)]
        peer: Peer,
        #[command(flatten)]
        sweep: Sweep,
        /// `--peer` refers to it.
        #[arg(long)]
        only: bool,
    }

    /// Each setting for four ranks that has any points, with their number.
    fn plan(arguments: &str) -> Vec<String> {
        let arguments = format!("--library=x --peer=y --modes=graph {arguments}");
        let Only { peer, sweep, .. } = Only::parse_from(arguments.split(' '));
        let attempts = [peer.on_plain_buffers(&sweep, 4), peer.on_windows(&sweep, 4)].concat();
        let describe = |(setting, sweep): Attempt| {
            let points = sweep.cases(4, Datatype::Float32).len();
            (points > 0).then(|| format!("{}: {points}", setting.replace("NCCL_", "")))
        };
        attempts.into_iter().filter_map(describe).collect()
    }

    #[test]
    fn a_setting_is_tried_only_where_it_could_win() {
        let plain = ["MAX_CTAS=2: 7", "MAX_CTAS=8: 10", "MAX_CTAS=24: 10"];
        let windows = ["MAX_CTAS=24: 10", "MAX_CTAS=24 SYM_CTAS=32: 5"];
        assert_eq!(plan("--operations=all_reduce"), [&plain[..], &windows].concat());
        let large = plan("--operations=reduce --sizes=67108864");
        assert_eq!(large, ["MAX_CTAS=8: 1", "MAX_CTAS=24: 1"]);
    }

    #[test]
    fn the_only_setting_gets_every_size() {
        assert_eq!(plan("--operations=reduce --peer-max-ctas=2"), ["MAX_CTAS=2: 10"]);
    }
}
