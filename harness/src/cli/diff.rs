//! `diff`.

use std::path::PathBuf;

use clap::Args;

use super::Exit;
use super::options::{ConfigArgs, FactArgs, LabelArgs, Output};
use crate::commands::diff::{self, ChangeKind};
use crate::store::recent::Recent;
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
    /// The earlier run: anything that `replay` reads [default: the run before the latest]
    run_a: Option<PathBuf>,
    /// The later run [default: the latest]
    run_b: Option<PathBuf>,
    /// The suite that raw reports came from
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    #[command(flatten)]
    options: DiffArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

impl Diff {
    pub fn execute(self) -> Result<Exit> {
        let labels = LabelArgs { suite: self.suite, added: FactArgs::default() };
        let or_recent =
            |path: Option<_>, which| path.map_or_else(|| self.config.earlier_run(which), Ok);
        let paths =
            [or_recent(self.run_a, Recent::Previous)?, or_recent(self.run_b, Recent::Latest)?];
        let mut runs = labels.load(&paths)?;
        let [first, second] = &mut runs[..] else { unreachable!("one for each argument") };
        let diff = diff::compare(first, second, &self.options.into());
        self.output.show(&diff).map(|()| diff.verdict.into())
    }
}
