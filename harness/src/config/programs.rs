//! `[suite.programs]`: commands that are each one test.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::rules::{LogRules, Override};
use super::units::{Gpus, Timeout, WrittenGpus, WrittenTimeout};
use super::words::{Words, WrittenWords};

/// By name, in the order in which they are written.
#[derive(Default)]
pub struct Programs(pub IndexMap<String, Program>);

#[derive(Default)]
pub struct Program {
    pub command: Vec<String>,
    pub dir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub labels: Vec<String>,
    /// They apply after the suite's settings, and before its overrides.
    pub settings: Override,
}

#[derive(JsonSchema)]
#[serde(untagged, rename = "Program")]
#[expect(dead_code, reason = "only for the schema")]
pub enum WrittenProgram {
    Command(WrittenWords),
    Table(Box<ProgramTable>),
}

/// A command with settings of its own, which take the place of the suite's.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProgramTable {
    #[schemars(with = "WrittenWords")]
    command: Words,
    /// Where the program starts, relative to the suite's `dir`.
    dir: Option<String>,
    /// Variables to set, in addition to the suite's.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// For patterns of the form `label:NAME`.
    #[serde(default)]
    labels: Vec<String>,
    #[schemars(with = "Option<WrittenTimeout>")]
    timeout: Option<Timeout>,
    cpus: Option<NonZeroU16>,
    #[schemars(with = "Option<WrittenGpus>")]
    gpus: Option<Gpus>,
    /// Nothing else runs beside this program.
    serial: Option<bool>,
    /// Tests that share a lock do not run together.
    #[serde(default)]
    locks: Vec<String>,
    may_leave_processes: Option<bool>,
    log: Option<LogRules>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name(String);

impl From<Words> for Program {
    fn from(Words(command): Words) -> Self {
        Self { command, ..Self::default() }
    }
}

impl From<ProgramTable> for Program {
    fn from(table: ProgramTable) -> Self {
        let ProgramTable { timeout, cpus, gpus, serial, locks, may_leave_processes, log, .. } =
            table;
        let all = Override::default();
        Self {
            command: table.command.0,
            dir: table.dir,
            env: table.env,
            labels: table.labels,
            settings: Override {
                timeout,
                cpus,
                gpus,
                serial,
                locks,
                may_leave_processes,
                log,
                ..all
            },
        }
    }
}

impl<'de> Deserialize<'de> for Program {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ProgramVisitor)
    }
}

/// Unlike `serde_untagged`, it keeps the position of an error inside the table.
struct ProgramVisitor;

impl<'de> Visitor<'de> for ProgramVisitor {
    type Value = Program;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(
            r#"a command like ["./prog", "arg"] or "./prog arg", or a table with `command`"#,
        )
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Program, E> {
        Words::split(text).map(Program::from).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Program, A::Error> {
        let words = Vec::deserialize(SeqAccessDeserializer::new(words))?;
        Words::new(words).map(Program::from).map_err(de::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Program, A::Error> {
        ProgramTable::deserialize(MapAccessDeserializer::new(table)).map(Program::from)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let name = String::deserialize(input)?;
        if name.is_empty() || name.trim() != name || name.contains(char::is_control) {
            let rule = "must be one line of text, without a space at either end";
            return Err(de::Error::custom(format!("the program's name {name:?} {rule}")));
        }
        Ok(Self(name))
    }
}

impl<'de> Deserialize<'de> for Programs {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // A TOML table has no order, but its keys have positions.
        let mut all = Vec::from_iter(BTreeMap::<Spanned<Name>, Program>::deserialize(input)?);
        all.sort_by_key(|(name, _)| name.span().start);
        Ok(Self(all.into_iter().map(|(name, program)| (name.into_inner().0, program)).collect()))
    }
}
