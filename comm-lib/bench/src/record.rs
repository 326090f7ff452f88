//! Labelled results, and the files of JSON lines that keep them.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::point::{InitTime, Point, ProductTimes};

pub const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

pub fn protocol_setting(protocol: &str) -> String {
    format!("NCCL_PROTO={protocol}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Ours,
    Peer,
    /// Our library, restricted to one protocol.
    Protocol,
}

impl Side {
    pub fn label(self, setting: &str) -> String {
        let library = if self == Self::Peer { "NCCL" } else { "Ours" };
        if setting.is_empty() { library.into() } else { format!("{library} with {setting}") }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub side: Side,
    /// Environment variables, as `NAME=value` with spaces between.
    pub setting: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Outcome {
    Point(Point),
    Init(InitTime),
    Product(ProductTimes),
    Failure { failure: String },
}

/// Writes each record as it comes, so that a run that is cut short loses nothing.
pub struct Log {
    pub records: Vec<Record>,
    file: Option<File>,
}

impl Log {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("creating {}", path.display()))
        };
        Ok(Self { records: Vec::new(), file: path.map(create).transpose()? })
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        if let Some(file) = &mut self.file {
            file.write_all((serde_json::to_string(&record)? + "\n").as_bytes())?;
        }
        self.records.push(record);
        Ok(())
    }
}

pub fn read(path: &Path) -> Result<Vec<Record>> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?;
    let parse = |(line, number)| {
        serde_json::from_str(line).with_context(|| format!("{}, line {number}", path.display()))
    };
    text.lines().zip(1..).map(parse).collect()
}
