//! Lengths of time as configs and lists write them.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::{Error, Result};

/// A length of time, such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Time(pub Duration);

impl std::str::FromStr for Time {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let plausible =
            |length: &Duration| !length.is_zero() && length.as_secs() <= u32::MAX.into();
        let length = humantime::parse_duration(text).ok().filter(plausible);
        length
            .map(Self)
            .ok_or_else(|| error!(Usage, "{text:?} is not a length of time like \"90s\" or \"5m\""))
    }
}

impl TryFrom<String> for Time {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
