//! `import`, which brings in another tool's list.

use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::Exit;
use super::options::{ConfigArgs, ListArgs, Output};
use crate::commands::import::{self, DeqpFile, Options, Source};
use crate::files;
use crate::store::list_file::StoredList;
use harness_triage::error::Result;
use harness_triage::model::parse_fact;

value_enum!(Source:
    Deqp "deqp" ("deqp-runner's fails, flakes and skips files"),
    Waives "waives" ("TensorRT-LLM's waives.txt")
);
value_enum!(DeqpFile: Fails "fails", Flakes "flakes", Skips "skips");

#[derive(Args)]
#[command(after_help = "Examples:
  harness import ci/gpu-fails.txt ci/gpu-flakes.txt --from deqp
  harness import waives.txt --from waives --write

Exit codes: 0 every line is carried over, 1 some line is not, 2 bad usage or input")]
pub struct ImportCommand {
    /// The files to read
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The files' format
    #[arg(long, value_enum, ignore_case = true, value_name = "FORMAT")]
    from: Source,
    /// Which of deqp-runner's files these are [default: by each file's name or content]
    #[arg(long = "as", value_enum, ignore_case = true, value_name = "KIND")]
    deqp_file: Option<DeqpFile>,
    #[command(flatten)]
    list: ListArgs,
    /// Write the edits to the list. By default they are only printed
    #[arg(long)]
    write: bool,
    /// Confine the entries to this suite
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    suite: Option<String>,
    /// Confine the entries to runs with this fact
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_fact)]
    when: Vec<(String, String)>,
    /// The fact that a waive's full:NAME/ asks for, such as gpu [default: platform]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    platform_fact: Option<String>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    output: Output,
}

impl ImportCommand {
    pub fn execute(self) -> Result<Exit> {
        let lists = self.config.lists(&self.list)?;
        let path = PathBuf::from(files::display_path(lists.of_suite(self.suite.as_deref())));
        let Self { from: source, deqp_file, platform_fact, suite, when, .. } = self;
        let options = Options { source, deqp_file, platform_fact, suite, when };
        let sources = import::read(&self.files, &options)?;
        let lock = if self.write { StoredList::lock(&path)? } else { None };
        let stored = match path.exists() || path.is_symlink() {
            true => StoredList::read(&path)?,
            false => StoredList::empty(&path),
        };
        let mut import = import::plan(&stored, &sources, &options)?;
        if self.write && !import.diff.is_empty() {
            stored.replace(&import.text, lock)?;
            import.written = true;
        }
        self.output.show(&import)?;
        Ok(if import.not_imported.is_empty() { Exit::Passed } else { Exit::Failed })
    }
}
