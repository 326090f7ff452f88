//! Decides what to measure on a library and on NCCL, and under which of NCCL's settings.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::operation::Operation;
use crate::record::{Log, Side};
use crate::setup::Setup;
use crate::sweep::Sweep;
use crate::trial::{self, Trial};

const PROCESS_SIZES: [u64; 3] = [1 << 10, 1 << 20, 64 << 20];
const INIT_SAMPLES: usize = 3;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Section {
    /// The sweep, with ranks as threads
    Threads,
    /// All-reduce between two processes, at 1 KiB, 1 MiB and 64 MiB
    Processes,
    /// The time to make a communicator, with ranks as threads
    Init,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    sweep: Sweep,
    /// NCCL 2.30 or later, which can run several ranks on one GPU
    #[arg(long, value_name = "FILE")]
    peer: PathBuf,
    /// What to compare
    #[arg(long, value_delimiter = ',', default_value = "threads,processes,init")]
    sections: Vec<Section>,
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
    #[command(flatten)]
    trial: trial::Options,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.sweep.validate()?;
    ensure!(options.peer.is_file(), "{} is not a file", options.peer.display());
    for variable in options.peer_p2p_settings.iter().flat_map(|setting| setting.split(' ')) {
        ensure!(variable.contains('='), "--peer-p2p-settings: {variable:?} is not NAME=VALUE");
    }
    let log = &mut Log::new(options.trial.save.as_deref())?;
    let mut ranks = options.sweep.ranks.iter().map(|ranks| *ranks as usize);
    if options.sections.contains(&Section::Threads) {
        ranks.clone().try_for_each(|ranks| options.threads(ranks, log))?;
    }
    if options.sections.contains(&Section::Processes) {
        options.processes(log)?;
    }
    if options.sections.contains(&Section::Init) {
        ranks.try_for_each(|ranks| options.init(ranks, log))?;
    }
    crate::report::print(&log.records, false)
}

impl Options {
    /// From the fewest CTAs to the most. The defaults are NCCL's best for all-reduce on an H100,
    /// where it deadlocks if the ranks' blocks do not all fit on the GPU together.
    fn peer_settings(&self, ranks: usize) -> Vec<String> {
        let mut ctas = match ranks {
            _ if !self.peer_max_ctas.is_empty() => self.peer_max_ctas.clone(),
            ..=2 => vec![2, 32, 48],
            3..=4 => vec![2, 8, 24],
            5..=8 => vec![8, 16],
            _ => vec![2, 4],
        };
        ctas.sort_unstable();
        ctas.iter().map(|ctas| format!("NCCL_MAX_CTAS={ctas}")).collect()
    }

    fn trial(&self, side: Side, setting: &str, ranks: usize) -> Trial<'_> {
        Trial { options: &self.trial, side, setting: setting.into(), ranks }
    }

    fn sweep_both(
        &self,
        sweep: &Sweep,
        ranks: usize,
        processes: bool,
        log: &mut Log,
    ) -> Result<()> {
        let setup = Setup { processes, ..Setup::default() };
        self.trial(Side::Ours, "", ranks).sweep(sweep, setup, log)?;
        let sweep = Sweep { library: self.peer.clone(), ..sweep.clone() };
        for setting in self.peer_settings(ranks) {
            self.trial(Side::Peer, &setting, ranks).sweep(&sweep, setup, log)?;
        }
        Ok(())
    }

    fn threads(&self, ranks: usize, log: &mut Log) -> Result<()> {
        self.sweep_both(&self.sweep, ranks, false, log)?;
        let mut sweep = Sweep { library: self.peer.clone(), ..self.sweep.clone() };
        sweep.operations.retain(|operation| operation.is_point_to_point());
        if sweep.operations.is_empty() {
            return Ok(());
        }
        let most_ctas = self.peer_settings(ranks).pop().expect("there is a default");
        for setting in &self.peer_p2p_settings {
            let trial = self.trial(Side::Peer, &format!("{most_ctas} {setting}"), ranks);
            trial.sweep(&sweep, Setup::default(), log)?;
        }
        Ok(())
    }

    fn processes(&self, log: &mut Log) -> Result<()> {
        let (operations, sizes) = (vec![Operation::AllReduce], PROCESS_SIZES.to_vec());
        self.sweep_both(&Sweep { operations, sizes, ..self.sweep.clone() }, 2, true, log)
    }

    fn init(&self, ranks: usize, log: &mut Log) -> Result<()> {
        let ours = self.trial(Side::Ours, "", ranks);
        // With the fewest CTAs, NCCL has the fewest channels to set up.
        let peer = self.trial(Side::Peer, &self.peer_settings(ranks)[0], ranks);
        ours.init(&self.sweep.library, false, log)?;
        for _ in 0..INIT_SAMPLES {
            ours.init(&self.sweep.library, true, log)?;
            peer.init(&self.peer, true, log)?;
        }
        Ok(())
    }
}
