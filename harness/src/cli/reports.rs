//! Report files and notifications, in addition to standard output.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::input;
use crate::output::report_file::{self, save};
use crate::output::{self, Chat, Format, github, html, junit, webhook};
use crate::store::history::History;
use harness_triage::error::Result;
use harness_triage::evaluate::TriageReport;
use harness_triage::model::Run;

value_enum!(Chat: Slack "slack", Teams "teams");

#[derive(Args)]
#[command(next_help_heading = "Further reports")]
pub struct ReportArgs {
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write Markdown that fits a GitHub comment
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write what --format json prints
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write JUnit XML for CI viewers, with known failures as skipped. It cannot be replayed
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Add to the step summary of GitHub Actions, and print annotations
    #[arg(long)]
    github: bool,
    /// Post the verdict to the URL in HARNESS_WEBHOOK
    #[arg(long, value_name = "SERVICE")]
    webhook: Option<Chat>,
}

impl ReportArgs {
    /// Checks the options before any test runs, and removes old report files, which would be taken
    /// for this command's if it ends without a verdict.
    pub fn prepare(&self) -> Result<()> {
        let flags = [
            ("--html", &self.html),
            ("--markdown", &self.markdown),
            ("--json", &self.json),
            ("--junit", &self.junit),
        ];
        let named = flags.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)));
        self.junit.as_deref().map_or(Ok(()), refuse_raw_report)?;
        report_file::clear(&named.collect::<Vec<_>>())?;
        self.webhook.map_or(Ok(()), |_| webhook::url().map(drop))
    }

    pub fn write(
        &self,
        report: &TriageReport,
        runs: &[Run],
        history: impl FnOnce() -> Option<History>,
    ) -> Result<()> {
        if let Some(path) = &self.html {
            save(path, |out| html::write(out, report, runs, history().as_ref()))?;
        }
        for (path, format) in [(&self.markdown, Format::Markdown), (&self.json, Format::Json)] {
            if let Some(path) = path {
                save(path, |out| output::print(out, report, format))?;
            }
        }
        if let Some(path) = &self.junit {
            // The run may have written its own XML there by now.
            refuse_raw_report(path)?;
            save(path, |out| junit::write_for_viewers(out, report))?;
        }
        if self.github {
            github::publish(report);
        }
        if let Some(chat) = self.webhook {
            webhook::publish(chat, report);
        }
        Ok(())
    }
}

/// Refuses to overwrite raw results. A replay ignores XML for viewers, and would miss the failures.
fn refuse_raw_report(path: &Path) -> Result<()> {
    let has_content = path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    if has_content && input::read_junit(path).is_ok() {
        let problem = "this would replace a report of raw results; name another file";
        bail!(Usage, "--junit {}: {problem}", path.display());
    }
    Ok(())
}
