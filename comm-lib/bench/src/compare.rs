//! Decides what each section of the comparison measures, on our library and on NCCL.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;

use crate::operation::Operation;
use crate::peer::Peer;
use crate::record::{Log, Side};
use crate::route::Route;
use crate::setup::{BufferKind, Datatype, Setup};
use crate::sweep::Sweep;
use crate::trial::{self, Trial};

const PROCESS_SIZES: [u64; 3] = [1 << 10, 1 << 20, 64 << 20];
const INIT_SAMPLES: usize = 3;
/// The product's times vary far more than a sweep's, so it gets this many times `--samples`.
const PRODUCT_SAMPLE_FACTOR: u32 = 6;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// The sweep with COMM_DIRECT=0, against NCCL on plain buffers
    Plain,
    /// The same in graphs, with NCCL_GRAPH_REGISTER=0 on our side
    Unregistered,
    /// The sweep with COMM_DIRECT=0 on windows, against NCCL's better kind of buffer
    Windows,
    /// As plain and windows, for all-reduce and reduce-scatter on bfloat16
    Bfloat16,
    /// A matrix product beside an all-reduce of 64 MiB and 256 MiB
    Product,
    /// The sweep on the threads' own route, against NCCL's better kind of buffer
    Threads,
    /// All-reduce between two processes, at 1 KiB, 1 MiB and 64 MiB
    Processes,
    /// The time to make a communicator, with ranks as threads
    Init,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Only {
    Ours,
    Peer,
}

#[derive(clap::Args)]
#[command(mut_arg("samples", |samples| samples.default_value("5")))]
pub struct Options {
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    peer: Peer,
    /// What to compare
    #[arg(long, value_delimiter = ',', default_values_t = Section::value_variants().to_vec(), value_enum)]
    sections: Vec<Section>,
    /// Measure one side. `report` compares what was saved with the other side's file
    #[arg(long, value_name = "SIDE", requires_if("peer", "save"))]
    only: Option<Only>,
    #[command(flatten)]
    trial: trial::Options,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.sweep.validate()?;
    let mut comparison = Comparison {
        options,
        ours: (options.only != Some(Only::Peer)).then(|| options.sweep.library.clone()),
        peer: (options.only != Some(Only::Ours)).then(|| options.peer.library()).transpose()?,
        log: Log::new(options.trial.save.as_deref())?,
    };
    comparison.measure()?;
    let records = &comparison.log.records;
    match options.only {
        Some(_) => crate::report::print_one_side(records),
        None => crate::report::print(records, false),
    }
}

struct Comparison<'a> {
    options: &'a Options,
    /// The libraries. A side that is left out has none.
    ours: Option<PathBuf>,
    peer: Option<PathBuf>,
    log: Log,
}

impl<'a> Comparison<'a> {
    fn measure(&mut self) -> Result<()> {
        let Options { sweep, sections, .. } = self.options;
        let sweeps = [
            (Section::Plain, Route::Plain),
            (Section::Unregistered, Route::Unregistered),
            (Section::Windows, Route::Windows),
            (Section::Threads, Route::Threads),
        ];
        let chosen = sweeps.into_iter().filter(|(section, _)| sections.contains(section));
        let routes: Vec<_> = chosen.map(|(_, route)| route).collect();
        let mut sums = sweep.clone();
        sums.operations.retain(|op| matches!(op, Operation::AllReduce | Operation::ReduceScatter));

        for ranks in sweep.ranks.iter().map(|ranks| *ranks as usize) {
            if !routes.is_empty() {
                self.sweep(&routes, Datatype::Float32, sweep, ranks)?;
            }
            if sections.contains(&Section::Bfloat16) {
                self.sweep(&[Route::Plain, Route::Windows], Datatype::Bfloat16, &sums, ranks)?;
            }
            if sections.contains(&Section::Product) {
                self.product(ranks)?;
            }
            if sections.contains(&Section::Init) {
                self.init(ranks)?;
            }
        }
        if sections.contains(&Section::Processes) {
            self.processes()?;
        }
        Ok(())
    }

    fn trial(&self, side: Side, setting: &str, ranks: usize) -> Trial<'a> {
        Trial { options: &self.options.trial, side, setting: setting.into(), ranks }
    }

    /// NCCL is measured once, for all the routes.
    fn sweep(
        &mut self,
        routes: &[Route],
        datatype: Datatype,
        sweep: &Sweep,
        ranks: usize,
    ) -> Result<()> {
        for &route in routes.iter().filter(|_| self.ours.is_some()) {
            let mut sweep = sweep.clone();
            sweep.modes.retain(|mode| route.has(*mode));
            let setup = Setup { datatype, ..route.setup() };
            self.trial(Side::Ours, route.setting(), ranks).sweep(&sweep, setup, &mut self.log)?;
        }
        let Some(library) = self.peer.clone() else { return Ok(()) };
        let (peer, sweep) = (&self.options.peer, Sweep { library, ..sweep.clone() });
        let mut kinds = vec![(BufferKind::Plain, peer.on_plain_buffers(&sweep, ranks))];
        if routes.iter().any(|route| route.faces_windows()) {
            kinds.push((BufferKind::Windows, peer.on_windows(&sweep, ranks)));
        }
        for (buffers, attempts) in kinds {
            let setup = Setup { processes: false, buffers, datatype };
            for (setting, sweep) in attempts {
                self.trial(Side::Peer, &setting, ranks).sweep(&sweep, setup, &mut self.log)?;
            }
        }
        Ok(())
    }

    fn product(&mut self, ranks: usize) -> Result<()> {
        let samples = self.options.sweep.samples.saturating_mul(PRODUCT_SAMPLE_FACTOR);
        if let Some(library) = &self.ours {
            for route in [Route::Plain, Route::Threads] {
                let trial = self.trial(Side::Ours, route.setting(), ranks);
                trial.product(library, samples, &mut self.log)?;
            }
        }
        if let Some(library) = &self.peer {
            for setting in self.options.peer.beside_a_product(ranks) {
                self.trial(Side::Peer, &setting, ranks).product(library, samples, &mut self.log)?;
            }
        }
        Ok(())
    }

    fn processes(&mut self) -> Result<()> {
        let (operations, sizes) = (vec![Operation::AllReduce], PROCESS_SIZES.to_vec());
        let sweep = Sweep { operations, sizes, ..self.options.sweep.clone() };
        let setup = Route::Processes.setup();
        if self.ours.is_some() {
            self.trial(Side::Ours, "", 2).sweep(&sweep, setup, &mut self.log)?;
        }
        let Some(library) = self.peer.clone() else { return Ok(()) };
        let sweep = Sweep { library, ..sweep };
        for setting in self.options.peer.between_two_processes() {
            self.trial(Side::Peer, &setting, 2).sweep(&sweep, setup, &mut self.log)?;
        }
        Ok(())
    }

    fn init(&mut self, ranks: usize) -> Result<()> {
        let ours = self.trial(Side::Ours, "", ranks);
        let peer = self.trial(Side::Peer, &self.options.peer.for_init(ranks), ranks);
        if let Some(library) = &self.ours {
            ours.init(library, false, &mut self.log)?;
        }
        for _ in 0..INIT_SAMPLES {
            for (trial, library) in [(&ours, &self.ours), (&peer, &self.peer)] {
                if let Some(library) = library {
                    trial.init(library, true, &mut self.log)?;
                }
            }
        }
        Ok(())
    }
}
