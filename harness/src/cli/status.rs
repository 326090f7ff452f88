//! `status`.

use std::path::{Path, PathBuf};

use clap::Args;

use super::Exit;
use super::options::{ConfigArgs, HistoryArgs, ListArgs, Output};
use crate::commands::status::{self, Options, TicketCommand};
use crate::output::{html, report_file};
use harness_triage::error::Result;

#[derive(Args)]
pub struct StatusCommand {
    #[command(flatten)]
    list: ListArgs,
    /// Name the entries that expire within this many days
    #[arg(long, value_name = "DAYS", default_value_t = 30)]
    expiring: u16,
    /// A command that prints the state of the ticket {issue}, such as open or closed
    #[arg(long, value_name = "COMMAND")]
    ticket_command: Option<TicketCommand>,
    /// Count ages and expiry from this date [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    as_of: Option<chrono::NaiveDate>,
    /// Write a self-contained HTML page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    history: HistoryArgs,
    #[command(flatten)]
    output: Output,
}

impl StatusCommand {
    pub fn execute(self) -> Result<Exit> {
        if let Some(path) = &self.html {
            report_file::clear(&[("--html", path)])?;
        }
        let (lists, history) = (self.config.lists(&self.list)?, self.history.open(&self.config)?);
        if lists.paths().is_empty() && history.is_none() {
            bail!(
                Usage,
                "there is no {} and no history; name them with --known and --history",
                lists.main.display()
            );
        }
        // With `--known`, the config is optional, so an error in it is ignored.
        let config = self.config.load_if_any().unwrap_or_default();
        let checkout = config.map_or(Path::new("."), |config| &config.root);
        let options = Options {
            today: self.as_of.unwrap_or_else(|| chrono::Utc::now().date_naive()),
            expiring_days: self.expiring,
            ticket_command: self.ticket_command,
        };
        let status = status::status(&lists, history.as_ref(), checkout, &options)?;
        if let Some(path) = &self.html {
            report_file::save(path, |out| html::status::write(out, &status))?;
        }
        self.output.show(&status)?;
        let has_unknown_ticket =
            status.tickets.iter().flatten().any(|ticket| ticket.error.is_some());
        Ok(if has_unknown_ticket { Exit::Incomplete } else { Exit::Passed })
    }
}
