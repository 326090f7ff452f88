//! The options that say which points to measure.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};

use crate::operation::Operation;
use crate::point::Mode;
use crate::setup::{Datatype, name};

#[derive(clap::Args, Clone)]
pub struct Sweep {
    /// The library to load
    #[arg(long, value_name = "FILE")]
    pub library: PathBuf,
    /// Numbers of ranks, all on GPU 0
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = value_parser!(u32).range(1..=32))]
    pub ranks: Vec<u32>,
    /// What to call. The root is rank 0
    #[arg(long, value_delimiter = ',', default_values_t = Operation::value_variants().to_vec(), value_enum)]
    pub operations: Vec<Operation>,
    /// Whether a sample's calls are replayed from a CUDA graph, or made one by one
    #[arg(long, value_delimiter = ',', default_value = "graph,eager")]
    pub modes: Vec<Mode>,
    /// The smallest size of a rank's larger buffer
    #[arg(long, default_value = "1024", value_parser = value_parser!(u64).range(4..))]
    pub min_bytes: u64,
    /// The largest size
    #[arg(long, default_value = "268435456")]
    pub max_bytes: u64,
    /// Each size is this many times the one before
    #[arg(long, default_value = "4", value_parser = value_parser!(u64).range(2..))]
    pub step_factor: u64,
    /// Measure these sizes instead of that series
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = value_parser!(u64).range(4..))]
    pub sizes: Vec<u64>,
    /// A point is the median of this many
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..))]
    pub samples: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    pub operation: Operation,
    pub mode: Mode,
    pub bytes: usize,
}

impl Sweep {
    /// One operation at the given sizes. `arguments` and `cases` take the number of ranks.
    pub fn of(
        library: &Path,
        operation: Operation,
        modes: &[Mode],
        sizes: &[u64],
        samples: u32,
    ) -> Self {
        Self {
            library: library.into(),
            ranks: Vec::new(),
            operations: vec![operation],
            modes: modes.into(),
            min_bytes: 4,
            max_bytes: 4,
            step_factor: 2,
            sizes: sizes.into(),
            samples,
        }
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(self.min_bytes <= self.max_bytes, "--min-bytes is more than --max-bytes");
        ensure!(self.library.is_file(), "{} is not a file", self.library.display());
        for (index, operation) in self.operations.iter().enumerate() {
            let repeated = self.operations[..index].contains(operation);
            ensure!(!repeated, "--operations names {} twice", name(operation));
        }
        Ok(())
    }

    pub fn sizes(&self) -> Vec<usize> {
        let whole_floats = |bytes: u64| bytes / 4 * 4;
        if !self.sizes.is_empty() {
            return self.sizes.iter().map(|bytes| whole_floats(*bytes) as usize).collect();
        }
        let next = |bytes: &u64| bytes.checked_mul(self.step_factor);
        let series = std::iter::successors(Some(whole_floats(self.min_bytes)), next);
        series.take_while(|bytes| *bytes <= self.max_bytes).map(|bytes| bytes as usize).collect()
    }

    /// In the order of measurement, without sizes that are too small to share among the ranks.
    pub fn cases(&self, ranks: usize, datatype: Datatype) -> Vec<Case> {
        let mut cases = Vec::new();
        for &operation in &self.operations {
            for &mode in &self.modes {
                cases.extend(self.sizes().into_iter().map(|bytes| Case { operation, mode, bytes }));
            }
        }
        cases.retain(|case| case.operation.count(case.bytes / datatype.size(), ranks) > 0);
        cases
    }

    /// The arguments that make a child process run this sweep, with one number of ranks.
    pub fn arguments(&self, ranks: usize) -> Vec<std::ffi::OsString> {
        let mut options = vec![format!("--ranks={ranks}"), format!("--samples={}", self.samples)];
        options.extend(self.operations.iter().map(|value| format!("--operations={}", name(value))));
        options.extend(self.modes.iter().map(|value| format!("--modes={}", name(value))));
        options.extend(self.sizes().iter().map(|bytes| format!("--sizes={bytes}")));
        let library = ["--library".into(), self.library.clone().into()];
        library.into_iter().chain(options.into_iter().map(Into::into)).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::setup::Datatype::Float32;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Only {
        #[command(flatten)]
        sweep: Sweep,
    }

    #[test]
    fn another_process_gets_the_same_cases() {
        let sweep = Only::parse_from(["--library=x"]).sweep;
        assert_eq!(sweep.cases(8, Float32).len(), 9 * 2 * 10);
        assert_eq!(
            Only::parse_from(sweep.arguments(8)).sweep.cases(8, Float32),
            sweep.cases(8, Float32)
        );
    }

    #[test]
    fn a_size_that_leaves_a_rank_nothing_is_left_out() {
        let options = ["--library=x", "--operations=gather", "--modes=eager", "--sizes=16,32"];
        let cases = Only::parse_from(options).sweep.cases(8, Float32);
        assert_eq!(cases, [Case { operation: Operation::Gather, mode: Mode::Eager, bytes: 32 }]);
    }
}
