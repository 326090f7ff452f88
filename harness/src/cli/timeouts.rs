//! `timeouts`.

use clap::Args;

use super::inputs::{ConfigArgs, HistoryPathArgs};
use super::output::{Exit, Output};
use crate::commands::timeouts;
use harness_triage::error::Result;
use harness_triage::model::parse_fact;

args_for! {
    TimeoutsArgs => timeouts::Options {
        /// Only this suite
        #[arg(long, value_name = "NAME")]
        suite: Option<String>,
        /// Only the runs with this fact
        #[arg(long = "fact", value_name = "KEY=VALUE", value_parser = parse_fact)]
        facts: Vec<(String, String)>,
        /// A limit is this many times the slowest pass
        #[arg(long, value_name = "FACTOR", default_value_t = 2.0, value_parser = parse_margin)]
        margin: f64,
    }
}

fn parse_margin(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|margin| (1.0..=1000.0).contains(margin))
        .ok_or("expected a number from 1 to 1000")
}

#[derive(Args)]
pub struct Timeouts {
    #[command(flatten)]
    options: TimeoutsArgs,
    #[command(flatten)]
    place: HistoryPathArgs,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

impl Timeouts {
    pub fn execute(self) -> Result<Exit> {
        let history = self.place.open(&self.config)?;
        let advice = timeouts::advise(&history, self.config.load_if_any()?, &self.options.into())?;
        self.output.show(&advice).map(|()| Exit::Passed)
    }
}
