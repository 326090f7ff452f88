//! What `ctest --show-only=json-v1` says of each test.

use std::time::Duration;

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;

use crate::runner::adapters::{Listed, RunnerSettings};
use harness_triage::error::Result;
use harness_triage::model::TestId;

#[derive(Deserialize)]
struct Tests {
    tests: Vec<Test>,
}

#[derive(Deserialize)]
pub struct Test {
    pub name: String,
    /// Empty if CTest did not find the program.
    #[serde(default)]
    pub command: Vec<String>,
    pub config: Option<String>,
    #[serde(default)]
    properties: Vec<Property>,
}

#[derive(Deserialize)]
struct Property {
    name: String,
    value: Value,
}

pub fn parse(json: &str) -> Result<Vec<Test>> {
    // A project's CTest scripts may print first.
    let start = if json.starts_with('{') { 0 } else { json.find("\n{").unwrap_or(0) };
    let listing = serde_json::Deserializer::from_str(&json[start..]).into_iter::<Tests>().next();
    let unreadable = "CTest's list of tests is unreadable";
    let listing = listing.ok_or_else(|| error!(Runner, "{unreadable}: it is empty"))?;
    Ok(listing.map_err(crate::supervisor::because(unreadable))?.tests)
}

pub fn texts(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// A time in seconds. Zero means no limit to CTest, and gives `None`.
pub fn time(value: &Value) -> Option<Duration> {
    let seconds = value.as_f64()?.min(u32::MAX.into());
    Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero())
}

pub fn parse_time(seconds: &str) -> Option<Duration> {
    time(&seconds.parse::<f64>().ok().into())
}

impl Test {
    /// Null if it is not set.
    pub fn property(&self, name: &str) -> &Value {
        let found = self.properties.iter().find(|property| property.name == name);
        found.map_or(&Value::Null, |property| &property.value)
    }

    pub fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        texts(self.property(name))
    }

    pub fn has_any(&self, name: &str) -> bool {
        self.list(name).next().is_some()
    }

    pub fn is(&self, name: &str) -> bool {
        *self.property(name) == true
    }
}

/// CTest has already added to DEPENDS the order that fixtures need.
pub fn describe(tests: &[Test]) -> Vec<Listed> {
    let index_by = |property: Option<&str>| {
        let mut indices: HashMap<&str, Vec<usize>> = HashMap::default();
        for (index, test) in tests.iter().enumerate() {
            let names =
                property.map_or(vec![&*test.name], |property| test.list(property).collect());
            names.into_iter().for_each(|name| indices.entry(name).or_default().push(index));
        }
        indices
    };
    let [by_name, setups, cleanups] =
        [None, Some("FIXTURES_SETUP"), Some("FIXTURES_CLEANUP")].map(index_by);
    let describe = |(index, test): (usize, &Test)| {
        let find = |property, indices: &HashMap<&str, Vec<usize>>| -> Vec<usize> {
            let found = test.list(property).filter_map(|name| indices.get(name)).flatten();
            found.copied().filter(|other| *other != index && !test.is("DISABLED")).collect()
        };
        Listed {
            labels: test.list("LABELS").map(str::to_owned).collect(),
            own: RunnerSettings {
                timeout: time(test.property("TIMEOUT")),
                cpus: test.property("PROCESSORS").as_u64().map(|count| count.max(1) as usize),
                is_serial: test.is("RUN_SERIAL"),
                locks: test.list("RESOURCE_LOCK").map(str::to_owned).collect(),
                cost: test.property("COST").as_f64(),
                may_leave_processes: false,
            },
            after: find("DEPENDS", &by_name),
            setups: find("FIXTURES_REQUIRED", &setups),
            cleanups: find("FIXTURES_REQUIRED", &cleanups),
            cleans_up_after: find("FIXTURES_CLEANUP", &setups),
            is_fixture: test.has_any("FIXTURES_SETUP") || test.has_any("FIXTURES_CLEANUP"),
            ..TestId::new(&test.name, &test.name).into()
        }
    };
    tests.iter().enumerate().map(describe).collect()
}
