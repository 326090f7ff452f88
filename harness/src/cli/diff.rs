//! `diff`.

use std::path::PathBuf;

use clap::Args;

use super::Exit;
use super::options::{FactArgs, LabelArgs, Output};
use crate::commands::diff::{self, ChangeKind};
use harness_triage::error::Result;

value_enum!(ChangeKind: NewlyFailing "newly-failing", FailingDifferently "failing-differently",
    NewlyFlaky "newly-flaky", NewlySkipped "newly-skipped", Removed "removed",
    MuchSlower "much-slower", MuchMoreOutput "much-more-output", Fixed "fixed", Added "added");

args_for! {
    DiffArgs => diff::Options {
        /// Exit with 1 if there is a change of this kind
        #[arg(long, value_name = "CHANGE", value_delimiter = ',')]
        deny: Vec<ChangeKind>,
        /// Report a test as much slower if its time grows by this factor
        #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
        slower: f64,
        /// Report much more output if a test's output grows by this factor
        #[arg(long, value_name = "FACTOR", default_value = "2", value_parser = parse_factor)]
        more_output: f64,
        /// Sort failures into ours (the second run's), theirs and both [default: if the libraries differ]
        #[arg(long)]
        whose: bool,
    }
}

fn parse_factor(text: &str) -> Result<f64> {
    let factor = text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0);
    factor.ok_or_else(|| error!(Usage, "expected a number of at least 1"))
}

#[derive(Args)]
pub struct Diff {
    /// The earlier run: anything that `replay` reads
    run_a: PathBuf,
    /// The later run
    run_b: PathBuf,
    /// The suite that raw reports came from
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    #[command(flatten)]
    options: DiffArgs,
    #[command(flatten)]
    output: Output,
}

impl Diff {
    pub fn execute(self) -> Result<Exit> {
        let labels = LabelArgs { suite: self.suite, added: FactArgs::default() };
        let mut runs = labels.load(&[self.run_a, self.run_b])?;
        let [first, second] = &mut runs[..] else { unreachable!("one for each argument") };
        let diff = diff::compare(first, second, &self.options.into());
        self.output.show(&diff).map(|()| diff.verdict.into())
    }
}
