//! Timeouts and GPU counts, each of which a config can write in two forms.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_untagged::UntaggedEnumVisitor;

use harness_triage::duration::Time;

/// A time limit. In an override, an absent part keeps its earlier value.
#[derive(Clone, Copy, Default)]
pub struct Timeout {
    pub base: Option<Duration>,
    pub per_gpu: Option<Duration>,
}

/// A base, plus an amount for each GPU.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScaledTime {
    base: Option<Time>,
    per_gpu: Option<Time>,
}

#[derive(JsonSchema)]
#[serde(untagged, rename = "Timeout")]
#[expect(dead_code, reason = "only for the schema")]
pub enum WrittenTimeout {
    Fixed(Time),
    Scaled(ScaledTime),
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting(r#"a length of time like "90s", or { base = "40s", per_gpu = "3s" }"#)
            .string(|text| {
                let Time(base) = text.parse().map_err(serde::de::Error::custom)?;
                Ok(Self { base: Some(base), per_gpu: Some(Duration::ZERO) })
            })
            .map(|table| {
                let ScaledTime { base, per_gpu } = table.deserialize()?;
                if base.is_none() && per_gpu.is_none() {
                    return Err(serde::de::Error::custom("a timeout needs `base` or `per_gpu`"));
                }
                Ok(Self { base: base.map(|time| time.0), per_gpu: per_gpu.map(|time| time.0) })
            })
            .deserialize(input)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gpus {
    All,
    Count(usize),
}

#[derive(JsonSchema)]
#[serde(untagged, rename = "Gpus")]
#[expect(dead_code, reason = "only for the schema")]
pub enum WrittenGpus {
    Count(u16),
    All(#[schemars(extend("const" = "all"))] String),
}

impl<'de> Deserialize<'de> for Gpus {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        const WANTED: &str = r#"a number of GPUs, or "all""#;
        UntaggedEnumVisitor::new()
            .expecting(WANTED)
            .u16(|count| Ok(Self::Count(count.into())))
            .string(|text| match text {
                "all" => Ok(Self::All),
                _ => Err(serde::de::Error::custom(format!("{text:?} is not {WANTED}"))),
            })
            .deserialize(input)
    }
}
